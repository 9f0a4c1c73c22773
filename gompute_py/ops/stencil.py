"""`stencil`: one result for each element, from the elements around it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, overload

import numpy as np

from gompute_py.api.specs import KernelSpec, Options, callers_scope, unwrap
from gompute_py.core import recipes
from gompute_py.core.declaration import Signature, declare
from gompute_py.core.dtypes import I64, Array, type_of_number
from gompute_py.core.recipes import EDGE, as_tuple
from gompute_py.device.reader import Reader
from gompute_py.device.views import View
from gompute_py.dispatch.binding import Arguments, broadcast_shape
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.operation import Halo, Operation, Split
from gompute_py.dispatch.rows import launch_rows
from gompute_py.ir.layout import INDEX_STRIDE
from gompute_py.ops import axes
from gompute_py.ops.reference import Reference, cast_result, deliver
from gompute_py.plan.values import Int, maximum, minimum

# NumPy's names for the modes of scipy.ndimage.
PADDING = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "edge",
    "mirror": "reflect",
    "wrap": "wrap",
}

_Box = tuple[list[Int], list[Int]]  # a corner and the extents


class Stencil(Operation):
    constructor = "stencil"
    recipe: recipes.Stencil
    options, forms = ("axis",), (EDGE,)
    split, takes_records = Split.OVERLAP, False
    fusable = is_stage = True

    def offset_axes(self, ndim: int, rank: int, params: Mapping[str, Any]) -> Sequence[int]:
        """Return the axis of the inputs that each of an index's offsets moves along."""
        if not axes.is_given(options := self.options_among(params), "axis"):
            if ndim < rank:
                raise ValueError(
                    f"{self.name} has offsets along {rank} axes, and its inputs have only {ndim}"
                )
            return range(ndim - rank, ndim)
        if len(found := axes.read_axes(self.name, options["axis"], ndim)) != rank:
            raise ValueError(f"{self.name} has offsets along {rank} axes, and axis= names {len(found)}")
        return found

    def halo(self, signature: Signature, ndim: int, params: Mapping[str, Any]) -> Halo:
        """A reflection at an edge turns an offset round, so a chunk needs as much on both sides."""
        rows = self.entries(signature)[0].interface.rows
        assert rows
        pairs = zip(self.offset_axes(ndim, len(rows.reach), params), rows.reach, strict=True)
        return Halo({axis: max(-low, high) for axis, (low, high) in pairs}, self.recipe.mode == "wrap")

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        arguments = self.bind(call, inputs, None, params)
        shape, kernel = broadcast_shape(arguments.arrays, [], self.name), call.load(arguments.signature)
        assert kernel.interface.rows
        reach, dtypes = kernel.interface.rows.reach, kernel.interface.outputs
        along = self.offset_axes(len(shape), len(reach), params)
        if out is None and not call.allocates:
            raise TypeError(f"{self.name}: a stencil does not work in place. Pass out=")
        given = axes.given_results(call, self.name, out, [shape] * len(dtypes), dtypes)
        arrays = [axes.in_memory(call, view) for view in arguments.arrays.values()]
        outputs = given or axes.new_results(call, shape, dtypes, arrays)
        edge_kernel = call.load(replace(arguments.signature, form=EDGE))

        def launch(job: Job) -> None:
            # An input's core has the strides of the offsets, and only the element itself.
            views = [view.broadcast_to(shape) for view in job.inputs]
            views = [
                x.reshaped((*shape, *[1] * len(along)), (*x.strides, *(x.strides[k] for k in along)))
                for x in views
            ]
            origin = View.index(shape, I64)
            positions = [
                origin.reshaped(shape, [INDEX_STRIDE * (j == k) for j in range(len(shape))]) for k in along
            ]
            *edges, interior = _boxes(shape, along, reach)
            launch_rows(
                call, kernel, job, interior[1], [view.part(*interior) for view in (*views, *job.outputs)]
            )
            for box in edges:
                operands = [view.part(*box) for view in (*views, *positions, *job.outputs)]
                launch_rows(call, edge_kernel, job, box[1], operands, [shape[k] for k in along])

        call.run(
            kernel,
            call.make_job(shape, arrays, arguments.leaves, self.block_size, outputs, not given, launch),
        )
        return call.result_of(outputs, out, kernel.interface.returns_tuple)

    def align(self, reader: Reader, arguments: Arguments, params: Mapping[str, Any]) -> None:
        """A box of a stencil's inputs has edges of its own, so a call on it would give other results."""

    def call_from_reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        if not any(isinstance(value, _Neighbourhood) for value in inputs):
            return NotImplemented
        declared = self.declaration
        cast = [
            x.astype(dtype) if dtype else x
            for x, dtype in zip(inputs, declared.inputs.values(), strict=False)
        ]
        return cast_result(self.evaluate(cast, params), declared.returns, self.name)

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        return deliver(_StencilReference(self, inputs, params).arrays(), out, self.name)


