"""The entry point of a kernel that takes rows. Each thread has a row, or else a block's threads share one.

A block that shares a row runs the kernel's own code in all its threads, with the same values in each. Only
the sweeps are dealt out. So every thread reaches every barrier.
"""

from collections.abc import Sequence

from llvmlite import ir

from gompute_py.codegen.emit import INT64, Code, IRValue, Word, memory_type
from gompute_py.codegen.fold_tree import Parts
from gompute_py.codegen.gpu.arguments import EntryPoint, declare_shared
from gompute_py.codegen.gpu.dialect import GLOBAL_MEMORY, Dialect
from gompute_py.codegen.gpu.loops import counted_loop
from gompute_py.codegen.gpu.operands import Operands
from gompute_py.codegen.operations import call_body
from gompute_py.codegen.row_body import Compile, RowBody, Sweeper
from gompute_py.codegen.scalar_body import filled
from gompute_py.core.dtypes import part_types
from gompute_py.core.rows import Way
from gompute_py.core.tree import LANES, RADIX
from gompute_py.ir.layout import SHARING_THREADS
from gompute_py.ir.program import Block, Node, Op, Program


def emit_rows(kernel: EntryPoint, program: Program, compile: Compile) -> None:
    code, rows, operands = kernel.code, kernel.interface.rows, Operands(kernel)
    assert rows
    way, workers, *pitches = map(kernel.word, range(kernel.convention.patterns + 1, kernel.convention.words))

    def take_rows(body: RowBody, worker: Word, waits: bool) -> None:
        function = filled(body, program, kernel.dialect.device_scope)
        offsets = [0] * (len(kernel.arrays) - len(pitches)) + [worker * pitch for pitch in pitches]
        with (
            code.when(worker < workers),
            counted_loop(code, kernel.begin + worker, kernel.end, workers) as index,
        ):
            if waits:
                kernel.dialect.start_iteration(code)
            pairs = zip(operands.addresses(index), offsets, strict=True)
            call_body(
                code, function, kernel.params, kernel.error, [(x.address() + at).value for x, at in pairs]
            )

    with code.when(way.differs(Way.ALONG.value)):
        alone = RowBody(code.module, program, compile, GLOBAL_MEMORY)
        take_rows(alone, kernel.block * kernel.block_size + kernel.thread, waits=False)
    if rows.can_share:
        with code.when(way.equals(Way.ALONG.value)):
            take_rows(_SharedBody(code.module, program, compile, kernel.dialect), kernel.block, waits=True)


class _SharedBody(RowBody):
    def __init__(self, module: ir.Module, program: Program, compile: Compile, dialect: Dialect) -> None:
        super().__init__(module, program, compile, GLOBAL_MEMORY)
        self.dialect = dialect
        self.code.function.attributes.add("convergent")
        self.thread, _, self.threads, _ = (x.cast("zext", INT64) for x in dialect.geometry(self.code, "x"))
        if size := max(sweep.total_bytes for sweep in program.sweeps):
            self.shared = declare_shared(self.code, size * SHARING_THREADS)

    def enter(self, block: Block) -> None:
        if block in self.program.graph.loops:
            self.dialect.start_iteration(self.code)

    def make_sweeper(self, node: Node, args: Sequence[IRValue]) -> Sweeper:
        return _SharedSweeper(self, node, args, self.compile, self.program)

    def compute(self, node: Node, args: Sequence[IRValue]) -> IRValue:
        if node.op is not Op.STORE:
            return super().compute(node, args)
        self.dialect.barrier(self.code)
        with self.code.when(self.thread.equals(0)):
            super().compute(node, args)
        return self.dialect.barrier(self.code)


class _SharedSweeper(Sweeper):
    body: _SharedBody

    def _wait(self) -> None:
        self.body.dialect.barrier(self.code)

    def run(self) -> None:
        self._wait()
        with counted_loop(self.code, self.body.thread, self.length, self.body.threads) as at:
            self.store_item(at)
        self._wait()

    def fold(self, combine: Code) -> Parts:
        """Fold the eight subtrees of each of the tree's lanes, then each lane, and then the lanes."""
        code, length, thread, threads = self.code, self.length, self.body.thread, self.body.threads
        span = code.variable(LANES)  # the items under one subtree of every lane
        with code.loop() as loop:
            loop.leave_if(span.get() * RADIX >= length)
            span.set(span.get() * RADIX)
        size = span.get()

        self._wait()
        with counted_loop(code, thread, SHARING_THREADS, threads) as unit:
            first = unit // LANES * size
            with code.when((start := first + unit % LANES) < length):
                self._keep(
                    unit, self.folder(combine, (first + size).min(length)).fold_all(start, LANES, self.item)
                )
        self._wait()
        with counted_loop(code, thread, length.min(LANES), threads) as lane:
            subtrees = sum(
                ((lane + size * k < length).cast("zext", INT64) for k in range(1, RADIX)), code.word(1)
            )
            self._keep(lane, self.folder(combine, subtrees * LANES).fold(lane, LANES, 1, self._kept))
        self._wait()
        return self.folder(combine, length.min(LANES)).fold(code.word(0), 1, 2, self._kept)

    def _places(self, unit: Word) -> list[tuple[Word, int, ir.Type]]:
        """Return the address, the size and the type of each part of a unit's total, in shared memory."""
        places, offset = [], 0
        for part in part_types(self.sweep.body.interface.outputs):
            places.append(
                (self.body.shared + (unit * part.itemsize + offset), part.itemsize, memory_type(part))
            )
            offset += SHARING_THREADS * part.itemsize
        return places

    def _keep(self, unit: Word, total: Parts) -> None:
        for (address, size, _), value in zip(self._places(unit), total, strict=True):
            address.store(self.code.word(value), size)

    def _kept(self, unit: Word) -> Parts:
        return [address.load(kind, size).value for address, size, kind in self._places(unit)]
