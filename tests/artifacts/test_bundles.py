"""Building bundles, and the rows of the table in docs/backends.md that concern them."""

import compileall
import hashlib
import random
import shutil
import struct
import sys
import warnings
import zipfile
from functools import partial

import numpy as np
import pytest

import gompute_py as g
from gompute_cpu import driver as cpu_driver
from gompute_hip import linker
from gompute_py.artifacts import container
from gompute_py.artifacts.builds import Builds
from gompute_py.fingerprint import code_digests
from tests import standins
from tests.projects import KERNELS
from tests.support import ROOT, run_python

X = np.array([1, 2], g.f32)
BOTH = {"cuda": "sm_75", "hip": "gfx1100"}


@pytest.fixture
def only(drivers):
    """Leaves the machine with one card, or with none."""

    def keep(name=None, arch=None):
        for each, standin in drivers.items():
            standin.configure(devices=[arch or BOTH[each]] if each == name else [])

    return keep


@pytest.fixture
def compiles(monkeypatch):
    """The targets that are compiled for, from when the test clears the list."""
    targets, compiled = [], Builds.compiled
    monkeypatch.setattr(Builds, "compiled", lambda *args: targets.append(args[2].arch) or compiled(*args))
    return targets


@pytest.fixture
def built(project, compiles):
    def build(source=KERNELS, **options):
        project.write(source)
        project.build(**BOTH | options)
        compiles.clear()
        return project.load()

    return build


def runs_on(spec, backend, expected=(2, 4), **options):
    with g.AutoKernel(spec, **options) as kernel:
        assert (kernel.selected(), kernel(X).tolist()) == (backend, list(expected))
        return kernel.explain()


def is_broken(spec, name, reason, expected=(2, 4)):
    with pytest.warns(g.BrokenBuildWarning, match=f"{reason}.*Running on cpu instead") as caught:
        runs_on(spec, "cpu", expected)
    assert [warning.filename for warning in caught] == [__file__]
    for start in (lambda: g.AutoKernel(spec, strict=True), lambda: g.Kernel(spec, name)):
        with pytest.raises(g.BrokenBuildError, match=reason):
            start()


@pytest.mark.parametrize("name", ["cuda", "hip", None])
def test_a_spec_runs_from_its_bundle_with_no_compiler_or_linker(built, only, compiles, monkeypatch, name):
    module = built()
    only(name)
    monkeypatch.setattr(linker, "_linkers", tuple)
    runs_on(module.double, name or "cpu", strict=True)
    assert module.double(X).tolist() == [2, 4] and compiles == []


def test_a_backend_that_is_off_is_silent(built, only, gpu, drivers):
    module = built(**{gpu: "off"})
    only(gpu)
    assert f"{gpu}: unavailable: it is off in the bundle" in runs_on(module.double, "cpu", strict=True)
    with pytest.raises(g.BackendUnavailableError, match="off in the bundle"):
        g.Kernel(module.double, gpu)
    assert not drivers[gpu].calls


@pytest.mark.parametrize(
    ("name", "target", "card"), [("cuda", "sm_90", "sm_86"), ("hip", "gfx1100", "gfx942")]
)
def test_the_wrong_arch_is_a_broken_build(built, only, name, target, card):
    module = built(**{name: target})
    only(name, card)
    is_broken(
        module.double, name, f"no image for {card}.*gompute build kernels .*--{name} {card},{target} .*v2`"
    )


def test_a_newer_card_takes_the_best_image_that_its_driver_loads(built, only, drivers, compiles):
    module = built(cuda="sm_75,sm_90,sm_120")
    only("cuda", "sm_90")
    for version, attempts in [(12040, 1), (11040, 2)]:  # the older one refuses the PTX of sm_90
        drivers["cuda"].configure(version=version)
        drivers["cuda"].calls.clear()
        runs_on(module.double, "cuda", strict=True)
        assert drivers["cuda"].calls["cuModuleLoadDataEx"] == attempts
    drivers["cuda"].fail("cuModuleLoadDataEx", 222)
    is_broken(module.double, "cuda", "too old")
    assert compiles == []


UNEXPORTED = {
    "private": "_k = g.map(helper, dtypes=[g.f32])\nget = lambda: _k",
    "left out of __all__": "__all__ = ['double']\nk = g.map(helper, dtypes=[g.f32])\nget = lambda: k",
    "made in a function": "get = lambda: g.map(helper)",
}


