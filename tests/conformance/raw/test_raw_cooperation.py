"""Raw kernels whose threads work together: on the CPU, on GPUs with waves of either width, and in Python."""

import inspect
from functools import partial

import numpy as np
import pytest

import gompute_py as g
from examples.block_sum import BLOCK, block_sum
from gompute_cpu.driver import CpuDevice
from tests.conftest import CPU_LEVELS
from tests.raw_support import launch, place
from tests.support import DTYPES, assert_same_bits, random_values

ELSEWHERE = ["cuda", "hip", "sm_120", "gfx942", "reference"]


@pytest.fixture(
    params=["cpu", *(pytest.param(level, marks=pytest.mark.slow) for level in CPU_LEVELS), *ELSEWHERE]
)
def run(request, monkeypatch):
    """Launches a spec. A GPU arch's name is a stand-in that is set to it, and gfx942 has 64 lanes."""
    if request.param in CPU_LEVELS:
        if request.param not in CpuDevice().archs:
            pytest.skip(f"this processor cannot run {request.param}")
        monkeypatch.setattr(CpuDevice, "arch", request.param)
        return partial(launch, "cpu")
    if request.param == "reference":
        return lambda spec, grid, block, *args, **params: spec[grid, block].reference(*args, **params)
    backend = {"sm_120": "cuda", "gfx942": "hip"}.get(request.param, request.param)
    if backend != request.param:
        newer = {"version": 13000} if backend == "cuda" else {}
        request.getfixturevalue("drivers")[backend].configure(devices=[request.param], **newer)
    elif request.config.getoption("--gpu"):
        try:
            g.Kernel(block_sum, backend).close()
        except g.BackendUnavailableError:
            pytest.skip(f"this machine has no {backend} device")
    return partial(launch, backend)


def check_block_sum(run, spec):
    x, sums = np.arange(600, dtype=np.float32), np.zeros(3, np.float32)
    run(spec, 3, BLOCK, x, sums)
    assert sums.tolist() == [x[at : at + BLOCK].sum() for at in range(0, 600, BLOCK)]


def edited(spec, old, new):
    source, namespace = inspect.getsource(spec.__wrapped__), dict(spec.__wrapped__.__globals__)
    assert source.count(old) == 1
    exec(source.replace(old, new), namespace)
    return namespace[spec.__name__]


def test_the_block_sum_example(run):
    check_block_sum(run, block_sum)


def test_removing_its_barrier_fails_that_test(drivers, run):
    with pytest.raises(AssertionError):
        check_block_sum(run, edited(block_sum, "g.barrier()", "pass"))


@pytest.mark.parametrize("run", ELSEWHERE, indirect=True)  # A vector's lanes do stay in step.
def test_so_does_trusting_a_warp_to_stay_in_step(drivers, run):
    with pytest.raises(AssertionError):
        check_block_sum(run, edited(block_sum, "g.barrier()", "half >= 16 and g.barrier()"))


@g.raw
def transpose(x: g.Array[g.c64], out: g.Array[g.c64], *, rows: int, columns: int):
    flags, tile = g.shared_array(3, g.bool_), g.shared_array((8, 9), x.dtype)
    (tx, ty, _), (bx, by, _) = g.thread_idx(), g.block_idx()
    if by * 8 + ty < rows and bx * 8 + tx < columns:
        tile[ty, tx] = x[(by * 8 + ty) * columns + bx * 8 + tx]
    if tx == ty == 0:
        flags[-1] = tile.shape == (8, 9) and len(tile) * 9 == tile.size and tile.ndim == 2
    g.barrier()
    if flags[2] and bx * 8 + ty < columns and by * 8 + tx < rows:
        out[(bx * 8 + ty) * rows + by * 8 + tx] = tile[tx, ty]


def test_a_shared_array_may_have_several_axes(run):
    x, out = random_values(np.random.default_rng(0), g.c64, 11 * 19), np.zeros(11 * 19, np.complex64)
    run(transpose, (3, 2), (8, 8), x, out, rows=11, columns=19)
    assert_same_bits(out.reshape(19, 11), x.reshape(11, 19).T)


def new_tile():
    return g.shared_array(100, g.i64)


