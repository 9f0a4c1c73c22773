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
from gompute_py.ir.dead_code import remove_unused
from gompute_py.ir.finishing import finish
from gompute_py.ir.folding import FOLDABLE
from gompute_py.ir.graph import Graph
from gompute_py.ir.math_functions import Math, result_types
from gompute_py.ir.program import Block, Branch, Jump, Node, Op, Program, Reduction, Stage, Sweep
from gompute_py.ir.splitting import is_long, split

# Returns the program that computes a function of these operand types. Input k is operand k.
Library: TypeAlias = Callable[[Math, tuple[DType, ...]], Program]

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
    b.close(_Copier(b, library, calls=calls, sweeps=sweeps).copy(program))
    return split(finish(replace(expanded, entry=b.entry)), known)


def _expand_sweep(sweep: Sweep, library: Library, known: dict[Hashable, Program]) -> Sweep:
    combine = sweep.combine and _expand(sweep.combine, library, known)
    return replace(sweep, body=_expand(sweep.body, library, known), combine=combine)


def _expand_alone(code: Program, library: Library, known: dict[Hashable, Program]) -> Program:
    b = ProgramBuilder()
    b.close(_Copier(b, library).copy(code))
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
    b.close(results := _Copier(b, library, args).copy(code))
    remove_unused(graph := Graph(b.entry, Block.successors))
    size = sum(len(block.nodes) for block in graph.order)
    return size, tuple(result if result.op is Op.CONSTANT else None for result in results)


class _Copier:
    """Copies one program into a builder. `inputs` replace the program's own, if they are given.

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
        self._sweeps = sweeps or {}
        self._b, self._library, self._inputs, self._calls = b, library, inputs, calls or {}
        self._copies: dict[Node, Node] = {}
        # For each block that is still to copy: the new blocks that lead to it, and the values that they pass.
        self._arrivals: dict[Block, list[tuple[Block, tuple[Node, ...]]]] = defaultdict(list)
        self._headers: dict[Block, Block] = {}  # the copy of each loop's header

    def copy(self, program: Program) -> tuple[Node, ...]:
        """Continue the builder's block with the program. Return its results, and leave its end open."""
        b, graph = self._b, program.graph
        self._arrivals[program.entry].append((b.block, ()))
        ends = []
        for block in graph.order:
            if block not in self._arrivals:
                continue  # only pruned branches lead here
            self._enter(block, is_header=block in graph.loops)
            self._copy_nodes(block)
            args = self._read(block.exit.args)
            if isinstance(block.exit, Jump):
                self._jump(block.exit.target, args)
            elif isinstance(block.exit, Branch):
                self._branch(block.exit, args[0])
            else:
                ends.append((b.block, args))
        ((b.block, results),) = ends
        return results

    def _enter(self, block: Block, is_header: bool) -> None:
        arrivals = self._arrivals.pop(block)
        if len(arrivals) == 1 and not is_header:
            self._b.block, values = arrivals[0]
        else:
            values = tuple(Node(Op.MERGED, param.dtype) for param in block.params)
            self._b.block = joined = Block(params=list(values))
            for source, args in arrivals:
                source.exit = Jump(joined, args)
            if is_header:
                self._headers[block] = joined
        self._copies.update(zip(block.params, values, strict=True))

    def _copy_nodes(self, block: Block) -> None:
        b = self._b
        spliced: dict[tuple[Math, tuple[Node, ...]], tuple[Node, ...]] = {}
        for node in block.nodes:
            args = self._read(node.args)
            if node.op in FOLDABLE:
                copy = b.op(node.op, *args, to=node.dtype)
            elif node.op is Op.SELECT:
                copy = b.select(*args)
            elif node.op is Op.LOOKUP:
                copy = b.lookup(node.value, *args)
            elif node in self._calls and not all(arg.op is Op.CONSTANT for arg in args):
                copy = b.append(Node(Op.CALL, node.dtype, args, (self._calls[node], node.value[1])))
            elif node.op is Op.MATH:
                function, result = node.value
                # A function's later results come from the copy that gave its first.
                if result == 0 or (function, args) not in spliced:
                    code = self._library(function, tuple(arg.dtype for arg in args))
                    spliced[function, args] = _Copier(b, self._library, args).copy(code)
                copy = spliced[function, args][result]
            elif node.op in (Op.SWEEP, Op.FOLD):
                copy = b.append(Node(node.op, node.dtype, args, (self._sweeps[node.value[0]], node.value[1])))
            else:
                copy = b.append(Node(node.op, node.dtype, args, node.value))
            self._copies[node] = copy

    def _jump(self, target: Block, args: tuple[Node, ...]) -> None:
        if target in self._headers:
            self._b.block.exit = Jump(self._headers[target], args)
        else:
            self._arrivals[target].append((self._b.block, args))

    def _branch(self, branch: Branch, condition: Node) -> None:
        if condition.op is Op.CONSTANT:
            self._jump(branch.targets[0 if condition.value else 1], ())
            return
        for target, side in zip(branch.targets, self._b.branch(condition, rare=branch.rare), strict=True):
            self._arrivals[target].append((side, ()))

    def _read(self, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        """Return the copies of nodes. Leaves are never changed, so programs share them."""
        copies, inputs = self._copies, self._inputs
        return tuple(inputs[n.value[0]] if inputs and n.op is Op.INPUT else copies.get(n, n) for n in nodes)
