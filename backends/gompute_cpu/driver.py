"""The CPU as a device."""

from gompute_cpu import native, resources
from gompute_cpu.host import native_machine
from gompute_cpu.kernel import CpuKernel
from gompute_cpu.patterns import Patterns
from gompute_py.core.artifact import Artifact
from gompute_py.runtime.backend import Device, Loaded, no_shortcut


class CpuDevice(Device):
    arch = "native"
    in_order = True

    def __init__(self) -> None:
        self.threads = resources.thread_count()
        self.description = f"{native_machine().cpu}, {self.threads} thread{'s' * (self.threads > 1)}"
        self._patterns = Patterns()
        self.shortcut = native.runtime().shortcut(self._patterns)

    def load(self, artifact: Artifact) -> Loaded:
        return CpuKernel(artifact, self.threads, self._patterns)

    def close(self) -> None:
        """The code is unloaded with its last reference, which a run in flight holds."""
        self._patterns, self.shortcut = Patterns(), no_shortcut


def open_device(index: int) -> Device:
    if index:
        raise ValueError(f"there is no cpu device {index}. The CPU is device 0, whatever its cores")
    return CpuDevice()
