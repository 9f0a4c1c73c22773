"""Lets Ctrl-C stop a kernel's loops: each one counts its work, and now and then asks whether to go on.

The question goes through the entry point's `error` argument. The error word has 32 bits. If the 32 bits
after it are not zero, the next 64-bit word is the address of a function `i64 poll(error)`, which returns 0
if the kernel should go on. A caller that has no such function leaves those bits zero.
"""

from collections.abc import Callable

from llvmlite import ir

from gompute_py.codegen.emit import INT1, INT32, INT64, Code, IRValue, Word
from gompute_py.codegen.operations import Body
from gompute_py.codegen.scalar_body import Polls, filled
from gompute_py.ir.program import Block, Program

_OPERATIONS_PER_POLL = 1 << 17  # some tens of microseconds, which is a thousand times what a poll takes
_MIN_ITERATIONS_PER_POLL = 16


class Poller(Polls):
    """The counters of one body's loops. A body that is told to stop returns zeros, or does `stop`."""

    def __init__(self, code: Code, program: Program, stop: Callable[[], None] | None = None) -> None:
        self._code = code
        self._stop = stop or (lambda: code.b.ret(ir.Constant(code.function.ftype.return_type, None)))
        # A kernel whose only loops are the math library's short ones needs no polls.
        self._loops = program.graph.loops if program.interface.has_loops else {}
        self._spent = {header: code.variable(0) for header in self._loops}

    def end_iteration(self, header: Block, carried: list[IRValue]) -> list[IRValue]:
        """Emit the count and the poll that come before a loop's jump back to its header.

        Return the values that the next iteration takes in place of `carried`.
        """
        if header not in self._loops:
            return carried
        code, members, counter = self._code, self._loops[header], self._spent[header]
        operations = sum(len(block.nodes) + 1 + sum(map(_work_of, block.calls())) for block in members)
        operations += _OPERATIONS_PER_POLL * any(block.sweeps() for block in members)
        step = min(1 << operations.bit_length(), _OPERATIONS_PER_POLL // _MIN_ITERATIONS_PER_POLL)
        before = counter.get()
        spent = before + step
        inner = [self._spent[other] for other in self._loops if other in members and other is not header]
        for other in inner:
            spent += other.get()
            other.set(0)
        counter.set(spent)
        # The count of an innermost loop goes up evenly from 0, so LLVM drops the test if the loop is short.
        due = (before ^ spent) >= _OPERATIONS_PER_POLL if inner else (spent % _OPERATIONS_PER_POLL).equals(0)
        latch = code.b.block
        carried = code.either(due, lambda: self._poll(carried), carried)
        latch.terminator.set_weights([_OPERATIONS_PER_POLL // step, 1])
        return carried

    def end_call(self, finished: IRValue) -> None:
        """Emit the stop that follows that of a function, whose results are then of no use."""
        if finished is not None:
            with self._code.when(~self._code.word(finished)):
                self._stop()

    def _poll(self, carried: list[IRValue]) -> list[IRValue]:
        """Emit a poll, and return the carried values as they are after it.

        A call overwrites every vector register. Left to save them, LLVM puts some of its stores and loads on
        the loop's usual path, which costs Mandelbrot a fifth of its speed.
        """
        code = self._code
        slots = {
            k: code.stack(value.type) for k, value in enumerate(carried) if _takes_vector_register(value)
        }
        for k, slot in slots.items():
            _make_volatile(slot.store(code.word(carried[k])))
        with code.when(should_stop(code, code.args[1])):
            self._stop()
        return [
            _make_volatile(slots[k].load(value.type).value) if k in slots else value
            for k, value in enumerate(carried)
        ]


def _work_of(function: Program) -> int:
    """Return what a call counts for. A function's loops start their counts anew, and may never poll."""
    return _OPERATIONS_PER_POLL if function.interface.has_loops else function.interface.operations


def _takes_vector_register(value: IRValue) -> bool:
    """Return whether a value is a float or a vector. A mask is left out, since its form varies by target."""
    is_vector = isinstance(value.type, ir.VectorType)
    return bool(value.type.element != INT1) if is_vector else not isinstance(value.type, ir.IntType)


def _make_volatile(access: IRValue) -> IRValue:
    """Keep LLVM from removing a load or a store. llvmlite's builder has no option for this."""
    describe = access.descr

    def describe_as_volatile(buffer: list[str]) -> None:
        describe(parts := list[str]())
        buffer.append("".join(parts).replace(" ", " volatile ", 1))

    access.descr = describe_as_volatile
    return access


def polled_body(body: Body, program: Program) -> Code:
    """Return the function that runs a program for one element on the CPU."""
    return filled(body, program, polling=Poller)


def should_stop(code: Code, error: Word) -> Word:
    """Emit a call of `poll`, through a function that LLVM knows to leave the kernel's arrays alone.

    It has C's calling convention. With `preserve_all`, LLVM ends it with a `vzeroupper`, which clears the
    upper lanes of the registers that it has just restored.
    """
    attributes = "internal", "noinline", "cold", "inaccessiblememonly"
    ask = Code(code.module, "poll", INT1, [INT64], *attributes)
    (word,) = ask.args
    with ask.when((word + 4).load(INT32).equals(0)):
        ask.give(ask.word(INT1(0)))
    ask.give(ask.call_address(word.at(1).load(), word).differs(0))
    return code.call(ask, error.address())
