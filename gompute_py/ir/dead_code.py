"""Finds what a value is computed from, and removes what nothing uses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gompute_py.ir.graph import Graph, reachable
from gompute_py.ir.program import EFFECTS, Block, Jump, Node, Op


def find_incoming(graph: Graph[Block]) -> dict[Node, list[Node]]:
    """Map each block's parameter to the values that jumps pass to it."""
    incoming: dict[Node, list[Node]] = {}
    for block in graph.order:
        if isinstance(block.exit, Jump):
            for param, arg in zip(block.exit.target.params, block.exit.args, strict=True):
                incoming.setdefault(param, []).append(arg)
    return incoming


def find_sources(graph: Graph[Block], nodes: Iterable[Node], *, conditions: bool = True) -> set[Node]:
    """Return the nodes and all that they are computed from.

    If `conditions` is false, the condition of a select does not count as one of its sources.
    """
    incoming = find_incoming(graph)

    def operands(node: Node) -> Sequence[Node]:
        return node.args[1:] if node.op is Op.SELECT and not conditions else incoming.get(node, node.args)

    return reachable(nodes, operands)


def find_address_sources(graph: Graph[Block], nodes: Iterable[Node]) -> set[Node]:
    """Return some addresses and all those that they may have been chosen from, or be offsets from."""
    incoming = find_incoming(graph)

    def operands(node: Node) -> Sequence[Node]:
        if node.op is Op.SELECT:
            return node.args[1:]
        return node.args[:1] if node.op is Op.ADD else incoming.get(node, node.args)

    return reachable(nodes, operands)


def remove_unused(graph: Graph[Block]) -> None:
    """Drop the nodes and block parameters on which no result, branch or effect depends."""
    roots: list[Node] = []
    for block in graph.order:
        roots += (node for node in block.nodes if node.op in EFFECTS or node.can_fail)
        if not isinstance(block.exit, Jump):
            roots += block.exit.args
    used = find_sources(graph, roots)

    for block in graph.order:
        if isinstance(block.exit, Jump):
            pairs = zip(block.exit.target.params, block.exit.args, strict=True)
            block.exit = replace(block.exit, args=tuple(arg for param, arg in pairs if param in used))
    for block in graph.order:
        block.params = [param for param in block.params if param in used]
        block.nodes = [node for node in block.nodes if node in used]
