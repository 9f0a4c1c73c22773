"""Reductions, scans, row kernels and stencils on 16M f32 values, beside the peers.

A ratio is the fastest peer's time over ours. Every contender allocates its result.
The run fails if a ratio is under 0.8, or if their geometric mean is under 1.5.
"""

import argparse
import os
import statistics
import sys

import numpy as np

from benchmarks.axes import scaling
from benchmarks.axes.workloads import LIBRARIES, WORKLOADS, Calls, prepare
from benchmarks.contenders import OURS
from benchmarks.timing import compare

LEAST_RATIO, LEAST_MEAN = 0.8, 1.5


def check(name: str, calls: Calls, expected: np.ndarray) -> None:
    """Run each call once, and raise AssertionError unless its result is close to the expected one."""
    room = WORKLOADS[name].tolerance * np.abs(expected).max()
    for who, call in calls.items():
        result = np.asarray(call())
        # JAX's indices have 32 bits, so only floats must have the same dtype.
        alike = result.shape == expected.shape and (result.dtype == expected.dtype or room == 0)
        if not (alike and np.abs(result - expected).max() <= room):
            raise AssertionError(f"{name}: {who} differs from NumPy")


def measure(names: list[str], libraries: list[str], rounds: int) -> dict[str, float]:
    """Print a table of the workloads, and return the ratio of each that ran beside a peer."""
    print(f"Median of {rounds} interleaved rounds, in microseconds.\n")
    print(f"| workload | shape | {OURS} | fastest peer | its time | ratio | other peers |")
    print("|---|---|--:|---|--:|--:|---|")
    ratios = {}
    for name in names:
        inputs = WORKLOADS[name].data()
        calls = {who: call for each in libraries for who, call in prepare(each, name, inputs).items()}
        check(name, calls, prepare("numpy", name, inputs)["numpy"]())
        times = compare(calls, rounds) if calls else {}
        ours = times.pop(OURS, None)
        peer, *others = sorted(times, key=lambda who: times[who].median) or [""]
        if ours and peer:
            ratios[name] = times[peer].median / ours.median
        ratio = f"{ratios[name]:.2f}" if name in ratios else ""
        rest = ", ".join(f"{who} {times[who].median * 1e6:,.0f}" for who in others)
        cells = name, inputs[0].shape, ours or "", peer, times.get(peer, ""), ratio, rest
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if ratios:
        print(f"\nThe geometric mean is {statistics.geometric_mean(ratios.values()):.2f}.")
    return ratios


def shortfalls(ratios: dict[str, float]) -> list[str]:
    """Return a phrase for each target that the ratios miss."""
    missed = [f"{name} is under {LEAST_RATIO}" for name, ratio in ratios.items() if ratio < LEAST_RATIO]
    if ratios and statistics.geometric_mean(ratios.values()) < LEAST_MEAN:
        missed.append(f"the geometric mean is under {LEAST_MEAN}")
    return missed


def restart_with_huge_pages() -> None:
    """Make glibc's malloc ask for huge pages, as NumPy does, or page faults would dominate JAX's times."""
    if "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.axes", description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", nargs="+", default=[""], help="run the workloads whose names contain these")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    modes.add_argument("--ours", dest="libraries", action="store_const", const=[OURS], help="time no peer")
    modes.add_argument("--scaling", action="store_true", help="measure our memory, and ten times the size")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("rounds must be 1 or more")
    if unknown := [part for part in options.only if not any(part in name for name in WORKLOADS)]:
        parser.error(f"no workload's name contains {unknown[0]!r}. The names are {', '.join(WORKLOADS)}")

    names = [name for name in WORKLOADS if any(part in name for part in options.only)]
    if options.scaling:
        missed = scaling.shortfalls(scaling.report(names, options.rounds))
    else:
        restart_with_huge_pages()
        missed = shortfalls(measure(names, options.libraries, options.rounds))
    if missed:
        print(f"\nMissed: {'; '.join(missed)}.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
