"""The commands `build`, `verify` and `inspect`, each of which imports a user's module."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from types import FunctionType, ModuleType

import numpy as np

from gompute_py.api.specs import KernelSpec
from gompute_py.artifacts.bundle import bundle_path
from gompute_py.build.emit import draft_bundles
from gompute_py.build.exports import import_kernel_module
from gompute_py.build.options import BuildOptions
from gompute_py.build.project import Project, enter_project, find_project
from gompute_py.build.verify import verify_bundle
from gompute_py.core.dtypes import ELEMENT_TYPES, SUPPORTED_NAMES, DType, bfloat16, short_name, spelled_dtype
from gompute_py.core.spec import definition_of
from gompute_py.core.targets import NATIVE, Backend, parse_target
from gompute_py.debug.inspection import describe, format_stage


def _parse_options(arguments: Namespace, project: Project) -> BuildOptions:
    """Return the build options. The command line overrides `[tool.gompute]`."""
    choices = {str(backend): getattr(arguments, backend) for backend in Backend}
    return BuildOptions.parse("--", arguments.jit, **choices).with_defaults(project.options)


def _parse_request(arguments: Namespace) -> tuple[list[str], BuildOptions]:
    """Return the modules and the options, and make the project's modules importable."""
    project = enter_project()
    options = _parse_options(arguments, project)
    if not (modules := arguments.modules or list(project.modules)):
        raise ValueError(
            "name a module, such as app.kernels, or list them as modules = [...] in [tool.gompute]"
        )
    return modules, options


def build(arguments: Namespace) -> int:
    for draft in draft_bundles(*_parse_request(arguments), arguments.jobs):
        targets = ", ".join(draft.targets) or "no target"
        print(f"{draft.write()}: {', '.join(draft.kernels)} for {targets} ({len(draft.data):,} bytes)")
    return 0


def verify(arguments: Namespace) -> int:
    if wheels := [name for name in arguments.modules if name.endswith(".whl")]:
        names = [name for name in arguments.modules if name not in wheels]
        passed = [_verify_wheel(Path(wheel), names, arguments) for wheel in wheels]
        return int(not all(passed))
    names, options = _parse_request(arguments)
    passed = []
    for module in map(import_kernel_module, names):
        path = bundle_path(str(module.__file__))
        passed.append(_report_faults(*verify_bundle(module, options), path))
        if (other := _find_hidden_copy(module)) is not None:
            state = "was not checked" if os.path.exists(bundle_path(str(other))) else "has no bundle"
            print(
                f"gompute: note: the file that was checked is {path}. The installed copy, {other}, {state}. "
                "To check what ships, name the wheel, as in `gompute verify app.whl`.",
                file=sys.stderr,
            )
    return int(not all(passed))


def _report_faults(faults: list[str], fix: str, path: str) -> bool:
    """Print the verdict on the bundle at this path, and return whether the bundle is sound."""
    if faults:
        print(*(f"{path} {fault}" for fault in faults), fix, sep="\n", file=sys.stderr)
    else:
        print(f"{path}: ok", flush=True)
    return not faults


def _find_hidden_copy(module: ModuleType) -> Path | None:
    """Return another file on `sys.path` for the same module, such as the one that a wheel installed."""
    own = Path(str(module.__file__)).resolve()
    tail = own.parts[-(module.__name__.count(".") + 1 + hasattr(module, "__path__")) :]
    copies = (Path(entry, *tail).resolve() for entry in sys.path)
    return next((path for path in copies if path != own and os.path.isfile(path)), None)


def _verify_wheel(wheel: Path, names: list[str], arguments: Namespace) -> bool:
    """Verify the named modules in a wheel, or else the project's and all others that should have a bundle."""
    from gompute_py.build import wheels  # the other commands are spared its imports

    project = find_project(Path.cwd())
    options, passed = _parse_options(arguments, project), True
    sources = {folder.resolve() for folder in (Path.cwd(), project.root, project.root / "src")}
    with wheels.unpacked_wheel(wheel, sources) as folder:
        if not (names := names or sorted({*project.modules, *wheels.find_bundled_modules(folder)})):
            raise ValueError(f"{wheel} holds no bundle. {wheels.PACKING_ADVICE}")
        for name in names:
            if not wheels.holds_module(folder, name):
                print(f"{wheel} lacks the module {name}", file=sys.stderr)
                passed = False
                continue
            module = import_kernel_module(name)
            if not (path := Path(bundle_path(str(module.__file__)))).is_relative_to(folder):
                raise ImportError(
                    f"{name} was imported from {module.__file__}, and not from {wheel}. "
                    "Verify the wheel in an environment that does not have that copy"
                )
            faults, fix = verify_bundle(module, options)
            fix = f"{fix}. Then build the wheel again" if path.exists() else wheels.PACKING_ADVICE
            passed &= _report_faults(faults, fix, str(wheel / path.relative_to(folder)))
    return passed


def _parse_dtype(name: str) -> DType:
    """Return the dtype of this name. Here "i8" is one byte, as `g.i8` is, though NumPy's "i8" is eight."""
    for dtype in ELEMENT_TYPES:
        if name.removeprefix("g.") in (short_name(dtype), np.dtype(dtype).name):
            return dtype
    if name.removeprefix("g.") in ("bf16", "bfloat16"):
        return bfloat16()
    if name.startswith(("datetime64[", "timedelta64[")) and (time := spelled_dtype(name)) is not None:
        return time
    raise ValueError(f"unknown dtype {name!r}. Choose from: {SUPPORTED_NAMES}")


def inspect(arguments: Namespace) -> int:
    module_name, _, name = arguments.kernel.partition(":")
    if not name:
        raise ValueError(
            f"{arguments.kernel!r} names no kernel. Write MODULE:KERNEL, as in app.kernels:scale"
        )
    target = parse_target(NATIVE if arguments.target is None else arguments.target)
    stage = arguments.stage or (arguments.target and "assembly")
    dtypes = tuple(map(_parse_dtype, (arguments.dtype or "").replace(",", " ").split()))
    enter_project()
    module = import_kernel_module(module_name)
    specs = {key: value for key, value in vars(module).items() if isinstance(value, KernelSpec)}
    if name not in specs:
        plain = f". {name} is a plain function, so name a spec that g.map or the like made from it"
        hint = plain if isinstance(vars(module).get(name), FunctionType) else ""
        raise ValueError(f"{module_name} has no kernel {name!r}{hint}. It has: {', '.join(specs) or 'none'}")
    definition = definition_of(specs[name])
    forms = {signature.form for signature in definition.declared_signatures()}
    signatures = [] if dtypes else [each for each in definition.bundled_signatures() if each.form in forms]
    if not (signatures or dtypes or definition.untyped_params()):
        raise ValueError(
            f"{name} is generic in {', '.join(definition.generic)}. Name a type, as in --dtype f32"
        )
    for number, signature in enumerate(signatures or [definition.choose_signature(dtypes)]):
        code = [format_stage(definition.builds, signature, target, stage)] if stage else []
        print("\n" * bool(number) + describe(definition, signature), *code, sep="\n\n")
    return 0
