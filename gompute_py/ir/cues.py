"""The notes that the front end leaves on floats, which `ir.differentiation` turns into derivatives.

Each is the value of an `Op.CUE` node. A `call` numbers one differentiated call of a spec, and a call inside
another has the higher number. A `direction` numbers the arguments that the call is differentiated for.
"""

from dataclasses import dataclass
from typing import TypeAlias

from gompute_py.core.dtypes import F32, DType


@dataclass(frozen=True)
class Seed:
    """It gives its operand, with a derivative of one in its direction, and with none in the call's others."""

    call: int
    direction: int | None = None


@dataclass(frozen=True)
class Tangent:
    """It gives the derivative of its first operand, times its second operand."""

    call: int
    direction: int


@dataclass(frozen=True)
class Model:
    """It gives its first operand, with the derivatives of its second."""


@dataclass(frozen=True)
class Opaque:
    """It gives its first operand, which depends on the others in a way that has no known derivative."""

    reason: str


Cue: TypeAlias = Seed | Tangent | Model | Opaque


def tangent_type(register: DType) -> DType:
    """Return the type of a register's derivative. A 16-bit float is an integer's bits, and has an f32."""
    return register if register.kind == "f" else F32
