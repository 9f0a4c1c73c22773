"""The public functions that require a module's bundle and look kernels up in it."""

import inspect
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from gompute_py.api.specs import KernelSpec
from gompute_py.artifacts.lookup import REQUIRED, home_of, open_module_bundle
from gompute_py.core.derived import find_derivation
from gompute_py.core.errors import BrokenBuildError
from gompute_py.core.spec import definition_of
from gompute_py.ops.derived import derivable_of


def resolve_module(module: object) -> ModuleType:
    """Return a module that was given as itself or by name, and import it if need be."""
    if isinstance(module, ModuleType):
        return module
    if not isinstance(module, str):
        raise TypeError(f"a module or its name is needed, such as 'app.kernels', not {module!r}")
    _check_name(module)
    try:
        return sys.modules.get(module) or import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module exists, and something that it imports is missing
        raise _not_found(module) from None


def locate_module(name: str) -> ModuleSpec:
    """Find a module as `import` would, but run neither it nor the packages that hold it."""
    _check_name(name)
    top, *parts = name.split(".")
    spec = find_spec(top)
    for part in parts:
        folders = spec and spec.submodule_search_locations
        # Given its full name, a namespace package would look for its parent in `sys.modules`.
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    if spec is None:
        raise _not_found(name)
    return spec


def _check_name(name: str) -> None:
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is no module's name. Name it as `import` does, such as app.kernels")


def _not_found(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"there is no module {name!r}. Check the name, and install its project or run from its folder",
        name=name,
    )


def require_bundle(module: str | ModuleType, /) -> None:
    """Make a module's missing bundle count as corrupt. Call `g.require_bundle(__name__)` in the module.

    A wheel that has lost its bundle then fails in strict mode. Without this call, its kernels would silently
    be compiled again.
    """
    # A module that was loaded from its path may not be in sys.modules, so the caller's globals come first.
    frame = inspect.currentframe()
    caller = frame.f_back.f_globals if frame and frame.f_back else {}
    scope = caller if module == caller.get("__name__") else vars(resolve_module(module))
    scope[REQUIRED] = True


def public_specs(module: ModuleType) -> dict[str, KernelSpec]:
    """Return the public specs that a module constructs. An imported spec belongs to its own module."""
    scope = vars(module)
    names = scope["__all__"] if "__all__" in scope else [name for name in scope if not name.startswith("_")]
    return {
        name: spec
        for name in names
        if isinstance(spec := scope.get(name), KernelSpec)
        and home_of(spec, definition_of(spec).scopes)[0] is scope
    }


def with_training_specs(specs: dict[str, KernelSpec]) -> dict[str, KernelSpec]:
    """Return a module's public specs, and those that training needs for each `g.grad` among them.

    The `g.grad` of a function also stands for the sums and the means of that function.
    """
    found = dict(specs)
    for source, derivation in filter(
        None, (find_derivation(definition_of(s).function) for s in specs.values())
    ):
        for name, spec in specs.items():
            operation = definition_of(spec)
            is_alike = operation.function is definition_of(source).function and operation.is_differentiable
            if is_alike and operation.declared_signatures():
                derived = derivable_of(spec).training_specs(derivation.targets)
                found |= {name + definition_of(each).bundled_as[1]: each for each in derived}
    return found


class _Kernels(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"the bundle has no kernel {name!r}. It has: {', '.join(self)}")


def bundled(module: str | ModuleType, /) -> Mapping[str, KernelSpec]:
    """Return a mapping from names to the specs that a module's bundle holds.

    `module` is a module or its name, as in `g.bundled("app.kernels")["block_sum"]`. Raise `BrokenBuildError`
    if the bundle is missing or corrupt.
    """
    found = resolve_module(module)
    if (bundle := open_module_bundle(vars(found))) is None:
        raise BrokenBuildError(
            f"{found.__name__} has no bundle. Build it with `gompute build {found.__name__}`"
        )
    return _Kernels({name: spec for name, spec in public_specs(found).items() if name in bundle.kernels})
