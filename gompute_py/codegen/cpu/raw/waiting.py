"""Lets vectors of threads wait for each other, at barriers and at shuffles, or just take turns.

The body of such a kernel is one of LLVM's coroutines. LLVM works out what is live at each wait, and keeps it
in a frame. Each vector also has a record, whose first word says where it waits. The entry point starts some
vectors, and the scheduler resumes them until all have returned.

In a kernel with shuffles a vector has 32 lanes, and a thread's lane is its place in its group. So a group is
one vector, unless it spans several rows of the block.
"""

from itertools import count

from llvmlite import ir

from gompute_py.codegen.cpu.raw.lanes import bits_of, rarely
from gompute_py.codegen.emit import INT1, INT8, INT32, INT64, PTR, VOID, Code, IRValue, Variable, Word
from gompute_py.codegen.machine import LLVM_VERSION
from gompute_py.ir.layout import SHUFFLE_LANES
from gompute_py.ir.program import Fault

# A vector's state. Above these, an even number names a barrier, and an odd one a shuffle.
STOPPED, RETURNED, _READY = -1, 0, 1
# The words of a record. Only a kernel with shuffles has those from `ENDS_GROUP` on.
_STATE, _HANDLE, ENDS_GROUP, _PRESENT, _SHUFFLED = range(5)
_WORDS = ir.VectorType(INT32, SHUFFLE_LANES)
# A processor follows a few streams of addresses as well as it follows one, and each turn costs a call.
_ITERATIONS_PER_TURN = 4


