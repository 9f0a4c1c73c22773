"""One inlined call: a walk over the function's blocks that builds the program as it goes."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

from numba.core import ir

from gompute_py.core.errors import CompileError
from gompute_py.frontend.builder import Builder, NeedsUnrolling, PathEnds
from gompute_py.frontend.casts import truth
from gompute_py.frontend.constructs import masks
from gompute_py.frontend.constructs.exceptions import is_exception_class
from gompute_py.frontend.flow import bytecode
from gompute_py.frontend.flow.bytecode import EXCEPTION
from gompute_py.frontend.flow.joins import RESULT, Arrival, Variables, label, merge
from gompute_py.frontend.flow.loops import Learned, Loop, RangeCursor, TupleCursor, first_position
from gompute_py.frontend.flow.rewriting import Handler
from gompute_py.frontend.heap import PREFIX
from gompute_py.frontend.iterators import resolve
from gompute_py.frontend.values import UNASSIGNED, Refusal, Struct, Unusable, Value, strong, weak
from gompute_py.ir.program import Op


@dataclass(frozen=True, eq=False)
class Closure:
    """A `def` or a `lambda` inside a kernel."""

    code: CodeType
    outer: "Frame"
    defaults: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Saved:
    """A variable's value, or its lack of one, while a comprehension of Python 3.12 or later uses its name."""

    value: Value


class Evaluator(Protocol):
    """Gives a meaning to all but the control flow."""

    def evaluate(self, frame: "Frame", expression: Any) -> Value: ...

    def execute(self, frame: "Frame", statement: Any) -> None: ...

    def recover(self, frame: "Frame", statement: Any, error: Exception) -> Value:
        """Return a value with which to go on after a statement's error, or else raise."""


class OpenLoop(NamedTuple):
    """A loop that is being built."""

    key: Hashable
    trips: int | None  # if they are a constant, and so the loop can be unrolled
    cells: frozenset[str]  # those of the heap that are older


class LoopTypes:
    """What the passes over one kernel have learned of each loop's types."""

    def __init__(self) -> None:
        self.learned: dict[Hashable, Learned] = defaultdict(Learned)
        self.keys: dict[Hashable, str] = {}  # of the heap's cells, by the place that makes each
        self.open: list[OpenLoop] = []
        self.unrolled: set[Hashable] = set()  # the loops over long tuples or ranges that cannot run as loops
        self.facts: dict[Hashable, Any] = {}  # such as which rows must be kept in memory
        self.settled = True


class Frame:
    def __init__(self, callee: FunctionType | Closure, place: tuple[Hashable, ...]) -> None:
        self.callee = callee
        self.code = callee.code if isinstance(callee, Closure) else callee.__code__
        self.function: FunctionType = callee.outer.function if isinstance(callee, Closure) else callee
        self.variables: Variables = {}
        self.history: list[tuple[str, Value]] = []  # every value that a named variable was seen to hold
        self.line = self.code.co_firstlineno
        # Names the statement being built, in the same way on every pass.
        self.place = place
        self.handler: Handler | None = None  # of the statement being built
        self.catch: Callable[[Handler, Value], None]  # sends the path that is being built to a handler
        self.copies: dict[str, str] = {}  # the variable that each temporary was last copied from
        self.yielded: Value = None  # a generator expression's list of its items

    def read(self, name: str) -> Value:
        value = self.variables.get(name, UNASSIGNED)
        if isinstance(value, Unusable):
            raise Refusal(value.reason.replace("{name}", label(name)))
        self.write(name, value)  # where paths met, its type may be new
        return value

    def write(self, name: str, value: Value) -> None:
        if isinstance(value, Saved) and not name.startswith("$"):
            self.variables[name] = value.value
            return
        self.variables[name] = value
        if not name.startswith("$"):
            self.history.append((name, value))


