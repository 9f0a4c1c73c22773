"""Kernel functions that neither `math` nor NumPy has. In plain Python they give a kernel's results."""

from functools import reduce
from typing import Any

import numpy as np

from gompute_py.core.dtypes import F32, WEAK_FLOAT, DType, ScalarType, is_half, promote, type_of_number


def math_type(*types: ScalarType) -> ScalarType:
    """Return a `math` function's result type, which is its float arguments' or else a weak float."""
    return reduce(promote, (t for t in types if t.kind == "f"), WEAK_FLOAT)


def _as_floats(name: str, *values: Any) -> tuple[ScalarType, list[Any]]:
    types = [t for t in map(type_of_number, map(_scalar, values)) if t and t.kind != "c"]
    if len(types) < len(values):
        raise TypeError(f"{name} takes real numbers. To apply it to arrays, call it in a kernel")
    result = math_type(*types)
    return result, [result.dtype.type(value) for value in values]


def _scalar(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value


def fma(a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, rounded once. A kernel never fuses a multiplication and an addition otherwise."""
    from fractions import Fraction  # Only plain Python needs it, and it would slow every start.

    with np.errstate(all="ignore"):
        result, (x, y, z) = _as_floats("fma", a, b, c)
        if not (np.isfinite(x) and np.isfinite(y)) or x == 0 or y == 0:
            value = x * y + z
        elif not np.isfinite(z):
            value = z
        else:
            exact = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
            value = result.dtype.type(_round_to(exact, F32 if is_half(result.dtype) else result.dtype))
    return float(value) if result.weak else value


def _round_to(exact: Any, dtype: DType) -> Any:
    """Return the float of this dtype that is nearest to a `Fraction`, with ties to even."""
    info = np.finfo(dtype)
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()  # the denominator is 2**n
    unit = max(exponent, int(info.minexp)) - int(info.nmant)
    magnitude = np.ldexp(dtype.type(round(size / 2**unit if unit >= 0 else size * 2**-unit)), unit)
    return -magnitude if exact < 0 else magnitude


def rsqrt(x: Any) -> Any:
    """Return `1 / sqrt(x)`."""
    with np.errstate(all="ignore"):
        result, (value,) = _as_floats("rsqrt", x)
        wide = np.float32(value) if is_half(result.dtype) else value
        value = result.dtype.type(1 / np.sqrt(wide))
    return float(value) if result.weak else value
