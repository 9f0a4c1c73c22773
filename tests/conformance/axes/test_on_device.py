"""Axes, scans, rows and stencils on device arrays, in launches and graphs, and in repeated calls."""

import numpy as np
import pytest

import gompute_py as g
from tests.conformance.axes.support import assert_close, noisy, scramble, whole
from tests.conformance.axes.test_histograms import OPTIONS, tenths
from tests.conformance.axes.test_reductions import SPECS
from tests.conformance.axes.test_rows import softmax
from tests.conformance.axes.test_scans import cumsum
from tests.conformance.axes.test_stencils import LOPSIDED, Shifted, lopsided
from tests.support import assert_same_bits

total, stencil = SPECS["sum"], LOPSIDED["reflect"]


def numpys_softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


ALONG = [{"axis": 0}, {"axis": 1}, {"axis": -2}]
# A spec, the same in NumPy, and options for a call on two axes.
KINDS = {
    "sum": (total, np.sum, [*ALONG, {"axis": 0, "keepdims": True}, {"axis": (0, 1)}, {"axis": ()}, {}]),
    "argmax": (SPECS["argmax"], np.argmax, ALONG),
    "cumsum": (cumsum, np.cumsum, [*ALONG, {}]),
    "nanvar": (SPECS["nanvar"], np.nanvar, ALONG),
    "softmax": (softmax, numpys_softmax, ALONG),
    "histogram": (tenths, lambda x: np.histogram(x, **OPTIONS)[0], [{}]),
    "stencil": (stencil, lambda x, axis: lopsided(Shifted(x, axis)), [{"axis": (0, 1)}, {"axis": (1, 0)}]),
}
VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[::-1, ::2], lambda x: x[1:, 3:]]
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@pytest.mark.sampled(every=2)
def test_a_spec_runs_where_its_array_is(backend, kind):
    (spec, _, choices), x = KINDS[kind], noisy(np.random.default_rng(0), (6, 35))
    array = g.to_device(x, backend)
    for view in VIEWS:
        for options in choices[:2]:
            result = spec(view(array), **options)
            assert (type(result), result.backend) == (g.DeviceArray, backend)
            assert_same_bits(result.to_host(), spec(view(x), **options), what=options)


@every_kind
@pytest.mark.sampled(every=2)
def test_a_repeated_call_follows_its_shapes_strides_and_axes(backend, kind):
    (spec, numpys, choices), rng = KINDS[kind], np.random.default_rng(1)
    shapes = [(6, 6), (6, 7), (7, 6), (1, 6), (2, 1100)] + [(300, 9), (9001, 2)] * (backend == "cpu")
    shape, options, order = shapes[0], choices[0], "C"
    with g.Kernel(spec, backend) as kernel:
        for turn in range(60 if backend == "cpu" else 12):
            # One thing changes at a time, so that a plan which overlooks it would be replayed.
            if turn % 3 == 0:
                options = choices[rng.integers(len(choices))]
            elif turn % 3 == 1:
                order = rng.choice(["C", "F", "scrambled"])
            else:
                shape = shapes[rng.integers(len(shapes))]
            x = scramble(rng, whole(rng, shape)) if order == "scrambled" else np.empty(shape, g.f32, order)
            for _ in range(3):
                x[...] = whole(rng, shape)
                assert_close(kernel(x, **options), numpys(x, **options), (shape, x.strides, options))


@every_kind
@pytest.mark.sampled(every=2)
def test_a_repeated_launch_follows_its_strides_and_axes(backend, kind):
    (spec, _, choices), x = KINDS[kind], noisy(np.random.default_rng(2), (9, 9))
    array, stream = g.to_device(x, backend), g.Stream(backend)
    with g.Kernel(spec, backend) as kernel:
        for view in VIEWS:
            for options in choices:
                expected = np.asarray(spec(view(x), **options))
                for on in (None, None, stream):
                    out = g.to_device(np.zeros_like(expected), backend)
                    assert kernel.launch(view(array), out=out, stream=on, **options) is None
                    assert_same_bits(out.to_host(), expected, what=options)


