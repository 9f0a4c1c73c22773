"""Looks for the ROCm runtime and for an AMD GPU, without importing hip-python."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from gompute_py.core.errors import BackendUnavailableError

_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_AMD_GRAPHICS = "0x1002"  # the PCI vendor of its GPUs. The parts of its processors have another.
_GPU_CLASSES = ("0x03", "0x12")  # a display controller, and an accelerator such as the MI300


def runtime_path() -> str:
    """Return the path of the runtime library that hip-python would open."""
    return os.fsdecode(import_module("rocm.bindings.util.paths").get_library_path("amdhip64"))


def refuse_without_runtime() -> None:
    """Raise BackendUnavailableError if the runtime library that hip-python would use cannot be opened.

    This saves importing hip-python on a machine without ROCm, which takes as long as importing NumPy.
    """
    if "hip" in sys.modules or "rocm.bindings.hip" in sys.modules or find_spec("hip") is None:
        return
    try:
        path = runtime_path()
    except Exception:  # another release of hip-python may search differently, and will report for itself
        return
    try:
        ctypes.CDLL(path)
    except OSError as error:
        raise BackendUnavailableError(f"no ROCm runtime ({error})") from None


def explain_missing_binding(error: ImportError) -> str:
    """Return why HIP is unavailable without hip-python. Advise installing it only where that would help."""
    if not _binding_exists_here():
        return "AMD GPUs are supported only on Linux x86-64, with a Python that has the GIL"
    if not (_has_card(_PCI_DEVICES) or _runtime_finds_gpu()):
        return "this machine has no AMD GPU"
    missing = error.name == "hip" and isinstance(error, ModuleNotFoundError)
    cause = "is not installed" if missing else f"cannot be imported ({error})"
    return f'hip-python {cause}. An AMD GPU needs ROCm and that package: pip install "hip-python>=10.0"'


def gpu_without_binding() -> bool:
    """Return whether hip-python is missing on a machine whose ROCm runtime finds a device.

    A card alone does not count, since many laptops have one that nobody means to compute on.
    """
    return _binding_exists_here() and _runtime_finds_gpu() and not _has_binding()


def _binding_exists_here() -> bool:
    """Return whether hip-python is published for this platform."""
    is_free_threaded = "t" in getattr(sys, "abiflags", "")
    return sys.platform == "linux" and platform.machine() == "x86_64" and not is_free_threaded


@cache
def _has_card(devices: Path) -> bool:
    """Return whether Linux lists an AMD GPU among the PCI devices, as it does with no driver and no ROCm."""
    with suppress(OSError):
        return any(map(_is_amd_gpu, devices.iterdir()))
    return False


def _is_amd_gpu(device: Path) -> bool:
    with suppress(OSError):
        is_amds = (device / "vendor").read_text().strip() == _AMD_GRAPHICS
        return is_amds and (device / "class").read_text().startswith(_GPU_CLASSES)
    return False


def _runtime_finds_gpu() -> bool:
    """Ask the ROCm runtime, which also finds a card that the PCI list hides, as it does under WSL."""
    rocm = os.path.join(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib")
    for name in (*_NAMES, *(os.path.join(rocm, name) for name in _NAMES)):
        with suppress(OSError, AttributeError):
            runtime, count = ctypes.CDLL(name), ctypes.c_int()
            status = runtime.hipInit(0) or runtime.hipGetDeviceCount(ctypes.byref(count))
            return bool(status == 0 and count.value > 0)
    return False


def _has_binding() -> bool:
    with suppress(ImportError):
        return hasattr(import_module("hip"), "hip")
    return False
