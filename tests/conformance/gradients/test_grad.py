"""`g.grad` follows the path that each element takes, and is a map like any other."""

import cmath
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import gompute_py as g
from tests.conformance.gradients.kernels import branching, mish, newton_root
from tests.support import assert_same_bits, run

X, Y = np.array([0.25, 0.75, 1.5, 4.0, 9.0]), np.array([[0.5], [3.0]])
HOUR = np.timedelta64(3600, "s")
INF, NAN = math.inf, math.nan


def assert_close(actual, expected, rtol=1e-13):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, np.shape(actual)), rtol=rtol, atol=1e-300)


def test_branches_loops_helpers_and_parameters(any_target):
    spec, k = g.grad(branching, (0, "y", "k"), with_value=True), 2.5
    results = run(any_target, spec, X, Y, k=k)
    first = np.sqrt(X) * Y**k
    high = first / (2 * X), k * first / Y, first * np.log(Y)
    expected = [np.where(X > 1, *pair) for pair in zip(high, (Y * k, X * k, X * Y), strict=True)]
    for found, wanted in zip(results[2:], [*expected, Y * np.cos(X * Y), X * np.cos(X * Y), 0], strict=True):
        assert_close(found, wanted)
    for found, wanted in zip(results, (*branching(X, Y, k=k), *spec(X, Y, k=k)[2:]), strict=True):
        assert_same_bits(found, wanted)


def test_a_tuple_of_arguments_or_of_results_gives_a_tuple():
    assert type(g.grad(mish)(X)) is np.ndarray
    assert len(g.grad(mish, (0,))(X)) == 1
    assert len(g.grad(branching, -1)(X, X)) == 2
    assert g.grad(lambda *xs: xs[0] * xs[2], 2)(X, X, X).tolist() == X.tolist()


def test_a_branch_that_is_not_taken_gives_no_nan(backend):
    def guarded(x):
        carried = 0.0
        for _ in range(int(x)):
            carried += x
        return (
            np.where(x > 0, np.sqrt(x), 0),
            math.sqrt(x) if x > 0 else 0,
            math.sqrt(max(x, 0)),
            np.sqrt(np.maximum(x, 0)),
            np.sqrt(np.clip(x, 0, None)),
            np.sqrt(x if x > 0 else 0) + 0 * x,
            np.sqrt(carried) / 2,
        )

    for slopes in run(backend, g.grad(guarded), np.array([-1.0, 4.0])):
        assert slopes.tolist() == [0, 0.25]


def test_a_zero_from_arithmetic_does_not_hide_an_infinite_slope():
    assert np.isnan(g.grad(lambda x: np.cbrt(x**3))(0.0))


