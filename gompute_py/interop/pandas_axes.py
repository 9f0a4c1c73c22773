"""Calls along the axes of pandas objects. A result keeps the labels of each axis that survives."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from gompute_py.core.dtypes import (
    BOOL,
)
from gompute_py.device.host_arrays import cast_safely
from gompute_py.dispatch.operation import Axes, Axis, Core, Key
from gompute_py.interop.gaps import with_gaps
from gompute_py.interop.pandas_values import (
    align,
    has_same_labels,
    numbers_and_gaps,
    unwrapped,
)
from gompute_py.interop.request import Request, each_numbered

_AXES = {"index": 0, "rows": 0, "columns": -1}


def with_numbered_axes(request: Request, labelled: Mapping[Key, Any]) -> Request:
    """Return the request with a number for any axis that it gives by pandas' name."""
    if not (request.params and labelled) or (axis := request.options.get("axis")) is None:
        return request
    ndim = max(value.ndim for value in labelled.values())
    for key, value in request.elements.items():
        if len(np.shape(value)) > ndim and not request.operation.cores:
            raise ValueError(f"{request.path(key)} has more axes than the labels. Pass those as .to_numpy()")

    def numbered(axis: Any) -> Any:
        if isinstance(axis, str) and (axis not in _AXES or (axis == "columns" and ndim == 1)):
            names = "'index' or 'columns'" if ndim > 1 else "'index'"
            raise ValueError(f"{request.name}: no axis is named {axis!r}. Pass {names}")
        return _AXES[axis] if isinstance(axis, str) else axis

    return request.with_options(
        axis=tuple(map(numbered, axis)) if isinstance(axis, tuple) else numbered(axis)
    )


def along_axes(request: Request, given: dict[Key, Any], labelled: Mapping[Key, Any]) -> Any:
    """Return the result of a call that is no map, with the labels of each axis that survives."""
    request = _without_gaps(request, given)
    if not (request.keeps_labels and labelled):
        return request.result()
    axes = _find_axes(request)
    if axes.flattens:
        raise ValueError(f"{request.name} runs along one axis, and a frame has two. Pass axis=0 or axis=1")
    labels: dict[Axis, Any] = {}
    for key in sorted(labelled, key=lambda key: -labelled[key].ndim):
        labels = dict(zip(axes.inputs.get(key, ()), labelled[key].axes, strict=False)) | labels
    inputs = [value for key, value in labelled.items() if key != "where"]
    names = {value.name if value.ndim == 1 else None for value in inputs}

    def with_labels(k: int, values: Any) -> Any:
        own = [labels.get(axis) for axis in axes.of_result(k)]
        if all(index is None for index in own):
            return values
        if len(own) > 2 or any(i is not None and len(i) != n for i, n in zip(own, values.shape, strict=True)):
            raise ValueError(
                f"{request.name}: a result has shape {values.shape}, which does not fit the inputs' labels. "
                "Pass them as .to_numpy()"
            )
        if len(own) == 2:
            result = pd.DataFrame(values, *own, copy=False)
        else:
            result = pd.Series(
                values, own[0], name=next(iter(names)) if len(names) == 1 else None, copy=False
            )
        if len(inputs) == 1:
            result.attrs = inputs[0].attrs
        return result

    return each_numbered(request.result(), with_labels)


def _find_axes(request: Request) -> Axes:
    ranks = {key: len(np.shape(value)) for key, value in request.elements.items()}
    return request.operation.find_axes(ranks, request.params)


def _without_gaps(request: Request, given: dict[Key, Any]) -> Request:
    """Return the request with ndarrays. A call that leaves elements out also leaves out the missing ones."""
    if request.is_elementwise or not ("where" in request.elements or request.operation.skips_missing):
        return unwrapped(request, given)
    found = {key: numbers_and_gaps(value, request, key) for key, value in given.items()}
    request = request.replaced({key: array for key, (array, _) in found.items()})
    if not (gaps := [missing for _, missing in found.values() if missing is not None]):
        return request
    return with_gaps(request, ~reduce(np.logical_or, gaps))


def plain_mask(request: Request, mask: Any) -> Any:
    """Return a mask of NumPy's bools, which is false where this one has a gap."""
    cast_safely(numbers_and_gaps(mask, request, "where")[0].dtype, BOOL, request.path("where"))
    return mask.fillna(False).astype(bool)


def align_with_mask(request: Request, objects: dict[Key, Any]) -> dict[Key, Any]:
    """Return the inputs aligned, and any mask with their labels. It leaves out those that it lacks."""
    if "where" not in objects or len(objects) == 1:
        return align(objects)
    aligned, mask = align({key: x for key, x in objects.items() if key != "where"}), objects["where"]
    if not has_same_labels(first := next(iter(aligned.values())), mask):
        mask = first.align(plain_mask(request, mask).astype("boolean"), join="left")[1].astype("boolean")
        if not has_same_labels(first, mask):
            raise ValueError(
                f"{request.path('where')} does not line up with the inputs. Give it their labels"
            )
    return aligned | {"where": mask}


def align_by_axis(request: Request, objects: dict[Key, Any]) -> dict[Key, Any]:
    """Return inputs that have cores, with the same labels along the axes that the signature pairs."""
    axes = _find_axes(request).inputs
    if len({axes.get(key) for key in objects}) == 1 or not objects.keys() <= axes.keys():
        return align(objects)
    repeated = {axis.name for own in axes.values() for axis in own if isinstance(axis, Core) and axis.nth}
    aligned, labels = dict(objects), dict[Any, Any]()
    for key in objects:
        for k, axis in enumerate(axes[key]):
            own = aligned[key].axes[k]
            if own.equals(
                wanted := labels.setdefault(Core(axis.name) if isinstance(axis, Core) else axis, own)
            ):
                continue
            is_shuffled = (
                own.is_unique and wanted.is_unique and len(own) == len(wanted) and own.isin(wanted).all()
            )
            if not is_shuffled or (isinstance(axis, Core) and axis.name in repeated):
                raise ValueError(
                    f"{request.path(key)} has other labels along its axis {k} than the one that the "
                    "signature pairs it with. Align them first, or pass it as .to_numpy()"
                )
            aligned[key] = aligned[key].reindex(wanted, axis=k)
    return aligned
