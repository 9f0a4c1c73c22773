"""A call as one step of a framework's graph, with the rules that torch and JAX share.

The rules give a step's result types, its form under `vmap`, and its derivatives, which are steps themselves.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gompute_py.api.specs import KernelSpec
from gompute_py.core.derived import DIVISOR, Derivation, Rule
from gompute_py.core.dtypes import DType, dtype_kind
from gompute_py.device.reader import Reader
from gompute_py.dispatch.operation import Key
from gompute_py.interop.autodiff.framework import Framework, Shape
from gompute_py.ops.derived import Derivable, derivable_of

_T = TypeVar("_T")
SCALARS = frozenset({bool, int, float, complex, str, NoneType})
SYMBOLS: dict[type, type] = {}  # The class of each of torch's symbols, with that of the number it stands for.
_MAX_REMEMBERED = 64


def remembered(memory: dict[Any, Any], key: Hashable, work_out: Callable[[], _T]) -> _T:
    """Return what was worked out for an equal key. A key that holds one of torch's symbols has no hash."""
    try:
        found: _T = memory[key]
    except TypeError:
        return work_out()
    except KeyError:
        pass
    else:
        return found
    if len(memory) >= _MAX_REMEMBERED:
        memory.clear()
    memory[key] = found = work_out()
    return found


class Results(NamedTuple):
    dtypes: Any  # one dtype, or a tuple of them of the result's class
    can_fail: bool  # whether the kernel may have an exception or a warning to report

    def arrange(self, arrays: Sequence[Any]) -> Any:
        """Return the arrays as the call gives them: alone, or in a tuple."""
        return tuple.__new__(type(self.dtypes), arrays) if isinstance(self.dtypes, tuple) else arrays[0]


