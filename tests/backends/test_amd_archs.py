"""The product on the machine code of both AMD archs that the stand-in runs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gompute_py as g

ROOT = Path(__file__).parents[2]
OPERATORS = "tests/conformance/test_operators.py"  # about half of the suite's time
# These test what the host decides. Other tests run the same operations, masks and casts on gfx942.
ON_THE_HOST = [
    "tests/conformance/repeats/",
    "tests/conformance/test_bad_input.py",
    "tests/conformance/ufuncs/test_against_numpy.py",
    "tests/conformance/ufuncs/test_keywords.py::test_a_call_casts_as_a_kernel_does_wherever_its_arrays_are",
]
SHARES = {"operators": [OPERATORS], "the rest": ["tests/conformance", f"--ignore={OPERATORS}"]}


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_a_map_makes_wide_accesses_only_where_they_are_aligned(drivers, arch):
    drivers["hip"].configure(devices=[arch], natural_alignment=True)
    x = np.arange(1000, dtype=np.float32)
    on_device = g.to_device(x, "hip")
    with g.Kernel(g.map(lambda x: x + 1), "hip") as kernel:
        for start in range(5):
            assert np.array_equal(kernel(on_device[start:]).to_host(), x[start:] + 1)
    assert drivers["hip"].accesses[16]


def test_the_stand_in_has_the_arch_that_the_run_asked_for(drivers, request):
    assert drivers["hip"].settings.devices == (request.config.getoption("--hip-arch") or "gfx1100",)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("share", SHARES)
def test_the_conformance_suite_passes_on_gfx942(drivers, share, request):
    """A spec keeps the code that it has loaded for a device, so this arch gets a process of its own."""
    check = f"{__file__}::{test_the_stand_in_has_the_arch_that_the_run_asked_for.__name__}"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--hip-arch=gfx942"]
    command += ["-k", "hip or asked_for", "-m", "not frameworks", check, *SHARES[share]]
    command += [f"--deselect={tests}" for tests in ON_THE_HOST]
    if answers := request.config.getoption("--llvm-answers"):
        command.append(f"--llvm-answers={request.config.invocation_params.dir / answers}")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
