"""Calls along the axes of xarray's and pandas' objects, against those libraries' own methods."""

import runpy

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gompute_py as g
from gompute_py.core.spec import definition_of
from gompute_py.debug.inspection import describe
from tests.interop import axis_specs as specs
from tests.interop.axis_specs import random
from tests.interop.lazy import never_computing
from tests.support import ROOT

COORDS = {
    "t": [3, 1, 4, 2],
    "y": list("abcd"),
    "x": [0.5, 1.5, 2.5],
    "h": 2,
    "area": (("y", "x"), random(4, 3)),
}
CUBE = xr.DataArray(random(4, 4, 3), COORDS, ("t", "y", "x"), "rain", {"units": "mm"})
PLANE = CUBE.isel(x=0, drop=True)  # It is square, so a mix-up of its axes would raise nothing.
FRAME = pd.DataFrame(random(3, 3), list("abc"), list("pqr"))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, pd.Series | pd.DataFrame):
        (pd.testing.assert_series_equal, pd.testing.assert_frame_equal)[expected.ndim - 1](actual, expected)
    else:
        xr.testing.assert_allclose(actual, expected)
        xr.testing.assert_identical(xr.zeros_like(actual), xr.zeros_like(expected))


@pytest.mark.parametrize(
    "array", [CUBE, CUBE.variable, CUBE.chunk(t=3, x=2)], ids=["array", "variable", "lazy"]
)
def test_reductions_and_scans_are_labelled_as_xarrays_own(array):
    for options in (
        {},
        {"dim": "t"},
        {"dim": ["x", "t"]},
        {"dim": ...},
        {"axis": 1},
        {"dim": "y", "keepdims": True},
    ):
        with never_computing():
            result = specs.total(array, **options)
        assert_same(result, xr.DataArray(array.sum(**options)))
    with never_computing():
        results = specs.running(array, dim="y"), specs.peak(array, dim="t"), specs.step(array, dim="t")
    assert all(isinstance(result.data, da.Array) == bool(array.chunks) for result in results)
    assert_same(results[0], array.cumsum("y"))
    assert_same(results[1], xr.DataArray(array.argmax("t")))
    assert_same(results[2], array.copy(data=np.diff(CUBE.values, axis=0, append=CUBE.values[-1:])))


def test_attrs_and_stacked_indexes():
    with xr.set_options(keep_attrs=False):
        assert_same(specs.total(CUBE, dim="t"), CUBE.sum("t"))
    stacked = CUBE.stack(cell=["y", "x"])
    for dim in ("t", "cell"):
        assert_same(specs.total(stacked, dim=dim), stacked.sum(dim))


def test_a_mask_is_aligned_and_broadcast_by_name():
    mask = (PLANE > 0).T.sortby("t").rename("wet")
    for array in (CUBE, CUBE.chunk(t=2), CUBE.isel(y=0, drop=True).drop_vars("area")):
        assert_same(specs.total(array, dim="t", where=mask), array.where(mask).sum("t"))
    lazy = specs.total(CUBE.isel(y=0, drop=True).chunk(), dim="t", where=mask.chunk(y=1))
    assert_same(lazy, specs.total(CUBE.isel(y=0, drop=True), dim="t", where=mask))
    with xr.set_options(arithmetic_join="outer"):
        result = specs.total(PLANE, dim="t", where=mask[:, :2])
    assert_same(result, PLANE.where(mask[:, :2]).sum("t"))


def test_a_dataset_goes_variable_by_variable():
    data = xr.Dataset(
        {"a": CUBE, "b": PLANE.T.drop_vars("area"), "c": CUBE[0].drop_vars("t")},
        {"z": [1, 2]},
        {"title": "wet"},
    )
    for options in ({}, {"dim": "t"}, {"dim": ("y", "x")}, {"dim": ...}):
        assert_same(specs.total(data, **options), data.sum(**options))
    summed = specs.running(data, dim="t")
    assert_same(summed.b, data.b.cumsum("t"))
    assert_same(summed.c, data.c)
    edges, top = specs.ends(data, dim="y")
    assert_same(top, data.max("y"))
    assert edges.b.dims == ("dim_2", "t")


def test_row_kernels_find_their_cores_by_name():
    for array in (CUBE, CUBE.chunk(x=1)):
        assert_same(specs.centred(array, dim="t"), (array - array.mean("t")).assign_attrs(CUBE.attrs))
    assert_same(specs.centred(CUBE), specs.centred(CUBE, dim="x"))
    assert_same(specs.centred(CUBE, axis=1), specs.centred(CUBE, dim="y"))
    other = PLANE.T.sortby("t")
    for dim in ("t", "y"):
        assert_same(specs.dot(CUBE, other, dim=dim), (CUBE * other).sum(dim))
    assert_same(specs.dot(CUBE, np.ones(4), dim="y", keepdims=True), CUBE.sum("y", keepdims=True))
    edges, top = specs.ends(CUBE, dim="y")
    assert edges.dims == ("t", "dim_2", "x") and set(edges.coords) == {"t", "x", "h"}
    np.testing.assert_array_equal(edges, CUBE[:, [0, -1]])
    assert_same(top, CUBE.max("y"))
    weights = PLANE[0].drop_vars("t")
    for matrix, options in ((PLANE, {}), (PLANE.T, {"dim": ("t", "y")})):
        assert_same(specs.transform(matrix, weights[::-1], **options), (PLANE * weights).sum("y"))
    np.testing.assert_array_equal(
        specs.centred(CUBE, dim="y", out=np.empty(CUBE.shape)), CUBE - CUBE.mean("y")
    )


