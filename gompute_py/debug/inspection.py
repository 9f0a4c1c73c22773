"""The text of `spec.inspect` and of `gompute inspect`."""

from collections.abc import Sequence
from itertools import repeat

from gompute_py.artifacts.builds import Builds
from gompute_py.core.declaration import Signature, is_array_input
from gompute_py.core.dtypes import DType, dtype_kind, parts_of, short_name
from gompute_py.core.recipes import as_tuple
from gompute_py.core.targets import Backend, Target, backend_module
from gompute_py.dispatch.operation import Operation, Split
from gompute_py.ir.printer import format_program
from gompute_py.ir.program import Node, Op, Program

STAGES = ("typed", "expanded", "llvm", "assembly")


def format_stage(builds: Builds, signature: Signature, target: Target, stage: str) -> str:
    """Return a kernel's code at one of `STAGES`. The first two are the same for every target."""
    if stage == "typed":
        return format_program(builds.typed_program(signature))
    if stage == "expanded":
        return format_program(builds.program(signature))
    artifact = builds.compiled(signature, target)
    return artifact.llvm_ir if stage == "llvm" else artifact.assembly


def describe(operation: Operation, signature: Signature) -> str:
    """Return the `report` of a kernel, headed by what a caller passes and gets.

    A program's own operands may differ: a scan's take seeds, and a small row is one for each item.
    """
    program = operation.program(signature)
    if operation.split is Split.NEVER:
        return report(program)

    def shown(dtype: DType, core: Sequence[str | int]) -> str:
        return short_name(dtype) + f"[{', '.join(map(str, core))}]" * bool(core)

    cores, dtypes = operation.cores, operation.result_dtypes(signature, False)
    given = zip(signature.inputs, cores.inputs if cores else repeat(()), strict=False)
    inputs = ", ".join(shown(kind.dtype, core) for kind, core in given if is_array_input(kind))
    outputs = ", ".join(map(shown, as_tuple(dtypes), cores.outputs if cores else repeat(())))
    return report(program, f"({inputs}) -> {f'({outputs})' if isinstance(dtypes, tuple) else outputs}")


def report(program: Program, types: str | None = None) -> str:
    """Describe a program's types, its use of float64, and how the CPU runs it."""
    interface, result = program.interface, program.entries[-1].interface
    inputs, outputs = (", ".join(map(short_name, side)) for side in (interface.inputs, result.outputs))
    types = types or f"({inputs}) -> {f'({outputs})' if result.returns_tuple else outputs}"
    lines = [f"{program.name}: {'a raw kernel' if interface.raw else types}"]
    for function, variables in reversed(program.notes.types.items()):
        lines.append(f"variables of {function}:")
        lines += (f"  {name}: {', then '.join(types)}" for name, types in variables.items())

    nodes = program.all_nodes()
    floats = [dtype for dtype in interface.inputs if dtype_kind(dtype) in "fc"]
    floats = floats or [dtype for dtype in interface.outputs if dtype_kind(dtype) in "fc"]
    if interface.raw:
        floats = [node.dtype for node in nodes if node.op in (Op.LOAD, Op.ATOMIC) and node.dtype.kind == "f"]
        floats += (
            node.args[1].dtype for node in nodes if node.op is Op.STORE and node.args[1].dtype.kind == "f"
        )
    if floats and all(parts_of(dtype)[0].itemsize < 8 for dtype in floats):
        places = program.notes.float64_places
        lines += [f"float64 is used at {place}" for place in places] or ["no double-precision arithmetic"]

    lanes, bits = backend_module(Backend.CPU, "compiler").vector_shape(program, "native")
    if interface.raw:
        vectors = f"vectorised: {lanes} threads at a step, in {bits}-bit registers"
        return "\n".join([*lines, *_where_it_runs(program), vectors])
    lines.append(f"vectorised: {lanes} elements at a step, in {bits}-bit registers")
    if interface.rows and (reach := interface.rows.reach):
        lines.append(f"offsets: {', '.join(f'{low} to {high}' for low, high in reach)}")
    if any(_is_slow_division(node, bool(interface.rows)) for node in nodes):
        lines.append("  64-bit integer division runs one element at a time")
    return "\n".join(lines)


def _is_slow_division(node: Node, takes_rows: bool) -> bool:
    """A kernel for rows divides their length by a constant to count its blocks, which costs nothing."""
    is_wide = node.op is Op.DIV and node.dtype.kind in "iu" and node.dtype.itemsize == 8
    return is_wide and not (takes_rows and node.args[1].op is Op.CONSTANT)


def _where_it_runs(program: Program) -> list[str]:
    shared = [f"shared memory: {program.shared_bytes} bytes a block"] if program.shared_bytes else []
    cores = "one core, because atomics are much of its work" if program.interface.contended else "every core"
    return [*shared, f"on the CPU it runs on {cores}"]
