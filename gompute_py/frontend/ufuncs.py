"""NumPy's ufuncs on scalars. NumPy itself picks the types; this table says how to compute in them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from gompute_py.core.dtypes import BOOL, F32, DType, ScalarType, dtype_kind, element_type, is_half
from gompute_py.frontend import times
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert, exact, fitting, join_complex, split_complex, truth
from gompute_py.frontend.comparisons import COMPARISONS, compare
from gompute_py.frontend.values import (
    Scalar,
    Struct,
    Undefined,
    Value,
    as_number,
    constant_of,
    is_time,
    strong,
)
from gompute_py.ir import integers
from gompute_py.ir.cues import Opaque
from gompute_py.ir.math_functions import Math
from gompute_py.ir.program import Node, Op
from gompute_py.mathlib import basic, catalog, neighbours, whole_numbers
from gompute_py.mathlib.complexes import slopes as complex_slopes

# Takes the builder and operands of the loop's types. Only those in `_KEEPING_HALF` ever get a half.
Loop: TypeAlias = Callable[..., Value]

MAX_MULTIPLIED_POWER = 16


def native(op: Op) -> Loop:
    """Return the loop that is one operation of the IR, applied to each part of a complex number."""

    def loop(b: Builder, *xs: Scalar) -> Scalar:
        return Scalar(xs[0].type, tuple(b.op(op, *ps) for ps in zip(*(x.parts for x in xs), strict=True)))

    return loop


def from_library(function: catalog.Implementation) -> Loop:
    """Return the loop that leaves a `Math` function as an operation, or that inlines a Python function."""
    if isinstance(function, Math):
        return lambda b, *xs: b.math(function, *(x.node for x in xs))
    return lambda b, *xs: b.call(function, *xs)


def _on_nodes(function: Callable[..., Any]) -> Loop:
    def loop(b: Builder, *xs: Scalar) -> Value:
        result = function(b, *(x.node for x in xs))
        return strong(result) if isinstance(result, Node) else Struct(tuple, tuple(map(strong, result)))

    return loop


def on_parts(function: catalog.Implementation) -> Loop:
    """Return the loop for a function that takes complex numbers as parts, and may return one as a pair."""

    def loop(b: Builder, *xs: Scalar) -> Value:
        parts = [part for x in xs for part in split_complex(x).items]
        result = from_library(function)(b, *parts)
        return with_complex_slopes(b, function, parts, result) if isinstance(result, Struct) else result

    return loop


def with_complex_slopes(b: Builder, function: Any, operands: Sequence[Scalar], pair: Struct) -> Scalar:
    """Return a function's result as a complex number, which has a derivative only if that is known."""
    result = join_complex(*pair.items)
    if not b.is_differentiating or function in complex_slopes.SMOOTH:
        return result
    if model := complex_slopes.MODELS.get(function):
        return b.sloped_as(result, lambda: join_complex(*b.call(model, *operands).items))
    reason = f"it comes from the complex {function.__name__}. Write that with its real and imaginary parts"
    return b.cue(Opaque(reason), result, *(x.node for x in operands))


def _item(loop: Loop, index: int) -> Loop:
    return lambda b, *xs: loop(b, *xs).items[index]


def _same(b: Builder, x: Scalar) -> Scalar:
    return x


def _always(answer: bool) -> Loop:
    return lambda b, x: strong(b.constant(answer, BOOL))


_INT_DIVMOD, _FLOAT_DIVMOD = _on_nodes(integers.floored_divmod), from_library(Math.DIVMOD)

