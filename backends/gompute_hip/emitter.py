"""Runs LLVM's AMDGPU code generator in a child process.

Its register allocator fails an assertion on some large kernels, and that ends the process it is in.
"""

import os
import subprocess
import sys

import llvmlite

from gompute_py.codegen.machine import Machine
from gompute_py.core.errors import BrokenBuildError

_CHILD = """
import sys
folder, triple, cpu, level, output = sys.argv[1:]
sys.path.append(folder)
from llvmlite import binding
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
target = binding.Target.from_triple(triple)
machine = target.create_target_machine(cpu, opt=int(level), reloc="pic", codemodel="small")
module = binding.parse_assembly(sys.stdin.buffer.read().decode())
code = machine.emit_object(module) if output == "object" else machine.emit_assembly(module).encode()
sys.stdout.buffer.write(code)
"""
_LEVELS = (3, 0)  # level 0 has another, simpler allocator


def object_code(machine: Machine, text: str) -> bytes:
    return _emit(machine, text, "object") if _has_interpreter() else machine.object_code(text)


def assembly(machine: Machine, text: str) -> str:
    return _emit(machine, text, "assembly").decode() if _has_interpreter() else machine.assembly(text)


def _has_interpreter() -> bool:
    """In a frozen or embedding app, `sys.executable` is the app itself."""
    name = os.path.basename(sys.executable or "").lower()
    return name.startswith("python") and not getattr(sys, "frozen", False)


def _emit(machine: Machine, text: str, output: str) -> bytes:
    folder = os.path.dirname(os.path.dirname(llvmlite.__file__))
    for level in _LEVELS:
        command = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            _CHILD,
            folder,
            machine.triple,
            machine.cpu,
            str(level),
            output,
        ]
        try:
            child = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        except OSError as error:
            raise BrokenBuildError(f"LLVM cannot be started ({error}). Allow child processes") from None
        if child.returncode == 0:
            return child.stdout
    said = " ".join(child.stderr.decode(errors="replace").split())[-300:]
    raise BrokenBuildError(f"LLVM failed to emit {machine.cpu} code ({said}). Split the kernel in two")
