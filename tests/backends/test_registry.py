"""Shared code learns about a backend from the registry, and names no vendor itself."""

import ast
import re

import pytest

import gompute_hip
from gompute_py.build.options import BuildOptions
from gompute_py.cli.main import main
from gompute_py.core.targets import Backend, Target, backend_info, parse_target
from tests.support import ROOT, run_python

SHARED_FOLDERS = ("artifacts", "build", "cli", "core", "fingerprint")

# An underscore is no part of a word here, so `HIP_ARCHS` matches, and `shipping` does not.
VENDOR = re.compile(r"cuda|nvidia|nvptx|rocm|hsaco|(?<![a-z])(hip(?![a-z])|amd|ptx|gfx|sm_\d)", re.IGNORECASE)

# The only text that may name a vendor, as (file, text, reason).
EXCEPTIONS = [
    ("core/targets.py", 'CUDA = "cuda"', "the public enum is the list of backends"),
    ("core/targets.py", 'HIP = "hip"', "the public enum is the list of backends"),
    ("core/host.py", '"amd64"', "this is Windows' name for x86-64"),
    ("core/settings.py", "as in 'hip,cpu'", "a message shows an example of the variable"),
    ("build/emit.py", "cuda: str", "`emit_kernels` has a public keyword for each backend"),
    ("build/emit.py", "hip: str", "`emit_kernels` has a public keyword for each backend"),
    ("build/emit.py", "cuda=cuda, hip=hip", "`emit_kernels` passes those keywords on"),
    ("artifacts/artifact.py", "PTX or an HSACO", "a public docstring says what `code` holds"),
]


@pytest.mark.parametrize("folder", SHARED_FOLDERS)
def test_shared_source_names_no_vendor(folder):
    paths = sorted((ROOT / "gompute_py" / folder).rglob("*.py"))
    assert paths
    found = []
    for path in paths:
        name, source = path.relative_to(ROOT / "gompute_py").as_posix(), path.read_text(encoding="utf-8")
        for text in (text for file, text, _ in EXCEPTIONS if file == name):
            assert text in source, f"{name} no longer needs the exception for {text!r}"
            source = source.replace(text, "", 1)
        lines = enumerate(source.splitlines(), 1)
        found += [f"{name}:{number}: {line.strip()}" for number, line in lines if VENDOR.search(line)]
    assert not found, "Move these facts into the backend's BackendInfo:\n" + "\n".join(found)


@pytest.mark.parametrize("folder", ["api", "debug", "device", "dispatch", "ops", "plan"])
def test_the_call_half_names_a_vendor_only_in_prose_and_in_other_libraries_names(folder):
    borrowed = re.compile(r"__cuda_array_interface__|__cuda_stream__|'cuda_stream'|\['torch'\]\.cuda")
    paths = sorted((ROOT / "gompute_py" / folder).glob("*.py"))
    assert paths
    for path in paths:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""  # a docstring
        lines = borrowed.sub("", ast.unparse(tree)).splitlines()
        assert not [line for line in lines if VENDOR.search(line)], path.name


def test_reading_the_registry_loads_no_compiler_and_no_driver():
    script = """
        import sys
        from gompute_py.core.targets import Backend, backend_info
        assert all(backend_info(backend).archs for backend in Backend)
        packages = tuple(f"gompute_{backend}." for backend in Backend)
        print([name for name in sys.modules if name.startswith(("llvmlite", "numba", "hip", *packages))])
    """
    assert run_python(script).stdout == "[]\n"


def test_each_arch_belongs_to_one_backend_and_each_example_is_an_arch():
    for backend in Backend:
        info = backend_info(backend)
        assert [parse_target(arch) for arch in info.archs] == [Target(backend, arch) for arch in info.archs]
        assert info.example_archs and set(info.example_archs) <= set(info.archs)


def test_targets_options_and_help_follow_what_a_backend_declares(monkeypatch, capsys):
    facts = {"archs": ("xe1", "xe2"), "arch_prefix": "xe", "example_archs": ("xe2",)}
    monkeypatch.setattr(gompute_hip, "INFO", gompute_hip.INFO._replace(**facts, auto_archs=lambda: ["xe1"]))
    assert parse_target("xe1") == Target(Backend.HIP, "xe1")
    with pytest.raises(ValueError, match=r"Choose from: xe1, xe2$"):
        parse_target("xe9")
    assert BuildOptions.parse("", cuda="off", cpu="off").resolve_targets() == ["xe1"]
    with pytest.raises(ValueError, match=r"unknown arch 'xe2'\. It belongs under hip"):
        BuildOptions.parse("", cuda="xe2")
    with pytest.raises(SystemExit):
        main(["build", "--help"])
    assert "such as xe2," in capsys.readouterr().out
