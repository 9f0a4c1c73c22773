"""Objects inside a kernel: bringing them in from outside, and their attributes and items."""

import dataclasses
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, Flag
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gompute_py.core.dtypes import I64, WEAK_INT, ScalarType, spelled_dtype, type_of_number
from gompute_py.core.grid import GEOMETRY, Dim3
from gompute_py.core.overrides import changes_arithmetic, number_in
from gompute_py.core.params import coded_by_value, enum_code, field_names
from gompute_py.frontend import slicing, tables, ufuncs
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import as_type, choose, convert, exact, parts_as, truth, view
from gompute_py.frontend.iterators import MAX_UNROLLED_TRIPS
from gompute_py.frontend.operators import operate
from gompute_py.frontend.time_units import derived_from
from gompute_py.frontend.values import (
    Constant,
    Method,
    PythonError,
    Refusal,
    Scalar,
    Struct,
    Subclassed,
    Text,
    Value,
    as_element,
    as_number,
    constant_of,
    describe,
    is_literal,
    is_member,
    is_static,
    is_tuple,
    kind_of,
    number_type,
    promoted,
    refuse_conversions,
    strong,
    struct,
    weak,
)
from gompute_py.ir.program import Fault, Node, Op

_KNOWN_GETTERS = (None, *(cls.__get__ for cls in (property, cached_property, staticmethod, classmethod)))


@dataclass(frozen=True)
class Builtin:
    """A function that the compiler implements. `handler` takes the builder, then the call's arguments."""

    name: str
    handler: Callable[..., Value]
    takes_containers: bool = False  # Otherwise a list or an array reaches the handler as a tuple.


def lift(b: Builder, value: Any) -> Value:
    """Convert a Python object to the value that a kernel sees."""
    if isinstance(value, Enum):
        return Struct(type(value), (enum_code(value),))
    if (number := number_in(value)) is not None and changes_arithmetic(value):
        refuse_conversions(type(value))
        return Subclassed(type(value), lift(b, number))
    if isinstance(value, np.ndarray) and value.ndim == 0:
        if isinstance(number := lift(b, value[()]) if value[()] is not value else value, Scalar):
            b.masks.outside.update(number.parts)
        return number
    if kind := type_of_number(value):
        return kind.python_type(value) if kind.weak else b.number(kind.dtype.type(value))
    if isinstance(value, range):
        return Struct(range, (value.start, value.stop, value.step))
    if isinstance(value, tuple):
        if id(value) not in b.tuples:
            b.spend(len(value) // 8)
            b.tuples[id(value)] = value, struct(type(value), tuple(lift(b, x) for x in value), b.user_method)
        return b.tuples[id(value)][1]
    if isinstance(value, MethodType):
        return Method(value.__func__, (lift(b, value.__self__),))
    if isinstance(value, partial):
        if type(value).__call__ is not partial.__call__:
            raise Refusal(f"{type(value).__name__} redefines how a partial is called. Use a plain function.")
        keywords = {name: lift(b, item) for name, item in value.keywords.items()}
        return Method(lift(b, value.func), lift(b, value.args).items, keywords)
    return b.lift_object(value)


def dtype_named(name: Value, user: str) -> np.dtype[Any]:
    if (dtype := spelled_dtype(name)) is None:
        raise Refusal(f"{user} needs a type such as g.f32, and got {describe(name)}.")
    return dtype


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
    "astype": lambda b, x, dtype, copy=True: b.call(np.array if copy is True else np.asarray, x, dtype),
    "item": lambda b, x: b.call(x.type.python_type, x),
    "clip": lambda b, x, min=None, max=None: b.call(np.clip, x, min, max),
    "copy": lambda b, x: b.call(np.copy, x),
}
# The methods of a NumPy number that are NumPy's functions of the same name.
_AS_FUNCTIONS = ("any", "all", "round", "squeeze", "sum", "prod", "mean", "max", "min")


