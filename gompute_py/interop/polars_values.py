"""Turns a Polars column into an ndarray, and results into a column."""

from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from gompute_py.core.dtypes import BOOL, ELEMENT_TYPES, F32, I32, Array, DType, is_bfloat16
from gompute_py.interop.arrow_stream import read_chunks
from gompute_py.interop.times import in_units

_UNITS = "ms", "us", "ns"
_STORED = {dtype.name.title().replace("Uint", "UInt"): dtype for dtype in ELEMENT_TYPES}
_STORED |= {"Boolean": BOOL, "Date": I32}


def _stored_dtype(dtype: Any, path: str) -> DType:
    if isinstance(dtype, pl.Datetime | pl.Duration):
        return np.dtype(f"{'M' if isinstance(dtype, pl.Datetime) else 'm'}8[{dtype.time_unit}]")
    if (stored := _STORED.get(type(dtype).__name__)) is None:
        raise TypeError(f"{path} has dtype {dtype}, and must hold numbers, dates or durations. Use .cast")
    return stored


def read_column(column: Any, path: str) -> tuple[Array, Array | None]:
    """Return a column's values, and which are not null, if any is. The value behind a null may be anything.

    A column in one chunk is not copied, unless it holds bools or dates, which NumPy stores in another way.
    """
    dtype = _stored_dtype(kind := column.dtype, path)
    if not column.null_count():
        return column.to_numpy(), None
    ((values, valid),) = read_chunks(column.rechunk() if column.n_chunks() > 1 else column, dtype)
    return values.astype("M8[D]") if isinstance(kind, pl.Date) else values, valid


def to_series(result: Any, valid: Array | None, zone: Any, name: str) -> Any:
    """Return a kernel's arrays as a column, which is null wherever `valid` is false. A tuple is a struct."""
    if not isinstance(result, tuple):
        return _with_nulls(_column(result, zone, name), valid)
    names = getattr(result, "_fields", None) or [f"field_{k}" for k in range(len(result))]
    fields = {key: _column(values, zone, name) for key, values in zip(names, result, strict=True)}
    return _with_nulls(pl.DataFrame(fields).to_struct(), valid)


def _with_nulls(column: Any, valid: Array | None) -> Any:
    return column if valid is None else column.zip_with(pl.Series(valid), _one_null(column.dtype))


@lru_cache(maxsize=64)
def _one_null(dtype: Any) -> Any:
    return pl.Series([None], dtype=dtype)


def _column(values: Array, zone: Any, name: str) -> Any:
    if (kind := values.dtype.kind) == "c":
        raise TypeError(f"{name} gives a complex number, which Polars cannot hold. Return its two parts")
    values = values.astype(F32) if is_bfloat16(values.dtype) else values  # Polars has no bf16.
    values = in_units(values, ("D", *_UNITS) if kind == "M" else _UNITS, name)
    column = pl.Series(values)  # NaT becomes null, and so would a date that 32 bits cannot hold.
    if column.null_count() and column.null_count() != np.count_nonzero(np.isnat(values)):
        raise OverflowError(f"{name} gives a date that is too far off for Polars. Check its unit")
    if zone is None or column.dtype != pl.Datetime:
        return column
    return column.dt.replace_time_zone("UTC").dt.convert_time_zone(str(zone))
