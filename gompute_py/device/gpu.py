"""Loads and launches kernels on a GPU. Vendors differ only in their `GpuDriver`."""

import math
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gompute_py.artifacts.artifact import Artifact, entries_of
from gompute_py.codegen.gpu.convention import (
    ACCESS_BYTES,
    CHUNK_DEPTH,
    MAX_DEPTH,
    RECIPROCAL_SCALE,
    REPEATED,
    TILE_DEPTH,
    Convention,
)
from gompute_py.core import tree
from gompute_py.core.errors import DriverError
from gompute_py.core.rows import Way
from gompute_py.device.backend import (
    FINISH,
    FIRST_ROUND,
    LATER_ROUND,
    Device,
    Grid,
    Launch,
    LoadedKernel,
    RowWork,
)
from gompute_py.device.context import Context, context_of
from gompute_py.device.driver import Command, GpuDriver
from gompute_py.device.pool import Buffer
from gompute_py.ir.layout import SHARING_THREADS, axis_words
from gompute_py.plan.trace import STREAM, ErrorHandler, Trace
from gompute_py.plan.values import Int, any_of, maximum, minimum, select

_RESIDENT_THREADS = 2048  # the most that a multiprocessor holds at once
_WAVES = 8  # A map has up to this many times those, which keeps the GPU busy until the end of the launch.
# A long reduction has from an eighth of this many spans to all of them. One that waits for its arithmetic and
# not for memory has eight times more, so that the multiprocessors get even shares.
_SPANS_PER_MULTIPROCESSOR, _COSTLY_OPERATIONS = 16, 50
_MAX_WORKSPACE_BYTES = 64 << 20
_SHARED_FROM = 2 * tree.LANES  # items in a row
_MAX_COUNTED = 1 << 31  # by one block, whose bins have 32 bits


def check_device_number(index: int, count: int, backend: str) -> None:
    if index >= count:
        raise ValueError(f"there is no {backend} device {index}. This machine has {count}, numbered from 0")


class _Modules:
    def __init__(self, driver: GpuDriver) -> None:
        self.loaded: list[Any] = []
        driver.when_dropped(self, self._unload, driver, self.loaded)

    @staticmethod
    def _unload(driver: GpuDriver, modules: list[Any]) -> None:
        with driver.relaxed():
            while modules:
                driver.unload_module(modules.pop())


def _release_dropped(context: Context, held: dict[str, Any]) -> None:
    held.clear()
    context.pool.unless_busy(lambda: context.pool.release(may_wait=False))


class GpuDevice(Device):
    def __init__(self, driver: GpuDriver) -> None:
        super().__init__(context_of(driver))
        self.arch, self.archs, self.description = driver.arch, driver.archs, driver.description
        self._driver, self._lock = driver, threading.RLock()
        # A launch in flight and a graph keep the code loaded, whatever becomes of the handle.
        self._held["code"] = self.context.pool.guard(_Modules(driver))
        self._finalize = weakref.finalize(self, _release_dropped, self.context, self._held)
        self._finalize.atexit = False  # the driver may have shut down by then

    def code(self) -> Buffer:
        code: Buffer | None = self._held.get("code")
        if code is None:
            raise ValueError("the kernel was closed by another thread")
        return code

    def load(self, artifact: Artifact) -> LoadedKernel:
        with self._driver.current(), self._driver.relaxed(), self._lock:
            modules = self.code().block.owner.loaded
            modules.append(self.context.pool.with_room(self._driver.load_module, artifact.code))
            kind = GpuKernel if Convention(entries_of(artifact)).is_current else _Format1Kernel
            kernel = kind(self, artifact, self._driver, modules[-1])
            if kernel.can_fail:
                self.error_flag(kernel.notices)  # now, so that no launch has to allocate
            return kernel

    def close(self) -> None:
        self._finalize.detach()
        with suppress(DriverError), self._driver.current(), self._lock:
            self._held.clear()
            self.context.pool.release()
        self._held.clear()


