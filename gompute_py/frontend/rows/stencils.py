"""What a stencil's function sees of an input: the elements around its own, by their offsets."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from gompute_py.core.dtypes import BOOL, I64, DType, dtype_kind, fits, short_name
from gompute_py.core.slots import Form, Slot
from gompute_py.frontend import tables
from gompute_py.frontend.builder import Builder, RowFacts
from gompute_py.frontend.casts import choose, convert
from gompute_py.frontend.constructs import arrays
from gompute_py.frontend.rows import model
from gompute_py.frontend.slicing import is_slice, require_known_slices
from gompute_py.frontend.values import (
    Constant,
    Elementwise,
    Kind,
    Refusal,
    Struct,
    Value,
    as_element,
    as_number,
    constant_of,
    is_tuple,
    items_of,
    kind_of,
)
from gompute_py.ir import integers
from gompute_py.ir.program import Node, Op

_MAX_TRIPS = 4096
_MAX_OFFSET = 1 << 31

# Returns the element at some offsets. Past an edge, that is one of the array's own in every mode.
Read: TypeAlias = Callable[[Builder, Sequence[int]], Value]


class Geometry:
    """The offsets that one kernel uses, and where they lead.

    A kernel for the `edges` has more inputs from `first_position` on, which give the element's position along
    each axis. The axes' extents are its launch's words. Any other kernel adds constant offsets, with no test.
    """

    def __init__(self, facts: RowFacts, edges: bool, first_position: int) -> None:
        assert facts.stencil
        self._reach, self._stencil = facts.reach, facts.stencil
        self._edges, self._first_position = edges, first_position
        self._steps: dict[tuple[int, int], tuple[Node, Node]] = {}

    def note(self, offsets: Sequence[int]) -> None:
        if self._reach and len(offsets) != len(self._reach):
            raise Refusal(
                f"this index has {len(offsets)} offsets, and an earlier one has {len(self._reach)}. "
                "Give every index one offset for each axis."
            )
        ends = zip(self._reach or [(0, 0)] * len(offsets), offsets, strict=True)
        self._reach[:] = [(min(low, offset), max(high, offset)) for (low, high), offset in ends]

    def reader(self, number: int, dtype: DType) -> Read:
        def read(b: Builder, offsets: Sequence[int]) -> Value:
            steps = [self._step(b, axis, offset)[0] for axis, offset in enumerate(offsets)]
            strides = [b.slot(Slot(number, I64, Form.CORE_STRIDE, axis)).node for axis in range(len(offsets))]
            address = tables.address_of(b, b.leaf(Op.INPUT, number, I64).node, steps, strides)
            return tables.load(b, tables.part_addresses(b, address, dtype), dtype)

        return read

    def padded(self, b: Builder, value: Value, offsets: Sequence[int]) -> Value:
        """Return an element, or the constant that lies past the edge in its place."""
        if self._stencil.mode != "constant":
            return value
        inside, dtype = b.constant(True, BOOL), as_number(value, "a stencil")[1].dtype
        for axis, offset in enumerate(offsets):
            inside = b.op(Op.AND, inside, self._step(b, axis, offset)[1])
        return choose(b, inside, value, _constant(b, self._stencil.cval, dtype), "cval")

    def _step(self, b: Builder, axis: int, offset: int) -> tuple[Node, Node]:
        """Return how far an offset really moves along an axis, and whether it stays inside the array."""
        if not (self._edges and offset):
            return b.constant(offset, I64), b.constant(True, BOOL)
        if (axis, offset) not in self._steps:
            block, b.block = b.block, b.entry  # Every later use can see a value of the first block.
            own = model.index_at(b, b.leaf(Op.INPUT, self._first_position + axis, I64).node)
            wanted = b.op(Op.ADD, own, offset)
            found = _folded_in(b, self._stencil.mode, wanted, model.word(b, axis))
            self._steps[axis, offset] = b.op(Op.SUB, found, own), b.op(Op.EQ, found, wanted)
            b.block = block
        return self._steps[axis, offset]


def _folded_in(b: Builder, mode: str, position: Node, extent: Node) -> Node:
    """Return the position inside an axis that stands for any position."""
    last = b.op(Op.SUB, extent, 1)
    if mode in ("constant", "nearest"):
        return b.select(b.op(Op.LT, position, 0), 0, b.select(b.op(Op.LT, last, position), last, position))
    if mode == "wrap":
        return integers.floored_divmod(b, position, extent)[1]
    # The array and its reflection repeat. Only "reflect" has each edge twice.
    period = b.op(Op.MUL, extent if mode == "reflect" else last, 2)
    place = integers.floored_divmod(b, position, period)[1]
    return b.select(
        b.op(Op.LT, place, extent), place, b.op(Op.SUB, b.op(Op.SUB, period, place), int(mode == "reflect"))
    )


def _constant(b: Builder, cval: complex, dtype: DType) -> Value:
    is_whole = not cval.imag and math.isfinite(cval.real) and cval.real == int(cval.real)
    if (dtype.kind in "biu" and not (is_whole and fits(int(cval.real), dtype))) or (
        dtype_kind(dtype) == "f" and cval.imag
    ):
        raise Refusal(
            f"cval={cval} does not fit an input of {short_name(dtype)}. Annotate the input with a wider type."
        )
    return convert(b, cval if dtype.kind == "c" else cval.real, dtype)


def neighbourhood(geometry: Geometry, read: Read, dtype: DType) -> Struct:
    return Struct(Neighbourhood, (Constant(geometry), Constant(read), dtype))


def _offset(b: Builder, index: Value) -> int:
    if (known := constant_of(tables.as_index(index))) is None:
        b.unroll_loops(_MAX_TRIPS)
    if known is None or abs(known) > _MAX_OFFSET:
        raise Refusal(
            "this offset is not bounded. A stencil's offsets must be constants, or come from loops over "
            f"constant ranges of at most {_MAX_TRIPS} trips in all. Loop over the largest range, and test a "
            "parameter with 'if'."
        )
    return int(known)


def _offsets(b: Builder, index: Value) -> range:
    if not is_slice(index):
        return range(first := _offset(b, index), first + 1)
    if index.start is None or index.stop is None:
        raise Refusal("this slice of offsets is not bounded. Give both of its ends, as in a[-1:2].")
    return range(_offset(b, index.start), _offset(b, index.stop), index.step or 1)


class Neighbourhood(Kind):
    python_type, noun = np.ndarray, "a stencil's input"

    @classmethod
    def item(cls, b: Builder, value: Struct, index: Value) -> Value:
        geometry, read = (item.value for item in value.items[:2])
        require_known_slices(b, index)
        ranges, items = [_offsets(b, each) for each in items_of(index)], []
        arrays.check_size(list(map(len, ranges)))
        for offsets in itertools.product(*ranges):
            geometry.note(offsets)
            items.append(geometry.padded(b, read(b, offsets), offsets))
        shape = [len(each) for each, given in zip(ranges, items_of(index), strict=True) if is_slice(given)]
        return arrays.of_items(b, items, shape) if shape else items[0]

    @classmethod
    def store(cls, b: Builder, value: Struct, index: Value, item: Value) -> None:
        raise Refusal("a stencil's input is read-only. Return the element's new value.")

    @classmethod
    def attribute(cls, b: Builder, value: Struct, name: str) -> Value:
        if name != "dtype":
            raise Refusal(f"{cls.noun} has no '{name}'. Index it with offsets, as in a[-1:2, -1:2].")
        return value.items[2]

    @classmethod
    def operate(cls, b: Builder, function: Callable[..., object], operands: tuple[Value, ...]) -> Value:
        raise Refusal(f"{cls.noun} is no number. Index it with offsets, as in a[0, 0].")

    @classmethod
    def mapped(
        cls, b: Builder, function: Elementwise, operands: Sequence[Value], others: Sequence[Value] = ()
    ) -> Value:
        geometry = next(value.items[0].value for value in operands if kind_of(value) is cls)
        samples = [b.leaf(Op.INPUT, 0, x.items[2]) if kind_of(x) is cls else x for x in operands]
        sample = model.try_on_items(b, function, samples, others)[1]

        def result(k: int, item: Value) -> Struct:
            def read(b: Builder, offsets: Sequence[int]) -> Value:
                items = [x.items[1].value(b, offsets) if kind_of(x) is cls else x for x in operands]
                return items_of(function(b, items, others))[k]

            return neighbourhood(geometry, read, as_element(item, "a stencil")[1].dtype)

        results = tuple(result(k, item) for k, item in enumerate(items_of(sample)))
        return Struct(tuple, results) if is_tuple(sample) else results[0]
