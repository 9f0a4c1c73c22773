"""Keeps LLVM's code generators from patterns that they get wrong.

These run after the optimiser, which would undo them. llvmlite can change such IR only as text.
"""

import itertools
import re

_FLOAT_SELECT = re.compile(
    r"^  (%\S+) = select (i1|<\d+ x i1>) (%\S+), (?=(?:<\d+ x )?(?:float|double))", re.MULTILINE
)
_VARIABLE_SHIFT = re.compile(
    r"^  (%\S+) = ((?:shl|lshr)(?: nuw| nsw| exact)* i(16|32|64) \S+, %\S+)$", re.MULTILINE
)
_PTX_REGISTERS = {"16": "h", "32": "r", "64": "l"}


def with_exact_selects(text: str) -> str:
    """Hides each float select's comparison.

    Off x86, `x if x < 0 else 0` becomes the hardware's min, which gives -0 for -0, and on AMD may
    give NaN for a signalling NaN.
    """
    numbers = itertools.count()

    def hidden(match: re.Match[str]) -> str:
        result, kind, condition = match.groups()
        name = f"%exact.{next(numbers)}"
        return f"  {name} = freeze {kind} {condition}\n  {result} = select {kind} {name}, "

    return _FLOAT_SELECT.sub(hidden, text)


def with_guarded_ptx_shifts(text: str) -> str:
    """Hides each shift behind a move, which ptxas removes.

    NVPTX drops the test in `x >> n if n < 64 else 0`, trusting PTX to clamp the count. But it first
    cuts the count to 32 bits, so that 2**32 shifts by nothing.
    """
    numbers = itertools.count()

    def hidden(match: re.Match[str]) -> str:
        result, shift, bits = match.groups()
        name, register = f"%shifted.{next(numbers)}", _PTX_REGISTERS[bits]
        move = f'asm "mov.b{bits} $0, $1;", "={register},{register}"(i{bits} {name}) nounwind memory(none)'
        return f"  {name} = {shift}\n  {result} = call i{bits} {move}"

    return _VARIABLE_SHIFT.sub(hidden, text)
