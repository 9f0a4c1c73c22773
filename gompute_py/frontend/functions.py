"""The functions that a kernel may call: built-ins, `math`, NumPy's, and our own intrinsics."""

import math
import operator
import re
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import GeneratorType, ModuleType
from typing import Any

import numpy as np

from gompute_py.core import intrinsics
from gompute_py.core.dtypes import (
    BOOL,
    C64,
    C128,
    ELEMENT_TYPES,
    F64,
    I32,
    I64,
    WEAK_COMPLEX,
    WEAK_FLOAT,
    WEAK_INT,
    WEAK_TYPES,
    DType,
    ScalarType,
    bfloat16,
    int_range,
    is_bfloat16_class,
    parts_of,
)
from gompute_py.core.tables import claim, store
from gompute_py.fingerprint.captures import find_user_method
from gompute_py.fingerprint.origins import find_scipy_ufunc, is_foreign, is_numpy_ufunc
from gompute_py.frontend import raw, slicing, tables, times, ufuncs
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import (
    as_type,
    cast,
    choose,
    convert,
    exact,
    join_complex,
    split_complex,
    truth,
)
from gompute_py.frontend.constructs import arrays, creation, dicts, exceptions, instances, lists, records
from gompute_py.frontend.constructs.masks import as_element_array, comes_from_row, is_surely_array
from gompute_py.frontend.iterators import (
    Columns,
    consume_all,
    is_zipped_loop,
    items_in,
    make_iterator,
)
from gompute_py.frontend.library_calls import (
    numpy_math,
    numpy_sequences,
    python_math,
    random_numbers,
    special,
)
from gompute_py.frontend.library_calls.arguments import real_number
from gompute_py.frontend.objects import Builtin, attribute_of, dtype_named, item_at
from gompute_py.frontend.operators import OPERATORS, combined, operate
from gompute_py.frontend.results import strengthened
from gompute_py.frontend.values import (
    Method,
    PythonError,
    Refusal,
    Struct,
    Subclassed,
    Text,
    Value,
    as_element,
    as_number,
    constant_of,
    describe,
    is_literal,
    is_time,
    is_tuple,
    kind_of,
    number_type,
    promoted,
    strong,
    weak,
    weakened,
)
from gompute_py.ir.math_functions import Math, signatures
from gompute_py.ir.program import Op, Update
from gompute_py.mathlib import catalog, formats

Handler = Callable[..., Value]

_CONSTRUCTS = arrays.HANDLERS | creation.HANDLERS | dicts.HANDLERS | exceptions.HANDLERS | lists.HANDLERS
_CONSTRUCTS |= instances.HANDLERS
_MAX_ZIPPED = 128  # A longer range stays a loop inside `zip` or `enumerate`.
_ENDLESS = 1 << 62
_NO_DEFAULT, _ABSENT = object(), object()
_SPECIAL_FLOAT = re.compile(r"[+-]?(inf|infinity|nan)", re.IGNORECASE)


def _known_integer(value: Value, user: str) -> int:
    known = constant_of(value)
    if not isinstance(known, int):
        raise Refusal(f"{user} must be an integer constant. Write it as a literal or a module constant.")
    return known


def _python_cast(kind: ScalarType, b: Builder, x: Value = 0, /) -> Value:
    if isinstance(x, str) and _SPECIAL_FLOAT.fullmatch(x) and kind.kind == "f":
        return float(x)
    if type(x) is float and kind == WEAK_INT and math.isfinite(x):
        return int(x)
    return weak(truth(b, x)) if kind.dtype == BOOL else as_type(b, x, kind)


def _numpy_cast(dtype: DType, b: Builder, x: Value = 0, /) -> Value:
    return cast(b, _python_cast(WEAK_FLOAT, b, x) if isinstance(x, str) else x, dtype)


def _complex(kind: ScalarType, b: Builder, real: Value = 0, imag: Value = None) -> Value:
    if imag is None:
        return as_type(b, real, kind)
    parts = (convert(b, real_number(x, "complex()")[0], parts_of(kind.dtype)[0]) for x in (real, imag))
    return as_type(b, join_complex(*parts), kind)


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


