"""Describes objects as a kernel sees them, in plain data that is the same in every process and Python.

A bundle stores digests of these descriptions, so changing one makes every existing bundle stale.
"""

import dataclasses
from contextlib import suppress
from enum import Enum, Flag
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import numpy as np

from gompute_py.core.declaration import call_signature, read_signature
from gompute_py.core.derived import GENERATED_FILES
from gompute_py.core.dtypes import ELEMENT_TYPES, WEAK_TYPES, type_of_number
from gompute_py.core.overrides import NUMBER_METHODS, changes_arithmetic, number_in, overridden_names
from gompute_py.core.params import enum_code, field_names
from gompute_py.core.spec import Spec, definition_of
from gompute_py.core.tags import tag_of
from gompute_py.fingerprint.code_digests import describe_constant
from gompute_py.fingerprint.origins import (
    find_scipy_ufunc,
    is_foreign,
    is_numpy_ufunc,
    is_ours,
    wrapper_casts,
)


def is_generated(function: FunctionType) -> bool:
    """Return whether we or `dataclass` wrote a function, whose code then follows from other facts."""
    code = function.__code__
    return code.co_filename in GENERATED_FILES or code.co_qualname.startswith("__create_fn__.")


def has_own_code(value: object) -> TypeGuard[FunctionType]:
    """Return whether a value is a function that is described by its code. Others are described by name."""
    if not isinstance(value, FunctionType) or is_foreign(value) or is_generated(value):
        return False
    return not is_ours(value) or "<" in value.__code__.co_qualname  # a lambda's name says nothing


def has_own_globals(value: object) -> TypeGuard[FunctionType]:
    """Return whether a value is a function whose globals the user can change."""
    is_written = isinstance(value, FunctionType) and value.__code__.co_filename in GENERATED_FILES
    return is_written or has_own_code(value)


class Describer:
    """Describes values, and numbers the objects among them in the order in which it meets them.

    `root` is the spec that is being compiled, if any. The host passes all of its arguments, so its defaults
    are not in the compiled code, and are left out of its description.
    """

    def __init__(self, root: Spec | None) -> None:
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._root = root
        self._root_function = None if root is None else definition_of(root).function

    def value(self, value: Any) -> Any:
        """Describe an immutable value in full. Give any other a number, and add it to `objects`."""
        if type(value) is float or type(value) is int or type(value) in (str, bytes) or value is None:
            return describe_constant(value)
        if isinstance(value, Enum):
            return "member", self.value(type(value)), hex(enum_code(value))
        if (number := number_in(value)) is not None and changes_arithmetic(value):
            return "subclassed", sorted(overridden_names(type(value), NUMBER_METHODS)), self.value(number)
        if isinstance(value, np.ndarray) and value.ndim == 0 and value[()] is not value:
            return self.value(value[()])
        if kind := type_of_number(value):
            if kind.weak:
                return describe_constant(kind.python_type(value))
            return str(kind), value.tobytes().hex()
        if isinstance(value, np.dtype):
            return "dtype", value.str if value.names is None else str(value)
        if isinstance(value, range | slice):
            return type(value).__name__, self.value((value.start, value.stop, value.step))
        if isinstance(value, tuple):
            return "tuple", type(value) is tuple or self.value(type(value)), [self.value(v) for v in value]
        if isinstance(value, MethodType):
            return "method", self.value((value.__func__, value.__self__))
        if isinstance(value, partial) and type(value).__call__ is partial.__call__:
            return "partial", self.value((value.func, value.args, tuple(sorted(value.keywords.items()))))
        if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
            return "builtin method", value.__name__  # each read makes a new one, and no kernel can call it
        if dataclasses.is_dataclass(type(value)) and is_ours(value):
            return self._describe_record(value)
        if isinstance(value, FunctionType) and value is self._root_function:
            # The kernel also calls its own function as a helper, and there the defaults do count.
            return self.number(value), self._describe_arguments(value, follow_wrapped=False, defaults=True)
        return self.number(value)

    def _describe_record(self, value: Any) -> Any:
        """Describe one of our dataclasses. A field that is added later, with a default, changes nothing."""
        tag, fields = tag_of(type(value)), dataclasses.fields(value)
        names = [*tag.fields, *(field.name for field in fields[len(tag.fields) :])]
        items = zip(names, fields, (getattr(value, field.name) for field in fields), strict=True)
        return tag.name, [
            (name, self.value(item)) for name, field, item in items if item is not field.default
        ]

    def alias(self, value: Any, of: Any) -> bool:
        """Give a new instance the number of another of its class, and return whether that was possible."""
        is_instance = not isinstance(value, FunctionType | type | ModuleType | Spec)
        is_new = id(value) not in self._numbers
        if is_instance and is_new and type(value) is type(of) and id(of) in self._numbers:
            self._numbers[id(value)] = self._numbers[id(of)]
            return True
        return False

    def number(self, value: Any) -> int:
        """Return an object's place in `objects`, and add it there if it is new."""
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self._numbers[id(value)]

    def object(self, owner: Any) -> Any:
        """Describe what the front end can learn of an object without reading a name from it."""
        if isinstance(owner, Spec):
            return self._describe_spec(owner)
        if isinstance(owner, FunctionType) and is_generated(owner):
            return "generated", owner.__name__
        if has_own_code(owner):
            is_root = owner is self._root_function
            arguments = self._describe_arguments(owner, follow_wrapped=False, defaults=not is_root)
            return "function", arguments, sorted(owner.__code__.co_freevars)
        if casts := wrapper_casts(owner):
            return "wrapper", self.value(casts)
        if name := _library_name(owner):
            return name
        if isinstance(owner, ModuleType):
            return "module"
        if isinstance(owner, type):
            return self._describe_class(owner)
        text = str.__str__(owner) if isinstance(owner, str) else None
        return "instance", self.value(type(owner)), callable(owner), text

    def _describe_spec(self, spec: Spec) -> Any:
        definition = definition_of(spec)
        declared, function = definition.declaration, definition.function
        # The order of these steps decides the objects' numbers, and so is part of the bundle format.
        arguments = self._describe_arguments(function, follow_wrapped=True, defaults=spec is not self._root)
        types = tuple(declared.inputs.items()), tuple(declared.params.items()), declared.returns
        facts = self.value((*types, definition.inlines, definition.recipe, *(declared.rest or ())))
        return "spec", facts, self.number(function), arguments

    def _describe_arguments(self, function: FunctionType, follow_wrapped: bool, defaults: bool) -> Any:
        signature = (
            call_signature(function) if follow_wrapped else read_signature(function, follow_wrapped=False)
        )
        # The host does not pass an argument that only a wrapper has, so its default is in the compiled code.
        passed = () if defaults else call_signature(function).parameters
        return [
            (name, p.kind.name, name in passed or p.default is p.empty or self.value(p.default))
            for name, p in signature.parameters.items()
        ]

    def _describe_class(self, cls: type) -> Any:
        facts: list[Any] = ["class", self.value(cls.__bases__), field_names(cls)]
        if dataclasses.is_dataclass(cls):
            facts.append([field.compare for field in dataclasses.fields(cls)])
        if issubclass(cls, Enum):
            facts += [(name, *_describe_member(member)) for name, member in cls.__members__.items()]
            facts.append(issubclass(cls, Flag) and bool(cls.__members__) and hex((~cls(0)).value))
        elif issubclass(cls, tuple):
            defaults = getattr(cls.__new__, "__defaults__", None)
            facts += ["__new__" in vars(cls), "_fields" in vars(cls), self.value(defaults or ())]
        return facts


