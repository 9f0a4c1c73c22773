"""The pass from the typed stage to the expanded one, which replaces each math function with its code.

The code comes from a library of programs, one for each function and operand types. A copy of one is spliced
in at each use. Copying goes through the builder, so constant operands fold, and branches on them are pruned.
A function that is used many times is copied only once, and each use becomes a call.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from gompute_py.core.dtypes import DType
from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.copying import Copier
from gompute_py.ir.dead_code import remove_unused
from gompute_py.ir.finishing import finish
from gompute_py.ir.graph import Graph
from gompute_py.ir.math_functions import Math, Slopes, result_types
from gompute_py.ir.program import Block, Node, Op, Program, Reduction, Stage, Sweep
from gompute_py.ir.splitting import is_long, split

# Returns the program that computes a function of these operand types. Input k is operand k.
Library: TypeAlias = Callable[[Math | Slopes, tuple[DType, ...]], Program]

MAX_COPIED = 256  # the operations that a program may gain from second and later copies of functions
MIN_CALLED = 16  # A function with fewer operations costs no more than a call does.

_Use: TypeAlias = tuple[
    Program, tuple[bytes | None, ...]
]  # a function, and the bits of its constant operands


def build_math(b: ProgramBuilder, library: Library, function: Math, args: Sequence[Node]) -> list[Node]:
    """Return a function's results as `Op.MATH` nodes, or as constants where its code folds to those."""
    dtypes = tuple(arg.dtype for arg in args)
    known: dict[int, Node] = {}
    if any(arg.op is Op.CONSTANT for arg in args):
        _, trial = _specialised(library, _use_of(library, function, args))
        known = {k: b.constant(r.value, r.dtype) for k, r in enumerate(trial) if r}
    return [
        known.get(k) or b.append(Node(Op.MATH, dtype, tuple(args), (function, k)))
        for k, dtype in enumerate(result_types(function, dtypes))
    ]


def expand(program: Program, library: Library) -> Program:
    """Return a program with no `Op.MATH` node, split as `ir.splitting` sees fit.

    The typed program stays as it was.
    """
    return _expand(program, library, {})


def _expand(program: Program, library: Library, known: dict[Hashable, Program]) -> Program:
    if (steps := program.reduction) is not None:
        steps = Reduction(*(_expand(p, library, known) for p in (steps.again, steps.combine, steps.finish)))
    expanded = replace(program, stage=Stage.EXPANDED, reduction=steps)
    if not (is_long(program) or program.sweeps or any(node.op is Op.MATH for node in program.all_nodes())):
        return expanded
    sweeps = {sweep: _expand_sweep(sweep, library, known) for sweep in program.sweeps}
    called = _choose_calls(program, library)
    for code in dict.fromkeys(called.values()):
        known[code] = known.get(code) or _expand_alone(code, library, known)
    b = ProgramBuilder()
    calls = {node: known[code] for node, code in called.items()}
    b.close(_Expander(b, library, calls=calls, sweeps=sweeps).copy(program))
    return split(finish(replace(expanded, entry=b.entry)), known)


def _expand_sweep(sweep: Sweep, library: Library, known: dict[Hashable, Program]) -> Sweep:
    combine = sweep.combine and _expand(sweep.combine, library, known)
    return replace(sweep, body=_expand(sweep.body, library, known), combine=combine)


def _expand_alone(code: Program, library: Library, known: dict[Hashable, Program]) -> Program:
    b = ProgramBuilder()
    b.close(_Expander(b, library).copy(code))
    return split(finish(replace(code, entry=b.entry, stage=Stage.EXPANDED)), known)


def _choose_calls(program: Program, library: Library) -> dict[Node, Program]:
    """Return the math operations that should become calls, each with the library's code for it.

    The functions whose further copies would cost least are spliced in, as far as `MAX_COPIED` reaches.
    """
    nodes: dict[Program, list[Node]] = defaultdict(list)
    for node in program.all_nodes():
        if node.op is Op.MATH:
            code, _ = use = _use_of(library, node.value[0], node.args)
            # A call would lose what constants fold away, which is nearly all of `x ** 0.5`.
            if code.size >= MIN_CALLED and 2 * _specialised(library, use)[0] > code.size:
                nodes[code].append(node)

    def cost(code: Program) -> int:
        return (len({node.args for node in nodes[code]}) - 1) * min(code.size, code.interface.operations)

    ranked = sorted(nodes, key=cost)
    totals = zip(ranked, accumulate(map(cost, ranked)), strict=True)
    return {node: code for code, total in totals if total > MAX_COPIED for node in nodes[code]}


def _use_of(library: Library, function: Math, args: Sequence[Node]) -> _Use:
    constants = tuple(arg.value.tobytes() if arg.op is Op.CONSTANT else None for arg in args)
    return library(function, tuple(arg.dtype for arg in args)), constants


@lru_cache(maxsize=4096)
def _specialised(library: Library, use: _Use) -> tuple[int, tuple[Node | None, ...]]:
    """Return how many operations a function needs with these constants, and the results that are constant."""
    code, constants = use
    b = ProgramBuilder()
    args = [
        Node(Op.INPUT, dtype, value=(k, 0))
        if bits is None
        else b.constant(np.frombuffer(bits, dtype)[0], dtype)
        for k, (dtype, bits) in enumerate(zip(code.interface.inputs, constants, strict=True))
    ]
    b.close(results := _Expander(b, library, args).copy(code))
    remove_unused(graph := Graph(b.entry, Block.successors))
    size = sum(len(block.nodes) for block in graph.order)
    return size, tuple(result if result.op is Op.CONSTANT else None for result in results)


class _Expander(Copier):
    """Copies one program, with the library's code in place of its math operations.

    `calls` holds the math operations that become calls, each with its function. `sweeps` holds the
    expanded form of each sweep.
    """

    def __init__(
        self,
        b: ProgramBuilder,
        library: Library,
        inputs: Sequence[Node] | None = None,
        calls: dict[Node, Program] | None = None,
        sweeps: dict[Sweep, Sweep] | None = None,
    ) -> None:
        super().__init__(b, inputs)
        self._library, self._calls, self._sweeps = library, calls or {}, sweeps or {}
        self._spliced: dict[tuple[Math, tuple[Node, ...]], tuple[Node, ...]] = {}  # those in this block

    def _enter(self, block: Block, is_header: bool) -> None:
        super()._enter(block, is_header)
        self._spliced.clear()

    def _copy_node(self, node: Node, args: tuple[Node, ...]) -> Node:
        b = self._b
        if node in self._calls and not all(arg.op is Op.CONSTANT for arg in args):
            return b.append(Node(Op.CALL, node.dtype, args, (self._calls[node], node.value[1])))
        if node.op is Op.MATH:
            function, result = node.value
            # A function's later results come from the copy that gave its first.
            if result == 0 or (function, args) not in self._spliced:
                code = self._library(function, tuple(arg.dtype for arg in args))
                self._spliced[function, args] = _Expander(b, self._library, args).copy(code)
            copy: Node = self._spliced[function, args][result]
            return copy
        if node.op in (Op.SWEEP, Op.FOLD):
            return b.append(Node(node.op, node.dtype, args, (self._sweeps[node.value[0]], node.value[1])))
        return super()._copy_node(node, args)
