"""Our peak memory, and our time for each element at two sizes. It reads Linux's `/proc`."""

import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.axes.workloads import WORKLOADS, prepare
from benchmarks.contenders import OURS
from benchmarks.timing import compare

MOST_MEMORY, MOST_CHANGE = 0.10, 0.25
FACTOR = 10


class Scaling(NamedTuple):
    memory: float  # the peak beyond the output, as a fraction of the inputs' size
    small: float  # seconds for each element
    large: float

    @property
    def change(self) -> float:
        return self.large / self.small - 1


def _read_status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def measure_added_bytes(call) -> int:
    """Return how far the call raises the resident memory at its peak, beyond the size of its result."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _read_status("VmRSS")
    result = call()
    return max(0, _read_status("VmHWM") - before - result.nbytes)


def measure(name: str, rounds: int, library: str = OURS) -> Scaling:
    def bind(inputs):
        return prepare(library, name, inputs)[library]

    warm_up = bind(WORKLOADS[name].data(1 / 64))
    for _ in range(3):  # a repeated call builds the executor
        warm_up()
    inputs = WORKLOADS[name].data()
    small = bind(inputs)
    memory = measure_added_bytes(small) / sum(x.nbytes for x in inputs)
    large = bind([np.concatenate([x] * FACTOR) for x in inputs])
    large()
    times, count = compare({"small": small, "large": large}, rounds, True), sum(x.size for x in inputs)
    return Scaling(memory, times["small"].median / count, times["large"].median / (FACTOR * count))


def report(names: list[str], rounds: int) -> dict[str, Scaling]:
    """Measure each workload in a fresh process, and print a table."""
    print(f"| workload | added memory | ns for each element | at {FACTOR} times the size | change |")
    print("|---|--:|--:|--:|--:|")
    results = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = results[name] = process.submit(measure, name, rounds).result()
        times = f"{found.small * 1e9:.3f} | {found.large * 1e9:.3f}"
        print(f"| {name} | {found.memory:.1%} | {times} | {found.change:+.0%} |", flush=True)
    return results


def shortfalls(results: dict[str, Scaling]) -> list[str]:
    """Return a phrase for each target that the results miss."""
    missed = []
    for name, found in results.items():
        if found.memory > MOST_MEMORY:
            missed.append(f"{name} adds over {MOST_MEMORY:.0%} of its input to the memory")
        if abs(found.change) > MOST_CHANGE:
            missed.append(f"{name} changes its time for each element by over {MOST_CHANGE:.0%}")
    return missed
