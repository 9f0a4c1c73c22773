"""The registry of backends, and the targets that each one compiles for.

The backend `name` is the package `gompute_name`. Its `__init__.py` holds a `BackendInfo` called `INFO`, and
imports nothing heavy. Its modules `compiler` and `driver` are imported only when they are needed.
A compiler that needs an outside tool has a function `check_tools(archs)`, which a build calls first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from gompute_py.core.interrupts import import_uninterrupted

NATIVE = "native"  # the target that means this machine's processor


class Backend(StrEnum):
    """The enum of the backends, in the order in which `AutoKernel` tries them.

    Each member equals its lower-case name. Wherever a backend is expected, you may pass either form.
    """

    CUDA = "cuda"
    HIP = "hip"
    CPU = "cpu"


class BackendInfo(NamedTuple):
    """What shared code needs to know of a backend. Each backend's package holds its own, as `INFO`."""

    is_gpu: bool
    # Every arch that it compiles for. LLVM ends the process on an unknown arch, so no other name reaches it.
    archs: tuple[str, ...]
    arch_prefix: str  # an unknown target that starts with this was probably meant for this backend
    example_archs: tuple[str, ...]  # the archs that messages and `--help` suggest, with the best first
    dlpack_devices: tuple[int, ...]  # DLPack's numbers for its memory, with the one that we export first
    default_stream: int | None  # the number by which DLPack names its default stream
    out_of_memory_code: int | None = None  # its driver's error code for a failed allocation
    distributions: tuple[str, ...] = ()  # the optional packages whose versions `gompute info` shows
    # Returns whether a bundled image keeps the rules of this operating system.
    suits_system: Callable[[bytes], bool] = lambda image: True
    # Returns the archs that `auto` builds for. If this is None, they are those of the machine's devices.
    auto_archs: Callable[[], list[str]] | None = None
    # Returns the text that stands for an arch in a cache key, which must mean the same on every machine.
    cache_key: Callable[[str], str] = str
    # Returns a name for the machine's GPU if there is one that a missing Python package keeps us from using.
    unreachable_gpu: Callable[[], str | None] = lambda: None
    # Returns the reason why an image from an earlier release must be rebuilt, or None if it is sound.
    find_image_defect: Callable[[bytes], str | None] = lambda image: None
    stream_classes: tuple[str, ...] = ()  # the classes of its own Python binding that are streams' handles
    # The packages of its binding whose modules import each other from C, unseen by a tool that freezes apps.
    binding_packages: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """An arch to compile for, with the backend that owns it."""

    backend: Backend
    arch: str


def backend_package(backend: Backend) -> str:
    """Return the name of a backend's package, without importing it."""
    return f"gompute_{backend}"


@cache
def backend_module(backend: Backend, name: str = "") -> Any:
    """Import a backend's package, or the module of it with this name."""
    package = backend_package(backend)
    return import_uninterrupted(f"{package}.{name}") if name else import_module(package)


def backend_info(backend: Backend) -> BackendInfo:
    """Return the facts that a backend's package declares. This loads neither its driver nor its compiler."""
    info: BackendInfo = backend_module(backend).INFO
    return info


def gpu_backends() -> list[Backend]:
    """Return the backends that run on a GPU, in the default probe order."""
    return [backend for backend in Backend if backend_info(backend).is_gpu]


def example_gpu_archs() -> list[str]:
    """Return one arch of each GPU backend, for messages to suggest."""
    return [backend_info(backend).example_archs[0] for backend in gpu_backends()]


def parse_target(name: object) -> Target:
    """Return the target that a user named. Raise TypeError or ValueError if there is none."""
    if not isinstance(name, str):
        *first, last = map(repr, [NATIVE, *example_gpu_archs()])
        raise TypeError(f"a target is a name such as {', '.join(first)} or {last}, not {name!r}")
    for backend in Backend:
        if name in backend_info(backend).archs:
            return Target(backend, name)
    infos = [backend_info(backend) for backend in Backend]
    prefix = next((info.arch_prefix for info in infos if name.startswith(info.arch_prefix)), "")
    similar = [arch for info in infos for arch in info.archs if arch.startswith(prefix)]
    raise ValueError(f"unknown target {name!r}. Choose from: {', '.join(similar)}")


def parse_backend(name: object) -> Backend:
    """Return the backend that a user named. Raise TypeError or ValueError if there is none."""
    if not isinstance(name, str):
        raise TypeError(f"a backend is one of {', '.join(Backend)}, not {name!r}")
    if name not in tuple(Backend):
        raise ValueError(f"unknown backend {name!r}. Choose from: {', '.join(Backend)}")
    return Backend(name)