def _number_attribute(b: Builder, value: Value, kind: ScalarType, name: str) -> Value:
    if kind.is_time and (name == "item" or not hasattr(np.ndarray, name)):
        raise (Refusal if name == "item" else partial(PythonError, AttributeError))(
            f"{kind} has no '{name}' in kernels. Cast it to a unit, as in t.astype('M8[D]'), or divide a "
            "duration by one, as in d / np.timedelta64(1, 's')."
        )
    if name in ("real", "imag") and kind.kind == "c":
        part = convert(b, value, kind.dtype).parts[name == "imag"]
        return weak(part) if kind.weak else strong(part)
    if name in ("real", "imag"):
        return value if name == "real" else as_type(b, 0, kind)
    if name in ("dtype", "itemsize") and not kind.weak:
        return kind.dtype if name == "dtype" else kind.dtype.itemsize
    if handler := _NUMBER_METHODS.get(name) or (not kind.weak and _NUMPY_METHODS.get(name)):
        return Method(Builtin(name, handler), (value,))
    if not kind.weak and name in (*_AS_FUNCTIONS, "shape", "ndim", "size"):
        return (
            Method(getattr(np, name), (value,)) if name in _AS_FUNCTIONS else b.call(getattr(np, name), value)
        )
    classes = (kind.python_type,) if kind.weak else (kind.dtype.type, np.ndarray)
    error = Refusal if any(hasattr(cls, name) for cls in classes) else partial(PythonError, AttributeError)
    if kind.weak and (name in _NUMPY_METHODS or name == "dtype"):
        raise error(f"a Python {kind} has no '{name}'. Cast it first, as in g.f32(x).{name}.")
    raise error(f"{kind} has no '{name}' in kernels. A kernel sees one element, which is a plain number.")


def _string_method(name: str, b: Builder, text: str, /, *args: Value, **keywords: Value) -> Value:
    """Call a method of a string, whose result is a constant if all its arguments are."""

    def plain(value: Value) -> Any:
        if is_tuple(value):
            return tuple(map(plain, value.items))
        if value is None or type(value) is str or is_literal(value):
            return value
        raise Refusal(f"a string's {name}() takes only constants in kernels, and got {describe(value)}.")

    try:
        result = getattr(text, name)(*map(plain, args), **{key: plain(v) for key, v in keywords.items()})
    except (TypeError, ValueError, LookupError) as error:
        raise PythonError(type(error), f"{name}(): {error}. Check the call.") from None
    except Refusal:
        if name != "format":
            raise
        return Struct(Text, ())
    return b.call(list, lift(b, tuple(result))) if isinstance(result, list) else lift(b, result)


def _member_attribute(b: Builder, member: Struct, name: str) -> Value:
    cls, (code,) = member.cls, member.items
    assert issubclass(cls, Enum)
    if name == "value" and coded_by_value(cls):
        return code
    members = [m for m in cls if not is_literal(code) or enum_code(m) == code]
    if (
        not members
        or not all(hasattr(m, name) for m in members)
        or (issubclass(cls, Flag) and not is_literal(code))
    ):
        raise Refusal(f"not every {cls.__name__} has an attribute '{name}'. Check the name.")
    position = b.constant(0, I64)
    for k, each in enumerate(members[1:], 1):
        position = b.select(truth(b, operate(b, operator.eq, code, enum_code(each))), k, position)
    values = lift(b, tuple(getattr(m, name) for m in members)).items
    return item_at(b, values, position) if len(values) > 1 else values[0]


def table_attribute(b: Builder, table: Struct, name: str) -> Value:
    shape = tables.shape_of(table)
    if name == "size":
        return tables.size_of(b, table)
    if name == "T":
        return slicing.taken(b, table, slicing.transposition(b, table, range(len(shape))[::-1]))
    facts = {"shape": Struct(tuple, shape), "ndim": len(shape), "dtype": tables.dtype_of(table)}
    if name not in facts:
        noun, fix = (kind.noun, "") if (kind := kind_of(table)) else ("a g.Array", tables.WHOLE_ARRAY_FIX)
        raise Refusal(f"{noun} has no '{name}' in kernels. Index it, or loop over it.{fix}")
    return facts[name]


def attribute_of(b: Builder, owner: Value, name: str, read: Callable[[object, str], Any]) -> Value:
    """Return `owner.name`. `read` gets an attribute of an object from outside the kernel."""
    owner = owner.number if isinstance(owner, Subclassed) else owner
    if kind := number_type(owner):
        return _number_attribute(b, owner, kind, name)
    if container := kind_of(owner):
        return container.attribute(b, owner, name)
    if type(owner) is str and hasattr(str, name):
        return Method(Builtin(name, partial(_string_method, name)), (owner,))
    if tables.is_table(owner):
        return table_attribute(b, owner, name)
    if isinstance(owner, np.ufunc) and name == "reduce":
        return Method(np.ufunc.reduce, (owner,))
    if name in Dim3._fields and any(owner is function for function in GEOMETRY):
        raise Refusal(f"g.{owner.__name__} is a function. Call it, as in g.{owner.__name__}().{name}.")
    if isinstance(owner, Struct):
        fields = ("start", "stop", "step") if owner.cls is range else field_names(owner.cls) or ()
        if name in fields:
            return owner.items[fields.index(name)]
        if name == "__class__" and dataclasses.is_dataclass(owner.cls):  # A generated `__eq__` reads it.
            return owner.cls
        b.refuse_if_replaced(owner.cls, name)
        found = inspect.getattr_static(owner.cls, name, None)
        if isinstance(found, FunctionType):
            return Method(found, (owner,))
        if is_member(owner) and not isinstance(found, property):
            return _member_attribute(b, owner, name)
        if getattr(type(found), "__get__", None) not in _KNOWN_GETTERS:
            raise Refusal(
                f"{owner.cls.__name__}.{name} is a {type(found).__name__}, a kind of descriptor that kernels "
                "do not call. Make it a field, a property or a method."
            )
        if isinstance(found, property | cached_property):
            return b.call(found.fget if isinstance(found, property) else found.func, owner)
        owner = owner.cls
    try:
        return lift(b, read(owner, name))
    except Exception as error:  # a property may raise anything
        shown = owner.__name__ if isinstance(owner, type | ModuleType) else describe(owner)
        cause = "" if isinstance(error, AttributeError) else f" that can be read ({error!r})"
        raise PythonError(type(error), f"{shown} has no attribute '{name}'{cause}. Check the name.") from None


