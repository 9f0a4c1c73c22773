"""The numbers, the missing values and the labels of pandas objects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from gompute_py.core.dtypes import (
    BOOL,
    SUPPORTED_NAMES,
    TIME_KINDS,
    Array,
    element_type,
)
from gompute_py.device.metadata import zone_of
from gompute_py.dispatch.operation import Key
from gompute_py.interop.request import Request

_NULLABLE = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
NAMED = (pd.Series, pd.Index)
DROP = "Pass .dropna() or .fillna(value) instead"


def align(objects: dict[Key, Any]) -> dict[Key, Any]:
    """Return the objects aligned as in `a + b + c`. The first one has the labels for the result.

    Unlike a union, `align` pairs duplicate labels, and pairs levels by their names.
    """
    items = list(objects.values())
    if all(has_same_labels(items[0], item) for item in items[1:]):
        return objects
    aligned = items[:1]
    for item in items[1:]:
        pairs = [other.align(item, join="outer") for other in aligned]
        first, *others = *(pair[0] for pair in pairs), pairs[0][1]
        for axis, labels in enumerate(first.axes):  # equal labels may have other names, and so join otherwise
            others = [other.set_axis(labels, axis=axis) for other in others]
        aligned = [first, *others]
    return dict(zip(objects, aligned, strict=True))


def has_same_labels(first: Any, other: Any) -> bool:
    """Return whether `align` would leave both objects as they are."""
    return bool(first.index.equals(other.index) and (first.ndim == 1 or first.columns.equals(other.columns)))


def is_plain(value: Any) -> bool:
    """Return whether NumPy can hold a frame as it is."""
    dtypes = set(value.dtypes) if value.ndim == 2 else set()
    return len(dtypes) <= 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes)


def has_mask(column: Any) -> bool:
    return isinstance(column, _NULLABLE) or isinstance(column.dtype, pd.ArrowDtype)


def column_of(value: Any) -> Any:
    """Return the ExtensionArray behind a Series or an Index. A MultiIndex has none, and is refused later."""
    return value.array if isinstance(value, NAMED) and not isinstance(value, pd.MultiIndex) else value


def numbers_in(column: Any, request: Request, key: Key) -> Array:
    """Return the numbers in a column, with zeros or NaT in its gaps."""
    if isinstance(column, pd.arrays.DatetimeArray) and column.tz is not None:
        column = column.tz_convert(None)
    dtype = column.dtype if isinstance(column.dtype, np.dtype) else getattr(column.dtype, "numpy_dtype", None)
    if dtype is None or element_type(dtype) is None:
        raise TypeError(
            f"{request.path(key)} has dtype {column.dtype}, and must hold one of: {SUPPORTED_NAMES}. "
            "Use .astype"
        )
    if not has_mask(column):
        return np.asarray(column)
    if dtype.kind in TIME_KINDS:  # pandas would make objects of Arrow's dates.
        return np.asarray(column.__arrow_array__())
    array: Array = column.to_numpy(dtype, na_value=dtype.type(0))
    return array


def zones_in(objects: Mapping[Key, Any]) -> list[tuple[Key, Any]]:
    """Return the zone, or None, of each column of dates in these objects."""
    return [
        (key, zone_of(dtype))
        for key, value in objects.items()
        for dtype in (value.dtypes if value.ndim == 2 else [value.dtype])
        if dtype.kind == "M"
    ]


def in_zone(zone: Any, result: Any) -> Any:
    """Return a result whose dates, which are in UTC, are shown in a zone."""
    if isinstance(result, pd.DataFrame):
        result = result.copy(deep=False)
        for k, (_, column) in enumerate(result.items()):
            result.isetitem(k, in_zone(zone, column).array)
        return result
    if result.dtype.kind != "M":
        return result
    if result.ndim > 1:
        raise TypeError("an array of several axes cannot keep the time zone of its dates. Leave out keepdims")
    if not result.ndim:
        return pd.Timestamp(result[()]).tz_localize("UTC").tz_convert(zone)
    zoned = pd.Series(result, copy=False).dt.tz_localize("UTC").dt.tz_convert(zone)
    if isinstance(result, pd.Series):
        return zoned
    return pd.Index(zoned) if isinstance(result, pd.Index) else zoned.array


def unwrapped(request: Request, objects: Mapping[Any, Any]) -> Request:
    """Return the request with ndarrays for these objects, for a use that has no place for a gap."""
    return request.replaced({key: _complete_array(value, request, key) for key, value in objects.items()})


def _complete_array(value: Any, request: Request, key: Key) -> Array:
    """Return the numbers in a column or a frame, and raise if any is missing."""
    array, gaps = numbers_and_gaps(value, request, key)
    if gaps is not None:
        raise TypeError(f"{request.path(key)} has missing values, which would be lost. {DROP}")
    return array


def numbers_and_gaps(value: Any, request: Request, key: Key) -> tuple[Array, Array | None]:
    """Return the numbers in a column or a frame, and where they are missing, if any is."""
    if value.ndim == 2 and is_plain(value):
        return np.asarray(value), None
    if value.ndim == 1:
        array = numbers_in(column := column_of(value), request, key)
        return array, gaps if has_mask(column) and (gaps := np.asarray(column.isna())).any() else None
    arrays, found = zip(*(numbers_and_gaps(column, request, key) for _, column in value.items()), strict=True)
    if len({array.dtype for array in arrays}) > 1:
        raise TypeError(f"{request.path(key)} has columns of several dtypes. Give them one with .astype")
    if all(each is None for each in found):
        return np.stack(arrays, axis=1), None
    none = np.zeros(len(value), BOOL)
    return np.stack(arrays, axis=1), np.stack([none if each is None else each for each in found], axis=1)
