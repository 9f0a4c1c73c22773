"""Reductions along axes: NumPy's results, each with the bits of its slice's reduction."""

import math
import operator

import numpy as np
import pytest
from numpy.lib.array_utils import normalize_axis_tuple

import gompute_py as g
from tests.conformance.axes.support import (
    assert_close,
    assert_identical,
    layouts,
    noisy,
    quietly,
    random_axes,
    random_shape,
    scramble,
    whole,
)
from tests.support import DTYPES, assert_same_bits, run

NUMERIC = ["sum", "prod", "min", "max", "mean", "var", "std", "argmin", "argmax"]
NEED_AN_ELEMENT = ["min", "max", "argmin", "argmax"]
# Each spec has the name of the NumPy function that it follows.
SPECS = {name: getattr(g, name)() for name in [*NUMERIC, "any", "all"]}
SPECS |= {f"nan{name}": getattr(g, name)(skipna=True) for name in NUMERIC}
total = SPECS["sum"]


def by_slice(function, axis, *arrays, keepdims=False):
    """Return `function` of each slice. A slice keeps its axes in the array's order, whatever `axis` has."""
    shape, ndim = arrays[0].shape, arrays[0].ndim
    axes = range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim))
    moved = [np.moveaxis(x, axes, range(ndim - len(axes), ndim)) for x in arrays]
    kept = moved[0].shape[: ndim - len(axes)]
    results = np.array([function(*(x[(*at, ...)].copy() for x in moved)) for at in np.ndindex(kept)])
    return results.reshape([1 if k in axes else n for k, n in enumerate(shape)] if keepdims else kept)


def numpys(name, x, axis, keepdims=False):
    if "arg" in name and isinstance(axis, tuple):
        return by_slice(getattr(np, name), axis, x, keepdims=keepdims)
    return quietly(getattr(np, name), x, axis=axis, keepdims=keepdims)


def random_axis(rng, ndim):
    axes = random_axes(rng, ndim, rng.integers(1, ndim + 1))
    return [axes[0], axes[0], axes, axes, (), None][rng.integers(6)]


def values_for(name, rng, shape):
    """Return f32 values that round at each step, and whose product neither overflows nor vanishes."""
    x = rng.uniform(0.98, 1.02, shape).astype(g.f32) if "prod" in name else noisy(rng, shape)
    if "arg" in name:
        x = whole(rng, shape)
    elif name in ("any", "all"):
        x = ((rng.random(shape) < 0.05) ^ (name == "all")).astype(g.f32)
    if name.startswith("nan"):
        x[rng.random(shape) < 0.2] = np.nan
    return x


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled(every=8)
def test_random_shapes_axes_and_layouts_agree_with_numpy_and_with_each_slice(backend, name):
    rng, spec = np.random.default_rng(list(name.encode())), SPECS[name]
    with g.Kernel(spec, backend) as kernel:
        for _ in range(30 if backend == "cpu" else 8):
            x = values_for(name, rng, shape := random_shape(rng, backend))
            axis, keepdims = random_axis(rng, len(shape)), bool(rng.integers(2))
            if name.startswith("nanarg"):
                x[np.isnan(x).all(axis, keepdims=True) & np.isnan(x)] = 1
            sliced = by_slice(spec, axis, x, keepdims=keepdims)
            assert_close(sliced, numpys(name, x, axis, keepdims), (shape, axis))
            for view in layouts(rng, x):
                result = kernel(view, axis=axis, keepdims=keepdims)
                assert_same_bits(result, sliced, what=(shape, view.strides, axis))


