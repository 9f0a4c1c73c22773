"""The programs of row kernels and stencils."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gompute_py.core.declaration import Signature, is_array_input
from gompute_py.core.dtypes import I64, DType, from_short_name
from gompute_py.core.params import holds_array
from gompute_py.core.recipes import EDGE, Cores, Recipe, Stencil
from gompute_py.core.spec import Definition
from gompute_py.frontend import tables
from gompute_py.frontend.builder import Builder, PathEnds, RowFacts
from gompute_py.frontend.constructs import arrays
from gompute_py.frontend.interpreter import Interpreter
from gompute_py.frontend.programs.elements import input_leaves, receive_arguments, unless_all_raise
from gompute_py.frontend.programs.passes import Built, Sweeps, close_program
from gompute_py.frontend.results import strengthened
from gompute_py.frontend.rows import model, shapes, stencils
from gompute_py.frontend.rows.kernels import call_kernel, type_of
from gompute_py.frontend.rows.sources import source_of
from gompute_py.frontend.values import Refusal, Struct, Value, describe, is_whole, items_of, weak
from gompute_py.ir.program import Fault, Node, Program

_MAX_SMALL = 16  # items in a core of fixed size that becomes a small array, with each item in a register
_MAX_SPREAD = 24  # items in all the operands together, which a GPU takes in groups

_Core = tuple[str | int, ...]


def _is_small(core: _Core) -> bool:
    sizes = [size for size in core if isinstance(size, int)]
    return len(sizes) == len(core) and 0 < math.prod(sizes) <= _MAX_SMALL


def _array_cores(recipe: Cores, signature: Signature) -> list[_Core]:
    cores = [core for core, kind in zip(recipe.inputs, signature.inputs, strict=True) if is_array_input(kind)]
    return cores + list(recipe.outputs) * bool(signature.form)


def _old_types(recipe: Recipe, signature: Signature) -> list[DType]:
    """Return the dtypes of the outputs, if the kernel also takes what they held."""
    if not (isinstance(recipe, Cores) and signature.form):
        return []
    loop = recipe.loop_for(signature.inputs)  # type: ignore[arg-type]
    return list(loop[len(recipe.inputs) :]) if loop else [*map(from_short_name, signature.form.split()[1:])]


def _is_spread(recipe: Cores, signature: Signature) -> bool:
    """Return whether each item of each core is an operand of its own, which makes the kernel a plain map."""
    cores = recipe.inputs + recipe.outputs * (1 + bool(signature.form))
    fits = all(map(_is_small, cores)) and sum(map(math.prod, cores)) <= _MAX_SPREAD  # type: ignore[arg-type]
    return fits and not any(map(holds_array, signature.params))


def _input_types(recipe: Recipe, signature: Signature, b: Builder) -> list[DType]:
    """Return the dtypes of the inputs of a kernel that `b` has built."""
    dtypes = signature.array_dtypes + _old_types(recipe, signature)
    if b.rows:
        return dtypes + [I64] * len(b.rows.reach) * (signature.form == EDGE)
    assert isinstance(recipe, Cores)
    pairs = zip(dtypes, _array_cores(recipe, signature), strict=True)
    return [dtype for dtype, core in pairs for _ in range(math.prod(map(int, core)))]


def close_rows(built: Built) -> Program:
    definition, signature, _, b, result = built
    return close_program(b, definition.name, _input_types(definition.recipe, signature, b), result)


def build_row_kernel(definition: Definition, signature: Signature, b: Interpreter) -> Value:
    """Build a row kernel, and return its outputs. Those that it has stored only give their types."""
    recipe = definition.recipe
    assert isinstance(recipe, Cores)
    cores, dtypes = _array_cores(recipe, signature), signature.array_dtypes + _old_types(recipe, signature)
    if not _is_spread(recipe, signature):
        b.rows = RowFacts(len(cores) + len(recipe.outputs), Sweeps(b))
    sizes = {name: weak(model.word(b, k)) for k, name in enumerate(recipe.names)}

    def shape_of(core: _Core) -> list[Node]:
        return [sizes[n].node if isinstance(n, str) else b.constant(n, I64) for n in core]

    leaves, given = iter(input_leaves(b, _input_types(recipe, signature, b))), []
    for k, (core, dtype) in enumerate(zip(cores, dtypes, strict=True)):
        row = b.rows and model.operand(b, k, dtype, shape_of(core))
        if row and not _is_small(core):
            given.append(row)
            continue
        shape = [int(n) for n in core]
        items = tables.items_of(b, row, shape) if row else list(itertools.islice(leaves, math.prod(shape)))
        given.append(arrays.of_items(b, items, shape))
    inputs, params = receive_arguments(definition, signature, b, itertools.count(), given)
    olds = given[len(signature.array_dtypes) :]

    try:
        values = items_of(call_kernel(b, definition, inputs, params, sizes, olds))
    except PathEnds:
        raise Refusal(
            "every path of this kernel raises, so its results have no type. Let one return."
        ) from None
    values = tuple(
        _checked(b, value, shape_of(core)) for value, core in zip(values, recipe.outputs, strict=True)
    )
    if not b.rows:
        return Struct(tuple, tuple(item for value in values for item in arrays.to_numpy(b, value).flat))
    for k, (value, core) in enumerate(zip(values, recipe.outputs, strict=True), len(cores)):
        _store_result(b, k, value, shape_of(core))
    outputs = input_leaves(b, [type_of(value).dtype for value in values])
    return Struct(tuple, tuple(outputs)) if len(outputs) > 1 else outputs[0]


def _checked(b: Builder, value: Value, shape: Sequence[Node]) -> Value:
    """Return a result, once it is known to have its core's shape."""
    if is_whole(value):
        extents = tables.extents_of(value)
    else:
        value = value if arrays.is_array(value) else strengthened(b, value)
        extents = [b.constant(n, I64) for n in b.call(np.shape, value).items]
    if len(extents) != len(shape):
        wanted = f"{len(shape)}-D" if shape else "a number"
        got = f"{len(extents)}-D" if extents else describe(value)
        raise Refusal(f"the signature says that a result is {wanted}, and it is {got}. Make them agree.")
    for own, size in zip(extents, shape, strict=True):
        problem = f"a result has length {own.value}, and the signature says {size.value}. Make them agree."
        shapes.require_equal(b, own, size, problem, Fault.RESULT_SHAPE)
    return value


