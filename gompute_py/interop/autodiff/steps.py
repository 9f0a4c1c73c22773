"""A call as one step of a framework's graph, with the rules that torch and JAX share.

The rules give a step's result types, its form under `vmap`, and its derivatives, which are steps themselves.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gompute_py.api.specs import KernelSpec
from gompute_py.core.derived import Derivation, Rule
from gompute_py.core.dtypes import DType
from gompute_py.core.params import field_names
from gompute_py.device.reader import Reader
from gompute_py.dispatch.binding import check_names
from gompute_py.dispatch.operation import Axes, Key
from gompute_py.dispatch.params import convert_param, items_of
from gompute_py.interop.request import Request, each_numbered
from gompute_py.ops.derived import Derivable, derivable_of

Shape: TypeAlias = tuple[Any, ...]  # An extent may be one of the framework's symbols.
SCALARS: set[type] = {bool, int, float, complex, str, NoneType}  # torch adds the classes of its symbols
_MAP_OPTIONS = "where", "dtype", "casting"


class Framework(ABC):
    """What the rules need of torch or JAX. Both spell `reshape`, `sum` and `shape` as NumPy does."""

    @abstractmethod
    def apply(self, step: "Step", arrays: Sequence[Any]) -> Sequence[Any]:
        """Return a step's results, in a way that the framework records."""

    @abstractmethod
    def dtype_of(self, array: Any) -> DType: ...

    @abstractmethod
    def cast(self, array: Any, like: Any) -> Any:
        """Return an array in the dtype of another."""

    @abstractmethod
    def broadcast_to(self, array: Any, shape: Shape) -> Any:
        """Return a view of one of its own arrays, or its own array for one of NumPy's."""

    @abstractmethod
    def broadcast_shapes(self, *shapes: Shape) -> Shape: ...

    @abstractmethod
    def divide(self, array: Any, count: Any) -> Any:
        """Return a quotient in the array's dtype, which need not be able to hold the count."""


