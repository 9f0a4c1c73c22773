"""One round of a reduction, in which each block folds whole spans to their lanes.

The host chooses the size of a span, so one round can leave few enough lanes for a single block to finish.
A block takes its span a chunk at a time, in three steps with a barrier between each two:

1. Each thread folds the eight rows of a tile, for as many lanes as one wide load holds.
2. Each thread folds eight tiles' results, for one lane.
3. Each thread folds eight of those, and carries the result up the levels of the tree above the chunk.

Every step deals its items out among however many threads there are. The order is that of `core.tree`.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import TypeAlias

from llvmlite import ir

from gompute_py.codegen.emit import Code, IRValue, Operand, Word, memory_type
from gompute_py.codegen.fold_tree import Parts, emit_finish, load_element, store_element
from gompute_py.codegen.gpu.arguments import EntryPoint, declare_shared
from gompute_py.codegen.gpu.convention import ACCESS_BYTES, CHUNK_DEPTH, TILE_DEPTH, WORKSPACE_ROWS
from gompute_py.codegen.gpu.dialect import GLOBAL_MEMORY
from gompute_py.codegen.gpu.groups import (
    MAX_UNROLLED_OPERATIONS,
    element_of,
    groups_of,
    map_groups,
    unset_groups,
)
from gompute_py.codegen.gpu.loops import carried_loop, counted_loop
from gompute_py.codegen.gpu.operands import Operands, any_of
from gompute_py.codegen.operations import call_body
from gompute_py.core.dtypes import part_types
from gompute_py.core.tree import LANES, RADIX, span
from gompute_py.ir.program import Interface

_Load: TypeAlias = Callable[[Word], Parts]

_TILE, _CHUNK = span(TILE_DEPTH), span(CHUNK_DEPTH)
_MAX_UNROLLED_BYTES = 2 * ACCESS_BYTES  # of one row. All the rows of a tile are in registers at once.


class Round:
    """Emits a round. `operations` counts all of those in `element` and `combine`, even the rare ones."""

    def __init__(
        self, kernel: EntryPoint, element: Code, combine: Code, operations: int, is_later: bool
    ) -> None:
        self._kernel, self._code, self._combine, self._operations = kernel, kernel.code, combine, operations
        self._inputs, self._dtypes = kernel.interface.inputs, kernel.interface.outputs
        self._lanes = kernel.convention.lanes
        self._element = partial(call_body, kernel.code, element, kernel.params, kernel.error)
        self._operands, self._is_later = Operands(kernel, is_later), is_later
        self._span, self._finishes, workspace = (
            kernel.word(kernel.convention.patterns + 1 + k) for k in range(3)
        )
        self._tiles, self._eighths, self._levels, self._last = self._divide_workspace(workspace)

    def _divide_workspace(self, address: Word) -> list[list[Word]]:
        """Return the parts of the block's workspace. Each has an array for each item of an accumulator."""
        kernel, size = self._kernel, self._kernel.convention.workspace_bytes
        if kernel.convention.has_shared_workspace:
            start = declare_shared(self._code, size)
        else:
            start = address.cast("inttoptr", ir.PointerType(addrspace=GLOBAL_MEMORY)) + kernel.block * size
        sizes = (rows * LANES * dtype.itemsize for rows in WORKSPACE_ROWS for dtype in self._dtypes)
        offsets = accumulate(sizes, initial=0)
        return [[start + next(offsets) for _ in self._dtypes] for _ in WORKSPACE_ROWS]

    def emit(self, finish: tuple[Code, Interface] | None = None) -> None:
        """Emit the kernel. With a `finish`, a launch of one span may ask for the result in place of lanes."""
        kernel, code = self._kernel, self._code
        outputs, finishes = kernel.arrays[len(self._inputs) :], self._finishes.differs(0)

        def deliver(number: Word, lane: Word, total: Parts) -> None:
            store = partial(store_element, outputs, self._dtypes, number * LANES + lane, total)
            if finish is None:
                return store()
            with code.when(~finishes):
                store()
            return store_element(self._last, self._dtypes, lane, total)

        shift = code.call("llvm.ctpop.i64", self._span - 1).value
        first, last = (code.word(code.b.lshr(at.value, shift)) for at in (kernel.begin, kernel.end - 1))
        with counted_loop(code, first + kernel.block, last + 1, kernel.blocks) as number:
            kernel.dialect.start_iteration(code)
            start = number * self._span
            size = self._span.min(kernel.end - start)
            with counted_loop(code, 0, size, _CHUNK) as done:
                kernel.dialect.start_iteration(code)
                self._fold_chunk(start + done, done // _CHUNK, size - done, partial(deliver, number))
        if finish is not None:
            kernel.dialect.barrier(code)
            with code.when(finishes & kernel.thread.equals(0)):
                bodies, arrays = (self._combine, finish[0]), [*self._last, *outputs]
                emit_finish(code, bodies, finish[1], arrays, kernel.end.min(LANES), kernel.error)

    def _fold_chunk(
        self, start: Word, number: Word, left: Word, deliver: Callable[[Word, Parts], None]
    ) -> None:
        """Fold a span's chunk of this number, from whose start the span has `left` elements.

        Two barriers are enough, because each array is written again only after the barrier that follows its
        reads, and a lane's levels belong to one thread.
        """
        kernel, code, operands, dtypes = self._kernel, self._code, self._operands, self._dtypes

        def element(at: Word) -> Parts:
            return operands.map_element(start + at, self._element)

        def carry(lane: Word, total: Parts) -> None:
            is_last = lane + _CHUNK >= left
            total = self._carry(lane, total, number, is_last)
            with code.when(is_last):
                deliver(lane, total)

        count = left.min(_CHUNK)
        done = self._fold_wide_tiles(start, count // _TILE) if kernel.convention.is_grouped else code.word(0)
        count = self._fold_tiles(done, count, element, partial(store_element, self._tiles, dtypes))
        kernel.dialect.barrier(code)
        tile_total, store = partial(load_element, self._tiles, dtypes), partial(store_element, self._eighths)
        count = self._fold_tiles(code.word(0), count, tile_total, partial(store, dtypes))
        kernel.dialect.barrier(code)
        self._fold_tiles(code.word(0), count, partial(load_element, self._eighths, dtypes), carry)

    def _fold_tiles(
        self, first: Word, count: Word, load: _Load, store: Callable[[Word, Parts], None]
    ) -> Word:
        """Fold `count` values from this tile on, with one lane to a thread. Return how many are left."""
        kernel, code = self._kernel, self._code
        left = count // _TILE * LANES + (count % _TILE).min(LANES)
        unset = [ir.Constant(memory_type(part), None) for part in part_types(self._dtypes)]
        with counted_loop(code, first * LANES + kernel.thread, left, kernel.block_size) as lane:
            start = _start_of(lane)
            rows = ((count - start + (LANES - 1)) // LANES).min(RADIX)
            store(lane, self._fold_rows(start, rows, load, self._combined, unset))
        return left

    def _fold_rows(
        self, start: Word, rows: Operand, load: _Load, combine: Callable[[Parts], Parts], unset: Parts
    ) -> Parts:
        """Fold what `load` gives for each row of a tile, which is single values or groups."""

        def add(row: Word, total: Parts) -> Parts:
            value = load(start + row * LANES)
            return self._code.either(row.differs(0), partial(combine, [*total, *value]), value)

        return carried_loop(self._code, 0, rows, add, unset)

    def _carry(self, lane: Word, total: Parts, chunk: Word, is_last: Word) -> Parts:
        """Add a chunk's total to its level, and each group that this completes to the level above.

        The last chunk completes them all, and then the result is the span's total.
        """
        code, before, firsts = self._code, self._code.b.block, [lane.value, chunk.value, *total]
        with code.loop() as loop:
            carried = [code.b.phi(value.type) for value in firsts]
            place, number, value = code.word(carried[0]), code.word(carried[1]), carried[2:]
            total = code.either(
                (number % RADIX).differs(0),
                lambda: self._combined([*load_element(self._levels, self._dtypes, place), *value]),
                value,
            )
            store_element(self._levels, self._dtypes, place, total)
            loop.leave_if(is_last.pick(number < RADIX, (number % RADIX).differs(RADIX - 1)))
            nexts = [(place + LANES).value, (number // RADIX).value, *total]
            for phi, first, following in zip(carried, firsts, nexts, strict=True):
                phi.add_incoming(first, before)
                phi.add_incoming(following, code.b.block)
        return total

    def _combined(self, pair: Parts) -> Parts:
        return call_body(self._code, self._combine, None, self._kernel.error, pair)

    # Wide loads.

    def _fold_wide_tiles(self, start: Word, whole: Word) -> Word:
        """Fold a chunk's whole tiles if any input is wide, and return how many that was."""
        operands, row_bytes = self._operands, self._lanes * sum(d.itemsize for d in self._inputs)
        is_short = RADIX * self._lanes * self._operations <= MAX_UNROLLED_OPERATIONS
        unrolls = is_short and row_bytes <= _MAX_UNROLLED_BYTES
        flat = operands.are_flat().pick(whole, 0) if unrolls or self._is_later else self._code.word(0)
        if unrolls:
            self._for_groups(start, flat, self._fold_unrolled)
        elif self._is_later:
            self._for_groups(start, flat, partial(self._fold_rolled, operands.load_flat_groups))
        if self._is_later:
            return flat
        wide = operands.find_wide(self._kernel.begin)
        tiles = any_of(wide).pick(whole, 0)
        self._for_groups(start, tiles - flat, partial(self._fold_rolled, partial(operands.load_groups, wide)))
        return tiles

    def _for_groups(self, start: Word, tiles: Word, fold: Callable[[Word], list[IRValue]]) -> None:
        kernel, code, lanes = self._kernel, self._code, self._lanes
        with counted_loop(code, kernel.thread * lanes, tiles * LANES, kernel.block_size * lanes) as lane:
            totals = fold(start + _start_of(lane))
            for array, dtype, total in zip(self._tiles, self._dtypes, totals, strict=True):
                alignment = min(ACCESS_BYTES, lanes * dtype.itemsize)
                (array + lane * dtype.itemsize).store(code.word(total), alignment)

    def _fold_unrolled(self, start: Word) -> list[IRValue]:
        """Every load comes before the first use, so that all are in flight together."""
        rows = [self._operands.load_flat_groups(start + row * LANES) for row in range(RADIX)]

        def fold_lane(lane: int) -> Parts:
            values = (self._element(element_of(self._code, row, self._lanes, lane)) for row in rows)
            return reduce(lambda total, value: self._combined([*total, *value]), values)

        return groups_of(self._code, [fold_lane(lane) for lane in range(self._lanes)], self._dtypes)

    def _fold_rolled(self, load: _Load, start: Word) -> list[IRValue]:
        def in_each_lane(function: Callable[[Parts], Parts], groups: list[IRValue]) -> list[IRValue]:
            return map_groups(self._code, function, self._operations, self._lanes, groups, self._dtypes)

        combine, unset = partial(in_each_lane, self._combined), unset_groups(self._dtypes, self._lanes)
        return self._fold_rows(start, RADIX, lambda at: in_each_lane(self._element, load(at)), combine, unset)


def _start_of(lane: Word) -> Word:
    """Return the position of a lane's first value, given its number among the lanes of all the tiles."""
    return lane // LANES * _TILE + lane % LANES
