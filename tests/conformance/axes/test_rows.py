"""Row kernels: the results of `np.vectorize(signature=...)`, with the same bits on every backend."""

import re

import numba
import numpy as np
import pytest

import gompute_py as g
from tests.conformance.axes.row_functions import FUNCTIONS
from tests.conformance.axes.support import (
    assert_close,
    assert_identical,
    layouts,
    noisy,
    random_axes,
    random_shape,
    scramble,
    whole,
)
from tests.support import assert_same_bits, run

SPECS = {name: g.map(function, signature=signature) for name, (function, signature) in FUNCTIONS.items()}
softmax = SPECS["softmax"]
dot = g.map(lambda a, b: (a * b).sum(), signature="(n),(n)->()")


def vectorised(name, *inputs):
    function, signature = FUNCTIONS[name]
    return np.vectorize(function, signature=signature)(*inputs)


def inputs_for(name, rng, loop, n):
    """Return inputs whose rows are `n` long. Each input after the first may broadcast."""
    sizes, inputs = {"n": n, "m": int(rng.integers(2, 6)), "p": int(rng.integers(2, 4)), "3": 3}, []
    for core in re.findall(r"\((.*?)\)", FUNCTIONS[name][1].split("->")[0]):
        own = [k if rng.random() < 0.7 else 1 for k in loop][rng.integers(2) :] if inputs else loop
        inputs.append(rng.standard_normal((*own, *(sizes[d] for d in core.split(",") if d)), g.f32))
    return inputs


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(every=8)
def test_a_function_agrees_with_numpy_and_has_the_same_bits_in_any_layout(backend, name):
    rng = np.random.default_rng(list(name.encode()))
    cases = [((), 5), ((7,), 2), ((2, 3), 9), ((35,), 4), ((3,), 33), ((2,), 300)]
    if backend == "cpu":
        cases += [((600,), 3), ((257,), 8), ((2, 130), 31), ((17,), 257), ((2,), 2049)]
    with g.Kernel(SPECS[name], backend) as kernel:
        for loop, n in cases:
            inputs = inputs_for(name, rng, loop, n)
            expected = SPECS[name](*inputs)
            assert_close(expected, vectorised(name, *inputs), (loop, n))
            for views in zip(*(layouts(rng, x) for x in inputs), strict=True):
                assert_identical(kernel(*views), expected, (loop, n, views[0].strides))


@pytest.mark.parametrize("name", ["softmax", "moving_average"])
@pytest.mark.sampled(every=2)
def test_any_axis_gives_the_bits_of_the_last(any_target, name):
    rng, spec = np.random.default_rng(0), SPECS[name]
    with g.Kernel(spec, any_target) as kernel:
        for _ in range(30 if any_target == "cpu" else 6):
            x = rng.standard_normal(shape := random_shape(rng, any_target), g.f32)
            (axis,) = random_axes(rng, x.ndim, 1)
            for view in (x, scramble(rng, x), np.broadcast_to(x[:1], shape)):
                expected = np.moveaxis(spec(np.moveaxis(view, axis, -1).copy()), -1, axis)
                assert_same_bits(kernel(view, axis=axis), expected, what=(shape, view.strides, axis))


@pytest.mark.parametrize("name", ["softmax", "standardise", "extremes"])
@pytest.mark.sampled(every=3)
def test_a_row_has_the_same_bits_alone_and_among_others(backend, name):
    rng, spec = np.random.default_rng(1), SPECS[name]
    lengths = [1, *(edge + step for edge in (8, 32, 256, 2048) for step in (-1, 0, 1))]
    shapes = (
        [(300, n) for n in lengths] + [(3, 70_001)] if backend == "cpu" else [(2, n) for n in lengths[::2]]
    )
    with g.Kernel(spec, backend) as kernel:
        for shape in shapes:
            x = rng.standard_normal(shape, g.f32)
            assert_close(alone := spec(x[-1]), vectorised(name, x[-1]), shape)
            for view in (x, x.copy("F")):
                result = kernel(view)
                last = tuple(part[-1] for part in result) if isinstance(result, tuple) else result[-1]
                assert_identical(last, alone, (shape, view.strides))


