"""Opens a wheel, and makes its modules importable in place of the project's so that they can be verified."""

import importlib
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from gompute_py.artifacts.bundle import SUFFIX

PACKING_ADVICE = (
    "With Hatchling, add the build hook. With another build backend, run `gompute build` first, and list "
    "*.gompute as package data. Then build the wheel again"
)


@contextmanager
def unpacked_wheel(wheel: Path, hidden: Collection[Path]) -> Iterator[Path]:
    """Yield a temporary folder that holds a wheel's files and comes first on `sys.path`.

    The `hidden` folders leave `sys.path` meanwhile, so that they cannot supply what the wheel lacks.
    """
    with tempfile.TemporaryDirectory(prefix="gompute-", ignore_cleanup_errors=True) as name:
        folder, search_path = Path(name).resolve(), list(sys.path)
        _unpack(wheel, folder)
        sys.path[:] = [str(folder), *(entry for entry in search_path if Path(entry).resolve() not in hidden)]
        importlib.invalidate_caches()
        try:
            yield folder
        finally:
            for key, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
                    del sys.modules[key]
            sys.path[:] = search_path


@contextmanager
def open_wheel(wheel: Path) -> Iterator[zipfile.ZipFile]:
    """Open a wheel to be read. If it is missing or turns out to be damaged, the error names it."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            yield archive
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no wheel {wheel}. Build one with `pip wheel .`") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"{wheel} is not a readable wheel ({error}). Build it again") from None


def _unpack(wheel: Path, folder: Path) -> None:
    with open_wheel(wheel) as archive:
        archive.extractall(folder)
    # An installer puts these two trees beside the wheel's top-level packages.
    for tree in [*folder.glob("*.data/purelib"), *folder.glob("*.data/platlib")]:
        shutil.copytree(tree, folder, dirs_exist_ok=True)
        shutil.rmtree(tree)


def find_bundled_modules(folder: Path) -> list[str]:
    """Return the names of an unpacked wheel's modules that have a bundle or call `require_bundle`."""
    sources = [path for path in folder.rglob("*.py") if b"require_bundle(__name__)" in path.read_bytes()]
    paths = (path.relative_to(folder).with_suffix("") for path in (*folder.rglob(f"*{SUFFIX}"), *sources))
    return sorted({".".join(path.parts).removesuffix(".__init__") for path in paths})


def holds_module(folder: Path, name: str) -> bool:
    """Return whether an unpacked wheel has a file for the module with this name."""
    path = folder.joinpath(*name.split("."))
    return any(
        stem.with_suffix(end).is_file() for stem in (path, path / "__init__") for end in (".py", ".pyc")
    )
