"""A pytest plugin that runs LLVM once on each text, however many tests and processes compile that text.

Each test still translates its function, writes the IR, loads the code and runs it. Only LLVM's answers are
kept, by the exact machine and input, and an error is never kept. Nothing ties an answer to the product's
source, so the folder must not outlive a run.
"""

import hashlib
import marshal
import os
import tempfile
import zlib

import pytest

from tests.support import ROOT

# The other folders test the compilers themselves, disturb them, or compare the bytes of two builds.
FOLDERS = {ROOT / "tests" / name for name in ("conformance", "device", "dispatch", "interop", "smoke")}


def pytest_addoption(parser):
    # It stays a string, because xdist cannot send a Path to its workers.
    parser.addoption("--llvm-answers", help="a folder in which a run shares LLVM's output")


def reusing(function, folder):
    """Wrap a function of a machine and some IR. Any further argument must serve only its messages."""

    def wrapper(machine, code, *names):
        request = f"{function.__qualname__}\n{machine!r}\n{code}"
        path = folder / hashlib.sha256(request.encode()).hexdigest()
        if path.exists():
            return marshal.loads(zlib.decompress(path.read_bytes()))
        answer = function(machine, code, *names)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(zlib.compress(marshal.dumps(answer), 1))
        os.replace(draft.name, path)  # so that another worker never reads half of it
        return answer

    return wrapper


@pytest.fixture(scope="module", autouse=True)
def _reuse_llvms_answers(request):
    folder = request.config.getoption("--llvm-answers")
    with pytest.MonkeyPatch.context() as patch:
        if folder and FOLDERS.intersection(request.path.parents):
            from gompute_hip import emitter
            from gompute_py.codegen.machine import Machine

            (folder := request.config.invocation_params.dir / folder).mkdir(parents=True, exist_ok=True)
            steps = [(Machine, "optimise"), (Machine, "object_code"), (Machine, "assembly")]
            for owner, name in [*steps, (emitter, "object_code")]:
                patch.setattr(owner, name, reusing(getattr(owner, name), folder))
        yield