@pytest.mark.parametrize("case", UNEXPORTED)
def test_an_unexported_kernel(built, only, case):
    spec = built(KERNELS + "\n    " + UNEXPORTED[case].replace("\n", "\n    ")).get()
    for name in BOTH:
        only(name)
        is_broken(spec, name, "not exported.*public name in kernels")
    only()
    runs_on(spec, "cpu")
    assert spec(X).tolist() == [2, 4]
    with pytest.raises(g.BrokenBuildError, match="not exported"):
        g.AutoKernel(spec, strict=True)
    with pytest.raises(g.BackendUnavailableError):
        g.Kernel(spec, "cuda")


def test_a_bundle_for_the_cpu_alone_lacks_nothing(built):
    runs_on(built(KERNELS + "    _k = g.map(helper)", cuda="off", hip="off")._k, "cpu", strict=True)


def test_with_jit_a_gpu_compiles_what_the_bundle_lacks(built, only, compiles):
    module = built(KERNELS + "    _k = g.map(helper)", cuda="off", jit=True)
    for name, card, expected in [
        ("hip", "gfx1100", []),
        ("hip", "gfx942", ["gfx942"]),
        ("cuda", "sm_80", ["sm_80"]),
    ]:
        only(name, card)
        compiles.clear()
        runs_on(module.double, name, strict=True)
        assert compiles == expected
    runs_on(module._k, "cuda", strict=True)


def test_an_undeclared_signature_compiles_on_the_cpu_and_is_refused_on_a_gpu(built, project, only, gpu):
    spec = built("k = g.map(lambda x: x * 2, dtypes=[g.f32, g.i8])").k
    only(gpu)
    assert spec(X.astype(g.f64)).tolist() == [2, 4]
    with g.Kernel(spec, gpu) as kernel:
        with pytest.raises(g.BrokenBuildError, match=r"for \(f32\) and \(i8\), and not for \(f64\). Cast"):
            kernel(X.astype(g.f64))
        assert kernel(X.astype(g.i8)).tolist() == [2, 4]
    project.edit("g.i8", "g.i8, g.f64")
    is_broken(project.load().k, gpu, "not exported.*Build it again")


TWICE = "k = g.map(lambda x: x * 2, dtypes=[g.f64])"


def test_strict_ci_warns_of_a_call_that_a_gpu_would_have_no_code_for(built, only, monkeypatch):
    spec, integers = built(TWICE).k, np.arange(2)
    only()
    assert g.AutoKernel(spec)(integers).tolist() == [0, 2]
    strict = g.AutoKernel(spec, strict=True)
    monkeypatch.setenv("GOMPUTE_STRICT", "1")
    for kernel in (strict, g.AutoKernel(spec), g.Kernel(spec, "cpu"), spec):
        assert kernel(np.ones(1)).tolist() == [2]
        for value in (integers, 1.5):
            for _ in range(2):  # Warnings are errors here, and a call that raised one must raise it again.
                with pytest.raises(g.BrokenBuildWarning, match=r"on a GPU: .* for \(f64\), and not for"):
                    kernel(value)
            with pytest.warns(g.BrokenBuildWarning):
                assert np.array_equal(kernel(value), value * 2)
            assert np.array_equal(kernel(value), value * 2)
    for options in ({"jit": True}, {"cuda": "off", "hip": "off"}):
        assert g.AutoKernel(built(TWICE, **options).k)(integers).tolist() == [0, 2]


