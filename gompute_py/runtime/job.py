"""One run of a kernel, and the fewest axes that describe its arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gompute_py.core.dtypes import Array


@dataclass(frozen=True, slots=True)
class Job:
    """Arrays of one shape, not empty, in the kernel's dtypes. They overlap exactly or not at all."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    params: bytes
    block_size: int
    fresh: bool  # the outputs were allocated for this run

    @property
    def operands(self) -> list[Array]:
        return [*self.inputs, *self.outputs]

    @property
    def size(self) -> int:
        return self.outputs[0].size


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def layout_of(shape: Sequence[int], strides: Sequence[Sequence[int]], itemsizes: Sequence[int]) -> list[int]:
    """The words that `core.layout` describes. Axes that every operand walks as one become one."""
    axes: list[list[int]] = []
    for extent, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if extent == 1:
            continue
        if axes and all(step == axes[-1][0] * inner for step, inner in zip(steps, axes[-1][1:], strict=True)):
            axes[-1][0] *= extent
        else:
            axes.append([extent, *steps])
    axes = axes or [[math.prod(shape), *itemsizes]]
    return [len(axes), *(word for axis in axes for word in axis)]
