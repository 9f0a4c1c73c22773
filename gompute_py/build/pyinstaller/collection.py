"""Adds to a frozen app what PyInstaller's search of `import` statements cannot find."""

import json
import logging
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PyInstaller import isolated  # type: ignore[import-untyped]
from PyInstaller.config import CONF  # type: ignore[import-untyped]
from PyInstaller.utils.hooks import collect_submodules  # type: ignore[import-untyped]

from gompute_py.artifacts.bundle import bundle_path
from gompute_py.artifacts.toolchain import digest_sources
from gompute_py.core.frozen import MANIFEST_NAME, Manifest
from gompute_py.core.targets import Backend, backend_info, backend_package
from gompute_py.fingerprint.origins import is_foreign_module

# We import one of these only once the app has handed us its objects, so the app's own imports collect it.
OPTIONAL_LIBRARIES = (
    "cupy",
    "dask",
    "distributed",
    "jax",
    "pandas",
    "polars",
    "pyarrow",
    "scipy",
    "torch",
    "xarray",
)
# These import Hatchling and PyInstaller.
_BUILD_PLUGINS = ("gompute_py.build.hatch", "gompute_py.build.pyinstaller")
_LOG = logging.getLogger("PyInstaller.gompute")


def collect(api: Any) -> None:
    """Add our modules, the app's bundles and the manifest. `api` is PyInstaller's `PostGraphAPI`."""
    modules = list(_analysed_modules(api.module_graph))
    for name, file in modules:
        if (bundle := Path(bundle_path(file))).is_file():
            api.add_datas([(str(bundle), _destination(name, file))])
            api.add_datas([(path, _destination(owner, path)) for owner, path in _needed_sources(name, file)])
    api.add_datas([(str(_write_manifest(modules)), ".")])
    api.add_imports(*_own_modules())
    for package in (name for backend in Backend for name in backend_info(backend).binding_packages):
        if find_spec(package.partition(".")[0]):
            api.add_imports(*collect_submodules(package))


def _analysed_modules(graph: Any) -> Iterator[tuple[str, str]]:
    """Yield the name and the file of each module that the app imports. A script's name is `__main__`."""
    for node in graph.iter_graph():
        if isinstance(file := getattr(node, "filename", None), str) and file.endswith((".py", ".pyc")):
            yield "__main__" if type(node).__name__ == "Script" else node.identifier, file


def _destination(name: str, file: str) -> str:
    """Return the folder of the frozen app that a module's `__file__` will be in."""
    parts = name.split(".")
    return "/".join(parts if Path(file).stem == "__init__" else parts[:-1]) or "."


def _own_modules() -> Iterator[str]:
    """Yield the names of all of our modules, since backends, adapters and pickles import them by name."""
    for package in ("gompute_py", *map(backend_package, Backend)):
        found = find_spec(package)
        assert found and found.submodule_search_locations
        for folder in map(Path, found.submodule_search_locations):
            for path in sorted(folder.rglob("*.py")):
                parts = path.relative_to(folder).with_suffix("").parts
                name = ".".join((package, *parts)).removesuffix(".__init__")
                if not name.startswith(_BUILD_PLUGINS):
                    yield name


def _write_manifest(modules: list[tuple[str, str]]) -> Path:
    shadowing = [
        name
        for name, file in modules
        if name in sys.stdlib_module_names and not is_foreign_module(name, file)
    ]
    path = Path(CONF["workpath"], MANIFEST_NAME)
    path.write_text(json.dumps(Manifest(digest_sources(), sorted(shadowing))._asdict()), encoding="utf-8")
    return path


def _needed_sources(name: str, file: str) -> list[tuple[str, str]]:
    """Return the names and files of the modules without whose source a bundle would seem to be stale."""

    def ask(name: str, file: str) -> tuple[list[tuple[str, str]], list[str]]:
        from gompute_py.build.pyinstaller.sources import examine_bundle

        return examine_bundle(name, file)

    try:
        # Importing the app's module here could change what PyInstaller goes on to find.
        sources: list[tuple[str, str]]
        sources, faults = isolated.call(ask, name, file)
    except RuntimeError as error:
        sources, faults = [], [f"cannot be checked: {error}"]
    for fault in faults:
        _LOG.warning("gompute: the bundle %s %s", bundle_path(file), fault)
    if sources:
        _LOG.warning(
            "gompute: the bundle %s was built under another version of Python, so the app will hold the "
            "source of %s. To leave that out, build the bundle under this version.",
            bundle_path(file),
            ", ".join(path for _, path in sources),
        )
    return sources
