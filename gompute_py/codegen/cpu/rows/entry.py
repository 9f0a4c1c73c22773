"""The CPU entry point of a kernel that takes rows: `(begin, end, data, layout, params, error, stream, seat)`.

`begin` and `end` count rows in units of `1 / ROW_SHARES`. `layout` holds the `Way`, the scratch rows for each
seat, and each scratch operand's pitch. The layout of the outer axes follows, as `ir.layout` describes it.
"""

from llvmlite import ir

from gompute_py.codegen.cpu.rows.across import across_body
from gompute_py.codegen.cpu.rows.along import along_body
from gompute_py.codegen.cpu.staging import prefetch
from gompute_py.codegen.emit import INT64, PTR, VOID, Code, Operand, Word
from gompute_py.codegen.machine import GLUE
from gompute_py.codegen.operations import block_type, call_body
from gompute_py.core.dtypes import part_types
from gompute_py.core.rows import Way
from gompute_py.core.slots import Form
from gompute_py.ir.layout import LINE, ROW_SHARES, axis_words, row_lanes
from gompute_py.ir.program import Entry, Interface, Program

_PREFETCH_BYTES = 4096
_LEAST_OVERLAP = 8  # A last vector goes over some rows again, if at least this fraction of its rows are new.


def add_cpu_rows(module: ir.Module, program: Program, entry: Entry, register_bits: int) -> None:
    interface = entry.interface
    assert interface.rows
    count, scratch = len(interface.operands), len(interface.rows.scratch)
    lanes = row_lanes(interface)
    bodies: dict[Way, Code] = {
        way: across_body(module, program, way, register_bits) for way in lanes if way is not Way.ALONG
    }
    bodies[Way.ALONG] = along_body(module, program, register_bits)
    loops = {way: _loop(module, interface, way, body) for way, body in bodies.items()}

    code = Code(
        module, entry.symbol, VOID, [INT64, INT64, PTR, PTR, PTR, PTR, INT64, INT64], "noinline", GLUE
    )
    begin, end, data, header, params, error, _, seat = code.args
    way, layout, width = header.load(), header.at(2 + scratch), axis_words(count)
    words = code.stack(ir.ArrayType(INT64, 2 * count))  # each operand's address, and then each one's pitch
    for k in range(count):
        is_scratch = k >= count - scratch
        words.at(count + k).store(
            (header.at(2 + k - count + scratch) if is_scratch else layout.at(2 + k)).load()
        )
        if is_scratch:
            first = seat * header.at(1).load()
            words.at(k).store(data.at(k).load() + first * words.at(count + k).load())

    position = code.variable(begin // ROW_SHARES)
    with code.loop() as loop:
        index, extent = position.get(), layout.at(1).load()
        loop.leave_if(index >= end // ROW_SHARES)
        rows = (extent - index % extent).min(end // ROW_SHARES - index)
        position.set(index + rows)
        rest = code.variable(index)
        for k in range(count - scratch):
            words.at(k).store(data.at(k).load())
        with code.counted_loop(0, layout.load()) as number:
            axis = layout.at(number * width + 1)
            steps = rest.get() % axis.load()
            rest.set(rest.get() // axis.load())
            for k in range(count - scratch):
                words.at(k).store(words.at(k).load() + steps * axis.at(1 + k).load())

        def take(chosen: Way, first: Operand, stop: Word) -> None:
            code.call(loops[chosen], words, first, stop, params, error)

        done = code.variable(0)
        for each, wide in lanes.items():
            if each is not Way.ACROSS:
                with code.when(way.equals(each.value) & (rows >= wide)):
                    done.set(rows // wide * wide)
                    take(each, 0, done.get())
                    with code.when((rows - done.get()) * _LEAST_OVERLAP >= wide):
                        take(each, rows - wide, rows)
                        done.set(rows)
        take(Way.ACROSS, done.get(), rows)
    code.give()


def _leads(code: Code, interface: Interface, block: Word) -> dict[int, Word]:
    """Return the offset of a stencil's last neighbour in each input. The cache has the earlier ones."""
    assert interface.rows
    leads: dict[int, Word] = {}
    for k, slot in enumerate(interface.slots):
        if slot.form is Form.CORE_STRIDE and interface.rows.reach:
            field = len(part_types([before.dtype for before in interface.slots[:k]]))
            stride = code.word(code.b.extract_value(block.value, field))
            low, high = interface.rows.reach[slot.axis]
            leads[slot.leaf] = stride * (stride < 0).pick(low, high) + leads.get(slot.leaf, 0)
    return leads


def _loop(module: ir.Module, interface: Interface, way: Way, body: Code) -> Code:
    """Build `(words, first, stop, params, error)`, the loop over some rows of one run of the fastest axis."""
    assert interface.rows
    code = Code(module, "rows.loop", VOID, [PTR, INT64, INT64, PTR, PTR], "internal", "noinline")
    code.function.attributes.alignstack = LINE  # or every spill would straddle two cache lines
    words, first, stop, params, error = code.args
    count, block = len(interface.operands), params.load(block_type(interface), align=1)
    starts, pitches = ([words.at(k).load() for k in range(at, at + count)] for at in (0, count))
    own, lanes = count - len(interface.rows.scratch), row_lanes(interface)[way]
    leads = _leads(code, interface, block) if way is Way.DENSE else {}
    with code.counted_loop(first, stop, lanes) as row:
        args = [start + row * pitches[k] if k < own else start for k, start in enumerate(starts)]
        for k, lead in leads.items():
            for line in range(0, lanes * interface.operands[k].itemsize, LINE):
                prefetch(args[k] + lead + (_PREFETCH_BYTES + line), 2)
        args += [*pitches, stop - row] if lanes > 1 else []
        call_body(code, body, block, error, [word.value for word in args])
    code.give()
    return code
