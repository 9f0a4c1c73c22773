"""The pass that keeps functions small, by outlining long rare branches and the parts of a long program.

Several of LLVM's passes take time that grows with the square of a function's size. With a bound on that size,
compile time grows in line with the kernel.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gompute_py.ir.finishing import finish
from gompute_py.ir.nesting import Nesting
from gompute_py.ir.outlining import Region, operands_in
from gompute_py.ir.program import EFFECTS, Block, Branch, Jump, Node, Op, Program, Return
from gompute_py.ir.verifier import verify

# These are weights, which count operations and add something for each block, call and loop.
MAX_WHOLE = 1200  # a program up to this is left in one piece
PART = 400
MIN_RARE = 40
_BLOCK, _CALL, _LOOP = 2, 4, 16
_PER_CROSSING = 6  # what a part must weigh for each value that enters or leaves it
_CUTS_PER_PART = 4
_MAX_EXITS, _MAX_CROSSINGS = 6, 64
# Only these stay in the kernel's own function, where the entry points' code can see them.
_PINNED = frozenset({*EFFECTS, Op.SHUFFLE, Op.PRESENT, Op.FOLD}) - {Op.FAIL}
_PINNED_IF_ROWS = _PINNED | {Op.LOAD}
_PINNED_IF_RAW = _PINNED_IF_ROWS | {Op.FAIL}


def _weight(block: Block) -> int:
    calls = sum(node.op is Op.CALL and node.value[1] == 0 for node in block.nodes)
    return _BLOCK + len(block.params) + len(block.nodes) + _CALL * calls


def is_long(program: Program) -> bool:
    return sum(map(_weight, program.graph.order)) + _LOOP * len(program.graph.loops) > MAX_WHOLE


def split(program: Program, known: dict[Hashable, Program]) -> Program:
    """Return a finished program with some regions outlined. The given program's blocks are used up.

    Rare branches that are alike share one function, which is kept in `known`.
    """
    in_parts = is_long(program)
    cuts = {rest for block in program.graph.order for rest in _cut(block)} if in_parts else set()
    _Splitter(replace(program), cuts, in_parts, known).run()
    verify(program := replace(program))  # The copy has no cached graph.
    return program


def _cut(block: Block) -> Iterator[Block]:
    """Cut a long block into a chain of short ones, and yield the new ones. The return gets its own."""
    nodes, end, block.nodes, weight = block.nodes, block.exit, [], 0
    for node in (*nodes, *[None] * isinstance(end, Return)):
        is_call = node is not None and node.op is Op.CALL
        if node is None or (weight * _CUTS_PER_PART >= PART and not (is_call and node.value[1])):
            block.exit = Jump(rest := Block(exit=end), ())
            block, weight = rest, 0
            yield rest
        block.nodes += [node] if node else []
        weight += 1 + _CALL * is_call


@dataclass(frozen=True, slots=True)
class _Item:
    """A block on the splitter's stack. `weight` and `pins` are sums over it and all that lies under it."""

    block: Block
    weight: int
    pins: int
    run: int  # the stack's height under the blocks that may form a part with this one


