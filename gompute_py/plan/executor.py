"""The executor: an interpreter of plans, built as LLVM IR so that a wheel needs no C compiler.

It knows nothing of kernels, arrays' overlap or backends. All of that is in the plans.
"""

import operator
import sys
from collections.abc import Callable

from llvmlite import ir

from gompute_py.codegen.emit import CALLED_FROM_C, DOUBLE, INT32, INT64, VOID, Code, Operand, Word
from gompute_py.plan import instructions as frame
from gompute_py.plan import values as fields
from gompute_py.plan.instructions import HEAD_WORDS, MAX_C_ARGUMENTS, OPERAND_COUNTS, Opcode
from gompute_py.plan.linking import object_address

_FAILED, _DECLINED = 0, 1  # what a run gives in place of an object. The first comes with an exception.
_TYPE, _LENGTH = fields.HEADER_BYTES - 8, fields.HEADER_BYTES  # the offsets of an object's fields
_TUPLE_ITEMS = tuple.__basicsize__
_BYTES_DATA = bytes.__basicsize__ - 1
_PY_EQ = 2
_GET_NEW_REFERENCE = "PyList_GetItemRef" if sys.version_info >= (3, 13) else "PySequence_GetItem"

_ARITHMETIC: dict[Opcode, Callable[[Word, Word], Word]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.DIVIDE: operator.floordiv,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.LESS: lambda a, b: (a < b).cast("zext", INT64),
    Opcode.AT_MOST: lambda a, b: (a <= b).cast("zext", INT64),
    Opcode.EQUAL: lambda a, b: a.equals(b).cast("zext", INT64),
    Opcode.UNEQUAL: lambda a, b: a.differs(b).cast("zext", INT64),
}


def add_executor(module: ir.Module) -> None:
    """Add `replay` and `call`, the two functions by which Python enters the executor.

    `cache` describes them.
    """
    search = _add_search(module, _add_attempt(module, _Interpreter(module).code))
    code = Code(module, "replay", INT64, [INT64] * 3, CALLED_FROM_C)
    with code.when((result := code.call(search, *code.args[:2])).differs(_DECLINED)):
        code.give(result)
    code.give(_new_reference(object_address(code, "NotImplemented")))
    _add_call(module, search)


def _add_call(module: ir.Module, search: Code) -> None:
    code = Code(module, "call", INT64, [INT64] * 3, CALLED_FROM_C)
    owner, inputs, keywords = code.args
    none, name = object_address(code, "None"), object_address(code, "out")
    params, out = code.variable(keywords), code.variable(0)
    with code.when(keywords.differs(0)):
        out.set(code.call("PyDict_GetItem", keywords, name))
    with code.when(keywords.equals(0)):
        params.set(code.call("PyDict_New"))
    with code.when(out.get().differs(0)):
        params.set(code.call("PyDict_Copy", keywords))
    with code.when(params.get().equals(0)):
        code.give(_FAILED)
    with code.when(out.get().differs(0)):
        code.call("PyDict_DelItem", params.get(), name, result=INT32)

    arguments = code.stack(ir.ArrayType(INT64, 5)).address()
    given_out = out.get().differs(0).pick(out.get(), none)
    for k, argument in enumerate((owner, inputs, given_out, params.get(), none)):
        arguments.at(k).store(argument)
    result = code.variable(_FAILED)
    plans = code.call("PyObject_GetAttr", owner, object_address(code, "_plans"))
    with code.when(plans.differs(0)):
        result.set(code.call(search, plans, arguments.at(1)))
        code.call("Py_DecRef", plans, result=VOID)
    with code.when(result.get().equals(_DECLINED)):
        result.set(code.call("PyObject_VectorcallMethod", object_address(code, "_check"), arguments, 4, 0))
    with code.when(params.get().differs(keywords)):
        code.call("Py_DecRef", params.get(), result=VOID)
    code.give(result.get())


