"""Polars expressions, against Polars' own."""

import datetime
import importlib
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import gompute_py as g
from gompute_cpu.kernel import CpuKernel
from tests.support import run_python

pytestmark = pytest.mark.frameworks

add = g.map(lambda x, y, *, k=1: x + k * y)


@g.map
def checked(x):
    if x <= 1:  # Polars makes up ones when it looks for a dtype, and a null has a zero behind it.
        raise ValueError("it is too small")
    return x


@pytest.fixture
def pl():
    return importlib.import_module("polars")


@pytest.fixture
def frame(pl):
    rng = np.random.default_rng(0)
    plain = pl.DataFrame({"a": rng.integers(2, 9, 300).astype(g.f32), "b": rng.integers(2, 9, 300, g.i16)})
    gapped = pl.when(pl.col("b") > 3).then(pl.col("a"))
    return plain.with_columns(gapped=gapped, key=pl.col("b") % 5)


def assert_same(pl, frame, ours, theirs):
    from polars.testing import assert_frame_equal

    lazy, expected = frame.lazy().select(result=ours), frame.select(result=theirs)
    assert lazy.collect_schema() == expected.schema
    for result in (frame.select(result=ours), *(lazy.collect(engine=e) for e in ("in-memory", "streaming"))):
        assert_frame_equal(result, expected)


def test_a_map_is_an_expression_that_keeps_nulls(pl, frame, backend):
    a, b, gapped = pl.col("a"), pl.col("b"), pl.col("gapped")
    with g.Kernel(add, backend) as kernel:
        assert_same(pl, frame, kernel(a, b, k=2), a + 2 * b)
        assert_same(pl, frame, kernel(checked(gapped), y=b), gapped + b)
    assert frame.select(add(b, a)).columns == ["b"]


def test_scalars_keywords_and_windows(pl, frame):
    a, b, gapped = pl.col("a"), pl.col("b"), pl.col("gapped")
    assert_same(pl, frame, add(0.5, gapped), gapped + 0.5)
    assert_same(pl, frame, add(gapped, a.max(), k=-1), gapped - a.max())
    assert_same(pl, frame, add(a, pl.lit(None, pl.Float32)), a + pl.lit(None, pl.Float32))
    assert_same(
        pl, frame, add(a, b, dtype=g.f64, where=gapped > 4), pl.when(gapped > 4).then(a.cast(float) + b)
    )
    assert_same(pl, frame, add(a, a.min(), k=-1).over("key"), (a - a.min()).over("key"))
    assert_same(
        pl, frame, g.map(lambda x, y: x and not y)(gapped > 4, b > 6), (gapped > 4) & (b <= 6) | (gapped < 0)
    )
    assert_same(pl, frame.clear(), add(gapped, b), gapped + b)


class Pair(NamedTuple):
    low: float
    high: float


def test_a_tuple_is_a_struct(pl, frame):
    result = frame.select(g.map(lambda x: (x, x > 4))(pl.col("gapped"))).to_series()
    assert result.dtype == pl.Struct({"field_0": pl.Float32, "field_1": pl.Boolean})
    assert result.is_null().equals(frame["gapped"].is_null())
    limits = g.reduce(
        lambda a, b: Pair(min(a[0], b[0]), max(a[1], b[1])), Pair(math.inf, -math.inf), of=lambda x: (x, x)
    )
    assert frame.select(limits(pl.col("gapped"))).item() == {"low": 2, "high": 8}


