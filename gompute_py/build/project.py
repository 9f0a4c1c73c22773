"""Reads the `[tool.gompute]` table of a project's pyproject.toml."""

import difflib
import sys
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gompute_py.build.options import BuildOptions, split_names
from gompute_py.core.targets import Backend

_KEYS = ("modules", *map(str, Backend), "jit")


@dataclass(frozen=True)
class Project:
    root: Path
    modules: tuple[str, ...] = ()
    options: BuildOptions = field(default_factory=BuildOptions)

    def make_importable(self, folders: Iterable[Path] = ()) -> None:
        """Put the project's sources first on `sys.path`, so that an installed copy is not built instead."""
        first = [str(folder) for folder in (*folders, self.root, self.root / "src") if folder.is_dir()]
        sys.path[:] = dict.fromkeys([*first, *sys.path])


def find_project(start: Path) -> Project:
    """Read the nearest pyproject.toml, in `start` or a folder above it."""
    for folder in (start, *start.parents):
        if (folder / "pyproject.toml").is_file():
            return _read_project(folder / "pyproject.toml")
    return Project(start)


def enter_project() -> Project:
    """Find the project around the working folder, and make its modules importable."""
    project = find_project(Path.cwd())
    project.make_importable([Path.cwd()])
    return project


def _read_project(path: Path) -> Project:
    try:
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {})
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}). Save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    tools = tools if isinstance(tools, dict) else {}
    for name in tools:
        if name != "gompute" and name.lower() in ("gompute", "gompute-py", "gompute_py"):
            raise ValueError(f"{path} has [tool.{name}]. Name it [tool.gompute]")
    table, where = tools.get("gompute", {}), f"{path}: tool.gompute."
    if not isinstance(table, dict):
        raise TypeError(f"{path}: tool.gompute must be a table. Start it with the line [tool.gompute]")
    for key in (key for key in table if key not in _KEYS):
        near = "".join(
            f"Did you mean {other}? " for other in difflib.get_close_matches(key.lower(), _KEYS, 1)
        )
        raise ValueError(f"{where}{key} is an unknown key. {near}The keys are: {', '.join(_KEYS)}")
    modules = split_names(table.pop("modules", ()), f"{where}modules")
    return Project(path.parent, tuple(modules), BuildOptions.parse(where, **table))
