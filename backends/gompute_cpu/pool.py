"""The thread pool, built as LLVM IR so that no C compiler is needed to install or to run.

Threads and locks come from Python's own portable C API, but the workers never touch the interpreter.

One caller owns the pool at a time. It splits its task into one share a thread, the same way each time, so
that a core finds its data in its own cache. A thread takes chunks from the front of its share, and then
the back half of another's. So uneven work evens out, and a worker that wakes late costs nothing. A caller
that finds the pool taken works alone, and tries again after each chunk.
"""

import ctypes
import sys

from llvmlite import ir

from gompute_cpu import seats
from gompute_cpu.float_mode import ieee_mode, read_mode, write_mode
from gompute_cpu.records import KERNEL, TASK, Record, View
from gompute_cpu.seats import AWAITED, IDLE, OFFERED, PARKED, SEAT, TAKEN, ends_of, share_of, swapped
from gompute_py.codegen.emit import CALLED_FROM_C, INT32, INT64, VOID, Code, Operand, Word
from gompute_py.core.settings import MAX_THREADS
from gompute_py.ir.layout import CAN_POLL, LINE
from gompute_py.plan.linking import object_address

POOL = Record("owned", "main", "starting", "started", "full", "missed", "missed_at", "run_at", size=SEAT.size)
STATE_BYTES = POOL.size + MAX_THREADS * SEAT.size

_SIGNAL_NANOSECONDS = 100_000_000
_GRAINS_IF_AWAKE = 8  # for each thread, beyond the second
GRAINS_TO_WAKE = 24
_NANOSECONDS_TO_WAKE = 50_000  # the same amount of work, by the clock
_MISSED_GRAINS_TO_WAKE = 64
_RUN_NANOSECONDS = 400_000  # between calls that a worker would stay awake for
_MOST_WAIT_PER_WORK = 8
CHUNK_MULTIPLE = 256  # elements, which is whole vectors and whole cache lines for every dtype
_C_LONG = ir.IntType(8 * ctypes.sizeof(ctypes.c_long))


def _seat(pool: View, index: Operand) -> View:
    return SEAT.at(pool.address + POOL.size, index)


def _larger(first: Word, second: Operand) -> Word:
    return (first > second).pick(first, second)


def _this_thread(code: Code) -> Word:
    return code.call("PyThread_get_thread_ident", result=_C_LONG).cast("zext", INT64)


