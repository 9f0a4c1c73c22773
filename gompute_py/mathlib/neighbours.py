"""A float's neighbours and parts, and tests of nearness. Those that step through bits also take halves."""

import math
from typing import Any

import numpy as np

from gompute_py.mathlib.formats import Integer, Real, like, sloped_as


def _bits(x: Real) -> Integer:
    return x.view(np.int16 if x.itemsize == 2 else np.int32 if x.itemsize == 4 else np.int64)


def nextafter(x: Real, y: Real) -> Real:
    bits = _bits(x)
    stepped = np.where((y > x) == (x > 0), bits + 1, bits - 1).view(x.dtype)
    stepped = np.where(x == 0, np.copysign(like(bits, 1).view(x.dtype), y), stepped)
    # Between two zeros, C returns the second, and NumPy's f16 function the first.
    stepped = np.where(x == y, x if x.dtype == np.float16 else y, stepped)
    return sloped_as(np.where((x != x) | (y != y), math.nan, stepped), np.where(x == y, 0, x))


def spacing(x: Real) -> Real:
    """Return the step to the next float away from zero. As in NumPy, an f16 always steps upward."""
    # NumPy also steps upward from -0, where ml_dtypes does not.
    upward = True if x.dtype == np.float16 else ~np.signbit(x) if x.itemsize == 2 else x >= 0
    step = nextafter(x, np.where(upward, like(x, math.inf), -math.inf)) - x
    return sloped_as(np.where(np.isinf(x), math.nan, step), like(x, 0))


def ulp(x: Real) -> Real:
    size = abs(x)
    below_largest = np.where(size == np.finfo(x.dtype).max, 0.75 * size, size)
    return np.where(np.isinf(x), size, spacing(below_largest))


def stepped_toward(x: Real, y: Real, steps: Integer) -> Real:
    """Return the f64 that is some steps from `x` toward `y`, but not past it. `steps` is a u64."""
    sign = np.uint64(1 << 63)
    start, end = x.view(np.uint64), y.view(np.uint64)
    size, end_size = start & ~sign, end & ~sign
    if (start ^ end) & sign:
        bits = end if size + end_size <= steps else start - steps
        bits = (end & sign) | (steps - size) if size < steps < size + end_size else bits
    elif size > end_size:
        bits = start - steps if size - end_size >= steps else end
    else:
        bits = start + steps if end_size - size >= steps else end
    stepped = np.where((x != x) | (y != y), math.nan, bits.view(np.float64))
    return sloped_as(np.where(steps == 0, x, stepped), np.where(x == y, 0, x))


def modf(x: Real) -> tuple[Real, Real]:
    whole = np.trunc(x)
    return sloped_as(np.copysign(np.where(np.isinf(x), 0, x - whole), x), x), whole


def heaviside(x: Real, at_zero: Real) -> Real:
    return np.where(x != x, x, np.where(x == 0, at_zero, like(x, x > 0)))


def finite(x: Real, nan: Real, largest: Real, lowest: Real) -> Real:
    return np.where(x != x, nan, np.where(x == math.inf, largest, np.where(x == -math.inf, lowest, x)))


def is_close_to(x: Any, y: Any, rtol: Real, atol: Real, equal_nan: Any) -> Any:
    """Return NumPy's `isclose`, whose tolerance is relative to `y` alone."""
    close = (np.less_equal(abs(x - y), atol + rtol * abs(y)) & np.isfinite(y)) | (x == y)
    return close | (np.isnan(x) & np.isnan(y) & bool(equal_nan))


def are_close(x: Any, y: Any, rel_tol: Real, abs_tol: Real) -> Any:
    """Return Python's `isclose`, which is symmetric."""
    gap = abs(x - y)
    within = (gap <= rel_tol * abs(y)) | (gap <= rel_tol * abs(x)) | (gap <= abs_tol)
    return (x == y) | (within & ~np.isinf(x) & ~np.isinf(y))
