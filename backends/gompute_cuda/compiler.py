"""Program to PTX. It needs no GPU and no CUDA toolkit."""

from functools import partial

from gompute_py.codegen.emit import INT32, Code, Word
from gompute_py.codegen.gpu_entry import Dialect, add_gpu_entries
from gompute_py.codegen.machine import Machine
from gompute_py.codegen.workarounds import with_guarded_ptx_shifts
from gompute_py.core.artifact import Artifact
from gompute_py.core.program import Program
from gompute_py.core.targets import PTX_VERSIONS


def _geometry(code: Code) -> tuple[Word, Word, Word, Word]:
    def register(name: str) -> Word:
        return code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", result=INT32)

    return register("tid"), register("ctaid"), register("ntid"), register("nctaid")


def build(program: Program, arch: str) -> Artifact:
    machine = Machine("nvptx64-nvidia-cuda", arch, f"+ptx{PTX_VERSIONS[arch]}")
    module = machine.new_module()
    add_gpu_entries(module, program, program.entries, Dialect("ptx_kernel", _geometry, "device"))
    text = with_guarded_ptx_shifts(machine.optimise(module, program.name))
    ptx = machine.assembly(text).encode()
    return Artifact(arch, ptx, text, program.entries, partial(bytes.decode, ptx))
