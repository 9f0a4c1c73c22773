"""The parameter block: the bytes that carry a call's scalars into a kernel.

A weak parameter has one slot for each type that it meets in the kernel. The host converts it, so an
f32 kernel needs no f64 arithmetic, and a value that does not fit is refused before the launch.
"""

from dataclasses import dataclass
from enum import Enum, auto

from gompute_py.core.dtypes import I8, DType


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
    # A kernel that takes rows gets these from its launch, and `leaf` numbers the word or the operand.
    WORD = auto()
    CORE_STRIDE = auto()


@dataclass(frozen=True)
class Slot:
    leaf: int
    meets: DType
    form: Form = Form.VALUE
    axis: int = 0  # of a length or a stride

    @property
    def dtype(self) -> DType:
        return I8 if self.form is Form.EXCESS else self.meets