class Walk:
    """Visits a frame's blocks in order. A block that no path reaches is never compiled."""

    def __init__(
        self,
        b: Builder,
        frame: Frame,
        evaluator: Evaluator,
        loop_types: LoopTypes,
        finish: Callable[[Value], Value],
    ) -> None:
        self._b, self._frame, self._evaluator = b, frame, evaluator
        self._loop_types, self._finish = loop_types, finish
        self._flow = bytecode.read(frame.code)
        self._cells = set(frame.code.co_cellvars)
        self._waiting: dict[int, list[Arrival]] = defaultdict(list)
        self._returns: list[Arrival] = []
        self._positions: set[str] = {EXCEPTION} if self._flow.handlers else set()
        self._handler_labels = {handler.label for handler in self._flow.handlers.values()}
        self._has_raised = False
        frame.catch = self._catch

    def run(self) -> Value:
        order = self._flow.graph.order
        self._leave(order[0])
        self._visit(order, self._frame.place)
        if self._has_raised and not self._returns:
            raise PathEnds
        if not self._returns:
            raise Refusal("this loop never ends. Give it a condition or a 'break'.")
        self._enter(merge(self._b, self._returns, {RESULT, *self._cells}))
        return self._frame.read(RESULT)

    def _visit(self, labels: list[int], place: tuple[Hashable, ...]) -> None:
        for at in labels:
            if at not in self._waiting:
                continue
            is_loop = at in self._flow.graph.loops or bytecode.iterator_of(self._flow.blocks[at])
            if not is_loop and self._only_returns(at):
                # Each value is then cast on its own, as it is when the branches end in 'return'.
                for arrival in self._waiting.pop(at):
                    self._block(at, arrival, place)
                continue
            groups = self._groups(at)
            for index, arrivals in enumerate(groups):
                arrival = merge(self._b, arrivals, self._needed_at(at))
                build = self._loop if is_loop else self._block
                build(at, arrival, place if len(groups) == 1 else (*place, ("group", at, index)))

    def _groups(self, at: int) -> list[list[Arrival]]:
        """Take a block's arrivals, keeping apart those that are handling exceptions of different classes.

        No variable can hold either of two classes, and `except` must know the class to choose a clause.
        Paths that were kept apart have each made their own cursor for a `for` loop, so each builds the loop.
        """
        iterator = bytecode.iterator_of(self._flow.blocks[at]) or ""
        names = sorted(self._flow.live[at]) if self._flow.handlers else []
        names += [EXCEPTION] * (at in self._handler_labels)
        groups: dict[Hashable, list[Arrival]] = defaultdict(list)
        for arrival in self._waiting.pop(at):
            values = (arrival.variables.get(name) for name in names)
            classes = tuple(v.cls for v in values if isinstance(v, Struct) and is_exception_class(v.cls))
            groups[classes, id(arrival.variables.get(iterator))].append(arrival)
        return list(groups.values())

    def _arrived(self, at: int) -> Arrival:
        return merge(self._b, self._waiting.pop(at), self._needed_at(at))

    def _needed_at(self, at: int) -> set[str]:
        return self._flow.live[at] | self._cells | self._positions

    def _only_returns(self, at: int) -> bool:
        *body, last = self._flow.blocks[at].body
        values = [getattr(statement, "value", None) for statement in body]
        copies = (isinstance(v, ir.Var) or (isinstance(v, ir.Expr) and v.op == "cast") for v in values)
        return isinstance(last, ir.Return) and all(copies)

    def _loop(self, header: int, entry: Arrival, place: tuple[Hashable, ...]) -> None:
        members = self._flow.graph.loops.get(header, {header})
        body = [at for at in self._flow.graph.order if at in members and at != header]
        cursor = entry.variables.get(bytecode.iterator_of(self._flow.blocks[header]) or "")
        if (
            isinstance(cursor, RangeCursor)
            and cursor.trips is not None
            and (*place, header) in self._loop_types.unrolled
        ):
            cursor = cursor.unrolled()
        if not isinstance(cursor, TupleCursor):
            return self._repeat(header, body, entry, cursor, place)
        size = self._b.size
        for index in range(len(cursor.items) + 1):
            # A first trip that computed nothing suggests a loop that folds to a constant.
            may_roll = (
                index == 1 and self._b.size > size and (*place, header) not in self._loop_types.unrolled
            )
            if may_roll and (rolled := cursor.roll(self._b, index)):
                return self._repeat_or_unroll(header, body, entry, rolled, place)
            self._block(header, entry, (*place, index), partial(self._next_item, cursor, index))
            self._visit(body, (*place, header, index))
            if header not in self._waiting:
                break
            entry = self._arrived(header)
        return None

    def _next_item(self, cursor: TupleCursor, index: int) -> tuple[Value, Value]:
        """After the last item this reads that one again, which fails if its list has grown meanwhile."""
        item = resolve(self._b, cursor.items[min(index, len(cursor.items) - 1)]) if cursor.items else None
        return item, index < len(cursor.items)

    def _repeat_or_unroll(
        self, header: int, body: list[int], entry: Arrival, cursor: RangeCursor, place: tuple[Hashable, ...]
    ) -> None:
        """Build a tuple's other trips as one loop. If that would change a type, the next pass unrolls."""
        key, types = (*place, header), self._loop_types
        self._b.rolled += 1
        try:
            self._repeat(header, body, entry, cursor, place)
            if any(
                not isinstance(entry.variables.get(name, UNASSIGNED), Unusable)
                for name in types.learned[key].shapes
            ):
                raise NeedsUnrolling
        except (NeedsUnrolling, Refusal, CompileError) as error:
            types.unrolled.add(key)
            types.settled = False
            raise Refusal("this loop must be unrolled.") from error
        finally:
            self._b.rolled -= 1

    def _repeat(
        self, header: int, body: list[int], entry: Arrival, cursor: Any, place: tuple[Hashable, ...]
    ) -> None:
        """Build a loop that the kernel runs."""
        members = [header, *body]
        # A temporary that lives across iterations is a cursor, and never changes.
        assigned = {name for at in members for name in self._flow.assigned[at] if not name.startswith("$")}
        carried = assigned & (self._flow.live[header] | self._cells)
        position = f"$position{header}"
        if isinstance(cursor, RangeCursor):
            entry.variables[position] = first_position(self._b)
            carried.add(position)
            self._positions.add(position)
        else:
            self._b.has_open_loop = True
        types, cells = (
            self._loop_types,
            frozenset(name for name in entry.variables if name.startswith(PREFIX)),
        )
        loop = Loop(self._b, entry, carried, types.learned[*place, header])
        self._b.loops.append(loop.start.block)
        older = cells | {name for name in loop.carried if name.startswith(PREFIX)}
        types.open.append(OpenLoop((*place, header), getattr(cursor, "trips", None), older))
        first = dict(loop.start.variables)
        self._block(header, loop.start, place, lambda: self._advance(cursor, position))
        if isinstance(cursor, RangeCursor) and cursor.never_empty:
            after = self._waiting[self._flow.blocks[header].terminator.falsebr][-1].variables
            for name in carried & after.keys():
                if isinstance(after[name], Unusable) and after[name].after_loop is not None:
                    after[name] = after[name].after_loop
        self._visit(body, place)
        if header in self._waiting:
            end = merge(self._b, self._waiting.pop(header), self._needed_at(header))
            if self._b.masks.changed:
                self._enter(end)
                for name in (name for name in loop.carried if name in end.variables):
                    masks.check_carried(self._b, first[name], name, end.variables[name])
            types.settled &= loop.close(self._b, end)
        types.open.pop()
        self._positions.discard(position)
        self._b.loops.pop()

    def _advance(self, cursor: Any, name: str) -> tuple[Value, Value]:
        position = self._frame.variables[name].node
        self._frame.variables[name] = strong(self._b.op(Op.ADD, position, 1))
        return cursor.item(self._b, position), weak(self._b.op(Op.LT, position, cursor.length))

    def _enter(self, arrival: Arrival) -> None:
        self._b.block, self._frame.variables = arrival.block, arrival.variables
        self._b.heap.cells = {
            name: value for name, value in arrival.variables.items() if name.startswith(PREFIX)
        }
        if self._b.heap.cells:
            self._frame.variables = {k: v for k, v in arrival.variables.items() if not k.startswith(PREFIX)}

    def _catch(self, handler: Handler, exception: Value) -> None:
        self._frame.variables[EXCEPTION] = exception
        self._leave(handler.label)

    def _leave(self, target: Any) -> None:
        variables = self._frame.variables
        kept = {name: variables[name] for name in self._needed_at(target) if name in variables}
        self._waiting[target].append(Arrival(self._b.block, kept | self._b.heap.cells, self._frame.line))

    def _block(
        self,
        at: int,
        arrival: Arrival,
        place: tuple[Hashable, ...],
        advance: Callable[[], tuple[Value, Value]] | None = None,
    ) -> None:
        """Build one block's statements.

        `advance` returns a `for` loop's next item, and whether it has one.
        """
        self._enter(arrival)
        frame = self._frame
        self._b.spend(len(self._flow.blocks[at].body))
        for index, statement in enumerate(self._flow.blocks[at].body):
            frame.line, frame.place = statement.loc.line, (*place, at, index)
            frame.handler = self._flow.handlers.get(id(statement))
            try:
                try:
                    self._statement(statement, advance)
                except (Refusal, CompileError) as error:
                    self._recover(statement, error)
            except PathEnds:
                self._has_raised = True
                return

    def _recover(self, statement: Any, error: Exception) -> None:
        """Go on with a stand-in for what a statement should have given, if the evaluator has one."""
        value = self._evaluator.recover(self._frame, statement, error)
        if isinstance(statement, ir.Assign):
            self._frame.write(statement.target.name, value)
        elif isinstance(statement, ir.Branch | ir.Return):
            self._frame.write(
                (statement.cond if isinstance(statement, ir.Branch) else statement.value).name, value
            )
            self._statement(statement, None, finish=lambda value: value)
        elif isinstance(statement, ir.Raise):
            self._b.throw(Struct(Exception, ()))

    def _statement(
        self,
        statement: Any,
        advance: Callable[[], tuple[Value, Value]] | None,
        finish: Callable[[Value], Value] | None = None,
    ) -> None:
        b, frame = self._b, self._frame
        if isinstance(statement, ir.Assign):
            if advance and getattr(statement.value, "op", None) == "iternext":
                frame.variables[statement.target.name] = Struct(tuple, advance())
                return
            if isinstance(statement.value, ir.Var):
                frame.copies[statement.target.name] = statement.value.name
            frame.write(statement.target.name, self._evaluator.evaluate(frame, statement.value))
        elif isinstance(statement, ir.Jump):
            self._leave(statement.target)
        elif isinstance(statement, ir.Branch):
            condition = truth(b, frame.read(statement.cond.name))
            if condition.op is Op.CONSTANT:
                self._leave(statement.truebr if condition.value else statement.falsebr)
                return
            sides = b.branch(condition, rare=condition in b.rare)
            for b.block, target in zip(sides, (statement.truebr, statement.falsebr), strict=True):
                self._leave(target)
        elif isinstance(statement, ir.Return):
            frame.variables[RESULT] = (finish or self._finish)(frame.read(statement.value.name))
            self._returns.append(Arrival(b.block, frame.variables | b.heap.cells, frame.line))
        elif isinstance(statement, ir.Del):
            frame.variables[statement.value] = UNASSIGNED
        else:
            self._evaluator.execute(frame, statement)
