"""Python's built-in functions, apart from those that cast or round a number."""

import operator
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import GeneratorType
from typing import Any

import numpy as np

from gompute_py.core.dtypes import WEAK_INT
from gompute_py.fingerprint.captures import find_user_method
from gompute_py.fingerprint.origins import is_foreign
from gompute_py.frontend import slicing, tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import as_type, choose, truth
from gompute_py.frontend.constructs import arrays, records
from gompute_py.frontend.constructs.masks import comes_from_row, is_surely_array
from gompute_py.frontend.iterators import Columns, consume_all, is_zipped_loop, items_in, make_iterator
from gompute_py.frontend.objects import Builtin, attribute_of
from gompute_py.frontend.operators import combined, operate
from gompute_py.frontend.values import (
    Method,
    PythonError,
    Refusal,
    Struct,
    Subclassed,
    Text,
    Value,
    as_number,
    constant_of,
    describe,
    is_literal,
    is_tuple,
    kind_of,
    number_type,
    weak,
)
from gompute_py.ir.program import Op

_MAX_ZIPPED = 128  # A longer range stays a loop inside `zip` or `enumerate`.
_ENDLESS = 1 << 62
_NO_DEFAULT, _ABSENT = object(), object()


def _range(b: Builder, first: Value, second: Value = None, step: Value = 1, /) -> Struct:
    bounds = []
    for bound in (0, first, step) if second is None else (first, second, step):
        bound, kind = as_number(bound, "range")
        if kind.kind not in "biu":
            raise Refusal(f"range needs integers, and got {kind}. Use int().")
        bounds.append(as_type(b, bound, WEAK_INT))
    if constant_of(bounds[2]) == 0:
        raise Refusal("the step of a range cannot be zero. Use another step.")
    return Struct(range, tuple(bounds))


def _extreme(name: str, better: Callable[..., Any], b: Builder, first: Value, /, *rest: Value) -> Value:
    candidates = (first, *rest) if rest else items_in(b, first, f"{name} of one argument")
    if not candidates:
        raise Refusal(f"{name} of an empty tuple has no value. Give it an item.")
    best = candidates[0]
    for candidate in candidates[1:]:
        best = choose(b, truth(b, operate(b, better, candidate, best)), candidate, best, name)
    return best


def _sum(b: Builder, items: Value, /, start: Value = 0) -> Value:
    for item in items_in(b, items, "sum"):
        start = operate(b, operator.add, start, item)
    return start


def _test_items(name: str, op: Op, b: Builder, iterable: Value, /) -> Value:
    return weak(combined(b, op, [truth(b, x) for x in items_in(b, consume_all(b, iterable, name), name)]))


def _is_long(value: Value) -> bool:
    """Return whether a value is a range or a table that a loop must run over, and cannot unroll."""
    if not (isinstance(value, Struct) and value.cls is range):
        return tables.is_table(value) or is_zipped_loop(value)
    bounds = [constant_of(bound) for bound in value.items]
    return None in bounds or len(range(*bounds)[: _MAX_ZIPPED + 1]) > _MAX_ZIPPED


def _zip(b: Builder, *sources: Value, strict: Value = False) -> Struct:
    is_counted = [_is_long(x) or (isinstance(x, Struct) and x.cls is range) for x in sources]
    if any(map(_is_long, sources)) and all(is_counted) and strict is False:
        return make_iterator(b, zip, Struct(Columns, sources))
    columns = [items_in(b, source, "zip", live=True) for source in sources]
    if strict and len({len(column) for column in columns}) > 1:
        raise Refusal("zip(strict=True) got tuples of different lengths. Make them match.")
    return make_iterator(
        b, zip, Struct(tuple, tuple(Struct(tuple, row) for row in zip(*columns, strict=False)))
    )


def _enumerate(b: Builder, iterable: Value, start: Value = 0) -> Struct:
    if _is_long(iterable):
        return make_iterator(b, enumerate, Struct(Columns, (_range(b, start, _ENDLESS), iterable)))
    items = items_in(b, iterable, "enumerate", live=True)
    pairs = ((operate(b, operator.add, start, i), item) for i, item in enumerate(items))
    return make_iterator(b, enumerate, Struct(tuple, tuple(Struct(tuple, pair) for pair in pairs)))


