"""Integer operations as NumPy defines them, from hardware operations that never trap."""

from gompute_py.core.dtypes import U8, U64, DType, int_range
from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.program import Node, Op


def _is_signed(x: Node) -> bool:
    return x.dtype.kind == "i"


def truncated_divmod(b: ProgramBuilder, x: Node, y: Node) -> tuple[Node, Node]:
    """Return C's quotient and remainder. Both are 0 if `y` is 0, and the least value over -1 wraps."""
    zero = b.op(Op.EQ, y, 0)
    minus_one = b.op(Op.EQ, y, -1) if _is_signed(y) else zero
    divisor = b.select(b.op(Op.OR, zero, minus_one), 1, y)
    quotient = b.op(Op.DIV, x, divisor)
    remainder = b.op(Op.SUB, x, b.op(Op.MUL, quotient, divisor))
    if _is_signed(y):
        quotient = b.select(minus_one, b.op(Op.NEG, x), quotient)
    return b.select(zero, 0, quotient), remainder


def floored_divmod(b: ProgramBuilder, x: Node, y: Node) -> tuple[Node, Node]:
    if y.op is Op.CONSTANT and y.value > 0 and int(y.value).bit_count() == 1:
        return b.op(Op.SHR, x, int(y.value).bit_length() - 1), b.op(Op.AND, x, int(y.value) - 1)
    quotient, remainder = truncated_divmod(b, x, y)
    if not _is_signed(x):
        return quotient, remainder
    signs_differ = b.op(Op.LT, b.op(Op.XOR, remainder, y), 0)
    too_high = b.op(Op.AND, b.op(Op.NE, remainder, 0), signs_differ)
    return (
        b.op(Op.SUB, quotient, b.op(Op.CONVERT, too_high, to=x.dtype)),
        b.op(Op.ADD, remainder, b.select(too_high, y, 0)),
    )


def _in_width(b: ProgramBuilder, count: Node) -> Node:
    return b.op(
        Op.EQ, b.op(Op.AND, count, b.op(Op.NEG, b.constant(8 * count.dtype.itemsize, count.dtype))), 0
    )


def left_shift(b: ProgramBuilder, x: Node, count: Node) -> Node:
    """Shift left. A count that is negative or past the width shifts every bit out."""
    shifted = b.op(Op.SHL, x, b.op(Op.AND, count, 8 * x.dtype.itemsize - 1))
    return b.select(_in_width(b, count), shifted, 0)


def right_shift(b: ProgramBuilder, x: Node, count: Node) -> Node:
    top = 8 * x.dtype.itemsize - 1
    if _is_signed(x):
        return b.op(Op.SHR, x, b.select(_in_width(b, count), count, top))
    return b.select(_in_width(b, count), b.op(Op.SHR, x, b.op(Op.AND, count, top)), 0)


def invert(b: ProgramBuilder, x: Node) -> Node:
    return b.op(Op.XOR, x, b.op(Op.NEG, b.constant(1, x.dtype)))


def absolute(b: ProgramBuilder, x: Node) -> Node:
    return b.select(b.op(Op.LT, x, 0), b.op(Op.NEG, x), x) if _is_signed(x) else x


def bit_count(b: ProgramBuilder, x: Node) -> Node:
    """Count the ones in `abs(x)`, as both Python and NumPy do."""
    return b.op(Op.CONVERT, b.op(Op.POPCOUNT, absolute(b, x)), to=U8)


def saturated(b: ProgramBuilder, x: Node, dtype: DType) -> Node:
    """Return a float as the nearest integer of a dtype towards zero. A NaN gives 0."""
    # Out of range, each kind of hardware gives its own answer, so it never sees such a value.
    low, high = int_range(dtype)
    inside = b.op(Op.AND, b.op(Op.LT, low, x), b.op(Op.LT, x, high + 1))
    result = b.op(Op.CONVERT, b.select(inside, x, 0), to=dtype)
    if low:
        result = b.select(b.op(Op.LE, x, low), low, result)
    return b.select(b.op(Op.LE, high + 1, x), high, result)


def range_length(b: ProgramBuilder, start: Node, stop: Node, step: Node) -> Node:
    """Return `len(range(start, stop, step))` as u64, or 0 for a zero step. No i64 bounds overflow it."""
    falling = b.op(Op.LT, step, 0)
    low, high = b.select(falling, stop, start), b.select(falling, start, stop)
    span = b.op(Op.BITCAST, b.op(Op.SUB, high, low), to=U64)
    stride = b.op(Op.BITCAST, absolute(b, step), to=U64)
    steps, _ = truncated_divmod(b, b.op(Op.SUB, span, 1), stride)
    some = b.op(Op.AND, b.op(Op.LT, low, high), b.op(Op.NE, step, 0))
    return b.select(some, b.op(Op.ADD, steps, 1), 0)
