"""Compiles a program to PTX. It needs no GPU and no CUDA toolkit."""

from functools import partial

from gompute_cuda import PTX_VERSIONS
from gompute_cuda.workarounds import with_guarded_ptx_shifts
from gompute_py.artifacts.artifact import Artifact
from gompute_py.codegen.emit import INT1, INT32, VOID, Code, Word
from gompute_py.codegen.gpu.dialect import Dialect
from gompute_py.codegen.gpu.entry import add_gpu_entries
from gompute_py.codegen.machine import LLVM_VERSION, Machine
from gompute_py.ir.program import Program

_WHOLE_WARP = INT32(-1)  # lanes that have returned, or that a block does not have, are not waited for
_LAST_LANE = INT32(31)
_BARRIER = "llvm.nvvm.barrier.cta.sync.all" if LLVM_VERSION > 20 else "llvm.nvvm.barrier.sync"
# LLVM 20 lacks these archs. Their drivers also take PTX for an earlier one.
_UNKNOWN_TO_LLVM_20 = {"sm_88": "sm_87", "sm_103": "sm_100", "sm_110": "sm_100", "sm_121": "sm_120"}


def _register(code: Code, name: str) -> Word:
    return code.call(f"llvm.nvvm.read.ptx.sreg.{name}", result=INT32)


class _Nvptx(Dialect):
    calling_convention, device_scope, block_scope = "ptx_kernel", "device", "block"
    adds_floats = True

    def geometry(self, code: Code, axis: str) -> tuple[Word, Word, Word, Word]:
        thread, block, size, count = (
            _register(code, f"{r}.{axis}") for r in ("tid", "ctaid", "ntid", "nctaid")
        )
        return thread, block, size, count

    def barrier(self, code: Code) -> None:
        # The aligned form, `bar.sync`, is undefined once some threads of a warp have returned.
        code.call(_BARRIER, INT32(0), result=VOID)

    def start_iteration(self, code: Code) -> None:
        """Emit nothing, since a lane waits for the others by itself, whatever the shape of the loops."""

    def shuffle(self, value: Word, mask: Word) -> Word:
        return mask.code.call(
            "llvm.nvvm.shfl.sync.bfly.i32", _WHOLE_WARP, value, mask, _LAST_LANE, result=INT32
        )

    def is_present(self, mask: Word) -> Word:
        lanes = mask.code.call("llvm.nvvm.vote.ballot.sync", _WHOLE_WARP, INT1(1), result=INT32)
        return lanes.bit(_register(mask.code, "laneid") ^ mask)


def ptx_target(arch: str) -> str:
    """Return the arch that the PTX for an arch names as its target."""
    return arch if LLVM_VERSION > 20 else _UNKNOWN_TO_LLVM_20.get(arch, arch)


def build(program: Program, arch: str) -> Artifact:
    machine = Machine("nvptx64-nvidia-cuda", target := ptx_target(arch), f"+ptx{PTX_VERSIONS[target]}")
    module = machine.new_module()
    add_gpu_entries(module, program, program.entries, _Nvptx())
    text = with_guarded_ptx_shifts(machine.optimise(module, program.name))
    ptx = machine.assembly(text).encode()
    return Artifact(arch, ptx, text, program.entries, partial(bytes.decode, ptx))
