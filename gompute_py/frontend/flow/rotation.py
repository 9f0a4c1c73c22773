"""Gives a second test, at its bottom, to a `while` that Python tests only at its top, as 3.14 always does.

The first test then sees the values from before the loop, with their own types, and a loop that is sure to run
assigns its variables for sure. Without it, a kernel's result would depend on the version of Python.
"""

import copy
import dis
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

from numba.core import ir

from gompute_py.frontend.flow.continues import PREFIX, redirect
from gompute_py.ir.graph import Graph

_NEAR = 2.0**-12  # A new block's label is this far from an old one, and no two old ones are so close.
_NOWHERE = dis.Positions()


def rotate_loops(
    blocks: dict[Any, Any],
    handlers: dict[int, Any],
    graph: Graph[Any],
    tops: Iterable[int],
    instructions: list[dis.Instruction],
) -> None:
    """Send the backward jumps of each loop with one of these `tops` to a copy of its test.

    `graph` is that of the blocks. `handlers` gains the copies of the statements that are inside a `try`.
    """
    opcodes = [each for each in instructions if each.opname not in ("EXTENDED_ARG", "NOT_TAKEN")]
    ends = {top: _end_of_test(graph, top, opcodes) for top in tops if top in graph.loops}
    parts = {top: _split_loop(blocks, graph.loops[top], end) for top, end in ends.items() if end}
    for top, (test, body) in parts.items():
        # The loop gets a header of its own, because its body may start with another loop.
        blocks[body - _NEAR] = header = ir.Block(blocks[body].scope, blocks[body].loc)
        header.append(ir.Jump(body, blocks[body].loc))
        for label in graph.loops[top] - test:
            redirect(blocks[label], {top: top + _NEAR})
        for label in test:
            redirect(blocks[label], {body: body - _NEAR})
            blocks[label + _NEAR] = twin = _copy_block(blocks[label], handlers)
            redirect(twin, {each: each + _NEAR for each in test})


def _copy_block(block: Any, handlers: dict[int, Any]) -> Any:
    twin = ir.Block(block.scope, block.loc)
    for statement in block.body:
        twin.append(copied := copy.copy(statement))
        if id(statement) in handlers:
            handlers[id(copied)] = handlers[id(statement)]
    return twin


def _end_of_test(graph: Graph[Any], top: int, opcodes: list[dis.Instruction]) -> int | None:
    """Return the place of the last branch in a loop's test that leaves the loop, or None for `while True`.

    Those branches come first, and all lead to the statement after the loop. A `break` has a jump of its own.
    """
    labels, offsets = sorted(graph.order), [each.offset for each in opcodes]

    def opcode_at(offset: int) -> dis.Instruction:
        return opcodes[bisect_left(offsets, offset)]

    def is_inside(offset: int) -> bool:
        return labels[bisect_right(labels, offset + PREFIX) - 1] in graph.loops[top]

    exits: dict[object, list[int]] = {}  # by the position in the source at which they land
    for jump, target in _branches(opcodes[bisect_left(offsets, top - PREFIX) :]):
        landing = opcode_at(target)
        # A chained comparison's early branches land on an opcode that drops an operand.
        if is_inside(jump.offset) and not is_inside(target) and landing.opname != "POP_TOP":
            # An implicit `return` has no position, or is copied to each jump and has the jump's.
            is_implicit = landing.positions in (jump.positions, _NOWHERE)
            exits.setdefault(None if is_implicit else landing.positions, []).append(jump.offset + PREFIX)
    return next((places[-1] for places in exits.values()), None)


def _branches(opcodes: list[dis.Instruction]) -> Iterator[tuple[dis.Instruction, int]]:
    """Yield each conditional jump with its target's offset. One that goes backward is two opcodes."""
    for jump, following in pairwise(opcodes):
        if jump.opname == "NOP":  # This is all that is left of `while True` or `try`, so the test has ended.
            return
        if "JUMP" in jump.opname and "_IF_" in jump.opname:
            is_pair = following.opname == "JUMP_BACKWARD" and following.positions == jump.positions
            yield jump, (following if is_pair else jump).argval


def _split_loop(blocks: Mapping[Any, Any], members: set[Any], end: int) -> tuple[set[Any], Any]:
    """Return the labels of a test that has a branch at `end`, and of the one block that follows it."""
    test = {label for label in members if label <= end}
    while True:
        targets = {target for label in test for target in blocks[label].terminator.get_targets()}
        first, *others = sorted((targets & members) - test)
        if not others:
            return test, first
        test.add(first)  # A chained comparison has blocks that tidy the stack after its last branch.
