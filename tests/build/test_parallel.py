"""A build checks its tools first, shares its compiles with worker processes, and shows its progress."""

import io
import os
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest

import gompute_py as g
from gompute_hip import linker
from gompute_py.artifacts import builds
from gompute_py.build import parallel, worker
from gompute_py.build.progress import Progress
from gompute_py.build.transport import dump_program, load_program
from gompute_py.cli.main import main
from gompute_py.core.spec import definition_of
from gompute_py.ir.printer import format_program
from tests.projects import KERNELS
from tests.support import ROOT

TWO_TARGETS = {"cuda": "sm_75", "cpu": "x86-64-v2"}
EVERY_BACKEND = {**TWO_TARGETS, "hip": "gfx1100"}
SEVERAL = f"""{KERNELS}
    wave = g.map(lambda x: math.exp(x) if x < 9 else 0, dtypes=[g.f32], name="wave")
    counts = g.bincount(bins=4, dtypes=[g.u8])
"""


@pytest.fixture
def started(monkeypatch):
    """The workers that have been started. Each is wanted at once, however small the build."""
    found, start = [], worker.Worker
    worker.toolchain_digest.cache_clear()  # or an edit of the sources during a long run would refuse them all
    monkeypatch.setattr(parallel, "_SECONDS_PER_WORKER", 0)
    monkeypatch.setattr(parallel, "Worker", lambda: found.append(made := start()) or made)
    yield found
    assert all(each._process.returncode is not None for each in found), "a worker was left"


@pytest.fixture
def compiled_here(started, monkeypatch):
    """The targets that this process compiles for. It leaves every task to the workers while there are any."""
    found, take, compile_program = [], parallel._Pool._take, builds.compile_program

    def take_last(pool):
        is_main = threading.current_thread() is threading.main_thread()
        return None if is_main and any(thread.is_alive() for thread in pool._threads) else take(pool)

    monkeypatch.setattr(parallel._Pool, "_take", take_last)
    monkeypatch.setattr(builds, "compile_program", lambda *a: found.append(a[1].arch) or compile_program(*a))
    return found


def sabotage(monkeypatch, statements):
    """Make each worker run these statements in place of the compiler."""
    patch = f"import os, gompute_py.build.worker as w\ndef f(program, target): {statements}\n"
    monkeypatch.setattr(
        worker, "_START", worker._START.replace("serve()", f"{patch}w.compile_program = f; serve()")
    )


def assert_workers_give_the_same_bytes(project, started, compiled_here):
    shared = project.build(**EVERY_BACKEND, jobs=3).read_bytes()
    assert len(started) == 2 and not compiled_here
    assert project.build(**EVERY_BACKEND, jobs=1).read_bytes() == shared
    assert len(started) == 2 and compiled_here


def test_workers_give_the_same_bytes(project, started, compiled_here):
    project.write(SEVERAL)
    project.write("raise SystemExit", "numbers")  # A project's file must not hide the standard library's.
    assert_workers_give_the_same_bytes(project, started, compiled_here)


@pytest.mark.slow
def test_workers_give_the_same_bytes_for_rows_and_stencils(project, started, compiled_here):
    source = (ROOT / "tests/fixtures/format3/kernels.py").read_text()
    project.write(f"{source}\n__all__ = ['centred', 'slope']")
    assert_workers_give_the_same_bytes(project, started, compiled_here)


def test_a_program_that_is_too_deep_for_pickle_reaches_a_worker(project):
    project.write("def chain(x):\n" + "    if x > 1:\n        x = x * x + 1\n" * 200 + "    return x")
    definition = definition_of(g.map(project.load().chain))
    program = definition.builds.program(definition.choose_signature([g.f32]))
    assert format_program(load_program(dump_program(program))) == format_program(program)


def test_a_script_needs_no_main_guard(project):
    project.write()
    script = """
        from gompute_py.build import parallel
        open("runs", "a").write("once")
        parallel._SECONDS_PER_WORKER, take, feed = 0, parallel._Pool._take, parallel._Pool._feed
        parallel._Pool._take = lambda pool: take(pool) if hasattr(pool, "fed") else None
        parallel._Pool._feed = lambda pool, worker: feed(setattr(pool, "fed", True) or pool, worker)
        g.emit_kernels("kernels", cuda="sm_75", hip="off", cpu="x86-64-v2", jobs=2)
    """
    project.write(script, "script")
    path = os.pathsep.join([str(ROOT), str(ROOT / "backends")])
    command, env = [sys.executable, "script.py"], {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(command, env=env, capture_output=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert Path("runs").read_text() == "once" and project.bundle.exists()


def test_a_build_that_would_not_repay_a_worker_starts_none(project, started, monkeypatch):
    project.write()
    monkeypatch.setattr(parallel, "_SECONDS_PER_WORKER", 1e6)
    assert project.build(**TWO_TARGETS, jobs=8).exists() and not started


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "/opt/app/viewer")])
def test_an_app_with_no_interpreter_compiles_in_its_own_process(project, monkeypatch, name, value):
    project.write()
    monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr(parallel._Pool, "offer_workers", None)
    assert project.build(**TWO_TARGETS, jobs=2).exists()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sys, "executable", "/nowhere/python"),
        (worker, "_START", "raise SystemExit(1)"),
        (worker, "toolchain_digest", lambda: "another release"),
    ],
    ids=["no process", "no import", "another toolchain"],
)
def test_a_build_goes_on_without_a_worker_that_cannot_start(
    project, compiled_here, monkeypatch, owner, name, value
):
    project.write()
    monkeypatch.setattr(owner, name, value)
    assert project.build(**TWO_TARGETS, jobs=2).exists() and compiled_here == ["sm_75", "x86-64-v2"] * 2


