"""The GPU entry points, the same for both vendors. `convention` describes their arguments.

Each takes the elements whose C-order indices lie in [begin, end), with any grid and any block size. A raw
kernel has the same arguments, with no arrays, and runs once in each thread of the grid.
"""

from collections.abc import Sequence

from llvmlite import ir

from gompute_py.codegen.emit import Code
from gompute_py.codegen.gpu.arguments import EntryPoint
from gompute_py.codegen.gpu.convention import ARGUMENT_BYTES, Convention
from gompute_py.codegen.gpu.dialect import GLOBAL_MEMORY, Dialect
from gompute_py.codegen.gpu.fold import Round
from gompute_py.codegen.gpu.histogram import emit_histogram
from gompute_py.codegen.gpu.map import emit_map
from gompute_py.codegen.gpu.raw_body import gpu_raw_body
from gompute_py.codegen.gpu.rows import emit_rows
from gompute_py.codegen.operations import call_body
from gompute_py.codegen.scalar_body import scalar_body
from gompute_py.core.errors import CompileError
from gompute_py.ir.program import Entry, Program


def add_gpu_entries(module: ir.Module, program: Program, entries: Sequence[Entry], dialect: Dialect) -> None:
    conventions = [Convention(entries, number) for number in range(len(entries))]
    if any(convention.max_rank < 1 for convention in conventions):
        raise CompileError(
            f"{program.name}: its {len(program.interface.operands)} arrays and its parameters need more than "
            f"the {ARGUMENT_BYTES} bytes that a GPU launch can carry. Split the kernel in two."
        )

    def body(program: Program) -> Code:
        return scalar_body(module, program, GLOBAL_MEMORY, dialect.device_scope)

    kernel = EntryPoint(module, entries[0].symbol, conventions[0], dialect)
    if program.interface.raw:
        _emit_thread(kernel, gpu_raw_body(module, program, dialect))
    elif program.interface.rows:
        emit_rows(kernel, program, body)
    elif kernel.convention.has_shared_bins:
        emit_histogram(kernel, program)
    elif (steps := program.reduction) is None:
        emit_map(kernel, body(program))
    else:
        combine, operations = body(steps.combine), steps.combine.size
        Round(kernel, body(program), combine, program.size + operations, is_later=False).emit()
        # The finish is a later round with one more step, so one function serves for both.
        later = EntryPoint(module, entries[-1].symbol, conventions[1], dialect)
        finish = body(steps.finish), entries[-1].interface
        Round(later, body(steps.again), combine, operations, is_later=True).emit(finish)
        later.code.give()
    kernel.code.give()


def _emit_thread(kernel: EntryPoint, body: Code) -> None:
    by_axis = [kernel.dialect.geometry(kernel.code, axis) for axis in "xyz"]
    inputs = [word.value for triple in zip(*by_axis, strict=True) for word in triple]
    call_body(kernel.code, body, kernel.params, kernel.error, inputs)
