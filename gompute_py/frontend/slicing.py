"""Indexing a table, which gives an element or a view of the same memory."""

from collections.abc import Sequence
from typing import NamedTuple

from gompute_py.core.dtypes import I64, U64, int_range
from gompute_py.frontend import tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert, exact
from gompute_py.frontend.iterators import MAX_UNROLLED_TRIPS
from gompute_py.frontend.values import (
    Refusal,
    Struct,
    Value,
    as_number,
    constant_of,
    is_unsigned,
    items_of,
    kind_of,
)
from gompute_py.ir.program import Node, Op

_MAX_STEP = 1 << 56  # No axis is so long, so any longer step selects the same one item.


class Axis(NamedTuple):
    """One axis of a view. It takes `step` items at a time along an axis of the table, or stays in place."""

    extent: Node
    source: int | None = None
    step: Node | None = None  # None stands for 1


class Selection(NamedTuple):
    """A view of a table: the position of its first element, and its axes."""

    corner: Sequence[Node]
    axes: Sequence[Axis]


def make_slice(b: Builder, start: Value, stop: Value, step: Value = None, /) -> Value:
    """Return Python's slice if its bounds are constants, or else a `Struct` of them."""
    bounds = [None if bound is None else tables.as_index(bound) for bound in (start, stop, step)]
    known = [None if bound is None else constant_of(bound) for bound in bounds]
    if known[2] == 0:
        raise Refusal("the step of a slice cannot be zero. Use another step.")
    is_known = all((x is None) == (y is None) for x, y in zip(bounds, known, strict=True))
    return slice(*known) if is_known else Struct(slice, tuple(bounds))


def is_slice(value: Value) -> bool:
    return isinstance(value, slice) or (isinstance(value, Struct) and value.cls is slice)


def require_known_slices(b: Builder, index: Value) -> None:
    """Refuse a slice whose bounds vary, for a container whose length must be a constant."""
    if any(isinstance(each, Struct) and each.cls is slice for each in items_of(index)):
        b.unroll_loops(MAX_UNROLLED_TRIPS)
        raise Refusal(
            "a slice's bound must be an integer constant. Write it as a literal or a module constant."
        )


def select(b: Builder, table: Struct, index: Value) -> Selection:
    """Return what an index selects. It has no axes if that is one element."""
    indices, shape, extents = list(items_of(index)), tables.shape_of(table), tables.extents_of(table)
    if (taken := sum(each is not None and each is not ... for each in indices)) > len(shape):
        raise Refusal(f"the array is {len(shape)}-D, and the index is {taken}-D. Remove an index.")
    at = next((k for k, each in enumerate(indices) if each is ...), len(indices))
    indices[at : at + 1] = [slice(None)] * (len(shape) - taken)
    own = [each for each in indices if each is not None]
    points = [k for k, each in enumerate(own) if not is_slice(each)]
    positions = tables.checked_positions(b, [own[k] for k in points], [shape[k] for k in points])
    corner, axes, sources = dict(zip(points, positions, strict=True)), [], iter(range(len(own)))
    for each in indices:
        if each is None:
            axes.append(Axis(b.constant(1, I64)))
        elif (source := next(sources)) not in corner:
            corner[source], length, step = _sliced(b, each, extents[source])
            axes.append(Axis(length, source, None if step == 1 else b.constant(step, I64)))
    return Selection([corner[k] for k in range(len(own))], axes)


def _sliced(b: Builder, index: Value, extent: Node) -> tuple[Node, Node, int]:
    """Return a slice's first position, its length and its step. An empty slice starts at 0."""
    start, stop, step = index.items if isinstance(index, Struct) else (index.start, index.stop, index.step)
    if (step := 1 if step is None else constant_of(step)) is None:
        b.unroll_loops(MAX_UNROLLED_TRIPS)
        raise Refusal("the step of a slice must be a constant. Loop over a range instead.")
    step = max(-_MAX_STEP, min(int(step), _MAX_STEP))
    low, high = (b.constant(0, I64), extent) if step > 0 else (b.constant(-1, I64), b.op(Op.SUB, extent, 1))

    def clamped(bound: Value, default: Node) -> Node:
        if bound is None:
            return default
        at = _saturated(b, bound)
        at = b.select(b.op(Op.LT, at, 0), b.op(Op.ADD, at, extent), at)
        return b.select(b.op(Op.LT, at, low), low, b.select(b.op(Op.LT, high, at), high, at))

    first, last = clamped(start, low if step > 0 else high), clamped(stop, high if step > 0 else low)
    if start is None and stop is None and abs(step) == 1:
        length = extent
    else:
        span = b.op(Op.SUB, *((last, first) if step > 0 else (first, last)))
        length = b.select(b.op(Op.LT, 0, span), b.op(Op.DIV, b.op(Op.ADD, span, abs(step) - 1), abs(step)), 0)
        b.limits[length] = extent
    return first if first is low else b.select(b.op(Op.LT, 0, length), first, 0), length, step


def _saturated(b: Builder, bound: Value) -> Node:
    low, high = int_range(I64)
    if (known := constant_of(bound)) is not None:
        return b.constant(max(low, min(known, high)), I64)
    node = convert(b, exact(b, bound), I64).node
    is_u64 = as_number(bound, "a slice")[1].dtype == U64 or is_unsigned(bound)
    return b.select(b.op(Op.LT, node, 0), high, node) if is_u64 else node


def viewed(b: Builder, table: Struct, selection: Selection) -> Struct:
    """Return a view of a table that is in memory."""
    strides = tables.strides_of(table)

    def stride(axis: Axis) -> Node:
        if axis.source is None:
            return b.constant(0, I64)
        return strides[axis.source] if axis.step is None else b.op(Op.MUL, strides[axis.source], axis.step)

    start = tables.address_of(b, tables.start_of(table), selection.corner, strides)
    geometry = [axis.extent for axis in selection.axes], list(map(stride, selection.axes))
    return tables.make(table.cls, start, tables.dtype_of(table), *geometry, *table.items[4:])


def transposition(b: Builder, table: Struct, order: Sequence[int]) -> Selection:
    extents = tables.extents_of(table)
    return Selection([b.constant(0, I64)] * len(extents), [Axis(extents[k], k) for k in order])


def subarray(b: Builder, table: Struct, positions: Sequence[Node]) -> Selection:
    """Return the selection of what lies at these positions on a table's first axes."""
    whole = transposition(b, table, range(len(positions), len(tables.shape_of(table))))
    return whole._replace(corner=[*positions, *whole.corner[len(positions) :]])


def taken(b: Builder, table: Struct, selection: Selection) -> Value:
    """Return the element or the view that a selection names."""
    if not selection.axes:
        return tables.element_at(b, table, *selection.corner)
    kind = kind_of(table)
    return kind.view(b, table, selection) if kind else viewed(b, table, selection)
