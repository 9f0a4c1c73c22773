"""A bundle of format 2 opens whole in this release, under this Python, and runs with no compiler."""

import hashlib
import shutil

import numpy as np
import pytest

import gompute_py as g
from gompute_py.cli.main import main
from tests.artifacts.test_format1 import load_without_a_compiler, run_every_kernel
from tests.support import ROOT

FIXTURE = ROOT / "tests/fixtures/format2"


@pytest.fixture
def kernels(project, monkeypatch):
    return load_without_a_compiler(FIXTURE, project, monkeypatch)


def test_the_fixture_is_the_first_file_of_its_format():
    stored = (FIXTURE / "kernels.gompute").read_bytes()
    assert stored[12] == 2 and hashlib.sha256(stored).hexdigest()[:16] == "73521f0555cf72da"


def test_it_verifies(kernels):
    assert main(["verify", "kernels", "--cuda", "sm_75", "--hip", "gfx1100", "--cpu", "x86-64-v2"]) == 0


def test_every_kernel_runs(kernels, drivers, backend):
    run_every_kernel(kernels, drivers, backend)

    with g.Kernel(kernels.reverse, backend) as reverse:
        reverse[1, 4](x := np.arange(4, dtype=g.f32))
    assert x.tolist() == [3, 2, 1, 0]

    with g.Kernel(kernels.guarded, backend) as guarded:
        assert guarded([1.5, 3.0]).tolist() == [0.5, 4.5]
        with pytest.warns(RuntimeWarning, match="x is zero"):
            assert guarded([0.0, 3.0], [4.0]).tolist() == [0, 4]
        with pytest.raises(kernels.Negative, match=r"^-2.0 is negative\n.*index \(1,\)"):
            guarded([1.0, -2.0, -3.0])

    with g.Kernel(kernels.noise, backend) as noise:
        drawn = noise(g.index(5), seed=7)
    generators = [g.Random(7, stream) for stream in range(5)]
    for column, draw in zip(drawn, (g.Random.bits, g.Random.uniform, g.Random.normal), strict=True):
        assert column.tolist() == [draw(rng) for rng in generators]


def test_a_gpu_is_told_to_build_it_again_for_an_axis(project, drivers):
    shutil.copytree(FIXTURE, project.folder, dirs_exist_ok=True)
    with (
        g.Kernel(project.load().total, "cuda") as total,
        pytest.raises(g.BrokenBuildError, match="Build it again"),
    ):
        total(np.ones((2, 3), g.f32), axis=0)
