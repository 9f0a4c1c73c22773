"""Python's operators. With a strong operand each is NumPy's ufunc; on weak ones alone it is Python's."""

import inspect
import operator
from collections.abc import Callable
from enum import Flag
from functools import reduce
from types import FunctionType, WrapperDescriptorType
from typing import Any

import numpy as np

from gompute_py.core.dtypes import BOOL, U64, WEAK_BOOL, WEAK_INT
from gompute_py.core.overrides import overridden_names
from gompute_py.frontend import python_integers, ufuncs
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import as_type, is_one_of, truth
from gompute_py.frontend.comparisons import COMPARISONS
from gompute_py.frontend.iterators import consume, consume_all, unrolled
from gompute_py.frontend.values import (
    Refusal,
    Struct,
    Subclassed,
    Text,
    Value,
    as_element,
    constant_of,
    describe,
    is_literal,
    is_member,
    is_static,
    is_tuple,
    kinds_among,
    number_type,
    weak,
    weakened,
)
from gompute_py.ir.program import Node, Op

_UFUNCS: dict[Callable[..., Any], tuple[np.ufunc, str]] = {
    operator.add: (np.add, "+"),
    operator.sub: (np.subtract, "-"),
    operator.mul: (np.multiply, "*"),
    operator.truediv: (np.true_divide, "/"),
    operator.floordiv: (np.floor_divide, "//"),
    operator.mod: (np.remainder, "%"),
    operator.pow: (np.power, "**"),
    operator.lshift: (np.left_shift, "<<"),
    operator.rshift: (np.right_shift, ">>"),
    operator.and_: (np.bitwise_and, "&"),
    operator.or_: (np.bitwise_or, "|"),
    operator.xor: (np.bitwise_xor, "^"),
    operator.lt: (np.less, "<"),
    operator.le: (np.less_equal, "<="),
    operator.gt: (np.greater, ">"),
    operator.ge: (np.greater_equal, ">="),
    operator.eq: (np.equal, "=="),
    operator.ne: (np.not_equal, "!="),
    operator.neg: (np.negative, "unary -"),
    operator.pos: (np.positive, "unary +"),
    operator.invert: (np.invert, "~"),
    abs: (np.absolute, "abs"),
    divmod: (np.divmod, "divmod"),
}
_BITWISE = (operator.and_, operator.or_, operator.xor)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod, divmod)
# What Python's own numbers raise, where a kernel gives NumPy's result.
_MAY_RAISE: dict[Callable[..., Any], tuple[type[Exception], ...]] = {
    **dict.fromkeys(_DIVISIONS, (ZeroDivisionError, OverflowError)),
    operator.pow: (ZeroDivisionError, OverflowError, ValueError),
    **dict.fromkeys((operator.lshift, operator.rshift), (ValueError,)),
}
_REFLECTED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_MAX_FOLDED_BITS = 4096

OPERATORS = (*_UFUNCS, operator.not_, operator.is_, operator.is_not, operator.contains)


def overriding(b: Builder, value: Value, name: str) -> Any:
    """Return the special method that a named tuple's, a dataclass's or an enum's own class defines."""
    if not isinstance(value, Struct | Subclassed):
        return None
    name = f"__{name}__"
    if isinstance(value, Struct) and (method := b.user_method(value.cls, name)):
        return method
    # Python copies some of its own functions into an enum or a dataclass, and the front end knows those.
    is_known = isinstance(value, Struct) and isinstance(
        inspect.getattr_static(value.cls, name, None), FunctionType | WrapperDescriptorType
    )
    if not is_known and overridden_names(value.cls, frozenset([name])):
        raise Refusal(
            f"{value.cls.__name__} defines {name} in a way that kernels do not call. "
            "Use a plain number, or a named tuple with a plain method."
        )
    return None


def _is_reflected_first(name: str, operands: tuple[Value, ...]) -> bool:
    """Return whether Python asks the right operand first, as it does if that extends the left's class."""
    right, left = operands[0], operands[-1]
    if not (isinstance(left, Struct) and isinstance(right, Struct) and left.cls in right.cls.__mro__[1:]):
        return False
    methods = [inspect.getattr_static(side.cls, f"__{name}__", None) for side in (left, right)]
    return name in _REFLECTED or methods[0] is not methods[1]


