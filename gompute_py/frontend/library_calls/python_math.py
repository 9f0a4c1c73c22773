"""The functions of `math` and `cmath` that no ufunc does alone, and `functools.reduce`."""

import cmath
import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gompute_py.core import intrinsics
from gompute_py.core.dtypes import F64, U64, WEAK_COMPLEX, WEAK_FLOAT, WEAK_INT, DType, parts_of, promote
from gompute_py.frontend import ufuncs
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import as_type, convert, exact, parts_as, split_complex, truth
from gompute_py.frontend.library_calls.arguments import real_number, whole_number
from gompute_py.frontend.operators import operate
from gompute_py.frontend.values import (
    Refusal,
    Scalar,
    Struct,
    Value,
    as_number,
    constant_of,
    is_literal,
    is_unsigned,
    weak,
    weakened,
)
from gompute_py.ir.program import Fault
from gompute_py.mathlib import catalog, multiword, neighbours, whole_numbers
from gompute_py.mathlib.complexes import exponentials

_MAX_SUMMED = 48  # An exact sum's code grows with the square of its length.
_MAX_FOLDED = 1000  # the most factors that are multiplied at compile time
_MISSING = object()


def _integer(b: Builder, x: Value, user: str) -> Value:
    x, _ = whole_number(x, user)
    return known if (known := constant_of(x)) is not None else as_type(b, x, WEAK_INT)


def _check_not_negative(b: Builder, x: Value, user: str) -> None:
    if is_literal(x) and x < 0:
        raise Refusal(f"{user} is not defined for {x}. Pass a number that is not negative.")
    b.fail_if(truth(b, operate(b, operator.lt, x, 0)), Fault.NEGATIVE_ARGUMENT)


def _count(b: Builder, x: Value, user: str) -> Value:
    _check_not_negative(b, x := _integer(b, x, user), user)
    return x


def _magnitude(b: Builder, x: Value) -> Value:
    """Return the size of a Python integer as a u64."""
    if is_literal(x) or is_unsigned(x):
        return convert(b, abs(x) if is_literal(x) else exact(b, x), U64)
    return b.call(whole_numbers.magnitude, convert(b, exact(b, x), WEAK_INT.dtype))


def _gcd(b: Builder, /, *integers: Value) -> Value:
    values = [_integer(b, x, "math.gcd") for x in integers]
    if all(map(is_literal, values)):
        return math.gcd(*values)
    result = weakened(functools.reduce(partial(ufuncs.apply, b, np.gcd), map(partial(_magnitude, b), values)))
    if is_literal(result) or any(map(is_unsigned, values)):
        return result
    return Scalar(WEAK_INT, parts_as(b, result, WEAK_INT))


def _lcm(b: Builder, /, *integers: Value) -> Value:
    result: Value = 1
    for x in (_integer(b, x, "math.lcm") for x in integers):
        if is_literal(result) and is_literal(x):
            result = math.lcm(result, x)
        else:
            factor = operate(b, operator.floordiv, operate(b, abs, x), _gcd(b, result, x))
            result = operate(b, operator.mul, result, factor)
    return result


def _isqrt(b: Builder, n: Value, /) -> Value:
    if is_literal(n := _count(b, n, "math.isqrt")):
        return math.isqrt(n)
    return as_type(b, b.call(whole_numbers.isqrt, convert(b, exact(b, n), U64)), WEAK_INT)


def _choices(function: Callable[[int, int], int], user: str, b: Builder, n: Value, k: Value, /) -> Value:
    n, k = _count(b, n, user), _count(b, k, user)
    if is_literal(n) and is_literal(k) and min(n, k, n - k if function is math.comb else k) <= _MAX_FOLDED:
        return function(n, k)
    return b.call(whole_numbers.comb if function is math.comb else whole_numbers.perm, n, k)


def _double(b: Builder, x: Value, user: str) -> Scalar:
    return convert(b, real_number(x, user)[0], F64)


