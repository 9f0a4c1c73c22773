"""Changes the unit of a time. A count that outgrows 64 bits is a fault, where NumPy's would wrap.

A variable has one type, so where paths meet, a time takes the finest of their units. It is still the same
time, but its count differs from Python's. A use of that count, as in `t + 1`, is therefore refused.
"""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from gompute_py.core.dtypes import NAT, DType, ScalarType
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.values import Scalar, Undefined, strong
from gompute_py.ir import integers
from gompute_py.ir.graph import reachable
from gompute_py.ir.program import Fault, Node, Op
from gompute_py.mathlib import dates

_DAY, _YEAR = Fraction(86400), Fraction(146097 * 86400, 400)  # A duration's year is the average one.
_SECONDS = {"Y": _YEAR, "M": _YEAR / 12, "W": 7 * _DAY, "D": _DAY, "h": Fraction(3600), "m": Fraction(60)}
_SECONDS |= {unit: Fraction(1, 1000**k) for k, unit in enumerate(("s", "ms", "us", "ns", "ps", "fs", "as"))}
_MOST = 2**63 - 1


def is_nat(b: Builder, count: Node) -> Node:
    return b.op(Op.EQ, count, NAT)


def check_range(b: Builder, has_overflowed: Node) -> None:
    if has_overflowed.op is not Op.CONSTANT or has_overflowed.value:
        b.refuse_if_caught("arithmetic on times", OverflowError)
    (b.trap_if if b.rows else b.fail_if)(has_overflowed, Fault.TIME)


def _check_size(b: Builder, count: Node, most: int) -> None:
    check_range(b, b.op(Op.LT, most, integers.absolute(b, count)))


def _scaled(b: Builder, count: Node, ratio: Fraction) -> Node:
    """Return a count times a ratio, rounded down."""
    if max(ratio.numerator, ratio.denominator) > _MOST:
        raise Undefined("these two units of time are too far apart to convert. Go through one between them.")
    if ratio.numerator > 1:
        _check_size(b, count, _MOST // ratio.numerator)
        count = b.op(Op.MUL, count, ratio.numerator)
    return integers.floored_divmod(b, count, b.constant(ratio.denominator, count.dtype))[0]


def in_unit(b: Builder, time: Scalar, dtype: DType) -> Scalar:
    """Return a date or a duration in another dtype of its own kind, as `astype` gives it."""
    (own, own_steps), (unit, steps) = np.datetime_data(time.type.dtype), np.datetime_data(dtype)
    if own == "generic":
        return Scalar(ScalarType(dtype), time.parts)
    if unit == "generic":
        return time
    given, wanted = _SECONDS[own] * own_steps, _SECONDS[unit] * steps
    count = b.select(missing := is_nat(b, time.node), 0, time.node)
    if dtype.kind == "M" and (own in ("Y", "M")) != (unit in ("Y", "M")):
        if own in ("Y", "M"):
            _check_size(b, count := _scaled(b, count, given / _SECONDS["M"]), _MOST // 32)
            count, given = b.call(dates.first_day_of_month, strong(count)).node, _DAY
        else:
            count = b.call(dates.month_of_day, strong(_scaled(b, count, given / _DAY))).node
            given = _SECONDS["M"]
    return Scalar(ScalarType(dtype), (b.select(missing, NAT, _scaled(b, count, given / wanted)),))


def has_unit(time: Scalar) -> bool:
    return bool(np.datetime_data(time.type.dtype)[0] != "generic")


def note_join(b: Builder, given: Scalar, joined: Scalar) -> None:
    """Note a time that has taken the type of the other paths."""
    is_missing = given.node.op is Op.CONSTANT and given.node.value == NAT
    if given.type != joined.type and has_unit(given) and not is_missing:
        b.units.refined.add(joined.node)


def derived_from(b: Builder, result: Scalar, operands: Iterable[Scalar]) -> Scalar:
    """Return a result. If it is a time, its unit is in doubt wherever an operand's is."""
    if result.type.is_time:
        b.units.operands.setdefault(result.node, []).extend(x.node for x in operands if x.type.is_time)
    return result


def note_count(b: Builder, time: Scalar) -> None:
    b.units.counted.append((time.node, b.where()))


def find_doubtful_count(b: Builder) -> Any:
    """Return the place where the count of a refined time is used, or None."""
    facts = b.units

    def origins(node: Node) -> Iterable[Node]:
        return (
            ()
            if node in facts.settled
            else (*node.args, *b.sources.get(node, ()), *facts.operands.get(node, ()))
        )

    uses = facts.counted if facts.refined else ()
    return next(
        (place for node, place in uses if not facts.refined.isdisjoint(reachable([node], origins))), None
    )
