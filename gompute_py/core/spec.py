"""The base class of specs."""

from types import FunctionType

from gompute_py.core.declaration import Declaration


class Spec:
    """A kernel's definition, which knows no backend. The front end inlines one that a kernel calls."""

    def __init__(self, function: FunctionType, name: str, declaration: Declaration) -> None:
        self.__name__ = name
        self._function = function
        self._declaration = declaration
