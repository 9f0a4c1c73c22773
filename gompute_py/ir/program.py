"""The target-neutral program: typed SSA over a closed set of operations.

Each operation has one exact result on every target. The front end makes a program at the typed stage, where
`exp` and the like are single operations. Backends get it at the expanded stage, where nothing needs a runtime
library, so no kernel can ask LLVM for something that a target lacks.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, StrEnum, auto
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from gompute_py.core.dtypes import I64, U32, DType
from gompute_py.core.grid import Atomic as Atomic
from gompute_py.core.rows import Rows
from gompute_py.core.slots import Slot
from gompute_py.ir.graph import Graph
from gompute_py.ir.notices import Notice

_T = TypeVar("_T")


class Op(Enum):
    """Operands share one type unless noted. Integers wrap, and floats follow IEEE 754."""

    # Leaves, which stand in no block's list of nodes.
    CONSTANT = auto()  # value: a NumPy scalar
    INPUT = auto()  # value: (array, part)
    SLOT = auto()  # value: (Slot, part)
    MERGED = auto()  # a block's parameter

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # integers truncate; the divisor is never 0, nor -1 under the least value
    NEG = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # the count is less than the width
    SHR = auto()
    POPCOUNT = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    SELECT = auto()  # condition, if true, if false
    ANY = auto()  # a bool, which a target may make true for a whole vector if it is true in one lane
    CONVERT = auto()  # to the node's type; a float fits the integer type it goes to
    BITCAST = auto()
    FROM_HALF = auto()  # from the bits of an f16, in a u16, to f32
    TO_HALF = auto()  # the reverse, rounded to the nearest
    FROM_BFLOAT = auto()  # from the bits of a bf16, in a u16, to f32
    TO_BFLOAT = auto()  # the reverse, rounded to the nearest
    ABS = auto()  # this and the rest up to LOOKUP take floats only
    COPYSIGN = auto()
    SQRT = auto()
    FMA = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    LOOKUP = auto()  # value: a 1-D array; the operand is an integer within its bounds
    MATH = auto()  # value: (Math, which of its results); only the typed stage has it
    CALL = auto()  # value: (Program, which of its results); a block's calls with equal operands are one call
    MARK = auto()  # value: a Mark; only a program that the front end has not closed yet has it
    CUE = auto()  # value: a Cue of `ir.cues`; as for MARK, a closed program has none
    LOAD = auto()  # from an i64 address, which is always valid; value: a Memory
    # These two are effects. They give no value.
    FAIL = auto()  # value: a Fault or a notice's code, which goes into the error word
    UPDATE = auto()  # condition, address, operand; value: an Update

    # Only a kernel that takes rows has these three. Its inputs are the i64 addresses of its operands' rows.
    TRAP = auto()  # a condition; value: a Fault, which leaves all the results of the run unspecified
    SWEEP = auto()  # value: (Sweep, 0); it stores the body's results
    FOLD = auto()  # value: (Sweep, which part of the total); the total of no items is unspecified

    STORE = auto()  # address, operand; value: a Memory; a raw kernel has it too

    # Only a raw kernel has the rest. Its inputs are the twelve u32 of `THREAD_INPUTS`.
    ATOMIC = auto()  # address, operand, and what CAS expects; value: (Atomic, Memory); gives what was there
    BARRIER = auto()
    SHUFFLE = auto()  # a u32, and a u32 mask below 32; gives the partner's, if it is present
    PRESENT = auto()  # a mask; gives whether the partner takes part


LEAVES = (Op.CONSTANT, Op.INPUT, Op.SLOT, Op.MERGED)
COMPARISONS = (Op.LT, Op.LE, Op.EQ, Op.NE)
EFFECTS = (Op.FAIL, Op.UPDATE, Op.TRAP, Op.SWEEP, Op.STORE, Op.ATOMIC, Op.BARRIER)

# The x, y and z of a thread's index, its block's index, the block's size and the grid's size.
THREAD_INPUTS = (U32,) * 12
MAX_RECURSION = 4  # Each level of a function that calls itself is a copy of it.
GPU_CONVENTION = 2  # that of the GPU code which this release compiles


class Stage(StrEnum):
    """How far a program has come. A pass that needs to see the math functions runs between the two."""

    TYPED = auto()  # as the front end made it, with `Op.MATH` nodes
    EXPANDED = auto()  # with the math library's code in their place


class Memory(Enum):
    """What an address points into. A shared address is an offset into the block's shared memory."""

    GLOBAL = auto()
    SHARED = auto()


