"""What a vector of threads could get wrong on the CPU: the ends of arrays, idle lanes, order and faults."""

import ctypes
import math
import mmap

import numpy as np
import pytest

import gompute_py as g
from examples.block_sum import BLOCK, block_sum
from gompute_cpu import resources
from gompute_cpu.driver import CpuDevice
from tests.raw_support import launch, place
from tests.support import assert_same_bits


@pytest.fixture(params=["native", "x86-64-v3", pytest.param("x86-64-v2", marks=pytest.mark.slow)])
def cpu(request, monkeypatch):
    """The CPU backend's name. Its code is built for each arch in turn."""
    if request.param not in CpuDevice().archs:
        pytest.skip(f"this processor cannot run {request.param}")
    monkeypatch.setattr(CpuDevice, "arch", request.param)
    return "cpu"


@pytest.fixture
def fenced():
    """A page of f32 between two that cannot be read or written."""
    memory, size = mmap.mmap(-1, 3 * mmap.PAGESIZE), mmap.PAGESIZE
    whole = np.frombuffer(memory, np.float32)
    for page in (0, 2):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + page * size), size, 0) == 0
    return whole.reshape(3, -1)[1]


@g.raw
def shift(x: g.Array[g.f32], out: g.Array[g.f32], *, by: int, start: int, stop: int):
    if start <= (i := place()) < stop:
        out[i + by] = x[i - by] + 1


