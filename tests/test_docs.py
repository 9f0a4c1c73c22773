"""The manual's examples run."""

import re

import pytest

from gompute_py.core.declaration import RESERVED_NAMES
from tests.support import ROOT


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_shows_the_demo():
    assert blocks("README.md") == [(ROOT / "examples/scale_relu.py").read_text()]


@pytest.mark.parametrize("page", ["docs/guide.md", "docs/operations.md"])
def test_a_pages_examples_run(page):
    namespace = {"__name__": __name__}
    for block in blocks(page):
        exec(block, namespace)
    assert "g" in namespace


def test_the_guide_lists_the_reserved_names():
    sentence = (
        (ROOT / "docs/guide.md").read_text().partition("These names are reserved:")[2].partition(".")[0]
    )
    assert set(re.findall(r"`(\w+)`", sentence)) == RESERVED_NAMES