def _map(b: Builder, function: Value, first: Value, /, *rest: Value) -> Struct:
    """Return the iterator of `map`, which calls the function only when its items are needed."""

    def results(b: Builder) -> Struct:
        rows = items_in(b, _zip(b, first, *rest), "map")
        return Struct(tuple, tuple(b.call(function, *row.items) for row in rows))

    return make_iterator(b, GeneratorType, Builtin("map", results))


def _length(b: Builder, obj: Value, /) -> Value:
    if tables.is_table(obj):
        return tables.length_of(obj)
    if arrays.is_array(obj):
        return arrays.geometry_of(obj).shape[0]
    if number_type(obj):
        error = Refusal if comes_from_row(b, obj) else partial(PythonError, TypeError)
        raise error("a kernel sees one element, which has no length. Pass the length as an argument.")
    return len(obj if type(obj) is str else items_in(b, obj, "len", live=True))


def _get_attribute(b: Builder, owner: Value, name: Value, default: Value = _NO_DEFAULT, /) -> Value:
    if type(name) is not str:
        raise Refusal(
            f"an attribute's name must be a string, and is {describe(name)}. Write it as a literal."
        )
    try:
        return attribute_of(b, owner, name, b.read_attribute)
    except PythonError as error:
        if default is _NO_DEFAULT or error.cls is not AttributeError:
            raise
        return default


def _has_attribute(b: Builder, owner: Value, name: Value, /) -> bool:
    if kind_of(owner) is records.Record:
        return hasattr(np.record, name) or name in records.field_names(owner)
    if type(name) is str and (number_type(owner) or kind_of(owner) or owner is None or type(owner) is str):
        return hasattr(_type(b, owner), name)
    return _get_attribute(b, owner, name, _ABSENT) is not _ABSENT


def _text(b: Builder, value: Value = "", /) -> Value:
    return str(value) if value is None or type(value) is str or is_literal(value) else Struct(Text, ())


def _reversed(b: Builder, items: Value, /) -> Struct:
    if is_tuple(items) and b.user_method(items.cls, "__reversed__"):
        raise Refusal(f"{items.cls.__name__} defines __reversed__, which kernels do not call. Slice it.")
    if isinstance(items, Struct) and items.cls is range and constant_of(items.items[2]) == 1:
        start, stop = (operate(b, operator.sub, bound, 1) for bound in items.items[:2])
        return make_iterator(b, reversed, Struct(range, (stop, start, -1)))
    return make_iterator(b, reversed, Struct(tuple, items_in(b, items, "reversed", live=True)[::-1]))


def _type(b: Builder, x: Value, /) -> type:
    if kind := number_type(x):
        return kind.python_type if kind.weak else np.ndarray if is_surely_array(b, x) else kind.dtype.type
    if container := kind_of(x):
        return container.python_type
    return x.cls if isinstance(x, Struct | Subclassed) else type(x)


def _isinstance(b: Builder, x: Value, classes: Value, /) -> bool:
    options = classes.items if is_tuple(classes) else (classes,)
    if not all(isinstance(option, type) for option in options):
        raise Refusal("isinstance needs a class or a tuple of classes. Name one, such as np.floating.")
    cls = _type(b, x)
    for option in options:
        if find_user_method(type(option), "__instancecheck__"):
            raise Refusal(
                f"{option.__name__} has an __instancecheck__, which kernels do not call. Name a plain class."
            )
        if (
            number_type(x)
            and cls in option.__mro__[1:]
            and not (is_foreign(option) or issubclass(option, Enum))
        ):
            raise Refusal(
                f"a kernel sees a {option.__name__} as a plain {describe(x)}. Test it outside the kernel."
            )
    return issubclass(cls, options)


HANDLERS: dict[Any, Callable[..., Value]] = {
    range: _range,
    min: partial(_extreme, "min", operator.lt),
    max: partial(_extreme, "max", operator.gt),
    pow: lambda b, base, exp: operate(b, operator.pow, base, exp),
    sum: _sum,
    any: partial(_test_items, "any", Op.OR),
    all: partial(_test_items, "all", Op.AND),
    len: _length,
    map: _map,
    str: _text,
    repr: lambda b, value, /: Struct(Text, ()),
    getattr: _get_attribute,
    hasattr: _has_attribute,
    callable: lambda b, x, /: isinstance(x, Method | Builtin) or hasattr(x, "code") or callable(x),
    tuple: lambda b, xs, /: Struct(tuple, items_in(b, xs, "tuple")),
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
    slice: slicing.make_slice,
    type: _type,
    isinstance: _isinstance,
}
