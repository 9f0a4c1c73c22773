"""The base class of specs."""

from types import FunctionType
from typing import Any

from gompute_py.core.declaration import Declaration
from gompute_py.core.recipes import Recipe


class Spec:
    """A kernel's definition, which knows no backend. The front end inlines a map that a kernel calls."""

    _inlines = True

    def __init__(self, function: FunctionType, name: str, declaration: Declaration, recipe: Recipe) -> None:
        self.__name__ = name
        self._function = function
        self._declaration = declaration
        self._recipe = recipe
        self._captures: Any = None  # a `Captures`, from the spec's first use on
