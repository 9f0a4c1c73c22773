"""Small arrays of an element's own, and constant tables from outside.

An array is a `Struct` of its storage, a `Constant` of its `Geometry`, and the position of its first item. A
slice shares the storage. That is a cell of the heap that holds a flat tuple, or else a `Table`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gompute_py.core.dtypes import I64, DType, ScalarType, parts_of
from gompute_py.frontend import tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert, exact
from gompute_py.frontend.constructs.lists import List, new_list, read_item, write_item
from gompute_py.frontend.heap import Ref
from gompute_py.frontend.iterators import consume, unrolled
from gompute_py.frontend.objects import Builtin, lift, position_in
from gompute_py.frontend.operators import operate
from gompute_py.frontend.values import (
    Constant,
    Elementwise,
    Kind,
    Live,
    Method,
    Refusal,
    Scalar,
    Struct,
    Value,
    as_element,
    as_number,
    constant_of,
    is_tuple,
    kind_of,
    promoted,
    strong,
)
from gompute_py.ir.program import Node, Op

MAX_ITEMS = 1024  # of an array that a kernel makes. Each item is a variable.
# The methods of an array that are NumPy's functions of the same name.
AS_FUNCTIONS = (
    *("all", "any", "argmax", "argmin", "clip", "copy", "cumprod", "cumsum", "dot", "max", "mean", "min"),
    *("prod", "round", "std", "sum", "var"),
)


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in items
    dtype: DType


@dataclass(frozen=True, eq=False)
class Table:
    """The items of an array from outside, flat and in C order."""

    values: np.ndarray[Any, Any]
    owner: Any = None  # the user's own array


def _dense(storage: Value, shape: tuple[int, ...], dtype: DType) -> Struct:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Struct(Array, (storage, Constant(Geometry(shape, strides, dtype)), 0))


def constant_array(values: np.ndarray[Any, Any], dtype: DType, owner: Any = None) -> Struct:
    return _dense(Table(np.ascontiguousarray(values, dtype).ravel(), owner), values.shape, dtype)


def is_array(value: Value) -> bool:
    return kind_of(value) is Array


def is_sequence(value: Value) -> bool:
    """Return whether NumPy would take a value for an array with at least one axis."""
    return (
        is_tuple(value)
        or kind_of(value) in (List, Array)
        or (isinstance(value, Struct) and value.cls is range)
    )


def geometry_of(value: Struct) -> Geometry:
    geometry: Geometry = value.items[1].value
    return geometry


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ITEMS:
        raise Refusal(
            f"an array of shape {tuple(shape)} is too large to compute in a kernel, which allows {MAX_ITEMS} "
            "items. Loop over a range, and take one item at a time."
        )


def _position(b: Builder, start: Value, offset: int | Node) -> int | Node:
    known = constant_of(start)
    if known is not None and isinstance(offset, int):
        return int(known + offset)
    return b.op(Op.ADD, convert(b, start, I64).node, offset)


def read(b: Builder, storage: Value, position: int | Node) -> Value:
    if not isinstance(storage, Table):
        return read_item(b, storage, position)
    values = storage.values
    if isinstance(position, int):
        return b.number(values[position])
    part, count = parts_of(values.dtype)
    columns = (np.ascontiguousarray(values.view(part)[k::count]) for k in range(count))
    return Scalar(ScalarType(values.dtype), tuple(b.lookup(column, position) for column in columns))


def _positions(b: Builder, value: Struct) -> list[int | Node]:
    """Return the position of each of an array's items, in C order."""
    shape, strides, _ = geometry_of(value)
    check_size(shape)
    offsets = (sum(map(operator.mul, index, strides)) for index in np.ndindex(shape))
    return [_position(b, value.items[2], offset) for offset in offsets]


