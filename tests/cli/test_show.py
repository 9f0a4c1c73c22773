"""`gompute show`."""

import os
import shutil
import zipfile

import pytest

from gompute_py.artifacts import container
from gompute_py.artifacts.bundle import without_form
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures"


def rows(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def fixture(number):
    return FIXTURES / f"format{number}/kernels.gompute"


@pytest.fixture
def shipped(app):
    """The project with a bundle, and with code that fails if any of it is run."""
    shutil.copy(fixture(3), app)
    for name in ("__init__.py", "kernels.py"):
        app.with_name(name).write_text("raise RuntimeError('the code was run')")
    return app


@pytest.mark.parametrize("number", [1, 2, 3])
def test_it_lists_every_kernel_and_target_with_sizes_that_add_up(gompute, project, number):
    shutil.copy(fixture(number), project.bundle)
    index, code = container.read(project.bundle)
    title, kernels, targets, total = map(rows, gompute("show kernels.gompute").split("\n\n"))
    assert title == ["kernels.gompute"] and total == [f"{len(code):,} bytes of code, jit = false"]
    assert {row.split()[0] for row in kernels[1:]} == set(index["kernels"])
    cells = [row.replace(",", "").split() for row in targets[1:]]
    assert [row[:2] for row in cells] == [["cuda", "sm_75"], ["hip", "gfx1100"], ["cpu", "x86-64-v2"]]
    assert sum(int(row[2]) for row in cells) == len(code)


def test_a_signature_is_listed_once_with_the_size_of_all_its_forms(gompute, shipped):
    forms = container.read(shipped)[0]["kernels"]["total"].values()
    size = sum(dict(place for form in forms for place in form["images"].values()).values())  # some are shared
    listed = rows(gompute("show"))
    assert len(forms) == 6 and [row for row in listed if "total" in row] == [f"total (f32) {size:,}"]
    assert not [row for row in listed if "again" in row or "edge" in row]


def test_only_a_form_is_taken_off_a_label():
    for label in ("f32; 'axis'", "f32; 'a; where'", "f32; float, Array[u8, 2]"):
        assert without_form(label) == without_form(f"{label}; update f32") == label


def test_it_shows_each_signature_and_what_the_bundle_lacks(gompute, app):
    shutil.copy(fixture(1), app)
    listed = rows(gompute("show"))
    assert [row.split()[1] for row in listed if row.startswith("square")] == ["(f32)", "(i16)"]
    assert [row for row in listed if "no code" in row] == ["reverse (Array[f32]) 6,654 no code for x86-64-v2"]
    gompute("build --cuda off --hip off --cpu off --jit")
    assert rows(gompute("show"))[-5:] == ["cuda off", "hip off", "cpu off", "", "0 bytes of code, jit = true"]


def test_a_module_a_file_and_a_wheel_show_the_same_and_run_no_code(gompute, shipped, project):
    with zipfile.ZipFile("app.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for path in shipped.parent.iterdir():
            wheel.write(path, f"app/{path.name}")
    tables = gompute("show").removeprefix(str(shipped))
    paths = {
        "app.kernels": str(shipped),
        "src/app/kernels.gompute": "src/app/kernels.gompute",
        "app.whl": os.path.join("app.whl", "app", "kernels.gompute"),
    }
    assert gompute(f"show {' '.join(paths)}") == "\n".join(path + tables for path in paths.values())
    project.write("raise RuntimeError", "src/app/space/more")  # in a folder with no __init__.py
    copy = shutil.copy(shipped, shipped.parent / "space/more.gompute")
    assert gompute("show app.space.more") == f"{copy}{tables}"


def test_bad_input_is_named(gompute, shipped, project):
    (project.folder / "cut.gompute").write_bytes(shipped.read_bytes()[:-1])
    (project.folder / "text.whl").write_text("no zip file")
    zipfile.ZipFile("empty.whl", "w").close()
    with zipfile.ZipFile("cut.whl", "w") as wheel:
        wheel.write("cut.gompute")
    for argument, message in {
        "cut.gompute": "cut.gompute is truncated",
        "cut.whl": "cut.gompute is truncated",
        "none.gompute": "none.gompute is missing. `gompute build`",
        "app": "__init__.gompute is missing",
        "app.more": "there is no module 'app.more'",
        "app.kernels.double": "there is no module",
        "more.kernels": "there is no module 'more.kernels'",
        "src/app/kernels.py": "is no module's name",
        "sys": "has no file",
        "none.whl": "there is no wheel",
        "text.whl": "is not a readable wheel",
        "empty.whl": "holds no bundle",
    }.items():
        assert message in gompute(f"show {argument}", 1)
    assert "sm_75" in gompute("show cut.gompute app.kernels", 1), "one bad bundle must not hide the next"
    (project.folder / "pyproject.toml").unlink()
    assert "name a module, a .gompute file or a wheel" in gompute("show", 1)
