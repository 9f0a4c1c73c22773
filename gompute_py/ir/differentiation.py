"""The pass that turns the front end's cues into derivatives, before the math functions are expanded.

It works in forward mode: beside each value that a derivative needs, it computes that value's derivative in
each direction. Branches and loops carry those as they carry any value, so nothing is recorded as it runs.

A derivative comes with a flag, which is false if the path taken has made the value independent of the
argument. Its number then means nothing, and is never used. So `sqrt(max(x, 0))` has the slope 0 below zero,
where the product of the two functions' slopes would be NaN.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from gompute_py.core.dtypes import BOOL
from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.copying import Copier
from gompute_py.ir.cues import Model, Opaque, Seed, Tangent, tangent_type
from gompute_py.ir.dead_code import find_incoming, remove_unused
from gompute_py.ir.expansion import Library
from gompute_py.ir.graph import Graph, reachable
from gompute_py.ir.math_functions import STEPWISE, Math, Slopes
from gompute_py.ir.program import COMPARISONS, Block, Jump, Node, Op
from gompute_py.ir.sharing import share_values, substitute

_STEPWISE = (*COMPARISONS, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT)
_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.COPYSIGN, Op.SQRT, Op.FMA)
_HALVES = (Op.FROM_HALF, Op.TO_HALF, Op.FROM_BFLOAT, Op.TO_BFLOAT)
_ROUNDINGS = (Slopes(Math.TO_HALF), Slopes(Math.TO_BFLOAT))
_THROUGH_BITS = "it is computed from the bits of a float. Write it with float arithmetic instead"
_THROUGH_MEMORY = "it passes through a row in memory. Keep the numbers in a list instead"


class NoDerivative(Exception):
    """A derivative needs that of this node, which has none. The message completes "... because"."""

    def __init__(self, reason: str, node: Node) -> None:
        super().__init__(reason)
        self.node = node


class _Change(NamedTuple):
    """A value's derivative in one direction, and whether the value depends on that direction at all."""

    size: Node
    is_live: Node


def differentiate(b: ProgramBuilder, library: Library) -> None:
    """Replace the cues in the builder's closed program. Inner calls go first, so that derivatives nest."""
    remove_unused(graph := Graph(b.entry, Block.successors))
    for call in sorted({cue.value.call for cue in _cues(graph, Tangent)}, reverse=True):
        _Pass(b, library, graph, call).run()
        remove_unused(graph := Graph(b.entry, Block.successors))
    substitute(graph, {cue: cue.args[0] for cue in _cues(graph, object)})
    share_values(graph)


def _cues(graph: Graph[Block], kind: type) -> list[Node]:
    return [n for block in graph.order for n in block.nodes if n.op is Op.CUE and isinstance(n.value, kind)]


