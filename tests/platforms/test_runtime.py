"""The parts of the runtime that meet the operating system, the processor or the interpreter."""

import pickle
import shutil
import signal
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gompute_cpu
import gompute_py as g
from gompute_cpu.float_mode import read_mode, write_mode
from gompute_py.artifacts.builds import Builds
from gompute_py.cli.main import main
from gompute_py.codegen.cpu.host import native_machine
from gompute_py.codegen.emit import CALLED_FROM_C, INT64, Code
from gompute_py.core import host
from gompute_py.plan.linking import Library
from gompute_py.plan.trace import c_function
from tests.artifacts.test_format3 import FIXTURE
from tests.support import assert_same_bits, run_python


def collatz(n: g.i64):
    steps = 0
    while n != 1:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


def test_workers_go_on_while_one_element_never_ends_until_ctrl_c(monkeypatch):
    """Collatz's sequence from 0 has no end, so only other threads can reach the last element."""
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", "3")
    kernel, seeds = g.Kernel(g.map(collatz), "cpu"), np.full(1 << 20, 3)
    seeds[len(seeds) // 8] = 0

    def interrupt_at_last_element(out):
        while not out[-1]:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)  # Windows too delivers Ctrl-C on another thread.

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(3):  # The first call is checked, and the last is replayed.
            out = np.zeros_like(seeds)
            threading.Thread(target=interrupt_at_last_element, args=[out], daemon=True).start()
            with pytest.raises(KeyboardInterrupt):
                kernel.run(seeds, out=out)
            kernel.run(seeds | 3, out=out)
            assert (out == 7).all()
    finally:
        signal.signal(signal.SIGINT, before)


def test_threads_that_call_one_new_spec_at_once_each_get_their_own_results():
    blend, total = g.map(lambda x, y, *, k: x * y + k), g.sum()
    start = threading.Barrier(6)

    def call_often(number):
        start.wait()
        for k in range(1500):
            x = np.full(200_000 if k % 500 == 0 else 1 + k % 7, number)
            assert (blend(x, x, k=k) == number**2 + k).all() and total(x) == number * len(x)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call_often, range(6)))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_the_gil_stays_off():
    run_python("""
        import sys
        import gompute_py as g

        double = g.map(lambda x: 2 * x)
        assert [double([k]).item() for k in range(3)] == [0, 2, 4]
        assert "numba" in sys.modules and not sys._is_gil_enabled()
    """)


def test_a_kernel_with_a_large_frame_runs_on_a_new_threads_stack():
    """Windows ends a process that steps over the one page below the part of a stack that it has committed."""

    spread, x = g.var(lambda x: (x, x + 1, x * 2)), np.arange(1000.0)
    expected = spread(x)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(spread, x).result() == expected == (x.var(), x.var(), 4 * x.var())


def test_a_caller_that_flushes_subnormals_gets_the_same_bits_and_keeps_its_mode():
    code = Code(module := native_machine().new_module(), "toggle", INT64, [], CALLED_FROM_C)
    write_mode(code, read_mode(code) ^ (0x8040 if native_machine().is_x86 else 1 << 24))
    code.give(0)
    library = Library(native_machine().quick_object_code(module, 0))
    toggle_flushing = c_function(library["toggle"], 0)
    half, tiny = g.Kernel(g.map(lambda x: x * 0.5), "cpu"), np.full(1 << 20, 4, g.u32).view(g.f32)
    half(tiny[:1])
    toggle_flushing()
    try:
        ours, numpys = [half(tiny), half(tiny[:5])], tiny[:5] * np.float32(0.5)
    finally:
        toggle_flushing()
    assert all((each.view(g.u32) == 2).all() for each in ours) and not numpys.view(g.u32).any()


