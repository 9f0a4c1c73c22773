"""NVIDIA's driver library through ctypes. Every function used here is in CUDA 12.4."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from gompute_py.core.errors import BackendUnavailableError, DriverError, driver_error
from gompute_py.core.targets import Backend

STUB_LIBRARY, NO_DEVICE, NOT_FOUND = 34, 100, 500

_UPDATE = "Update the NVIDIA driver"
_RESTART = "The context is now unusable: restart the process"
_ADVICE = {
    3: "CUDA does not survive fork: start child processes with 'spawn'",
    35: _UPDATE,
    46: "The GPU is busy or in exclusive mode: free it, or choose another device",
    209: "The code is for another kind of GPU: compile it for this one",
    222: f"The driver is too old for this PTX version. {_UPDATE}",
    700: _RESTART,
    716: _RESTART,
    719: _RESTART,
    803: "The driver's library and its kernel module differ in version: reboot, or reinstall the driver",
    804: "A forward-compatibility libcuda is in use on a GPU that lacks support for it: remove cuda-compat",
}

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadDataEx": (POINTER(c_void_p), c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncGetAttribute": (POINTER(c_int), c_int, c_void_p),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
}


class Library:
    def __init__(self) -> None:
        name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        try:
            library = ctypes.CDLL(name)
        except OSError as error:
            raise BackendUnavailableError(f"no NVIDIA driver ({error})") from None
        self._functions = {name: getattr(library, name) for name in _SIGNATURES if hasattr(library, name)}
        for name, function in self._functions.items():
            function.argtypes = _SIGNATURES[name]

    def status(self, name: str, *args: Any) -> int:
        return int(self._functions[name](*args)) if name in self._functions else NOT_FOUND

    def call(self, name: str, *args: Any) -> None:
        if code := self.status(name, *args):
            raise self.error(name, code)

    def query(self, name: str, *args: Any) -> int:
        """Calls a function that writes its result through its first argument."""
        result = _SIGNATURES[name][0]._type_()
        self.call(name, result, *args)
        return int(result.value or 0)

    def error(self, function: str, code: int, detail: str = "") -> DriverError:
        text = c_char_p()
        self.status("cuGetErrorName", code, text)
        name = (text.value or b"an unknown error").decode()
        advice = _ADVICE.get(code, "Check the driver with nvidia-smi")
        return driver_error(Backend.CUDA, function, code, name, detail, advice)
