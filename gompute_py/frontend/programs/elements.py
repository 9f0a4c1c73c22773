"""A spec's function of one element, with the arguments that its kernel receives."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gompute_py.core.declaration import Signature, is_array_input
from gompute_py.core.dtypes import F64, I64, WEAK_INT, DType, ScalarType
from gompute_py.core.params import ArrayType, ConstantType, EnumType, ParamType
from gompute_py.core.recipes import Count, Effects
from gompute_py.core.slots import Slot
from gompute_py.core.spec import Definition
from gompute_py.core.tables import Array
from gompute_py.frontend import tables
from gompute_py.frontend.builder import Builder, PathEnds
from gompute_py.frontend.library_calls.numpy_sequences import bin_number
from gompute_py.frontend.results import cast_result
from gompute_py.frontend.rows.model import as_row
from gompute_py.frontend.values import NOTHING, Argument, Struct, Value, struct
from gompute_py.ir.program import Op


def input_leaves(b: Builder, dtypes: Sequence[DType]) -> list[Value]:
    return [b.leaf(Op.INPUT, k, dtype) for k, dtype in enumerate(dtypes)]


def receive_arguments(
    definition: Definition, signature: Signature, b: Builder, leaves: Iterator[int], arrays: Sequence[Value]
) -> tuple[tuple[Value, ...], dict[str, Value]]:
    """Return a function's inputs and parameters, given what it is to see of each input that is an array."""
    given = iter(arrays)
    inputs = tuple(next(given) if is_array_input(t) else received(b, t, leaves) for t in signature.inputs)
    params = zip(definition.declaration.params, signature.params, strict=True)
    return inputs, {name: received(b, kind, leaves) for name, kind in params}


def build_element(
    definition: Definition, signature: Signature, b: Builder, arrays: Sequence[Value] | None = None
) -> Value:
    """Return the function's result for an element of each array. Those are the program's inputs by default."""
    leaves, declared, recipe = itertools.count(), definition.declaration, definition.recipe
    arrays = input_leaves(b, signature.array_dtypes) if arrays is None else arrays
    facts, b.rows = b.rows, None  # A scan's function sees elements, whatever its kernel takes.
    inputs, params = receive_arguments(definition, signature, b, leaves, arrays)
    if isinstance(recipe, Effects):
        b.inline(definition.function, inputs, params)
        return NOTHING
    finish = partial(cast_result, b, declared.returns)
    absent = I64 if isinstance(recipe, Count) else declared.returns
    result = unless_all_raise(b, absent, lambda: b.inline(definition.function, inputs, params, finish))
    b.rows = facts
    if isinstance(recipe, Count):
        number = result if recipe.range is None else bin_number(b, result, recipe.bins, recipe.range)
        tables.count(b, tables.received(b, next(leaves), I64), number, recipe.skip)
        return NOTHING
    return result


def unless_all_raise(
    b: Builder, declared: DType | tuple[DType | None, ...] | None, build: Callable[[], Value]
) -> Value:
    """Return what a function builds. If every element raises, any result of the right form will do."""
    try:
        return build()
    except PathEnds:
        b.reopen_failure()
        return _placeholder(b, declared)


def _placeholder(b: Builder, declared: DType | tuple[DType | None, ...] | None) -> Value:
    if isinstance(declared, tuple):
        return Struct(tuple, tuple(_placeholder(b, item) for item in declared))
    return b.number((F64 if declared is None else declared).type(0))


def received(b: Builder, kind: ParamType, leaves: Iterator[int], arrays: type = Array) -> Value:
    if isinstance(kind, ConstantType):
        return kind.value
    if isinstance(kind, ScalarType):
        return Argument(kind, next(leaves)) if kind.weak else b.slot(Slot(next(leaves), kind.dtype))
    if isinstance(kind, EnumType):
        return Struct(kind.cls, (Argument(WEAK_INT, next(leaves)),))
    if isinstance(kind, ArrayType):
        table = tables.received(b, next(leaves), kind.dtype, arrays, kind.ndim)
        return as_row(table) if b.rows and not b.rows.stencil else table
    assert kind is not None
    return struct(kind.cls, tuple(received(b, item, leaves, arrays) for item in kind.items), b.user_method)
