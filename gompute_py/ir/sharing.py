"""Merges the operations that compute the same value.

LLVM does this too, but only after the math functions have been expanded, and never for code that branches.
"""

from collections.abc import Hashable
from dataclasses import replace

from gompute_py.ir.folding import FOLDABLE
from gompute_py.ir.graph import Graph
from gompute_py.ir.program import Block, Node, Op

_PURE = FOLDABLE | {Op.SELECT, Op.MATH}


def substitute(graph: Graph[Block], replaced: dict[Node, Node]) -> None:
    """Drop these nodes, and make their users take their replacements."""

    def current(node: Node) -> Node:
        while node in replaced:
            node = replaced[node]
        return node

    for block in graph.order:
        block.nodes = [node for node in block.nodes if node not in replaced]
        for node in block.nodes:
            node.args = tuple(map(current, node.args))
        block.exit = replace(block.exit, args=tuple(map(current, block.exit.args)))  # type: ignore[arg-type]


def share_values(graph: Graph[Block]) -> None:
    """Replace each operation by an equal one that is always computed before it."""
    known: dict[Hashable, list[tuple[Block, Node]]] = {}
    replaced: dict[Node, Node] = {}

    def identity(node: Node) -> Hashable:
        if node.op is Op.CONSTANT:
            return node.dtype, node.value.tobytes()
        return (node.op, node.value) if node.op in (Op.INPUT, Op.SLOT) else replaced.get(node, node)

    def reaches(home: Block, block: Block) -> bool:
        """A value from inside a loop would cost a register and a select in each trip to keep."""
        is_left = any(home in loop and block not in loop for loop in graph.loops.values())
        return graph.dominates(home, block) and not is_left

    for block in graph.order:
        for node in (node for node in block.nodes if node.op in _PURE):
            equals = known.setdefault((node.op, node.dtype, node.value, *map(identity, node.args)), [])
            if found := next((other for home, other in equals if reaches(home, block)), None):
                replaced[node] = found
            else:
                equals.append((block, node))
    substitute(graph, replaced)