# For each ufunc, its loops by the kinds of type that they serve.
LOOPS: dict[np.ufunc, dict[str, Loop]] = {
    np.add: {"b": native(Op.OR), "iufc": native(Op.ADD)},
    np.subtract: {"iufc": native(Op.SUB)},
    np.multiply: {"b": native(Op.AND), "iuf": native(Op.MUL)},
    np.true_divide: {"f": native(Op.DIV)},
    np.divmod: {"iu": _INT_DIVMOD, "f": _FLOAT_DIVMOD},
    np.floor_divide: {"iu": _item(_INT_DIVMOD, 0), "f": _item(_FLOAT_DIVMOD, 0)},
    np.remainder: {"iu": _item(_INT_DIVMOD, 1), "f": _item(_FLOAT_DIVMOD, 1)},
    np.fmod: {"iu": _item(_on_nodes(integers.truncated_divmod), 1)},
    np.power: {"iu": from_library(basic.integer_power)},
    np.square: {"iufc": lambda b, x: apply(b, np.multiply, x, x)},
    np.reciprocal: {
        "iu": from_library(whole_numbers.reciprocal),
        "fc": lambda b, x: apply(b, np.true_divide, 1, x),
    },
    np.gcd: {"iu": from_library(whole_numbers.gcd)},
    np.lcm: {"iu": from_library(whole_numbers.lcm)},
    np.negative: {"iufc": native(Op.NEG)},
    np.positive: {"iufc": _same},
    np.conjugate: {"iuf": _same},
    np.absolute: {"b": _same, "iu": _on_nodes(integers.absolute), "f": native(Op.ABS)},
    np.fabs: {"f": native(Op.ABS)},
    np.sign: {"iu": from_library(basic.sign)},
    np.signbit: {"f": from_library(basic.signbit)},
    np.copysign: {"f": native(Op.COPYSIGN)},
    np.bitwise_and: {"biu": native(Op.AND)},
    np.bitwise_or: {"biu": native(Op.OR)},
    np.bitwise_xor: {"biu": native(Op.XOR)},
    np.invert: {"b": _on_nodes(Builder.negated), "iu": _on_nodes(integers.invert)},
    np.left_shift: {"iu": _on_nodes(integers.left_shift)},
    np.right_shift: {"iu": _on_nodes(integers.right_shift)},
    np.bitwise_count: {"iu": _on_nodes(integers.bit_count)},
    np.minimum: {"biu": from_library(min)},
    np.maximum: {"biu": from_library(max)},
    np.fmin: {"biu": from_library(min)},
    np.fmax: {"biu": from_library(max)},
    np.sqrt: {"f": native(Op.SQRT)},
    np.floor: {"biu": _same, "f": native(Op.FLOOR)},
    np.ceil: {"biu": _same, "f": native(Op.CEIL)},
    np.trunc: {"biu": _same, "f": native(Op.TRUNC)},
    np.rint: {"fc": native(Op.RINT)},
    np.isnan: {"biu": _always(False)},
    np.isinf: {"biu": _always(False)},
    np.isfinite: {"biu": _always(True)},
}
for _ufunc, _function in catalog.REAL_UFUNCS.items():
    LOOPS.setdefault(_ufunc, {})["f"] = from_library(_function)
for _ufunc, _function in catalog.COMPLEX_UFUNCS.items():
    LOOPS.setdefault(_ufunc, {})["c"] = on_parts(_function)
LOOPS[np.float_power] = LOOPS[np.power]

_POWERS = (np.power, np.float_power)
# A float's neighbours depend on its type, so these take an f16 or a bf16 as it is.
_KEEPING_HALF: dict[np.ufunc, Loop] = {
    np.nextafter: from_library(neighbours.nextafter),
    np.spacing: from_library(neighbours.spacing),
}
LOOPS |= {ufunc: {"f": loop} for ufunc, loop in _KEEPING_HALF.items()}
_LOGICAL: dict[np.ufunc, Op] = {np.logical_and: Op.AND, np.logical_or: Op.OR, np.logical_xor: Op.XOR}
# The low bits of these results depend only on the low bits of their operands.
_WRAPPING = (np.add, np.subtract, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
SUPPORTED = (*LOOPS, *COMPARISONS, *_LOGICAL, np.logical_not, np.isnat)


@cache
def loop_types(ufunc: np.ufunc, types: tuple[ScalarType, ...]) -> tuple[DType, ...] | None:
    adapt = not all(t.weak for t in types) and ufunc is not np.ldexp
    given = [t.python_type if adapt and t.weak and t.kind != "b" else t.dtype for t in types]
    try:
        resolved = [element_type(d) for d in ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))]
    except TypeError:
        return None
    supported = tuple(dtype for dtype in resolved if dtype is not None)
    return supported if len(supported) == len(resolved) else None


