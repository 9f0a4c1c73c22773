"""Lazy results, on Dask's local schedulers. `test_dask_cluster.py` has real workers."""

import math
import operator
import pickle
import sys
from dataclasses import dataclass
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import gompute_py as g
from gompute_cpu.resources import thread_count
from gompute_py.dispatch.tasks import as_task
from gompute_py.plan.trace import Trace
from tests.interop.lazy import never_computing
from tests.support import assert_same_bits, run_python

RANDOM = np.random.default_rng(8).normal(size=5000).astype(g.f32)
GRID = RANDOM[:60].reshape(6, 10)
total = g.sum()


@g.map
def blend(a: g.f32, b, i, *, k: float = 2):
    return math.sin(a) * k + b, g.u8(i)


@g.map
def shifted(x, *, by):
    return x + by


def assert_lazy_and_equal(call, *pairs):
    """Each argument is a pair of a lazy value and the same in memory, or one value for both calls."""
    lazy, local = zip(*(pair if isinstance(pair, tuple) else (pair, pair) for pair in pairs), strict=True)
    with never_computing():
        results = call(*lazy)
    expected = call(*local)
    assert isinstance(results, tuple) == isinstance(expected, tuple)
    if not isinstance(expected, tuple):
        results, expected = (results,), (expected,)
    for result, computed, wanted in zip(results, dask.compute(*results), expected, strict=True):
        assert isinstance(result, da.Array) and result.dtype == wanted.dtype
        assert result.shape == wanted.shape or math.isnan(result.size)
        assert_same_bits(computed, wanted)


def cut(array, chunks):
    return da.from_array(array, chunks), array


@pytest.mark.parametrize(
    "arguments",
    [
        (cut(GRID, (4, 3)), cut(GRID[::-1], (3, 5)), g.index(10)),
        (cut(GRID[:, :1], 2), GRID[0], g.index(10, g.f32)),
        (GRID[0].tolist(), cut(GRID, (2, 7)), 3),
        (cut(GRID[0, 0, ...], ()), 1.5, g.u8(4)),
        (cut(GRID[:, :1], 4), 1, g.index(1)),
        (cut(GRID[0], ((4, 0, 6),)), GRID[1], g.index(10)),
        (cut(GRID[0], 4), cut(GRID[1, :1], ((0, 1),)), g.index(1)),
        (cut(GRID[:0], 5), GRID[:0], 1),
    ],
    ids=["chunks differ", "broadcast", "a list", "0-d", "one index", "an empty chunk", "one in two", "empty"],
)
def test_a_map_is_lazy_and_has_the_local_bits(arguments):
    assert_lazy_and_equal(lambda *inputs: blend(*inputs, k=0.5), *arguments)


def test_a_handle_runs_the_chunks_on_its_backend_even_once_it_is_closed(drivers):
    with g.Kernel(blend, "cuda") as kernel, g.Kernel(total, "hip") as adder:
        first, second = kernel(cut(GRID, (3, 10))[0], 1, g.index(10))
        count = adder.run(second)
    assert not drivers["cuda"].launches
    assert_same_bits(dask.compute(first, count)[0], blend(GRID, 1, g.index(10))[0])
    assert len(drivers["cuda"].launches) == 2 and drivers["hip"].launches
    with pytest.raises(ValueError, match="is closed"):
        kernel(first, 1, 1)


def test_chunks_of_unknown_length_work():
    lazy = da.from_array(RANDOM, 700)
    pair = lazy[lazy > 3], RANDOM[RANDOM > 3]  # some chunks come out empty
    assert_lazy_and_equal(lambda x: shifted(x, by=1), pair)
    assert_lazy_and_equal(g.min(), pair)


def test_chunks_of_unknown_length_never_broadcast_against_each_other():
    x = da.arange(6, chunks=2, dtype=g.f32)
    assert_same_bits(blend(x[x > 0], x[x > 0], 3)[1].compute(), np.full(5, 3, g.u8))
    for lazy in (blend(x[x > 0], x[x < 5], 3)[1], g.sum(lambda a, b: a * b)(x[x > 0], x[x < 5])):
        with pytest.raises(ValueError, match=r"do not line up.*compute_chunk_sizes"):
            lazy.compute()


