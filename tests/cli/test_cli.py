"""The `gompute` command."""

import io
import json
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile

import numpy as np
import pytest

import gompute_py as g
from gompute_cuda import compiler as cuda_compiler
from gompute_py.artifacts import container
from gompute_py.artifacts.artifact import stored_artifact
from gompute_py.artifacts.builds import Builds
from gompute_py.cli import selftest
from gompute_py.cli.main import main
from tests.cli.conftest import SETTINGS
from tests.projects import KERNELS
from tests.support import ROOT, run_python


@pytest.mark.parametrize(("flag", "text"), [("--version", g.__version__), ("--help", "selftest")])
def test_version_and_help_need_no_driver(flag, text):
    script = f"""
        import atexit, runpy, sys
        heavy = ("numba", "llvmlite", "hip", "gompute_cuda", "gompute_hip", "gompute_cpu")
        atexit.register(lambda: print([name for name in heavy if name in sys.modules]))
        sys.argv[1:] = [{flag!r}]
        runpy.run_module("gompute_py", run_name="__main__")
    """
    output = run_python(script).stdout
    assert text in output and output.endswith("[]\n")


def test_no_command_is_a_usage_error():
    result = subprocess.run([sys.executable, "-m", "gompute_py"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2 and "usage: gompute" in result.stderr


def test_flags_override_the_projects_settings(gompute, app, monkeypatch):
    monkeypatch.chdir(app.parent)
    assert gompute("build").startswith(f"{app}: double for sm_75, x86-64-v2 (")
    gompute("build app.kernels --cuda sm_80,sm_90 --cuda SM_86 --cpu off --jit")
    index, _ = container.read(app)
    assert (index["targets"], index["jit"]) == (["sm_80", "sm_86", "sm_90"], True)


@pytest.mark.filterwarnings("default")
def test_auto_warns_and_off_is_silent(gompute, app):
    assert "warning: cuda is off in the bundle" in gompute("build --cuda auto")
    assert "warning" not in gompute("build --cuda off")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SETTINGS.replace("\n", "\r\n"),
        SETTINGS.replace('["sm_75"]', '" SM_75, "').replace('["app.kernels"]', "'app.kernels'"),
        SETTINGS.replace('"off"', '["off"]'),
    ],
)
def test_settings_as_people_save_them(gompute, app, project, text):
    (project.folder / "pyproject.toml").write_bytes(text.encode())
    assert "double for sm_75, x86-64-v2 (" in gompute("build")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cuda =", "cude =", "tool.gompute.cude is an unknown key. Did you mean cuda?"),
        ("sm_75", "sm75", "tool.gompute.cuda has the unknown arch 'sm75'. Choose"),
        ('"off"', "false", "tool.gompute.hip must be a list of names, not False. Choose auto, off"),
        ('"off"', "off", "is not valid TOML"),
        ("tool.gompute", "tool.gompute-py", "Name it [tool.gompute]"),
        ('modules = ["app.kernels"]', "", "name a module"),
        ('"app.kernels"', '"app.kernels", "app.more"', "there is no module 'app.more'"),
    ],
)
def test_bad_settings_give_the_fix_and_write_nothing(gompute, app, project, old, new, message):
    (project.folder / "pyproject.toml").write_text(SETTINGS.replace(old, new))
    output = gompute("build", 1)
    assert message in output and "Traceback" not in output and not app.exists()


