"""Records as elements. A kernel takes each number in a record as an operand of its own, called a column.

The type of a record says nothing of its layout, so packed and aligned arrays share their kernels.
"""

import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from gompute_py.core.dtypes import NUMBER_KINDS, DType, dtype_kind, dtype_named, element_type

UNREAD = np.dtype("V0")  # the type of a field that has no column, such as a string
MAX_FIELD_ITEMS = 64  # in a field that is itself an array


class Column(NamedTuple):
    """One number or time in a record. `path` holds the names and the positions that lead to it."""

    path: tuple[str | int, ...]
    offset: int
    dtype: DType


def input_type(dtype: DType) -> DType | None:
    """Return the type that a kernel takes for an input of this dtype, or None if it can read none of it."""
    if dtype.names is None:
        return element_type(dtype)
    record = np.dtype([(name, _field_type(dtype[name])) for name in dtype.names])
    return record if record.itemsize else None


def _field_type(dtype: DType) -> DType:
    is_small = 0 < math.prod(dtype.shape) <= MAX_FIELD_ITEMS
    if not is_small or (dtype.shape and dtype_kind(dtype.base) not in NUMBER_KINDS):
        return UNREAD
    return UNREAD if (base := input_type(dtype.base)) is None else np.dtype((base, dtype.shape))


def input_type_named(name: Any) -> DType:
    """Return the type of the inputs that a caller names, or raise TypeError."""
    record = input_type(name) if isinstance(name, np.dtype) and name.names else None
    return dtype_named(name) if record is None else record


def columns_of(dtype: DType) -> list[Column]:
    """Return the columns of an input's dtype, as it lies in memory. A number is its own only column."""
    return list(_columns(dtype, (), 0))


def _placed(record: DType, name: str) -> tuple[DType, int]:
    """Return a field's dtype and its offset."""
    assert record.fields
    return record.fields[name][:2]


def _columns(dtype: DType, path: tuple[str | int, ...], offset: int) -> Iterator[Column]:
    if dtype.names is None:
        yield Column(path, offset, dtype)
    for name in dtype.names or ():
        field, start = _placed(dtype, name)
        if _field_type(field) == UNREAD:
            continue
        for k in range(math.prod(field.shape)):
            place = (*path, name, k) if field.shape else (*path, name)
            yield from _columns(field.base, place, offset + start + k * field.base.itemsize)


def aligned_record(dtype: DType) -> DType | None:
    """Return a record's dtype with aligned and native fields, or None if one of them has no column."""
    if dtype.names is None:
        return None if (field := _field_type(dtype)) == UNREAD else field
    fields = [(name, aligned_record(dtype[name])) for name in dtype.names]
    return None if any(field is None for _, field in fields) else np.dtype(fields, align=True)


def without_objects(record: DType) -> DType:
    """Return a record's dtype with plain bytes in place of each field that holds Python objects."""
    if not record.hasobject:
        return record
    if record.names is None:
        return np.dtype(f"V{record.itemsize}")
    formats, offsets = zip(*(_placed(record, name) for name in record.names), strict=True)
    formats = tuple(map(without_objects, formats))
    return np.dtype(
        {"names": record.names, "formats": formats, "offsets": offsets, "itemsize": record.itemsize}
    )


def is_part_of(record: DType, whole: DType) -> bool:
    """Return whether a record's type is another, apart from any fields that it has no columns for."""
    own, others = ({(column.path, column.dtype) for column in columns_of(each)} for each in (record, whole))
    return record.names == whole.names and own <= others


def first_fields(record: DType) -> Iterator[tuple[DType, str]]:
    """Yield the fields that lead to a record's first column, each with the type that has it."""
    for name in columns_of(record)[0].path:
        if isinstance(name, str):
            yield record, name
            record = record[name]


def narrowed(record: DType, read: Container[tuple[DType, str]]) -> DType:
    """Return an input's type with columns only for the fields that are `read`, each named with its record."""
    if record.names is None:
        return record
    return np.dtype(
        [(name, narrowed(record[name], read) if (record, name) in read else UNREAD) for name in record.names]
    )
