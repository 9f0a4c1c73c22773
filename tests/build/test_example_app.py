"""The example app's wheel and its PyInstaller build bring their kernels, and run them on each backend."""

import json
import shutil
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from gompute_py.core.frozen import MANIFEST_NAME
from tests import standins
from tests.build.reader import Reader
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("asked"), pytest.mark.timeout(600)]

SHIPPING = "docs/shipping.md"
BACKENDS = {"cpu": {}, "cuda": {"cuda": {}}, "hip": {"hip": {"devices": ["gfx942"]}}}
RESULT = "mean level 31.5 -> 98.8, brightest 198, on {}\n"
WITH_NO_FRONT_END = """
import runpy, sys
runpy.run_module("photo", run_name="__main__")
runpy.run_path("tests/test_photo.py")["test_a_dark_picture_comes_out_middle_grey"]()
assert "gompute_py.frontend" not in sys.modules
"""
# A stand-in runs in the app's own interpreter, and needs more of the standard library than the app does.
FOR_STAND_INS = """
import os, sys
if "STANDIN_SETUP" in os.environ:
    sys.path += os.environ["STANDARD_LIBRARY"].split(os.pathsep)
"""


def site_packages(reader):
    (site,) = Path(reader.environment["VIRTUAL_ENV"]).glob("lib/*/site-packages")
    return site


@pytest.fixture(scope="module")
def author(new_reader, repository, tmp_path_factory):
    """A reader who has added AMD cards to the example, and has then followed its README."""
    folder = tmp_path_factory.mktemp("example")
    clone = shutil.copytree(repository, folder / "clone")
    reader = new_reader(folder, "")
    reader.run("python -m venv .venv; . .venv/bin/activate; cd clone/examples/app")
    reader.follow(SHIPPING, "Adding AMD cards")
    settings = reader.folder / "pyproject.toml"  # the higher levels would only cost time
    settings.write_text(settings.read_text().replace('"x86-64-v3", "x86-64-v4", ', ""))
    reader.follow(clone / "examples/app/README.md")
    reader.run('python -m pip install "$(ls dist/*.whl)[amd]"')
    return reader


def test_as_it_stands_the_example_needs_no_linker():
    text = (ROOT / "examples/app/pyproject.toml").read_text()
    assert tomllib.loads(text)["tool"]["gompute"]["hip"] == "off"
    assert "ziglang" not in text and "hip-build" not in text


def test_the_wheel_brings_its_kernels_and_runs_with_no_numba(drivers, author, tmp_path):
    (path,) = author.folder.glob("dist/*.whl")
    with zipfile.ZipFile(path) as wheel:
        assert wheel.namelist().count("photo/kernels.gompute") == 1
    assert not list(site_packages(author).glob("ziglang*"))
    (tmp_path / "numba.py").write_text("raise SystemExit('numba was imported')")
    for name, vendors in BACKENDS.items():
        variables = standins.environment(**vendors) | {"PYTHONPATH": str(tmp_path), "CODE": WITH_NO_FRONT_END}
        assert author.run('python -c "$CODE"', variables=variables) == RESULT.format(name)


def test_verify_finds_that_an_installed_bundle_is_gone(author, tmp_path):
    elsewhere = Reader(tmp_path, author.environment, "")
    assert elsewhere.run("gompute verify photo.kernels").endswith("kernels.gompute: ok\n")
    bundle = site_packages(author) / "photo/kernels.gompute"
    kept = shutil.move(bundle, tmp_path)
    try:
        assert "is missing" in elsewhere.run("gompute verify photo.kernels", fails=True)
    finally:
        shutil.move(kept, bundle)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('hip = "off"', 'hip = ["gfx943"]', "unknown arch 'gfx943'"),
        ("hooks.gompute]", "hooks.gompute]\njit = true", "options go under [tool.gompute]"),
    ],
)
def test_the_hatchling_hook_explains_a_bad_setting(new_reader, repository, tmp_path, old, new, message):
    app = shutil.copytree(repository / "examples/app", tmp_path / "app")
    (app / "pyproject.toml").write_text((app / "pyproject.toml").read_text().replace(old, new))
    reader = new_reader(app, "")
    assert message in reader.run(f"'{sys.executable}' -m hatchling build -t wheel", fails=True)


def test_the_frozen_app(drivers, author, tmp_path):
    """This is one test because xdist would freeze the app again for each worker."""
    reader = Reader(shutil.copytree(author.folder, tmp_path / "app"), author.environment, "")
    main = reader.folder / "src/photo/__main__.py"
    main.write_text(
        FOR_STAND_INS + main.read_text() + Path(__file__).with_name("frozen_probe.py").read_text()
    )
    (reader.folder / "src/colorsys.py").write_text("def twice(x):\n    return 2 * x\n")
    # numba and pandas mention pygments and pytest, which PyInstaller would spend time on.
    reader.run("python -m pip uninstall --yes pygments pytest; python -m pip install pandas hatchling")
    for unused in ("dask", "jax", "torch", "xarray"):
        (site_packages(author) / f"{unused}.py").touch()
    reader.follow(SHIPPING, "Freezing with PyInstaller")
    assert "gompute: " not in reader.output
    assert reader.output.endswith(RESULT.format("cpu") + "needed no compiler\n")

    frozen = shutil.move(reader.folder / "dist/photo", tmp_path / "frozen")
    user = Reader(frozen, {"PATH": author.environment["PATH"]}, "")
    assert [path.name for path in frozen.glob("_internal/photo/*")] == ["kernels.gompute"]
    cache, library = tmp_path / "cache", sysconfig.get_path("stdlib")
    settings = {
        "CUDA_VISIBLE_DEVICES": "-1",
        "HIP_VISIBLE_DEVICES": "-1",
        "GOMPUTE_STRICT": "1",
        "GOMPUTE_CACHE_DIR": str(cache),
        "STANDARD_LIBRARY": f"{library}:{library}/lib-dynload",
    }

    def run(probe="", fails=False, **vendors):
        return user.run("./photo", fails, settings | standins.environment(**vendors) | {"PROBE": probe})

    for name in ("cuda", "hip"):
        assert run(**BACKENDS[name]) == RESULT.format(name) + "needed no compiler\n"
    run("use_pandas")
    run("lack_unused_libraries")

    assert run("compile_afresh").endswith("imported the compiler\n")
    assert run("compile_afresh").endswith("needed no compiler\n")
    path = frozen / "_internal" / MANIFEST_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sources": "another build"}))
    assert run("compile_afresh").endswith("imported the compiler\n")

    (frozen / "_internal/photo/kernels.gompute").unlink()
    assert "is missing, and its module requires it" in run(fails=True)
