"""Compiles a program to a linked code object (HSACO). It needs a linker, and no GPU."""

from collections.abc import Sequence
from functools import partial

from llvmlite import ir

from gompute_hip import HIP_ARCHS, emitter
from gompute_hip.linker import link
from gompute_hip.revision import IMAGE_MARK
from gompute_hip.workarounds import FEATURES, apply_workarounds
from gompute_py.artifacts.artifact import Artifact
from gompute_py.codegen.emit import INT1, INT16, INT32, INT64, VOID, Code, Word
from gompute_py.codegen.gpu.dialect import Dialect
from gompute_py.codegen.gpu.entry import add_gpu_entries
from gompute_py.codegen.machine import Machine
from gompute_py.ir.program import Program

_CODE_OBJECT_VERSION = 500  # ROCm 6.0 loads no later one
_CONSTANT_MEMORY = 4
_BLOCK_COUNT, _BLOCK_SIZE = 0, 12  # byte offsets in the hidden arguments of that version


def _partner(mask: Word) -> Word:
    """Return the partner's lane number. A mask below 32 never leaves its own half of a 64-lane wave."""
    low = mask.code.call("llvm.amdgcn.mbcnt.lo", INT32(-1), INT32(0), result=INT32)
    return mask.code.call("llvm.amdgcn.mbcnt.hi", INT32(-1), low, result=INT32) ^ mask


class _Amdgpu(Dialect):
    calling_convention, device_scope, block_scope = "amdgpu_kernel", "agent", "workgroup"

    def __init__(self, arch: str) -> None:
        self._counters = ("loadcnt", "storecnt", "dscnt") if arch.startswith("gfx12") else ()

    def geometry(self, code: Code, axis: str) -> tuple[Word, Word, Word, Word]:
        hidden = code.call("llvm.amdgcn.implicitarg.ptr", result=ir.PointerType(addrspace=_CONSTANT_MEMORY))
        number = "xyz".index(axis)
        return (
            code.call(f"llvm.amdgcn.workitem.id.{axis}", result=INT32),
            code.call(f"llvm.amdgcn.workgroup.id.{axis}", result=INT32),
            (hidden + (_BLOCK_SIZE + 2 * number)).load(INT16, align=2).cast("zext", INT32),
            (hidden + (_BLOCK_COUNT + 4 * number)).load(INT32, align=4),
        )

    def barrier(self, code: Code) -> None:
        # The instruction only waits. The fences are what order memory.
        code.b.fence("release", self.block_scope)
        # At the head of a loop, LLVM drops the fence's own waits. It keeps explicit ones.
        for counter in self._counters:
            code.call(f"llvm.amdgcn.s.wait.{counter}", INT16(0), result=VOID)
        code.call("llvm.amdgcn.s.barrier", result=VOID)
        code.b.fence("acquire", self.block_scope)

    def start_iteration(self, code: Code) -> None:
        # LLVM joins a loop with an empty header to the loop inside it. A lane that left the inner one
        # early would then take its wave through a barrier alone. This fills the header, and is no code.
        code.call("llvm.amdgcn.wave.barrier", result=VOID)

    def shuffle(self, value: Word, mask: Word) -> Word:
        return mask.code.call("llvm.amdgcn.ds.bpermute", _partner(mask) * 4, value, result=INT32)

    def is_present(self, mask: Word) -> Word:
        return mask.code.call("llvm.amdgcn.ballot.i64", INT1(1)).bit(_partner(mask).cast("zext", INT64))


def _new_module(arch: str) -> tuple[Machine, ir.Module]:
    machine = Machine("amdgcn-amd-amdhsa", arch, FEATURES)
    module = machine.new_module()
    module.add_named_metadata(
        "llvm.module.flags", [INT32(1), "amdhsa_code_object_version", INT32(_CODE_OBJECT_VERSION)]
    )
    module.add_named_metadata("llvm.ident", [IMAGE_MARK])
    return machine, module


def check_tools(archs: Sequence[str]) -> None:
    """Raise BrokenBuildError unless a linker works. An old one is likeliest to refuse the newest arch."""
    arch = max(archs, key=HIP_ARCHS.index)
    machine, module = _new_module(arch)
    link(emitter.object_code(machine, str(module)), arch)


def build(program: Program, arch: str) -> Artifact:
    machine, module = _new_module(arch)
    add_gpu_entries(module, program, program.entries, _Amdgpu(arch))
    text = apply_workarounds(machine.optimise(module, program.name))
    image = link(emitter.object_code(machine, text), arch)
    return Artifact(arch, image, text, program.entries, partial(emitter.assembly, machine, text))