@pytest.mark.parametrize("threads", [1, 7])
def test_threads_keep_their_scratch_rows_apart(monkeypatch, threads):
    x = np.random.default_rng(2).standard_normal((2001, 300), g.f32)
    expected = np.array([softmax(row) for row in x])
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", str(threads))
    for view in (x, x.copy("F")):
        assert_same_bits(run("cpu", softmax, view), expected)


@pytest.mark.parametrize("dtype", [g.i8, g.bool_, g.u16, g.i64, g.f16, g.f64, g.c64])
@pytest.mark.slow
def test_dtypes_are_numpys(backend, dtype):
    def summary(x):
        return x.sum(), x.mean(), x.max(), x + x[0], np.cumsum(x)

    x, signature = whole(np.random.default_rng(3), (5, 40), dtype), "(n)->(),(),(),(n),(n)"
    result = run(backend, g.map(summary, signature=signature), x)
    assert_close(result, np.vectorize(summary, signature=signature)(x))


def test_axis_and_keepdims_are_those_of_numpys_gufuncs(backend):
    rng = np.random.default_rng(4)
    with g.Kernel(dot, backend) as kernel:
        for first, second, axis in [
            ((4, 5, 6), (4, 5, 6), 1),
            ((4, 5, 6), (4,), 0),
            ((4, 5, 6), (4, 6), 0),
            ((4, 5, 6), (5, 1), -2),
            ((4, 1, 6), (5, 6), -1),
            ((0, 6), (6,), -1),
            ((3, 0), (0,), -1),
        ]:
            a, b = whole(rng, first), whole(rng, second)
            for keepdims in (False, True):
                options = {"axis": axis, "keepdims": keepdims}
                assert_close(kernel(a, b, **options), np.vecdot(a, b, **options), (first, second, options))


@pytest.mark.slow
def test_a_tuple_names_two_core_axes_in_order(backend):
    spec = g.map(lambda a: a - a[0], signature="(m,n)->(m,n)")
    x = noisy(np.random.default_rng(5), (3, 4, 5))
    for axis in [(0, 1), (2, 0), (-2, -1)]:
        assert_same_bits(run(backend, spec, x, axis=axis), x - x.take([0], axis[0]), what=axis)


def test_out_may_be_strided_or_the_input(backend):
    rng = np.random.default_rng(6)
    x = noisy(rng, (40, 9))
    with g.Kernel(g.map(lambda x: x[::-1] - x[0], signature="(n)->(n)"), backend) as kernel:
        for source, out in [(x, scramble(rng, x * 0)), (y := x.copy(), y), (z := x.copy(), z[::-1])]:
            assert kernel(source, out=out) is out
            assert_same_bits(out, x[:, ::-1] - x[:, :1], what=out.strides)


@pytest.mark.slow
def test_out_gives_a_dimension_that_no_input_has(backend):
    x = noisy(np.random.default_rng(7), (5, 9))
    with g.Kernel(g.map(lambda x: np.diff(x), signature="(n)->(m)"), backend) as kernel:
        assert_same_bits(kernel(x, out=np.zeros((5, 8), g.f32)), np.diff(x))
        out = np.full((5, 9), 7, g.f32)
        with pytest.raises((ValueError, g.CompileError)):
            kernel(x, out=out)
        assert (out == 7).all()
        with pytest.raises((ValueError, TypeError)):
            kernel(x)


@pytest.mark.slow
def test_a_table_is_a_row_too(backend):
    @g.map(signature="(n)->(),(n)")
    def weigh(x, *, weights: g.Array[g.f32], bias: float = 0.5):
        return x @ weights + bias, x * weights - weights.max()

    rng = np.random.default_rng(8)
    x, weights = whole(rng, (6, 40)), whole(rng, (80,))[::-2]
    assert_close(run(backend, weigh, x, weights=weights), (x @ weights + 0.5, x * weights - weights.max()))
    with pytest.raises(ValueError):
        run(backend, weigh, x, weights=weights[1:])


