"""Imports a user's module, and finds the kernels that its bundle must hold."""

import ast
import inspect
import traceback
from collections import Counter
from contextlib import suppress
from types import ModuleType

from gompute_py.api.specs import KernelSpec
from gompute_py.artifacts.lookup import ignoring_bundles
from gompute_py.build.modules import public_specs, resolve_module, with_training_specs
from gompute_py.core.spec import definition_of


def import_kernel_module(module: str | ModuleType) -> ModuleType:
    """Import a module whose bundle is to be built or checked, without using the bundle that it has now."""
    try:
        with ignoring_bundles():
            found = resolve_module(module)
    except SystemExit as error:  # its status might be 0, and the command would seem to have succeeded
        raise ImportError(
            f"{module} exits as it is imported. Put that code under `if __name__ == '__main__':`"
        ) from error
    if not isinstance(getattr(found, "__file__", None), str):
        raise ValueError(
            f"{found.__name__} has no file for a bundle to be beside. Name the module with the kernels"
        )
    return found


def format_error(error: BaseException) -> str:
    """Return an error's message, or its whole traceback if it arose as a user's module was imported."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    in_import = any(frame.f_code.co_name == "<module>" for frame in frames)
    return "".join(traceback.format_exception(error)).rstrip() if in_import else str(error)


def find_exports(module: ModuleType) -> dict[str, KernelSpec]:
    """Return a module's public specs by name. Raise ValueError, with the fix, if they cannot be built."""
    specs = public_specs(module)
    if not specs:
        raise ValueError(
            f"{module.__name__} constructs no public spec. Name the module that does, or mend its __all__"
        )
    faults = _find_name_clashes(module, specs)
    faults += filter(None, (_find_missing_types(name, spec) for name, spec in specs.items()))
    if faults:
        raise ValueError("\n".join(f"{module.__name__}: {fault}" for fault in faults))
    return with_training_specs(specs)


def _find_missing_types(name: str, spec: KernelSpec) -> str | None:
    """Return a message if the spec does not declare enough types to be built ahead of a call."""
    definition = definition_of(spec)
    hide = "or keep it out of the bundle with a leading underscore or __all__"
    if untyped := definition.untyped_params():
        return f"the parameter {untyped[0]} of {name} has no type to build for. Annotate it, {hide}"
    if rest := definition.declaration.rest:
        return f"{name} takes *{rest[0]}, so its number of inputs is open. Name each input, {hide}"
    if not definition.declared_signatures():
        return (
            f"{name} is generic in {', '.join(definition.generic)}, and declares no dtypes. "
            f"Add some, as in dtypes=[g.f32, g.f64], {hide}"
        )
    return None


def _find_name_clashes(module: ModuleType, specs: dict[str, KernelSpec]) -> list[str]:
    """Return a message for each name that the user gave to two kernels.

    A default name may repeat, as that of two lambdas does, because a bundle lists kernels by attribute.
    """
    faults = []
    seen: dict[str, tuple[str, KernelSpec]] = {}
    for name, spec in specs.items():
        first_name, first = seen.setdefault(spec.__name__, (name, spec))
        same_function = definition_of(spec).function is definition_of(first).function
        derived = (
            same_function and definition_of(spec).named != definition_of(first).named
        )  # `g.sum(spec)` inherits the spec's name
        if first is not spec and (definition_of(spec).named or definition_of(first).named) and not derived:
            faults.append(f"the kernels {first_name} and {name} are both named {spec.__name__!r}. Rename one")
    twice = [name for name, count in _count_definitions(module).items() if count > 1 and name in specs]
    return faults + [
        f"two kernels are named {name}, and the second hides the first. Rename one" for name in twice
    ]


def _count_definitions(module: ModuleType) -> Counter[str]:
    """Count how many decorated functions at the module's top level have each name."""
    with suppress(OSError, TypeError, SyntaxError):
        return Counter(
            node.name
            for node in ast.parse(inspect.getsource(module)).body
            if isinstance(node, ast.FunctionDef)
            and any(not ast.unparse(decorator).endswith("overload") for decorator in node.decorator_list)
        )
    return Counter()