def test_a_second_process_finds_the_kernel_in_the_cache(tmp_path):
    script = """
        import sys
        import gompute_py as g

        triple = g.map(lambda x: 3 * x)
        print([triple([k]).item() for k in range(3)], "numba" in sys.modules)
    """
    folder = {"GOMPUTE_CACHE_DIR": str(tmp_path / "caché 缓存")}
    assert [run_python(script, folder).stdout for _ in range(2)] == ["[0, 3, 6] True\n", "[0, 3, 6] False\n"]


def test_a_bundle_is_built_here_over_one_that_is_in_use(project, monkeypatch):
    project.write()
    for gain in (2, 5):
        project.edit("GAIN = 2.0", f"GAIN = {gain}.0")
        project.forget()
        assert main(["build", "kernels", "--cuda", "sm_75", "--hip", "off"]) == 0
        with monkeypatch.context() as patch:
            patch.setattr(Builds, "program", lambda *_: pytest.fail("a kernel was compiled"))
            assert g.AutoKernel(project.load().double, strict=True, require="cpu")([1.5]).item() == 1.5 * gain


@pytest.mark.parametrize("system", sorted({sys.platform, "win32"}))
def test_cpu_code_from_an_earlier_release_runs_only_on_linux(project, monkeypatch, system):
    """That code neither probes its stack nor leaves x18 alone. Elsewhere, the kernel is compiled."""
    shutil.copytree(FIXTURE, project.folder, dirs_exist_ok=True)
    monkeypatch.setattr(gompute_cpu, "sys", SimpleNamespace(platform=system))
    compiled, compile_it = [], Builds.compiled
    monkeypatch.setattr(Builds, "compiled", lambda *args: compiled.append(args) or compile_it(*args))
    turned = g.AutoKernel(project.load().turned, strict=True, require="cpu")
    assert_same_bits(turned(np.arange(3, dtype=g.u8)), np.array([2, 1, 0], g.u8))
    assert bool(compiled) == (system != "linux" or host.processor_family() != host.X86_64)


def test_an_annotation_may_name_what_only_a_type_checker_imports():
    """From Python 3.14 such a name needs no quotes, and fails only when the annotation is read."""
    quote = "'" * (sys.version_info < (3, 14))
    source = f"""
def helper(x: {quote}Missing{quote}) -> {quote}Missing{quote}:
    def inner(y: {quote}Missing{quote}):
        return y + 1
    return inner(x)
def kernel(x: {quote}ArrayLike{quote}, *, k: {quote}g.f32{quote}) -> {quote}NDArray[np.float32]{quote}:
    return helper(x) * k
def unknown(x: {quote}Missing{quote}):
    return x
"""
    exec(source, scope := {"g": g, "np": np})
    spec = g.fuse(g.map(scope["kernel"]), lambda y: y)
    assert_same_bits(spec([1.0], k=2), np.array([4], g.f32))
    assert_same_bits(pickle.loads(pickle.dumps(spec))([2.0], k=2), np.array([6], g.f32))
    assert "k: f32" in repr(g.map(scope["kernel"]))
    with pytest.raises(TypeError, match=r"Missing.* cannot be read"):
        g.map(scope["unknown"])


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        ("host._describe_processor = lambda: 'ppc64le'", "ppc64le"),
        ("host._describe_processor, host.IS_WINDOWS = lambda: 'arm64', True", "arm64"),
        ("host.platform.python_implementation = lambda: 'PyPy'", "PyPy"),
    ],
)
def test_the_first_use_on_an_unsupported_platform_gives_one_error_that_names_it(patch, named):
    script = f"""
        import gompute_py as g
        from gompute_py.core import host
        {patch}

        spec = g.map(lambda x: x, dtypes=[g.f32])
        for use in (lambda: spec([1.0]), lambda: g.Kernel(spec, "cpu"), lambda: g.to_device([1.0], "cuda")):
            try:
                use()
            except g.BackendUnavailableError as error:
                print(error)
    """
    lines = run_python(script).stdout.splitlines()
    assert len(lines) == 3 and all("cannot run on this platform" in line and named in line for line in lines)
