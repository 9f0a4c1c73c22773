"""Rows as values: making one, indexing it, assigning to it, and applying a function to each item.

A result stays a formula unless the kernel assigns to it, computes it from a row that changes, or holds it in
a variable that has another row on another path. The first and the last show only later, so a pass notes the
call that made the row, and the next pass keeps that call's result in memory.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gompute_py.core.dtypes import BOOL, I64, DType, parts_of
from gompute_py.core.rows import Scratch
from gompute_py.core.slots import Form, Slot
from gompute_py.frontend import slicing, tables
from gompute_py.frontend.builder import Builder, RowFacts
from gompute_py.frontend.casts import convert, exact
from gompute_py.frontend.constructs import arrays
from gompute_py.frontend.iterators import consume
from gompute_py.frontend.objects import Builtin, item_at, table_attribute
from gompute_py.frontend.operators import operate
from gompute_py.frontend.rows import shapes, sweeps
from gompute_py.frontend.rows.sources import (
    Formula,
    Home,
    changes,
    count_reads,
    operands_of,
    sites_of,
    source_of,
)
from gompute_py.frontend.slicing import Selection
from gompute_py.frontend.values import (
    Constant,
    Elementwise,
    Kind,
    Method,
    Refusal,
    Struct,
    Value,
    as_element,
    is_tuple,
    is_whole,
    items_of,
    kind_of,
    strong,
)
from gompute_py.ir.layout import INDEX_ADDRESS, INDEX_STRIDE
from gompute_py.ir.program import Fault, Node, Op

CHANGES, KEPT, RESULT = "changes", "kept", "result"  # what a pass can learn of a row
_MAX_READS = 12  # of a formula. Each step of `x = x[1:] + x[:-1]` doubles them.
_AS_FUNCTIONS = *arrays.AS_FUNCTIONS, "conj", "conjugate", "transpose"


def facts_of(b: Builder) -> RowFacts:
    if b.rows is None:
        raise Refusal(
            "a map sees one element, and cannot compute with a whole g.Array. Index it, or loop over it."
        )
    return b.rows


def word(b: Builder, number: int) -> Node:
    """Return one of the words of the launch."""
    return b.slot(Slot(number, I64, Form.WORD)).node


def operand(b: Builder, number: int, dtype: DType, shape: Sequence[Node], home: Home | None = None) -> Struct:
    """Return the row of one of the kernel's operands."""
    strides = [b.slot(Slot(number, I64, Form.CORE_STRIDE, axis)).node for axis in range(len(shape))]
    return tables.make(
        Row, b.leaf(Op.INPUT, number, I64).node, dtype, shape, strides, Constant(home or Home())
    )


def as_row(table: Struct) -> Struct:
    return Struct(Row, (*table.items, Constant(Home())))


def counter(start: Node, shape: Sequence[Node], steps: Sequence[Node]) -> Struct:
    """Return a row of integers that takes no memory."""
    return tables.make(Row, start, I64, shape, steps, Constant(Home(counts=True)))


def index_at(b: Builder, address: Node) -> Node:
    """Return the element of an input from `g.index` that has this address."""
    return b.op(Op.SHR, b.op(Op.XOR, address, INDEX_ADDRESS), INDEX_STRIDE.bit_length() - 1)


def counted_operand(b: Builder, number: int, length: Node) -> Struct:
    """Return the row of an operand that is always an index."""
    row = operand(b, number, I64, [length])
    step = b.op(Op.SHR, *tables.strides_of(row), INDEX_STRIDE.bit_length() - 1)
    return counter(index_at(b, tables.start_of(row)), [length], [step])


# Formulas.


def _from_array(b: Builder, value: Value) -> Value:
    """Return a small array or a sequence as a row that looks up its present items. Other values stay."""
    if not arrays.is_sequence(value):
        return exact(b, value)
    array = arrays.contiguous(b, arrays.as_array(b, value))
    (shape, steps, dtype), (storage, _, start) = arrays.geometry_of(array), array.items
    if not math.prod(shape):
        raise Refusal("a row cannot meet an array that has no items. Leave it out.")
    is_table = isinstance(storage, arrays.Table)
    items = () if is_table else tuple(arrays.to_numpy(b, array).flat)

    def look_up(b: Builder, at: Sequence[Value], items: Sequence[Value]) -> Value:
        return arrays.read(b, storage, at[0].node) if is_table else item_at(b, tuple(items), at[0].node)

    geometry = [[b.constant(number, I64) for number in each] for each in (shape, steps)]
    positions = counter(convert(b, start if is_table else 0, I64).node, *geometry)
    return _formula(b, look_up, [positions], items, dtype, geometry[0])


