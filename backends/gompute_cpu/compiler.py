"""Compiles a program to a relocatable object file."""

from functools import partial

from gompute_cpu import PORTABLE_MARK
from gompute_py.artifacts.artifact import Artifact
from gompute_py.codegen.cpu.divergence import Divergence
from gompute_py.codegen.cpu.entry import add_cpu_entry, choose_lanes
from gompute_py.codegen.cpu.fold import add_cpu_fold
from gompute_py.codegen.cpu.host import make_machine, native_machine, native_register_bits
from gompute_py.codegen.cpu.raw.entry import add_cpu_raw
from gompute_py.codegen.cpu.raw.vectorised import Vectorised
from gompute_py.codegen.cpu.rows.entry import add_cpu_rows
from gompute_py.codegen.machine import Machine
from gompute_py.core.host import AARCH64, X86_64
from gompute_py.core.tree import LANES
from gompute_py.ir.layout import row_lanes
from gompute_py.ir.program import Program

_REGISTER_BITS = {"x86-64-v2": 128, "x86-64-v3": 256, "x86-64-v4": 512}


def _machine(arch: str) -> tuple[Machine, int]:
    """Return the machine, and the width of its vector registers."""
    if arch == AARCH64:
        return make_machine(AARCH64, "generic"), 128
    if arch != "native":
        return make_machine(X86_64, arch), _REGISTER_BITS[arch]
    return native_machine(), native_register_bits()


def vector_shape(program: Program, arch: str) -> tuple[int, int]:
    """Return how many elements the loop takes at a step, and the bits in each register."""
    register_bits = _machine(arch)[1]
    if program.interface.raw:
        return Vectorised(program, register_bits).lanes, register_bits
    if program.interface.rows:
        return max(row_lanes(program.interface).values()), register_bits
    lanes = LANES if program.reduction else choose_lanes(program, Divergence(program), register_bits)
    return lanes, register_bits


def build(program: Program, arch: str) -> Artifact:
    machine, register_bits = _machine(arch)
    module = machine.new_module()
    module.add_named_metadata("llvm.ident", [PORTABLE_MARK])
    if program.interface.raw:
        add_cpu_raw(module, program, program.entries[0], register_bits)
    elif program.interface.rows:
        add_cpu_rows(module, program, program.entries[0], register_bits)
    elif program.reduction is None:
        add_cpu_entry(module, program, program.entries[0], register_bits)
    else:
        add_cpu_fold(module, program, program.entries, register_bits)
    text = machine.optimise(module, program.name)
    return Artifact(arch, machine.object_code(text), text, program.entries, partial(machine.assembly, text))
