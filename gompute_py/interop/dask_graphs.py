"""The graph of a call on Dask arrays, for each way in which an operation splits into chunks."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from gompute_py.core import tree
from gompute_py.dispatch.operation import Axes, Axis, CombiningOperation, Core, Kept, Key, Split
from gompute_py.interop.chunks import ChunkCall
from gompute_py.interop.request import Request, each, each_numbered


class LazyCall:
    """A checked call. Its grid of tasks has the axes that broadcast, which Dask knows by their numbers."""

    def __init__(
        self,
        request: Request,
        chunk_call: ChunkCall,
        axes: Axes,
        sizes: Mapping[Axis, Any],
        elements: Mapping[Key, Any],
        wholes: Sequence[Any],
    ) -> None:
        self._request, self._call, self._axes, self._sizes = request, chunk_call, axes, sizes
        self._grid = tuple(sorted(axis for axis in sizes if isinstance(axis, int)))
        self._unused = itertools.count(len(self._grid))  # the numbers for the axes that are in one chunk
        self._indices = [self._numbered(axes.inputs[key]) for key in elements]
        self._wholes = [(x, self._numbered([Core("")] * x.ndim)) for x in wholes]
        self._align(list(elements.values()))
        self._name = f"{request.name}-{tokenize(chunk_call, self._arguments)}"
        # The least of nothing is an error, which need not wait for the graph to run.
        is_empty = any(sizes[axis] == 0 for axis in axes.along)
        self._dtypes = request.operation.delivered_dtypes(chunk_call.signature, is_empty, request.params)

    def result(self) -> Any:
        split = self._request.operation.split
        if split is Split.COMBINE:
            return self._combined()
        if split is Split.OVERLAP:
            return self._overlapped()
        return self._carried() if split is Split.CARRY and self._axes.along else self._results(self._call)

    def _numbered(self, axes: Sequence[Axis]) -> tuple[int, ...]:
        return tuple(axis if isinstance(axis, int) else next(self._unused) for axis in axes)

    def _align(self, arrays: Sequence[Any]) -> None:
        """Take these arrays as the elements, once they are all cut at the same places."""
        pairs = zip(arrays, self._indices, strict=True)
        self._chunks, aligned = da.unify_chunks(*itertools.chain(*pairs))
        self._chunks |= {k: (0,) for k in self._grid if self._sizes[k] == 0}

        def recut(array: Any, index: tuple[int, ...]) -> Any:
            """Dask leaves an empty array's chunks as they are."""
            chunks = [self._chunks[k] if n > 1 else (n,) for k, n in zip(index, array.shape, strict=True)]
            return da.zeros(array.shape, dtype=array.dtype, chunks=chunks) if array.size == 0 else array

        self._arrays = list(map(recut, aligned, self._indices))

    @property
    def _arguments(self) -> list[tuple[Any, tuple[int, ...]]]:
        return [*zip(self._arrays, self._indices, strict=True), *self._wholes]

    def _require_known(self, axes: Sequence[int]) -> None:
        if any(math.isnan(self._sizes[axis]) for axis in axes):
            raise ValueError(
                f"{self._request.name} must know where each chunk lies, and their lengths are unknown. "
                "Call .compute_chunk_sizes() on each array first"
            )

    def _blockwise(
        self, function: Any, name: str, axes: Sequence[Axis], dtype: Any, arguments: Sequence[Any]
    ) -> Any:
        """Return an array of these axes, with a task for each cell of the grid."""
        index = self._numbered(axes)
        return da.blockwise(
            function,
            index,
            *itertools.chain(*arguments),
            name=name,
            meta=np.empty((0,) * len(index), dtype),
            new_axes={k: self._sizes[axis] for k, axis in zip(index, axes, strict=True) if k != axis},
            adjust_chunks={k: self._chunks[k] for k in self._grid},
            align_arrays=False,
            concatenate=True,
        )

    def _results(self, function: Any, *first: Any) -> Any:
        """Return the results of a function that takes these arguments, and then a chunk of each array."""
        arguments = [*first, *self._arguments]
        if not isinstance(self._dtypes, tuple):
            return self._blockwise(function, self._name, self._axes.results[0], self._dtypes, arguments)
        tuples = self._blockwise(function, self._name, self._grid, object, arguments)

        def item(k: int, dtype: Any) -> Any:
            name, axes = _named(self._name, k), self._axes.of_result(k)
            return self._blockwise(operator.getitem, name, axes, dtype, [(tuples, self._grid), (k, None)])

        return each_numbered(self._dtypes, item)

    def _overlapped(self) -> Any:
        """A chunk gets no halo at an edge of the array, so the kernel itself says what lies past that."""
        request, sizes = self._request, self._sizes
        halo = request.operation.halo(self._call.signature, len(self._grid), request.params)
        split = {k: depth for k, depth in halo.depths.items() if depth and len(self._chunks[k]) > 1}
        if not split or any(sizes[k] == 0 for k in self._grid):
            return self._results(self._call)
        self._require_known(self._grid)
        depths = {k: depth for k, depth in split.items() if depth < sizes[k]}
        boundary = "periodic" if halo.wraps else "none"

        def extended(array: Any, index: tuple[int, ...]) -> Any:
            own = {k: axis for k, axis in enumerate(index) if axis in split and array.shape[k] > 1}
            array = array.rechunk({k: -1 for k, axis in own.items() if axis not in depths})
            depth = {k: depths[axis] for k, axis in own.items() if axis in depths}
            return da.overlap.overlap(array, depth, dict.fromkeys(depth, boundary)) if depth else array

        self._align(list(map(extended, self._arrays, self._indices)))
        trim = partial(da.overlap.trim_overlap, depth=depths, boundary=dict.fromkeys(depths, boundary))
        return each(self._results(self._call), trim) if depths else self._results(self._call)

    def _parts(self) -> Any:
        """Return an array whose chunks are not arrays, but each chunk's part of the result."""
        function: Callable[..., Any] = self._call.lanes
        ends, along = [], self._axes.along
        is_split = any(len(self._chunks[k]) > 1 for k in along)
        if cast(CombiningOperation, self._request.operation).needs_position and is_split:
            self._require_known(along)
            function = partial(self._call.placed, [self._sizes[k] for k in along])
            for k in along:
                pairs = np.array(list(itertools.pairwise(np.cumsum([0, *self._chunks[k]]))))
                ends.append((da.from_array(pairs.ravel(), 2), (k,)))
        return self._blockwise(function, f"chunk-{self._name}", self._grid, object, [*ends, *self._arguments])

    def _carried(self) -> Any:
        """Only the chain of merges runs in order, and each of those takes two totals for each row."""
        parts, name, (axis,) = self._parts(), f"carry-{self._name}", self._axes.along
        layer: dict[Any, Any] = {}
        for cell in np.ndindex(parts.numblocks):
            before = (*cell[:axis], cell[axis] - 1, *cell[axis + 1 :])
            merged = [(name, *before)] * (cell[axis] > 1) + [(parts.name, *before)]
            layer[name, *cell] = (self._call.narrowed, merged) if cell[axis] else None
        graph = HighLevelGraph.from_collections(name, layer, dependencies=[parts])
        return self._results(
            self._call.resumed, (da.Array(graph, name, parts.chunks, meta=parts), self._grid)
        )

    def _combined(self) -> Any:
        """The parts of each chunk of the result merge in C order, by the groups of `core.tree`."""
        parts, name, along = self._parts(), self._name, self._axes.along
        groups: dict[tuple[int, ...], list[Any]] = {}
        for cell in np.ndindex(parts.numblocks):
            outer = tuple(block for k, block in enumerate(cell) if k not in along)
            groups.setdefault(outer, []).append((parts.name, *cell))
        layer: dict[Any, Any] = {}
        for outer, keys in groups.items():
            while len(keys) > tree.RADIX:
                runs = [keys[k : k + tree.RADIX] for k in range(0, len(keys), tree.RADIX)]
                keys = [(f"combine-{name}", *outer, len(keys), k) for k in range(len(runs))]
                layer |= {key: (self._call.narrowed, run) for key, run in zip(keys, runs, strict=True)}
            layer[name, *outer, 0] = self._call.finished, keys
        graph = HighLevelGraph.from_collections(name, layer, dependencies=[parts])

        def result(k: int, dtype: Any) -> Any:
            axes, own = self._axes.of_result(k), _named(name, k)
            found = [axis for axis in axes if not isinstance(axis, Kept)]
            chunks = [self._chunks[axis] if isinstance(axis, int) else (self._sizes[axis],) for axis in found]
            items = {
                (own, *outer, *[0] * (len(found) - len(outer))): (operator.getitem, (name, *outer, 0), k)
                if isinstance(self._dtypes, tuple)
                else (name, *outer, 0)
                for outer in groups
            }
            whole = HighLevelGraph({**graph.layers, own: items}, {**graph.dependencies, own: {name}})
            array = da.Array(whole, own, tuple(chunks), meta=np.empty((0,) * len(found), dtype))
            spread = tuple(None if isinstance(axis, Kept) else slice(None) for axis in axes)
            return array[spread] if len(found) < len(axes) else array

        return each_numbered(self._dtypes, result)


def _named(name: str, part: object) -> str:
    """Dask groups tasks by what precedes the token."""
    prefix, _, token = name.rpartition("-")
    return f"{prefix}-{tokenize(token, part)}"
