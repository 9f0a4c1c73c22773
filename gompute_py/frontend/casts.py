"""Conversions between types: casts, promotion, truth and bit views."""

from collections.abc import Callable
from enum import Enum, Flag
from functools import reduce
from typing import Any

import numpy as np

from gompute_py.core.dtypes import (
    BOOL,
    F16,
    F32,
    F64,
    I64,
    NAT,
    TIME_KINDS,
    U8,
    U64,
    WEAK_INT,
    DType,
    ScalarType,
    dtype_kind,
    fits,
    int_range,
    is_half,
    kind_rank,
    parts_of,
    short_name,
)
from gompute_py.core.overrides import overridden_names
from gompute_py.core.params import enum_code
from gompute_py.core.slots import Slot
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.time_units import check_range, has_unit, in_unit, note_count, note_join
from gompute_py.frontend.values import (
    Argument,
    Refusal,
    Scalar,
    Struct,
    Undefined,
    Value,
    as_element,
    as_number,
    is_computed_int,
    is_member,
    is_static,
    is_time,
    is_tuple,
    is_unsigned,
    kind_of,
    number_type,
    promoted,
    strong,
    weak,
    weakened,
)
from gompute_py.ir import halves
from gompute_py.ir.integers import saturated
from gompute_py.ir.marks import Mark, mark_of
from gompute_py.ir.math_functions import Math
from gompute_py.ir.program import Node, Op


def convert(b: Builder, value: Value, dtype: DType) -> Scalar:
    """Cast any number to `dtype`. Integers wrap, but a literal or an argument must fit."""
    if isinstance(value, Scalar) and value.type.dtype == dtype and not value.type.weak:
        return value
    if dtype.kind in TIME_KINDS:
        return _to_time(b, value, dtype)
    value, kind = as_number(value, f"a cast to {short_name(dtype)}")
    if kind.kind == "c" and dtype.kind not in "cb":
        raise Refusal(f"{kind} cannot become {short_name(dtype)}. Take .real, .imag or abs() of it.")
    if is_computed_int(value) and dtype.kind in "iu":
        if dtype != I64:
            b.require_literal(value)  # A literal must fit, where any other Python integer wraps.
        value = strong(b.mark(Mark.WRAPPED, value.node, b.constant(8 * dtype.itemsize, I64)))
    elif (real := float_behind(value)) and dtype_kind(dtype) in "fc":
        # The float keeps its size where the integer saturates. Adding zero turns -0 into +0.
        whole = b.op(Op.ADD, b.op(Op.TRUNC, real), 0)
        value = strong(b.select(b.op(Op.EQ, real, real), whole, 0))
    elif is_computed_int(value):
        value = strong(exact(b, value, Mark.NONZERO if dtype == BOOL else Mark.EXACT).node)
    if isinstance(value, Scalar):
        return Scalar(ScalarType(dtype), _convert_parts(b, value, dtype))
    if kind_rank(kind.dtype) > kind_rank(dtype) and not (kind.kind == "i" and dtype == BOOL):
        return convert(b, convert(b, value, kind.dtype), dtype)
    if isinstance(value, Argument) and kind.kind == "i" and dtype == BOOL:
        # No integer but zero becomes the float zero, and this way the argument need not fit i64.
        return convert(b, b.slot(Slot(value.leaf, F32)), BOOL)
    if isinstance(value, Argument):
        return b.slot(Slot(value.leaf, dtype))
    return _literal(b, value, dtype)


def _to_time(b: Builder, value: Value, dtype: DType) -> Scalar:
    """Make one of the casts that NumPy makes unasked. An integer is a count of a duration's unit."""
    value, kind = as_element(value, f"a cast to {dtype}")
    if kind.kind == dtype.kind and np.can_cast(kind.dtype, dtype, "same_kind"):
        return in_unit(b, value, dtype)
    if kind.kind in "biu" and dtype.kind == "m":
        return Scalar(ScalarType(dtype), convert(b, exact(b, value), I64).parts)
    if type(value) is float and value != value:
        return Scalar(ScalarType(dtype), (b.constant(NAT, I64),))
    raise Undefined(f"{kind} cannot become {dtype} unasked. Cast it with .astype.")


