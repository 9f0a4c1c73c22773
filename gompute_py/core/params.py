"""The types of parameters, as annotations declare them."""

import dataclasses
import typing
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

from gompute_py.core.dtypes import DType, ScalarType, is_generic, named_type, short_name, unaliased
from gompute_py.core.tables import Array
from gompute_py.core.tags import tagged

MAX_PARAMETER_BYTES = 2048
_MAX_DEPTH = 32
PARAMETER_KINDS = (
    "a number, a string, None, an enum, a fixed-length tuple, a dataclass, a named tuple or a g.Array"
)


@tagged("EnumType", "cls")
@dataclass(frozen=True)
class EnumType:
    cls: type[Enum]


@tagged("ArrayType", "dtype")
@dataclass(frozen=True)
class ArrayType:
    dtype: DType
    ndim: int = 1

    def __str__(self) -> str:
        return f"Array[{short_name(self.dtype)}{f', {self.ndim}' * (self.ndim > 1)}]"


@tagged("ConstantType", "value")
@dataclass(frozen=True, eq=False)
class ConstantType:
    """The type of an argument whose value is compiled into the kernel."""

    value: str | int | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantType) and str(self) == str(other)  # True is not 1 here.

    def __hash__(self) -> int:
        return hash(self.value)

    def __str__(self) -> str:
        return ascii(self.value)


@tagged("StructType", "cls", "items")
@dataclass(frozen=True)
class StructType:
    """A tuple, a named tuple or a dataclass."""

    cls: type
    items: tuple["ParamType", ...]


# None stands for "whatever the value is". It appears in declared types, never in those of values.
ParamType: TypeAlias = ScalarType | EnumType | ArrayType | ConstantType | StructType | None


def is_constant(value: object) -> bool:
    """Return whether a value is one that a kernel always takes as a constant."""
    return value is None or type(value) is str


def field_names(cls: type) -> tuple[str, ...] | None:
    """The fields of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


def item_paths(path: str, cls: type, count: int) -> list[str]:
    names = field_names(cls)
    return [f"{path}.{name}" for name in names] if names else [f"{path}[{i}]" for i in range(count)]


def coded_by_value(cls: type[Enum]) -> bool:
    return all(type(member.value) is int for member in cls.__members__.values())


def enum_code(member: Enum) -> int:
    """The number that stands for a member: its value if the enum's are all integers, else its place."""
    return int(member.value) if coded_by_value(type(member)) else list(type(member)).index(member)


def is_concrete(declared: ParamType) -> bool:
    if isinstance(declared, StructType):
        return all(is_concrete(item) for item in declared.items)
    return declared is not None


def holds_array(actual: ParamType) -> bool:
    return (
        any(map(holds_array, actual.items))
        if isinstance(actual, StructType)
        else isinstance(actual, ArrayType)
    )


def byte_size(actual: ParamType) -> int:
    if isinstance(actual, ConstantType):
        return 0
    if isinstance(actual, StructType):
        return sum(byte_size(item) for item in actual.items)
    if isinstance(actual, ArrayType):
        return 8 + 16 * actual.ndim
    return actual.dtype.itemsize if isinstance(actual, ScalarType) else 8


def declared_type(annotation: Any, path: str, depth: int = 0) -> ParamType:
    """The type that a parameter's annotation names."""
    check_depth(depth, path)
    annotation = unaliased(annotation)
    if annotation in (Any, tuple, Array) or is_generic(annotation):
        return None
    if scalar := named_type(annotation):
        return scalar
    items = typing.get_args(annotation)
    if typing.get_origin(annotation) is Array and (element := named_type(items[0])):
        return ArrayType(element.dtype, *items[1:])
    if typing.get_origin(annotation) is tuple and items[1:] == (...,):
        raise TypeError(f"{path} is annotated {annotation}, which has no fixed length. List each item's type")
    if typing.get_origin(annotation) is tuple:
        return _declared_struct(tuple, items, path, depth)
    if isinstance(annotation, type):
        if convert := getattr(annotation, "__gompute_param__", None):
            return declared_type(_hints(convert, path).get("return", Any), path, depth + 1)
        if issubclass(annotation, Enum):
            return EnumType(annotation)
        if (names := field_names(annotation)) is not None:
            hints = _hints(annotation, path)
            return _declared_struct(annotation, tuple(hints.get(name, Any) for name in names), path, depth)
    shown = annotation.__name__ if isinstance(annotation, type) else annotation
    raise TypeError(f"{path} is annotated {shown}, and a parameter must be {PARAMETER_KINDS}")


def _declared_struct(cls: type, annotations: tuple[Any, ...], path: str, depth: int) -> StructType:
    paths = item_paths(path, cls, len(annotations))
    return StructType(
        cls, tuple(declared_type(a, p, depth + 1) for a, p in zip(annotations, paths, strict=True))
    )


def _hints(owner: Any, path: str) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except (NameError, AttributeError, SyntaxError) as error:
        raise TypeError(f"an annotation in {path} ({owner.__qualname__}) cannot be read: {error}") from None


def check_depth(depth: int, path: str) -> None:
    if depth > _MAX_DEPTH:
        raise TypeError(f"{path[:60]} contains itself, or nests more than {_MAX_DEPTH} deep")
