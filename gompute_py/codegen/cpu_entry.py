"""The CPU entry point: `void name(begin, end, data, layout, params, error, stream)`.

It maps the elements whose C-order indices lie in [begin, end). `data` points to each operand's
address, and `layout` is as in `core.layout`. `stream` allows stores that bypass the cache.

The body appears once, in a loop over whole vectors. Whatever is not a run of whole vectors (a head,
a tail, a strided or broadcast operand) goes to that same loop through a buffer on the stack.
"""

from statistics import median_high

from llvmlite import ir

from gompute_py.codegen.divergence import Divergence
from gompute_py.codegen.emit import (
    INT1,
    INT8,
    INT32,
    INT64,
    PTR,
    VOID,
    Code,
    IRValue,
    Word,
    memory_type,
    shuffle,
)
from gompute_py.codegen.operations import block_type
from gompute_py.codegen.vector_body import vector_body
from gompute_py.core.dtypes import DType, parts_of
from gompute_py.core.layout import LINE, axis_words
from gompute_py.core.program import Interface, Op, Program

_GLUE = ("internal", "noinline", "optsize")  # unrolling these would only add compile time
_MAX_LANES = 64
_BUFFER_BYTES = 16384  # all operands together, to stay within the first-level cache
_ALIGN_FROM = 1024  # a shorter run gains less from aligned stores than its extra head costs


