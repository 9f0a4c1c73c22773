"""Dask DataFrames and Series.

A call whose rows are independent runs on each partition, as it would on pandas objects. A reduction along
the rows takes the partitions as the chunks of Dask arrays.
"""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.base import tokenize

from gompute_py.api.kernels import Opening
from gompute_py.api.plugins import unwrap_arguments
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.numbers import is_python_time, is_scalar
from gompute_py.core.spec import definition_of
from gompute_py.dispatch.operation import Axes, Key, Split
from gompute_py.dispatch.reporting import noting_the_index
from gompute_py.interop.chunks import opening_of, shared_handle
from gompute_py.interop.pandas_axes import align_with_mask, with_numbered_axes
from gompute_py.interop.pandas_values import in_zone, zones_in
from gompute_py.interop.request import Request, each_numbered
from gompute_py.interop.sameness import Expected, check_same, expected_of
from gompute_py.interop.times import in_utc
from gompute_py.interop.tokens import token_of


@dataclass(frozen=True, eq=False)
class _PartitionCall:
    """A call in which partitions take the place of the arguments that `keys` names."""

    opening: Opening
    expected: Expected
    inputs: tuple[Any, ...]
    params: dict[str, Any]
    keys: tuple[Key, ...]
    is_paired: bool  # whether the partitions must have equal labels, since one may be in another partition
    token: str

    @classmethod
    def of(cls, request: Request, given: dict[Key, Any]) -> "_PartitionCall":
        opening, (inputs, params) = opening_of(request.function), request.for_later(given)
        token = tokenize(token_of(request.spec), repr(opening.options), inputs, params, list(given))
        frames = [value for value in given.values() if isinstance(value, dd.DataFrame | dd.Series)]
        is_paired = any(frame.npartitions > 1 and not frame.known_divisions for frame in frames)
        return cls(opening, expected_of(request.spec, None), inputs, params, tuple(given), is_paired, token)

    def __dask_tokenize__(self) -> str:
        return self.token

    @property
    def __name__(self) -> str:
        """Dask names the tasks after it."""
        return re.sub(r"\W", "_", self.opening.spec.__name__)

    def request(self, *parts: Any) -> Request:
        spec, indices = self.opening.spec, [x.index for x in parts if isinstance(x, pd.DataFrame | pd.Series)]
        if self.is_paired and not all(index.equals(indices[0]) for index in indices):
            raise _misaligned(spec.__name__)
        bare = Request(spec, spec, definition_of(spec), self.inputs, None, self.params)
        return bare.replaced(dict(zip(self.keys, parts, strict=True)))

    def __call__(self, *parts: Any) -> Any:
        """Return the result for some partitions. Several results come side by side in one frame."""
        with COMPILE_LOCK:
            check_same(self.opening.spec, None, self.expected)
            handle = shared_handle(self.opening)
        with noting_the_index("counts from the start of a Dask partition"):
            return _side_by_side(self.request(*parts)._replace(function=handle).result())


def _side_by_side(result: Any) -> Any:
    return pd.concat(result, axis=1, keys=range(len(result))) if isinstance(result, tuple) else result


def _pick(frame: Any, number: int, name: Any) -> Any:
    return result.rename(name) if isinstance(result := frame[number], pd.Series) else result


def _array_of(*parts: Any, call: _PartitionCall, key: Key) -> Any:
    """Return one argument of a partition's call as an ndarray. The mask also leaves out any gaps."""
    request = call.request(*parts)
    inputs, params = unwrap_arguments(request.spec, request.inputs, request.params)
    if isinstance(key, int):
        return inputs[key]
    return np.broadcast_to(params.get(key, True), np.broadcast_shapes(*map(np.shape, inputs)))


def _sample_of(lazy: Any) -> Any:
    """Return an empty frame, or a scalar, of the type that a lazy argument will have."""
    return np.zeros((), lazy.dtype)[()] if isinstance(lazy, da.Array) else lazy._meta


def call(request: Request) -> Any:
    """Return a lazy result. Nothing is computed, since empty frames give the types."""
    request.refuse_unless_lazy("Dask DataFrame")
    arguments = request.elements | request.wholes
    given = request.of("dask_frames", arguments)
    given |= {key: x for key, x in arguments.items() if isinstance(x, da.Array) and not x.ndim}
    frames = {
        key: value.to_series() if isinstance(value, dd.Index) else value
        for key, value in given.items()
        if isinstance(value, dd.DataFrame | dd.Series)
    }
    scalars = {key: value for key, value in given.items() if key not in frames}
    if not frames:
        return request.replaced({key: _as_dask_array(value) for key, value in scalars.items()}).result()
    _check(request, frames, scalars)
    samples = {key: _sample_of(value) for key, value in (frames | scalars).items()}
    request = with_numbered_axes(request.replaced(samples), request.of("pandas", samples))
    ranks = {key: frames[key].ndim if key in frames else 0 for key in request.elements}
    axes, frames = request.operation.find_axes(ranks, request.params), _aligned(request, frames)
    if _keeps_rows_apart(request, axes, frames):
        return _by_partition(request, frames | scalars)
    if request.operation.split is not Split.COMBINE:
        raise TypeError(
            f"{request.name} would run across the partitions of a Dask DataFrame, which only a reduction "
            "can. Pass .to_dask_array(lengths=True)"
        )
    return _reduced(request, frames, scalars, axes)


