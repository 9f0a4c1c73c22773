import platform

import pytest

import gompute_py as g


@pytest.fixture
def on(kernels, drivers, backend):
    """Opens a handle, by name, for a kernel in the bundle of the test module's own `kernels` fixture."""
    if backend == "cpu" and platform.machine() != "x86_64":
        pytest.skip("the fixture has no image for this processor")
    drivers["hip"].configure(devices=["gfx1100"])
    return lambda name: g.Kernel(g.bundled(kernels)[name], backend)
