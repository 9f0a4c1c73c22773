"""Hands a map's call to an argument that has its own `__array_ufunc__`, as a NumPy ufunc does."""

from typing import Any

import numpy as np

from gompute_py.core.dtypes import F64, element_type, type_of_number
from gompute_py.core.recipes import as_tuple
from gompute_py.device.exchange import is_on_device
from gompute_py.device.metadata import Ufunc, is_dimensionless, refuse_unit_or_mask
from gompute_py.device.reader import Reader
from gompute_py.interop.request import Request


def call(request: Request) -> Any:
    """Return the result of the first argument that takes the call.

    Return NotImplemented if none should be asked. The ordinary checks then read or refuse each argument.
    """
    operation, outputs = request.operation, () if request.out is None else as_tuple(request.out)
    if not request.is_elementwise or operation.whole_inputs or request.method == "run":
        return NotImplemented
    arguments: dict[Any, Any] = dict(enumerate(request.inputs))
    arguments |= {f"out[{k}]" if k else "out": out for k, out in enumerate(outputs)}
    handlers = {
        key: value
        for key, value in request.of("ufunc", arguments).items()
        if not (is_dimensionless(value) or is_on_device(value))
    }
    if not handlers:
        return NotImplemented

    def run(*inputs: Any, out: Any = None, **options: Any) -> Any:
        out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        return request.function(*inputs, out=out, **request.params, **options)

    ufunc = Ufunc(run, request.name, len(request.inputs), len(outputs) or _count_outputs(request))
    options, cause = {"out": outputs} if outputs else {}, None
    try:
        for value in _in_order(list(handlers.values())):
            result = value.__array_ufunc__(ufunc, "__call__", *request.inputs, **options)
            if result is not NotImplemented:
                return result
    except (AttributeError, TypeError) as error:  # It may know only NumPy's own ufuncs.
        cause = error
    for key, value in handlers.items():
        refuse_unit_or_mask(value, request.path(key))
    if cause:
        raise cause
    key, value = next(iter(handlers.items()))
    raise TypeError(
        f"{request.path(key)} is a {type(value).__name__}, whose __array_ufunc__ declines this call. "
        "If its numbers are all that matters, pass np.asarray of it"
    )


def _in_order(values: list[Any]) -> list[Any]:
    """Return one value of each class in NumPy's order: left to right, but a subclass before its bases."""
    ordered: list[Any] = []
    for value in values:
        if type(value) not in map(type, ordered):
            bases = (k for k, other in enumerate(ordered) if isinstance(value, type(other)))
            ordered.insert(next(bases, len(ordered)), value)
    return ordered


def _count_outputs(request: Request) -> int:
    """Return how many results the kernel has, from a call's types alone."""
    declared = request.operation.input_dtypes

    def sample(key: Any, value: Any) -> Any:
        if type_of_number(value):
            return value
        own = getattr(value, "dtype", None)
        choices = declared.get(key), element_type(own) if isinstance(own, np.dtype) else None, F64
        return np.empty(0, next(dtype for dtype in choices if dtype is not None))

    trial = request.with_options(where=None) if "where" in request.elements else request
    trial = trial.replaced({key: sample(key, value) for key, value in trial.elements.items()})
    signature = request.operation.bind(Reader(), trial.inputs, None, trial.params).signature
    return len(request.operation.entries(signature)[-1].interface.outputs)
