"""Loads CPU code and runs it on the pool."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from gompute_cpu import resources
from gompute_cpu.native import thread_pool
from gompute_cpu.pool import CHUNK_MULTIPLE
from gompute_cpu.records import KERNEL, ROUTE, TASK
from gompute_cpu.rows import choose_way, sharing
from gompute_cpu.walks import Route, Source, Walk
from gompute_py.artifacts.artifact import Artifact, entries_of
from gompute_py.core import tree
from gompute_py.core.dtypes import I64, Array
from gompute_py.core.rows import Way
from gompute_py.device.backend import FINISH, FIRST_ROUND, Device, Launch, LoadedKernel, RowWork
from gompute_py.device.parameters import Role
from gompute_py.device.views import View
from gompute_py.ir.layout import LINE, ROW_SHARES, SCRATCH_SUFFIX, cpu_fold_depth, row_lanes
from gompute_py.ir.program import Interface
from gompute_py.plan.linking import Library
from gompute_py.plan.trace import ErrorHandler, Field, Trace
from gompute_py.plan.values import Int, all_of, minimum

# Work is counted in bytes that pass through a vector unit or the cache, some 150 a nanosecond.
_WORK_PER_GRAIN = 256 << 10  # less is over before a spinning worker has joined in
_WORK_UNDER_GIL = 64 << 10  # less is over sooner than a contended GIL comes back
_BURST = 16  # chunks, which is some tens of microseconds
# A raw kernel's operations that take a microsecond or two. Many of them only check an index, once a vector.
_RAW_OPERATIONS_PER_GRAIN = 1 << 19
# A raw kernel's loop may hide any amount of work, as one that strides over a whole array does.
_RAW_WITH_LOOPS = {"multiple": 1, "grain": 1, "chunk": 128, "burst": 64}
_SEGMENT_DEPTH = 4  # the most spans that a reduction takes at once, which bounds its partial results
_TUNE_FROM = 1 << 17  # elements, which take far longer than to look up their route
_SPARE_COUNTS_BYTES = 32 << 20
_NO_ELEMENTS = np.zeros(1, np.complex128)  # an empty table's element 0, where reads out of bounds go
_LINKED: WeakKeyDictionary[Artifact, Library] = WeakKeyDictionary()  # The handles of a kernel share its code.


def work_per_element(interface: Interface) -> int:
    moved = sum(dtype.itemsize for dtype in interface.operands)
    return max(1, moved + interface.operations * min(interface.widest, 8) // 4)


def thread_grain(interface: Interface) -> int:
    """Return the fewest elements that are worth a worker that is awake."""
    return max(CHUNK_MULTIPLE // 2, _WORK_PER_GRAIN // work_per_element(interface))


class CpuKernel(LoadedKernel):
    """The pool's elements are an array's, or for a raw kernel the threads of its grid."""

    def __init__(self, device: Device, artifact: Artifact, threads: int) -> None:
        super().__init__(device, artifact)
        self.can_fail |= self.interface.cooperates  # Its threads may wait at different places.
        self.segment_depth = self.fold_depth(FIRST_ROUND) + _SEGMENT_DEPTH
        self._pool, self._threads = thread_pool(), 1 if self.interface.contended else threads
        self._library = _LINKED[artifact] = _LINKED.get(artifact) or Library(artifact.code)
        self._memory = Trace()
        describe = _describe_raw if self.interface.raw else self._describe
        self.entry_points = [self._library[entry.symbol] for entry in entries_of(artifact)]
        self._sharing = [
            {"entry": entry, **describe(interface)}
            for entry, interface in zip(self.entry_points, self.interfaces, strict=True)
        ]
        self._records = [self._memory.pack(KERNEL.pack(**fields)) for fields in self._sharing]
        self._walks: dict[tuple[int, tuple[Source, ...]], Walk] = {}

    def _describe(self, interface: Interface) -> dict[str, int]:
        """Return how the pool should share out an entry point's elements."""
        folds, grain = len(self.interfaces) > 1, thread_grain(interface)
        multiple = LINE if interface.has_loops else CHUNK_MULTIPLE
        multiple = tree.span(cpu_fold_depth(interface)) if folds else multiple
        # Signals are checked between chunks, and a loop may take far longer than its estimate.
        chunk = grain if interface.has_loops else 2 * grain
        return {
            "multiple": multiple,
            "first_output": len(interface.inputs),
            "output_size": interface.outputs[0].itemsize if interface.outputs and not folds else 0,
            "chunk": -(-chunk // multiple) * multiple,
            "burst": 1 if interface.has_loops else _BURST,
            "has_loops": interface.has_loops,
            "grain": grain,
            "lead": grain // 3,
            "keep_gil": 0 if interface.has_loops else _WORK_UNDER_GIL // work_per_element(interface),
        }

    def fold_depth(self, entry: int) -> int:
        return cpu_fold_depth(self.interfaces[entry])

    def rows_to_fill(self, way: Way) -> int:
        if way is Way.APART and self._threads == 1:  # A scan in blocks reads its rows twice.
            return 1
        return self._threads * max(2, row_lanes(self.interface).get(way, 2))

    def arrange_rows(self, work: RowWork) -> tuple[Way, Int]:
        way, each = choose_way(self.interface, work)
        return way, each * self._threads

    def launch(self, trace: Trace, launch: Launch, error_word: Int, on_fault: ErrorHandler) -> None:
        size, roles = launch.end - launch.begin, {leaf.role: leaf.table for leaf in launch.leaves}
        in_order = launch.entry == FINISH or (Role.WRITE in roles and not launch.grid)
        threads: Int = 1 if in_order else self._threads
        block, others = self._pack(launch), list[Field]()
        if (counts := roles.get(Role.COUNT)) and threads > 1:
            # Atomic adds would queue for the same few cache lines, so each thread counts in a row of its own.
            threads = minimum(1 + minimum(size, _SPARE_COUNTS_BYTES) // counts.nbytes, threads)
            spare = View.of_array(trace.new_array((threads - 1, counts.size), I64))
            trace.when(threads > 1, lambda: trace.add_step(np.ndarray.fill, spare.source, 0))
            for k in range(self._threads - 1):
                row = View.dense(spare.address + k * counts.nbytes, counts.shape, I64)
                others += self._pack(
                    replace(launch, leaves=[*launch.leaves[:-1], replace(launch.leaves[-1], table=row)])
                )

        layout = self._grid_layout(trace, *launch.grid) if launch.grid else launch.layout
        if rows := launch.rows:
            layout = [rows.way.value, rows.workers // self._threads, *rows.pitches, *layout]
        data = trace.pack((8, word) for word in (*launch.addresses, *layout))
        params, stream = trace.pack(block + others), self._streams(launch)

        def add_task(record: Int, layout: Int, scale: int = 1) -> None:
            task = TASK.pack(
                kernel=record,
                begin=launch.begin * scale,
                end=launch.end * scale,
                threads=threads,
                data=data,
                layout=layout,
                params=params,
                params_step=sum(size for size, _ in block) if others else 0,
                stream=stream,
            )
            on_error = on_fault if self.can_fail else None
            trace.add_c_step(
                self._pool.run_task, self._pool.address, trace.pack(task), on_error=on_error, keep_gil=True
            )

        words = data + 8 * len(launch.addresses)
        if rows:
            fields = sharing(self.interface, rows, work_per_element(self.interface), _WORK_PER_GRAIN)
            return add_task(trace.pack(KERNEL.pack(entry=self.entry_points[0], **fields)), words, ROW_SHARES)
        is_flat = self._is_flat(launch)
        trace.when(is_flat, lambda: add_task(self._records[launch.entry], words))
        trace.when(is_flat == 0, lambda: self._walk(trace, launch, words, threads, add_task))
        if counts and others:
            trace.when(threads > 1, lambda: trace.add_step(_add_rows, counts.array(), spare.source))
        return None

    def _streams(self, launch: Launch) -> Int:
        """Return whether the outputs should bypass the cache, because the operands would not stay in it."""
        most = resources.cache_bytes() * 3 // 4
        if launch.grid:
            return sum(leaf.table.nbytes for leaf in launch.leaves if leaf.table) >= most
        if launch.cached is True:
            return False
        read = sum(view.without_repeats().nbytes for view in launch.inputs if not view.is_index)
        written = (launch.end - launch.begin) * sum(dtype.itemsize for dtype in self.interface.outputs)
        return (launch.cached == 0) & (read + written >= most)

    def _is_flat(self, launch: Launch) -> Int:
        """Return whether the entry point can take the operands as they are."""
        if not launch.inputs and not (len(self.interfaces) == 1 and launch.addresses):
            return True
        interface, (rank, extent, *strides) = self.interfaces[launch.entry], launch.layout
        inputs = list(zip(launch.inputs, interface.inputs, strides, strict=False))
        if any(view.dtype != dtype for view, dtype, _ in inputs):
            return False
        flags = [
            view.is_index or (stride == dtype.itemsize) | (stride == 0) for view, dtype, stride in inputs
        ]
        outputs = zip(
            interface.outputs if len(self.interfaces) == 1 else (), strides[len(inputs) :], strict=False
        )
        flags += (stride == dtype.itemsize for dtype, stride in outputs)
        return (rank == 1) & (all_of(flags) | (extent == 1))

    def _walk(
        self, trace: Trace, launch: Launch, words: int, threads: Int, add_task: Callable[[Int, Int], None]
    ) -> None:
        """Add a task in which the walker gives the entry point its operands. `words` holds their layout."""
        sources = tuple(Source(view.dtype, view.is_index) for view in launch.inputs)
        if (walk := self._walks.get((launch.entry, sources))) is None:
            span = tree.span(self.fold_depth(launch.entry)) if len(self.interfaces) > 1 else 0
            walk = Walk(self.interfaces[launch.entry], sources, self._sharing[launch.entry], span)
            walk = self._walks.setdefault((launch.entry, sources), walk)

        def take(route: Route) -> None:
            fields = ROUTE.pack(
                walk=route.walk,
                layout=route.layout,
                scratch=trace.allocate(threads * route.scratch_step),
                scratch_step=route.scratch_step,
                room=route.room,
            )
            add_task(route.kernel, trace.pack(fields))

        size = launch.end - launch.begin
        trace.when(size < _TUNE_FROM, lambda: take(walk.plain(trace, words, size)))
        trace.when(size >= _TUNE_FROM, lambda: take(walk.tuned(trace, launch.layout)))

    def _grid_layout(self, trace: Trace, grid: Sequence[Int], block: Sequence[Int]) -> list[Int]:
        """Return a raw kernel's layout, with scratch memory for each seat if its threads work together."""
        if not self.interface.cooperates:
            return [*block, *grid]
        sizing = self._library[entries_of(self.artifact)[0].symbol + SCRATCH_SUFFIX]
        each = trace.call_c(self._pool.call_pair, sizing, block[0], block[1] * block[2])
        return [*block, *grid, trace.allocate(each * self._threads), each]

    def _pack(self, launch: Launch) -> list[Field]:
        return launch.pack(self.interfaces[launch.entry].slots, _NO_ELEMENTS.ctypes.data)


def _describe_raw(interface: Interface) -> dict[str, int]:
    if interface.has_loops:
        return _RAW_WITH_LOOPS
    grain = max(LINE, _RAW_OPERATIONS_PER_GRAIN // max(1, interface.operations))
    chunk = -(-2 * grain // LINE) * LINE
    return {"multiple": LINE, "grain": grain, "chunk": chunk, "burst": _BURST, "keep_gil": grain // 8}


def _add_rows(counts: Array, rows: Array) -> None:
    for row in rows:
        np.add(counts, row, out=counts)
