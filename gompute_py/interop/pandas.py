"""Calls on pandas objects. A result is aligned and labelled as a ufunc's is, and keeps the missing values.

pandas takes tens of microseconds to make a Series, so this module makes none but the result unless the
inputs' labels differ.
"""

from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from gompute_py.core.dtypes import (
    BOOL,
    C64,
    C128,
    F32,
    Array,
    is_half,
)
from gompute_py.core.numbers import is_scalar
from gompute_py.core.recipes import as_tuple
from gompute_py.core.tables import Index
from gompute_py.device.reader import as_array
from gompute_py.dispatch.operation import Key
from gompute_py.dispatch.reporting import noting_the_index
from gompute_py.interop.pandas_axes import (
    align_by_axis,
    align_with_mask,
    along_axes,
    plain_mask,
    with_numbered_axes,
)
from gompute_py.interop.pandas_values import (
    DROP,
    NAMED,
    column_of,
    has_mask,
    in_zone,
    is_plain,
    numbers_in,
    unwrapped,
    zones_in,
)
from gompute_py.interop.request import Request, each
from gompute_py.interop.times import in_units, in_utc

_UNITS = "s", "ms", "us", "ns"
_LABELLED = (pd.Series, pd.DataFrame)


def call(request: Request) -> Any:
    """Return the result of a call that has a pandas object among its arguments."""
    request, zone = in_utc(request, zones_in(request.of("pandas", request.elements | request.wholes)))
    if zone is None or request.out is not None:
        return _call(request)
    return each(_call(request), partial(in_zone, zone))


def _call(request: Request) -> Any:
    elements, wholes = request.elements, request.wholes
    if tables := wholes and request.of("pandas", wholes):
        request = unwrapped(request, tables)
    if not (given := request.of("pandas", elements)):
        return request.result()
    others = {k: value for k, value in elements.items() if k not in given}
    if lazy := (others or wholes) and request.of("dask", others | wholes):
        raise TypeError(
            f"{request.path(next(iter(lazy)))} is lazy, and a pandas result cannot be. "
            "Compute it, or pass the pandas objects as .to_numpy()"
        )
    if others:
        request = request.without_overrides(others)
    request.refuse_in_place(type(next(iter(given.values()))).__name__)
    labelled = {k: value for k, value in given.items() if isinstance(value, _LABELLED)}
    if len({value.ndim for value in labelled.values()}) > 1 and not request.operation.cores:
        raise TypeError(
            f"{request.name}: a DataFrame and a Series have no one alignment. "
            "Pass a column of the frame, or the Series as .to_numpy()"
        )
    request = with_numbered_axes(request, labelled)
    aligned = labelled
    try:
        aligned = (
            align_by_axis(request, labelled)
            if request.operation.cores
            else align_with_mask(request, labelled)
        )
        given |= aligned
        if request.is_elementwise and "where" in given:
            given["where"] = plain_mask(request, given["where"])
        if not request.is_elementwise or request.out is not None:
            return along_axes(request, given, aligned)
        first = next(iter((aligned or given).values()))
        for k, value in elements.items():
            if k not in aligned:
                _check_fit(request, k, np.shape(value), first)
        result = (
            _map_frames(request, given, first)
            if isinstance(first, pd.DataFrame)
            else _map_series(request, given, first)
        )
        # As with a ufunc, `attrs` and flags pass to the result only from a sole Series or frame.
        return (
            each(result, lambda item: item.__finalize__(first))
            if len(aligned.keys() - {"where"}) == 1
            else result
        )
    except TypeError as error:
        if any(aligned[k].shape != labelled[k].shape for k in labelled if k != "where"):
            error.add_note(
                "The inputs' labels differ, and aligning them left gaps, as it does for a ufunc. "
                "Align them first, as in a.align(b, join='inner')"
            )
        raise


def _check_fit(request: Request, key: int, shape: tuple[int, ...], first: Any) -> None:
    """Raise unless an input of this shape broadcasts to the labels of `first`."""
    pairs = zip(shape[::-1], first.shape[::-1], strict=False)
    if len(shape) > first.ndim or any(extent not in (1, wanted) for extent, wanted in pairs):
        raise ValueError(
            f"{request.path(key)} has shape {shape}, which does not fit labels of shape "
            f"{first.shape}. Pass the {type(first).__name__} as .to_numpy()"
        )


