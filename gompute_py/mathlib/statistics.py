"""The accumulators of `g.mean`, `g.var`, `g.std`, `g.argmin` and `g.argmax`.

Each statistic has a function that makes one element an accumulator, one that combines two accumulators, and
one that gives the result. Kernels inline them, and `reference` runs them on NumPy's scalars.

A count is a float. The tree adds counts in groups, so one is exact until it is too large for that to matter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Totals = tuple[Any, ...]


class Rules(NamedTuple):
    """Each function also takes `skipna`. The result is negative where a position has no element."""

    enter: Callable[[Any, Any, bool], Totals]  # takes an element and its position
    combine: Callable[[Totals, Totals, bool], Totals]
    finish: Callable[[Totals, bool, float], Any]  # also takes `ddof`


def _counted(x: Any, skipna: bool) -> Totals:
    """Return what an element adds to a count, and the element, or zeros for one that is skipped."""
    real = np.int64 if isinstance(x, np.timedelta64) else np.real(x).dtype.type
    if skipna and x != x:
        return real(0), x.dtype.type(0)
    return real(1), x


def _enter_mean(x: Any, position: Any, skipna: bool) -> Totals:
    return _counted(x, skipna)


def _combine_means(a: Totals, b: Totals, skipna: bool) -> Totals:
    return a[0] + b[0], a[1] + b[1]


def _mean(totals: Totals, skipna: bool, ddof: float) -> Any:
    return (0 + totals[1]) / totals[0]


def _dot(x: Any, y: Any) -> Any:
    return x.real * y.real + x.imag * y.imag if np.iscomplexobj(x) else x * y


def _scaled(x: Any, factor: Any) -> Any:
    return x.dtype.type(complex(x.real * factor, x.imag * factor)) if np.iscomplexobj(x) else x * factor


def _enter_spread(x: Any, position: Any, skipna: bool) -> Totals:
    """Return the count, a pivot, the mean's distance from the pivot, and the sum of squared deviations.

    The pivot is an element. A mean that is kept beside it stays accurate however far both are from zero.
    """
    count, pivot = _counted(x, skipna)
    zero = pivot - pivot  # It is NaN for an infinity, whose variance is NaN too.
    return count, pivot, x.dtype.type(0), zero.real + zero.imag if np.iscomplexobj(x) else zero


def _combine_spreads(a: Totals, b: Totals, skipna: bool) -> Totals:
    """Merge two groups by the update of Chan, Golub and LeVeque."""
    count, pivot, mean = a[0] + b[0], a[1], a[2]
    if skipna and a[0] == 0:
        pivot, mean = b[1], b[2]
    gap = (b[1] - pivot) + (b[2] - mean)
    step = _scaled(gap, b[0] / (max(count, 1) if skipna else count))
    return count, pivot, mean + step, a[3] + b[3] + _dot(gap, step) * a[0]


def _variance(totals: Totals, skipna: bool, ddof: float) -> Any:
    count, squares = totals[0], totals[3]
    freedom = count - ddof
    if skipna and (freedom <= 0 or count == 0):
        return squares.dtype.type(np.nan)
    return squares / max(freedom, 0)


def _deviation(totals: Totals, skipna: bool, ddof: float) -> Any:
    return np.sqrt(_variance(totals, skipna, ddof))


def _enter_position(x: Any, position: Any, skipna: bool) -> Totals:
    return x, position


def _better(a: Totals, b: Totals, a_wins: Any, b_wins: Any, skipna: bool) -> Totals:
    """Return the winner, or else the earlier. A NaN beats every number unless it is skipped."""
    a_lacks, b_lacks = a[0] != a[0], b[0] != b[0]
    if np.iscomplexobj(a[0]):
        a_wins, b_wins = a_wins & ~(a_lacks | b_lacks), b_wins & ~(a_lacks | b_lacks)
    if skipna:
        a_lacks, b_lacks = b_lacks, a_lacks
    a_wins, b_wins = a_wins | (a_lacks & ~b_lacks), b_wins | (b_lacks & ~a_lacks)
    return b if b_wins | (~a_wins & (b[1] < a[1])) else a


def _is_less(x: Any, y: Any) -> Any:
    """Compare as NumPy does, which orders complex numbers by their real parts first."""
    return (x.real < y.real) | ((x.real == y.real) & (x.imag < y.imag)) if np.iscomplexobj(x) else x < y


def _combine_least(a: Totals, b: Totals, skipna: bool) -> Totals:
    return _better(a, b, _is_less(a[0], b[0]), _is_less(b[0], a[0]), skipna)


def _combine_greatest(a: Totals, b: Totals, skipna: bool) -> Totals:
    return _better(a, b, _is_less(b[0], a[0]), _is_less(a[0], b[0]), skipna)


def _position(totals: Totals, skipna: bool, ddof: float) -> Any:
    return np.int64(-1) if skipna and totals[0] != totals[0] else totals[1]


RULES = {
    "mean": Rules(_enter_mean, _combine_means, _mean),
    "var": Rules(_enter_spread, _combine_spreads, _variance),
    "std": Rules(_enter_spread, _combine_spreads, _deviation),
    "argmin": Rules(_enter_position, _combine_least, _position),
    "argmax": Rules(_enter_position, _combine_greatest, _position),
}
