"""Memory that holds machine code. It is never writable and executable at once, which macOS forbids."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

from gompute_py.core.host import AARCH64, processor_family


@cache
def _system_function(library: str | None, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Return a function of a library. With None, look in all that the process has loaded."""
    prototype = ctypes.CFUNCTYPE(result, *arguments, use_errno=True, use_last_error=True)
    return prototype((name, ctypes.CDLL(library) if library else ctypes.pythonapi))


if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _READ_WRITE, _READ_EXECUTE = 0x3000, 0x04, 0x20
    _THIS_PROCESS = -1

    class CodePages:
        """Writable pages at `address`, which are freed with this object. A refusal raises OSError."""

        address = 0
        _RELEASE = 0x8000  # A global may be gone when `__del__` runs.

        def __init__(self, size: int) -> None:
            allocate = _system_function(
                "kernel32", "VirtualAlloc", c_size_t, *[c_size_t] * 2, *[c_uint32] * 2
            )
            self._free = _system_function("kernel32", "VirtualFree", c_int, c_size_t, c_size_t, c_uint32)
            self._size, self.address = size, allocate(0, size, _COMMIT_AND_RESERVE, _READ_WRITE)
            if not self.address:
                raise ctypes.WinError(ctypes.get_last_error())

        def make_executable(self) -> None:
            protect = _system_function(
                "kernel32", "VirtualProtect", c_int, *[c_size_t] * 2, c_uint32, c_void_p
            )
            if not protect(self.address, self._size, _READ_EXECUTE, ctypes.byref(c_uint32())):
                raise ctypes.WinError(ctypes.get_last_error())
            flush = _system_function("kernel32", "FlushInstructionCache", c_int, c_void_p, *[c_size_t] * 2)
            flush(_THIS_PROCESS, self.address, self._size)

        def __del__(self) -> None:
            if self.address:
                self._free(self.address, 0, self._RELEASE)

else:

    class CodePages:
        """Writable pages at `address`, which are freed with this object. A refusal raises OSError."""

        def __init__(self, size: int) -> None:
            self._size, self._mapping = size, mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

        def make_executable(self) -> None:
            protect = _system_function(None, "mprotect", c_int, c_void_p, c_size_t, c_int)
            if protect(self.address, self._size, mmap.PROT_READ | mmap.PROT_EXEC):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            # An Arm processor's instruction cache does not see stores.
            if sys.platform == "darwin":
                flush = _system_function(None, "sys_icache_invalidate", None, c_void_p, c_size_t)
                flush(self.address, self._size)
            elif processor_family() == AARCH64:
                flush = _system_function("libgcc_s.so.1", "__clear_cache", None, c_void_p, c_void_p)
                flush(self.address, self.address + self._size)
