"""pandas' time columns, and a map's keywords on labelled and lazy arrays."""

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal, assert_index_equal, assert_series_equal

import gompute_py as g

add, subtract = g.map(lambda x, y: x + y), g.map(lambda x, y: x - y)
NAIVE = pd.Series(pd.to_datetime(["2024-03-30 12:00", None, "2024-03-31 12:00"]), [5, 6, 7], name="t")
PARIS = NAIVE.dt.tz_localize("Europe/Paris")
DAY = pd.Timedelta(days=1)


@pytest.mark.parametrize("dates", [NAIVE, PARIS], ids=["naive", "zoned"])
def test_time_columns_give_what_pandas_gives(backend, dates):
    with g.Kernel(add, backend) as plus, g.Kernel(subtract, backend) as minus:
        assert_series_equal(plus(dates, DAY), dates + DAY)
        assert_series_equal(minus(dates, dates.iloc[0]), dates - dates.iloc[0])
        assert_series_equal(minus(dates, dates.iloc[:0:-1]), dates - dates.iloc[:0:-1])
        assert_index_equal(plus(pd.Index(dates), DAY), pd.Index(dates) + DAY)
        frame = pd.DataFrame({"a": dates, "b": dates + DAY})
        assert_frame_equal(plus(frame, DAY), frame + DAY)
    assert g.max(skipna=True)(dates) == dates.max()
    assert g.map(lambda t, *, start: t > start)(dates, start=dates.iloc[0]).tolist() == [False, False, True]


def test_zones_are_compared_in_utc_and_never_guessed():
    assert (subtract(PARIS, PARIS.dt.tz_convert("Asia/Tokyo")).dropna() == pd.Timedelta(0)).all()
    for other in (NAIVE, NAIVE.iloc[0]):
        with pytest.raises(TypeError, match="x has a time zone, and y has none"):
            subtract(PARIS, other)
    assert subtract(PARIS, pd.NaT).isna().all()


def test_arrow_columns_keep_their_gaps_and_their_zone():
    dates = PARIS.astype("timestamp[us, tz=Europe/Paris][pyarrow]")
    assert_series_equal(add(dates, DAY), dates + DAY)
    assert add(pd.Index(dates), DAY).tolist() == (dates + DAY).tolist()
    days = NAIVE.dt.date.astype("date32[pyarrow]")
    assert subtract(days, days.iloc[0]).tolist() == [0 * DAY, pd.NA, DAY]


def test_a_zone_is_kept_or_refused():
    assert add(PARIS.array, DAY).equals(PARIS.array + DAY)
    assert_frame_equal(add(PARIS.to_frame()[:0], DAY), PARIS.to_frame()[:0])
    assert_series_equal(add(PARIS - PARIS, PARIS.iloc[0]), PARIS - PARIS + PARIS.iloc[0])
    for zoned in (xr.DataArray(pd.DatetimeIndex(PARIS)), pyarrow.array(PARIS.dropna())):
        with pytest.raises(TypeError, match="has the time zone Europe/Paris, which would be lost"):
            add(zoned, DAY)


def test_a_result_takes_a_unit_that_pandas_has():
    days = g.map(lambda t: t.astype("M8[D]"))(NAIVE)
    assert_series_equal(days, NAIVE.dt.floor("D").dt.as_unit("s"))
    with pytest.raises(TypeError, match=r"gives timedelta64\[M\], which a column cannot hold"):
        g.map(lambda n: np.timedelta64(n, "M"))(pd.Series([1]))
    with pytest.raises(OverflowError, match="outgrew"):
        g.map(lambda n: np.timedelta64(n, "D"))(pd.Series([10**15]))
    with pytest.raises(TypeError, match="has dtype period"):
        add(NAIVE.dt.to_period("D"), 1)


def test_a_mask_is_aligned_by_its_labels():
    x = pd.Series([1.0, 2.0, 3.0], list("abc"), name="x")
    mask = pd.Series([True, None], list("ca"), dtype="boolean", name="mask")
    assert_series_equal(add(x, 1, where=mask), pd.Series([0, 0, 4.0], x.index, name="x"))
    gapped = x.astype("Float64").mask(x == 1)
    assert add(gapped, 1, where=[True, True, False]).tolist() == [pd.NA, 3, 0]
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 3.0]})
    assert_frame_equal(add(frame, 1, where=frame > 1), (frame + 1).where(frame > 1, 0))
    g.check(add, x, 1, where=mask)
    labelled = xr.DataArray(x)
    assert add(labelled, 1, where=(labelled > 1)[::-1], dtype=g.f32).values.tolist() == [0, 3, 4]
    assert subtract.reduce(x) == -4 and subtract.accumulate(x).to_dict() == {"a": 1, "b": -1, "c": -4}
    assert subtract.reduce(labelled.expand_dims(k=2), dim=labelled.dims[0]).dims == ("k",)
    assert subtract.reduce(labelled, initial=labelled.max()) == -3
    with pytest.raises(TypeError, match="whose labels would be lost"):
        add.outer(x, x)


def test_dask_arrays_take_the_keywords_times_and_records():
    x = np.arange(12.0).reshape(3, 4)
    lazy = da.from_array(x, 2)
    result = add(lazy[0], 0.5, where=lazy > 4, dtype=g.f32)
    assert result.dtype == g.f32 and np.array_equal(result.compute(), np.where(x > 4, x[0] + 0.5, 0))
    assert add(lazy, 1, dtype=g.f32).name != add(lazy, 1, dtype=g.f16).name
    assert np.array_equal(add.outer(lazy, x[0]).compute(), np.add.outer(x, x[0]))
    dates = da.from_array(NAIVE.to_numpy(), 2)
    assert g.max(skipna=True)(add(dates, DAY)).compute() == NAIVE.max() + DAY
    points = da.from_array(np.array([(1, 2.0), (3, 4.0), (5, 6.0)], [("a", "i1"), ("b", "f8")]), 2)
    assert g.sum(lambda p: p.a * p.b)(points).compute() == 44
    with pytest.raises(TypeError, match="folds from the left"):
        add.reduce(lazy)
