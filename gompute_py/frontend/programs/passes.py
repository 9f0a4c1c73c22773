"""Interprets a function until its loops' types settle, and closes the result into a typed program."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import DType
from gompute_py.core.errors import CompileError
from gompute_py.core.rows import Rows
from gompute_py.core.slots import Form
from gompute_py.core.spec import Definition
from gompute_py.frontend.builder import Builder, RawFacts, RowFacts
from gompute_py.frontend.constructs.masks import find_misused_selection
from gompute_py.frontend.flow.budget import Budget
from gompute_py.frontend.flow.frames import LoopTypes
from gompute_py.frontend.interpreter import Environment, Interpreter, format_place, located
from gompute_py.frontend.time_units import find_doubtful_count
from gompute_py.frontend.values import Refusal, Struct, Value, items_of
from gompute_py.ir.dead_code import find_address_sources
from gompute_py.ir.differentiation import NoDerivative, differentiate
from gompute_py.ir.exactness import check_integers
from gompute_py.ir.expansion import Library
from gompute_py.ir.finishing import finish
from gompute_py.ir.graph import Graph
from gompute_py.ir.layout import MAX_SHARED_BYTES, SHARING_THREADS
from gompute_py.ir.notices import Notice
from gompute_py.ir.program import Block, Interface, Node, Notes, Op, Program, Stage

_MAX_PASSES = 200
_MISUSED_SELECTION = (
    "a kernel sees one element, so what a mask selects can only be stored under the same mask, as in "
    "y[mask] = f(x[mask]). Use np.where instead."
)
_DOUBTFUL_COUNT = (
    "this time has one unit on one path and another on another, so its count has no one meaning. "
    "Cast it to a unit first, as in t.astype('M8[D]')."
)


class Built(NamedTuple):
    """A spec's function, which `b` has built for a signature, and its result."""

    definition: Definition
    signature: Signature
    environment: Environment
    b: Interpreter
    result: Value


def interpret(
    environment: Environment,
    library: Library,
    build: Callable[[Interpreter], Value],
    notices: list[Notice] | None = None,
) -> tuple[Interpreter, Value]:
    """Call `build` with a new interpreter until no loop's types change. Return the last, and its result.

    The programs of one kernel share a list of `notices`, since they share an error word.
    """
    loop_types, survey = LoopTypes(), True
    for _ in range(_MAX_PASSES):
        loop_types.settled, loop_types.open = True, []
        b = Interpreter(environment, library, loop_types, budget := Budget(survey))
        b.notices = [] if notices is None else notices
        try:
            result = build(b)
        except (CompileError, Refusal):
            if loop_types.settled:
                raise
            continue  # the fault may lie in a loop's types, which the next pass knows better
        if loop_types.settled and not budget.skipped:
            if place := find_misused_selection(b, result):
                raise located(_MISUSED_SELECTION, place)
            if place := find_doubtful_count(b):
                raise located(_DOUBTFUL_COUNT, place)
            return b, result
        if loop_types.settled:
            loop_types, survey = LoopTypes(), False
    raise Refusal("the types in a loop never settle. Give each variable a first value of its final type.")


class Sweeps:
    """Builds the programs of one kernel's sweeps, as `SweepBuilder` describes."""

    def __init__(self, kernel: Interpreter) -> None:
        self._kernel = kernel

    def trial(self, build: Callable[[Builder], Value]) -> tuple[Interpreter, Value]:
        kernel = self._kernel

        def build_with_slots(b: Interpreter) -> Value:
            b.slots = kernel.slots
            return build(b)

        return interpret(kernel.environment, kernel.library, build_with_slots, kernel.notices)

    def program(self, build: Callable[[Builder], Value], inputs: Sequence[DType]) -> Program:
        b, result = self.trial(build)
        self._kernel.grow(b.size)
        return close_program(b, "sweep", inputs, result)


def _is_address(node: Node) -> bool:
    return node.op is Op.SLOT and node.value[0].form is Form.ADDRESS


def close_program(b: Interpreter, name: str, inputs: Sequence[DType], result: Value) -> Program:
    """Return the program that `b` has built. `result` is a strong number, or a tuple of them.

    A kernel that takes rows has stored its results, and so `result` only gives their types.
    """
    outputs = items_of(result)
    parts = [] if b.rows else [part for output in outputs for part in output.parts]
    # An array that is chosen as the kernel runs may be any of those that lead to it.
    starts = find_address_sources(Graph(b.entry, Block.successors), b.raw.written) if b.raw else ()
    b.close(check_integers(b, parts, raw=b.raw is not None, may_hang=b.has_open_loop))
    if b.derivatives:
        _differentiate(b)
    raw = b.raw or RawFacts()
    interface = Interface(
        inputs=tuple(inputs),
        outputs=tuple(output.type.dtype for output in outputs),
        returns_tuple=isinstance(result, Struct),
        # The widest come first, so that every slot is aligned.
        slots=tuple(sorted(b.slots, key=lambda slot: -slot.dtype.itemsize)),
        notices=tuple(b.notices),
        raw=b.raw is not None,
        written=tuple(sorted({node.value[0].leaf for node in starts if _is_address(node)})),
        needs_gpu=tuple(sorted(raw.needs_gpu)),
        rows=_describe_rows(b, b.rows) if b.rows else None,
    )
    notes = Notes(b.variable_types)
    program = finish(Program(name, b.entry, interface, Stage.TYPED, notes, shared_bytes=raw.shared_bytes))
    # Only the nodes that outlived `finish` count.
    places = (b.float64_places.get(node) for block in program.graph.order for node in block.nodes)
    notes.float64_places += dict.fromkeys(format_place(*place) for place in places if place)
    return program


def _differentiate(b: Interpreter) -> None:
    try:
        differentiate(b, b.library)
    except NoDerivative as error:
        message, place = f"this value has no derivative, because {error}.", b.derived_places.get(error.node)
        raise (located(message, [place]) if place else Refusal(message)) from None


def _describe_rows(b: Interpreter, facts: RowFacts) -> Rows:
    graph = Graph(b.entry, Block.successors)

    def is_serial(loop: set[Block]) -> bool:
        ops = {node.op for block in loop for node in block.nodes}
        return bool(ops & {Op.LOAD, Op.STORE}) and not ops & {Op.SWEEP, Op.FOLD}

    sweeps = [sweep for block in graph.order for sweep in block.sweeps()]
    fits = all(sweep.total_bytes * SHARING_THREADS <= MAX_SHARED_BYTES for sweep in sweeps)
    can_share = bool(sweeps) and fits and not any(map(is_serial, graph.loops.values()))
    return Rows(tuple(facts.scratch), can_share, facts.checks_lengths, facts.results, tuple(facts.reach))