def test_dates_durations_and_zones(pl):
    start, day = datetime.datetime(2024, 3, 30, 12), datetime.timedelta(days=1)
    frame = pl.DataFrame({"t": [start, None, start + day], "d": [day, day, None]})
    frame = frame.with_columns(z=pl.col("t").dt.replace_time_zone("Europe/Paris"), day=pl.col("t").dt.date())
    t, d, z = pl.col("t"), pl.col("d"), pl.col("z")
    assert_same(pl, frame, add(t, d), t + d)
    assert_same(pl, frame, add(z, day), z + day)
    assert_same(pl, frame, add(pl.col("day"), np.timedelta64(1, "D")), pl.col("day") + day)
    assert_same(pl, frame, g.map(lambda t, *, start: t - start)(z, start=frame["z"][0]), z - z.first())
    assert_same(pl, frame, g.max()(z), z.max())
    assert_same(
        pl, frame, g.map(lambda t: t + np.timedelta64("NaT", "s"))(t), t + pl.lit(None, pl.Duration("us"))
    )
    with pytest.warns(RuntimeWarning), pytest.raises(TypeError, match="has a time zone, and y has none"):
        frame.select(g.map(lambda x, y: x - y)(z, t))


@pytest.mark.parametrize("name", ["sum", "prod", "min", "max", "mean", "var", "std", "argmax"])
def test_a_reduction_skips_nulls_as_polars_does(pl, name):
    from polars.testing import assert_frame_equal

    frame = pl.DataFrame({"key": [0, 1, 1, 2, 2, 2, 2, 3], "x": [None, 2.0, None, None, 3.0, 7.0, 4.0, 5.0]})
    ours = getattr(g, name)(checked, **({"ddof": 1} if name in ("var", "std") else {}))(pl.col("x"))
    theirs = getattr(pl.col("x"), {"prod": "product", "argmax": "arg_max"}.get(name, name))()
    theirs = theirs.cast(pl.Int64) if name == "argmax" else theirs
    for rows in (frame, frame.clear()):
        assert_same(pl, rows, ours, theirs)
    assert_same(pl, frame, ours.over("key"), theirs.over("key"))
    for engine in ("in-memory", "streaming"):
        results = (
            frame.lazy().group_by("key").agg(e).sort("key").collect(engine=engine) for e in (ours, theirs)
        )
        assert_frame_equal(*results)


def test_reductions_scans_and_folds_on_each_backend(pl, frame, backend):
    gapped, b = pl.col("gapped"), pl.col("b")
    with g.Kernel(g.sum(add), backend) as total, g.Kernel(g.cumsum(checked), backend) as running:
        assert_same(pl, frame, total(gapped, b, where=b < 7), (gapped + b).filter(b < 7).sum())
        assert_same(pl, frame, running(gapped), gapped.cum_sum())
    with g.Kernel(add, backend) as kernel:
        assert_same(pl, frame, kernel.reduce(gapped), gapped.sum())
        assert_same(pl, frame, kernel.accumulate(gapped, k=1), gapped.cum_sum())


def test_map_batches_takes_a_spec(pl, frame):
    for name in ("a", "gapped"):
        assert_same(pl, frame, pl.col(name).map_batches(checked, return_dtype=pl.Float32), pl.col(name))
    total = pl.col("gapped").map_batches(g.sum(), return_dtype=pl.Float32, returns_scalar=True)
    assert_same(pl, frame, total, pl.col("gapped").sum())
    wide = pl.col("gapped").map_batches(checked, return_dtype=pl.Float64, is_elementwise=True)
    assert_same(pl, frame, wide, pl.col("gapped").cast(pl.Float64))


def test_a_series_still_gives_an_ndarray_and_its_nulls_point_to_expressions(pl, frame):
    assert type(add(frame["a"], frame["b"])) is np.ndarray
    with pytest.raises(TypeError, match=r"missing values.*pass an expression.*pl\.col"):
        add(frame["gapped"], 1)


@pytest.fixture
def launches(monkeypatch):
    """The address of the first input of each launch on the CPU, and the most threads that it may take."""
    seen, launch = [], CpuKernel.launch

    def spy(self, trace, call, *others):
        seen.append((int(call.addresses[0]), self._threads))  # The plan holds to that address.
        launch(self, trace, call, *others)

    monkeypatch.setattr(CpuKernel, "launch", spy)
    return seen


