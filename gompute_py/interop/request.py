"""A call that an adapter has taken over.

An adapter unwraps its library's objects and makes the same call again, so a DataArray that holds a Dask
array passes through two of them.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from gompute_py.api.plugins import adapter_for
from gompute_py.api.specs import KernelSpec
from gompute_py.core.params import is_constant
from gompute_py.core.spec import definition_of
from gompute_py.device.exchange import is_on_device, library_of
from gompute_py.device.host_arrays import as_ndarray
from gompute_py.device.reader import as_array
from gompute_py.dispatch.operation import Key, Operation, Split


class Request(NamedTuple):
    function: Callable[..., Any]
    spec: KernelSpec
    operation: Operation
    inputs: tuple[Any, ...]
    out: Any
    params: dict[str, Any]
    given: int = 0  # how many of the inputs the caller passed by position

    @property
    def name(self) -> str:
        return self.spec.__name__

    @property
    def method(self) -> str | None:
        """The name of `run` or of `reference`, or None for a plain call."""
        return self.function.__name__ if hasattr(self.function, "__self__") else None

    @property
    def is_elementwise(self) -> bool:
        return self.operation.split is Split.ELEMENTS

    @property
    def keeps_labels(self) -> bool:
        """Whether the result has axes that can come from the inputs. Bins and the like are plain."""
        return self.out is None and (self.is_elementwise or "axis" in self.operation.options)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that belong to the operation, such as `axis`."""
        return self.operation.options_among(self.params)

    @property
    def arguments(self) -> dict[Any, Any]:
        """The inputs by position, and the keywords by name."""
        return dict(enumerate(self.inputs)) | self.params

    @property
    def elements(self) -> dict[Any, Any]:
        """The arrays whose axes correspond: the inputs by position, and any mask as "where"."""
        given = enumerate(self.inputs[(first := self.operation.whole_inputs) :], first)
        elements: dict[Key, Any] = {k: value for k, value in given if not is_constant(value)}
        if self.params and not is_constant(mask := self.options.get("where")) and mask is not True:
            elements["where"] = mask
        return elements

    @property
    def wholes(self) -> dict[Any, Any]:
        """The other arguments, which are taken whole, by position or by name."""
        has_mask = "where" in self.params and "where" in self.options
        params = {name: value for name, value in self.params.items() if not (has_mask and name == "where")}
        return {**dict(enumerate(self.inputs[: self.operation.whole_inputs])), **params}

    def of(self, library: str, values: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: value for key, value in values.items() if adapter_for(type(value)) == library}

    def name_of(self, key: Key) -> str:
        return (
            key if isinstance(key, str) else dict(enumerate(self.operation.input_names)).get(key, "an input")
        )

    def path(self, key: Key) -> str:
        """Return an argument's name, after the kernel's, for a message."""
        return f"{self.name}: {self.name_of(key)}"

    def with_options(self, **options: Any) -> "Request":
        """Return the request with other options. None removes one."""
        params = {name: value for name, value in self.params.items() if name not in options}
        return self._replace(params=params | {name: x for name, x in options.items() if x is not None})

    def replaced(self, values: Mapping[Any, Any]) -> "Request":
        """Return the request with these arguments, by position or by name, in place of the caller's."""
        inputs = tuple(map(values.get, range(len(self.inputs)), self.inputs))
        params = self.params and {name: values.get(name, value) for name, value in self.params.items()}
        return Request(self.function, self.spec, self.operation, inputs, self.out, params)

    def for_later(self, lazy: Iterable[Key]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return copies of the inputs and the parameters, with False in place of those that are lazy.

        The caller may change a parameter, or a default, before a lazy call runs.
        """
        rest, declared = self.replaced(dict.fromkeys(lazy, False)), self.operation.declaration
        defaults = {name: value for name, value in declared.defaults.items() if name in declared.params}
        return copy.deepcopy((rest.inputs, defaults | rest.params))

    def without_overrides(self, values: Mapping[Any, Any]) -> "Request":
        """Return the request with an ndarray for each of these values that would be handed the call.

        Its result might hold a mask or the like, for which a labelled result has no place.
        """
        overriding = self.of("ufunc", values) | self.of("ma", values)
        return self.replaced(
            {key: as_array(value, None, self.path(key)) for key, value in overriding.items()}
        )

    def refuse_unless_lazy(self, kind: str) -> None:
        """Refuse the ways of calling that cannot give a lazy result."""
        if self.method == "reference":
            raise TypeError(f"{self.name}: reference() is never lazy. Pass a computed piece of the {kind}")
        if self.operation.split is Split.NEVER:
            raise TypeError(f"{self.name} writes in place, which a {kind} cannot do. Compute it first")
        if self.out is not None:
            store = ", or pass it to da.store" * (kind == "Dask array")
            raise TypeError(f"{self.name}: a lazy result cannot fill out. Keep the result{store}")
        self.refuse_in_place(kind)

    def result(self) -> Any:
        result = self.function(*self.inputs, out=self.out, **self.params)
        return in_numpy(result) if self.out is None else result

    def refuse_in_place(self, kind: str) -> None:
        """What is unwrapped may be a copy, so a write to it could be lost."""
        in_place = self.operation.split not in (Split.COMBINE, Split.NEVER)
        if self.method == "run" and self.out is None and in_place:
            raise TypeError(
                f"{self.name}: run() cannot write into a {kind}. Call the kernel itself, and keep its result"
            )


def adapt(
    library: str,
    function: Callable[..., Any],
    spec: KernelSpec,
    inputs: tuple[Any, ...],
    out: Any,
    params: dict[str, Any],
) -> Any:
    """Return the result of a call from a library's adapter."""
    operation, given = definition_of(spec), len(inputs)
    # A default or a named input may be an array, which must be aligned and cut as the others are.
    if omitted := operation.input_names[len(inputs) :]:
        named, unnamed = operation.declaration.defaults | params, operation.declaration.unnamed
        if named.keys() >= set(omitted) and params.keys().isdisjoint(operation.input_names[:unnamed]):
            inputs += tuple(named[name] for name in omitted)
            params = {name: value for name, value in params.items() if name not in omitted}
    return _adapter(library).call(Request(function, spec, operation, inputs, out, params, given))


@cache
def _adapter(library: str) -> Any:
    return import_module(f"{__package__}.{library}")


def each(result: Any, wrap: Callable[[Any], Any]) -> Any:
    """Return one result wrapped, or a tuple of them. A named tuple keeps its class."""
    return tuple.__new__(type(result), map(wrap, result)) if isinstance(result, tuple) else wrap(result)


def each_numbered(result: Any, wrap: Callable[[int, Any], Any]) -> Any:
    """Return what `each` does, for a function that first takes the result's number."""
    numbers = itertools.count()
    return each(result, lambda item: wrap(next(numbers), item))


def in_numpy(result: Any) -> Any:
    """Return ndarrays in place of the torch or JAX arrays that such an argument on the host would give."""
    if type(result) is np.ndarray:
        return result
    return each(
        result, lambda item: as_ndarray(item) if library_of(item) and not is_on_device(item) else item
    )
