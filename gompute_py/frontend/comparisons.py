"""Comparisons. Those between integers are exact, whatever the two types."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gompute_py.core.dtypes import (
    BOOL,
    F32,
    I64,
    U8,
    U64,
    WEAK_INT,
    DType,
    ScalarType,
    fits,
    int_range,
    is_half,
    promote,
)
from gompute_py.core.slots import Form, Slot
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert, exact, float_behind
from gompute_py.frontend.values import (
    Argument,
    Scalar,
    Undefined,
    Value,
    as_number,
    is_literal,
    is_unsigned,
    strong,
)
from gompute_py.ir.marks import Mark
from gompute_py.ir.program import Node, Op

# Each ufunc's operation, and whether that takes the operands in the other order.
COMPARISONS: dict[np.ufunc, tuple[Op, bool]] = {
    np.less: (Op.LT, False),
    np.less_equal: (Op.LE, False),
    np.greater: (Op.LT, True),
    np.greater_equal: (Op.LE, True),
    np.equal: (Op.EQ, False),
    np.not_equal: (Op.NE, False),
}
_PYTHON: dict[Op, Callable[[Any, Any], Any]] = {
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}


def compare(b: Builder, ufunc: np.ufunc, x: Value, y: Value) -> Node:
    op, swapped = COMPARISONS[ufunc]
    (x, x_type), (y, y_type) = (as_number(v, "a comparison") for v in ((y, x) if swapped else (x, y)))
    tests_zero = op in (Op.EQ, Op.NE) and any(is_literal(v) and v == 0 for v in (x, y))
    use = Mark.NONZERO if tests_zero else Mark.EXACT
    x, y, common = exact(b, x, use), exact(b, y, use), promote(x_type, y_type).dtype
    if common.kind in "iu":
        (x, x_type), (y, y_type) = (as_number(strong(v.node) if is_unsigned(v) else v, "") for v in (x, y))
    if common.kind == "c" and op in (Op.LT, Op.LE):
        raise Undefined(f"{x_type} and {y_type} have no order. Compare .real, .imag or abs().")
    if is_literal(x) and is_literal(y):
        return b.constant(_PYTHON[op](x, y), BOOL)
    if x_type.kind in "biu" and y_type.kind in "biu":
        if _looseness(x, x_type) > _looseness(y, y_type):
            return _compare_integers(b, op, y, x, loose_first=True)
        return _compare_integers(b, op, x, y, loose_first=False)

    first, second = convert(b, x, common), convert(b, y, common)
    if is_half(common):
        first, second = convert(b, first, F32), convert(b, second, F32)
    results = [b.op(op, p, q) for p, q in zip(first.parts, second.parts, strict=True)]
    if (
        x_type.weak
        and y_type.weak
        and WEAK_INT in (x_type, y_type)
        and not any(map(_needs_no_tiebreak, (x, y)))
    ):
        # Python does not round the integer, which decides the result if the two floats are equal.
        tie = b.op(Op.EQ, first.parts[0], second.parts[0])
        integer, rounded = (x, first) if x_type == WEAK_INT else (y, second)
        pair = [_rounding_error(b, integer, rounded.parts[0]), b.constant(0, I64)]
        results[0] = b.select(tie, b.op(op, *pair[:: 1 if x_type == WEAK_INT else -1]), results[0])
    return b.op(Op.AND if op is Op.EQ else Op.OR, *results) if len(results) == 2 else results[0]


def _needs_no_tiebreak(value: Value) -> bool:
    """Return whether a value is an integer made from a float, or a literal that no integer rounds to."""
    return not 2**53 <= abs(value.real) < math.inf if is_literal(value) else bool(float_behind(value))


def _rounding_error(b: Builder, integer: Value, rounded: Node) -> Node:
    """Return an i64 with the sign of a Python integer's excess over its own f64."""
    if is_literal(integer):
        return b.constant((integer > float(integer)) - (integer < float(integer)), I64)
    dtype = U64 if is_unsigned(integer) else I64
    below, above, inside = _placed(b, strong(integer.node) if is_unsigned(integer) else integer, dtype)
    too_high = b.op(Op.LE, int_range(dtype)[1] + 1, rounded)
    beyond = b.op(Op.OR, below, above)
    back = b.op(Op.CONVERT, b.select(b.op(Op.OR, too_high, beyond), 0, rounded), to=dtype)
    error = b.select(too_high, -1, b.op(Op.CONVERT, b.op(Op.SUB, inside, back), to=I64))
    return b.select(beyond, 0, error)


def _looseness(value: Value, kind: ScalarType) -> int:
    """Rank an integer for a comparison. The one with the higher rank may lie outside the other's type."""
    if kind.kind != "i":
        return 0
    return 1 if isinstance(value, Scalar) else 3 if isinstance(value, Argument) else 2


def _compare_integers(b: Builder, op: Op, fixed: Value, loose: Value, *, loose_first: bool) -> Node:
    dtype, loose_type = as_number(fixed, "a comparison")[1].dtype, as_number(loose, "a comparison")[1]
    if is_literal(fixed) and not fits(fixed, I64):
        dtype = U64
    elif isinstance(loose, Scalar) or loose_type.kind != "i":
        common = np.promote_types(dtype, loose_type.dtype)
        dtype = U64 if common.kind == "f" else common
    dtype = U8 if dtype == BOOL else dtype

    below, above, inside = _placed(b, loose, dtype)
    pair = [convert(b, fixed, dtype).node, inside]
    order = slice(None, None, -1 if loose_first else 1)
    result = b.op(op, *pair[order])
    result = b.select(below, _PYTHON[op](*[0, -1][order]), result)
    return b.select(above, _PYTHON[op](*[0, 1][order]), result)


def _placed(b: Builder, value: Value, dtype: DType) -> tuple[Node, Node, Node]:
    """Return whether an integer is below `dtype`'s range, whether it is above, and its value if neither."""
    never = b.constant(False, BOOL)
    if as_number(value, "a comparison")[1].kind != "i":
        return never, never, convert(b, value, dtype).node
    if isinstance(value, Argument):
        excess = b.slot(Slot(value.leaf, dtype, Form.EXCESS)).node
        clamped = b.slot(Slot(value.leaf, dtype, Form.CLAMPED)).node
        return b.op(Op.LT, excess, 0), b.op(Op.LT, 0, excess), clamped
    if isinstance(value, Scalar):
        return b.op(Op.LT, value.node, 0) if dtype == U64 else never, never, convert(b, value, dtype).node
    low, high = int_range(dtype)
    inside = b.constant(value if fits(value, dtype) else 0, dtype)
    return b.constant(value < low, BOOL), b.constant(value > high, BOOL), inside