def _store_result(b: Builder, number: int, value: Value, shape: Sequence[Node]) -> None:
    target = model.operand(b, number, dtype := type_of(value).dtype, shape)
    if not is_whole(value):
        for index, item in np.ndenumerate(arrays.to_numpy(b, value)):
            tables.store(b, tables.addresses(b, target, [b.constant(k, I64) for k in index]), item)
        return
    for key, row in model.facts_of(b).made.items():
        is_own = row is value and all(map(shapes.is_same, tables.extents_of(row), shape))
        if is_own and not getattr(source_of(row), "loops", None):
            b.learn({(model.RESULT, key): number}, only_if_settled=True)
            if b.recall((model.RESULT, key)) == number:
                return
    # The extents are equal, though they may be other nodes.
    model.assign(b, model.operand(b, number, dtype, tables.extents_of(value)), value)


def build_stencil(definition: Definition, signature: Signature, b: Interpreter) -> Value:
    """Build a stencil, and return outputs that only give their types."""
    dtypes, recipe = signature.array_dtypes, definition.recipe
    assert isinstance(recipe, Stencil)
    b.rows = RowFacts(0, Sweeps(b), stencil=recipe)
    geometry = stencils.Geometry(b.rows, signature.form == EDGE, len(dtypes))
    given = [
        stencils.neighbourhood(geometry, geometry.reader(k, dtype), dtype) for k, dtype in enumerate(dtypes)
    ]
    inputs, params = receive_arguments(definition, signature, b, itertools.count(), given)
    result = unless_all_raise(
        b, definition.declaration.returns, lambda: call_kernel(b, definition, inputs, params)
    )
    if not b.rows.reach:
        raise Refusal(
            "this stencil never indexes an input. Index one with offsets, as in a[0], or use g.map."
        )
    for k, item in enumerate(items_of(result), len(_input_types(recipe, signature, b))):
        tables.store(b, tables.addresses(b, model.operand(b, k, item.type.dtype, []), []), item)
    return result
