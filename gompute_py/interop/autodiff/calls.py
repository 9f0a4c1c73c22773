"""Takes a call apart into a step and the framework's arrays."""

import copy
from collections.abc import Iterator
from typing import Any

from gompute_py.core.derived import Derivation, Rule
from gompute_py.core.params import field_names
from gompute_py.dispatch.binding import check_names
from gompute_py.dispatch.operation import Key
from gompute_py.dispatch.params import convert_param, items_of
from gompute_py.interop.autodiff.steps import SCALARS, SYMBOLS, Step, remembered
from gompute_py.interop.request import Request
from gompute_py.ops.derived import derivable_of


def has_number_params(request: Request, cls: type[Any]) -> bool:
    """Return whether a call gives a 0-d array of this class for a parameter."""
    declared = request.operation.declaration.params
    return any(name in declared and isinstance(x, cls) and not x.ndim for name, x in request.params.items())


def make_step(request: Request, cls: type[Any]) -> tuple[Step, dict[Key, Any]]:
    """Return a call as a step, and its arrays by their places. A call that repeats gets the same step."""
    given = request.operation.declaration.defaults | request.arguments
    kinds = []
    for key, value in given.items():
        if isinstance(value, cls):
            kinds.append((key, value.ndim == 0))
        elif type(value) in SCALARS:
            kinds.append((key, repr(value)))
        else:
            step, places = _take_apart(request, cls)
            break
    else:
        memory = derivable_of(request.spec).memory
        step, places = remembered(memory, tuple(kinds), lambda: _take_apart(request, cls))
    return step, {key: given[key] for key in places}


def _take_apart(request: Request, cls: type[Any]) -> tuple[Step, list[Key]]:
    """Return a call's step, and the place of each of its arrays in the call.

    A parameter that is a 0-d array becomes an input. It can then have a gradient and a batch axis, and the
    host need not wait for a GPU to read it.
    """
    spec, count = request.spec, len(request.inputs)
    declared, options = request.operation.declaration, request.options
    check_names(request.name, declared, count, {k: x for k, x in request.params.items() if k not in options})
    given = {name: x for name, x in declared.defaults.items() if name in declared.params} | request.arguments
    moved = tuple(name for name in declared.params if isinstance(given[name], cls) and not given[name].ndim)
    if moved:
        spec = derivable_of(spec).derive(Derivation(Rule.VALUE, moved), count)
    keys = {key: count + moved.index(key) if key in moved else key for key in given}
    places = [
        key for key, x in given.items() if isinstance(x, cls) and (key == "where" or key not in options)
    ]
    places.sort(key=lambda key: (0, keys[key]) if type(keys[key]) is int else (1, 0))
    fixed = {
        keys[key]: None if key in places else _kept(x, request.path(key), cls) for key, x in given.items()
    }
    return Step(spec, fixed, tuple(keys[key] for key in places)), places


def _kept(value: Any, path: str, cls: type[Any]) -> Any:
    """Return a copy of an argument, which the caller may change before the step runs again."""
    leaves = list(_leaves_of(value))
    if any(isinstance(leaf, cls) for leaf in leaves):
        raise TypeError(
            f"{path} holds an array that would lose its gradient or its trace there. "
            "Pass that array as an argument of its own"
        )
    if type(value) in SYMBOLS or (isinstance(value, tuple) and any(type(leaf) in SYMBOLS for leaf in leaves)):
        return value
    return copy.deepcopy(value)


def _leaves_of(value: Any) -> Iterator[Any]:
    """Yield what a structured parameter or a list holds, at any depth. Any other value stands for itself."""
    if hasattr(type(value), "__gompute_param__"):
        value = convert_param(value)
    if isinstance(value, tuple | list) or field_names(type(value)) is not None:
        for item in value if isinstance(value, tuple | list) else items_of(value):
            yield from _leaves_of(item)
    else:
        yield value
