"""Links an AMDGPU object, since llvmlite has no linker."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from gompute_py.core.errors import BrokenBuildError

_TIMEOUT_SECONDS = 120
_FIX = "Install ROCm's LLVM, or the extra: pip install 'gompute-py[hip-build]'"


def _linkers() -> Iterator[list[str]]:
    """ROCm's own lld, then the one in the ziglang package, then any on the PATH, which may be too old."""
    for root in dict.fromkeys(
        filter(None, (os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH"), "/opt/rocm"))
    ):
        for folder in ("llvm/bin", "lib/llvm/bin", "bin"):
            if found := shutil.which("ld.lld", path=os.path.join(root, folder)):
                yield [found]
    package = find_spec("ziglang")
    if package and package.origin and (found := shutil.which("zig", path=os.path.dirname(package.origin))):
        yield [found, "ld.lld"]
    if found := shutil.which("ld.lld"):
        yield [found]


def link(code: bytes) -> bytes:
    failures = []
    for linker in _linkers():
        try:
            return _run(linker, code)
        except subprocess.CalledProcessError as error:
            failures.append(f"{linker[0]}: {' '.join(error.stderr.split())[:300]}")
        except (OSError, subprocess.TimeoutExpired) as error:
            failures.append(f"{linker[0]}: {error}")
    cause = (
        f"every linker failed ({'; '.join(failures)})" if failures else "there is no linker for AMD GPU code"
    )
    raise BrokenBuildError(f"{cause}. {_FIX}")


def _run(linker: list[str], code: bytes) -> bytes:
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
