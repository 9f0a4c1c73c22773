"""The check between LLVM's optimiser and its code generator."""

import re

from llvmlite import binding

from gompute_py.core.errors import CompileError

# Intrinsics that every target computes exactly and without a library: those that we emit, and those
# that the optimiser forms from plain arithmetic.
_SAFE_INTRINSIC = re.compile(
    r"""llvm\.(
        fabs | copysign | sqrt | fma | floor | ceil | trunc | roundeven | is\.fpclass | fpto[su]i\.sat
        | abs | [su]min | [su]max | [su]cmp | ctpop | ctlz | cttz | bswap | bitreverse | fshl | fshr
        | [su](add|sub)\.sat | [su](add|sub|mul)\.with\.overflow | assume | lifetime
        | prefetch | masked\.(gather|scatter|load|store)
        | vector\.reduce\.(add|mul|and|or|xor|[su]min|[su]max) | mem(cpy|move|set) | experimental\.noalias
        | nvvm\.read\.ptx\.sreg | amdgcn\.(workitem\.id|workgroup\.id|implicitarg\.ptr) | x86
        | nvvm\.(barrier(\.cta)?\.sync|shfl\.sync\.bfly|vote\.ballot\.sync)
        | amdgcn\.((s|wave)\.barrier|s\.wait|ds\.bpermute|mbcnt|ballot)
    )(\.|$)""",
    re.VERBOSE,
)
_INEXACT_INSTRUCTION = re.compile(r"= frem ")


def check_module(module: binding.ModuleRef, text: str, kernel: str) -> None:
    """Refuse a module that would make LLVM abort the process, or give other bits on another target."""
    called = [f.name for f in module.functions if f.is_declaration and not _SAFE_INTRINSIC.match(f.name)]
    if _INEXACT_INSTRUCTION.search(text):
        called.append("frem")
    if called:
        raise CompileError(
            f"{kernel} needs {', '.join(called)}, which not every backend has. "
            "This is a fault in gompute-py: please report it with the kernel."
        )
