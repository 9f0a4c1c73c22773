"""The leaves of a call's parameters, and how they are packed into a kernel's parameter block."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from gompute_py.core.dtypes import (
    ELEMENT_TYPES,
    I64,
    U64,
    DType,
    ScalarType,
    dtype_kind,
    fits,
    int_range,
    is_bfloat16,
    kind_rank,
)
from gompute_py.core.numbers import checked_number, convert_number
from gompute_py.core.slots import Form, Slot
from gompute_py.device.views import View
from gompute_py.plan.trace import Field
from gompute_py.plan.values import (
    HEADER_BYTES,
    Composite,
    Int,
    Traced,
    address_of,
    apply,
    attribute,
    maximum,
    minimum,
    peek,
    read_float,
    read_integer,
    select,
    within,
)

# The executor reads these exact classes itself. A subclass may convert in a way of its own.
_INTEGERS = {int, bool, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
_NUMBERS = {float, complex, *_INTEGERS, *(dtype.type for dtype in ELEMENT_TYPES if dtype.kind in "fc")}
_EXACT = 2**53  # NumPy may round a larger integer to f32 in another way than Python does

# In the bits of an f64: 2**-126, 2**128, and the last place of a bf16.
_LEAST_BFLOAT, _BEYOND_BFLOAT, _BFLOAT_STEP = (1023 - 126) << 52, (1023 + 128) << 52, 1 << 45


class Role(Enum):
    """What a kernel does to a table."""

    READ = auto()
    WRITE = auto()  # where two elements write one place, the later must win
    COUNT = auto()  # it only adds, so each thread may count in a copy of its own


@dataclass(eq=False, slots=True)
class Leaf(Composite):
    """One number or table among a call's parameters, with its name in messages, such as `p.inner.w`."""

    path: str
    given: Any  # what the caller passed
    kind: ScalarType | None = None  # a number's type
    table: View | None = None
    role: Role = Role.READ

    @property
    def value(self) -> Any:
        """This call's number in its type, or its table as an ndarray."""
        if self.table is not None:
            return self.table.array()
        assert self.kind
        return checked_number(self.kind, peek(self.given), self.path)


def pack(
    slots: Sequence[Slot],
    leaves: Sequence[Leaf],
    spare: Int = 0,
    words: Sequence[Int] = (),
    strides: Sequence[Sequence[Int]] = (),
) -> list[Field]:
    """Return the fields of a parameter block. Raise OverflowError for a number that does not fit its slot.

    An empty table is given the address `spare`, since a read that is out of bounds goes to element 0. The
    `words` and the `strides` are those of a launch of rows. A check of the leaves alone needs neither.
    """
    fields: list[Field] = []
    for slot in slots:
        if slot.form is Form.WORD:
            fields.append((8, words[slot.leaf] if words else 0))
        elif slot.form is Form.CORE_STRIDE:
            fields.append((8, strides[slot.leaf][slot.axis] if strides else 0))
        elif (table := leaves[slot.leaf].table) is None:
            fields += number_fields(leaves[slot.leaf], slot.meets, slot.form)
        elif slot.form is Form.ADDRESS:
            fields.append((8, select(table.size == 0, spare, table.address)))
        elif slot.form is Form.LENGTH:
            fields.append((8, table.shape[slot.axis]))
        else:  # An index may be in bounds on the other axes of an empty table.
            fields.append((8, select(table.ndim > 1 and table.size == 0, 0, table.strides[slot.axis])))
    # A number that the kernel never reads in its own type must still fit that type.
    for number, leaf in enumerate(leaves):
        kind = leaf.kind
        if kind and Slot(number, kind.dtype) not in slots and not _always_fits(kind, leaf.given):
            number_fields(leaf, kind.dtype)
    return fields


def _always_fits(kind: ScalarType, given: Any) -> bool:
    return kind.weak and (kind.kind == "i" or type(peek(given)) is kind.python_type)


