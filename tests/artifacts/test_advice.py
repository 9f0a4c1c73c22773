"""When a bundle lacks the kernel for a call, the message's advice works."""

import warnings

import numpy as np
import pytest

import gompute_py as g
from gompute_py.cli.main import main
from tests.support import run_python

SOURCE = """
    def plain(x, y, gain=2.0):
        return gain * x + y

    blend = g.map(plain, dtypes=[g.f32])
"""


@pytest.fixture
def kernels(project):
    project.write(SOURCE)
    project.build(cuda="sm_75")
    return project.load()


def test_a_python_number_is_to_be_cast_and_not_declared(kernels):
    kernel, x = g.AutoKernel(kernels.blend, strict=True, require="cpu"), np.ones(2, g.f32)
    with pytest.warns(g.BrokenBuildWarning, match=r"Python number cannot be in dtypes, .* g\.f32\(2\.5\)"):
        kernel(x, 2.5)
    with warnings.catch_warnings(action="error"):
        assert kernel(x, g.f32(2.5)).tolist() == [4.5, 4.5]


def test_without_numba_the_error_names_the_kernel_and_its_types(kernels, project):
    script = """
        import sys
        sys.modules["numba"] = None
        import kernels
        try:
            kernels.blend([1], [2])
        except ModuleNotFoundError as error:
            print(error)
    """
    message = run_python(script, cwd=project.folder).stdout
    assert "plain(i64, i64, float) is in no bundle, and compiling it needs the package numba. " in message


def test_inspect_reports_the_signatures_that_a_bundle_holds_and_refuses_a_plain_function(kernels, capsys):
    assert main(["inspect", "kernels:blend"]) == 0
    headings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("plain:")]
    assert headings == ["plain: (f32, f32, f32) -> f32", "plain: (f32, f32) -> f32"]
    assert main(["inspect", "kernels:plain"]) == 1
    assert "plain is a plain function" in capsys.readouterr().err
