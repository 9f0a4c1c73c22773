"""The native call path: a C function for Python that checks a call, packs its parameters and runs it.

It takes only calls like one that has already passed the checks in Python: C-contiguous ndarrays of
one shape with the same dtypes, and parameters of the same types. For all else it returns
NotImplemented before writing anything, and Python then runs the call or explains what is wrong.
"""

import ctypes

import numpy as np
from llvmlite import ir

from gompute_cpu import records
from gompute_cpu.records import KERNEL, OPERAND, PARAM, PATTERN, SLOT, TASK, Record, View
from gompute_py.codegen.emit import DOUBLE, FLOAT, INT32, INT64, VOID, Code, Word

# An ndarray's fields after its object header, which NumPy keeps fixed. `ndim` and `flags` are C ints.
_ARRAY = Record("data", "ndim", "shape", "strides", "base", "descriptor", "flags")
_C_CONTIGUOUS, _WRITEABLE, _WARN_ON_WRITE = 0x1, 0x400, -(1 << 31)
_NEW_FROM_DESCRIPTOR = 94  # its place in NumPy's C API
_HEADER = object.__basicsize__
_F32_MAX_BITS, _INFINITY_BITS = (
    np.array([np.finfo(np.float32).max, np.inf], np.float64).view(np.int64).tolist()
)


def _numpy_function(index: int) -> int:
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(np._core.multiarray._ARRAY_API, None)  # type: ignore[attr-defined]
    return int((ctypes.c_size_t * (index + 1)).from_address(table)[index])


def _type_of(value: Word) -> Word:
    return (value + (_HEADER - 8)).load()


def _fields(array: Word) -> View:
    return _ARRAY.at(array + _HEADER)


def _ndim(array: Word) -> Word:
    return _fields(array).field("ndim").load(INT32).cast("sext", INT64)


def _new_reference(code: Code, value: Word | int) -> Word:
    code.call("Py_IncRef", value, result=VOID)
    return code.word(value)


def add_shortcut(module: ir.Module, pool: int, run_task: Code) -> None:
    """Adds `shortcut`, a METH_FASTCALL function whose `self` is a list of packed patterns."""
    attempt = _Attempt(module, pool, run_task).code
    code = Code(module, "shortcut", INT64, [INT64] * 3)
    patterns, args, count = code.args
    with code.when(count.equals(4)), code.counted_loop(0, code.call("PyList_Size", patterns)) as index:
        pattern = code.call("PyBytes_AsString", code.call("PyList_GetItem", patterns, index))
        result = code.call(attempt, pattern, *(args.at(i).load() for i in range(4)))
        with code.when(result.differs(1)):
            code.give(result)
    code.give(_new_reference(code, id(NotImplemented)))


