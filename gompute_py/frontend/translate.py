"""The front end's entry points: a spec and a signature in, and a program or its obstacles out."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FunctionType, NoneType
from typing import NamedTuple

from gompute_py.core import recipes
from gompute_py.core.declaration import Signature, is_array_input
from gompute_py.core.derived import DERIVED_FILE
from gompute_py.core.dtypes import ScalarType
from gompute_py.core.errors import CompileError
from gompute_py.core.recipes import unchanged
from gompute_py.core.records import columns_of, first_fields, narrowed
from gompute_py.core.spec import Definition, Spec, definition_of
from gompute_py.fingerprint.captures import Recorder
from gompute_py.frontend.flow.obstacles import Obstacles
from gompute_py.frontend.interpreter import Interpreter, error_class, located
from gompute_py.frontend.programs import elements, maps, reductions, rows
from gompute_py.frontend.programs.elements import build_element, input_leaves, receive_arguments
from gompute_py.frontend.programs.library import library_program
from gompute_py.frontend.programs.passes import Built, interpret
from gompute_py.frontend.programs.wrappers import check_wrapper
from gompute_py.frontend.values import Refusal, Value
from gompute_py.ir.builder import ProgramTooLarge
from gompute_py.ir.expansion import expand
from gompute_py.ir.program import Program, Stage


class _Generator(NamedTuple):
    """How to build the function of one kind of spec, and how to make its program from that."""

    build: Callable[[Definition, Signature, Interpreter], Value]
    close: Callable[[Built], Program]


_REDUCTION = _Generator(build_element, reductions.close_reduction)
_GENERATORS: dict[type, _Generator] = {
    NoneType: _Generator(build_element, maps.close_form),
    recipes.Effects: _Generator(elements.build_effects, elements.close_map),
    recipes.Count: _Generator(elements.build_count, elements.close_count),
    recipes.Raw: _Generator(elements.build_thread, elements.close_map),
    **dict.fromkeys((recipes.Fold, recipes.UfuncFold, recipes.Statistic), _REDUCTION),
    recipes.Scan: _Generator(build_element, reductions.close_scan),
    recipes.Cores: _Generator(rows.build_row_kernel, rows.close_rows),
    recipes.Stencil: _Generator(rows.build_stencil, rows.close_rows),
}


def translate(spec: Spec, signature: Signature, recorder: Recorder, stage: Stage = Stage.EXPANDED) -> Program:
    """Return a spec's program at a stage. Raise CompileError if its function cannot be a kernel.

    The call's leaves are numbered in order: weak inputs first, then those of the parameters.
    """
    definition = definition_of(spec)
    try:
        typed = _typed_program(definition, signature, recorder)
        return typed if stage is Stage.TYPED else expand(typed, library_program)
    except (Refusal, ProgramTooLarge) as refusal:
        message, cls = str(refusal), error_class(refusal)
    except RecursionError:
        message, cls = "the kernel nests too deeply. Flatten its helpers or its loops.", CompileError
    # The fault is at no one line, so the message points to a function of the user's, if there is one.
    for function in (getattr(definition.recipe, "combine", None), definition.function):
        if isinstance(function, FunctionType) and not _is_ours(function):
            raise located(message, [(function.__code__, function.__code__.co_firstlineno)], cls)
    raise cls(f"{spec.__name__}: {message}")


def _is_ours(function: FunctionType) -> bool:
    return function is unchanged or function.__code__.co_filename == DERIVED_FILE


def find_obstacles(spec: Spec, signature: Signature, recorder: Recorder) -> list[str]:
    """Return the text of each error that keeps a spec from compiling."""
    definition, passes = definition_of(spec), []

    def build(b: Interpreter) -> Value:
        passes.append(obstacles := Obstacles())
        b.obstacles = obstacles
        return _GENERATORS[type(definition.recipe)].build(definition, signature, b)

    try:
        translate(spec, signature, recorder, Stage.TYPED)
    except CompileError as first:
        found = {str(first): None}
    else:
        return []
    try:
        interpret(recorder, library_program, build)
    except CompileError as last:  # It is one that the pass cannot go beyond.
        passes[-1].found[str(last)] = None
    except (Refusal, ProgramTooLarge, RecursionError):
        pass  # The first error has said as much.
    return list(found | passes[-1].found)


def _typed_program(definition: Definition, signature: Signature, recorder: Recorder) -> Program:
    """Return a program that takes only those fields of its records that a first pass has seen it read."""
    generator = _GENERATORS[type(definition.recipe)]
    if not any(dtype.names for dtype in signature.array_dtypes):
        return _close(generator, definition, signature, recorder)
    b, _ = interpret(recorder, library_program, partial(generator.build, definition, signature))
    # Every record keeps a column, since a reduction along an axis needs one to take its rows from.
    read = set(b.fields_read)
    for dtype in signature.array_dtypes:
        if not narrowed(dtype, read).itemsize:
            read.update(first_fields(dtype))
    narrow = replace(
        signature,
        inputs=tuple(
            ScalarType(narrowed(kind.dtype, read)) if is_array_input(kind) else kind
            for kind in signature.inputs
        ),
    )
    kept, program = _column_paths(narrow), _close(generator, definition, narrow, recorder)
    columns = tuple(k for k, path in enumerate(_column_paths(signature)) if path in kept)
    return replace(program, interface=replace(program.interface, columns=columns))


def _column_paths(signature: Signature) -> list[tuple[str | int, ...]]:
    return [
        (k, *column.path) for k, dtype in enumerate(signature.array_dtypes) for column in columns_of(dtype)
    ]


def _close(
    generator: _Generator, definition: Definition, signature: Signature, recorder: Recorder
) -> Program:
    b, result = interpret(recorder, library_program, partial(generator.build, definition, signature))

    def receive(b: Interpreter) -> tuple[tuple[Value, ...], dict[str, Value]]:
        arrays = input_leaves(b, signature.column_dtypes)
        return receive_arguments(definition, signature, b, itertools.count(), arrays)

    if not b.raw:
        check_wrapper(definition.function, definition.declaration, recorder, receive)
    return generator.close(Built(definition, signature, recorder, b, result))
