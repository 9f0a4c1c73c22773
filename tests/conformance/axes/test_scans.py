"""Scans: NumPy's results, in one order on every backend and layout."""

import itertools

import numpy as np
import pytest

import gompute_py as g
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
from tests.support import DTYPES, assert_same_bits, random_values, run

BLOCK = 1024  # a row up to this long is scanned from left to right
cumsum, nancumsum = g.cumsum(), g.cumsum(skipna=True)


def compose(f, h):
    """Return the map `x * a + b` that applies `f` and then `h`. The order of the two matters."""
    return f[0] * h[0], f[1] * h[0] + h[1]


recurrence = g.scan(compose, (1, 0), of=lambda a, b: (a, b))
fill_forward = g.scan(lambda a, b: a if b == 0 else b, 0)


def test_random_shapes_axes_and_layouts_have_numpys_bits(any_target):
    rng = np.random.default_rng(0)
    with g.Kernel(cumsum, any_target) as kernel:
        for _ in range(40 if any_target == "cpu" else 8):
            x = noisy(rng, shape := random_shape(rng, any_target))
            axis = None if x.size <= BLOCK and rng.random() < 0.4 else random_axes(rng, x.ndim, 1)[0]
            for view in [*layouts(rng, x), np.broadcast_to(x[:1], shape), np.broadcast_to(x[..., :1], shape)]:
                assert_same_bits(kernel(view, axis=axis), np.cumsum(view, axis), what=(view.strides, axis))


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda t: t.__name__)
@pytest.mark.sampled(every=14)
def test_dtypes_are_numpys_and_integers_wrap(backend, dtype):
    rng, is_float = np.random.default_rng(1), np.dtype(dtype).kind in "fc"
    x = whole(rng, (2, 1100), dtype) if is_float else random_values(rng, dtype, 2200).reshape(2, -1)
    with g.Kernel(cumsum, backend) as kernel:
        for axis in (0, 1, None):
            assert_same_bits(kernel(x, axis=axis), np.cumsum(x, axis), what=axis)


def test_lengths_either_side_of_a_block(backend):
    rng = np.random.default_rng(2)
    with g.Kernel(cumsum, backend) as kernel:
        for n in [1, 7, 8, 9, 31, 33, 257, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 1]:
            x = noisy(rng, (300 if backend == "cpu" else 2, n))
            expected = np.cumsum(x, 1) if n <= BLOCK else np.array([cumsum(row) for row in x])
            assert_close(expected, np.cumsum(x, 1, g.f64).astype(g.f32), n)
            assert_same_bits(kernel(x, axis=1), expected, what=n)
            assert_same_bits(kernel(x.T.copy(), axis=0), expected.T, what=n)


@pytest.mark.parametrize("axis", [1, None])
@pytest.mark.sampled(every=2)
def test_long_rows_have_the_same_bits_in_any_layout(backend, axis):
    rng = np.random.default_rng(3)
    x = noisy(rng, (3, 70_001 if backend == "cpu" else 5001))
    expected = cumsum(x.ravel()) if axis is None else np.array([cumsum(row) for row in x])
    assert_close(expected, np.cumsum(x, axis, g.f64).astype(g.f32))
    with g.Kernel(cumsum, backend) as kernel:
        for view in layouts(rng, x):
            assert_same_bits(kernel(view, axis=axis), expected, what=view.strides)


def test_more_blocks_than_a_block_has_elements_on_any_number_of_threads(monkeypatch):
    rng = np.random.default_rng(4)
    exact, rounding = whole(rng, (n := 2 * BLOCK * BLOCK + 77,)), noisy(rng, n)
    expected = cumsum(rounding)
    for threads in (1, 2, 7):
        monkeypatch.setenv("GOMPUTE_NUM_THREADS", str(threads))
        assert_same_bits(run("cpu", cumsum, exact), np.cumsum(exact), what=threads)
        assert_same_bits(run("cpu", cumsum, rounding), expected, what=threads)


def test_nothing_one_number_signed_zero_and_nan(backend):
    odd = np.array([[-0.0, -0.0, 1], [np.inf, 1, 2], [1, np.nan, 2]], g.f32)
    with g.Kernel(cumsum, backend) as kernel:
        for x, axis in itertools.product([odd, odd[:0], odd[:, :0]], [0, 1, None]):
            assert_same_bits(kernel(x, axis=axis), np.cumsum(x, axis), what=(x.shape, axis))
        assert_same_bits(kernel(g.f32(2)), np.cumsum(g.f32(2)))


