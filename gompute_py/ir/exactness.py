"""The pass that keeps an inexact integer from becoming a wrong answer, and removes the front end's marks.

A Python integer is computed in 64 bits, and a float that becomes one saturates. Neither is an error in
itself: the integer may be masked, clamped or never used. So a flag follows each integer that may be inexact,
and only a use that needs the true value tests it. An integer that cannot be inexact gets no flag.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto

from gompute_py.core.dtypes import BOOL, I64, int_range
from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.dead_code import find_incoming, remove_unused
from gompute_py.ir.graph import Graph, reachable
from gompute_py.ir.marks import ARITHMETIC, Mark, mark_of
from gompute_py.ir.overflow import has_overflowed
from gompute_py.ir.program import COMPARISONS, Block, Fault, Jump, Node, Op, Return
from gompute_py.ir.ranges import Ranges


class _Flaw(Enum):
    """A way in which an integer differs from Python's."""

    OVERFLOWED = auto()
    NAN = auto()  # it was computed from the integer of a NaN
    SATURATED = auto()  # it was computed from the integer of a float past 64 bits


_CHECKED = (Mark.WRAPPED, Mark.EXACT, Mark.NONZERO, Mark.BOUND, Mark.DIVIDEND)


def check_integers(b: ProgramBuilder, results: Sequence[Node], *, raw: bool, may_hang: bool) -> list[Node]:
    """Replace the marks in a program that is still open by checks, and return its results without marks.

    If a wrong integer `may_hang` one of the program's loops, a failed check ends the element. Otherwise the
    element runs on, so that a counted loop keeps its single exit and stays fast.
    """
    graph = Graph(b.entry, Block.successors)
    if not any(node.op is Op.MARK for block in graph.order for node in block.nodes):
        return list(results)
    b.block.exit = Return(tuple(results))
    remove_unused(graph)
    return _Checker(b, graph, raw, may_hang).run()


