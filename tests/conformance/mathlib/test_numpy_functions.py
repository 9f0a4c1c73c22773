"""NumPy's exact functions give NumPy's own types and bits."""

import functools
import operator

import numpy as np
import pytest

import gompute_py as g
from tests.support import DTYPES, INTEGERS, REALS, assert_same_bits, edge_values, random_values, run

UFUNCS = {value for value in vars(np).values() if isinstance(value, np.ufunc)}


def values(dtype, count=40):
    return np.concatenate([edge_values(dtype), random_values(np.random.default_rng(0), dtype, count)])


def assert_as_numpy(backend, kernel, *inputs, **params):
    """The kernel returns a tuple, and NumPy runs it on whole arrays."""
    with np.errstate(all="ignore"):
        expected = kernel(*inputs, **params)
    for k, pair in enumerate(zip(run(backend, kernel, *inputs, **params), expected, strict=True)):
        assert_same_bits(*pair, *inputs, what=f"result {k}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_every_ufunc_has_each_of_numpys_loops_but_for_dates_and_matrices(dtype):
    left_out = {ufunc for ufunc in UFUNCS if ufunc.signature or ufunc is np.isnat}
    assert {ufunc.__name__ for ufunc in left_out} <= {"isnat", "matmul", "matvec", "vecdot", "vecmat"}
    if np.dtype(dtype).kind == "c":  # As in Python, complex numbers have no `<`.
        left_out |= {np.less, np.less_equal, np.greater, np.greater_equal}
    calls, expected = [], []
    for ufunc in sorted(UFUNCS - left_out, key=str):
        try:
            with np.errstate(all="ignore"):
                results = ufunc(*[dtype(1)] * ufunc.nin)
        except TypeError:
            continue
        calls.append((ufunc, ufunc.nin, ufunc.nout))
        expected += results if ufunc.nout > 1 else [results]
    assert len(calls) > 40

    def results_of(some):
        def kernel(x):
            results = ()
            for ufunc, inputs, outputs in some:
                result = ufunc(*(dtype(1), dtype(1))[:inputs])
                results += result if outputs > 1 else (result,)
            return results

        return g.map(kernel)(0)

    found = [result for part in np.array_split(calls, 4) for result in results_of(tuple(map(tuple, part)))]
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got + 0, wanted + 0, rtol=1e-3 if got.itemsize == 2 else 1e-6)


@pytest.mark.parametrize("dtype", [g.f16, g.f32, g.f64, g.i8])
@pytest.mark.slow
def test_a_floats_neighbours_and_parts(backend, dtype):
    def kernel(x, y):
        return np.nextafter(x, y), np.spacing(x), *np.modf(x), np.heaviside(x, y)

    assert_as_numpy(backend, kernel, *np.meshgrid(values(dtype), edge_values(dtype)))


@pytest.mark.parametrize("dtype", INTEGERS[::-1])
@pytest.mark.slow
def test_divisors_and_multiples(backend, dtype):
    def kernel(x, y):
        return np.gcd(x, y), np.lcm(x, y), np.reciprocal(x | (x == 0))

    assert_as_numpy(backend, kernel, *np.meshgrid(values(dtype, 10), edge_values(dtype)))


def test_the_reciprocal_of_an_integer_zero_is_zero():
    assert run("cpu", lambda n: np.reciprocal(n), [0, 1, -1, 2]).tolist() == [0, 1, -1, 0]


def test_float_power_computes_in_f64():
    x = np.array([3, -2, 100], g.i8)
    assert_as_numpy("cpu", lambda x: (np.float_power(x, 7), np.float_power(g.f32(2), x)), x)


@pytest.mark.parametrize("dtype", DTYPES[::-1])
@pytest.mark.sampled(every=14)
def test_tests_and_replacements(dtype):
    three = dtype(3) if np.dtype(dtype).kind == "u" else 3  # NumPy refuses an int among unsigned choices.

    def kernel(x, y):
        chosen = np.select((x == y, x != 1), (x, three)), np.select((x == y,), (1,), default=y * 0.5)
        cleaned = np.nan_to_num(x), np.nan_to_num(x, nan=1.5, posinf=7, neginf=-7)
        close = np.isclose(x, y), np.isclose(x, 1.0, rtol=0.5, atol=1), np.isclose(x, y, equal_nan=True)
        return *chosen, *cleaned, *close, np.isreal(x), np.iscomplex(x), np.real(x), np.imag(x)

    assert_as_numpy("cpu", kernel, *np.meshgrid(values(dtype), edge_values(dtype)))


