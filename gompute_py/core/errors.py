"""The exceptions and the warning that the library raises."""

from typing import Any

from gompute_py.core.targets import Backend, backend_info


class GomputeError(Exception):
    """The base class of the library's own errors. All of them can be pickled."""


class CompileError(GomputeError):
    """The function cannot be compiled as a kernel. The message gives the place, the cause and a fix."""


class OperandError(CompileError, TypeError):
    """NumPy has no loop for the types of an operation in the kernel, and raises TypeError for them too."""


class BackendUnavailableError(GomputeError):
    """This machine has no driver or no supported device for the backend."""


class NeedsGpuError(BackendUnavailableError):
    """The first release raised this for raw kernels whose threads work together. Nothing does now."""


class BrokenBuildError(GomputeError):
    """The machine has a GPU but the kernel cannot start on it, or a bundle is stale or corrupt."""


class DriverError(GomputeError):
    """A call to a driver failed. If the device ran out of memory, the error is also a `MemoryError`.

    Attributes:
        backend: The backend whose driver failed.
        code: The vendor's number for the error.
        name: The vendor's name for the error.
    """

    def __init__(self, message: str, backend: str, code: int, name: str) -> None:
        super().__init__(message)
        self.backend = backend
        self.code = code
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.backend, self.code, self.name), self.__dict__


class DeviceMemoryError(DriverError, MemoryError):
    """The device is out of memory."""


def driver_error(
    backend: Backend, function: str, code: int, name: str, detail: str, advice: str
) -> DriverError:
    """Return the exception to raise for a failed call of a GPU's driver."""
    full = code == backend_info(backend).out_of_memory_code
    advice = "Free some device memory, or pass smaller arrays" if full else advice
    message = f"{function} failed with {name} ({code}){detail}. {advice}"
    return (DeviceMemoryError if full else DriverError)(message, backend, code, name)


class BrokenBuildWarning(RuntimeWarning):
    """The fault of a `BrokenBuildError` occurred, but the call could continue in another way.

    The call either moved to another backend or compiled the kernel again. This is a `RuntimeWarning`.
    """
