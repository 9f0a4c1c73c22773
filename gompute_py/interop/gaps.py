"""Calls on ndarrays of which some elements are missing. The kernel never computes one of those."""

from typing import Any

import numpy as np

from gompute_py.core.dtypes import BOOL, Array, type_of_number
from gompute_py.core.numbers import is_python_time
from gompute_py.device.host_arrays import cast_safely
from gompute_py.device.reader import as_array
from gompute_py.dispatch.binding import broadcast_shape
from gompute_py.dispatch.operation import Key, Split
from gompute_py.dispatch.reporting import noting_the_index
from gompute_py.interop.request import Request, each

_PACKED_INDEX = "counts among the elements that are left once the missing ones are taken out"


def can_leave_out(request: Request) -> bool:
    """Return whether the result of a call has a meaning when some of its elements are missing."""
    operation = request.operation
    return "where" in operation.options or operation.split in (Split.COMBINE, Split.CARRY)


def selected(request: Request) -> Array:
    """Return the call's own `where=` as an array."""
    mask = as_array(request.elements.get("where", True), BOOL, request.path("where"))
    cast_safely(mask.dtype, BOOL, request.path("where"))
    return mask


def _arrays(request: Request) -> dict[Key, Array]:
    """Return the inputs that are not single numbers, in their common shape."""
    declared = request.operation.input_dtypes
    arrays = {
        key: np.asarray(value)
        if hasattr(value, "__array__")
        else as_array(value, declared.get(key), request.path(key))
        for key, value in request.elements.items()
        if isinstance(key, int) and not (type_of_number(value) or is_python_time(value))
    }
    shape = broadcast_shape({request.name_of(key): array for key, array in arrays.items()}, [], request.name)
    return {key: np.broadcast_to(array, shape) for key, array in arrays.items()}


def with_gaps(request: Request, present: Array) -> Request:
    """Return the request with a `where=` that also leaves out each element which is not present."""
    if "where" in request.elements:
        own = selected(request)
        broadcast_shape({"where": own, "the inputs": present}, [], request.name)
        present = present & own
    return request.with_options(where=present)


def combine_present(request: Request, present: Array) -> tuple[Any, Array]:
    """Return the result of a call that is no map, and where that result is missing."""
    arrays = _arrays(request)
    present = np.broadcast_to(present, next(iter(arrays.values())).shape)
    axes = request.operation.find_axes(dict.fromkeys(arrays, present.ndim), request.params)
    if request.operation.split is Split.CARRY:
        if axes.flattens or not present.ndim:
            return _scan(request, {key: x.ravel() for key, x in arrays.items()}, present.ravel(), 0)
        return _scan(request, arrays, present, axes.along[0])
    if "where" in request.operation.options:
        return _reduce(with_gaps(request, present), arrays, axes.along)
    with noting_the_index(_PACKED_INDEX):
        return request.replaced({key: x[present] for key, x in arrays.items()}).result(), np.array(False)


def _reduce(request: Request, arrays: dict[Key, Array], along: tuple[int, ...]) -> tuple[Any, Array]:
    """A slice with no element may have no result at all, as for a minimum, so the kernel does not get it."""
    present = request.params["where"]
    empty = ~present.any(axis=along, keepdims=bool(request.options.get("keepdims")))
    if not (present.size and empty.any()) or present.shape != next(iter(arrays.values())).shape:
        return request.result(), np.zeros_like(empty)
    last, kept = range(-len(along), 0), present.any(axis=along)
    slices = {key: np.moveaxis(x, along, last)[kept] for key, x in (arrays | {"where": present}).items()}
    options: dict[str, Any] = {"axis": tuple(last), "keepdims": None}
    with noting_the_index("counts only the slices that have an element, and has their axes last"):
        found = request.replaced(slices).with_options(**options).result()

    def spread(values: Array) -> Array:
        full = np.zeros(kept.shape, values.dtype)
        full[kept] = values
        return full.reshape(empty.shape)

    return each(found, spread), empty


def _scan(request: Request, arrays: dict[Key, Array], present: Array, axis: int) -> tuple[Any, Array]:
    """Move each row's elements to its front, scan those, and move the totals back."""
    if present.all():
        return request.replaced(arrays).result(), ~present
    present = np.moveaxis(present, axis, -1)
    kept = present.any(axis=-1)
    rows = present[kept]
    order = np.argsort(~rows, axis=-1, kind="stable")[:, : rows.sum(axis=-1).max(initial=0)]
    # A row that has fewer elements than the others ends in copies of its first.
    order = np.where(np.take_along_axis(rows, order, -1), order, order[:, :1])
    packed = {key: np.take_along_axis(np.moveaxis(x, axis, -1)[kept], order, -1) for key, x in arrays.items()}
    with noting_the_index(_PACKED_INDEX):
        found = request.replaced(packed).with_options(axis=1).result()

    def spread(totals: Array) -> Array:
        full = np.zeros(present.shape, totals.dtype)
        full[present] = totals[np.arange(order.shape[1]) < rows.sum(axis=-1, keepdims=True)]
        return np.moveaxis(full, -1, axis)

    return each(found, spread), np.moveaxis(~present, -1, axis)