def test_a_module_that_fails_shows_its_line(gompute, app, project):
    project.edit("GAIN = 2.0", "GAIN = int('two')")
    assert "GAIN = int('two')" in gompute("build", 1)
    project.edit("GAIN = int('two')", "raise SystemExit")
    for command in ("build", "verify"):
        assert "app.kernels exits as it is imported" in gompute(command, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x * GAIN", "x + GAIN", "is stale: in double, the function helper has changed"),
        ("GAIN = 2.0", "GAIN = 3.0", "is stale: in double, GAIN has changed"),
        ("GAIN = 2.0", "GAIN = 2.0\nmore = g.sum(dtypes=[g.u8])", "lacks the kernel more"),
        ("def double", "def twice", "double is no longer exported"),
    ],
)
def test_verify_catches_an_edit_with_no_gpu(gompute, app, project, old, new, message):
    assert "is missing" in gompute("verify", 1)
    gompute("build")
    assert gompute("verify") == f"{app}: ok\n"
    project.edit(old, new)
    assert message in gompute("verify", 1)


def test_verify_checks_targets_signatures_and_bytes(gompute, app, project):
    project.edit("@g.map\ndef double(x: g.f32)", "@g.map(dtypes=[g.f32, g.u8])\ndef double(x)")
    gompute("build")
    output = gompute("verify --hip gfx942", 1)
    assert "lacks the target gfx942" in output
    assert "`gompute build app.kernels --cuda sm_75 --hip gfx942 --cpu x86-64-v2`" in output
    assert "was built with jit = false" in gompute("verify --jit", 1)
    project.edit("g.u8", "g.i8")
    output = gompute("verify", 1)
    assert "lacks the kernel double for (i8)" in output and "no longer declares (u8)" in output
    app.write_bytes(app.read_bytes()[:-1] + b"?")
    assert "checksum" in gompute("verify", 1)


def test_verify_catches_what_only_another_python_would_find_stale(gompute, app, project):
    project.edit("x * GAIN", "x * (1 + 1)")
    gompute("build")
    project.edit("(1 + 1)", "2")  # the same bytecode
    g.AutoKernel(project.load("app.kernels").double, strict=True)
    assert "helper has changed" in gompute("verify", 1)


def pack_wheel(app, name="app.whl", without="?", prefix=""):
    with zipfile.ZipFile(app.parents[2] / name, "w") as wheel:
        for path in (path for path in app.parent.iterdir() if without not in path.name):
            wheel.write(path, f"{prefix}app/{path.name}")


def test_verify_checks_a_wheel_and_not_the_sources_beside_it(gompute, app, project):
    project.write("g.require_bundle(__name__)\n" + textwrap.dedent(KERNELS), "src/app/kernels")
    gompute("build")
    pack_wheel(app), pack_wheel(app, "lost.whl", ".gompute"), pack_wheel(app, "empty.whl", "kernels")
    pack_wheel(app, "data.whl", prefix="app-1.data/purelib/")
    project.edit("GAIN = 2.0", "GAIN = 3.0")
    pack_wheel(app, "stale.whl")
    inside = "app/kernels.gompute"
    assert gompute("verify app.whl data.whl") == f"app.whl/{inside}: ok\ndata.whl/{inside}: ok\n"
    assert f"stale.whl/{inside} is stale: in double, GAIN" in gompute("verify app.whl stale.whl", 1)
    assert "lacks the target gfx942" in gompute("verify app.whl app.kernels --hip gfx942", 1)
    assert "empty.whl lacks the module app.kernels" in gompute("verify empty.whl", 1)
    assert f"lost.whl/{inside} is missing" in gompute("verify lost.whl", 1)
    assert "as package data" in gompute("verify lost.whl", 1)
    assert "Then build the wheel again" in gompute("verify stale.whl", 1)
    (project.folder / "pyproject.toml").unlink()
    assert gompute("verify app.whl").endswith(": ok\n") and "is missing" in gompute("verify lost.whl", 1)
    assert "holds no bundle" in gompute("verify empty.whl", 1)
    assert "there is no wheel" in gompute("verify other.whl", 1)
    (project.folder / "app.whl").write_text("no zip file")
    assert "is not a readable wheel" in gompute("verify app.whl", 1)


