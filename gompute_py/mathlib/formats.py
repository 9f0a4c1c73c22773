"""Facts about the two float formats. On a kernel's types these all fold to constants."""

from typing import Any, TypeAlias, TypeVar

import numpy as np

# An f32 or an f64 scalar, and an integer scalar. NumPy's stubs cannot say that types are kept.
Real: TypeAlias = Any
Integer: TypeAlias = Any

_T = TypeVar("_T")
_U = TypeVar("_U")


def per_type(x: Real, single: _T, double: _U) -> _T | _U:
    return single if x.itemsize == 4 else double


def like(x: Real, value: Any) -> Real:
    """Cast `value` to the type of `x`."""
    return type(x)(value)


def fraction_bits(x: Real) -> int:
    return per_type(x, 23, 52)


def exponent_bias(x: Real) -> int:
    return per_type(x, 127, 1023)


def exponent_mask(x: Real) -> int:
    return (2 * exponent_bias(x) + 1) << fraction_bits(x)


def fraction_mask(x: Real) -> int:
    return (1 << fraction_bits(x)) - 1


def smallest_normal(x: Real) -> float:
    return per_type(x, 2.0**-126, 2.0**-1022)


def to_bits(x: Real) -> Integer:
    """Return the bits of `x` as a signed integer of its width."""
    return x.view(per_type(x, np.int32, np.int64))


def from_bits(bits: Integer) -> Real:
    return bits.view(per_type(bits, np.float32, np.float64))


def lookup(table: tuple[Any, ...], index: Integer) -> Any:
    """Return `table[index % len(table)]`, for a length that is a power of two. It needs no bounds check."""
    return table[index % len(table)]


def rarely(condition: Any) -> Any:
    """Mark the test of an `if` as seldom true. The estimate of a kernel's cost leaves out what it guards."""
    return condition


def in_any_lane(condition: Any) -> Any:
    """Return the condition, or else True if it holds for another element of the same vector.

    It may guard only code that gives the right result either way.
    """
    return condition


def sloped_as(value: Real, model: Real) -> Real:
    """Return `value`, and give it the derivatives of `model`.

    Code needs this if it steps through bits, or if it has a special case for one point of a smooth curve.
    """
    return value


def operation(name: str, x: Real) -> Real:
    """Return the `Math` function of this name as one operation. It exists only in kernels."""
    raise NotImplementedError


def pick(x: Real, pair: tuple[Any, Any]) -> Any:
    """Return the half of a constant in `tables` that serves the type of `x`."""
    return per_type(x, pair[0], pair[1])
