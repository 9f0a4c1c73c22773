"""The parts of the PyInstaller hook that can be tried without freezing an app."""

import ast
import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from gompute_py.artifacts import toolchain
from gompute_py.build.pyinstaller import collection
from gompute_py.core.frozen import MANIFEST_NAME
from gompute_py.fingerprint import code_digests
from tests.support import ROOT, run_python

KERNELS = """
import gompute_py as g
from tools.helpers import shift

@g.map
def moved(x: g.f32):
    return shift(x)
"""
# Python's own importer stands for PyInstaller's, which has only code objects with relative file names.
AS_IF_FROZEN = """
import importlib.machinery, os, sys
sys._MEIPASS, source = {app!r}, {source!r}

class Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        relative = os.path.relpath(self.path, sys._MEIPASS)
        with open(os.path.join(source, relative)) as file:
            return compile(file.read(), relative, "exec")

def load(name, file):
    spec = importlib.util.spec_from_loader(name, Loader(name, os.path.join(sys._MEIPASS, file)))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

import gompute_py as g
load("tools", "tools/__init__.py"), load("tools.helpers", "tools/helpers.py")
try:
    g.AutoKernel(load("kernels", "kernels.py").moved, strict=True)
except g.BrokenBuildError as error:
    print(error)
"""


class Script(SimpleNamespace):
    """PyInstaller's class of the same name stands for the app's main program."""


@pytest.fixture
def collect(project, monkeypatch):
    """Builds a bundle as some Python would. Its result runs the hook, and copies the files that it names."""
    (project.folder / "tools").mkdir()
    (project.folder / "tools/__init__.py").touch()
    (project.folder / "tools/helpers.py").write_text("def shift(x):\n    return x + 1\n")
    project.write(KERNELS)
    monkeypatch.setitem(collection.CONF, "workpath", str(project.folder))
    monkeypatch.setitem(collection.CONF, "pathex", [str(project.folder)])
    monkeypatch.setattr(collection, "collect_submodules", lambda name: [])

    def build(magic, kind=SimpleNamespace):
        with monkeypatch.context() as patch:
            patch.setattr(code_digests, "MAGIC_NUMBER", magic)
            project.build(cpu="x86-64-v2", cuda="off", hip="off")
        return lambda: run_hook(kind(identifier="kernels", filename=str(project.folder / "kernels.py")))

    def run_hook(node):
        app, datas = project.folder / "app", []
        graph = SimpleNamespace(iter_graph=lambda: [node])
        collection.collect(
            SimpleNamespace(module_graph=graph, add_datas=datas.extend, add_imports=lambda *_: 0)
        )
        for file, folder in datas:
            (app / folder).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, app / folder)
        return {path.relative_to(app).as_posix() for path in app.rglob("*.*")}

    return build


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SimpleNamespace, Script], ids=["module", "script"])
def test_a_bundle_from_another_python_brings_the_sources_that_it_needs(collect, project, caplog, kind):
    files = collect(b"another Python", kind)()
    assert files == {MANIFEST_NAME, "kernels.gompute", "kernels.py", "tools/helpers.py"}
    assert "built under another version of Python" in caplog.text
    start = AS_IF_FROZEN.format(app=str(project.folder / "app"), source=str(project.folder))
    assert run_python(start).stdout == ""
    (project.folder / "app/tools/helpers.py").unlink()
    assert "has no source to show that it is the same under this Python" in run_python(start).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("helper", "warning"),
    [("def shift(x):\n    return x + 20\n", "is stale: in moved"), ("1 / 0\n", "cannot be checked")],
)
def test_the_hook_warns_of_a_bundle_that_may_not_run(collect, project, caplog, helper, warning):
    run_hook = collect(code_digests.MAGIC_NUMBER)
    (project.folder / "tools/helpers.py").write_text(helper)
    assert run_hook() == {MANIFEST_NAME, "kernels.gompute"}
    assert warning in caplog.text
    manifest = json.loads((project.folder / "app" / MANIFEST_NAME).read_text())
    assert manifest["sources"] == toolchain.digest_sources()


def test_the_hook_excludes_each_library_that_only_an_adapter_imports():
    imported = set()
    for name in collection._own_modules():
        for node in ast.walk(ast.parse(Path(find_spec(name).origin).read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    outside = {name.partition(".")[0] for name in imported if not name.startswith("gompute_")}
    wanted = {"cloudpickle", "hip", "llvmlite", "ml_dtypes", "numba", "numpy", "platformdirs"}
    standard = {*sys.stdlib_module_names, "annotationlib"}  # that one is new in Python 3.14
    assert outside - standard - set(collection.OPTIONAL_LIBRARIES) == wanted


def test_two_apps_that_were_frozen_without_the_hook_share_no_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "_sources", list)
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", str(program := tmp_path / "app"))
    digests = []
    for code in ("one build", "another build"):
        program.write_text(code)
        digests += [toolchain.toolchain_digest.__wrapped__() for _ in range(2)]
    assert digests[0] == digests[1] != digests[2] == digests[3]


def test_numpy_is_foreign_outside_the_prefix_as_in_an_isolated_build():
    script = """
        import statistics, sys
        import numpy as np
        sys.prefix = sys.base_prefix = "/elsewhere"
        from gompute_py.fingerprint.origins import is_users
        assert is_users(statistics.mean) and not is_users(np.full)
    """
    run_python(script, cwd=ROOT)
