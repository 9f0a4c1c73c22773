"""What a frozen app knows of the files that it was made from, which it no longer has.

The PyInstaller hook writes these facts into the app, as a manifest.
"""

import json
import os
import sys
from functools import cache
from types import CodeType
from typing import NamedTuple

MANIFEST_NAME = "gompute-manifest.json"


class Manifest(NamedTuple):
    sources: str  # the digest of the toolchain's source files
    shadowing: list[str]  # the app's own top-level modules that have the names of standard ones


def _app_folder() -> str:
    """Return the folder that holds a PyInstaller app's files, or "" in any other program."""
    return str(getattr(sys, "_MEIPASS", ""))


@cache
def read_manifest() -> Manifest | None:
    """Return the manifest, or None unless this is an app that our hook has frozen."""
    if not (folder := _app_folder()):
        return None
    try:
        with open(os.path.join(folder, MANIFEST_NAME), encoding="utf-8") as file:
            return Manifest(**json.load(file))
    except (OSError, ValueError, TypeError):
        return None


def source_path(code: CodeType) -> str:
    """Return where the source of some code would be. PyInstaller makes file names relative to its folder."""
    return os.path.join(_app_folder(), code.co_filename)
