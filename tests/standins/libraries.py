"""Builds the two C libraries with Zig's compiler, and finds them once they are loaded."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .tools import installed_file

SONAMES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so"}
_WINDOWS_DRIVER = "nvcuda.dll"

_INTERPRETER = [f"amdgpu/{name}.c" for name in ("grid", "scalar", "vector", "integers", "floats", "memory")]
_SOURCES = {"cuda": ["bridge.c", "libcuda.c", "fma.c"], "hip": ["bridge.c", "libamdhip64.c", *_INTERPRETER]}
_HERE = Path(__file__).resolve().parent
_NATIVE = _HERE / "native"
_FLAGS = ["-std=gnu23", "-O2", "-g0", "-fPIC", "-Wall", "-Wextra", "-Werror"]
# A contracted product and sum would round once where an instruction rounds twice.
_FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-unroll-loops"]


@functools.cache
def loaded(vendor: str) -> ctypes.CDLL:
    """The library that the process already knows by this vendor's name."""
    if sys.platform == "win32":
        return ctypes.CDLL(_WINDOWS_DRIVER)
    return ctypes.CDLL(SONAMES[vendor], mode=os.RTLD_NOLOAD)


def path(vendor: str) -> Path:
    """A vendor's library, built if need be. It is alone in `<root>/lib`, as ROCM_PATH expects."""
    return _built() / vendor / "lib" / SONAMES[vendor]


@functools.cache
def _processor() -> str:
    """Return the level to compile for. The AMD interpreter is several times faster with AVX2 and FMA."""
    with open("/proc/cpuinfo") as lines:
        features = next(line for line in lines if line.startswith("flags")).split()
    return "x86_64_v3" if {"avx2", "bmi2", "fma", "movbe"} <= set(features) else "x86_64"


@functools.cache
def _built() -> Path:
    inputs = [Path(__file__), _header(), *sorted(_NATIVE.rglob("*.[ch]"))]
    contents = [_processor().encode(), *(file.read_bytes() for file in inputs)]
    digest = hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]
    folder = _HERE.parents[1] / "build" / "standins" / digest
    if folder.exists():
        return folder
    import fcntl  # Windows has none, and still imports this module.

    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                # The rename publishes both libraries at once, so a folder that exists is whole.
                _build(Path(scratch)).rename(folder)
    return folder


def _header() -> Path:
    return installed_file("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include/cuda.h")


def _zig(scratch: Path, *arguments: object) -> None:
    caches = {"ZIG_GLOBAL_CACHE_DIR": str(scratch), "ZIG_LOCAL_CACHE_DIR": str(scratch)}
    command = [sys.executable, "-m", "ziglang", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")


def _compile(scratch: Path, vendor: str, system: str, processor: str) -> list[Path]:
    """Return a vendor's object files. Naming a target makes Zig use its own libc headers."""
    names = re.findall(r"^\s+(CUDA_SUCCESS|CUDA_ERROR_\w+)\s+=", _header().read_text(), re.MULTILINE)
    (scratch / "error_names.inc").write_text("".join(f"NAME({name})\n" for name in names))
    options = [*_FLAGS, "-target", f"x86_64-{system}-gnu", f"-mcpu={processor}", f'-DVENDOR="{vendor}"']
    options += ["-fno-semantic-interposition"] * (system == "linux")
    options += ["-isystem", _header().parent, "-I", scratch]
    objects = [scratch / f"{vendor}-{Path(source).stem}.o" for source in _SOURCES[vendor]]
    for source, output in zip(_SOURCES[vendor], objects, strict=True):
        _zig(scratch, "cc", *options, "-c", _NATIVE / source, "-o", output)
    return objects


def _build(scratch: Path) -> Path:
    for vendor in _SOURCES:
        objects = _compile(scratch, vendor, "linux", _processor())
        library = scratch / "out" / vendor / "lib" / SONAMES[vendor]
        library.parent.mkdir(parents=True)
        # Python has libc and libm loaded. Linking them here would make Zig build its runtime first.
        _zig(scratch, "ld.lld", "-shared", "-Bsymbolic", "-soname", library.name, *objects, "-o", library)
    return scratch / "out"


def build_for_windows(folder: Path) -> None:
    """Write CUDA's library for Windows. It links no C library, and so needs a processor with FMA."""
    with tempfile.TemporaryDirectory() as name:
        objects = _compile(Path(name), "cuda", "windows", "x86_64_v3")
        options = "-lldmingw", "-dll", "-noentry", "-export-all-symbols", "-noimplib"
        _zig(Path(name), "lld-link", *options, *objects, f"-out:{folder / _WINDOWS_DRIVER}")
