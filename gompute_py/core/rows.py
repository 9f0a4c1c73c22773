"""What the caller of a kernel that takes rows must know of it, beyond its operands' dtypes.

Such a kernel is a map over the outer axes. Its program gets the address of each operand's row, and loads and
stores for itself. The rows' extents and strides reach it through its parameter block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from gompute_py.core.dtypes import DType
from gompute_py.core.slots import Slot


class Way(IntEnum):
    """How a launch spreads its work over a CPU's lanes or a GPU's threads. It never shows in a result."""

    ALONG = 0  # They share one row at a time.
    ACROSS = 1  # Each has a row of its own.
    DENSE = 2  # The same, where the rows of every operand lie side by side.
    APART = 3  # The same, where each row is a long stream of its own. A CPU can follow only a few.


@dataclass(frozen=True)
class Bound:
    """The most that an extent can be: `scale` times the largest of 0 and some i64 slots, plus `extra`."""

    slots: tuple[Slot, ...] = ()
    scale: int = 0
    extra: int = 0

    def joined(self, other: "Bound", how: Callable[[int, int], int]) -> "Bound":
        """Return the bound of the sum or of the larger of two extents."""
        slots = tuple(dict.fromkeys(self.slots + other.slots))
        return Bound(slots, how(self.scale, other.scale), how(self.extra, other.extra))


@dataclass(frozen=True)
class Scratch:
    """A row that the kernel makes and does not return. Each lane or thread needs one."""

    dtype: DType
    bounds: tuple[Bound, ...]


@dataclass(frozen=True)
class Rows:
    scratch: tuple[Scratch, ...] = ()  # These operands follow the outputs.
    can_share: bool = False  # whether its passes over a row are sweeps, which lanes or threads can share
    checks_lengths: bool = (
        False  # whether only a run can tell that its rows and its results have the right lengths
    )
    results: int = 0  # how many of a reduction's outputs are its results. The rest are its total.
    reach: tuple[tuple[int, int], ...] = ()  # a stencil's least and greatest offset along each axis