def test_an_auto_kernel_runs_host_arrays_of_an_undeclared_type_on_the_cpu(built, only, gpu, monkeypatch):
    module, integers = built(f"{TWICE}\ntotal = g.sum(dtypes=[g.f64])"), np.arange(3)
    only(gpu)
    kernel = g.AutoKernel(module.k)
    for call, value, expected in [
        (kernel, integers, [0, 2, 4]),
        (kernel, 1.5, 3),
        (g.AutoKernel(module.total), integers, 3),
    ]:
        with pytest.warns(g.BrokenBuildWarning, match=f"on {gpu}: .*Running on cpu instead") as caught:
            assert call(value).tolist() == call(value).tolist() == call(value).tolist() == expected
        assert len(caught) == 1 and caught[0].filename == __file__
    assert kernel.selected() == gpu and kernel(np.ones(1)).tolist() == [2]
    resident, refused = kernel.alloc(3, g.i64), partial(pytest.raises, g.BrokenBuildError, match="not for")
    with refused():
        kernel(resident)
    with refused():
        kernel.launch(resident)
    others = [g.AutoKernel(module.k, strict=True), g.AutoKernel(module.k, require="gpu")]
    monkeypatch.setenv("GOMPUTE_BACKENDS", gpu)
    for other in (*others, g.AutoKernel(module.k)):
        with refused():
            other(integers)
    kernel.close()
    with pytest.raises(ValueError, match="closed"):
        kernel(integers)


@pytest.mark.parametrize("name", ["cuda", None])
@pytest.mark.parametrize("jit", [False, True])
def test_a_stale_bundle_never_runs(built, project, only, monkeypatch, name, jit):
    built(jit=jit)
    only(name)
    project.edit("x * GAIN", "x + GAIN")
    spec, reason = project.load().double, "is stale: the function helper has changed.*gompute build kernels"
    is_broken(spec, "cuda", reason, (3, 4))
    for call in (spec, lambda x: g.Kernel(spec, "cpu")(x)):
        with monkeypatch.context() as patch, pytest.raises(g.BrokenBuildError, match=reason):
            patch.setenv("GOMPUTE_STRICT", "1")
            call(X)
        with pytest.warns(g.BrokenBuildWarning, match=reason) as caught:
            assert call(X).tolist() == [3, 4]
        assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(g.BackendUnavailableError, match="stale"):
        g.AutoKernel(spec, require="gpu")


def test_a_function_that_does_not_compile_comes_before_the_bundle(built, project):
    built()
    project.edit("x * GAIN", "[x]")
    spec = project.load().double
    for start in (
        lambda: g.AutoKernel(spec),
        lambda: g.AutoKernel(spec, strict=True),
        lambda: g.Kernel(spec, "hip"),
    ):
        with pytest.raises(g.CompileError):
            start()


def test_a_required_bundle_that_is_missing_is_corrupt(built, project):
    module = built(KERNELS + "    g.require_bundle(__name__)\n    handle = g.AutoKernel(double, strict=True)")
    assert module.handle(X).tolist() == [2, 4]
    project.bundle.unlink()
    is_broken(module.double, "cuda", "is missing, and its module requires it")
    with pytest.raises(ModuleNotFoundError, match="no module 'kernelz'"):
        g.require_bundle("kernelz")


def test_hip_python_missing_is_broken_only_on_an_amd_machine(built, only, monkeypatch):
    module = built()
    monkeypatch.setitem(sys.modules, "hip", None)
    monkeypatch.setitem(sys.modules, "hip.hip", None)
    only()
    runs_on(module.double, "cpu", strict=True)
    only("hip")
    is_broken(module.double, "hip", r"has code for this AMD GPU.*pip install .hip-python")


@pytest.mark.parametrize(("cpu", "levels"), [("off", None), ("aarch64", None), ("x86-64-v4", ("x86-64-v2",))])
def test_with_no_image_for_this_cpu_it_compiles_silently(built, only, compiles, monkeypatch, cpu, levels):
    module = built(cpu=cpu)
    only()
    monkeypatch.setattr(cpu_driver, "_levels", lambda: levels or ("x86-64-v3", "x86-64-v2"))
    runs_on(module.double, "cpu", strict=True)
    assert compiles == ["native"]


def test_a_spec_belongs_to_the_module_that_keeps_it(built, project, only, compiles):
    project.write("def make(k): return g.map(lambda x: x * k, dtypes=[g.f32])\nown = make(5)", "factory")
    module = built("from factory import make, own\ndouble = alias = make(2)\ntriple = make(3)")
    assert sorted(g.bundled(module)) == ["alias", "double", "triple"]
    only("cuda")
    runs_on(g.bundled("kernels")["triple"], "cuda", (3, 6), strict=True)
    assert compiles == []
    runs_on(module.own, "cuda", (5, 10), strict=True)
    assert compiles == ["sm_75"]
    with pytest.raises(KeyError, match=r"no kernel 'own'\. It has: double"):
        g.bundled(module)["own"]
    with pytest.raises(g.BrokenBuildError, match="factory has no bundle"):
        g.bundled("factory")