def test_a_stencils_offsets_follow_the_order_of_dim():
    assert_same(specs.wrapped(CUBE, dim=("x", "t")), CUBE.copy(data=specs.wrapped(CUBE.values, axis=(2, 0))))
    assert_same(specs.wrapped(CUBE), specs.wrapped(CUBE, dim=("y", "x")))


@pytest.mark.slow
def test_several_inputs_and_a_dim_of_the_kernels_own():
    both = g.stencil(lambda a, b: a[0, 1] + b[1, 0])
    assert_same(
        both(CUBE[0].drop_vars("t"), CUBE),
        both(CUBE[0].drop_vars("t"), CUBE, dim=("y", "x")).transpose(*CUBE.dims),
    )
    assert_same(g.sum(lambda x, *, dim: x * dim)(CUBE, dim=2, axis=0), (CUBE * 2).sum("t"))
    assert_same(g.sum(lambda x, dim: x * dim)(CUBE, dim=PLANE.T), (CUBE * PLANE).sum())
    scaled = g.map(lambda x, k: x * k, signature="(n),()->(n)")
    assert_same(
        scaled(CUBE, CUBE[:, 0, 0].reset_coords(drop=True), dim="y"),
        CUBE * CUBE[:, 0, 0].reset_coords(drop=True),
    )
    square = g.map(lambda a, x: a @ x, signature="(n,n),(n)->(n)")
    assert_same(
        square(PLANE.T, PLANE[0].drop_vars("t"), dim=("t", "y")), (PLANE * PLANE[0].drop_vars("t")).sum("y")
    )


@pytest.mark.parametrize("axis", [0, 1, "index", "columns"])
def test_frames_keep_the_labels_of_each_axis_that_survives(axis):
    number = FRAME._get_axis_number(axis)
    assert_same(specs.total(FRAME, axis=axis), FRAME.sum(axis=axis))
    assert_same(specs.running(FRAME, axis=axis), FRAME.cumsum(axis=axis))
    assert_same(specs.centred(FRAME, axis=axis), FRAME.sub(FRAME.mean(axis=axis), axis=1 - number))
    assert_same(specs.step(FRAME, axis=axis), -FRAME.diff(-1, axis=axis).fillna(0))
    assert_same(specs.dot(FRAME, FRAME[::-1], axis=axis), (FRAME * FRAME).sum(axis=axis))
    mask = (FRAME > 0).iloc[::-1, 1:]
    assert_same(specs.total(FRAME, axis=axis, where=mask), FRAME.where(mask).sum(axis=axis))
    edges, _ = specs.ends(FRAME, axis=axis)
    assert edges.axes[1 - number].equals(FRAME.axes[1 - number]) and list(edges.axes[number]) == [0, 1]


def test_series_and_frames_pair_as_a_signature_says():
    assert specs.total(FRAME) == specs.total(FRAME, axis=(0, "columns")) == FRAME.sum(axis=None)
    assert_same(specs.running(FRAME.p), FRAME.p.cumsum())
    assert specs.total(FRAME.p, where=(FRAME.q > 0)[::-1]) == FRAME.p[FRAME.q > 0].sum()
    weights = FRAME.loc["a"][::-1].rename(None)
    assert_same(specs.dot(FRAME, weights), FRAME @ weights)
    assert_same(specs.transform(FRAME, weights), FRAME @ weights)
    assert_same(specs.dot(FRAME, FRAME.p[::-1], axis="index"), (FRAME.T @ FRAME.p).rename(None))


GAPPED = pd.DataFrame({"p": [2**60 + 1, None, 3], "q": [4, 5, 6]}, dtype="Int64")


