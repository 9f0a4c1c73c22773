"""Builds and loads the pool and the call path, once for the process."""

import ctypes
import os
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

from gompute_cpu import loader
from gompute_cpu.host import native_machine
from gompute_cpu.pool import POOL, STATE_BYTES, PoolBuilder
from gompute_cpu.shortcut import add_shortcut
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.runtime.backend import Shortcut

_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    # The functions on ctypes.pythonapi are shared with every other library, so theirs are left alone.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@dataclass(frozen=True)
class Runtime:
    pool: int
    run_task: Any
    method: _MethodDef
    owned: tuple[Any, ...]

    def shortcut(self, patterns: list[bytes]) -> Shortcut:
        create = _python_api(
            "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        function: Shortcut = create(ctypes.addressof(self.method), patterns, None)
        return function


def runtime() -> Runtime:
    with COMPILE_LOCK:
        return _load()


@cache
def _load() -> Runtime:
    state = ctypes.create_string_buffer(STATE_BYTES + 128)
    pool = -(-ctypes.addressof(state) // 128) * 128
    machine = native_machine()
    module = machine.new_module()
    add_shortcut(module, pool, PoolBuilder(module).run_task)
    names = [function.name for function in module.functions if function.name.startswith(("Py", "_Py"))]
    imports = {name: ctypes.cast(_python_api(name, None), ctypes.c_void_p).value or 0 for name in names}
    library = loader.link(
        machine.object_code(machine.optimise(module, None, level=1)), ["run_task", "shortcut"], imports
    )

    run_task = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library["run_task"])
    loaded = Runtime(
        pool, run_task, _MethodDef(b"shortcut", library["shortcut"], _METH_FASTCALL), (state, library)
    )
    # Workers sleep in this code until the process ends, so not even shutdown may free it.
    _python_api("Py_IncRef", None, ctypes.py_object)(loaded)

    def reset(main: int | None) -> None:
        ctypes.memset(pool, 0, STATE_BYTES)
        ctypes.c_uint64.from_address(pool + 8 * POOL.fields.index("main")).value = main or 0

    reset(threading.main_thread().ident)
    if hasattr(os, "register_at_fork"):
        # A child has none of the workers. It starts its own when it needs them.
        os.register_at_fork(after_in_child=lambda: reset(threading.get_ident()))
    return loaded