@pytest.mark.slow
def test_a_seeded_flip_or_cut_gives_an_error_or_the_right_result(built, project, only):
    module, rng = built(), random.Random(5)
    whole, refused = project.bundle.read_bytes(), 0
    places = [*range(container.HEADER_BYTES), *(rng.randrange(len(whole)) for _ in range(300))]
    for k, place in enumerate(places):
        only(["cuda", "hip", None][k % 3])
        flipped = whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place], whole[:place] + whole[place + rng.randrange(3) :]):
            project.bundle.write_bytes(damaged)
            try:
                with g.AutoKernel(module.double, strict=True) as kernel:
                    assert kernel(X).tolist() == [2, 4] and damaged == whole
            except g.BrokenBuildError:
                refused += 1
    assert 2 * len(places) < refused < 3 * len(places)


def resealed(data, index=None, version=container.FORMAT):
    """With a right checksum, as the format's page says to make one."""
    _, _, size, _ = struct.unpack_from("<12sIQQ", data)
    index, code = index or data[64 : 64 + size], data[64 + size :]
    fields = struct.pack("<12sIQQ", b"\x89GOMPUTE\r\n\x1a\n", version, len(index), len(code))
    return fields + hashlib.sha256(fields + index + code).digest() + index + code


DAMAGE = {
    "is truncated": lambda data: data[:-1],
    "is truncated: it has only 0": lambda data: b"",
    "is oversized": lambda data: data + b"\0",
    "has format 99.*Upgrade gompute-py": lambda data: resealed(data, version=99),
    "does not start as a bundle": lambda data: data.replace(b"\r\n", b"\n"),
    "not JSON": lambda data: resealed(data, b"[" * 100_000),
    "bad field": lambda data: resealed(data, b'{"jit":0,"kernels":{},"targets":[]}'),
}


def test_damage_is_named(built, project):
    module, whole = built(), project.bundle.read_bytes()
    assert resealed(whole) == whole
    for reason, damage in DAMAGE.items():
        project.bundle.write_bytes(damage(whole))
        is_broken(module.double, "cuda", reason)
    with project.bundle.open("wb") as file:
        file.write(whole)
        file.truncate(1 << 36)  # sparse, and far too large to read
    is_broken(module.double, "cuda", "is oversized.*limit")
    project.bundle.unlink()
    project.bundle.mkdir()
    is_broken(module.double, "cuda", "cannot be read")


@pytest.mark.slow
def test_the_bytes_depend_on_neither_the_folder_nor_the_line_endings_nor_the_process(project, monkeypatch):
    project.write((ROOT / "examples/app/src/photo/kernels.py").read_text())
    first = project.build(**BOTH).read_bytes()
    elsewhere = project.folder / "far away"
    elsewhere.mkdir()
    (elsewhere / "kernels.py").write_bytes(
        (project.folder / "kernels.py").read_bytes().replace(b"\n", b"\r\n")
    )
    script = f"""
        import sys; sys.path[:0] = [{str(elsewhere)!r}]
        import gompute_py.core.version as version; version.VERSION = "99"
        import gompute_py as g
        g.emit_kernels("kernels", cpu=["x86-64-v2"], hip="gfx1100", cuda="sm_75")
    """
    run_python(script, {"PYTHONHASHSEED": "7"})
    assert (elsewhere / "kernels.gompute").read_bytes() == first


def test_an_app_with_no_sources_works_on_the_building_python(built, project, only, compiles, monkeypatch):
    built()
    only("cuda")
    compileall.compile_file(project.folder / "kernels.py", legacy=True, optimize=2, quiet=2)
    (project.folder / "kernels.py").unlink()
    runs_on(project.load().double, "cuda", strict=True)
    assert compiles == []
    with pytest.warns(g.BrokenBuildWarning, match="valid only under this version of Python"):
        shutil.copy(project.bundle, project.folder / "kept")
        project.build()
    shutil.copy(project.folder / "kept", project.bundle)
    monkeypatch.setattr(code_digests, "MAGIC_NUMBER", b"else")
    is_broken(project.load().double, "cuda", "has no source to show")


