"""Searching, interpolating and summing over a sequence.

A sorted sequence comes as a function that reads an entry, its length as an i64, and its `levels`. Those are
the places of the length's bits, highest first.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from gompute_py.mathlib.formats import Integer, Real, sloped_as

Reader: TypeAlias = Callable[[Integer], Any]


def levels_of(length: Integer) -> range:
    return range(np.frexp(np.float64(length))[1] - 1, -1, -1)


def _is_before(x: Real, y: Real) -> Any:
    """Compare in NumPy's sorting order, which has NaN last."""
    return (x < y) | ((y != y) & (x == x))


def search(read: Reader, length: Integer, levels: Iterable[int], x: Real, right: bool) -> Integer:
    """Count the entries before `x`, by a bisection that takes the same steps for every `x`."""
    count: Integer = np.int64(0)
    for level in levels:
        probe = np.minimum(count + (np.int64(1) << level), length)
        entry = read(probe - 1)
        count = np.where(~_is_before(x, entry) if right else _is_before(entry, x), probe, count)
    return count


def interpolate(
    read_x: Reader, read_y: Reader, length: Integer, levels: Iterable[int], x: Real, left: Any, right: Any
) -> Any:
    """Return `np.interp` with NumPy's roundings, for a sequence that is not empty."""
    count = search(read_x, length, levels, x, True)
    below, above = np.maximum(count - 1, 0), np.minimum(count, length - 1)
    x0, x1, y0, y1 = read_x(below), read_x(above), read_y(below), read_y(above)
    if y0.itemsize == 16:
        inverse = 1 / (x1 - x0)
        real = _on_line(x - x0, x - x1, y0.real, y1.real, (y1.real - y0.real) * inverse)
        imag = _on_line(x - x0, x - x1, y0.imag, y1.imag, (y1.imag - y0.imag) * inverse)
        between = np.complex128(real, imag)
    else:
        between = _on_line(x - x0, x - x1, y0, y1, (y1 - y0) / (x1 - x0))
    inside = np.where(count == length, y0, sloped_as(np.where(x == x0, y0, between), between))
    result = np.where(count == 0, left, np.where((count == length) & (x > x0), right, inside))
    return np.where((x != x) & (length > 1), x, result)


def _on_line(from_start: Real, from_end: Real, start: Real, end: Real, slope: Real) -> Real:
    """Return a point of a line. If one end is infinite, the other may still give a number."""
    forward, backward = slope * from_start + start, slope * from_end + end
    return np.where(
        forward == forward, forward, np.where((backward != backward) & (start == end), start, backward)
    )


def horner(coefficients: Iterable[Any], x: Any, total: Any) -> Any:
    """Continue a polynomial's value from `total`, with the highest power first, and no fused step."""
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def rising_horner(coefficients: Any, x: Any, kind: type) -> Any:
    """Return the value of a polynomial whose coefficients are in an array, with the constant term first."""
    total = kind(coefficients[-1]) + x * 0
    for position in range(len(coefficients) - 2, -1, -1):
        total = total * x + kind(coefficients[position])
    return total


def bin_of(edge: Reader, bins: int, low: float, high: float, scale: float, x: Real, inside: Any) -> Integer:
    """Return the bin whose edges hold `x`, or -1 unless it is `inside`. The last holds its upper edge too.

    `scale` keeps the width of the range finite.
    """
    if not inside:
        return np.int64(-1)
    # The edges are rounded, so an estimate may be one bin out.
    estimate = np.int64((np.float64(x) * scale - low * scale) / (high * scale - low * scale) * bins)
    number = np.minimum(np.maximum(estimate, 0), bins - 1)
    is_above = (x >= edge(number + 1)) & (number < bins - 1)
    return np.int64(number + is_above - (x < edge(number)))


# The rest take a row.


def left_sum(row: Any, /, start: Any = 0) -> Any:
    for item in row:
        start = start + item
    return start


def left_extreme(choose: Callable[[Any, Any], Any], row: Any) -> Any:
    best = row[0]
    for item in row[1:]:
        best = choose(best, item)
    return best


def accumulate(ufunc: np.ufunc, result: Any, row: Any) -> Any:
    """Fill `result` with a row's running totals, from the left."""
    total = result.dtype.type(0)
    for k in range(len(row)):
        total = ufunc(total, row[k]) if k else result.dtype.type(row[k])
        result[k] = total
    return result
