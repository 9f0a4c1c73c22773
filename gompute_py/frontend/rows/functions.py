"""NumPy's functions on whole rows."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from gompute_py.core.dtypes import F64, I64, DType, dtype_kind, short_name
from gompute_py.core.recipes import Statistic, UfuncFold
from gompute_py.frontend import slicing, tables
from gompute_py.frontend.accumulators import make_accumulator, nodes_of, numbers_of
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import cast, convert, exact
from gompute_py.frontend.constructs import arrays
from gompute_py.frontend.functions import is_elementwise, name_of
from gompute_py.frontend.objects import dtype_named, item_of
from gompute_py.frontend.operators import operate
from gompute_py.frontend.rows import model, shapes, sweeps
from gompute_py.frontend.rows.model import Row
from gompute_py.frontend.rows.sources import changes
from gompute_py.frontend.slicing import Axis, Selection
from gompute_py.frontend.values import (
    Refusal,
    Scalar,
    Struct,
    Value,
    as_element,
    as_number,
    constant_of,
    is_whole,
    items_of,
)
from gompute_py.ir.program import Fault, Node, Op
from gompute_py.mathlib import sequences
from gompute_py.mathlib.statistics import RULES

_MAX_REGISTERS = 64  # A new array of a constant size with more items than this is a row.
_FUNCTIONS = np.ufunc, type(np.sum), type(len), FunctionType, type
# These take each item on its own, as a ufunc does.
_ELEMENTWISE = (
    np.around,
    np.nan_to_num,
    np.isclose,
    np.angle,
    np.sinc,
    np.isposinf,
    np.isneginf,
)
# These take one argument item by item, and the others whole.
_LOOKUPS: dict[Any, int] = {np.interp: 0, np.searchsorted: 1, np.polyval: 1}


def _axes(row: Struct, axis: Value, user: str) -> list[int]:
    rank = len(tables.shape_of(row))
    given = range(rank) if axis is None else [constant_of(each) for each in items_of(axis)]
    try:
        return sorted(np.lib.array_utils.normalize_axis_tuple(tuple(given), rank))
    except (TypeError, ValueError):
        raise Refusal(
            f"the axis of {user} must be a constant from {-rank} to {rank - 1}. Check it."
        ) from None


def _converted(b: Builder, row: Struct, dtype: DType) -> Struct:
    """Return a row's formula in another dtype, for a use that follows at once."""
    if dtype == tables.dtype_of(row):
        return row
    result: Struct = model.deferred(b, lambda b, items, _: cast(b, items[0], dtype), [row])[0]
    return result


def _reduce(
    recipe: UfuncFold | Statistic,
    user: str,
    b: Builder,
    a: Value,
    axis: Value = None,
    dtype: Value = None,
    *,
    keepdims: Value = False,
    ddof: Value = 0,
) -> Value:
    """Fold each row of the last reduced axis in the tree's order, and then those rows from the left."""
    if constant_of(ddof) is None or type(keepdims) is not bool:
        raise Refusal(f"ddof= and keepdims= of {user} must be constants. Write them as literals.")
    if isinstance(recipe, Statistic):
        recipe = Statistic(recipe.name, recipe.skipna, constant_of(ddof))
    row = a if dtype is None else _converted(b, a, dtype_named(dtype, "dtype="))
    axes, extents, sweeper = _axes(row, axis, user), tables.extents_of(row), model.facts_of(b).sweeps
    kept = [k for k in range(len(extents)) if k not in axes]
    sample = b.leaf(Op.INPUT, 0, tables.dtype_of(row))
    accumulator = make_accumulator(b, recipe, sample, user, lambda build: sweeper.trial(build)[1])
    result_type = accumulator.results[0] if dtype is None else tables.dtype_of(row)

    def total_of(part: Struct, first: Node) -> list[Node]:
        length, *inner = tables.extents_of(part)
        if not inner:
            rows = [
                part,
                *[model.counter(first, [length], [b.constant(1, I64)])] * accumulator.needs_position,
            ]
            return nodes_of(sweeps.fold(b, rows, accumulator, lambda b, items: accumulator.enter(b, *items)))

        def add(at: Node, before: list[Node]) -> list[Node]:
            each = slicing.taken(b, part, slicing.subarray(b, part, [at]))
            own = total_of(each, b.op(Op.ADD, first, b.op(Op.MUL, at, _size(b, each))))
            totals = [numbers_of(nodes, accumulator.dtypes) for nodes in (before, own)]
            return b.either(
                b.op(Op.EQ, at, 0), lambda: own, lambda: nodes_of(accumulator.combine(b, *totals))
            )

        return b.repeat(length, add, nodes_of(accumulator.zeros(b)))

    def reduced(part: Struct) -> Value:
        has_items = b.op(Op.LT, 0, _size(b, part))
        if accumulator.of_nothing(b) is None or (accumulator.needs_position and recipe.skipna):
            b.refuse_if_caught(user, ValueError)
        total = numbers_of(total_of(part, b.constant(0, I64)), accumulator.dtypes)
        return convert(b, accumulator.finish_if(b, has_items, total)[0], result_type)

    if not axes:
        raise Refusal(f"{user} needs an axis to reduce. Leave out axis=().")
    row = slicing.taken(b, row, slicing.transposition(b, row, kept + axes))
    if not kept:
        number = reduced(row)
        return model.filled(b, [b.constant(1, I64)] * len(axes), number, result_type) if keepdims else number
    result = model.allocate(b, [extents[k] for k in kept], result_type)
    places = slicing.taken(b, result, slicing.select(b, result, Struct(tuple, (..., None))))

    def store(place: Struct, part: Struct) -> None:
        tables.store(b, tables.part_addresses(b, tables.start_of(place), result_type), reduced(part))

    sweeps.for_each(b, [places, row], len(kept), store)
    if not keepdims:
        return result
    shape = [Axis(n, kept.index(k)) if k in kept else Axis(b.constant(1, I64)) for k, n in enumerate(extents)]
    return slicing.taken(b, result, Selection([b.constant(0, I64)] * len(kept), shape))


