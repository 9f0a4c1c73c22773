"""Arrays that a kernel takes whole. An access that is out of bounds goes to element 0 or nowhere.

Each is a `Struct` of its address, its dtype, its shape and its strides in bytes. A row adds one more item.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from gompute_py.core import tables
from gompute_py.core.dtypes import BOOL, I64, U64, WEAK_BOOL, DType, ScalarType, parts_of
from gompute_py.core.slots import Form, Slot
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert, exact
from gompute_py.frontend.values import (
    ARRAY_NAMES,
    Refusal,
    Scalar,
    SharedArray,
    Struct,
    Value,
    as_number,
    is_unsigned,
    is_whole,
    kind_of,
    strong,
    weak,
)
from gompute_py.ir.marks import Mark
from gompute_py.ir.program import Fault, Memory, Node, Op, Update

WHOLE_ARRAY_FIX = " Only a row kernel can use NumPy on a whole one, as in g.map(signature='()->()')."


def make(
    cls: type, start: Node, dtype: DType, shape: Sequence[Node], strides: Sequence[Node], *rest: Value
) -> Struct:
    geometry = Struct(tuple, tuple(map(weak, shape))), Struct(tuple, tuple(map(strong, strides)))
    return Struct(cls, (strong(start), dtype, *geometry, *rest))


def received(b: Builder, leaf: int, dtype: DType, cls: type = tables.Array, ndim: int = 1) -> Struct:
    def slots(form: Form, count: int) -> list[Node]:
        return [b.slot(Slot(leaf, I64, form, axis)).node for axis in range(count)]

    shape, (start,) = slots(Form.LENGTH, ndim), slots(Form.ADDRESS, 1)
    return make(cls, start, dtype, shape, slots(Form.STRIDE, ndim))


def is_table(value: Value) -> bool:
    return (isinstance(value, Struct) and value.cls in ARRAY_NAMES) or is_whole(value)


def shape_of(table: Struct) -> tuple[Value, ...]:
    shape: tuple[Value, ...] = table.items[2].items
    return shape


def extents_of(table: Struct) -> list[Node]:
    return [n.node if isinstance(n, Scalar) else Builder.constant(n, I64) for n in shape_of(table)]


def strides_of(table: Struct) -> list[Node]:
    return [stride.node for stride in table.items[3].items]


def length_of(table: Struct) -> Value:
    return shape_of(table)[0]


def size_of(b: Builder, table: Struct) -> Value:
    return weak(reduce(lambda x, y: b.op(Op.MUL, x, y), extents_of(table)))


def start_of(table: Struct) -> Node:
    start: Node = table.items[0].node
    return start


def memory_of(table: Struct) -> Memory:
    return Memory.SHARED if table.cls is SharedArray else Memory.GLOBAL


def dtype_of(table: Struct) -> DType:
    dtype: DType = table.items[1]
    return dtype


def as_index(value: Value) -> Value:
    value, kind = as_number(value, "an index")
    if kind.kind not in "iu" and kind != WEAK_BOOL:
        raise Refusal(f"an index must be an integer, not {kind}. Use int().")
    return value


def placed(b: Builder, index: Value, length: Value, *, wraps: bool = True) -> tuple[Node, Node]:
    """Return whether an index is in bounds, and its position from the start, which is 0 if it is not."""
    position, size = b.mark(Mark.INDEX, convert(b, index, I64).node), convert(b, length, I64).node
    if wraps and as_number(index, "an index")[1].dtype != U64 and not is_unsigned(index):
        position = b.select(b.op(Op.LT, position, 0), b.op(Op.ADD, position, size), position)
    # One that is still negative is huge as a u64, so one test serves for both ends.
    inside = b.op(Op.LT, *(b.op(Op.BITCAST, node, to=U64) for node in (position, size)))
    return inside, b.select(inside, position, 0)


def checked_positions(b: Builder, indices: Sequence[Value], shape: Sequence[Value]) -> list[Node]:
    """Return the position that each index names on its axis. An index out of bounds is a fault."""
    found = [placed(b, as_index(index), extent) for index, extent in zip(indices, shape, strict=True)]
    if found:
        b.check_index(reduce(lambda x, y: b.op(Op.AND, x, y), (fits for fits, _ in found)), Fault.ARRAY_INDEX)
    return [position for _, position in found]


def address_of(b: Builder, start: Node, positions: Sequence[Node], strides: Sequence[Node]) -> Node:
    for position, stride in zip(positions, strides, strict=True):
        if position.op is not Op.CONSTANT or position.value:
            start = b.op(Op.ADD, start, b.op(Op.MUL, position, stride))
    return start


def part_addresses(b: Builder, address: Node, dtype: DType) -> list[Node]:
    part, count = parts_of(dtype)
    return [address, *(b.op(Op.ADD, address, part.itemsize) for _ in range(count - 1))]


def addresses(b: Builder, table: Struct, positions: Sequence[Node]) -> list[Node]:
    """Return the address of each part of an element."""
    return part_addresses(b, address_of(b, start_of(table), positions, strides_of(table)), dtype_of(table))


def load(b: Builder, places: Sequence[Node], dtype: DType, memory: Memory = Memory.GLOBAL) -> Scalar:
    loads = (b.append(Node(Op.LOAD, parts_of(dtype)[0], (at,), memory)) for at in places)
    return Scalar(ScalarType(dtype), tuple(loads))


def store(b: Builder, places: Sequence[Node], value: Scalar, memory: Memory = Memory.GLOBAL) -> None:
    for address, part in zip(places, value.parts, strict=True):
        b.append(Node(Op.STORE, BOOL, (address, part), memory))


def element_at(b: Builder, table: Struct, *positions: Node) -> Value:
    """Load an element. Each position must be in bounds, or be 0, where even an empty table has memory."""
    if kind := kind_of(table):
        return kind.element(b, table, positions)
    return load(b, addresses(b, table, positions), dtype_of(table), memory_of(table))


def items_of(b: Builder, table: Struct, shape: Sequence[int]) -> list[Value]:
    """Return the elements of a table in C order. It is a fault if the table does not have this shape."""
    if len(shape) != len(extents := extents_of(table)):
        raise Refusal(f"a {len(extents)}-D array cannot fill the shape {tuple(shape)}. Make them agree.")
    for extent, wanted in zip(extents, shape, strict=True):
        b.fail_if(b.op(Op.NE, extent, wanted), Fault.ROW_SHAPES)
    return [element_at(b, table, *(b.constant(k, I64) for k in index)) for index in np.ndindex(*shape)]


def update(how: Update, b: Builder, table: Struct, index: Value, value: Value, *, wraps: bool = True) -> Node:
    """Change an element of a 1-D table if it is in bounds, and return whether it was."""
    inside, position = placed(b, as_index(index), length_of(table), wraps=wraps)
    parts = convert(b, value, dtype_of(table)).parts
    for address, part in zip(addresses(b, table, [position]), parts, strict=True):
        b.append(Node(Op.UPDATE, BOOL, (inside, address, part), how))
    return inside


def count(b: Builder, bins: Struct, number: Value, skip: bool) -> None:
    """Add one to a bin. A negative number is out of range, so that it never lands in the top bin."""
    number, kind = as_number(number, "a bin's number")
    if kind.kind not in "biu":
        raise Refusal(f"a bin's number must be an integer, not {kind}. Use math.floor().")
    number = convert(b, number, np.dtype(np.uint8)) if kind.kind == "b" else number
    inside = update(Update.ADD, b, bins, exact(b, number), 1, wraps=False)
    if not skip:
        b.fail_if(b.negated(inside), Fault.BIN)
