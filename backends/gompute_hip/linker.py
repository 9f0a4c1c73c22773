"""Links an AMDGPU object file with an outside linker, because llvmlite has none."""

import ctypes
import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from gompute_hip import comgr
from gompute_py.core.errors import BrokenBuildError

Linker = Callable[[bytes, str], bytes]  # takes an object file and its arch, and returns an HSACO

_TIMEOUT_SECONDS = 120
_FIX = 'Install one with: pip install "ziglang>=0.14". A recent ROCm also has one'


def _find_pip_rocm() -> str | None:
    """Return the root of a ROCm that pip installed, which has lld in lib/llvm/bin and comgr in lib."""
    try:
        (runtime,) = import_module("rocm_sdk").find_libraries("amdhip64")
    except Exception:  # when its core wheel is missing, some versions raise UnboundLocalError
        return None
    return str(Path(runtime).parents[1])


def _linkers() -> Iterator[tuple[str, Linker]]:
    """Yield each linker on this machine with its name, in the order in which to try them.

    ROCm's own tools come first, and then the ziglang package. An lld on the PATH may be too old, so is last.
    """
    candidates = [os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH"), _find_pip_rocm(), "/opt/rocm"]
    roots = list(dict.fromkeys(filter(None, candidates)))
    for root, folder in itertools.product(roots, ("llvm/bin", "lib/llvm/bin", "bin")):
        if found := shutil.which("ld.lld", path=os.path.join(root, folder)):
            yield found, partial(_run, [found])
    for folder, name in itertools.product(
        [*(os.path.join(root, "lib") for root in roots), ""], comgr.LIBRARY_NAMES
    ):
        try:
            library = ctypes.CDLL(os.path.join(folder, name))
        except OSError:
            continue
        yield name, partial(comgr.link, library)
    package = find_spec("ziglang")
    if package and package.origin and (found := shutil.which("zig", path=os.path.dirname(package.origin))):
        yield found, partial(_run, [found, "ld.lld"])
    if found := shutil.which("ld.lld"):
        yield found, partial(_run, [found])


def link(code: bytes, arch: str) -> bytes:
    """Return the HSACO from the first linker that works. Raise BrokenBuildError if none does."""
    failures = []
    for name, linker in _linkers():
        try:
            return linker(code, arch)
        except subprocess.CalledProcessError as error:
            failures.append(f"{name}: {' '.join(error.stderr.split())[:300]}")
        except (OSError, subprocess.TimeoutExpired) as error:
            failures.append(f"{name}: {error}")
    cause = (
        f"every linker failed ({'; '.join(failures)})" if failures else "there is no linker for AMD GPU code"
    )
    raise BrokenBuildError(f"{cause}. {_FIX}")


def _run(linker: list[str], code: bytes, arch: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="gompute-") as folder:
        source, image = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(code)
        subprocess.run(
            [*linker, "-shared", "--no-undefined", str(source), "-o", str(image)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
        return image.read_bytes()