@every_kind
@pytest.mark.sampled(every=2)
def test_a_graph_replays_long_rows_with_new_data(backend, kind):
    (spec, _, choices), rng = KINDS[kind], np.random.default_rng(3)
    x, options = noisy(rng, (5001, 2)), choices[0]
    array, out = g.to_device(x, backend), g.to_device(np.zeros_like(spec(x, **options)), backend)
    with g.Kernel(spec, backend) as kernel:
        with g.Graph() as graph:
            kernel.launch(array, out=out, **options)
        assert not out.to_host().any()
        for _ in range(2):
            array[...] = x = noisy(rng, x.shape)
            graph.replay()
            assert_same_bits(out.to_host(), spec(x, **options))


def test_a_graph_chains_a_stencil_a_row_kernel_a_scan_and_a_reduction(backend):
    x = noisy(np.random.default_rng(4), (6, 35))
    a, b, out = (g.to_device(values, backend) for values in (x, x * 0, x[0] * 0))
    first, second, third, fourth = (g.Kernel(spec, backend) for spec in (stencil, softmax, cumsum, total))
    with g.Graph() as graph:
        first.launch(a, out=b)
        second.launch(b, out=a)
        third.launch(a, out=b, axis=1)
        fourth.launch(b, out=out, axis=0)
    for _ in range(2):
        graph.replay()
        x = softmax(stencil(x))
        assert_same_bits(out.to_host(), total(cumsum(x, axis=1), axis=0))


def test_a_repeated_launch_reads_its_mask_anew(backend):
    rng = np.random.default_rng(5)
    x = noisy(rng, (9, 9))
    array, out = g.to_device(x, backend), g.to_device(x[0], backend)
    with g.Kernel(total, backend) as kernel:
        for shape in [(9, 9), (9, 9), (9, 9), None, (9,), (9, 1), (9, 9)]:
            options = {"where": rng.random(shape) < 0.5} if shape else {}
            on_device = {name: g.to_device(mask, backend) for name, mask in options.items()}
            kernel.launch(array, out=out, axis=1, **on_device)
            assert_same_bits(out.to_host(), total(x, axis=1, **options), what=shape)


def test_long_rows_on_two_streams_keep_their_partial_results_apart(backend):
    x, streams = noisy(np.random.default_rng(6), (4, 2, 5001)), [g.Stream(backend), g.Stream(backend)]
    for spec in (total, cumsum):
        expected = spec(x, axis=2)
        array, out = g.to_device(x, backend), g.to_device(expected * 0, backend)
        with g.Kernel(spec, backend) as kernel:
            for k in range(4):
                kernel.launch(array[k], out=out[k], axis=1, stream=streams[k % 2])
        assert_same_bits(out.to_host(), expected)


def test_a_repeated_launch_is_checked_as_the_first_was(backend):
    x = noisy(np.random.default_rng(7), (5, 6))
    array, out = g.to_device(x, backend), g.to_device(x[0], backend)
    with g.Kernel(total, backend) as kernel:
        for _ in range(3):
            kernel.launch(array, out=out, axis=0)
        for change, error in [
            ({"axis": 2}, np.exceptions.AxisError),
            ({"axis": 1}, ValueError),
            ({"axis": 0.0}, TypeError),
            ({"keepdims": True}, ValueError),
            ({"out": out[:5]}, ValueError),
            ({"out": None}, TypeError),
            ({"where": x > 0}, TypeError),
        ]:
            with pytest.raises(error):
                kernel.launch(array, **{"out": out, "axis": 0} | change)
    assert_same_bits(out.to_host(), total(x, axis=0))


def test_a_stencil_overwrites_its_device_array_in_a_call_but_a_launch_makes_no_copy(backend):
    x = noisy(np.random.default_rng(8), (9, 40))
    array = g.to_device(x, backend)
    with g.Kernel(stencil, backend) as kernel:
        with pytest.raises(ValueError):
            kernel.launch(array, out=array)
        for _ in range(3):
            assert kernel(array, out=array) is array
            assert_same_bits(array.to_host(), x := stencil(x))
