"""Program to a linked code object (HSACO). It needs a linker, and no GPU."""

import zlib
from functools import partial

from llvmlite import ir

from gompute_hip import emitter
from gompute_hip.linker import link
from gompute_py.codegen.emit import INT8, INT16, INT32, Code, Word
from gompute_py.codegen.gpu_entry import GLOBAL_MEMORY, Dialect, add_gpu_entries
from gompute_py.codegen.machine import Machine
from gompute_py.core.artifact import Artifact
from gompute_py.core.program import Program

_CODE_OBJECT_VERSION = 500  # ROCm 6.0 loads no later one
_CONSTANT_MEMORY = 4
_BLOCK_COUNT, _BLOCK_SIZE = 0, 12  # byte offsets in the hidden arguments of that version
IR_SECTION = ".gompute.ir"


def _geometry(code: Code) -> tuple[Word, Word, Word, Word]:
    hidden = code.call("llvm.amdgcn.implicitarg.ptr", result=ir.PointerType(addrspace=_CONSTANT_MEMORY))
    return (
        code.call("llvm.amdgcn.workitem.id.x", result=INT32),
        code.call("llvm.amdgcn.workgroup.id.x", result=INT32),
        (hidden + _BLOCK_SIZE).load(INT16, align=2),
        (hidden + _BLOCK_COUNT).load(INT32, align=4),
    )


def _with_own_ir(text: str) -> str:
    """Adds the compressed IR as a section, so that the image says what it computes, as PTX does."""
    data = bytearray(zlib.compress(text.encode()))
    kind = ir.ArrayType(INT8, len(data))
    variable = ir.GlobalVariable(ir.Module(), kind, "gompute.ir", addrspace=GLOBAL_MEMORY)
    variable.initializer, variable.section = ir.Constant(kind, data), IR_SECTION
    variable.global_constant, variable.linkage = True, "internal"
    return f"{text}\n{variable}\n"


def build(program: Program, arch: str) -> Artifact:
    machine = Machine("amdgcn-amd-amdhsa", arch)
    module = machine.new_module()
    module.add_named_metadata(
        "llvm.module.flags", [INT32(1), "amdhsa_code_object_version", INT32(_CODE_OBJECT_VERSION)]
    )
    add_gpu_entries(module, program, program.entries, Dialect("amdgpu_kernel", _geometry, "agent"))
    text = machine.optimise(module, program.name)
    image = link(emitter.object_code(machine, _with_own_ir(text)), arch)
    return Artifact(arch, image, text, program.entries, partial(emitter.assembly, machine, text))
