"""Turns a Polars column into an ndarray, and results into a column."""

from typing import Any

import polars as pl

from gompute_py.core.dtypes import Array
from gompute_py.interop.times import in_units

_UNITS = "ms", "us", "ns"


def values_of(column: Any, path: str) -> Array:
    """Return a column's values, with zeros for its nulls. One in a single chunk with no nulls is not copied.

    The exceptions are bools, which Polars packs into bits, and dates, which it keeps in 32 bits.
    """
    dtype = column.dtype
    is_number = dtype.is_float() or (dtype.is_integer() and "128" not in str(dtype))
    if not (is_number or dtype in (pl.Boolean, pl.Date, pl.Datetime, pl.Duration)):
        raise TypeError(f"{path} has dtype {dtype}, and must hold numbers, dates or durations. Use .cast")
    plain = column if is_number else column.to_physical()
    values: Array = (plain.fill_null(strategy="zero") if plain.null_count() else plain).to_numpy()
    if is_number or dtype == pl.Boolean:
        return values
    if dtype == pl.Date:
        return values.astype("M8[D]")
    return values.view(f"{'M' if dtype == pl.Datetime else 'm'}8[{dtype.time_unit}]")


def to_series(result: Any, valid: Any, zone: Any, name: str) -> Any:
    """Return a kernel's arrays as a column, which is null wherever `valid` is false. A tuple is a struct."""
    if not isinstance(result, tuple):
        return _with_nulls(_column(result, zone, name), valid)
    names = getattr(result, "_fields", None) or [f"field_{k}" for k in range(len(result))]
    fields = {key: _column(values, zone, name) for key, values in zip(names, result, strict=True)}
    return _with_nulls(pl.DataFrame(fields).to_struct(), valid)


def _with_nulls(column: Any, valid: Any) -> Any:
    return column if valid is None else column.zip_with(valid, column.clear(1))


def _column(values: Array, zone: Any, name: str) -> Any:
    if (kind := values.dtype.kind) == "c":
        raise TypeError(f"{name} gives a complex number, which Polars cannot hold. Return its two parts")
    dtype = in_units(values.dtype, ("D", *_UNITS) if kind == "M" else _UNITS, name)
    column = pl.Series(values.astype(dtype, copy=False))  # NaT becomes null.
    if zone is None or column.dtype != pl.Datetime:
        return column
    return column.dt.replace_time_zone("UTC").dt.convert_time_zone(str(zone))
