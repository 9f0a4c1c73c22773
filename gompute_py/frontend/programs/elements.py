"""The programs of maps, counts and raw kernels, and the arguments that any spec's function receives."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gompute_py.core.declaration import Signature, is_array_input
from gompute_py.core.dtypes import F64, I64, WEAK_INT, DType, ScalarType
from gompute_py.core.params import ArrayType, ConstantType, EnumType, ParamType
from gompute_py.core.recipes import Count, Raw
from gompute_py.core.slots import Slot
from gompute_py.core.spec import Definition
from gompute_py.core.tables import Array
from gompute_py.frontend import tables
from gompute_py.frontend.builder import Builder, PathEnds, RawFacts
from gompute_py.frontend.constructs.records import from_columns
from gompute_py.frontend.library_calls.numpy_sequences import bin_number
from gompute_py.frontend.programs.passes import Built, close_program
from gompute_py.frontend.results import cast_result, strengthened
from gompute_py.frontend.rows.model import as_row
from gompute_py.frontend.values import NOTHING, Argument, Refusal, Struct, Value, WritableArray, struct
from gompute_py.ir.program import Op, Program


def input_leaves(b: Builder, dtypes: Sequence[DType]) -> list[Value]:
    return [b.leaf(Op.INPUT, k, dtype) for k, dtype in enumerate(dtypes)]


def receive_arguments(
    definition: Definition, signature: Signature, b: Builder, leaves: Iterator[int], arrays: Sequence[Value]
) -> tuple[tuple[Value, ...], dict[str, Value]]:
    """Return a function's inputs and parameters, given what it is to see of each of the arrays' columns."""
    given = iter(arrays)
    inputs = tuple(
        from_columns(t.dtype, given) if is_array_input(t) else received(b, t, leaves)
        for t in signature.inputs
    )
    params = zip(definition.declaration.params, signature.params, strict=True)
    return inputs, {name: received(b, kind, leaves) for name, kind in params}


def build_element(
    definition: Definition,
    signature: Signature,
    b: Builder,
    arrays: Sequence[Value] | None = None,
    leaves: Iterator[int] | None = None,
) -> Value:
    """Return the function's result for an element of each array, or else for the program's inputs."""
    arrays = input_leaves(b, signature.column_dtypes) if arrays is None else arrays
    facts, b.rows = b.rows, None  # A scan's function sees elements, whatever its kernel takes.
    inputs, params = receive_arguments(definition, signature, b, leaves or itertools.count(), arrays)
    declared = definition.declaration.returns
    build = partial(b.inline, definition.function, inputs, params, partial(cast_result, b, declared))
    result = unless_all_raise(b, declared, build)
    b.rows = facts
    return result


def close_map(built: Built) -> Program:
    definition, signature, _, b, result = built
    return close_program(b, definition.name, signature.column_dtypes, strengthened(b, result))


def build_effects(definition: Definition, signature: Signature, b: Builder) -> Value:
    arrays = input_leaves(b, signature.column_dtypes)
    b.inline(definition.function, *receive_arguments(definition, signature, b, itertools.count(), arrays))
    return NOTHING


def build_count(definition: Definition, signature: Signature, b: Builder) -> Value:
    recipe, leaves = definition.recipe, itertools.count()
    assert isinstance(recipe, Count)
    number = build_element(definition, signature, b, leaves=leaves)
    if b.always_fails:
        number = 0
    elif recipe.range is not None:
        number = bin_number(b, number, recipe.bins, recipe.range)
    tables.count(b, tables.received(b, next(leaves), I64), number, recipe.skip)
    return NOTHING


def close_count(built: Built) -> Program:
    program, recipe = close_map(built), built.definition.recipe
    assert isinstance(recipe, Count)
    return replace(program, interface=replace(program.interface, bins=recipe.bins))


def build_thread(definition: Definition, signature: Signature, b: Builder) -> Value:
    assert isinstance(definition.recipe, Raw)
    b.raw, leaves, count = RawFacts(), itertools.count(), definition.recipe.positional
    args = tuple(received(b, kind, leaves, WritableArray) for kind in signature.params[:count])
    keywords = zip(list(definition.declaration.params)[count:], signature.params[count:], strict=True)
    params = {name: received(b, kind, leaves) for name, kind in keywords}
    unless_all_raise(b, None, partial(b.inline, definition.function, args, params, _no_result))
    return NOTHING


def _no_result(value: Value) -> None:
    if value is not None:
        raise Refusal("a raw kernel returns nothing. Store the value in an array.")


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
    return b.number(np.zeros((), F64 if declared is None else declared)[()])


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
