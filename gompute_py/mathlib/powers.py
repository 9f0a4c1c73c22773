"""Powers and roots, and a float's own exponent."""

import math

import numpy as np

from gompute_py.core.intrinsics import fma
from gompute_py.mathlib.arithmetic import (
    clamped,
    exact_product,
    flip_sign,
    is_between,
    normalised_bits,
    scaled,
    twice_bias,
)
from gompute_py.mathlib.exponential import exp_limit, unscaled_exp
from gompute_py.mathlib.formats import (
    Integer,
    Real,
    exponent_bias,
    fraction_bits,
    fraction_mask,
    from_bits,
    in_any_lane,
    like,
    per_type,
    rarely,
    to_bits,
)
from gompute_py.mathlib.logarithm import precise_log


def power(x: Real, y: Real) -> Real:
    """Return a power. A square is a product, as in NumPy, so a parameter of 2 costs what the literal does."""
    return np.where(y == 2, x * x, _general_power(x, y)) if in_any_lane(y != 2) else x * x


def _general_power(x: Real, y: Real) -> Real:
    log_head, log_tail = precise_log(abs(x))
    head, tail = exact_product(y, log_head)
    value, bits = unscaled_exp(head, fma(y, log_tail, tail), 0)
    result = from_bits(to_bits(value) + (bits << fraction_bits(x)))
    # An argument that is not finite, or a zero x, leaves a NaN or an infinity in `head`.
    # A constant y folds the tests on it. If it is 0.5, all of the above is then dead code.
    if rarely(~(abs(head) < per_type(x, 87.0, 708.0)) | (x < 0) | (y == 0.5)):
        beyond = np.where(head > 0, like(x, math.inf), 0)
        magnitude = np.where(abs(head) < exp_limit(x), scaled(value, bits + twice_bias(x)), beyond)
        result = _special_power(x, y, magnitude)
    return result


def _special_power(x: Real, y: Real, magnitude: Real) -> Real:
    """Apply C99's special cases. `magnitude` is |x|**y, wherever both are finite and x is not zero."""
    size = abs(x)
    extreme = (size == 0) | (size == math.inf) | (abs(y) == math.inf)
    result = np.where(extreme, np.where((size > 1) == (y > 0), like(x, math.inf), 0), magnitude)
    whole = np.trunc(y) == y
    odd = whole & (np.trunc(0.5 * y) != 0.5 * y)
    result = np.where(odd, flip_sign(result, to_bits(x)), result)
    result = np.where((x != x) | (y != y) | ((x < 0) & ~whole & ~extreme), math.nan, result)
    result = np.where((y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1, result)
    return np.where(y == 0.5, np.where(x == -math.inf, math.inf, abs(np.sqrt(x))), result)


def rsqrt(x: Real) -> Real:
    return 1 / np.sqrt(x)


def cbrt(x: Real) -> Real:
    small = abs(x) < per_type(x, 2.0**-60, 2.0**-600)
    size = abs(x) * np.where(small, like(x, per_type(x, 2.0**90, 2.0**600)), 1)
    # A float's bits are nearly its logarithm, so a third of them give size**(-1/3) within 4%.
    unused = 8 * x.itemsize - 32
    origin = int((exponent_bias(x) - 0.05) * 4 / 3 * (1 << (fraction_bits(x) - unused)))
    guess = origin - np.uint32(to_bits(size) >> unused) // 3
    inverse = from_bits(like(to_bits(x), guess) << unused)
    for _ in per_type(x, (1,), (1, 2)):
        # The binomial series of (1 - error)**(-1/3).
        error = fma(-size * inverse, inverse * inverse, 1)
        inverse = fma(inverse * error, fma(fma(error, 14 / 81, 2 / 9), error, 1 / 3), inverse)

    # One step of Newton's method from an exact residual, so that a cube gives its root.
    root = size * inverse * inverse
    square, square_tail = exact_product(root, root)
    residual = fma(-square_tail, root, fma(-square, root, size))
    root = fma(residual, inverse * inverse * (1 / 3), root)
    root *= np.where(small, like(x, per_type(x, 2.0**-30, 2.0**-200)), 1)
    return np.where((x == 0) | (size == math.inf), x, np.copysign(root, x))


def hypot(x: Real, y: Real) -> Real:
    a, b = abs(x), abs(y)
    large, small = (a, b) if a > b else (b, a)
    edge, step = per_type(x, (2.0**50, 2.0**100), (2.0**450, 2.0**700))
    shrink, grow = large > edge, large < 1 / edge
    there = np.where(shrink, 1 / step, np.where(grow, step, like(x, 1)))
    back = np.where(shrink, step, np.where(grow, 1 / step, like(x, 1)))
    large, small = large * there, small * there
    length = np.sqrt(fma(large, large, small * small)) * back
    return np.where((a == math.inf) | (b == math.inf), math.inf, length)


def frexp(x: Real) -> tuple[Real, Integer]:
    bits = normalised_bits(abs(x))
    fraction = np.copysign(from_bits((bits & fraction_mask(x)) | to_bits(like(x, 0.5))), x)
    exponent = (bits >> fraction_bits(x)) - (exponent_bias(x) - 1)
    ordinary = is_between(abs(x), per_type(x, 2.0**-149, 2.0**-1074), math.inf)
    return np.where(ordinary, fraction, x), np.where(ordinary, exponent, 0)


def ldexp(x: Real, n: Integer) -> Real:
    fraction, exponent = frexp(x)
    total = exponent + like(exponent, clamped(n, 4096))
    return scaled(fraction, clamped(total, per_type(x, 160, 1100)) + twice_bias(x))
