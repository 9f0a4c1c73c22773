"""The CPU backend: a SIMD loop, loaded in process and spread over a thread pool."""

import sys

from gompute_py.core.host import processor_family
from gompute_py.core.interrupts import import_uninterrupted
from gompute_py.core.targets import NATIVE, BackendInfo

CPU_ARCHS = (NATIVE, "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")
# The compiler puts this in each image's `.comment` section. Earlier releases kept only Linux's rules.
PORTABLE_MARK = "gompute-py code for every system"


def _auto_archs() -> list[str]:
    """Return every portable arch of this processor's family, so that a bundle suits older ones too."""
    return [arch for arch in CPU_ARCHS if arch.startswith(processor_family())]


def _suits_system(image: bytes) -> bool:
    return sys.platform == "linux" or PORTABLE_MARK.encode() in image


def _cache_key(arch: str) -> str:
    """Describe the processor in place of "native", because different machines may share a cache."""
    if arch != NATIVE:
        return arch
    return repr(import_uninterrupted("gompute_py.codegen.cpu.host").native_machine())


INFO = BackendInfo(
    is_gpu=False,
    archs=CPU_ARCHS,
    arch_prefix="x86",
    example_archs=("x86-64-v3", "aarch64"),
    dlpack_devices=(1,),
    default_stream=None,
    suits_system=_suits_system,
    auto_archs=_auto_archs,
    cache_key=_cache_key,
)
