"""NumPy's masked arrays. A map's result is masked where any input is, and a reduction skips such elements."""

import itertools
from functools import reduce
from typing import Any

import numpy as np

from gompute_py.core.dtypes import Array
from gompute_py.core.recipes import as_tuple
from gompute_py.device.metadata import refuse_metadata
from gompute_py.dispatch.binding import broadcast_shape
from gompute_py.interop import gaps
from gompute_py.interop.request import Request, each
from gompute_py.ops.reference import deliver


def call(request: Request) -> Any:
    """Return the result of a call, or NotImplemented if it has no place for a mask and so must refuse one."""
    if not gaps.can_leave_out(request):
        return NotImplemented
    given = {key: value for key, value in request.of("ma", request.elements).items() if key != "where"}
    out = request.out
    if out is None and request.method == "run" and request.is_elementwise:
        if not (given and len(request.inputs) == 1):
            return NotImplemented
        out = request.inputs[0]
    outputs = () if out is None else as_tuple(out)
    is_masked = [isinstance(output, np.ma.MaskedArray) for output in outputs]
    if not (given or any(is_masked)):
        return NotImplemented
    is_plain = not (request.is_elementwise or "axis" in request.operation.options)  # as bins are
    if not (all(is_masked) or is_plain):
        raise TypeError(
            f"{request.path(next(iter(given), 'out'))} is a masked array, and an array in out has no place "
            "for a mask. Pass masked arrays as out, or the inputs as .filled(value)"
        )
    request = request.replaced({key: _data_of(value, request.path(key)) for key, value in given.items()})
    request = request.without_overrides(request.elements)
    masks = {request.name_of(key): _mask_of(value) for key, value in given.items()}
    broadcast_shape(masks, [], request.name)
    missing = reduce(np.logical_or, masks.values(), np.array(False))
    if request.is_elementwise and out is not None:
        return _map_into(request, missing, out)
    if request.is_elementwise:
        request = gaps.with_gaps(request, ~missing) if missing.any() else request
        result, missing = request.result(), ~gaps.selected(request)
    elif given:
        result, missing = gaps.combine_present(request._replace(out=None), ~missing)
    else:
        result = request._replace(out=None).result()
    if out is not None:
        deliver(result, _data_in(out, request), request.name)
        for output in itertools.compress(outputs, is_masked):
            _set_mask(output, missing)
        return out
    if is_plain:
        return result
    return each(result, lambda values: _masked(values, missing, next(iter(given.values())), request))


def _data_of(array: Any, path: str) -> Array:
    refuse_metadata(data := array.data, path)  # It may be an array with a unit.
    return np.asarray(data)


def _data_in(out: Any, request: Request) -> Any:
    return each(out, lambda x: _data_of(x, request.path("out")) if isinstance(x, np.ma.MaskedArray) else x)


def _set_mask(output: Any, mask: Array) -> None:
    """A slice's mask belongs to the array that it is cut from. `-a` only borrows the mask of `a`."""
    if (old := np.ma.getmask(output)) is not np.ma.nomask and old.base is None:
        output._mask = old.copy()  # noqa: SLF001 (`unshare_mask` does not know of that loan)
    output.mask = mask


def _mask_of(array: Any) -> Array:
    """Return which elements are masked. A record is masked if any of its fields is."""
    mask = np.ma.getmaskarray(array)
    if mask.dtype.names is None:
        return mask
    flags = np.ascontiguousarray(mask).reshape(-1).view(bool)
    return np.asarray(flags.reshape(*mask.shape, mask.dtype.itemsize).any(axis=-1))


def _masked(values: Any, missing: Array, model: Any, request: Request) -> Any:
    """Return a masked array, with the model's fill value if it can hold that. A reduction gives a scalar."""
    if not (np.ndim(values) or request.is_elementwise):
        return np.ma.masked if missing else values[()]
    is_alike = model.dtype == values.dtype and model is not np.ma.masked
    mask = np.broadcast_to(missing, values.shape).copy()
    # NumPy's default for bf16 is the bytes that it gives to raw memory, and it refuses to take those back.
    fill = model.fill_value if is_alike and not isinstance(model.fill_value, bytes) else None
    return np.ma.MaskedArray(values, mask, fill_value=fill)


def _map_into(request: Request, missing: Array, out: Any) -> Any:
    """Fill masked outputs. An element that the call's `where=` leaves out keeps its value and its mask."""
    chosen, outputs = gaps.selected(request).copy(), as_tuple(out)
    for output in outputs:
        if output.hardmask:
            broadcast_shape({"the inputs": missing}, [output], request.name)
            missing = missing | np.ma.getmaskarray(output)
    request = gaps.with_gaps(request, ~missing) if missing.any() else request
    result = request._replace(out=_data_in(out, request)).result()
    for output in outputs:
        _set_mask(output, np.where(chosen, missing, np.ma.getmaskarray(output)))
    return result if result is None else out
