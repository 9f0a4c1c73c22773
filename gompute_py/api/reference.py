"""Runs a spec's function in plain Python, one element at a time."""

import copy
from contextvars import ContextVar
from functools import reduce
from typing import Any

import numpy as np

from gompute_py.api.calls import Call, bind
from gompute_py.api.definition import Definition
from gompute_py.core.dtypes import DType, ScalarType, int_range, promote, type_of_number
from gompute_py.core.errors import CompileError
from gompute_py.core.params import EnumType, ParamType, checked_number, crossed, field_names
from gompute_py.runtime.arrays import broadcast_shape

# Set while a reference runs, so that a spec which its function calls stays in plain Python too.
IN_REFERENCE: ContextVar[bool] = ContextVar("in_reference", default=False)


class Reference:
    """One call. Elements reach the function as NumPy scalars, and parameters as their annotations say."""

    def __init__(self, definition: Definition, inputs: tuple[Any, ...], params: dict[str, Any]) -> None:
        self._definition = definition
        declared = definition.declaration
        self._call: Call = bind(definition.name, declared, inputs, params)
        self.shape = broadcast_shape(self._call.arrays, [], definition.name)
        self._arrays = {name: np.broadcast_to(array, self.shape) for name, array in self._call.arrays.items()}
        weak = (name for name in declared.inputs if name not in self._arrays)
        self._numbers = {name: leaf.value for name, leaf in zip(weak, self._call.leaves, strict=False)}
        values, kinds = declared.defaults | params, self._call.signature.params
        self._params = {
            name: _typed(kind, values[name]) for name, kind in zip(declared.params, kinds, strict=True)
        }

    def inputs_at(self, index: tuple[int, ...]) -> dict[str, Any]:
        values = self._numbers | {name: array[index] for name, array in self._arrays.items()}
        return {name: values[name] for name in self._definition.declaration.inputs}

    def result_at(self, index: tuple[int, ...]) -> Any:
        token = IN_REFERENCE.set(True)
        try:
            with np.errstate(all="ignore"):
                result = self._definition.spec._function(*self.inputs_at(index).values(), **self._params)
                return _cast_result(result, self._definition.declaration.returns, self._definition.name)
        except Exception as error:
            error.add_note(f"in {self._definition.name}.reference, at index {index}: {self.inputs_at(index)}")
            raise
        finally:
            IN_REFERENCE.reset(token)

    def scalars(self) -> Any:
        """The result of a call on numbers, as a kernel would get it from a spec."""
        result = self.result_at(())
        return tuple(np.array(x)[()] for x in result) if isinstance(result, tuple) else np.array(result)[()]

    def arrays(self) -> Any:
        """In the kernel's dtypes, in which a branch that no element took has a say too."""
        results = [self.result_at(index) for index in np.ndindex(self.shape)]
        several = bool(results) and isinstance(results[0], tuple)
        columns = list(zip(*results, strict=True)) if several else [tuple(results)]
        try:
            interface = self._definition.program(self._call.signature).interface
        except CompileError:
            if not results:
                raise
            # The function may be here to print, which no kernel can.
            dtypes = tuple(reduce(promote, filter(None, map(type_of_number, c))).dtype for c in columns)
        else:
            dtypes, several = interface.outputs, interface.returns_tuple
        with np.errstate(all="ignore"):
            pairs = zip(columns if results else [()] * len(dtypes), dtypes, strict=True)
            outputs = tuple(np.array(column, dtype).reshape(self.shape) for column, dtype in pairs)
        return outputs if several else outputs[0]


def _typed(kind: ParamType, value: Any) -> Any:
    value = crossed(value)
    if isinstance(kind, ScalarType):
        return checked_number(kind, value, "")
    if kind is None or isinstance(kind, EnumType):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_typed, kind.items, value))
    result = copy.copy(value)
    for name, item in zip(field_names(kind.cls) or (), kind.items, strict=True):
        object.__setattr__(result, name, _typed(item, getattr(value, name)))  # it may be frozen
    return result


def _cast_result(result: Any, declared: DType | tuple[DType | None, ...] | None, name: str) -> Any:
    if isinstance(result, tuple) and not isinstance(declared, np.dtype):
        pairs = zip(result, declared or [None] * len(result), strict=True)
        return tuple(_cast_result(item, dtype, name) for item, dtype in pairs)
    result = result[()] if isinstance(result, np.ndarray) else result
    if type_of_number(result) is None or isinstance(declared, tuple):
        raise TypeError(f"{name} returned {result!r}, which is not the number or the tuple that it should be")
    return result if declared is None else _cast(result, declared)


def _cast(value: Any, dtype: DType) -> Any:
    """As a kernel casts: a float saturates, and an integer wraps."""
    if dtype.kind not in "iu":
        return dtype.type(value)
    low, high = int_range(dtype)
    if isinstance(value, float | np.floating):
        value = 0 if value != value else min(max(float(value), low), high)
    return dtype.type((int(value) - low) % (high - low + 1) + low)
