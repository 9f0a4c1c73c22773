"""Backends for the tests: the stand-ins by default, real GPUs with --gpu, and neither with --cpu-only."""

import dataclasses
import gc
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest

import gompute_py as g
from gompute_cpu.driver import CpuDevice
from tests import standins
from tests.projects import Project

pytest_plugins = ["tests.reuse", "tests.tiers"]

GPUS = pytest.StashKey[list]()
CPU_LEVELS = ("x86-64-v2", "x86-64-v3")
# These folders keep Python's own thresholds, so that finalisers still run at awkward moments.
OFTEN_COLLECTED = ("backends", "device", "plan", "platforms", "selftests")


def pytest_addoption(parser, pluginmanager):
    if not (pluginmanager.has_plugin("timeout") or pluginmanager.has_plugin("pytest_timeout")):
        for name in ("timeout", "timeout_method"):  # pyproject.toml sets them.
            parser.addini(name, "a setting of pytest-timeout, which is not installed")
    parser.addoption(
        "--gpu", action="store_true", help="use real GPUs, not the stand-ins; fail if there is none"
    )
    parser.addoption(
        "--cpu-only", action="store_true", help="test no GPU backend; the stand-ins need Linux on x86-64"
    )
    parser.addoption("--baseline", type=Path, help="the folder that tests.platforms.baseline wrote")
    parser.addoption("--hip-arch", help="the arch of the HIP stand-in's device, such as gfx942")


def _has_standins(config):
    return not (config.getoption("--gpu") or config.getoption("--cpu-only"))


def pytest_configure(config):
    os.environ["GOMPUTE_CACHE_DIR"] = ""  # a test that wants the cache names a folder of its own
    if _has_standins(config):
        hip = standins.install()["hip"]
        if arch := config.getoption("--hip-arch"):
            hip.DEFAULTS = hip.settings = dataclasses.replace(hip.DEFAULTS, devices=(arch,))
        config.stash[GPUS] = ["cuda", "hip"]
        return
    config.stash[GPUS], reasons = [], []
    if config.getoption("--cpu-only"):
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = "-1"
        return
    for name in ("cuda", "hip"):
        try:
            g.Kernel(g.map(lambda x: x), name).close()
            config.stash[GPUS].append(name)
        except g.BackendUnavailableError as error:
            reasons.append(str(error))
        except g.BrokenBuildError as error:
            raise pytest.UsageError(f"--gpu found a GPU that cannot start: {error}") from None
    if not config.stash[GPUS]:
        raise pytest.UsageError("--gpu found no GPU:\n" + "\n".join(reasons))


def _lacks_mpmath(config):
    """A machine with a real GPU may have only the package's dependencies and pytest."""
    return config.getoption("--gpu") and importlib.util.find_spec("mpmath") is None


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_baseline.py":  # It compares this platform with another.
        return not config.getoption("--baseline") or None
    return (collection_path.name == "mathlib" and _lacks_mpmath(config)) or None


def pytest_report_header(config):
    if config.getoption("--cpu-only"):
        return ["GPU backends: none"]
    kind = "real hardware" if config.getoption("--gpu") else "stand-ins"
    notes = ["The math library's conformance tests are left out, since mpmath is missing."] * _lacks_mpmath(
        config
    )
    return [f"GPU backends: {', '.join(config.stash[GPUS])} ({kind})", *notes]


def pytest_generate_tests(metafunc):
    gpus = metafunc.config.stash[GPUS]
    # A sample is small enough to run on the older processors too. Other tests leave them to `make test-all`.
    marks = () if metafunc.definition.get_closest_marker("sampled") else pytest.mark.slow
    levels = [pytest.param(level, marks=marks) for level in CPU_LEVELS]
    choices = {"gpu": gpus, "backend": ["cpu", *gpus], "any_target": ["cpu", *levels, *gpus]}
    for fixture, values in choices.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, values, indirect=fixture == "any_target")


@pytest.fixture
def any_target(request, monkeypatch):
    """A backend's name, like `backend`. The CPU also comes with its code built for older levels."""
    if request.param not in CPU_LEVELS:
        return request.param
    if request.param not in CpuDevice().archs:
        pytest.skip(f"this processor cannot run {request.param}")
    monkeypatch.setattr(CpuDevice, "arch", request.param)
    return "cpu"


@pytest.fixture
def drivers(request):
    """The stand-ins by backend name, each in its default state."""
    if not _has_standins(request.config):
        pytest.skip("this test inspects or disturbs a stand-in")
    return standins.install()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder to write kernel modules in. It is the working folder, and the import path is put back."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an edit within a second would go unseen
    made = Project(tmp_path)
    yield made
    made.forget()


@pytest.fixture
def page_namespace(project, monkeypatch):
    """The globals for a page's examples. They see no GPU unless they ask for one, and leave no module."""
    monkeypatch.setenv("GOMPUTE_BACKENDS", "cpu")
    monkeypatch.setattr(tempfile, "tempdir", str(project.folder))
    return {"__name__": __name__}


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector(request):
    """Keep each garbage collection from walking numba, pandas, Dask and what earlier tests have cached."""
    gc.collect()
    gc.freeze()
    usual = gc.get_threshold()
    if request.path.parent.name not in OFTEN_COLLECTED:
        gc.set_threshold(50_000, 20, 20)
    yield
    gc.set_threshold(*usual)


@pytest.fixture(autouse=True)
def _clean_state(request, monkeypatch):
    for variable in ("GOMPUTE_BACKENDS", "GOMPUTE_STRICT", "GOMPUTE_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    if _has_standins(request.config):
        for standin in standins.install().values():
            standin.reset()
        g.release_memory()  # or an earlier test's idle blocks would stretch a stand-in's small memory
        for standin in standins.install().values():
            standin.calls.clear()