class GpuKernel(LoadedKernel):
    """A kernel of the current convention, whose reductions take at most two launches at any size."""

    segment_depth, finish_size = MAX_DEPTH + 1, tree.span(MAX_DEPTH)  # No input is too long for either.

    def __init__(self, device: Device, artifact: Artifact, driver: GpuDriver, module: Any) -> None:
        super().__init__(device, artifact)
        self._driver, entries = driver, entries_of(artifact)
        # The finish takes the arguments of a later round, which may have more outputs.
        self._conventions = [Convention(entries, min(number, LATER_ROUND)) for number in range(len(entries))]
        symbols = [entries[self._function_of(number)].symbol for number in range(len(entries))]
        self._functions = [driver.function(module, symbol) for symbol in symbols]
        self._block_limits = list(map(driver.max_block_size, self._functions))
        self.max_rank, self.max_block_size = self._conventions[0].max_rank, self._block_limits[0]

    def _function_of(self, entry: int) -> int:
        return FINISH if entry == LATER_ROUND else entry

    def fold_depth(self, entry: int) -> int:
        return CHUNK_DEPTH if entry == FIRST_ROUND else MAX_DEPTH

    def fold_span(self, entry: int, count: Int) -> Int:
        """Take the least span that leaves so few lanes that one block soon folds them."""
        is_costly = self.interface.has_loops or self.interface.operations > _COSTLY_OPERATIONS
        spans = self._driver.multiprocessors * _SPANS_PER_MULTIPROCESSOR * (tree.RADIX if is_costly else 1)
        least, span = _divide_up(count, spans), tree.span(self.fold_depth(entry))
        for depth in range(self.fold_depth(entry), MAX_DEPTH):
            span = select(least > tree.span(depth), tree.span(depth + 1), span)
        return span

    def fold_workspace(self, count: Int) -> Int:
        convention = self._conventions[0]
        if convention.has_shared_workspace:
            return 0
        return self._fold_blocks(count, tree.span(CHUNK_DEPTH)) * convention.workspace_bytes

    def rows_to_fill(self, way: Way) -> int:
        return self._driver.multiprocessors * (2 if way is Way.ALONG else _RESIDENT_THREADS // 4)

    def arrange_rows(self, work: RowWork) -> tuple[Way, Int]:
        """A block shares a long row if its threads then read neighbours, or if there are too few rows."""
        can_share = work.may_share and self.interface.rows and self.interface.rows.can_share
        is_better = (work.step <= ACCESS_BYTES) | (work.rows < self.rows_to_fill(Way.ACROSS))
        way = Way.ALONG if can_share and (work.length >= _SHARED_FROM) & is_better else Way.ACROSS
        most = (
            self._driver.multiprocessors
            * _RESIDENT_THREADS
            * _WAVES
            // (tree.LANES if way is Way.ALONG else 1)
        )
        if self.interface.rows and self.interface.rows.scratch:
            most = minimum(most, maximum(_MAX_WORKSPACE_BYTES // maximum(work.scratch_bytes, 1), 1))
        return way, minimum(work.rows, most)

    def launch(self, trace: Trace, launch: Launch, error_word: Int, on_fault: ErrorHandler) -> None:
        interface, driver = self.interfaces[launch.entry], self._driver
        count = len(self._conventions[launch.entry].interface.operands)
        if missing := count - len(launch.addresses):
            launch = replace(
                launch, addresses=[*launch.addresses, *[0] * missing], layout=[*launch.layout, *[0] * missing]
            )
        grid, block = self._check_grid(launch.grid) if launch.grid else self._choose_grid(launch)
        scalars = [launch.begin, launch.end, error_word, *launch.addresses]
        words = [*scalars, *self._words(launch)]
        # Only a kernel that can fail reads out of bounds, so the error word can stand for an empty table.
        start = trace.pack([*((8, word) for word in words), *launch.pack(interface.slots, error_word)])
        pointers = trace.pack((8, start + 8 * k) for k in (*range(len(scalars) + 1), len(words)))
        arguments = self._functions[launch.entry], *grid, *block, 0, STREAM, pointers, 0
        if not (address := driver.address_of(Command.LAUNCH)):
            return trace.add_step(partial(driver.do, Command.LAUNCH), *arguments)
        trace.add_c_step(address, *arguments, on_error=partial(_raise_launch_error, driver))

    def _words(self, launch: Launch) -> list[Int]:
        """Return the words that `codegen.gpu.convention` describes."""
        convention = self._conventions[launch.entry]
        layout = launch.layout[: convention.first_reciprocal]
        words = _padded(layout, convention.first_reciprocal)
        if not convention.is_current:
            return words
        width = axis_words(len(launch.addresses))
        axes = [layout[at : at + width] for at in range(1, len(layout), width)]
        words += _padded([RECIPROCAL_SCALE // axis[0] for axis in axes[:-1]], convention.max_rank - 1)
        words.append(_patterns(convention, layout[0], axes, launch.begin) if convention.is_grouped else 0)
        if convention.folds:
            span = self.fold_span(launch.entry, launch.end - launch.begin)
            words += [span, launch.entry == FINISH, launch.workspace]
        if rows := launch.rows:
            words += [rows.way.value, rows.workers, *rows.pitches]
        return words

    def _choose_grid(self, launch: Launch) -> Grid:
        """A kernel that needs many registers cannot run the largest blocks. No result depends on the grid."""
        convention, count = self._conventions[launch.entry], launch.end - launch.begin
        block = min(launch.block_size, self._block_limits[launch.entry])
        if (rows := launch.rows) and rows.way is Way.ALONG:
            useful = _divide_up(rows.length, tree.span(TILE_DEPTH)) * tree.LANES
            blocks, block = rows.workers, minimum(useful, min(block, SHARING_THREADS))
        elif rows:
            blocks = _divide_up(rows.workers, block := minimum(rows.workers, block))
        elif convention.folds:
            blocks, block = self._fold_grid(launch.entry, count, block)
        elif convention.has_shared_bins:
            blocks = self._histogram_blocks(count, block)
        else:
            blocks, block = self._striding_grid(_divide_up(count, convention.lanes), block)
        return (blocks, 1, 1), (block, 1, 1)

    def _striding_grid(self, threads: Int, block: Int) -> tuple[Int, Int]:
        block = select(threads > 1, block, 1)
        most = self._driver.multiprocessors * _RESIDENT_THREADS * _WAVES // block
        return minimum(_divide_up(threads, block), most), block

    def _fold_grid(self, entry: int, count: Int, block: int) -> tuple[Int, Int]:
        useful = _divide_up(count, tree.span(TILE_DEPTH)) * tree.LANES
        return self._fold_blocks(count, self.fold_span(entry, count)), minimum(useful, block)

    def _fold_blocks(self, count: Int, span: Int) -> Int:
        spans, convention = _divide_up(count, span), self._conventions[0]
        if convention.has_shared_workspace:
            return spans
        return minimum(spans, _MAX_WORKSPACE_BYTES // convention.workspace_bytes)

    def _histogram_blocks(self, count: Int, block: int) -> Int:
        """A block ends by adding its bins to the table, so it should count at least as many elements."""
        share = max(block * self._conventions[0].lanes, self.interface.bins)
        resident = self._driver.multiprocessors * _RESIDENT_THREADS // block
        return maximum(minimum(_divide_up(count, share), resident), _divide_up(count, _MAX_COUNTED))

    def _check_grid(self, given: Grid) -> Grid:
        """Check the limits of this GPU. The caller has checked those that every backend shares."""
        (grid, block), limit = given, self._driver.max_threads_along
        if math.prod(block) > self.max_block_size:
            raise ValueError(
                f"the block {block} has {math.prod(block)} threads, and this kernel can have "
                f"{self.max_block_size} on this GPU. Use a smaller block"
            )
        if any_of(a * b > limit for a, b in zip(grid, block, strict=True)):
            raise ValueError(
                f"the grid {grid} of blocks {block} has more than {limit} threads along one axis. "
                "Use a smaller grid, and loop in the kernel"
            )
        return given


class _Format1Kernel(GpuKernel):
    """Code from a bundle of format 1, in whose rounds each thread folds 64 elements of one lane."""

    segment_depth, finish_size = 7, tree.LANES

    def _function_of(self, entry: int) -> int:
        return entry

    def fold_depth(self, entry: int) -> int:
        return 2

    def fold_span(self, entry: int, count: Int) -> Int:
        return tree.span(self.fold_depth(entry))

    def fold_workspace(self, count: Int) -> Int:
        return 0

    def _fold_grid(self, entry: int, count: Int, block: int) -> tuple[Int, Int]:
        return self._striding_grid(
            1 if entry == FINISH else tree.lanes_left(count, self.fold_depth(entry)), block
        )


def _patterns(convention: Convention, rank: Int, axes: Sequence[Sequence[Int]], begin: Int) -> Int:
    """Return the bits that say whose groups are contiguous, and whose repeat one element."""
    (row, *steps), lanes, bits = axes[0], convention.lanes, 0
    stay_in_rows = len(axes) == 1 or (rank == 1) | (((row | begin) & (lanes - 1)) == 0)
    for k, dtype in enumerate(convention.elements):
        is_dense, dense_pitch, pitches = True, row * dtype.itemsize, 0
        for number, (extent, *strides) in enumerate(axes[1:], 1):
            is_junk = rank <= number
            is_dense = is_dense & (is_junk | (strides[k] == dense_pitch))
            dense_pitch = dense_pitch * select(is_junk, 1, extent)
            pitches = pitches | select(is_junk, 0, strides[k])
        rows_align = stay_in_rows & ((pitches & (lanes * dtype.itemsize - 1)) == 0)
        bits = bits | ((steps[k] == dtype.itemsize) & (is_dense | rows_align)) * 2**k
        if k < len(convention.interface.inputs):
            bits = bits | ((steps[k] == 0) & (stay_in_rows | (pitches == 0))) * 2 ** (REPEATED + k)
    return bits


def _padded(words: Sequence[Int], length: int) -> list[Int]:
    return [*words, *[0] * (length - len(words))]


def _divide_up(count: Int, size: Int) -> Int:
    return (count + (size - 1)) // size


def _raise_launch_error(driver: GpuDriver, status: int, *arguments: int) -> None:
    raise driver.error(Command.LAUNCH, status)