def _frozen(b: Builder, value: Value) -> Value:
    """Return a value that a formula takes whole, with a tuple in place of anything that is on the heap."""
    if is_whole(value):
        return value if isinstance(source_of(value), Home) else copied(b, value)
    if kind_of(value) and arrays.is_sequence(value):
        return Struct(tuple, tuple(_frozen(b, item) for item in consume(b, value).items))
    return exact(b, value)


def _formula(
    b: Builder,
    function: Elementwise,
    operands: Sequence[Value],
    others: Sequence[Value],
    dtype: DType,
    shape: Sequence[Node],
) -> Struct:
    row = tables.make(Row, shape[0], dtype, shape, (), Constant(Formula(function, b.call_site())))
    return _with_operands(row, operands, others)


def _with_operands(row: Struct, operands: Sequence[Value], others: Sequence[Value]) -> Struct:
    held = Struct(tuple, (Struct(tuple, tuple(operands)), Struct(tuple, tuple(others))))
    return Struct(Row, (held, *row.items[1:]))


def try_on_items(
    b: Builder, function: Elementwise, items: Sequence[Value], others: Sequence[Value]
) -> tuple[Builder, Value]:
    """Build a function apart from the kernel, to find the types of its results."""
    inputs = sweeps.Inputs(b, (), [*items, *others])

    def build(inner: Builder) -> Value:
        read = inputs.reader(inner)
        return function(inner, [read(x, False) for x in items], [read(x, False) for x in others])

    return facts_of(b).sweeps.trial(build)


def deferred(
    b: Builder, function: Elementwise, operands: Sequence[Value], others: Sequence[Value] = ()
) -> tuple[Value, bool]:
    """Return the formula of each of a function's results, and whether those must be computed at once."""
    operands, others = [_from_array(b, value) for value in operands], [_frozen(b, value) for value in others]
    shape = shapes.common_shape(b, list(filter(is_whole, operands)))
    operands = [shapes.spread(b, value, shape) if is_whole(value) else value for value in operands]
    samples = [b.leaf(Op.INPUT, 0, tables.dtype_of(x)) if is_whole(x) else x for x in operands]
    trial, sample = try_on_items(b, function, samples, others)
    if trial.effects:
        b.refuse_if_caught("a map of a whole row", Exception, ValueError, IndexError, ArithmeticError)

    def result(k: int, item: Value) -> Struct:
        dtype = as_element(item, "a row")[1].dtype
        return _formula(b, lambda *args: items_of(function(*args))[k], operands, others, dtype, shape)

    rows = [result(k, item) for k, item in enumerate(items_of(sample))]
    is_urgent = bool(trial.effects) or any(map(changes, (*operands, *others)))
    return Struct(tuple, tuple(rows)) if is_tuple(sample) else rows[0], is_urgent


def settled(b: Builder, row: Struct, is_urgent: bool = False) -> Struct:
    """Return a formula that the user's code gets, in memory if it must be."""
    site = b.call_site()
    is_kept = is_urgent or b.recall((KEPT, site)) or b.recall((CHANGES, site))
    return copied(b, row) if is_kept or count_reads(row) > _MAX_READS else row


def filled(b: Builder, shape: Sequence[Node], value: Value, dtype: DType) -> Struct:
    return settled(b, _formula(b, lambda b, items, _: items[0], [convert(b, value, dtype)], (), dtype, shape))


# Memory.


def allocate(b: Builder, shape: Sequence[Node], dtype: DType) -> Struct:
    """Return a row whose items are arbitrary. It is the output itself if the kernel goes on to return it."""
    facts, key, site, loop = facts_of(b), b.new_key(), b.call_site(), b.innermost_loop()
    is_changed = bool(b.recall((CHANGES, site)))
    home = Home(False, is_changed, frozenset(() if is_changed else [site]), frozenset(filter(None, [loop])))
    if (number := b.recall((RESULT, key))) is None:
        number, bounds = facts.operands + len(facts.scratch), tuple(shapes.bound_of(b, n) for n in shape)
        facts.scratch.append(Scratch(dtype, bounds))
        for extent, bound in zip(shape, bounds, strict=True):
            if extent.op not in (Op.CONSTANT, Op.SLOT):
                b.trap_if(b.op(Op.LT, shapes.capacity_of(b, bound), extent), Fault.EXTENT)
    facts.made[key] = operand(b, number, dtype, shape, home)
    return facts.made[key]


