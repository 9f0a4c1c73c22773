"""The CPU entry points of a reduction. They take the same arguments as a map's, and flat runs too."""

from collections.abc import Callable, Sequence
from functools import reduce

from llvmlite import ir

from gompute_py.codegen.cpu.divergence import Divergence
from gompute_py.codegen.cpu.entry import entry_function
from gompute_py.codegen.cpu.polling import polled_body
from gompute_py.codegen.cpu.staging import Staging, as_stored, first_lanes, load_lanes, prefetch
from gompute_py.codegen.cpu.vector_body import vector_body
from gompute_py.codegen.emit import INT32, Code, IRType, Word, memory_type
from gompute_py.codegen.fold_tree import Folder, Parts, emit_finish
from gompute_py.codegen.operations import Body, block_type, call_body
from gompute_py.core import tree
from gompute_py.ir.layout import LINE, cpu_fold_depth
from gompute_py.ir.program import Entry, Node, Op, Program, Return

_BUFFER_BYTES = 32768  # to stay within the first-level cache
_MAX_UNROLLED_OPERATIONS = 12
_PREFETCH_BYTES = 4096  # far enough to keep memory busy while the loops around a row turn over


class LaneFolder(Folder):
    def combined(self, total: Parts, value: Parts, at: Word) -> Parts:
        """Combine two rows. In the last row, the lanes past the end keep their totals."""
        code, merged = self._code, super().combined(total, value, at)

        def masked() -> Parts:
            mask = first_lanes(self._stop - at, tree.LANES)
            return [code.b.select(mask, new, old) for new, old in zip(merged, total, strict=True)]

        return code.either(self._stop - at < tree.LANES, masked, merged)


def _sum_types(program: Program, combine: Program) -> list[IRType] | None:
    """Return a type for each sum that holds one lane of a chunk, or None unless all are integer sums.

    The order of additions cannot show in those.
    """
    results = combine.entry.exit.args
    for k, node in enumerate(results):
        sources = {arg.value[0] for arg in node.args if arg.op is Op.INPUT}
        if node.op is not Op.ADD or node.dtype.kind not in "iu" or sources != {k, k + len(results)}:
            return None
    if not isinstance(combine.entry.exit, Return) or len(results) != len(program.interface.outputs):
        return None
    (last,) = (block.exit for block in program.graph.order if isinstance(block.exit, Return))

    def is_small(node: Node) -> bool:
        return node.op is Op.CONVERT and node.dtype.itemsize == 8 and node.args[0].dtype.itemsize <= 2

    return [ir.VectorType(INT32 if is_small(n) else memory_type(n.dtype), tree.LANES) for n in last.args]


def _summed(start: Word, stop: Word, kinds: list[IRType], row: Callable[[Word], Parts], wide: Parts) -> Parts:
    """Add the rows in one loop, and return the totals in the types of `wide`."""
    code, b = start.code, start.code.b
    zeros = [ir.Constant(kind, None) for kind in kinds]

    def add(at: Word, totals: Parts) -> Parts:
        values = [b.trunc(value, kind) for value, kind in zip(row(at), kinds, strict=True)]

        def masked() -> Parts:
            mask = first_lanes(stop - at, tree.LANES)
            return [b.select(mask, value, zero) for value, zero in zip(values, zeros, strict=True)]

        pairs = zip(totals, code.either(stop - at < tree.LANES, masked, values), strict=True)
        return [b.add(total, value) for total, value in pairs]

    totals = code.carried_loop(start, stop, tree.LANES, add, zeros)
    return [b.sext(total, model.type) for total, model in zip(totals, wide, strict=True)]