class _Attempt:
    """`attempt(pattern, inputs, out, params, allocate)`: the result, 0 on an exception, or 1 for no match."""

    def __init__(self, module: ir.Module, pool: int, run_task: Code) -> None:
        self.code = code = Code(module, "attempt", INT64, [INT64] * 5, "internal")
        pattern, inputs, out, params, allocate = code.args
        self._pattern = PATTERN.at(pattern)
        self._no_match = code.new_block()
        with code.b.goto_block(self._no_match):
            code.give(1)
        self._inputs, self._outputs = self._pattern["inputs"], self._pattern["outputs"]
        self._arrays = self._words(records.MAX_PATTERN_OPERANDS)
        allocate = allocate.equals(id(True))
        fresh = allocate & out.equals(id(None))

        given = self._collect(inputs, out, fresh)
        count = self._check_arrays(given)
        block = self._pack(self._read_params(params))
        result = code.variable(0)
        with code.when(fresh):
            result.set(self._allocate())
        with code.when(~fresh):
            self._check_overlap(count)
            result.set(_new_reference(code, allocate.pick(out, id(None))))
        task = self._task(count, block, fresh)
        code.call(run_task, pool, task)
        with code.when(TASK.at(task)["interrupted"].differs(0)):
            code.call("Py_DecRef", result.get(), result=VOID)
            code.give(0)
        code.give(result.get())

    def _words(self, count: int) -> Word:
        return self.code.stack(ir.ArrayType(INT64, count)).address()

    def _require(self, condition: Word) -> None:
        self.code.go_if(~condition, self._no_match)

    def _operand(self, index: Word) -> View:
        return OPERAND.at(self._pattern["dtypes"], index)

    def _collect(self, inputs: Word, out: Word, fresh: Word) -> Word:
        """Lists the operands that the caller gave, and returns their number."""
        code, arrays = self.code, self._arrays
        self._require(code.call("PyTuple_Size", inputs).equals(self._inputs))
        with code.counted_loop(0, self._inputs) as k:
            arrays.at(k).store(code.call("PyTuple_GetItem", inputs, k))
        with code.when(~fresh):
            several = self._pattern["returns_tuple"].equals(1)
            with code.when(several):
                self._require(_type_of(out).equals(id(tuple)))
                self._require(code.call("PyTuple_Size", out).equals(self._outputs))
                with code.counted_loop(0, self._outputs) as k:
                    arrays.at(self._inputs + k).store(code.call("PyTuple_GetItem", out, k))
            with code.when(~several):
                in_place = out.equals(id(None))
                self._require(~in_place | self._inputs.equals(1))
                arrays.at(self._inputs).store(in_place.pick(arrays.load(), out))
        return fresh.pick(self._inputs, self._inputs + self._outputs)

    def _check_arrays(self, given: Word) -> Word:
        """Returns the number of elements."""
        code, first = self.code, self._arrays.load()
        with code.counted_loop(0, given) as k:
            array = self._arrays.at(k).load()
            self._require(_type_of(array).equals(id(np.ndarray)))
            fields = _fields(array)
            flags = fields.field("flags").load(INT32).cast("sext", INT64)
            tested = (k < self._inputs).pick(_C_CONTIGUOUS, _C_CONTIGUOUS | _WRITEABLE | _WARN_ON_WRITE)
            self._require((flags & tested).equals(tested & ~_WARN_ON_WRITE))
            self._require(fields["descriptor"].equals(self._operand(k)["descriptor"]))
            self._require(_ndim(array).equals(_ndim(first)))
            with code.counted_loop(0, _ndim(first)) as axis:
                self._require(fields["shape"].at(axis).load().equals(_fields(first)["shape"].at(axis).load()))
        count = code.variable(1)
        with code.counted_loop(0, _ndim(first)) as axis:
            count.set(count.get() * _fields(first)["shape"].at(axis).load())
        return count.get()

    def _check_overlap(self, count: Word) -> None:
        def span(index: Word) -> tuple[Word, Word]:
            start = _fields(self._arrays.at(index).load())["data"]
            return start, start + count * self._operand(index)["itemsize"]

        code = self.code
        with code.counted_loop(self._inputs, self._inputs + self._outputs) as k, code.counted_loop(0, k) as j:
            (start, end), (other_start, other_end) = span(k), span(j)
            in_place = (j < self._inputs) & start.equals(other_start) & end.equals(other_end)
            self._require(in_place | (end <= other_start) | (other_end <= start))

    def _read_params(self, params: Word) -> Word:
        """Returns an array with each parameter's value: an i64, or the bits of an f64."""
        code, count = self.code, self._pattern["param_count"]
        values, overflow = self._words(records.MAX_PATTERN_PARAMS), code.stack(INT32)
        self._require(code.call("PyDict_Size", params).equals(count))
        with code.counted_loop(0, count) as index:
            param = PARAM.at(self._pattern["params"], index)
            value = code.call("PyDict_GetItem", params, param["name"])
            self._require(value.differs(0))
            self._require(_type_of(value).equals(param["type"]))
            with code.when(param["is_float"].equals(1)):
                values.at(index).store(code.call("PyFloat_AsDouble", value, result=DOUBLE))
            with code.when(param["is_float"].equals(0)):
                number = code.call("PyLong_AsLongLongAndOverflow", value, overflow)
                self._require(overflow.load(INT32).equals(0))
                values.at(index).store(number)
        return values

    def _pack(self, values: Word) -> Word:
        code, pattern = self.code, self._pattern
        block = self._words(records.MAX_PATTERN_BLOCK // 8)
        with code.counted_loop(0, pattern["block_size"], 8) as offset:
            (block + offset).store((pattern["block"] + offset).load())
        with code.counted_loop(0, pattern["slot_count"]) as index:
            slot = SLOT.at(pattern["slots"], index)
            value, kind = values.at(slot["param"]).load(), slot["kind"]
            is_float = PARAM.at(pattern["params"], slot["param"])["is_float"].equals(1)
            double = is_float.pick(value.cast("bitcast", DOUBLE), value.cast("sitofp", DOUBLE))
            below, above = value < slot["low"], value > slot["high"]
            self._require(kind.differs(records.INTEGER_SLOT) | ~(below | above))
            size = double.cast("bitcast", INT64) & (2**63 - 1)
            self._require(kind.differs(records.F32_SLOT) | (size <= _F32_MAX_BITS) | (size >= _INFINITY_BITS))
            exact = is_float | (
                (value <= 2**53) & (value >= -(2**53))
            )  # NumPy may round a larger one otherwise
            self._require(kind.differs(records.F32_SLOT) | exact)
            forms = {
                records.CLAMPED_SLOT: below.pick(slot["low"], value.min(slot["high"])),
                records.EXCESS_SLOT: below.pick(-1, above.cast("zext", INT64)),
                records.F32_SLOT: double.cast("fptrunc", FLOAT).cast("bitcast", INT32).cast("zext", INT64),
                records.F64_SLOT: double.cast("bitcast", INT64),
            }
            for form, bits in forms.items():
                value = kind.equals(form).pick(bits, value)
            for width in (1, 2, 4, 8):
                with code.when(slot["size"].equals(width)):
                    (block + slot["offset"]).store(value.cast("trunc", ir.IntType(8 * width)))
        return block

    def _allocate(self) -> Word:
        code, first = self.code, self._arrays.load()
        several = self._pattern["returns_tuple"].equals(1)
        result = code.variable(0)
        with code.when(several):
            result.set(code.call("PyTuple_New", self._outputs))
            with code.when(result.get().equals(0)):
                code.give(0)
        with code.counted_loop(0, self._outputs) as k:
            descriptor = _new_reference(code, self._operand(self._inputs + k)["descriptor"])
            shape = _ndim(first).cast("trunc", INT32), _fields(first)["shape"]
            create = code.word(_numpy_function(_NEW_FROM_DESCRIPTOR))
            array = code.call_address(
                create, id(np.ndarray), descriptor, *shape, 0, 0, code.word(INT32(0)), 0
            )
            with code.when(array.equals(0)):
                code.call("Py_DecRef", result.get(), result=VOID)
                code.give(0)
            self._arrays.at(self._inputs + k).store(array)
            with code.when(several):
                code.call("PyTuple_SetItem", result.get(), k, array, result=INT32)
            result.set(several.pick(result.get(), array))
        return result.get()

    def _task(self, count: Word, block: Word, fresh: Word) -> Word:
        code = self.code
        data, layout = (
            self._words(records.MAX_PATTERN_OPERANDS),
            self._words(2 + records.MAX_PATTERN_OPERANDS),
        )
        layout.store(1)
        layout.at(1).store(count)
        with code.counted_loop(0, self._inputs + self._outputs) as k:
            data.at(k).store(_fields(self._arrays.at(k).load())["data"])
            layout.at(k + 2).store(self._operand(k)["itemsize"])
        # An output that was just allocated, or just read as an input, is in the cache already.
        stream = code.variable(~fresh & (count >= KERNEL.at(self._pattern["kernel"])["stream_from"]))
        with code.when(stream.get()), code.counted_loop(0, self._inputs) as k:
            stream.set(stream.get() & data.at(k).load().differs(data.at(self._inputs).load()))
        task = TASK.at(self._words(len(TASK.fields)))
        task["kernel"], task["data"], task["layout"], task["params"] = (
            self._pattern["kernel"],
            data,
            layout,
            block,
        )
        task["begin"], task["end"], task["threads"] = 0, count, KERNEL.at(self._pattern["kernel"])["threads"]
        task["params_step"], task["stream"], task["error"] = 0, stream.get().cast("zext", INT64), 0
        return task.address
