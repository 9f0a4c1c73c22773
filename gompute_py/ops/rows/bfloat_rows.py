"""The rows of bf16 that a row kernel's function gets in plain Python."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gompute_py.core.dtypes import F32, Array, is_bfloat16


def _in_f32(method: Callable[..., Any]) -> Callable[..., Any]:
    def total(row: Array, axis: Any = None, dtype: Any = None, out: Any = None, **options: Any) -> Any:
        if not is_bfloat16(row.dtype) or dtype is not None or out is not None:
            return method(row, axis, dtype, out, **options)
        return method(row.astype(F32), axis, **options).astype(row.dtype)

    return total


class _Row(np.ndarray[Any, Any]):
    """Its totals accumulate in f32, as a kernel's do. With ml_dtypes' own, a sum of ones stops at 256."""

    sum, prod, mean, var, std = (
        _in_f32(getattr(np.ndarray, name)) for name in ("sum", "prod", "mean", "var", "std")
    )

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array.view(_Row) if array.ndim else array[()]


def as_python_rows(rows: Array) -> Array:
    """Return an input's rows as plain Python should get them."""
    return rows.view(_Row) if is_bfloat16(rows.dtype) else rows
