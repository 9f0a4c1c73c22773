"""NumPy's functions that take a whole sequence of numbers, which may be a tuple or a `g.Array`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from gompute_py.core.dtypes import (
    BOOL,
    C128,
    F32,
    F64,
    I64,
    Array,
    DType,
    dtype_kind,
    is_half,
    short_name,
)
from gompute_py.core.recipes import histogram_edges
from gompute_py.frontend import tables, ufuncs
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert
from gompute_py.frontend.library_calls.arguments import real_number
from gompute_py.frontend.objects import Builtin, item_at
from gompute_py.frontend.results import strengthened
from gompute_py.frontend.values import (
    Refusal,
    Scalar,
    Struct,
    Value,
    as_number,
    constant_of,
    describe,
    is_tuple,
    strong,
)
from gompute_py.ir.program import Fault, Op
from gompute_py.mathlib import sequences

# These give the same result in any order, so NumPy's own order cannot show.
_REDUCIBLE = (
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
    *(np.minimum, np.maximum, np.fmin, np.fmax),
)


@dataclass(frozen=True)
class _Sequence:
    """A sequence as `np.asarray` would hold it. It has the `items` of a tuple, or else a `table`."""

    dtype: DType
    items: tuple[Scalar, ...] = ()
    table: Struct | None = None

    def length(self, b: Builder) -> Scalar:
        return convert(b, len(self.items) if self.table is None else tables.length_of(self.table), I64)

    def levels(self, b: Builder) -> Value:
        if self.table is None:
            return Struct(tuple, tuple(reversed(range(len(self.items).bit_length()))))
        return b.call(sequences.levels_of, self.length(b))

    def constants(self) -> Array | None:
        parts = [part for x in self.items for part in x.parts]
        if not parts or any(part.op is not Op.CONSTANT for part in parts):
            return None
        return np.array([part.value for part in parts]).view(self.dtype)

    def reader(self, b: Builder, dtype: DType) -> Builtin:
        """Return the function from a position that is in bounds to its entry, as a `dtype`."""
        if (table := self.table) is not None:
            return Builtin("an entry", lambda b, at: convert(b, tables.element_at(b, table, at.node), dtype))
        items = tuple(convert(b, x, dtype) for x in self.items)
        return Builtin("an entry", lambda b, at: item_at(b, items, at.node))


def _sequence(b: Builder, value: Value, user: str) -> _Sequence:
    if tables.is_table(value) and len(tables.shape_of(value)) == 1:
        return _Sequence(tables.dtype_of(value), table=value)
    if isinstance(value, Struct) and value.cls is range:
        value = b.call(tuple, value)
    if not is_tuple(value):
        raise Refusal(f"{user} needs a 1-D sequence, and got {describe(value)}. Pass a tuple or a g.Array.")
    items = [strengthened(b, as_number(x, user)[0]) for x in value.items]
    dtype = np.result_type(*{x.type.dtype for x in items}) if items else F64
    return _Sequence(dtype, tuple(convert(b, x, dtype) for x in items))


def _of_constants(b: Builder, values: Array) -> _Sequence:
    return _Sequence(values.dtype, tuple(map(b.number, values)))


def _sorted(b: Builder, value: Value, user: str) -> _Sequence:
    return _checked_order(_sequence(b, value, user), user)


def _checked_order(entries: _Sequence, user: str) -> _Sequence:
    if entries.dtype.kind == "c":
        raise Refusal(
            f"{user} needs real numbers to search, and got {short_name(entries.dtype)}. Take .real."
        )
    if (known := entries.constants()) is not None and not np.array_equal(
        np.sort(known), known, equal_nan=True
    ):
        raise Refusal(f"{user} needs an increasing sequence, and this one is not sorted. Sort it first.")
    return entries


def _searchsorted(b: Builder, a: Value, v: Value, side: Value = "left", sorter: Value = None) -> Value:
    if not isinstance(side, str) or side not in ("left", "right"):
        raise Refusal("the side of np.searchsorted must be 'left' or 'right'. Write it as a literal.")
    if sorter is not None:
        raise Refusal("np.searchsorted takes no sorter in kernels. Sort the sequence first.")
    entries, v = _sorted(b, a, "np.searchsorted"), strengthened(b, real_number(v, "np.searchsorted")[0])
    dtype = np.promote_types(entries.dtype, v.type.dtype)
    layout = entries.reader(b, dtype), entries.length(b), entries.levels(b)
    return b.call(sequences.search, *layout, convert(b, v, dtype), side == "right")


def _interp(
    b: Builder, x: Value, xp: Value, fp: Value, left: Value = None, right: Value = None, period: Value = None
) -> Value:
    x = convert(b, real_number(x, "np.interp")[0], F64)
    xs, ys = _sequence(b, xp, "np.interp"), _sequence(b, fp, "np.interp")
    length = xs.length(b)
    mismatch = b.op(Op.OR, b.op(Op.EQ, length.node, 0), b.op(Op.NE, length.node, ys.length(b).node))
    if (mismatch.op is Op.CONSTANT and mismatch.value) or any(not (s.table or s.items) for s in (xs, ys)):
        raise Refusal("np.interp needs as many values as points, and at least one. Make xp and fp match.")
    b.fail_if(mismatch, Fault.UNEQUAL_LENGTHS)
    dtype = C128 if ys.dtype.kind == "c" else F64
    if period is not None:
        span, (xs, ys), left, right = *_periodic(b, period, xs, ys), None, None
        x, length = ufuncs.apply(b, np.remainder, x, span), xs.length(b)
    read_x, read_y = _checked_order(xs, "np.interp").reader(b, F64), ys.reader(b, dtype)
    ends = convert(b, 0, I64), ufuncs.apply(b, np.subtract, length, 1)
    beyond = (
        b.call(read_y, end) if given is None else convert(b, given, dtype)
        for given, end in zip((left, right), ends, strict=True)
    )
    return b.call(sequences.interpolate, read_x, read_y, length, xs.levels(b), x, *beyond)


def _periodic(b: Builder, period: Value, xs: _Sequence, ys: _Sequence) -> tuple[float, list[_Sequence]]:
    """Return the period, and the points sorted within it, with one more beyond each end."""
    span, points, values = constant_of(real_number(period, "np.interp")[0]), xs.constants(), ys.constants()
    if not span or points is None or values is None or points.dtype.kind == "c":
        raise Refusal(
            "np.interp with a period needs constants for xp and fp, and a constant period other than zero. "
            "Otherwise pass x % period, and points that cover one period."
        )
    span = float(abs(span))
    with np.errstate(all="ignore"):
        points = points.astype(F64) % span
    order = np.argsort(points)[np.arange(-1, len(points) + 1) % len(points)]
    points = points[order]
    points[[0, -1]] += -span, span
    return span, [_of_constants(b, points), _of_constants(b, values[order])]


def bin_number(b: Builder, x: Value, bins: int, limits: tuple[Any, Any]) -> Value:
    """Return the bin that `np.histogram` counts a value in, or -1. NumPy itself gives the bins' edges."""
    x = strengthened(b, real_number(x, "a histogram")[0])
    try:
        edges = histogram_edges(x.type.dtype, bins, limits)
    except ValueError as error:
        raise Refusal(f"{error} The values are {x.type}, so use fewer bins or a wider type.") from None
    edges = edges.astype(F32) if is_half(edges.dtype) else edges
    edge = Builtin("an edge", lambda b, at: strong(b.lookup(edges, at.node)))
    low, high, value = float(edges[0]), float(edges[-1]), convert(b, x, edges.dtype)
    # NumPy compares an integer with an integer limit exactly, where both may be too large for a float.
    is_exact = x.type.kind in "iu" and limits[0] != limits[1]
    above, below = (
        b.call(test, x, int(limit))
        if is_exact and isinstance(limit, int | np.integer)
        else b.call(test, value, end)
        for test, limit, end in zip((np.greater_equal, np.less_equal), limits, (low, high), strict=True)
    )
    inside, scale = b.call(np.logical_and, above, below), 0.5 if math.isinf(high - low) else 1.0
    return b.call(sequences.bin_of, edge, bins, low, high, scale, value, inside)


