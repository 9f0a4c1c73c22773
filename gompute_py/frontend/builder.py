"""The builder that the front end's handlers see: the IR's own, with calls, parameters and math functions."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NoReturn, Protocol

import numpy as np

from gompute_py.core.dtypes import DType, ScalarType, parts_of
from gompute_py.core.recipes import Stencil
from gompute_py.core.rows import Scratch
from gompute_py.core.slots import Slot
from gompute_py.core.spec import Spec
from gompute_py.frontend.heap import Heap, Ref
from gompute_py.frontend.values import Scalar, Struct, Value, strong
from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.cues import Cue, Model
from gompute_py.ir.expansion import MIN_CALLED, Library, build_math
from gompute_py.ir.math_functions import Math
from gompute_py.ir.notices import Notice
from gompute_py.ir.program import Block, Fault, Node, Op, Program


@dataclass
class RawFacts:
    """What a raw kernel has been seen to use."""

    written: list[Node] = field(default_factory=list)  # the start of each array that it changes
    shared: dict[Hashable, int] = field(default_factory=dict)  # where each shared array starts
    shared_bytes: int = 0
    needs_gpu: set[str] = field(default_factory=set)


class SweepBuilder(Protocol):
    """Runs a function with a builder of its own, which has the kernel's slots and shares its error word."""

    def trial(self, build: Callable[["Builder"], Value]) -> tuple["Builder", Value]:
        """Return that builder and the function's result."""

    def program(self, build: Callable[["Builder"], Value], inputs: Sequence[DType]) -> Program: ...


@dataclass
class RowFacts:
    """What a kernel that takes rows knows of its operands, and what it has made."""

    operands: int  # how many it has, apart from its scratch rows
    sweeps: SweepBuilder
    scratch: list[Scratch] = field(default_factory=list)
    made: dict[str, Struct] = field(default_factory=dict)  # each row in memory, by its key in every pass
    checks_lengths: bool = False
    results: int = 0
    stencil: Stencil | None = None
    reach: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class MaskFacts:
    """What a kernel has done to elements as if they were arrays. `constructs.masks` explains it."""

    arrays: set[Node] = field(default_factory=set)  # the numbers that are 0-d arrays
    rows: set[Node] = field(default_factory=set)  # those of them that have one axis, of one item
    outside: set[Node] = field(default_factory=set)  # those of them that all elements share
    changed: set[Node] = field(default_factory=set)  # the numbers whose arrays may have been changed in place
    selections: dict[Node, tuple[Node, Any]] = field(default_factory=dict)  # each with its mask and its place
    stores: dict[Node, Node] = field(default_factory=dict)  # each value that is stored, with its mask


@dataclass
class UnitFacts:
    """Which times may have a finer unit than they have in Python. `time_units` explains it."""

    refined: set[Node] = field(default_factory=set)  # those that took one where paths met
    settled: set[Node] = field(default_factory=set)  # the values that do not depend on their operands' units
    operands: dict[Node, list[Node]] = field(
        default_factory=dict
    )  # those that constant folding may have hidden
    counted: list[tuple[Node, Any]] = field(default_factory=list)  # each time used as a count, with its place


class NeedsUnrolling(Exception):
    """A loop over a tuple cannot run as one loop, because its body needs each item as a constant."""


class PathEnds(Exception):
    """The path that is being built has raised an exception, so nothing follows it."""


