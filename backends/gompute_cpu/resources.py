"""How much of the machine this process may use."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from gompute_py.core import settings

_DEFAULT_CACHE_BYTES = 32 << 20


def thread_count(root: Path = Path("/")) -> int:
    """GOMPUTE_NUM_THREADS if it is set, else the least of the CPU affinity and every cgroup quota."""
    if chosen := settings.thread_count():
        return chosen
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, settings.MAX_THREADS, *_quotas(root))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root):
        words = _read(folder / "cpu.max").split()
        words = (
            words or (_read(folder / "cpu.cfs_quota_us") + " " + _read(folder / "cpu.cfs_period_us")).split()
        )
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):  # no quota is "max" or -1
            yield math.ceil(int(words[0]) / int(words[1]))


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's CPU cgroup and those above it, since a parent's quota binds its children."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(source) < 3 or source[0] not in groups:
            continue
        if source[0] == "cgroup2" or "cpu" in source[2].split(","):
            group = groups[source[0]]
            below = group.relative_to(mount[3]) if group.is_relative_to(mount[3]) else PurePosixPath()
            yield from (root / mount[4].lstrip("/") / folder for folder in (below, *below.parents))


@cache
def cache_bytes() -> int:
    """The size of the last-level cache."""
    texts = (_read(path).strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    sizes = [int(text[:-1]) << 10 for text in texts if text.endswith("K") and text[:-1].isdigit()]
    return max(sizes, default=0) or _DEFAULT_CACHE_BYTES
