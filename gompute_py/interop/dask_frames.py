"""Dask DataFrames and Series.

A call whose rows are independent runs on each partition, as it would on pandas objects. Any other call takes
the partitions as the chunks of Dask arrays.
"""

import copy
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
from gompute_py.core.dtypes import type_of_number
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.numbers import is_python_time
from gompute_py.core.spec import definition_of
from gompute_py.dispatch.operation import Axes, Key, Split
from gompute_py.dispatch.reporting import noting_the_index
from gompute_py.interop.chunks import opening_of, shared_handle
from gompute_py.interop.pandas_axes import align_with_mask, with_numbered_axes
from gompute_py.interop.request import Request, each_numbered
from gompute_py.interop.sameness import Expected, check_same, expected_of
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
        rest, opening = request.replaced(dict.fromkeys(given, False)), opening_of(request.function)
        # The caller may change a parameter, or a default, before the graph runs.
        declared = request.operation.declaration
        defaults = {name: value for name, value in declared.defaults.items() if name in declared.params}
        inputs, params = copy.deepcopy((rest.inputs, defaults | rest.params))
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


def _labels_of(*parts: Any, call: _PartitionCall) -> Any:
    """Return the first of some partitions, aligned with the others."""
    request = call.request(*parts)
    return next(iter(align_with_mask(request, request.of("pandas", request.elements)).values()))


def call(request: Request) -> Any:
    """Return a lazy result. Nothing is computed, since empty frames give the types."""
    request.refuse_unless_lazy("Dask DataFrame")
    given = request.of("dask_frames", request.elements | request.wholes)
    frames = {key: value for key, value in given.items() if isinstance(value, dd.DataFrame | dd.Series)}
    _check(request, frames)
    if frames:
        metas = {key: value._meta for key, value in frames.items()}
        request = with_numbered_axes(request.replaced(metas), metas).replaced(frames)
        ranks = {key: frames[key].ndim if key in frames else 0 for key in request.elements}
        axes = request.operation.find_axes(ranks, request.params)
        frames = _aligned(request, frames)
        if _keeps_rows_apart(request, axes, frames):
            return _by_partition(request, given | frames)
    scalars = {key: _as_dask_array(value) for key, value in given.items() if key not in frames}
    return _as_arrays(request, frames, scalars, axes) if frames else request.replaced(scalars).result()


def _check(request: Request, frames: dict[Key, Any]) -> None:
    for key, value in frames.items():
        if key not in request.elements:
            raise TypeError(f"{request.path(key)} must be one array here. Pass .to_dask_array(lengths=True)")
        if value.ndim != next(iter(frames.values())).ndim:
            raise TypeError(f"{request.name}: a DataFrame and a Series have no one alignment. Pass a column")
    lazy = request.of("dask_frames", request.elements)
    for key, value in (request.elements | request.of("dask", request.wholes)).items() if frames else ():
        if not (key in lazy or type_of_number(value) or is_python_time(value)):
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
    call = _PartitionCall.of(request, given)
    meta = call.request(*(value._meta for value in given.values())).result()
    result = dd.map_partitions(call, *given.values(), meta=_side_by_side(meta), enforce_metadata=False)
    if not isinstance(meta, tuple):
        return result

    def pick(k: int, own: Any) -> Any:
        return result.map_partitions(_pick, k, getattr(own, "name", None), meta=own, enforce_metadata=False)

    return each_numbered(meta, pick)


def _as_dask_array(scalar: Any) -> Any:
    return da.from_delayed(dask.delayed(np.asarray)(scalar), (), np.asarray(scalar._meta).dtype)


def _as_arrays(request: Request, frames: dict[Key, Any], scalars: dict[Key, Any], axes: Axes) -> Any:
    """Return the result of a call along the rows. It has labels if the rows or the columns survive."""
    call = _PartitionCall.of(request.replaced(dict.fromkeys(scalars, 0)), frames)
    metas, keys = [value._meta for value in frames.values()], list(frames)
    if request.operation.skips_missing and "where" not in keys:  # A nullable column may have gaps.
        keys.append("where")
    if axes.flattens:
        raise ValueError(f"{request.name} runs along one axis, and a frame has two. Pass axis=0 or axis=1")

    def mapped(function: Any, **keywords: Any) -> Any:
        meta = function(*metas, call=call, **keywords)
        bound = partial(function, call=call, **keywords)
        return dd.map_partitions(bound, *frames.values(), meta=meta, enforce_metadata=False)

    arrays = {key: mapped(_array_of, key=key) for key in keys}
    masks = {"where": arrays["where"]} if "where" in arrays else {}
    try:
        result = request.replaced(arrays | scalars).with_options(**masks).result()
    except ValueError as error:
        error.add_note(
            "Dask does not know the partitions' lengths. Pass .to_dask_array(lengths=True) if it must."
        )
        raise
    first = _labels_of(*metas, call=call)

    def with_labels(k: int, values: Any) -> Any:
        own = axes.of_result(k)
        if own == tuple(range(first.ndim)):
            columns = first.columns if first.ndim == 2 else first.name
            return dd.from_dask_array(values, columns, mapped(_labels_of).index)
        if own == (1,):
            series = dask.delayed(pd.Series)(values, first.columns)
            return dd.from_delayed([series], meta=pd.Series([], first.columns[:0], values.dtype))
        return values

    return each_numbered(result, with_labels)
