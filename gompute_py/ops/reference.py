"""Runs a spec's function in plain Python, one element at a time."""

from functools import reduce
from typing import Any

import numpy as np

from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import TIME_KINDS, DType, int_range, promote, type_of_number
from gompute_py.core.errors import CompileError
from gompute_py.core.numbers import copy_cast
from gompute_py.core.recipes import as_tuple
from gompute_py.device.reader import Reader
from gompute_py.dispatch.binding import broadcast_shape, in_python
from gompute_py.dispatch.operation import Operation, Split
from gompute_py.ir.program import Interface


class Reference:
    """One call. Elements reach the function as NumPy scalars, and parameters as their annotations say."""

    def __init__(
        self, operation: Operation, inputs: tuple[Any, ...], params: dict[str, Any], out: Any = None
    ) -> None:
        self._operation, self._reader = operation, Reader()
        self.arguments = arguments = operation.bind(self._reader, inputs, out, params)
        is_map = operation.split is Split.ELEMENTS  # Only a map's mask may have more axes than its inputs.
        self.shape = broadcast_shape(
            arguments.masked_arrays if is_map else arguments.arrays, [], operation.name
        )
        mask = arguments.mask.array() if is_map and arguments.mask else True
        self.mask = np.broadcast_to(np.array(mask, bool), self.shape)
        dtypes = arguments.signature.array_dtypes
        self._arrays = {
            name: np.broadcast_to(in_python(view, dtype), self.shape)
            for (name, view), dtype in zip(arguments.arrays.items(), dtypes, strict=True)
        }
        self._params = arguments.rebuild_params(arguments.leaves, lambda leaf: leaf.value.copy())

    def inputs_at(self, index: tuple[int, ...]) -> dict[str, Any]:
        return self.arguments.inputs | {name: array[index] for name, array in self._arrays.items()}

    def result_at(self, index: tuple[int, ...]) -> Any:
        try:
            result = self._operation.evaluate(list(self.inputs_at(index).values()), self._params)
            with np.errstate(all="ignore"):
                return cast_result(result, self._operation.declaration.returns, self._operation.name)
        except Exception as error:
            error.add_note(f"in {self._operation.name}.reference, at index {index}: {self.inputs_at(index)}")
            raise

    def scalars(self) -> Any:
        """Return the result of a call on numbers, as a kernel would get it from a spec."""
        result = self.result_at(())
        return tuple(np.array(x)[()] for x in result) if isinstance(result, tuple) else np.array(result)[()]

    def results(self) -> list[Any]:
        """Return the result of each element in the mask, in C order."""
        return [self.result_at(index) for index in np.ndindex(self.shape) if self.mask[index]]

    def arrays(self, typed: bool = True) -> Any:
        """Return the results in the kernel's dtypes, which a branch that no element took may have widened.

        A kernel that stores no results has none, and then they are not `typed`.
        """
        results = self.results()
        several = bool(results) and isinstance(results[0], tuple)
        columns = list(zip(*results, strict=True)) if several else [tuple(results)]
        dtypes = tuple(reduce(promote, filter(None, map(type_of_number, c or [0.0]))).dtype for c in columns)
        if typed and (
            interface := compiled_interface(self._operation, self.arguments.signature, bool(results))
        ):
            dtypes, several = interface.outputs, interface.returns_tuple
        outputs = tuple(np.zeros(self.shape, dtype) for dtype in dtypes)
        with np.errstate(all="ignore"):
            for output, column in zip(outputs, columns if results else [()] * len(dtypes), strict=True):
                values = [cast(x, output.dtype) if isinstance(x, complex) else x for x in column]
                output[self.mask] = np.array(values, output.dtype)
        return outputs if several else outputs[0]


def compiled_interface(operation: Operation, signature: Signature, is_optional: bool) -> Interface | None:
    """Return a kernel's interface, or None if it `is_optional` and the function does not compile.

    A function may be run in plain Python to print, which no kernel can.
    """
    try:
        return operation.program(signature).interface
    except CompileError:
        if not is_optional:
            raise
        return None


def cast_result(result: Any, declared: DType | tuple[DType | None, ...] | None, name: str) -> Any:
    if isinstance(result, tuple) and not isinstance(declared, np.dtype):
        pairs = zip(result, declared or [None] * len(result), strict=True)
        return tuple(cast_result(item, dtype, name) for item, dtype in pairs)
    result = result.flat[0] if isinstance(result, np.ndarray) and result.size == 1 else result
    if type_of_number(result) is None or isinstance(declared, tuple):
        raise TypeError(f"{name} returned {result!r}, which is not the number or the tuple that it should be")
    return result if declared is None else cast(result, declared)


def cast(value: Any, dtype: DType) -> Any:
    """Cast as a kernel does: a float saturates, and an integer wraps."""
    if isinstance(value, complex) and dtype.kind not in "cb":
        raise ValueError(f"plain Python gives {value}, where the kernel's real result is NaN")
    if dtype.kind in TIME_KINDS:
        return np.array("NaT" if isinstance(value, float) and value != value else value).astype(dtype)[()]
    if dtype.kind not in "iu":
        return dtype.type(value)
    low, high = int_range(dtype)
    if (kind := type_of_number(value)) and kind.kind == "f":
        value = 0 if value != value else min(max(float(value), low), high)
    return dtype.type((int(value) - low) % (high - low + 1) + low)


def deliver(result: Any, out: Any, name: str, casting: str | None = None, mask: Any = True) -> Any:
    """Return `result`, or `out` once it holds that wherever the mask is true."""
    if out is None:
        return result
    arrays = [np.asarray(item) for item in as_tuple(result)]
    outputs = Reader().outputs(out, [array.dtype for array in arrays], name, casting)
    for output, array in zip(outputs, arrays, strict=True):
        broadcast_shape({"the result": array}, [output], name)
    for output, array in zip(outputs, arrays, strict=True):
        copy_cast(output.array(), array, mask)
    return out