def test_a_bundle_is_found_in_a_zip_file(built, project, only, compiles, monkeypatch):
    built()
    only("hip")
    with zipfile.ZipFile(project.folder / "app.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("kernels.py", "kernels.gompute"):
            archive.write(project.folder / name, name)
            (project.folder / name).unlink()
    sys.path.insert(0, str(project.folder / "app.zip"))
    monkeypatch.setattr(code_digests, "MAGIC_NUMBER", b"else")
    runs_on(project.load().double, "hip", strict=True)
    assert compiles == []


def test_auto_builds_for_this_machines_cards_and_warns_of_a_backend_it_turns_off(project, drivers):
    project.write()
    drivers["cuda"].configure(devices=["sm_70", "sm_86", "sm_80"])
    drivers["hip"].configure(devices=[])
    with pytest.warns(g.BrokenBuildWarning, match="hip is off in the bundle.*--hip off") as caught:
        index, _ = container.read(g.emit_kernels("kernels"))
    assert len(caught) == 1
    assert index["targets"] == ["sm_80", "sm_86", "x86-64-v2", "x86-64-v3", "x86-64-v4"]


BAD = [
    ("", {"cuda": "sm_61"}, ValueError, "unknown arch 'sm_61'.*sm_75, sm_80"),
    ("", {"cuda": ["gfx942"]}, ValueError, "It belongs under hip"),
    ("", {"hip": "auto,gfx942"}, ValueError, "Give it alone"),
    ("", {"hip": []}, ValueError, "is empty"),
    ("", {"cpu": "native"}, ValueError, "runs on other machines"),
    ("", {"cuda": 75}, TypeError, "list of names"),
    ("", {"jit": "no"}, TypeError, "true or false"),
    ("", {"name": "nowhere.kernels"}, ModuleNotFoundError, "no module 'nowhere.kernels'. Check the name"),
    ("", {"name": "kernels.py"}, ValueError, "as `import` does"),
    ("import absent", {}, ModuleNotFoundError, "No module named 'absent'"),
    ("__all__ = []", {}, ValueError, "no public spec"),
    ("k = g.map(lambda x: x)", {}, ValueError, r"k is generic in x.*dtypes=\[g.f32"),
    ("k = g.map(lambda x, *, p: x, dtypes=[g.u8])", {}, ValueError, "parameter p of k.*Annotate it"),
    ("k = g.map(abs_ := lambda x: x, name='double', dtypes=[g.u8])", {}, ValueError, "double and k are both"),
    ("@g.map\n    def double(x: g.f64): return x", {}, ValueError, "two kernels are named double"),
    ("k = g.map(lambda x: [x], dtypes=[g.u8])", {}, g.CompileError, "list"),
]


def test_bad_input_gives_the_fix_and_leaves_the_old_bundle(project, monkeypatch):
    project.write()
    whole = project.build().read_bytes()
    for addition, options, error, message in BAD:
        project.write(f"{KERNELS}    {addition}")
        with pytest.raises(error, match=message):
            project.build(**options)
    project.write()
    monkeypatch.setattr(linker, "_linkers", tuple)
    with pytest.raises(g.BrokenBuildError, match=r"pip install .ziglang"):
        project.build(hip="gfx942")
    assert project.bundle.read_bytes() == whole
    assert sorted(path.name for path in project.folder.iterdir()) == ["kernels.gompute", "kernels.py"]


def test_default_names_may_repeat(built):
    source = "a = g.map(lambda x: x, name='n', dtypes=[g.f32])\nb, c = g.sum(a), g.max(a)\n"
    with warnings.catch_warnings(action="error"):
        module = built(source + "d, e = (g.map(lambda x: -x, dtypes=[t]) for t in (g.i8, g.f32))", hip="off")
    assert sorted(g.bundled(module)) == list("abcde")


def test_a_script_finds_the_bundle_beside_it(built, project, drivers):
    built(KERNELS + "    print(g.AutoKernel(double, strict=True).selected())")
    script = "import runpy, sys; runpy.run_path(PATH, run_name='__main__'); assert 'numba' not in sys.modules"
    result = run_python(
        script.replace("PATH", repr(str(project.folder / "kernels.py"))), standins.environment(cuda={})
    )
    assert result.stdout == "cuda\n"
