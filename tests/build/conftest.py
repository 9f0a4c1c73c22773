"""A clean machine for a reader of the manual: Python, git, uv, a copy of our source and a package index."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

from tests.build.index import Index
from tests.build.reader import Reader
from tests.support import ROOT


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository with the working tree's sources."""
    folder = tmp_path_factory.mktemp("repository")
    ignored = shutil.ignore_patterns("__pycache__", "*.gompute", "dist")
    for name in ("gompute_py", "backends", "examples/app"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def git_url(repository):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=repository, text=True).strip()
    return f"git+file://localhost{repository}@{commit}"


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    with Index(tmp_path_factory.mktemp("index")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def asked(index):
    """The names that the index is asked for. The test fails if ours is among them."""
    yield index.asked
    names, index.asked[:] = set(index.asked), []
    assert "gompute-py" not in names


@pytest.fixture(scope="session")
def new_reader(index, tmp_path_factory):
    """Makes a reader in a folder, who has none of this machine's settings and reaches no other index."""
    from uv import find_uv_bin

    home = tmp_path_factory.mktemp("home")
    (tools := home / "bin").mkdir()
    for name, program in [("python", os.path.realpath(sys.executable)), ("uv", find_uv_bin())]:
        (tools / name).symlink_to(program)
    (tools / "git").symlink_to(shutil.which("git"))
    environment = {
        "PATH": os.pathsep.join([str(tools), os.defpath]),
        "HOME": str(home),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": index.url,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_COMPILE": "0",  # pip reads this as the value of --compile
        "UV_DEFAULT_INDEX": index.url,
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_NO_SYSTEM_CONFIG": "1",
        "PYINSTALLER_ZLIB_COMPRESSION_LEVEL": "0",
        "CUDA_VISIBLE_DEVICES": "-1",
        "HIP_VISIBLE_DEVICES": "-1",
        "GOMPUTE_CACHE_DIR": "",
    }

    def make(folder, location):
        folder.mkdir(exist_ok=True)
        return Reader(folder, environment, location)

    return make
