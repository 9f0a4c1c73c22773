"""Copies a program into a builder, so that constant operands fold and branches on them are pruned."""

from collections import defaultdict
from collections.abc import Sequence

from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.folding import FOLDABLE
from gompute_py.ir.program import Block, Branch, Jump, Node, Op, Program


class Copier:
    """Copies one program. `inputs` replace the program's own, if they are given."""

    def __init__(self, b: ProgramBuilder, inputs: Sequence[Node] | None = None) -> None:
        self._b, self._inputs = b, inputs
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
            for node in block.nodes:
                self._copies[node] = self._copy_node(node, self._read(node.args))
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

    def _copy_node(self, node: Node, args: tuple[Node, ...]) -> Node:
        if node.op in FOLDABLE:
            return self._b.op(node.op, *args, to=node.dtype)
        if node.op is Op.SELECT:
            return self._b.select(*args)
        if node.op is Op.LOOKUP:
            return self._b.lookup(node.value, *args)
        return self._b.append(Node(node.op, node.dtype, args, node.value))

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