def test_verify_says_when_it_checked_the_sources_and_not_the_installed_copy(gompute, app, project):
    shutil.copytree(app.parent, installed := project.folder / "site/app")
    sys.path.append(str(installed.parent))
    gompute("build")
    output = gompute("verify")
    assert f"checked is {app}. The installed copy, {installed / 'kernels.py'}, has no bundle" in output
    shutil.copy(app, installed)
    assert "kernels.py, was not checked" in gompute("verify")


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])
def test_every_command_prints_a_path_that_the_encoding_lacks(project, no_gpu, monkeypatch, errors):
    project.write(KERNELS.replace("double", "\u500d"), "\u9879\u76ee/kernels")
    monkeypatch.chdir(project.folder / "\u9879\u76ee")
    monkeypatch.setenv("GOMPUTE_CACHE_DIR", os.path.abspath("cache"))
    build = "build kernels --cuda off --hip off --cpu x86-64-v2"
    for line in (
        build,
        "verify kernels",
        "show kernels",
        "inspect kernels:\u500d",
        "info",
        "cache list",
        "cache clear",
    ):
        monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", errors))
        assert main(line.split()) == 0
        assert (rb"\u500d" if "inspect" in line else rb"\u9879\u76ee") in output.buffer.getvalue()


def test_info(gompute, drivers, monkeypatch):
    drivers["cuda"].configure(devices=["sm_70", "sm_86"])
    drivers["hip"].fail("hipModuleLoadData", 200)
    found = json.loads(gompute("info --json"))
    assert [device["status"] for device in found["backends"]["cuda"]["devices"]] == ["unavailable", "usable"]
    assert found["backends"]["hip"]["status"] == "broken" and found["selected"] == "cpu"
    assert found["versions"]["gompute-py"] == g.__version__
    drivers["cuda"].fail("cuInit", 803)
    monkeypatch.setenv("GOMPUTE_BACKENDS", "cuda,hip")
    output = gompute("info")
    assert "cuda: broken: cuInit failed" in output and "rejects the code object" in output
    assert "cpu:0: usable (GOMPUTE_BACKENDS leaves it out)" in output and "chooses: nothing" in output


def test_inspect(gompute, project):
    project.write(KERNELS + "    add = g.map(lambda a, b: a + b)")
    output = gompute("inspect kernels:double --target sm_75")
    assert output.startswith("double: (f32) -> f32") and ".target sm_75" in output
    assert "amdgpu_kernel" in gompute("inspect kernels:double --target gfx942 --llvm")
    assert "(i8, i8) -> i8" in gompute("inspect kernels:add --dtype i8")
    assert "(f32, f32) -> f32" in gompute("inspect kernels:add --dtype float32,f32")
    for line, message in {
        "kernels": "Write MODULE:KERNEL",
        "kernels:triple": "It has: double, add",
        "kernels:add": "--dtype f32",
        "kernels:add --dtype f4": "unknown dtype",
        "kernels:double --target sm_7": "unknown target",
    }.items():
        assert message in gompute(f"inspect {line}", 1)


def test_inspect_compiles_no_code_unless_it_is_asked_for(gompute, project, monkeypatch):
    project.write("halve = g.map(lambda x: x / 2, dtypes=[g.f32, g.f64], name='halve')")
    code = gompute("inspect kernels:halve --assembly")
    assert "gompute_halve" in code and code == gompute("inspect kernels:halve --target native")
    monkeypatch.setattr(Builds, "compiled", None)
    first, second = gompute("inspect kernels:halve").split("\n\n")
    assert first.startswith("halve: (f32) -> f32") and second.startswith("halve: (f64) -> f64")
    assert code.startswith(first) and "gompute_halve" not in first + second


