"""Flattens a structured parameter into its leaves, and builds one again from them."""

import copy
import inspect
import operator
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property, lru_cache
from types import NoneType
from typing import Any

import numpy as np

from gompute_py.core.dtypes import WEAK_INT, ScalarType, element_type, type_of_number
from gompute_py.core.numbers import checked_number, described, is_python_time, numpy_time
from gompute_py.core.overrides import check_plain_arithmetic
from gompute_py.core.params import (
    PARAMETER_KINDS,
    ArrayType,
    ConstantType,
    EnumType,
    ParamType,
    StructType,
    check_depth,
    coded_by_value,
    declared_type,
    enum_code,
    field_names,
    is_constant,
    item_paths,
)
from gompute_py.device.host_arrays import cast_safely, is_array
from gompute_py.device.parameters import Leaf
from gompute_py.device.reader import Reader
from gompute_py.device.views import View
from gompute_py.plan.values import apply, attribute, examine, peek, pin, pin_equal, read_integer, unpack

_FLATTEN_A_COPY = (
    "It is not contiguous, so it has no flat view. Keep `flat = a.flatten()` and pass that. If the kernel "
    "writes to it, finish with `a[...] = flat.reshape(a.shape)`"
)
_declared_by_class: Callable[[Any, str], ParamType] = lru_cache(maxsize=256)(declared_type)


def convert_param(value: Any, path: str = "") -> Any:
    """Return what stands for a value in a kernel: itself, unless its class defines `__gompute_param__`."""
    depth = 0
    while convert := getattr(type(examine(value)), "__gompute_param__", None):
        value, depth = apply(convert, value), depth + 1
        check_depth(depth, path)
    if type(peek(value)) is np.ndarray and read_integer(attribute(value, "ndim")) == 0:
        examine(value := apply(operator.getitem, value, ()))
    return with_numpy_time(value, path)


def with_numpy_time(value: Any, path: str) -> Any:
    """Return any time as NumPy's scalar, and hold the plan to its unit. Any other value stays as it is."""
    if is_python_time(examine(value)):
        value = apply(numpy_time, value, path)
    if isinstance(examine(value), np.datetime64 | np.timedelta64):
        pin_equal(attribute(value, "dtype"))
    return value


def items_of(value: Any) -> tuple[Any, ...]:
    """Return the items of a tuple, or the fields of a named tuple or a dataclass."""
    names = field_names(type(examine(value)))
    return unpack(value) if names is None else tuple(attribute(value, name) for name in names)


def constant_type(value: Any) -> ConstantType:
    """Return the type of an argument that is compiled into the kernel. A plan holds to its value."""
    is_single = isinstance(examine(value), bool | NoneType)
    return ConstantType(pin(value) if is_single else pin_equal(value))


def flatten(
    reader: Reader, declared: ParamType, value: Any, path: str, leaves: list[Leaf], depth: int = 0
) -> ParamType:
    """Check a parameter, append its numbers and tables to `leaves`, and return its type."""
    check_depth(depth, path)
    if declared is None and hasattr(cls := type(examine(value)), "__gompute_param__"):
        declared = _declared_by_class(cls, path)
    given = peek(value := convert_param(value, path))
    if declared is None and is_constant(given):
        return constant_type(value)
    if declared is None or depth:  # Only the kernel's own annotation is a cast.
        check_plain_arithmetic(given, path)
    declared = declared or _type_of(reader, value, path)

    if isinstance(declared, ScalarType):
        checked_number(declared, given, path)
        leaves.append(Leaf(path, value, declared))
        return declared
    if isinstance(declared, ArrayType):
        leaves.append(Leaf(path, value, table=_read_table(reader, value, declared, path)))
        return declared
    if isinstance(declared, EnumType):
        if not isinstance(given, declared.cls):
            raise _wrong_class(f"{path} must be a member of", declared.cls, given)
        leaves.append(Leaf(path, _code_of(value), WEAK_INT))
        return EnumType(type(given))

    assert isinstance(declared, StructType)
    if not isinstance(given, declared.cls):
        raise _wrong_class(f"{path} must be a", declared.cls, given)
    if declared.cls not in (tuple, type(given)):
        # A subclass brings its own fields and methods.
        return flatten(reader, None, value, path, leaves, depth + 1)
    _check_attributes(value, declared.cls, path)
    items = unpack(value) if declared.cls is tuple else items_of(value)
    if len(items) != len(declared.items):
        raise TypeError(f"{path} must have {len(declared.items)} items, not {len(items)}")
    fields = zip(declared.items, items, item_paths(path, declared.cls, len(items)), strict=True)
    return StructType(declared.cls, tuple(flatten(reader, *field, leaves, depth + 1) for field in fields))