def copied(b: Builder, row: Struct) -> Struct:
    sweeps.fill(b, copy := allocate(b, tables.extents_of(row), tables.dtype_of(row)), row)
    return copy


def _base_of(row: Struct) -> Node | None:
    """Return the address of the operand that a row in memory is part of, or None if that varies."""
    start = tables.start_of(row)
    while start.op is Op.ADD:
        start = start.args[0]
    return start if start.op is Op.INPUT else None


def _apart_from(b: Builder, target: Struct, source: Value) -> Value:
    """Return a source, or a copy of it if a store to the target might change it."""
    if not (is_whole(source) and changes(source)) or source is target:
        return source
    bases = _base_of(target), _base_of(source)
    return copied(b, source) if None in bases or bases[0] is bases[1] else source


def assign(b: Builder, target: Struct, source: Value) -> None:
    """Store a value that broadcasts to a row in memory, and does not overlap it."""
    if is_whole(source := _from_array(b, source)):
        source = shapes.spread(b, source, tables.extents_of(target))
    sweeps.fill(b, target, source if is_whole(source) else convert(b, source, tables.dtype_of(target)))


def _require_writable(b: Builder, row: Struct) -> None:
    if isinstance(home := source_of(row), Home) and home.read_only:
        raise Refusal("this row may be an input or a table, which is read-only. Assign to its .copy().")
    b.learn(dict.fromkeys(((CHANGES, site) for site in sites_of(row)), True))


def _in_place(b: Builder, function: Callable[..., Any], target: Struct, other: Value) -> Struct:
    _require_writable(b, target)
    operands = target, _apart_from(b, target, other)
    result, _ = deferred(b, lambda b, items, _: operate(b, function, *items), operands)
    arrays.check_in_place(tables.dtype_of(result), tables.dtype_of(target))
    assign(b, target, result)
    return target


def _cast(b: Builder, row: Struct, dtype: Value, copy: Value = True) -> Value:
    return b.call(np.array if copy is True else np.asarray, row, dtype)


def _part(b: Builder, row: Struct, name: str) -> Value:
    """Return a row's `real` or `imag`. A store to either is a store to the row, as in NumPy."""
    (dtype, count), source = parts_of(tables.dtype_of(row)), source_of(row)
    if count == 1:
        return row if name == "real" else filled(b, tables.extents_of(row), 0, tables.dtype_of(row))
    if isinstance(source, Home):
        start = tables.part_addresses(b, tables.start_of(row), tables.dtype_of(row))[name == "imag"]
        return Struct(Row, (strong(start), dtype, *row.items[2:]))
    part, _ = deferred(b, lambda b, items, _: b.call(getattr(np, name), *items), [row])
    return Struct(Row, (*part.items[:4], Constant(replace(part.items[4].value, site=source.site))))


