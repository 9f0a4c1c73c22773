"""The constructors of reductions: `reduce`, and those that NumPy has names for."""

import builtins
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol, overload

import numpy as np

from gompute_py.api.specs import KernelSpec, Options, callers_scope, over_elements
from gompute_py.core.dtypes import type_of_number
from gompute_py.core.recipes import Accumulation, Fold, Statistic, UfuncFold, as_tuple
from gompute_py.ops.reduce import Reduce


def make_fold(combine: Any, identity: Any) -> Fold:
    if not callable(combine):
        raise TypeError(f"combine must be a function of two accumulators, not {combine!r}")
    return Fold(combine, identity)


def check_identity(identity: Any) -> None:
    if not as_tuple(identity) or not builtins.all(type_of_number(item) for item in as_tuple(identity)):
        raise TypeError(f"identity must be a number or a tuple of numbers, not {identity!r}")


def check_skipna(skipna: Any) -> bool:
    if not isinstance(skipna, bool | np.bool_):
        raise TypeError(f"skipna must be True or False, not {skipna!r}")
    return bool(skipna)


@overload
def reduce(
    combine: Callable[[Any, Any], Any],
    identity: Any,
    *,
    of: Callable[..., Any] | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec: ...
@overload
def reduce(
    *,
    identity: Any,
    of: Callable[..., Any] | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> Callable[[Callable[[Any, Any], Any]], KernelSpec]: ...
def reduce(
    combine: Callable[[Any, Any], Any] | None = None,
    identity: Any = None,
    *,
    of: Callable[..., Any] | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> Any:
    """Make a spec that combines all the elements into one value, with a function of your own.

    A call of the spec takes `axis`, `keepdims` and `where`, as NumPy's reductions do. `name`, `block_size`
    and `dtypes` are as for `g.map`.

    Args:
        combine: An associative and commutative function that combines two accumulators into one. If it is
            left out, `reduce` returns a decorator for it.
        identity: The result for an empty input, which is required. It is a number or a tuple of numbers, as
            each accumulator is. The accumulator's types are promoted from those of the identity, the elements
            and the result of `combine`.
        of: A function whose results are reduced. Without it, the spec reduces its one input, and can also
            decorate such a function.
    """
    check_identity(identity)
    scope = callers_scope()

    def make(combine: Callable[[Any, Any], Any]) -> KernelSpec:
        return over_elements(
            Reduce, of, Options(name, block_size, dtypes, scope), make_fold(combine, identity)
        )

    return make if combine is None else make(combine)


class _Constructor(Protocol):
    def __call__(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        skipna: bool = False,
        ddof: float = 0,
        name: str | None = None,
        block_size: int = 256,
        dtypes: Iterable[Any] | None = None,
    ) -> KernelSpec: ...


def _standard(
    title: str, ufunc: np.ufunc | None = None, takes: tuple[str, ...] = ("skipna",)
) -> _Constructor:
    """Return the constructor of a ufunc's reduction or of a statistic, which `takes` some options."""
    kind = type(title, (Reduce,), {"constructor": title})
    unwanted = {"skipna", "ddof"} - set(takes)

    def constructor(
        function: Callable[..., Any] | None = None,
        /,
        *,
        skipna: bool = False,
        ddof: float = 0,
        name: str | None = None,
        block_size: int = 256,
        dtypes: Iterable[Any] | None = None,
    ) -> KernelSpec:
        skipna = check_skipna(skipna)
        if not ((number := type_of_number(ddof)) and number.kind in "iuf" and math.isfinite(ddof)):
            raise TypeError(f"ddof must be a real number, not {ddof!r}")
        for option, value in (("skipna", skipna), ("ddof", ddof)):
            if value and option in unwanted:
                raise TypeError(f"g.{title} takes no {option}")
        recipe: Accumulation = (
            UfuncFold(ufunc, skipna) if ufunc else Statistic(title, skipna, float(ddof) or 0)
        )
        return over_elements(kind, function, Options(name, block_size, dtypes, callers_scope()), recipe)

    signature = inspect.signature(constructor)
    shown = [parameter for name, parameter in signature.parameters.items() if name not in unwanted]
    vars(constructor)["__signature__"] = signature.replace(parameters=shown)
    constructor.__name__ = constructor.__qualname__ = title
    constructor.__doc__ = (
        f"Make a spec that computes `np.{title}` of a function's results, or of its input if there is no "
        "function.\n\nThis works as a decorator, with or without options. A call of the spec takes `axis`, "
        "`keepdims` and `where`.\n"
        + f"With `skipna=True`, the spec computes `np.nan{title}`.\n" * ("skipna" in takes)
        + "The divisor is the number of elements minus `ddof`.\n" * ("ddof" in takes)
        + "`name`, `block_size` and `dtypes` are as for `g.map`."
    )
    return constructor


sum = _standard("sum", np.add)
prod = _standard("prod", np.multiply)
min = _standard("min", np.minimum)
max = _standard("max", np.maximum)
any = _standard("any", np.logical_or, ())
all = _standard("all", np.logical_and, ())
mean = _standard("mean")
var = _standard("var", takes=("skipna", "ddof"))
std = _standard("std", takes=("skipna", "ddof"))
argmin = _standard("argmin")
argmax = _standard("argmax")
