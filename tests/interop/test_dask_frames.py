"""Dask DataFrames and Series, against the same calls on pandas objects."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.utils import assert_eq

import gompute_py as g

add = g.map(lambda x, y, *, k=1: x + k * y)
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.integers(0, 9, (50, 3)).astype(float), np.arange(50) * 2, list("abc"))
LAZY = dd.from_pandas(FRAME, npartitions=4)


def never(*args, **keywords):
    raise AssertionError("something was computed")


def check(function, *others, frame=FRAME):
    """The lazy result has the types of pandas' before it is computed, and its values after."""
    with dask.config.set(scheduler=never):
        lazy = function(dd.from_pandas(frame, npartitions=4), *others)
    expected = function(frame, *others)
    for pair in zip(*(x if isinstance(x, tuple) else [x] for x in (lazy, expected)), strict=True):
        if isinstance(pair[1], pd.Series | pd.DataFrame):
            assert_eq(*pair, check_divisions=False)
        else:
            assert pair[0].dtype == pair[1].dtype and np.array_equal(pair[0].compute(), pair[1])


def test_a_map_runs_on_each_partition(backend):
    with g.Kernel(add, backend) as kernel:
        check(lambda df: kernel(df.a, df.b, k=2))
        check(lambda df: kernel(df, 0.5, dtype=g.f32))
    assert add(LAZY.a, LAZY.b).divisions == LAZY.divisions


def test_masks_scalars_tuples_gaps_and_times():
    check(lambda df: add(df.a, df.b.max(), k=df.c.min(), where=df.c > 3))
    check(lambda df: g.map(lambda x: divmod(x, 4))(df.a))
    check(lambda df: g.map(lambda x: (x > 2, x / 2))(df))
    mixed = FRAME.assign(
        n=FRAME.a.astype("Int16").mask(FRAME.b > 5), t=pd.date_range("2020", periods=50, tz="CET")
    )
    check(lambda df: add(df[["a", "n"]], 1), frame=mixed)
    check(lambda df: add(df.t, pd.Timedelta(hours=1), k=3), frame=mixed)
    check(lambda df: g.sum(skipna=True)(df.n), frame=mixed)
    assert_eq(
        LAZY.assign(d=add(LAZY.a, LAZY.b))[["d"]].query("d > 8"),
        (FRAME.a + FRAME.b).to_frame("d").query("d > 8"),
    )


def test_series_with_other_partitions_are_aligned_by_their_labels():
    other = dd.from_pandas(FRAME.b.iloc[5:], npartitions=3)
    assert_eq(add(LAZY.a, other), FRAME.a + FRAME.b.iloc[5:])
    assert_eq(add(LAZY.a, 1, where=other > 4), (FRAME.a + 1).where((FRAME.b > 4) & (FRAME.index >= 10), 0))
    shuffled = dd.from_pandas(FRAME.c[::-1], npartitions=4, sort=False)
    for unaligned in (shuffled, other.clear_divisions()):
        with pytest.raises(ValueError, match="partitions hold different labels"):
            add(LAZY.a, unaligned).compute()
    unknown = LAZY.reset_index(drop=True)  # Its labels repeat in every partition.
    assert unknown.assign(d=add(unknown.a, unknown.b)).d.compute().tolist() == (FRAME.a + FRAME.b).tolist()
    assert g.sum(add, skipna=True)(LAZY.a, other).compute() == (FRAME.a + FRAME.b).iloc[5:].sum()


def test_reductions_scans_and_row_kernels(backend):
    with g.Kernel(g.sum(), backend) as total:
        for options in ({}, {"axis": 0}, {"axis": "columns"}):
            check(lambda df, options: total(df, **options), options)
        check(lambda df: total(df.a, where=df.b > 4))
    check(lambda df: g.max(lambda x, m: (x - m, -x))(df.a, df.b.min()))
    check(lambda df: g.cumsum()(df, axis=1))
    check(lambda df: g.sum(skipna=True)(df.a, where=df.a.sum() < 0))
    check(lambda df: g.sum(add)(df.a, df.index))
    check(lambda df: g.bincount(lambda x: int(x), bins=9)(df.a))
    check(lambda df: g.map(lambda row: row / (1 + row.max()), signature="(n)->(n)")(df))
    check(lambda df: add.reduce(df, axis=1))


def test_lazy_scalars_may_come_first_and_may_be_our_own():
    assert add(LAZY.a.sum(), LAZY.a).divisions == LAZY.divisions
    check(lambda df: add(g.max()(df.b), df.a, k=g.min()(df.c)))


def test_reductions_keep_a_time_zone():
    frame = pd.DataFrame({"t": pd.date_range("2024-03-29", periods=8, tz="Europe/Paris")})
    lazy, start = dd.from_pandas(frame, npartitions=3), pd.Timestamp("2024-04-01", tz="UTC")
    assert str(g.max()(lazy.t).compute()) == str(frame.t.max())
    check(lambda df: g.max()(df, axis=0), frame=frame)
    check(lambda df: add(df, pd.Timedelta(days=1)), frame=frame)
    check(lambda df: g.sum(lambda t, start: t > start)(df.t, start), frame=frame)
    assert g.max(lambda t, first: t - first)(lazy.t, lazy.t.min()).compute() == frame.t.max() - frame.t.min()


def test_a_reduction_follows_steps_that_change_the_partitions():
    for step in (lambda df: df.set_index("b"), lambda df: df.loc[10:60], lambda df: df.sort_values("c")):
        assert g.sum(add)(step(LAZY).a, step(LAZY).c).compute() == (step(FRAME).a + step(FRAME).c).sum()


def test_a_graph_holds_its_own_parameters_and_can_be_pickled():
    table = np.arange(9.0)
    lookup = g.map(lambda x, *, table: table[int(x)])
    first = lookup(LAZY.a, table=table)
    table += 1
    assert_eq(lookup(LAZY.a, table=table), FRAME.a + 1)
    assert_eq(pickle.loads(pickle.dumps(first)), FRAME.a)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: add(LAZY.a.astype(str), 1), TypeError, "x has dtype str"),
        (lambda: add(LAZY, LAZY.a), TypeError, "have no one alignment"),
        (lambda: add(LAZY.a, FRAME.a), TypeError, "dd.from_pandas"),
        (lambda: add(LAZY.a, 1, k=LAZY.b), TypeError, "k must be one array here"),
        (lambda: add(LAZY.a, 1, out=np.empty(50)), TypeError, "cannot fill out"),
        (lambda: add.reference(LAZY.a, 1), TypeError, "never lazy"),
        (lambda: g.cumsum()(LAZY.a), TypeError, "across the partitions.*to_dask_array"),
        (lambda: add.outer(LAZY.a, LAZY.b), TypeError, "labels would be lost"),
        (lambda: add.reduce(LAZY.a), TypeError, "folds from the left"),
        (lambda: g.argmax()(LAZY.a), ValueError, r"to_dask_array\(lengths=True\)"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_computed(call, error, message):
    with dask.config.set(scheduler=never), pytest.raises(error, match=message):
        call()
