"""Builds a dataclass inside a kernel.

The result cannot change. Only while `__init__` or `__post_init__` runs are its fields in a cell of the heap.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from types import FunctionType
from typing import Any

from gompute_py.core.declaration import read_signature
from gompute_py.core.params import field_names
from gompute_py.fingerprint.descriptions import is_generated
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.constructs.dicts import entries_of
from gompute_py.frontend.objects import attribute_of, lift
from gompute_py.frontend.values import (
    Kind,
    Method,
    PythonError,
    Refusal,
    Struct,
    Value,
    describe,
    kind_of,
    struct,
)

_UNSET = object()


class Unfinished(Kind):
    """The `self` of a dataclass that is being built. Its one item is the cell that holds its fields."""

    @classmethod
    def attribute(cls, b: Builder, value: Struct, name: str) -> Value:
        accessor = inspect.getattr_static(cls.python_type, name, None)
        if isinstance(accessor, cached_property):
            raise Refusal(
                f"'{name}' would keep a value from before the fields are final. Make it a property."
            )
        if isinstance(accessor, property):
            b.refuse_if_replaced(cls.python_type, name)
            return b.call(accessor.fget, value)
        now = Struct(cls.python_type, b.heap.read(value.items[0]).items)
        if (found := attribute_of(b, now, name, b.read_attribute)) is _UNSET:
            raise PythonError(AttributeError, f"the field '{name}' has no value yet. Assign it first.")
        is_bound = isinstance(found, Method) and found.args and found.args[0] is now
        return Method(found.function, (value,)) if is_bound else found

    @classmethod
    def items(cls, b: Builder, value: Struct) -> tuple[Value, ...]:
        raise Refusal(f"{cls.noun} has only its fields to give. Read them by name.")


@cache
def _unfinished(cls: type) -> type[Unfinished]:
    return type("Unfinished", (Unfinished,), {"python_type": cls, "noun": f"an unfinished {cls.__name__}"})


def is_unfinished(value: Value) -> bool:
    return issubclass(kind_of(value) or object, Unfinished)


def set_field(b: Builder, instance: Struct, name: str, value: Value, is_forced: bool = False) -> None:
    """Assign to a field of an unfinished instance. A frozen class allows that only if it `is_forced`."""
    cls, items = instance.cls.python_type, list(b.heap.read(instance.items[0]).items)  # type: ignore[attr-defined]
    names = field_names(cls) or ()
    if name not in names:
        raise Refusal(f"{cls.__name__} has no field '{name}'. Declare it, with field(init=False).")
    if not is_forced and cls.__dataclass_params__.frozen:
        raise Refusal(f"{cls.__name__} is frozen. Assign its field with object.__setattr__.")
    items[names.index(name)] = value
    b.heap.write(instance.items[0], Struct(tuple, tuple(items)))


def _force_field(b: Builder, instance: Value, name: Value, value: Value, /) -> None:
    if not (is_unfinished(instance) and type(name) is str):
        raise Refusal("a kernel can set a field only while its dataclass is built. Use dataclasses.replace.")
    set_field(b, instance, name, value, is_forced=True)


def _check_plain(b: Builder, cls: type) -> None:
    """Refuse a class that does more than store what its constructor is given."""
    hooks = (
        b.user_method(type(cls), "__call__"),
        b.user_method(cls, "__new__"),
        b.user_method(cls, "__setattr__"),
    )
    held = [inspect.getattr_static(cls, name, None) for name in field_names(cls) or ()]
    if (
        any(hook and not is_generated(hook) for hook in hooks)
        or cls.__new__ is not object.__new__  # type: ignore[comparison-overlap]
        or any(inspect.isdatadescriptor(x) and not inspect.ismemberdescriptor(x) for x in held)
    ):
        raise Refusal(
            f"{cls.__name__} has a __new__, a __setattr__, a metaclass or a field's descriptor of its own, "
            "which kernels do not call. Build it outside the kernel, and pass it as a parameter."
        )


def _initial_values(b: Builder, owner: type, given: Mapping[str, Value]) -> dict[str, Value]:
    """Return the value of each field and each `InitVar` that has one, as a generated `__init__` would."""
    values = {}
    for name, field in entries_of(b, lift(b, b.read_attribute(owner, "__dataclass_fields__"))).items():
        # The last three decide the constructor's signature, so the kernel's fingerprint must have them too.
        keys = "default", "default_factory", "init", "kw_only", "_field_type"
        default, factory, *_, role = (b.read_attribute(field, key) for key in keys)
        b.read_attribute(role, "name")
        if name in given:
            values[name] = given[name]
        elif factory is not dataclasses.MISSING:
            values[name] = b.call(lift(b, factory))
        elif default is not dataclasses.MISSING:
            values[name] = lift(b, default)
    return values


def build_dataclass(b: Builder, cls: type, args: tuple[Value, ...], keywords: dict[str, Value]) -> Struct:
    """Return `cls(*args, **keywords)`."""
    _check_plain(b, cls)
    for base in filter(dataclasses.is_dataclass, cls.__mro__):  # This decides whose `__init__` runs.
        b.read_attribute(b.read_attribute(base, "__dataclass_params__"), "init")
    names, owner = field_names(cls) or (), next(base for base in cls.__mro__ if "__init__" in vars(base))
    method, initialise = b.user_method(cls, "__init__"), vars(owner)["__init__"]
    values: dict[str, Value] = {}
    if isinstance(initialise, FunctionType) and is_generated(initialise):
        signature = read_signature(initialise)
        try:
            given = signature.bind(None, *args, **keywords).arguments
        except TypeError as error:
            raise PythonError(TypeError, f"{cls.__name__}(): {error}. Check the call.") from None
        values = _initial_values(b, owner, given)
        others = [name for name in values if name in signature.parameters and name not in names]
        method = b.user_method(owner, "__post_init__") and b.user_method(cls, "__post_init__")
        args, keywords = tuple(map(values.get, others)), {}
    elif method is None:
        raise Refusal(f"{cls.__name__} has no __init__ that a kernel can run. Let dataclass write one.")
    for name in names:  # A field that is never assigned reads as its class's attribute.
        if name not in values and not inspect.ismemberdescriptor(getattr(cls, name, _UNSET)):
            values[name] = lift(b, b.read_attribute(cls, name)) if hasattr(cls, name) else _UNSET
    items = tuple(values.get(name, _UNSET) for name in names)
    if method:
        cell = b.allocate(Struct(tuple, items))
        b.call(method, Struct(_unfinished(cls), (cell,)), *args, **keywords)
        items = b.heap.read(cell).items
    if unset := [name for name, item in zip(names, items, strict=True) if item is _UNSET]:
        raise Refusal(
            f"the field '{unset[0]}' of {cls.__name__} gets no value. Assign it in the constructor."
        )
    return struct(cls, items, b.user_method)


def _replace(b: Builder, instance: Value, /, **changes: Value) -> Value:
    if not (isinstance(instance, Struct) and dataclasses.is_dataclass(instance.cls)):
        raise Refusal(
            f"dataclasses.replace needs a dataclass, and got {describe(instance)}. Build one first."
        )
    pairs = zip(dataclasses.fields(instance.cls), instance.items, strict=True)
    return b.call(instance.cls, **{field.name: item for field, item in pairs if field.init} | changes)


HANDLERS: dict[Any, Callable[..., Value]] = {dataclasses.replace: _replace, object.__setattr__: _force_field}
