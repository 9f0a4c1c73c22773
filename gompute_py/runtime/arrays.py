"""Checks a call's arrays, and arranges them so that a kernel may write as it reads."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from gompute_py.core.dtypes import (
    SUPPORTED_NAMES,
    Array,
    DType,
    ScalarType,
    element_type,
    short_name,
    type_of_number,
)
from gompute_py.core.params import checked_number
from gompute_py.runtime.job import Job, address_of

_OVERLAP_EFFORT = 10**5  # np.shares_memory can otherwise take exponential time


def _refuse_mask(value: object, path: str) -> None:
    # Asking the type by name spares every process the import of numpy.ma.
    if type(value) is not np.ndarray and any(cls.__name__ == "MaskedArray" for cls in type(value).__mro__):
        raise TypeError(f"{path} is a masked array, and its mask would be lost. Pass .filled(value) instead")
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {bool, int, float, complex}:
        for item in value:
            _refuse_mask(item, path)


def as_input(value: Any, declared: DType | None, path: str) -> tuple[Any, ScalarType]:
    """An array of a supported dtype or, for a Python number that no annotation types, that number."""
    if type(value) is not np.ndarray and (kind := type_of_number(value)) and kind.weak:
        if declared is None:
            return kind.python_type(value), kind
        return np.array(checked_number(ScalarType(declared), value, path)), ScalarType(declared)

    _refuse_mask(value, path)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{path} is not a regular array: {error}") from None
    if declared is not None and isinstance(value, list | tuple | range) and _holds_python_numbers(value):
        return _from_numbers(value, array, declared, path), ScalarType(declared)
    dtype = element_type(array.dtype)
    if dtype is None:
        found = f"has dtype {array.dtype}" if array.ndim or array is value else f"is a {type(value).__name__}"
        raise TypeError(f"{path} {found}, and an input must be an array of: {SUPPORTED_NAMES}")
    if declared is not None and not np.can_cast(dtype, declared):
        raise TypeError(
            f"{path} is {short_name(dtype)}, and its annotation, {short_name(declared)}, would narrow it. "
            f"Convert it with .astype(np.{declared.name})"
        )
    dtype = dtype if declared is None else declared
    return array.astype(dtype, copy=False), ScalarType(dtype)


def _holds_python_numbers(items: Any) -> bool:
    types = set(map(type, items))
    if types and types <= {list, tuple, range}:
        return all(map(_holds_python_numbers, items))
    return all(issubclass(cls, int | float | complex | np.number | np.bool_) for cls in types)


def _from_numbers(items: Any, guessed: Array, dtype: DType, path: str) -> Array:
    """A list takes the annotated dtype, on the terms that each of its numbers would."""
    if guessed.size and not np.can_cast(guessed.dtype, dtype):
        numbers = np.array(items, dtype=object)
        return np.array([checked_number(ScalarType(dtype), n, path) for n in numbers.flat]).reshape(
            numbers.shape
        )
    return guessed.astype(dtype)


def checked_outputs(out: Any, dtypes: Sequence[DType], kernel: str, name: str = "out") -> list[Array]:
    given = out if isinstance(out, tuple) else (out,)
    if len(given) != len(dtypes):
        wanted = "one array" if len(dtypes) == 1 else f"a tuple of {len(dtypes)} arrays"
        raise (ValueError if isinstance(out, tuple) else TypeError)(f"{kernel}: {name} must be {wanted}")
    paths = [
        f"{kernel}: {name}[{k}]" if isinstance(out, tuple) else f"{kernel}: {name}" for k in range(len(given))
    ]
    for array, dtype, path in zip(given, dtypes, paths, strict=True):
        _refuse_mask(array, path)
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{path} must be a NumPy array to be written to, not a {type(array).__name__}")
        if array.dtype != dtype:
            raise TypeError(f"{path} has dtype {array.dtype}, and must have exactly the result's, {dtype}")
        if _overlaps_itself(array):
            raise ValueError(f"{path} holds several elements in the same memory. Pass a copy of it")
        if not array.flags.writeable:
            raise ValueError(f"{path} is read-only. Pass a writable array, such as a copy of it")
    arrays = [np.asarray(array) for array in given]
    if any(_overlap(a, b) for a, b in combinations(arrays, 2)):
        raise ValueError(f"{kernel}: the arrays in {name} overlap. Give each result its own")
    return arrays


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc:
        return False
    # Two elements that collide first differ on some axis, and may be moved together until one is at 0.
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        if len(rest) > 1 and _overlap(rest[:1], rest[1:]):
            return True
    return False


def _overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, _OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def broadcast_shape(inputs: dict[str, Array], outputs: Sequence[Array], kernel: str) -> tuple[int, ...]:
    try:
        shape = np.broadcast_shapes(*(array.shape for array in inputs.values()))
    except ValueError:
        shapes = ", ".join(f"{name} is {array.shape}" for name, array in inputs.items())
        raise ValueError(f"{kernel}: the shapes do not broadcast: {shapes}") from None
    for output in outputs:
        pairs = zip(shape[::-1], output.shape[::-1], strict=False)
        if len(shape) > output.ndim or any(need not in (1, have) for need, have in pairs):
            raise ValueError(f"{kernel}: out has shape {output.shape}, and the result has shape {shape}")
        if output.shape != outputs[0].shape:
            raise ValueError(f"{kernel}: the arrays in out have shapes {outputs[0].shape} and {output.shape}")
    return outputs[0].shape if outputs else shape


def new_outputs(shape: tuple[int, ...], dtypes: Sequence[DType], inputs: Sequence[Array]) -> list[Array]:
    """In Fortran order if the inputs are, so that all are walked through memory together."""
    full = [array.flags for array in inputs if array.shape == shape]
    fortran = bool(full) and all(flags.f_contiguous and not flags.c_contiguous for flags in full)
    return [np.empty(shape, dtype, order="F" if fortran else "C") for dtype in dtypes]


def make_job(
    inputs: Sequence[Array], outputs: Sequence[Array], params: bytes, block_size: int, fresh: bool
) -> Job:
    shape = outputs[0].shape

    def readable(array: Array) -> Array:
        view = array if array.shape == shape else np.broadcast_to(array, shape)
        if fresh or all(same_elements(view, output) or not _overlap(array, output) for output in outputs):
            return view
        return np.broadcast_to(without_repeats(array).copy(order="K"), shape)

    operands = [*map(readable, inputs), *outputs]
    if len(shape) > 1:
        order = sorted(range(len(shape)), key=lambda axis: -abs(outputs[0].strides[axis]))
        operands = [array.transpose(order) for array in operands]
    return Job(operands[: len(inputs)], operands[len(inputs) :], params, block_size, fresh)


def same_elements(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape have each element in the same bytes."""
    return a is b or (a.strides == b.strides and a.itemsize == b.itemsize and address_of(a) == address_of(b))


def without_repeats(array: Array) -> Array:
    """A broadcast view with each repeated axis cut back to length 1."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
