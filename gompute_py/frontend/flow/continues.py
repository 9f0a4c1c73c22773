"""Makes each `while` one loop, however it uses `continue`.

Before 3.14, Python tests a `while` at its top and again at its bottom, and `continue` goes to the top.
That is a loop inside a loop, in which a thread that continues would wait for the others to finish the whole
inner one. Lanes that move in step would then reach a barrier or a shuffle apart.
"""

import dis
import sys
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from numba.core import ir

PREFIX = 2  # the bytes that numba puts before a function's code


def sent_to_bottoms(decoded: Any, instructions: list[dis.Instruction]) -> dict[int, int]:
    """Redirect each `continue` in numba's bytecode to the test at its loop's bottom.

    Return the label and line of each loop top that has no such test.
    """
    tops = {}
    for index, top in _continues(instructions):
        jump, bottom = instructions[index], _bottom(instructions, top, index)
        if bottom is None:
            tops[jump.argval + PREFIX] = _line(instructions[top])
        else:
            # From Python 3.13, numba files an opcode under the offset of its prefix.
            decoded[getattr(jump, "start_offset", jump.offset) + PREFIX].arg -= (bottom - jump.argval) // 2
            decoded.labels = sorted({*decoded.labels, bottom + PREFIX})
    return tops


def part_from_outer_loops(blocks: dict[int, Any], tops: dict[int, int]) -> None:
    """Give an outer loop an empty header, where a loop at the start of its body would share its own."""
    for top, line in tops.items():
        if top not in blocks:
            continue
        for label, block in blocks.items():
            if label < top or block.terminator.loc.line < line:
                redirect(block, {top: top - 1})
        blocks[top - 1] = ir.Block(blocks[top].scope, blocks[top].loc)
        blocks[top - 1].append(ir.Jump(top, blocks[top].loc))


def redirect(block: Any, labels: Mapping[Any, Any]) -> None:
    """Make a block go to the new label wherever it went to an old one."""
    for side in ("target", "truebr", "falsebr"):
        if (old := getattr(block.terminator, side, None)) in labels:
            setattr(block.terminator, side, labels[old])


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _continues(instructions: list[dis.Instruction]) -> Iterator[tuple[int, int]]:
    """Yield the index of each `continue`, and that of its loop's first opcode.

    A loop's own backward jump is told apart by its line, which is that of the loop's test. From Python 3.14
    that jump goes to the top too, and so counts as a `continue`.
    """
    indices = {instruction.offset: index for index, instruction in enumerate(instructions)}
    for index, jump in enumerate(instructions):
        if "JUMP_BACKWARD" in jump.opname:
            top = indices[jump.argval]
            while instructions[top].opname == "EXTENDED_ARG":
                top += 1
            goes_to_top = sys.version_info >= (3, 14) or _line(jump) > _line(instructions[top])
            if instructions[top].opname != "FOR_ITER" and goes_to_top:
                yield index, top


def _bottom(instructions: list[dis.Instruction], top: int, after: int) -> int | None:
    """Return the offset of the copy of a loop's test that follows its body, or None if there is none."""
    first, second = instructions[top : top + 2]
    for index in range(after + 1, len(instructions)):
        other = instructions[index]
        if first.opname == "NOP":  # all that is left of `while True`
            if "JUMP_BACKWARD" in other.opname and other.argval == second.offset:
                return second.offset if _line(other) == _line(first) else None
        elif _identity(other) == _identity(first):
            # Python copies a `finally` too, so this may be the top of another copy of the whole loop.
            body = range(first.offset + 1, instructions[after].offset + 1)
            jumps = takewhile(lambda each: _line(each) < _line(instructions[after]), instructions[index:])
            if not any("BACKWARD" in each.opname and each.argval in body for each in jumps):
                return None
            while instructions[index - 1].opname == "EXTENDED_ARG":
                index -= 1
            return instructions[index].offset
    return None


def _identity(instruction: dis.Instruction) -> object:
    """Return a key that both copies of an instruction share, though they may spell a load differently."""
    is_load = instruction.opname.startswith("LOAD_FAST")
    return instruction.positions, is_load or (instruction.opname, instruction.arg)
