"""An element of a record array. It is a `Struct` of a `Constant` of its type, and then its fields."""

from collections.abc import Iterator
from itertools import islice
from math import prod

import numpy as np

from gompute_py.core.dtypes import DType
from gompute_py.core.records import MAX_FIELD_ITEMS, UNREAD
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.constructs import arrays
from gompute_py.frontend.values import (
    Constant,
    Kind,
    PythonError,
    Refusal,
    Struct,
    Value,
    constant_of,
    describe,
)


def from_columns(dtype: DType, columns: Iterator[Value]) -> Value:
    """Return the element of an input's type that the next columns make up."""
    if dtype == UNREAD:
        return None
    if dtype.shape:
        return Struct(tuple, tuple(islice(columns, prod(dtype.shape))))
    if dtype.names is None:
        return next(columns)
    return Struct(Record, (Constant(dtype), *(from_columns(dtype[name], columns) for name in dtype.names)))


def record_type(record: Struct) -> DType:
    dtype: DType = record.items[0].value
    return dtype


def field_names(record: Struct) -> tuple[str, ...]:
    return record_type(record).names or ()


def _field(b: Builder, record: Struct, name: str) -> Value:
    dtype, value = record_type(record), record.items[1 + field_names(record).index(name)]
    if dtype[name] == UNREAD:
        raise Refusal(
            f"the field {name!r} is not a number, a time, a record of those, or an array of up to "
            f"{MAX_FIELD_ITEMS} numbers, so a kernel cannot read it. Convert it before the call."
        )
    b.fields_read.add((dtype, name))
    if not dtype[name].shape:
        return value
    return arrays.read_only(b, arrays.of_items(b, value.items, dtype[name].shape))


def _no_field(record: Struct, name: str) -> str:
    return f"the record has no field {name!r}. Its fields are: {', '.join(field_names(record))}."


class Record(Kind):
    python_type, noun = np.record, "a record"
    mismatch = "{name} holds records of two types. Use each inside its own branch."

    @classmethod
    def items(cls, b: Builder, value: Struct) -> tuple[Value, ...]:
        return tuple(_field(b, value, name) for name in field_names(value))

    @classmethod
    def item(cls, b: Builder, value: Struct, index: Value) -> Value:
        names = field_names(value)
        if type(index) is str:
            if index not in names:
                raise PythonError(ValueError, _no_field(value, index))
            return _field(b, value, index)
        if type(position := constant_of(index)) is not int:
            b.unroll_loops(len(names))
            raise Refusal(
                f"a record takes a name or a constant position, not {describe(index)}. Name a field."
            )
        if not -len(names) <= position < len(names):
            raise PythonError(IndexError, f"the record has only {len(names)} fields. Use a smaller index.")
        return _field(b, value, names[position])

    @classmethod
    def store(cls, b: Builder, value: Struct, index: Value, item: Value) -> None:
        raise Refusal("a kernel cannot change a record. Return the value, and pass out=array['field'].")

    @classmethod
    def attribute(cls, b: Builder, value: Struct, name: str) -> Value:
        is_field = name in field_names(value)
        if hasattr(np.record, name):  # In Python, it would hide the field.
            fix = f"Write [{name!r}] to read the field" if is_field else "Read one of its fields"
            raise Refusal(f"'{name}' is an attribute of NumPy's records, which kernels do not read. {fix}.")
        if not is_field:
            raise PythonError(AttributeError, _no_field(value, name))
        return _field(b, value, name)

    @classmethod
    def truth(cls, b: Builder, value: Struct) -> Value:
        raise Refusal("a record has no truth value in kernels. Test one of its fields.")
