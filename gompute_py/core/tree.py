"""The order in which a reduction combines its elements, which depends on their number alone.

Element i belongs to lane i % 32. Each lane folds its elements eight at a time, left to right, then
those results eight at a time, and so on, until one is left. The lanes' results are folded in the same
way. A short group is just shorter: nothing is padded.

So any aligned run of 32 * 8**depth elements, a *span*, can be reduced to its 32 lanes on its own, and
the lanes of successive spans, laid end to end, are the same problem again.
"""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import TypeVar

_T = TypeVar("_T")

LANES = 32
RADIX = 8
SCAN_BLOCK = 1024


def span(depth: int) -> int:
    """Return the number of elements in a span of this depth."""
    size: int = LANES * RADIX**depth
    return size


def lanes_left(count: int, depth: int) -> int:
    """Return how many values are left of `count` elements after each span is reduced to its lanes."""
    return lanes_of_spans(count, span(depth))


def lanes_of_spans(count: int, size: int) -> int:
    """Return the same for spans of this size."""
    spans = count // size
    rest = count - spans * size
    return spans * LANES + rest - (rest > LANES) * (rest - LANES)  # `min` would be a branch in a plan


def fold(values: list[_T], combine: Callable[[_T, _T], _T]) -> _T:
    """Reduce the values in plain Python. This function defines the order that every backend follows."""

    def by_groups(items: list[_T]) -> _T:
        while len(items) > 1:
            items = [reduce(combine, items[i : i + RADIX]) for i in range(0, len(items), RADIX)]
        return items[0]

    return by_groups([by_groups(values[lane::LANES]) for lane in range(min(LANES, len(values)))])


def scan(values: list[_T], combine: Callable[[_T, _T], _T], start: _T | None) -> list[_T]:
    """Return the running totals in plain Python. This function defines the order of every backend's scan.

    Each block is scanned from the left on its own, and the result before the block is put in front of each.
    """
    results: list[_T] = []
    for first in range(0, len(values), SCAN_BLOCK):
        before, own = results[-1] if results else start, accumulate(values[first:][:SCAN_BLOCK], combine)
        results += (total if before is None else combine(before, total) for total in own)
    return results
