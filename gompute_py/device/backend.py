"""What a backend's driver module provides.

A backend is a package with two modules. `compiler.build` turns a program into an artifact and needs no
driver. `driver.open_device` gives a `Device`, which loads and launches artifacts and needs no compiler.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from gompute_py.artifacts.artifact import Artifact, entries_of
from gompute_py.core import tree
from gompute_py.core.host import processor_family
from gompute_py.core.rows import Way
from gompute_py.core.slots import Slot
from gompute_py.core.targets import Backend, backend_module
from gompute_py.device.context import Context, ErrorFlag
from gompute_py.device.parameters import Leaf, pack
from gompute_py.device.pool import Buffer
from gompute_py.device.views import View
from gompute_py.ir.notices import Notice
from gompute_py.plan.trace import ErrorHandler, Field, Trace
from gompute_py.plan.values import Int

Dimensions: TypeAlias = tuple[Int, Int, Int]
Grid: TypeAlias = tuple[Dimensions, Dimensions]  # the blocks in a grid, and the threads in a block

FIRST_ROUND, LATER_ROUND, FINISH = range(
    3
)  # a reduction's entry points. Any other kernel has the first alone.


class RowWork(NamedTuple):
    """What a device needs to know of some rows, in order to choose how to run them."""

    rows: Int
    run: Int  # how many of them lie along the fastest outer axis
    length: Int  # the items in the largest of an operand's rows
    step: Int  # the bytes from one item of the main operand's row to the next
    is_dense: Int  # whether the rows of every operand lie side by side
    may_share: bool  # whether `Way.ALONG` would give the right results
    scratch_bytes: Int  # for one worker


@dataclass(slots=True)
class RowLaunch:
    """What a launch adds for a kernel that takes rows. `core.rows` describes those."""

    way: Way
    workers: Int  # the lanes, threads or blocks that may need scratch rows at once
    length: Int
    words: Sequence[Int]
    strides: Sequence[Sequence[Int]]  # of each operand's core axes
    pitches: Sequence[Int] = ()  # from one worker's scratch row to the next, for each


@dataclass(slots=True)
class Launch:
    """One run of an entry point, over the elements whose C-order indices are from `begin` up to `end`."""

    entry: int
    begin: Int
    end: Int
    addresses: Sequence[Int]  # of each input, and then of each output
    layout: Sequence[Int]  # as `ir.layout` describes
    leaves: Sequence[Leaf]
    block_size: int
    grid: Grid | None = None  # given only by the caller of a raw kernel
    cached: Int = True  # whether the outputs are probably in a CPU's cache
    workspace: Int = 0  # the address of the scratch memory that `fold_workspace` asked for
    inputs: Sequence[View] = ()  # They may be left out if they are arrays of the entry point's own dtypes.
    rows: RowLaunch | None = None

    def pack(self, slots: Sequence[Slot], spare: Int) -> list[Field]:
        """Return the fields of the parameter block, as `parameters.pack` does."""
        return pack(slots, self.leaves, spare, *((self.rows.words, self.rows.strides) if self.rows else ()))


class LoadedKernel(ABC):
    """A kernel that is ready to be launched on one device."""

    max_rank = 64  # of a launch's layout
    max_block_size = 0  # It stays 0 on a device that has no blocks.
    block_size = 0  # It stays 0 until the kernel has been tuned.
    segment_depth: int  # A reduction takes one span of this depth at a time, to bound its partial results.
    finish_size = tree.LANES  # the most values that a reduction's finish takes

    def __init__(self, device: "Device", artifact: Artifact) -> None:
        self.device, self.artifact = device, artifact
        self.interfaces = [entry.interface for entry in entries_of(artifact)]
        self.interface, self.result = self.interfaces[0], self.interfaces[-1]
        self.can_fail = any(interface.can_fail for interface in self.interfaces)
        self.notices = self.interface.notices

    @abstractmethod
    def fold_depth(self, entry: int) -> int:
        """Return the least depth of the spans that one round of a reduction folds to their lanes."""

    def fold_span(self, entry: int, count: Int) -> Int:
        """Return the size of the spans into which one round cuts this many elements."""
        return tree.span(self.fold_depth(entry))

    def fold_workspace(self, count: Int) -> Int:
        """Return the bytes of scratch memory that the launches of a reduction of this many elements share."""
        return 0

    @abstractmethod
    def rows_to_fill(self, way: Way) -> int:
        """Return how many rows keep the device busy. An operation cuts up fewer, if they are long."""

    @abstractmethod
    def arrange_rows(self, work: RowWork) -> tuple[Way, Int]:
        """Return the best way to run some rows, and the number of its workers."""

    @abstractmethod
    def launch(self, trace: Trace, launch: Launch, error_word: Int, on_fault: ErrorHandler) -> None:
        """Add a launch to the trace's steps.

        A GPU reports a fault in the error word. A device that runs the launch at once calls `on_fault`.
        """


class Device(ABC):
    """One handle's use of a device. It owns what it loads."""

    arch: str
    archs: tuple[str, ...]  # every arch whose code it can run, best first
    description: str
    in_order = False  # whether it runs a kernel that writes a table one element after another

    def __init__(self, context: Context) -> None:
        self.context = context
        self._held: dict[str, Any] = {}

    def code(self) -> Buffer | None:
        """Return what work in flight must hold, so that the kernels stay loaded."""
        return None

    def share_cores(self) -> None:  # noqa: B027
        """Take no more of the host than one thread, because other work keeps the other cores busy."""

    def error_flag(self, notices: tuple[Notice, ...]) -> ErrorFlag:
        """Return the flag for this handle's launches of the kernels that number these notices alike."""
        flags: dict[tuple[Notice, ...], ErrorFlag] = self._held.setdefault("flags", {})
        return flags.get(notices) or flags.setdefault(notices, ErrorFlag(self.context))

    def flags_in_use(self) -> list[ErrorFlag]:
        """Return the flags that a launch may have set."""
        return [flag for flag in list(self._held.get("flags", {}).values()) if flag.buffer.users]

    @abstractmethod
    def load(self, artifact: Artifact) -> LoadedKernel:
        """Load a kernel. Raise DriverError if the driver refuses the code."""

    def close(self) -> None:  # noqa: B027
        """Release everything, once the work in flight has ended."""


def open_device(backend: Backend, index: int) -> Device:
    """Raise BackendUnavailableError if there is no GPU, and BrokenBuildError or DriverError for a bad one."""
    processor_family()  # It refuses a platform on which we cannot run.
    device: Device = backend_module(backend, "driver").open_device(index)
    return device
