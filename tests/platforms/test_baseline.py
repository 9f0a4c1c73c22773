"""This platform gives the bits of Linux on x86-64, both from a bundle built there and compiled afresh."""

import json
import sys

import pytest

from gompute_cpu.driver import CpuDevice
from tests.platforms import kernels
from tests.platforms.baseline import open_afresh
from tests.platforms.calls import CALLS, digest
from tests.support import run_python


@pytest.fixture
def baseline(request):
    return request.config.getoption("--baseline").resolve()


@pytest.fixture
def digests(baseline):
    return json.loads((baseline / "digests.json").read_text())


def run_shipped(baseline, backend, names, prelude):
    """Return the digests of calls of the bundle's kernels, from a process that cannot import numba.

    Each call is made three times, of which the last is replayed by the executor.
    """
    script = f"""
        import functools, json, sys
        sys.modules["numba"] = None
        sys.path.insert(0, {str(baseline)!r})
        {prelude}
        import gompute_py as g
        import shipped
        from tests.platforms.calls import CALLS, digest

        @functools.cache
        def kernel(name):
            return g.AutoKernel(g.bundled(shipped)[name], strict=True, require={backend!r})

        print(json.dumps({{k: [digest(CALLS[k](kernel, shipped)) for _ in range(3)] for k in {names!r}}}))
    """
    return json.loads(run_python(script, {"GOMPUTE_NUM_THREADS": "3"}).stdout)


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_that_is_compiled_here_gives_the_same_bits(digests, name):
    assert digest(CALLS[name](open_afresh, kernels)) == digests[name]


# The code for x86-64-v2 calls the C library's `fma`.
@pytest.mark.parametrize("arch", [arch for arch in CpuDevice().archs if arch not in ("native", "x86-64-v4")])
def test_the_bundle_gives_the_same_bits_without_numba(baseline, digests, arch):
    prelude = f"from gompute_cpu import driver; driver._levels = lambda: ({arch!r},)"
    assert run_shipped(baseline, "cpu", list(CALLS), prelude) == {k: [v] * 3 for k, v in digests.items()}


def test_the_bundle_verifies(baseline):
    script = "from gompute_py.cli.main import main; raise SystemExit(main(['verify', 'shipped']))"
    assert run_python(script, cwd=baseline).stdout.endswith("shipped.gompute: ok\n")


@pytest.mark.skipif(sys.platform != "win32", reason="the other tests of CUDA run on Linux")
def test_windows_finds_the_cuda_driver_and_launches_the_bundles_ptx(baseline, digests):
    """The driver is a stand-in, which interprets the PTX."""
    prelude = (
        f"import os; os.add_dll_directory({str(baseline)!r}); "
        "from tests.standins import bridge; bridge.attach('cuda', {})"
    )
    names = ["arithmetic on f4", "a table", "a sum along an axis", "a raw kernel"]
    assert run_shipped(baseline, "cuda", names, prelude) == {name: [digests[name]] * 3 for name in names}