KINKS = [
    (lambda x, y: abs(x), 0, 0, 0, 0),
    (lambda x, y: max(x, y), 1, 1, 1, 0),
    (lambda x, y: np.maximum(x, y), 1, 1, 0.5, 0.5),
    (lambda x, y: np.minimum(x, y), NAN, 1, 1, 1),
    (lambda x, y: np.fmax(x, y), 1, 1, 1, 0),
    (lambda x, y: np.fmin(x, y), NAN, 1, 0, 1),
    (lambda x, y: np.clip(x, y, 2), 1, 1, 1, 0),
    (lambda x, y: np.clip(x, 0, y), 1, 1, 1, 0),
    (lambda x, y: np.clip(x, 0, y), 2, 1, 0, 1),
    (lambda x, y: np.copysign(x, y), 0, 1, 0, 0),
    (lambda x, y: np.copysign(x, y), 2, -1, -1, 0),
    (lambda x, y: x**y, 0, 0, 0, 0),
    (lambda x, y: x**y, 0, 2, 0, 0),
    (lambda x, y: x**y, 0, 1, 1, 0),
    (lambda x, y: x**y, 0, 0.5, INF, 0),
    (lambda x, y: x**y, -2, 2, -4, NAN),
    (lambda x, y: np.arctan2(x, y), 0, 0, 0, 0),
    (lambda x, y: x % y, -7, 2, 1, 4),
    (lambda x, y: np.fmod(x, y), -7, 2, 1, 3),
    (lambda x, y: np.floor(x) + np.sign(y) + x // 2 + round(y) + int(x), 2, 0, 0, 0),
    (lambda x, y: np.nextafter(x, y), 1, 2, 1, 0),
    (lambda x, y: np.logaddexp(x, y), -INF, 0, 0, 1),
    (lambda x, y: np.linalg.norm(np.array([x, y])) + np.array([x, y]).std(), 0, 0, 0, 0),
    (lambda x, y: x**-2, 0, 0, -INF, 0),
    (lambda x, y: x**-12, 1e30, 0, 0, 0),
    # torch gives NaN for these two.
    (lambda x, y: np.hypot(x, y), 0, 0, 0, 0),
    (lambda x, y: np.logaddexp(x, y), -INF, -INF, 0.5, 0.5),
]


def test_at_a_kink_it_follows_torch(backend):
    functions = tuple(function for function, *_ in KINKS)
    xs, ys, *expected = np.array([numbers for _, *numbers in KINKS], float).T
    spec = g.grad(lambda x, y: tuple(function(x, y) for function in functions), (0, 1))
    found = np.array(run(backend, spec, xs, ys)).reshape(len(KINKS), 2, len(KINKS))
    np.testing.assert_array_equal(found.diagonal(axis1=0, axis2=2), expected)


def test_functions_with_special_cases_keep_their_slope_there(backend):
    def special(x):
        return (
            np.modf(x)[0] + math.modf(x)[1],
            np.interp(x, (0, 1, 3), (0, 2, 8)),
            math.fsum((x, 1e100, x, -1e100)),
            np.spacing(x) + math.ulp(x) + np.heaviside(x, 0.5),
            math.nextafter(x, 9),
            np.frexp(x)[0] + np.ldexp(x, 3),
            np.nan_to_num(x) + np.degrees(np.radians(x)),
            cmath.exp(1 + 1j * (x - 1)).imag,
            (cmath.log(x + 0j) / (2 + 0j) + cmath.rect(x, 0)).real,
            abs(x * (3 + 4j)),
        )

    assert_close(run(backend, g.grad(special), 1.0), [1, 3, 2, 0, 1, 8.5, 2, math.e, 1.5, 5])
    assert g.grad(g.grad(lambda x: math.hypot(x, 2)))(0.0) == 0.5


def test_derivatives_nest(backend):
    third = g.grad(g.grad(g.grad(newton_root)))
    assert_close(run(backend, third, X), 3 / 8 * X**-2.5, 1e-10)
    mixed = g.grad(g.grad(lambda x, y: x**y, 0), 1)
    assert_close(run(backend, mixed, X, 0.0), 1 / X)


def test_an_inner_derivative_is_not_confused_with_an_outer_one():
    inner = g.grad(lambda x, y: x + y, 1)
    assert g.grad(lambda x: x * inner(x, x))(3.0) == 1


def test_a_kernel_can_use_a_value_and_its_slope_in_a_loop(backend):
    residual = g.grad(lambda x, target, previous: x**3 - target + previous * 0.5, with_value=True)

    def cube_root(target):
        x, error = target * 0 + 2, target * 0
        for _ in range(60):
            error, slope = residual(x, target, error * 1e-3)
            x -= error / slope
        return x, residual(x, target, error)[1]

    root, slope = run(backend, cube_root, X)
    assert_close(root, np.cbrt(X))
    assert_close(slope, 3 * np.cbrt(X) ** 2)
    assert_close(g.grad(lambda target: cube_root(target)[0])(X), X ** (-2 / 3) / 3, 1e-12)


def test_a_value_shares_its_work_with_its_derivatives():
    spec = g.grad(lambda x, y: math.sin(x * y) + math.cos(x * y), (0, 1), with_value=True)
    typed = spec._definition.builds.typed_program(spec._definition.choose_signature([g.f32]))
    assert sorted(node.value[0].name for node in typed.all_nodes() if node.op.name == "MATH") == [
        "COS",
        "SIN",
    ]


class Scale(NamedTuple):
    factor: float


def test_tables_lists_structs_and_random_numbers(backend):
    def mixed(x, seed, *, table, scale):
        powers = [x**k for k in range(3)]
        state = np.zeros(2)
        state[int(x) % 2] = x
        noise = g.Random(seed, 0).normal(0, x) / g.Random(seed, 0).normal()
        return scale.factor * sum(table[k] * powers[k] for k in range(3)) + state.sum() + noise

    slope = run(backend, g.grad(mixed), X, 7, table=np.array([5.0, 3.0, 1.0]), scale=Scale(2))
    assert_close(slope, 2 * (3 + 2 * X) + 2)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_a_derivative_has_the_dtype_of_its_result(backend, dtype):
    dtype = getattr(g, dtype)
    spec = g.grad(lambda x, *, k=3.0: (x * x * k, dtype(g.f64(x) / 4)), (0, "k"))
    found = run(backend, spec, X.astype(dtype))
    assert {each.dtype for each in found} == {np.dtype(dtype)}
    assert [each.astype(float).tolist() for each in found] == [list(6 * X), list(X * X), [0.25] * 5, [0] * 5]


def test_it_fuses_reduces_and_takes_a_maps_keywords(backend):
    slope = g.grad(lambda x, y=2.0, *, k=1.0: k * x * x * y)
    assert_close(run(backend, g.fuse(slope, lambda v: v + 1), X), 4 * X + 1)
    assert run(backend, g.sum(slope), X, k=0.5) == 2 * X.sum()
    assert_close(run(backend, slope, X, y=X, where=X > 1), np.where(X > 1, 2 * X * X, 0))
    rows = g.map(lambda row: slope(row) - slope(row[0]), signature="(n)->(n)")
    assert_close(run(backend, rows, X * Y), 4 * (X - X[0]) * Y)


def test_an_exception_still_names_its_element(backend):
    def positive(x):
        if x > 2:
            raise ValueError("too large")
        return x

    with pytest.raises(ValueError, match="too large"):
        run(backend, g.grad(positive), X)


def test_the_reference_runs_the_function_and_gives_the_kernels_bits():
    spec = g.grad(branching, (0, "k"))
    for found, expected in zip(spec.reference(X, Y, k=1.5), spec(X, Y, k=1.5), strict=True):
        assert_same_bits(found, expected)
    looked_up = g.grad(lambda x, *, t: t[int(x)] * mish(x))
    g.check(looked_up, X.astype(g.f32), t=np.arange(10, dtype=g.f32))
    g.check(g.sum(g.grad(g.grad(mish))), X)
    with pytest.raises(ValueError, match=r"math domain|expected a"):
        g.grad(lambda x: math.log(x)).reference(-X)


def test_it_pickles_and_shows_its_signature():
    gain = 3.0
    spec = g.grad(lambda x, *, k=2.0: gain * k * x * x, "k")
    assert_same_bits(pickle.loads(pickle.dumps(spec))(X), 3 * X * X)
    assert repr(g.grad(branching)) == "<gompute_py.map branching_grad(x, y, *, k=2.0)>"
    assert g.grad(branching, (1, "k")).__doc__ == "The derivative of branching for y and k."


GAIN = 2.0


def test_a_map_and_its_derivative_see_the_same_constants(monkeypatch):
    spec = g.map(lambda x: GAIN * x)
    assert g.grad(spec)(1.0) == 2
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    assert spec(1.0) == 2


def test_a_fault_in_a_constant_can_be_mended(monkeypatch):
    spec = g.grad(lambda x: GAIN * x)
    monkeypatch.setitem(globals(), "GAIN", "two")
    with pytest.raises(g.CompileError):
        spec(1.0)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert spec(1.0) == 2


def test_it_inherits_only_the_dtypes_that_have_a_derivative():
    spec = g.map(lambda x, n: x * n, dtypes=[g.i32, (g.f32, g.i32)])
    assert "f32" in g.grad(spec).inspect()


def annotated(n: g.i32, x, *, steps: int = 1, table: g.Array[g.f32] = None):
    return n * x


@pytest.mark.parametrize(
    ("spec", "argnums", "error", "message"),
    [
        (g.sum(), 0, TypeError, "takes a map of elements"),
        (g.map(lambda row: row.sum(), signature="(n)->()"), 0, TypeError, "takes a map of elements"),
        (g.stencil(lambda a: a[1]), 0, TypeError, "takes a map of elements"),
        (g.raw(lambda a: None), 0, TypeError, "takes a map of elements"),
        (g.gather(), 0, TypeError, "takes a map of elements"),
        (np.sin, 0, TypeError, "needs a Python function"),
        (annotated, 0, TypeError, "no derivative for n"),
        (annotated, "steps", TypeError, "no derivative for steps"),
        (annotated, "table", TypeError, "no derivative for table"),
        (annotated, 2, ValueError, "has 2 inputs"),
        (annotated, "z", ValueError, "has no argument 'z'"),
        (annotated, (1, "x"), ValueError, "names an argument twice"),
        (annotated, (), ValueError, "is empty"),
        (annotated, 1.0, TypeError, "argnums"),
    ],
)
def test_a_bad_request_is_refused_at_once(spec, argnums, error, message):
    with pytest.raises(error, match=message):
        g.grad(spec, argnums)


def fast_inverse_root(x):
    return (0x5FE6EB50C7B537A9 - (x.view(np.int64) >> 1)).view(np.float64)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (mish, np.arange(3), "no derivative for x, which is i64"),
        (mish, 2, "no derivative for x"),
        (lambda z: z.real, X + 0j, "no derivative for z, which is c128"),
        (lambda x: x > 0, X, "a result of type bool_ has no derivative"),
        (lambda x: (x, int(x)), X, "a result of type i64 has no derivative"),
        (lambda x: x * 1j, X, "a result of type c128 has no derivative"),
        (fast_inverse_root, X, r"in fast_inverse_root\n.*\n.*computed from the bits of a float"),
        (lambda x: float(x.view(np.uint16)), X.astype(g.f16), "computed from the bits of a float"),
        (lambda x: HOUR * x / HOUR, X, "rounded to a whole duration"),
        (lambda x: np.sqrt(x + 1j).real, X, "comes from the complex sqrt"),
    ],
)
def test_a_derivative_that_does_not_exist_is_an_error_and_not_a_zero(function, x, message):
    with pytest.raises(g.CompileError, match=message):
        g.grad(function)(x)


def test_bits_that_only_steer_a_branch_are_no_obstacle():
    assert g.grad(lambda x: -x if np.signbit(x) or x.view(np.int64) & 1 else 2 * x)(X - 1).tolist() == [
        -1,
        -1,
        2,
        2,
        2,
    ]