@pytest.mark.parametrize("name", ["mean", "var", "prod", "argmax", "nanmin"])
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda t: t.__name__)
@pytest.mark.sampled(every=17)
def test_dtypes_are_numpys(name, dtype):
    x = whole(np.random.default_rng(0), (3, 300), dtype)
    x = np.where(np.arange(300) < 5, x, np.ones_like(x)) if name == "prod" else x
    for axis in (0, 1):
        assert_close(SPECS[name](x, axis=axis), numpys(name, x, axis), axis)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sum", g.i8), ("sum", g.f16), ("std", g.c64), ("mean", g.u64), ("argmin", g.u8), ("var", g.f64)],
)
@pytest.mark.slow
def test_other_dtypes_have_the_cpus_bits(gpu, name, dtype):
    x = whole(np.random.default_rng(1), (5, 70), dtype)
    for axis in (0, 1):
        assert_close(expected := SPECS[name](x, axis=axis), numpys(name, x, axis))
        assert_same_bits(run(gpu, SPECS[name], x, axis=axis), expected)


@pytest.mark.parametrize("name", ["sum", "nanvar", "argmax"])
@pytest.mark.sampled(every=3)
def test_lengths_either_side_of_each_level(any_target, name):
    rng, spec = np.random.default_rng(2), SPECS[name]
    with g.Kernel(spec, any_target) as kernel:
        for n in [1, 2, 3, *(edge + step for edge in (8, 32, 256, 2048) for step in (-1, 0, 1))]:
            for rows in (1, 3, 17, 300) if any_target == "cpu" else (3,):
                x = values_for(name, rng, (rows, n))
                expected = by_slice(spec, 1, x)
                assert_same_bits(kernel(x, axis=1), expected, what=x.shape)
                assert_same_bits(kernel(x.T.copy(), axis=0), expected, what=x.T.shape)


@pytest.mark.parametrize("name", ["sum", "nanvar", "argmax", "nanmean"])
@pytest.mark.sampled(every=4)
def test_a_few_long_rows(backend, name):
    rng, spec = np.random.default_rng(3), SPECS[name]
    cases = [((3, 70_001), 1), ((70_001, 3), 0)]
    if backend == "cpu":
        cases += [((3, 70_001), 0), ((70_001, 3), 1), ((2, 16_385, 5), 1), ((131, 3, 257), (0, 2))]
    with g.Kernel(spec, backend) as kernel:
        for shape, axis in cases:
            x = values_for(name, rng, shape)
            if name == "argmax":
                x[rng.random(shape) < 1e-4] = 9  # ties that are far apart
            result = kernel(x, axis=axis)
            assert_close(result, numpys(name, x.astype(g.f64), axis).astype(result.dtype), (shape, axis))
            if result.size < 100:
                assert_same_bits(result, by_slice(spec, axis, x), what=(shape, axis))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_thread_count_gives_the_same_bits(monkeypatch, threads):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", str(threads))
    for shape, axis in [((1001, 1003), 0), ((1001, 1003), 1), ((300_001, 3), 0), ((41, 43, 509), (0, 2))]:
        x = noisy(np.random.default_rng(4), shape)
        assert_same_bits(run("cpu", total, x, axis=axis), by_slice(total, axis, x), what=(shape, axis))


@pytest.mark.parametrize("block_size", [7, 1, 100, 1024])
@pytest.mark.slow
def test_any_block_size_gives_the_same_bits(gpu, block_size):
    x = noisy(np.random.default_rng(5), (5, 2100))
    for axis in (0, 1):
        assert_same_bits(run(gpu, g.sum(block_size=block_size), x, axis=axis), total(x, axis=axis))


