"""The extents of rows: how they broadcast, and how large one can be."""

import operator
from collections.abc import Sequence

from gompute_py.core.dtypes import I64
from gompute_py.core.rows import Bound
from gompute_py.core.slots import Form
from gompute_py.frontend import slicing, tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.slicing import Axis, Selection
from gompute_py.frontend.values import Refusal, Struct
from gompute_py.ir.marks import Mark
from gompute_py.ir.program import Fault, Node, Op


def is_same(x: Node, y: Node) -> bool:
    """Return whether two extents are known to be equal."""
    return x is y or (x.op is y.op is Op.CONSTANT and bool(x.value == y.value))


def _is_one(extent: Node) -> bool:
    return extent.op is Op.CONSTANT and bool(extent.value == 1)


def require(b: Builder, holds: Node, fault: Fault, problem: str) -> None:
    """Make it a fault if a condition on extents does not hold, or refuse the kernel if it never can."""
    if holds.op is not Op.CONSTANT:
        b.refuse_if_caught("a check of a row's length", ValueError)
        assert b.rows
        b.rows.checks_lengths = True
    elif not holds.value:
        raise Refusal(problem)
    b.trap_if(b.negated(holds), fault)


def common_shape(b: Builder, rows: Sequence[Struct]) -> list[Node]:
    """Return the shape that some rows broadcast to. `spread` checks that they do."""
    shape: list[Node] = []
    for row in rows:
        own = tables.extents_of(row)
        shape = own[: max(0, len(own) - len(shape))] + shape
        for k, extent in enumerate(own, len(shape) - len(own)):
            if not (is_same(shape[k], extent) or _is_one(extent)):
                shape[k] = b.select(b.op(Op.EQ, shape[k], 1), extent, shape[k])
    return shape


def spread(b: Builder, row: Struct, shape: Sequence[Node]) -> Struct:
    """Return a row broadcast to a shape."""
    own = tables.extents_of(row)
    if len(own) > len(shape):
        raise Refusal(f"a {len(own)}-D value does not broadcast to {len(shape)}-D. Index it first.")
    if len(own) == len(shape) and all(map(is_same, own, shape)):
        return row
    axes = [Axis(extent) for extent in shape[: len(shape) - len(own)]]
    for k, (extent, wanted) in enumerate(zip(own, shape[len(axes) :], strict=True)):
        if is_same(extent, wanted) or _is_one(extent):
            axes.append(Axis(wanted, None if _is_one(extent) else k))
            continue
        is_equal = b.op(Op.EQ, extent, wanted)
        fits = b.op(Op.OR, is_equal, b.op(Op.EQ, extent, 1))
        require(b, fits, Fault.ROW_SHAPES, "the shapes of these rows do not broadcast. Make them agree.")
        axes.append(Axis(wanted, k, b.op(Op.CONVERT, is_equal, to=I64)))
    spread_row: Struct = slicing.taken(b, row, Selection([b.constant(0, I64)] * len(own), axes))
    return spread_row


def bound_of(b: Builder, extent: Node) -> Bound:
    """Return a bound that the host can work out before the run. The kernel must still test the extent."""
    args = extent.args
    if extent in b.limits:
        return bound_of(b, b.limits[extent])
    if extent.op is Op.CONSTANT:
        return Bound(extra=max(0, int(extent.value)))
    if extent.op is Op.SLOT and extent.dtype == I64:
        return Bound((extent.value[0],), 1)
    if extent.op is Op.SUB or (extent.op is Op.MARK and extent.value is not Mark.COUNTER):
        return bound_of(b, args[0])
    if extent.op in (Op.ADD, Op.SELECT):
        how = operator.add if extent.op is Op.ADD else max
        return bound_of(b, args[-2]).joined(bound_of(b, args[-1]), how)
    for factor, other in (args, args[::-1]) if extent.op is Op.MUL else ():
        if factor.op is Op.CONSTANT and factor.value > 0:
            bound = bound_of(b, other)
            return Bound(bound.slots, bound.scale * int(factor.value), bound.extra * int(factor.value))
    return Bound(tuple(slot for slot in b.slots if slot.form in (Form.WORD, Form.LENGTH)), 1)


def capacity_of(b: Builder, bound: Bound) -> Node:
    """Return the extent that the host gives a scratch row with this bound."""
    largest = b.constant(0, I64)
    for size in (b.slot(slot).node for slot in bound.slots):
        largest = b.select(b.op(Op.LT, largest, size), size, largest)
    return b.op(Op.ADD, b.op(Op.MUL, largest, bound.scale), bound.extra)