def cast(b: Builder, value: Value, dtype: DType) -> Scalar:
    """Do as `convert` does, and also make the casts that only `astype` makes, between times and counts."""
    value, kind = as_element(value, f"a cast to {short_name(dtype)}")
    if kind.is_time and dtype.kind not in TIME_KINDS:
        if dtype != BOOL:
            note_count(b, value)
        return convert(b, strong(value.node), dtype)
    if kind.is_time and dtype.kind == kind.kind:
        if has_unit(result := in_unit(b, value, dtype)) and result is not value:
            b.units.settled.update((result := duplicate(b, result)).parts)
        return result
    if kind.is_time or dtype.kind not in TIME_KINDS:
        return convert(b, value, dtype)
    if kind.kind != "f":
        return Scalar(ScalarType(dtype), convert(b, exact(b, value), I64).parts)
    real = convert(b, value, F64).node
    return Scalar(ScalarType(dtype), (count_of(b, real, b.op(Op.NE, real, real)),))


def count_of(b: Builder, real: Node, missing: Node) -> Node:
    """Return an f64 as the count of a time, which is NaT if it is `missing`."""
    real = b.select(missing, 0, real)
    check_range(b, b.op(Op.LE, 2.0**63, b.op(Op.ABS, real)))
    return b.select(missing, NAT, saturated(b, real, I64))


def float_behind(value: Value) -> Node | None:
    """Return the float that `int`, `round` or `math.floor` has just made a Python integer from, if any."""
    return value.node.args[1] if is_computed_int(value) and mark_of(value.node) is Mark.WHOLE else None


def exact(b: Builder, value: Value, use: Mark = Mark.EXACT) -> Value:
    """Return a value for a use that is a fault if the value is a Python integer which has overflowed."""
    may_overflow = is_computed_int(value) and not float_behind(value)
    return Scalar(WEAK_INT, (b.mark(use, value.node),)) if may_overflow else value


def fitting(b: Builder, value: Value, dtype: DType) -> Value:
    """Return a value for a use that is a fault if the value is a Python integer which `dtype` cannot hold."""
    if not (is_computed_int(value) and dtype.kind in "iu" and dtype != I64):
        return value
    (low, high), (least, most) = int_range(dtype), int_range(own := value.node.dtype)
    limits = b.constant(max(low, least), own), b.constant(min(high, most), own)
    return Scalar(WEAK_INT, (b.mark(Mark.FITS, value.node, *limits),))


def parts_as(b: Builder, value: Value, kind: ScalarType) -> tuple[Node, ...]:
    """Return the registers of a number promoted to `kind`, with no cast if it stays a Python integer."""
    if not (kind == WEAK_INT and is_computed_int(value)):
        joined = convert(b, value, kind.dtype)
        if is_time(value):
            note_join(b, value, joined)
        return joined.parts
    if is_unsigned(value):
        return (b.mark(Mark.SIGNED, b.op(Op.CONVERT, value.node, to=I64), value.node),)
    return (value.node,)


def _literal(b: Builder, value: Value, dtype: DType) -> Scalar:
    if dtype.kind not in "iu" or fits(value, dtype):
        try:
            with np.errstate(all="ignore"):
                return b.number(dtype.type(value))
        except OverflowError:
            pass
    wider = next((t for t in (I64, U64) if fits(value, t)), None)
    fix = f"Use a wider type, as in g.{short_name(wider)}(...)." if wider else "Use a smaller number."
    shown = value if value.bit_length() <= 128 else f"a {value.bit_length()}-bit integer"
    raise Refusal(f"{shown} does not fit {short_name(dtype)}. {fix}")


def _convert_parts(b: Builder, value: Scalar, dtype: DType) -> tuple[Node, ...]:
    source = value.type.dtype
    if source == dtype:
        return value.parts
    if is_half(source):
        return convert(b, strong(halves.widened(b, value.node, source)), dtype).parts
    if is_half(dtype):
        if source == F64:
            return (b.math(Math.TO_HALF if dtype == F16 else Math.TO_BFLOAT, value.node).node,)
        return (halves.narrowed(b, value.node, dtype),)
    if dtype == BOOL:
        return (reduce(lambda x, y: b.op(Op.OR, x, y), [b.op(Op.NE, part, 0) for part in value.parts]),)
    if source.kind == "f" and dtype.kind in "iu":
        return (b.mark(Mark.TRUNCATED, saturated(b, value.node, dtype), value.node),)
    part, count = parts_of(dtype)
    parts = [b.op(Op.CONVERT, node, to=part) for node in value.parts]
    return (*parts, b.constant(0, part))[:count]