def test_idle_lanes_touch_no_memory(cpu, fenced):
    n, other = len(fenced), np.arange(len(fenced), dtype=np.float32)
    for by in (-70, -3, 0, 5):
        for start, stop in ((abs(by), n - abs(by)), (abs(by) + 2, 75), (n - 90, n - abs(by))):
            expected = np.zeros(n, np.float32)
            expected[start + by : stop + by] = other[start - by : stop - by] + 1
            for x, out in ((fenced, np.zeros_like(other)), (other, fenced)):
                fenced[:] = other if x is fenced else 0
                launch(cpu, shift, -(-n // 100) + 1, 100, x, out, by=by, start=start, stop=stop)
                assert np.array_equal(out, expected)


def test_a_vector_may_count_partly_from_the_end_and_may_not_run_past_it(cpu, fenced):
    n, out = len(fenced), np.zeros(len(fenced) + 3, np.float32)
    fenced[:] = np.arange(n)
    launch(cpu, shift, n // 64, 64, fenced, out, by=3, start=0, stop=n)
    assert np.array_equal(out[3:], np.roll(fenced, 3) + 1)
    for x, target, by in ((fenced, out, -1), (out, fenced, 1)):
        with pytest.raises(IndexError):
            launch(cpu, shift, n // 64, 64, x, target, by=by, start=0, stop=n)


@pytest.mark.parametrize("offset", [0, 5])
def test_stores_that_bypass_the_cache_land_in_the_same_places(cpu, monkeypatch, offset):
    monkeypatch.setattr(resources, "cache_bytes", lambda: 1024)
    x, whole = np.arange(5000, dtype=np.float32), np.zeros(5010, np.float32)
    launch(cpu, shift, 20, 256, x, whole[offset:], by=0, start=7, stop=4990)
    assert np.array_equal(whole, np.pad(x[7:4990] + 1, (offset + 7, 20 - offset)))


@g.raw
def carry_down(x: g.Array[g.i32], totals: g.Array[g.i64]):
    step, total = g.grid_dim().x * g.block_dim().x, 0
    for i in range(place() + step, len(x), step):
        x[i] += x[i - step]
        total += int(x[i])
    totals[place()] = total


@pytest.mark.parametrize(("grid", "block"), [(1, 1), (3, 50), (41, 256)])
def test_vectors_that_take_turns_keep_each_threads_order_and_values(cpu, monkeypatch, grid, block):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", "3")
    threads = grid * block
    x = np.random.default_rng(0).integers(0, 99, 11 * threads + threads // 3, np.int32)
    sums = np.pad(x, (0, 12 * threads - len(x))).reshape(12, -1).cumsum(0).ravel()
    sums[len(x) :] = 0
    launch(cpu, carry_down, grid, block, x, totals := np.zeros(threads, np.int64))
    assert np.array_equal(x, sums[: len(x)]) and np.array_equal(totals, sums.reshape(12, -1)[1:].sum(0))


def test_a_range_at_the_ends_of_the_integers_has_pythons_length():
    @g.raw
    def count(out: g.Array[g.i64], *, start: g.i64, stop: int, step: int):
        for _ in range(start + place(), stop, step):
            out[place()] += 1

    low, high = -(2**63), 2**63 - 1
    cases = [
        (high - 40, high, 2**61 + 7),
        (low, high, high),
        (low, high, 2**62),
        (high - 40, low, low),
        (30, 0, -9),
    ]
    for start, stop, step in cases:
        count[1, 70](out := np.zeros(70, np.int64), start=start, stop=stop, step=step)
        starts = (np.int64(start) + np.arange(70)).tolist()
        assert out.tolist() == [len(range(first, stop, step)) for first in starts]


def test_a_loop_that_only_a_fault_can_end_ends_there():
    @g.raw
    def endless(x: g.Array[g.i32], *, limit: int):
        i = place()
        if i >= limit:
            while True:
                x[i] = 1
                i += 1
        x[i] = 2

    endless[1, 8](x := np.zeros(8, np.int32), limit=8)
    assert x.tolist() == [2] * 8
    with pytest.raises(IndexError):
        endless[1, 8](x, limit=5)


def waves(x):
    total = x
    for k in (1, 2, 3, 4, 5, 6):
        total += math.cos(k * x) if x > k / 4 else math.exp(x / k)
    return total


@pytest.mark.parametrize("waits", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_many_math_calls_under_masks_give_a_maps_bits(waits):
    @g.raw
    def kernel(x: g.Array[g.f32]):
        value = waves(x[place()]) if place() < len(x) else 0
        if waits:
            g.barrier()
        if place() < len(x):
            x[place()] = value

    x = np.linspace(-1, 3, 150, dtype=np.float32)
    expected = g.map(waves)(x)
    kernel[2, 100](x)
    assert_same_bits(x, expected)


@pytest.mark.parametrize("threads", ["1", "3"])
def test_each_cpu_thread_has_its_own_shared_memory(monkeypatch, threads):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", threads)
    x, sums = np.arange(3000 * BLOCK, dtype=np.float32) % 1001, np.zeros(3000, np.float32)
    with g.Kernel(block_sum, "cpu") as kernel:
        for _ in range(3):  # The later calls replay a plan.
            sums[:] = 0
            kernel[len(sums), BLOCK](x, sums)
            assert np.array_equal(sums, x.reshape(-1, BLOCK).sum(1))


def test_a_graph_keeps_a_blocks_memory():
    x, sums = g.to_device(np.ones(600, np.float32), "cpu"), g.to_device(np.zeros(3, np.float32), "cpu")
    with g.Kernel(block_sum, "cpu") as kernel:
        with g.Graph() as graph:
            kernel[3, BLOCK].launch(x, sums)
        others = [np.full(size, 7, np.uint8) for size in range(1000, 9000, 100)]
        graph.replay()
        kernel.synchronize()
    assert [sums[k].item() for k in range(3)] == [256, 256, 88] and all(
        (other == 7).all() for other in others
    )


def test_threads_that_reach_a_barrier_in_different_iterations_are_caught():
    @g.raw
    def staggered(x: g.Array[g.i32]):
        for k in range(len(x)):
            if (place() + k) % 2:
                g.barrier()

    with pytest.raises(RuntimeError, match="different iterations"):
        staggered[1, 8](np.zeros(2, np.int32))
