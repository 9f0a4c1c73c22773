"""Signals during a compile and in a kernel's loops, and what a dropped spec leaves behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from llvmlite import binding

import gompute_py as g
from gompute_py.artifacts.artifact import entries_of
from gompute_py.core.interrupts import run_uninterrupted
from gompute_py.plan import linking
from gompute_py.plan.linking import Library
from gompute_py.plan.pages import CodePages
from gompute_py.plan.trace import c_function
from tests.support import ROOT, run, run_python

STEPS = [0, 1, 7, 2, 5, 8, 16, 3, 19]  # of Collatz's sequence, from 1 to 9


def collatz(n):
    steps = 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


def churn(h: g.u32, *, steps: g.i64):
    for _ in range(steps):
        h = h * 1664525 + 1013904223
    return h


def churned(seeds, steps):
    """Return `churn`'s result from the closed form of its recurrence."""
    power = pow(1664525, steps, 1664524 << 32)
    return [(power * int(seed) + 1013904223 * ((power - 1) // 1664524)) % 2**32 for seed in seeds]


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (binding, "parse_assembly"),
        (binding.ModuleRef, "verify"),
        (binding.ModulePassManager, "run"),
        (binding.TargetMachine, "emit_object"),
        (binding.ModuleRef, "_dispose"),
    ],
)
def test_ctrl_c_waits_for_each_step_of_llvm_and_the_next_call_works(monkeypatch, owner, name):
    step, spec, finished = getattr(owner, name), g.map(lambda x: x + 1), []

    def interrupted_step(*args):
        monkeypatch.undo()
        result = step(*args)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.02)
        finished.append(name)
        return result

    monkeypatch.setattr(owner, name, interrupted_step)
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        spec([1, 2])
    assert finished and gc.isenabled() and spec([1, 2]).tolist() == [2, 3]


def test_ctrl_c_while_code_is_loaded_leaves_the_next_call_working(monkeypatch):
    def interrupted_step(pages):
        monkeypatch.undo()
        raise KeyboardInterrupt

    spec = g.map(lambda x: x + 1)
    monkeypatch.setattr(CodePages, "make_executable", interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        spec([1, 2])
    assert spec([1, 2]).tolist() == [2, 3]


def test_a_second_ctrl_c_ends_the_wait():
    handled, release, ended = threading.Event(), threading.Event(), threading.Event()

    def handler(*_):
        handled.set()
        raise KeyboardInterrupt

    def work():
        os.kill(os.getpid(), signal.SIGINT)
        handled.wait(30)
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)
        release.wait(30)
        ended.set()

    with handling(signal.SIGINT, handler), pytest.raises(KeyboardInterrupt):
        run_uninterrupted(work)
    assert not ended.is_set()
    release.set()
    assert ended.wait(30)