@pytest.mark.parametrize("dtype", REALS[:0:-1])
@pytest.mark.sampled(every=11)
@pytest.mark.filterwarnings("ignore:numpy.fix is deprecated")
def test_rounding_and_clipping(dtype):
    def kernel(x):
        clipped = np.clip(x, None, 3), np.clip(x, a_min=1, a_max=None), np.clip(x, min=2, max=5)
        return np.fix(x), np.round(x, 2), np.round(x, decimals=1), np.isposinf(x), np.isneginf(x), *clipped

    assert_as_numpy("cpu", kernel, values(dtype))


@pytest.mark.parametrize("dtype", [g.c64, g.c128])
@pytest.mark.slow
def test_a_complex_number_rounds_in_each_part(dtype):
    assert_as_numpy("cpu", lambda z: (np.round(z, 1), np.round(z)), values(dtype))


@pytest.mark.parametrize("dtype", [g.c64, g.c128, g.f16, g.f32, g.f64, g.i8, g.i64])
@pytest.mark.slow
def test_angle_and_sinc_have_numpys_types(dtype):
    def kernel(x):
        return np.angle(x), np.angle(x, deg=True), np.sinc(x / 16), np.sinc(x * 0)

    x = (np.arange(-9, 9) * (1 + 0.5j if np.dtype(dtype).kind == "c" else 1)).astype(dtype)
    for got, expected in zip(run("cpu", kernel, x), kernel(x), strict=True):
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(got.dtype).eps)


def test_sinc_is_exactly_zero_at_whole_numbers():
    x = np.array([0, -0.0, 1, -2, 2.0**70, np.inf, np.nan])
    assert_same_bits(run("cpu", lambda x: np.sinc(x), x), np.array([1, 1, 0, 0, 0, np.nan, np.nan]))


@pytest.mark.parametrize("ufunc", [np.logaddexp, np.logaddexp2])
@pytest.mark.parametrize("dtype", [g.f32, g.f64])
@pytest.mark.slow
def test_sums_of_exponentials_have_numpys_special_values(ufunc, dtype):
    x, y = np.meshgrid(edge_values(dtype), edge_values(dtype))
    with np.errstate(all="ignore"):
        expected = ufunc(x.astype(np.longdouble), y).astype(dtype)
    got = run("cpu", lambda x, y: ufunc(x, y), x, y)
    np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def test_reduce_over_a_tuple_as_sympy_prints_it():
    def kernel(x, y):
        tests = np.logical_and.reduce((x > 0, y > 0, x < y)), np.logical_or.reduce((x, y), axis=0)
        folds = functools.reduce(np.maximum, (x, y, 1)), functools.reduce(operator.sub, (x, y), 5)
        return *tests, *folds, np.logical_xor.reduce((x,)), np.minimum.reduce((x, y))

    assert_as_numpy("cpu", kernel, *np.meshgrid(np.arange(-2, 3, dtype=g.f32), np.arange(-2, 3)))


POINTS = -np.inf, -3.0, -0.0, 1.0, 1.0, 2.5, 7.0, 255.0
HEIGHTS = 1.0, 2.0, np.inf, np.inf, -4.0, 0.1, 0.1, 9.0


@pytest.mark.slow
def test_interp_over_tuples(backend):
    def kernel(x):
        plain = np.interp(x, POINTS, HEIGHTS), np.interp(x, POINTS[1:], HEIGHTS[1:], left=-1, right=np.nan)
        periodic = np.interp(x, (190, -190, 350, -350), (5, 10, 3, 4), period=360)
        return *plain, periodic, np.interp(x, (1,), (4,), 3, 5), np.interp(x, (0, 3, 7), (1j, 2, 0.1 - 3j))

    assert_as_numpy(backend, kernel, values(g.f32))