def _fsum(b: Builder, seq: Value, /) -> Value:
    terms = tuple(_double(b, x, "math.fsum") for x in b.call(tuple, seq).items)
    known = [constant_of(x) for x in terms]
    if None not in known and math.isfinite(sum(map(abs, known))):
        return math.fsum(known)
    if len(terms) > _MAX_SUMMED:
        raise Refusal(f"math.fsum takes at most {_MAX_SUMMED} numbers that vary. Use sum().")
    total = b.call(multiword.rounded_sum, Struct(tuple, terms))
    return weakened(b.sloped_as(total, lambda: b.call(sum, Struct(tuple, terms))))


def _paired(b: Builder, p: Value, q: Value, user: str) -> list[tuple[Value, Value]]:
    first, second = b.call(tuple, p).items, b.call(tuple, q).items
    if len(first) != len(second):
        raise Refusal(f"{user} got sequences of {len(first)} and {len(second)} numbers. Make them match.")
    return list(zip(first, second, strict=True))


def _sumprod(b: Builder, p: Value, q: Value, /) -> Value:
    """Python keeps extra bits for its own floats, and adds up any other products as they are."""
    pairs = _paired(b, p, q, "math.sumprod")
    types = [[as_number(x, "math.sumprod")[1] for x in pair] for pair in pairs]
    precise = {x.weak and y.weak and promote(x, y) == WEAK_FLOAT for x, y in types}
    if len(precise) > 1:
        raise Refusal(
            "math.sumprod mixes Python's floats with other products. Cast each number with float()."
        )
    if precise == {True}:
        columns = (tuple(convert(b, x, F64) for x in column) for column in zip(*pairs, strict=True))
        total = b.call(multiword.dot, *(Struct(tuple, column) for column in columns))
        return weakened(b.sloped_as(total, lambda: convert(b, _plain_dot(b, pairs), F64)))
    return _plain_dot(b, pairs)


def _plain_dot(b: Builder, pairs: list[tuple[Value, Value]]) -> Value:
    products = (operate(b, operator.mul, x, y) for x, y in pairs)
    return functools.reduce(partial(operate, b, operator.add), products, 0)


def _dist(b: Builder, p: Value, q: Value, /) -> Value:
    pairs = _paired(b, p, q, "math.dist")
    kind = intrinsics.math_type(*(real_number(x, "math.dist")[1] for pair in pairs for x in pair))
    gaps = [operate(b, operator.sub, as_type(b, x, kind), as_type(b, y, kind)) for x, y in pairs]
    return b.call(math.hypot, *gaps) if gaps else 0.0


def _reduce(b: Builder, function: Value, iterable: Value, initial: Value = _MISSING, /) -> Value:
    items = (initial,) * (initial is not _MISSING) + b.call(tuple, iterable).items
    if not items:
        raise Refusal("functools.reduce of an empty sequence has no value. Give it an initial one.")
    return functools.reduce(partial(b.call, function), items)


def _modf(b: Builder, x: Value, /) -> Struct:
    kind = intrinsics.math_type(real_number(x, "math.modf")[1])
    parts = ufuncs.apply(b, np.modf, convert(b, x, kind.dtype)).items
    return Struct(tuple, tuple(as_type(b, part, kind) for part in parts))


def _nextafter(b: Builder, x: Value, y: Value, /, *, steps: Value = None) -> Value:
    x, y = (_double(b, value, "math.nextafter") for value in (x, y))
    if steps is None:
        return weakened(ufuncs.apply(b, np.nextafter, x, y))
    count = _count(b, steps, "math.nextafter")
    count = convert(b, min(count, 2**64 - 1) if is_literal(count) else exact(b, count), U64)
    return weakened(b.call(neighbours.stepped_toward, x, y, count))


