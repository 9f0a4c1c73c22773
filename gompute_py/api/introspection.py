"""What a spec shows to `help`, `inspect.signature` and `repr`."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from operator import attrgetter
from typing import Any, TypeVar, cast

import numpy as np

from gompute_py.core.declaration import call_signature, read_signature
from gompute_py.core.dtypes import ScalarType, short_name
from gompute_py.core.params import ArrayType, ConstantType, ParamType
from gompute_py.dispatch.operation import Operation
from gompute_py.fingerprint.origins import is_ours

_Method = TypeVar("_Method", bound=Callable[..., Any])


class _Replaceable(property):
    """A method that an instance replaces by setting `_call`.

    On its class it still looks like the function.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(attrgetter("_call"))
        self.__wrapped__, self.__doc__ = function, function.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, "_call", self.__wrapped__)  # noqa: B010

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*args, **keywords)


def replaceable(function: _Method) -> _Method:
    """Decorate `__call__`, which Python looks up on the class alone, so that an instance can have its own."""
    return cast(_Method, _Replaceable(function))


def hide_internals(spec: Any, operation: Operation) -> None:
    """A spec shows its function's docstring and signature. If that is the library's own, give it others."""
    if is_ours(operation.function):
        spec.__doc__, parameters = operation.describe()
        vars(spec).update(__module__="gompute_py", __qualname__=spec.__name__, __annotations__={})
        spec.__signature__ = inspect.Signature(parameters)
    elif hasattr(operation.function, "__wrapped__"):
        spec.__signature__ = call_signature(operation.function)


def represent(spec: Any, operation: Operation) -> str:
    """Return a text such as `<gompute_py.map scale_relu(x: f32, *, scale: f32) -> f32>`."""
    declared, signature = operation.declaration, read_signature(spec)
    types: dict[str, Any] = {} if is_ours(operation.function) else declared.inputs | declared.params
    parameters = [
        p.replace(annotation=_shown(types.get(p.name)), kind=max(p.kind, p.POSITIONAL_OR_KEYWORD))
        for p in signature.parameters.values()
    ]
    # The annotation of any other spec is not that of its result.
    returns = _shown(declared.returns if operation.inlines else None)
    shown = inspect.Signature(parameters, return_annotation=returns)
    return f"<gompute_py.{operation.constructor} {spec.__name__}{shown}>"


class _Text(str):
    """A signature shows an annotation's repr, which here has no quotes."""

    __repr__ = str.__str__


def _shown(kind: Any) -> Any:
    return Parameter.empty if kind is None else _Text(_name(kind))


def _name(kind: ParamType | np.dtype[Any] | tuple[Any, ...]) -> str:
    if kind is None:
        return "Any"
    if isinstance(kind, ConstantType | ArrayType):
        return str(kind)
    if isinstance(kind, np.dtype | ScalarType):
        return short_name(kind) if isinstance(kind, np.dtype) else str(kind)
    if isinstance(kind, tuple) or kind.cls is tuple:
        return f"tuple[{', '.join(map(_name, getattr(kind, 'items', kind)))}]"  # type: ignore[arg-type]
    return kind.cls.__name__
