"""Objects inside a kernel: bringing them in from outside, and their attributes and items."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, reduce
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gompute_py.core.dtypes import BOOL, I64, WEAK_INT, ScalarType, named_type, promote, type_of_number
from gompute_py.core.params import coded_by_value, enum_code, field_names
from gompute_py.core.program import Fault, Node, Op
from gompute_py.frontend import ufuncs
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import as_type, choose, convert, truth, view
from gompute_py.frontend.operators import operate
from gompute_py.frontend.values import (
    Method,
    Refusal,
    Scalar,
    Struct,
    Value,
    as_number,
    constant_of,
    describe,
    is_literal,
    is_member,
    is_tuple,
    number_type,
    strong,
    weak,
)


@dataclass(frozen=True)
class Builtin:
    """A function that the compiler implements. `handler` takes the builder, then the call's arguments."""

    name: str
    handler: Callable[..., Value]


def lift(b: Builder, value: Any) -> Value:
    """A Python object as a kernel sees it."""
    if isinstance(value, Enum):
        return Struct(type(value), (enum_code(value),))
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if kind := type_of_number(value):
        return kind.python_type(value) if kind.weak else b.number(kind.dtype.type(value))
    if isinstance(value, range):
        return Struct(range, (value.start, value.stop, value.step))
    if isinstance(value, tuple):
        return Struct(type(value), tuple(lift(b, item) for item in value))
    if isinstance(value, MethodType):
        return Method(value.__func__, lift(b, value.__self__))
    return value


def dtype_named(name: Value, user: str) -> np.dtype[Any]:
    try:
        kind = named_type(np.dtype(name) if isinstance(name, str) else name)
    except TypeError:
        kind = None
    if kind is None:
        raise Refusal(f"{user} needs a type such as g.f32, and got {describe(name)}.")
    return kind.dtype


def _bit_count(b: Builder, x: Value) -> Value:
    if as_number(x, "bit_count")[1].kind not in "iu":
        raise Refusal(f"{describe(x)} has no bit_count. View it as an unsigned integer first.")
    return x.bit_count() if is_literal(x) else as_type(b, ufuncs.apply(b, np.bitwise_count, x), WEAK_INT)


def _conjugate(b: Builder, x: Value) -> Value:
    kind = as_number(x, "conjugate")[1]
    return as_type(b, ufuncs.apply(b, np.conjugate, x), kind) if kind.kind == "c" else x


def _is_integer(b: Builder, x: Value) -> Value:
    return weak(
        truth(b, operate(b, operator.eq, operate(b, operator.sub, x, ufuncs.apply(b, np.trunc, x)), 0))
    )


_NUMBER_METHODS: dict[str, Callable[..., Value]] = {
    "conjugate": _conjugate,
    "bit_count": _bit_count,
    "is_integer": _is_integer,
}
_NUMPY_METHODS: dict[str, Callable[..., Value]] = {
    "conj": _conjugate,
    "view": lambda b, x, dtype: view(b, x, dtype_named(dtype, "view")),
    "astype": lambda b, x, dtype: convert(b, x, dtype_named(dtype, "astype")),
    "item": lambda b, x: b.call(x.type.python_type, x),
    "clip": lambda b, x, min=None, max=None: b.call(np.clip, x, min, max),
}


def _number_attribute(b: Builder, value: Value, kind: ScalarType, name: str) -> Value:
    if name in ("real", "imag") and kind.kind == "c":
        part = convert(b, value, kind.dtype).parts[name == "imag"]
        return weak(part) if kind.weak else strong(part)
    if name in ("real", "imag"):
        return value if name == "real" else as_type(b, 0, kind)
    if name in ("dtype", "itemsize") and not kind.weak:
        return kind.dtype if name == "dtype" else kind.dtype.itemsize
    if handler := _NUMBER_METHODS.get(name) or (not kind.weak and _NUMPY_METHODS.get(name)):
        return Method(Builtin(name, handler), value)
    if kind.weak and (name in _NUMPY_METHODS or name == "dtype"):
        raise Refusal(f"a Python {kind} has no '{name}'. Cast it first, as in g.f32(x).{name}.")
    raise Refusal(f"{kind} has no '{name}' in kernels. What it has: docs/language.md.")


