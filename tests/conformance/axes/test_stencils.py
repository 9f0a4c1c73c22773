"""Stencils: the edges of `scipy.ndimage`, with the same bits on every backend and layout."""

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
from tests.support import assert_same_bits, run

# SciPy's names for the modes, and those of `np.pad`.
MODES = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "edge",
    "mirror": "reflect",
    "wrap": "wrap",
}
CVAL = 3


def lopsided(a):
    """No two weights are alike, so that a swapped or mirrored axis shows."""
    return a[-2, 0] + 2 * a[0, 1] + 4 * a[1, -1] - 8 * a[0, 0] + 16 * a[1, 3]


def far(a):
    return a[-23] + 2 * a[-1] + 4 * a[10]


def stencils_of(function):
    return {m: g.stencil(function, mode=m, **({"cval": CVAL} if m == "constant" else {})) for m in MODES}


LOPSIDED, FAR = stencils_of(lopsided), stencils_of(far)


class Shifted:
    """Stands in for a stencil's input, and gives the whole array for an offset."""

    def __init__(self, x, axes, mode="reflect"):
        self.x, self.axes, self.mode = x, axes, mode

    def __getitem__(self, offsets):
        x, options = self.x, {"constant_values": -1} if self.mode == "constant" else {}
        for axis, offset in zip(self.axes, np.atleast_1d(offsets), strict=True):
            n, reach = x.shape[axis], abs(offset)
            indices = np.pad(np.arange(n), reach, MODES[self.mode], **options)[reach + offset :][:n]
            x = x.take(indices, axis)
            np.moveaxis(x, axis, 0)[indices < 0] = CVAL
        return x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sampled(every=3)
def test_each_mode_is_scipys(backend, ndimage, mode):
    rng, weights = np.random.default_rng(0), np.zeros((5, 7))
    weights[[0, 2, 3, 2, 3], [3, 4, 2, 3, 6]] = 1, 2, 4, -8, 16
    shapes = [(1, 1), (2, 3), (4, 5), (1, 40), (40, 1), (9, 33)] + [(300, 7), (70, 600)] * (backend == "cpu")
    with g.Kernel(LOPSIDED[mode], backend) as kernel:
        for shape in shapes:
            x = whole(rng, shape)
            assert_same_bits(kernel(x), ndimage.correlate(x, weights, mode=mode, cval=CVAL), what=shape)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sampled(every=5)
def test_random_shapes_axes_and_layouts_have_numpys_bits(any_target, mode):
    rng = np.random.default_rng(1)
    with g.Kernel(LOPSIDED[mode], any_target) as kernel:
        for _ in range(30 if any_target == "cpu" else 6):
            x = noisy(rng, shape := random_shape(rng, any_target, least_axes=2))
            axes = random_axes(rng, x.ndim, 2)
            for view in [*layouts(rng, x), np.broadcast_to(x[..., :1], shape)]:
                expected = lopsided(Shifted(view, axes, mode))
                assert_same_bits(kernel(view, axis=axes), expected, what=(shape, view.strides, axes))
            assert_same_bits(kernel(x), lopsided(Shifted(x, (-2, -1), mode)), what=shape)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_an_offset_may_pass_the_array_several_times(backend, ndimage, mode):
    rng, weights = np.random.default_rng(2), np.zeros(47)
    weights[[0, 22, 33]] = 1, 2, 4
    with g.Kernel(FAR[mode], backend) as kernel:
        for n in (1, 2, 3, 5, 10, 11, 22, 23, 24, 33, 34, 300):
            x = whole(rng, (2, n))
            expected = ndimage.correlate1d(x, weights, mode=mode, cval=CVAL)
            assert_same_bits(kernel(x), expected, what=n)
            assert_same_bits(kernel(x.T.copy(), axis=(0,)), expected.T, what=n)


@pytest.mark.parametrize("threads", [1, 7])
def test_threads_split_an_array_anywhere(monkeypatch, threads):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", str(threads))
    for shape in [(701, 703), (3, 70_001), (70_001, 3), (41, 43, 209)]:
        x = noisy(np.random.default_rng(3), shape)
        assert_same_bits(run("cpu", LOPSIDED["reflect"], x), lopsided(Shifted(x, (-2, -1))), what=shape)


@pytest.mark.parametrize("dtype", [g.u8, g.i64, g.f16, g.f64, g.c64])
@pytest.mark.slow
def test_dtypes_are_numpys_and_cval_takes_the_inputs(backend, dtype):
    x = whole(np.random.default_rng(4), (6, 35), dtype)
    assert_same_bits(run(backend, LOPSIDED["constant"], x), lopsided(Shifted(x, (0, 1), "constant")))