def _describe_member(member: Enum) -> Any:
    """Describe what the front end takes from an enum member: its code, its truth, and any text or float."""
    text = str.__str__(member) if isinstance(member, str) else None
    number = float.__float__(member) if isinstance(member, float) else None
    return hex(enum_code(member)), bool(member), text, describe_constant(number)


def describe_virtual_bases(objects: list[Any]) -> list[tuple[type, list[bool | None]]]:
    """Return each class that picks its own subclasses, as an ABC does, with its answer for every class."""
    classes = [each for each in objects if isinstance(each, type)]
    candidates = [*classes, *WEAK_TYPES, *(dtype.type for dtype in ELEMENT_TYPES), str, tuple, range]

    def answer(cls: type, base: type) -> bool | None:
        with suppress(TypeError):  # a protocol may refuse `issubclass`
            return issubclass(cls, base)
        return None

    deciding = (cls for cls in classes if type(cls).__subclasscheck__ is not type.__subclasscheck__)
    return [(base, [answer(cls, base) for cls in candidates]) for base in deciding]


def _library_name(owner: Any) -> str | None:
    """Return a lasting name for a function, class or module that is not the user's, or else None."""
    if ufunc := find_scipy_ufunc(owner):
        # Its loops decide a result's type, and SciPy has changed them between releases.
        return f"scipy ufunc {ufunc.__name__} {' '.join(ufunc.types)}"
    if isinstance(owner, np.ufunc):
        return f"{'ufunc' if is_numpy_ufunc(owner) else 'other ufunc'} {owner.__name__}"
    is_named = isinstance(owner, FunctionType | BuiltinFunctionType | ModuleType | type | type(np.clip))
    if is_named and is_ours(owner):
        return f"gompute {tag_of(owner).name}"
    if is_named and is_foreign(owner):
        module = (getattr(owner, "__module__", None) or "").lstrip("_")
        # Python moves things within its packages, so only the package counts. NumPy's whole module name
        # counts, because it has both `max` and `ma.max`.
        return f"{module if module.startswith('numpy') else module.partition('.')[0]} {owner.__name__}"
    return None
