"""The front end's entry points: a spec and a signature in, and a program or its obstacles out."""

import itertools
from dataclasses import replace
from functools import partial
from types import FunctionType

from gompute_py.core.declaration import Signature
from gompute_py.core.errors import CompileError
from gompute_py.core.recipes import Accumulation, Cores, Count, Raw, Scan, Stencil, unchanged
from gompute_py.core.spec import Definition, Spec, definition_of
from gompute_py.fingerprint.captures import Recorder
from gompute_py.frontend.builder import PathEnds, RawFacts
from gompute_py.frontend.flow.obstacles import Obstacles
from gompute_py.frontend.interpreter import Interpreter, located
from gompute_py.frontend.programs.elements import build_element, input_leaves, receive_arguments, received
from gompute_py.frontend.programs.library import library_program
from gompute_py.frontend.programs.passes import close_program, interpret
from gompute_py.frontend.programs.reductions import Accumulating
from gompute_py.frontend.programs.rows import build_row_kernel, build_stencil, operand_types
from gompute_py.frontend.programs.wrappers import check_wrapper
from gompute_py.frontend.results import strengthened
from gompute_py.frontend.values import NOTHING, Refusal, Value, WritableArray
from gompute_py.ir.builder import ProgramTooLarge
from gompute_py.ir.expansion import expand
from gompute_py.ir.program import Program, Stage


def translate(spec: Spec, signature: Signature, recorder: Recorder, stage: Stage = Stage.EXPANDED) -> Program:
    """Return a spec's program at a stage. Raise CompileError if its function cannot be a kernel.

    The call's leaves are numbered in order: weak inputs first, then those of the parameters.
    """
    definition = definition_of(spec)
    try:
        typed = _typed_program(spec.__name__, definition, signature, recorder)
        return typed if stage is Stage.TYPED else expand(typed, library_program)
    except (Refusal, ProgramTooLarge) as refusal:
        message = str(refusal)
    except RecursionError:
        message = "the kernel nests too deeply. Flatten its helpers or its loops."
    # The fault is at no one line, so the message points to a function of the user's, if there is one.
    for function in (getattr(definition.recipe, "combine", None), definition.function):
        if isinstance(function, FunctionType) and function is not unchanged:
            raise located(message, [(function.__code__, function.__code__.co_firstlineno)])
    raise CompileError(f"{spec.__name__}: {message}")


def find_obstacles(spec: Spec, signature: Signature, recorder: Recorder) -> list[str]:
    """Return the text of each error that keeps a spec from compiling."""
    definition, passes = definition_of(spec), []

    def build(b: Interpreter) -> Value:
        passes.append(obstacles := Obstacles())
        b.obstacles = obstacles
        return _build(definition, signature, b)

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


def _typed_program(name: str, definition: Definition, signature: Signature, recorder: Recorder) -> Program:
    inputs, recipe = signature.array_dtypes, definition.recipe
    b, result = interpret(recorder, library_program, partial(_build, definition, signature))
    if isinstance(recipe, Raw):
        return close_program(b, name, (), NOTHING)
    check_wrapper(
        definition.function,
        definition.declaration,
        recorder,
        lambda b: receive_arguments(definition, signature, b, itertools.count(), input_leaves(b, inputs)),
    )
    if isinstance(recipe, Accumulation | Scan):
        programs = Accumulating(definition, signature, recorder, b, result)
        return programs.scan(recipe) if isinstance(recipe, Scan) else programs.reduction(recipe)
    if isinstance(recipe, Cores | Stencil):
        return close_program(b, name, operand_types(recipe, signature, b), result)
    program = close_program(b, name, inputs, strengthened(b, result))
    if isinstance(recipe, Count):
        return replace(program, interface=replace(program.interface, bins=recipe.bins))
    return program


def _build(definition: Definition, signature: Signature, b: Interpreter) -> Value:
    """Build the spec's function, on whatever its recipe gives it."""
    recipe = definition.recipe
    if isinstance(recipe, Raw):
        return _build_thread(definition, recipe, signature, b)
    if isinstance(recipe, Cores):
        return build_row_kernel(definition, recipe, signature, b)
    if isinstance(recipe, Stencil):
        return build_stencil(definition, recipe, signature, b)
    return build_element(definition, signature, b)


def _build_thread(definition: Definition, recipe: Raw, signature: Signature, b: Interpreter) -> Value:
    b.raw, leaves, count = RawFacts(), itertools.count(), recipe.positional
    args = tuple(received(b, kind, leaves, WritableArray) for kind in signature.params[:count])
    keywords = zip(list(definition.declaration.params)[count:], signature.params[count:], strict=True)
    params = {name: received(b, kind, leaves) for name, kind in keywords}
    try:
        return b.inline(definition.function, args, params, _no_result)
    except PathEnds:
        return b.reopen_failure()


def _no_result(value: Value) -> None:
    if value is not None:
        raise Refusal("a raw kernel returns nothing. Store the value in an array.")
