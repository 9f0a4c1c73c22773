"""The thread pool, the native call path, and what importing the package costs."""

import os
import platform
import sys
import threading

import numpy as np
import pytest

import gompute_py as g
from gompute_cpu import resources
from gompute_py.dispatch.dispatcher import Dispatcher
from tests.support import assert_same_bits, run_python

PRELUDE = """
    import os, sys, time, warnings
    import numpy as np
    import gompute_py as g
    warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 on, for fork with threads
    spec = g.map(lambda x: x * 3 + 1)
    x = np.arange(4_000_000)
    def threads():
        time.sleep(0.05)  # The thread in which LLVM has just worked may still be ending.
        return set(os.listdir("/proc/self/task"))
    def right(kernel):
        return np.array_equal(kernel(x), x * 3 + 1)
"""


def script(body, threads=""):
    return run_python(PRELUDE + body.replace("\n    ", "\n"), {"GOMPUTE_NUM_THREADS": str(threads)})


def test_importing_and_defining_compile_nothing_and_start_nothing():
    run_python("""
        import os, sys
        import numpy
        before = os.listdir("/proc/self/task")
        import gompute_py as g
        g.map(lambda x: x)
        loaded = {name.partition(".")[0] for name in sys.modules}
        assert not loaded & {"numba", "llvmlite", "hip", "gompute_cpu", "gompute_cuda", "gompute_hip"}
        assert os.listdir("/proc/self/task") == before
    """)


def test_the_pool_and_the_call_path_load_without_numba():
    run_python("""
        import sys
        from gompute_cpu import native
        from gompute_py.plan.cache import PlanCache
        assert native.thread_pool().run_task
        plans = PlanCache()
        plans.record(lambda trace: trace.arguments((), None, {}, None) and "replayed")
        assert plans.replay((), None, {}, None) == "replayed"
        assert plans.replay((1,), None, {}, None) is NotImplemented
        assert "numba" not in sys.modules
    """)


def test_the_cpu_path_needs_nothing_that_only_linux_has():
    script("""
        import numba
        del os.sched_getaffinity
        from gompute_cpu import resources
        resources._read = lambda path: ""
        assert right(spec) and resources.thread_count() == os.cpu_count()
    """)


@pytest.mark.parametrize("count", [1, 5])
def test_workers_start_only_for_large_work_and_sleep_when_idle(count):
    script(
        f"""
        spec(x[:1000])
        before = threads()
        spec(x[:1000])
        assert threads() == before
        assert right(spec)
        workers = threads() - before
        assert len(workers) == {count - 1}

        def states():
            texts = [open(f"/proc/self/task/{{worker}}/status").read().splitlines() for worker in workers]
            return [line for text in texts for line in text if line.startswith(("State", "voluntary"))]

        while any("running" in line for line in states()):
            time.sleep(0.05)
        asleep = states()
        time.sleep(0.3)
        assert states() == asleep
        assert right(spec) and threads() - before == workers
        """,
        count,
    )