class Builder(ProgramBuilder, ABC):
    """Builds a typed program from the front end's values. The interpreter supplies the abstract methods."""

    def __init__(self, library: Library) -> None:
        super().__init__()
        self.slots: dict[Slot, Scalar] = {}
        self.raw: RawFacts | None = None  # None in a function of elements
        self.rows: RowFacts | None = None  # It is None unless the kernel gets its operands by address.
        self.limits: dict[Node, Node] = {}  # the extent that each slice's length was cut from
        self.rare: set[Node] = set()  # conditions that seldom hold
        self.has_open_loop = False  # whether a loop's trips are not counted in advance
        self.loops: list[Block] = []  # the headers of the loops that are being built
        self.rolled = 0  # how many of those run over a tuple
        # Each outside tuple by its id, with its value here. A long one may be read once for each item.
        self.tuples: dict[int, tuple[object, Value]] = {}
        self.heap, self.masks, self.units = Heap(), MaskFacts(), UnitFacts()
        self.sources: dict[Node, list[Node]] = defaultdict(list)  # the values whose array a node may share
        self.notices: list[Notice] = []
        self.filters_warnings = False
        self.effects = 0  # how many faults, exceptions and warnings have been built
        self.has_transposed = False  # After that, an array's order in memory may not be NumPy's.
        self.fields_read: set[tuple[DType, str]] = set()  # each with the type of its record
        self.derivatives = 0  # how many differentiated calls have been begun
        self.is_differentiating = False  # whether one of them is being built
        self.library = library

    @abstractmethod
    def call(self, function: Value, /, *args: Value, **keywords: Value) -> Value:
        """Inline a call of anything that a kernel may call."""

    @abstractmethod
    def inline(
        self,
        callee: Any,
        args: tuple[Value, ...],
        keywords: dict[str, Value],
        finish: Callable[[Value], Value] = ...,
    ) -> Value:
        """Build a Python function's body here. `finish` gets each value that it returns."""

    @abstractmethod
    def inside(self, spec: Spec) -> AbstractContextManager[None]:
        """Return the context in which to build the function of a spec that the kernel calls."""

    @abstractmethod
    def user_method(self, cls: type, name: str) -> FunctionType | None:
        """Return a class's method if the user wrote it, and note the read for the kernel's fingerprint."""

    @abstractmethod
    def call_site(self) -> Hashable:
        """Name the call being built, and the calls that led to it. Unrolling a loop does not change it."""

    @abstractmethod
    def refuse_if_replaced(self, cls: type, name: str) -> None:
        """Refuse a method that is no longer the one which the spec's earlier kernels were built from."""

    @abstractmethod
    def spend(self, steps: int) -> None:
        """Count work toward the limit on a kernel's size."""

    @abstractmethod
    def read_attribute(self, owner: object, name: str) -> Any:
        """Return an attribute of an object from outside, and note the read for the kernel's fingerprint."""

    @abstractmethod
    def new_key(self) -> str:
        """Return a name for a new cell of the heap, which is the same in every pass over the kernel."""

    @abstractmethod
    def unused_key(self) -> str:
        """Return a name for a cell that no pass gives to another. The caller keeps it for later passes."""

    @abstractmethod
    def lift_object(self, value: Any) -> Value:
        """Return what a kernel sees of an outside list, dict, array or wrapper. Any other value stays."""

    @abstractmethod
    def unroll_loops(self, most: int, since: Ref | None = None) -> bool:
        """Have the enclosing loops over constant ranges unrolled, if they take at most so many trips in all.

        If any is to be, this pass ends. With `since`, only loops that began after that cell was made count.
        Return whether any such loop is left.
        """

    @abstractmethod
    def innermost_loop(self) -> Hashable:
        """Return a name for the loop that is being built, which is the same in every pass, or None."""

    @abstractmethod
    def recall(self, subject: Hashable) -> Any:
        """Return what an earlier pass over the kernel has learned of a subject, or None."""

    @abstractmethod
    def learn(self, facts: Mapping[Any, Any], only_if_settled: bool = False) -> None:
        """Keep facts for the later passes. If any is new, this pass ends.

        With `only_if_settled`, a pass that is not going to be the last learns nothing.
        """

    @abstractmethod
    def throw(self, exception: Struct) -> NoReturn:
        """Raise an exception in the kernel. It goes to the innermost `except`, or else ends the element."""

    @abstractmethod
    def check_index(self, inside: Node, fault: Fault) -> None:
        """Send an index that is out of bounds to an `except` that takes IndexError, or else to a fault."""

    @abstractmethod
    def refuse_if_caught(self, action: str, *classes: type[Exception]) -> None:
        """Refuse an action for which only Python may raise, if an `except` would take that exception."""

    @abstractmethod
    def is_in_users_code(self) -> bool:
        """Return whether the call being built is of the user's function, and not of the math library's."""

    @abstractmethod
    def scopes(self) -> list[dict[str, Value]]:
        """Return the variables of each call that is being built, and the heap's cells."""

    @abstractmethod
    def where(self) -> list[tuple[CodeType, int]]:
        """Return the code and the line of each call that is being built."""

    def report(self, code: int) -> None:
        self.effects += 1
        super().report(code)

    def allocate(self, contents: Value) -> Ref:
        return self.heap.new(self.new_key(), contents)

    def require_literal(self, value: Value) -> None:
        """Have a long loop over a tuple unrolled, because a literal would act otherwise than this number."""
        if self.rolled and isinstance(value, Scalar) and value.parts[0].op is not Op.CONSTANT:
            raise NeedsUnrolling

    @staticmethod
    def number(value: Any) -> Scalar:
        """Return a NumPy scalar as a constant."""
        part, _ = parts_of(value.dtype)
        parts = np.array([value]).view(part)
        return Scalar(ScalarType(value.dtype), tuple(Node(Op.CONSTANT, part, value=p) for p in parts))

    @staticmethod
    def leaf(op: Op, source: Any, dtype: DType) -> Scalar:
        part, count = parts_of(dtype)
        return Scalar(ScalarType(dtype), tuple(Node(op, part, value=(source, i)) for i in range(count)))

    def slot(self, slot: Slot) -> Scalar:
        if slot not in self.slots:
            self.slots[slot] = self.leaf(Op.SLOT, slot, slot.dtype)
        return self.slots[slot]

    def cue(self, cue: Cue, value: Scalar, *others: Node) -> Scalar:
        """Return a number with a note for `ir.differentiation` on each of its parts."""
        nodes = (self.append(Node(Op.CUE, part.dtype, (part, *others), cue)) for part in value.parts)
        return Scalar(value.type, tuple(nodes))

    def sloped_as(self, value: Scalar, model: Callable[[], Scalar]) -> Scalar:
        """Return a number with the derivatives of a model, which is built only if they may be needed."""
        if not self.is_differentiating:
            return value
        pairs = zip(value.parts, model().parts, strict=True)
        return Scalar(value.type, tuple(self.cue(Model(), strong(own), other).node for own, other in pairs))

    def math(self, function: Math, *args: Node) -> Value:
        """Return a math function's result as a strong number, or its two results as a tuple."""
        results = tuple(map(strong, build_math(self, self.library, function, args)))
        if any(arg.op is not Op.CONSTANT for arg in args):  # Many uses of a longer function become calls.
            self.grow(min(MIN_CALLED, self.library(function, tuple(arg.dtype for arg in args)).size))
        return results[0] if len(results) == 1 else Struct(tuple, results)