@pytest.mark.slow
def test_skipna_counts_nan_as_zero(backend):
    rng = np.random.default_rng(5)
    x = np.where(rng.random((3, 2100)) < 0.3, np.nan, whole(rng, (3, 2100)))
    x[1] = np.nan
    for axis in (0, 1, None):
        assert_same_bits(run(backend, nancumsum, x, axis=axis), np.nancumsum(x, axis), what=axis)


@pytest.mark.slow
def test_a_function_with_broadcasting_and_parameters(backend):
    @g.cumsum
    def spent(price, amount, *, fee: float):
        return price * amount + fee

    rng = np.random.default_rng(6)
    price, amount = noisy(rng, (5, 1)), noisy(rng, 40)
    for axis in (0, -1, None):
        expected = np.cumsum(price * amount + 0.1, axis)
        assert_same_bits(run(backend, spent, price, amount, fee=0.1, axis=axis), expected, what=axis)


def test_a_combine_on_tuples_need_not_commute(backend):
    rng = np.random.default_rng(7)
    with g.Kernel(recurrence, backend) as kernel:
        for shape, axis in [((3, 40), 1), ((40, 3), 0), ((2, 2500), 1), ((2500, 2), 0), ((50, 70), None)]:
            a, b = rng.choice([-1, 1], shape), whole(rng, shape, g.i64)
            # Each factor is its own inverse, which gives the recurrence a closed form.
            products = np.cumprod(a, axis)
            expected = products, products * np.cumsum(products * b.reshape(products.shape), axis)
            assert_identical(kernel(scramble(rng, a), b, axis=axis), expected, (shape, axis))


@pytest.mark.slow
def test_a_recurrence_that_rounds_has_the_cpus_bits(backend):
    rng = np.random.default_rng(8)
    a, b = rng.uniform(0.9, 1, 3000).astype(g.f32), noisy(rng, 3000)
    expected = tuple(np.array(list(itertools.accumulate(zip(a, b, strict=True), compose))).T)
    assert_close(result := run(backend, recurrence, a, b), expected)
    assert_identical(result, recurrence(a[::-1].copy()[::-1], b))


@pytest.mark.slow
def test_a_value_is_carried_across_blocks_that_add_nothing(backend):
    x = np.zeros(5000, g.i64)
    x[[3, BLOCK - 1, BLOCK, 4500]] = 9, 5, 7, 2
    expected = x[np.maximum.accumulate(np.where(x, np.arange(len(x)), 0))]
    assert_same_bits(run(backend, fill_forward, x), expected)


@pytest.mark.parametrize("n", [40, 2100])
def test_out_may_be_strided_or_the_input(backend, n):
    rng = np.random.default_rng(9)
    x = whole(rng, (3, n))
    with g.Kernel(cumsum, backend) as kernel:
        for axis in (0, 1):
            for source, out in [
                (x, scramble(rng, x * 0)),
                (y := x.copy(), y),
                (z := x.copy(), z[::-1, ::-1]),
            ]:
                assert kernel(source, axis=axis, out=out) is out
                assert_same_bits(out, np.cumsum(x, axis), what=(axis, out.strides))


@pytest.mark.slow
def test_a_map_fuses_with_a_cumsum(backend):
    x, scale = noisy(np.random.default_rng(10), (2, 1100)), g.map(lambda x, *, k: x * k + 1)
    with g.Kernel(g.fuse(scale, cumsum), backend) as kernel:
        for axis in (0, 1, None):
            assert_same_bits(kernel(x, k=0.3, axis=axis), cumsum(scale(x, k=0.3), axis=axis), what=axis)


def test_the_reference_and_check_take_a_scan():
    x = noisy(np.random.default_rng(11), (2, 1100))
    for axis in (0, 1, None):
        assert_close(cumsum.reference(x, axis=axis), cumsum(x, axis=axis), axis)
        g.check(cumsum, x, axis=axis)
    g.check(recurrence, np.full((2, 9), 2), np.arange(9), axis=1)


@pytest.mark.slow
def test_a_fault_in_a_scan_is_raised(backend):
    with pytest.raises(IndexError):
        run(backend, g.cumsum(lambda i, *, table: table[i]), np.arange(3000), table=np.ones(2999))


@pytest.mark.parametrize(
    ("axis", "error"),
    [
        (2, np.exceptions.AxisError),
        (-3, np.exceptions.AxisError),
        ((0, 1), (TypeError, ValueError)),
        (1.0, TypeError),
        (None, ValueError),  # since `out` is not flat
    ],
)
def test_a_bad_call_leaves_out_alone(backend, axis, error):
    out = np.full((3, 4), 7, g.f32)
    with pytest.raises(error):
        run(backend, cumsum, np.ones((3, 4), g.f32), axis=axis, out=out)
    assert (out == 7).all()
