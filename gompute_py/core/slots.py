"""The parameter block: the bytes that carry a call's scalars into a kernel.

A weak parameter has one slot for each type that it meets in the kernel. The host converts it, so an
f32 kernel needs no f64 arithmetic, and a value that does not fit is refused before the launch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from gompute_py.core.dtypes import I8, DType, fits, int_range, short_name
from gompute_py.core.tables import Table


class Leaf(NamedTuple):
    """One number or `Table` among a call's parameters, and its name in messages, such as `p.inner.w`."""

    path: str
    value: Any


class Form(Enum):
    VALUE = auto()
    # A comparison never narrows a weak integer, so it gets the nearest value of the other side's
    # type, and whether the true value lies below (-1), within (0) or above (1) that type's range.
    CLAMPED = auto()
    EXCESS = auto()
    # Of a table.
    LENGTH = auto()
    ADDRESS = auto()
    STRIDE = auto()


@dataclass(frozen=True)
class Slot:
    leaf: int
    meets: DType
    form: Form = Form.VALUE

    @property
    def dtype(self) -> DType:
        return I8 if self.form is Form.EXCESS else self.meets


def convert_leaf(leaf: Leaf, dtype: DType) -> Any:
    """The leaf as a NumPy scalar of `dtype`, which is of its own kind or a higher one."""
    if dtype.kind in "iu" and not fits(int(leaf.value), dtype):
        raise OverflowError(f"{leaf.path} is {leaf.value}, which does not fit {short_name(dtype)}")
    try:
        with np.errstate(all="ignore"):
            return dtype.type(leaf.value)
    except OverflowError:
        raise OverflowError(f"{leaf.path} is too large for {short_name(dtype)}") from None


def pack(slots: Sequence[Slot], leaves: Sequence[Leaf], places: Mapping[Table, tuple[int, int]]) -> bytes:
    """`places` has each table's address and stride."""
    block = bytearray()
    for slot in slots:
        leaf = leaves[slot.leaf]
        if isinstance(leaf.value, Table):
            address, stride = places[leaf.value]
            facts = {Form.LENGTH: len(leaf.value.array), Form.ADDRESS: address, Form.STRIDE: stride}
            leaf = Leaf(leaf.path, facts[slot.form])
        elif slot.form is not Form.VALUE:
            low, high = int_range(slot.meets)
            clamped = min(max(leaf.value, low), high)
            excess = (leaf.value > high) - (leaf.value < low)
            leaf = Leaf(leaf.path, clamped if slot.form is Form.CLAMPED else excess)
        block += convert_leaf(leaf, slot.dtype).tobytes()
    return bytes(block)
