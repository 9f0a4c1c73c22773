"""Compiles a module's kernels and writes them as its bundle."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from gompute_py.api.specs import KernelSpec
from gompute_py.artifacts import container
from gompute_py.artifacts.artifact import Artifact
from gompute_py.artifacts.builds import Builds
from gompute_py.artifacts.bundle import bundle_path, encode_bundle, label_of
from gompute_py.build.exports import find_exports, import_kernel_module
from gompute_py.core.declaration import Signature
from gompute_py.core.errors import BrokenBuildError, BrokenBuildWarning
from gompute_py.core.spec import definition_of
from gompute_py.core.targets import Target, backend_module, parse_target
from gompute_py.fingerprint.freshness import Fingerprint, Untraceable
from gompute_py.ir.program import Entry, Program

if TYPE_CHECKING:
    from gompute_py.build.options import BuildOptions
    from gompute_py.build.progress import Progress


class _Variant(NamedTuple):
    """A kernel that has been translated at one signature."""

    name: str
    builds: Builds
    signature: Signature
    fingerprint: Fingerprint


class Draft(NamedTuple):
    """A bundle that is not written yet, so that a later failure can leave every old one as it was."""

    path: Path
    data: bytes
    kernels: tuple[str, ...]
    targets: tuple[str, ...]

    def write(self) -> Path:
        try:
            container.write(str(self.path), self.data, 0o666, durable=True)
        except OSError as error:
            raise OSError(error.errno, f"cannot write the bundle {self.path}: {error.strerror}") from None
        return self.path


def draft_bundles(
    modules: Iterable[str | ModuleType], options: "BuildOptions", jobs: int | None = None
) -> list[Draft]:
    """Build each module's bundle in memory, with at most `jobs` processes, or else one for each core.

    The quick steps come first, so that a missing tool or a mistake in the last kernel costs no wait.
    """
    # An app that only runs kernels never loads these.
    from gompute_py.build.parallel import Task, compile_tasks, count_jobs
    from gompute_py.build.progress import Progress

    jobs, progress = count_jobs(jobs), Progress()
    found = {module: find_exports(module) for module in dict.fromkeys(map(import_kernel_module, modules))}
    targets = list(map(parse_target, options.resolve_targets()))
    _check_tools(targets)
    try:
        variants = {module: list(_translate(module, specs, progress)) for module, specs in found.items()}
        tasks = [
            Task(variant.name, variant.builds, variant.signature, target)
            for variant in itertools.chain(*variants.values())
            for target in targets
        ]
        artifacts = compile_tasks(tasks, jobs, progress)
    finally:
        progress.clear()
    return [_encode(module, variants[module], targets, artifacts, bool(options.jit)) for module in found]


def _check_tools(targets: Sequence[Target]) -> None:
    """Raise BrokenBuildError if the compiler of one of these targets lacks an outside tool."""
    for backend in dict.fromkeys(target.backend for target in targets):
        if check := getattr(backend_module(backend, "compiler"), "check_tools", None):
            check([target.arch for target in targets if target.backend is backend])


def _translate(module: ModuleType, specs: dict[str, KernelSpec], progress: "Progress") -> Iterator[_Variant]:
    """Translate each spec at each signature that its bundle holds."""
    for name, spec in specs.items():
        full_name, definition = f"{module.__name__}.{name}", definition_of(spec)
        progress.show(f"translating {full_name}")
        for signature in definition.bundled_signatures():
            try:
                fingerprint = definition.builds.portable_fingerprint(signature)
            except Untraceable as error:
                raise BrokenBuildError(
                    f"{full_name} cannot be bundled, since nothing could tell when it is stale: {error}. "
                    "Pass the value as a parameter"
                ) from None
            if any(part.bytecode and not part.source for part in fingerprint):
                progress.clear()
                warnings.warn(
                    f"{full_name} reaches a function whose source cannot be found, so its bundle is valid "
                    "only under this version of Python. Define the function in a .py file.",
                    BrokenBuildWarning,
                    stacklevel=2,
                )
            yield _Variant(name, definition.builds, signature, fingerprint)


def _encode(
    module: ModuleType,
    variants: Sequence[_Variant],
    targets: Sequence[Target],
    artifacts: Mapping[tuple[Program, Target], Artifact],
    jit: bool,
) -> Draft:
    kernels: dict[str, dict[str, tuple[Fingerprint, tuple[Entry, ...], list[Artifact]]]] = {}
    for name, builds, signature, fingerprint in variants:
        program = builds.program(signature)
        images = [artifacts[program, target] for target in targets]
        kernels.setdefault(name, {})[label_of(signature)] = fingerprint, program.entries, images
    archs = tuple(target.arch for target in targets)
    data = encode_bundle(archs, jit, kernels)
    if len(data) > container.MAX_BYTES:
        raise ValueError(
            f"the bundle of {module.__name__} would take {len(data)} bytes, and the limit is "
            f"{container.MAX_BYTES}. Split the module, or build for fewer targets"
        )
    return Draft(Path(bundle_path(str(module.__file__))), data, tuple(kernels), archs)


def emit_kernels(
    module: str | ModuleType,
    /,
    *,
    cuda: str | Iterable[str] = "auto",
    hip: str | Iterable[str] = "auto",
    cpu: str | Iterable[str] = "auto",
    jit: bool = False,
    jobs: int | None = None,
) -> Path:
    """Build a module's public specs into a bundle beside it, as `gompute build` does, and return its path.

    Each backend's argument is its archs, "off", or "auto" for those of this machine. With `jit`, a GPU may
    compile what the bundle lacks. After any error, the old bundle stays as it was.

    At most `jobs` processes compile at once, and the default is one for each core that this process may
    use. The bundle is the same for any number. The calling script needs no `if __name__ == "__main__":`.
    """
    from gompute_py.build.options import BuildOptions  # An app that only runs kernels never loads it.

    (draft,) = draft_bundles([module], BuildOptions.parse("", cuda=cuda, hip=hip, cpu=cpu, jit=jit), jobs)
    return draft.write()
