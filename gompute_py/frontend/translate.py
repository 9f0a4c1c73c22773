"""The front end's one entry point: a spec and a signature in, a program out."""

import itertools
from collections.abc import Iterator
from functools import partial

from gompute_py.core.captures import Captures
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import WEAK_INT, DType, ScalarType
from gompute_py.core.errors import CompileError
from gompute_py.core.graph import Graph
from gompute_py.core.params import EnumType, ParamType
from gompute_py.core.program import Block, Interface, Op, Program, Return
from gompute_py.core.slots import Slot
from gompute_py.core.spec import Spec
from gompute_py.frontend.builder import Builder, remove_unused
from gompute_py.frontend.frames import Lessons
from gompute_py.frontend.interpreter import Interpreter, located
from gompute_py.frontend.results import cast_result, strengthened
from gompute_py.frontend.values import Argument, Refusal, Struct, Value

_MAX_PASSES = 200
_ASSUMED_TRIPS = 16


def translate(spec: Spec, signature: Signature, captures: Captures) -> Program:
    """The call's scalars are numbered in order: weak inputs first, then the parameters' leaves."""
    lessons = Lessons()
    try:
        for _ in range(_MAX_PASSES):
            lessons.settled = True
            b = Interpreter(captures, lessons)
            try:
                result = _run(b, spec, signature)
            except (CompileError, Refusal):
                if lessons.settled:
                    raise
                continue  # the fault may lie in a loop's types, which the next pass knows better
            if lessons.settled:
                return _program(b, spec.__name__, signature, result)
        message = "the types in a loop never settle. Give each variable a first value of its final type."
    except Refusal as refusal:
        message = str(refusal)
    except RecursionError:
        message = "the kernel nests too deeply. Flatten its helpers or its loops."
    code = spec._function.__code__
    raise located(message, [(code, code.co_firstlineno)])


def _run(b: Interpreter, spec: Spec, signature: Signature) -> Value:
    leaves, arrays = itertools.count(), itertools.count()
    inputs = [
        _received(b, t, leaves) if t.weak else b.leaf(Op.INPUT, next(arrays), t.dtype)
        for t in signature.inputs
    ]
    declared = spec._declaration
    params = {
        name: _received(b, t, leaves) for name, t in zip(declared.params, signature.params, strict=True)
    }
    return strengthened(
        b, b.inline(spec._function, tuple(inputs), params, partial(cast_result, b, declared.returns))
    )


def _received(b: Builder, kind: ParamType, leaves: Iterator[int]) -> Value:
    if isinstance(kind, ScalarType):
        return Argument(kind, next(leaves)) if kind.weak else b.slot(Slot(next(leaves), kind.dtype))
    if isinstance(kind, EnumType):
        return Struct(kind.cls, (Argument(WEAK_INT, next(leaves)),))
    assert kind is not None
    return Struct(kind.cls, tuple(_received(b, item, leaves) for item in kind.items))


def _program(b: Interpreter, name: str, signature: Signature, result: Value) -> Program:
    outputs = result.items if isinstance(result, Struct) else (result,)
    b.block.exit = Return(tuple(part for output in outputs for part in output.parts))
    graph = Graph(b.entry, Block.successors)
    remove_unused(graph)
    depths = {block: sum(block in loop for loop in graph.loops.values()) for block in graph.order}
    inputs: tuple[DType, ...] = tuple(t.dtype for t in signature.inputs if not t.weak)
    interface = Interface(
        inputs=inputs,
        outputs=tuple(output.type.dtype for output in outputs),
        returns_tuple=isinstance(result, Struct),
        # Widest first, so that every slot is aligned.
        slots=tuple(sorted(b.slots, key=lambda slot: -slot.dtype.itemsize)),
        can_fail=any(node.op is Op.FAIL for block in graph.order for node in block.nodes),
        operations=sum(len(block.nodes) * _ASSUMED_TRIPS ** min(depth, 3) for block, depth in depths.items()),
        has_loops=bool(graph.loops),
    )
    return Program(name, b.entry, interface, b.notes)