def _add_search(module: ir.Module, attempt: Code) -> Code:
    """Add `search(plans, arguments)`, which gives the outcome of the first plan that does not decline."""
    code = Code(module, "search", INT64, [INT64] * 2, "internal")
    plans, arguments = code.args
    index = code.variable(0)
    with code.loop() as loop:
        # Another thread may change the list while a plan runs, and may drop that plan.
        loop.leave_if(index.get() >= (plans + _LENGTH).load())
        plan = code.call(_GET_NEW_REFERENCE, plans, index.get())
        with code.when(plan.equals(0)):  # With no GIL, the list may even have shrunk just now.
            code.call("PyErr_Clear", result=VOID)
            code.give(_DECLINED)
        index.set(index.get() + 1)
        registers = code.call("PyLong_AsSsize_t", (plan + _TUPLE_ITEMS).load())
        result = code.variable(_DECLINED)
        with code.when(registers.at(frame.BUSY).atomic("xchg", 1).equals(0)):
            result.set(code.call(attempt, registers, arguments))
            registers.at(frame.BUSY).publish(0)
        code.call("Py_DecRef", plan, result=VOID)
        with code.when(result.get().differs(_DECLINED)):
            code.give(result.get())
    code.give(_DECLINED)
    return code


def _new_reference(value: Word) -> Word:
    value.code.call("Py_IncRef", value, result=VOID)
    return value


def _add_attempt(module: ir.Module, run: Code) -> Code:
    """Add `attempt(registers, arguments)`, which runs a plan and its exits, and releases what it made."""
    code = Code(module, "attempt", INT64, [INT64] * 2, "internal")
    registers, arguments = code.args
    for k, register in enumerate(frame.ARGUMENTS):
        registers.at(register).store(arguments.at(k).load())
    registers.at(frame.COMMITTED).store(0)
    registers.at(frame.OWNED_END).store(owned := registers.at(frame.OWNED).load())
    result, error = code.variable(_DECLINED), [code.stack(INT64) for _ in range(3)]

    def take(outcome: Word) -> None:
        """Set an exception aside, so that the exits can run. A check's refusal only declines the call."""
        with code.when(outcome.equals(_FAILED)):
            refusal = code.call("PyErr_ExceptionMatches", object_address(code, "refusals"), result=INT32)
            checking = registers.at(frame.COMMITTED).load().equals(0)
            with code.when((refusal.differs(0) & checking) | result.get().equals(_FAILED)):
                code.call("PyErr_Clear", result=VOID)
            with code.when(code.call("PyErr_Occurred").differs(0)):
                code.call("PyErr_Fetch", *error, result=VOID)
                with code.when(result.get().differs(_DECLINED)):
                    code.call("Py_DecRef", result.get(), result=VOID)
                result.set(_FAILED)

    outcome = code.call(run, registers, registers.at(frame.CODE).load())
    with code.when(outcome.differs(_FAILED) & outcome.differs(_DECLINED)):
        result.set(_new_reference(outcome))
        registers.at(frame.CHANGED).store(0)
    take(outcome)
    with code.loop() as exits:
        instruction = registers.at(frame.EXITS).load()
        exits.leave_if(instruction.equals(0))
        registers.at(frame.EXITS).store(instruction.at(2).load().load())
        take(code.call(run, registers, instruction.at(HEAD_WORDS)))
    with code.counted_loop(owned, registers.at(frame.OWNED_END).load(), 8) as reference:
        code.call("Py_DecRef", reference.load(), result=VOID)
    with code.when(result.get().equals(_FAILED)):
        code.call("PyErr_Restore", *(slot.load() for slot in error), result=VOID)
    code.give(result.get())
    return code


