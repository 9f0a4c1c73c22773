"""The derivative of each math function, in the form that `Slopes` describes. The last argument is the result.

A slope is differentiated in its turn for a second derivative. So a special case for one point of a smooth
curve must be right near that point too, as a series is and as a constant is not.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gompute_py.core.intrinsics import rsqrt
from gompute_py.ir.math_functions import Math, Slopes
from gompute_py.mathlib.arithmetic import is_between
from gompute_py.mathlib.formats import Real, like, operation, per_type, rarely, smallest_normal
from gompute_py.mathlib.sequences import horner
from gompute_py.mathlib.special import slopes as special

_LN2, _LOG2_E, _LOG10_E = 0.6931471805599453, 1.4426950408889634, 0.4342944819032518
# The slope of sin(t) / t is t times this polynomial in t * t.
_SINC = tuple((-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(11, 0, -1))


def _tanh(x: Real, y: Real) -> Real:
    """Near 1, the result has lost the digits that its slope is made of, so the slope does not use it."""
    decay = np.exp(2 * np.where(x < 0, x, -x))  # `abs` would leave a kink in the higher derivatives.
    return 4 * decay / ((1 + decay) * (1 + decay))


def _sinc(x: Real, y: Real) -> Real:
    t = math.pi * x
    if abs(t) < 1:
        return math.pi * t * horner(_SINC[per_type(x, 5, 0) :], t * t, like(x, 0))
    whole = np.rint(x)  # The angle is reduced before it is rounded.
    cosine = np.cos(math.pi * (x - whole))
    return (np.where(np.rint(whole / 2) * 2 == whole, cosine, -cosine) - y) / x


def _power(x: Real, n: Real, y: Real) -> tuple[Any, ...]:
    """As in torch, `0 ** n` has no slope in a positive `n`, and `x ** 0` has none at zero."""
    by_base = n * (y / x)
    if rarely(not is_between(abs(y), smallest_normal(x), math.inf) or x == 0):
        by_base = n * x ** (n - 1)
    return by_base, y * np.log(x), (n != 0) | (by_base == by_base), (x != 0) | (n < 0)


def _atan2(a: Real, b: Real, y: Real) -> tuple[Any, ...]:
    length = np.hypot(a, b)
    return b / length / length, -a / length / length, length != 0, length != 0


def _remainder(a: Real, b: Real, y: Real) -> tuple[Real, Real]:
    return like(a, 1), -np.rint((a - y) / b)


def _maximum(a: Real, b: Real, y: Real) -> tuple[Any, ...]:
    """As in torch, equal operands share the slope."""
    share = np.where(a == b, 0.5, like(a, 1))
    return share, share, ~(a < b), ~(b < a)


def _fmax(a: Real, b: Real, y: Real) -> tuple[Any, ...]:
    """As in torch, the first of two equal operands has all of the slope."""
    is_first = (a >= b) | (b != b)
    return like(a, 1), like(a, 1), is_first, ~is_first


def _logaddexp(a: Real, b: Real, y: Real, scale: float = 1.0) -> tuple[Real, Real]:
    gap = np.where((a == b) & np.isinf(a), 0, a - b) * scale
    return operation("EXPIT", gap), operation("EXPIT", -gap)


_SLOPES: dict[Math, Callable[..., Any]] = {
    Math.EXP: lambda x, y: y,
    Math.EXP2: lambda x, y: y * _LN2,
    Math.EXPM1: lambda x, y: np.exp(x),
    Math.LOG: lambda x, y: 1 / x,
    Math.LOG2: lambda x, y: _LOG2_E / x,
    Math.LOG10: lambda x, y: _LOG10_E / x,
    Math.LOG1P: lambda x, y: 1 / (1 + x),
    Math.SIN: lambda x, y: np.cos(x),
    Math.COS: lambda x, y: -np.sin(x),
    Math.TAN: lambda x, y: 1 + y * y,
    Math.ASIN: lambda x, y: rsqrt((1 - x) * (1 + x)),
    Math.ACOS: lambda x, y: -rsqrt((1 - x) * (1 + x)),
    Math.ATAN: lambda x, y: 1 / (1 + x * x),
    Math.SINH: lambda x, y: np.cosh(x),
    Math.COSH: lambda x, y: np.sinh(x),
    Math.TANH: _tanh,
    Math.ASINH: lambda x, y: 1 / np.hypot(x, 1),
    Math.ACOSH: lambda x, y: rsqrt(x - 1) * rsqrt(x + 1),
    Math.ATANH: lambda x, y: 1 / ((1 - x) * (1 + x)),
    Math.CBRT: lambda x, y: 1 / (3 * y * y),
    Math.RSQRT: lambda x, y: -0.5 * y / x,
    Math.SINC: _sinc,
    Math.POW: _power,
    Math.ATAN2: _atan2,
    Math.HYPOT: lambda a, b, y: (a / y, b / y, y != 0, y != 0),
    Math.FMOD: _remainder,
    Math.REMAINDER: _remainder,
    Math.MINIMUM: lambda a, b, y: _maximum(b, a, y),
    Math.MAXIMUM: _maximum,
    Math.FMIN: lambda a, b, y: _fmax(-a, -b, y),
    Math.FMAX: _fmax,
    Math.LOGADDEXP: _logaddexp,
    Math.LOGADDEXP2: lambda a, b, y: _logaddexp(a, b, y, _LN2),
    Math.FREXP: lambda x, y: np.ldexp(like(x, 1), -np.frexp(x)[1]),
    Math.LDEXP: lambda x, n, y: np.ldexp(like(x, 1), n),
    **special.SLOPES,
}
SLOPES = {Slopes(function): rule for function, rule in _SLOPES.items()} | {Slopes(Math.DIVMOD, 1): _remainder}
