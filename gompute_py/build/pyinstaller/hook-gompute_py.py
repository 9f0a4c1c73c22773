"""PyInstaller runs this file for an app that imports gompute_py. Its name is PyInstaller's convention."""

from gompute_py.build.pyinstaller.collection import OPTIONAL_LIBRARIES, collect

excludedimports = list(OPTIONAL_LIBRARIES)
hook = collect
