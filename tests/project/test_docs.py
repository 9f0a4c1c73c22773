"""The manual builds, its examples run, and what it quotes is in the source."""

import ast
import html
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import gompute_py as g
from gompute_py.core.declaration import RESERVED_NAMES
from tests.support import ROOT

PAGES = sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """The Python blocks that are meant to run, each with blank lines that keep its line numbers."""
    source = text(page)
    found = re.finditer(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", source, re.DOTALL | re.MULTILINE)
    return ["\n" * source.count("\n", 0, match.start(2)) + match[2] for match in found if not match[1]]


def test_the_readme_shows_the_demo():
    assert blocks("README.md")[0].lstrip() == text("examples/scale_relu.py")


def marks_of(page):
    return [pytest.mark.frameworks] if re.search("import (polars|torch)", "".join(blocks(page))) else []


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=marks_of(page)) for page in ["README.md", *PAGES] if blocks(page)]
)
def test_a_pages_examples_run(page, page_namespace):
    for block in blocks(page):
        exec(compile(block, ROOT / page, "exec"), page_namespace)
    assert page_namespace["g"] is g


def test_the_guide_lists_the_reserved_names():
    sentence = text("docs/guide.md").partition("These names are reserved:")[2].partition(".")[0]
    assert set(re.findall(r"`(\w+)`", sentence)) == RESERVED_NAMES


class Site(NamedTuple):
    folder: Path
    build: subprocess.CompletedProcess

    def read(self, path):
        assert (self.folder / path).exists(), self.build.stderr
        return (self.folder / path).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The built manual. A strict build writes its pages before it fails, so a broken link fails one test."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    return Site(folder, subprocess.run(command, cwd=ROOT, capture_output=True, text=True))


def test_the_manual_builds_with_no_broken_link(site):
    assert site.build.returncode == 0, site.build.stderr
    assert len(list(site.folder.glob("*/index.html"))) == len(PAGES) - 1


def test_the_site_loads_nothing_from_another_host(site):
    elsewhere = r"""\s*["']?\s*(?:[a-z]+:)?//"""
    patterns = [
        rf"<(?!a\s)\w+\s[^>]*\b(?:src|srcset|href|data|poster)={elsewhere}[^>]*",  # any tag but a link
        rf"(?:url\(|@import){elsewhere}.{{0,80}}",
        r'class="mermaid"|data-md-component="source"',  # The theme's script would fetch something for these.
    ]
    files = [path for suffix in ("html", "css", "svg") for path in site.folder.rglob(f"*.{suffix}")]
    assert len(files) > len(PAGES)
    assert [(path, found) for path in files for found in re.findall("|".join(patterns), text(path))] == []


