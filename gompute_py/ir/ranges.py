"""Bounds on a program's integers, which show that most of Python's arithmetic cannot overflow."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from gompute_py.core.dtypes import int_range
from gompute_py.core.slots import Form
from gompute_py.ir.dead_code import find_incoming
from gompute_py.ir.graph import Graph, reachable
from gompute_py.ir.layout import MAX_BLOCK_SIZE
from gompute_py.ir.marks import ARITHMETIC, Mark, mark_of
from gompute_py.ir.program import Block, Branch, Node, Op

Range: TypeAlias = tuple[int, int]  # the least and the greatest value

# No thread takes this many steps, which would last 39 hours at one a nanosecond.
_MAX_STEPS = 2**47
_MAX_LENGTH = 2**62
_ROUNDS = 3
_SAME_AS = {Op.ADD: Mark.ADD, Op.SUB: Mark.SUB, Op.MUL: Mark.MUL, Op.SHR: Mark.SHR, Op.AND: Mark.AND}
_SAME_AS |= {Op.OR: Mark.OR, Op.XOR: Mark.OR}
_THREAD_AXES = (0, 1, 2, 6, 7, 8)  # the inputs of a raw kernel that are a thread's index or a block's size


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def _result_range(operation: Mark, x: Range, y: Range) -> Range:
    """Return the range of an operation on unbounded integers. A bound past 64 bits may be too near."""
    if operation is Mark.ADD:
        return x[0] + y[0], x[1] + y[1]
    if operation is Mark.SUB:
        return x[0] - y[1], x[1] - y[0]
    if operation is Mark.AND and max(x[0], y[0]) >= 0:
        return 0, min(high for low, high in (x, y) if low >= 0)
    if operation in (Mark.AND, Mark.OR):
        top = 1 << max(max(bound, ~bound) for bound in (*x, *y)).bit_length()
        return 0 if min(x[0], y[0]) >= 0 else -top, top - 1
    counts = [min(max(count, 0), 65) for count in y]
    if operation is Mark.POW:
        top = max(1, -x[0], x[1]) ** counts[1]
        return 0 if x[0] >= 0 else -top, top
    if operation is Mark.MUL:
        corners = [p * q for p, q in itertools.product(x, y)]
    elif operation is Mark.SHL:
        corners = [p << q for p, q in itertools.product(x, counts)] + [0] * (y[0] < 0)
    else:
        corners = [p >> q for p, q in itertools.product(x, counts + [65] * (y[0] < 0))]
    return min(corners), max(corners)


def _fits(bounds: Range, node: Node) -> bool:
    low, high = int_range(node.dtype)
    return low <= bounds[0] and bounds[1] <= high


class Ranges:
    """Every integer starts with the range of its type, and each round over the program narrows that."""

    def __init__(self, graph: Graph[Block], raw: bool) -> None:
        self._graph, self._raw, self._incoming = graph, raw, find_incoming(graph)
        self._known: dict[Node, Range] = {}
        # For each block, the comparisons that hold there: by integer, the other side, the gap and the order.
        self._tests: dict[Block, dict[Node, tuple[tuple[Node, int, bool], ...]]] = {}
        self.overflowing: set[Node] = set()  # the marks of arithmetic whose result may not fit
        for block in graph.order:
            self._tests[block] = self._find_tests(graph, block)
        for _ in range(_ROUNDS if graph.loops else 1):
            self.overflowing.clear()
            for block in graph.order:
                for node in (*block.params, *block.nodes):
                    if node.dtype.kind in "iu":
                        self._narrow(node, block, block in graph.loops)

    def of(self, node: Node, block: Block | None = None) -> Range:
        """Return the range of an integer, which may be narrower inside a given block."""
        low, high = self._known.get(node) or self._leaf_range(node)
        for other, gap, is_below in self._tests[block].get(_subject(node), ()) if block else ():
            limits = self.of(other)
            low, high = (low, min(high, limits[1] - gap)) if is_below else (max(low, limits[0] + gap), high)
        return low, max(low, high)

    def _find_tests(
        self, graph: Graph[Block], block: Block
    ) -> dict[Node, tuple[tuple[Node, int, bool], ...]]:
        if (parent := graph.dominator.get(block)) is None:
            return {}
        tests, branch = self._tests[parent], parent.exit
        if not (isinstance(branch, Branch) and block in branch.targets):
            return tests
        (test,) = branch.args
        if test.op not in (Op.LT, Op.LE) or test.args[0].dtype.kind not in "iu":
            return tests
        holds = block is branch.targets[0]
        small, large = map(_subject, test.args if holds else test.args[::-1])
        gap = int((test.op is Op.LT) == holds)
        sides = (
            side for side in ((small, large, True), (large, small, False)) if side[0].op is not Op.CONSTANT
        )
        return tests | {x: (*tests.get(x, ())[-2:], (y, gap, is_below)) for x, y, is_below in sides}

    def _leaf_range(self, node: Node) -> Range:
        if node.op is Op.CONSTANT:
            return int(node.value), int(node.value)
        if node.op is Op.SLOT and node.value[0].form in (Form.LENGTH, Form.WORD):
            return 0, _MAX_LENGTH
        if node.op is Op.INPUT and self._raw and node.value[0] in _THREAD_AXES:
            return 0, MAX_BLOCK_SIZE
        return int_range(node.dtype)

    def _narrow(self, node: Node, block: Block, is_header: bool) -> None:
        if node.op is Op.MERGED:
            sources = zip(self._incoming[node], self._graph.predecessors[block], strict=True)
            bounds: Range | None = _hull(self.of(*source) for source in sources)
            if bounds and is_header and (counted := self._counter_range(node)):
                bounds = max(bounds[0], counted[0]), min(bounds[1], counted[1])
        else:
            bounds = self._computed_range(node, block)
        if bounds and _fits(bounds, node):
            self._known[node] = bounds
        elif mark_of(node) in ARITHMETIC:
            self.overflowing.add(node)

    def _computed_range(self, node: Node, block: Block) -> Range | None:
        args = [self.of(arg, block) for arg in node.args if arg.dtype.kind != "f"]
        if mark := mark_of(node):
            if mark is Mark.COUNTER:
                return _item_range(*args[1:])
            if mark is Mark.SIGNED:
                return args[1]
            return _result_range(mark, *args[1:]) if mark in ARITHMETIC else args[0]
        if node.op in _SAME_AS:
            return _remainder_range(self, node, block) or _result_range(_SAME_AS[node.op], *args)
        if node.op is Op.SELECT:
            return _selected_range(node, *args[1:])
        if node.op is Op.LOOKUP:
            return int(node.value.min()), int(node.value.max())
        if node.op is Op.POPCOUNT:
            return 0, 64
        if node.op is Op.NEG:
            return -args[0][1], -args[0][0]
        if node.op is Op.DIV and args[1][0] > 0:
            return min(0, -(-args[0][0] // args[1][0])), max(0, args[0][1] // args[1][0])
        return args[0] if node.op in (Op.CONVERT, Op.BITCAST) and args else None

    def _counter_range(self, param: Node) -> Range | None:
        """Return the range of a loop's variable if each trip only adds to it, or sets it anew."""
        users: dict[Node, list[Node]] = defaultdict(list)
        for node in reachable([param], self._terms):
            for term in self._terms(node):
                users[term].append(node)
        cycle = reachable([param], users.__getitem__)
        starts, steps = [], [(0, 0)]
        for node in cycle:
            if mark_of(node) not in (Mark.ADD, Mark.SUB):
                starts += [self.of(term) for term in self._terms(node) if term not in cycle]
            elif others := [arg for arg in node.args[1:] if arg not in cycle]:
                steps.append(_result_range(node.value, (0, 0), self.of(others[0])))
            else:
                return None
        start, step = _hull(starts), _hull(steps)
        return start[0] + _MAX_STEPS * step[0], start[1] + _MAX_STEPS * step[1]

    def _terms(self, node: Node) -> Sequence[Node]:
        """Return the integers that a node passes on, with at most a sum between."""
        if node.op is Op.SELECT or mark_of(node) is Mark.ADD:
            return node.args[1:]
        return node.args[1:2] if mark_of(node) is Mark.SUB else self._incoming.get(node, ())