def add_cpu_fold(module: ir.Module, program: Program, entries: Sequence[Entry], register_bits: int) -> None:
    assert program.reduction is not None
    steps, (first, again, finish) = program.reduction, entries

    def body(program: Program) -> Code:
        return vector_body(module, program, Divergence(program), tree.LANES, register_bits)

    def scalar_body(program: Program) -> Code:
        return polled_body(Body(module, program.interface, None), program)

    combine = body(steps.combine)
    _spans(module, first, body(program), combine, _sum_types(program, steps.combine))
    _spans(module, again, body(steps.again), combine, _sum_types(steps.again, steps.combine))

    code = entry_function(module, finish.symbol)
    _, end, data, _, _, error, _ = code.args
    arrays = [data.at(k).load(ir.PointerType()) for k in range(len(finish.interface.operands))]
    bodies = scalar_body(steps.combine), scalar_body(steps.finish)
    emit_finish(code, bodies, finish.interface, arrays, end, error)


def _spans(module: ir.Module, entry: Entry, element: Code, combine: Code, sums: list[IRType] | None) -> None:
    """Emit the entry point that reduces each span of [begin, end) to 32 lanes.

    The lanes of span k go to the outputs from index 32 k on.
    """
    interface, depth = entry.interface, cpu_fold_depth(entry.interface)
    inputs = range(len(interface.inputs))
    bytes_each = sum(dtype.itemsize for dtype in interface.inputs)
    staged_depth = max(d for d in range(1, depth + 1) if d == 1 or bytes_each * tree.span(d) <= _BUFFER_BYTES)
    capacity = tree.span(staged_depth)

    code = entry_function(module, entry.symbol)
    begin, end, data, layout, params, error, _ = code.args
    block = params.load(block_type(interface), align=1)
    staging = Staging(code, interface, data, layout, capacity)
    folder, whole = LaneFolder(code, combine, error, end), Folder(code, combine, error, end)
    light = interface.operations <= _MAX_UNROLLED_OPERATIONS

    def chunk(start: Word) -> Parts:
        count = (end - start).min(capacity)
        padded = (count + (tree.LANES - 1)) // tree.LANES * tree.LANES
        sources = [code.variable(staging.address(k, start)) for k in inputs]
        for k in inputs:
            with code.when(~(count.equals(padded) & staging.is_dense(k))):
                staging.fill(k, start, count, padded)
                sources[k].set(staging.buffers[k])
        firsts = [source.get() for source in sources]

        def addresses(at: Word) -> list[Word]:
            return [
                first + (at - start) * d.itemsize for first, d in zip(firsts, interface.inputs, strict=True)
            ]

        def row(at: Word) -> Parts:
            return call_body(
                code, element, block, error, load_lanes(addresses(at), interface.inputs, tree.LANES)
            )

        def checked() -> Parts:
            return folder.fold(start, tree.LANES, staged_depth, row)

        def streamed_row(at: Word) -> Parts:
            code.barrier()  # LLVM would shuffle the loads, which throws the processor's prefetcher off
            for address, dtype in zip(addresses(at), interface.inputs, strict=True):
                for line in range(0, tree.LANES * dtype.itemsize, LINE):
                    prefetch(address + (_PREFETCH_BYTES + line))
            return row(at)

        def eight_rows(at: Word) -> Parts:
            rows = (streamed_row(at + k * tree.LANES) for k in range(tree.RADIX))
            return reduce(lambda total, value: whole.combined(total, value, at), rows)

        if sums:
            return _summed(start, start + count, sums, streamed_row if light else row, whole.unset)
        if not light:
            return checked()
        # A cheap kernel is bound by memory only if a whole chunk runs with no test between its rows.
        full = count.equals(capacity)
        total = code.either(
            full, lambda: whole.fold(start, tree.span(1), staged_depth - 1, eight_rows), whole.unset
        )
        return code.either(~full, checked, total)

    with code.counted_loop(begin, end, tree.span(depth)) as start:
        total = as_stored(code, folder.fold(start, capacity, depth - staged_depth, chunk), interface.outputs)
        for array, dtype, value in zip(staging.arrays[len(inputs) :], interface.outputs, total, strict=True):
            (array + start // tree.span(depth) * (tree.LANES * dtype.itemsize)).store(value, align=1)
    code.give()