def _to_integer(ufunc: np.ufunc, b: Builder, x: Value, /) -> Value:
    x, kind = real_number(x, ufunc.__name__)
    whole = as_type(b, ufuncs.apply(b, ufunc, x), kind) if kind.kind == "f" else x
    return _python_cast(WEAK_INT, b, whole)


def _np_round(b: Builder, a: Value, decimals: Value = 0) -> Value:
    a, kind = as_number(a, "round")
    if kind.kind == "c":
        parts = split_complex(convert(b, a, kind.dtype)).items
        return join_complex(*(_np_round(b, part, decimals) for part in parts))
    digits = _known_integer(decimals, "the number of digits")
    if kind.kind != "f" and digits >= 0:
        return convert(b, a, kind.dtype)
    if abs(digits) > 22:
        raise Refusal("round takes at most 22 digits, the largest exact power of ten. Use fewer.")
    a = convert(b, a, kind.dtype if kind.kind == "f" else F64)
    there, back = (np.multiply, np.true_divide) if digits >= 0 else (np.true_divide, np.multiply)
    scale = float(10 ** abs(digits))
    whole = ufuncs.apply(b, np.rint, ufuncs.apply(b, there, a, scale))
    return convert(b, ufuncs.apply(b, back, whole, scale), kind.dtype)


def _round(b: Builder, number: Value, ndigits: Value = None) -> Value:
    if ndigits is None:
        return _to_integer(np.rint, b, number)
    return as_type(b, _np_round(b, number, ndigits), real_number(number, "round")[1])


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


def _type_info(info: Callable[[Any], Any], b: Builder, dtype: Value) -> Value:
    try:
        return info(dtype_named(dtype, f"np.{info.__name__}"))
    except ValueError:
        raise Refusal(
            f"np.{info.__name__} does not describe this type. Pick finfo or iinfo to match."
        ) from None


def _where(b: Builder, condition: Value, x: Value = None, y: Value = None, /) -> Value:
    if x is None and y is None:
        return creation.nonzero(b, condition)
    kind = promoted([as_element(side, "np.where")[1] for side in (x, y)], "np.where")
    if kind == WEAK_INT:
        chosen = strengthened(b, choose(b, truth(b, condition), x, y, "np.where"))
    else:
        chosen = choose(
            b, truth(b, condition), convert(b, x, kind.dtype), convert(b, y, kind.dtype), "np.where"
        )
    return as_element_array(b, chosen) if b.is_in_users_code() else chosen


def _clip(b: Builder, a: Value, a_min: Value = None, a_max: Value = None, **named: Value) -> Value:
    a, kind = (a, a.type) if is_time(a) else real_number(a, "np.clip")
    bounds = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise Refusal(f"np.clip has no argument '{next(iter(named))}' in kernels. Remove it.")
    a = convert(b, exact(b, a), kind.dtype)
    for bound, ufunc, within, edge in zip(bounds, (np.maximum, np.minimum), (max, min), (0, 1), strict=True):
        if bound is None:
            continue
        # As in NumPy, a weak bound beyond an integer type's range is no bound.
        if kind.kind in "iu" and number_type(bound) == WEAK_INT:
            limit = int_range(kind.dtype)[edge]
            if is_literal(bound):
                bound = within(bound, limit)
            elif kind.dtype.itemsize < 8:
                bound = b.call(within, bound, limit)
        a = _bounded(b, ufunc, a, bound)
    return a


def _bounded(b: Builder, ufunc: np.ufunc, a: Value, bound: Value) -> Value:
    """Apply one of the bounds of `np.clip`. As in torch, a value that is on it keeps all of its slope."""
    result, beyond = (
        ufuncs.apply(b, ufunc, a, bound, name="np.clip"),
        np.less if ufunc is np.maximum else np.greater,
    )
    if result.type.kind != "f":
        return result
    return b.sloped_as(result, lambda: choose(b, ufuncs.apply(b, beyond, a, bound).node, bound, a, "np.clip"))


def _float_function(name: str, loop: ufuncs.Loop | np.ufunc, b: Builder, *xs: Value) -> Value:
    """Apply a function with the typing of `math`: a float keeps its type, and all else is a weak float."""
    values, types = zip(*(real_number(x, name) for x in xs), strict=True)
    kind = intrinsics.math_type(*types)
    if loop is np.power:
        b.require_literal(values[1])
    found = ufuncs.loop_for(loop, "f", values) if isinstance(loop, np.ufunc) else loop
    assert found is not None
    is_test = isinstance(loop, np.ufunc) and loop.types[0].endswith("?")
    result = ufuncs.run_loop(b, found, values, (*[kind.dtype] * len(xs), BOOL if is_test else kind.dtype))
    return weakened(result) if kind.weak or is_test else result


