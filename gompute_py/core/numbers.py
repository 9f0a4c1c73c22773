"""Checks one number or time from a caller against the type that is wanted, and casts arrays on the host."""

import datetime
import operator
from contextlib import suppress
from typing import Any

import numpy as np

from gompute_py.core.dtypes import (
    I64,
    NUMBER_KINDS,
    TIME_KINDS,
    Array,
    DType,
    ScalarType,
    dtype_kind,
    fits,
    int_range,
    kind_rank,
    short_name,
    type_of_number,
)


def checked_number(wanted: ScalarType, value: Any, path: str) -> Any:
    """Return the value as the wanted type. It may be rounded, but may neither change kind nor overflow."""
    given = type_of_number(value)
    if given and wanted.is_time and given.kind == wanted.kind:
        return _in_unit(value, wanted.dtype, path)
    if given is None or wanted.kind not in NUMBER_KINDS or kind_rank(given.dtype) > kind_rank(wanted.dtype):
        raise TypeError(f"{path} must be {wanted}, not {described(value)}")
    if wanted.weak and wanted.kind == "i":
        return int(value)
    number = convert_number(value, wanted.dtype, path)
    if wanted.kind in "fc" and not np.isfinite(number) and np.isfinite(complex(value)):
        raise OverflowError(f"{path} is {value}, which does not fit {wanted}")
    return number.item() if wanted.weak else number


def _in_unit(time: Any, dtype: DType, path: str) -> Any:
    if time.dtype == dtype:
        return time
    if np.isnat(time):
        return np.array("NaT", dtype)[()]
    with suppress(TypeError, OverflowError):
        converted = time.astype(dtype, casting="same_kind")
        if converted.dtype == dtype and (time.dtype.str[3:] == "" or converted.astype(time.dtype) == time):
            return converted
    raise TypeError(f"{path} is {time}, which {dtype} cannot hold exactly. Convert it with .astype")


def is_python_time(value: Any) -> bool:
    return isinstance(value, datetime.date | datetime.timedelta)


def is_scalar(value: Any) -> bool:
    """Return whether a value is one number or one time, of Python's or of NumPy's."""
    return type_of_number(value) is not None or is_python_time(value)


def numpy_time(value: Any, path: str) -> Any:
    """Return a date or a duration of Python's or of pandas' as NumPy's scalar."""
    if getattr(value, "tzinfo", None) is not None:
        raise TypeError(
            f"{path} has a time zone, which a datetime64 lacks. Convert it to UTC, and drop the zone"
        )
    if hasattr(value, "to_numpy"):
        return value.to_numpy()
    if not isinstance(value, datetime.timedelta):
        return np.datetime64(value)
    count = value // datetime.timedelta(microseconds=1)
    return np.timedelta64(int(convert_number(count, I64, f"{path}, in microseconds,")), "us")


def convert_number(value: Any, dtype: DType, path: str) -> Any:
    """Return a number as a NumPy scalar of a dtype of its own kind or of a higher one."""
    if dtype.kind in "iu" and not fits(int(value), dtype):
        raise OverflowError(f"{path} is {value}, which does not fit {short_name(dtype)}")
    try:
        with np.errstate(all="ignore"):
            return dtype.type(value)
    except OverflowError:
        raise OverflowError(f"{path} is too large for {short_name(dtype)}") from None


def whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def copy_cast(target: Array, source: Array, where: Any = True) -> None:
    """Do as `np.copyto` does, with the casts of a kernel: they never warn, and a float saturates."""
    if source.dtype.kind == "c" and target.dtype.kind not in "cb":
        source = source.real
    with np.errstate(all="ignore"):
        if dtype_kind(source.dtype) == "f" and target.dtype.kind in "iu":
            (low, high), wide = int_range(target.dtype), source.astype(np.float64)
            inside = np.where((float(low) < wide) & (wide < float(high + 1)), wide, 0).astype(target.dtype)
            source = np.where(wide <= float(low), low, np.where(wide >= float(high + 1), high, inside))
        np.copyto(target, source, casting="unsafe", where=where)


def cast_array(source: Array, dtype: DType, order: Any = "K") -> Array:
    """Return a new array with the values of `copy_cast`."""
    copy_cast(result := np.empty_like(source, dtype, order), source)
    return result


def same_bits(a: Array, b: Array) -> Array:
    """Return whether each pair of elements has the same bits. Any NaN matches any other."""
    if a.dtype.kind in TIME_KINDS:
        a, b = a.view(I64), b.view(I64)
    same = np.ones(a.shape, bool)
    for x, y in ((a.real, b.real), (a.imag, b.imag)):
        same &= ((x == y) & (np.signbit(x) == np.signbit(y))) | ((x != x) & (y != y))
    return same


def described(value: object) -> str:
    shown = repr(value)
    return f"{type(value).__name__} {shown}" if len(shown) <= 40 else type(value).__name__
