"""The hooks that PyInstaller finds through the `pyinstaller40` entry point."""

from pathlib import Path


def hook_folders() -> list[str]:
    """Return the folders in which PyInstaller should look for hooks."""
    return [str(Path(__file__).parent)]