class _Checker:
    def __init__(self, b: ProgramBuilder, graph: Graph[Block], raw: bool, may_hang: bool) -> None:
        self._b, self._graph, self._may_hang = b, graph, may_hang
        self._incoming, self._ranges = find_incoming(graph), Ranges(graph, raw)
        self._nodes = [node for block in graph.order for node in (*block.params, *block.nodes)]
        users = _users(self._nodes, lambda node: self._sources(_Flaw.OVERFLOWED, node))
        self._shifts = self._find_shifts(users)
        # Any other integer has the right low 64 bits, even if it has overflowed.
        self._shifted = reachable((n for n in self._shifts if mark_of(n) is Mark.SHR), users.__getitem__)
        self._flagged = {flaw: self._find_flagged(flaw) for flaw in _Flaw}
        self._flags: dict[tuple[_Flaw, Node], Node] = {}
        self._replaced: dict[Node, Node] = {}

    # Which integers need a flag.

    def _find_shifts(self, users: dict[Node, list[Node]]) -> dict[Node, int]:
        """Map each integer that may have overflowed to how far right it has since been shifted.

        That many of its high bits are wrong too, so a mask or a cast that keeps them does not mend it.
        """
        shifts = dict.fromkeys(self._ranges.overflowing, 0)
        pending = list(shifts)
        while pending:
            source = pending.pop()
            for node in users[source]:
                shift = shifts[source]
                if mark_of(node) is Mark.SHR:
                    shift = min(64, shift + max(0, self._ranges.of(node.args[2])[0]))
                if mark_of(node) is Mark.AND and self._is_mask(
                    node.args[2 if node.args[1] is source else 1], shift
                ):
                    continue
                if shift > shifts.get(node, -1):
                    shifts[node] = shift
                    pending.append(node)
        return shifts

    def _is_mask(self, node: Node, shift: int) -> bool:
        """Return whether a node is a constant that keeps none of the wrong bits."""
        return node.op is Op.CONSTANT and 0 <= int(node.value) < 2 ** (64 - shift)

    def _find_flagged(self, flaw: _Flaw) -> set[Node]:
        """Return the nodes that lie between a source of the flaw and a use that tests for it."""
        if flaw is _Flaw.OVERFLOWED:
            flawed = set(self._shifts)
            used = [node.args[0] for node in self._nodes if self._tests_overflow(node)]
        else:
            origins = (Mark.WHOLE, Mark.TRUNCATED) if flaw is _Flaw.NAN else (Mark.WHOLE,)
            users = _users(self._nodes, lambda node: self._sources(flaw, node))
            flawed = reachable((node for node in self._nodes if mark_of(node) in origins), users.__getitem__)
            used = [node.args[0] for node in self._nodes if mark_of(node) is Mark.INDEX]
        return reachable(
            flawed.intersection(used), lambda node: flawed.intersection(self._sources(flaw, node))
        )

    def _tests_overflow(self, node: Node) -> bool:
        if mark_of(node) not in _CHECKED or (shift := self._shifts.get(node.args[0])) is None:
            return False
        return node.value is not Mark.WRAPPED or bool(node.args[1].value + shift > 64)

    def _sources(self, flaw: _Flaw, node: Node) -> Sequence[Node]:
        """Return the operands from which a node inherits a flaw."""
        if node.op is Op.MERGED:
            return self._incoming[node]
        if node.op is Op.SELECT:
            # A clamp mends a saturated integer, but not a NaN's, which its comparison takes for zero.
            return node.args if flaw is _Flaw.NAN else node.args[1:]
        if flaw is _Flaw.OVERFLOWED:
            return node.args[1:] if mark_of(node) in ARITHMETIC else ()
        if node.op is Op.MARK:
            return () if node.value is Mark.INDEX else node.args[:1]
        carries = node.dtype.kind in "iu" and node.op not in (Op.LOAD, Op.ATOMIC, Op.FOLD)
        return node.args if carries or (node.op in COMPARISONS and flaw is _Flaw.NAN) else ()

    # Rewriting.

    def run(self) -> list[Node]:
        b, last = self._b, self._b.block
        merged = {
            block: [
                (flaw, k) for k, p in enumerate(block.params) for flaw in _Flaw if p in self._flagged[flaw]
            ]
            for block in self._graph.order
        }
        for block in self._graph.order:
            for flaw, k in merged[block]:
                block.params.append(self._flags.setdefault((flaw, block.params[k]), Node(Op.MERGED, BOOL)))
            nodes, leaving, block.nodes, b.block = block.nodes, block.exit, [], block
            for node in nodes:
                self._rewrite(node, block)
            flags = merged[leaving.target] if isinstance(leaving, Jump) else []
            args = (
                *map(self._value, leaving.args),
                *(self._flag(flaw, leaving.args[k]) for flaw, k in flags),
            )
            b.block.exit = replace(leaving, args=args)  # type: ignore[arg-type]
            if block is last:
                end = b.block
        b.block = end
        return list(end.exit.args)

    def _value(self, node: Node) -> Node:
        return self._replaced.get(node, node)

    def _flag(self, flaw: _Flaw, node: Node) -> Node:
        return self._flags.get((flaw, node)) or self._b.constant(False, BOOL)

    def _rewrite(self, node: Node, block: Block) -> None:
        args = tuple(map(self._value, node.args))
        for flaw in _Flaw:
            if node in self._flagged[flaw]:
                self._flags[flaw, node] = self._build_flag(flaw, node, args)
        if node.op is Op.MARK:
            self._replaced[node] = self._check(node, args, block)
        else:
            node.args = args
            self._b.block.nodes.append(node)

    def _build_flag(self, flaw: _Flaw, node: Node, args: tuple[Node, ...]) -> Node:
        b, mark = self._b, mark_of(node)
        flags = [self._flag(flaw, source) for source in self._sources(flaw, node)]
        if node.op is Op.SELECT:
            flags[-2:] = [b.select(args[0], *flags[-2:])]
        elif flaw is _Flaw.OVERFLOWED:
            if mark is Mark.AND:
                flags = [self._after_mask(node.args[k], args[3 - k]) for k in (1, 2)] + [b.op(Op.AND, *flags)]
            if mark and node in self._ranges.overflowing:
                flags.append(has_overflowed(b, mark, *args))
        elif flaw is _Flaw.NAN and mark in (Mark.WHOLE, Mark.TRUNCATED):
            flags.append(b.op(Op.NE, args[1], args[1]))
        elif mark is Mark.WHOLE:
            flags.append(b.op(Op.LE, 2.0**63, b.op(Op.ABS, args[1])))
        return self._any(flags)

    def _after_mask(self, value: Node, mask: Node) -> Node:
        """Return whether an integer has overflowed, and a mask keeps some of its wrong bits."""
        b, shift = self._b, self._shifts.get(value, 0)
        keeps = b.op(Op.LT, mask, 0)
        if shift:
            keeps = b.op(Op.NE, b.op(Op.SHR, mask, 64 - shift), 0)
        return b.op(Op.AND, self._flag(_Flaw.OVERFLOWED, value), keeps)

    def _check(self, node: Node, args: tuple[Node, ...], block: Block) -> Node:
        """Build the test that a mark asks for, and return the value that takes its place."""
        b, mark, value = self._b, node.value, args[0]
        if self._tests_overflow(node):
            wrong = self._flag(_Flaw.OVERFLOWED, node.args[0])
            if mark is Mark.DIVIDEND:  # The remainder by a power of two is a mask.
                mask = b.op(Op.SUB, args[1], 1)
                is_other = b.op(Op.AND, wrong, b.op(Op.NE, b.op(Op.AND, args[1], mask), 0))
                wrong = b.op(Op.OR, is_other, self._after_mask(node.args[0], mask))
            elif mark is Mark.NONZERO and node.args[0] not in self._shifted:
                wrong = b.op(Op.AND, wrong, b.op(Op.EQ, value, 0))
            self._fail_if(wrong, Fault.OVERFLOW, ends=self._may_hang or mark is Mark.BOUND)
        elif mark is Mark.EXPONENT and self._ranges.of(node.args[0], block)[0] < 0:
            base = b.op(Op.CONVERT, args[1], to=I64)
            fraction = b.op(Op.AND, b.op(Op.NE, base, 1), b.op(Op.NE, base, -1))
            self._fail_if(b.op(Op.AND, fraction, b.op(Op.LT, value, 0)), Fault.NEGATIVE_POWER, self._may_hang)
        elif mark is Mark.FITS:
            low, high = self._ranges.of(node.args[0], block)
            if low < int(args[1].value) or high > int(args[2].value):
                outside = b.op(Op.OR, b.op(Op.LT, value, args[1]), b.op(Op.LT, args[2], value))
                self._fail_if(outside, Fault.NARROWED, self._may_hang)
        elif mark is Mark.INDEX:
            wrong = self._any(self._flag(flaw, node.args[0]) for flaw in (_Flaw.NAN, _Flaw.SATURATED))
            return b.select(wrong, int_range(I64)[1], value)
        return value

    def _any(self, flags: Iterable[Node]) -> Node:
        result = self._b.constant(False, BOOL)
        for flag in flags:
            result = self._b.op(Op.OR, result, flag)
        return result

    def _fail_if(self, condition: Node, fault: Fault, ends: bool) -> None:
        (self._b.fail_if if ends else self._b.report_if)(condition, fault)


def _users(nodes: Iterable[Node], sources: Callable[[Node], Iterable[Node]]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in sources(node):
            users[source].append(node)
    return users
