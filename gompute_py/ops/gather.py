"""`gather`: `src[idx]`, as a map of the indices with `src` for its table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gompute_py.api.specs import KernelSpec, Options
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import DType, ScalarType
from gompute_py.core.params import ArrayType
from gompute_py.core.tags import tagged
from gompute_py.device.host_arrays import cast_safely
from gompute_py.device.reader import Reader
from gompute_py.dispatch.binding import Arguments
from gompute_py.dispatch.call import Call
from gompute_py.ops.index import IndexedOperation, skips
from gompute_py.ops.map import Map


@tagged("_take")
def _take(idx: Any, *, src: Any) -> Any:
    return src[idx]


@tagged("_take_or_keep")
def _take_or_keep(idx: Any, old: Any, *, src: Any) -> Any:
    return src[idx] if -len(src) <= idx < len(src) else old


class Gather(IndexedOperation, Map):
    constructor = "gather"
    summary_line, out_default = "Gives `src[idx]`.", None
    inlines = fusable = False
    whole_inputs, options, forms = 1, (), ()

    @property
    def _skip(self) -> bool:
        return self.function is _take_or_keep

    def signature(self, dtypes: Sequence[DType]) -> Signature:
        src, idx = dtypes
        return Signature((ScalarType(idx), ScalarType(src))[: 1 + self._skip], (ArrayType(src),))

    def bind(self, reader: Reader, inputs: tuple[Any, ...], out: Any, params: Mapping[str, Any]) -> Arguments:
        elements = [self.read_indices(reader, inputs, params)]
        src = reader.array(inputs[0], None, f"{self.name}: src")
        if src.ndim != 1:
            raise ValueError(
                f"{self.name}: src must be a 1-D array, and has shape {src.shape}. Pass its .ravel()"
            )
        if self._skip:
            dtype = cast_safely(src.dtype, None, "")
            elements += [np.zeros((), dtype)[()]] if out is None else reader.outputs(out, [dtype], self.name)
        return super().bind(reader, tuple(elements), out, {"src": src})

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        if out is None and not call.allocates:
            raise TypeError(f"{self.name}: run() needs out=")
        return super().plan(call, inputs, out, params)


def gather(
    *,
    out_of_range: str = "raise",
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec:
    """Make a spec whose call `spec(src, idx)` returns `src[idx]`, for a 1-D array `src`.

    `name` and `block_size` are as for `g.map`.

    Args:
        out_of_range: With `"raise"`, an index that is out of range makes the call raise `IndexError`. With
            `"skip"`, that element of `out` is left unchanged, or is 0 in a new result.
        dtypes: The types to compile ahead. Each entry is a pair of dtypes for `src` and `idx`, or one dtype
            for `src` with i64 indices.
    """
    function = _take_or_keep if skips(out_of_range) else _take
    return KernelSpec(Gather, function, Options("gather" if name is None else name, block_size, dtypes, {}))