def _size(b: Builder, row: Struct) -> Node:
    return convert(b, tables.size_of(b, row), I64).node


def _applied(b: Builder, function: Any, *operands: Value) -> Value:
    """Return the formula of a function of items, for a use that follows at once."""
    return model.deferred(b, lambda b, items, _: b.call(function, *items), operands)[0]


def _product(b: Builder, x: Value, y: Value, /) -> Value:
    """Return the matrix product of operands with one or two axes."""
    x, y = (side if is_whole(side) else _applied(b, np.positive, side) for side in (x, y))
    left, right = tables.extents_of(x), tables.extents_of(y)
    if max(len(left), len(right)) > 2:
        raise Refusal("a matrix product takes one or two axes in kernels. Loop over the others.")
    shapes.require_equal(b, left[-1], right[0], "the lengths in this matrix product differ. Make them agree.")
    axes = [*(Axis(extent, 1) for extent in right[1:]), Axis(left[-1], 0)]
    y = slicing.taken(b, y, Selection([b.constant(0, I64)] * len(right), axes))
    if len(left) == len(right) == 2:
        x = Row.item(b, x, Struct(tuple, (slice(None), None)))
    products = _applied(b, np.multiply, x, y)
    return _reduce(UfuncFold(np.add), "a matrix product", b, products, -1, tables.dtype_of(products))


def _dot(b: Builder, a: Value, c: Value, /) -> Value:
    are_arrays = all(is_whole(side) or arrays.is_sequence(side) for side in (a, c))
    return _product(b, a, c) if are_arrays else b.call(np.multiply, a, c)


def _outer(b: Builder, x: Value, y: Value, /) -> Value:
    if any(len(b.call(np.shape, side).items) != 1 for side in (x, y)):
        raise Refusal(
            "np.outer takes two 1-D rows in kernels. Index them, or use '*' with None for new axes."
        )
    return b.call(np.multiply, item_of(b, arrays.as_array(b, x), Struct(tuple, (slice(None), None))), y)


def _norm(b: Builder, x: Value, ord: Value = None, axis: Value = None, keepdims: Value = False) -> Value:
    order = None if ord is None else constant_of(ord)
    if ord is not None and (order not in (1, 2, np.inf) or len(_axes(x, axis, "np.linalg.norm")) != 1):
        raise Refusal(
            "np.linalg.norm takes only 1, 2 or np.inf as ord, along one axis. Write out the formula."
        )
    x = x if dtype_kind(tables.dtype_of(x)) in "fc" else _converted(b, x, F64)
    if order in (1, np.inf):
        return b.call(np.sum if order == 1 else np.max, _applied(b, np.abs, x), axis, keepdims=keepdims)
    squares = _applied(b, np.real, _applied(b, np.multiply, _applied(b, np.conjugate, x), x))
    return b.call(np.sqrt, b.call(np.sum, squares, axis, keepdims=keepdims))


def _accumulate(ufunc: np.ufunc, b: Builder, a: Value, axis: Value = None) -> Value:
    if len(tables.shape_of(a)) > 1:
        raise Refusal("running totals take a 1-D row in kernels. Loop over the other axes.")
    _axes(a, axis, "a running total")
    result = model.allocate(b, tables.extents_of(a), UfuncFold(ufunc).result_type(tables.dtype_of(a)))
    return b.call(sequences.accumulate, ufunc, result, a)