def apply(b: Builder, ufunc: np.ufunc, *operands: Value, name: str = "") -> Value:
    """Return the strongly typed result of `ufunc`. `name` is how the kernel spelled it."""
    name = name or f"np.{ufunc.__name__}"
    if ufunc in _LOGICAL:
        return strong(b.op(_LOGICAL[ufunc], *(truth(b, x) for x in operands)))
    if ufunc is np.isnat or any(map(is_time, operands)):
        return _with_no_slope(b, times.apply(b, ufunc, operands, name), operands)
    if ufunc is np.logical_not:
        return strong(b.negated(truth(b, *operands)))
    if ufunc in COMPARISONS:
        return strong(compare(b, ufunc, *operands))

    values, types = zip(*(as_number(x, name) for x in operands), strict=True)
    dtypes = loop_types(ufunc, types)
    if ufunc in _POWERS:
        b.require_literal(values[1])
    loop = dtypes and loop_for(ufunc, dtype_kind(dtypes[0]), values)
    if not dtypes or not loop:
        fix = (
            "Use ^ for bools, or cast one to an integer"
            if ufunc is np.subtract
            else "Cast to a type that has it"
        )
        raise Undefined(f"{name} is not defined for {' and '.join(map(str, types))}. {fix}.")
    if ufunc not in _WRAPPING or all(kind.weak for kind in types):
        values = tuple(fitting(b, exact(b, x), dtype) for x, dtype in zip(values, dtypes, strict=False))
    return run_loop(b, loop, values, dtypes)


def _with_no_slope(b: Builder, result: Value, operands: tuple[Value, ...]) -> Value:
    """A float that scales a duration is rounded to a count. The user wrote no step, so it is not one."""
    floats = [x.node for x in operands if isinstance(x, Scalar) and x.type.kind == "f"]
    if not (b.is_differentiating and floats and is_time(result)):
        return result
    return b.cue(
        Opaque("it is rounded to a whole duration. Turn the duration into a float first"), result, *floats
    )


def loop_for(ufunc: np.ufunc, kind: str, operands: tuple[Value, ...]) -> Loop | None:
    if ufunc in _POWERS and (loop := _multiplied_power(kind, constant_of(operands[1]))):
        return loop
    return next((loop for kinds, loop in LOOPS[ufunc].items() if kind in kinds), None)


def run_loop(b: Builder, loop: Loop, operands: tuple[Value, ...], dtypes: tuple[DType, ...]) -> Value:
    """Cast the operands, run the loop, and cast its results.

    `dtypes` holds the inputs' types, and then the outputs'. As in NumPy, a half is computed in f32.
    """
    args = [convert(b, x, dtype) for x, dtype in zip(operands, dtypes, strict=False)]
    if loop not in _KEEPING_HALF.values():
        args = [convert(b, x, F32) if is_half(x.type.dtype) else x for x in args]
    result = loop(b, *args)
    outputs = dtypes[len(operands) :]
    if isinstance(result, Struct):
        return Struct(tuple, tuple(convert(b, x, d) for x, d in zip(result.items, outputs, strict=True)))
    return convert(b, result, outputs[0])


def _multiplied_power(kind: str, exponent: Any) -> Loop | None:
    lowest = 0 if kind in "iu" else -MAX_MULTIPLIED_POWER
    if isinstance(exponent, complex) or exponent not in range(lowest, MAX_MULTIPLIED_POWER + 1):
        return None

    def multiplied(b: Builder, x: Scalar) -> Value:
        product = x if exponent else convert(b, 1, x.type.dtype)
        for _step in range(abs(int(exponent)) - 1):
            product = apply(b, np.multiply, product, x)
        return product

    def loop(b: Builder, x: Scalar, _: Scalar) -> Value:
        if exponent >= 0:
            return multiplied(b, x)
        # The slope of the quotient would be NaN where the product overflows or is zero.
        quotient = apply(b, np.true_divide, 1, multiplied(b, x))
        return b.sloped_as(quotient, lambda: multiplied(b, apply(b, np.true_divide, 1, x)))

    return loop
