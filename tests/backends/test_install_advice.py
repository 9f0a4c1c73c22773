"""What the errors tell a user to install, and on which machines."""

import platform
import re
import sys
import tomllib

import pytest

import gompute_py as g
from gompute_hip import linker, presence
from gompute_hip.library import Library
from tests.support import ROOT

RADEON, INSTINCT = ("0x1002", "0x030000"), ("0x1002", "0x120000")
# An NVIDIA card, a bridge of an AMD processor, and a sound device of the vendor of AMD's GPUs.
OTHERS = [("0x10de", "0x030000"), ("0x1022", "0x060000"), ("0x1002", "0x040300")]


def install_command(extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (requirement,) = extras[extra]
    return f'pip install "{requirement.partition(";")[0]}"'


@pytest.fixture
def reason(drivers, tmp_path, monkeypatch):
    """Why HIP is unavailable, on a machine that has these PCI devices and lacks hip-python."""
    drivers["hip"].configure(devices=[])
    monkeypatch.setitem(sys.modules, "hip", None)
    monkeypatch.setattr(presence, "_PCI_DEVICES", tmp_path / "pci")

    def find(devices):
        for number, (vendor, kind) in enumerate(devices):
            (folder := tmp_path / "pci" / str(number)).mkdir(parents=True)
            (folder / "vendor").write_text(f"{vendor}\n")
            (folder / "class").write_text(f"{kind}\n")
        with pytest.raises(g.BackendUnavailableError) as caught:
            Library()
        return str(caught.value)

    return find


@pytest.mark.parametrize("card", [RADEON, INSTINCT])
def test_hip_python_is_advised_for_a_card_that_rocm_does_not_see(reason, card):
    assert reason([*OTHERS, card]).endswith(install_command("hip"))
    assert not presence.gpu_without_binding(), "a card with no ROCm must not fail strict init"


def test_hip_python_is_advised_for_a_card_that_only_rocm_sees(reason, drivers):
    drivers["hip"].configure(devices=["gfx1100"])
    assert reason([]).endswith(install_command("hip"))


@pytest.mark.parametrize("devices", [OTHERS, []], ids=["other devices", "no sysfs"])
def test_nothing_is_advised_without_an_amd_card(reason, devices):
    assert reason(devices) == "this machine has no AMD GPU"


@pytest.mark.parametrize(
    ("system", "machine", "abi"),
    [("win32", "AMD64", ""), ("darwin", "x86_64", ""), ("linux", "aarch64", ""), ("linux", "x86_64", "t")],
)
def test_hip_python_is_never_advised_where_it_does_not_exist(
    reason, drivers, monkeypatch, system, machine, abi
):
    drivers["hip"].configure(devices=["gfx1100"])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(sys, "abiflags", abi)
        patch.setattr(platform, "machine", lambda: machine)
        found = reason([RADEON]), presence.gpu_without_binding()
    assert found == ("AMD GPUs are supported only on Linux x86-64, with a Python that has the GIL", False)


def test_the_linker_is_advised_with_the_bound_of_its_extra(monkeypatch):
    monkeypatch.setattr(linker, "_linkers", tuple)
    with pytest.raises(g.BrokenBuildError, match=re.escape(install_command("hip-build"))):
        linker.link(b"", "gfx942")


def test_no_message_sends_pip_to_an_index_for_our_own_name():
    advice = re.compile(r"gompute[-_]py\[|(install|add)( -\S+)* \W*gompute")
    files = [path for folder in ("gompute_py", "backends") for path in (ROOT / folder).rglob("*.py")]
    assert files and [path.name for path in files if advice.search(path.read_text(encoding="utf-8"))] == []