def test_an_array_and_its_transpose_have_other_keys():
    assert (
        blend(LAZY[:2], GRID[:2, :2].copy(), 1)[0].name != blend(LAZY[:2], GRID[:2, :2].copy().T, 1)[0].name
    )


def test_a_parameter_may_be_lazy_or_large():
    lookup = g.map(lambda i, *, table: table[i])
    table, places = np.arange(20_000.0), cut(np.array([5, 19_999, -1]), 2)
    assert_lazy_and_equal(lambda x, y: shifted(x, by=y.max()), cut(GRID, 4), cut(GRID, 4))
    assert_lazy_and_equal(lambda i, t: lookup(i, table=t), places, cut(table, 3000))
    assert_lazy_and_equal(lambda i, t: lookup(i, table=t), places, table)
    assert_lazy_and_equal(lambda i, t: lookup(i, table=t), places, pd.Series(table))
    assert_lazy_and_equal(lambda t: lookup(5, table=t), cut(table, 3000))
    assert_lazy_and_equal(g.map(lambda x, y=GRID[0]: x + y), cut(GRID, 5))
    assert_lazy_and_equal(g.gather(), cut(table, 3000), [7, 8])
    assert_lazy_and_equal(g.gather(), [7, 8], cut(np.array([1, 0, 1]), 2))


@dataclass
class Step:
    size: float

    def __radd__(self, x):
        return x + self.size


class Back(Step):
    def __radd__(self, x):
        return x - self.size


def test_a_result_keeps_the_parameters_that_it_was_made_with():
    step, x = Step(1), da.zeros(2)
    first = shifted(x, by=step)
    step.size = 2
    results = first, shifted(x, by=step), shifted(x, by=Back(2)), shifted(x, by=2), shifted(x, by=-0.0)
    assert len({result.name for result in results}) == 5
    assert [result[0] for result in dask.compute(*results)] == [1, 2, -2, 2, 0]
    assert shifted(da.zeros(2), by=Step(1)).name == first.name


def test_a_sum_has_the_local_bits_when_chunks_are_spans(backend):
    with g.Kernel(total, backend) as kernel:
        for size in (256, 2048):
            assert_lazy_and_equal(kernel, cut(RANDOM, size))
        # Other chunks give other bits, but the same on every backend.
        lazy = da.from_array(RANDOM.reshape(50, 100), (17, 31))
        assert_same_bits(kernel(lazy).compute(), total(lazy).compute(scheduler="sync"))
        assert kernel(lazy).compute() == pytest.approx(RANDOM.sum(dtype=g.f64), abs=1e-4)


class Best(NamedTuple):
    value: float
    place: int


def test_reductions_keep_their_identity_their_accumulator_and_their_tuple():
    numbers = cut(np.arange(100), 7)
    assert_lazy_and_equal(g.reduce(operator.add, 1000), numbers)  # the identity counts once
    assert_lazy_and_equal(total, cut(np.array([60_000] * 2 + [-60_000] * 2, g.f16), 2))
    assert_lazy_and_equal(g.any(lambda x: (x > 98, x > 99)), numbers)
    assert_lazy_and_equal(total, cut(np.zeros((0, 3), g.u8), 2))
    assert_lazy_and_equal(total, cut(np.array(2.5), ()))
    best = g.reduce(
        lambda a, b: a if a.value > b.value else b, Best(-math.inf, -1), of=lambda x, i: Best(x, i)
    )
    assert_lazy_and_equal(best, cut(RANDOM, 700), g.index(5000))
    assert best(numbers[0], g.index(100)).place.compute() == 99
    with pytest.raises(ValueError, match="an empty array has no least"):
        g.max()(da.zeros(0))


def test_a_bincount_adds_up_its_chunks():
    histogram = g.bincount(lambda x: math.floor(x + 2), bins=4, out_of_range="skip")
    assert_lazy_and_equal(histogram, cut(RANDOM.reshape(50, 100), (9, 30)))