class Geometry(NamedTuple):
    shape: Shape  # of the elements
    along: tuple[int, ...]  # the axes that are reduced
    result: Shape
    kept: Shape  # of the result under `keepdims`
    length: Any  # how many elements each result combines


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A call without the framework's arrays. `keys` says where each of those goes."""

    spec: KernelSpec
    fixed: dict[Any, Any]  # every argument by position or by name, with None for each of the `keys`
    keys: tuple[Key, ...]
    # A step that gives tangents is linear in its last arrays, which are the tangents of another step's.
    tangent_of: "tuple[Step, tuple[int, ...]] | None" = None
    tangent_types: tuple[DType, ...] = ()  # the dtypes that the framework wants its results to have
    weak: frozenset[int] = frozenset()  # the arrays that are 0-d, and stand for Python numbers
    memory: dict[Any, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return self.spec.__name__

    @cached_property
    def operation(self) -> Derivable:
        return derivable_of(self.spec)

    @cached_property
    def input_count(self) -> int:
        return sum(type(key) is int for key in self.fixed)

    @cached_property
    def reduces(self) -> bool:
        return "axis" in self.operation.options

    @property
    def skips_elements(self) -> bool:
        """Whether a call with `out=` leaves some of it as it was. Its results there must be zeros."""
        return "where" in self.fixed and not self.reduces

    @cached_property
    def _keywords(self) -> dict[str, Any] | None:
        """The call's keywords, if the arrays are exactly its inputs, as they mostly are."""
        is_simple = self.keys == tuple(range(self.input_count))
        return {key: x for key, x in self.fixed.items() if type(key) is str} if is_simple else None

    def arguments(self, arrays: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the inputs and the parameters of the call on these arrays."""
        if self._keywords is not None:
            return tuple(arrays), self._keywords
        values = self.fixed.copy()
        values.update(zip(self.keys, arrays, strict=True))
        return tuple(map(values.pop, range(self.input_count))), values

    def with_numbers(self, arrays: Sequence[Any]) -> list[Any]:
        """Return arrays that have data, with a Python number for each one that is weak."""
        return [array.item() if k in self.weak else array for k, array in enumerate(arrays)]

    # Results.

    def results(self, xp: Framework, arrays: Sequence[Any]) -> Results:
        """Return what a call gives. This compiles the kernel if need be, and so raises for a bad call."""

        def work_out() -> Results:
            fixed = {key: SYMBOLS[type(x)](1) if type(x) in SYMBOLS else x for key, x in self.fixed.items()}
            samples = [np.zeros((1,) * array.ndim, xp.dtype_of(array)) for array in arrays]
            inputs, params = replace(self, fixed=fixed).arguments(self.with_numbers(samples))
            operation = self.operation
            signature = replace(operation.bind(Reader(), inputs, None, params).signature, form="")
            can_fail = any(entry.interface.can_fail for entry in operation.entries(signature))
            return Results(operation.delivered_dtypes(signature, False, params), can_fail)

        memory, key = self._types
        return remembered(memory, (key, *[array.dtype for array in arrays]), work_out)

    @cached_property
    def _types(self) -> tuple[dict[Any, Any], Any]:
        """Where its results are remembered. Steps that differ only in a float's value share them."""
        if not SCALARS.issuperset(map(type, self.fixed.values())):
            return self.memory, "results"
        kinds: Any = ((key, type(x), type(x) is float or x) for key, x in self.fixed.items())
        return self.operation.memory, (self.keys, self.weak, *kinds)

    def geometry(self, xp: Framework, shapes: Sequence[Shape]) -> Geometry:
        """Return the shapes of a call, given those of its arrays."""

        def work_out() -> Geometry:
            own = dict(zip(self.keys, shapes, strict=True))
            given = {
                key: own[key] if key in own else () if type(x) in SYMBOLS else np.shape(x)
                for key, x in self.fixed.items()
                if type(key) is int or key == "where"
            }
            try:
                shape = xp.broadcast_shapes(*given.values())
            except ValueError:
                shown = ", ".join(str(tuple(each)) for each in given.values())
                raise ValueError(f"{self}: the shapes do not broadcast: {shown}") from None
            axes = self.operation.find_axes({key: len(each) for key, each in given.items()}, self.fixed)
            result = tuple(shape[k] if isinstance(k, int) else 1 for k in axes.results[0])
            kept = tuple(1 if k in axes.along else extent for k, extent in enumerate(shape))
            return Geometry(shape, axes.along, result, kept, math.prod(shape[k] for k in axes.along))

        return remembered(self.memory, tuple(shapes), work_out)

    # Batches.

    def batched(self, xp: Framework, arrays: Sequence[Any], has_batch: Sequence[bool]) -> Sequence[Any]:
        """Return the results for arrays of which some have a batch as their first axis, as results do."""
        self._refuse_tables(
            [k for k, is_batch in enumerate(has_batch) if is_batch], "cannot have a batch axis"
        )
        shapes = [array.shape[is_batch:] for array, is_batch in zip(arrays, has_batch, strict=True)]
        geometry, size = self.geometry(xp, shapes), arrays[has_batch.index(True)].shape[0]
        # The axes of a reduction are those of its own inputs, so a mask or a tangent may not add one alone.
        first_needs_batch = (
            self.reduces and bool("where" in self.keys or self.tangent_of) and 0 not in self.weak
        )
        arrays = list(arrays)
        for k, shape in enumerate(shapes):
            padded = (size, *[1] * (len(geometry.shape) - len(shape)), *shape)
            if has_batch[k]:
                arrays[k] = arrays[k].reshape(padded)
            elif k == 0 and first_needs_batch:
                arrays[k] = xp.broadcast_to(arrays[k], padded)
        weak = frozenset(k for k in self.weak if not has_batch[k])
        along = {"axis": tuple(k + 1 for k in geometry.along)} if self.reduces else {}
        return xp.apply(self._with(along, weak), arrays)

    def _with(self, options: dict[str, Any], weak: frozenset[int]) -> "Step":
        if not options and weak == self.weak:
            return self
        source = self.tangent_of and (self.tangent_of[0]._with(options, weak), self.tangent_of[1])  # noqa: SLF001
        return replace(self, fixed=self.fixed | options, weak=weak, tangent_of=source)

    def _refuse_tables(self, chosen: Sequence[int], fault: str) -> None:
        for k in chosen:
            if (key := self.keys[k]) in self.operation.declaration.params:
                raise TypeError(f"{self}: the table {key} {fault}. Make it an input, which broadcasts")

    # Derivatives. Each takes the positions of the `moved` arrays, whose derivatives are wanted.

    def check_derivative(self, moved: Sequence[int], has_complex: bool, fix: str) -> None:
        """Raise TypeError if the results have no derivative. One of them or a moved array may be complex."""
        if not self.operation.is_differentiable:
            raise no_derivative(self.spec, fix)
        self._refuse_tables(moved, "cannot have a gradient")
        if has_complex:
            raise TypeError(f"{self} has no derivative for complex numbers. Pass and return their two parts")

    def _derived(self, rule: Rule, targets: tuple[Any, ...], weights: int, divisor: Any = 1) -> "Step":
        """Return the step of a derivative, whose weights follow this step's arrays."""

        def work_out() -> Step:
            dropped = {"axis", "keepdims"} & set(self.operation.options) if rule is Rule.PULLBACK else ()
            count, fixed = self.input_count, {key: x for key, x in self.fixed.items() if key not in dropped}
            added = range(count, count + weights)
            spec = self.operation.derive(Derivation(rule, targets), count, weights)
            if DIVISOR in derivable_of(spec).declaration.params:
                fixed.setdefault(DIVISOR, divisor)
            return Step(spec, fixed | dict.fromkeys(added), (*self.keys, *added), weak=self.weak)

        return remembered(self.memory, (rule, targets, weights, divisor), work_out)

    def push(
        self,
        xp: Framework,
        arrays: Sequence[Any],
        moved: tuple[int, ...],
        tangents: Sequence[Any],
        dtypes: tuple[DType, ...] = (),
    ) -> Sequence[Any]:
        """Return the tangent of each result, given those of the moved arrays."""
        step = self._derived(Rule.PUSHFORWARD, tuple(self.keys[k] for k in moved), len(moved))
        return xp.apply(replace(step, tangent_of=(self, moved), tangent_types=dtypes), [*arrays, *tangents])

    def pull(
        self, xp: Framework, arrays: Sequence[Any], moved: tuple[int, ...], gradients: Sequence[Any]
    ) -> list[Any]:
        """Return the gradient of each element of each moved array, given the gradient of each result.

        A gradient that is zero may be 0-d.
        """
        divisor = 1  # A mean's kernel divides its weights by this.
        if self.reduces:
            geometry = self.geometry(xp, [array.shape for array in arrays])
            gradients = [each.reshape(geometry.kept) if each.ndim else each for each in gradients]
            mask = arrays[self.keys.index("where")] if "where" in self.keys else self.fixed.get("where")
            if mask is None or mask is True:
                divisor = geometry.length
            elif self.operation.averages:
                counts = xp.summed(xp.broadcast_to(mask, geometry.shape), geometry.along)
                gradients = [xp.divide(each, counts + (counts == 0)) for each in gradients]
        wanted: tuple[Any, ...] = tuple([self.keys[k] for k in moved])
        targets = self.operation.bundled_targets(wanted)
        if targets != wanted and not self._are_floats(xp, arrays, targets):
            targets = wanted
        results = xp.apply(
            self._derived(Rule.PULLBACK, targets, len(gradients), divisor), [*arrays, *gradients]
        )
        return [results[targets.index(key)] for key in wanted]

    def _are_floats(self, xp: Framework, arrays: Sequence[Any], inputs: Sequence[int]) -> bool:
        own = {key: xp.dtype_of(array) for key, array in zip(self.keys, arrays, strict=True)}
        return all(dtype_kind(own[k]) == "f" if k in own else type(self.fixed[k]) is float for k in inputs)


def no_derivative(spec: KernelSpec, fix: str) -> TypeError:
    return TypeError(
        f"{spec!r} has no derivative. Only a map of elements has one, and a sum or a mean without skipna. "
        + fix
    )
