"""The launch of a kernel that takes rows, on every backend. `core.rows` describes those kernels."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace

from gompute_py.core.dtypes import C128, DType
from gompute_py.core.rows import Bound, Way
from gompute_py.device.backend import LoadedKernel, RowLaunch, RowWork
from gompute_py.device.parameters import Leaf, pack
from gompute_py.device.views import View, merge_axes
from gompute_py.device.work import Work
from gompute_py.dispatch.job import Job
from gompute_py.plan.values import Int, Traced, all_of, maximum, peek

_SHORT_RUN = 8  # rows. With fewer along the fastest axis, another is made the fastest.


def main_operand(views: Sequence[View]) -> View:
    """Return the view whose layout matters most, which is the first with the most distinct elements."""

    def distinct(view: View) -> int:
        axes = zip(view.shape, view.strides, strict=True)
        return 0 if view.is_index else math.prod(peek(extent) for extent, stride in axes if peek(stride))

    return max(views, key=distinct)


def launch_rows(
    work: Work,
    kernel: LoadedKernel,
    job: Job,
    shape: Sequence[Int],
    operands: Sequence[View | None],
    words: Sequence[Int] = (),
    may_share: bool = True,
) -> None:
    """Launch a kernel on operands whose first axes have this shape, and whose other axes are their cores.

    An operand is None if the words tell the kernel not to touch it. `job` has the parameters.
    """
    if not (count := math.prod(shape)):
        return
    rank, leaves, interface = len(shape), job.passes[0], kernel.interface
    assert interface.rows
    work.trace.keep(kernel)
    used = [view for view in operands if view]
    main, length = main_operand(used), 1
    for view in used:
        length = maximum(length, math.prod(view.shape[rank:]))
    unused = View(0, tuple(shape), (0,) * rank, C128)
    views = [unused if view is None else view if view.size else _stand_in(work, view) for view in operands]

    order = _outer(main, rank).outermost_first()
    layout = merge_axes([shape[k] for k in order], [[view.strides[k] for k in order] for view in views])
    if rank > 1 and (layout[0] > 1) & (layout[1] < _SHORT_RUN):
        order.append(order.pop(order.index(max(order, key=lambda k: peek(shape[k])))))
        layout = merge_axes([shape[k] for k in order], [[view.strides[k] for k in order] for view in views])
    pitches = zip(operands, layout[2:], strict=False)
    is_dense = all_of(pitch == (0 if x.is_index else x.dtype.itemsize) for x, pitch in pitches if x)

    extents = [[_extent(bound, leaves, words) for bound in row.bounds] for row in interface.rows.scratch]
    dtypes = [row.dtype for row in interface.rows.scratch]
    scratch_bytes = sum(math.prod(each) * dtype.itemsize for each, dtype in zip(extents, dtypes, strict=True))
    step = abs(main.strides[-1]) if main.ndim > rank else 0
    way, workers = kernel.arrange_rows(
        RowWork(count, layout[1], length, step, is_dense, may_share, scratch_bytes)
    )
    scratch = [_scratch(work, way, workers, *each) for each in zip(extents, dtypes, strict=True)]

    strides = [
        *(view.strides[rank:] if view is not unused else (0,) for view in views),
        *(x.strides[1:] for x in scratch),
    ]
    rows = RowLaunch(way, workers, length, words, strides, [view.strides[0] for view in scratch])
    outer = [_outer(view, rank) for view in views] + [
        replace(unused, address=view.address) for view in scratch
    ]
    ordered = [view.transpose(order) for view in outer]
    work.launch_map(kernel, ordered[0].shape, ordered, leaves, kernel.block_size or job.block_size, rows=rows)


def _outer(view: View, rank: int) -> View:
    return replace(view, shape=view.shape[:rank], strides=view.strides[:rank], source=None)


def _stand_in(work: Work, empty: View) -> View:
    """Return memory for an operand whose rows are empty, since a read out of bounds goes to element 0."""
    return replace(empty, address=work.temporary((), C128).address, strides=(0,) * empty.ndim, source=None)


def _extent(bound: Bound, leaves: Sequence[Leaf], words: Sequence[Int]) -> Int:
    """Return the extent of a scratch row, which always has at least one item."""
    largest = 0
    for _, size in pack(bound.slots, leaves, 0, words):
        largest = maximum(largest, size if isinstance(size, Traced) else ctypes.c_int64(size).value)
    return maximum(largest * bound.scale + bound.extra, 1)


def _scratch(work: Work, way: Way, workers: Int, extents: Sequence[Int], dtype: DType) -> View:
    """Return a row for each worker. Those of lanes or threads that run in step lie side by side."""
    if way is Way.ALONG:
        return work.temporary((workers, *extents), dtype)
    return work.temporary((*extents, workers), dtype).transpose([len(extents), *range(len(extents))])
