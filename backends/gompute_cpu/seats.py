"""A thread's seat in the pool: how it is offered a task, and how its share of the work is taken.

A cache line takes hundreds of nanoseconds to cross between distant cores, which is as long as a small
task runs. So all that a caller and a worker say to each other is in the first line of the worker's seat.
"""

from collections.abc import Callable

from gompute_cpu.records import Record, View
from gompute_py.codegen.cpu.staging import prefetch
from gompute_py.codegen.emit import INT32, VOID, Code, Operand, Word
from gompute_py.ir.layout import LINE

# Padded to two cache lines, which processors fetch in pairs. Seat 0 is the caller's.
SEAT = Record("state", "share", "task", "data", "layout", "params", "lock", "pool", "index", size=128)

# The caller makes an offer, and may withdraw it until the worker has taken it. A PARKED worker waits on
# its seat's lock, and the caller waits for an AWAITED one on the lock of seat 0. Whoever ends either of
# those states releases the lock.
IDLE, PARKED, OFFERED, TAKEN, AWAITED = range(5)

# A share is a range of units in one word, so that its two ends change together.
MAX_UNITS = 1 << 31

SPINS = 2048  # tens of microseconds: long enough to catch the next call of a tight loop


def swapped(address: Word, expected: Operand, new: Operand) -> Word:
    """Stores `new` if the word holds what is expected, and gives whether it did."""
    code = address.code
    pair = code.b.cmpxchg(address.pointer(), code.word(expected).value, code.word(new).value, "seq_cst")
    return code.word(code.b.extract_value(pair, 1))


def pause(code: Code) -> None:
    if code.is_x86:
        code.call("llvm.x86.sse2.pause", result=VOID)
    else:  # Most Arm cores take `yield` for no instruction at all. This one waits some nanoseconds.
        code.call("llvm.aarch64.isb", INT32(15), result=VOID)


def acquire(seat: View) -> None:
    seat.address.code.call("PyThread_acquire_lock", seat["lock"], INT32(1), result=INT32)


def release(seat: View) -> None:
    seat.address.code.call("PyThread_release_lock", seat["lock"], result=VOID)


def share_of(first: Word, stop: Word) -> Word:
    return stop * MAX_UNITS + first


def ends_of(share: Word) -> tuple[Word, Word]:
    return share % MAX_UNITS, share // MAX_UNITS


def has_work(seat: View) -> Word:
    first, stop = ends_of(seat.field("share").atomic_load())
    return first < stop


def offer(seat: View) -> None:
    with seat.address.code.when(seat.field("state").atomic("xchg", OFFERED).equals(PARKED)):
        release(seat)


def take_offer(seat: View, task_bytes: int, is_late: Callable[[], Word]) -> None:
    """Spins, and then sleeps, until the worker has taken one. It spins on for as long as it is not late."""
    code, state = seat.address.code, seat.field("state")
    spins = code.variable(0)
    with code.loop() as loop:
        with code.when(state.atomic_load().equals(OFFERED)):
            # These lines cross together, where the kernel would ask for them one by one.
            for offset in range(0, task_bytes + LINE, LINE):
                prefetch(code.word(seat["task"].pointer()) + offset)
            for name in ("data", "layout", "params"):
                prefetch(code.word(seat[name].pointer()))
            loop.leave_if(swapped(state, OFFERED, TAKEN))
        pause(code)
        spins.set(spins.get() + 1)
        with code.when(spins.get() >= SPINS):
            is_done = is_late()
            with code.when(~is_done):  # Another library's thread may be waiting for this core.
                code.call("sched_yield", result=INT32)
            with code.when(is_done), code.when(swapped(state, IDLE, PARKED)):
                acquire(seat)
            spins.set(0)
