"""CPython's and NumPy's objects, as the native code sees them."""

import ctypes
from collections.abc import Callable

import numpy as np

from gompute_cpu.records import Record, View
from gompute_py.codegen.emit import INT32, INT64, VOID, Code, Word

# An ndarray's fields after its object header, which NumPy keeps fixed. `ndim` and `flags` are C ints.
_ARRAY = Record("data", "ndim", "shape", "strides", "base", "descriptor", "flags")
C_CONTIGUOUS, WRITEABLE, WARN_ON_WRITE = 0x1, 0x400, -(1 << 31)
_NUMPY_FUNCTIONS = {"PyArray_Scalar": 60, "PyArray_NewFromDescr": 94}  # their places in NumPy's C API
_HEADER = object.__basicsize__


def call_numpy(code: Code, name: str, *args: Word | int) -> Word:
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core.multiarray._ARRAY_API  # type: ignore[attr-defined]
    table = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    address = ctypes.c_size_t.from_address(table + 8 * _NUMPY_FUNCTIONS[name]).value
    return code.call_address(code.word(address), *args)


def type_of(value: Word) -> Word:
    return (value + (_HEADER - 8)).load()


def fields_of(array: Word) -> View:
    return _ARRAY.at(array + _HEADER)


def int_field(array: Word, name: str) -> Word:
    return fields_of(array).field(name).load(INT32).cast("sext", INT64)


def new_reference(code: Code, value: Word | int) -> Word:
    code.call("Py_IncRef", value, result=VOID)
    return code.word(value)


def one_or_tuple(code: Code, several: Word, count: Word, make: Callable[[Word], Word]) -> Word:
    """A new object from `make`, or a tuple of `count` of them. It is 0, with an exception set, on failure."""
    result = code.variable(0)
    with code.when(several):
        result.set(code.call("PyTuple_New", count))
    with code.counted_loop(0, count) as k, code.when(~several | result.get().differs(0)):
        item = make(k)
        with code.when(several & item.differs(0)):
            code.call("PyTuple_SetItem", result.get(), k, item, result=INT32)
        with code.when(item.equals(0)):
            code.call("Py_DecRef", result.get(), result=VOID)
        result.set((several & item.differs(0)).pick(result.get(), item))
    return result.get()