@pytest.mark.parametrize("name", ["sum", "var", "argmin", "max", "all", "nanmean", "prod"])
@pytest.mark.sampled(every=7)
def test_where_selects_the_elements(backend, name):
    rng, spec = np.random.default_rng(6), SPECS[name]

    def numpys_of_selected(x, mask):
        result = quietly(getattr(np, name), x[mask])
        return np.flatnonzero(mask)[result] if "arg" in name else result

    with g.Kernel(spec, backend) as kernel:
        cases = [(shape := random_shape(rng, backend), random_axis(rng, len(shape))) for _ in range(10)]
        for shape, axis in [*cases, ((2, 9001), 1), ((9001, 2), 0)]:
            x = values_for(name, rng, shape)
            mask = rng.random([n if rng.random() < 0.7 else 1 for n in shape][rng.integers(2) :]) < 0.7
            mask, full = scramble(rng, np.asarray(mask)), np.broadcast_to(mask, shape)
            if name in NEED_AN_ELEMENT and not full.any(axis).all():
                with pytest.raises(ValueError):
                    kernel(x, axis=axis, where=mask)
                continue
            result = kernel(scramble(rng, x), axis=axis, where=mask)
            assert_close(result, by_slice(numpys_of_selected, axis, x, full), (shape, axis))
            sliced = by_slice(lambda x, mask: spec(x, where=mask), axis, x, full)
            assert_same_bits(result, sliced, what=(shape, axis))


def test_an_element_that_is_left_out_cannot_raise(backend):
    idx, table = np.arange(120).reshape(3, 40), np.arange(100.0)
    with g.Kernel(g.sum(lambda i, *, table: table[i]), backend) as kernel:
        for axis in (0, 1, None):
            expected = np.sum(idx, axis, g.f64, where=idx < 100)
            assert_same_bits(kernel(idx, table=table, axis=axis, where=idx < 100), expected)
            with pytest.raises(IndexError):
                kernel(idx, table=table, axis=axis, where=idx < 101)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled(every=8)
def test_empty_axes_nan_and_infinity_are_as_in_numpy(backend, name):
    odd = np.ones((6, 40), g.f32)
    odd[1, [7, 35]], odd[2, 0], odd[3, 33], odd[4, [2, 38]] = np.nan, np.nan, np.inf, (-np.inf, np.inf)
    all_nan = np.where(np.arange(6)[:, None] == 5, np.nan, odd)
    cases = [(x, axis) for x in (odd[:0], odd[:, :0], odd[:0, :0], odd, all_nan) for axis in (0, 1, None)]
    with g.Kernel(SPECS[name], backend) as kernel:
        for x, axis in cases:
            try:
                expected = numpys(name, x, axis)
            except ValueError:
                with pytest.raises(ValueError):
                    kernel(x, axis=axis)
            else:
                assert_close(kernel(x, axis=axis), expected, (x.shape, axis))


@pytest.mark.parametrize(("name", "ddof"), [("var", 1), ("nanstd", 1), ("std", 3), ("nanvar", 3)])
@pytest.mark.sampled(every=4)
def test_ddof_is_numpys_even_with_too_few_elements(name, ddof):
    spec = getattr(g, name[-3:])(ddof=ddof, skipna=name.startswith("nan"))
    for n in (1, 2, 3, 4, 300):
        x = values_for(name, np.random.default_rng(n), (40, n))
        assert_close(spec(x, axis=1), quietly(getattr(np, name), x, axis=1, ddof=ddof), n)


def test_a_variance_far_from_zero_keeps_its_digits():
    x = np.random.default_rng(7).normal(1e4, 1, (3, 20_000)).astype(g.f32)
    x[1, 0] = 0  # so that no one element can stand in for the mean
    for data, axis in [(x, 1), (x.T.copy(), 0)]:
        np.testing.assert_allclose(SPECS["var"](data, axis=axis), x.var(1, g.f64), rtol=1e-3)
    assert not SPECS["var"](np.full((3, 1000), 1e6, g.f32), axis=1).any()


@pytest.mark.parametrize("name", ["sum", "var", "argmax", "mean"])
@pytest.mark.slow
def test_a_function_with_broadcasting_parameters_and_several_results(backend, name):
    def terms(a, b, *, shift: float):
        return a * b - shift, a > b

    rng = np.random.default_rng(8)
    a, b = whole(rng, (4, 1, 35), g.f64), np.broadcast_to(whole(rng, (3, 1), g.i32), (3, 35))
    with g.Kernel(getattr(g, name)(terms), backend) as kernel:
        for axis in (0, 1, -1, (0, 2)):
            expected = tuple(numpys(name, term, axis) for term in terms(a, b, shift=0.5))
            assert_close(kernel(a, b, shift=0.5, axis=axis), expected, axis)