def item_of(b: Builder, container: Value, index: Value) -> Value:
    if not tables.is_table(container):
        slicing.require_known_slices(b, index)
    if kind := kind_of(container):
        return kind.item(b, container, index)
    if tables.is_table(container):
        return slicing.taken(b, container, slicing.select(b, container, index))
    if type(container) is str and (isinstance(index, slice) or type(index) is int):
        return _string_method("__getitem__", b, container, index) if type(index) is int else container[index]
    if not is_tuple(container):
        raise Refusal(f"a kernel cannot index {describe(container)}. Use a tuple, a list or an array.")
    if isinstance(index, slice):
        return Struct(tuple, container.items[index])
    position = position_in(b, index, len(container.items), "a tuple")
    return container.items[position] if isinstance(position, int) else item_at(b, container.items, position)


def position_in(b: Builder, index: Value, count: int, noun: str) -> int | Node:
    """Return the position that an index names among some items. One that varies is checked as it runs."""
    known = constant_of(index := tables.as_index(index))
    if not count or (known is not None and not -count <= known < count):
        raise PythonError(
            IndexError, f"the index is out of range for {noun} of {count} items. Use a smaller one."
        )
    if known is not None:
        return int(known % count)
    inside, position = tables.placed(b, exact(b, index), count)
    b.check_index(inside, Fault.TUPLE_INDEX if noun == "a tuple" else Fault.ARRAY_INDEX)
    return position


def item_at(b: Builder, items: tuple[Value, ...], position: Node) -> Value:
    """Return the item at a position that is in bounds, in the type that all the items promote to."""
    first = items[0]
    if tables.is_table(first):
        return _table_at(b, items, position)
    if (
        is_static(first)
        and not is_literal(first)
        and all(x is first or (isinstance(x, Constant) and x == first) for x in items)
    ):
        return first
    if all(isinstance(x, Struct) and x.cls is first.cls and len(x.items) == len(first.items) for x in items):
        columns = zip(*(x.items for x in items), strict=True)
        return Struct(first.cls, tuple(item_at(b, column, position) for column in columns))
    user = "an index that varies"
    if not all(number_type(x) or isinstance(x, Subclassed) for x in items):
        b.unroll_loops(MAX_UNROLLED_TRIPS)
    common = promoted([as_element(x, user)[1] for x in items], user)
    numbers = [Scalar(common, parts_as(b, x, common)) for x in items]
    if all(part.op is Op.CONSTANT for x in numbers for part in x.parts):
        parts = zip(*([part.value for part in x.parts] for x in numbers), strict=True)
        found = Scalar(common, tuple(b.lookup(np.array(table), position) for table in parts))
        return derived_from(b, found, numbers)
    result = numbers[0]
    for index, number in enumerate(numbers[1:], 1):
        result = choose(b, b.op(Op.EQ, position, index), number, result, user)
    return result


def _table_at(b: Builder, items: tuple[Value, ...], position: Node) -> Struct:
    if (kind := kind_of(items[0])) and all(kind_of(x) is kind for x in items):
        items = tuple(kind.agreed(b, items))
    kinds = {(x.cls, x.items[1], len(tables.shape_of(x))) if tables.is_table(x) else None for x in items}
    if len(kinds) > 1:
        raise Refusal(
            "an index that varies chooses among arrays that differ in type, axes or kind of memory. "
            "Make them agree, or use 'if'."
        )
    start, shape, strides = (item_at(b, tuple(x.items[k] for x in items), position) for k in (0, 2, 3))
    return Struct(items[0].cls, (start, tables.dtype_of(items[0]), shape, strides, *items[0].items[4:]))
