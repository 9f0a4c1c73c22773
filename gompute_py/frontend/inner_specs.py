"""A kernel's call of another spec, which casts its arguments and its results as a helper does not."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from gompute_py.core.declaration import call_signature
from gompute_py.core.dtypes import DType
from gompute_py.core.spec import Spec, definition_of
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.constructs.records import Record
from gompute_py.frontend.objects import lift
from gompute_py.frontend.results import as_declared, as_input
from gompute_py.frontend.rows.kernels import call_kernel, can_call, require_cores
from gompute_py.frontend.values import Refusal, Value, kind_of, kinds_among

Input: TypeAlias = tuple[str, Value, DType | None]  # a name, a value, and any dtype that is declared for it


def bind_call(
    name: str, signature: inspect.Signature, args: tuple[Value, ...], keywords: Mapping[str, Value]
) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        raise Refusal(f"{name}(): {error}. Check the call.") from None
    bound.apply_defaults()
    return bound.arguments


def call_spec(b: Builder, spec: Spec, args: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
    """Inline a spec. A map that gets rows or arrays takes them item by item."""
    definition = definition_of(spec)
    if not (definition.inlines or can_call(b, definition)):
        raise Refusal(f"{spec.__name__} works on whole arrays. Only a map can be called in a kernel.")
    given, params = bind_spec(b, spec, args, keywords)
    values = [value for _, value, _ in given]
    if definition.inlines and (kinds := [kind for kind in kinds_among(values) if kind is not Record]):
        return kinds[0].mapped(b, partial(_call_on_items, spec, list(params)), values, list(params.values()))
    inputs = cast_inputs(b, spec, given)
    require_cores(b, definition, inputs)
    with b.inside(spec):
        return call_kernel(b, definition, inputs, params)


def bind_spec(
    b: Builder, spec: Spec, args: tuple[Value, ...], keywords: dict[str, Value]
) -> tuple[list[Input], dict[str, Value]]:
    """Return a call's inputs as they were given, and its parameters as the spec declares them."""
    definition = definition_of(spec)
    declared, signature = definition.declaration, call_signature(definition.function)
    # A function from `guvectorize` also has arguments for its outputs, which its caller does not pass.
    own = [
        each
        for name, each in signature.parameters.items()
        if name in declared.inputs or each.kind > each.POSITIONAL_OR_KEYWORD
    ]
    arguments = bind_call(
        spec.__name__, inspect.Signature(own, __validate_parameters__=False), args, keywords
    )
    given = [(name, lift(b, arguments[name]), dtype) for name, dtype in declared.inputs.items()]
    if declared.rest:
        name, dtype = declared.rest
        given += ((name, lift(b, value), dtype) for value in arguments[name])
    params = {name: as_declared(b, lift(b, arguments[name]), kind) for name, kind in declared.params.items()}
    return given, params


def cast_inputs(b: Builder, spec: Spec, given: Sequence[Input]) -> list[Value]:
    return [_input(b, f"'{name}' of {spec.__name__}", value, dtype) for name, value, dtype in given]


def _call_on_items(
    spec: Spec, names: Sequence[str], b: Builder, items: Sequence[Value], params: Sequence[Value]
) -> Value:
    return b.call(spec, *items, **dict(zip(names, params, strict=True)))


def _input(b: Builder, user: str, value: Value, dtype: DType | None) -> Value:
    if (kind := kind_of(value)) is None or kind is Record:
        return as_input(b, value, user, dtype)
    return (
        value if dtype is None else kind.mapped(b, lambda b, xs, _: as_input(b, xs[0], user, dtype), [value])
    )
