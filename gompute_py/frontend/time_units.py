"""Changes the unit of a time. A count that outgrows 64 bits is a fault, where NumPy's would wrap."""

from fractions import Fraction

import numpy as np

from gompute_py.core.dtypes import NAT, DType, ScalarType
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.values import Scalar, Undefined, strong
from gompute_py.ir import integers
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
