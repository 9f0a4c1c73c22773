"""Identifies the toolchain for cache keys, without importing any part of it."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

import numpy as np

from gompute_py.core.frozen import read_manifest
from gompute_py.core.targets import Backend, backend_package
from gompute_py.core.version import VERSION


def _package_folders(package: str) -> list[str]:
    try:
        found = find_spec(package)
    except (ImportError, ValueError):
        return []
    return list(found.submodule_search_locations or ()) if found else []


def _sources() -> Iterator[str]:
    """Yield the paths of the files that identify the toolchain."""
    # All of our own sources count, because a checkout changes far more often than its version does.
    for package in ("gompute_py", *map(backend_package, Backend)):
        for top in _package_folders(package):
            for where, folders, names in os.walk(top):
                folders[:] = sorted(set(folders) - {"__pycache__"})
                yield from (where + os.sep + n for n in sorted(names) if n.endswith((".py", ".pyc")))
    for package in ("numba", "llvmlite"):
        for top in _package_folders(package):
            yield from (os.path.join(top, name) for name in ("_version.py", "_version.pyc"))


def digest_sources() -> str:
    """Return a digest of our source files, and of those that give the versions of numba and llvmlite."""
    digest = hashlib.sha256()
    for path in _sources():
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()


def _identify_code() -> object:
    """Return something that differs between two builds of the toolchain, even if they have no files."""
    if (manifest := read_manifest()) is not None:
        return manifest.sources
    # In a zip file, or an app that was frozen without our hook, the file that holds the code stands for it.
    archive = sys.executable if getattr(sys, "frozen", False) else getattr(__spec__.loader, "archive", None)
    if archive is None:
        return digest_sources()
    try:
        status = os.stat(archive)
    except OSError:
        return os.urandom(16)  # nothing identifies this build, so it shares no entry with any other
    return digest_sources(), archive, status.st_size, status.st_mtime_ns


@cache
def toolchain_digest() -> str:
    """Return a digest of our sources and of the versions of Python, NumPy, numba and llvmlite."""
    versions = VERSION, np.__version__, sys.version, sys.platform, getattr(sys, "abiflags", "")
    return hashlib.sha256(ascii((versions, _identify_code())).encode()).hexdigest()