def choose_lanes(program: Program, analysis: Divergence, register_bits: int) -> int:
    """Several registers' worth, so that independent chains hide each other's latency."""
    nodes = [node for block in program.graph.order for node in block.nodes if node in analysis.varying]
    sizes = [node.dtype.itemsize for node in nodes if node.dtype.kind != "b"] or [1]
    width = max(median_high(sizes), *(parts_of(dtype)[0].itemsize for dtype in program.interface.operands))
    # AVX-512 has twice the registers of its forerunners.
    registers = 4 if register_bits == 512 else 2
    divides_by_lane = any(n.op is Op.DIV and n.dtype.kind in "iu" and n.dtype.itemsize == 8 for n in nodes)
    if divides_by_lane or len(nodes) > 2000:
        registers = 1
    return min(_MAX_LANES, registers * register_bits // (8 * width))


def add_cpu_entry(module: ir.Module, program: Program, symbol: str, register_bits: int) -> None:
    analysis = Divergence(program)
    lanes = choose_lanes(program, analysis, register_bits)
    body = vector_body(module, program, analysis, lanes, register_bits)
    _entry(module, symbol, program.interface, lanes, _vector_loop(module, program.interface, body, lanes))


def _vector_loop(module: ir.Module, interface: Interface, body: Code, lanes: int) -> Code:
    code = Code(module, "vector.loop", VOID, [PTR, INT64, PTR, PTR, INT1], "internal", "noinline")
    data, count, params, error, stream = code.args
    arrays = [data.at(k).load(PTR) for k in range(len(interface.operands))]
    inputs = list(zip(arrays, interface.inputs, strict=False))
    outputs = list(zip(arrays[len(inputs) :], interface.outputs, strict=True))
    block = params.load(block_type(interface), align=1)
    for array, dtype in outputs:
        stream &= (array.address() % min(LINE, lanes * dtype.itemsize)).equals(0)

    with code.counted_loop(0, count, lanes) as index:
        parts = [
            part
            for array, dtype in inputs
            for part in _load_lanes(array + index * dtype.itemsize, dtype, lanes)
        ]
        result = code.call(body, block, error, *parts).value
        fields = (code.b.extract_value(result, i) for i in range(len(result.type.elements)))
        stores = []
        for array, dtype in outputs:
            value = _interleaved(code, [next(fields) for _ in range(parts_of(dtype)[1])])
            stores.append(
                (array + index * dtype.itemsize, code.word(value), min(LINE, lanes * dtype.itemsize))
            )
        with code.b.if_else(stream.value) as (streaming, cached):
            with streaming:
                _barrier(code)
                for address, word, align in stores:
                    address.store(word, align).set_metadata("nontemporal", module.add_metadata([INT32(1)]))
                _barrier(code)
            with cached:
                for address, word, _ in stores:
                    address.store(word, align=1)
    with code.when(stream):
        code.b.fence("seq_cst")
        if module.triple.startswith("x86_64"):
            code.call("llvm.x86.sse.sfence", result=VOID)
    code.give()
    return code


def _barrier(code: Code) -> None:
    # Without this, LLVM merges the streaming stores with the plain ones and drops the hint.
    code.b.asm(ir.FunctionType(VOID, []), "", "", [], side_effect=True)


def _load_lanes(address: Word, dtype: DType, lanes: int) -> list[IRValue]:
    part, count = parts_of(dtype)
    value = address.load(ir.VectorType(memory_type(part), lanes * count), align=1).value
    return [shuffle(address.code.b, value, value, range(i, lanes * count, count)) for i in range(count)]


def _interleaved(code: Code, parts: list[IRValue]) -> IRValue:
    lanes = parts[0].type.count
    order = [lane + lanes * part for lane in range(lanes) for part in range(len(parts))]
    return shuffle(code.b, parts[0], parts[-1], order)


def _locator(module: ir.Module, operands: int) -> Code:
    """`(array, layout, operand, index)`: the address of an operand's element."""
    code = Code(module, "locate.element", PTR, [PTR, PTR, INT64, INT64], *_GLUE)
    array, layout, operand, index = code.args
    address, rest = code.variable(array), code.variable(index)
    last = layout.load() - 1
    with code.counted_loop(0, last) as axis:
        words = layout.at(axis * axis_words(operands) + 1)
        address.set(address.get() + rest.get() % words.load() * words.at(operand + 1).load())
        rest.set(rest.get() // words.load())
    code.give(address.get() + rest.get() * layout.at(last * axis_words(operands) + operand + 2).load())
    return code


def _mover(module: ir.Module, locate: Code, size: int, inward: bool) -> Code:
    """`(array, layout, operand, index, count, buffer)`: copies elements to the buffer, or back from it."""
    name = f"{'gather' if inward else 'scatter'}.{size}"
    code = Code(module, name, VOID, [PTR, PTR, INT64, INT64, INT64, PTR], *_GLUE)
    array, layout, operand, index, count, buffer = code.args
    extent, stride = layout.at(1).load(), layout.at(operand + 2).load()
    done = code.variable(0)
    with code.loop() as rows:
        rows.leave_if(done.get() >= count)
        start = index + done.get()
        run = (count - done.get()).min(extent - start % extent)
        there, here = code.call(locate, array, layout, operand, start), buffer + done.get() * size
        done.set(done.get() + run)
        with code.when(stride.equals(size)):
            ends = (here, there) if inward else (there, here)
            code.call("llvm.memcpy.p0.p0.i64", *ends, run * size, INT1(0), result=VOID)
            code.b.branch(rows.top)
        if inward:
            with code.when(stride.equals(0)):
                _fill(here, there, run, size)
                code.b.branch(rows.top)
        with code.counted_loop(0, run) as i:
            source, target = (there + i * stride, here + i * size)[:: 1 if inward else -1]
            target.store(source.load(ir.IntType(8 * size), align=1), align=1)
    code.give()
    return code


def _fill(target: Word, element: Word, count: Word, size: int) -> None:
    """Repeats one element, a cache line at a time. It may write up to a line too many."""
    code = target.code
    value = element.load(ir.VectorType(ir.IntType(8 * min(size, 8)), max(1, size // 8)), align=1).value
    pieces = value.type.count
    line = code.word(shuffle(code.b, value, value, [i % pieces for i in range(LINE // min(size, 8))]))
    with code.counted_loop(0, count * size, LINE) as offset:
        (target + offset).store(line, align=1)


def _entry(module: ir.Module, symbol: str, interface: Interface, lanes: int, vectors: Code) -> None:
    sizes = [dtype.itemsize for dtype in interface.operands]
    first_output = len(interface.inputs)
    capacity = max(1, _BUFFER_BYTES // (sum(sizes) * lanes)) * lanes
    locate = _locator(module, len(sizes))
    kinds = [(size, k < first_output) for k, size in enumerate(sizes)]
    movers = {kind: _mover(module, locate, *kind) for kind in dict.fromkeys(kinds)}

    code = Code(module, symbol, VOID, [INT64, INT64, PTR, PTR, PTR, PTR, INT64])
    begin, end, data, layout, params, error, stream = code.args
    arrays = [data.at(k).load(PTR) for k in range(len(sizes))]
    buffers = [code.stack(ir.ArrayType(INT8, capacity * size + LINE), LINE) for size in sizes]
    current = code.stack(ir.ArrayType(PTR, len(sizes)))
    extent = layout.at(1).load()
    dense = [layout.at(2 + k).load().equals(size) for k, size in enumerate(sizes)]
    all_dense = code.word(INT1(1))
    for flag in dense:
        all_dense &= flag

    position = code.variable(begin)
    with code.loop() as loop:
        index = position.get()
        loop.leave_if(index >= end)
        row = (end - index).min(extent - index % extent)
        for k, array in enumerate(arrays):
            current.at(k).store(code.call(locate, array, layout, k, index))

        # Take a head that brings the first output to a cache line, or whole vectors, or else all that
        # the buffers hold, across as many short rows as that is.
        size = sizes[first_output]
        gap = (code.word(0) - current.at(first_output).load()) % LINE
        head = (all_dense & (row >= _ALIGN_FROM) & (gap % size).equals(0)).pick(gap // size, 0)
        whole = all_dense.pick(row, row.min(capacity)) // lanes * lanes
        short = (extent < 4 * lanes).pick(end - index, row).min(capacity)
        in_place = head.equals(0) & (whole > 0) & ((extent >= 4 * lanes) | row.equals(end - index))
        count = in_place.pick(whole, (head > 0).pick(head, short))
        padded = (count + (lanes - 1)) // lanes * lanes
        staged = [~(in_place & flag) for flag in dense]

        for k, size in enumerate(sizes):
            with code.when(staged[k]):
                current.at(k).store(buffers[k])
                if k < first_output:
                    code.call(movers[kinds[k]], arrays[k], layout, k, index, count, buffers[k])
                    # Spare lanes repeat real data, on which the kernel's loops are known to end.
                    _fill(buffers[k] + count * size, buffers[k], padded - count, size)
        code.call(vectors, current, padded, params, error, stream.differs(0) & in_place & all_dense)
        for k in range(first_output, len(sizes)):
            with code.when(staged[k]):
                code.call(movers[kinds[k]], arrays[k], layout, k, index, count, buffers[k])
        position.set(index + count)
    code.give()
