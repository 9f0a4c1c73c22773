"""An array as the checks and the launches see it: an address, a shape and strides, which may be traced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gompute_py.core.dtypes import Array, DType, is_bfloat16
from gompute_py.core.records import columns_of, without_objects
from gompute_py.device.context import Context
from gompute_py.device.pool import Buffer
from gompute_py.ir.layout import INDEX_ADDRESS, INDEX_STRIDE
from gompute_py.plan.values import (
    Composite,
    Int,
    all_of,
    apply,
    attribute,
    examine,
    maximum,
    minimum,
    peek,
    pin,
    read_array,
    select,
    unpack,
    within,
)

_WRITEABLE = 0x400  # NumPy's flag
_OVERLAP_EFFORT = 10**5  # np.shares_memory can otherwise take exponential time


class _Ghost(np.ndarray[Any, Any]):
    """An ndarray at a device's address. To read an element would end the process, even in a debugger."""

    def __repr__(self) -> str:
        return f"<device memory: {self.dtype}, {self.shape}>"

    __str__ = __repr__


def dense_strides(shape: Sequence[Int], itemsize: int, fortran: bool = False) -> tuple[Int, ...]:
    strides, step = [], itemsize
    for extent in shape if fortran else shape[::-1]:
        strides.append(step)
        step = step * maximum(extent, 1)
    return tuple(strides if fortran else strides[::-1])


