"""The platform that this process runs on, and whether kernels can run there."""

import platform
import sys
import sysconfig
from functools import cache

from gompute_py.core.errors import BackendUnavailableError

X86_64, AARCH64 = "x86-64", "aarch64"
IS_WINDOWS = sys.platform == "win32"

_FAMILIES = {"x86_64": X86_64, "amd64": X86_64, "aarch64": AARCH64, "arm64": AARCH64}


def _describe_processor() -> str:
    # On Windows, `platform.machine` names the hardware, which may only be emulating this process's.
    return sysconfig.get_platform().removeprefix("win-") if IS_WINDOWS else platform.machine()


@cache
def processor_family() -> str:
    """Return X86_64 or AARCH64. Raise BackendUnavailableError on a platform where no kernel can run."""
    processor, python = _describe_processor(), platform.python_implementation()
    bits, family = sys.maxsize.bit_length() + 1, _FAMILIES.get(processor.lower())
    if family is None or (IS_WINDOWS and family != X86_64) or (python, bits) != ("CPython", 64):
        raise BackendUnavailableError(
            f"gompute-py cannot run on this platform: {bits}-bit {python} on {sys.platform}, {processor}. "
            "It needs 64-bit CPython, on x86-64 or, except on Windows, on aarch64"
        )
    return family