def _boxed(items: Sequence[Value], shape: Sequence[int]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def to_numpy(b: Builder, value: Value) -> Any:
    """Return the numbers of an array, of nested sequences or of a number, in a NumPy array of objects."""
    if is_array(value):
        items = [read(b, value.items[0], position) for position in _positions(b, value)]
        return _boxed(items, geometry_of(value).shape)
    if not is_sequence(value):
        return _boxed([as_element(value, "an array")[0]], ())
    if not is_tuple(value := unrolled(b, consume(b, value))):
        raise Refusal("an array needs a range whose bounds are constants. Loop over the range instead.")
    rows = [to_numpy(b, row) for row in value.items]
    if len({row.shape for row in rows}) > 1:
        raise Refusal("the rows of an array must have one length. Make them agree, or use a list of lists.")
    return np.stack(rows) if rows else np.empty(0, object)


def from_numpy(b: Builder, items: Any, dtype: DType | None = None) -> Value:
    """Return a new array of these numbers. With no `dtype`, it takes the one that NumPy would choose."""
    check_size(items.shape)
    kinds = [ScalarType(as_element(item, "an array")[1].dtype) for item in items.flat]
    common = promoted(kinds or [ScalarType(np.dtype(float))], "an array").dtype if dtype is None else dtype
    b.spend(items.size // 8)
    numbers = tuple(convert(b, exact(b, item), common) for item in items.flat)
    return _dense(b.allocate(Struct(tuple, numbers)), items.shape, common) if items.ndim else numbers[0]


def as_array(b: Builder, value: Value) -> Value:
    """Return a sequence as an array. An array or a number stays as it is."""
    return from_numpy(b, to_numpy(b, value)) if is_sequence(value) and not is_array(value) else value


def elementwise(b: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    """Apply a function of numbers to each item of some operands, which broadcast as NumPy's arrays do."""
    if any(map(tables.is_table, operands)):  # A table must have the shape of the array that it meets.
        shape = next(to_numpy(b, operand).shape for operand in operands if is_sequence(operand))
        operands = tuple(
            of_items(b, tables.items_of(b, x, shape), shape) if tables.is_table(x) else x for x in operands
        )
    arrays = [
        to_numpy(b, as_array(b, operand)) if is_sequence(operand) else _boxed([operand], ())
        for operand in operands
    ]
    try:
        spread = np.broadcast(*arrays)
    except ValueError:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise Refusal(f"the shapes {shapes} do not broadcast. Make them agree.") from None
    check_size(spread.shape)
    results = [function(*items) for items in spread]
    if not (results and is_tuple(results[0])):
        return from_numpy(b, _boxed(results, spread.shape))
    columns = zip(*(result.items for result in results), strict=True)
    return Struct(tuple, tuple(from_numpy(b, _boxed(column, spread.shape)) for column in columns))


def of_items(b: Builder, items: Sequence[Value], shape: Sequence[int]) -> Value:
    """Return a new array of numbers that are given in C order."""
    return from_numpy(b, _boxed(items, shape))


def read_only(b: Builder, value: Struct) -> Struct:
    """Return an array with the items that another has now, to which a kernel cannot assign."""
    return Struct(Array, (b.heap.read(value.items[0]), *value.items[1:]))


def _view(b: Builder, value: Struct, index: Value) -> Struct:
    """Return the array that an index selects, which may have no axes left."""
    shape, strides, dtype = geometry_of(value)
    indices = list(index.items) if isinstance(index, Struct) and index.cls is tuple else [index]
    if any(map(is_sequence, indices)):
        raise Refusal("a kernel cannot index an array with an array or a list. Loop over the indices.")
    spare = len(shape) - sum(each is not None and each is not ... for each in indices)
    if spare < 0:
        raise Refusal(f"the array is {len(shape)}-D, and the index has more axes than that. Remove some.")
    at = next((k for k, each in enumerate(indices) if each is ...), len(indices))
    indices[at : at + 1] = [slice(None)] * spare
    start, axes, kept = value.items[2], zip(shape, strides, strict=True), []
    for each in indices:
        extent, stride = (1, 0) if each is None else next(axes)
        if each is None or isinstance(each, slice):
            chosen = range(extent)[each or slice(None)]
            kept.append((len(chosen), stride * chosen.step))
            offset: int | Node = chosen.start * stride
        elif as_number(each, "an index")[1].kind == "b":
            raise Refusal("a kernel cannot index an array with a bool. Use 'if', or int().")
        else:
            place = position_in(b, each, extent, "an axis")
            offset = place * stride if isinstance(place, int) else b.op(Op.MUL, place, stride)
        position = _position(b, start, offset)
        start = position if isinstance(position, int) else strong(position)
    geometry = Geometry(tuple(extent for extent, _ in kept), tuple(stride for _, stride in kept), dtype)
    return Struct(Array, (value.items[0], Constant(geometry), start))


def _assign(b: Builder, target: Struct, source: Value) -> None:
    shape, _, dtype = geometry_of(target)
    if tables.is_table(source):
        source = of_items(b, tables.items_of(b, source, shape), shape)
    try:
        items = np.broadcast_to(to_numpy(b, source), shape)
    except ValueError:
        raise Refusal(f"the value does not broadcast to the shape {shape}. Make them agree.") from None
    for position, item in zip(_positions(b, target), items.flat, strict=True):
        write_item(b, target.items[0], position, convert(b, item, dtype))


def store_where(b: Builder, target: Struct, where: Value, result: Value) -> Struct:
    """Do as a ufunc does with its `out=` and `where=`, given its result."""
    dtype = geometry_of(target).dtype
    check_in_place(as_number(to_numpy(b, result).flat[0], "out=")[1].dtype, dtype)
    _assign(b, target, b.call(np.where, where, b.call(dtype.type, result), target))
    return target


def _to_list(b: Builder, value: Value) -> Value:
    if not is_array(value):
        return b.call(value.type.python_type, value)
    return new_list(b, [_to_list(b, item) for item in consume(b, value).items])


def contiguous(b: Builder, value: Struct) -> Struct:
    """Return an array in C order. Where NumPy may give a view or a copy, a store to either ends the other."""
    shape, strides, dtype = geometry_of(value)
    storage, is_dense = value.items[0], strides == geometry_of(_dense(None, shape, dtype)).strides
    if is_dense and not (b.has_transposed and len(shape) > 1 and isinstance(storage, Ref)):
        return value
    copy: Struct = from_numpy(b, to_numpy(b, value), dtype)
    if not isinstance(storage, Ref):
        return _dense(b.heap.read(copy.items[0]), shape, dtype)
    b.heap.origins[copy.items[0].key] = b.heap.origins[storage.key]
    return copy


def _reshape(b: Builder, value: Struct, *shape: Value) -> Struct:
    old, _, dtype = geometry_of(value)
    extents = [constant_of(n) for n in (shape[0].items if len(shape) == 1 and is_tuple(shape[0]) else shape)]
    if None in extents:
        raise Refusal("a kernel can reshape an array only to a constant shape. Write it with literals.")
    try:
        new = np.empty(old, []).reshape(extents).shape
    except (TypeError, ValueError) as error:
        raise Refusal(f"{error}. Check the shape.") from None
    value = contiguous(b, value)
    return Struct(Array, (*_dense(value.items[0], new, dtype).items[:2], value.items[2]))


def _matrix_product(b: Builder, x: Value, y: Value, /) -> Value:
    left, right = (to_numpy(b, as_array(b, side)) for side in (x, y))
    if not (0 < left.ndim <= 2 and 0 < right.ndim <= 2 and left.shape[-1] == right.shape[0] > 0):
        raise Refusal(
            f"the shapes {left.shape} and {right.shape} have no matrix product here. Use '*' or a loop."
        )
    add, multiply = (partial(operate, b, function) for function in (operator.add, operator.mul))
    rows, columns = left.reshape(-1, len(right)), right.reshape(len(right), -1).T
    sums = [reduce(add, map(multiply, row, column)) for row in rows for column in columns]
    return from_numpy(b, _boxed(sums, left.shape[:-1] + right.shape[1:]))


_METHODS: dict[str, Callable[..., Value]] = {
    "astype": lambda b, value, dtype: b.call(np.array, value, dtype),
    "fill": lambda b, value, item, /: _assign(b, value, item),
    "reshape": _reshape,
    "ravel": lambda b, value: _reshape(b, value, -1),
    "flatten": lambda b, value: from_numpy(b, to_numpy(b, value).ravel(), geometry_of(value).dtype),
    "tolist": _to_list,
}


class Array(Kind):
    python_type, noun = np.ndarray, "an array"

    @classmethod
    def items(cls, b: Builder, value: Struct) -> tuple[Value, ...]:
        storage, shape = value.items[0], geometry_of(value).shape
        b.spend(shape[0] // 8)
        if len(shape) > 1 or isinstance(storage, Table):
            return tuple(cls.item(b, value, k) for k in range(shape[0]))
        if constant_of(value.items[2]) is None:
            b.unroll_loops(MAX_ITEMS)
        size = len(b.heap.read(storage).items)
        return tuple(Live(storage, at, size, read_item) for at in _positions(b, value))

    @classmethod
    def item(cls, b: Builder, value: Struct, index: Value) -> Value:
        view = _view(b, value, index)
        if not geometry_of(view).shape and ... in (index.items if is_tuple(index) else (index,)):
            raise Refusal("a kernel has no 0-d view of an array. Remove the '...' from the index.")
        return view if geometry_of(view).shape else read(b, view.items[0], *_positions(b, view))

    @classmethod
    def store(cls, b: Builder, value: Struct, index: Value, item: Value) -> None:
        _assign(b, _view(b, value, index), item)

    @classmethod
    def attribute(cls, b: Builder, value: Struct, name: str) -> Value:
        shape, strides, dtype = geometry_of(value)
        facts = {"shape": Struct(tuple, shape), "ndim": len(shape), "size": math.prod(shape), "dtype": dtype}
        facts |= {"itemsize": dtype.itemsize, "nbytes": math.prod(shape) * dtype.itemsize}
        facts["T"] = Struct(
            cls, (value.items[0], Constant(Geometry(shape[::-1], strides[::-1], dtype)), value.items[2])
        )
        if name in facts:
            b.has_transposed |= name == "T"
            return facts[name]
        owner = getattr(value.items[0], "owner", None)
        if name in ("strides", "flags", "base") and owner is not None and value is b.lift_object(owner):
            return lift(b, b.read_attribute(owner, name))
        if name in _METHODS:
            return Method(Builtin(name, _METHODS[name], takes_containers=True), (value,))
        return (
            Method(getattr(np, name), (value,)) if name in AS_FUNCTIONS else super().attribute(b, value, name)
        )

    @classmethod
    def operate(cls, b: Builder, function: Callable[..., Any], operands: tuple[Value, ...]) -> Value:
        if function is operator.contains:
            return b.call(np.any, operate(b, operator.eq, *operands)) if is_array(operands[0]) else None
        if function is operator.matmul:
            return _matrix_product(b, *operands)
        if (plain := IN_PLACE.get(function)) is None:
            return elementwise(b, partial(operate, b, function), *operands)
        result = operate(b, plain, *operands)
        dtype = tables.dtype_of(result) if tables.is_table(result) else geometry_of(result).dtype
        check_in_place(dtype, geometry_of(operands[0]).dtype)
        _assign(b, operands[0], result)
        return operands[0]

    @classmethod
    def mapped(
        cls, b: Builder, function: Elementwise, operands: Sequence[Value], others: Sequence[Value] = ()
    ) -> Value:
        return elementwise(b, lambda *items: function(b, items, others), *operands)

    @classmethod
    def truth(cls, b: Builder, value: Struct) -> Value:
        if math.prod(geometry_of(value).shape) != 1:
            raise Refusal("an array of several items has no truth value. Use .any() or .all().")
        return to_numpy(b, value).item()


_NAMES = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
    "matmul",
)
IN_PLACE = {getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__") for name in _NAMES}


def check_in_place(result: DType, target: DType) -> None:
    if not np.can_cast(result, target, "same_kind"):
        raise Refusal(
            f"NumPy cannot store a result of {result} in place of {target}. Write it as y = y + ...."
        )


HANDLERS: dict[Any, Callable[..., Value]] = {
    np.matmul: _matrix_product,
    np.dot: lambda b, x, y, /: (
        _matrix_product(b, x, y) if is_sequence(x) and is_sequence(y) else b.call(np.multiply, x, y)
    ),
}