class Update(Enum):
    """How a table's entry changes. The last two take i64, and are atomic where threads share a table."""

    STORE = "store"
    ADD = "add"
    MAX = "max"


class Fault(IntEnum):
    """What a kernel can report through its error word, where 0 means success."""

    RANGE_STEP = 1
    TUPLE_INDEX = 2
    ARRAY_INDEX = 3
    BIN = 4
    SHUFFLE_MASK = 5
    NO_PARTNER = 6
    PARTED = 7
    OVERFLOW = 16
    NEGATIVE_POWER = 17
    NEGATIVE_ARGUMENT = 18
    UNEQUAL_LENGTHS = 19
    RECURSION = 20
    NOTHING = 21
    ROW_SHAPES = 22
    RESULT_SHAPE = 23
    EXTENT = 24
    NARROWED = 25
    TIME = 26
    NO_START = 27

    def exception(self, kernel: str) -> Exception:
        if self in _VALUE_ERRORS:
            return ValueError(f"{kernel}: {_VALUE_ERRORS[self]}")
        if self is Fault.RECURSION:
            return RecursionError(
                f"{kernel}: a function called itself more than {MAX_RECURSION} levels deep. "
                "Write it as a loop"
            )
        if self is Fault.OVERFLOW:
            return OverflowError(
                f"{kernel}: a Python integer outgrew 64 bits. Compute it as a float, as in 'f = 1.0', "
                "or make it wrap with a mask or a cast such as g.i64(n)"
            )
        if self is Fault.NARROWED:
            return OverflowError(
                f"{kernel}: a Python integer does not fit the type of the integer that it meets. "
                "Widen the other side, as in g.i64(x) // n"
            )
        if self is Fault.TIME:
            return OverflowError(
                f"{kernel}: a time or a duration outgrew the 64 bits of its unit. Use a coarser unit"
            )
        if self is Fault.PARTED:
            return RuntimeError(
                f"{kernel}: the threads of a block wait at different calls of g.barrier or g.shuffle_xor, or "
                "in different iterations of a loop. Move the call out of the branch that parts them"
            )
        if self is Fault.BIN:
            return IndexError(
                f"{kernel}: a bin's number is out of range, or comes from a NaN. "
                "To drop those, use out_of_range='skip'"
            )
        return IndexError(f"{kernel}: {'tuple' if self is Fault.TUPLE_INDEX else 'array'} index out of range")


_VALUE_ERRORS = {
    Fault.RANGE_STEP: "range() got a step of zero",
    Fault.NEGATIVE_POWER: (
        "an integer to a negative power is no integer. Make the base a float, as in 10.0 ** -n"
    ),
    Fault.NEGATIVE_ARGUMENT: (
        "math.factorial, comb, perm or isqrt got a negative number, isclose a negative "
        "tolerance, or nextafter negative steps. Test the number first"
    ),
    Fault.UNEQUAL_LENGTHS: "np.interp needs as many values as points, and at least one",
    Fault.SHUFFLE_MASK: "the mask of g.shuffle_xor must be from 0 to 31",
    Fault.NO_PARTNER: (
        "g.shuffle_xor named a thread that has returned, or that the block does not have. "
        "Keep all 32 threads of a group running, and give the spare ones a neutral value"
    ),
    Fault.NOTHING: (
        "a slice is empty, or where= or skipna has left nothing of it, so it has no least or greatest "
        "element. Leave such slices out"
    ),
    Fault.NO_START: "a slice has no element to start from. Pass initial=",
    Fault.ROW_SHAPES: "the shapes of two rows do not broadcast. Slice them to the same length",
    Fault.RESULT_SHAPE: (
        "a result does not have the shape that the signature gives it. Return a row of that length, or give "
        "the result an axis of its own, as in '(n)->(m)', and pass out="
    ),
    Fault.EXTENT: (
        "a new array's length is negative, or is more than follows from the lengths of the kernel's arrays. "
        "Make the array as long as it can ever be, and use a slice of it"
    ),
}


