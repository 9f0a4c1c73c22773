"""Runs a sample of the tests on the other platforms that a Linux x86-64 machine can imitate.

    python -m scripts.platforms [PLATFORM ...]

Each platform's Python comes from conda-forge, and is kept in build/platforms with its wheels.
docs/testing.md lists the programs that this needs.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "platforms"
BASELINE = FOLDER / "baseline"
DEPENDENCIES: list[str] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]

LANGUAGE = [f"tests/conformance/test_{name}.py" for name in ("language", "random_kernels")]
LANGUAGE += ["tests/frontend", "tests/conformance/existing/test_constructs.py"]
FAST_PATH = "tests/conformance/repeats/test_fast_path.py"
GPU_CODE = ["tests/codegen", "tests/conformance/raw/test_raw_cooperation.py"]


def call(*command: object, env: Mapping[str, str] | None = None) -> str:
    """Return a command's output, or exit with it if the command fails. Wine needs a pipe to write to."""
    if shutil.which(str(command[0])) is None:
        raise SystemExit(f"{command[0]} is not installed. docs/testing.md lists what to install.")
    done = subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise SystemExit(f"{done.stdout}\n{' '.join(done.args)} failed with status {done.returncode}.")
    return done.stdout


@dataclass(frozen=True)
class Platform:
    """Linux x86-64 with another Python. `tests` run there beside tests/platforms."""

    name: str
    version: str
    abi: str
    tests: Sequence[str]

    conda_platform = "linux-64"
    wheel_platforms = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")
    options = ("--cpu-only",)

    @property
    def home(self) -> Path:
        return FOLDER / self.name

    def requirements(self) -> list[str]:
        return [*DEPENDENCIES, "pytest", "pytest-timeout", "colorama"]  # pytest needs the last on Windows

    def set_up(self) -> None:
        """Install the platform, unless it is there and the requirements have not changed."""
        stamp, wanted = self.home / "installed", repr((self.version, self.abi, self.requirements()))
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(self.home, ignore_errors=True)
            self.install()
            stamp.write_text(wanted)

    def install(self) -> None:
        place = "--prefix", self.home / "python", "--platform", self.conda_platform
        python = f"python={self.version}", f"python_abi=*=*_{self.abi}"
        call("micromamba", "create", "--yes", "--quiet", *place, "--channel", "conda-forge", *python)
        tags = [f"--platform={name}" for name in self.wheel_platforms]
        self.install_wheels(*tags, f"--python-version={self.version}", f"--abi={self.abi}")

    def install_wheels(self, *tags: str) -> None:
        options = "--quiet", "--no-compile", "--only-binary=:all:", "--target", self.home / "site"
        call(sys.executable, "-m", "pip", "install", *options, *tags, *self.requirements())

    def python(self) -> list[object]:
        """Return the command that starts Python."""
        return [self.home / "python/bin/python"]

    def environment(self) -> dict[str, str]:
        folders = self.home / "site", ROOT, ROOT / "backends"
        return {"PYTHONPATH": ":".join(map(str, folders)), "PYTHONDONTWRITEBYTECODE": ""}

    def test(self) -> str:
        """Return pytest's summary, or exit with its whole output if a test fails."""
        options = "-q", "-p", "no:cacheprovider", "-m", "not slow and not frameworks", *self.options
        arguments = f"--baseline={BASELINE.relative_to(ROOT)}", "tests/platforms", *self.tests
        output = call(*self.python(), "-m", "pytest", *options, *arguments, env=self.environment())
        return output.splitlines()[-1]


class Wine(Platform):
    """Windows x86-64. Wine 8 lacks functions that Python calls from 3.12 on, such as CopyFile2."""

    conda_platform, wheel_platforms = "win-64", ("win_amd64",)
    _QUIET = "mscoree=;mshtml=;winedbg.exe="  # It would offer to download .NET, and wait after a crash.

    def install(self) -> None:
        super().install()
        call("wine", "wineboot", "--init", env=self.environment() | {"WINEDLLOVERRIDES": self._QUIET})

    def python(self) -> list[object]:
        return ["wine", self.home / "python/python.exe"]

    def environment(self) -> dict[str, str]:
        shared = super().environment()
        return shared | {
            "PYTHONPATH": ";".join(f"Z:{folder}" for folder in shared["PYTHONPATH"].split(":")),
            "WINEPREFIX": str(self.home / "wine"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": f"{self._QUIET};ucrtbase=n",  # Microsoft's C library, which Python brings
            "LC_ALL": "C.UTF-8",
        }


class Qemu(Platform):
    """Linux aarch64. Its Python is a script, so that the tests can start it too."""

    conda_platform, wheel_platforms = "linux-aarch64", ("manylinux_2_28_aarch64", "manylinux2014_aarch64")

    def install(self) -> None:
        emulator = "qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
        call(emulator.split()[0], "--version")
        super().install()
        (script,) = map(Path, map(str, self.python()))
        script.write_text(f'#!/bin/sh\nexec {emulator} -0 "$0" "${{0%/*}}/python{self.version}" "$@"\n')
        script.chmod(0o755)

    def python(self) -> list[object]:
        return [self.home / "python/bin/python-emulated"]


class Oldest(Platform):
    """This Python, with the oldest numba, llvmlite and NumPy that we allow, and with the GPU stand-ins."""

    options = ()  # type: ignore[assignment]

    def requirements(self) -> list[str]:
        bounds = (each.partition(",")[0] for each in DEPENDENCIES if each.startswith(("num", "llvmlite")))
        return [bound.replace(">=", "==") for bound in bounds]

    def install(self) -> None:
        self.install_wheels()

    def python(self) -> list[object]:
        return [sys.executable]


PLATFORMS = {
    platform.name: platform
    for platform in (
        Qemu("aarch64", "3.12", "cp312", []),
        Oldest("oldest", sys.version, "", [*LANGUAGE[:1], *GPU_CODE]),
        Wine("windows", "3.11", "cp311", [FAST_PATH]),
        Platform("3.14t", "3.14", "cp314t", [*LANGUAGE, FAST_PATH]),
        Platform("3.14", "3.14", "cp314", []),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platforms", nargs="*", help=f"some of {', '.join(PLATFORMS)}; the default is all")
    names = parser.parse_args().platforms or list(PLATFORMS)
    if unknown := set(names) - set(PLATFORMS):
        parser.error(f"there is no platform {unknown.pop()}. Choose from: {', '.join(PLATFORMS)}")

    def test(name: str) -> bool:
        try:
            print(f"{name}: {PLATFORMS[name].test()}", flush=True)
        except SystemExit as failure:
            print(f"{failure}\n{name}: FAILED", flush=True)
            return False
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        recording = pool.submit(call, sys.executable, "-m", "tests.platforms.baseline", BASELINE)
        for name in names:
            PLATFORMS[name].set_up()
        recording.result()
        return int(not all(list(pool.map(test, names))))


if __name__ == "__main__":
    sys.exit(main())
