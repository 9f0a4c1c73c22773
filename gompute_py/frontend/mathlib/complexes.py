"""Complex functions. Each takes its numbers as real and imaginary parts."""

from typing import Any

import numpy as np

from gompute_py.frontend.mathlib import basic
from gompute_py.frontend.mathlib.formats import Real


def multiply(a: Real, b: Real, c: Real, d: Real) -> tuple[Real, Real]:
    return a * c - b * d, a * d + b * c


def divide(a: Real, b: Real, c: Real, d: Real) -> tuple[Real, Real]:
    """Smith's method, rounded as NumPy rounds it."""
    flat = abs(c) >= abs(d)
    large, small = (c, d) if flat else (d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = np.where(flat, a + b * ratio, a * ratio + b) * scale
    imag = np.where(flat, b - a * ratio, b * ratio - a) * scale
    zero = (c == 0) & (d == 0)
    return np.where(zero, a * np.inf, real), np.where(zero, b * np.inf, imag)


def conjugate(a: Real, b: Real) -> tuple[Real, Real]:
    return a, -b


def isnan(a: Real, b: Real) -> Any:
    return basic.isnan(a) | basic.isnan(b)


def isinf(a: Real, b: Real) -> Any:
    return basic.isinf(a) | basic.isinf(b)


def isfinite(a: Real, b: Real) -> Any:
    return basic.isfinite(a) & basic.isfinite(b)