def test_inspect_shows_each_stage_after_the_same_report(gompute, project):
    project.write(
        KERNELS + "    import math\n    grow = g.map(lambda x: math.exp(x), dtypes=[g.f32], name='grow')"
    )
    line = "inspect kernels:grow --target sm_75"
    outputs = {
        stage: gompute(f"{line} --stage {stage}") for stage in ("typed", "expanded", "llvm", "assembly")
    }
    assert len({output.partition("\n\n")[0] for output in outputs.values()}) == 1
    assert outputs["typed"].endswith("b0:\n  %0: f32 = math.exp in0\n  return %0\n")
    assert " = fma " in outputs["expanded"] and "math.exp" not in outputs["expanded"]
    assert "@llvm.fma.f32" in outputs["llvm"] and outputs["llvm"] == gompute(f"{line} --llvm")
    assert "fma.rn.f32" in outputs["assembly"] and outputs["assembly"] == gompute(line)
    assert outputs["assembly"] == gompute(f"{line} --assembly")


@pytest.fixture
def only_the_sum(monkeypatch):
    cases = [case for case in selftest._cases() if "sum" in case[0]]
    monkeypatch.setattr(selftest, "_cases", lambda: cases)
    return cases


@pytest.mark.slow
def test_selftest_finds_every_stored_result_on_the_cpu(gompute, no_gpu):
    assert gompute("selftest").count("the stored bits") == len(selftest._STORED_DIGESTS) == 9


def test_selftest_fails_on_a_cpu_that_gives_other_bits(gompute, no_gpu, only_the_sum):
    name, spec, inputs = only_the_sum[0]
    assert selftest._digest(spec.reference(*inputs)) == selftest._STORED_DIGESTS[name]
    only_the_sum[0] = name, g.sum(lambda x: x * 1.000001), inputs
    assert f"{name}: FAILED: the results' digest is" in gompute("selftest", 1)


def test_selftest_with_no_gpu_fails_only_if_one_is_required(gompute, no_gpu, drivers, only_the_sum):
    assert "the stored bits\n" in (output := gompute("selftest")) and "No GPU was found" in output
    assert "one is required" in gompute("selftest --require gpu", 1)
    drivers["cuda"].fail("cuInit", 803)
    assert "cuda: broken" in gompute("selftest", 1)


@pytest.mark.slow
def test_selftest_runs_every_case_on_the_stand_ins(gompute, drivers, monkeypatch):
    monkeypatch.setattr(selftest, "_COUNT", 300)
    monkeypatch.setattr(selftest, "_compare_with_stored", lambda *_: None)  # those are for the full count
    output = gompute("selftest --require gpu")
    assert output.count("the same bits") == 18 and "Passed on 2 GPUs" in output


def test_selftest_fails_on_a_gpu_that_rounds_otherwise(gompute, drivers, monkeypatch):
    build = cuda_compiler.build

    def miscompiled(program, arch):
        built = build(program, arch)
        return stored_artifact(arch, built.code.replace(b"mul.rn.f32", b"add.rn.f32"), built._entries)

    cases = [("square", g.map(lambda x: x * x), (np.arange(5, dtype=g.f32),))]
    monkeypatch.setattr(selftest, "_cases", lambda: cases)
    monkeypatch.setitem(selftest._STORED_DIGESTS, "square", selftest._digest(np.arange(5, dtype=g.f32) ** 2))
    drivers["cuda"].configure(devices=[])
    assert "one is required" in gompute("selftest --require cuda", 1)
    drivers["cuda"].configure(devices=["sm_80"])
    monkeypatch.setattr(cuda_compiler, "build", miscompiled)
    assert "square: FAILED: 3 differ, the first at 1" in gompute("selftest", 1)


def test_cache_list_and_clear(gompute, project, monkeypatch):
    assert "The cache is off" in gompute("cache list")
    monkeypatch.setenv("GOMPUTE_CACHE_DIR", str(project.folder / "cache"))
    assert gompute("cache list").startswith("0 entries")
    g.map(lambda x: x, name="same")(np.ones(1, g.u8))
    assert "same(u8): native" in gompute("cache list")
    assert "Deleted" in gompute("cache clear") and not list((project.folder / "cache").iterdir())
