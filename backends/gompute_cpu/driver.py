"""The CPU as a device."""

from itertools import takewhile

from gompute_cpu import resources
from gompute_cpu.kernel import CpuKernel
from gompute_py.artifacts.artifact import Artifact
from gompute_py.codegen.cpu.host import native_machine
from gompute_py.core import settings
from gompute_py.core.host import AARCH64
from gompute_py.device.backend import Device, LoadedKernel
from gompute_py.device.context import HOST

# What each level adds to the one before, in LLVM's names.
_X86_LEVELS = {
    "x86-64-v2": ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"),
    "x86-64-v3": ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"),
    "x86-64-v4": ("avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
}


def _levels() -> tuple[str, ...]:
    """Return the portable archs that this processor runs, best first."""
    machine = native_machine()
    if not machine.is_x86:
        return (AARCH64,)
    has = {name[1:] for name in machine.features.split(",") if name.startswith("+")}
    return tuple(takewhile(lambda level: has.issuperset(_X86_LEVELS[level]), _X86_LEVELS))[::-1]


class CpuDevice(Device):
    arch = "native"
    in_order = True

    def __init__(self) -> None:
        super().__init__(HOST)
        self.archs = ("native", *_levels())
        self.threads = resources.thread_count()

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{native_machine().cpu}, {self.threads} thread{'s' * (self.threads > 1)}"

    def share_cores(self) -> None:
        self.threads = settings.thread_count() or 1

    def load(self, artifact: Artifact) -> LoadedKernel:
        """The code is unloaded with the last reference to the kernel, which a run in flight holds."""
        return CpuKernel(self, artifact, self.threads)


def open_device(index: int) -> Device:
    if index:
        raise ValueError(f"there is no cpu device {index}. The CPU is device 0, whatever its cores")
    return CpuDevice()