def _member_value(b: Builder, member: Struct) -> Value:
    assert issubclass(member.cls, Enum)
    if coded_by_value(member.cls):
        return member.items[0]
    return item_of(b, lift(b, tuple(m.value for m in member.cls)), member.items[0], checked=False)


def attribute_of(b: Builder, owner: Value, name: str, read: Callable[[object, str], Any]) -> Value:
    """`read` gets an attribute of an object from outside the kernel."""
    if kind := number_type(owner):
        return _number_attribute(b, owner, kind, name)
    if isinstance(owner, Struct):
        fields = ("start", "stop", "step") if owner.cls is range else field_names(owner.cls) or ()
        if name in fields:
            return owner.items[fields.index(name)]
        if is_member(owner) and name == "value":
            return _member_value(b, owner)
        found = inspect.getattr_static(owner.cls, name, None)
        if isinstance(found, FunctionType):
            return Method(found, owner)
        if isinstance(found, property | cached_property):
            return b.call(found.fget if isinstance(found, property) else found.func, owner)
        owner = owner.cls
    try:
        return lift(b, read(owner, name))
    except Exception as error:  # a property may raise anything
        shown = owner.__name__ if isinstance(owner, type | ModuleType) else describe(owner)
        cause = "" if isinstance(error, AttributeError) else f" that can be read ({error!r})"
        raise Refusal(f"{shown} has no attribute '{name}'{cause}. Check the name.") from None


def item_of(b: Builder, container: Value, index: Value, *, checked: bool = True) -> Value:
    if not is_tuple(container):
        raise Refusal(f"a kernel cannot index {describe(container)}. Only a tuple has items, so use one.")
    if isinstance(index, slice):
        return Struct(tuple, container.items[index])
    index, kind = as_number(index, "an index")
    count = len(container.items)
    if kind.kind not in "iu" and kind != ScalarType(BOOL, weak=True):
        raise Refusal(f"an index must be an integer, not {kind}. Use int().")
    known = constant_of(index)
    if not count or (known is not None and not -count <= known < count):
        raise Refusal(f"the index is out of range for a tuple of {count} items. Use a smaller one.")
    if known is not None:
        return container.items[known]

    position = convert(b, index, I64).node
    if checked:
        low, high = operate(b, operator.ge, index, -count), operate(b, operator.lt, index, count)
        inside = b.op(Op.AND, truth(b, low), truth(b, high))
        b.fail_if(b.negated(inside), Fault.TUPLE_INDEX)
        position = b.select(b.op(Op.LT, position, 0), b.op(Op.ADD, position, count), position)
        position = b.select(inside, position, 0)
    return item_at(b, container.items, position)


def item_at(b: Builder, items: tuple[Value, ...], position: Node) -> Value:
    """The item at a position that is in bounds, in the type that all the items promote to."""
    first = items[0]
    if all(isinstance(x, Struct) and x.cls is first.cls and len(x.items) == len(first.items) for x in items):
        columns = zip(*(x.items for x in items), strict=True)
        return Struct(first.cls, tuple(item_at(b, column, position) for column in columns))
    user = "an index that varies"
    common = reduce(promote, (as_number(x, user)[1] for x in items))
    numbers = [Scalar(common, convert(b, x, common.dtype).parts) for x in items]
    if all(part.op is Op.CONSTANT for x in numbers for part in x.parts):
        tables = zip(*([part.value for part in x.parts] for x in numbers), strict=True)
        return Scalar(common, tuple(b.lookup(np.array(table), position) for table in tables))
    result = numbers[0]
    for index, number in enumerate(numbers[1:], 1):
        result = choose(b, b.op(Op.EQ, position, index), number, result, user)
    return result