def _log(b: Builder, x: Value, base: Value = None, /) -> Value:
    result = _float_function("math.log", np.log, b, x)
    return result if base is None else operate(b, operator.truediv, result, _log(b, base))


def _hypot(b: Builder, first: Value, /, *rest: Value) -> Value:
    result = _float_function("math.hypot", np.positive if rest else np.fabs, b, first)
    for x in rest:
        result = _float_function("math.hypot", np.hypot, b, result, x)
    return result


def _ldexp(b: Builder, x: Value, i: Value, /) -> Value:
    kind = intrinsics.math_type(real_number(x, "math.ldexp")[1])
    i, exponent = as_number(exact(b, i), "math.ldexp")
    if exponent.kind not in "biu":
        raise Refusal(f"math.ldexp needs an integer exponent, and got {exponent}. Use int().")
    i = convert(b, i, I32 if np.can_cast(exponent.dtype, I32) else I64)
    return as_type(b, ufuncs.apply(b, np.ldexp, convert(b, x, kind.dtype), i), kind)


def _frexp(b: Builder, x: Value, /) -> Struct:
    kind = intrinsics.math_type(real_number(x, "math.frexp")[1])
    fraction, exponent = ufuncs.apply(b, np.frexp, convert(b, x, kind.dtype)).items
    return Struct(tuple, (as_type(b, fraction, kind), as_type(b, exponent, WEAK_INT)))


def _rarely(b: Builder, condition: Value, /) -> Value:
    b.rare.add(truth(b, condition))
    return condition


def _in_any_lane(b: Builder, condition: Value, /) -> Value:
    return strong(b.op(Op.ANY, truth(b, condition)))


def _lookup(b: Builder, table: Value, index: Value, /) -> Value:
    size = len(table.items)
    assert size.bit_count() == 1
    return item_at(b, table.items, b.op(Op.AND, index.node, size - 1))


def _ufunc(ufunc: np.ufunc, b: Builder, *xs: Value) -> Value:
    return ufuncs.apply(b, ufunc, *xs)


def _with_arity(count: int, handler: Handler) -> Handler:
    """Wrap a handler in a signature that a call with the wrong number of arguments fails to bind to."""
    fixed: list[Handler] = [
        lambda b, x, /: handler(b, x),
        lambda b, x, y, /: handler(b, x, y),
        lambda b, x, y, z, /: handler(b, x, y, z),
    ]
    return fixed[count - 1]


