"""Interleaved timing, so that a noisy machine disturbs every contender alike."""

import statistics
import time
from collections.abc import Callable

_SAMPLE_SECONDS = 0.01
# Lets the last contender's threads stop spinning, so that they do not take the next one's cores.
_SETTLE_SECONDS = 0.02


def _seconds_each(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def compare(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, tuple[float, float]]:
    """Each contender's median and best time for one call, in seconds."""
    repeats = {name: max(3, int(_SAMPLE_SECONDS / _seconds_each(call, 20))) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_SETTLE_SECONDS)
            _seconds_each(call, max(1, repeats[name] // 4))
            samples[name].append(_seconds_each(call, repeats[name]))
    return {name: (statistics.median(times), min(times)) for name, times in samples.items()}