def _check(request: Request, frames: dict[Key, Any], scalars: dict[Key, Any]) -> None:
    for key, value in frames.items():
        if key not in request.elements:
            raise TypeError(f"{request.path(key)} must be one array here. Pass .to_dask_array(lengths=True)")
        if value.ndim != next(iter(frames.values())).ndim:
            raise TypeError(f"{request.name}: a DataFrame and a Series have no one alignment. Pass a column")
    for key, value in (request.elements | request.of("dask", request.wholes)).items():
        if not (key in frames or key in scalars or is_scalar(value)):
            raise TypeError(
                f"{request.path(key)} is a {type(value).__name__}, which has no partitions to line up with "
                "those of a Dask DataFrame. Make it a column, or convert it with dd.from_pandas"
            )


def _aligned(request: Request, frames: dict[Key, Any]) -> dict[Key, Any]:
    """Return frames that are cut at the same labels. If Dask does not know those, each task checks them."""
    if all(frame.known_divisions for frame in frames.values()):
        if len({frame.divisions for frame in frames.values()}) == 1:
            return frames
        cuts = sorted({label for frame in frames.values() for label in frame.divisions})
        return {key: frame.repartition(divisions=cuts, force=True) for key, frame in frames.items()}
    if len({frame.npartitions for frame in frames.values()}) > 1:
        raise _misaligned(request.name)
    return {key: frame.clear_divisions() if frame.known_divisions else frame for key, frame in frames.items()}


def _misaligned(name: str) -> ValueError:
    return ValueError(
        f"{name}: the inputs' partitions hold different labels, and Dask does not know which. "
        "Make the inputs columns of one frame, or give each its divisions with set_index"
    )


def _keeps_rows_apart(request: Request, axes: Axes, frames: dict[Key, Any]) -> bool:
    """Return whether each row of the result comes from the same row of the frames, and from no other."""
    has_rows = all(own[:1] == (0,) for own in (*axes.results, *(axes.inputs[key] for key in frames)))
    return (
        has_rows
        and 0 not in axes.along
        and not axes.flattens
        and request.operation.split is not Split.OVERLAP
    )


def _by_partition(request: Request, given: dict[Key, Any]) -> Any:
    """`request` has samples for the lazy arguments. Dask takes the result's divisions from the first."""
    call, meta = _PartitionCall.of(request, given), request.result()
    arguments = (x.to_delayed().item() if isinstance(x, da.Array) else x for x in given.values())
    result = dd.map_partitions(call, *arguments, meta=_side_by_side(meta), enforce_metadata=False)
    if not isinstance(meta, tuple):
        return result

    def pick(k: int, own: Any) -> Any:
        return result.map_partitions(_pick, k, getattr(own, "name", None), meta=own, enforce_metadata=False)

    return each_numbered(meta, pick)


def _as_array(scalar: Any) -> Any:
    """Return a scalar as a 0-d array. One of pandas' times gives its value in UTC."""
    return np.asarray(scalar.to_numpy() if is_python_time(scalar) else scalar)


def _as_dask_array(scalar: Any) -> Any:
    if isinstance(scalar, da.Array):
        return scalar
    return da.from_delayed(dask.delayed(_as_array)(scalar), (), _as_array(scalar._meta).dtype)


def _reduced(request: Request, frames: dict[Key, Any], scalars: dict[Key, Any], axes: Axes) -> Any:
    """Return the result of a reduction along the rows. It has labels only if a frame's columns survive."""
    call, keys = _PartitionCall.of(request, frames), list(frames)
    samples = {key: frame._meta for key, frame in frames.items()}
    request, zone = in_utc(request, zones_in(samples))
    if request.operation.skips_missing and "where" not in request.elements:  # A column may have gaps.
        keys.append("where")

    def array(key: Key) -> Any:
        function = partial(_array_of, call=call, key=key)
        return dd.map_partitions(
            function, *frames.values(), meta=function(*samples.values()), enforce_metadata=False
        )

    arrays = {key: array(key) for key in keys} | {key: _as_dask_array(x) for key, x in scalars.items()}
    masks = {"where": arrays["where"]} if "where" in arrays else {}
    try:
        result = request.replaced(arrays).with_options(**masks).result()
    except ValueError as error:
        error.add_note(
            "Dask does not know the partitions' lengths. Pass .to_dask_array(lengths=True) if it must."
        )
        raise

    def with_labels(k: int, values: Any) -> Any:
        is_zoned = zone is not None and values.dtype.kind == "M"
        finish: Any = partial(in_zone, zone) if is_zoned else pd.Series
        if axes.of_result(k) != (1,):
            return dask.delayed(finish)(values) if is_zoned else values
        columns = next(iter(align_with_mask(request, samples).values())).columns
        series = dask.delayed(finish)(dask.delayed(pd.Series)(values, columns))
        return dd.from_delayed([series], meta=finish(pd.Series([], columns[:0], values.dtype)))

    return each_numbered(result, with_labels)