@dataclass(eq=False, slots=True, repr=False)  # A `repr` would follow every path to it.
class Node:
    """One value. Its type is bool, an integer type, f32 or f64."""

    op: Op
    dtype: DType
    args: tuple["Node", ...] = ()
    value: Any = None

    @property
    def can_fail(self) -> bool:
        return self.op in (Op.FAIL, Op.TRAP) or any(each.interface.can_fail for each in self.programs)

    @property
    def programs(self) -> tuple["Program", ...]:
        """The programs that it runs."""
        if self.op is Op.CALL:
            return (self.value[0],)
        return self.value[0].programs if self.op in (Op.SWEEP, Op.FOLD) else ()


@dataclass(frozen=True, slots=True)
class Jump:
    target: "Block"
    args: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Branch:
    """Goes to `targets[0]` if `args[0]` is true, else to `targets[1]`. Nothing else leads to either."""

    targets: tuple["Block", "Block"]
    args: tuple[Node]
    rare: bool = False  # whether the condition seldom holds, so that cost estimates leave its side out


@dataclass(frozen=True, slots=True)
class Return:
    args: tuple[Node, ...]


@dataclass(eq=False, slots=True, repr=False)
class Block:
    """A loop's header is reached by two jumps: one from before the loop, and one from its end."""

    params: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    exit: Jump | Branch | Return = Return(())

    def successors(self) -> tuple["Block", ...]:
        if isinstance(self.exit, Return):
            return ()
        return (self.exit.target,) if isinstance(self.exit, Jump) else self.exit.targets

    def calls(self) -> list["Program"]:
        """Return the function of each call that the block makes."""
        calls = dict.fromkeys((node.value[0], node.args) for node in self.nodes if node.op is Op.CALL)
        return [function for function, _ in calls]

    def sweeps(self) -> list["Sweep"]:
        return list(dict.fromkeys(node.value[0] for node in self.nodes if node.op in (Op.SWEEP, Op.FOLD)))


@dataclass(frozen=True)
class Interface:
    """All that a caller must know of a compiled kernel."""

    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]
    returns_tuple: bool
    slots: tuple[Slot, ...]  # the parameter block, in order, with no padding between slots
    # `ir.finishing` works out these three, and `contended`, from the code.
    can_fail: bool = False
    operations: int = 0  # an estimate of the work for one element
    has_loops: bool = False  # apart from short ones in the math library's rare branches
    bins: int = 0  # the length of a bincount's table of counts, which is its last leaf
    notices: tuple[Notice, ...] = ()  # A reduction's first round lists those of all three entry points.
    # The rest describe a raw kernel, which has parameters and no operands.
    raw: bool = False
    written: tuple[int, ...] = ()  # the leaves that are arrays which it may change
    contended: bool = False  # whether atomics are so much of its work that CPU threads would only queue
    # The functions through which its threads work together. Bundles store it under this name, from a
    # release in which they had no CPU form.
    needs_gpu: tuple[str, ...] = ()
    rows: Rows | None = None  # It is None unless the program gets its operands by address.
    # If an input is a record: which of the signature's columns the kernel reads, and so has as its inputs.
    columns: tuple[int, ...] | None = None

    @property
    def operands(self) -> tuple[DType, ...]:
        return self.inputs + self.outputs + tuple(row.dtype for row in (self.rows or Rows()).scratch)

    @property
    def of_program(self) -> "Interface":
        """The interface with the types that the program itself takes and returns."""
        if self.rows:
            return replace(self, inputs=(I64,) * len(self.operands), outputs=(), rows=None)
        return replace(self, inputs=THREAD_INPUTS) if self.raw else self

    @property
    def widest(self) -> int:
        """Return the size in bytes of the widest operand's element."""
        return max((dtype.itemsize for dtype in self.operands), default=1)

    @property
    def cooperates(self) -> bool:
        """Return whether a raw kernel's threads share arrays or wait for each other."""
        return bool(self.needs_gpu)


@dataclass
class Notes:
    """What the front end saw in the user's own functions, for `spec.inspect`."""

    types: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by function, then by variable
    float64_places: list[str] = field(default_factory=list)  # the source lines that compute in f64


