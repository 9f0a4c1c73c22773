"""Keeps LLVM's code generators from patterns that they get wrong.

These run after the optimiser, which would undo them. llvmlite can change such IR only as text.
"""

import itertools
import re

_FLOAT_SELECT = re.compile(
    r"^  (%\S+) = select (i1|<\d+ x i1>) (%\S+), (?=(?:<\d+ x )?(?:float|double))", re.MULTILINE
)


def with_exact_selects(text: str) -> str:
    """Hide each float select's comparison.

    Off x86, `x if x < 0 else 0` becomes the hardware's min, which gives -0 for -0, and on AMD may
    give NaN for a signalling NaN.
    """
    numbers = itertools.count()

    def hidden(match: re.Match[str]) -> str:
        result, kind, condition = match.groups()
        name = f"%exact.{next(numbers)}"
        return f"  {name} = freeze {kind} {condition}\n  {result} = select {kind} {name}, "

    return _FLOAT_SELECT.sub(hidden, text)


def with_prologues_at_entry(text: str) -> str:
    """Keep the code generator from moving a function's prologue past an early return ("shrink wrapping").

    On x86-64, the prologue's loop that probes the stack overwrites r11, even if r11 holds a value by then.
    LLVM never moves the prologue of a function that is marked for a sanitiser. No sanitiser's pass runs.
    """
    return text.replace('"probe-stack"=', 'sanitize_memory "probe-stack"=')
