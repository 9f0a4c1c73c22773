"""The functions that cast, round, bound or choose one number, and the typing of `math`'s own."""

import math
import operator
import re
from collections.abc import Callable
from functools import partial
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
    int_range,
    parts_of,
)
from gompute_py.frontend import ufuncs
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
from gompute_py.frontend.constructs import creation
from gompute_py.frontend.constructs.masks import as_element_array
from gompute_py.frontend.library_calls.arguments import real_number
from gompute_py.frontend.objects import attribute_of, dtype_named
from gompute_py.frontend.operators import operate
from gompute_py.frontend.results import strengthened
from gompute_py.frontend.values import (
    Refusal,
    Struct,
    Value,
    as_element,
    as_number,
    constant_of,
    is_literal,
    is_time,
    number_type,
    promoted,
    weak,
    weakened,
)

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


def numpy_cast(dtype: DType, b: Builder, x: Value = 0, /) -> Value:
    return cast(b, _python_cast(WEAK_FLOAT, b, x) if isinstance(x, str) else x, dtype)


def _complex(kind: ScalarType, b: Builder, real: Value = 0, imag: Value = None) -> Value:
    if imag is None:
        return as_type(b, real, kind)
    parts = (convert(b, real_number(x, "complex()")[0], parts_of(kind.dtype)[0]) for x in (real, imag))
    return as_type(b, join_complex(*parts), kind)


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


def float_function(name: str, loop: ufuncs.Loop | np.ufunc, b: Builder, *xs: Value) -> Value:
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
    result = float_function("math.log", np.log, b, x)
    return result if base is None else operate(b, operator.truediv, result, _log(b, base))


def _hypot(b: Builder, first: Value, /, *rest: Value) -> Value:
    result = float_function("math.hypot", np.positive if rest else np.fabs, b, first)
    for x in rest:
        result = float_function("math.hypot", np.hypot, b, result, x)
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


HANDLERS: dict[Any, Callable[..., Value]] = {
    round: _round,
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
}
HANDLERS |= {cls: partial(_python_cast, kind) for cls, kind in WEAK_TYPES.items()}
HANDLERS |= {np.dtype(code).type: partial(numpy_cast, dtype_named(code, "")) for code in "qQ"}
HANDLERS |= {dtype.type: partial(numpy_cast, dtype) for dtype in ELEMENT_TYPES}
HANDLERS |= {dtype.type: partial(_complex, ScalarType(dtype)) for dtype in (C64, C128)}
HANDLERS[complex] = partial(_complex, WEAK_COMPLEX)
