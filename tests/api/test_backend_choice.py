"""Each row of the table in docs/backends.md, by injecting driver codes into the stand-ins."""

import sys
import warnings
from functools import partial

import numpy as np
import pytest

import gompute_py as g
from gompute_cuda import driver as cuda_driver
from gompute_hip import linker
from gompute_py.dispatch import dispatcher
from tests import standins
from tests.support import run_python

INIT = {"cuda": "cuInit", "hip": "hipInit"}
LAUNCH = {"cuda": "cuLaunchKernel", "hip": "hipModuleLaunchKernel"}
OTHER = {"cuda": "hip", "hip": "cuda"}


@pytest.fixture(params=["annotated", "generic"])
def spec(request, monkeypatch):
    """A spec that nothing has been compiled for, in a process that has no context yet."""

    def double(x: g.f32):
        return x * 2

    monkeypatch.setattr(cuda_driver, "_contexts", {})
    dispatcher._build_probe.cache_clear()
    return g.map(double if request.param == "annotated" else lambda x: x * 2, name="double")


def works(kernel):
    return kernel(np.array([1, 2], g.f32)).tolist() == [2, 4]


def disturb(standin, change):
    standin.configure(**change) if isinstance(change, dict) else standin.fail(*change)


NO_GPU = [
    ("cuda", ("cuInit", 100), "finds no NVIDIA GPU"),
    ("cuda", ("cuInit", 34), "stub"),
    ("cuda", {"devices": []}, "finds no NVIDIA GPU"),
    ("cuda", {"devices": ["sm_70"]}, r"sm_70\) is older than sm_75"),
    ("hip", ("hipInit", 100), "finds no AMD GPU"),
    ("hip", ("hipInit", 101), "finds no AMD GPU"),
    ("hip", ("hipGetDeviceCount", 100), "finds no AMD GPU"),
    ("hip", {"devices": []}, "finds no AMD GPU"),
    ("hip", {"devices": ["gfx803"]}, r"gfx803\) is older than gfx900"),
]
BROKEN = [
    ("cuda", ("cuInit", 803), "803.*reboot"),
    ("cuda", ("cuInit", 804), "804.*cuda-compat"),
    ("cuda", ("cuInit", 999), "999.*nvidia-smi"),
    ("cuda", ("cuDevicePrimaryCtxRetain", 2), "cuDevicePrimaryCtxRetain.*OUT_OF_MEMORY"),
    ("cuda", ("cuCtxPushCurrent_v2", 201), "201"),
    ("cuda", ("cuModuleLoadDataEx", 218), "INVALID_PTX"),
    ("cuda", ("cuModuleLoadDataEx", 209), "209.*another kind of GPU"),
    ("cuda", ("cuModuleLoadDataEx", 222), r"driver for CUDA 12\.4.*too old.*Update"),
    ("cuda", {"devices": ["sm_90"], "version": 11040}, r"222.*driver for CUDA 11\.4.*too old"),
    ("cuda", ("cuModuleGetFunction", 500), "NOT_FOUND"),
    ("hip", ("hipInit", 35), "35.*amdgpu driver"),
    ("hip", ("hipInit", 4242), r"unknown error \(4242\)"),
    ("hip", {"version": 50731921}, r"HIP 5\.7 is too old"),
    ("hip", {"devices": ["gfx1300"]}, "cannot compile for.*gfx1300.*Update"),
    ("hip", ("hipSetDevice", 101), "hipSetDevice"),
    ("hip", ("hipModuleLoadData", 200), "rejects the code object"),
    ("hip", ("hipModuleLoadData", 209), "rejects the code object"),
    ("hip", ("hipModuleGetFunction", 500), "hipErrorNotFound"),
]


def test_the_order_is_cuda_then_hip_then_cpu(drivers, spec):
    for expected in ("cuda", "hip", "cpu"):
        with g.AutoKernel(spec, strict=True) as kernel:
            assert kernel.selected() is g.Backend(expected)
            assert f"{expected}: chosen" in kernel.explain()
            assert works(kernel)
        assert [len(drivers[name].launches) for name in INIT] == [1, int(expected != "cuda")]
        if expected != "cpu":
            drivers[expected].fail(INIT[expected], 100)