def _isclose(user: str, check: Callable[[Value, str], tuple[Value, Any]]) -> Callable[..., Value]:
    def handler(
        builder: Builder, /, a: Value, b: Value, *, rel_tol: Value = 1e-9, abs_tol: Value = 0.0
    ) -> Value:
        dtype: DType = functools.reduce(np.promote_types, (check(x, user)[1].dtype for x in (a, b)), F64)
        tolerances = [weakened(_double(builder, x, user)) for x in (rel_tol, abs_tol)]
        for tolerance in tolerances:
            _check_not_negative(builder, tolerance, f"the tolerance of {user}")
        numbers = (convert(builder, x, dtype) for x in (a, b))
        return weak(truth(builder, builder.call(neighbours.are_close, *numbers, *tolerances)))

    return handler


def _complex_function(user: str, ufunc: np.ufunc, b: Builder, z: Value, /) -> Value:
    """Apply a function with the typing of `cmath`: a float keeps its width, and all else is weak."""
    kind = as_number(z, user)[1]
    kind = promote(kind, WEAK_COMPLEX) if kind.kind in "fc" or ufunc is np.exp else WEAK_COMPLEX
    result = ufuncs.apply(b, ufunc, convert(b, z, kind.dtype))
    return weakened(result) if kind.weak or result.type.kind == "b" else result


def _complex_log(b: Builder, z: Value, base: Value = None, /) -> Value:
    result = _complex_function("cmath.log", np.log, b, z)
    return result if base is None else operate(b, operator.truediv, result, _complex_log(b, base))


def _phase(b: Builder, z: Value, /) -> Value:
    z = _complex_function("cmath.phase", np.positive, b, z)
    kind = as_number(z, "cmath.phase")[1]
    angle = ufuncs.apply(b, np.arctan2, *split_complex(convert(b, z, kind.dtype)).items[::-1])
    return weakened(angle) if kind.weak else angle


def _polar(b: Builder, z: Value, /) -> Struct:
    return Struct(tuple, (_complex_function("cmath.polar", np.absolute, b, z), _phase(b, z)))


def _rect(b: Builder, r: Value, phi: Value, /) -> Value:
    kind = promote(intrinsics.math_type(*(real_number(x, "cmath.rect")[1] for x in (r, phi))), WEAK_COMPLEX)
    operands = [convert(b, x, parts_of(kind.dtype)[0]) for x in (r, phi)]
    pair = b.call(exponentials.rect, *operands)
    return as_type(b, ufuncs.with_complex_slopes(b, exponentials.rect, operands, pair), kind)


HANDLERS: dict[Any, Callable[..., Value]] = {
    functools.reduce: _reduce,
    math.comb: partial(_choices, math.comb, "math.comb"),
    math.perm: lambda b, n, k=None, /: _choices(math.perm, "math.perm", b, n, n if k is None else k),
    math.factorial: lambda b, n, /: _choices(math.perm, "math.factorial", b, n, n),
    math.gcd: _gcd,
    math.lcm: _lcm,
    math.isqrt: _isqrt,
    math.fsum: _fsum,
    math.prod: lambda b, iterable, /, *, start=1: _reduce(b, operator.mul, iterable, start),
    math.dist: _dist,
    math.modf: _modf,
    math.nextafter: _nextafter,
    math.ulp: lambda b, x, /: weakened(b.call(neighbours.ulp, _double(b, x, "math.ulp"))),
    math.isclose: _isclose("math.isclose", real_number),
    cmath.isclose: _isclose("cmath.isclose", as_number),
    cmath.log: _complex_log,
    cmath.phase: _phase,
    cmath.polar: _polar,
    cmath.rect: _rect,
    **{f: partial(_complex_function, f"cmath.{f.__name__}", u) for f, u in catalog.CMATH_FUNCTIONS.items()},
}
# Newer Pythons have these.
_NEWER = {"sumprod": _sumprod, "fma": lambda b, x, y, z, /: b.call(intrinsics.fma, x, y, z)}
HANDLERS |= {getattr(math, name): handler for name, handler in _NEWER.items() if hasattr(math, name)}
