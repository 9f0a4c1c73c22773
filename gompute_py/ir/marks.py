"""The notes that the front end leaves on integers, which `ir.exactness` turns into checks and removes."""

from enum import Enum, auto

from gompute_py.ir.program import Node, Op


class Mark(Enum):
    """The value of an `Op.MARK` node, which gives its first operand unchanged. A comment lists the others."""

    # Python's arithmetic. The first operand is the result in 64 bits, and the others are the operation's.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    SHL = auto()
    POW = auto()
    SHR = auto()
    AND = auto()
    OR = auto()  # XOR too
    SIGNED = auto()  # the u64 that this i64 was made from

    COUNTER = auto()  # the start, stop and step of the range that the integer is an item of
    TRUNCATED = auto()  # the float that a cast made the integer from
    WHOLE = auto()  # the float that `int`, `round` or `math.floor` made the integer from

    # The uses of an integer.
    WRAPPED = auto()  # a constant: how many of its low bits a cast keeps
    EXACT = auto()
    FITS = auto()  # constants: the least and the greatest value that it may have
    NONZERO = auto()  # It is only tested against zero.
    BOUND = auto()  # It is a bound of a range.
    DIVIDEND = auto()  # the divisor of `%`
    EXPONENT = auto()  # the base
    INDEX = auto()


ARITHMETIC = frozenset(map(Mark, range(Mark.ADD.value, Mark.SIGNED.value + 1)))


def mark_of(node: Node) -> Mark | None:
    return node.value if node.op is Op.MARK else None
