"""Signs, extremes, classification, integer powers and the roundings to f16 and bf16."""

import math
from typing import Any

import numpy as np

from gompute_py.mathlib.formats import Integer, Real, from_bits, like, to_bits


def signbit(x: Real) -> Any:
    return to_bits(x) < 0


def sign(x: Real) -> Real:
    return np.where(x != x, x, like(x, x > 0) - like(x, x < 0))


def isnan(x: Real) -> Any:
    return x != x


def isinf(x: Real) -> Any:
    return abs(x) == math.inf


def isfinite(x: Real) -> Any:
    return abs(x) < math.inf


def minimum(x: Real, y: Real) -> Real:
    """Return the smaller float. NaN wins, and -0 is below +0."""
    return np.where(x == y, from_bits(to_bits(x) | to_bits(y)), np.where((x < y) | isnan(x), x, y))


def maximum(x: Real, y: Real) -> Real:
    return np.where(x == y, from_bits(to_bits(x) & to_bits(y)), np.where((x > y) | isnan(x), x, y))


def fmin(x: Real, y: Real) -> Real:
    """Return the smaller float, or the other one if either is NaN."""
    return np.where(isnan(x), y, np.where(isnan(y), x, minimum(x, y)))


def fmax(x: Real, y: Real) -> Real:
    return np.where(isnan(x), y, np.where(isnan(y), x, maximum(x, y)))


def radians(x: Real) -> Real:
    return x * (like(x, math.pi) / 180)


def degrees(x: Real) -> Real:
    return x * (180 / like(x, math.pi))


def integer_power(base: Integer, exponent: Integer) -> Integer:
    """Return a power that wraps. With a negative exponent it is zero, unless the base is 1 or -1."""
    result = like(base, (exponent >= 0) | (abs(base) == 1))
    remaining = np.where(exponent < 0, exponent & 1, exponent)
    while remaining > 0:
        result = np.where(remaining & 1, result * base, result)
        base *= base
        remaining >>= 1
    return result


def _rounded_to_odd(x: Real) -> Real:
    """Return an f64 as an f32 that rounds to the same f16 or bf16.

    The f32 is cut toward zero, and its last bit records whether that lost anything. So it lies on a tie
    between two of those only if `x` does.
    """
    near = np.float32(x)
    return from_bits((to_bits(near) - np.int32(abs(near) > abs(x))) | np.int32(near != x))


def to_half(x: Real) -> Integer:
    """Return the bits of the f16 that is nearest to an f64."""
    return np.float16(_rounded_to_odd(x)).view(np.uint16)


def to_bfloat(x: Real) -> Integer:
    """Return the bits of the bf16 that is nearest to an f64."""
    return _rounded_to_odd(x).astype("bfloat16").view(np.uint16)
