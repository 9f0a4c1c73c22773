"""Histograms: exactly the counts of `np.histogram`."""

import math

import numpy as np
import pytest

import gompute_py as g
from tests.conformance.axes.support import layouts, random_shape
from tests.support import assert_same_bits, run

OPTIONS = {"bins": 10, "range": (-1.5, 2.2)}
tenths = g.histogram(**OPTIONS)


def numpys(x, **options):
    return np.histogram(x, **options)[0]


def around_the_edges(dtype, bins, span):
    """Return each edge and its two neighbours on each side, where a division alone picks the wrong bin."""
    edges = np.histogram_bin_edges(np.zeros(1, dtype), bins, span)
    values = [edges, np.linspace(*span, bins + 1).astype(dtype)]
    for way in (-np.inf, np.inf):
        values += [near := np.nextafter(edges, way), np.nextafter(near, way)]
    return np.concatenate([*values, np.array([np.nan, np.inf, -np.inf, -0.0, np.finfo(dtype).max], dtype)])


@pytest.mark.parametrize(
    ("dtype", "bins", "span"),
    [
        (g.f32, 10, (0, 1)),
        (g.f32, 49, (-0.7, 0.3)),
        (g.f32, 7, (1000.1, 1000.9)),
        (g.f32, 1, (-3, 3)),
        (g.f64, 100, (0.1, 0.7)),
        (g.f64, 3, (-1e300, 1e300)),
        (g.f64, 4, (2, 2)),
        (g.f64, 1000, (-math.pi, math.e)),
        (g.f16, 6, (0.1, 2.3)),
    ],
)
@pytest.mark.sampled(every=9)
def test_values_at_and_beside_each_edge(backend, dtype, bins, span):
    x = around_the_edges(dtype, bins, span)
    # Uneven repeats keep one value's mistake from cancelling another's.
    x = np.repeat(x, np.random.default_rng(0).integers(1, 4, len(x)))
    spec = g.histogram(bins=bins, range=span)
    assert_same_bits(run(backend, spec, x), numpys(x, bins=bins, range=span))


@pytest.mark.parametrize(
    ("dtype", "bins", "span"),
    [(g.u8, 256, (0, 256)), (g.i8, 7, (-100, 110)), (g.i64, 30, (-0.5, 29.5)), (g.u8, 10, (-20, 300))],
)
@pytest.mark.slow
def test_integers(backend, dtype, bins, span):
    x = np.random.default_rng(1).integers(-128, 128, 2000).astype(dtype)
    assert_same_bits(run(backend, g.histogram(bins=bins, range=span), x), numpys(x, bins=bins, range=span))


def test_any_shape_and_layout(backend):
    rng = np.random.default_rng(2)
    with g.Kernel(tenths, backend) as kernel:
        for shape in [(), (3, 0), *(random_shape(rng, backend) for _ in range(6))]:
            x = rng.standard_normal(shape, g.f32)
            for view in [*layouts(rng, x), np.broadcast_to(x, (2, *shape))]:
                assert_same_bits(kernel(view), numpys(view, **OPTIONS), what=shape)


@pytest.mark.parametrize("threads", [1, 7])
def test_threads_lose_no_count(monkeypatch, threads):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", str(threads))
    x = np.random.default_rng(3).standard_normal(1_000_003, g.f32)
    assert_same_bits(run("cpu", tenths, x), numpys(x, **OPTIONS))


@pytest.mark.slow
def test_a_function_with_broadcasting_and_parameters(backend):
    @g.histogram(**OPTIONS)
    def gaps(a, b, *, scale: float):
        return (a - b) * scale

    a = np.random.default_rng(4).standard_normal(30, g.f32)
    expected = numpys((a[:, None] - a) * 0.7, **OPTIONS)
    assert_same_bits(run(backend, gaps, a[:, None], a, scale=0.7), expected)


def test_the_reference_and_check_take_a_histogram():
    x = around_the_edges(g.f32, *OPTIONS.values())
    assert_same_bits(tenths.reference(x), numpys(x, **OPTIONS))
    g.check(tenths, x)


@pytest.mark.parametrize(
    "change",
    [{"bins": 0}, {"bins": -1}, {"range": (1, 0)}, {"range": (0, math.inf)}, {"range": (math.nan, 1)}],
)
def test_bad_bins_are_refused(change):
    with pytest.raises(ValueError):
        g.histogram(**OPTIONS | change)


def test_out_must_have_a_slot_for_each_bin(backend):
    x, out = np.zeros(5, g.f32), np.zeros(11, g.i64)
    with pytest.raises(ValueError):
        run(backend, tenths, x, out=out)
    assert not out.any()
    run(backend, tenths, x, out=out[:10])
    assert_same_bits(out[:10], numpys(x, **OPTIONS))


@pytest.mark.parametrize("dtype", [g.i64, g.u64])
def test_integers_beside_limits_that_a_float_rounds(dtype):
    low, high = span = 17 * 10**17, 17 * 10**17 + 4 * 10**9
    x = np.array([low - 1, low, high, high + 1], dtype)
    assert g.histogram(bins=4, range=span)(x).tolist() == np.histogram(x, 4, span)[0].tolist() == [1, 0, 0, 1]


def test_the_narrowest_range():
    assert g.histogram(bins=1, range=(0, 5e-324))([0, 5e-324, 1e-323]).tolist() == [2]