def test_a_fault_in_a_chunk_is_raised_as_it_is_locally():
    table = g.sum(lambda i, *, table: table[i])
    for lazy in (table(da.arange(9, chunks=3), table=np.ones(8)), g.bincount(bins=8)(da.arange(9, chunks=3))):
        with pytest.raises(IndexError):
            lazy.compute()
    with pytest.raises(TypeError, match="a Dask array of float32 has a chunk of float64"):
        total(da.ones(4).map_blocks(lambda x: x, dtype=g.f32)).compute()
    masked = da.ones(4).map_blocks(lambda x: np.ma.masked_equal(x, 1), meta=np.ones(0))
    with pytest.raises(TypeError, match="masked array"):
        total(masked).compute()


LAZY = da.ones(4, dtype=g.f32, chunks=2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: blend(LAZY.astype(g.f64), 1, 1), TypeError, "a is f64, and taking it as f32 would narrow"),
        (lambda: blend(LAZY, np.ones(3), 1), ValueError, r"do not broadcast: a is \(4,\), b is \(3,\)"),
        (lambda: blend(LAZY, 1, 1, j=2), TypeError, "has no parameter 'j'"),
        (lambda: g.gather()(da.ones((2, 3)), [0]), ValueError, r"src must be a 1-D array.*\(2, 3\)"),
        (lambda: total(LAZY, LAZY), TypeError, "takes 1 input"),
        (lambda: total(LAZY.astype("M8[s]")), TypeError, "no such reduction of datetime64"),
        (lambda: total(LAZY.astype("U3")), TypeError, "has dtype <U3"),
        (lambda: total(da.ma.masked_equal(LAZY, 1)), TypeError, "masked array"),
        (lambda: total(LAZY, out=np.zeros((), g.f32)), TypeError, "cannot fill out.*da.store"),
        (lambda: shifted(LAZY.astype(g.u8), by=300), OverflowError, "does not fit u8"),
        (lambda: g.Kernel(shifted, "cpu").run(LAZY, by=1), TypeError, "cannot write into a Dask array"),
        (lambda: g.scatter()(LAZY, [0] * 4, out=np.zeros(1)), TypeError, "writes in place"),
        (lambda: total.reference(LAZY), TypeError, "never lazy"),
        (lambda: total(dask.delayed(np.ones)(3)), TypeError, "Dask Delayed.*from_delayed"),
        (lambda: total(dask.delayed(GRID)), TypeError, "from_delayed"),
        (lambda: g.map(lambda x: str(x))(LAZY), g.CompileError, "str"),
    ],
)
def test_a_bad_call_is_refused_before_anything_runs(call, error, message):
    with never_computing(), pytest.raises(error, match=message):
        call()


def test_a_spec_takes_one_thread_in_a_task_and_all_outside(monkeypatch):
    monkeypatch.delenv("GOMPUTE_NUM_THREADS", raising=False)
    spec = g.map(lambda x: x + 1)

    def threads():
        return spec._runner.choose_dispatcher(Trace(), (), None, {}).device.threads

    for _ in range(2):
        with as_task():
            assert spec(np.ones(1)) == 2 and threads() == 1
        assert spec(np.ones(1)) == 2 and threads() == thread_count()


def test_tasks_run_from_a_bundle_with_no_numba_and_start_no_thread_unasked(tmp_path, monkeypatch):
    (tmp_path / "shipped_for_dask.py").write_text("import gompute_py as g\ntotal = g.sum(dtypes=[g.f32])\n")
    monkeypatch.syspath_prepend(tmp_path)
    g.emit_kernels("shipped_for_dask", cuda="off", hip="off", cpu="x86-64-v2")
    graph = pickle.dumps(sys.modules["shipped_for_dask"].total(da.ones(1 << 23, dtype=g.f32, chunks=1 << 22)))
    run_python(f"""
        import os, pickle, sys, time
        sys.path.append({str(tmp_path)!r})
        lazy = pickle.loads({graph!r})

        def check_threads_started(count):
            before = set(os.listdir("/proc/self/task"))
            assert lazy.compute(scheduler="sync") == 1 << 23
            deadline = time.monotonic() + 10  # The thread that loaded the code may not have exited yet.
            while len(set(os.listdir("/proc/self/task")) - before) != count:
                assert time.monotonic() < deadline

        check_threads_started(0)
        os.environ["GOMPUTE_NUM_THREADS"] = "3"
        check_threads_started(2)
        assert sys.modules["shipped_for_dask"].total(lazy).dtype == "float32"
        assert "numba" not in sys.modules
    """)