class _Pass:
    """Differentiates one call, in place."""

    def __init__(self, b: ProgramBuilder, library: Library, graph: Graph[Block], call: int) -> None:
        self._b, self._library, self._graph, self._call = b, library, graph, call
        self._incoming = find_incoming(graph)
        self._asked = [cue for cue in _cues(graph, Tangent) if cue.value.call == call]
        self._needed = self._find_needed()
        self._changes: dict[tuple[Node, int], _Change] = {}

    # Which values need a derivative.

    def _sources(self, node: Node) -> Sequence[Node]:
        """Return the operands that move a node when they move by a little."""
        match node.op, node.value:
            case Op.MERGED, _:
                return self._incoming[node]
            case (Op.SELECT, _) | (Op.CUE, Model() | Opaque()):
                return node.args[1:]
            case Op.CUE, Seed(call) | Tangent(call) if call == self._call:
                return ()
            case Op.COPYSIGN, _:
                return node.args[:1]
            case Op.CONVERT, _ if node.args[0].dtype.kind == "f" and node.dtype.kind != "f":
                return ()
            case Op.MATH, result if result in STEPWISE:
                return ()
        return () if node.op in _STEPWISE else node.args

    def _find_needed(self) -> dict[Node, list[int]]:
        """Map each node that lies between a seed and a tangent to their directions, or raise NoDerivative."""
        nodes = [node for block in self._graph.order for node in (*block.params, *block.nodes)]
        users, needed = defaultdict(list), defaultdict(list)
        for node in nodes:
            for source in self._sources(node):
                users[source].append(node)
        for direction in sorted({cue.value.direction for cue in self._asked}):
            seed = Seed(self._call, direction)
            moved = reachable((n for n in _cues(self._graph, Seed) if n.value == seed), users.__getitem__)
            ends = [cue.args[0] for cue in self._asked if cue.value.direction == direction]
            ends += (node for node in moved if node.op in (Op.STORE, Op.SWEEP))
            for node in moved & reachable(ends, self._sources):
                needed[node].append(direction)
        for node in filter(needed.__contains__, nodes):
            if reason := _find_obstacle(node):
                raise NoDerivative(reason, node)
        return dict(needed)

    # Rewriting.

    def run(self) -> None:
        b, order = self._b, self._graph.order
        carried = {
            block: [(k, d) for k, param in enumerate(block.params) for d in self._needed.get(param, ())]
            for block in order
        }
        replaced = {}
        for block in order:
            for k, direction in carried[block]:
                dtype = tangent_type(block.params[k].dtype)
                change = _Change(Node(Op.MERGED, dtype), Node(Op.MERGED, BOOL))
                self._changes[block.params[k], direction] = change
                block.params += change
            b.block, nodes, end, block.nodes = block, block.nodes, block.exit, []
            for node in nodes:
                b.block.nodes.append(node)
                if node in self._needed:
                    self._follow(node)
                elif node.op is Op.CUE and node in self._asked:
                    replaced[node] = self._answer(node)
            if isinstance(end, Jump):
                passed = (self._change_or_none(end.args[k], d) for k, d in carried[end.target])
                end = replace(end, args=(*end.args, *(part for change in passed for part in change)))
            b.block.exit = end  # A slope with a branch in it has moved the builder to another block.
        substitute(Graph(b.entry, Block.successors), replaced)

    def _change_or_none(self, node: Node, direction: int) -> _Change:
        nothing = _Change(self._b.constant(0, tangent_type(node.dtype)), self._b.constant(False, BOOL))
        return self._changes.get((node, direction), nothing)

    def _answer(self, cue: Node) -> Node:
        """Return a weighted derivative. A weight of zero gives zero, even if the derivative is not finite."""
        b, (value, weight) = self._b, cue.args
        size, is_live = self._scaled(self._change_or_none(value, cue.value.direction), weight)
        if weight.op is not Op.CONSTANT:
            # The weight alone must not decide, since the product has a slope where the weight is zero.
            counts = b.op(Op.OR, b.op(Op.EQ, size, size), b.op(Op.NE, weight, 0))
            is_live = b.op(Op.AND, is_live, counts)
        return b.select(is_live, size, 0)

    def _follow(self, node: Node) -> None:
        """Build a node's derivatives. All the directions share its slopes."""
        b = self._b
        if node.op is Op.CUE and isinstance(seed := node.value, Seed) and seed.call == self._call:
            unit = _Change(b.constant(1, tangent_type(node.dtype)), b.constant(True, BOOL))
            self._changes[node, self._needed[node][0]] = unit
            return
        terms = [] if node.op is Op.SELECT else self._slopes(node)
        for direction in self._needed[node]:
            if node.op is Op.SELECT:
                sides = (self._change_or_none(side, direction) for side in node.args[1:])
                change = _Change(*(self._chosen(node.args[0], *pair) for pair in zip(*sides, strict=True)))
            else:
                change = self._combined(node, terms, direction)
            self._changes[node, direction] = change

    def _combined(self, node: Node, terms: Iterable[tuple[Node, _Change]], direction: int) -> _Change:
        b, dtype, parts = self._b, tangent_type(node.dtype), []
        for operand, slope in terms:
            if change := self._changes.get((operand, direction)):
                size, is_live = b.op(Op.CONVERT, change.size, to=dtype), change.is_live
                parts.append(self._scaled(_Change(size, b.op(Op.AND, is_live, slope.is_live)), slope.size))
        total = reduce(self._added, parts)
        # One division serves both terms of a quotient, and has no reciprocal to overflow.
        divisor = {Op.DIV: node.args[-1], Op.SQRT: node}.get(node.op)
        return total._replace(size=b.op(Op.DIV, total.size, divisor)) if divisor else total

    def _slopes(self, node: Node) -> list[tuple[Node, _Change]]:
        """Return each operand with the node's slope for it, apart from the division in `_combined`."""
        b, args, sources = self._b, node.args, self._sources(node)
        always, dtype = b.constant(True, BOOL), tangent_type(node.dtype)
        one = b.constant(1, dtype)
        slopes: Sequence[Node]
        match node.op:
            case Op.SUB:
                slopes = one, b.op(Op.NEG, one)
            case Op.NEG:
                slopes = [b.op(Op.NEG, one)]
            case Op.MUL:
                slopes = args[::-1]
            case Op.FMA:
                slopes = args[1], args[0], one
            case Op.DIV:
                slopes = one, b.op(Op.NEG, node)
            case Op.SQRT:
                slopes = [b.constant(0.5, dtype)]
            case Op.ABS | Op.COPYSIGN:
                sign = b.select(b.op(Op.LT, args[0], 0), -1, b.select(b.op(Op.LT, 0, args[0]), one, 0))
                slopes = [sign if node.op is Op.ABS else b.op(Op.MUL, sign, b.op(Op.COPYSIGN, one, args[1]))]
            case Op.MATH if node.value not in _ROUNDINGS:
                rule = self._library(Slopes(*node.value), tuple(each.dtype for each in (*args, node)))
                results = Copier(b, (*args, node)).copy(rule)
                slopes = [each for each in results if each.dtype != BOOL]
                flags = results[len(slopes) :] or [always] * len(slopes)
                return list(zip(args, map(_Change, slopes, flags), strict=False))
            case _:
                slopes = [one] * len(sources)
        return [(source, _Change(slope, always)) for source, slope in zip(sources, slopes, strict=True)]

    def _scaled(self, change: _Change, factor: Node) -> _Change:
        for known, other in ((change.size, factor), (factor, change.size)):
            if known.op is Op.CONSTANT and abs(known.value) == 1:
                return change._replace(size=other if known.value > 0 else self._b.op(Op.NEG, other))
        return change._replace(size=self._b.op(Op.MUL, change.size, factor))

    def _added(self, first: _Change, second: _Change) -> _Change:
        b = self._b
        if first.is_live is second.is_live:
            return first._replace(size=b.op(Op.ADD, first.size, second.size))
        sizes = (b.select(change.is_live, change.size, 0) for change in (first, second))
        return _Change(b.op(Op.ADD, *sizes), b.op(Op.OR, first.is_live, second.is_live))

    def _chosen(self, condition: Node, then: Node, otherwise: Node) -> Node:
        are_constant = then.op is otherwise.op is Op.CONSTANT
        if then is otherwise or (are_constant and then.value == otherwise.value):
            return then
        return self._b.select(condition, then, otherwise)


def _find_obstacle(node: Node) -> str | None:
    """Return why a node that depends on a differentiated argument has no derivative, or None if it has."""
    if node.op is Op.CUE:
        return node.value.reason if isinstance(node.value, Opaque) else None
    if node.op in (Op.STORE, Op.SWEEP, Op.FOLD):
        return _THROUGH_MEMORY
    if node.op in (Op.MERGED, Op.SELECT, Op.MATH, *_HALVES):
        return None
    is_real = all(each.dtype.kind == "f" for each in (node, *node.args))
    return None if is_real and node.op in (*_ARITHMETIC, Op.CONVERT) else _THROUGH_BITS
