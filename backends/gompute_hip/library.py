"""The HIP runtime through hip-python, whose calls return a status and then their results."""

import re
from typing import Any

from gompute_py.core.errors import BackendUnavailableError, DriverError, driver_error
from gompute_py.core.targets import Backend

NO_DEVICE, INVALID_DEVICE, NOT_FOUND = 100, 101, 500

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


class Library:
    def __init__(self) -> None:
        try:
            from hip import hip
        except ImportError as error:
            missing = error.name == "hip" and isinstance(error, ModuleNotFoundError)
            cause = "is not installed" if missing else f"cannot be imported ({error})"
            raise BackendUnavailableError(
                f"hip-python {cause}. For AMD GPUs: pip install 'gompute-py[hip]'"
            ) from None
        try:
            hip.hipRuntimeGetVersion()
        except RuntimeError as error:
            said = str(error).partition("': b")[2][1:-1] or error  # the loader's words, out of a bytes repr
            raise BackendUnavailableError(f"no ROCm runtime ({said})") from None
        except ValueError:
            pass  # an unknown status, which `call` reports
        self.hip: Any = hip

    def call(self, function: str, *args: Any) -> Any:
        """The function's result, if it has one."""
        try:
            status, *results = getattr(self.hip, function)(*args)
        except RuntimeError as error:  # the runtime lacks the symbol
            raise _error(function, NOT_FOUND, "hipErrorNotFound", f": {error}") from None
        except ValueError as error:
            unknown = re.match(r"(\d+) is not a valid hipError_t", str(error))
            if not unknown:
                raise
            raise _error(function, int(unknown[1]), "an unknown error") from None
        if status:
            raise _error(function, int(status), status.name)
        return results[0] if results else None


def _error(function: str, code: int, name: str, detail: str = "") -> DriverError:
    advice = _ADVICE.get(code, "Check the ROCm install with rocminfo")
    return driver_error(Backend.HIP, function, code, name, detail, advice)