class _Token(ir.Type):  # type: ignore[misc]
    """LLVM's token type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "token"


_NO_TOKEN = ir.Constant(_Token(), "none")


def record_bytes(shuffles: bool) -> int:
    return 8 * _SHUFFLED + 4 * SHUFFLE_LANES if shuffles else 8 * ENDS_GROUP


def report(error: Word, fault: Fault) -> None:
    error.store(error.code.word(INT32(int(fault))), align=4)


class Coroutine:
    """Makes a body a coroutine. Called with no frame, it only stores the size of one at `record`."""

    def __init__(self, frame: Word, record: Word, bits: Word) -> None:
        self._code = code = frame.code
        self._record, self._sites = record, count(1)
        code.function.attributes.discard("alwaysinline")
        set.add(code.function.attributes, "presplitcoroutine")  # llvmlite's own `add` does not know it.
        nothing, null = ir.Constant(code.function.ftype.return_type, None), ir.Constant(PTR, None)
        identity = code.call("llvm.coro.id", INT32(0), null, null, null, result=_NO_TOKEN.type)
        with rarely(frame.equals(0)):
            record.store(code.call("llvm.coro.size.i64"))
            code.b.ret(nothing)
        handle = code.call("llvm.coro.begin", identity, frame.pointer(), result=PTR)
        record.at(_HANDLE).store(handle)  # Unless this pointer escapes, LLVM drops the stores to the frame.
        self._exit = code.new_block()
        with code.b.goto_block(self._exit):
            code.call("llvm.coro.end", handle, INT1(0), _NO_TOKEN, result=VOID if LLVM_VERSION > 20 else INT1)
            code.b.ret(nothing)
        self._attending = code.variable(bits)  # the lanes that have missed no wait
        self._iterations = code.variable(0)

    def end(self, state: int) -> None:
        self._record.store(state)
        self._code.b.branch(self._exit)

    def _suspend(self, state: int) -> None:
        code = self._code
        self._record.store(state)
        outcome = code.call("llvm.coro.suspend", _NO_TOKEN, INT1(0), result=INT8)
        code.b.switch(outcome.value, self._exit).add_case(INT8(0), resumed := code.new_block())
        code.b.position_at_end(resumed)

    def _arrive(self, bits: Word) -> None:
        """Check that no lane comes to this wait after it has gone past another."""
        code = self._code
        with rarely((bits & ~self._attending.get()).differs(0)):
            report(code.args[1], Fault.PARTED)
            self.end(STOPPED)
        self._attending.set(bits)

    def take_turns(self) -> None:
        """Count an iteration, and now and then let the other vectors catch up."""
        with self._code.when(self._iterations.get().equals(_ITERATIONS_PER_TURN)):
            self._suspend(_READY)
            self._iterations.set(0)
        self._iterations.set(self._iterations.get() + 1)

    def barrier(self, mask: IRValue) -> None:
        bits = bits_of(self._code, mask)
        with self._code.when(bits.differs(0)):
            self._arrive(bits)
            self._suspend(2 * next(self._sites))

    def exchange(self, words: IRValue, mask: IRValue, is_alone: Word) -> list[IRValue]:
        """Return the words of the whole group, and the mask of its threads that take part.

        The words of idle lanes must be 0.
        """
        code, bits, ours = self._code, bits_of(self._code, mask), [words, mask]
        places = [(self._record.at(_SHUFFLED), words), (self._record.at(_PRESENT), mask)]

        def with_others() -> list[IRValue]:
            for place, value in places:
                place.store(code.word(value), align=1)
            self._suspend(2 * next(self._sites) + 1)
            return [place.load(value.type, align=1).value for place, value in places]

        def taking_part() -> list[IRValue]:
            self._arrive(bits)
            return code.either(~is_alone, with_others, ours)

        return code.either(bits.differs(0), taking_part, ours)


def add_scheduler(module: ir.Module, shuffles: bool) -> Code:
    """Add `i1 (first record, end of the records, error)`, which runs started vectors to their ends.

    It gives false at once if one of them stops, since the others might wait for what it would have written.
    """
    code = Code(module, "schedule", INT1, [INT64, INT64, PTR], "internal", "noinline")
    first, end, _ = code.args
    released = code.variable(_READY)  # the barrier that all have reached, if there is one
    with code.loop() as rounds:
        barrier, any_ready, any_shuffle = (code.variable(x) for x in (RETURNED, INT1(0), INT1(0)))
        with code.counted_loop(first, end, record_bytes(shuffles)) as record:
            with code.when(record.load().equals(_READY) | record.load().equals(released.get())):
                code.call("llvm.coro.resume", record.at(_HANDLE).load(PTR), result=VOID)
            state = record.load()
            with rarely(state.bit(0)):
                with code.when(state.equals(STOPPED)):
                    code.give(INT1(0))
                any_ready.set(any_ready.get() | state.equals(_READY))
                any_shuffle.set(any_shuffle.get() | state.differs(_READY))
            with code.when(~state.bit(0)):
                _join(barrier, state)
        released.set(_READY)
        rounds.repeat_if(any_ready.get())
        if shuffles:
            with code.when(any_shuffle.get()):
                _shuffle_groups(first, end)
                code.b.branch(rounds.top)
        rounds.leave_if(barrier.get().equals(RETURNED))
        released.set(barrier.get())
    code.give(INT1(1))
    return code


def _join(site: Variable, state: Word) -> None:
    """Note where a vector waits, which must be where the earlier ones do."""
    code = state.code
    with code.when(state.differs(site.get()) & state.differs(RETURNED)):
        with rarely(site.get().differs(RETURNED)):
            report(code.args[2], Fault.PARTED)
            code.give(INT1(0))
        site.set(state)


def _shuffle_groups(first: Word, end: Word) -> None:
    """Give each vector that waits at a shuffle the words of its whole group, and make it ready."""
    code, step = first.code, record_bytes(True)
    start, site, present = code.variable(first), code.variable(RETURNED), code.variable(INT32(0))
    words = code.variable(code.word(ir.Constant(_WORDS, None)))
    with code.counted_loop(first, end, step) as record:
        _join(site, record.load())
        with code.when(record.load().bit(0)):
            words.set(words.get() | record.at(_SHUFFLED).load(_WORDS, align=1))
            present.set(present.get() | record.at(_PRESENT).load(INT32))
        with code.when(record.at(ENDS_GROUP).load().differs(0)):
            with (
                code.counted_loop(start.get(), record + step, step) as member,
                code.when(member.load().bit(0)),
            ):
                member.at(_SHUFFLED).store(words.get(), align=1)
                member.at(_PRESENT).store(present.get())
                member.store(_READY)
            start.set(record + step)
            site.set(RETURNED)
            words.clear()
            present.clear()
