"""What an operation asks of its kernel in one call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gompute_py.device.backend import FIRST_ROUND, Grid
from gompute_py.device.parameters import Leaf
from gompute_py.device.views import View
from gompute_py.plan.values import Composite, Int


@dataclass(slots=True)
class Job(Composite):
    """A kernel's run over inputs that broadcast to one shape, and that are cast to its dtypes.

    What it writes overlaps what it reads exactly or not at all. The kernel runs once for each of the
    `passes`, which differ only in their numbers.
    """

    shape: tuple[Int, ...]
    inputs: Sequence[View]
    outputs: Sequence[View]  # a map's, which have the job's shape
    passes: Sequence[Sequence[Leaf]]
    block_size: int
    cached: Int = True  # whether the outputs are cleared or read just ahead of each write, and so are cached
    grid: Grid | None = None  # a raw kernel's
    # A reduction has a result for each accumulator. That is 0-d, or else has room for the lanes of a span.
    results: Sequence[View] = ()
    entry: int = FIRST_ROUND
    indices: range | None = None  # the elements that a reduction takes, if it does not take them all
    fresh: bool = False  # whether the outputs are new arrays, which nobody sees after a fault
    report: Any = None  # what takes the error words of a kernel that has notices, as `Work.report` does
    # A kernel that takes rows has arrays of their own shapes, and `shape` is that of the outer axes.
    # This adds its launches, given the job with its arrays on the device.
    launch_rows: Callable[["Job"], None] | None = None

    @property
    def size(self) -> Int:
        return math.prod(self.shape) if self.indices is None else len(self.indices)

    def aligned(self) -> "Job":
        """Return the job with its inputs broadcast, and a map's axes in the order of its output's memory."""
        if self.launch_rows:
            return self
        order = self.outputs[0].outermost_first() if self.outputs else range(len(self.shape))
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in order),
            inputs=[view.broadcast_to(self.shape).transpose(order) for view in self.inputs],
            outputs=[view.transpose(order) for view in self.outputs],
        )