class _Splitter:
    """Pushes the blocks on a stack, last first, and outlines the top ones once they weigh enough.

    In the order of `Nesting`, the blocks that one dominates come straight after it. So a block and any number
    of those have just one entry. A part normally ends where the next one begins, and the two are called in
    turn. If too many values or ways out lie between them, the earlier one calls the later.
    """

    def __init__(self, program: Program, cuts: set[Block], in_parts: bool, known: dict[Hashable, Program]):
        self._program, self._graph, self._cuts = program, program.graph, cuts
        self._in_parts, self._known = in_parts, known
        interface = program.interface
        self._pinned = _PINNED_IF_RAW if interface.raw else _PINNED_IF_ROWS if interface.rows else _PINNED
        self._uses = Counter(arg for block in self._graph.order for arg in operands_in(block))
        self._nesting = Nesting(self._graph)
        self._taken: set[Block] = set()  # those that are still on the stack, but have left with a region
        self._stack = [_Item(Block(), 0, 0, 1)]
        self._next_try = 0  # the weight that the stack must reach

    def run(self) -> None:
        graph, nesting, stack = self._graph, self._nesting, self._stack
        rare = {b.exit.targets[0] for b in graph.order if isinstance(b.exit, Branch) and b.exit.rare}
        heights = {len(graph.order): len(stack)}  # the stack's height once the blocks from a number on are in

        for number, block in reversed(list(enumerate(nesting.order))):
            self._push(block, _LOOP * (block in graph.loops))
            floor = heights[nesting.end[block]]
            if block in graph.loops:
                if stack[-1].run > heights[number + len(graph.loops[block])]:
                    stack[-1] = replace(stack[-1], run=len(stack))  # A part has all of a loop, or none.
            elif block in rare and self._weight_above(floor) >= MIN_RARE and not self._is_pinned_above(floor):
                self._outline(floor, "rare")
            elif self._in_parts:
                self._try_part(floor)
            heights[number] = len(stack)

    def _push(self, block: Block, extra: int = 0) -> None:
        below = self._stack[-1]
        is_pinned = self._is_pinned(block)
        run = len(self._stack) + 1 if is_pinned else below.run
        weight = below.weight + _weight(block) + extra
        self._stack.append(_Item(block, weight, below.pins + is_pinned, run))

    def _is_pinned(self, block: Block) -> bool:
        return isinstance(block.exit, Return) or any(node.op in self._pinned for node in block.nodes)

    def _weight_above(self, floor: int) -> int:
        return self._stack[-1].weight - self._stack[floor - 1].weight

    def _try_part(self, floor: int) -> None:
        stack = self._stack
        if stack[-1].weight < self._next_try:
            return
        # The return is a subtree's last block, and so a part can take all the others.
        whole = floor + isinstance(stack[floor].block.exit, Return)
        for start, least in ((max(floor, stack[-1].run), PART), (whole, 2 * PART)):
            if (weight := self._weight_above(start)) < least or self._is_pinned_above(start):
                continue
            if self._outline(start, "part"):
                stack[-1], self._next_try = replace(stack[-1], run=len(stack)), 0
                return
            # A try takes time in line with the weight, so the tries must grow rarer.
            self._next_try = stack[-1].weight + weight // 8

    def _is_pinned_above(self, floor: int) -> bool:
        return self._stack[-1].pins > self._stack[floor - 1].pins

    def _outline(self, floor: int, kind: str) -> bool:
        """Outline the blocks above a height of the stack, if that is possible and worth it."""
        stack = self._stack
        blocks = [item.block for item in reversed(stack[floor:]) if item.block not in self._taken]
        leaving = self._ways_out(blocks)
        region = Region(blocks + leaving, self._uses)
        most = min(_MAX_CROSSINGS, self._weight_above(floor) // _PER_CROSSING)
        if region.crossings > most or not 0 < len(region.exits) <= _MAX_EXITS:
            return False
        # A cut may lie between a division or a load and the code that makes its operand safe in an idle
        # lane. The zeros that a function gives on its other ways out must not take that operand's place.
        if len(region.exits) > 1 and not self._cuts.isdisjoint(region.exits):
            return False
        function = finish(region.function(kind))
        if not function.interface.outputs:
            return False
        if kind == "rare" or not self._program.interface.has_loops:
            function = replace(function, interface=replace(function.interface, has_loops=False))
        del stack[floor:]
        self._taken.update(leaving)
        if kind == "rare":
            function = self._known.setdefault(_key_of(function), function)
        for block in reversed(region.outline(function)):
            self._push(block)
        return True

    def _ways_out(self, blocks: list[Block]) -> list[Block]:
        """Return the blocks by which a region leaves its loop. Each `break` has its own."""
        if (loop := self._nesting.loop_of[blocks[0]]) is None:
            return []
        inside, members = set(blocks), self._graph.loops[loop]
        sides = (side for block in blocks if isinstance(block.exit, Branch) for side in block.exit.targets)
        leaving = (side for side in sides if side not in inside and side not in members)
        return [side for side in leaving if isinstance(side.exit, Jump) and not self._is_pinned(side)]


def _key_of(function: Program) -> Hashable:
    """Return a value that two functions share only if their code is the same."""
    order, position = function.graph.order, function.graph.position
    numbers = {node: k for k, node in enumerate(n for block in order for n in (*block.params, *block.nodes))}

    def describe(node: Node) -> Hashable:
        value = node.value.tobytes() if isinstance(node.value, np.ndarray | np.generic) else node.value
        return node.op, node.dtype, value, *map(name, node.args)

    def name(node: Node) -> Hashable:
        return numbers[node] if node in numbers else describe(node)

    return function.interface, *(
        (
            tuple(map(describe, (*block.params, *block.nodes))),
            tuple(map(name, block.exit.args)),
            tuple(position[target] for target in block.successors()),
        )
        for block in order
    )
