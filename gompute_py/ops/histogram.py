"""`histogram`: how many values fall in each of some bins of equal width."""

import math
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

import numpy as np

from gompute_py.api.specs import KernelSpec, Options, callers_scope, over_elements
from gompute_py.core.dtypes import I64, type_of_number
from gompute_py.core.recipes import Count
from gompute_py.ops.bincount import Bincount, check_bins
from gompute_py.ops.reference import Reference, deliver


class Histogram(Bincount):
    constructor = "histogram"

    def describe(self) -> tuple[str, list[Parameter]]:
        summary = f"Counts its input in {self.recipe.bins} bins over the range {self.recipe.range}."
        return summary, super().describe()[1]

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        values = np.asarray(Reference(self, inputs, params).arrays(typed=False))
        values = values.view(np.uint8) if values.dtype.kind == "b" else values
        return deliver(
            np.histogram(values, self.recipe.bins, self.recipe.range)[0].astype(I64), out, self.name
        )


def histogram(
    function: Callable[..., Any] | None = None,
    /,
    *,
    bins: int,
    range: tuple[float, float],
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec:
    """Make a spec that computes the counts of `np.histogram`, as an i64 array.

    This works as a decorator. `name`, `block_size` and `dtypes` are as for `g.map`.

    Args:
        function: A function whose results are counted. Without it, the spec counts its one input.
        bins: The number of bins, which all have the same width.
        range: The finite limits of the bins, as `(low, high)`. A value outside them, or a NaN, is not
            counted.
    """
    limits = tuple(range) if isinstance(range, tuple | list | np.ndarray) else ()
    if len(limits) != 2 or not all((kind := type_of_number(x)) and kind.kind in "iuf" for x in limits):
        raise TypeError(f"range must be two real numbers, as in range=(0, 1), not {range!r}")
    if not (all(map(math.isfinite, limits)) and limits[0] <= limits[1]):
        raise ValueError(f"range must be finite, with the lower end first, and is {range!r}")
    options = Options(name, block_size, dtypes, callers_scope())
    return over_elements(Histogram, function, options, Count(check_bins(bins), True, (limits[0], limits[1])))
