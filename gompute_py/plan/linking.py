"""Links machine code into this process, with the Python objects and functions that it names."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numpy._core.multiarray import _ARRAY_API

from gompute_py.artifacts import cache as kernel_cache
from gompute_py.codegen.cpu.host import native_machine
from gompute_py.codegen.emit import DOUBLE, FLOAT, INT64, Code, Word
from gompute_py.core.errors import DriverError
from gompute_py.core.host import IS_WINDOWS
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.targets import Backend
from gompute_py.plan.elf import ObjectFile
from gompute_py.plan.pages import CodePages

_PREFIX = "gompute_import_"
_NUMPY_FUNCTIONS = {"PyArray_Scalar": 60, "PyArray_NewFromDescr": 94}  # their places in NumPy's C API
# The C functions that LLVM calls of its own accord, each with the type of its result and its three arguments.
_LIBRARY_CALLS = {"memcpy": INT64, "memmove": INT64, "memset": INT64, "fma": DOUBLE, "fmaf": FLOAT}
_WINDOWS_PREFIX = "ucrtbase."


class Library:
    """Code that stays loaded while this object is held. `library[name]` is the address of a function."""

    def __init__(self, code: bytes, objects: Mapping[str, object] | None = None) -> None:
        """Load an object file. `objects` are those that it names through `object_address`."""
        self._objects = objects or {}
        try:
            file = ObjectFile(code)
            imports = {name: _address_of(name, self._objects) for name in file.imports}
            self._pages, self._offsets = CodePages(file.size), file.exports
            image = bytes(file.relocate(self._pages.address, imports))
            ctypes.memmove(self._pages.address, image, len(image))
            self._pages.make_executable()
        except (OSError, ValueError, LookupError, AttributeError, struct.error) as error:
            raise _link_failure(error) from None

    def __getitem__(self, name: str) -> int:
        if name not in self._offsets:
            raise _link_failure(f"it has no function {name}")
        return self._pages.address + self._offsets[name]


def _link_failure(cause: object) -> DriverError:
    return DriverError(f"the CPU code cannot be loaded: {cause}", Backend.CPU, 1, "link failure")


def object_address(code: Code, name: str) -> Word:
    """Return the address of one of `load_runtime`'s objects. Cached code cannot hold it as a constant."""
    symbol = code.module.globals.get(_PREFIX + name) or ir.GlobalVariable(code.module, INT64, _PREFIX + name)
    return code.word(code.b.ptrtoint(symbol, INT64))


def load_runtime(
    title: str,
    build: Callable[[Any], object],
    exports: Sequence[str],
    objects: Mapping[str, object],
    level: int,
) -> list[int]:
    """Return the addresses of functions of our runtime. `build` adds them to a module if none is cached.

    The code may call CPython's and NumPy's C functions by name. It stays loaded until the process ends.
    """
    machine = native_machine()
    key = f"cpu {title}", repr(machine)
    if found := kernel_cache.load(key, str):
        code = found[1]
    else:
        build(module := machine.new_module())
        code = machine.quick_object_code(module, level)
        kernel_cache.store(key, f"the CPU's {title}, for {machine.cpu}", title, code)
    keep_forever(library := Library(code, objects))
    return [library[name] for name in exports]


def keep_forever(value: object) -> None:
    """Keep an object past interpreter shutdown, when worker threads may still be asleep in our code."""
    python_function("Py_IncRef", None, ctypes.py_object)(value)


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    # The functions on ctypes.pythonapi are shared with every other library, so theirs are left alone.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


open_capsule = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def _address_of(symbol: str, objects: Mapping[str, object]) -> int:
    if symbol.startswith(_PREFIX):
        return id(objects[symbol.removeprefix(_PREFIX)])
    if symbol in _NUMPY_FUNCTIONS:
        table = open_capsule(_ARRAY_API, None)
        return ctypes.c_size_t.from_address(table + 8 * _NUMPY_FUNCTIONS[symbol]).value
    if IS_WINDOWS and symbol in _LIBRARY_CALLS:
        with COMPILE_LOCK:
            return _load_adapters()[symbol]
    if IS_WINDOWS and symbol == "sched_yield":
        function = ctypes.CDLL("kernel32")["SwitchToThread"]
    elif symbol.startswith(_WINDOWS_PREFIX):
        function = ctypes.CDLL("ucrtbase")[symbol.removeprefix(_WINDOWS_PREFIX)]
    else:  # Except on Windows, this looks in every library of the process, and so finds the C library too.
        function = ctypes.pythonapi[symbol]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _load_adapters() -> dict[str, int]:
    """Return functions that take System V's calling convention, and pass each call to Windows' C library."""

    def build(module: ir.Module) -> None:
        for name, kind in _LIBRARY_CALLS.items():
            code = Code(module, name, kind, [kind] * 3)
            code.give(code.call(_WINDOWS_PREFIX + name, *code.args, result=kind))

    names = list(_LIBRARY_CALLS)
    return dict(zip(names, load_runtime("C library adapters", build, names, {}, level=1), strict=True))
