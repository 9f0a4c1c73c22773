"""The base class of specs, and the definition that each one hides from its users."""

from types import FunctionType
from typing import Any, Protocol, TypeVar

from gompute_py.core.declaration import Declaration
from gompute_py.core.recipes import Recipe


class Definition:
    """What the front end needs to know of a spec. It knows no backend."""

    inlines = False  # whether another kernel may call it, as it may call a map

    def __init__(self, function: FunctionType, name: str, declaration: Declaration, recipe: Recipe) -> None:
        self.function, self.name, self.declaration, self.recipe = function, name, declaration, recipe
        self.captures: Any = None  # a `Captures`, from the spec's first use on

    def evaluate_derived(
        self, derivation: Any, inputs: tuple[Any, ...], weights: tuple[Any, ...], params: dict[str, Any]
    ) -> Any:
        """Return one element's result of a `Derivation` in plain Python."""
        raise NotImplementedError


_Definition = TypeVar("_Definition", bound=Definition, covariant=True)


class Spec:
    """A kernel as its user holds it. Every public attribute of a spec is public API."""

    __name__: str
    _definition: Definition


class _HasDefinition(Protocol[_Definition]):
    @property
    def _definition(self) -> _Definition: ...


def definition_of(spec: _HasDefinition[_Definition]) -> _Definition:
    """Return the internals of a spec."""
    return spec._definition  # noqa: SLF001 (the one door to a spec's internals)
