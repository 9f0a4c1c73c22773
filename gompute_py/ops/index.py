"""`index`, and what the operations that take arrays of indices share."""

from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from gompute_py.core.dtypes import BOOL, I64, DType, dtype_named, fits, short_name
from gompute_py.core.numbers import whole_number
from gompute_py.core.tables import Index
from gompute_py.device.reader import Reader
from gompute_py.dispatch.operation import Operation
from gompute_py.ir.layout import MAX_INDEX, can_count
from gompute_py.plan.values import apply, examine, peek


def index(n: int, dtype: Any = np.int64) -> Index:
    """Return an input for a kernel that acts as `np.arange(n, dtype=dtype)` and takes no memory.

    `dtype` is an integer type, f32 or f64. Raise `OverflowError` if `n - 1` does not fit an integer `dtype`.
    """
    length, element = whole_number(n, "n"), dtype_named(dtype)
    if not can_count(element):
        raise TypeError(f"an index is of an integer type, f32 or f64, not {short_name(element)}")
    if not 0 <= length <= MAX_INDEX:
        raise ValueError(f"n must be from 0 to {MAX_INDEX}, not {n}")
    if element.kind != "f" and not fits(max(0, length - 1), element):
        raise OverflowError(f"an index up to {length - 1} does not fit {short_name(element)}")
    return Index(length, element)


def skips(out_of_range: object) -> bool:
    """Return whether a constructor's option asks for bad indices to be passed over."""
    if out_of_range not in ("raise", "skip"):
        raise ValueError(f"out_of_range must be 'raise' or 'skip', not {out_of_range!r}")
    return out_of_range == "skip"


def as_indices(value: Any) -> Any:
    """Return the value, unless it is an empty list, which NumPy would take for floats."""
    if isinstance(examine(value), list | tuple | range):
        return apply(lambda items: items or np.empty(0, I64), value)
    return value


class IndexedOperation(Operation):
    """A gather or a scatter. Its callers see `(src, idx, out=)`, and not its function's own signature."""

    summary_line: str
    out_default: Any
    has_elements = False

    @property
    def input_names(self) -> list[str]:
        return ["src", "idx"]

    generic = input_names

    def generic_dtypes(self, given: Sequence[Any]) -> tuple[DType, ...]:
        """A lone dtype is that of the data, with i64 indices."""
        src, idx = super().generic_dtypes([*given, I64] if len(given) == 1 else given)
        self._check_integer(idx)
        return src, idx

    def untyped_params(self) -> list[str]:
        return []

    def describe(self) -> tuple[str, list[Parameter]]:
        inputs = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in self.input_names]
        return self.summary_line, [
            *inputs,
            Parameter("out", Parameter.KEYWORD_ONLY, default=self.out_default),
        ]

    def _check_integer(self, dtype: DType) -> None:
        if dtype.kind not in "iu":
            fix = "Use np.flatnonzero(idx)" if dtype == BOOL else "Convert it with .astype(np.int64)"
            raise TypeError(f"{self.name}: idx is {short_name(dtype)}, and must hold integers. {fix}")

    def read_indices(self, reader: Reader, inputs: tuple[Any, ...], params: Any) -> Any:
        """Check the form of a call, and return its `idx` as a view or a `g.index`."""
        if len(inputs) != 2 or params:
            raise TypeError(f"{self.name} takes src and idx by position, and out= by keyword")
        idx = inputs[1]
        if not isinstance(examine(idx), Index):
            idx = reader.array(as_indices(idx), None, f"{self.name}: idx")
        self._check_integer(peek(idx).dtype)
        return idx
