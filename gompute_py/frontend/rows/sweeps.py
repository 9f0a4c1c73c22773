"""Turns rows and their formulas into `Op.SWEEP` and `Op.FOLD`."""

from collections.abc import Callable, Sequence

from gompute_py.core import tree
from gompute_py.core.dtypes import BOOL, I64, DType, part_types
from gompute_py.frontend import slicing, tables
from gompute_py.frontend.accumulators import Accumulator, Total, numbers_of
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert
from gompute_py.frontend.rows.sources import Formula, Home, operands_of, source_of
from gompute_py.frontend.values import Scalar, Struct, Value, is_whole
from gompute_py.ir.program import Node, Op, Sweep


def evaluated(b: Builder, rows: Sequence[Value], read: Callable[[Value, bool], Value]) -> list[Value]:
    """Return one item of each row, and compute a formula that several share only once.

    `read` gives that of a row in memory, and anything else that a formula uses. Its flag says which.
    """
    known: dict[int, Value] = {}

    def item(row: Value) -> Value:
        if not is_whole(row):
            return read(row, False)
        if id(row) not in known:
            if isinstance(source := source_of(row), Formula):
                operands, others = operands_of(row)
                value = source.function(b, list(map(item, operands)), [read(x, False) for x in others])
                known[id(row)] = convert(b, value, tables.dtype_of(row))
            else:
                known[id(row)] = read(row, True)
        return known[id(row)]

    return list(map(item, rows))


class Inputs:
    """What a program of its own needs in order to compute an item of some 1-D rows."""

    def __init__(self, b: Builder, rows: Sequence[Value], others: Sequence[Value] = ()) -> None:
        self._b = b
        self.streams: dict[tuple[Node, Node, DType], Struct] = {}
        self.nodes: dict[Node, None] = {}  # the kernel's values that it uses
        self._repeated: dict[int, Value] = {}  # the one item of each row whose stride is 0
        self._seen: set[int] = set()
        for row in rows:
            self._visit(row)
        for value in others:
            self._capture(value)

    def _visit(self, row: Value) -> None:
        if not is_whole(row):
            return self._capture(row)
        if id(row) in self._seen:
            return None
        self._seen.add(id(row))
        if isinstance(source_of(row), Formula):
            operands, others = operands_of(row)
            for operand in operands:
                self._visit(operand)
            return self._capture(Struct(tuple, tuple(others)))
        if (stride := tables.strides_of(row)[0]).op is Op.CONSTANT and not stride.value:
            self._repeated[id(row)] = tables.element_at(self._b, row, self._b.constant(0, I64))
            return self._capture(self._repeated[id(row)])
        self.streams.setdefault(_key_of(row), row)
        return None

    def _capture(self, value: Value) -> None:
        if isinstance(value, Scalar):
            self.nodes |= dict.fromkeys(part for part in value.parts if part.op is not Op.CONSTANT)
        for item in value.items if isinstance(value, Struct) else ():
            self._capture(item)

    @property
    def dtypes(self) -> list[DType]:
        return [*(dtype for _, _, dtype in self.streams), *(node.dtype for node in self.nodes)]

    def reader(self, b: Builder) -> Callable[[Value, bool], Value]:
        """Return what `evaluated` needs, in the builder of that program."""
        leaves = [b.leaf(Op.INPUT, k, dtype) for k, dtype in enumerate(self.dtypes)]
        streams = dict(zip(self.streams, leaves, strict=False))
        nodes = {node: leaf.node for node, leaf in zip(self.nodes, leaves[len(streams) :], strict=True)}

        def read(value: Value, is_stream: bool = False) -> Value:
            if is_stream:
                return (
                    read(self._repeated[id(value)])
                    if id(value) in self._repeated
                    else streams[_key_of(value)]
                )
            if isinstance(value, Scalar):
                return Scalar(value.type, tuple(nodes.get(part, part) for part in value.parts))
            return Struct(value.cls, tuple(map(read, value.items))) if isinstance(value, Struct) else value

        return read


def _key_of(row: Struct) -> tuple[Node, Node, DType]:
    return tables.start_of(row), tables.strides_of(row)[0], tables.dtype_of(row)


def _sweep(
    b: Builder, rows: Sequence[Value], finish: Callable[[Builder, list[Value]], Total], target: Struct | None
) -> tuple[Sweep, list[Node]]:
    """Return a sweep that has no combiner, and its operands after its length and its lanes."""
    assert b.rows
    inputs = Inputs(b, rows)

    def build(inner: Builder) -> Value:
        return Struct(tuple, tuple(finish(inner, evaluated(inner, rows, inputs.reader(inner)))))

    body, streams = b.rows.sweeps.program(build, inputs.dtypes), list(inputs.streams.values())
    counts = tuple(isinstance(home := source_of(row), Home) and home.counts for row in streams)
    places = [
        node
        for row in (*streams, *filter(None, [target]))
        for node in (tables.start_of(row), *tables.strides_of(row))
    ]
    return Sweep(body, counts), [*places, *inputs.nodes]


def fold(
    b: Builder,
    rows: Sequence[Struct],
    accumulator: Accumulator,
    enter: Callable[[Builder, list[Value]], Total],
    lanes: Node | None = None,
    length: Node | None = None,
) -> Total:
    """Return the total of 1-D rows of one length. `enter` gives the total of an item of each."""
    assert b.rows
    (sweep, args), totals = _sweep(b, rows, enter, None), accumulator.dtypes

    def combine(inner: Builder) -> Value:
        pair = accumulator.argument(inner, 0), accumulator.argument(inner, 1)
        return Struct(tuple, tuple(accumulator.combine(inner, *pair)))

    sweep = Sweep(sweep.body, sweep.counts, b.rows.sweeps.program(combine, totals * 2))
    operands = length or tables.extents_of(rows[0])[0], lanes or b.constant(tree.LANES, I64), *args
    parts = [b.append(Node(Op.FOLD, part, operands, (sweep, k))) for k, part in enumerate(part_types(totals))]
    return numbers_of(parts, totals)


def for_each(b: Builder, rows: Sequence[Value], axes: int, action: Callable[..., object]) -> None:
    """Build loops over the first axes of some rows, and call `action` on what each holds there."""

    def step(at: Node, _: list[Node]) -> list[Node]:
        parts = [slicing.taken(b, x, slicing.subarray(b, x, [at])) if is_whole(x) else x for x in rows]
        for_each(b, parts, axes - 1, action)
        return []

    if axes:
        b.repeat(tables.extents_of(rows[0])[0], step)
    else:
        action(*rows)


def fill(b: Builder, target: Struct, source: Value) -> None:
    """Store a number, or a row of the target's shape. Item k of that may depend on item k of the target."""
    dtype = tables.dtype_of(target)

    def fill_one(target: Struct, source: Value) -> None:
        sweep, args = _sweep(b, [source], lambda inner, items: [convert(inner, items[0], dtype)], target)
        operands = *tables.extents_of(target), b.constant(1, I64), *args
        b.append(Node(Op.SWEEP, BOOL, operands, (sweep, 0)))

    for_each(b, [target, source], len(tables.shape_of(target)) - 1, fill_one)
