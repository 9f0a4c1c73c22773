"""What happens to variables where control flow meets: numbers promote, as they do in `+`.

A shape is a value with each number that may differ between the paths replaced by its type.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from gompute_py.core.dtypes import U64, WEAK_INT, ScalarType, parts_of
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import parts_as
from gompute_py.frontend.flow.references import unified
from gompute_py.frontend.heap import PREFIX, Ref
from gompute_py.frontend.iterators import Uses
from gompute_py.frontend.values import (
    UNASSIGNED,
    Argument,
    Constant,
    Live,
    Refusal,
    Scalar,
    Struct,
    Unusable,
    Value,
    common_type,
    describe,
    is_literal,
    is_whole,
    kind_of,
    needs_u64,
    number_type,
)
from gompute_py.ir.program import Block, Jump, Node, Op

Shape: TypeAlias = Value
Variables: TypeAlias = dict[str, Value]

RESULT = "$result"


@dataclass
class Arrival:
    """A block with no exit yet, on its way to a meeting point."""

    block: Block
    variables: Variables
    line: int


def label(name: str) -> str:
    return "the result" if name == RESULT else "the value" if name.startswith("$") else f"'{name}'"


def _type_of(shape: Shape) -> ScalarType | None:
    return shape if isinstance(shape, ScalarType) else number_type(shape)


def same(a: Shape, b: Shape) -> bool:
    if a is b:
        return True
    if isinstance(a, Struct) and isinstance(b, Struct):
        return a.cls is b.cls and len(a.items) == len(b.items) and all(map(same, a.items, b.items))
    if is_literal(a):
        return type(a) is type(b) and a == b and (isinstance(a, int) or repr(a) == repr(b))  # -0.0 is not 0.0
    return isinstance(a, Scalar | Argument | ScalarType | Ref | Constant | Live | str) and bool(
        type(a) is type(b) and a == b
    )


def join(a: Shape, b: Shape) -> Shape:
    if same(a, b):
        return a
    for side in (a, b):
        if isinstance(side, Unusable):
            return Unusable(side.reason)
    if (x := _type_of(a)) and (y := _type_of(b)):
        if x == y == WEAK_INT and (needs_u64(a) or needs_u64(b)):
            return ScalarType(U64)
        if common := common_type(x, y):
            return common
    if isinstance(a, Uses) and isinstance(b, Uses):
        return a.joined(b)
    if isinstance(a, Struct) and isinstance(b, Struct) and a.cls is b.cls and len(a.items) == len(b.items):
        items = tuple(map(join, a.items, b.items))
        joined = next((item for item in items if isinstance(item, Unusable)), Struct(a.cls, items))
        if not (isinstance(joined, Unusable) and (kind := kind_of(a)) and kind.mismatch):
            return joined
        if describe(a) == describe(b):
            return Unusable(kind.mismatch)
    first, second = describe(a), describe(b)
    if isinstance(a, str) and isinstance(b, str):
        fix = "A string must be the same for every element. Use an enum or a number."
    elif first == second:
        second, fix = "a different one", "Use it inside each branch."
    else:
        fix = "Make them agree."
    return Unusable(f"{{name}} is {first} on one path and {second} on another. {fix}")


def varying(value: Value) -> Shape:
    """Return a value's shape, supposing that every number in it may differ. A row stays as it is."""
    if is_whole(value):
        return value
    if isinstance(value, Struct):
        return Struct(value.cls, tuple(map(varying, value.items)))
    return ScalarType(U64) if needs_u64(value) else _type_of(value) or value


def receive(block: Block, shape: Shape) -> Value:
    """Return a value of this shape, whose numbers are new parameters of `block`."""
    if isinstance(shape, Struct):
        return Struct(shape.cls, tuple(receive(block, item) for item in shape.items))
    if not isinstance(shape, ScalarType):
        return shape
    part, count = parts_of(shape.dtype)
    block.params += (Node(Op.MERGED, part) for _ in range(count))
    return Scalar(shape, tuple(block.params[-count:]))


