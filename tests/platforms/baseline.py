"""Records what Linux on x86-64 builds and computes, for the other platforms to be compared with.

python -m tests.platforms.baseline FOLDER
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gompute_py as g
from tests.platforms import kernels
from tests.platforms.calls import CALLS, digest
from tests.standins import libraries

TARGETS = ["--cpu", "x86-64-v2,x86-64-v3,aarch64", "--cuda", "sm_75", "--hip", "off"]


def record(folder):
    """Write the sample with its bundle, the digests of its results, and a CUDA stand-in for Windows."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(kernels.__file__, folder / "shipped.py")
    subprocess.run([sys.executable, "-m", "gompute_py", "build", "shipped", *TARGETS], cwd=folder, check=True)
    digests = {name: digest(call(open_afresh, kernels)) for name, call in CALLS.items()}
    (folder / "digests.json").write_text(json.dumps(digests, indent=2))
    libraries.build_for_windows(folder)


def open_afresh(name):
    return g.Kernel(getattr(kernels, name), "cpu")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