@pytest.mark.parametrize(("name", "change", "reason"), NO_GPU, ids=str)
def test_no_gpu_is_silent_even_when_strict(drivers, spec, capfd, name, change, reason):
    disturb(drivers[name], change)
    drivers[OTHER[name]].configure(devices=[])
    for strict in (False, True):
        with g.AutoKernel(spec, strict=strict) as kernel:  # any warning is an error in this suite
            assert kernel.selected() == "cpu" and works(kernel)
            assert f"{name}: unavailable" in kernel.explain()
    with pytest.raises(g.BackendUnavailableError, match=f"{name} is unavailable.*{reason}"):
        g.Kernel(spec, name)
    assert capfd.readouterr() == ("", "")


def check_broken(spec, name, reason, following):
    with pytest.warns(g.BrokenBuildWarning, match=f"on {name}.*{reason}.*Running on {following}") as caught:
        kernel = g.AutoKernel(spec)
    assert [warning.filename for warning in caught] == [__file__]
    with kernel:
        assert kernel.selected() == following and works(kernel)
        assert f"{name}: broken" in kernel.explain()
    for start in (lambda: g.AutoKernel(spec, strict=True), lambda: g.Kernel(spec, name)):
        with pytest.raises(g.BrokenBuildError, match=reason):
            start()


@pytest.mark.parametrize(("name", "change", "reason"), BROKEN, ids=str)
@pytest.mark.sampled(every=3)
def test_a_gpu_that_cannot_start_warns_once_or_raises(drivers, spec, name, change, reason):
    drivers[OTHER[name]].configure(devices=[])
    modules = drivers[name].live_modules
    disturb(drivers[name], change)
    check_broken(spec, name, reason, "cpu")
    assert drivers[name].live_modules <= modules


def test_cuda_is_broken_and_hip_works(drivers, spec):
    drivers["cuda"].fail("cuModuleLoadDataEx", 218)
    check_broken(spec, "cuda", "INVALID_PTX", "hip")
    assert len(drivers["hip"].launches) == 1


def test_two_broken_gpus_share_one_warning(drivers, spec):
    drivers["cuda"].fail("cuInit", 803)
    drivers["hip"].fail("hipInit", 35)
    with pytest.warns(g.BrokenBuildWarning, match="on cuda.*803.*on hip.*35.*Running on cpu") as caught:
        g.AutoKernel(spec)
    assert len(caught) == 1


@pytest.mark.parametrize("linkers", [[], [[sys.executable, "-c", "raise SystemExit('too old')"]]], ids=len)
def test_an_amd_gpu_with_no_working_linker_is_broken(drivers, spec, monkeypatch, linkers):
    drivers["cuda"].configure(devices=[])
    monkeypatch.setattr(
        linker, "_linkers", lambda: [("old", partial(linker._run, command)) for command in linkers]
    )
    check_broken(spec, "hip", f"{'too old' if linkers else 'no linker'}.*pip install .ziglang", "cpu")


def test_a_function_that_does_not_compile_is_never_a_fallback(drivers):
    def bad(x: g.bool_):
        return x - x

    for start in (g.AutoKernel, lambda s: g.AutoKernel(s, strict=True), lambda s: g.Kernel(s, "hip")):
        with pytest.raises(g.CompileError):
            start(g.map(bad))
        with start(g.map(lambda x: x - x)) as kernel, pytest.raises(g.CompileError):
            kernel(np.array([True]))