@pytest.mark.slow
def test_a_guvectorize_object_works_as_it_is(backend):
    @numba.guvectorize(["void(f8[:], f8, f8[:], f8[:])"], "(n),()->(n),()")
    def leaky_sum(x, leak, levels, peak):
        level = 0.0
        for i in range(x.shape[0]):
            level = level * leak + x[i]
            levels[i] = level
        peak[0] = levels.max()

    x, leak = noisy(np.random.default_rng(9), (6, 40), g.f64), np.linspace(0, 1, 6)
    assert_close(run(backend, g.map(leaky_sum), x, leak), leaky_sum(x, leak))
    assert "(f64[n], f64)" in g.map(leaky_sum).inspect()  # Its types are declared, so it can be built ahead.


@pytest.mark.parametrize("order", ["after", "before"])
@pytest.mark.sampled(every=2)
def test_a_map_fuses_with_a_row_kernel(backend, order):
    x, scale = np.random.default_rng(10).standard_normal((9, 40), g.f32), g.map(lambda x, *, k: x * k + 1)
    with g.Kernel(g.fuse(scale, softmax) if order == "before" else g.fuse(softmax, scale), backend) as kernel:
        for axis in (0, 1):
            before, after = softmax(scale(x, k=0.3), axis=axis), scale(softmax(x, axis=axis), k=0.3)
            assert_same_bits(kernel(x, k=0.3, axis=axis), before if order == "before" else after, what=axis)


def test_the_reference_and_check_take_rows():
    x = np.random.default_rng(11).standard_normal((4, 9), g.f32)
    assert_close(softmax.reference(x, axis=0), vectorised("softmax", x.T).T)
    assert_close(dot.reference(x, x[0], keepdims=True), np.vecdot(x, x[0], keepdims=True))
    g.check(softmax, x, axis=0)
    g.check(dot, x, x[0])


@pytest.mark.slow
def test_an_index_beyond_the_row_is_raised_and_reads_no_neighbour(backend):
    x = np.arange(12.0).reshape(3, 4)
    with g.Kernel(g.map(lambda x, i: x[i], signature="(n),()->()"), backend) as kernel:
        assert kernel(x, [3, -4, 1]).tolist() == [3, 4, 9]
        for bad in ([4, 0, 0], [0, -5, 0]):
            with pytest.raises(IndexError):
                kernel(x, bad)


def test_the_maximum_of_an_empty_row_is_refused(backend):
    assert run(backend, softmax, np.ones((0, 4), g.f32)).shape == (0, 4)
    with pytest.raises(ValueError):
        run(backend, softmax, np.ones((3, 0), g.f32))


@pytest.mark.parametrize(
    "signature", ["", "(n)", "n->n", "(n)->(n", "(n)(n)->()", "(n-1)->()", "(n)->(n)->()"]
)
def test_a_malformed_signature_is_refused(signature):
    with pytest.raises(ValueError):
        g.map(lambda x: x, signature=signature)


@pytest.mark.parametrize(
    ("name", "shapes", "options", "error"),
    [
        ("softmax", [(3, 4)], {"axis": 2}, np.exceptions.AxisError),
        ("softmax", [(3, 4)], {"axis": (0, 1)}, ValueError),
        ("softmax", [(3, 5)], {}, ValueError),
        ("softmax", [()], {}, ValueError),
        ("cosine_distance", [(3, 4, 5), (3, 4, 6)], {}, ValueError),
        ("cosine_distance", [(3, 4, 5), (3, 4, 1)], {}, ValueError),
        ("cosine_distance", [(3, 4, 5), (2, 5)], {}, ValueError),
        ("cross", [(3, 4), (3, 4)], {}, ValueError),
        ("matrix_by_vector", [(3, 4, 5), (4,)], {}, ValueError),
        ("matrix_by_matrix", [(3, 3), (3, 4)], {"axis": (0, -2)}, ValueError),
    ],
)
def test_a_bad_call_leaves_out_alone(name, shapes, options, error):
    out = np.full((3, 4), 7, g.f32)
    with pytest.raises(error):
        SPECS[name](*(np.ones(shape, g.f32) for shape in shapes), out=out, **options)
    assert (out == 7).all()


def sets_an_element(x):
    x[0] = 1
    return x


def scales_its_input(x):
    x *= 2
    return x


def writes_through_a_slice(x):
    rest = x[1:]
    rest[0] = 1
    return x


