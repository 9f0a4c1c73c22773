"""A raw kernel's arrays, checked so that it does the same to them in place as to a GPU's copies of them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from gompute_py.core.dtypes import Array, short_name
from gompute_py.device.parameters import Leaf, Role
from gompute_py.device.reader import Reader
from gompute_py.device.views import View, overlap, same_elements


@contextmanager
def arrange(reader: Reader, given: Sequence[Leaf], written: Collection[int]) -> Iterator[list[Leaf]]:
    """Give the leaves for the block to run on.

    An array that is written is one table, however often it was passed.
    """
    leaves, stand_ins = list(given), []
    for k, target in {k: _writable_table(reader, given[k]) for k in written}.items():
        if leaves[k].role is Role.WRITE:
            continue
        # An atomic on a field of packed records would be a bus error.
        table = target
        if not target.is_aligned(target.dtype.alignment):
            stand_ins.append((target, table := reader.copied(target, target.dtype, "")))
        for other, leaf in enumerate(given):
            if leaf.table and (other == k or _is_same(target, leaf.table)):
                leaves[other] = replace(leaf, table=table, role=Role.WRITE)
            elif leaf.table and overlap(target, leaf.table):
                raise ValueError(
                    f"{given[k].path} is written to, and overlaps {leaf.path.rpartition(': ')[2]} "
                    "without being the same array. Pass a copy, or pass the whole array and an offset"
                )
    yield leaves
    for target, stand_in in stand_ins:
        reader.trace.add_step(np.copyto, target.array(), stand_in.array())


def changeable(reader: Reader, leaves: Sequence[Leaf]) -> Iterator[int]:
    """Yield the number of each leaf that is an array which a kernel could write to."""
    for k, leaf in enumerate(leaves):
        if leaf.table:
            with suppress(TypeError, ValueError):
                _writable_table(reader, leaf)
                yield k


def _is_same(a: View, b: View) -> bool:
    return (a.dtype, a.ndim) == (b.dtype, b.ndim) and a.shape == b.shape and bool(same_elements(a, b))


def _writable_table(reader: Reader, leaf: Leaf) -> View:
    """Return the caller's own array, where the leaf may hold a cast of it."""
    assert leaf.table
    view, dtype = reader.writable(leaf.given, leaf.path), leaf.table.dtype
    if view.dtype != dtype:
        raise TypeError(
            f"{leaf.path} has dtype {view.dtype}. The kernel writes to it, so it must be exactly "
            f"{short_name(dtype)}. Convert it with .astype(np.{dtype.name})"
        )
    if not view.on_host and not view.is_aligned(dtype.alignment):
        raise ValueError(f"{leaf.path} is not aligned to its elements' size. Pass its .copy()")
    return view


def table_as(cls: type[Array], leaf: Leaf) -> Array:
    """Return a leaf's table as an array of a class, which is writable only if the kernel writes to it."""
    view: Array = leaf.value.view(cls)
    view.flags.writeable = leaf.role is Role.WRITE
    return view
