"""NumPy's ufuncs on datetime64 and timedelta64. NumPy picks the units, and each loop works on i64 counts."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, TypeAlias

import numpy as np

from gompute_py.core.dtypes import F64, I64, NAT, DType, ScalarType, element_type
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import cast, convert, count_of, exact
from gompute_py.frontend.comparisons import COMPARISONS
from gompute_py.frontend.time_units import check_range, derived_from, has_unit, is_nat, note_count
from gompute_py.frontend.values import (
    PythonError,
    Refusal,
    Scalar,
    Struct,
    Undefined,
    Value,
    as_element,
    constant_of,
    describe,
    is_time,
)
from gompute_py.ir import integers
from gompute_py.ir.marks import Mark
from gompute_py.ir.overflow import has_overflowed
from gompute_py.ir.program import Node, Op

# A loop takes the builder, whether any operand is NaT, and the operands. It gives a node for each output.
_Loop: TypeAlias = Callable[..., Any]


def _checked(op: Op, mark: Mark, b: Builder, missing: Node, x: Node, y: Node) -> Node:
    result = b.op(op, x, y)
    is_wrong = b.op(Op.OR, has_overflowed(b, mark, result, x, y), is_nat(b, result))
    check_range(b, b.op(Op.AND, is_wrong, b.negated(missing)))
    return b.select(missing, NAT, result)


def _in_floats(op: Op, b: Builder, missing: Node, x: Node, y: Node) -> Node:
    real = b.op(op, *(b.op(Op.CONVERT, node, to=F64) for node in (x, y)))
    is_finite = b.op(Op.LT, b.op(Op.ABS, real), np.inf)
    return count_of(b, real, b.op(Op.OR, missing, b.negated(is_finite)))


def _by_integer(b: Builder, missing: Node, x: Node, y: Node) -> Node:
    """Even for `//`, NumPy rounds towards zero."""
    return b.select(b.op(Op.OR, missing, b.op(Op.EQ, y, 0)), NAT, integers.truncated_divmod(b, x, y)[0])


def _ratio(b: Builder, missing: Node, x: Node, y: Node) -> Node:
    return b.select(missing, np.nan, b.op(Op.DIV, *(b.op(Op.CONVERT, node, to=F64) for node in (x, y))))


def _divmod(b: Builder, missing: Node, x: Node, y: Node) -> tuple[Node, Node]:
    quotient, remainder = integers.floored_divmod(b, x, y)
    return b.select(missing, 0, quotient), b.select(b.op(Op.OR, missing, b.op(Op.EQ, y, 0)), NAT, remainder)


def _compare(ufunc: np.ufunc, b: Builder, missing: Node, *counts: Node) -> Node:
    op, swapped = COMPARISONS[ufunc]
    return b.select(missing, op is Op.NE, b.op(op, *counts[:: -1 if swapped else 1]))


def _extreme(is_least: bool, skips: bool, b: Builder, missing: Node, x: Node, y: Node) -> Node:
    """NaT is the least count, so the greater of two counts skips it, and the lesser gives it."""
    is_less = b.op(Op.LT, x, y)
    lesser, greater = b.select(is_less, x, y), b.select(is_less, y, x)
    return b.select(missing, greater if skips else lesser, lesser if is_least else greater)


def _sign(b: Builder, missing: Node, x: Node) -> Node:
    above, below = (b.op(Op.CONVERT, b.op(Op.LT, *pair), to=I64) for pair in ((0, x), (x, 0)))
    return b.op(Op.SUB, above, below)


def _float_sign(b: Builder, missing: Node, x: Node) -> Node:
    return b.select(missing, np.nan, b.op(Op.CONVERT, _sign(b, missing, x), to=F64))


_QUOTIENTS: dict[str, _Loop] = {"mi": _by_integer, "mf": partial(_in_floats, Op.DIV)}
# Each ufunc's loops, by the kinds of their dtypes. The first whose key they start with is taken.
_LOOPS: dict[np.ufunc, Mapping[str, _Loop]] = {
    np.add: {"": partial(_checked, Op.ADD, Mark.ADD)},
    np.subtract: {"": partial(_checked, Op.SUB, Mark.SUB)},
    np.multiply: {
        **dict.fromkeys(("mf", "fm"), partial(_in_floats, Op.MUL)),
        "": partial(_checked, Op.MUL, Mark.MUL),
    },
    np.true_divide: {"mm": _ratio, **_QUOTIENTS},
    np.floor_divide: {"mm": lambda *operands: _divmod(*operands)[0], **_QUOTIENTS},
    np.remainder: {"": lambda *operands: _divmod(*operands)[1]},
    np.divmod: {"": _divmod},
    # The least count is its own negative, so these keep NaT.
    np.negative: {"": lambda b, missing, x: b.op(Op.NEG, x)},
    np.absolute: {"": lambda b, missing, x: integers.absolute(b, x)},
    np.positive: {"": lambda b, missing, x: x},
    np.sign: {"mm": _sign, "mf": _float_sign},  # NumPy 2.5 has the second in place of the first.
    np.minimum: {"": partial(_extreme, True, False)},
    np.maximum: {"": partial(_extreme, False, False)},
    np.fmin: {"": partial(_extreme, True, True)},
    np.fmax: {"": partial(_extreme, False, True)},
    **{ufunc: {"": lambda b, missing, x: missing} for ufunc in (np.isnat, np.isnan)},
    np.isfinite: {"": lambda b, missing, x: b.negated(missing)},
    np.isinf: {"": lambda b, missing, x: b.constant(False, missing.dtype)},
    **{ufunc: {"": partial(_compare, ufunc)} for ufunc in COMPARISONS},
}


@cache
def _loop_types(ufunc: np.ufunc, types: tuple[ScalarType, ...]) -> tuple[DType, ...]:
    """Return the dtypes of the inputs and then of the outputs, or none if NumPy has no loop."""
    try:
        resolved = ufunc.resolve_dtypes((*(kind.dtype for kind in types), *[None] * ufunc.nout))
    except (TypeError, OverflowError):
        return ()
    return tuple(dtype for dtype in map(element_type, resolved) if dtype is not None)


def _depends_on_unit(ufunc: np.ufunc, values: Sequence[Value]) -> bool:
    """Return whether a time meets a number that stands for a count of its unit, or that rounds to one."""
    numbers = [x for x in values if not (is_time(x) and has_unit(x)) and constant_of(x) != 0]
    counts = (
        x for x in numbers if not (is_time(x) and x.node.op is Op.CONSTANT and x.node.value in (0, NAT))
    )
    return any(ufunc is not np.multiply or as_element(x, "")[1].kind == "f" for x in counts)


def apply(b: Builder, ufunc: np.ufunc, operands: Sequence[Value], name: str) -> Value:
    """Return the result of a ufunc that has a time among its operands."""
    values, types = zip(*(as_element(x, name) for x in operands), strict=True)
    dtypes = _loop_types(ufunc, types)
    kinds = "".join(dtype.kind for dtype in dtypes)
    loops = [loop for key, loop in _LOOPS.get(ufunc, {}).items() if kinds.startswith(key)]
    if len(dtypes) != ufunc.nargs or not loops:
        is_units = len(types) > 1 and all(kind.is_time for kind in types) and len(set(types)) > 1
        fix = "Give them units that NumPy can mix, with .astype" if is_units else "Cast to a type that has it"
        raise Undefined(f"{name} is not defined for {' and '.join(map(str, types))}. {fix}.")
    args = [convert(b, exact(b, x), dtype) for x, dtype in zip(values, dtypes, strict=False)]
    given = list(filter(is_time, values))
    if _depends_on_unit(ufunc, values):
        for time in given:
            note_count(b, time)
    missing = reduce(partial(b.op, Op.OR), (is_nat(b, x.node) for x in args if is_time(x)))
    found = loops[0](b, missing, *(x.node for x in args))
    pairs = zip(dtypes[ufunc.nin :], found if isinstance(found, tuple) else [found], strict=True)
    results = tuple(derived_from(b, Scalar(ScalarType(dtype), (node,)), given) for dtype, node in pairs)
    b.units.settled.update(result.node for result in results if not is_time(result))
    return results[0] if ufunc.nout == 1 else Struct(tuple, results)


def _make_time(cls: Any, b: Builder, value: Value = None, unit: Value = None, /) -> Value:
    """Return `np.datetime64(value, unit)` or `np.timedelta64(value, unit)`."""
    name = f"np.{cls.__name__}"
    if not (unit is None or type(unit) is str):
        raise Refusal(f"the unit of {name} must be a string, and is {describe(unit)}. Write it as a literal.")
    if isinstance(value, str) and value.lower() in ("now", "today"):
        raise Refusal(f"{name}({value!r}) would be fixed as the kernel compiles. Pass it as a parameter.")
    if unit is None and is_time(value) and value.type.dtype.type is cls:
        return value
    is_constant = value is None or type(value) is str
    sample = value if is_constant else np.zeros((), as_element(value, name)[1].dtype)[()]
    try:  # NumPy takes a Python integer, but not every integer of its own.
        is_integer = not is_constant and sample.dtype.kind in "iu"
        made = cls(0 if is_integer else sample, *[unit] * (unit is not None))
    except (TypeError, ValueError, OverflowError) as error:
        raise PythonError(type(error), f"{name}(): {str(error).rstrip('.')}. Check the call.") from None
    return b.number(made) if is_constant else cast(b, value, made.dtype)


HANDLERS: dict[Any, Callable[..., Value]] = {
    cls: partial(_make_time, cls) for cls in (np.datetime64, np.timedelta64)
}
