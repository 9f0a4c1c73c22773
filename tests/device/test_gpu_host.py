"""What the shared GPU host logic asks of each driver."""

import ctypes
import gc
import pickle
import threading

import numpy as np
import pytest

import gompute_py as g
from gompute_py.device.backend import Launch
from gompute_py.plan.trace import Trace
from tests.support import assert_same_bits

increment = g.map(lambda x: x + 1)
CALLS = {
    "cuda": {
        "alloc": "cuMemAlloc_v2",
        "up": "cuMemcpyHtoD_v2",
        "down": "cuMemcpyDtoH_v2",
        "wait": "cuStreamSynchronize",
    },
    "hip": {
        "alloc": "hipMalloc",
        "up": "hipMemcpyHtoDAsync",
        "down": "hipMemcpyDtoHAsync",
        "wait": "hipStreamSynchronize",
    },
}


@pytest.fixture
def standin(drivers, gpu):
    gc.collect()  # handles that earlier tests left open
    g.release_memory()
    drivers[gpu].calls.clear()
    return drivers[gpu]


def test_runs_reuse_their_buffers(standin, gpu):
    with g.Kernel(increment, gpu) as kernel:
        for n in (1000, 1000, 10, 999):
            assert_same_bits(kernel(np.arange(n)), np.arange(n) + 1)
        counts = {role: standin.calls[name] for role, name in CALLS[gpu].items()}
        waits = {"cuda": 4, "hip": 12}[gpu]  # On HIP each copy goes on a stream, and has its own wait.
        assert counts == {"alloc": 2, "up": 4, "down": 4, "wait": waits} and len(standin.launches) == 4
        live = standin.live_allocations
        assert_same_bits(kernel(np.arange(5000)), np.arange(5000) + 1)
        assert standin.live_allocations == live


def test_a_run_in_place_takes_one_buffer_and_an_empty_one_takes_none(standin, gpu):
    with g.Kernel(increment, gpu) as kernel:
        kernel.run(np.empty(0))
        assert not standin.launches and not standin.calls[CALLS[gpu]["alloc"]]
        kernel.run(np.arange(100))
        assert standin.calls[CALLS[gpu]["alloc"]] == 1


@pytest.mark.parametrize("closed", [True, False])
def test_closing_or_dropping_a_handle_leaks_nothing(standin, gpu, closed):
    before = standin.live_allocations, standin.live_modules
    kernel = g.Kernel(increment, gpu)
    kernel(np.arange(9))
    kernel(np.ones(9))
    assert standin.live_allocations > before[0] and standin.live_modules > before[1]
    if closed:
        kernel.close()
    else:
        del kernel
    assert (standin.live_allocations, standin.live_modules) == before


def test_out_of_memory_is_a_memory_error_and_the_handle_survives(standin, gpu):
    standin.configure(memory=100_000)
    with g.Kernel(increment, gpu) as kernel:
        kernel(np.arange(5000))
        # This fits only once the output buffer of the last run is given back.
        kernel.run(np.arange(11_000))
        assert len(standin.launches) == 2
        with pytest.raises(MemoryError) as caught:
            g.Kernel(g.gather(), gpu)(np.arange(20_000), [0])
        standin.configure(memory=1000)
        with pytest.raises(MemoryError):
            kernel(np.arange(20_000))
        standin.configure(memory=100_000)
        assert kernel([1]).tolist() == [2]
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, g.DriverError) and isinstance(error, MemoryError)
    assert (error.backend, error.code, str(error)) == (gpu, 2, str(caught.value))


@pytest.mark.parametrize("role", ["alloc", "up", "wait", "down"])
def test_a_failed_call_leaves_the_data_alone(standin, gpu, role):
    data = np.arange(100)
    with g.Kernel(increment, gpu) as kernel:
        standin.fail(CALLS[gpu][role], 999, times=1)
        with pytest.raises(g.DriverError, match=CALLS[gpu][role]):
            kernel.run(data)
        kernel.run(data)
    assert_same_bits(data, np.arange(100) + 1)


