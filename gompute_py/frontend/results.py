"""The casts that a spec's annotations ask for."""

import numpy as np

from gompute_py.core.dtypes import DType, ScalarType, kind_rank, short_name
from gompute_py.core.params import ArrayType, ConstantType, ParamType, StructType, is_constant
from gompute_py.core.records import is_part_of
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import as_type, convert, exact, parts_as
from gompute_py.frontend.constructs.records import Record, record_type
from gompute_py.frontend.tables import dtype_of, is_table, shape_of
from gompute_py.frontend.values import (
    Refusal,
    Scalar,
    Struct,
    Value,
    as_element,
    describe,
    is_computed_int,
    is_tuple,
    kind_of,
)


def cast_result(b: Builder, declared: DType | tuple[DType | None, ...] | None, value: Value) -> Value:
    """Check one value that a spec returns, and cast it to the declared type."""
    if value is None:
        raise Refusal("the kernel returns nothing on this path. End every path with 'return' and a number.")
    if is_tuple(value) and declared is None:
        declared = (None,) * max(len(value.items), 1)
    if not isinstance(declared, tuple):
        return _cast(b, value, declared)
    if not is_tuple(value) or len(value.items) != len(declared):
        raise Refusal(
            f"the kernel must return a tuple of {len(declared)}, not {describe(value)}. Make them agree."
        )
    return Struct(
        tuple, tuple(_cast(b, item, dtype) for item, dtype in zip(value.items, declared, strict=True))
    )


def _cast(b: Builder, value: Value, dtype: DType | None) -> Value:
    value, _ = as_element(value, "'return'")
    if dtype is not None:
        return convert(b, value, dtype)
    return value


def strengthened(b: Builder, result: Value) -> Value:
    """Return a spec's result as arrays would hold it: a weak number takes the widest type of its kind."""
    if isinstance(result, Struct):
        return Struct(tuple, tuple(strengthened(b, item) for item in result.items))
    kind = as_element(result, "'return'")[1]
    if is_computed_int(result):
        result = exact(b, Scalar(kind, parts_as(b, result, kind)))
    return convert(b, result, kind.dtype)


def as_input(b: Builder, value: Value, user: str, dtype: DType | None) -> Value:
    """Check and cast an element that a kernel passes to a spec that it calls."""
    if dtype is None and is_constant(value):
        return value
    if kind_of(value) is Record:
        if dtype is not None and not is_part_of(record_type(value), dtype):
            raise Refusal(f"{user} is {short_name(dtype)}, and got another record. Pass one of its type.")
        return value
    value, kind = as_element(value, user)
    if dtype is None:
        return value
    if dtype.names:
        raise Refusal(f"{user} is a record, and got {kind}. Pass one of its type.")
    if not (kind_rank(kind.dtype) <= kind_rank(dtype) if kind.weak else np.can_cast(kind.dtype, dtype)):
        raise Refusal(f"{user} is {short_name(dtype)}, and got {kind}. Cast it with g.{short_name(dtype)}().")
    return convert(b, value, dtype)


def as_declared(b: Builder, value: Value, declared: ParamType) -> Value:
    """Check and cast a parameter that a kernel passes to a spec that it calls."""
    if isinstance(declared, ScalarType):
        value, kind = as_element(value, f"a parameter of type {declared}")
        if kind_rank(kind.dtype) > kind_rank(declared.dtype):
            raise Refusal(f"a parameter of type {declared} got {kind}. Cast it first.")
        return as_type(b, value, declared)
    if declared is None or isinstance(declared, ConstantType):
        return value
    if isinstance(declared, ArrayType):
        if not (is_table(value) and ArrayType(dtype_of(value), len(shape_of(value))) == declared):
            raise Refusal(f"a g.{declared} got {describe(value)}. Pass on one of that type.")
        return value
    if not (isinstance(value, Struct) and issubclass(value.cls, declared.cls)):
        raise Refusal(
            f"a parameter of type {declared.cls.__name__} got {describe(value)}. Pass on the caller's."
        )
    if not isinstance(declared, StructType):
        return value
    if len(value.items) != len(declared.items):
        raise Refusal(f"a parameter with {len(declared.items)} items got {describe(value)}. Make them agree.")
    return Struct(
        value.cls, tuple(as_declared(b, x, t) for x, t in zip(value.items, declared.items, strict=True))
    )
