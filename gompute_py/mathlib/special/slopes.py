"""The derivatives of the special functions, under the rules of `mathlib.slopes`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gompute_py.ir.math_functions import Math
from gompute_py.mathlib.formats import Real, like, operation, per_type
from gompute_py.mathlib.sequences import horner

_ROOT_PI, _ROOT_2, _ROOT_2PI = math.sqrt(math.pi), math.sqrt(2), math.sqrt(2 * math.pi)
# Each polynomial has its highest power first.
_BERNOULLI = (43867 / 798, -3617 / 510, 7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)
_I1_SERIES = tuple(
    (2 * k + 1) / (2 * 4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(10, -1, -1)
)
_FAR = 25  # From here, the asymptotic series of the scaled Bessel functions reach an f64's precision.


def _far_series(order: int) -> tuple[float, ...]:
    """Return the polynomial in 1 / x that the slope of a scaled Bessel function is, times -x**1.5."""
    terms = [1 / _ROOT_2PI]
    for k in range(1, 22):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    return tuple(term * (k + 0.5) for k, term in enumerate(terms))[::-1]


_I0E_FAR, _I1E_FAR = _far_series(0), _far_series(1)


def _digamma(x: Real) -> Real:
    return operation("DIGAMMA", x)


def _trigamma(x: Real, y: Real) -> Real:
    """Reflect `x` if it is low, step it up to where the asymptotic series holds, and sum that."""
    is_low = x < 0.5
    z, total = np.where(is_low, 1 - x, x), like(x, 0)
    for _ in range(12):
        total += 1 / (z * z)
        z += 1
    r = 1 / z
    total += r + r * r * (0.5 + r * horner(_BERNOULLI, r * r, like(x, 0)))
    if is_low:
        return (math.pi / np.sin(math.pi * (x - np.rint(x)))) ** 2 - total
    return total


def _betaln(a: Real, b: Real, y: Real) -> tuple[Real, Real]:
    both = _digamma(a + b)
    return _digamma(a) - both, _digamma(b) - both


def _beta(a: Real, b: Real, y: Real) -> tuple[Real, Real]:
    by_a, by_b = _betaln(a, b, y)
    return y * by_a, y * by_b


def _erfcx(x: Real, y: Real) -> Real:
    """The two terms cancel as `x` grows. Their difference is the tail of Laplace's continued fraction."""
    if not x > 3:
        return 2 * x * y - 2 / _ROOT_PI
    tail = like(x, 0)
    for k in range(per_type(x, 16, 44), 0, -1):
        tail = like(x, k) / 2 / (x + tail)
    return -2 * tail * y


def _density(x: Real) -> Real:
    return np.exp(-0.5 * x * x) / _ROOT_2PI


def _log_ndtr(x: Real, y: Real) -> Real:
    if x < 0:
        return _ROOT_2 / _ROOT_PI / operation("ERFCX", -x / _ROOT_2)
    return _density(x) / operation("NDTR", x)


def _near_zero(square: Real) -> Real:
    """Return the slope of I1, given the square of a small argument. Its negative gives the slope of J1."""
    return horner(_I1_SERIES, square, like(square, 0))


def _far(x: Real, series: tuple[float, ...]) -> Real:
    r = 1 / abs(x)
    return -r * np.sqrt(r) * horner(series[per_type(x, 12, 0) :], r, like(x, 0))


def _i0e(x: Real, y: Real) -> Real:
    return np.sign(x) * _far(x, _I0E_FAR) if abs(x) > _FAR else operation("I1E", x) - np.sign(x) * y


def _i1e(x: Real, y: Real) -> Real:
    if abs(x) < 1:
        return np.exp(-abs(x)) * _near_zero(x * x) - np.sign(x) * y
    return _far(x, _I1E_FAR) if abs(x) > _FAR else operation("I0E", x) - y / x - abs(y)


def _weighted_log(weight: Real, x: Real, logarithm: Real) -> tuple[Any, ...]:
    """Where the weight is zero and the logarithm is not finite, the result is zero on all sides."""
    is_live = (weight != 0) | ~(x <= 0)
    return logarithm, weight / x, is_live, is_live


SLOPES: dict[Math, Callable[..., Any]] = {
    Math.GAMMA: lambda x, y: y * _digamma(x),
    Math.LGAMMA: lambda x, y: _digamma(x),
    Math.GAMMALN: lambda x, y: _digamma(x),
    Math.DIGAMMA: _trigamma,
    Math.BETA: _beta,
    Math.BETALN: _betaln,
    Math.ERF: lambda x, y: 2 / _ROOT_PI * np.exp(-x * x),
    Math.ERFC: lambda x, y: -2 / _ROOT_PI * np.exp(-x * x),
    Math.ERFCX: _erfcx,
    Math.ERFINV: lambda x, y: _ROOT_PI / 2 * np.exp(y * y),
    Math.NDTR: lambda x, y: _density(x),
    Math.LOG_NDTR: _log_ndtr,
    Math.NDTRI: lambda x, y: _ROOT_2PI * np.exp(0.5 * y * y),
    Math.EXPIT: lambda x, y: y * operation("EXPIT", -x),
    Math.LOGIT: lambda x, y: np.where(y == y, 1 / (x * (1 - x)), y),
    Math.LOG_EXPIT: lambda x, y: operation("EXPIT", -x),
    Math.XLOGY: lambda a, b, y: _weighted_log(a, b, np.log(b)),
    Math.XLOG1PY: lambda a, b, y: _weighted_log(a, 1 + b, np.log1p(b)),
    Math.I0: lambda x, y: operation("I1", x),
    Math.I1: lambda x, y: _near_zero(x * x) if abs(x) < 1 else operation("I0", x) - y / x,
    Math.I0E: _i0e,
    Math.I1E: _i1e,
    Math.J0: lambda x, y: -operation("J1", x),
    Math.J1: lambda x, y: _near_zero(-x * x) if abs(x) < 1 else operation("J0", x) - y / x,
    Math.Y0: lambda x, y: -operation("Y1", x),
    Math.Y1: lambda x, y: operation("Y0", x) - y / x,
}
