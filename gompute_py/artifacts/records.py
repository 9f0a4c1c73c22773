"""Converts frozen dataclasses to JSON and back, guided by their annotations.

A field that has its default value is left out. So a class can gain a field with a default, and still read
what was stored before.
"""

import dataclasses
import typing
from enum import Enum
from types import NoneType, UnionType
from typing import Any, TypeVar

import numpy as np

from gompute_py.artifacts.container import Unreadable
from gompute_py.core.dtypes import DType, from_short_name, short_name

_T = TypeVar("_T")
_TIMES = "datetime64", "timedelta64"


def to_json(value: Any) -> Any:
    """Return a value as data that `json.dumps` takes."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            f.name: to_json(item)
            for f, item in fields
            if type(item) is not type(f.default) or item != f.default
        }
    if isinstance(value, np.dtype):
        return short_name(value)
    if isinstance(value, Enum):
        return value.name.lower()
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(kind: type[_T], data: Any) -> _T:
    """Rebuild a value of this type from JSON data. Raise Unreadable if the data does not fit the type."""
    try:
        return typing.cast(_T, _decode(kind, data))
    except (TypeError, KeyError, ValueError) as error:
        raise Unreadable(f"is corrupt: its index has a bad field ({error})") from None


def _decode(kind: Any, data: Any) -> Any:
    origin, items = typing.get_origin(kind), typing.get_args(kind)
    if kind == DType:
        return np.dtype(data) if _expect(str, data).startswith(_TIMES) else from_short_name(data)
    if origin in (UnionType, typing.Union):
        (present,) = set(items) - {NoneType}
        return None if data is None else _decode(present, data)
    if origin is tuple:
        kinds = items[:1] * len(_expect(list, data)) if items[-1] is ... else items
        return tuple(_decode(*pair) for pair in zip(kinds, _expect(list, data), strict=True))
    if origin is dict:
        return {key: _decode(items[1], item) for key, item in _expect(dict, data).items()}
    if issubclass(kind, Enum):
        return kind[_expect(str, data).upper()]
    if hasattr(kind, "__dataclass_fields__"):
        types = {field.name: field.type for field in dataclasses.fields(kind)}
        return kind(**{name: _decode(types[name], item) for name, item in _expect(dict, data).items()})
    return _expect(kind, data)


def _expect(kind: type[_T], data: Any) -> _T:
    if type(data) is not kind:
        raise TypeError(f"{kind.__name__} expected")
    return data