def _wrong_class(demand: str, cls: type, given: Any) -> TypeError:
    if type(given).__name__ != cls.__name__:
        return TypeError(f"{demand} {cls.__name__}, not {described(given)}")
    return TypeError(
        f"{demand} {cls.__name__}, and its class is another of that name. If {cls.__name__} has been defined "
        "again, as in a notebook, then define the kernel and make the value again too"
    )


def _type_of(reader: Reader, value: Any, path: str) -> ParamType:
    given = peek(value)
    if not isinstance(given, Enum) and (scalar := type_of_number(given)):
        return scalar
    if isinstance(given, View) or is_array(given):
        view = reader.array(value, None, path)
        return ArrayType(element_type(view.dtype) or view.dtype, max(view.ndim, 1))
    if isinstance(given, Enum) or field_names(type(given)) is not None:
        return _declared_by_class(type(given), path)
    if isinstance(given, tuple):
        return StructType(tuple, (None,) * len(given))
    if reader.on_device:
        reader.view(value, path)  # which explains why a host array is refused
    raise TypeError(f"{path} is {described(given)}, and a parameter must be {PARAMETER_KINDS}")


def _read_table(reader: Reader, value: Any, declared: ArrayType, path: str) -> View:
    view = reader.array(value, dtype := declared.dtype, path)
    if view.ndim != declared.ndim:
        fix = "Flatten it with .ravel()" if view.is_dense() else _FLATTEN_A_COPY
        fix = fix if declared.ndim == 1 else "Reshape it"
        other = f". Or annotate it as g.{ArrayType(dtype, view.ndim)}" if view.ndim else ""
        raise ValueError(
            f"{path} must be a {declared.ndim}-D array, and has shape {view.shape}. {fix}{other}"
        )
    cast_safely(view.dtype, dtype, path)
    if view.dtype == dtype:
        return view
    return reader.copied(view, dtype, f"{path.rpartition(': ')[2]} is {view.dtype}, not {dtype}")


def _code_of(member: Any) -> Any:
    """Return `enum_code` of a member, with no call of Python."""
    cls = type(peek(member))
    if coded_by_value(cls):
        code = attribute(member, "_value_")
    else:
        code = apply(
            operator.getitem, {each.name: enum_code(each) for each in cls}, attribute(member, "_name_")
        )
    examine(code)
    return code


def _check_attributes(value: Any, cls: type, path: str) -> None:
    """Refuse an instance that hides an attribute of its class with one of its own."""
    if not hasattr(peek(value), "__dict__"):
        return
    own = attribute(value, "__dict__")
    for name in peek(own).keys() - set(field_names(cls) or ()):
        if not isinstance(getattr(cls, name, cached_property(id)), cached_property):
            raise TypeError(
                f"{path}.{name} is no field, so a kernel would see the class's value. Annotate it"
            )
    pin(apply(frozenset(peek(own)).issuperset, own))


def unflatten(kind: ParamType, value: Any, leaves: Iterator[Leaf], table: Callable[[Leaf], Any]) -> Any:
    """Return a parameter as plain Python should get it, made of these leaves.

    `table` gives a leaf's array.
    """
    value = convert_param(value)
    if isinstance(kind, ConstantType):
        return kind.value
    if not isinstance(kind, StructType):
        leaf = next(leaves)
        return value if isinstance(kind, EnumType) else leaf.value if leaf.table is None else table(leaf)
    items = [unflatten(*item, leaves, table) for item in zip(kind.items, items_of(value), strict=True)]
    if isinstance(value, tuple):
        return tuple.__new__(type(value), items)
    result = copy.copy(value)
    for name, item in zip(field_names(kind.cls) or (), items, strict=True):
        # A descriptor of the user's would change the value a second time.
        found = inspect.getattr_static(kind.cls, name, None)
        if not inspect.isdatadescriptor(found) or inspect.ismemberdescriptor(found):
            object.__setattr__(result, name, item)  # it may be frozen
    return result
