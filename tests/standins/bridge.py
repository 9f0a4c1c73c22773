"""Connects a loaded C library to the Python object that answers its calls."""

import ctypes

from . import libraries
from .cuda import CudaStandIn
from .hip import HipStandIn
from .standin import LOCK, StandIn

_Handler = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int, ctypes.POINTER(ctypes.c_int)
)
_CLASSES = {"cuda": CudaStandIn, "hip": HipStandIn}
# C keeps only a handler's address, so it has to be kept alive here.
_attached: dict[str, tuple[StandIn, object]] = {}


def create(vendor: str, settings: dict) -> StandIn:
    """A stand-in with `configure`'s settings, and the failures listed under "fail"."""
    standin = _CLASSES[vendor]()
    standin.configure(**{key: value for key, value in settings.items() if key != "fail"})
    for function_name, code in settings.get("fail", {}).items():
        standin.fail(function_name, code)
    return standin


def attach(vendor: str, settings: dict) -> StandIn:
    """The stand-in behind a vendor's loaded library, which the first call creates."""
    with LOCK:
        if vendor not in _attached:
            standin = create(vendor, settings)

            @_Handler
            def handler(name, arguments, count, status):
                status[0] = standin.call(name.decode(), arguments[:count])

            libraries.loaded(vendor).standin_attach(handler)
            _attached[vendor] = standin, handler
        return _attached[vendor][0]