@dataclass(eq=False, slots=True)
class View(Composite):
    """Host memory, a device's memory, or the values of `g.index`, which have no memory."""

    address: Int
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    dtype: DType
    writable: Int = True
    owner: Any = None  # what keeps a device's memory: a `Buffer`, or another library's object
    source: Any = None  # an ndarray of exactly this geometry, if one is at hand
    is_index: bool = False

    @classmethod
    def of_array(cls, array: Any, owner: Any = None) -> "View":
        address, flags, shape, strides = read_array(array)
        return cls(address, shape, strides, peek(array).dtype, flags & _WRITEABLE, owner, array)

    @classmethod
    def dense(
        cls, address: Int, shape: tuple[Int, ...], dtype: DType, owner: Any = None, fortran: bool = False
    ) -> "View":
        return cls(address, shape, dense_strides(shape, dtype.itemsize, fortran), dtype, owner=owner)

    @classmethod
    def index(cls, shape: tuple[Int, ...], dtype: DType, start: int = 0) -> "View":
        """Return an array that counts from `start` in C order, as `ir.layout` encodes one."""
        strides = dense_strides(shape, INDEX_STRIDE)
        return cls(INDEX_ADDRESS + start * INDEX_STRIDE, shape, strides, dtype, False, is_index=True)

    @property
    def on_host(self) -> bool:
        """Whether it is a host array, as opposed to a device array or an index."""
        return self.owner is None and not self.is_index

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Int:
        return self.size * self.dtype.itemsize

    def is_dense(self, fortran: bool = False) -> Int:
        """Return whether it is contiguous in C order, or in Fortran order, as NumPy's flags have it."""
        return (self.size == 0) | self.steps_by(dense_strides(self.shape, self.dtype.itemsize, fortran))

    def steps_by(self, strides: Sequence[Int]) -> Int:
        """Return whether it has these strides along every axis on which a stride matters."""
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all_of((extent <= 1) | (own == other) for extent, own, other in axes)

    def is_aligned(self, alignment: int) -> Int:
        bits = self.address
        for extent, stride in zip(self.shape, self.strides, strict=True):
            bits = bits | select(extent > 1, stride, 0)
        return (self.size == 0) | ((bits & (alignment - 1)) == 0)

    def reach(self) -> tuple[Int, Int]:
        """Return the offsets from its address of its first byte, and of the one after its last."""
        ends = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(minimum(end, 0) for end in ends), sum(maximum(end, 0) for end in ends)
        return low, high + self.dtype.itemsize

    # Other views of the same memory.

    def reshaped(self, shape: Sequence[Int], strides: Sequence[Int]) -> "View":
        return replace(self, shape=tuple(shape), strides=tuple(strides), source=None)

    def broadcast_to(self, shape: tuple[Int, ...]) -> "View":
        kept = (
            select(extent == 1, 0, stride) for extent, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.reshaped(shape, (*[0] * (len(shape) - self.ndim), *kept))

    def without_repeats(self) -> "View":
        """Return a broadcast view with each repeated axis cut back to one element."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.reshaped([select(stride == 0, 1, extent) for extent, stride in axes], self.strides)

    def transpose(self, order: Sequence[int]) -> "View":
        return self.reshaped([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def part(self, corner: Sequence[Int], extents: Sequence[Int]) -> "View":
        """Return a box of its first axes, with the rest whole."""
        offset = sum(at * stride for at, stride in zip(corner, self.strides, strict=False))
        return replace(
            self, address=self.address + offset, shape=(*extents, *self.shape[len(extents) :]), source=None
        )

    def columns(self) -> list["View"]:
        """Return a view of each number in a record. Any other array is its own only column."""
        if self.dtype.names is None:
            return [self]
        return [
            replace(self, address=self.address + offset, dtype=dtype, source=None)
            for _, offset, dtype in columns_of(self.dtype)
        ]

    def outermost_first(self) -> list[int]:
        """Return the axes in the order of their strides, largest first.

        An axis of one element may be anywhere.
        """
        axes = list(range(self.ndim))
        by_stride = sorted(axes, key=lambda axis: -abs(peek(self.strides[axis])))
        return next(
            order for order in (axes, axes[::-1], by_stride) if self.ndim < 2 or self._descends(order)
        )

    def _descends(self, order: Sequence[int]) -> Int:
        descends, widest = True, 0
        for axis in order[::-1]:
            step = select(self.shape[axis] > 1, abs(self.strides[axis]), widest)
            descends, widest = descends & (widest <= step), step
        return descends

    def array(self) -> Any:
        """Return an ndarray of it, whose elements may be read only if its memory is the host's."""
        return apply(_as_ndarray, self) if self.source is None else self.source

    def like(self, ghost: Array) -> "View":
        """Return the part of this view that NumPy has cut from its `array`."""
        address = read_array(ghost).address if ghost.size else self.address
        return replace(self, address=address, shape=ghost.shape, strides=ghost.strides, source=None)


def _as_ndarray(view: View) -> Array:
    if view.is_index:
        axes = zip(np.ix_(*map(np.arange, view.shape)), view.strides, strict=True)
        start = np.int64((view.address - INDEX_ADDRESS) // INDEX_STRIDE)
        return np.asarray(sum((axis * (step // INDEX_STRIDE) for axis, step in axes), start)).astype(
            view.dtype
        )
    if view.size:
        interface = {"version": 3, "shape": view.shape, "strides": view.strides, "typestr": view.dtype.str}
        interface["data"] = view.address, not view.writable
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=view.owner))
        if view.dtype.names:  # The interface gives a record's size alone, and must not be told of objects.
            array = array.view(without_objects(view.dtype))
        elif is_bfloat16(view.dtype):  # The interface gives two raw bytes.
            array = array.view(view.dtype)
    else:
        array = np.empty(view.shape, view.dtype)
        array.flags.writeable = bool(view.writable)
    return array if view.owner is None else array.view(_Ghost)


# Overlap.


def same_elements(a: View, b: View) -> Int:
    """Return whether two views of one shape have each element in the same bytes."""
    return a.dtype.itemsize == b.dtype.itemsize and (a.address == b.address) & a.steps_by(b.strides)


def bounds_meet(a: View, b: View) -> Int:
    """Return whether the ranges of addresses that two views span have any in common."""
    (a_low, a_high), (b_low, b_high) = a.reach(), b.reach()
    return within(a.address - b.address, b_low - a_high + 1, b_high - a_low - 1)


def any_meet(read: Sequence[View], written: Sequence[View]) -> bool:
    return any(bounds_meet(view, output) for view in read if not view.is_index for output in written)


def overlap(a: View, b: View) -> bool:
    """Return whether two views share a byte."""
    return bool(bounds_meet(a, b) and pin(apply(_shares_memory, a.array(), b.array())))


def _shares_memory(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, _OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
    """Return whether two elements share a byte. None can if each stride clears all the axes inside it."""
    nested, inside = True, view.dtype.itemsize
    for axis in view.outermost_first()[::-1]:
        extent, step = view.shape[axis], abs(view.strides[axis])
        nested, inside = nested & ((extent <= 1) | (step >= inside)), inside + (extent - 1) * step
    return not (nested | (view.size == 0)) and bool(pin(apply(_has_collision, view.array())))


def _has_collision(array: Array) -> bool:
    # Two elements that collide first differ on some axis, and may be moved together until one is at 0.
    rests = (array[(0,) * axis] for axis in range(array.ndim))
    return any(len(rest) > 1 and _shares_memory(rest[:1], rest[1:]) for rest in rests)


def merge_axes(shape: Sequence[Int], strides: Sequence[Sequence[Int]]) -> list[Int]:
    """Return the words that `ir.layout` describes. Axes that every operand walks as one become one.

    It has no branch, so the words past those of the rank in the first one may be junk.
    """
    rank, current = 0, [1, *[0] * len(strides)]
    axes: list[list[Int]] = []
    for extent, *steps in reversed(list(zip(shape, *strides, strict=True))):
        inner, *inner_steps = current
        joins = (rank > 0) & all_of(
            step == inner * each for step, each in zip(steps, inner_steps, strict=True)
        )
        starts = (extent != 1) & (joins == 0)
        rank = rank + starts
        current = [
            select(starts, *pair)
            for pair in zip((extent, *steps), (inner * extent, *inner_steps), strict=True)
        ]
        for number, axis in enumerate(axes, 1):
            is_current = rank == number
            axis[:] = (select(is_current, *pair) for pair in zip(current, axis, strict=True))
        axes.append(current.copy())
    return [maximum(rank, 1), *(word for axis in axes or [current] for word in axis)]


# What a DeviceArray holds.


class Claim:
    """What an array and its slices share, so that `free` ends them all."""

    __slots__ = ("buffer", "promised")

    def __init__(self, buffer: Buffer | None) -> None:
        self.buffer = buffer
        self.promised: Buffer | None = None  # to a library that keeps the array itself, and not the memory


class Storage(NamedTuple):
    """Only the claim keeps the memory. A plan reads the geometry from the ghost, as it does an ndarray's."""

    context: Context
    claim: Claim
    layout: View
    ghost: Array


class DeviceArrayBase:
    """The part of a DeviceArray that a call reads."""

    __slots__ = ("__weakref__", "_storage")

    def __init__(self, context: Context, view: View, claim: Claim | None = None) -> None:
        layout = replace(view, owner=None, source=None)
        self._storage = Storage(context, claim or Claim(view.owner), layout, layout.array().view(_Ghost))


def storage_of(array: Any) -> Any:
    """Return the `Storage` of a DeviceArray, which is traced if the array is."""
    return attribute(array, "_storage")


def view_of(array: Any, path: str) -> View:
    """Return a view of a DeviceArray. The plan holds to its device."""
    context, claim, _, ghost = unpack(storage_of(array))
    pin(context)
    if examine(buffer := attribute(claim, "buffer")) is None:
        raise ValueError(f"{path} has been freed. Make a new array")
    return View.of_array(ghost, buffer)
