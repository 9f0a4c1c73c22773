"""Runs LLVM's AMDGPU code generator in a child process.

LLVM's register allocator fails an assertion on some large kernels, which would end the user's process.
"""

import atexit
import os
import subprocess
import sys
import tempfile
from contextlib import suppress

import llvmlite
from llvmlite import binding

from gompute_hip.workarounds import LLVM_OPTIONS
from gompute_py.artifacts.interpreter import has_interpreter
from gompute_py.codegen.machine import Machine
from gompute_py.core.errors import BrokenBuildError
from gompute_py.core.locks import COMPILE_LOCK

# The child takes longer to start than most kernels take to compile, so it stays until it is idle for 5 s.
_CHILD = """
import os, sys, threading
sys.path.append(sys.argv[1])
from llvmlite import binding
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
for option in sys.argv[2:]:
    binding.set_option("gompute", option)
while True:
    idle = threading.Timer(5, os._exit, [0])
    idle.start()
    request = sys.stdin.buffer.readline().decode().split(" ")
    idle.cancel()
    if request == [""]:
        os._exit(0)
    triple, cpu, features, level, output, size = request
    text = sys.stdin.buffer.read(int(size)).decode()
    target = binding.Target.from_triple(triple)
    with (
        target.create_target_machine(cpu, features, int(level), "pic", "small") as machine,
        binding.create_context() as context,
        binding.parse_assembly(text, context) as module,
    ):
        code = machine.emit_object(module) if output == "object" else machine.emit_assembly(module).encode()
    sys.stdout.buffer.write(len(code).to_bytes(8) + code)
    sys.stdout.buffer.flush()
"""
LEVELS = (3, 0)  # the optimisation levels to try; level 0 has a simpler register allocator


def object_code(machine: Machine, text: str) -> bytes:
    """Compile LLVM IR to an object file."""
    if has_interpreter():
        return _emit(machine, text, "object")
    with COMPILE_LOCK:
        _set_options()
        return machine.object_code(text)


def assembly(machine: Machine, text: str) -> str:
    """Compile LLVM IR to assembly."""
    if has_interpreter():
        return _emit(machine, text, "assembly").decode()
    with COMPILE_LOCK:
        _set_options()
        return machine.assembly(text)


def _set_options() -> None:
    """Set the options in this process's LLVM.

    Every user of llvmlite in the process shares them. They only turn off faulty AMDGPU optimisations,
    so they can stay set. They are set before each use, because another library may have changed them.
    """
    for option in LLVM_OPTIONS:
        binding.set_option("gompute", option)


class _Child:
    """A running child process, which takes requests on its stdin and answers on its stdout."""

    def __init__(self) -> None:
        folder = os.path.dirname(os.path.dirname(llvmlite.__file__))
        command, pipe = [sys.executable, "-I", "-S", "-c", _CHILD, folder, *LLVM_OPTIONS], subprocess.PIPE
        try:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors)
            except BaseException:
                self._errors.close()
                raise
        except OSError as error:
            raise BrokenBuildError(f"LLVM cannot be started ({error}). Allow child processes") from None

    def ask(self, request: bytes) -> bytes | None:
        """Send a request, and return the child's answer, or None if the child has died."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        if self._process.poll() is not None:  # a write would end an app that does not ignore SIGPIPE
            return None
        with suppress(OSError):
            requests.write(request)
            requests.flush()
            size = int.from_bytes(answers.read(8))
            if size and len(code := answers.read(size)) == size:
                return code
        return None

    def stop(self) -> str:
        """Kill the child, and return the end of what it wrote to stderr."""
        with suppress(OSError), self._process:
            self._process.kill()
        with self._errors:
            self._errors.seek(0)
            return " ".join(self._errors.read().decode(errors="replace").split())[-300:]


_CHILDREN: dict[int, _Child] = {}  # by the parent's pid, because a forked process needs its own child


@atexit.register
def _stop_child() -> str:
    child = _CHILDREN.pop(os.getpid(), None)
    return child.stop() if child else ""


def _emit(machine: Machine, text: str, output: str) -> bytes:
    data, pid = text.encode(), os.getpid()
    with COMPILE_LOCK:
        # A child that was already running may have just timed out, so it gets a second try at the same level.
        for level in LEVELS[:1] * (pid in _CHILDREN) + LEVELS:
            if pid not in _CHILDREN:
                _CHILDREN[pid] = _Child()
            header = f"{machine.triple} {machine.cpu} {machine.features} {level} {output} {len(data)}\n"
            code = None
            try:
                if code := _CHILDREN[pid].ask(header.encode() + data):
                    return code
            finally:
                if not code:  # after Ctrl-C too, or the next request would get this one's answer
                    stderr = _stop_child()
    raise BrokenBuildError(f"LLVM failed to emit {machine.cpu} code ({stderr}). Split the kernel in two")