@pytest.mark.slow
def test_offsets_from_loops_over_three_axes(backend, ndimage):
    @g.stencil(mode="nearest")
    def dilate(a):
        top = a[0, 0, 0]
        for i in range(-1, 2):
            for j in range(3):
                for k in (-2, 0, 2):
                    top = max(top, a[i, j - 1, k // 2])
        return top

    x = noisy(np.random.default_rng(5), (2, 4, 5, 9))
    assert_same_bits(run(backend, dilate, x), ndimage.maximum_filter(x, (1, 3, 3, 3), mode="nearest"))


@pytest.mark.slow
def test_weights_from_a_table(backend, ndimage):
    @g.stencil(mode="mirror")
    def correlate(a, *, weights: g.Array[g.f32, 2]):
        total = 0.0
        for i in range(-2, 3):
            for j in range(-2, 3):
                total += weights[i + 2, j + 2] * a[i, j]
        return total

    rng = np.random.default_rng(6)
    x, weights = whole(rng, (11, 37)), whole(rng, (5, 5))
    assert_close(run(backend, correlate, x, weights=weights), ndimage.correlate(x, weights, mode="mirror"))


@pytest.mark.slow
def test_several_inputs_outputs_and_parameters(backend):
    def flow(u, v, *, step: float):
        return (u[0, 1] - u[0, -1] + v[2, 0]) * step, u[0, 0] > v[-1, 0]

    rng = np.random.default_rng(7)
    u, v = noisy(rng, (7, 35)), scramble(rng, whole(rng, (7, 35), g.i16))
    expected = flow(Shifted(u, (0, 1), "wrap"), Shifted(v, (0, 1), "wrap"), step=0.1)
    assert_identical(run(backend, g.stencil(flow, mode="wrap"), u, v, step=0.1), expected)
    with pytest.raises(ValueError):
        run(backend, g.stencil(flow, mode="wrap"), u, v[1:], step=0.1)


def test_the_defaults_are_scipys(ndimage):
    @g.stencil
    def ahead(a):
        return a[2]

    x, weights = np.arange(1.0, 6), [0, 0, 0, 0, 1]
    assert_same_bits(ahead(x), ndimage.correlate1d(x, weights))
    padded = g.stencil(lambda a: a[2], mode="constant")
    assert_same_bits(padded(x), ndimage.correlate1d(x, weights, mode="constant"))


def test_out_may_be_strided_or_the_input_and_an_array_may_be_empty(backend):
    rng = np.random.default_rng(8)
    x = noisy(rng, (9, 40))
    with g.Kernel(LOPSIDED["reflect"], backend) as kernel:
        for source, out in [(x, scramble(rng, x * 0)), (y := x.copy(), y), (z := x.copy(), z[::-1])]:
            assert kernel(source, out=out) is out
            assert_same_bits(out, lopsided(Shifted(x, (0, 1))), what=out.strides)
        for empty in (x[:0], x[:, :0], x[None][:0]):
            assert_same_bits(kernel(empty), empty)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.sampled(every=4)
def test_a_map_fuses_with_a_stencil_and_does_not_see_cval(backend, order, mode):
    x, scale = noisy(np.random.default_rng(9), (9, 40)), g.map(lambda x, *, k: x * k + 1)
    spec = LOPSIDED[mode]
    with g.Kernel(g.fuse(scale, spec) if order == "before" else g.fuse(spec, scale), backend) as kernel:
        for axis in [(0, 1), (1, 0)]:
            before, after = spec(scale(x, k=0.3), axis=axis), scale(spec(x, axis=axis), k=0.3)
            assert_same_bits(kernel(x, k=0.3, axis=axis), before if order == "before" else after, what=axis)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sampled(every=5)
def test_the_reference_and_check_take_a_stencil(mode):
    x = noisy(np.random.default_rng(10), (2, 3, 9))
    assert_close(LOPSIDED[mode].reference(x, axis=(2, 0)), lopsided(Shifted(x, (2, 0), mode)))
    g.check(LOPSIDED[mode], x, axis=(2, 0))


@pytest.mark.parametrize(
    ("shape", "options", "error"),
    [
        ((3, 4), {"axis": (0, 2)}, np.exceptions.AxisError),
        ((3, 4), {"axis": (1, -1)}, ValueError),
        ((3, 4), {"axis": (0,)}, ValueError),
        ((4,), {}, ValueError),
        ((4, 3), {}, ValueError),
    ],
)
def test_a_bad_call_leaves_out_alone(backend, shape, options, error):
    out = np.full((3, 4), 7, g.f32)
    with pytest.raises(error):
        run(backend, LOPSIDED["reflect"], np.ones(shape, g.f32), out=out, **options)
    assert (out == 7).all()


def offset_from_the_data(a, *, k: int):
    return a[int(a[0])]


def offset_from_a_parameter(a, *, k: int):
    return a[k]


def offsets_up_to_a_parameter(a, *, k: int):
    total = 0.0
    for i in range(k):
        total += a[i]
    return total


def one_offset_and_two(a, *, k: int):
    return a[1] + a[0, 1]


def writes_its_input(a, *, k: int):
    a[0] = k
    return a[1]


@pytest.mark.parametrize(
    "function",
    [
        offset_from_the_data,
        offset_from_a_parameter,
        offsets_up_to_a_parameter,
        one_offset_and_two,
        writes_its_input,
    ],
)
def test_a_bad_function_leaves_out_alone(function):
    out = np.full((3, 4), 7, g.f32)
    with pytest.raises(g.CompileError):
        g.stencil(function)(np.ones((3, 4), g.f32), k=1, out=out)
    assert (out == 7).all()


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError):
        g.stencil(far, mode="edge")


def test_a_slice_of_offsets_meets_a_table_of_its_own_shape(ndimage):
    @g.stencil
    def correlate(a, *, weights: g.Array[g.f64, 2]):
        return (a[-1:2, -1:2] * weights).sum()

    x, weights = np.arange(35.0).reshape(5, 7) % 6, np.arange(9.0).reshape(3, 3)
    assert_same_bits(correlate(x, weights=weights), ndimage.correlate(x, weights))
    with pytest.raises(ValueError, match="shapes"):
        correlate(x, weights=weights[:2])


def test_a_ufunc_of_a_whole_input_and_a_table_is_refused():
    @g.stencil
    def unindexed(a, *, weights: g.Array[g.f64]):
        return np.multiply(a, weights)

    with pytest.raises(g.CompileError, match="needs a number"):
        unindexed(np.ones(4), weights=np.ones(3))