@pytest.mark.parametrize(
    ("function", "signature", "error"),
    [
        (sets_an_element, "(n)->(n)", g.CompileError),
        (scales_its_input, "(n)->(n)", g.CompileError),
        (writes_through_a_slice, "(n)->(n)", g.CompileError),
        (lambda x: x[1:], "(n)->(n)", (ValueError, g.CompileError)),
        (lambda x: np.zeros(3, g.f32), "(4)->(4)", (ValueError, g.CompileError)),
        (lambda x: x + x[1:], "(n)->(n)", (ValueError, g.CompileError)),
        (lambda x: x, "(n)->()", (ValueError, g.CompileError)),
    ],
)
def test_a_bad_function_leaves_out_alone(function, signature, error):
    x, out = np.ones((4, 4), g.f32), np.full(4 if signature.endswith("()") else (4, 4), 7, g.f32)
    with pytest.raises(error):
        g.map(function, signature=signature)(x, out=out)
    assert (out == 7).all() and (x == 1).all()


def test_a_row_kernel_in_another_gets_exactly_one_row():
    @g.map(signature="(m,n)->(m,n)")
    def each(matrix):
        out = np.empty_like(matrix)
        for k in range(len(matrix)):
            out[k] = softmax(matrix[k])
        return out

    x = noisy(np.random.default_rng(0), (3, 5), g.f32)
    assert_same_bits(each(x), softmax(x))
    with pytest.raises(g.CompileError, match="takes one row at a time"):
        g.map(lambda matrix: softmax(matrix), signature="(m,n)->(m,n)")(x)
    with pytest.raises(ValueError, match="shapes of two rows"):
        g.map(lambda row: dot(row, row[:1]), signature="(n)->()")(x)


def stores_to_what_may_be_a_copy(x):
    y = x.copy()
    np.ascontiguousarray(y[0, ::-1])[0] = 1
    return y.sum()


def stores_through_a_short_mask(x):
    y = x[0].copy()
    y[y[:1] > 0] = 5
    return y.sum()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.outer(x, x[0]).sum(), g.CompileError, "two 1-D rows"),
        (stores_to_what_may_be_a_copy, g.CompileError, "may be a view or a copy"),
        (stores_through_a_short_mask, ValueError, "shapes of two rows"),
        (lambda x: np.average(x[0], weights=x[1, :1]), ValueError, "shapes of two rows"),
    ],
)
def test_what_would_differ_from_numpy_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        g.map(function, signature="(m,n)->()")(np.ones((2, 3)))


@pytest.mark.sampled(every=2)
def test_a_length_must_fit_the_integers_that_it_divides(backend):
    with g.Kernel(g.map(lambda x: x // len(x), signature="(n)->(n)"), backend) as share:
        assert_same_bits(share(np.full(50, 100, g.u8)), np.full(50, 2, g.u8))
        with pytest.raises(OverflowError, match="does not fit"):
            share(np.full(300, 100, g.u8))


def statistics(p):
    spreads = p.var(), p.std(ddof=1), np.nanvar(p), np.nanstd(p, ddof=3), np.linalg.norm(p), np.ptp(p)
    totals = np.nansum(p), np.nanprod(p), np.nanmean(p), np.count_nonzero(p), p.argmin(), p.argmax()
    arrays = np.diff(p), p.cumsum(), np.cumprod(p), np.cross(p, (1, 2, 4)), np.outer(p, p[1:])[1]
    return *spreads, *totals, *[array[-1] - array[0] for array in arrays]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [g.f32, g.u8])
def test_a_small_core_has_the_functions_of_a_row(dtype):
    pixels = np.array([[1, 9, 4], [0, 200, 200], [5, 5, 5], [8, 2, 2]], dtype)
    if dtype is g.f32:
        pixels[2:, 1] = pixels[3, 2] = np.nan
    signature = "(3)->" + ",".join(["()"] * 17)
    expected = np.vectorize(statistics, signature=signature)(pixels)
    for ours, numpys in zip(g.map(statistics, signature=signature)(pixels), expected, strict=True):
        np.testing.assert_allclose(ours, numpys, rtol=1e-6, strict=True)
