"""Calls on ndarrays of which some elements are missing. The kernel never computes one of those."""

from typing import Any

import numpy as np

from gompute_py.core.dtypes import BOOL, Array
from gompute_py.core.numbers import is_scalar
from gompute_py.core.recipes import as_tuple
from gompute_py.device.host_arrays import as_ndarray, cast_safely
from gompute_py.device.reader import as_array
from gompute_py.dispatch.binding import broadcast_shape
from gompute_py.dispatch.operation import Key, Split
from gompute_py.dispatch.reporting import noting_the_index
from gompute_py.interop.request import Request, each

_PACKED_INDEX = "counts among the elements that are left once the missing ones are taken out"


def can_leave_out(request: Request) -> bool:
    """Return whether the result of a call has a meaning when some of its elements are missing."""
    operation = request.operation
    if "where" in operation.options:
        return "where" not in operation.input_names  # Such an input hides the keyword.
    return operation.split in (Split.COMBINE, Split.CARRY)


def selected(request: Request) -> Array:
    """Return the call's own `where=` as an array."""
    mask = as_array(request.elements.get("where", True), BOOL, request.path("where"))
    cast_safely(mask.dtype, BOOL, request.path("where"))
    return mask


def _arrays(request: Request) -> dict[Key, Array]:
    """Return the inputs that are not single numbers, in their common shape."""
    declared = request.operation.input_dtypes
    arrays = {
        key: as_ndarray(value)
        if hasattr(value, "__array__")
        else as_array(value, declared.get(key), request.path(key))
        for key, value in request.elements.items()
        if isinstance(key, int) and not is_scalar(value)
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
    """A slice with too few elements may have no result, as for a minimum, so the kernel does not get it."""
    present, fewest = request.params["where"], request.operation.fewest_elements(request.params)
    kept = np.asarray(present.sum(axis=along) >= fewest if fewest > 1 else present.any(axis=along))
    empty = np.expand_dims(~kept, along) if request.options.get("keepdims") else np.asarray(~kept)
    if not (present.size and empty.any()) or present.shape != next(iter(arrays.values())).shape:
        return request.result(), np.zeros_like(empty)
    last = range(-len(along), 0)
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
    """Scan only the elements of each row that are there. Rows that have equally many share a call."""
    if present.all():
        return request.replaced(arrays).result(), ~present
    rows = np.moveaxis(present, axis, -1)
    counts, result = rows.sum(axis=-1), None
    for count in np.unique(counts):
        chosen = counts == count
        taken, shape = rows[chosen], (np.count_nonzero(chosen), count)
        packed = {key: np.moveaxis(x, axis, -1)[chosen][taken].reshape(shape) for key, x in arrays.items()}
        with noting_the_index(_PACKED_INDEX):
            found = request.replaced(packed).with_options(axis=1).result()
        if result is None:
            result = each(found, lambda totals: np.zeros(present.shape, totals.dtype))
        for full, totals in zip(as_tuple(result), as_tuple(found), strict=True):
            spread = np.zeros(taken.shape, totals.dtype)
            spread[taken] = totals.ravel()
            np.moveaxis(full, axis, -1)[chosen] = spread
    return result, ~present
