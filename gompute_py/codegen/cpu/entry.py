"""The CPU entry point: `void name(begin, end, data, layout, params, error, stream)`.

It maps the elements of one flat run whose indices lie in [begin, end). `data` points to each operand's
address, and `layout` is as in `ir.layout`, with one axis. Each output is contiguous. Each input is
contiguous, or has a stride of 0, or comes from `g.index`. The backend's walker cuts other layouts into runs.

`stream` allows stores that bypass the cache, which the caller must follow with a fence. `error` points to the
error word, and `polling` describes what follows that.

The body appears once, in a loop over whole vectors. A head, a tail or an index goes to that same loop through
a buffer on the stack.
"""

import operator
from functools import reduce
from statistics import median_high

from llvmlite import ir

from gompute_py.codegen.cpu.divergence import Divergence
from gompute_py.codegen.cpu.loop import emit_loop, loop_function
from gompute_py.codegen.cpu.staging import Staging, as_stored, copy_bytes, first_lanes, load_lanes, prefetch
from gompute_py.codegen.cpu.tabulation import is_worth_tabulating, tabulating_loop
from gompute_py.codegen.cpu.vector_body import vector_body
from gompute_py.codegen.emit import INT1, INT64, PTR, VOID, Code, Word
from gompute_py.codegen.machine import GLUE
from gompute_py.codegen.operations import block_type, call_body
from gompute_py.core.dtypes import I64, U64, parts_of
from gompute_py.ir.finishing import longest_chain
from gompute_py.ir.layout import LINE
from gompute_py.ir.program import Entry, Interface, Op, Program

_MAX_LANES = 64
_MANY_BLOCKS = 500  # With fewer lanes, a kernel of so many branches skips more of them.
_LONG_CHAIN = 40  # operations, as in three math functions of which each takes the last one's result
_BUFFER_BYTES = 16384  # all operands together, to stay within the first-level cache
_ALIGN_FROM = 1024  # a shorter run gains less from aligned stores than its extra head costs


def _registers(register_bits: int) -> int:
    return 4 if register_bits == 512 else 2  # AVX-512 has twice the registers of its forerunners


def _is_one_chain(program: Program) -> bool:
    """Return whether a kernel mostly waits for its own results, so that more lanes repay their spills."""
    length, interface = longest_chain(program), program.interface
    return length >= _LONG_CHAIN and interface.operations <= 3 * length and not interface.has_loops


def choose_lanes(program: Program, analysis: Divergence, register_bits: int) -> int:
    """Return the lanes of several registers, so that independent chains hide each other's latency."""
    nodes = [node for block in program.graph.order for node in block.nodes if node in analysis.varying]
    sizes = [node.dtype.itemsize for node in nodes if node.dtype.kind != "b"] or [1]
    width = max([median_high(sizes), *(parts_of(dtype)[0].itemsize for dtype in program.interface.operands)])
    registers = _registers(register_bits)
    if register_bits == 256 and _is_one_chain(program):
        registers = 4
    if sum(len(each.graph.order) for each in (program, *program.functions)) > _MANY_BLOCKS:
        registers = 2
    divisors = (node.args[1] for node in nodes if node.op is Op.DIV and node.dtype in (I64, U64))
    divides_by_lane = any(divisor.op is Op.INPUT or divisor in analysis.varying for divisor in divisors)
    if divides_by_lane or len(nodes) > 2000:
        registers = 1
    return min(_MAX_LANES, registers * register_bits // (8 * width))


def entry_function(module: ir.Module, symbol: str, *attributes: str) -> Code:
    return Code(module, symbol, VOID, [INT64, INT64, PTR, PTR, PTR, PTR, INT64], *attributes)


def add_cpu_entry(module: ir.Module, program: Program, entry: Entry, register_bits: int) -> None:
    analysis = Divergence(program)
    lanes = choose_lanes(program, analysis, register_bits)
    body = vector_body(module, program, analysis, lanes, register_bits)
    loop = _vector_loop(module, entry.interface, body, lanes)
    if is_worth_tabulating(entry.interface, lanes, register_bits, _registers(register_bits)):
        loop = tabulating_loop(loop, entry.interface, lanes, register_bits)
    _entry(module, entry, lanes, loop)


def _vector_loop(module: ir.Module, interface: Interface, body: Code, lanes: int) -> Code:
    code = loop_function(module, "vector.loop")
    _, count, params, error, _ = code.args
    block = params.load(block_type(interface), align=1)

    def step(inputs: list[Word], index: Word) -> list[Word]:
        # A kernel with no outputs writes to tables, which the padding must not do.
        mask = None if interface.outputs else first_lanes(count - index, lanes)
        parts = call_body(code, body, block, error, load_lanes(inputs, interface.inputs, lanes), mask)
        return as_stored(code, parts, interface.outputs)

    emit_loop(code, interface, lanes, step)
    code.give()
    return code


def _entry(module: ir.Module, entry: Entry, lanes: int, vectors: Code) -> None:
    sizes = [dtype.itemsize for dtype in entry.interface.operands]
    inputs = range(len(entry.interface.inputs))
    outputs = range(len(inputs), len(sizes))
    capacity = max(1, _BUFFER_BYTES // (max(1, sum(sizes)) * lanes)) * lanes

    code = entry_function(module, entry.symbol, "noinline", GLUE)
    begin, end, data, layout, params, error, stream = code.args
    staging = Staging(code, entry.interface, data, layout, capacity)
    current = code.stack(ir.ArrayType(PTR, len(sizes) + len(inputs)))
    varies = [stride.differs(0) for stride in staging.strides]
    for k in inputs:
        current.at(k).store(staging.buffers[k])
        current.at(len(sizes) + k).store(varies[k].cast("sext", INT64))
        with code.when(~varies[k]):
            staging.fill(k, begin, code.word(1), code.word(lanes))
    counts = reduce(operator.or_, (varies[k] & ~staging.is_dense(k) for k in inputs), code.word(INT1(0)))
    # A tail's stores go through the cache, and would otherwise hold up all that follow them.
    with code.when(stream.differs(0)):
        for k in outputs:
            for back in range(0, lanes * sizes[k] + 1, LINE):
                prefetch(staging.arrays[k] + end * sizes[k] + (-1 - back))

    position = code.variable(begin)
    with code.loop() as loop:
        index = position.get()
        loop.leave_if(index >= end)
        left, targets = end - index, {k: staging.arrays[k] + index * sizes[k] for k in outputs}

        # A step takes a head that brings the first output to a cache line, or whole vectors, or else a tail.
        head = code.word(0)
        if outputs:
            size, gap = sizes[outputs[0]], (head - targets[outputs[0]].address()) % LINE
            head = ((left >= _ALIGN_FROM) & (gap % size).equals(0)).pick(gap // size, 0).min(capacity)
        whole = counts.pick(left.min(capacity), left) // lanes * lanes
        in_place = head.equals(0) & (whole > 0)
        count = in_place.pick(whole, (head > 0).pick(head, left))

        for k in inputs:
            with code.when(varies[k]):
                current.at(k).store(staging.address(k, index))
                with code.when(~(in_place & staging.is_dense(k))):
                    current.at(k).store(staging.buffers[k])
                    staging.fill(k, index, count, (count + (lanes - 1)) // lanes * lanes)
        for k in outputs:
            current.at(k).store(in_place.pick(targets[k], staging.buffers[k]))
        code.call(vectors, current, count, params, error, stream.differs(0) & in_place)
        with code.when(~in_place):
            for k in outputs:
                copy_bytes(targets[k], staging.buffers[k], count * sizes[k])
        position.set(index + count)
    code.give()