def _subject(node: Node) -> Node:
    """Return the integer that a node stands for, past the marks of its uses."""
    while mark_of(node) in (Mark.WRAPPED, Mark.EXACT):
        node = node.args[0]
    return node


def _item_range(start: Range, stop: Range, step: Range) -> Range:
    low = start[0] if step[0] >= 0 else min(start[0], max(stop[0] + 1, start[0] + _MAX_STEPS * step[0]))
    high = start[1] if step[1] <= 0 else max(start[1], min(stop[1] - 1, start[1] + _MAX_STEPS * step[1]))
    return low, high


def _selected_range(node: Node, then: Range, otherwise: Range) -> Range:
    """Return the range of a select, which is narrower if it is a `min`, a `max` or an `abs`."""
    test, *sides = map(_subject, node.args)
    if test.op is Op.LT and sides[0].op is Op.NEG and test.args[0] is sides[0].args[0] is node.args[2]:
        if (
            test.args[1].op is Op.CONSTANT
            and test.args[1].value == 0
            and otherwise[0] > int_range(node.dtype)[0]
        ):
            return 0, max(then[1], otherwise[1])
    elif test.op in (Op.LT, Op.LE):
        keys = [
            [n.value if n.op is Op.CONSTANT else id(n) for n in map(_subject, ns)]
            for ns in (test.args, sides)
        ]
        if keys[0] in (keys[1], keys[1][::-1]):
            pick = min if keys[0] == keys[1] else max
            return pick(then[0], otherwise[0]), pick(then[1], otherwise[1])
    return _hull((then, otherwise))


def _remainder_range(ranges: Ranges, node: Node, block: Block) -> Range | None:
    """Return the range of `x - x / y * y`, or None for any other node."""
    x, product = node.args
    if node.op is not Op.SUB or product.op is not Op.MUL:
        return None
    quotient, y = product.args
    if quotient.op is not Op.DIV or quotient.args != (x, y):
        return None
    top = max(map(abs, ranges.of(y, block))) - 1
    return 0 if ranges.of(x, block)[0] >= 0 else -top, top
