"""Loops: what `for` iterates over, and the variables that a loop carries round."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from gompute_py.core.dtypes import I64, U64, fits
from gompute_py.frontend import slicing, tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert, exact
from gompute_py.frontend.flow.joins import Arrival, Shape, join, receive, same, send, varying
from gompute_py.frontend.flow.references import references_in, unified
from gompute_py.frontend.heap import PREFIX, Ref
from gompute_py.frontend.iterators import is_zipped_loop, iterate
from gompute_py.frontend.objects import item_at
from gompute_py.frontend.values import (
    UNASSIGNED,
    PythonError,
    Refusal,
    Struct,
    Unusable,
    Value,
    constant_of,
    describe,
    is_tuple,
    is_whole,
    number_type,
    weak,
)
from gompute_py.ir import integers
from gompute_py.ir.marks import Mark
from gompute_py.ir.program import Block, Fault, Node, Op

MAX_UNROLLED = 128


@dataclass(frozen=True, eq=False)
class RangeCursor:
    """A loop counts up to `length`, so no start, stop or step can make its test overflow."""

    start: Node
    stop: Node
    step: Node
    length: Node
    table: Struct | None = None  # if the range is over the positions of an array, or of a tuple of constants

    def item(self, b: Builder, position: Node) -> Value:
        offset = b.op(Op.MUL, b.op(Op.BITCAST, position, to=I64), self.step)
        if self.table is not None:
            # The head of a loop computes an item even when it has none left.
            offset = b.select(b.op(Op.LT, position, self.length), offset, 0)
            if is_tuple(self.table):
                return item_at(b, self.table.items, offset)
            return slicing.taken(b, self.table, slicing.subarray(b, self.table, [offset]))
        return weak(b.mark(Mark.COUNTER, b.op(Op.ADD, self.start, offset), self.start, self.stop, self.step))

    @property
    def trips(self) -> int | None:
        """The number of trips, if the loop is over a range whose bounds are constants."""
        is_known = self.table is None and all(
            n.op is Op.CONSTANT for n in (self.start, self.step, self.length)
        )
        return int(self.length.value) if is_known else None

    def unrolled(self) -> "TupleCursor":
        start, step = int(self.start.value), int(self.step.value)
        return TupleCursor(tuple(start + k * step for k in range(int(self.length.value))), may_roll=False)

    @property
    def never_empty(self) -> bool:
        return self.length.op is Op.CONSTANT and bool(self.length.value)


@dataclass(frozen=True, eq=False)
class ZipCursor(RangeCursor):
    columns: tuple[RangeCursor, ...] = ()

    def item(self, b: Builder, position: Node) -> Value:
        return Struct(tuple, tuple(column.item(b, position) for column in self.columns))

    @property
    def trips(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class TupleCursor:
    """A loop over a tuple is unrolled, so each item keeps its own type."""

    items: tuple[Value, ...]
    may_roll: bool = True

    def roll(self, b: Builder, start: int) -> RangeCursor | None:
        """Return a cursor that looks up the items from `start` on, if they are many constants of one type."""
        rest = self.items[start:]
        if not self.may_roll or len(self.items) <= MAX_UNROLLED or not _are_like_constants(rest):
            return None
        first, stop, step = (b.constant(bound, I64) for bound in (0, len(rest), 1))
        return RangeCursor(first, stop, step, b.constant(len(rest), U64), Struct(tuple, rest))


def _are_like_constants(items: tuple[Value, ...]) -> bool:
    first = items[0]
    if isinstance(first, Struct):
        alike = all(is_tuple(x) and x.cls is first.cls and len(x.items) == len(first.items) for x in items)
        return alike and all(map(_are_like_constants, zip(*(x.items for x in items), strict=True)))
    return all(
        number_type(x) == number_type(first)
        and constant_of(x) is not None
        and (type(x) is not int or fits(x, I64))
        for x in items
    )


def cursor_over(b: Builder, value: Value) -> RangeCursor | TupleCursor:
    if isinstance(value, RangeCursor | TupleCursor):
        return value
    if is_zipped_loop(value):
        return _zipped(b, [cursor_over(b, column) for column in iterate(b, value).items])
    if not tables.is_table(value) and is_tuple(value := iterate(b, value)):
        return TupleCursor(value.items)
    if tables.is_table(value):
        stop, length = (convert(b, tables.length_of(value), dtype).node for dtype in (I64, U64))
        return RangeCursor(b.constant(0, I64), stop, b.constant(1, I64), length, value)
    if not (isinstance(value, Struct) and value.cls is range):
        error = partial(PythonError, TypeError) if number_type(value) else Refusal
        raise error(
            f"a kernel cannot loop over {describe(value)}. Loop over a range, a tuple, a list or an array."
        )
    start, stop, step = (convert(b, exact(b, bound, Mark.BOUND), I64).node for bound in value.items)
    b.fail_if(b.op(Op.EQ, step, 0), Fault.RANGE_STEP)
    return RangeCursor(start, stop, step, integers.range_length(b, start, stop, step))


def _zipped(b: Builder, columns: list[RangeCursor | TupleCursor]) -> RangeCursor:
    """Return the cursor of a `zip` or an `enumerate` over ranges and arrays whose lengths vary."""
    cursors = tuple(column for column in columns if isinstance(column, RangeCursor))
    if len(cursors) < len(columns):
        raise Refusal("zip cannot pair a tuple or a list with a range whose length varies. Index it instead.")
    length = reduce(lambda x, y: b.select(b.op(Op.LT, x, y), x, y), (cursor.length for cursor in cursors))
    return ZipCursor(cursors[0].start, cursors[0].stop, cursors[0].step, length, None, cursors)


def first_position(b: Builder) -> Value:
    return b.number(U64.type(0))


@dataclass
class Learned:
    """What earlier passes over the kernel found at the end of one loop."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    cells: dict[str, list[str]] = field(default_factory=dict)  # for each variable whose objects change
    origins: dict[str, frozenset[Hashable]] = field(default_factory=dict)  # of each of those cells