@pytest.mark.slow
def test_reduce_takes_axes_and_combines_its_identity_once_for_each_result(backend):
    spec = g.reduce(lambda a, b: (a[0] + b[0], max(a[1], b[1])), (100, -math.inf), of=lambda x: (x, x * 0.5))
    x = whole(np.random.default_rng(9), (3, 4, 300), g.i64)
    with g.Kernel(spec, backend) as kernel:
        for data, axis in [(x, 0), (x, 2), (x, (2, 0)), (x[:, :0], 1)]:
            options = {"axis": axis, "where": data != 4, "keepdims": True}
            expected = data.sum(initial=100, **options), (data * 0.5).max(initial=-math.inf, **options)
            assert_identical(kernel(data, **options), expected, axis)


def test_out_may_be_strided_or_part_of_the_input(backend):
    x = noisy(np.random.default_rng(10), (20, 30))
    with g.Kernel(total, backend) as kernel:
        wide = np.zeros((20, 3), g.f32)
        out = wide[::-1, 1:2]
        assert kernel(x, axis=1, keepdims=True, out=out) is out
        assert_same_bits(out, total(x, axis=1)[:, None])
        assert not wide[:, ::2].any()
        expected = total(x, axis=1)
        assert_same_bits(kernel(x, axis=np.int64(1), out=x[-1, :20]), expected)
        assert isinstance(kernel(x, axis=(0, 1)), np.float32) and isinstance(kernel(x[0], axis=0), np.float32)


@pytest.mark.parametrize("name", ["sum", "nanvar", "argmin", "nanmax", "mean"])
@pytest.mark.sampled(every=5)
def test_the_reference_and_check_take_axes(name):
    x, spec = values_for(name, np.random.default_rng(11), (3, 4, 35)), SPECS[name]
    for options in [
        {"axis": 1},
        {"axis": (0, 2), "keepdims": True},
        {"axis": -1, "where": np.arange(35) > 3},
    ]:
        assert_close(spec.reference(x, **options), spec(x, **options), options)
        g.check(spec, x, **options)


@pytest.mark.slow
def test_a_map_fuses_with_a_reduction_along_an_axis(backend):
    x, scale = noisy(np.random.default_rng(12), (9, 70)), g.map(lambda x, *, k: x * k + 1)
    with g.Kernel(g.fuse(scale, SPECS["var"]), backend) as kernel:
        for axis in (0, 1):
            assert_same_bits(kernel(x, k=0.3, axis=axis), SPECS["var"](scale(x, k=0.3), axis=axis))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"axis": 2}, np.exceptions.AxisError),
        ({"axis": (0, -3)}, np.exceptions.AxisError),
        ({"axis": (1, -1)}, ValueError),
        ({"axis": 1.0}, TypeError),
        ({"axis": "time"}, TypeError),
        ({"axis": 0}, ValueError),
        ({"axis": 1, "keepdims": True}, ValueError),
        ({"axis": 1, "where": np.ones(3, bool)}, ValueError),
        ({"axis": -1, "where": np.ones((2, 3, 4), bool)}, ValueError),
        ({"axis": 1, "where": np.ones(4)}, TypeError),
    ],
)
def test_a_bad_call_leaves_out_alone(backend, options, error):
    out = np.full(3, 7, g.f32)
    with pytest.raises(error):
        run(backend, total, np.ones((3, 4), g.f32), out=out, **options)
    assert (out == 7).all()


def test_a_constructor_refuses_an_option_that_it_lacks():
    for make in (
        lambda: g.any(skipna=True),
        lambda: g.reduce(operator.add, 0, skipna=True),
        lambda: g.sum(ddof=1),
    ):
        with pytest.raises(TypeError):
            make()
