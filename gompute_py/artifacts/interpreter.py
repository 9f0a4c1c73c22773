"""Decides whether a compiler can be run in a child process."""

import os
import sys


def has_interpreter() -> bool:
    """Return whether `sys.executable` is Python. In a frozen or embedding app, it is the app itself."""
    name = os.path.basename(sys.executable or "").lower()
    return name.startswith("python") and not getattr(sys, "frozen", False)