def test_a_process_that_can_start_no_thread_still_compiles(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    assert g.map(lambda x: x + 1)([1]).tolist() == [2]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["30"], ["3", "--first"]])
def test_compiles_survive_sigint_at_random_times(arguments):
    command = [sys.executable, "scripts/interrupt_compiles.py", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert f"{arguments[0]} compiles were interrupted" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_an_endless_loop_within_a_second(threads):
    """Each call is stopped on the checked path, then gives a right result, then is stopped in a replay."""
    source = """
        import faulthandler, gc, os, signal, threading, time
        import numpy as np
        import gompute_py as g
        from gompute_py.dispatch.dispatcher import Dispatcher
        from gompute_py.plan.cache import PlanCache
        from tests.backends.test_interrupts import STEPS, collatz

        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.dump_traceback_later(200, exit=True)

        def nested(n):
            total = 0
            while n == 0:
                for k in range(total % 3 + 2):
                    total += k
            return collatz(n) + total

        @g.raw
        def raw(x: g.Array[g.i64], out: g.Array[g.i64]):
            if (i := g.block_idx().x) < len(x):
                out[i] = collatz(x[i])

        def launch(x):
            raw[len(x), 1](x, out := np.zeros_like(x))
            return out.sum()

        @g.raw
        def striding(x: g.Array[g.i64], out: g.Array[g.i64]):
            first = g.block_idx().x * g.block_dim().x + g.thread_idx().x
            for i in range(first, len(x), g.grid_dim().x * g.block_dim().x):
                out[i] = collatz(x[i])

        @g.raw
        def waiting(x: g.Array[g.i64], out: g.Array[g.i64]):
            stuck, i = g.shared_array(1, g.bool_), g.block_idx().x * g.block_dim().x + g.thread_idx().x
            stuck[0] = False
            g.barrier()
            if i < len(x) and x[i] == 0:
                stuck[0] = True
            g.barrier()
            while stuck[0]:
                g.barrier()
            if i < len(x):
                out[i] = collatz(x[i])

        def launch_in_blocks(spec, blocks, x):
            spec[blocks, 100](x, out := np.zeros_like(x))
            return out.sum()

        maps = [g.map(function, dtypes=[g.i64]) for function in (collatz, nested)]
        counts = g.bincount(collatz, bins=20)
        combining = g.reduce(lambda a, b: a + b + 0 * collatz(min(a, b)), 1)
        calls = [
            *(lambda x, spec=spec: spec(x).sum() for spec in maps),
            g.sum(collatz),
            lambda x: counts(x) @ np.arange(20),
            launch,
            lambda x: launch_in_blocks(striding, 7, x),
            lambda x: launch_in_blocks(waiting, len(x) // 100 + 1, x),
            lambda x: combining(x) * 0 + sum(STEPS) * (len(x) // 9),
        ]

        def stop(call, x):
            def press():
                busy = time.process_time() + 0.05
                while time.process_time() < busy:
                    time.sleep(0.02)
                pressed.append(time.monotonic())
                os.kill(os.getpid(), signal.SIGINT)

            pressed = []
            threading.Thread(target=press).start()
            try:
                call(x)
            except KeyboardInterrupt:
                assert time.monotonic() - pressed[0] < 1
            else:
                raise AssertionError(f"call {calls.index(call)} ended on {len(x)} elements")

        warm = g.map(lambda x: x)
        warm([1]), warm([1])  # The pool and the executor are compiled before any signal comes.
        check, checked = Dispatcher.call, []
        Dispatcher.call = lambda *args: checked.append(1) or check(*args)
        for call in calls:
            call(np.ones(4, g.i64))  # This compiles the kernel.
            for plans in [each for each in gc.get_objects() if type(each) is PlanCache]:
                plans.clear()
            checked.clear()
            for repeats, place in [(1, 0), (9999, -1)][: int(os.environ["GOMPUTE_NUM_THREADS"])]:
                ending = np.tile(np.arange(1, 10), repeats)
                endless = ending.copy()
                endless[place] = 0
                stop(call, endless)
                assert checked or repeats > 1
                assert call(ending) == call(ending) == sum(STEPS) * repeats
                checked.clear()
                stop(call, endless)
                assert not checked and call(ending) == sum(STEPS) * repeats
    """
    run_python(source, {"GOMPUTE_NUM_THREADS": str(threads)})


@pytest.mark.parametrize("threads", [1, 3])
def test_a_handler_that_returns_runs_inside_a_loop_and_leaves_the_result_right(monkeypatch, threads):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", str(threads))
    kernel, seeds = g.Kernel(g.map(churn), "cpu"), np.arange(1, 17, dtype=g.u32)
    out, inside, steps = np.zeros_like(seeds), [], 1 << 22

    def handler(*_):
        if not out.any():
            inside.append(kernel(seeds, steps=5).tolist())

    kernel(seeds, steps=1), kernel(seeds, steps=1)
    with handling(signal.SIGALRM, handler):
        while len(inside) < 2:
            out[:], steps = 0, 2 * steps
            inside.clear()
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            try:
                kernel.run(seeds, out=out, steps=steps)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert out.tolist() == churned(seeds, steps)
    assert inside[0] == churned(seeds, 5)


def test_a_poll_keeps_every_lane(any_target):
    def two_sums(x, *, steps: g.i64):
        a, b = x, x * 2
        for _ in range(steps):
            for _ in range(steps):
                a, b = a + x, b - 1
        return a, b

    x, steps = np.arange(70.0), 300 if any_target == "cpu" else 3
    a, b = run(any_target, two_sums, x, steps=steps)
    assert np.array_equal(a, x * (1 + steps**2)) and np.array_equal(b, 2 * x - steps**2)


def test_an_exception_from_a_handler_stops_collatz_from_zero():
    spec = g.map(collatz)
    spec(np.ones(3, g.i32))
    with handling(signal.SIGALRM, signal.default_int_handler):
        for _ in range(2):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                spec(np.arange(10, dtype=g.i32))
            assert spec(np.arange(1, 10, dtype=g.i32)).tolist() == STEPS


def test_a_long_loop_runs_for_a_caller_that_offers_no_poll():
    """The first release is such a caller, and it may be given a newer bundle."""
    artifact = g.map(churn).compile("native")
    symbol = entries_of(artifact)[0].symbol
    library, seeds, out = Library(artifact.code), np.array([7], g.u32), np.zeros(1, g.u32)
    words = [[seeds.ctypes.data, out.ctypes.data], [1, 1, 4, 4], [10**6], [0, -1]]
    arrays = [np.array(each) for each in words]
    c_function(library[symbol], 7)(0, 1, *(array.ctypes.data for array in arrays), 0)
    assert out.tolist() == churned(seeds, 10**6)


def test_a_dropped_spec_frees_its_code_and_every_pass_manager(monkeypatch):
    library, managers, freed, libraries = binding.ffi.lib, [], [], []
    dispose, run = library.LLVMPY_DisposeNewModulePassManger, binding.ModulePassManager.run

    def recording_pages(size):
        libraries.append(weakref.ref(pages := CodePages(size)))
        return pages

    warm = g.map(lambda x: x)
    warm([1]), warm([1])  # The pool and the executor stay loaded.
    monkeypatch.setitem(
        library._fntab,
        "LLVMPY_DisposeNewModulePassManger",
        lambda each: freed.append(id(each)) or dispose(each),
    )
    monkeypatch.setattr(
        binding.ModulePassManager, "run", lambda *args: managers.append(args[0]) or run(*args)
    )
    monkeypatch.setattr(linking, "CodePages", recording_pages)

    def use_spec():
        def helper(x):
            return x * 5

        spec = g.map(lambda x: helper(x))
        assert spec([1]).tolist() == spec([1]).tolist() == [5]
        return [weakref.ref(spec), weakref.ref(helper)]

    watched = use_spec() + libraries
    assert managers and freed == list(map(id, managers))
    gc.collect()
    assert [reference() for reference in watched] == [None] * 3