def operate(b: Builder, function: Callable[..., Any], *operands: Value) -> Value:
    """Apply `function`, which is `abs`, `divmod` or a function of the `operator` module."""
    name = function.__name__.strip("_")
    attempts = [(name, operands), (_REFLECTED.get(name, f"r{name}"), operands[::-1])]
    for method, args in attempts[:: -1 if _is_reflected_first(*attempts[1]) else 1]:
        if found := overriding(b, args[0], method):
            return b.call(found, *args)
    if function is operator.ne and any(overriding(b, x, "eq") and not is_tuple(x) for x in operands):
        return operate(b, operator.not_, operate(b, operator.eq, *operands))
    if function is operator.not_:
        return weak(b.negated(truth(b, *operands)))
    if function in (operator.is_, operator.is_not):
        return weak(b.op(Op.XOR, _identical(b, *operands), function is operator.is_not))
    for kind in kinds_among(operands):
        if (result := kind.operate(b, function, operands)) is not None:
            return result
    if (result := _on_text(function, operands)) is not None:
        return result
    if function is operator.contains:
        return _contains(b, unrolled(b, consume_all(b, operands[0], "'in'")), operands[1])
    if function not in _UFUNCS:
        raise Refusal(
            f"the operator {function.__name__} is not available in kernels. Write out the arithmetic."
        )
    if (
        any(number_type(x) is None for x in operands)
        and (result := _on_objects(b, function, operands)) is not None
    ):
        return result

    ufunc, name = _UFUNCS[function]
    if function in _MAY_RAISE and not (function in _DIVISIONS and constant_of(operands[1])):
        b.refuse_if_caught(f"'{name}'", *_MAY_RAISE[function])
    values, types = zip(*(as_element(x, name) for x in operands), strict=True)
    if function is operator.mod and types[0].dtype == U64 and constant_of(values[1]) == 2**64:
        return values[0]
    if not all(t.weak for t in types):
        if function is operator.pow and types[0] == WEAK_INT and types[1].kind == "i":
            values = values[0], python_integers.checked_exponent(b, *values)
        return ufuncs.apply(b, ufunc, *values, name=name)
    if all(map(is_literal, values)) and (folded := _folded(function, values)) is not None:
        return folded
    if not (function in _BITWISE and set(types) == {WEAK_BOOL}) and ufunc not in COMPARISONS:
        values = tuple(
            as_type(b, x, WEAK_INT) if t == WEAK_BOOL else x for x, t in zip(values, types, strict=True)
        )
        if all(t.kind in "bi" for t in types):
            return python_integers.apply(b, ufunc, name, values)
    return weakened(ufuncs.apply(b, ufunc, *values, name=name))


def _folded(function: Callable[..., Any], values: tuple[Any, ...]) -> Value:
    """Return Python's own result for literals, or None if it has none or takes it from the host's libm."""
    exact = all(isinstance(x, int) for x in values)
    if function in (operator.pow, abs) and not exact:
        return None
    if function in (operator.pow, operator.lshift) and exact:
        growth = values[1] * (values[0].bit_length() if function is operator.pow else 1)
        if abs(growth) > _MAX_FOLDED_BITS:
            return None
    if function is operator.mul and exact and sum(x.bit_length() for x in values) > 2 * _MAX_FOLDED_BITS:
        return None
    try:
        if function is operator.pow and values[1] < 0:
            return 1 / values[0] ** -values[1]
        result = function(*(int(x) if function is operator.invert and exact else x for x in values))
    except (ArithmeticError, TypeError, ValueError):
        return None
    return Struct(tuple, result) if isinstance(result, tuple) else result


def _on_text(function: Callable[..., Any], operands: tuple[Value, ...]) -> Value:
    """Apply an operator to a string. Return None if no operand is one, or if the operator takes none."""
    x, y = operands[0], operands[-1]
    texts = [type(v) is str or (isinstance(v, Struct) and v.cls is Text) for v in (x, y)]
    if type(x) is str and type(y) is str and function in (operator.add, operator.contains):
        return function(x, y)
    if (function is operator.mod and texts[0]) or (function is operator.add and all(texts)):
        return Struct(Text, ())
    is_unlike = any(type(v) is str and number_type(other) for v, other in ((x, y), (y, x)))
    return function is operator.ne if is_unlike and function in (operator.eq, operator.ne) else None