def _boxes(shape: Sequence[Int], along: Sequence[int], reach: Sequence[tuple[int, int]]) -> Iterator[_Box]:
    """Yield the boxes along the edges, and last the one whose offsets stay inside. Any may be empty."""
    corner, extents = [0] * len(shape), list(shape)
    for axis, (low, high) in zip(along, reach, strict=True):
        first = minimum(-low, shape[axis])
        stop = maximum(first, shape[axis] - high)
        for start, extent in ((0, first), (stop, shape[axis] - stop)):
            corner[axis], extents[axis] = start, extent
            yield corner.copy(), extents.copy()
        corner[axis], extents[axis] = first, stop - first
    yield corner, extents


class _StencilReference(Reference):
    def __init__(self, operation: Stencil, inputs: tuple[Any, ...], params: dict[str, Any]) -> None:
        super().__init__(operation, inputs, params)
        self._recipe = operation.recipe
        self._find_axes = partial(operation.offset_axes, len(self.shape), params=params)

    def inputs_at(self, index: tuple[int, ...]) -> dict[str, Any]:
        around = {
            name: _Neighbourhood(array, index, self._recipe, self._find_axes)
            for name, array in self._arrays.items()
        }
        return self.arguments.inputs | around


@dataclass(frozen=True, repr=False)
class _Neighbourhood:
    """What a stencil's function sees of an input in plain Python."""

    array: Array
    index: tuple[int, ...]
    recipe: recipes.Stencil
    find_axes: Callable[[int], Sequence[int]]

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def astype(self, dtype: Any) -> "_Neighbourhood":
        return replace(self, array=self.array.astype(dtype, copy=False))

    def __repr__(self) -> str:
        return f"<the elements around {self.array[self.index]}>"

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any) -> Any:
        """Apply a map that is fused in front of the stencil."""
        if isinstance(ufunc, np.ufunc):
            return NotImplemented
        results = ufunc(*(x.array if isinstance(x, _Neighbourhood) else x for x in inputs))
        mapped = tuple(replace(self, array=result) for result in as_tuple(results))
        return mapped if isinstance(results, tuple) else mapped[0]

    def __getitem__(self, key: Any) -> Any:
        offsets, index, mode = as_tuple(key), list(self.index), self.recipe.mode
        for k, each in enumerate(offsets):
            if isinstance(each, slice):
                steps = range(each.start, each.stop, each.step or 1)
                return np.array([self[(*offsets[:k], step, *offsets[k + 1 :])] for step in steps], self.dtype)
        for axis, offset in zip(self.find_axes(len(offsets)), offsets, strict=True):
            extent, position = self.array.shape[axis], index[axis] + offset
            if 0 <= position < extent:
                index[axis] = position
            elif mode == "constant":
                return self.dtype.type(self.recipe.cval)
            else:
                padding: Any = PADDING[mode]
                index[axis] = np.pad(np.arange(extent), abs(offset), padding)[position + abs(offset)]
        return self.array[tuple(index)]


@overload
def stencil(
    function: Callable[..., Any],
    /,
    *,
    mode: str = "reflect",
    cval: complex = 0,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec: ...
@overload
def stencil(
    *,
    mode: str = "reflect",
    cval: complex = 0,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> Callable[[Callable[..., Any]], KernelSpec]: ...
def stencil(
    function: Callable[..., Any] | None = None,
    /,
    *,
    mode: str = "reflect",
    cval: complex = 0,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec | Callable[[Callable[..., Any]], KernelSpec]:
    """Make a spec that computes each element of its result from the input's neighbouring elements.

    This works as a decorator, with or without options. `name`, `block_size` and `dtypes` are as for `g.map`.

    Args:
        function: The kernel. It indexes each input by offsets from the current element, as in `a[-1, 0]`. The
            offsets apply to the last axes, unless a call gives `axis`.
        mode: What lies beyond an edge, as in `scipy.ndimage`. It is `"reflect"`, `"mirror"`, `"nearest"`,
            `"wrap"` or `"constant"`.
        cval: The value beyond an edge when `mode` is `"constant"`.
    """
    if not (isinstance(mode, str) and mode in PADDING):
        raise ValueError(f"mode must be one of {', '.join(map(repr, PADDING))}, not {mode!r}")
    if (kind := type_of_number(cval)) is None or kind.is_time:
        raise TypeError(f"cval must be a number, not {cval!r}")
    options = Options(name, block_size, dtypes, callers_scope())
    recipe = recipes.Stencil(mode, kind.python_type(cval))

    def make(function: Callable[..., Any]) -> KernelSpec:
        plain, _ = unwrap(function)
        declaration = declare(plain, name or plain.__name__, options.scope, rows=True)
        return KernelSpec(Stencil, plain, options, recipe, declaration)

    return make if function is None else make(function)