class _Interpreter:
    """Adds `run(registers, instruction)`, which gives a borrowed result, _FAILED or _DECLINED.

    Each opcode has a method of its name, which may return the word for the instruction's result.
    """

    def __init__(self, module: ir.Module) -> None:
        self.code = code = Code(module, "run", INT64, [INT64] * 2, "internal", "noinline")
        self._registers, start = code.args
        self._failed, self._declined = code.new_block(), code.new_block()
        for block, outcome in ((self._failed, _FAILED), (self._declined, _DECLINED)):
            with code.b.goto_block(block):
                code.give(outcome)
        self._scratch = code.stack(ir.ArrayType(INT64, frame.MAX_OPERANDS)).address()
        self._next = code.variable(start)
        with code.loop() as loop:
            self._at = self._next.get()
            self._next.set(self._at + self._at.at(1).load())
            switch = code.b.switch(self._at.load().value, self._declined)
            for opcode in Opcode:
                switch.add_case(INT64(int(opcode)), block := code.new_block())
                code.b.position_at_end(block)
                if opcode in OPERAND_COUNTS:
                    self._next.set(self._at.at(HEAD_WORDS + OPERAND_COUNTS[opcode]))
                if opcode in _ARITHMETIC:
                    result = _ARITHMETIC[opcode](self._operand(0), self._operand(1))
                else:
                    result = getattr(self, f"_{opcode.name.lower()}")()
                if result is not None:
                    self._results.store(result)
                if not code.b.block.is_terminated:
                    code.b.branch(loop.top)
        code.give(_DECLINED)

    @property
    def _results(self) -> Word:
        return self._at.at(2).load()

    def _operand(self, index: Operand) -> Word:
        return self._at.at(HEAD_WORDS).at(index).load().load()

    def _count_from(self, first: int) -> Word:
        return self._at.at(1).load() // 8 - (HEAD_WORDS + first)

    def _gather(self, first: int) -> Word:
        """Copy the operands from `first` on into the scratch array, and return their number."""
        with self.code.counted_loop(0, count := self._count_from(first)) as k:
            self._scratch.at(k).store(self._operand(k + first))
        return count

    def _require(self, condition: Word) -> None:
        self.code.go_if(~condition, self._declined)

    def _check_for_exception(self) -> None:
        self.code.go_if(self.code.call("PyErr_Occurred").differs(0), self._failed)

    def _own(self, reference: Word) -> Word:
        """Take a new reference, or the null that stands for an exception."""
        self.code.go_if(reference.equals(0), self._failed)
        end = self._registers.at(frame.OWNED_END)
        end.load().store(reference)
        end.store(end.load() + 8)
        return reference

    def _store_watched(self, place: Word, value: Word) -> None:
        with self.code.when(place.load().differs(value)):
            place.store(value)
            self._registers.at(frame.CHANGED).store(1)

    def _for_size(self, size: Word, body: Callable[[int], object], sizes: tuple[int, ...]) -> None:
        done = self.code.new_block()
        for each in sizes:
            with self.code.when(size.equals(each)):
                body(each)
                self.code.b.branch(done)
        self.code.b.branch(done)
        self.code.b.position_at_end(done)

    def _multiply(self) -> Word:
        b = self.code.b
        pair = b.smul_with_overflow(self._operand(0).value, self._operand(1).value)
        self._require(~self.code.word(b.extract_value(pair, 1)))
        return self.code.word(b.extract_value(pair, 0))

    def _within(self) -> Word:
        value, low, high = map(self._operand, range(3))
        return ((low <= value) & (value <= high)).cast("zext", INT64)

    def _select(self) -> Word:
        return self._operand(0).differs(0).pick(self._operand(1), self._operand(2))

    def _load(self) -> None:
        def load(size: int) -> None:
            self._results.store(self._operand(0).load(ir.IntType(8 * size), align=1).cast("sext", INT64))

        self._for_size(self._operand(1), load, (8, 4, 2, 1))

    def _store(self) -> None:
        def store(size: int) -> None:
            self._operand(0).store(self._operand(2).cast("trunc", ir.IntType(8 * size)), align=1)

        self._for_size(self._operand(1), store, (8, 4, 2, 1))

    def _watch(self) -> None:
        self._store_watched(self._results, self._operand(0))

    def _guard(self) -> None:
        self._require(self._operand(0).equals(self._operand(1)))

    def _guard_true(self) -> None:
        self._require(self._operand(0).differs(0))

    def _guard_type(self) -> None:
        self._require((self._operand(0) + _TYPE).load().equals(self._operand(1)))

    def _unpack_tuple(self) -> None:
        items, length = self._operand(0), self._operand(1)
        self._require((items + _LENGTH).load().equals(length))
        with self.code.counted_loop(0, length) as k:
            self._results.at(k).store((items + _TUPLE_ITEMS).at(k).load())

    def _unpack_dict(self) -> None:
        code, items, count = self.code, self._operand(0), self._count_from(1)
        self._require(code.call("PyDict_Size", items).equals(count))
        with code.counted_loop(0, count) as k:
            self._results.at(k).store(
                value := code.call("PyDict_GetItemWithError", items, self._operand(k + 1))
            )
            with code.when(value.equals(0)):
                self._check_for_exception()
                code.b.branch(self._declined)

    def _read_array(self) -> None:
        code, results = self.code, self._results
        array, wanted, rank = map(self._operand, range(3))
        self._require((array + fields.ARRAY_RANK).load(INT32).cast("sext", INT64).equals(rank))
        with code.when((dtype := (array + fields.ARRAY_DTYPE).load()).differs(wanted)):
            # An unpickled array, or one of the other byte order, has a dtype object of its own.
            equal = code.call("PyObject_RichCompareBool", dtype, wanted, INT32(_PY_EQ), result=INT32)
            self._check_for_exception()
            self._require(equal.equals(1))
        results.store((array + fields.ARRAY_DATA).load())
        self._store_watched(results.at(1), (array + fields.ARRAY_FLAGS).load(INT32).cast("sext", INT64))
        shape, strides = (array + fields.ARRAY_SHAPE).load(), (array + fields.ARRAY_STRIDES).load()
        with code.counted_loop(0, rank) as axis:
            self._store_watched(results.at(axis + 2), shape.at(axis).load())
            self._store_watched(results.at(axis + rank + 2), strides.at(axis).load())

    def _read_integer(self) -> None:
        code, unsigned = self.code, self._operand(1).differs(0)
        for name, applies in (("PyLong_AsUnsignedLongLong", unsigned), ("PyLong_AsLongLong", ~unsigned)):
            with code.when(applies):
                self._results.store(code.call(name, self._operand(0)))
        with code.when(self._results.load().equals(-1)):
            self._check_for_exception()

    def _read_float(self) -> None:
        code = self.code
        number = code.call("PyFloat_AsDouble", self._operand(0), result=DOUBLE)
        with code.when(code.word(code.b.fcmp_ordered("==", number.value, DOUBLE(-1)))):
            self._check_for_exception()

        def convert(size: int) -> None:
            status = code.call(f"PyFloat_Pack{size}", number, self._scratch, INT32(1), result=INT32)
            code.go_if(status.differs(0), self._failed)
            self._results.store(self._scratch.load(ir.IntType(8 * size)).cast("sext", INT64))

        self._results.store(number)
        self._for_size(self._operand(1), convert, (4, 2))

    def _attribute(self) -> Word:
        return self._own(self.code.call("PyObject_GetAttr", self._operand(0), self._operand(1)))

    def _new_integer(self) -> Word:
        return self._own(self.code.call("PyLong_FromLongLong", self._operand(0)))

    def _new_tuple(self) -> Word:
        items = self._own(self.code.call("PyTuple_New", count := self._count_from(0)))
        with self.code.counted_loop(0, count) as k:
            (items + _TUPLE_ITEMS).at(k).store(_new_reference(self._operand(k)))
        return items

    def _new_array(self) -> Word:
        code, rank = self.code, self._gather(2).cast("trunc", INT32)
        dtype, fortran = _new_reference(self._operand(0)), self._operand(1).cast("trunc", INT32)
        arguments = object_address(code, "ndarray"), dtype, rank, self._scratch, 0, 0, fortran, 0
        return self._own(code.call("PyArray_NewFromDescr", *arguments))

    def _allocate(self) -> Word:
        return self._own(self.code.call("PyBytes_FromStringAndSize", 0, self._operand(0))) + _BYTES_DATA

    def _new_scalar(self) -> Word:
        return self._own(self.code.call("PyArray_Scalar", self._operand(0), self._operand(1), 0))

    def _call(self) -> Word:
        return self._own(
            self.code.call("PyObject_Vectorcall", self._operand(0), self._scratch, self._gather(1), 0)
        )

    def _call_c(self) -> Word:
        """Every C calling convention that we support lets a callee ignore arguments past its own."""
        code, releases = self.code, self._operand(1).equals(0)
        self._gather(2)
        (state,) = code.either(releases, lambda: [code.call("PyEval_SaveThread").value], [INT64(0)])
        arguments = (self._scratch.at(k).load() for k in range(MAX_C_ARGUMENTS))
        result = code.call_address(self._operand(0), *arguments, is_c=True)
        with code.when(releases):
            code.call("PyEval_RestoreThread", state, result=VOID)
        self._check_for_exception()
        return result

    def _when(self) -> None:
        with self.code.when(self._operand(0).differs(0)):
            self._next.set(self._at.at(HEAD_WORDS + 1))

    def _on_exit(self) -> Word:
        """The exits form a list, in which each instruction's result is the one that ran before it."""
        exits = self._registers.at(frame.EXITS)
        earlier = exits.load()
        exits.store(self._at)
        return earlier

    def _commit(self) -> None:
        self._registers.at(frame.COMMITTED).store(1)

    def _return(self) -> None:
        self.code.give(self._operand(0))