class PoolBuilder:
    """Adds the two functions by which C code, and so Python, reaches a kernel.

    `run_task(pool, task)` needs the GIL and may set an exception. The low 32 bits of its result are the error
    word. `call_pair(address, first, second)` returns what a kernel's function of two integers does.
    """

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._run_range = self._build_run_range()
        self._check_signals = self._build_check_signals()
        self._poll = self._build_poll()
        self._drain = self._build_drain()
        self._start_workers = self._build_start_workers(self._build_worker())
        self._build_run_task(self._build_work(self._build_together()))
        code = Code(module, "call_pair", INT64, [INT64] * 3, CALLED_FROM_C)
        code.give(code.call_address(*code.args))

    def _function(self, name: str, arguments: int, *attributes: str) -> Code:
        return Code(self._module, name, VOID, [INT64] * arguments, *attributes)

    def _build_run_range(self) -> Code:
        """`(task, seat, begin, end)`. The first chunk may be counted from before the task's start.

        Only the walker reads the seat, which is an entry point's last argument.
        """
        code = self._function("run_range", 4, "internal", "noinline")
        task, seat, begin, end = TASK.at(code.args[0]), *code.args[1:]
        begin, params = (
            (begin < task["begin"]).pick(task["begin"], begin),
            task["params"] + seat * task["params_step"],
        )
        arguments = task["data"], task["layout"], params, task.field("error"), task["stream"], seat
        with ieee_mode(code):
            code.call_address(KERNEL.at(task["kernel"])["entry"], begin, end, *arguments, result=VOID)
        with code.when(task["stream"].differs(0)):
            code.b.fence("seq_cst")
            if code.is_x86:  # Stores that bypass the cache obey no other fence.
                code.call("llvm.x86.sse.sfence", result=VOID)
        code.give()
        return code

    def _now(self, code: Code) -> Word:
        """Return nanoseconds, with no need of the GIL. Windows' monotonic clock may tick only every 16 ms."""
        if sys.version_info < (3, 13):
            return code.call("_PyTime_GetPerfCounter")
        result = code.stack(INT64)
        code.call("PyTime_PerfCounterRaw", result, result=INT32)
        return result.load()

    def _build_check_signals(self) -> Code:
        """`(task)`, for its caller: if that is the main thread, it now and then runs the signal handlers."""
        code = self._function("check_signals", 1, "internal", "noinline")
        task = TASK.at(code.args[0])
        with code.when((task["next_check"] >= 0) & task["interrupted"].equals(0)):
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

    def _build_poll(self) -> Code:
        """`(error)`, which a kernel's long loop calls on any thread. It gives whether the task must stop."""
        code = Code(self._module, "poll", INT64, [INT64], "internal")
        task = TASK.at(code.args[0] - 8 * TASK.fields.index("error"))
        with code.when(_this_thread(code).equals(task["main"])):
            mode = read_mode(code)  # A handler may load a library that changes it.
            code.call(self._check_signals, task.address)
            write_mode(code, mode)
        code.give(task.field("interrupted").atomic_load())
        return code

    def _build_drain(self) -> Code:
        """`(pool, task, seat)`: works until no share has any work left."""
        code = self._function("drain", 3, "internal", "noinline")
        pool, task, own = POOL.at(code.args[0]), TASK.at(code.args[1]), code.args[2]
        kernel, mine = KERNEL.at(task["kernel"]), _seat(pool, own).field("share")
        unit, origin, shares = kernel["multiple"], task["origin"], task["shares"]
        least = kernel["chunk"] // unit
        most = _larger(kernel["burst"], 1) * least
        tried = code.variable(0)
        with code.loop() as loop:
            loop.leave_if(task.field("interrupted").atomic_load().differs(0))
            share = mine.atomic_load()
            first, stop = ends_of(share)
            with code.when(first < stop):
                size = _larger((stop - first) // 2, least).min(most)
                end = (stop - first - size <= least // 2).pick(stop, first + size)
                loop.repeat_if(~swapped(mine, share, share_of(end, stop)))
                last = (origin + end * unit).min(task["end"])
                code.call(self._run_range, task.address, own, origin + first * unit, last)
                with code.when(own.equals(0) & task["steals"].differs(0)):
                    code.call(self._check_signals, task.address)
                code.b.branch(loop.top)

            loop.leave_if((tried.get() + 1 >= shares) | (own.differs(0) & task["steals"].equals(0)))
            other = _seat(pool, (own + tried.get() + 1) % shares).field("share")
            share = other.atomic_load()
            first, stop = ends_of(share)
            tried.set((first < stop).pick(tried.get(), tried.get() + 1))
            loop.repeat_if(first >= stop)
            middle = (stop - first <= least).pick(first, (first + stop) // 2)
            with code.when(swapped(other, share, share_of(first, middle))):
                mine.atomic("xchg", share_of(middle, stop))
                tried.set(0)
        code.give()
        return code

    def _build_worker(self) -> Code:
        code = self._function("worker", 1, "internal", CALLED_FROM_C)
        seat = SEAT.at(code.args[0])
        pool = POOL.at(seat["pool"])
        idle_from, awake_until = code.variable(0), code.variable(0)

        def is_late() -> Word:
            return self._now(code) >= _larger(awake_until.get(), pool["run_at"] + _RUN_NANOSECONDS)

        with code.loop():
            # The task lives on its caller's stack, and the caller stays until this seat is idle again.
            seats.take_offer(seat, TASK.size, is_late)
            start = self._now(code)
            code.call(self._drain, pool.address, seat["task"], seat["index"])
            with code.when(seat.field("state").atomic("xchg", IDLE).equals(AWAITED)):
                seats.release(_seat(pool, 0))
            # Waking takes about as long as a small task. So in a run of calls with some Python between them,
            # it waits for the next. A longer gap may hold another library's work, which needs the core.
            end = self._now(code)
            is_in_run = start - _larger(idle_from.get(), pool["run_at"]) < _RUN_NANOSECONDS
            wait = ((end - start) * _MOST_WAIT_PER_WORK).min(_RUN_NANOSECONDS)
            awake_until.set(is_in_run.pick(end + wait, 0))
            idle_from.set(end)
        code.give()
        return code

    def _build_start_workers(self, worker: Code) -> Code:
        """Makes seats up to a count, unless another caller is doing so. Its caller holds the GIL."""
        code = self._function("start_workers", 2, "internal", "noinline")
        pool, wanted = POOL.at(code.args[0]), code.args[1]
        with code.when(pool.field("starting").atomic("xchg", 1).differs(0)):
            code.give()
        with code.loop() as loop:
            loop.leave_if(pool["full"].differs(0) | ((index := pool["started"]) >= wanted))
            seat = _seat(pool, index)
            seat["pool"], seat["index"], seat["lock"] = (
                pool.address,
                index,
                code.call("PyThread_allocate_lock"),
            )
            failed = code.variable(seat["lock"].equals(0))
            with code.when(~failed.get()):
                seats.acquire(seat)
                with code.when(index > 0):
                    # The result is a C long, which has 32 bits on Windows.
                    start = code.word(worker.function).address()
                    failed.set(
                        code.call("PyThread_start_new_thread", start, seat.address, result=INT32).equals(-1)
                    )
            pool["full"] = failed.get().cast("zext", INT64)
            pool.field("started").publish(failed.get().pick(index, index + 1))
        pool.field("starting").publish(0)
        code.give()
        return code

    def _build_together(self) -> Code:
        """`(pool, task, units)`, for the pool's owner: runs that many units from the task's origin."""
        code = self._function("together", 3, "internal", "noinline")
        pool, task, units = POOL.at(code.args[0]), TASK.at(code.args[1]), code.args[2]
        kernel, shares = KERNEL.at(task["kernel"]), task["shares"]
        # A worker hears of the task late, and the caller hears late that it is done.
        lead = (kernel["lead"] // kernel["multiple"]).min(units // 4)
        # With a chunk or so each, a look at another's share costs a worker more than it could save.
        task["steals"] = (units * kernel["multiple"] > shares * 2 * kernel["chunk"]).cast("zext", INT64)
        with code.counted_loop(0, shares) as index:
            seat = _seat(pool, index)
            first, stop = (lead + (units - lead) * k // shares for k in (index, index + 1))
            seat["share"], seat["task"] = share_of(index.equals(0).pick(0, first), stop), task.address
            for name in ("data", "layout", "params"):
                seat[name] = task[name]
        with code.counted_loop(1, shares) as index:
            seats.offer(_seat(pool, index))
        code.call(self._drain, pool.address, task.address, 0)
        with code.counted_loop(1, shares) as index:
            self._await(code, pool, task, _seat(pool, index))
        code.give()
        return code

    def _await(self, code: Code, pool: View, task: View, seat: View) -> None:
        """Returns once the seat's worker has left the task, or can no longer join it."""
        state, spins = seat.field("state"), code.variable(0)
        with code.loop() as loop:
            now = state.atomic_load()
            loop.leave_if(now < OFFERED)
            # Work that was on its way from one share to another when the caller looked.
            with code.when(seats.has_work(seat) & task["interrupted"].equals(0)):
                code.call(self._drain, pool.address, task.address, 0)
            with code.when(now.equals(OFFERED)):
                loop.leave_if(swapped(state, OFFERED, IDLE))
            seats.pause(code)
            spins.set(spins.get() + 1)
            loop.repeat_if(spins.get() < seats.SPINS)
            loop.repeat_if(~swapped(state, TAKEN, AWAITED))
            arguments = _seat(pool, 0)["lock"], _SIGNAL_NANOSECONDS // 1000, INT32(0)
            loop.leave_if(code.call("PyThread_acquire_lock_timed", *arguments, result=INT32).equals(1))
            with code.when(~swapped(state, AWAITED, TAKEN)):
                seats.acquire(_seat(pool, 0))
            code.call(self._check_signals, task.address)

    def _fail_for_fork(self, code: Code, task: View) -> None:
        with code.when(task["interrupted"].equals(0)):
            code.call("PyEval_RestoreThread", task["thread_state"], result=VOID)
            code.call(
                "PyErr_SetObject",
                object_address(code, "RuntimeError"),
                object_address(code, "forked"),
                result=VOID,
            )
            task["interrupted"], task["thread_state"] = 1, code.call("PyEval_SaveThread")

    def _build_work(self, together: Code) -> Code:
        """`(pool, task, threads)`, without the GIL."""
        code = self._function("work", 3, "internal", "noinline")
        pool, task, threads = POOL.at(code.args[0]), TASK.at(code.args[1]), code.variable(code.args[2])
        kernel, stop = KERNEL.at(task["kernel"]), task["end"]
        unit, done = kernel["multiple"], code.variable(task["begin"])
        with code.when(kernel["output_size"] > 0):
            # Counting from before the start puts every boundary on a cache line of the first output.
            output = task["data"].at(kernel["first_output"]).load()
            done.set(done.get() - output % LINE // kernel["output_size"])
        # A loop's cost is only a guess, so a chunk of it is timed if more threads might be of use.
        timed = code.variable(kernel["has_loops"].differs(0) & (threads.get() < task["threads"]))
        with code.loop() as loop:
            loop.leave_if((done.get() >= stop) | task["interrupted"].differs(0))
            units = ((stop - done.get() + unit - 1) // unit).min(seats.MAX_UNITS - 1)
            shares = threads.get().min(pool.field("started").atomic_load()).min(units)
            with (
                code.when((shares > 1) & ~timed.get()),
                code.when(pool.field("owned").atomic("xchg", 1).equals(0)),
            ):
                task["origin"], task["shares"] = done.get(), shares
                code.call(together, pool.address, task.address, units)
                # Only a fork takes the pool from its owner, and the workers' chunks stay in the parent.
                with code.when(pool.field("owned").atomic("xchg", 0).equals(0)):
                    self._fail_for_fork(code, task)
                done.set(done.get() + units * unit)
                code.b.branch(loop.top)

            (start,) = code.either(timed.get(), lambda: [self._now(code).value], [INT64(0)])
            end = (done.get() + _larger(kernel["burst"], 1) * kernel["chunk"]).min(stop)
            code.call(self._run_range, task.address, 0, done.get(), end)
            loop.leave_if(end.equals(stop))
            with code.when(timed.get()):
                left = (self._now(code) - code.word(start)) * ((stop - end) // kernel["chunk"])
                threads.set(_larger(left // _NANOSECONDS_TO_WAKE, threads.get()).min(task["threads"]))
                timed.set(threads.get() < 2)
                with code.when(~timed.get() & (threads.get() > pool["started"])):
                    code.call("PyEval_RestoreThread", task["thread_state"], result=VOID)
                    code.call(self._start_workers, pool.address, threads.get())
                    task["thread_state"] = code.call("PyEval_SaveThread")
            done.set(end)
            code.call(self._check_signals, task.address)
        code.give()
        return code

    def _threads_for(self, code: Code, pool: View, grains: Word, limit: Word) -> Word:
        """Waking a worker pays for many grains. Less is shared if it is awake, or calls come in a run."""
        threads = code.variable((grains // GRAINS_TO_WAKE).min(limit))
        wanted = _larger(grains // _GRAINS_IF_AWAKE, grains.min(2)).min(limit)
        with code.when((wanted > 1) & (wanted > threads.get())):
            state = _seat(pool, wanted - 1).field("state").atomic_load()
            share = code.variable((pool["started"] >= wanted) & state.differs(PARKED))
            with code.when(~share.get()):
                now = self._now(code)
                missed = (now - pool["missed_at"] < _RUN_NANOSECONDS).pick(pool["missed"], 0)
                share.set(missed >= _MISSED_GRAINS_TO_WAKE)
                pool["missed"], pool["missed_at"] = (~share.get()).pick(missed + grains, 0), now
                pool["run_at"] = share.get().pick(now, pool["run_at"])
            threads.set(share.get().pick(wanted, threads.get()))
        return threads.get()

    def _build_run_task(self, work: Code) -> Code:
        code = Code(self._module, "run_task", INT64, [INT64] * 2, "noinline", CALLED_FROM_C)
        pool, task = POOL.at(code.args[0]), TASK.at(code.args[1])
        kernel, count = KERNEL.at(task["kernel"]), task["end"] - task["begin"]
        task["interrupted"], task["error"] = 0, 0
        with code.when(count <= kernel["keep_gil"]):
            code.call(self._run_range, task.address, 0, task["begin"], task["end"])
            code.give(task["error"])

        threads = self._threads_for(code, pool, count // kernel["grain"], task["threads"])
        with code.when((threads > 1) & (threads > pool["started"])):
            code.call(self._start_workers, pool.address, threads)
        is_main = _this_thread(code).equals(pool["main"])
        task["main"], task["next_check"] = is_main.pick(pool["main"], 0), is_main.pick(0, -1)
        task["error"], task["poll"] = CAN_POLL, code.word(self._poll.function)
        task["thread_state"] = code.call("PyEval_SaveThread")
        code.call(work, pool.address, task.address, _larger(threads, 1))
        code.call("PyEval_RestoreThread", task["thread_state"], result=VOID)
        code.give(task["error"])
        return code