def test_a_column_with_no_nulls_is_not_copied_even_if_it_is_in_chunks(pl, launches):
    parts = [np.arange(50_000.0), np.ones(60_000)]
    frame = pl.concat([pl.DataFrame({"x": part}) for part in parts], rechunk=False)
    result = frame.select(g.map(lambda x: -x)(pl.col("x")))
    assert np.array_equal(result["x"], -np.concatenate(parts))
    assert {address for address, _ in launches} == {part.ctypes.data for part in parts}


def test_slices_and_chunks_of_every_dtype_keep_their_nulls(pl):
    source = pl.Series("x", [None if k % 7 == 3 else k % 5 for k in range(100)])
    dtypes = pl.Boolean, pl.UInt8, pl.Int32, pl.UInt64, pl.Float16, pl.Float64, pl.Date, pl.Duration("ms")
    same = g.map(lambda x: x)
    for column in map(source.cast, dtypes):
        for part in (
            column[11:50],
            column[3:4],
            column[4:9],
            pl.concat([column[:13], column[70:]], rechunk=False),
        ):
            assert part.to_frame().select(same(pl.col("x"))).to_series().equals(part, check_dtypes=True)


def test_a_kernel_takes_one_thread_on_a_thread_of_polars(pl, launches):
    frame, spec = pl.DataFrame({"x": np.arange(400_000.0)}), g.map(lambda x: -x)
    spec(frame["x"])
    launches.clear()
    for expression in (spec(pl.col("x")), pl.col("x").map_batches(spec, pl.Float64, is_elementwise=True)):
        frame.lazy().select(expression).collect(engine="streaming")
    assert {threads for _, threads in launches} == {1}


def test_an_expression_holds_its_own_parameters_and_can_be_pickled(pl, frame):
    table = np.arange(9.0)
    expression = g.map(lambda i, *, a, b=table: (a[i] + b[i]) / 2)(pl.col("b"), a=table)
    table += 1
    assert_same(pl, frame, pickle.loads(pickle.dumps(expression)), pl.col("b").cast(float))


def test_bad_input_is_refused_with_its_cause(pl, frame):
    a = pl.col("a")
    for call, message in [
        (lambda: add(a, np.ones(300)), "must be an expression or a number"),
        (lambda: add(a, 1, k=a), "Make it an input instead"),
        (lambda: add(a, 1, j=2), "no parameter 'j'"),
        (lambda: add(a, 1, out=np.ones(300)), "cannot fill out"),
        (lambda: g.sum()(a, axis=0), "leave out axis="),
        (lambda: g.stencil()(lambda x: x[0])(a), "only a map, a reduction or a scan"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    for expression, message in [
        (add(a.cast(pl.String), 1), "x has dtype String"),
        (add(a.cast(pl.Decimal(9, 2)), 1), "x has dtype Decimal"),
        (add(a, 1j), "Polars cannot hold"),
        (g.map(lambda x, y: x + y)(pl.col("b"), 2**20), "does not fit i16"),
    ]:
        refused = pytest.raises(OverflowError if "fit" in message else TypeError, match=message)
        with pytest.warns(RuntimeWarning, match=f"query will fail.*{message}"), refused:
            frame.lazy().select(expression.sum()).collect()
    with pytest.raises(OverflowError, match="too far off"):
        frame.select(g.map(lambda n: np.datetime64(2**40 + g.i64(n), "D"))(pl.col("b")))
    with pytest.raises(pl.exceptions.InvalidOperationError, match="more than 1 expression"):
        frame.select(add(pl.col("a", "b"), 1))
    assert frame.select(add(pl.nth(0), 1)).columns == ["a"]
    with pytest.raises(ValueError, match="it is too small"):
        frame.select(checked(a - 1))


def test_no_library_is_imported_until_its_objects_appear():
    run_python("""
        import sys
        import numpy as np
        import polars as pl
        import gompute_py as g
        pl.DataFrame({"x": [1.0, None]}).select(g.map(lambda x: -x)(pl.col("x")))
        assert not {"pandas", "dask", "pyarrow", "gompute_py.interop.ma"} & sys.modules.keys()
    """)
