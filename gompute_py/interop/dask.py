"""Dask arrays: the checks of a call, which computes nothing. `dask_graphs` builds its graph."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from gompute_py.core.dtypes import BOOL, I64, type_of_number
from gompute_py.core.tables import Index
from gompute_py.device.metadata import refuse_metadata
from gompute_py.device.parameters import pack
from gompute_py.device.reader import Reader, as_array
from gompute_py.dispatch.binding import Arguments, broadcasts_to, read_input
from gompute_py.dispatch.operation import Axes, Axis, Core, Key
from gompute_py.interop.chunks import ChunkCall, opening_of
from gompute_py.interop.dask_graphs import LazyCall
from gompute_py.interop.request import Request
from gompute_py.interop.sameness import expected_of
from gompute_py.interop.tokens import in_c_order, token_of

_EMBEDDED_BYTES = 1 << 16  # a larger table is a node of its own, which a worker fetches once


def call(request: Request) -> Any:
    _check(request)
    arrays, wholes = _arrays(request), _wholes(request)
    axes = request.operation.find_axes({key: len(x.shape) for key, x in arrays.items()}, request.params)
    sizes = _measure(request, arrays, axes)
    elements = _cut(request, arrays, axes)
    if axes.flattens:
        if any(map(math.isnan, shape := tuple(sizes[axis] for axis in axes.results[0]))):
            raise ValueError(f"{request.name}: chunks of unknown length cannot be flattened. Pass axis=")
        return call(request.replaced({key: _raveled(x, shape) for key, x in elements.items()}))
    chunk_call = _chunk_call(request, elements, wholes, axes)
    return LazyCall(request, chunk_call, axes, sizes, elements, list(wholes.values())).result()


def _raveled(array: Any, shape: tuple[int, ...]) -> Any:
    """Dask cannot reshape an array that has empty chunks."""
    if not math.prod(shape):
        return da.zeros(0, dtype=array.dtype)
    chunks = tuple(tuple(filter(None, each)) for each in array.chunks)
    return da.broadcast_to(array.rechunk(chunks), shape).ravel()


def _check(request: Request) -> None:
    for key, value in request.of("dask", request.elements | request.wholes).items():
        if not isinstance(value, da.Array):
            raise TypeError(
                f"{request.path(key)} is a Dask {type(value).__name__}, and must be a Dask array. "
                "Convert it with da.from_delayed"
            )
        refuse_metadata(value._meta, request.path(key))
    request.refuse_unless_lazy("Dask array")
    if not request.operation.takes_chunks:
        raise TypeError(
            f"{request.name} folds from the left, so chunks cannot run apart. If the function is "
            "associative, use g.reduce or g.scan"
        )


def _arrays(request: Request) -> dict[Key, Any]:
    """Return the elements that are no plain numbers."""
    declared: dict[Any, Any] = {**request.operation.input_dtypes, "where": BOOL}
    arrays = {
        k: value if isinstance(value, da.Array | Index) else as_array(value, declared.get(k), request.path(k))
        for k, value in request.elements.items()
        if not type_of_number(value)
    }
    if (mask := arrays.get("where", request.elements.get("where"))) is not None:
        sample = np.zeros((), mask.dtype) if "where" in arrays else mask
        read_input(Reader(), sample, BOOL, request.path("where"))  # It must hold booleans.
    return arrays


def _measure(request: Request, arrays: Mapping[Key, Any], axes: Axes) -> dict[Axis, Any]:
    """Check the shapes, and return the extent of each axis, which may be NaN."""
    sizes: dict[Axis, Any] = {}
    named: dict[str | int, Any] = {}  # The core axes of one name have one size.
    spanning = {key: x for key, x in arrays.items() if key != "where" or request.is_elementwise}
    shapes = ", ".join(f"{request.name_of(key)} is {x.shape}" for key, x in spanning.items())
    for key in (key for key in axes.inputs if key in spanning):
        for axis, extent in zip(axes.inputs[key], arrays[key].shape, strict=True):
            known = sizes.setdefault(axis, extent)
            if isinstance(axis, Core):
                known = named.setdefault(axis.name, axis.name if isinstance(axis.name, int) else extent)
                if abs(known - extent) > 0:
                    raise ValueError(
                        f"{request.name}: the core axis {axis.name} must have {known} items, and has "
                        f"{extent} in {request.name_of(key)}. Make them agree, or choose another axis="
                    )
            elif known == 1:
                sizes[axis] = extent
            elif extent != 1 and abs(known - extent) > 0:
                raise ValueError(f"{request.name}: the shapes do not broadcast: {shapes}")
    if "where" in arrays and not request.is_elementwise:
        own, shape = arrays["where"].shape, tuple(sizes[axis] for axis in sorted(sizes))
        if len(own) > len(shape) or not (math.isnan(sum(own + shape)) or broadcasts_to(own, shape)):
            raise ValueError(f"{request.path('where')} has shape {own}, which does not broadcast to {shape}")
    for axis in (axis for result in axes.results for axis in result if axis not in sizes):
        if not isinstance(axis, Core):
            sizes[axis] = 1
        elif isinstance(axis.name, int) or axis.name in named:
            sizes[axis] = named.get(axis.name, axis.name)
        else:
            raise ValueError(
                f"{request.name}: no input has the core axis {axis.name}, and a lazy call takes no out= to "
                "give its length. Write the length in the signature"
            )
    return sizes


def _cut(request: Request, arrays: Mapping[Key, Any], axes: Axes) -> dict[Key, Any]:
    """Return each array as a Dask array. Those that were not are cut as the others are."""
    cuts = {}
    for key, array in request.of("dask", arrays).items():
        for k, (axis, chunks) in enumerate(zip(axes.inputs[key], array.chunks, strict=True)):
            if isinstance(axis, Core) and len(chunks) > 1:
                raise ValueError(
                    f"{request.path(key)} has its core axis {axis.name} in {len(chunks)} chunks, and a row "
                    f"must be in one. Pass {request.name_of(key)}.rechunk({{{k}: -1}})"
                )
            cuts[axis, array.shape[k]] = chunks

    def lazy(array: Any, own: tuple[Axis, ...]) -> Any:
        if isinstance(array, da.Array) and array.size == 0:  # Dask does not rechunk an empty array.
            pairs = zip(array.shape, array.chunks, strict=True)
            return da.zeros(array.shape, dtype=array.dtype, chunks=[c if n > 1 else (n,) for n, c in pairs])
        if isinstance(array, da.Array):  # Dask broadcasts an axis only if it is in one chunk
            split = {k: -1 for k, n in enumerate(array.shape) if n == 1 < array.numblocks[k]}
            return array.rechunk(split) if split else array
        chunks = tuple(
            -1 if isinstance(axis, Core) or extent == 1 else cuts.get((axis, extent), "auto")
            for axis, extent in zip(own, array.shape, strict=True)
        )
        if isinstance(array, Index):
            return da.arange(len(array), chunks=chunks, dtype=I64).astype(array.dtype)
        return da.from_array(array, chunks if array.size else -1)

    return {key: lazy(array, axes.inputs.get(key, ())) for key, array in arrays.items() if key in axes.inputs}


def _wholes(request: Request) -> dict[Any, Any]:
    """Return the parameters that are nodes of the graph, each in one chunk."""
    return {
        key: value.rechunk(-1)
        if isinstance(value, da.Array)
        else da.from_array(as_array(value, None, request.path(key)), -1)
        for key, value in request.wholes.items()
        if isinstance(value, da.Array) or (isinstance(value, np.ndarray) and value.nbytes > _EMBEDDED_BYTES)
    }


def _unknown(elements: Mapping[Key, Any], axes: Axes) -> tuple[tuple[int, tuple[Any, ...]], ...]:
    """Return the axes along which several inputs are cut into chunks of unknown length, with those inputs."""
    found: dict[Axis, list[tuple[Key, int]]] = {}
    for key, array in elements.items():
        for k, axis in enumerate(axes.inputs[key]):
            if array.numblocks[k] > 1 and math.isnan(array.shape[k]):
                found.setdefault(axis, []).append((key, k))
    return tuple((places[0][1], (places[0][0], *places[1:])) for places in found.values() if len(places) > 1)


def _bind(request: Request, reader: Reader, wholes: Mapping[Any, Any]) -> Arguments:
    """Check a call whose arrays are samples of one element."""
    try:
        return request.operation.bind(reader, request.inputs, None, request.params)
    except ValueError as error:
        failure = error
    # A complaint about a table should give its true shape.
    known = {key: x for key, x in wholes.items() if not math.isnan(x.size)}
    shaped = request.replaced({k: np.broadcast_to(np.zeros((), x.dtype), x.shape) for k, x in known.items()})
    request.operation.bind(reader, shaped.inputs, None, shaped.params)
    raise failure


def _chunk_call(request: Request, elements: dict[Key, Any], wholes: dict[Any, Any], axes: Axes) -> ChunkCall:
    """Check the call, with a sample in place of each of these arrays."""
    spec, operation = request.spec, request.operation
    arrays = elements | wholes
    trial = request.replaced({key: np.zeros((1,) * a.ndim, a.dtype) for key, a in arrays.items()})
    reader = Reader()  # It holds the memory of any input that is a number.
    bound = _bind(trial, reader, wholes)
    slots = operation.entries(bound.signature)[0].interface.slots
    pack([slot for slot in slots if slot.leaf < len(bound.leaves)], bound.leaves)  # Each must fit its use.

    values = [
        *(in_c_order(leaf.value) for leaf in bound.leaves),
        *(view.array().copy() for view in bound.arrays.values()),
        *sorted(trial.options.items()),
    ]
    opening, dtypes = opening_of(request.function), {key: array.dtype for key, array in arrays.items()}
    token = tokenize(token_of(spec, bound.signature), repr(opening.options), values, list(dtypes))
    # The caller may change a parameter, or a default, before the graph runs.
    defaults = {k: v for k, v in operation.declaration.defaults.items() if k in bound.first_leaves}
    inputs, params = copy.deepcopy((trial.inputs, defaults | trial.params))
    expected, unknown = expected_of(spec, bound.signature), _unknown(elements, axes)
    return ChunkCall(opening, expected, bound.signature, inputs, params, dtypes, unknown, token)