def plain(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def test_the_search_index_finds_pages_and_names(site):
    index = json.loads(site.read("search/search_index.json"))

    def search(word):
        contents = {doc["location"]: plain(f"{doc['title']} {doc['text']}") for doc in index["docs"]}
        separator = re.compile(index["config"]["separator"])
        return {place for place, content in contents.items() if word in separator.split(content.lower())}

    assert 'data-md-component="search"' in site.read("index.html")
    assert len({doc["location"].partition("#")[0] for doc in index["docs"]}) == len(PAGES)
    assert "reference/#array.to_host" in search("to_host")
    assert "reference/#g.stencil" in search("cval")
    assert any(place.startswith("backends/") for place in search("gompute_strict"))


RAW = g.raw(lambda: None)
# What each word before a dot stands for in the reference.
OWNERS = {
    "g": [g],
    "spec": [type(RAW), type(g.map(lambda x: x)), type(g.sum())],
    "launcher": [type(RAW[1])],
    "kernel": [g.AutoKernel, g.Kernel],
    "array": [g.DeviceArray],
    "stream": [g.Stream],
    "event": [g.Event],
    "graph": [g.Graph],
    "rng": [g.Random],
}
INDEXING = {"__getitem__", "__setitem__"}
# The reference gives no signature for the classes that a user never calls.
NOT_CALLED = Exception, g.Backend, g.DeviceArray


def public_names():
    """Return each public object, by its name in the reference."""
    return {
        f"{word}.{name}": getattr(owner, name)
        for word, owners in OWNERS.items()
        for owner in owners
        for name in (g.__all__ if owner is g else dir(owner))
        if owner is g or not name.startswith("_") or name in {"__call__", *INDEXING}
    }


class Entry(NamedTuple):
    usage: str
    description: str


@pytest.fixture(scope="module")
def reference(site):
    return site.read("reference/index.html").partition("<article")[2].partition("</article>")[0]


@pytest.fixture(scope="module")
def entries(reference):
    """The entries of the built reference, by name."""
    pattern = r'<h3 id="([^"]+)".*?</h3>(?:\s|<div[^>]*>)*(?:<pre>(.*?)</pre>)?(.*?)(?=<h[23]|\Z)'
    found = re.findall(pattern, reference, re.DOTALL)
    return {name: Entry(plain(usage).strip(), plain(rest)) for name, usage, rest in found}


@pytest.fixture(scope="module")
def element_types(reference):
    """NumPy's name for each name in the reference's table of types."""
    rows = re.findall(r"<td>(.*?)</td>\s*<td>(.*?)</td>", reference)
    pairs = (zip(*(plain(cell).split(", ") for cell in row), strict=True) for row in rows)
    return {ours: numpys for row in pairs for ours, numpys in row}


def test_the_reference_lists_every_public_name_and_no_other(reference, entries, element_types):
    assert "g.__version__" in reference
    assert {*entries, *element_types, "g.__version__"} == set(public_names())


def test_the_reference_gives_the_true_element_types(element_types):
    assert all(eval(f"{ours} is {numpys}", {"g": g, "np": np}) for ours, numpys in element_types.items())


def test_each_entry_of_the_reference_shows_its_whole_docstring(entries):
    def words(text):
        return " ".join(re.findall(r"\w+", text.replace("Args:", "Parameters:")))

    objects = public_names()
    for name, entry in entries.items():
        assert (objects[name].__doc__ or "").strip().endswith("."), f"{name} needs a docstring"
        assert words(objects[name].__doc__) == words(entry.description), name


def test_the_reference_gives_the_true_signatures(entries):
    def outline(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name != "self"]

    objects = public_names()
    for name, (usage, _) in entries.items():
        value, (word, member) = objects[name], name.split(".")
        if member in INDEXING:
            assert usage.startswith(f"{word}[")
        elif (
            not callable(value)
            or value is g.Array
            or (inspect.isclass(value) and issubclass(value, NOT_CALLED))
        ):
            assert not usage, name
        else:
            callee, _, parameters = usage.removesuffix(")").partition("(")
            assert callee == name.removesuffix(".__call__")
            assert outline(eval(f"(lambda {parameters}: None)", {"g": g})) == outline(value), name


def test_the_reference_shows_no_internal_name(reference):
    internal = r"gompute_py\.\w|\b(?:KernelSpec|RawSpec|BareSpec|Handle|Artifact|DType|Dim3)\b"
    assert re.findall(internal, reference) == []


def first_cells(page):
    """The code in the first column of a page's tables."""
    rows = (line.split(" | ")[0] for line in text(page).splitlines() if line.startswith("| `"))
    return [code for row in rows for code in re.findall(r"`([^`]+)`", row)]


def strings_in(node):
    """With `…` for each field of an f-string. A docstring is no message."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def test_each_message_in_troubleshooting_is_in_the_source():
    files = [path for folder in ("gompute_py", "backends") for path in (ROOT / folder).rglob("*.py")]
    strings = [s for path in files for s in strings_in(ast.parse(text(path))) if " " in s]
    messages = first_cells("docs/troubleshooting.md")
    patterns = {
        m: re.compile(".*".join(re.escape(p.strip()) for p in m.strip("…").split("…"))) for m in messages
    }
    assert len(messages) > 50
    assert [m for m, pattern in patterns.items() if not any(map(pattern.search, strings))] == []
