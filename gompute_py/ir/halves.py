"""Casts to and from the two halves, f16 and bf16. A program holds either as its bits, in a u16."""

from gompute_py.core.dtypes import F16, F32, U16, DType
from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.program import Node, Op

# A cut of an integer's low bits must leave 24 bits at most, and 2 more than the 8 of a bf16 at least.
_CUTS, _LEAST_KEPT = (15, 30, 45), 10


def widened(b: ProgramBuilder, bits: Node, half: DType) -> Node:
    """Return the f32 that equals a half."""
    return b.op(Op.FROM_HALF if half == F16 else Op.FROM_BFLOAT, bits, to=F32)


def narrowed(b: ProgramBuilder, value: Node, half: DType) -> Node:
    """Return the bits of the half that is nearest to an f32, an integer or a bool."""
    if half == F16:  # Any integer that an f32 would round is too large for an f16.
        return b.op(Op.TO_HALF, b.op(Op.CONVERT, value, to=F32), to=U16)
    if value.dtype.kind in "iu" and value.dtype.itemsize >= 4:
        value = _cut_to_odd(b, value)
    return b.op(Op.TO_BFLOAT, b.op(Op.CONVERT, value, to=F32), to=U16)


def _cut_to_odd(b: ProgramBuilder, whole: Node) -> Node:
    """Return an integer that rounds to the same bf16 by way of f32, as the original does in one step.

    Its low bits are cleared, and the bit above them is set if that lost anything.
    """
    size, low = b.op(Op.ABS, b.op(Op.CONVERT, whole, to=F32)), b.constant(0, whole.dtype)
    for cut in _CUTS:
        if cut + _LEAST_KEPT <= 8 * whole.dtype.itemsize:
            low = b.select(b.op(Op.LT, 2.0 ** (cut + _LEAST_KEPT - 1), size), (1 << cut) - 1, low)
    marked = b.op(Op.OR, whole, b.op(Op.ADD, b.op(Op.AND, whole, low), low))
    return b.op(Op.XOR, marked, b.op(Op.AND, marked, low))