@dataclass(frozen=True)
class Entry:
    """One function of a compiled kernel."""

    symbol: str
    interface: Interface
    gpu_convention: int = 1  # how a GPU launches it. Bundles of format 1 lack this field.


@dataclass(frozen=True)
class Reduction:
    """What follows a program whose outputs are an accumulator."""

    again: "Program"  # an accumulator as it is, for the later rounds
    combine: "Program"  # two accumulators to one
    finish: "Program"  # the last accumulator to the result


class SweepOperands(NamedTuple, Generic[_T]):
    """The operands of a sweep. A stream is an i64 address and a stride in bytes."""

    length: _T
    lanes: _T  # `tree.LANES`, or 1 to fold the items as the tree folds those of one lane
    reads: list[tuple[_T, _T]]
    writes: list[tuple[_T, _T]]
    others: list[_T]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """A pass over a row, whose items are independent. Each backend runs them in the way that suits it.

    The body takes an item of each stream that is read, and then values that are the same for all items. Its
    results are stored, or else combined in the order of `core.tree`. It has the slots of its kernel.
    """

    body: "Program"
    counts: tuple[bool, ...]  # whether each stream that is read gives its addresses, and not what is there
    combine: "Program | None" = None

    @property
    def programs(self) -> tuple["Program", ...]:
        return (self.body,) if self.combine is None else (self.body, self.combine)

    @property
    def total_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.body.interface.outputs) if self.combine else 0

    def split(self, args: Sequence[_T]) -> SweepOperands[_T]:
        length, lanes, *rest = args
        count = len(self.counts) + (0 if self.combine else len(self.body.interface.outputs))
        streams = list(zip(rest[: 2 * count : 2], rest[1 : 2 * count : 2], strict=True))
        first = len(self.counts)
        return SweepOperands(length, lanes, streams[:first], streams[first:], rest[2 * count :])


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A function of one element. It has one `Return`, which gives the parts of every output in turn.

    A program that another calls has no slots, and its only effect is `Op.FAIL`.
    """

    name: str
    entry: Block
    interface: Interface
    stage: Stage = Stage.EXPANDED
    notes: Notes = field(default_factory=Notes)
    reduction: Reduction | None = None
    shared_bytes: int = 0

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        """List the entry points: one for a map, and a reduction's first round, later rounds and finish."""
        # The prefix keeps the name, which shows in profilers, clear of any library's.
        symbol = "gompute_" + re.sub(r"\W", "_", self.name, flags=re.ASCII)[:100]
        if self.reduction is None:
            return (Entry(symbol, self.interface, GPU_CONVENTION),)
        combine = self.reduction.combine.interface

        def with_combine(own: Interface) -> Interface:
            can_fail, has_loops = own.can_fail or combine.can_fail, own.has_loops or combine.has_loops
            return replace(
                own, can_fail=can_fail, has_loops=has_loops, operations=own.operations + combine.operations
            )

        programs = {"": self, "_again": self.reduction.again, "_finish": self.reduction.finish}
        return tuple(
            Entry(symbol + s, with_combine(p.interface), GPU_CONVENTION) for s, p in programs.items()
        )

    @cached_property
    def size(self) -> int:
        """Return the number of its own operations."""
        return sum(len(block.nodes) for block in self.graph.order)

    @cached_property
    def calls(self) -> tuple["Program", ...]:
        """Return the function of each call in its own code."""
        return tuple(function for block in self.graph.order for function in block.calls())

    @cached_property
    def functions(self) -> tuple["Program", ...]:
        """Return each function that it reaches, once and after all that this function calls."""
        return tuple(dict.fromkeys(f for callee in self.calls for f in (*callee.functions, callee)))

    @cached_property
    def sweeps(self) -> tuple[Sweep, ...]:
        return tuple(dict.fromkeys(sweep for block in self.graph.order for sweep in block.sweeps()))

    @cached_property
    def inlined_size(self) -> int:
        """Return how many operations it would have with every call inlined."""
        return self.size + sum(function.inlined_size for function in self.calls)

    def all_nodes(self) -> list[Node]:
        """Return its operations and those of its functions."""
        return [
            node for each in (self, *self.functions) for block in each.graph.order for node in block.nodes
        ]

    @cached_property
    def graph(self) -> Graph[Block]:
        return Graph(self.entry, Block.successors)