def _handlers() -> dict[Any, Handler]:
    table: dict[Any, Handler] = {
        range: _range,
        min: partial(_extreme, "min", operator.lt),
        max: partial(_extreme, "max", operator.gt),
        pow: lambda b, base, exp: operate(b, operator.pow, base, exp),
        round: _round,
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
        np.where: _where,
        np.clip: _clip,
        np.round: _np_round,
        np.around: _np_round,
        np.real: lambda b, z: attribute_of(b, as_number(z, "np.real")[0], "real", getattr),
        np.imag: lambda b, z: attribute_of(b, as_number(z, "np.imag")[0], "imag", getattr),
        np.finfo: partial(_type_info, np.finfo),
        np.iinfo: partial(_type_info, np.iinfo),
        math.floor: partial(_to_integer, np.floor),
        math.ceil: partial(_to_integer, np.ceil),
        math.trunc: partial(_to_integer, np.trunc),
        math.log: _log,
        math.hypot: _hypot,
        math.ldexp: _ldexp,
        math.frexp: _frexp,
        intrinsics.fma: _with_arity(3, partial(_float_function, "g.fma", ufuncs.native(Op.FMA))),
        formats.in_any_lane: _in_any_lane,
        formats.lookup: _lookup,
        formats.operation: lambda b, name, x, /: b.math(Math[name], x.node),
        formats.rarely: _rarely,
        formats.sloped_as: lambda b, value, model, /: b.sloped_as(value, lambda: model),
        store: partial(tables.update, Update.STORE),
        claim: partial(tables.update, Update.MAX),
    }
    table |= raw.HANDLERS | _CONSTRUCTS
    table |= numpy_math.HANDLERS | numpy_sequences.HANDLERS | python_math.HANDLERS | special.HANDLERS
    table |= random_numbers.HANDLERS | times.HANDLERS
    table |= {cls: partial(_python_cast, kind) for cls, kind in WEAK_TYPES.items()}
    table |= {np.dtype(code).type: partial(_numpy_cast, dtype_named(code, "")) for code in "qQ"}
    table |= {dtype.type: partial(_numpy_cast, dtype) for dtype in ELEMENT_TYPES}
    table |= {dtype.type: partial(_complex, ScalarType(dtype)) for dtype in (C64, C128)}
    table[complex] = partial(_complex, WEAK_COMPLEX)
    table |= {u: _with_arity(u.nin, partial(_ufunc, u)) for u in ufuncs.SUPPORTED}
    for function in OPERATORS:
        unary = function in (operator.neg, operator.pos, operator.invert, operator.not_, abs)
        table[function] = _with_arity(1 if unary else 2, lambda b, *xs, f=function: operate(b, f, *xs))
    for function, source in catalog.MATH_FUNCTIONS.items():
        loop = source if isinstance(source, np.ufunc) else ufuncs.from_library(source)
        count = source.nin if isinstance(source, np.ufunc) else len(signatures(source)[0][0])
        table[function] = _with_arity(count, partial(_float_function, name_of(function), loop))
    return table


def name_of(function: Any) -> str:
    if not hasattr(function, "__name__"):
        return f"calling a {type(function).__name__}"
    name = function.__name__
    if find_scipy_ufunc(function):
        return f"scipy.special.{name}"
    if isinstance(function, np.ufunc):
        return f"np.{name}" if is_numpy_ufunc(function) else f"the ufunc '{name}'"
    if not isinstance(owner := getattr(function, "__self__", None), ModuleType | type | None):
        return f"{type(owner).__name__}.{name}"
    module = getattr(function, "__module__", None) or "builtins"
    if module.startswith(("numpy.random", "numpy.linalg", "numpy.fft", "numpy.ma.")):
        return f"np.{module.split('.')[1]}.{name}"
    prefix = {"builtins": "", "numpy": "np.", "gompute_py": "g."}.get(module.partition(".")[0], f"{module}.")
    return f"{prefix}{name}"


def _takes_containers(function: Any) -> bool:
    return (
        function in _CONSTRUCTS or function in OPERATORS or getattr(function, "__module__", "") == "builtins"
    )


# By id, because a kernel may call an object that cannot be hashed.
BUILTINS = {
    id(function): Builtin(name_of(function), handler, _takes_containers(function))
    for function, handler in _handlers().items()
}


def find_builtin(function: Any) -> Builtin | None:
    """Return the compiler's own version of a function, if it has one."""
    if isinstance(function, Builtin):
        return function
    if (ufunc := find_scipy_ufunc(function)) and ufunc.__name__ in special.SCIPY_NAMES:
        return Builtin(name_of(ufunc), _with_arity(ufunc.nin, partial(special.apply_scipy, ufunc)))
    if is_bfloat16_class(function):
        return Builtin("g.bf16", partial(_numpy_cast, bfloat16()))
    return BUILTINS.get(id(function))


def is_elementwise(function: Value) -> bool:
    """Return whether a function of NumPy's takes an array one item at a time."""
    is_cast = isinstance(function, type) and issubclass(function, np.generic)
    return (
        is_cast or isinstance(function, np.ufunc) or any(function is f for f in (np.where, np.clip, np.round))
    )


def python_errors(function: Value, args: tuple[Value, ...]) -> tuple[type[Exception], ...]:
    """Return what a function may raise in Python for these operands, where in a kernel it gives a number."""
    if function is int or function is round:
        may_raise = any(kind.kind == "f" for kind in map(number_type, args) if kind)
    else:
        is_test = getattr(function, "__name__", "").startswith(("is", "fabs", "copysign"))
        may_raise = getattr(function, "__module__", "") in ("math", "cmath") and not is_test
    return (ValueError, OverflowError, ZeroDivisionError) if may_raise else ()
