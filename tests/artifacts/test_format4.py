"""A bundle of format 4 opens whole in this release, under this Python, and runs with no compiler."""

import datetime
import hashlib
import importlib

import numpy as np
import pytest

import gompute_py as g
from gompute_py.cli.main import main
from tests.artifacts.test_format1 import load_without_a_compiler
from tests.support import ROOT, assert_same_bits

FIXTURE = ROOT / "tests/fixtures/format4"
X = np.arange(12, dtype=g.f32).reshape(3, 4)


@pytest.fixture
def kernels(project, monkeypatch):
    return load_without_a_compiler(FIXTURE, project, monkeypatch)


def test_the_fixture_is_the_first_file_of_its_format():
    stored = (FIXTURE / "kernels.gompute").read_bytes()
    assert stored[12] == 4 and hashlib.sha256(stored).hexdigest()[:16] == "9549244db07b042d"


def test_it_verifies(kernels):
    assert main(["verify", "kernels", "--cuda", "sm_75", "--hip", "gfx1100", "--cpu", "x86-64-v2"]) == 0


def test_a_maps_keywords_and_methods_run(on):
    remainder = on("remainder")
    assert_same_bits(remainder(X, X - 5, where=X > 4), np.where(X > 4, g.f32(5), 0))
    assert_same_bits(remainder(X.astype(float), 2, dtype=g.f32, gain=3), X - 6)
    assert remainder(X, X[0], out=np.empty((3, 4), g.i8), casting="unsafe")[:, 3].tolist() == [0, 4, 8]
    assert remainder(X[0], np.ma.masked_less(X[0] - 2, 0)).tolist() == [None, None, 2, 2]
    assert_same_bits(remainder.outer(X[0], X[1]), np.subtract.outer(X[0], X[1]))
    assert_same_bits(remainder.accumulate(X, axis=1), np.subtract.accumulate(X, axis=1))
    assert remainder.reduce(X, axis=None, where=X > 9, initial=100, gain=2) == 58
    with pytest.raises(ValueError, match="x is negative"):
        remainder.reduce(-X)


def test_its_times_and_records_run(on, kernels):
    rows = [("nut", 2, 0, 4, "2024-02-28T23:00"), ("bolt", 4, 0, 1, "2023-12-31T01:00")]
    for dtype in (kernels.ORDER, np.dtype(kernels.ORDER.descr, align=True)):
        orders = np.array(rows, dtype)
        cost, delivery = on("cost")(orders)
        assert cost.tolist() == [10, 5] and np.array_equal(delivery, orders["at"] + kernels.DAY)
        assert on("latest")(orders) == on("latest")(orders[None], axis=1) == orders["at"][0]
    assert on("due")(orders["at"]).astype(str).tolist() == ["2024-02-29", "2024-01-01"]
    assert str(on("due")(orders["at"], within=datetime.timedelta(hours=25))[0]) == "2024-03-01"


def test_it_runs_on_a_dask_series(on):
    series = importlib.import_module("dask.dataframe").from_array(X[1], chunksize=2)
    assert on("remainder")(series, series, gain=3).compute().tolist() == [-8, -10, -12, -14]


@pytest.mark.frameworks
def test_it_runs_in_a_polars_query(on):
    pl = importlib.import_module("polars")
    frame = pl.DataFrame({"x": pl.Series([1, None, 3], dtype=pl.Float32)})
    result = frame.lazy().select(on("remainder")(pl.col("x"), pl.col("x"), gain=2)).collect()
    assert result["x"].to_list() == [-1, None, -3]