def _polyval(b: Builder, p: Value, x: Value) -> Value:
    terms, x = _sequence(b, p, "np.polyval"), strengthened(b, as_number(x, "np.polyval")[0])
    return b.call(sequences.horner, terms.table or Struct(tuple, terms.items), x, convert(b, 0, x.type.dtype))


def _rising_polyval(b: Builder, x: Value, c: Value, tensor: Value = True) -> Value:
    user = "np.polynomial.polynomial.polyval"
    terms, x = _sequence(b, c, user), as_number(x, user)[0]
    if not (terms.table or terms.items):
        raise Refusal(f"{user} needs a coefficient. Give it one.")
    dtype = terms.dtype if dtype_kind(terms.dtype) in "fc" else F64
    if terms.table:
        return b.call(sequences.rising_horner, terms.table, x, dtype.type)
    return b.call(
        sequences.horner, Struct(tuple, tuple(convert(b, t, dtype) for t in terms.items[::-1])), x, 0
    )


def _reduce(b: Builder, ufunc: Value, /, array: Value, axis: Value = 0) -> Value:
    if not any(ufunc is known for known in _REDUCIBLE):
        raise Refusal(
            "in kernels, only the logical and bitwise ufuncs, np.minimum, np.maximum, np.fmin and np.fmax "
            "have a reduce. Use functools.reduce, which folds from the left."
        )
    user = f"np.{ufunc.__name__}.reduce"
    if not is_tuple(array):
        raise Refusal(f"{user} needs a tuple, and got {describe(array)}. To reduce an array, use g.reduce.")
    if axis is not None and constant_of(axis) not in (0, -1):
        raise Refusal(f"{user} has only axis 0 to reduce. Leave the axis out.")
    items = _sequence(b, array, user).items
    if ufunc in _REDUCIBLE[:3]:
        return reduce(partial(ufuncs.apply, b, ufunc), items, convert(b, ufunc.identity, BOOL))
    if not items:
        raise Refusal(f"{user} of an empty tuple has no value. Give it an item.")
    return reduce(partial(ufuncs.apply, b, ufunc), items)


HANDLERS: dict[Any, Callable[..., Value]] = {
    np.searchsorted: _searchsorted,
    np.interp: _interp,
    np.polyval: _polyval,
    polynomial.polyval: _rising_polyval,
    np.ufunc.reduce: _reduce,
}
