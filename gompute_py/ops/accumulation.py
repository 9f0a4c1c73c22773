"""What reductions and scans share: the merging of chunks' totals, and their accumulators in plain Python.

`frontend.accumulators` has the kernel's accumulators.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import Array, DType
from gompute_py.core.recipes import Accumulation, Fold, Statistic, as_tuple
from gompute_py.device.views import View
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.dispatcher import Mode
from gompute_py.dispatch.operation import Operation
from gompute_py.dispatch.reporting import Reporter
from gompute_py.dispatch.runner import Runner
from gompute_py.ir.program import Fault
from gompute_py.ops.reference import cast
from gompute_py.plan.trace import Trace

Total: TypeAlias = tuple[Any, ...]
# A chunk's part has an array for each item of a total. Successive totals lie along the last axis.
Part: TypeAlias = Sequence[Array]

_TOTALS = Mode("plan_totals", allocates=True)


def join_parts(parts: Sequence[Part]) -> tuple[Array, ...]:
    return tuple(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))


def run_on_totals(
    operation: Operation, runner: Runner, signature: Signature, totals: Part, finish: bool
) -> Any:
    """Return what an operation's rule `plan_totals` gives. Totals have no elements to name in an error."""
    dispatcher = runner.dispatcher_for_host(signature)
    report = Reporter(operation, dispatcher.load(signature).notices)
    settings = {"signature": signature, "finish": finish}
    return dispatcher.call(Trace(), _TOTALS, tuple(totals), None, settings, None, report)


def read_totals(call: Call, totals: Part) -> list[View]:
    return [call.array(array, None, f"{call.name}: a total") for array in totals]


def shaped(recipe: Accumulation, items: Sequence[Any], is_tuple: bool) -> Any:
    """Return the only item, or a tuple of the identity's class."""
    if not is_tuple:
        return items[0]
    return tuple.__new__(type(recipe.identity) if isinstance(recipe, Fold) else tuple, items)


def _held(items: Sequence[Any], dtypes: Sequence[DType]) -> Total:
    return tuple(cast(item, dtype) for item, dtype in zip(items, dtypes, strict=True))


def of_nothing(name: str, recipe: Accumulation, dtypes: Sequence[DType]) -> Total:
    """Return the results of no elements, or raise ValueError if there are none."""
    if isinstance(recipe, Fold):
        items = as_tuple(recipe.identity)
    elif isinstance(recipe, Statistic):
        items = (None if recipe.is_position else math.nan,) * len(dtypes)
    else:
        items = (recipe.ufunc.identity,) * len(dtypes)
    if items[0] is None:
        raise ValueError(f"{name}: an empty array has no least or greatest element")
    with np.errstate(all="ignore"):
        return _held(items, dtypes)


class Accumulator:
    """`totals` and `results` are the kernel's dtypes. The methods need NumPy's warnings to be off."""

    def __init__(
        self,
        name: str,
        recipe: Accumulation,
        totals: Sequence[DType],
        results: Sequence[DType],
        is_tuple: bool,
    ) -> None:
        self._name, self._recipe, self._is_tuple = name, recipe, is_tuple
        self._totals, self._results = totals, results
        if isinstance(recipe, Statistic):
            from gompute_py.mathlib.statistics import RULES  # Only a reference needs the math library.

            self._rules, self._size = RULES[recipe.name], len(totals) // len(results)

    def _each(self, total: Sequence[Any]) -> list[Total]:
        """Return the part of a statistic's total that belongs to each result."""
        return [tuple(total[k : k + self._size]) for k in range(0, len(total), self._size)]

    def enter(self, element: Any, position: int) -> Total:
        recipe, items = self._recipe, as_tuple(element)
        if isinstance(recipe, Statistic):
            working = [each[0 if recipe.is_position else 1] for each in self._each(self._totals)]
            entered = (self._rules.enter(x, np.int64(position), recipe.skipna) for x in _held(items, working))
            return tuple(chain.from_iterable(entered))
        if not isinstance(recipe, Fold) and recipe.skipna and recipe.ufunc.identity is not None:
            items = tuple(recipe.ufunc.identity if item != item else item for item in items)
        return _held(items, self._totals)

    def combine(self, a: Total, b: Total) -> Total:
        recipe = self._recipe
        if isinstance(recipe, Fold):
            items = as_tuple(recipe.combine(*(shaped(recipe, total, self._is_tuple) for total in (a, b))))
        elif isinstance(recipe, Statistic):
            pairs = zip(self._each(a), self._each(b), strict=True)
            items = tuple(chain.from_iterable(self._rules.combine(*pair, recipe.skipna) for pair in pairs))
        else:
            items = tuple(map(recipe.combiner, a, b))
        return _held(items, self._totals)

    def finish(self, total: Total | None) -> Total:
        """Return the results of a total, or with None, those of no elements."""
        recipe = self._recipe
        if total is None:
            return of_nothing(self._name, recipe, self._results)
        if isinstance(recipe, Statistic):
            total = tuple(self._rules.finish(each, recipe.skipna, recipe.ddof) for each in self._each(total))
            if recipe.is_position and min(total) < 0:
                raise Fault.NOTHING.exception(self._name)
        elif isinstance(recipe, Fold) or recipe.ufunc.identity is not None:
            total = self.combine(of_nothing(self._name, recipe, self._totals), total)
        return _held(total, self._results)
