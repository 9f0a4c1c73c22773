"""Turns whatever a caller holds into an ndarray of a supported dtype, with no copy where it has memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gompute_py.core.dtypes import (
    NUMBER_KINDS,
    TIME_KINDS,
    Array,
    DType,
    ScalarType,
    dtype_kind,
    is_bfloat16,
    is_bfloat16_class,
    short_name,
)
from gompute_py.core.numbers import checked_number, is_python_time, numpy_time
from gompute_py.core.records import input_type
from gompute_py.device.exchange import import_host_bfloat16
from gompute_py.device.metadata import refuse_metadata, refuse_rounding

CASTING_RULES = "no", "equiv", "safe", "same_kind", "unsafe"  # from the strictest
_HOST_DEVICES = (1, 3, 11)  # DLPack's CPU, and the pinned host memory of CUDA and of ROCm


def host_view(value: Any, path: str) -> Array | None:
    """Return an ndarray on the value's own memory, if DLPack or the buffer protocol offers that."""
    refuse_metadata(value, path)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if hasattr(value, "__dlpack_device__"):
        if value.__dlpack_device__()[0] not in _HOST_DEVICES:
            raise TypeError(f"{path} is in a GPU's memory. Copy it to the host first")
        try:
            return as_ndarray(value, np.asarray if hasattr(value, "__array__") else np.from_dlpack)
        except (BufferError, RuntimeError, TypeError) as error:
            raise TypeError(f"{path} cannot be read as an array: {error}") from None
    try:
        return None if isinstance(value, np.generic) else np.asarray(memoryview(value))
    except (TypeError, ValueError):
        return None


def as_ndarray(value: Any, convert: Callable[[Any], Array] = np.asarray) -> Array:
    """Do as NumPy's `convert` does, and also take a host tensor of bf16, which NumPy cannot."""
    try:
        return convert(value)
    except (BufferError, RuntimeError, TypeError):
        if (array := import_host_bfloat16(value)) is None:
            raise
        return array


def convert_sequence(value: Any, declared: DType | None, path: str) -> Array:
    """Return a new ndarray of a value that has no memory to share. A list takes the `declared` dtype."""
    time = numpy_time(value, path) if is_python_time(value) else None
    try:
        array = np.asanyarray(time if time is not None else value)
    except ValueError as error:
        raise ValueError(f"{path} is not a regular array: {error}") from None
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{path} cannot be read as an array: {error}") from None
    refuse_metadata(array, path)
    refuse_rounding(value, array := np.asarray(array), path)
    if declared is None or dtype_kind(declared) not in NUMBER_KINDS or array.dtype.kind in TIME_KINDS:
        return array
    if isinstance(value, list | tuple | range) and _holds_numbers(value):
        return _from_numbers(value, array, declared, path)
    return array


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")


def cast_safely(given: DType, declared: DType | None, path: str, casting: Any = None) -> DType:
    """Return the type that a kernel takes for an array of `given`, which is a supported one.

    `casting` is the caller's own rule, if there is one.
    """
    dtype = input_type(given)
    assert dtype is not None
    if declared is None:
        return dtype
    if casting is not None:
        check_cast(given, declared, casting, path)
    elif not can_cast(dtype, declared, "safe"):
        if dtype_kind(dtype) in NUMBER_KINDS and dtype_kind(declared) in NUMBER_KINDS:
            spelled = "g.bf16" if is_bfloat16(declared) else f"np.{declared.name}"
            raise TypeError(
                f"{path} is {short_name(dtype)}, and taking it as {short_name(declared)} would narrow it. "
                f"Convert it with .astype({spelled})"
            )
        raise TypeError(
            f"{path} has dtype {given}, and must be {short_name(declared)}. Convert it with .astype"
        )
    return declared


def can_cast(given: DType, wanted: DType, casting: Any) -> bool:
    """A call casts only numbers. NumPy would let a time overflow, and would match fields by position."""
    if dtype_kind(given) in NUMBER_KINDS and dtype_kind(wanted) in NUMBER_KINDS:
        return bool(np.can_cast(given, wanted, casting))
    return input_type(given) == input_type(wanted) and (casting != "no" or given.isnative == wanted.isnative)


def check_cast(given: DType, wanted: DType, casting: Any, path: str) -> None:
    if not can_cast(given, wanted, casting):
        looser = next((rule for rule in CASTING_RULES if can_cast(given, wanted, rule)), None)
        fix = f"Pass casting={looser!r} to allow it" if looser else "Convert it with .astype"
        raise TypeError(f"{path} cannot be cast from {given} to {wanted} with casting={casting!r}. {fix}")


def _holds_numbers(items: Any) -> bool:
    types = set(map(type, items))
    if types and types <= {list, tuple, range}:
        return all(map(_holds_numbers, items))
    numbers = int | float | complex | np.number | np.bool_
    return all(issubclass(cls, numbers) or is_bfloat16_class(cls) for cls in types)


def _from_numbers(items: Any, guessed: Array, dtype: DType, path: str) -> Array:
    """Convert a list on the terms on which each of its numbers would be taken alone."""
    if guessed.size and not np.can_cast(guessed.dtype, dtype):
        numbers = np.array(items, dtype=object)
        checked = [checked_number(ScalarType(dtype), number, path) for number in numbers.flat]
        return np.array(checked).reshape(numbers.shape)
    return guessed.astype(dtype)
