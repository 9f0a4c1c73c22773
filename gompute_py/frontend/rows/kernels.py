"""The call of a spec's function, whose results may be rows, by its own kernel or by another."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from gompute_py.core.dtypes import I64, DType, ScalarType, common_dtype
from gompute_py.core.recipes import Cores, Stencil
from gompute_py.core.spec import Definition
from gompute_py.frontend import tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert
from gompute_py.frontend.constructs import arrays
from gompute_py.frontend.objects import item_of
from gompute_py.frontend.results import cast_result, strengthened
from gompute_py.frontend.rows import shapes
from gompute_py.frontend.values import Refusal, Struct, Value, as_element, describe, is_tuple, is_whole
from gompute_py.ir.program import Node


def can_call(b: Builder, definition: Definition) -> bool:
    """Return whether a spec that is no map can be a helper of the kernel that is being built."""
    if isinstance(definition.recipe, Stencil):
        return bool(b.rows and repr(b.rows.stencil) == repr(definition.recipe))  # A `cval` may be NaN.
    return isinstance(definition.recipe, Cores)


def require_cores(b: Builder, definition: Definition, inputs: Sequence[Value]) -> None:
    """Check that another kernel gives a row kernel exactly one core of each input."""
    if not isinstance(definition.recipe, Cores):
        return
    sizes: dict[str | int, Node] = {}
    for name, core, value in zip(
        definition.declaration.inputs, definition.recipe.inputs, inputs, strict=True
    ):
        if tables.is_table(value):
            extents = tables.extents_of(value)
        else:
            shape = b.call(np.shape, value).items if arrays.is_sequence(value) else ()
            extents = [b.constant(n, I64) for n in shape]
        if len(extents) != len(core):
            raise Refusal(
                f"'{name}' of {definition.name} has {len(core)} core axes, and got a {len(extents)}-D value. "
                "Inside a kernel it takes one row at a time, so loop over the other axes."
            )
        for axis, extent in zip(core, extents, strict=True):
            wanted = sizes.setdefault(axis, b.constant(axis, I64) if isinstance(axis, int) else extent)
            problem = f"the core axis {axis} of {definition.name} has two lengths. Make them agree."
            shapes.require_equal(b, wanted, extent, problem)


def type_of(value: Value) -> ScalarType:
    """Return the type of a number, or of the items of a row or an array."""
    if tables.is_table(value):
        return ScalarType(tables.dtype_of(value))
    return (
        ScalarType(arrays.geometry_of(value).dtype)
        if arrays.is_array(value)
        else as_element(value, "a row")[1]
    )


def call_kernel(
    b: Builder,
    definition: Definition,
    inputs: Sequence[Value],
    params: dict[str, Value],
    sizes: Mapping[str, Value] | None = None,
    olds: Sequence[Value] = (),
) -> Value:
    """Return a function's result, or a tuple of them.

    A function that takes its outputs as arguments needs the `sizes` of the call's axes, and sees any `olds`
    that the outputs held.
    """
    recipe, declared = definition.recipe, definition.declaration.returns
    if not isinstance(recipe, Cores):
        return strengthened(
            b, b.inline(definition.function, tuple(inputs), params, partial(cast_result, b, declared))
        )
    if recipe.loops is None:
        return b.inline(
            definition.function, tuple(inputs), params, partial(_cast_results, b, recipe, declared)
        )

    types = list(map(type_of, inputs))
    if recipe.loops and (loop := recipe.loop_for(types)) is None:
        raise Refusal(
            f"{definition.name} has no signature for ({', '.join(map(str, types))}). Cast the inputs."
        )
    if not recipe.loops:
        common = common_dtype(types)
        loop = (
            *(kind.dtype for kind in types),
            *([type_of(old).dtype for old in olds] or [common] * len(recipe.outputs)),
        )
    assert loop
    known = dict(sizes or {})
    for core, value in zip(recipe.inputs, inputs, strict=True):
        known |= {
            n: x for n, x in zip(core, b.call(np.shape, value).items, strict=False) if isinstance(n, str)
        }
    if missing := [name for name in recipe.names if name not in known]:
        raise Refusal(
            f"no input of {definition.name} has the axis {missing[0]}. Call it on its own, with out=."
        )
    args = [
        b.call(np.full, 1, value, dtype) if k in recipe.boxed else _cast(b, value, dtype)
        for k, (value, dtype) in enumerate(zip(inputs, loop, strict=False))
    ]
    outputs = [
        b.call(np.copy, old) if core else b.call(np.full, 1, old)
        for old, core in zip(olds, recipe.outputs, strict=False)
    ]
    outputs = (
        outputs
        or [
            b.call(np.empty, Struct(tuple, tuple(known.get(n, n) for n in core or [1])), dtype)  # type: ignore[arg-type]
            for core, dtype in zip(recipe.outputs, loop[len(inputs) :], strict=True)
        ]
    )
    b.inline(definition.function, (*args, *outputs), params, lambda _: None)
    results = [x if core else item_of(b, x, 0) for core, x in zip(recipe.outputs, outputs, strict=True)]
    return Struct(tuple, tuple(results)) if len(results) > 1 else results[0]


def _cast(b: Builder, value: Value, dtype: DType | None) -> Value:
    if is_whole(value) or arrays.is_sequence(value):
        return b.call(np.asarray, value, dtype)
    return as_element(value, "'return'")[0] if dtype is None else convert(b, value, dtype)


def _cast_results(
    b: Builder, recipe: Cores, declared: DType | tuple[DType | None, ...] | None, value: Value
) -> Value:
    """Check one value that a row kernel returns, and cast it to the declared types."""
    count = len(recipe.outputs)
    if value is None:
        raise Refusal(
            "the kernel returns nothing on this path. End every path with 'return' and its results."
        )
    if count == 1 and (recipe.outputs[0] or not is_tuple(value)) and not isinstance(declared, tuple):
        return _cast(b, value, declared)
    dtypes = declared if isinstance(declared, tuple) else (declared,) * count
    if not (is_tuple(value) and len(value.items) == len(dtypes) == count):
        raise Refusal(
            f"the signature has {count} output{'s' * (count > 1)}, and the kernel returns {describe(value)}. "
            "Make them agree."
        )
    items = tuple(_cast(b, item, dtype) for item, dtype in zip(value.items, dtypes, strict=True))
    return Struct(tuple, items) if count > 1 else items[0]
