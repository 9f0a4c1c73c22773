"""The table of instructions that compute one value from others, and the PTX types that they use."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

DTYPES = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "pred": np.dtype(bool),
}
# How a register of each width is stored.
STORAGE = {1: DTYPES["pred"], **{bits: DTYPES[f"b{bits}"] for bits in (8, 16, 32, 64)}}


def width(type_name: str) -> int:
    return 1 if type_name == "pred" else 8 * DTYPES[type_name].itemsize


@dataclass(frozen=True)
class Form:
    """What an opcode means. `compute` gets arrays that have one element, or one for each active thread."""

    compute: Callable[..., np.ndarray]
    result: str
    sources: tuple[str, ...]


_BUILDERS: list[tuple[re.Pattern, Callable[..., Form]]] = []


def form(pattern: str):
    """Registers a function that builds a Form from the pattern's groups. No other modifier is accepted."""

    def register(builder: Callable[..., Form]) -> Callable[..., Form]:
        _BUILDERS.append((re.compile(pattern), builder))
        return builder

    return register


@functools.cache
def lookup(opcode: str) -> Form | None:
    for pattern, builder in _BUILDERS:
        if match := pattern.fullmatch(opcode):
            return builder(*match.groups())
    return None


def uniform(compute: Callable[..., np.ndarray], type_name: str, arity: int) -> Form:
    """An operation whose operands and result have one type, which may be a packed pair such as f32x2."""
    if not type_name.endswith("x2"):
        return Form(compute, type_name, (type_name,) * arity)
    half = type_name.removesuffix("x2")
    whole = f"b{2 * width(half)}"

    def on_halves(*operands: np.ndarray) -> np.ndarray:
        halves = (
            np.ascontiguousarray(operand).view(DTYPES[half]) for operand in np.broadcast_arrays(*operands)
        )
        return compute(*halves).view(DTYPES[whole])

    return Form(on_halves, whole, (whole,) * arity)
