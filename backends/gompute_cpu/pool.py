"""The thread pool, built as LLVM IR so that no C compiler is needed to install or to run.

Threads and locks come from Python's own portable C API, but the workers never touch the interpreter.

One caller owns the pool at a time. It splits its task into one share a thread, and works on the
first. Whoever finishes a share takes chunks from the others, so a worker that wakes late costs
nothing. A caller that finds the pool taken works alone, and tries again after each chunk.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from gompute_cpu.records import KERNEL, TASK, Record, View
from gompute_py.codegen.emit import INT32, INT64, VOID, Code, Operand, Word
from gompute_py.core.layout import LINE
from gompute_py.core.settings import MAX_THREADS

# Padded to two cache lines each, so that no two threads write to one. Seat 0 is the caller's.
POOL = Record("owned", "open", "inside", "task", "shares", "main", "started", "full", "missed", size=128)
SEAT = Record("next", "end", "ticket", "parked", "lock", "pool", "index", size=128)
STATE_BYTES = POOL.size + MAX_THREADS * SEAT.size

_SPINS = 2048  # tens of microseconds: long enough to catch the next call of a loop, and then it sleeps
_SIGNAL_NANOSECONDS = 100_000_000
GRAINS_TO_WAKE = 8
_MISSED_GRAINS_TO_WAKE = 128
CHUNK_MULTIPLE = 256  # elements, which is whole vectors and whole cache lines for every dtype
_DEFAULT_MXCSR = 0x1F80


def _seat(pool: View, index: Operand) -> View:
    return SEAT.at(pool.address + POOL.size, index)


class PoolBuilder:
    """Adds `run_task(pool, task)` to a module. It needs the GIL, and may leave an exception set."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._x86 = module.triple.startswith("x86_64")
        self._run_range = self._build_run_range()
        self._check_signals = self._build_check_signals()
        self._drain = self._build_drain()
        self._start_workers = self._build_start_workers(self._build_worker())
        self.run_task = self._build_run_task(self._build_share())

    def _function(self, name: str, arguments: int, *attributes: str) -> Code:
        return Code(self._module, name, VOID, [INT64] * arguments, *attributes)

    @contextmanager
    def _ieee_mode(self, code: Code) -> Iterator[None]:
        """Another library may have set this thread to flush subnormals, or to round another way."""
        if not self._x86:
            yield
            return
        saved, ours = code.stack(INT32), code.stack(INT32)
        code.call("llvm.x86.sse.stmxcsr", saved, result=VOID)
        ours.store(code.word(INT32(_DEFAULT_MXCSR)))
        changed = (saved.load(INT32) & ~0x3F).differs(_DEFAULT_MXCSR)  # the low bits only record events
        with code.when(changed):
            code.call("llvm.x86.sse.ldmxcsr", ours, result=VOID)
        yield
        with code.when(changed):
            code.call("llvm.x86.sse.ldmxcsr", saved, result=VOID)

    def _wait(self, code: Code, seat: View, ready: Callable[[], Word]) -> None:
        spins = code.variable(0)
        with code.loop() as loop:
            loop.leave_if(ready())
            spins.set(spins.get() + 1)
            if self._x86:
                code.call("llvm.x86.sse2.pause", result=VOID)
            loop.repeat_if(spins.get() < _SPINS)
            seat.field("parked").atomic("xchg", 1)
            # Whoever clears the flag decides: if that is a waker, it releases the lock, which must be taken.
            with code.when(ready()):
                loop.leave_if(seat.field("parked").atomic("xchg", 0).equals(1))
            code.call("PyThread_acquire_lock", seat["lock"], INT32(1), result=INT32)

    def _wake(self, code: Code, seat: View) -> None:
        parked = seat.field("parked")
        with code.when(parked.atomic_load().equals(1)), code.when(parked.atomic("xchg", 0).equals(1)):
            code.call("PyThread_release_lock", seat["lock"], result=VOID)

    def _build_run_range(self) -> Code:
        """`(task, seat, begin, end)`. The first chunk may be counted from before the task's start."""
        code = self._function("run_range", 4, "internal", "noinline")
        task, seat, begin, end = TASK.at(code.args[0]), *code.args[1:]
        begin, params = (
            (begin < task["begin"]).pick(task["begin"], begin),
            task["params"] + seat * task["params_step"],
        )
        arguments = task["data"], task["layout"], params, task.field("error"), task["stream"]
        with self._ieee_mode(code):
            code.call_address(KERNEL.at(task["kernel"])["entry"], begin, end, *arguments, result=VOID)
        code.give()
        return code

    def _now(self, code: Code) -> Word:
        """In nanoseconds, from a clock that needs no GIL."""
        if sys.version_info < (3, 13):
            return code.call("_PyTime_GetMonotonicClock")
        result = code.stack(INT64)
        code.call("PyTime_MonotonicRaw", result, result=INT32)
        return result.load()

    def _build_check_signals(self) -> Code:
        """Between chunks, now and then, the main thread takes the GIL to run Python's signal handlers."""
        code = self._function("check_signals", 1, "internal", "noinline")
        task = TASK.at(code.args[0])
        with code.when(task["next_check"] >= 0):
            now = self._now(code)
            with code.when(now >= task["next_check"]):
                with code.when(task["next_check"] > 0):
                    code.call("PyEval_RestoreThread", task["thread_state"], result=VOID)
                    with code.when(code.call("PyErr_CheckSignals", result=INT32).differs(0)):
                        task.field("interrupted").atomic("xchg", 1)
                    task["thread_state"] = code.call("PyEval_SaveThread")
                task["next_check"] = now + _SIGNAL_NANOSECONDS
        code.give()
        return code

    def _build_drain(self) -> Code:
        code = self._function("drain", 2, "internal", "noinline")
        pool, own = POOL.at(code.args[0]), code.args[1]
        task, shares = TASK.at(pool["task"]), pool["shares"]
        chunk = KERNEL.at(task["kernel"])["chunk"]
        with code.counted_loop(0, shares) as step, code.loop() as loop:
            seat = _seat(pool, (own + step) % shares)
            loop.leave_if(task.field("interrupted").atomic_load().differs(0))
            loop.leave_if(seat.field("next").atomic_load() >= seat["end"])
            begin = seat.field("next").atomic("add", chunk)
            loop.leave_if(begin >= seat["end"])
            code.call(self._run_range, task.address, own, begin, (begin + chunk).min(seat["end"]))
            with code.when(own.equals(0)):
                code.call(self._check_signals, task.address)
        code.give()
        return code

    def _build_worker(self) -> Code:
        code = self._function("worker", 1, "internal")
        seat = SEAT.at(code.args[0])
        pool = POOL.at(seat["pool"])
        seen = code.variable(0)
        with code.loop():
            self._wait(code, seat, lambda: seat.field("ticket").atomic_load().differs(seen.get()))
            seen.set(seat.field("ticket").atomic_load())
            # The task lives on its caller's stack, and the caller stays until nobody is inside.
            pool.field("inside").atomic("add", 1)
            with (
                code.when(pool.field("open").atomic_load().equals(1)),
                code.when(seat["index"] < pool["shares"]),
            ):
                code.call(self._drain, pool.address, seat["index"])
            with code.when(pool.field("inside").atomic("add", -1).equals(1)):
                self._wake(code, _seat(pool, 0))
        code.give()
        return code

    def _build_start_workers(self, worker: Code) -> Code:
        """Makes seats up to a count. The GIL keeps two callers from doing so at once."""
        code = self._function("start_workers", 2, "internal", "noinline")
        pool, wanted = POOL.at(code.args[0]), code.args[1]
        with code.counted_loop(pool["started"], wanted) as index:
            seat = _seat(pool, index)
            seat["pool"], seat["index"], seat["lock"] = (
                pool.address,
                index,
                code.call("PyThread_allocate_lock"),
            )
            failed = code.variable(seat["lock"].equals(0))
            with code.when(~failed.get()):
                code.call("PyThread_acquire_lock", seat["lock"], INT32(1), result=INT32)
                with code.when(index > 0):
                    # The result is a C long, which has 32 bits on Windows.
                    start = code.word(worker.function).address()
                    failed.set(
                        code.call("PyThread_start_new_thread", start, seat.address, result=INT32).equals(-1)
                    )
            with code.when(failed.get()):
                pool["full"] = 1
                code.give()
            pool["started"] = index + 1
        code.give()
        return code

    def _build_share(self) -> Code:
        code = self._function("share", 3, "internal", "noinline")
        pool, task, shares = POOL.at(code.args[0]), TASK.at(code.args[1]), code.args[2]
        kernel, stop = KERNEL.at(task["kernel"]), task["end"]
        done = code.variable(task["begin"])
        with code.when(kernel["output_size"] > 0):
            # Counting from before the start puts every boundary on a cache line of the first output.
            output = task["data"].at(kernel["first_output"]).load()
            done.set(done.get() - output % LINE // kernel["output_size"])
        with code.loop() as loop:
            with code.when(shares > 1):
                loop.leave_if(pool.field("owned").atomic("xchg", 1).equals(0))
            end = (done.get() + kernel["chunk"]).min(stop)
            code.call(self._run_range, task.address, 0, done.get(), end)
            done.set(end)
            with code.when(end < stop):
                code.call(self._check_signals, task.address)
            with code.when(end.equals(stop) | task["interrupted"].differs(0)):
                code.give()

        unit = shares * kernel["multiple"]
        size = (stop - done.get() + unit - 1) // unit * kernel["multiple"]
        pool["task"], pool["shares"] = task.address, shares
        with code.counted_loop(0, shares) as index:
            seat, begin = _seat(pool, index), done.get() + index * size
            seat["next"], seat["end"] = begin, (begin + size).min(stop)
        pool.field("open").atomic("xchg", 1)
        with code.counted_loop(1, shares) as index:
            _seat(pool, index).field("ticket").atomic("add", 1)
            self._wake(code, _seat(pool, index))
        code.call(self._drain, pool.address, 0)
        pool.field("open").atomic("xchg", 0)
        self._wait(code, _seat(pool, 0), lambda: pool.field("inside").atomic_load().equals(0))
        pool.field("owned").atomic("xchg", 0)
        code.give()
        return code

    def _threads_for(self, code: Code, pool: View, grains: Word) -> Word:
        """Waking a worker pays for several grains. Less is shared if one is awake, or such calls recur."""
        threads = code.variable(grains // GRAINS_TO_WAKE)
        with code.when((grains > 1) & (grains < 2 * GRAINS_TO_WAKE)):
            awake = (pool["started"] > 1) & _seat(pool, 1).field("parked").atomic_load().equals(0)
            missed = pool["missed"] + grains
            share = awake | (missed >= _MISSED_GRAINS_TO_WAKE)
            pool["missed"] = share.pick(0, missed)
            threads.set(share.pick(2, 1))
        return threads.get()

    def _build_run_task(self, share: Code) -> Code:
        code = self._function("run_task", 2, "noinline")
        pool, task = POOL.at(code.args[0]), TASK.at(code.args[1])
        kernel, count = KERNEL.at(task["kernel"]), task["end"] - task["begin"]
        task["interrupted"] = 0
        with code.when(count <= kernel["keep_gil"]):
            code.call(self._run_range, task.address, 0, task["begin"], task["end"])
            code.give()

        wanted = self._threads_for(code, pool, count // kernel["grain"]).min(task["threads"])
        with code.when((wanted > 1) & (wanted > pool["started"]) & pool["full"].equals(0)):
            code.call(self._start_workers, pool.address, wanted)
        shares = wanted.min(pool["started"])
        # A C long again. Should another thread share its low half, that one only checks in vain.
        is_main = code.call("PyThread_get_thread_ident", result=INT32).equals(pool.field("main").load(INT32))
        task["next_check"] = is_main.pick(0, -1)
        task["thread_state"] = code.call("PyEval_SaveThread")
        code.call(share, pool.address, task.address, shares)
        code.call("PyEval_RestoreThread", task["thread_state"], result=VOID)
        code.give()
        return code