def number_fields(leaf: Leaf, dtype: DType, form: Form = Form.VALUE) -> list[Field]:
    """Return the bytes of a number in a dtype that it meets."""
    scalar = _convert(peek(leaf.given), leaf.kind, leaf.path, dtype, form)
    if not isinstance(leaf.given, Traced):
        return [(scalar.itemsize, int.from_bytes(scalar.tobytes(), "little"))]
    with suppress(OverflowError):  # a weak float becomes infinite in a type that is too narrow for it
        if fields := _read_natively(leaf, dtype, form):
            return fields
    return _bytes_of(apply(_convert, leaf.given, leaf.kind, leaf.path, dtype, form))


def _convert(given: Any, kind: Any, path: str, dtype: DType, form: Form) -> Any:
    """Define what reaches the kernel, as a NumPy scalar."""
    value = checked_number(kind, given, path)
    if form is not Form.VALUE:
        value = _compared(value, int_range(dtype), form)
    return convert_number(value, Slot(0, dtype, form).dtype, path)


def _compared(value: Int, bounds: tuple[int, int], form: Form) -> Int:
    low, high = bounds
    return minimum(maximum(value, low), high) if form is Form.CLAMPED else (value > high) - (value < low)


def _read_natively(leaf: Leaf, dtype: DType, form: Form) -> list[Field] | None:
    """Return `_convert`'s result with no call of Python, and guard the range in which the two agree."""
    given, cls, kind = leaf.given, type(leaf.given.value), leaf.kind
    assert kind
    if kind.is_time:
        return _bytes_of(given) if cls is dtype.type and given.value.dtype == dtype else None
    if (not kind.weak and kind.dtype != dtype) or (
        form is Form.VALUE and kind_rank(dtype) < kind_rank(kind.dtype)
    ):
        return None
    if cls is dtype.type and kind.dtype == dtype and form is Form.VALUE:
        return _bytes_of(given)
    if cls is int and dtype == U64 and form is Form.VALUE:
        return [(8, read_integer(given, unsigned=True))]
    if cls not in _NUMBERS or (cls in _INTEGERS and not fits(int(given.value), I64)):
        return None
    if dtype_kind(dtype) in "fc":
        if cls in _INTEGERS and not within(read_integer(given), -_EXACT, _EXACT):
            return None
        if is_bfloat16(dtype):
            return _rounded_to_bfloat16(read_float(given, 8))
        parts = [attribute(given, "real"), attribute(given, "imag")] if dtype.kind == "c" else [given]
        return [(size := dtype.itemsize // len(parts), read_float(part, size)) for part in parts]
    value, (low, high) = read_integer(given), int_range(dtype)
    bounds = low, min(high, int_range(I64)[1])
    if form is not Form.VALUE:
        return [(Slot(0, dtype, form).dtype.itemsize, _compared(value, bounds, form))]
    return [(dtype.itemsize, value)] if dtype == I64 or within(value, *bounds) else None


def _rounded_to_bfloat16(double: Int) -> list[Field] | None:
    """Round the bits of an f64, unless it is a NaN, or lies outside the normal range of bf16 and is not 0."""
    size, sign = double & (1 << 63) - 1, select(double < 0, 0x8000, 0)
    if not (size == 0) | within(size, _LEAST_BFLOAT, _BEYOND_BFLOAT - _BFLOAT_STEP):
        return None
    is_odd = (size & _BFLOAT_STEP) != 0
    steps = (size - _LEAST_BFLOAT + (_BFLOAT_STEP // 2 - 1) + is_odd) // _BFLOAT_STEP
    return [(2, sign | select(size == 0, 0, steps + 0x80))]


def _bytes_of(scalar: Traced) -> list[Field]:
    """A NumPy scalar keeps its value right after its object header."""
    size, start = min(scalar.value.itemsize, 8), address_of(scalar) + HEADER_BYTES
    return [(size, scalar.trace.load(start + at, size)) for at in range(0, scalar.value.itemsize, size)]
