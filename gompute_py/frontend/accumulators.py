"""The steps of a reduction or a scan: an element to a total, two totals to one, and a total to the result.

A total is a flat list of strong numbers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np

from gompute_py.core.dtypes import BOOL, I64, U64, DType, ScalarType, parts_of, short_name
from gompute_py.core.recipes import Accumulation, Fold, Statistic, UfuncFold
from gompute_py.frontend import ufuncs
from gompute_py.frontend.builder import Builder, PathEnds
from gompute_py.frontend.casts import choose, convert, exact, truth
from gompute_py.frontend.objects import lift
from gompute_py.frontend.values import (
    Refusal,
    Scalar,
    Struct,
    Undefined,
    Value,
    as_element,
    describe,
    is_tuple,
    items_of,
    number_type,
    promoted,
    strong,
)
from gompute_py.ir.program import Fault, Node, Op
from gompute_py.mathlib.statistics import RULES

Total: TypeAlias = list[Scalar]
Trial: TypeAlias = Callable[
    [Callable[[Builder], Value]], Value
]  # builds a value in a builder that is dropped


def nodes_of(numbers: Sequence[Scalar]) -> list[Node]:
    return [part for number in numbers for part in number.parts]


def numbers_of(nodes: Sequence[Node], dtypes: Sequence[DType]) -> Total:
    parts = iter(nodes)
    return [Scalar(ScalarType(dtype), tuple(islice(parts, parts_of(dtype)[1]))) for dtype in dtypes]


class Accumulator(ABC):
    dtypes: tuple[DType, ...]  # of a total
    results: tuple[DType, ...]
    needs_position = False

    def __init__(self, model: Value) -> None:
        self.model = model

    @abstractmethod
    def enter(self, b: Builder, element: Value, position: Value = None) -> Total: ...

    @abstractmethod
    def combine(self, b: Builder, x: Total, y: Total) -> Total: ...

    @abstractmethod
    def finish(self, b: Builder, total: Total) -> Total:
        """Return the results of a total of one or more elements."""

    @abstractmethod
    def of_nothing(self, b: Builder) -> Total | None:
        """Return the results of no elements, or None if there are none."""

    def shaped(self, items: Sequence[Value]) -> Value:
        """Return some numbers in the form of an element: one number, or a tuple of some class."""
        return Struct(self.model.cls, tuple(items)) if is_tuple(self.model) else items[0]

    def argument(self, b: Builder, position: int) -> Total:
        """Return one of the totals that a program takes."""
        first = position * len(self.dtypes)
        return [b.leaf(Op.INPUT, first + k, dtype) for k, dtype in enumerate(self.dtypes)]

    def zeros(self, b: Builder) -> Total:
        return _zeros(b, self.dtypes)

    def finish_if(self, b: Builder, has_elements: Node, total: Total) -> Total:
        """Return the results of a total that may be of no elements."""

        def nothing() -> list[Node]:
            if (results := self.of_nothing(b)) is None:
                b.fail_if(b.negated(has_elements), Fault.NOTHING)
            return nodes_of(results or _zeros(b, self.results))

        return numbers_of(
            b.either(has_elements, lambda: nodes_of(self.finish(b, total)), nothing), self.results
        )


def _held(b: Builder, items: Sequence[Value], dtypes: Sequence[DType]) -> Total:
    return [convert(b, item, dtype) for item, dtype in zip(items, dtypes, strict=True)]


def _zeros(b: Builder, dtypes: Sequence[DType]) -> Total:
    return [b.number(np.zeros((), dtype)[()]) for dtype in dtypes]


def _element_types(element: Value, name: str) -> list[DType]:
    return [as_element(item, name)[1].dtype for item in items_of(element)]


def _result_types(recipe: UfuncFold | Statistic, elements: Sequence[DType]) -> tuple[DType, ...]:
    try:
        return tuple(map(recipe.result_type, elements))
    except TypeError:
        raise Undefined(
            f"NumPy has no such reduction of {' and '.join(map(short_name, elements))}. Subtract a date from "
            "each date, or divide each duration by a unit, as in d / np.timedelta64(1, 's')."
        ) from None


class _ByFunction(Accumulator):
    def __init__(self, b: Builder, recipe: Fold, element: Value, trial: Trial) -> None:
        super().__init__(identity := lift(b, recipe.identity))
        self._function = recipe.combine
        self._types = [as_element(item, "the identity")[1] for item in items_of(identity)]
        for k, (start, item) in enumerate(zip(items_of(identity), items_of(element), strict=False)):
            # An f64 cannot hold every such integer. Cast to one, infinity saturates to its extreme.
            if start in (math.inf, -math.inf) and (kind := number_type(item)) and kind.dtype in (I64, U64):
                self._types[k] = kind
        self._widen(element, "the mapped element")
        while self._widen(
            trial(lambda b: self._call(b, self.argument(b, 0), self.argument(b, 1))), "the result of combine"
        ):
            pass

    def _widen(self, value: Value, source: str) -> bool:
        """Promote the types to hold `value` too, and return whether they changed."""
        items, before = items_of(value), self._types
        if is_tuple(value) != is_tuple(self.model) or len(items) != len(before):
            raise Refusal(
                f"{source} is {describe(value)}, but the identity is {describe(self.model)}. Match them."
            )
        self._types = [
            promoted([kind, as_element(x, source)[1]], source) for kind, x in zip(before, items, strict=True)
        ]
        self.dtypes = self.results = tuple(kind.dtype for kind in self._types)
        return self._types != before

    def _call(self, b: Builder, *totals: Total) -> Value:
        x, y = (
            self.shaped([Scalar(kind, item.parts) for kind, item in zip(self._types, total, strict=True)])
            for total in totals
        )
        try:
            return b.call(lift(b, self._function), x, y)
        except PathEnds:
            b.reopen_failure()
            return x

    def enter(self, b: Builder, element: Value, position: Value = None) -> Total:
        return _held(b, [exact(b, item) for item in items_of(element)], self.dtypes)

    def combine(self, b: Builder, x: Total, y: Total) -> Total:
        return _held(b, items_of(self._call(b, x, y)), self.dtypes)

    def finish(self, b: Builder, total: Total) -> Total:
        return self.combine(b, self.of_nothing(b), total)

    def of_nothing(self, b: Builder) -> Total:
        return _held(b, items_of(self.model), self.dtypes)


class _ByUfunc(Accumulator):
    def __init__(self, recipe: UfuncFold, element: Value, name: str, is_scan: bool) -> None:
        super().__init__(element)
        self._recipe, elements = recipe, _element_types(element, name)
        self.results = _result_types(recipe, elements)
        self.dtypes = self.results if is_scan else tuple(map(recipe.accumulator_type, elements))

    def enter(self, b: Builder, element: Value, position: Value = None) -> Total:
        total = _held(b, [exact(b, item) for item in items_of(element)], self.dtypes)
        if not self._recipe.skipna or (identity := self._recipe.ufunc.identity) is None:
            return total
        missing = (truth(b, ufuncs.apply(b, np.isnan, item)) for item in total)
        return [choose(b, flag, identity, x, "skipna") for flag, x in zip(missing, total, strict=True)]

    def combine(self, b: Builder, x: Total, y: Total) -> Total:
        pairs = zip(x, y, strict=True)
        return _held(b, [ufuncs.apply(b, self._recipe.combiner, *pair) for pair in pairs], self.dtypes)

    def finish(self, b: Builder, total: Total) -> Total:
        if (identity := self._recipe.ufunc.identity) is not None:
            total = self.combine(b, _held(b, [identity] * len(total), self.dtypes), total)
        return _held(b, total, self.results)

    def of_nothing(self, b: Builder) -> Total | None:
        identity = self._recipe.ufunc.identity
        return None if identity is None else _held(b, [identity] * len(self.results), self.results)


class _ByStatistic(Accumulator):
    def __init__(self, b: Builder, recipe: Statistic, element: Value, name: str, trial: Trial) -> None:
        super().__init__(element)
        self._recipe, self._rules, self.needs_position = recipe, RULES[recipe.name], recipe.is_position
        elements = _element_types(element, name)
        self._working = list(map(recipe.working_type, elements))
        self.results = _result_types(recipe, elements)

        def entered(b: Builder) -> Value:
            items = [b.leaf(Op.INPUT, k, dtype) for k, dtype in enumerate([*self._working, I64])]
            return Struct(tuple, tuple(self.enter(b, Struct(tuple, tuple(items[:-1])), items[-1])))

        self.dtypes = tuple(item.type.dtype for item in trial(entered).items)

    def _each(self, total: Total) -> list[Struct]:
        """Return the part of a total that belongs to each result."""
        size = len(total) // len(self.results)
        return [Struct(tuple, tuple(total[k : k + size])) for k in range(0, len(total), size)]

    def enter(self, b: Builder, element: Value, position: Value = None) -> Total:
        items = _held(b, [exact(b, item) for item in items_of(element)], self._working)
        return [
            x for item in items for x in b.call(self._rules.enter, item, position, self._recipe.skipna).items
        ]

    def combine(self, b: Builder, x: Total, y: Total) -> Total:
        pairs = zip(self._each(x), self._each(y), strict=True)
        items = [z for pair in pairs for z in b.call(self._rules.combine, *pair, self._recipe.skipna).items]
        return _held(b, items, self.dtypes)

    def finish(self, b: Builder, total: Total) -> Total:
        options = self._recipe.skipna, self._recipe.ddof
        results = _held(
            b, [b.call(self._rules.finish, each, *options) for each in self._each(total)], self.results
        )
        for result in results if self.needs_position and self._recipe.skipna else ():
            b.fail_if(b.op(Op.LT, result.node, 0), Fault.NOTHING)
        return results

    def of_nothing(self, b: Builder) -> Total | None:
        return None if self.needs_position else _held(b, [math.nan] * len(self.results), self.results)


class Masked(Accumulator):
    """Another accumulator for elements that may be left out. A total ends with whether it has any."""

    def __init__(self, inner: Accumulator) -> None:
        super().__init__(inner.model)
        self._inner = inner
        self.dtypes, self.results = (*inner.dtypes, BOOL), inner.results
        self.needs_position = inner.needs_position

    def enter(self, b: Builder, element: Value, position: Value = None) -> Total:
        return [*self._inner.enter(b, element, position), strong(b.constant(True, BOOL))]

    def enter_if(self, b: Builder, mask: Node, element: Callable[[], Value], position: Value) -> Total:
        """Return an element's total. The element is not computed unless it is in the mask."""
        sides = (lambda: nodes_of(self.enter(b, element(), position)), lambda: nodes_of(self.zeros(b)))
        return numbers_of(b.either(mask, *sides), self.dtypes)

    def combine(self, b: Builder, x: Total, y: Total) -> Total:
        has_x, has_y = x[-1].node, y[-1].node
        parts = b.either(
            b.op(Op.AND, has_x, has_y),
            lambda: nodes_of(self._inner.combine(b, x[:-1], y[:-1])),
            lambda: [b.select(has_x, *pair) for pair in zip(nodes_of(x[:-1]), nodes_of(y[:-1]), strict=True)],
        )
        return numbers_of([*parts, b.op(Op.OR, has_x, has_y)], self.dtypes)

    def finish(self, b: Builder, total: Total) -> Total:
        return self._inner.finish_if(b, total[-1].node, total[:-1])

    def of_nothing(self, b: Builder) -> Total | None:
        return self._inner.of_nothing(b)


def make_accumulator(
    b: Builder, recipe: Accumulation, element: Value, name: str, trial: Trial, is_scan: bool = False
) -> Accumulator:
    """Return the accumulator for elements of the same form and types as one that `b` has built."""
    if isinstance(recipe, Fold):
        return _ByFunction(b, recipe, element, trial)
    if isinstance(recipe, UfuncFold):
        return _ByUfunc(recipe, element, name, is_scan)
    return _ByStatistic(b, recipe, element, name, trial)
