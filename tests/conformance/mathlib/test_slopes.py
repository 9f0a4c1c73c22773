"""The first and second derivatives of each math function, against mpmath's numerical ones."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest

import gompute_py as g
from gompute_py.ir.math_functions import STEPWISE, Math, Slopes
from gompute_py.mathlib.slopes import SLOPES
from tests.support import assert_same_bits, run

POSITIVE = [1e-6, 0.01, 0.3, 0.31, 0.33, 0.7, 0.99, 1.01, 1.7, 2.9, 3.1, 5.5, 9.3]
REAL = [0, *POSITIVE, *(-x for x in POSITIVE)]
UNIT = [x for x in REAL if abs(x) < 1]
FRACTIONS = [1e-9, *(x for x in POSITIVE if x < 1), 0.5]
FAR = [24.3, 26.1, 80.7, 1000.3]
OFF_POLES = [*POSITIVE, 25.2, -0.3, -0.5, -1.7, -6.4]


def ndtri(p):
    return mp.sqrt(2) * mp.erfinv(2 * p - 1)


def scaled_bessel(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


# Each function's name in NumPy or SciPy, its exact form, and the points at which to differentiate it.
UNARY = {
    Math.EXP: ("exp", mp.exp, REAL),
    Math.EXP2: ("exp2", lambda x: 2**x, REAL),
    Math.EXPM1: ("expm1", mp.expm1, [*REAL, -40]),
    Math.LOG: ("log", mp.log, POSITIVE + FAR),
    Math.LOG2: ("log2", lambda x: mp.log(x, 2), POSITIVE),
    Math.LOG10: ("log10", mp.log10, POSITIVE),
    Math.LOG1P: ("log1p", mp.log1p, UNIT + FAR),
    Math.SIN: ("sin", mp.sin, REAL + FAR),
    Math.COS: ("cos", mp.cos, REAL + FAR),
    Math.TAN: ("tan", mp.tan, REAL),
    Math.ASIN: ("arcsin", mp.asin, UNIT),
    Math.ACOS: ("arccos", mp.acos, UNIT),
    Math.ATAN: ("arctan", mp.atan, REAL + FAR),
    Math.SINH: ("sinh", mp.sinh, REAL),
    Math.COSH: ("cosh", mp.cosh, REAL),
    Math.TANH: ("tanh", mp.tanh, [*REAL, 30]),
    Math.ASINH: ("arcsinh", mp.asinh, REAL + FAR),
    Math.ACOSH: ("arccosh", mp.acosh, [1.01, 1.7, *FAR]),
    Math.ATANH: ("arctanh", mp.atanh, UNIT),
    Math.CBRT: ("cbrt", lambda x: mp.sign(x) * mp.cbrt(abs(x)), REAL[1:]),
    Math.RSQRT: (g.rsqrt, lambda x: 1 / mp.sqrt(x), POSITIVE),
    Math.SINC: ("sinc", mp.sincpi, REAL + FAR),
    Math.FREXP: (lambda x: np.frexp(x)[0], lambda x: mp.frexp(x)[0], REAL[1:]),
    Math.LDEXP: (lambda x: np.ldexp(x, -3), lambda x: x / 8, REAL),
    Math.ERF: ("erf", mp.erf, REAL[:11]),
    Math.ERFC: ("erfc", mp.erfc, REAL[:13]),
    Math.GAMMA: ("gamma", mp.gamma, OFF_POLES),
    Math.LGAMMA: (math.lgamma, lambda x: mp.log(abs(mp.gamma(x))), OFF_POLES),
    Math.GAMMALN: ("gammaln", lambda x: mp.log(abs(mp.gamma(x))), OFF_POLES + FAR),
    Math.DIGAMMA: ("psi", mp.digamma, OFF_POLES + FAR),
    Math.ERFCX: ("erfcx", lambda x: mp.exp(x * x) * mp.erfc(x), REAL[:-1] + FAR),
    Math.ERFINV: ("erfinv", mp.erfinv, UNIT),
    Math.NDTR: ("ndtr", mp.ncdf, REAL),
    Math.LOG_NDTR: ("log_ndtr", lambda x: mp.log(mp.ncdf(x)), REAL + [-x for x in FAR]),
    Math.NDTRI: ("ndtri", ndtri, FRACTIONS),
    Math.EXPIT: ("expit", mp.sigmoid, [*REAL, 40, -40]),
    Math.LOGIT: ("logit", lambda p: mp.log(p / (1 - p)), FRACTIONS),
    Math.LOG_EXPIT: ("log_expit", lambda x: mp.log(mp.sigmoid(x)), [*REAL, 40, -40]),
    Math.I0: ("i0", functools.partial(mp.besseli, 0), REAL),
    Math.I1: ("i1", functools.partial(mp.besseli, 1), REAL),
    Math.I0E: ("i0e", scaled_bessel(0), [*REAL[1:], *FAR, -30]),
    Math.I1E: ("i1e", scaled_bessel(1), [*REAL[1:], *FAR, -30]),
    Math.J0: ("j0", mp.j0, REAL + FAR),
    Math.J1: ("j1", mp.j1, REAL + FAR),
    Math.Y0: ("y0", functools.partial(mp.bessely, 0), POSITIVE[1::3]),
    Math.Y1: ("y1", functools.partial(mp.bessely, 1), POSITIVE[1::3]),
    "sqrt": ("sqrt", mp.sqrt, POSITIVE),
}
POSITIVE_PAIRS = [(0.3, 0.7), (1.7, 0.31), (5.5, 2.9), (0.01, 9.3), (2.9, 2)]
PAIRS = [*POSITIVE_PAIRS, (-1.7, 0.7), (5.5, -0.33), (-0.3, -3.1)]
BINARY = {
    Math.POW: ("power", mp.power, [*POSITIVE_PAIRS, (1.7, 0), (0.3, -3.1), (2.9, 1)]),
    Math.ATAN2: ("arctan2", mp.atan2, [*PAIRS, (0, 1)]),
    Math.HYPOT: ("hypot", mp.hypot, [*PAIRS, (0, 1)]),
    Math.FMOD: ("fmod", lambda a, b: a - b * int(a / b), PAIRS),
    Math.DIVMOD: ("remainder", lambda a, b: a - b * mp.floor(a / b), PAIRS),
    Math.REMAINDER: (math.remainder, lambda a, b: a - b * mp.nint(a / b), PAIRS),
    Math.MINIMUM: ("minimum", min, PAIRS),
    Math.MAXIMUM: ("maximum", max, PAIRS),
    Math.FMIN: ("fmin", min, PAIRS),
    Math.FMAX: ("fmax", max, PAIRS),
    Math.LOGADDEXP: ("logaddexp", lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), [*PAIRS, (1, 1), (40, 0)]),
    Math.LOGADDEXP2: ("logaddexp2", lambda a, b: mp.log(2**a + 2**b, 2), [*PAIRS, (1, 1)]),
    Math.BETA: ("beta", mp.beta, POSITIVE_PAIRS),
    Math.BETALN: ("betaln", lambda a, b: mp.log(mp.beta(a, b)), POSITIVE_PAIRS),
    Math.XLOGY: ("xlogy", lambda a, b: a * mp.log(b), [*POSITIVE_PAIRS, (0, 2)]),
    Math.XLOG1PY: ("xlog1py", lambda a, b: a * mp.log1p(b), [*POSITIVE_PAIRS, (0, 2)]),
    "divide": ("divide", lambda a, b: a / b, PAIRS),
    "copysign": ("copysign", lambda a, b: abs(a) * mp.sign(b), PAIRS),
    "fma": (lambda a, b: g.fma(a, b, a), lambda a, b: a * b + a, PAIRS),
}
CASES = UNARY | BINARY
# The error allowed, in epsilons of the derivative plus what rounding the arguments would do to it.
MOST_ERROR, MOST_SECOND_ERROR = 8, 200
# These slopes are differences of two functions, and so are only this accurate.
CANCELLING = {Math.BETA: 2000, Math.BETALN: 2000, Math.I0E: 60, Math.I1E: 60}


def test_every_function_has_a_case():
    flat = {each.function for each in STEPWISE} - {each.function for each in SLOPES}
    assert set(Math) - CASES.keys() == flat | {Math.TO_HALF, Math.TO_BFLOAT, Math.PHILOX}
    assert Slopes(Math.SIGN) in STEPWISE and flat == {Math.SIGN}


@functools.cache
def make_spec(key, special):
    """Return a map of the derivatives for each argument, and then of the derivatives of each of those."""
    function, argnums = CASES[key][0], (0, 1) if key in BINARY else (0,)
    if isinstance(function, str):
        function = getattr(np, function, None) or getattr(special, function)
    first = g.grad((lambda a, b: function(a, b)) if key in BINARY else lambda x: function(x), argnums)
    return g.grad(first, argnums, with_value=True)


@functools.cache
def exact_derivatives(key):
    """Return the points, and each derivative up to the third by its orders. f32 holds the points exactly."""
    _, function, points = CASES[key]
    points = np.array(points, g.f32).reshape(len(points), -1).astype(float)
    orders = [order for order in np.ndindex((4,) * points.shape[1]) if 0 < sum(order) <= 3]
    with mp.workdps(25):
        return points, {
            order: np.array([float(mp.diff(function, tuple(map(mp.mpf, point)), order)) for point in points])
            for order in orders
        }


@pytest.mark.parametrize("dtype", [g.f32, g.f64])
@pytest.mark.parametrize("key", CASES, ids=lambda key: getattr(key, "name", key))
@pytest.mark.sampled(every=9)
def test_the_derivatives_are_mpmaths(key, dtype, special):
    points, exact = exact_derivatives(key)
    steps = list(np.eye(points.shape[1], dtype=int))
    orders = [*steps, *(first + second for first in steps for second in steps)]
    for found, order in zip(make_spec(key, special)(*points.T.astype(dtype)), orders, strict=True):
        wanted = exact[tuple(order)]
        scale = abs(wanted) + sum(
            abs(x * exact[tuple(order + step)]) for x, step in zip(points.T, steps, strict=True)
        )
        most = CANCELLING.get(key, MOST_ERROR)
        if order.sum() == 2:  # It is computed from terms of the first derivative's size.
            scale, most = scale + sum(abs(exact[tuple(step)]) for step in steps), max(most, MOST_SECOND_ERROR)
        errors = abs(found - wanted) / (np.finfo(dtype).eps * scale + 1e-30)
        assert (errors <= most).all(), (order, points[np.argmax(errors)], errors.max())


@pytest.mark.parametrize("key", CASES, ids=lambda key: getattr(key, "name", key))
@pytest.mark.sampled(every=17)
def test_a_gpu_gives_the_cpus_bits(gpu, key, special):
    points = np.array(CASES[key][2], float).reshape(len(CASES[key][2]), -1).T
    edges = np.array([0, -0.0, 1, -1, 1e-40, 1e30, np.inf, -np.inf, np.nan])
    inputs = [np.concatenate([column, np.roll(edges, k)]) for k, column in enumerate(points)]
    inputs = [each.astype(g.f32 if list(CASES).index(key) % 2 else g.f64) for each in inputs]
    spec = make_spec(key, special)
    for found, expected in zip(run(gpu, spec, *inputs), spec(*inputs), strict=True):
        assert_same_bits(found, expected, *inputs)
