"""What only a raw kernel may do: know its place, write to arrays, and work with other threads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gompute_py.core import grid
from gompute_py.core.dtypes import (
    BOOL,
    I64,
    U32,
    U64,
    DType,
    ScalarType,
    kind_rank,
    short_name,
    spelled_dtype,
)
from gompute_py.core.grid import Atomic
from gompute_py.frontend import slicing, tables
from gompute_py.frontend.builder import Builder, RawFacts
from gompute_py.frontend.casts import convert
from gompute_py.frontend.values import (
    Argument,
    Refusal,
    Scalar,
    SharedArray,
    Struct,
    Value,
    WritableArray,
    as_number,
    constant_of,
    describe,
    is_literal,
    is_tuple,
    strong,
    weak,
)
from gompute_py.ir.layout import MAX_SHARED_BYTES, SHUFFLE_LANES
from gompute_py.ir.program import Fault, Node, Op

NO_ASSIGNMENT = "a kernel cannot change an item or an attribute. Assign to a plain variable."
_BITWISE = (Atomic.AND, Atomic.OR, Atomic.XOR)


def _facts(b: Builder, name: str, fix: str = "Decorate the kernel with @g.raw.") -> RawFacts:
    if b.raw is None:
        raise Refusal(f"g.{name} is available only in a raw kernel, and this function takes elements. {fix}")
    return b.raw


def _geometry(which: int, b: Builder) -> Struct:
    _facts(
        b, grid.GEOMETRY[which].__name__, "Pass g.index(n) as an input, or decorate the kernel with @g.raw."
    )
    axes = (b.leaf(Op.INPUT, 3 * which + axis, U32).node for axis in range(3))
    return Struct(grid.Dim3, tuple(weak(b.op(Op.CONVERT, node, to=I64)) for node in axes))


def _shared_array(b: Builder, shape: Value, dtype: Value) -> Struct:
    facts = _facts(b, "shared_array")
    extents = [constant_of(extent) for extent in (shape.items if is_tuple(shape) else [shape])]
    if not extents or not all(type(extent) is int and extent > 0 for extent in extents):
        raise Refusal(
            "the shape of g.shared_array must be a positive integer constant, or a tuple of them. "
            "Write it as a literal or a module constant."
        )
    if (element := spelled_dtype(dtype)) is None:
        raise Refusal(f"g.shared_array needs a type such as g.f32, and got {describe(dtype)}.")
    if (key := (b.call_site(), element, *extents)) not in facts.shared:
        facts.shared[key] = -(-facts.shared_bytes // element.itemsize) * element.itemsize
        facts.shared_bytes = facts.shared[key] + math.prod(extents) * element.itemsize
    if facts.shared_bytes > MAX_SHARED_BYTES:
        raise Refusal(
            f"the kernel's shared arrays take {facts.shared_bytes} bytes, and a block can have "
            f"{MAX_SHARED_BYTES}. Use smaller ones, or reuse one."
        )
    facts.needs_gpu.add("shared_array")
    steps = [math.prod(extents[axis + 1 :]) * element.itemsize for axis in range(len(extents))]
    sizes, strides = ([b.constant(number, I64) for number in each] for each in (extents, steps))
    return tables.make(SharedArray, b.constant(facts.shared[key], I64), element, sizes, strides)


def _barrier(b: Builder) -> None:
    _facts(b, "barrier").needs_gpu.add("barrier")
    b.append(Node(Op.BARRIER, BOOL))


def _shuffle_xor(b: Builder, value: Value, mask: Value) -> Value:
    _facts(b, "shuffle_xor").needs_gpu.add("shuffle_xor")
    mask, kind = as_number(mask, "the mask of g.shuffle_xor")
    known = constant_of(mask)
    if kind.kind not in "iu" or (known is not None and not 0 <= known < SHUFFLE_LANES):
        raise Refusal(
            f"the mask of g.shuffle_xor must be an integer from 0 to {SHUFFLE_LANES - 1}, not "
            f"{kind if known is None else known}. Reach farther through g.shared_array."
        )
    inside, lanes = tables.placed(b, mask, SHUFFLE_LANES, wraps=False)
    b.fail_if(b.negated(inside), Fault.SHUFFLE_MASK)
    lanes = b.op(Op.CONVERT, lanes, to=U32)
    result = _shuffled(b, value, lanes)
    b.fail_if(b.negated(b.append(Node(Op.PRESENT, BOOL, (lanes,)))), Fault.NO_PARTNER)
    return result


def _shuffled(b: Builder, value: Value, mask: Node) -> Value:
    if is_tuple(value):
        return Struct(value.cls, tuple(_shuffled(b, item, mask) for item in value.items))
    value, kind = as_number(value, "g.shuffle_xor")
    if is_literal(value) or isinstance(value, Argument):
        return value  # every thread has the same
    return Scalar(kind, tuple(_shuffled_part(b, part, mask) for part in value.parts))


def _shuffled_part(b: Builder, part: Node, mask: Node) -> Node:
    """Shuffle one register, in the 32-bit pieces that the hardware moves."""

    def moved(word: Node) -> Node:
        return b.append(Node(Op.SHUFFLE, U32, (b.op(Op.CONVERT, word, to=U32), mask)))

    if part.dtype == BOOL:
        return b.op(Op.NE, moved(part), 0)
    bits = b.op(Op.BITCAST, part, to=np.dtype(f"u{part.dtype.itemsize}"))
    result = b.op(Op.CONVERT, moved(bits), to=bits.dtype)
    if bits.dtype == U64:
        high = b.op(Op.CONVERT, moved(b.op(Op.SHR, bits, 32)), to=U64)
        result = b.op(Op.OR, result, b.op(Op.SHL, high, 32))
    return b.op(Op.BITCAST, result, to=part.dtype)


def _target(b: Builder, array: Value, index: Value) -> list[Node]:
    """Return the address of each part of an element that is about to change."""
    assert b.raw is not None
    if array.cls not in (WritableArray, SharedArray):
        raise Refusal("this g.Array is a parameter, and so is read-only. Move it before the '*'.")
    if array.cls is WritableArray:
        b.raw.written.append(tables.start_of(array))
    if (selection := slicing.select(b, array, index)).axes:
        raise Refusal(
            "a raw kernel changes one element at a time. Give an integer for every axis, as in tile[i, j]."
        )
    return tables.addresses(b, array, selection.corner)


def store(b: Builder, array: Value, index: Value, value: Value) -> None:
    """Build the assignment `array[index] = value`."""
    if not tables.is_table(array):
        raise Refusal(NO_ASSIGNMENT)
    if b.raw is None:
        raise Refusal(
            "a function of elements cannot change an item of a g.Array. Return the value, or use @g.raw."
        )
    value = convert(b, value, tables.dtype_of(array))
    tables.store(b, _target(b, array, index), value, tables.memory_of(array))


def _atomic(name: str, how: Atomic, b: Builder, array: Value, index: Value, *values: Value) -> Scalar:
    _facts(b, name, "Use g.bincount or a reduction, or decorate the kernel with @g.raw.")
    if not tables.is_table(array):
        raise Refusal(
            f"g.{name} needs a g.Array and an index, and got {describe(array)}. Pass the array whole."
        )
    dtype = tables.dtype_of(array)
    if dtype.kind not in ("iu" if how in _BITWISE else "iuf") or dtype.itemsize < 4:
        allowed = "i32, u32, i64 or u64" if how in _BITWISE else "i32, u32, i64, u64, f32 or f64"
        raise Refusal(f"g.{name} needs an array of {allowed}, not of {short_name(dtype)}. Use one of those.")
    operands = [_operand(b, name, value, dtype) for value in values]
    (address,) = _target(b, array, index)
    return strong(b.append(Node(Op.ATOMIC, dtype, (address, *operands), (how, tables.memory_of(array)))))


def _operand(b: Builder, name: str, value: Value, dtype: DType) -> Node:
    value, kind = as_number(value, f"g.{name}")
    if kind_rank(kind.dtype) > kind_rank(dtype):
        raise Refusal(f"g.{name} on an array of {ScalarType(dtype)} got {kind}. Cast it first.")
    return convert(b, value, dtype).node


def _updating(function: Callable[..., Any], how: Atomic) -> Callable[..., Value]:
    return lambda b, array, index, value: _atomic(function.__name__, how, b, array, index, value)


_UPDATES = {
    grid.atomic_add: Atomic.ADD,
    grid.atomic_and: Atomic.AND,
    grid.atomic_or: Atomic.OR,
    grid.atomic_xor: Atomic.XOR,
    grid.atomic_min: Atomic.MIN,
    grid.atomic_max: Atomic.MAX,
    grid.atomic_exchange: Atomic.EXCHANGE,
}
HANDLERS: dict[Any, Callable[..., Value]] = {
    **{function: partial(_geometry, which) for which, function in enumerate(grid.GEOMETRY)},
    **{function: _updating(function, how) for function, how in _UPDATES.items()},
    grid.atomic_cas: lambda b, array, index, expected, value: _atomic(
        "atomic_cas", Atomic.CAS, b, array, index, value, expected
    ),
    grid.shared_array: _shared_array,
    grid.barrier: _barrier,
    grid.shuffle_xor: _shuffle_xor,
}
