"""The command, and a small project to run it in."""

import pytest

from gompute_py.cli.main import main
from tests.projects import KERNELS

SETTINGS = '[tool.gompute]\nmodules = ["app.kernels"]\ncuda = ["sm_75"]\nhip = "off"\ncpu = ["x86-64-v2"]\n'


@pytest.fixture
def gompute(capsys, project):
    def run(line, status=0):
        project.forget()
        assert main(line.split()) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def no_gpu(drivers):
    for standin in drivers.values():
        standin.configure(devices=[])


@pytest.fixture
def app(project, no_gpu):
    project.write("", "src/app/__init__")
    project.write(KERNELS, "src/app/kernels")
    (project.folder / "pyproject.toml").write_text(SETTINGS)
    return project.folder / "src/app/kernels.gompute"
