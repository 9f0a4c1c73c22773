"""`scatter`: `out[idx] = src`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

import numpy as np

from gompute_py.api.specs import KernelSpec, Options
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import I64, U8, Array, DType, ScalarType
from gompute_py.core.params import ArrayType
from gompute_py.core.recipes import Effects
from gompute_py.core.tables import claim, store
from gompute_py.core.tags import tagged
from gompute_py.device.host_arrays import cast_safely
from gompute_py.device.parameters import Leaf, Role
from gompute_py.device.reader import Reader, check_result_dtype
from gompute_py.device.views import View
from gompute_py.dispatch.binding import bind, broadcast_shape, broadcasts_to
from gompute_py.dispatch.call import Call
from gompute_py.ops.index import IndexedOperation, skips

_CLAIM, _WRITE_IF_CLAIMED, _WRITE, _CHECK = range(4)
_FEW_INDICES = 4096


@tagged("_put")
def _put(src: Any, idx: Any, rank: Any, *, target: Any, claims: Any, phase: np.uint8) -> Any:
    """A GPU's threads have no order. So each claims its place with its rank, and the last then writes."""
    if phase == _CHECK:
        if not -len(target) <= idx < len(target):
            store(target, idx, target[idx])  # the read is a fault, and the write is dropped
    elif -len(target) <= idx < len(target):
        if phase == _CLAIM:
            claim(claims, idx, rank)
        elif phase == _WRITE or claims[idx] == rank:
            store(target, idx, src)


class Scatter(IndexedOperation):
    constructor = "scatter"
    summary_line, out_default = "Does `out[idx] = src`. Among duplicates, the last wins.", Parameter.empty
    skip = False

    def signature(self, dtypes: Sequence[DType]) -> Signature:
        src, idx = dtypes
        return Signature(
            tuple(map(ScalarType, (src, idx, I64))), (ArrayType(src), ArrayType(I64), ScalarType(U8))
        )

    def _check(self, reader: Reader, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> list[View]:
        """Return `src`, `idx` and `out`.

        Indices on the host are checked here, as `out` holds the caller's data.
        """
        idx, path = self.read_indices(reader, inputs, params), f"{self.name}: out"
        if out is None:
            raise TypeError(f"{self.name} needs out=, the array to write to")
        if (target := reader.writable(out, path)).ndim != 1:
            raise ValueError(f"{path} must be a 1-D array, and has shape {target.shape}")
        check_result_dtype(target, cast_safely(reader.array(out, None, path).dtype, None, ""), path)
        declared = replace(self.declaration, inputs={"src": target.dtype, "idx": None}, params={})
        src, idx = bind(reader, self.name, declared, (inputs[0], idx), {}).arrays.values()
        if not broadcasts_to(src.shape, idx.shape):
            raise ValueError(
                f"{self.name}: src is {src.shape}, idx is {idx.shape}, and src must broadcast to idx"
            )
        if not self.skip and idx.owner is None and idx.size:
            indices = (0, idx.size - 1) if idx.is_index else idx.array()
            reader.trace.call(_check_range, self.name, indices, target.shape[0])
        return [src, idx, target]

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        src, idx, target = self._check(call, inputs, out, params)
        shape = broadcast_shape({"src": src, "idx": idx}, [], self.name)
        kernel = call.load(self.signature((target.dtype, cast_safely(idx.dtype, None, ""))))
        in_order = kernel.device.in_order
        claims = call.temporary((0,) if in_order else target.shape, I64)
        tables = [Leaf(self.name, None, table=view, role=Role.WRITE) for view in (target, claims)]
        job = call.make_job(shape, [src, idx, View.index(shape, I64)], tables, self.block_size)

        def run(*phases: int) -> None:
            call.run(
                kernel, replace(job, passes=[[*tables, Leaf("phase", n, ScalarType(U8))] for n in phases])
            )

        if idx.owner is not None and not self.skip:
            run(_CHECK)
            call.wait()
        if not in_order:
            call.fill(claims, np.zeros((), I64))
        run(*([_WRITE] if in_order else [_CLAIM, _WRITE_IF_CLAIMED]))
        return out if call.allocates else None

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        reader = Reader()  # It holds the memory of a `src` that is a number.
        src, idx, target = (view.array() for view in self._check(reader, inputs, out, params))
        for value, place in list(np.broadcast(src, idx)):
            _put(value, int(place), 0, target=target, claims=None, phase=np.uint8(_WRITE))
        return out


class SkippingScatter(Scatter):
    skip = True


def _check_range(name: str, indices: Array | tuple[int, int], length: int) -> None:
    if isinstance(indices, tuple):
        ends = indices
    elif indices.size <= _FEW_INDICES:  # These start far sooner than `min` and `max`, but may copy the array.
        ends = indices.item(indices.argmin()), indices.item(indices.argmax())
    else:
        distinct = indices[(*(slice(None if stride else 1) for stride in indices.strides), ...)]
        ends = int(distinct.min()), int(distinct.max())
    for end in ends:
        if not -length <= end < length:
            raise IndexError(f"{name}: idx holds {end}, and out has {length} elements")


def scatter(
    *,
    out_of_range: str = "raise",
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec:
    """Make a spec whose call `spec(src, idx, out=out)` does `out[idx] = src`, for a 1-D array `out`.

    If an index occurs more than once, the last one in C order wins. `name`, `block_size` and `dtypes` are as
    for `g.gather`.

    Args:
        out_of_range: With `"raise"`, an index that is out of range makes the call raise `IndexError` before
            it writes anything. With `"skip"`, that element is ignored.
    """
    kind = SkippingScatter if skips(out_of_range) else Scatter
    return KernelSpec(
        kind, _put, Options("scatter" if name is None else name, block_size, dtypes, {}), Effects()
    )
