"""The extents of rows: how they broadcast, and how large one can be."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gompute_py.core.dtypes import I64
from gompute_py.core.rows import Bound
from gompute_py.core.slots import Form
from gompute_py.frontend import slicing, tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.slicing import Axis, Selection
from gompute_py.frontend.values import Refusal, Struct
from gompute_py.ir.marks import Mark
from gompute_py.ir.program import Fault, Node, Op

_LENGTHS = Form.WORD, Form.LENGTH
# The nodes behind these marks say nothing of an integer's size.
_HIDING = Mark.COUNTER, Mark.WHOLE, Mark.TRUNCATED
_HUGE = 1 << 28  # A constant above this is a limit that no row reaches.


def is_same(x: Node, y: Node) -> bool:
    """Return whether two extents are known to be equal."""
    return x is y or (x.op is y.op is Op.CONSTANT and bool(x.value == y.value))


def is_length(node: Node) -> bool:
    """Return whether a node is the length of an operand or of a table."""
    return node.op is Op.SLOT and node.value[0].form in _LENGTHS


def _is_one(extent: Node) -> bool:
    return extent.op is Op.CONSTANT and bool(extent.value == 1)


def require(b: Builder, holds: Node, fault: Fault, problem: str) -> None:
    """Make it a fault if a condition on extents does not hold, or refuse the kernel if it never can."""
    if holds.op is not Op.CONSTANT:
        b.refuse_if_caught("a check of a row's length", ValueError)
        if not b.rows:  # A map has given one of its tables to a row kernel.
            return b.fail_if(b.negated(holds), fault)
        b.rows.checks_lengths = True
    elif not holds.value:
        raise Refusal(problem)
    return b.trap_if(b.negated(holds), fault)


def require_equal(b: Builder, x: Node, y: Node, problem: str, fault: Fault = Fault.ROW_SHAPES) -> None:
    """Require two extents to be equal, unless they are known to be."""
    if not is_same(x, y):
        require(b, b.op(Op.EQ, x, y), fault, problem)


def require_same(b: Builder, x: Struct, y: Struct, what: str) -> None:
    """Require two rows of one rank to have one shape, with no broadcasting."""
    for first, second in zip(tables.extents_of(x), tables.extents_of(y), strict=True):
        require_equal(b, first, second, f"{what} differ in shape. Make them agree.")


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
    return _estimate(b, extent).bound


class _Estimate(NamedTuple):
    bound: Bound
    is_guess: bool = False

    def scaled(self, factor: int) -> "_Estimate":
        slots, scale, extra = self.bound.slots, self.bound.scale, self.bound.extra
        return self._replace(bound=Bound(slots, scale * factor, extra * factor))

    def joined(self, other: "_Estimate", how: Callable[[int, int], int]) -> "_Estimate":
        return _Estimate(self.bound.joined(other.bound, how), self.is_guess or other.is_guess)

    def risk(self) -> tuple[bool, bool, bool, int]:
        """Return a key that is least for the estimate that is likeliest to be both small and right."""
        has_parameter = any(slot.form not in _LENGTHS for slot in self.bound.slots)
        return self.bound.extra > _HUGE, self.is_guess, has_parameter, self.bound.extra


def _takes_lesser(choice: Node) -> bool:
    test, *options = (_unmarked(node) for node in choice.args)
    sides = [_unmarked(side) for side in test.args]
    return test.op in (Op.LT, Op.LE) and all(map(is_same, sides, options))


def _unmarked(node: Node) -> Node:
    return _unmarked(node.args[0]) if node.op is Op.MARK else node


def _estimate(b: Builder, extent: Node) -> _Estimate:
    op, args = extent.op, extent.args
    if extent in b.limits:
        return _estimate(b, b.limits[extent])
    if op is Op.CONSTANT:
        return _Estimate(Bound(extra=max(0, int(extent.value))))
    if op is Op.SLOT and extent.dtype == I64:
        return _Estimate(Bound((extent.value[0],), 1))
    if op in (Op.SUB, Op.DIV, Op.SHR) or (op is Op.MARK and extent.value not in _HIDING):
        return _estimate(b, args[0])
    if op is Op.ADD:
        return _estimate(b, args[0]).joined(_estimate(b, args[1]), operator.add)
    if op is Op.SELECT:
        first, second = sorted((_estimate(b, option) for option in args[1:]), key=_Estimate.risk)
        return first if _takes_lesser(extent) or second.bound.extra > _HUGE else first.joined(second, max)
    if op is Op.SHL and args[1].op is Op.CONSTANT:
        return _estimate(b, args[0]).scaled(1 << int(args[1].value))
    for factor, other in (args, args[::-1]) if op is Op.MUL else ():
        if factor.op is Op.CONSTANT and factor.value > 0:
            return _estimate(b, other).scaled(int(factor.value))
    return _Estimate(Bound(tuple(slot for slot in b.slots if slot.form in _LENGTHS), 1), is_guess=True)


def capacity_of(b: Builder, bound: Bound) -> Node:
    """Return the extent that the host gives a scratch row with this bound."""
    largest = b.constant(0, I64)
    for size in (b.slot(slot).node for slot in bound.slots):
        largest = b.select(b.op(Op.LT, largest, size), size, largest)
    return b.op(Op.ADD, b.op(Op.MUL, largest, bound.scale), bound.extra)