def _diff(b: Builder, a: Value, n: Value = 1, axis: Value = -1) -> Value:
    if not isinstance(times := constant_of(n), int) or times < 0:
        raise Refusal("the order of np.diff must be a constant that is not negative. Write it as a literal.")
    before = (slice(None),) * _axes(a, axis, "np.diff")[0]
    for _ in range(times):
        later, earlier = (
            Row.item(b, a, Struct(tuple, (*before, part))) for part in (slice(1, None), slice(-1))
        )
        a = b.call(np.not_equal if tables.dtype_of(a).kind == "b" else np.subtract, later, earlier)
    return a


def _average(b: Builder, a: Value, axis: Value = None, weights: Value = None) -> Value:
    if weights is None:
        return b.call(np.mean, a, axis)
    if len(tables.shape_of(a)) > 1:
        raise Refusal("np.average takes weights only for a 1-D row in kernels. Write out the formula.")
    weights = weights if is_whole(weights) else _applied(b, np.positive, weights)
    if len(tables.shape_of(weights)) > 1:
        raise Refusal("np.average takes only 1-D weights in kernels. Write out the formula.")
    shapes.require_same(b, a, weights, "the weights and their row")
    products = _applied(
        b, np.multiply, _converted(b, a, F64) if tables.dtype_of(a).kind in "biu" else a, weights
    )
    return operate(b, operator.truediv, b.call(np.sum, products, axis), b.call(np.sum, weights))


def _array(b: Builder, object: Value, dtype: Value = None, *, copy: Value = True) -> Value:
    wanted = tables.dtype_of(object) if dtype is None else dtype_named(dtype, "dtype=")
    if wanted == tables.dtype_of(object) and copy is not True:
        return object
    if tables.dtype_of(object).kind == "c" and wanted.kind not in "cb":
        raise Refusal(f"a complex row cannot become {short_name(wanted)}. Take .real, .imag or abs() of it.")
    return Row.mapped(b, lambda b, items, _: cast(b, items[0], wanted), [object])


def _contiguous(b: Builder, a: Value, dtype: Value = None) -> Value:
    if changes(a) and not any(a is row for row in model.facts_of(b).made.values()):
        raise Refusal("np.ascontiguousarray of a row that changes may be a view or a copy. Use .copy().")
    return _array(b, a, dtype, copy=None)


def _integer(b: Builder, value: Value) -> Node:
    """Return an integer as an i64. The length of an operand stays the same node, and so is known again."""
    is_plain = isinstance(value, Scalar) and shapes.is_length(value.node)
    return value.node if is_plain else convert(b, exact(b, value), I64).node


def _extents(b: Builder, shape: Value) -> list[Node]:
    extents = []
    for size in arrays.to_numpy(b, shape).flat:
        if (kind := as_number(size, "a shape")[1]).kind not in "iu":
            raise Refusal(f"a shape needs integers, and got {kind}. Use int().")
        if not shapes.is_length(node := _integer(b, size)):
            shapes.require(b, b.op(Op.LE, 0, node), Fault.EXTENT, "an array cannot have a negative length.")
        extents.append(node)
    return extents


def _new(b: Builder, extents: Sequence[Node], value: Value, dtype: DType) -> Value:
    return model.allocate(b, extents, dtype) if value is None else model.filled(b, extents, value, dtype)


def _full(b: Builder, shape: Value, fill_value: Value, dtype: Value = None) -> Value:
    own = F64 if fill_value is None else as_element(fill_value, "np.full")[1].dtype
    return _new(b, _extents(b, shape), fill_value, own if dtype is None else dtype_named(dtype, "dtype="))


def _filled(value: float | None, b: Builder, shape: Value, dtype: Value = None) -> Value:
    return _full(b, shape, value, dtype)


def _full_like(b: Builder, a: Value, fill_value: Value, dtype: Value = None) -> Value:
    wanted = tables.dtype_of(a) if dtype is None else dtype_named(dtype, "dtype=")
    return _new(b, tables.extents_of(a), fill_value, wanted)


def _filled_like(value: int | None, b: Builder, a: Value, dtype: Value = None) -> Value:
    return _full_like(b, a, value, dtype)


def _arange(b: Builder, start: Value, stop: Value = None, /, *, dtype: Value = None) -> Value:
    bounds = [tables.as_index(bound) for bound in ((0, start) if stop is None else (start, stop))]
    first, last = (_integer(b, bound) for bound in bounds)
    length = last if constant_of(bounds[0]) == 0 else b.op(Op.SUB, last, first)
    if not shapes.is_length(length):
        length = b.select(b.op(Op.LT, length, 0), 0, length)
    return _array(b, model.counter(first, [length], [b.constant(1, I64)]), dtype)


_FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_RECIPES: dict[Any, UfuncFold | Statistic] = {
    **{getattr(np, nan + name): UfuncFold(u, bool(nan)) for name, u in _FOLDS.items() for nan in ("", "nan")},
    **{getattr(np, nan + name): Statistic(name, bool(nan)) for name in RULES for nan in ("", "nan")},
    **{np.amin: UfuncFold(np.minimum), np.amax: UfuncFold(np.maximum)},
    **{np.any: UfuncFold(np.logical_or), np.all: UfuncFold(np.logical_and)},
}
# Each of these handlers is for a call whose first argument is a row.
_ON_ROWS: dict[Any, Callable[..., Value]] = {
    **{function: partial(_reduce, recipe, name_of(function)) for function, recipe in _RECIPES.items()},
    np.count_nonzero: lambda b, a, axis=None: b.call(np.sum, _applied(b, np.not_equal, a, 0), axis),
    np.ptp: lambda b, a, axis=None: b.call(np.subtract, b.call(np.max, a, axis), b.call(np.min, a, axis)),
    np.average: _average,
    np.linalg.norm: _norm,
    np.cumsum: partial(_accumulate, np.add),
    np.cumprod: partial(_accumulate, np.multiply),
    np.diff: _diff,
    np.transpose: lambda b, a: Row.attribute(b, a, "T"),
    np.array: _array,
    np.copy: lambda b, a: _array(b, a),
    **dict.fromkeys((np.asarray, np.asanyarray), lambda b, a, dtype=None: _array(b, a, dtype, copy=None)),
    np.ascontiguousarray: _contiguous,
    np.real: lambda b, val: Row.attribute(b, val, "real"),
    np.imag: lambda b, val: Row.attribute(b, val, "imag"),
    np.atleast_1d: lambda b, a: a,
    np.full_like: _full_like,
    **{
        f: partial(_filled_like, x) for f, x in ((np.empty_like, None), (np.zeros_like, 0), (np.ones_like, 1))
    },
    sum: lambda b, row, /, start=0: b.call(sequences.left_sum, row, start),
    **{f: partial(lambda f, b, row, /: b.call(sequences.left_extreme, f, row), f) for f in (min, max)},
    any: lambda b, row, /: b.call(bool, b.call(np.any, row)),
    all: lambda b, row, /: b.call(bool, b.call(np.all, row)),
}
_ON_EITHER: dict[Any, Callable[..., Value]] = {
    np.matmul: _product,
    np.dot: _dot,
    np.outer: _outer,
}
# These are for a call whose sizes vary, or are large.
_OF_SIZES: dict[Any, Callable[..., Value]] = {
    np.full: _full,
    **{function: partial(_filled, x) for function, x in ((np.empty, None), (np.zeros, 0.0), (np.ones, 1.0))},
    np.arange: _arange,
}


def _find_handler(b: Builder, function: Any, args: Sequence[Value]) -> Callable[..., Value] | None:
    if function in _ON_ROWS and is_whole(args[0]):
        return _ON_ROWS[function]
    if function in _ON_EITHER and any(map(is_whole, args)):
        return _ON_EITHER[function]
    if function in _OF_SIZES and b.rows and not b.rows.stencil:
        sizes = args if function is np.arange else arrays.to_numpy(b, args[0]).ravel()
        known = list(map(constant_of, sizes))
        is_large = None in known or (function is not np.arange and math.prod(known) > _MAX_REGISTERS)
        return _OF_SIZES[function] if is_large else None
    return None


def call_on_rows(b: Builder, function: Value, args: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
    """Return the result of a function that takes or makes a whole row, or else NotImplemented."""
    given = *args, *keywords.values()
    if not (args and isinstance(function, _FUNCTIONS) and (b.rows or any(map(is_whole, given)))):
        return NotImplemented
    if handler := _find_handler(b, function, args):
        try:
            inspect.signature(handler).bind(b, *args, **keywords)
        except TypeError as error:
            raise Refusal(f"{name_of(function)}() of a row: {error}. Check the call.") from None
        return handler(b, *args, **keywords)
    if (at := _LOOKUPS.get(function, len(args))) < len(args) and is_whole(args[at]):
        own = [at]
    elif any(map(is_whole, given)) and (is_elementwise(function) or function in _ELEMENTWISE):
        own = [k for k, value in enumerate(given) if is_whole(value) or arrays.is_sequence(value)]
    else:
        return NotImplemented
    rest = [k for k in range(len(given)) if k not in own]
    names = list(keywords)

    def on_items(b: Builder, items: Sequence[Value], others: Sequence[Value]) -> Value:
        values = [value for _, value in sorted(zip(own + rest, [*items, *others], strict=True))]
        return b.call(function, *values[: len(args)], **dict(zip(names, values[len(args) :], strict=True)))

    return Row.mapped(b, on_items, [given[k] for k in own], [given[k] for k in rest])
