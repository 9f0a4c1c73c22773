"""Follows a page of the manual as a person would, by saving its files and running its commands.

A block of code is a file if the sentence before it ends with the file's name and a colon. That sentence
says "Save" for a new file, "Add" for more text, or "Change" before a diff. An `sh` block is run, and must
succeed unless it says "# this fails". A `text` block is part of the last output, with "..." for any text.
"""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT

PLACEHOLDER = "LOCATION"
_PIECES = re.compile(r"^#+ (?P<heading>[^\n]+)$|^```(?P<language>\w+)\n(?P<text>.*?)^```$", re.M | re.S)
_FILE = re.compile(
    r"\b(save|add|change)\b[^.`]*(?:`[^`]*`[^.`]*)*?`([\w./]+)`:\s*(<!-- not run -->\s*)?\Z", re.I
)


class Block(NamedTuple):
    heading: str
    language: str
    text: str
    verb: str | None
    file: str | None


def blocks(page):
    source = (ROOT / page).read_text(encoding="utf-8")
    found, heading, end = [], "", 0
    for piece in _PIECES.finditer(source):
        if piece["heading"]:
            heading = piece["heading"]
        else:
            named = _FILE.search(source[end : piece.start()])
            verb, file = (named[1].lower(), named[2]) if named else (None, None)
            found.append(Block(heading, piece["language"], piece["text"], verb, file))
        end = piece.end()
    return found


class Reader:
    """A person at one terminal, whose folder and variables last from one command to the next."""

    def __init__(self, folder, environment, location):
        self.folder, self.environment, self.location = Path(folder), dict(environment), location
        self.output = ""
        self._state = self.folder.with_name(f"{self.folder.name}.variables")

    def follow(self, page, *headings, commands=True):
        """Do what these sections of a page say, or what all of it says."""
        every = blocks(page)
        for heading in headings or dict.fromkeys(block.heading for block in every):
            section = [block for block in every if block.heading == heading]
            assert section, f"{page} has no code under {heading!r}"
            for block in section:
                text = block.text.replace(PLACEHOLDER, self.location)
                if block.file:
                    self._edit(block.verb, self.folder / block.file, text)
                elif block.language == "sh" and commands:
                    self.run(text, fails="# this fails" in text)
                elif block.language == "text" and commands:
                    pattern = ".*".join(map(re.escape, text.strip().split("...")))
                    assert re.search(pattern, self.output, re.S), f"{text}is not in\n{self.output}"
                else:  # tests/project/test_docs.py runs the Python examples
                    assert block.language in ("python", "sh", "text"), f"no file is named for\n{text}"

    @staticmethod
    def _edit(verb, path, text):
        if verb == "add":
            text = f"{path.read_text()}\n{text}"
        elif verb == "change":
            changes, text = re.findall(r"^-(.*\n)\+(.*\n)", text, re.M), path.read_text()
            assert changes
            for old, new in changes:
                assert text.count(old) == 1, old
                text = text.replace(old, new)
        path.write_text(text)

    def run(self, commands, fails=False, variables=None):
        """Return what some commands print. The `variables` are set only for these commands."""
        done = subprocess.run(
            ["bash", "-ec", f'{commands}\nenv -0 > "$0"', self._state],
            cwd=self.folder,
            env=self.environment | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert bool(done.returncode) == fails, f"{commands}\n{done.stdout}"
        if not (fails or variables):
            self.environment = dict(each.split("=", 1) for each in self._state.read_text().split("\0")[:-1])
            self.folder = Path(self.environment["PWD"])
        self.output = done.stdout
        return done.stdout
