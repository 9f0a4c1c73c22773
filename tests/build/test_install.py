"""The page on installing works, and so does the package outside the checkout, with and without hip-python."""

import shutil
import sys
import zipfile

import pytest

from tests import standins
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("asked")]

INSTALL = "docs/install.md"
EXAMPLE = (ROOT / "examples/scale_relu.py").read_text()


def run_example(reader, **vendors):
    check = f"assert g.__file__.startswith({str(reader.folder / '.venv')!r})\n"
    (reader.folder / "example.py").write_text(EXAMPLE + check)
    output = reader.run(".venv/bin/python example.py 2>errors", variables=standins.environment(**vendors))
    assert (reader.folder / "errors").read_text() == "" and output.startswith("[0. 4. 0. 8.]\n")
    return output


def test_pip_installs_a_wheel_and_then_its_extras(drivers, new_reader, repository, tmp_path, asked):
    reader = new_reader(tmp_path / "user", "")
    reader.run(f"'{sys.executable}' -m build --no-isolation --outdir . '{repository}'")  # by way of an sdist
    (wheel,) = reader.folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info" not in name}
    tops = {name.partition("/")[0] for name in names}
    assert tops == {"gompute_py", "gompute_cpu", "gompute_cuda", "gompute_hip"}

    reader.location = wheel.as_uri()
    reader.follow(INSTALL, "Installing")
    without_hip = run_example(reader, hip={})
    assert "ran on cpu" in without_hip and 'pip install "hip-python' in without_hip
    assert "ran on cuda" in run_example(reader, cuda={})
    reader.follow(INSTALL, "Extras")
    assert "ziglang" not in asked
    reader.run(f'python -m pip install "gompute-py[hip-build] @ {reader.location}"')
    assert "ran on cpu" in run_example(reader)
    assert "ran on hip" in run_example(reader, hip={})

    reader.folder = shutil.copytree(repository, tmp_path / "clone")
    reader.follow(INSTALL, "Making a wheel")
    with zipfile.ZipFile(reader.folder / "dist" / wheel.name) as archive:
        assert {name for name in archive.namelist() if ".dist-info" not in name} == names


def test_uv_installs_from_git(drivers, new_reader, git_url, tmp_path):
    reader = new_reader(tmp_path / "user", git_url)
    reader.follow(INSTALL, "With uv")
    assert "ran on cuda" in run_example(reader, cuda={})
    reader.run(f'uv pip install "gompute-py[hip,hip-build] @ {git_url}"')
    assert "ran on hip" in run_example(reader, hip={})
