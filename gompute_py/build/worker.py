"""A process that compiles programs for a build, and the handle through which the build drives it.

It is a new interpreter that imports only the compilers. `multiprocessing` would either import the user's
main script again, or fork a process that has threads. The two ends exchange pickles over pipes.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import IO, Any

from gompute_py.artifacts.builds import compile_program
from gompute_py.artifacts.toolchain import toolchain_digest
from gompute_py.build.transport import load_program
from gompute_py.core.targets import Backend, Target, backend_module

# With -S and -P, the path starts as the standard library's, so a file of the user's cannot hide a part of it.
_START = """
import pickle, sys
sys.path += pickle.load(sys.stdin.buffer)
from gompute_py.build.worker import serve
serve()
"""


class WorkerDied(Exception):
    """A worker has ended before it answered."""


class Worker:
    """The build's end of a worker. One thread uses it, and any thread may `kill` it."""

    def __init__(self) -> None:
        with ExitStack() as stack:
            # The worker's temporary files go here, because it cannot delete them when it is killed.
            scratch = tempfile.TemporaryDirectory(prefix="gompute-", ignore_cleanup_errors=True)
            folder = stack.enter_context(scratch)
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            # A session or a console of its own keeps Ctrl-C from reaching it, so that only the build reacts.
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env={**os.environ, "TMPDIR": folder, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            self._files = stack.pop_all()

    def prepare(self, backends: Iterable[Backend]) -> bool:
        """Wait until it has imported these backends' compilers, and return whether it can be used.

        It cannot if it has found other versions of the toolchain, because its code might then differ.
        """
        try:
            path = [entry for entry in sys.path if isinstance(entry, str)]
            return bool(self._ask(path, list(backends)) == toolchain_digest())
        except WorkerDied:
            return False

    def compile(self, program: bytes, target: Target) -> bytes | None:
        """Return the code for a program from `dump_program`, or None if the compiler raised or warned."""
        code: bytes | None = self._ask((program, target))
        return code

    def _ask(self, *messages: object) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        try:
            for message in messages:
                _send(message, requests)
            return pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerDied(self._describe_end()) from None

    def _describe_end(self) -> str:
        self.kill()
        status = self._process.wait()
        self._errors.seek(0)
        said = " ".join(self._errors.read().decode(errors="replace").split())[-300:]
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        return f"{how}: {said}" if said else how

    def kill(self) -> None:
        """End the worker at once, with any code generator or linker that it has started."""
        if self._process.returncode is None:  # otherwise its number may be another process's by now
            with suppress(OSError):
                if sys.platform == "win32":
                    self._process.kill()  # Its children end by themselves, as their input does.
                else:
                    os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        with self._files, suppress(OSError), self._process:  # closing a pipe to a dead process can fail
            self.kill()


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve() -> None:
    """Answer the build's requests until it kills this process or ends."""
    requests = sys.stdin.buffer
    # The pipe stays open until the process has ended, so that the build reads its true exit status.
    with open(os.dup(1), "wb", closefd=False) as answers, suppress(EOFError):
        os.dup2(2, 1)  # so that nothing that a library prints can be taken for an answer
        for backend in pickle.load(requests):
            backend_module(backend, "compiler")
        _send(toolchain_digest(), answers)
        while True:
            _send(_compile_quietly(*pickle.load(requests)), answers)


def _compile_quietly(program: bytes, target: Target) -> bytes | None:
    """Return the code, or None if there is anything to tell the user.

    The build then compiles the program itself, so an error or a warning is the same with any number of jobs.
    """
    with suppress(Exception), warnings.catch_warnings(record=True) as caught:
        code = compile_program(load_program(program), target).code
        return None if caught else code
    return None