def test_every_declared_signature_is_loaded_at_the_start(drivers):
    spec = g.map(lambda x: x * 2, dtypes=[g.f32, g.i8, g.f64])
    with g.AutoKernel(spec) as kernel:
        assert works(kernel)
        assert drivers["cuda"].calls["cuModuleLoadDataEx"] == 3
        assert drivers["cuda"].calls["cuInit"] == 1
    drivers["cuda"].fail("cuModuleLoadDataEx", 218, after=2)
    with pytest.raises(g.BrokenBuildError):
        g.AutoKernel(spec, strict=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_fault_after_the_start_is_never_rerun(drivers, spec, gpu, strict):
    data = np.ones(4, g.f32)
    with g.AutoKernel(spec, strict=strict, require=gpu) as kernel:
        drivers[gpu].fail(LAUNCH[gpu], 719)
        with pytest.raises(g.DriverError, match="restart the process") as caught:
            kernel.run(data)
        assert kernel.selected() == gpu
    assert (caught.value.backend, caught.value.code) == (gpu, 719)
    assert caught.value.name == {"cuda": "CUDA_ERROR_LAUNCH_FAILED", "hip": "hipErrorLaunchFailure"}[gpu]
    assert data.tolist() == [1] * 4


def test_require_refuses_to_settle_for_less(drivers, spec):
    assert [g.AutoKernel(spec, require=r).selected() for r in ("gpu", "hip", "cpu")] == ["cuda", "hip", "cpu"]
    drivers["cuda"].fail("cuInit", 803)
    drivers["hip"].configure(devices=[])
    for require, reason in [
        ("gpu", "(?s)cuda: broken.*hip: unavailable"),
        ("cuda", "803"),
        ("hip", "no AMD GPU"),
    ]:
        with pytest.raises(g.BackendUnavailableError, match=reason):
            g.AutoKernel(spec, require=require)
    with pytest.raises(ValueError, match="require must be one of gpu, cuda, hip, cpu"):
        g.AutoKernel(spec, require="metal")


def test_the_environment_sets_the_order(drivers, spec, monkeypatch):
    monkeypatch.setenv("GOMPUTE_BACKENDS", "hip, cpu")
    kernel = g.AutoKernel(spec)
    assert kernel.selected() == "hip" and not drivers["cuda"].calls
    assert "cuda: not tried: GOMPUTE_BACKENDS leaves it out" in kernel.explain()
    monkeypatch.setenv("GOMPUTE_BACKENDS", "hip")
    drivers["hip"].configure(devices=[])
    with pytest.raises(g.BackendUnavailableError, match="cpu: not tried: GOMPUTE_BACKENDS"):
        g.AutoKernel(spec)


def test_the_environment_can_force_strictness_but_not_lift_it(drivers, spec, monkeypatch):
    drivers["cuda"].fail("cuInit", 803)
    for value, strict in [("1", False), ("0", True)]:
        monkeypatch.setenv("GOMPUTE_STRICT", value)
        with pytest.raises(g.BrokenBuildError):
            g.AutoKernel(spec, strict=strict)
    with warnings.catch_warnings(action="ignore", category=g.BrokenBuildWarning):
        assert g.AutoKernel(spec).selected() == "hip"


@pytest.mark.parametrize(
    "setting",
    [
        *("BACKENDS=metal", "BACKENDS=cpu,", "BACKENDS=cpu,cpu", "STRICT=maybe"),
        *("NUM_THREADS=0", "NUM_THREADS=-2", "NUM_THREADS=two", "NUM_THREADS=1.5", "NUM_THREADS=99999"),
    ],
)
def test_a_bad_variable_is_named(spec, monkeypatch, setting):
    name, value = f"GOMPUTE_{setting}".split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        g.AutoKernel(spec)


QUIET = """
    import ctypes, sys, warnings
    import numpy as np
    import gompute_py as g
    warnings.simplefilter("error")

    class NoDriver(ctypes.CDLL):  # in case this machine has a real one
        def __init__(self, name, *args, **options):
            super().__init__(str(name).replace("libcuda", "libmissing"), *args, **options)

    ctypes.CDLL = NoDriver
    {prelude}
    kernel = g.AutoKernel(g.map(lambda x: x + 1), strict=True)
    assert kernel.selected() == "cpu" and kernel([1]).tolist() == [2]
    assert "no NVIDIA driver" in kernel.explain() and {reason!r} in kernel.explain(), kernel.explain()
    assert not sys.modules.get("hip"), "with no runtime, the slow import is for nothing"
"""


NO_BINDING = "import gompute_hip.presence as p; p._has_card = lambda _: False; sys.modules['hip'] = None"


@pytest.mark.parametrize(("prelude", "reason"), [("", "ROCm runtime"), (NO_BINDING, "has no AMD GPU")])
def test_with_no_driver_nothing_is_printed_or_warned(prelude, reason):
    result = run_python(QUIET.format(prelude=prelude, reason=reason), {"HIP_VISIBLE_DEVICES": "-1"})
    assert (result.stdout, result.stderr) == ("", "")


def test_a_forked_child_is_told_why_its_gpu_fails(drivers):
    script = """
        import os, warnings
        import gompute_py as g
        warnings.simplefilter("ignore", DeprecationWarning)
        kernel = g.AutoKernel(g.map(lambda x: x + 1))
        kernel([1])
        if not os.fork():
            try:
                kernel([1])
            except g.DriverError as error:
                print(error, flush=True)
            kernel.close()
            os._exit(0)
        assert os.wait()[1] == 0 and kernel([1]).tolist() == [2]
    """
    assert "'spawn'" in run_python(script, standins.environment(cuda={})).stdout
