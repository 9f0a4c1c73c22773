"""The options that name axes, and the views of an array that follow from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gompute_py.core.dtypes import DType
from gompute_py.device.views import View, merge_axes
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.rows import main_operand
from gompute_py.plan.values import Int, examine, peek, pin, read_integer, select, unpack


def read_axes(name: str, axis: Any, ndim: int) -> tuple[int, ...]:
    """Return the axes that an integer or a tuple names, in its order. A plan holds to them."""
    axes = []
    for each in unpack(axis) if isinstance(examine(axis), tuple) else (axis,):
        if isinstance(given := examine(each), bool) or not isinstance(given, int | np.integer):
            raise TypeError(f"{name}: axis must be an integer or a tuple of them, not {peek(axis)!r}")
        if not -ndim <= peek(each) < ndim:
            raise np.exceptions.AxisError(int(peek(each)), ndim, name)
        axes.append(int(read_integer(each)) % ndim)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: axis={peek(axis)!r} names an axis twice. Remove one")
    return tuple(axes)


def read_flag(name: str, options: Mapping[str, Any], option: str) -> bool:
    if not isinstance(examine(value := options.get(option, False)), bool | np.bool_):
        raise TypeError(f"{name}: {option} must be True or False, not {peek(value)!r}")
    return bool(pin(value))


def is_given(options: Mapping[str, Any], option: str) -> bool:
    return examine(options.get(option)) is not None


def moved_last(view: View, axes: Sequence[int]) -> View:
    return view.transpose([*(k for k in range(view.ndim) if k not in axes), *axes])


def with_axes(shape: Sequence[Int], axes: Sequence[int], extents: Sequence[Int]) -> tuple[Int, ...]:
    """Return a shape with more axes, which are at these places in the result."""
    own, added = iter(shape), dict(zip(axes, extents, strict=True))
    return tuple(added[k] if k in added else next(own) for k in range(len(shape) + len(axes)))


def without_axes(view: View, axes: Sequence[int]) -> View:
    """Return a view without some axes of one element."""
    kept = [k for k in range(view.ndim) if k not in axes]
    return view.transpose(kept)


def as_rows(call: Call, view: View, axes: Sequence[int]) -> View:
    """Return a view whose last axis runs through some axes in C order. It is a copy if no stride can."""
    moved, rank = moved_last(view, axes), view.ndim - len(axes)
    core = moved.shape[rank:]
    count, _, stride, *_ = merge_axes(core, [moved.strides[rank:]])
    if len(axes) > 1 and count > 1:
        outer = [
            select(step == 0, 1, extent)
            for extent, step in zip(moved.shape, moved.strides[:rank], strict=False)
        ]
        source = moved.part([0] * rank, outer)
        call.copy(copy := call.temporary(source.shape, view.dtype), source)
        moved, stride = copy.broadcast_to(moved.shape), view.dtype.itemsize
    return moved.reshaped((*moved.shape[:rank], math.prod(core)), (*moved.strides[:rank], stride))


def in_memory(call: Call, view: View) -> View:
    """Return an input of a kernel that takes rows, for which an index must have memory."""
    if not view.is_index:
        return view
    call.copy(copy := call.scratch(view), view)
    return copy


def new_results(
    call: Call, shape: tuple[Int, ...], dtypes: Sequence[DType], inputs: Sequence[View]
) -> list[View]:
    """Allocate results in the order of the main input's memory, if that is Fortran's."""
    main = main_operand(inputs) if inputs else None
    fortran = bool(main and main.ndim > 1 and len(shape) > 1 and main.is_dense(True) & (main.is_dense() == 0))
    return [call.empty(shape, dtype, fortran) for dtype in dtypes]


def given_results(
    call: Call, name: str, out: Any, shapes: Sequence[tuple[Int, ...]], dtypes: Sequence[DType]
) -> list[View]:
    """Return the arrays of a call's `out`, if it has one. They must have exactly these shapes."""
    if out is None:
        if not call.waits:
            wanted = f"a device array of shape {shapes[0]}" if shapes[0] else "a 0-d device array"
            raise TypeError(f"{name}: launch needs out=, {wanted}")
        return []
    outputs = call.outputs(out, dtypes, name)
    for output, shape in zip(outputs, shapes, strict=True):
        if output.ndim != len(shape) or output.shape != shape:
            raise ValueError(f"{name}: out has shape {output.shape}, and the result has shape {shape}")
    return outputs