class Results(NamedTuple):
    dtypes: Any  # one dtype, or a tuple of them of the result's class
    can_fail: bool  # whether the kernel may have an exception or a warning to report

    def arrange(self, arrays: Sequence[Any]) -> Any:
        """Return the arrays as the call gives them: alone, or in a tuple."""
        return each_numbered(self.dtypes, lambda k, _: arrays[k])


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A call without the framework's arrays. `keys` says where each of those goes."""

    spec: KernelSpec
    fixed: dict[Key, Any]  # every argument by position or by name, with None for each of the `keys`
    keys: tuple[Key, ...]
    # A step that gives tangents is linear in its last arrays, which are the tangents of another step's.
    tangent_of: "tuple[Step, tuple[int, ...]] | None" = None
    tangent_types: tuple[DType, ...] = ()  # the dtypes that the framework wants those tangents to have

    def __repr__(self) -> str:
        return self.spec.__name__

    @property
    def operation(self) -> Derivable:
        return derivable_of(self.spec)

    @property
    def input_count(self) -> int:
        return sum(type(key) is int for key in self.fixed)

    def arguments(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the inputs and the parameters of the call on these arrays."""
        values: dict[Any, Any] = self.fixed | dict(zip(self.keys, arrays, strict=True))
        return tuple(map(values.pop, range(self.input_count))), values

    # Results.

    def results(self, xp: Framework, arrays: Sequence[Any]) -> Results:
        """Return what a call gives. This compiles the kernel if need be, and so raises for a bad call."""
        operands = tuple((len(array.shape), xp.dtype_of(array)) for array in arrays)
        if not SCALARS.issuperset(map(type, self.fixed.values())):
            return self.find_results(operands)
        # A float's value decides no type, and may differ in every call.
        plain: Any = ((key, type(x), 0.0 if type(x) is float else x) for key, x in self.fixed.items())
        return _cached_results(self.spec, tuple(plain), self.keys, operands)

    def find_results(self, operands: Sequence[tuple[int, DType]]) -> Results:
        operation, (inputs, params) = (
            self.operation,
            self.arguments([np.zeros((1,) * n, d) for n, d in operands]),
        )
        signature = replace(operation.bind(Reader(), inputs, None, params).signature, form="")
        can_fail = any(entry.interface.can_fail for entry in operation.entries(signature))
        return Results(operation.delivered_dtypes(signature, False, params), can_fail)

    def _shapes(self, arrays: Sequence[Any]) -> dict[Key, Shape]:
        """Return the shape of each argument that broadcasts."""
        own = {key: tuple(array.shape) for key, array in zip(self.keys, arrays, strict=True)}
        return {
            key: own[key] if key in own else () if type(value) in SCALARS else np.shape(value)
            for key, value in self.fixed.items()
            if type(key) is int or key == "where"
        }

    def _axes(self, shapes: Mapping[Key, Shape]) -> Axes:
        return self.operation.find_axes({key: len(shape) for key, shape in shapes.items()}, self.fixed)  # type: ignore[arg-type]

    def result_shape(self, xp: Framework, arrays: Sequence[Any]) -> Shape:
        shape = xp.broadcast_shapes(*(shapes := self._shapes(arrays)).values())
        return tuple(shape[k] if isinstance(k, int) else 1 for k in self._axes(shapes).results[0])

    # Batches.

    def batched(self, xp: Framework, arrays: Sequence[Any], has_batch: Sequence[bool]) -> Sequence[Any]:
        """Return the results for arrays of which some have a batch as their first axis, as results do."""
        self._refuse_tables(has_batch, "cannot have a batch axis")
        items = [_Shaped(array.shape[is_batch:]) for array, is_batch in zip(arrays, has_batch, strict=True)]
        ndim, arrays = max(map(len, (shapes := self._shapes(items)).values())), list(arrays)
        size = next(array.shape[0] for array, is_batch in zip(arrays, has_batch, strict=True) if is_batch)
        for k, item in enumerate(items):
            padded = (*[1] * (ndim - len(item.shape)), *item.shape)
            if has_batch[k]:
                arrays[k] = arrays[k].reshape((size, *padded))
            elif k == 0 and "where" in self.keys:  # A reduction's mask may not add an axis of its own.
                arrays[k] = xp.broadcast_to(arrays[k], (size, *padded))
        if "axis" not in self.operation.options:
            return xp.apply(self, arrays)
        along = tuple(k + 1 for k in self._axes(shapes).along)
        return xp.apply(replace(self, fixed=self.fixed | {"axis": along}), arrays)

    def _refuse_tables(self, chosen: Sequence[bool], fault: str) -> None:
        for key, is_chosen in zip(self.keys, chosen, strict=True):
            if is_chosen and key in self.operation.declaration.params:
                raise TypeError(f"{self}: the table {key} {fault}. Make it an input, which broadcasts")

    # Derivatives. Each takes the positions of the `moved` arrays, whose derivatives are wanted.

    def check_derivative(self, moved: Sequence[int], has_complex: bool, fix: str) -> None:
        """Raise TypeError if the results have no derivative. One of them or a moved array may be complex."""
        if not self.operation.is_differentiable:
            raise no_derivative(self.spec, fix)
        self._refuse_tables([k in moved for k in range(len(self.keys))], "cannot have a gradient")
        if has_complex:
            raise TypeError(f"{self} has no derivative for complex numbers. Pass and return their two parts")

    def _derived(self, rule: Rule, targets: tuple[Any, ...], weights: int) -> "Step":
        """Return the step of a derivative of the elements, whose weights follow this step's arrays."""
        count, options = self.input_count, self.operation.options
        fixed = {key: x for key, x in self.fixed.items() if key not in options or key in _MAP_OPTIONS}
        added = range(count, count + weights)
        spec = self.operation.derive(Derivation(rule, targets), count, weights)
        return Step(spec, fixed | dict.fromkeys(added), (*self.keys, *added))

    def push(
        self,
        xp: Framework,
        arrays: Sequence[Any],
        moved: tuple[int, ...],
        tangents: Sequence[Any],
        dtypes: tuple[DType, ...] = (),
    ) -> list[Any]:
        """Return the tangent of each result, given those of the moved arrays."""
        step = self._derived(Rule.PUSHFORWARD, tuple(self.keys[k] for k in moved), len(moved))
        results = list(
            xp.apply(replace(step, tangent_of=(self, moved), tangent_types=dtypes), [*arrays, *tangents])
        )
        if "axis" not in self.operation.options:
            return results
        along, shape = self._axes(self._shapes(arrays)).along, self.result_shape(xp, arrays)
        return [self._averaged(xp, arrays, _summed(each, along)).reshape(shape) for each in results]

    def pull(
        self, xp: Framework, arrays: Sequence[Any], moved: tuple[int, ...], gradients: Sequence[Any]
    ) -> list[Any]:
        """Return the gradient of each moved array, given that of each result. One that is zero may be 0-d."""
        if "axis" in self.operation.options:
            shapes = self._shapes(arrays)
            along = self._axes(shapes).along
            kept = [1 if k in along else n for k, n in enumerate(xp.broadcast_shapes(*shapes.values()))]
            gradients = [self._averaged(xp, arrays, g.reshape(kept) if g.shape else g) for g in gradients]
        return self.pull_elements(xp, arrays, moved, gradients)

    def pull_elements(
        self, xp: Framework, arrays: Sequence[Any], moved: tuple[int, ...], weights: Sequence[Any]
    ) -> list[Any]:
        """Return the gradient of each moved array, given those of the function's results for each element."""
        wanted: tuple[Any, ...] = tuple(self.keys[k] for k in moved)
        targets = self.operation.bundled_targets(wanted)
        if targets != wanted and not self._are_floats(xp, arrays, targets):
            targets = wanted
        results = xp.apply(self._derived(Rule.PULLBACK, targets, len(weights)), [*arrays, *weights])
        return [results[targets.index(self.keys[k])] for k in moved]

    def _are_floats(self, xp: Framework, arrays: Sequence[Any], inputs: Sequence[int]) -> bool:
        own = {key: xp.dtype_of(array) for key, array in zip(self.keys, arrays, strict=True)}
        return all(own[k].kind == "f" if k in own else type(self.fixed[k]) is float for k in inputs)

    def _averaged(self, xp: Framework, arrays: Sequence[Any], totals: Any) -> Any:
        """Divide by the number of elements in each mean. `totals` has kept the axes that were reduced."""
        if not self.operation.averages:
            return totals
        shape = xp.broadcast_shapes(*(shapes := self._shapes(arrays)).values())
        along, mask = self._axes(shapes).along, self.arguments(arrays)[1].get("where")
        if mask is None or mask is True:
            return xp.divide(totals, math.prod(shape[k] for k in along))
        return xp.divide(totals, _summed(xp.broadcast_to(mask, shape), along))


class _Shaped(NamedTuple):
    shape: Shape


@lru_cache(maxsize=256)
def _cached_results(
    spec: KernelSpec, fixed: tuple[tuple[Key, type, Any], ...], keys: tuple[Key, ...], operands: Any
) -> Results:
    return Step(spec, {key: value for key, _, value in fixed}, keys).find_results(operands)


def _summed(array: Any, axes: Sequence[int]) -> Any:
    return array.sum(axis=tuple(axes), keepdims=True) if axes else array


def unbroadcast(xp: Framework, gradient: Any, like: Any) -> Any:
    """Return the gradient of an array, given that of each element that the array was broadcast to."""
    if gradient.shape != like.shape:
        padded = (*[1] * (len(gradient.shape) - len(like.shape)), *like.shape)
        axes = [k for k, extent in enumerate(padded) if extent != gradient.shape[k]]
        gradient = _summed(gradient, axes).reshape(like.shape)
    return xp.cast(gradient, like)


def no_derivative(spec: KernelSpec, fix: str) -> TypeError:
    return TypeError(
        f"{spec!r} has no derivative. Only a map of elements has one, and a sum or a mean without skipna. "
        + fix
    )


def has_number_params(request: Request, is_array: Callable[[Any], bool]) -> bool:
    """Return whether a call gives one of the framework's 0-d arrays for a parameter."""
    declared = request.operation.declaration.params
    return any(name in declared and is_array(x) and not x.shape for name, x in request.params.items())


def make_step(request: Request, is_array: Callable[[Any], bool]) -> tuple[Step, list[Any]]:
    """Return a call as a step, and its arrays.

    A parameter that is a 0-d array becomes an input. It can then have a gradient and a batch axis, and the
    host need not wait for a GPU to read it.
    """
    spec, inputs, declared = request.spec, request.inputs, request.operation.declaration
    options = request.options
    check_names(
        request.name, declared, len(inputs), {k: x for k, x in request.params.items() if k not in options}
    )
    params = {name: x for name, x in declared.defaults.items() if name in declared.params} | request.params
    if moved := tuple(name for name in declared.params if is_array(params[name]) and not params[name].shape):
        spec = derivable_of(spec).derive(Derivation(Rule.VALUE, moved), len(inputs))
        inputs += tuple(map(params.pop, moved))
    values: dict[Any, Any] = dict(enumerate(inputs)) | params
    arrays = {key: x for key, x in values.items() if is_array(x) and (key == "where" or key not in options)}
    # The caller may change any other argument before the step runs again.
    fixed = {key: None if key in arrays else _kept(x, request, key, is_array) for key, x in values.items()}
    return Step(spec, fixed, tuple(arrays)), list(arrays.values())


def _kept(value: Any, request: Request, key: Key, is_array: Callable[[Any], bool]) -> Any:
    if type(value) in SCALARS:
        return value
    if any(map(is_array, leaves_of(value))):
        raise TypeError(
            f"{request.path(key)} holds an array that would lose its gradient or its trace there. "
            "Pass it as an argument of its own"
        )
    return copy.deepcopy(value)


def leaves_of(value: Any) -> list[Any]:
    """Return what a structured parameter or a list holds, at any depth. Any other value stands for itself."""
    if hasattr(type(value), "__gompute_param__"):
        value = convert_param(value)
    if isinstance(value, tuple | list) or field_names(type(value)) is not None:
        return [
            leaf
            for item in (value if isinstance(value, list) else items_of(value))
            for leaf in leaves_of(item)
        ]
    return [value]
