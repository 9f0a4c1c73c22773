"""The HIP runtime through hip-python, whose calls return a status and then their results."""

import ctypes
import os
import re
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from gompute_hip.presence import explain_missing_binding, refuse_without_runtime, runtime_path
from gompute_py.core.errors import BackendUnavailableError, BrokenBuildError, DriverError, driver_error
from gompute_py.core.targets import Backend
from gompute_py.device.driver import NOT_FOUND, Command

NO_DEVICE, INVALID_DEVICE, _UNKNOWN = 100, 101, 999

_WRONG_IMAGE = "The runtime rejects the code object: update ROCm"
_RESTART = "The device is now unusable: restart the process"
_ADVICE = {
    3: "HIP does not survive fork: start child processes with 'spawn'",
    35: "The amdgpu driver is older than the ROCm runtime: update it",
    200: _WRONG_IMAGE,
    209: _WRONG_IMAGE,
    700: _RESTART,
    719: _RESTART,
}

# The driver builds the other three commands out of these.
COMMANDS = {
    Command.ALLOCATE: "hipMalloc",
    Command.FREE: "hipFree",
    Command.ALLOCATE_PINNED: "hipHostMalloc",
    Command.FREE_PINNED: "hipHostFree",
    Command.UPLOAD_LATER: "hipMemcpyHtoDAsync",
    Command.DOWNLOAD_LATER: "hipMemcpyDtoHAsync",
    Command.COPY_LATER: "hipMemcpyDtoDAsync",
    Command.FILL_LATER: "hipMemsetD32Async",
    Command.LAUNCH: "hipModuleLaunchKernel",
    Command.SYNCHRONIZE_DEVICE: "hipDeviceSynchronize",
    Command.CREATE_STREAM: "hipStreamCreateWithFlags",
    Command.DESTROY_STREAM: "hipStreamDestroy",
    Command.QUERY_STREAM: "hipStreamQuery",
    Command.SYNCHRONIZE_STREAM: "hipStreamSynchronize",
    Command.WAIT_FOR_EVENT: "hipStreamWaitEvent",
    Command.CREATE_EVENT: "hipEventCreateWithFlags",
    Command.DESTROY_EVENT: "hipEventDestroy",
    Command.RECORD_EVENT: "hipEventRecord",
    Command.SYNCHRONIZE_EVENT: "hipEventSynchronize",
    Command.MILLISECONDS: "hipEventElapsedTime",
    Command.BEGIN_CAPTURE: "hipStreamBeginCapture",
    Command.END_CAPTURE: "hipStreamEndCapture",
    Command.IS_CAPTURING: "hipStreamIsCapturing",
    Command.INSTANTIATE: "hipGraphInstantiateWithFlags",
    Command.DESTROY_GRAPH: "hipGraphDestroy",
    Command.LAUNCH_GRAPH: "hipGraphLaunch",
    Command.DESTROY_EXECUTABLE: "hipGraphExecDestroy",
    Command.DEVICE_OF: "hipPointerGetAttribute",
}


@cache
def _loaded_runtime() -> ctypes.CDLL | None:
    """Return the very library that hip-python has opened. A process may hold another, such as torch's."""
    try:
        return ctypes.CDLL(runtime_path(), mode=os.RTLD_NOLOAD)
    except (ImportError, OSError):
        return None


@lru_cache(maxsize=1)
def _mapped_runtimes(modules: int) -> list[Path]:
    """Only an import brings another, so the answer is kept for as long as there are this many modules."""
    try:
        maps = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return []
    files = {Path(line.split(maxsplit=5)[-1]) for line in maps.splitlines() if "/libamdhip64" in line}
    return sorted(file for file in files if file.name.startswith("libamdhip64"))


class Library:
    def __init__(self) -> None:
        refuse_without_runtime()
        try:
            from hip import hip
        except ImportError as error:
            raise BackendUnavailableError(explain_missing_binding(error)) from None
        try:
            hip.hipRuntimeGetVersion()
        except RuntimeError as error:
            said = str(error).partition("': b")[2][1:-1] or error  # the loader's words, out of a bytes repr
            raise BackendUnavailableError(f"no ROCm runtime ({said})") from None
        except ValueError:
            pass  # an unknown status, which `call` reports
        self.hip: Any = hip
        self.raw = _loaded_runtime()

    def call(self, function: str, *args: Any) -> Any:
        """Return the function's result, if it has one."""
        try:
            status, *results = getattr(self.hip, function)(*args)
        except RuntimeError as error:  # the runtime lacks the symbol
            raise _error(function, NOT_FOUND, "hipErrorNotFound", f": {error}") from None
        except ValueError as error:
            invalid = re.match(r"(-?\d+) is not a valid (\w+)", str(error))
            if not invalid:
                raise
            # hip-python also converts the result that a failed call has left unset, and so loses the status.
            code = int(invalid[1]) if invalid[2] == "hipError_t" else _UNKNOWN
            raise _error(function, code, "an unknown error") from None
        if status:
            raise _error(function, int(status), status.name)
        return results[0] if results else None

    def address_of(self, function: str) -> int:
        """Return the address of a C function, which a plan calls with none of hip-python's wrappers, or 0."""
        return ctypes.cast(getattr(self.raw, function, 0), ctypes.c_void_p).value or 0

    def check_single_hip_runtime(self) -> None:
        if len(runtimes := _mapped_runtimes(len(sys.modules))) > 1:
            ours = self.raw and Path(runtime_path()).resolve()
            other = next(file for file in runtimes if file != ours)
            raise BrokenBuildError(
                f"this process has two HIP runtimes, which cannot share arrays or streams: "
                f"{' and '.join(map(str, runtimes))}. Start it with ROCM_PATH={other.parent.parent} "
                "to use the other library's, and import that library first"
            )

    def error(self, function: str, code: int) -> DriverError:
        names = {int(status): status.name for status in self.hip.hipError_t}
        return _error(function, code, names.get(code, "an unknown error"))


def _error(function: str, code: int, name: str, detail: str = "") -> DriverError:
    advice = _ADVICE.get(code, "Check the ROCm install with rocminfo")
    return driver_error(Backend.HIP, function, code, name, detail, advice)