def as_type(b: Builder, value: Value, wanted: ScalarType) -> Value:
    if not wanted.weak:
        return convert(b, value, wanted.dtype)
    if wanted == WEAK_INT and number_type(value) == ScalarType(U64):
        return weakened(value)
    if wanted == WEAK_INT and (kind := number_type(value)) and kind.kind == "f":
        real = convert(b, value, F32 if is_half(kind.dtype) else kind.dtype).node
        return weak(b.mark(Mark.WHOLE, saturated(b, real, I64), real))
    return value if number_type(value) == wanted else weakened(convert(b, value, wanted.dtype))


def choose(b: Builder, condition: Node, then: Value, otherwise: Value, user: str) -> Value:
    """Select one of two numbers, in the type that they promote to."""
    (then, then_type), (otherwise, other_type) = as_element(then, user), as_element(otherwise, user)
    common = promoted([then_type, other_type], user)
    if condition.op is Op.CONSTANT and not common.is_time:
        return as_type(b, then if condition.value else otherwise, common)
    pairs = zip(parts_as(b, then, common), parts_as(b, otherwise, common), strict=True)
    return Scalar(common, tuple(b.select(condition, x, y) for x, y in pairs))


def is_one_of(b: Builder, member: Struct, test: Callable[[Any], Any]) -> Node:
    """Return whether an enum member is among those of its class that pass a test in plain Python."""
    assert issubclass(member.cls, Enum)
    code = convert(b, member.items[0], I64).node
    if all(map(test, member.cls)):
        return b.constant(True, BOOL)
    matches = (b.op(Op.EQ, code, enum_code(each)) for each in member.cls if test(each))
    return reduce(lambda x, y: b.op(Op.OR, x, y), matches, b.constant(False, BOOL))


def truth(b: Builder, value: Value) -> Node:
    if is_member(value):
        by_code = issubclass(value.cls, int | Flag) and not b.user_method(value.cls, "__bool__")
        return truth(b, value.items[0]) if by_code else is_one_of(b, value, bool)
    if is_tuple(value):
        return b.constant(bool(value.items), BOOL)
    if container := kind_of(value):
        return truth(b, container.truth(b, value))
    if type(value) is str:
        return b.constant(bool(value), BOOL)
    if value is None or (is_static(value) and callable(value)):
        for name in sorted(overridden_names(type(value), frozenset({"__bool__", "__len__"}))):
            raise Refusal(
                f"{type(value).__name__} defines {name}, which kernels do not call. Test 'is None'."
            )
        return b.constant(value is not None, BOOL)
    return cast(b, as_element(value, "a condition")[0], BOOL).node


def view(b: Builder, value: Scalar, dtype: DType) -> Scalar:
    """Reinterpret a number's bits as another type."""
    source = value.type.dtype
    if value.type.is_time:
        note_count(b, value)
    if source == dtype:
        return value
    if source.itemsize != dtype.itemsize or "c" in (source.kind, dtype.kind):
        raise Refusal(
            f"{value.type} cannot be viewed as {short_name(dtype)}. A view needs two real types of one size."
        )
    if dtype == BOOL:
        return convert(b, value, BOOL)
    node = b.op(Op.CONVERT, value.node, to=U8) if source == BOOL else value.node
    return Scalar(ScalarType(dtype), (b.op(Op.BITCAST, node, to=parts_of(dtype)[0]),))


def duplicate(b: Builder, value: Scalar, opaque: bool = False) -> Scalar:
    """Return a number in nodes of its own, so that it is not taken for the same array as the original.

    A constant stays one, unless the duplicate must be `opaque`.
    """

    def copied(node: Node) -> Node:
        if node.op is Op.CONSTANT and not opaque:
            return b.constant(node.value, node.dtype)
        return b.append(Node(Op.SELECT, node.dtype, (b.constant(True, BOOL), node, node)))

    return Scalar(value.type, tuple(map(copied, value.parts)))


def split_complex(value: Scalar) -> Struct:
    return Struct(tuple, tuple(strong(part) for part in value.parts))


def join_complex(real: Scalar, imag: Scalar) -> Scalar:
    return Scalar(ScalarType(np.dtype(f"c{2 * real.type.dtype.itemsize}")), (real.node, imag.node))
