"""The tutorial and the shipping page work word for word, and never ask an index for our name."""

import json
import shutil
import zipfile

import pytest

from tests.build.reader import PLACEHOLDER, Reader, blocks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("asked")]

SHIPPING = "docs/shipping.md"
# The sections that a reader follows for each tool, after "The project".
ROUTES = {
    "hatchling": ["Building a bundle", "With Hatchling", "In CI", "Getting it to your users"],
    "setuptools": ["With setuptools"],
    "uv and hatchling": ["With uv and Hatchling"],
    "uv": ["With uv's own backend"],
}
# test_example_app.py follows these, with the fuller app.
ELSEWHERE = ["Adding AMD cards", "Freezing with PyInstaller"]


def test_the_tutorial_leads_to_a_wheel_that_runs_with_no_numba(new_reader, repository, tmp_path, asked):
    reader = new_reader(tmp_path / "home", repository.as_uri())
    reader.follow("docs/tutorial.md")
    assert "numba" in reader.run(".venv/bin/python -c 'import numba'", fails=True)
    assert "numba" in asked and "ziglang" not in asked


@pytest.fixture(scope="module")
def prepared(new_reader, git_url, tmp_path_factory):
    reader = new_reader(tmp_path_factory.mktemp("photo"), git_url)
    reader.follow(SHIPPING, "The project")
    return reader


@pytest.fixture
def reader(prepared, tmp_path):
    """A reader who has made the page's project. Each has a copy of its files, and they share its venv."""
    folder = shutil.copytree(prepared.folder, tmp_path / "photo", ignore=shutil.ignore_patterns(".venv"))
    return Reader(folder, prepared.environment, prepared.location)


@pytest.mark.parametrize("tool", ROUTES)
def test_a_recipe_gives_a_verified_wheel_that_says_where_gompute_py_is(reader, tool, asked):
    if tool == "uv and hatchling":
        reader.follow(SHIPPING, "With Hatchling", commands=False)
    for heading in ROUTES[tool]:
        reader.follow(SHIPPING, heading)
        if heading.startswith("With"):
            assert reader.output.endswith("photo/kernels.gompute: ok\n")
    (path,) = reader.folder.glob("dist/*.whl")
    with zipfile.ZipFile(path) as wheel:
        assert wheel.namelist().count("photo/kernels.gompute") == 1
        metadata = wheel.read("photo-1.0.dist-info/METADATA").decode()
    assert f"Requires-Dist:gompute-py@{reader.location}" in metadata.replace(" ", "").splitlines()
    assert asked and "ziglang" not in asked
    if "Getting it to your users" in ROUTES[tool]:
        (origin,) = reader.folder.glob("photo-env/lib/*/site-packages/gompute_py-*/direct_url.json")
        assert json.loads(origin.read_text())["url"].startswith((reader.folder / "wheels").as_uri())


def test_the_changes_for_amd_cards_fit_the_pages_own_project(reader):
    reader.follow(SHIPPING, "With Hatchling", "Adding AMD cards", commands=False)
    assert "gfx942" in (reader.folder / "pyproject.toml").read_text()


def test_every_section_with_code_is_followed():
    followed = {"The project", *ELSEWHERE, *(heading for route in ROUTES.values() for heading in route)}
    assert {block.heading for block in blocks(SHIPPING)} == followed


@pytest.mark.parametrize("installer", ["python -m pip", "uv pip"])
def test_the_index_would_notice_a_bare_name_even_beside_find_links(reader, installer, asked):
    command = f"{installer} install --dry-run --upgrade --find-links . gompute-py"
    assert "99" in reader.run(command) and "gompute-py" in asked
    asked.clear()


def test_a_placeholder_that_was_left_in_asks_no_index(reader):
    reader.run(f'python -m pip install "gompute-py @ {PLACEHOLDER}"', fails=True)