def _sent(b: Builder, value: Value, shape: Shape) -> list[Node]:
    if isinstance(shape, Struct):
        items = value.items if isinstance(value, Struct) else [value] * len(shape.items)
        return [node for item, part in zip(items, shape.items, strict=True) for node in _sent(b, item, part)]
    if not isinstance(shape, ScalarType):
        return []
    return list(parts_as(b, 0 if isinstance(value, Unusable) else value, shape))


def send(b: Builder, arrival: Arrival, target: Block, shapes: dict[str, Shape]) -> None:
    """End the arrival's block with a jump to `target`, whose parameters came from `shapes`."""
    b.block = arrival.block
    args: list[Node] = []
    for name, shape in shapes.items():
        try:
            args += _sent(b, arrival.variables.get(name, UNASSIGNED), shape)
        except Refusal as refusal:
            where = f"{label(name)} becomes {describe(shape)} where paths meet"
            raise Refusal(f"{where}, and {refusal}", arrival.line) from None
    b.block.exit = Jump(target, tuple(args))
    for param, arg in zip(target.params, args, strict=True):
        b.sources[param] += arg.args if arg.op is Op.CONVERT else [arg]


def _give_cells(b: Builder, arrivals: list[Arrival], names: list[str]) -> None:
    """Put the objects that differ between the arrivals in new cells, and add those to `names`."""
    made: dict[tuple[Ref, ...], Ref] = {}

    def cell_for(refs: Sequence[Ref]) -> Ref | None:
        if len(set(refs)) > 1 and tuple(refs) not in made:
            made[tuple(refs)] = Ref(key := b.new_key())
            b.heap.origins[key] = frozenset().union(*(b.heap.origins[ref.key] for ref in refs))
            for arrival, ref in zip(arrivals, refs, strict=True):
                arrival.variables[key] = arrival.variables.get(ref.key, UNASSIGNED)
            names.append(key)
        return made.get(tuple(refs))

    for name in names:
        values = unified([arrival.variables.get(name, UNASSIGNED) for arrival in arrivals], cell_for)
        for arrival, value in zip(arrivals, values, strict=True):
            arrival.variables[name] = value


def _agreed(b: Builder, values: Sequence[Value]) -> Sequence[Value]:
    """Return one variable's values on several paths, as the kinds of their rows would have them joined."""
    first = values[0]
    alike = (
        isinstance(x, Struct) and x.cls is first.cls and len(x.items) == len(first.items) for x in values
    )
    if not all(alike) or all(same(first, x) for x in values):
        return values
    if (kind := kind_of(first)) and kind.is_whole:
        return kind.agreed(b, values)
    columns = [_agreed(b, column) for column in zip(*(x.items for x in values), strict=True)]
    return [Struct(first.cls, items) for items in zip(*columns, strict=True)]


def merge(b: Builder, arrivals: list[Arrival], names: Iterable[str]) -> Arrival:
    """Merge several arrivals into one, which keeps the variables in `names` and the heap's cells."""
    if len(arrivals) == 1:
        return arrivals[0]
    cells = set.intersection(*({name for name in a.variables if name.startswith(PREFIX)} for a in arrivals))
    kept = sorted({*names, *cells})
    if any(name.startswith(PREFIX) for name in arrivals[0].variables):
        _give_cells(b, arrivals, kept)
    for name in kept if b.rows else ():
        values = _agreed(b, [arrival.variables.get(name, UNASSIGNED) for arrival in arrivals])
        for arrival, value in zip(arrivals, values, strict=True):
            arrival.variables[name] = value
    shapes = {name: reduce(join, (a.variables.get(name, UNASSIGNED) for a in arrivals)) for name in kept}
    b.spend(len(shapes) * len(arrivals) // 4)
    block = Block()
    variables = {name: receive(block, shape) for name, shape in shapes.items()}
    for arrival in arrivals:
        send(b, arrival, block, shapes)
    return Arrival(block, variables, arrivals[-1].line)