def test_what_a_compiler_warns_or_raises_in_a_worker_comes_from_this_process(
    project, compiled_here, monkeypatch
):
    project.write()
    warns = "import warnings; warnings.warn('odd'); return type('Artifact', (), {'code': b'wrong'})"
    sabotage(monkeypatch, f"open(target.arch, 'w').close(); assert target.arch == 'sm_75'; {warns}")
    compile_program = builds.compile_program

    def refuse(program, target):
        if target.arch != "sm_75":
            raise g.CompileError("the true error")
        return compile_program(program, target)

    monkeypatch.setattr(builds, "compile_program", refuse)
    with pytest.raises(g.CompileError, match=r"^the true error$"):
        project.build(**TWO_TARGETS, jobs=2)
    assert os.path.exists("sm_75") and os.path.exists("x86-64-v2"), "the worker tried both"
    assert compiled_here == ["sm_75"] and not project.bundle.exists()


def test_a_worker_that_dies_is_a_clear_error(project, compiled_here, monkeypatch):
    project.write()
    project.bundle.write_bytes(b"the old one")
    sabotage(monkeypatch, "print('last words', flush=True); os._exit(3)")
    message = r"died as it compiled double for sm_75 \(exit status 3: last words\).*--jobs 1"
    with pytest.raises(g.BrokenBuildError, match=message):
        project.build(**TWO_TARGETS, jobs=2)
    assert project.bundle.read_bytes() == b"the old one"


@pytest.mark.skipif(sys.platform == "win32", reason="it locks a file as POSIX does")
def test_ctrl_c_leaves_no_worker_no_child_of_one_and_no_file(project, compiled_here, monkeypatch):
    import fcntl

    project.write()
    (scratch := project.folder / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    child = (
        "import fcntl, tempfile, time; tempfile.mkdtemp(); file = open('lock', 'w');"
        "fcntl.flock(file, fcntl.LOCK_EX); open('ready', 'w'); time.sleep(600)"
    )
    sabotage(monkeypatch, f"import subprocess; subprocess.run([sys.executable, '-c', {child!r}])")

    def interrupt(progress, text):
        if text and os.path.exists("ready"):
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "show", interrupt)
    with pytest.raises(KeyboardInterrupt):
        project.build(**TWO_TARGETS, jobs=2)
    with open("lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # This waits for as long as the worker's child lives.
    assert not list(scratch.iterdir()) and not project.bundle.exists()


@pytest.mark.parametrize("linkers", [[], [[sys.executable, "-c", "raise SystemExit('too old')"]]], ids=len)
def test_a_linker_is_checked_before_anything_is_translated_and_only_for_hip(project, monkeypatch, linkers):
    project.write()
    monkeypatch.setattr(linker, "_linkers", lambda: [("old", partial(linker._run, c)) for c in linkers])
    assert project.build().exists()
    monkeypatch.setattr(builds, "_translate", None)
    with pytest.raises(g.BrokenBuildError, match="too old" if linkers else "no linker"):
        project.build(**EVERY_BACKEND)


def test_a_mistake_in_the_last_kernel_is_found_before_the_first_is_compiled(project, compiled_here):
    project.write(f"{KERNELS}    last = g.map(lambda x: open(x), dtypes=[g.u8])")
    with pytest.raises(g.CompileError, match=r"(?s)kernels\.py.*open\(x\)"):
        project.build(jobs=1)
    assert not compiled_here


def test_jobs_comes_from_the_flag_or_else_from_the_cores(project, monkeypatch, capsys):
    project.write()
    offered, line = [], "build kernels --cuda sm_75,sm_80,sm_86,sm_90 --hip off --cpu off"
    monkeypatch.setattr(parallel._Pool, "offer_workers", lambda pool, count: offered.append(count + 1))
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", "3")
    for flag in ("", "--jobs 2", "-j 1", "-j 99"):
        assert main(f"{line} {flag}".split()) == 0
    assert offered == [3, 2, 8]  # A map has two forms for each target.
    assert main(f"{line} --jobs 0".split()) == 1 and "jobs must be at least 1" in capsys.readouterr().err
    for jobs in (True, 2.0, "2"):
        with pytest.raises(TypeError, match="whole number"):
            project.build(jobs=jobs)


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screens(self):
        """What its line shows after each write."""
        line = ""
        for text in self.getvalue().split("\r")[:-1]:
            yield (line := text + line[len(text) :]).rstrip()


def test_progress_is_shown_only_on_a_terminal_and_leaves_no_trace(project, monkeypatch, capfd):
    project.write()
    project.build(**TWO_TARGETS)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", None)
    project.build()
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    project.build(**TWO_TARGETS, jobs=1)
    compiles = [f"[{k}/4] compiling double for {arch}" for k, arch in enumerate(["sm_75", "x86-64-v2"] * 2)]
    assert list(terminal.screens()) == ["translating kernels.double", *compiles, ""]
    project.write(f"{'long' * 30} = g.map(lambda x: open(x), dtypes=[g.u8])")
    with pytest.raises(g.CompileError):
        project.build()
    *_, long, last = terminal.screens()
    assert (len(long), last) == (79, "") and "\n" not in terminal.getvalue()