def test_the_affinity_limits_the_threads():
    script("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        kernel = g.AutoKernel(spec, require="cpu")
        kernel([1])
        before = threads()
        assert right(kernel) and threads() == before and kernel.explain().endswith("1 thread")
    """)


@pytest.mark.slow
def test_a_fork_in_the_middle_of_a_run_leaves_both_sides_working():
    script(
        """
        import threading
        assert right(spec)
        stop, results = threading.Event(), []
        def keep_busy():
            while not stop.is_set():
                results.append(right(spec) and right(g.map(lambda x: x * 3 + 1)))
        thread = threading.Thread(target=keep_busy)
        thread.start()
        for _ in range(8):
            if not os.fork():
                fine = right(spec) and right(g.map(lambda x: 1 + 3 * x)) and len(threads()) == 3
                os._exit(0 if fine else 1)
            assert os.wait()[1] == 0
        stop.set()
        thread.join()
        assert results and all(results)
        """,
        3,
    )


@pytest.mark.slow
def test_a_child_that_a_signal_handler_forks_does_not_take_part_of_a_run_for_the_whole():
    script(
        """
        import signal
        def churn(h: g.u32, *, steps: g.i64):
            for _ in range(steps):
                h = (h * 1664525) ^ (h >> 7)
            return h | 1
        kernel, seeds = g.Kernel(g.map(churn), "cpu"), np.arange(50_000, dtype=np.uint32)
        for _ in range(3):
            kernel(seeds, steps=1000)
        children, steps = [], 200_000
        def fork_once(*_):
            # Far from either end of the run, so the workers are in it.
            if 0.1 < np.mean(out != 0) < 0.7:
                children.append(os.fork())
            else:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
        out = np.zeros_like(seeds)
        signal.signal(signal.SIGALRM, fork_once)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        while not children:
            out, steps = np.zeros_like(seeds), 2 * steps
            try:
                kernel.run(seeds, out=out, steps=steps)
            except RuntimeError as error:
                assert children == [0]
                os._exit(0 if "forked during this run" in str(error) and right(spec) else 1)
        assert out.all() and children != [0] and os.wait()[1] == 0
        """,
        3,
    )


def test_a_fork_during_the_first_compile_or_while_code_is_freed():
    run_python("""
        import gompute_py as g
        import logging, os, threading, time, warnings
        from llvmlite import binding
        warnings.simplefilter("ignore", DeprecationWarning)

        def fork():
            if not os.fork():
                os._exit(g.map(lambda x: x - 1)([1]).item())
            assert os.wait()[1] == 0

        def first(x: g.i64):
            return x

        def like_a_finaliser():
            with binding.ffi.lib._lock:
                time.sleep(0.3)

        for target in (lambda: g.map(first)([1]), like_a_finaliser):
            thread = threading.Thread(target=target)
            thread.start()
            time.sleep(0.05)
            fork()
            thread.join()
    """)


@pytest.mark.parametrize("warm", [False, True])
def test_a_run_releases_the_gil_and_outlives_a_close(warm):
    """One thread watches the output fill, which it could not do while another held the GIL."""

    def slow(x):
        for _ in range(x):
            x = x * 3 % 1000003
        return x + 1

    kernel, out = g.Kernel(g.map(slow), "cpu"), np.zeros(2**14, g.i32)
    if warm:
        kernel(out[:1])
    thread = threading.Thread(target=kernel.run, args=(np.full_like(out, 100_000),), kwargs={"out": out})
    thread.start()
    while not out.any():
        assert thread.is_alive()
    unfinished = not out.all()
    kernel.close()
    del kernel
    thread.join()
    assert unfinished and (out == slow(100_000)).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets the x86 control register")
def test_a_caller_that_flushes_subnormals_gets_the_same_bits_and_keeps_its_mode():
    script(
        """
        import ctypes
        libm, mode = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        tiny = np.full(4_000_000, 4, np.uint32).view(np.float32)
        half = g.Kernel(g.map(lambda x: x * 0.5, dtypes=[g.f32]), "cpu")
        libm.fegetenv(mode)
        mode[7] |= 0x8040
        libm.fesetenv(mode)
        assert (half(tiny).view(np.uint32) == 2).all() and (half(tiny[:5]).view(np.uint32) == 2).all()
        assert not (tiny[:5] * np.float32(0.5)).view(np.uint32).any()
        """,
        3,
    )


def test_streaming_stores_write_the_same_values(monkeypatch):
    monkeypatch.setattr(resources, "cache_bytes", lambda: 1)
    x = np.arange(100_000, dtype=g.f32)
    with g.Kernel(g.map(lambda x: (x + 1, g.u8(x > 9))), "cpu") as kernel:
        for offset in range(70):
            floats, flags = np.zeros(100_100, g.f32)[3:100_003], np.zeros(100_100, g.u8)[offset:][:100_000]
            kernel.run(x, out=(floats, flags))
            assert np.array_equal(floats, x + 1) and np.array_equal(flags, x > 9)


def test_a_repeated_call_takes_no_python_path_and_leaks_no_reference(monkeypatch):
    def affine(x, y, *, a: g.f32, b=1, c: g.u8 = 2, on: bool = True):
        return (a * x + b if on else y), y + c

    x, y = np.arange(40, dtype=g.f32).reshape(5, 8), np.ones((5, 8), g.u8)
    outs = np.empty_like(x), np.empty_like(y)
    with g.Kernel(g.map(affine), "cpu") as kernel:
        calls = [{"a": 0.5}, {"a": 3, "b": 7}, {"c": 9, "a": g.f32(2), "on": False}, {"a": 1.0, "b": -0.25}]
        for params in calls:
            kernel(x, y, **params), kernel(x, y, out=outs, **params), kernel.run(x, y, out=outs, **params)
        monkeypatch.delattr(Dispatcher, "call")
        watched = x, y, outs, *outs, x.dtype, y.dtype
        counts = [sys.getrefcount(value) for value in watched]
        for params in calls * 50:
            params = {name: type(value)(value + 1) for name, value in params.items()}
            kernel.run(x, y, out=outs, **params)
            for results in (outs, kernel(x, y, **params), kernel(x, y, out=outs, **params)):
                assert_same_bits(results[0], affine(x, y, **params)[0])
                assert_same_bits(results[1], affine(x, y, **params)[1])
        del results
        assert [sys.getrefcount(value) for value in watched] == counts
        fresh, unshared = kernel(x, y, a=0.5)[0], object()
        assert sys.getrefcount(fresh) == sys.getrefcount(unshared) and fresh.flags.owndata


V1 = "40 30 0:35 {root} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct"
V2 = "30 20 0:26 {root} /sys/fs/cgroup rw - cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("group", "mount", "files", "expected"),
    [
        ("0::/", V2.format(root="/"), {"cpu.max": "200000 100000"}, 2),
        ("0::/", V2.format(root="/"), {"cpu.max": "max 100000"}, 64),
        ("0::/", V2.format(root="/"), {"cpu.max": "50000 100000"}, 1),
        ("0::/", V2.format(root="/"), {"cpu.max": "250000 100000"}, 3),
        ("0::/", V2.format(root="/"), {"cpu.max": "nonsense 0"}, 64),
        ("0::/a/b", V2.format(root="/"), {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        ("0::/a/b", V2.format(root="/"), {"a/b/cpu.max": "500000 100000", "c/cpu.max": "1 1"}, 5),
        (
            "4:memory:/x\n3:cpu,cpuacct:/docker/1",
            V1.format(root="/docker/1"),
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            2,
        ),
        (
            "3:cpu,cpuacct:/",
            V1.format(root="/"),
            {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            64,
        ),
        ("", "", {}, 64),
    ],
)
def test_a_cgroup_quota_limits_the_threads(tmp_path, monkeypatch, group, mount, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    tree = {"proc/self/cgroup": group, "proc/self/mountinfo": mount}
    for name, text in (tree | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.thread_count(tmp_path) == expected
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", "9")
    assert resources.thread_count(tmp_path) == 9


def test_repeated_reductions_and_strided_calls_take_no_python_path_either(monkeypatch):
    x = np.random.default_rng(0).normal(size=3_000_000).astype(g.f16)
    sums, double = g.sum(lambda x, *, k: (x, g.f32(x) > k)), g.map(lambda x: x * 2)
    views = [x[:n:step] for n in (1, 33, 16385, len(x)) for step in (1, 3)]
    views += [x[::-1], np.broadcast_to(x[0], 99)]
    expected = [sums(view, k=g.f16(2)) for view in views]  # another kind of call, with a plan of its own
    sums(x, k=2), double(x)
    monkeypatch.delattr(Dispatcher, "call")
    for view, (total, count) in zip(views, expected, strict=True):
        result, unshared = sums(view, k=2), object()
        assert (result[0].tobytes(), result[1]) == (total.tobytes(), count)
        assert [type(item) for item in result] == [g.f16, g.i64]
        assert sys.getrefcount(result) == sys.getrefcount(unshared)
        assert_same_bits(double(view), view * 2)


def test_a_strided_input_that_overlaps_the_output_is_read_first():
    double = g.map(lambda x: x * 2)
    for view in [lambda x: x[:1000], lambda x: x[::2], lambda x: x[999::-1], lambda x: x[1500:500:-1]]:
        x = np.arange(2000)
        expected = view(x) * 2
        assert_same_bits(double(view(x), out=x[:1000]), expected)


def test_many_callers_and_workers_take_every_element_once():
    """In place, an element that is taken twice or never shows. The work is uneven, so shares are stolen."""
    script(
        """
        import threading
        def uneven(x):
            for _ in range(x >> 20):
                x ^= 1
            return x + 2
        kernels = [g.Kernel(g.map(f, dtypes=[g.i32]), "cpu") for f in (uneven, lambda x: x + 2)]
        failures = []
        def hammer(seed):
            rng = np.random.default_rng(seed)
            for _ in range(150):
                data = np.zeros(rng.integers(1, 600_000), g.i32)[rng.integers(2) :]
                data[rng.integers(len(data) + 1) :][:3000] = 200 << 20
                expected = data + 8
                for kernel in kernels * 2:
                    kernel.run(data)
                failures.append(not np.array_equal(data, expected))
        callers = [threading.Thread(target=hammer, args=(seed,)) for seed in range(2)]
        for caller in callers:
            caller.start()
        hammer(2)
        for caller in callers:
            caller.join()
        assert len(failures) == 450 and not any(failures)
        """,
        5,
    )


def test_a_few_elements_whose_loops_turn_out_long_are_shared():
    script(
        """
        def slow(x):
            for _ in range(x):
                x = x * 3 % 1000003
            return x
        kernel = g.Kernel(g.map(slow, dtypes=[g.i32]), "cpu")
        before = threads()
        assert (kernel(np.full(3000, 50_000, g.i32)) == slow(50_000)).all()
        assert len(threads() - before) == 2
        """,
        3,
    )


@pytest.mark.parametrize("dtype", [g.u8, g.i32, g.i64, g.f32])
def test_a_repeated_call_on_an_index_takes_no_python_path(monkeypatch, dtype):
    pair, total = g.map(lambda i, x: i + x), g.sum(lambda i: (i > 2, g.i8(i), g.u16(i), g.i64(i)))
    ones = np.ones(70_001, dtype)
    pair(g.index(2, dtype), ones[:2]), total(ones), total(g.index(2, dtype))
    with pytest.raises(ValueError, match="broadcast"):
        pair(g.index(3, dtype), ones)
    monkeypatch.delattr(Dispatcher, "call")
    for count in (1, 33, 255) if dtype is g.u8 else (1, 2049, len(ones)):
        index, values = g.index(count, dtype), np.arange(count, dtype=dtype)
        assert_same_bits(pair(index, ones[:count]), values + 1)
        sums = total(values)
        assert total(index) == sums and (sums[0], sums[3]) == (max(0, count - 3), count * (count - 1) // 2)


@pytest.mark.parametrize("dtype", [g.bool_, g.i8, g.u8, g.i16, g.u16, g.u32])
def test_sums_of_small_integers_at_their_extremes(dtype):
    for value in (0, 1) if dtype is g.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max):
        x, total = np.full(3_000_017, value, dtype), g.sum()
        assert total(x) == int(value) * len(x) and total(x[:33]) == int(value) * 33


def test_a_first_result_waits_for_no_call_path_and_the_third_call_takes_it():
    script("""
        from gompute_py.dispatch.dispatcher import Dispatcher
        kernel = g.Kernel(spec, "cpu")
        assert right(kernel) and "gompute_py.plan.executor" not in sys.modules
        assert right(kernel)
        del Dispatcher.call
        assert right(kernel)
    """)
