"""`spec.compile`: outside tools accept the code, for every arch, with no GPU."""

import ctypes
import io
import math
import re
import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest
from elftools.elf.elffile import ELFFile
from llvmlite import ir

import gompute_py as g
from gompute_cpu import CPU_ARCHS
from gompute_cuda import PTX_VERSIONS
from gompute_cuda.compiler import ptx_target
from gompute_hip import HIP_ARCHS, comgr, emitter, linker
from gompute_hip.revision import find_defect
from gompute_py.codegen.emit import DOUBLE, Code
from gompute_py.codegen.machine import LLVM_VERSION, Machine
from tests.conformance.test_language import CASES
from tests.conformance.test_maps import mixed, scale_relu
from tests.standins import tools


@g.map
def floats(x: g.f32, y: g.f32, *, k: float, n: int):
    s = 0.0
    for i in range(n):
        s += x * i + (0.5 if x > y else 0.25)
    return s / k, x % y, x // 0.1, x**3, x * math.sqrt(2), x < k


@g.map
def integers(a: g.i64, b: g.u8):
    return a // b, a % 7, a >> b, b**b, a < 2**63, a / b


TYPICAL = [scale_relu, mixed, floats, integers]


def ptxas(tmp_path, version, arch, ptx):
    (tmp_path / "k.ptx").write_bytes(ptx)
    command = [tools.ptxas(version), "-v", f"-arch={arch}", "k.ptx", "-o", "k.cubin"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = result.stdout + result.stderr
    clean = report.count(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
    assert clean == ptx.count(b".entry ") > 0
    assert "warning" not in report and b".local" not in ptx


@pytest.mark.parametrize("arch", PTX_VERSIONS)
@pytest.mark.sampled(every=11)
def test_ptxas_accepts_every_arch_with_no_spills(tmp_path, arch):
    for spec in TYPICAL:
        artifact = spec.compile(arch)
        assert artifact.target == arch and f".target {ptx_target(arch)}\n" in artifact.assembly
        assert ptx_target(arch) == arch or LLVM_VERSION == 20
        ptxas(tmp_path, "13.0", arch, artifact.code)
        # Code for the oldest arch is what a newer card's driver may be given.
        ptxas(tmp_path, "13.0", arch, spec.compile("sm_75").code)
        if PTX_VERSIONS[arch] <= 84:
            ptxas(tmp_path, "12.4", arch, artifact.code)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every=5)
def test_ptxas_and_lld_accept_the_whole_language(tmp_path, name):
    function, inputs = CASES[name]
    spec, dtypes = g.map(function), [x.dtype for x in inputs]
    ptxas(tmp_path, "12.4", "sm_75", spec.compile("sm_75", *dtypes).code)
    assert not tools.read_hsaco(spec.compile("gfx942", *dtypes).code).undefined_symbols


def test_an_f32_kernel_has_no_f64():
    for spec in (scale_relu, floats):
        assert "f64" not in spec.compile("sm_75").assembly
        assert "f64" not in spec.compile("gfx1100").assembly
    assert ".f64" in g.map(lambda x: x * g.f64(0.1)).compile("sm_75", g.f32).assembly


def test_no_backend_fuses_a_multiply_and_an_add_unless_asked():
    specs = [g.map(f) for f in (lambda a, b: a + b, lambda a, b: a * b + a, lambda a, b: g.fma(a, b, a))]
    fused = re.compile(r"fmadd|fma\.rn|v_(?:pk_|dual_)?(?:fma|mac|mad)c?_f")
    for target in ("x86-64-v3", "sm_90", "gfx942", "gfx1201"):
        for dtype in (g.f32, g.f64):
            # AMD's integer division, in the entry point, has some of its own.
            base, plain, asked = (len(fused.findall(spec.compile(target, dtype).assembly)) for spec in specs)
            assert base == plain < asked, target


def test_a_select_never_becomes_amds_min_or_max():
    """They treat -0 and signalling NaNs otherwise. The stand-in runs IR, and so would not notice."""
    spec = g.map(lambda x: (x if x < 0 else 0, x if x > 1 else 1))
    for arch in ("gfx90a", "gfx1100", "gfx1201"):
        assert not re.search(r"v_(min|max|med3)\w*_f(32|64)", spec.compile(arch, g.f32).assembly)


@pytest.mark.parametrize("arch", HIP_ARCHS)
@pytest.mark.sampled(every=6)
def test_every_amd_arch_links_into_a_sound_image(arch):
    main = arch in ("gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201")
    for spec in TYPICAL if main else [mixed]:
        image = tools.read_hsaco(spec.compile(arch).code)
        (kernel,) = image.metadata["amdhsa.kernels"]
        assert (image.arch, image.code_object_version) == (arch, 5)
        assert find_defect(spec.compile(arch).code) is None
        assert not image.undefined_symbols and kernel[".symbol"] in image.defined_symbols
        assert kernel[".private_segment_fixed_size"] == kernel[".vgpr_spill_count"] == 0
        assert kernel[".max_flat_workgroup_size"] == 1024 and ".reqd_workgroup_size" not in kernel
        assert kernel[".wavefront_size"] == (64 if len(arch) == 6 else 32)
        assert not any("hostcall" in argument[".value_kind"] for argument in kernel[".args"])


@pytest.mark.parametrize(
    ("arch", "register"), [("x86-64-v2", "xmm"), ("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")]
)
def test_the_cpu_loop_uses_the_full_width_even_around_an_inner_loop(arch, register):
    mandelbrot = g.map(CASES["mandelbrot"][0]).compile(arch, g.c64)
    for artifact in (scale_relu.compile(arch), mandelbrot):
        assert re.search(f"mulps.*%{register}", artifact.assembly) and "mulss" not in artifact.assembly


@pytest.mark.parametrize("arch", CPU_ARCHS)
@pytest.mark.sampled(every=3)
def test_cpu_code_needs_only_memcpy_and_on_old_cpus_fma(arch):
    for spec in TYPICAL:
        symbols = ELFFile(io.BytesIO(spec.compile(arch).code)).get_section_by_name(".symtab").iter_symbols()
        needed = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
        assert needed <= {"", "memcpy", *(["fmaf"] if arch == "x86-64-v2" else [])}


@pytest.mark.parametrize(
    "target", ["sm_70", "sm_91", "sm_90a", "gfx803", "gfx1100:xnack-", "SM_75", "cuda", ""]
)
def test_an_unknown_arch_is_refused_before_llvm_sees_it(target):
    with pytest.raises(ValueError, match=r"unknown target.*Choose from"):
        scale_relu.compile(target)


@pytest.mark.parametrize(
    "name", ["<lambda>", "größe", "a b.c-d", "memcpy", "1", "x" * 5000], ids=lambda n: n[:9]
)
def test_any_name_makes_a_valid_symbol(backend, name):
    with g.Kernel(g.map(lambda x: x + 1, name=name), backend) as kernel:
        assert kernel([1]).tolist() == [2]


@pytest.mark.parametrize("operation", ["llvm.sin.f64", "exp", "frem"])
def test_the_guard_refuses_what_would_abort_llvm_or_be_inexact(operation):
    machine = Machine("nvptx64-nvidia-cuda", "sm_75")
    code = Code(machine.new_module(), "f", DOUBLE, [DOUBLE])
    (x,) = code.args
    code.give(
        code.b.frem(x.value, ir.Constant(DOUBLE, 0.1))
        if operation == "frem"
        else code.call(operation, x, result=DOUBLE)
    )
    with pytest.raises(g.CompileError, match=f"k needs {operation}"):
        machine.optimise(code.module, "k")


def test_too_many_arrays_for_a_launch_is_a_compile_error():
    spec = g.map(eval(f"lambda {', '.join(f'x{k}' for k in range(300))}: x0"))
    with pytest.raises(g.CompileError, match=r"301 arrays.*4096 bytes"):
        spec.compile("sm_75", g.f32)


def test_an_abort_in_the_amd_code_generator_is_retried_and_then_reported(monkeypatch):
    emitter._stop_child()
    aborting = emitter._CHILD.replace("    text = ", "    if level == '3': os.abort()\n    text = ")
    assert "abort" in aborting
    monkeypatch.setattr(emitter, "_CHILD", aborting)
    with g.Kernel(g.map(lambda x: x + 1, dtypes=[g.i64]), "hip") as kernel:
        assert kernel([1]).tolist() == [2]
    emitter._stop_child()
    monkeypatch.setattr(emitter, "_CHILD", "import os; os.write(2, b'last words'); os.abort()")
    with pytest.raises(g.BrokenBuildError, match=r"LLVM failed to emit gfx1100 code \(last words"):
        g.map(lambda x: x).compile("gfx1100", g.f32)


def test_the_amd_code_generator_is_reused_and_its_end_changes_no_image():
    def image():
        return g.map(mixed.__wrapped__).compile("gfx1100").code

    expected = image()
    (child,) = emitter._CHILDREN.values()
    assert image() == expected and list(emitter._CHILDREN.values()) == [child]
    child._process.kill()
    assert image() == expected


def test_a_frozen_app_emits_the_same_image_in_process(monkeypatch):
    expected = mixed.compile("gfx1100").code
    emitter._stop_child()
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(emitter, "_CHILD", "raise SystemExit(1)")
    assert g.map(mixed.__wrapped__).compile("gfx1100").code == expected


@pytest.mark.parametrize("works", [True, False])
def test_rocms_linker_is_tried_first_and_passed_over_if_it_fails(tmp_path, monkeypatch, works):
    zig = tools.installed_file("ziglang", "ziglang/zig")
    script = tmp_path / "llvm/bin/ld.lld"
    script.parent.mkdir(parents=True)
    script.write_text(
        f"#!/bin/sh\ntouch '{tmp_path}/ran'\n" + (f"exec '{zig}' ld.lld \"$@\"" if works else "exit 1")
    )
    script.chmod(stat.S_IRWXU)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert tools.read_hsaco(g.map(lambda x: x).compile("gfx90a", g.f32).code).arch == "gfx90a"
    assert (tmp_path / "ran").exists()


@pytest.fixture
def pip_rocm(tmp_path, monkeypatch):
    """The root of an empty ROCm, which a mock of AMD's `rocm_sdk` package reports."""
    root = tmp_path / "_rocm_sdk_core"
    (root / "lib/llvm/bin").mkdir(parents=True)
    paths = {"amdhip64": root / "lib/libamdhip64.so.7"}
    package = SimpleNamespace(find_libraries=lambda *names: [paths[name] for name in names])
    monkeypatch.setitem(sys.modules, "rocm_sdk", package)
    for variable in ("ROCM_PATH", "HIP_PATH"):
        monkeypatch.delenv(variable, raising=False)
    return root


def test_the_lld_of_a_rocm_from_pip_is_tried_first(pip_rocm):
    script = pip_rocm / "lib/llvm/bin/ld.lld"
    script.write_text('#!/bin/sh\nprintf linked > "$5"')
    script.chmod(stat.S_IRWXU)
    assert linker.link(b"", "gfx90a") == b"linked"


def test_the_comgr_of_a_rocm_from_pip_is_found(pip_rocm, monkeypatch):
    def load(path):
        if path != str(pip_rocm / "lib/libamd_comgr.so.3"):
            raise OSError(path)
        return FakeComgr(3)

    monkeypatch.setattr(ctypes, "CDLL", load)
    assert dict(linker._linkers())["libamd_comgr.so.3"](b"abc", "gfx90a") == b"cba"


def test_a_broken_rocm_from_pip_is_passed_over(pip_rocm, monkeypatch):
    monkeypatch.setattr(sys.modules["rocm_sdk"], "find_libraries", lambda name: open(pip_rocm / name))  # noqa: SIM115
    assert tools.read_hsaco(g.map(lambda x: x).compile("gfx90a", g.f32).code).arch == "gfx90a"


class FakeComgr:
    """Records the calls, and links by reversing the bytes."""

    def __init__(self, major, failing=""):
        self.major, self.failing, self.calls = major, failing, []

    def __getattr__(self, name):
        def function(*args):
            self.calls.append((name.removeprefix("amd_comgr_"), args))
            if name.endswith("get_version"):
                args[0]._obj.value = self.major
            elif name.endswith("set_data"):
                self.image = args[2][::-1]
            elif name == "amd_comgr_get_data" and args[2] is None:
                args[1]._obj.value = len(self.image)
            elif name == "amd_comgr_get_data":
                ctypes.memmove(args[2], self.image, len(self.image))
            return int(name == f"amd_comgr_{self.failing}")

        return function


@pytest.mark.parametrize(("major", "action"), [(2, 9), (3, 7)])
def test_comgr_is_asked_for_its_versions_link_action(major, action):
    library = FakeComgr(major)
    assert comgr.link(library, b"a\0b", "gfx90a") == b"b\0a"
    assert dict(library.calls)["do_action"][0] == action


def test_a_failing_or_unknown_comgr_is_an_error_that_leaks_no_handle():
    with pytest.raises(OSError, match="not a known version"):
        comgr.link(FakeComgr(4), b"", "gfx90a")
    library = FakeComgr(3, failing="do_action")
    with pytest.raises(OSError, match="do_action failed"):
        comgr.link(library, b"", "gfx90a")
    verbs = [name.partition("_")[0] for name, _ in library.calls]
    assert verbs.count("create") == verbs.count("destroy") + verbs.count("release") == 4


def test_an_installed_comgr_links_a_sound_image(monkeypatch):
    installed = [pair for pair in linker._linkers() if pair[0] in comgr.LIBRARY_NAMES]
    if not installed:
        pytest.skip("ROCm is not installed")
    monkeypatch.setattr(linker, "_linkers", lambda: installed)
    for arch in ("gfx90a", "gfx942", "gfx1030", "gfx1100"):
        image = tools.read_hsaco(g.map(mixed.__wrapped__).compile(arch).code)
        assert image.arch == arch and image.ir and not image.undefined_symbols


OPERATIONS = {
    "sum": (g.sum(lambda x: x * x), g.f32),
    "argmax": (g.reduce(lambda a, b: a if a[0] > b[0] else b, (0.0, 0), of=lambda x, i: (x, i)), g.f64),
    "gather": (g.gather(), g.c64),
    "scatter": (g.scatter(), g.u8),
    "bincount": (g.bincount(bins=5), g.i32),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.sampled(every=3)
def test_ptxas_and_lld_accept_the_other_operations(tmp_path, name):
    spec, dtype = OPERATIONS[name]
    for version, arch in [("12.4", "sm_75"), ("13.0", "sm_120")]:
        ptx = spec.compile(arch, dtype).code
        ptxas(tmp_path, version, arch, ptx)
        assert not re.search(rb"\b(atom|red)\.\S*\.f(32|64)", ptx)
    for arch in ("gfx90a", "gfx1201"):
        image = tools.read_hsaco(spec.compile(arch, dtype).code)
        assert not image.undefined_symbols
        assert not any(kernel[".private_segment_fixed_size"] for kernel in image.metadata["amdhsa.kernels"])
