"""Recipes, which say what a spec does with its function's results. A map only stores them, and has none."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from gompute_py.core.dtypes import F32, F64, TIME_KINDS, U8, Array, DType, ScalarType, is_half, kind_rank
from gompute_py.core.tags import tagged

_SKIPPING: dict[np.ufunc, np.ufunc] = {np.minimum: np.fmin, np.maximum: np.fmax}


@tagged("Fold", "combine", "identity")
@dataclass(frozen=True, eq=False)
class Fold:
    """Combine the results with a function of two accumulators."""

    combine: Any
    identity: Any


@tagged("UfuncFold", "ufunc")
@dataclass(frozen=True)
class UfuncFold:
    """Combine the results as `ufunc.reduce` does, each output on its own."""

    ufunc: np.ufunc
    skipna: bool = False

    def result_type(self, element: DType) -> DType:
        dtype: DType = self.ufunc.reduce(np.zeros(1, element)).dtype
        return dtype

    def accumulator_type(self, element: DType) -> DType:
        return F32 if is_half(element) and self.ufunc in (np.add, np.multiply) else self.result_type(element)

    @property
    def combiner(self) -> np.ufunc:
        """The ufunc that combines two accumulators. A NaN that it cannot skip becomes its identity first."""
        return _SKIPPING.get(self.ufunc, self.ufunc) if self.skipna else self.ufunc


@tagged("Statistic", "name", "skipna", "ddof")
@dataclass(frozen=True)
class Statistic:
    """Give NumPy's function of this name for each output on its own. `mathlib.statistics` has the code."""

    name: str
    skipna: bool = False
    ddof: float = 0

    @property
    def is_position(self) -> bool:
        """Whether the result is an element's position, which is then one more input of the kernel."""
        return self.name.startswith("arg")

    def working_type(self, element: DType) -> DType:
        if element.kind in "biu":
            return element if self.is_position else F64
        return F32 if is_half(element) else element

    def result_type(self, element: DType) -> DType:
        if element.kind in TIME_KINDS and self.name in ("var", "std"):
            raise TypeError("a time has no square")
        dtype: DType = getattr(np, self.name)(np.zeros(1, element)).dtype
        return dtype


Accumulation: TypeAlias = Fold | UfuncFold | Statistic

# The words in the form of a signature.
WHERE = "where"  # The last input is a mask. After a map's mask come the values that its outputs held.
FOLD = "fold"  # The kernel folds each row from the left, with the function of a map of two inputs.
AXIS = "axis"  # The kernel reduces one row for each result.
AGAIN = "again"  # The kernel takes rows of accumulators.
UPDATE = "update"  # The last inputs of a row kernel are what its outputs held. Any dtypes of theirs follow.
EDGE = "edge"  # A stencil's offsets may lead out of its arrays.


class ScanStart(IntEnum):
    """What a scan's launch puts in front of its rows."""

    NOTHING = 0
    IDENTITY = 1
    SEED = 2  # a total for each row, which is an input


@tagged("Scan", "fold")
@dataclass(frozen=True, eq=False)
class Scan:
    """Give the running totals of the results."""

    fold: Fold | UfuncFold

    @property
    def combine(self) -> Any:
        return getattr(self.fold, "combine", None)


@tagged("Cores", "inputs", "outputs", "loops", "boxed")
@dataclass(frozen=True)
class Cores:
    """The function takes and gives rows. Each operand has its core axes, each a name or a fixed size."""

    inputs: tuple[tuple[str | int, ...], ...]
    outputs: tuple[tuple[str | int, ...], ...]
    # A function from numba's `guvectorize` takes its outputs as arguments. These are its operands' dtypes,
    # and the inputs with no core axis that it takes as arrays of one item.
    loops: tuple[tuple[DType, ...], ...] | None = None
    boxed: tuple[int, ...] = ()

    @property
    def names(self) -> list[str]:
        """The axes whose sizes come with a call. Those sizes are the words of its launch, in this order."""
        return list(dict.fromkeys(n for core in self.inputs + self.outputs for n in core if type(n) is str))

    def loop_for(self, types: Sequence[ScalarType]) -> tuple[DType, ...] | None:
        """Return the first of the `loops` that takes inputs of these types, as NumPy chooses one."""

        def takes(dtype: DType, kind: ScalarType) -> bool:
            return kind_rank(kind.dtype) <= kind_rank(dtype) if kind.weak else np.can_cast(kind.dtype, dtype)

        return next((loop for loop in self.loops or () if all(map(takes, loop, types))), None)


@tagged("Stencil", "mode", "cval")
@dataclass(frozen=True)
class Stencil:
    """The function indexes its inputs by offsets from the element. `mode` says what lies past an edge."""

    mode: str
    cval: Any


@tagged("Count", "bins", "skip")
@dataclass(frozen=True)
class Count:
    """Count the results in bins. The bins are passed as one more table, after the parameters."""

    bins: int
    skip: bool
    range: tuple[float, float] | None = None  # a histogram's, whose results are values and not bins' numbers


def histogram_edges(dtype: DType, bins: int, limits: tuple[Any, Any]) -> Array:
    """Return the edges of NumPy's bins for values of a dtype. Raise ValueError if some would be equal."""
    with np.errstate(all="ignore"):
        return np.histogram_bin_edges(np.empty(0, U8 if dtype.kind == "b" else dtype), bins, limits)


@tagged("Effects")
@dataclass(frozen=True)
class Effects:
    """The function has no result. It writes to tables."""


@tagged("Raw", "positional")
@dataclass(frozen=True)
class Raw:
    """The function is one thread of a grid. Its first parameters go by position, and may be written to."""

    positional: int


Recipe: TypeAlias = Accumulation | Scan | Cores | Stencil | Count | Effects | Raw | None


@tagged("unchanged")
def unchanged(x: Any) -> Any:
    """Return the argument. This is the function of a spec that was given none, such as `g.sum()`."""
    return x


@tagged("as_tuple")
def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return a tuple as it is, and any other value in a tuple of one. Kernels call this too."""
    return value if isinstance(value, tuple) else (value,)
