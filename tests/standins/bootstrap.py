"""The script that a stand-in library runs on its first call in a process that never called `install`.

That process may belong to another virtual environment, so the packages that the stand-ins need are
found by their paths, and `sys.path` is left alone.
"""

import importlib
import importlib.util
import json
import os
import sys


class PackageFinder:
    """Finds a few top-level packages, each by the path of its `__init__.py`."""

    def __init__(self, locations):
        self.locations = locations

    def find_spec(self, name, path=None, target=None):
        if name not in self.locations:
            return None
        return importlib.util.spec_from_file_location(name, self.locations[name])


def main(vendor):
    setup = json.loads(os.environ["STANDIN_SETUP"])
    sys.meta_path.append(PackageFinder(setup["packages"]))
    importlib.import_module("_standins.bridge").attach(vendor, setup[vendor])


if __name__ == "__main__":
    main(globals()["VENDOR"])  # native/bridge.c defines it
