"""Shows what a build is doing, on one line of a terminal. A log or a pipe gets nothing."""

import os
import sys
from contextlib import suppress

_DEFAULT_COLUMNS = 80


class Progress:
    """A line on stderr that is written over. It uses no escape codes, which some Windows consoles print."""

    def __init__(self) -> None:
        self._is_terminal, self._shown = False, ""
        with suppress(AttributeError, ValueError):  # an app with no console has None, or a closed file
            self._is_terminal = sys.stderr.isatty()

    def show(self, text: str) -> None:
        if not self._is_terminal:
            return
        # A line that wrapped could not be written over. The escapes make each character one column wide.
        text = text.encode("ascii", "backslashreplace").decode()[: _columns() - 1]
        if text != self._shown:
            with suppress(OSError):  # a terminal that has gone is no reason to fail
                print(text.ljust(len(self._shown)), end="\r", file=sys.stderr, flush=True)
            self._shown = text

    def clear(self) -> None:
        """Blank the line, so that a message can take its place."""
        self.show("")


def _columns() -> int:
    with suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or _DEFAULT_COLUMNS
    return _DEFAULT_COLUMNS