@pytest.mark.slow
def test_a_tuple_of_numbers_that_vary():
    spec = g.map(lambda x, y: (np.interp(x, (0, y, 9), (y, 1, x)), np.searchsorted((0, y, 9), x, "right")))
    x, y = np.meshgrid(np.arange(-1, 11) * 0.9, np.arange(1, 9, dtype=g.f32))
    for got, expected in zip(spec(x, y), spec.reference(x, y), strict=True):
        assert_same_bits(got, expected, x, y)


@pytest.mark.parametrize("dtype", [g.f32, g.f64, g.i8, g.u64])
@pytest.mark.sampled(every=4)
def test_searchsorted_and_polyval_over_tuples(dtype):
    def kernel(x):
        found = np.searchsorted(POINTS, x), np.searchsorted((*POINTS, np.nan), x, side="right")
        found += np.searchsorted((1, 2, 2**53 + 1), x), np.searchsorted((), x)
        rising = np.polynomial.polynomial.polyval(x, (1, -2, 3))
        return *found, np.polyval((2, -1, 3), x), np.polyval((g.f32(0.1), g.i8(2)), x), rising

    assert_as_numpy("cpu", kernel, values(dtype))


@pytest.mark.slow
def test_sequences_may_be_array_parameters(backend):
    def kernel(x, *, xp: g.Array[g.f32], fp: g.Array[g.i16]):
        found = np.searchsorted(xp, x), np.searchsorted(xp, x, "right")
        return *found, np.interp(x, xp, fp), np.polyval(fp, x), np.polynomial.polynomial.polyval(x, fp)

    spec, x, rng = g.map(kernel), values(g.f32), np.random.default_rng(1)
    with g.Kernel(spec, backend) as handle:
        for count in (1, 2, 7, 8, 9, 100):
            given = {"xp": np.sort(rng.choice(x[x == x], count)), "fp": rng.integers(-9, 9, count, g.i16)}
            with np.errstate(all="ignore"):
                for got, expected in zip(handle(x, **given), kernel(x, **given), strict=True):
                    assert_same_bits(got, expected, x, what=f"{count} entries")
        for points, heights in [(3, 2), (0, 0)]:
            with pytest.raises(ValueError, match="as many values as points"):
                handle(x, xp=np.arange(points, dtype=g.f32), fp=np.arange(heights, dtype=g.i16))


@pytest.mark.slow
def test_a_long_constant_table_is_searched_by_bisection(backend):
    rng = np.random.default_rng(2)
    xp, fp = tuple(np.sort(rng.normal(0, 20, 5000)).tolist()), tuple(rng.uniform(-1, 1, 5000).tolist())

    def kernel(x):
        return np.interp(x, xp, fp), np.searchsorted(xp, x), np.polyval(fp[:500], x / 64)

    assert_as_numpy(backend, kernel, np.concatenate([values(g.f64), xp[::100]]))
    assert g.map(kernel).compile("sm_75", g.f64).assembly.count("ld.global") < 200


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: np.interp(x, (2, 1), (0, 1)), "not sorted. Sort it first"),
        (lambda x: np.interp(x, (1, 2), (0,)), "as many values as points"),
        (lambda x: np.interp(x, (), ()), "as many values as points"),
        (lambda x: np.interp(x, (0, x), (0, 1), period=3), "needs constants"),
        (lambda x: np.interp(x, x, x), "needs a 1-D sequence, and got f64"),
        (lambda x: np.searchsorted((1, 2), x, side="middle"), "'left' or 'right'"),
        (lambda x: np.searchsorted((2, 1), x, sorter=(1, 0)), "no sorter"),
        (lambda x: np.select((x,), (1,)), "needs bools, and got f64"),
        (lambda x: np.select((x > 0,), (1, 2)), "1 conditions and 2 choices"),
        (lambda x: np.nan_to_num(x, copy=False), "in place"),
        (lambda x: np.add.reduce((x, x)), "Use functools.reduce"),
        (lambda x: np.maximum.reduce(x), "use g.reduce"),
        (lambda x: np.gcd(x, 2), "np.gcd is not defined for f64 and int"),
    ],
)
def test_what_numpy_would_do_otherwise_is_refused(kernel, message):
    with pytest.raises(g.CompileError, match=message):
        g.map(kernel)([1.0])