@g.raw
def scan(x: g.Array[g.i64]):
    here, there, t, reach = new_tile(), new_tile(), g.thread_idx().x, 1
    if t >= len(x):
        return
    here[t] = x[t]
    while reach < len(x):
        g.barrier()
        there[t] = here[t] + (here[t - reach] if t >= reach else 0)
        here, there, reach = there, here, 2 * reach
    x[t] = here[t]


def test_shared_arrays_swap_and_threads_that_returned_are_not_waited_for(run):
    x = np.arange(70) ** 2
    expected = x.cumsum()
    run(scan, 1, 128, x)
    assert np.array_equal(x, expected)


def test_an_index_that_varies_chooses_a_buffer(run):
    @g.raw
    def scan(x: g.Array[g.i32], even: g.Array[g.i32], odd: g.Array[g.i32], *, side: g.Array[g.i32]):
        buffers, t = (g.shared_array(8, g.i32), g.shared_array(9, g.i32)), g.thread_idx().x
        buffers[0][t] = x[t]
        for k in range(3):
            g.barrier()
            old = buffers[k % 2]
            buffers[1 - k % 2][t] = old[t] + (old[t - 2**k] if t >= 2**k else 0)
        (even, odd)[side[t]][t // 2] = buffers[1][t]

    x, (even, odd) = np.arange(1, 9, dtype=np.int32), np.zeros((2, 4), np.int32)
    side = np.arange(8, dtype=np.int32) % 2
    side.flags.writeable = False  # it only chooses the array that is written
    run(scan, 1, 8, x, even, odd, side=side)
    assert (even.tolist(), odd.tolist()) == ([1, 6, 15, 28], [3, 10, 21, 36])


def test_a_store_wraps_or_saturates_and_a_bool_is_an_index(run):
    @g.raw
    def store(out: g.Array[g.u8]):
        tile, t = g.shared_array((2, 2), g.i8), g.thread_idx().x
        tile[t > 0, 0] = g.f32(1e20) * t
        out[t > 0] = 300 * t + 1
        out[2 + t] = tile[t > 0, 0]

    out = np.zeros(4, np.uint8)
    run(store, 1, 2, out)
    assert out.tolist() == [1, 45, 0, 127]


def test_a_call_in_a_loop_is_one_array_for_each_type(run):
    @g.raw
    def carry(x: g.Array[g.i64]):
        for k, dtype in enumerate((g.i64, g.u8, g.i64, g.u8)):
            tile = g.shared_array(4000, dtype)
            if k < 2:
                tile[0] = x[k]
            x[k] = tile[0]

    x = np.array([1000, 7, 0, 0])
    run(carry, 1, 1, x)
    assert x.tolist() == [1000, 7, 1000, 7]


def test_a_shared_array_has_bounds(run):
    with pytest.raises(IndexError):
        run(scan, 1, 128, np.arange(101))


def test_each_axis_has_its_own_bounds(run):
    x = np.zeros(100, np.complex64)
    with pytest.raises(IndexError):
        run(transpose, 1, (10, 1), x, x.copy(), rows=10, columns=10)


@g.raw
def rotate(x: g.Array[g.i32], counts: g.Array[g.f32]):
    bins, t = g.shared_array(2, g.f32), g.thread_idx().x
    following = x[(t + 1) % len(x)]
    if t < 2:
        bins[t] = 0
    g.barrier()
    x[t] = following
    g.atomic_add(bins, t % 2, 0.5)
    g.barrier()
    if t < 2:
        counts[t] = bins[t]


def test_a_barrier_orders_global_memory_and_shared_atomics(run):
    x, counts = np.arange(99, dtype=np.int32), np.zeros(2, np.float32)
    run(rotate, 1, 99, x, counts)
    assert x.tolist() == [*range(1, 99), 0] and counts.tolist() == [25, 24.5]


def number_in_block():
    t, size = g.thread_idx(), g.block_dim()
    return (t.z * size.y + t.y) * size.x + t.x


@g.raw
def swap(arrays, masks: g.Array[g.i64]):
    i = g.block_idx().x * len(masks) + number_in_block()
    for x in arrays:
        x[i] = g.shuffle_xor(x[i], masks[number_in_block()])


@pytest.mark.parametrize("block", [(96, 1, 1), (4, 5, 4)])
def test_a_shuffle_moves_any_type_within_32_threads(run, block):
    rng, size = np.random.default_rng(0), np.prod(block)
    arrays = tuple(random_values(rng, dtype, 2 * size) for dtype in DTYPES)
    masks = rng.integers(0, np.where(np.arange(size) < 64, 32, 16))
    expected = [x.reshape(2, size)[:, np.arange(size) ^ masks].ravel() for x in arrays]
    run(swap, 2, block, arrays, masks)
    for pair in zip(arrays, expected, strict=True):
        assert_same_bits(*pair)


@g.raw
def mirror_and_swap(x: g.Array[g.i32]):
    size = g.block_dim().x * g.block_dim().y * g.block_dim().z
    tile, t = g.shared_array(1024, g.i32), number_in_block()
    i = (g.block_idx().y * g.grid_dim().x + g.block_idx().x) * size + t
    tile[t] = x[i]
    g.barrier()
    x[i] = g.shuffle_xor(tile[size - 1 - t], 21)


@pytest.mark.parametrize("run", ["cpu", "cuda"], indirect=True)
def test_the_largest_blocks_of_any_shape_work_together(run):
    for block in ((1024, 1, 1), (1, 1024, 1), (16, 1, 64), (31, 32, 1), (3, 5, 64)):
        x = np.arange(4 * np.prod(block), dtype=np.int32).reshape(4, -1)
        expected = x[:, ::-1][:, np.arange(x.shape[1]) ^ 21]
        run(mirror_and_swap, (2, 2), block, x.reshape(-1))
        assert np.array_equal(x, expected)


@g.raw
def warp_argmax(x: g.Array[g.f32], out: g.Array[g.i64]):
    i = place()
    if i // 32 % 2:
        best = x[i], i
        for mask in (16, 8, 4, 2, 1):
            other = g.shuffle_xor(best, mask)
            best = other if other[0] > best[0] else best
        out[i] = best[1]
    g.barrier()
    out[i] += g.shuffle_xor(i, 1) - (i ^ 1) + g.shuffle_xor(1000, 0)


def test_one_half_of_a_wide_wave_may_shuffle_alone(run):
    x, out = np.random.default_rng(0).random(128, np.float32), np.zeros(128, np.int64)
    run(warp_argmax, 1, 128, x, out)
    groups = [0, 32 + x[32:64].argmax(), 0, 96 + x[96:].argmax()]
    assert np.array_equal(out, 1000 + np.repeat(groups, 32))


@g.raw
def pair_up(x: g.Array[g.i32], *, n: int, mask: int):
    if place() < n:
        x[place()] = g.shuffle_xor(x[place()], mask)


@pytest.mark.parametrize(
    ("block", "n", "mask", "error", "message"),
    [
        (64, 64, 32, ValueError, "from 0 to 31"),
        (64, 64, -1, ValueError, "from 0 to 31"),
        (40, 40, 8, ValueError, "does not have"),
        (64, 33, 1, ValueError, "has returned"),
        (96, 96, 1, IndexError, "index"),
    ],
)
def test_a_shuffle_with_no_partner_is_an_error(run, block, n, mask, error, message):
    with pytest.raises(error, match=message):
        run(pair_up, 1, block, np.zeros(65, np.int32), n=n, mask=mask)


@pytest.mark.parametrize("shuffles", [False, True])
def test_threads_that_wait_at_different_places_are_caught(drivers, run, shuffles):
    @g.raw
    def parted(x: g.Array[g.i32]):
        if (t := place()) < 16:
            x[t] = g.shuffle_xor(t, 1) if shuffles else 1
            g.barrier()
            x[t] += 1
        x[t] *= 3
        g.barrier()
        x[t] += x[t + 64]

    with pytest.raises((g.DriverError, RuntimeError)) as caught:
        run(parted, 1, 64, np.zeros(128, np.int32))
    assert "wait at different" in " ".join(
        [str(caught.value), *(str(d.last_fault) for d in drivers.values())]
    )