def _map_series(request: Request, given: dict[Key, Any], first: Any) -> Any:
    """Return a map's result for 1-D objects: a Series if `first` is one, or else an Index or a column."""
    names = {value.name for key, value in given.items() if isinstance(value, NAMED) and key != "where"}
    name = next(iter(names)) if len(names) == 1 else None
    result = _map_columns(request, given, len(first))
    if isinstance(first, pd.Series):
        make, index = first._constructor, first.index
        return each(result, lambda values: make(values, index, name=name, copy=False))
    return each(result, lambda values: pd.Index(_widened(values), name=name, copy=False)) if names else result


def _map_frames(request: Request, given: dict[Key, Any], first: Any) -> Any:
    """Return a map's result as frames with the labels of `first`."""
    make = first._constructor
    if all(map(is_plain, given.values())):
        result = _result(unwrapped(request, given))
        return each(result, lambda values: make(values, first.index, first.columns, copy=False))

    # Each column has its own dtype and its own gaps.
    frames = {k: value for k, value in given.items() if value.ndim == 2}
    others = _spread(request, request.elements.keys() - frames.keys(), first.shape)
    results = [
        _map_columns(
            request.replaced({k: array[:, j] for k, array in others.items()}),
            {k: frame.iloc[:, j] for k, frame in frames.items()},
            len(first),
        )
        for j in range(first.shape[1])
    ]
    outputs = tuple(
        make(dict(enumerate(columns)), first.index, copy=False).set_axis(first.columns, axis=1)
        for columns in zip(*map(as_tuple, results), strict=True)
    )
    return outputs if isinstance(results[0], tuple) else outputs[0]


def _result(request: Request) -> Any:
    """Return a map's arrays, with any times in a unit that pandas has."""
    return each(request.result(), lambda values: in_units(values, _UNITS, request.name))


def _spread(request: Request, keys: set[Key], shape: tuple[int, ...]) -> dict[Key, Array]:
    """Return these inputs, and any mask, as arrays of one shape, leaving out plain numbers."""
    declared: dict[Any, Any] = {**request.operation.input_dtypes, "where": BOOL}
    return {
        k: np.broadcast_to(
            np.asarray(value)
            if isinstance(value, Index)
            else as_array(value, declared.get(k), request.path(k)),
            shape,
        )
        for k in keys
        if not is_scalar(value := request.elements[k])
    }


def _map_columns(request: Request, given: dict[Key, Any], length: int) -> Any:
    """Return a map's result for 1-D inputs, without labels.

    The kernel never sees a row with a gap, where it might fail or loop.
    """
    columns = {k: column_of(value) for k, value in given.items()}
    request = request.replaced({k: numbers_in(column, request, k) for k, column in columns.items()})
    if not (gapped := [column for column in columns.values() if has_mask(column)]):
        return _result(request)
    missing = np.broadcast_to(reduce(np.logical_or, (column.isna() for column in gapped)), length)
    present: Any = slice(None)
    if missing.any():
        present = np.flatnonzero(~missing)
        arrays = _spread(request, set(request.elements), (length,))
        request = request.replaced({k: array[present] for k, array in arrays.items()})
    arrow = any(isinstance(column.dtype, pd.ArrowDtype) for column in gapped)

    def with_gaps(values: Array) -> Any:
        if values.dtype in (C64, C128):
            if missing.any():
                raise TypeError(f"{request.name}: a complex column cannot hold missing values. {DROP}")
            return values
        full = np.zeros(length, _widened(values[:0]).dtype)
        full[present] = values
        column = pd.array(full, _arrow_type(full) if arrow else None, copy=False)
        column[missing.copy()] = pd.NA
        return column

    with noting_the_index("counts only the rows that have no missing value"):
        return each(_result(request), with_gaps)


def _arrow_type(values: Array) -> Any:
    import pyarrow  # which pandas does not need, until a column uses it

    return pd.ArrowDtype(pyarrow.from_numpy_dtype(values.dtype))


def _widened(values: Any) -> Any:
    """Return f16 or bf16 values as f32, since neither an Index nor a nullable column holds those."""
    return values.astype(F32) if isinstance(values.dtype, np.dtype) and is_half(values.dtype) else values
