"""Builds a function until its loops' types hold, and closes the result into a program."""

from collections.abc import Callable, Sequence

from gompute_py.core.captures import Captures
from gompute_py.core.dtypes import DType
from gompute_py.core.errors import CompileError
from gompute_py.core.graph import Graph
from gompute_py.core.program import Block, Interface, Op, Program
from gompute_py.frontend.builder import remove_unused
from gompute_py.frontend.frames import Lessons
from gompute_py.frontend.interpreter import Interpreter
from gompute_py.frontend.values import Refusal, Struct, Value

_MAX_PASSES = 200
_ASSUMED_TRIPS = 16


def settled(captures: Captures, build: Callable[[Interpreter], Value]) -> tuple[Interpreter, Value]:
    lessons = Lessons()
    for _ in range(_MAX_PASSES):
        lessons.settled = True
        b = Interpreter(captures, lessons)
        try:
            result = build(b)
        except (CompileError, Refusal):
            if lessons.settled:
                raise
            continue  # the fault may lie in a loop's types, which the next pass knows better
        if lessons.settled:
            return b, result
    raise Refusal("the types in a loop never settle. Give each variable a first value of its final type.")


def items_of(result: Value) -> tuple[Value, ...]:
    return result.items if isinstance(result, Struct) else (result,)


def closed(b: Interpreter, name: str, inputs: Sequence[DType], result: Value) -> Program:
    """`result` is a strong number, or a tuple of them."""
    outputs = items_of(result)
    b.close(tuple(part for output in outputs for part in output.parts))
    graph = Graph(b.entry, Block.successors)
    remove_unused(graph)
    depths = {block: sum(block in loop for loop in graph.loops.values()) for block in graph.order}
    interface = Interface(
        inputs=tuple(inputs),
        outputs=tuple(output.type.dtype for output in outputs),
        returns_tuple=isinstance(result, Struct),
        # Widest first, so that every slot is aligned.
        slots=tuple(sorted(b.slots, key=lambda slot: -slot.dtype.itemsize)),
        can_fail=any(node.op is Op.FAIL for block in graph.order for node in block.nodes),
        operations=sum(len(block.nodes) * _ASSUMED_TRIPS ** min(depth, 3) for block, depth in depths.items()),
        has_loops=bool(graph.loops),
    )
    return Program(name, b.entry, interface, b.notes)