class Loop:
    """The header of one loop.

    A carried variable's type is known only at the loop's end. `learned` holds what earlier passes
    over the kernel found there, and the kernel is built again until no loop learns more.
    """

    def __init__(self, b: Builder, entry: Arrival, assigned: Iterable[str], learned: Learned) -> None:
        self._header, self._learned = Block(), learned
        self._shapes: dict[str, Shape] = {}
        self._older = {name for name in entry.variables if name.startswith(PREFIX)}
        carried = sorted({*assigned, *learned.shapes.keys() & entry.variables.keys()})
        self._cells: dict[str, list[Ref]] = {}  # of each variable that holds another object at each trip
        for name in (name for name in carried if name in learned.cells):
            self._cells[name], keys = [], iter(learned.cells[name])
            value = entry.variables.get(name, UNASSIGNED)
            (entry.variables[name],) = unified([value], partial(self._own_cell, b, entry, name, keys))
        variables = dict(entry.variables)
        for name in (*carried, *(cell.key for cells in self._cells.values() for cell in cells)):
            first = entry.variables.get(name, UNASSIGNED)
            if isinstance(first, Unusable):
                self._shapes[name] = shape = learned.shapes.get(name)
                # An object's cell may hold another object by the time that the loop ends.
                last = receive(self._header, shape)
                variables[name] = Unusable(first.reason, None if any(references_in(last)) else last)
            else:
                self._shapes[name] = shape = join(varying(first), learned.shapes.get(name, varying(first)))
                variables[name] = receive(self._header, shape)
        send(b, entry, self._header, self._shapes)
        self.start, self._first = Arrival(self._header, variables, entry.line), dict(variables)

    def _own_cell(
        self, b: Builder, entry: Arrival, name: str, keys: Iterator[str], refs: Sequence[Ref]
    ) -> Ref | None:
        if (key := next(keys, None)) is None:
            return None
        entry.variables[key] = entry.variables.get(refs[0].key, UNASSIGNED)
        b.heap.origins[key] = b.heap.origins[refs[0].key] | self._learned.origins.get(key, frozenset())
        self._cells[name].append(Ref(key))
        return Ref(key)

    @property
    def carried(self) -> Iterable[str]:
        return self._shapes.keys()

    def close(self, b: Builder, end: Arrival) -> bool:
        """Return whether the loop's types held, and if they did, jump back to the header."""
        if not self._move_objects(b, end):
            return False
        settled = True
        for name, shape in self._shapes.items():
            last = varying(end.variables.get(name, UNASSIGNED))
            grown = last if shape is None else join(shape, last)
            if isinstance(grown, Unusable) and is_whole(shape) and is_whole(self._first[name]):
                b.unroll_loops(MAX_UNROLLED)  # Only then can each trip have a new row.
            if not (isinstance(shape, Unusable) or same(grown, shape)):
                self._learned.shapes[name] = grown
                settled = False
        # A cell, or a variable that a store has changed, is assigned by no statement.
        for name in self._first.keys() & end.variables.keys() - self._shapes.keys():
            first, last = self._first[name], end.variables[name]
            if not (isinstance(first, Unusable) or same(first, last)):
                self._learned.shapes[name] = join(varying(first), varying(last))
                settled = False
        if settled:
            send(b, end, self._header, self._shapes)
        return settled

    def _move_objects(self, b: Builder, end: Arrival) -> bool:
        """Put each variable's last object in the cell that the next trip reads, or else return False."""
        before, learned, settled = dict(end.variables), self._learned, True
        own = {cell.key for cells in self._cells.values() for cell in cells}

        def move(name: str, refs: Sequence[Ref]) -> Ref | None:
            nonlocal settled
            cell, last = refs
            if cell != last and name not in self._cells:
                learned.cells[name] = [b.unused_key() for _ in references_in(self._first[name])]
                settled = False
            elif cell != last:
                end.variables[cell.key] = before.get(last.key, UNASSIGNED)
                # An object that this trip made is not the one that the next trip makes in its place.
                origins = {
                    ("earlier", each) if isinstance(each, str) and each not in self._older else each
                    for each in b.heap.origins[last.key]
                }
                settled &= origins <= b.heap.origins[cell.key]
                learned.origins[cell.key] = learned.origins.get(cell.key, frozenset()) | origins
            return cell

        for name in sorted(self._shapes.keys() & before.keys() - own) if self._older else ():
            _, end.variables[name] = unified([self._first[name], before[name]], partial(move, name))
        return settled
