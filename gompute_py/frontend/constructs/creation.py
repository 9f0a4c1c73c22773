"""NumPy's functions that make arrays or ask about them. To each of them, an element is a 0-d array."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from gompute_py.core.dtypes import BOOL, F64, DType, dtype_kind, is_half
from gompute_py.frontend import tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import cast, convert, exact, truth
from gompute_py.frontend.constructs import arrays
from gompute_py.frontend.constructs.arrays import (
    as_array,
    from_numpy,
    geometry_of,
    is_array,
    is_sequence,
    to_numpy,
)
from gompute_py.frontend.constructs.masks import Nonzero, as_element_array, comes_from_row, is_surely_array
from gompute_py.frontend.iterators import MAX_UNROLLED_TRIPS
from gompute_py.frontend.objects import dtype_named
from gompute_py.frontend.operators import operate
from gompute_py.frontend.values import (
    Refusal,
    Struct,
    Value,
    as_element,
    as_number,
    constant_of,
    kind_of,
    number_type,
    strong,
)

_PAIRWISE_FROM, _PAIRWISE_BLOCK = 8, 128  # NumPy adds this many items in eight chains, and halves any more


def _dtype_of(value: Value) -> DType:
    return geometry_of(value).dtype if is_array(value) else as_element(value, "an array")[1].dtype


def _chosen(dtype: Value, default: DType) -> DType:
    return default if dtype is None else dtype_named(dtype, "dtype=")


def _array(b: Builder, object: Value, dtype: Value = None, *, copy: Value = True, ndmin: Value = 0) -> Value:
    if tables.is_table(object) and dtype is None:
        return object  # A function of elements cannot change it, so a copy would be the same.
    if ndmin not in (0, 1):
        raise Refusal("np.array takes only 0 or 1 as ndmin in kernels. Add the axes with brackets.")
    if not is_sequence(object):
        given, wanted = exact(b, as_element(object, "an array")[0]), _chosen(dtype, _dtype_of(object))
        number = (convert if dtype is None else cast)(b, given, wanted)
        array = as_element_array(b, number, shares=copy is not True)
        b.masks.rows.update(array.parts if ndmin else ())
        return array
    named = None if dtype is None else _chosen(dtype, F64)
    if is_array(object) and copy is not True and (named is None or named == _dtype_of(object)):
        return object
    return from_numpy(b, to_numpy(b, object), named)


def _as_array(b: Builder, a: Value, dtype: Value = None) -> Value:
    return _array(b, a, dtype, copy=None)


def _as_contiguous(b: Builder, a: Value, dtype: Value = None) -> Value:
    array = _array(b, a, dtype, copy=None, ndmin=1)
    return arrays.contiguous(b, array) if is_array(array) else array


def _several(b: Builder, *values: Value) -> Value:
    results = tuple(_array(b, value, copy=None, ndmin=1) for value in values)
    return results[0] if len(results) == 1 else Struct(tuple, results)


def _broadcast(b: Builder, *values: Value) -> Struct:
    return Struct(tuple, tuple(_as_array(b, as_number(value, "np.broadcast_arrays")[0]) for value in values))


def _constants(b: Builder, user: str, *values: Value) -> list[Any]:
    if None in (known := [constant_of(value) for value in values]):
        b.unroll_loops(MAX_UNROLLED_TRIPS)
        raise Refusal(f"{user} must be constants. Write them as literals or module constants.")
    return known


def _full(b: Builder, shape: Value, fill_value: Value, dtype: Value = None) -> Value:
    given = to_numpy(b, shape).flat if is_sequence(shape) else [shape]
    extents = _constants(b, "an array's extents", *given)
    if not all(isinstance(extent, int) and extent >= 0 for extent in extents):
        raise Refusal(f"an array cannot have the shape {tuple(extents)}. Use whole numbers.")
    arrays.check_size(extents)
    number = convert(b, fill_value, _chosen(dtype, _dtype_of(fill_value)))
    if not extents:
        return as_element_array(b, number)
    (items := np.empty(extents, object)).fill(number)
    return from_numpy(b, items, number.type.dtype)


def _filled(value: int, b: Builder, shape: Value, dtype: Value = None) -> Value:
    return _full(b, shape, value, _chosen(dtype, F64))


def _full_like(b: Builder, a: Value, fill_value: Value, dtype: Value = None) -> Value:
    model = as_array(b, a)
    return _full(b, _shape(b, model), fill_value, _chosen(dtype, _dtype_of(model)))


def _filled_like(value: int, b: Builder, a: Value, dtype: Value = None) -> Value:
    return _full_like(b, a, value, dtype)


def _computed(function: Callable[..., Any], b: Builder, *args: Value, **keywords: Value) -> Value:
    """Return an array that NumPy itself makes from constants."""
    dtype = keywords.pop("dtype", None)
    known = _constants(b, f"the arguments of np.{function.__name__}", *args, *keywords.values())
    if any(abs(number) > 1 << 24 for number in known if function is not np.linspace) or len(known) > 5:
        raise Refusal(f"np.{function.__name__} would be too large for a kernel. Loop over a range instead.")
    try:
        values = function(
            *known[: len(args)], **dict(zip(keywords, known[len(args) :], strict=True)), dtype=dtype
        )
    except (TypeError, ValueError, ArithmeticError, MemoryError) as error:
        raise Refusal(f"np.{function.__name__}(): {error}. Check the call.") from None
    arrays.check_size(values.shape)
    return from_numpy(b, to_numpy(b, arrays.constant_array(values, values.dtype)), values.dtype)


def _shape(b: Builder, a: Value) -> Struct:
    if tables.is_table(a):
        return Struct(tuple, tables.shape_of(a))
    return Struct(tuple, geometry_of(a).shape if is_array(a) else to_numpy(b, a).shape)


def _ndim(b: Builder, a: Value) -> int:
    if not comes_from_row(b, a):
        return len(_shape(b, a).items)
    if not b.masks.rows.issuperset(a.parts):
        raise Refusal("a kernel does not follow the axis that np.atleast_1d adds. Use np.asarray instead.")
    return 1


def _whole(b: Builder, value: Value, name: str) -> Any:
    """Return the items of an array that a function takes whole, and refuse an element."""
    if number_type(value):
        raise Refusal(
            f"{name} would see only one element here, and not the whole array. Compute it before the "
            "call, with NumPy or a reduction such as g.sum, and pass it as an argument. For each row's own, "
            "use g.map(signature='(n)->(n)')."
        )
    if tables.is_table(value):
        raise Refusal(
            f"{name} does not take a g.Array in kernels. Loop over the array.{tables.WHOLE_ARRAY_FIX}"
        )
    return to_numpy(b, as_array(b, value))


def _size(b: Builder, a: Value) -> Value:
    if tables.is_table(a):
        return tables.size_of(b, a)
    return int(np.prod(geometry_of(a).shape)) if is_array(a) else _whole(b, a, "size").size


def _pairwise(add: Callable[[Value, Value], Value], items: list[Value]) -> Value:
    """Add floats in the order in which NumPy adds those of a contiguous row."""
    if len(items) < _PAIRWISE_FROM:
        return reduce(add, items)
    if len(items) > _PAIRWISE_BLOCK:
        half = len(items) // 2 // _PAIRWISE_FROM * _PAIRWISE_FROM
        return add(_pairwise(add, items[:half]), _pairwise(add, items[half:]))
    whole = len(items) // _PAIRWISE_FROM * _PAIRWISE_FROM
    totals = [reduce(add, items[k:whole:_PAIRWISE_FROM]) for k in range(_PAIRWISE_FROM)]
    while len(totals) > 1:
        totals = list(map(add, totals[::2], totals[1::2]))
    return reduce(add, items[whole:], totals[0])


def _reduce(name: str, ufunc: np.ufunc, b: Builder, a: Value, axis: Value = None) -> Value:
    is_logical = ufunc in (np.logical_and, np.logical_or)
    if is_logical and number_type(a):
        return strong(truth(b, a))
    items, combine = _whole(b, a, name), partial(b.call, ufunc)
    if axis is not None and not (type(axis) is int and -items.ndim <= axis < items.ndim):
        raise Refusal(f"the axis of {name} must be a constant from 0 to {items.ndim - 1}. Check it.")
    if not items.size:
        raise Refusal(f"{name} needs an array with at least one item in kernels. Test its length first.")
    own = items.flat[0].type.dtype
    dtype = BOOL if is_logical else ufunc.reduce(np.zeros(1, own)).dtype
    is_innermost = axis is None or axis % items.ndim == items.ndim - 1
    rows = items.reshape(1, -1) if axis is None else np.moveaxis(items, axis, -1)
    results = np.empty(() if axis is None else rows.shape[:-1], object)
    for index, row in zip(np.ndindex(results.shape), rows.reshape(-1, rows.shape[-1]), strict=True):
        working = np.dtype(np.float32) if ufunc is np.add and is_half(own) else dtype
        numbers = [convert(b, item, working) for item in row]
        if ufunc is np.add:
            total = _pairwise(combine, numbers) if is_innermost else reduce(combine, numbers)
            results[index] = combine(convert(b, 0, working), total)
        else:
            results[index] = reduce(combine, numbers)
    return from_numpy(b, results, dtype)


def _mean(b: Builder, a: Value, axis: Value = None) -> Value:
    items = _whole(b, a, "np.mean")
    exact_kind = items.size and items.flat[0].type.dtype.kind in "biu"
    total = _reduce("np.mean", np.add, b, from_numpy(b, items, F64 if exact_kind else None), axis)
    return operate(b, operator.truediv, total, items.size if axis is None else items.shape[axis])


def _is_scalar(b: Builder, element: Value) -> bool:
    return type(element) is str or bool(number_type(element) and not is_surely_array(b, element))


def _squeeze(b: Builder, a: Value) -> Value:
    if is_sequence(a):
        raise Refusal("np.squeeze takes only an element in kernels. Index the array instead.")
    return _as_array(b, a)


def _type_test(kinds: str, b: Builder, x: Value) -> bool:
    return dtype_kind(_dtype_of(as_array(b, x))) in kinds


def _is_subdtype(b: Builder, arg1: Value, arg2: Value) -> bool:
    try:
        return bool(np.issubdtype(arg1, arg2))
    except TypeError:
        raise Refusal("np.issubdtype needs two types. Pass x.dtype and one such as np.floating.") from None


def _all_close(b: Builder, *args: Value, **keywords: Value) -> Value:
    return b.call(bool, b.call(np.all, b.call(np.isclose, *args, **keywords)))


def nonzero(b: Builder, a: Value, /) -> Struct:
    return Struct(Nonzero, (strong(truth(b, as_number(a, "np.nonzero")[0])),))


_REDUCTIONS: dict[Any, np.ufunc] = {
    np.sum: np.add,
    np.prod: np.multiply,
    np.any: np.logical_or,
    np.all: np.logical_and,
}
_REDUCTIONS |= {np.max: np.maximum, np.amax: np.maximum, np.min: np.minimum, np.amin: np.minimum}
_REDUCTIONS |= {np.nanmax: np.fmax, np.nanmin: np.fmin}

HANDLERS: dict[Any, Callable[..., Value]] = {
    np.array: _array,
    np.copy: lambda b, a: _array(b, a),
    **dict.fromkeys((np.asarray, np.asanyarray), _as_array),
    np.ascontiguousarray: _as_contiguous,
    np.atleast_1d: _several,
    np.broadcast_arrays: _broadcast,
    np.squeeze: _squeeze,
    np.full: _full,
    np.full_like: _full_like,
    **{function: partial(_filled, value) for function, value in ((np.empty, 0), (np.zeros, 0), (np.ones, 1))},
    **{
        f: partial(_filled_like, value)
        for f, value in ((np.empty_like, 0), (np.zeros_like, 0), (np.ones_like, 1))
    },
    **{function: partial(_computed, function) for function in (np.arange, np.linspace, np.eye, np.identity)},
    **{
        function: partial(_reduce, f"np.{function.__name__}", ufunc)
        for function, ufunc in _REDUCTIONS.items()
    },
    np.mean: _mean,
    np.allclose: _all_close,
    np.shape: _shape,
    np.ndim: _ndim,
    np.size: _size,
    np.isscalar: _is_scalar,
    np.iterable: lambda b, y: is_sequence(y) or bool(kind_of(y)) or tables.is_table(y) or type(y) is str,
    np.iscomplexobj: partial(_type_test, "c"),
    np.isrealobj: partial(_type_test, "biuf"),
    np.issubdtype: _is_subdtype,
    np.dtype: lambda b, dtype: dtype_named(dtype, "np.dtype"),
    np.nonzero: nonzero,
}