def test_missing_values_are_skipped_on_request():
    assert g.sum(skipna=True)(GAPPED, axis=0).tolist() == [2**60 + 4, 15]
    assert specs.total(GAPPED, axis=1, where=GAPPED > 3).tolist() == [2**60 + 5, 5, 6]
    assert specs.total(GAPPED.p.astype("int64[pyarrow]"), where=[False, True, True]) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: specs.total(CUBE, dim="z"),
            ValueError,
            r"no input has the dimension 'z'.*\('t', 'y', 'x'\)",
        ),
        (lambda: specs.total(CUBE, dim="t", axis=0), ValueError, "both dim= and axis="),
        (lambda: specs.total(CUBE, dim=["t", "t"]), ValueError, "twice"),
        (lambda: specs.total(CUBE.values, dim="t"), TypeError, "Pass axis="),
        (lambda: specs.total(FRAME, dim="t"), TypeError, "Pass axis="),
        (lambda: specs.total(CUBE, where=CUBE), TypeError, "where"),
        (lambda: specs.total(CUBE.to_dataset(), axis=0), ValueError, "Pass dim="),
        (lambda: specs.running(CUBE), ValueError, "Pass dim="),
        (lambda: specs.running(CUBE, dim=...), ValueError, "runs along one dimension"),
        (lambda: specs.dot(PLANE, PLANE.T), ValueError, "Choose the core with dim="),
        (lambda: specs.dot(PLANE, PLANE.T, axis=0), ValueError, "Choose the core with dim="),
        (lambda: specs.dot(PLANE[0], PLANE[:, 0]), ValueError, "'y' in one input and 't' in another"),
        (lambda: specs.dot(PLANE, PLANE[0], dim="t"), ValueError, "b lacks the core dimension 't'"),
        (lambda: specs.dot(CUBE, PLANE.values, dim="t"), ValueError, "b has no labels"),
        (lambda: specs.transform(PLANE, PLANE[0], dim="y"), ValueError, r"core axes \(m, n\)"),
        (lambda: specs.centred(CUBE.chunk(t=2), dim="t"), ValueError, r"x\.chunk\(\{'t': -1\}\)"),
        (lambda: specs.wrapped(CUBE, dim="t"), ValueError, "offsets along 2 axes"),
        (lambda: specs.running(FRAME), ValueError, "Pass axis=0"),
        (lambda: specs.total(FRAME.p, axis="columns"), ValueError, "no axis is named 'columns'"),
        (lambda: specs.total(FRAME.astype({"p": int}), axis=0), TypeError, "several dtypes"),
        (lambda: specs.total(FRAME, axis=0, where=FRAME[::-1]), TypeError, "where"),
        (lambda: specs.total(FRAME, axis=0, where=FRAME.p > 0), TypeError, "a DataFrame and a Series"),
        (lambda: specs.total(GAPPED, axis=0), TypeError, "missing values"),
        (lambda: specs.running(GAPPED, axis=0), TypeError, "missing values"),
        (lambda: specs.dot(FRAME, FRAME.p), ValueError, "other labels"),
    ],
)
def test_what_has_no_one_meaning_is_refused_with_the_fix(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("spec", [specs.total, specs.running, specs.centred, specs.step, specs.counts])
@pytest.mark.frameworks
def test_a_mask_or_a_unit_is_never_dropped(spec):
    import astropy.units as u

    # test_masked_arrays.py has the specs that can skip an element.
    masked = [(np.ma.masked_equal(random(5), 1), "masked array")] * (spec in (specs.centred, specs.step))
    for value, message in (*masked, (np.ma.array(random(5) * u.m), "unit|mask"), (random(5) * u.m, "unit")):
        for call in (spec, spec.reference):
            with pytest.raises(TypeError, match=message):
                call(value)


@pytest.mark.slow
def test_check_and_reference_take_labels():
    for spec in (specs.spread, specs.peak, specs.running, specs.centred, specs.ends, specs.step):
        g.check(spec, CUBE, dim="t")
        g.check(spec, CUBE.to_dataset(), dim="t")
        g.check(spec, FRAME, axis="columns")
    g.check(specs.total, CUBE, dim="t", where=PLANE.T > 0)
    g.check(specs.counts, CUBE)
    g.check(specs.dot, CUBE, PLANE.T, dim="y")
    assert_same(specs.centred.reference(CUBE, dim="t"), specs.centred(CUBE, dim="t"))
    assert_same(specs.running.reference(FRAME, axis=0), FRAME.cumsum())


@pytest.mark.slow
def test_the_climate_example_agrees_with_xarray():
    found = runpy.run_path(str(ROOT / "examples/climate_statistics.py"), run_name="__main__")
    cube, statistics = found["temperature"], found["statistics"]
    np.testing.assert_allclose(statistics["mean"], cube.mean("time"))
    np.testing.assert_allclose(statistics.spread, cube.std("time", ddof=1))
    np.testing.assert_array_equal(statistics.warmest, cube.idxmax("time"))
    fitted = cube.swap_dims(time="year").polyfit("year", 1).polyfit_coefficients.sel(degree=1)
    np.testing.assert_allclose(statistics.trend, fitted)


def test_a_report_is_headed_by_what_a_caller_passes_and_gets():
    for spec, heading in (
        (specs.peak, "argmax: (f64) -> i64"),
        (specs.running, "cumsum: (f64) -> f64"),
        (specs.counts, "histogram: (f64) -> i64"),
        (specs.ends, "ends: (f64[n]) -> (f64[2], f64)"),
        (specs.wrapped, "lopsided: (f64) -> f64"),
    ):
        operation = definition_of(spec)
        text = describe(operation, operation.choose_signature([g.f64]))
        assert text.startswith(f"{heading}\n") and "integer division" not in text
        assert "no obstacles" in g.explain(spec)
    assert "offsets: -3 to 1, -1 to 2" in specs.wrapped.inspect(g.f64)
