"""The options of a call that reduces along axes, which reductions and folds share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gompute_py.device.views import View
from gompute_py.dispatch.binding import Arguments, broadcast_shape, broadcasts_to
from gompute_py.dispatch.operation import Axes, Kept, Key
from gompute_py.ops import axes
from gompute_py.plan.values import Int


class Reducing(NamedTuple):
    """A call's arguments, and what its options make of them."""

    arguments: Arguments
    shape: tuple[Int, ...]
    mask: list[View]  # It is empty if the call has none.
    reduced: tuple[int, ...]  # in rising order
    keepdims: bool

    @property
    def outer(self) -> tuple[Int, ...]:
        return tuple(extent for k, extent in enumerate(self.shape) if k not in self.reduced)

    @property
    def result_shape(self) -> tuple[Int, ...]:
        kept = self.reduced if self.keepdims else ()
        return axes.with_axes(self.outer, kept, [1] * len(kept))

    @property
    def length(self) -> Int:
        """How many elements each result combines."""
        return math.prod(self.shape[k] for k in self.reduced)

    def squeezed(self, result: View) -> View:
        return axes.without_axes(result, self.reduced) if self.keepdims else result


def _read_axes(name: str, ndim: int, options: Mapping[str, Any]) -> tuple[tuple[int, ...], bool]:
    """Return the axes to reduce, in rising order, and whether to keep them."""
    reduced: Sequence[int] = range(ndim)
    if axes.is_given(options, "axis"):
        reduced = sorted(axes.read_axes(name, options["axis"], ndim))
    return tuple(reduced), axes.read_flag(name, options, "keepdims")


def read_reducing(name: str, arguments: Arguments, options: Mapping[str, Any]) -> Reducing:
    shape, mask = broadcast_shape(arguments.arrays, [], name), arguments.mask
    if mask and (mask.ndim > len(shape) or not broadcasts_to(mask.shape, shape)):
        raise ValueError(f"{name}: where has shape {mask.shape}, which does not broadcast to {shape}")
    return Reducing(arguments, shape, [mask] if mask else [], *_read_axes(name, len(shape), options))


def find_reduced_axes(name: str, ranks: Mapping[Key, int], options: Mapping[str, Any]) -> Axes:
    found, ndim = Axes.broadcasting(ranks), max(ranks.values(), default=0)
    reduced, keepdims = _read_axes(name, ndim, options)
    result = (Kept(k) if k in reduced else k for k in range(ndim) if keepdims or k not in reduced)
    return found._replace(results=[tuple(result)], along=reduced)