def _on_objects(b: Builder, function: Callable[..., Any], operands: tuple[Value, ...]) -> Value:
    """Apply an operator to tuples, enums or compile-time objects. Return None if it does not take them."""
    x, y = operands[0], operands[-1]
    if function is operator.add and is_tuple(x) and is_tuple(y):
        b.spend((len(x.items) + len(y.items)) // 8)
        return Struct(tuple, x.items + y.items)
    if function is operator.mul and (found := repeated(b, operands, is_tuple)):
        return Struct(tuple, found[0].items * found[1])
    same_enum = is_member(x) and is_member(y) and x.cls is y.cls
    if function in _BITWISE and same_enum and issubclass(x.cls, Flag):
        return Struct(x.cls, (operate(b, function, x.items[0], y.items[0]),))
    if function is operator.invert and is_member(x) and issubclass(x.cls, Flag):
        return Struct(x.cls, (operate(b, operator.xor, x.items[0], (~x.cls(0)).value),))
    if function not in (operator.eq, operator.ne):
        return None
    if is_tuple(x) and is_tuple(y):
        tests = [truth(b, operate(b, operator.eq, p, q)) for p, q in zip(x.items, y.items, strict=False)]
        equal = combined(b, Op.AND, [b.constant(len(x.items) == len(y.items), BOOL), *tests])
    elif valued := [v for v in operands if is_member(v) and issubclass(v.cls, str | float) and not same_enum]:
        other = y if valued[0] is x else x
        if not is_static(other):
            raise Refusal(
                f"{describe(x)} cannot be compared with {describe(y)}. Compare the member's .value."
            )
        equal = is_one_of(b, valued[0], lambda member: member == other)
    elif x is None or y is None or any(is_member(v) and not issubclass(v.cls, int) for v in operands):
        equal = _identical(b, x, y)
    elif all(isinstance(v, str | type | np.dtype) for v in operands):
        equal = b.constant(x == y, BOOL)
    else:
        return None
    return weak(b.op(Op.XOR, equal, function is operator.ne))


def repeated(b: Builder, operands: tuple[Value, ...], is_sequence: Callable[[Value], Any]) -> Any:
    """Return the sequence and the count in a product such as `[0] * 3`, or None if it is no such product."""
    for sequence, count in (operands, operands[::-1]):
        if is_sequence(sequence) and isinstance(known := constant_of(count), int):
            b.spend(max(known, 0) * len(consume(b, sequence).items) // 8)
            return sequence, known
        if is_sequence(sequence) and (kind := number_type(count)) and kind.kind in "iu":
            raise Refusal("a list or a tuple can be repeated only a constant number of times. Use a literal.")
    return None


def _identical(b: Builder, x: Value, y: Value) -> Node:
    if is_member(x) and is_member(y) and x.cls is y.cls:
        return truth(b, operate(b, operator.eq, x.items[0], y.items[0]))
    if number_type(x) == number_type(y) == WEAK_BOOL:
        return truth(b, operate(b, operator.eq, x, y))
    if type(x) is str and type(y) is str and x == y:
        raise Refusal("'is' cannot compare two equal strings. Use ==.")
    if any(
        is_member(v) or (is_static(v) and not (is_literal(v) or isinstance(v, Subclassed))) for v in (x, y)
    ):
        return b.constant(x is y, BOOL)
    if b.where()[-1][0].co_qualname.startswith("__create_fn__."):
        return b.constant(x is y, BOOL)  # From Python 3.13, a dataclass's `__eq__` takes this shortcut first.
    raise Refusal(f"'is' cannot compare {describe(x)} and {describe(y)}. Use ==.")


def _contains(b: Builder, container: Value, item: Value) -> Value:
    if is_member(container) and issubclass(container.cls, Flag):
        return operate(b, operator.eq, operate(b, operator.and_, container, item), item)
    if not is_tuple(container):
        raise Refusal(
            f"'in' needs a tuple, a list or a dict, and got {describe(container)}. "
            "Compare with < and == instead."
        )
    return weak(combined(b, Op.OR, [truth(b, operate(b, operator.eq, item, x)) for x in container.items]))


def combined(b: Builder, op: Op, conditions: list[Node]) -> Node:
    """Join conditions as `all` does if `op` is AND, and as `any` does if it is OR."""
    return reduce(lambda x, y: b.op(op, x, y), conditions, b.constant(op is Op.AND, BOOL))