@pytest.mark.parametrize("dtype", [g.u8, g.i16, g.f32, g.f64, g.c64, g.c128])
@pytest.mark.sampled(every=3)
def test_aligned_arrays_move_sixteen_bytes_at_a_time(standin, gpu, dtype):
    x = np.arange(4096).astype(dtype)
    with g.Kernel(increment, gpu) as kernel:
        kernel(x)
    assert standin.accesses == {16: 2 * x.nbytes // 16}


def launch_by_hand(kernel, indices, addresses, layout, grid):
    (loaded,), trace = kernel._open()._loaded.values(), Trace()
    with loaded.device.context.driver.current():
        loaded.launch(trace, Launch(0, indices.start, indices.stop, addresses, layout, (), 0, grid), 0, None)
        trace.run_steps()


@pytest.mark.parametrize("skew", [(0, 0), (1, 0), (0, 3), (2, 2)])
@pytest.mark.parametrize("indices", [range(0, 99), range(4, 90), range(5, 90), range(2, 3)])
@pytest.mark.sampled(every=5)
def test_the_entry_point_takes_unaligned_views_and_any_index_range(standin, gpu, skew, indices):
    x, out = np.arange(110, dtype=g.f32), np.zeros(110, g.f32)
    with g.Kernel(g.map(lambda x: x + 1, dtypes=[g.f32]), gpu) as kernel:
        arrays = [g.to_device(array, gpu) for array in (x, out)]
        views = [
            array._storage.layout.address + 4 * offset for array, offset in zip(arrays, skew, strict=True)
        ]
        launch_by_hand(kernel, indices, views, [1, 99, 4, 4], ((2, 1, 1), (32, 1, 1)))
        out = arrays[1].to_host()
    expected = np.zeros(110, g.f32)
    expected[np.add(indices, skew[1])] = x[np.add(indices, skew[0])] + 1
    assert_same_bits(out, expected)


def test_indices_are_64_bits_wide(standin, gpu):
    """Maps a few elements far into a virtual array, whose start lies before the allocation."""
    first, x = 2**33 + 16, np.arange(40, dtype=g.u8)
    with g.Kernel(g.map(lambda x: x + 1, dtypes=[g.u8]), gpu) as kernel:
        array = g.to_device(x, gpu)
        start = (array._storage.layout.address - first) % 2**64
        launch_by_hand(
            kernel, range(first, first + 40), [start, start], [1, 2**34, 1, 1], ((2, 1, 1), (8, 1, 1))
        )
        x = array.to_host()
    assert x.tolist() == list(range(1, 41))


def test_an_index_is_divided_exactly_by_any_extent(standin, gpu):
    """Each input steps along one axis, and reaches its element only with the true quotient or remainder."""
    with g.Kernel(g.map(lambda a, b: (a, b), dtypes=[g.u8]), gpu) as kernel:
        x = g.to_device(np.arange(4, dtype=g.u8), gpu)
        start, grid = x._storage.layout.address, ((1, 1, 1), (1, 1, 1))
        for extent in (1, 3, 2**32 - 1, 2**32 + 1, 3**35, 2**62 + 1):
            multiple = (2**63 - 2**20) // extent * extent
            for index in (extent - 1, extent, 2**32, multiple - 1, multiple):
                x[2:] = 9
                quotient, remainder = divmod(index, extent)
                # The arrays must start at addresses that are not negative, which would mean `g.index`.
                addresses = [start + quotient, start + 1 + remainder, start + 2, start + 3]
                if max(addresses) < 2**63:
                    layout = [2, extent, 0, -1, 0, 0, 2**62, -1, 0, 0, 0]
                    launch_by_hand(kernel, range(index, index + 1), addresses, layout, grid)
                    assert x.to_host().tolist() == [0, 1, 0, 1], (extent, index)


def test_the_grid_is_capped_and_the_block_is_the_specs_unless_the_kernel_cannot_run_it(standin, gpu):
    spec, x = g.map(lambda x: x + 1, block_size=512), np.arange(300_000)
    for limit in (1024, 384):
        standin.configure(max_threads=limit)
        with g.Kernel(spec, gpu) as kernel:
            assert_same_bits(kernel(x), x + 1)
        launch = standin.launches[-1]
        assert launch.block == (min(limit, 512), 1, 1)
        assert launch.grid[0] * launch.block[0] * 2 < len(x)


def test_each_device_gets_code_for_its_own_arch(standin, gpu):
    archs = {"cuda": ["sm_75", "sm_89", "sm_130"], "hip": ["gfx942", "gfx1102", "gfx1100"]}[gpu]
    standin.configure(devices=archs)
    kernels = [g.Kernel(increment, gpu, device=index) for index in range(3)]
    assert [kernel([1]).tolist() for kernel in kernels] == [[2]] * 3
    assert [launch.device for launch in standin.launches] == [0, 1, 2]


def test_a_device_lists_the_archs_that_it_can_run_best_first(standin, gpu):
    card, archs = {"cuda": ("sm_86", ("sm_86", "sm_80", "sm_75")), "hip": ("gfx90a", ("gfx90a",))}[gpu]
    standin.configure(devices=[card])
    assert g.Kernel(increment, gpu)._open().device.archs == archs
    native, *levels = g.Kernel(increment, "cpu")._open().device.archs
    assert native == "native" and levels == sorted(levels, reverse=True) and levels[-1] == "x86-64-v2"


def test_a_handle_works_from_a_thread_that_did_not_open_it(standin, gpu):
    results = []
    with g.Kernel(increment, gpu) as kernel:
        thread = threading.Thread(target=lambda: results.append(kernel([1.0]).tolist()))
        thread.start()
        thread.join()
    assert results == [[2]]


def test_the_callers_cuda_context_is_left_current(drivers):
    cuda, own, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    with g.Kernel(increment, "cuda") as kernel:
        assert cuda.cuCtxGetCurrent(ctypes.byref(current)) == 0 and current.value is None
        assert cuda.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
        assert kernel([1]).tolist() == [2]
    assert cuda.cuCtxGetCurrent(ctypes.byref(current)) == 0 and current.value == own.value
    assert cuda.cuCtxDestroy_v2(own) == 0


def test_the_callers_hip_device_is_left_current(drivers):
    from hip import hip

    drivers["hip"].configure(devices=["gfx1100"] * 2)
    hip.hipInit(0)
    hip.hipSetDevice(1)
    with g.Kernel(increment, "hip") as kernel:
        assert kernel([1]).tolist() == [2]
    assert hip.hipGetDevice()[1] == 1 and drivers["hip"].launches[0].device == 0


def test_an_idle_handle_gives_its_buffers_to_one_that_needs_them(standin, gpu):
    standin.configure(memory=300_000)
    x = np.ones(37_000, g.f32)
    with g.Kernel(increment, gpu) as first, g.Kernel(g.map(lambda x: x * 3), gpu) as second:
        for _ in range(2):
            assert (first(x) == 2).all() and (second(x) == 3).all()
    assert len(standin.launches) == 4


@g.raw
def count_up(x: g.Array[g.i64], out: g.Array[g.i64]):
    if g.thread_idx() == (0, 0, 0) and g.block_idx() == (0, 0, 0):
        for i in range(len(x)):
            out[i] = x[i] + 1


def run_on_grid(gpu, grid, block):
    x, out = np.arange(50), np.zeros(50, np.int64)
    with g.Kernel(count_up, gpu) as kernel:
        kernel[grid, block](x, out)
    return out


def test_an_empty_grid_launches_nothing(standin, gpu):
    assert not run_on_grid(gpu, (1, 1, 0), (1, 1, 1)).any() and not standin.launches


def test_a_job_with_a_grid_is_launched_once_on_exactly_that(standin, gpu):
    assert_same_bits(run_on_grid(gpu, (2, 3, 4), (5, 2, 3)), np.arange(1, 51))
    assert [(launch.grid, launch.block) for launch in standin.launches] == [((2, 3, 4), (5, 2, 3))]


@pytest.mark.parametrize(
    ("grid", "block", "message"),
    [
        ((2**31, 1, 1), (1, 1, 1), "the grid is"),
        ((1, 65536, 1), (1, 1, 1), "the grid is"),
        ((1, 1, -1), (1, 1, 1), "the grid is"),
        ((1, 1, 1), (1, 1, 65), "the block is"),
        ((1, 1, 1), (32, 17, 1), "544 threads, and this kernel can have 512"),
    ],
)
@pytest.mark.sampled(every=3)
def test_a_grid_or_block_over_the_limit_is_refused_before_any_launch(standin, gpu, grid, block, message):
    standin.configure(max_threads=512)
    with pytest.raises(ValueError, match=message):
        run_on_grid(gpu, grid, block)
    assert not standin.launches


def test_hip_refuses_a_grid_with_too_many_threads_along_an_axis(drivers):
    with pytest.raises(ValueError, match="threads along one axis"):
        run_on_grid("hip", (2**24, 1, 1), (256, 1, 1))


def test_only_a_raw_kernel_takes_a_grid(standin, gpu):
    with g.Kernel(increment, gpu) as kernel, pytest.raises(TypeError, match="chooses its own grid"):
        kernel[1, 32]


def test_a_graph_that_is_collected_in_a_cycle_keeps_its_code_until_its_work_has_ended(drivers, gpu):
    array, stream = g.to_device(np.zeros(4, g.i64), gpu), g.Stream(gpu)
    with g.Kernel(g.map(lambda x: x + 1), gpu) as kernel, g.Graph() as graph:
        kernel.launch(array)
    graph.replay(stream=stream)
    cycle = [graph]
    cycle.append(cycle)
    del cycle, graph, kernel
    gc.collect()
    assert array.to_host().tolist() == [1] * 4