class Row(Kind):
    python_type, noun, is_whole = np.ndarray, "a row", True
    mismatch = (
        "{name} is another row in each trip of a loop. Give it one row before the loop, with .copy() or "
        "np.zeros_like, and assign to that in place, as in y[:] = ... or y += ...."
    )

    @classmethod
    def items(cls, b: Builder, value: Struct) -> tuple[Value, ...]:
        if not isinstance(length := tables.length_of(value), int):
            raise Refusal(
                "the length of this row is known only when the kernel runs. Use a for loop over it."
            )
        b.spend(length)
        return tuple(cls.item(b, value, k) for k in range(length))

    @classmethod
    def element(cls, b: Builder, value: Struct, positions: Sequence[Node]) -> Value:
        def read(row: Value, is_stream: bool) -> Value:
            if not is_stream:
                return row
            places = tables.addresses(b, row, positions)
            counts = isinstance(home := source_of(row), Home) and home.counts
            return strong(places[0]) if counts else tables.load(b, places, tables.dtype_of(row))

        return sweeps.evaluated(b, [value], read)[0]

    @classmethod
    def view(cls, b: Builder, value: Struct, selection: Selection) -> Struct:
        known: dict[int, Struct] = {}

        def viewed(row: Struct) -> Struct:
            if id(row) not in known and isinstance(source_of(row), Home):
                known[id(row)] = slicing.viewed(b, row, selection)
            elif id(row) not in known:
                (operands, others), shape = operands_of(row), [axis.extent for axis in selection.axes]
                part = tables.make(cls, shape[0], tables.dtype_of(row), shape, (), row.items[4])
                known[id(row)] = _with_operands(
                    part, [viewed(x) if is_whole(x) else x for x in operands], others
                )
            return known[id(row)]

        return viewed(value)

    @classmethod
    def item(cls, b: Builder, value: Struct, index: Value) -> Value:
        if not is_whole(index):
            return slicing.taken(b, value, slicing.select(b, value, index))
        if tables.dtype_of(index) == BOOL:
            raise Refusal(
                "a kernel cannot select items with a mask, since their number varies. "
                "Use np.where, as in np.where(x > 0, x, 0).sum()."
            )
        return cls.mapped(b, lambda b, at, held: cls.item(b, held[0], at[0]), [index], [value])

    @classmethod
    def store(cls, b: Builder, value: Struct, index: Value, item: Value) -> None:
        _require_writable(b, value)
        if is_whole(index):
            if tables.dtype_of(index) != BOOL or len(tables.shape_of(index)) != len(tables.shape_of(value)):
                raise Refusal(
                    "a kernel can assign through an array only if that is a mask of the row's own shape. "
                    "Loop over the indices."
                )
            shapes.require_same(b, value, index, "a mask and its row")
            number = convert(b, as_element(item, "an assignment through a mask")[0], tables.dtype_of(value))
            operands = _apart_from(b, value, index), number, value
            return assign(b, value, deferred(b, lambda b, items, _: b.call(np.where, *items), operands)[0])
        if (selection := slicing.select(b, value, index)).axes:
            return assign(b, slicing.viewed(b, value, selection), _apart_from(b, value, item))
        number = convert(b, item, tables.dtype_of(value))
        return tables.store(b, tables.addresses(b, value, selection.corner), number)

    @classmethod
    def attribute(cls, b: Builder, value: Struct, name: str) -> Value:
        if name in ("conj", "conjugate") and tables.dtype_of(value).kind != "c":
            return Method(np.asarray, (value,))
        if name in _AS_FUNCTIONS:
            return Method(getattr(np, name), (value,))
        if name in ("real", "imag"):
            return _part(b, value, name)
        if name == "astype":
            return Method(Builtin(name, _cast, takes_containers=True), (value,))
        if name == "fill":
            return Method(Builtin(name, cls.store, takes_containers=True), (value, ...))
        return table_attribute(b, value, name)

    @classmethod
    def operate(cls, b: Builder, function: Callable[..., Any], operands: tuple[Value, ...]) -> Value:
        if function is operator.contains:
            return b.call(np.any, operate(b, operator.eq, *operands)) if is_whole(operands[0]) else None
        if function in (operator.matmul, operator.imatmul):
            product = b.call(np.matmul, *operands)
            if function is operator.matmul:
                return product
            cls.store(b, operands[0], ..., product)
            return operands[0]
        if (plain := arrays.IN_PLACE.get(function)) is not None:
            return _in_place(b, plain, *operands)
        return cls.mapped(b, lambda b, items, _: operate(b, function, *items), operands)

    @classmethod
    def mapped(
        cls, b: Builder, function: Elementwise, operands: Sequence[Value], others: Sequence[Value] = ()
    ) -> Value:
        result, is_urgent = deferred(b, function, operands, others)
        rows = tuple(map(partial(settled, b, is_urgent=is_urgent), items_of(result)))
        return Struct(tuple, rows) if is_tuple(result) else rows[0]

    @classmethod
    def truth(cls, b: Builder, value: Struct) -> Value:
        raise Refusal("a row has no truth value. Use .any() or .all(), or np.where to choose item by item.")

    @classmethod
    def agreed(cls, b: Builder, values: Sequence[Struct]) -> Sequence[Struct]:
        sources = list(map(source_of, values))
        if all(source is sources[0] for source in sources):
            return values
        b.learn({(KEPT, source.site): True for source in sources if isinstance(source, Formula)})
        homes = [source for source in sources if isinstance(source, Home)]
        if len(homes) < len(sources):
            return values
        home = Home(
            any(home.read_only for home in homes),
            any(home.changes for home in homes),
            frozenset().union(*(home.sites for home in homes)),
            frozenset().union(*(home.loops for home in homes)),
        )
        return [Struct(cls, (*value.items[:4], Constant(home))) for value in values]
