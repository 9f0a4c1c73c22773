"""The launches that reduce or scan rows. A few long rows are cut up, in ways that leave the bits alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gompute_py.core import tree
from gompute_py.core.dtypes import DType
from gompute_py.core.recipes import ScanStart
from gompute_py.core.rows import Way
from gompute_py.device.backend import LoadedKernel
from gompute_py.device.views import View
from gompute_py.device.work import Work
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.rows import launch_rows, main_operand
from gompute_py.plan.values import Int

_MIN_SPANS, _MIN_BLOCKS = 2, 4
_SHRINKAGE = 16  # A round's totals take at most this fraction of its inputs' bytes.


def _cut(row: View, first: Int, extents: Sequence[Int], steps: Sequence[Int]) -> View:
    """Return a view with new axes in place of the last. They start at an item, and move by so many items."""
    *strides, stride = row.strides
    shape, inner = (*row.shape[:-1], *extents), (step * stride for step in steps)
    return replace(
        row, address=row.address + first * stride, shape=shape, strides=(*strides, *inner), source=None
    )


def _rows_like(work: Work, main: View, length: Int, dtypes: Sequence[DType]) -> list[View]:
    """Return scratch rows of another length, whose axes are in the same order in memory as another's."""
    shape, order = (*main.shape[:-1], length), main.outermost_first()
    back = sorted(range(len(order)), key=order.__getitem__)
    return [work.temporary(tuple(shape[k] for k in order), dtype).transpose(back) for dtype in dtypes]


def reduce_rows(
    work: Work,
    kernel: LoadedKernel,
    load_again: Callable[[], LoadedKernel],
    job: Job,
    rows: Sequence[View],
    outputs: Sequence[View],
    totals: Sequence[DType],
    finishes: bool,
) -> None:
    """Reduce rows that are not empty to their results or, unless it `finishes`, to their totals."""
    (*outer, length), main = rows[0].shape, main_operand(rows)
    unused = [None] * (len(kernel.interface.outputs) - len(outputs))
    kept = sum(dtype.itemsize for dtype in totals)
    depth = next(d for d in range(2, 8) if kept * _SHRINKAGE <= main.dtype.itemsize * tree.RADIX**d)
    span, way = tree.span(depth), Way.ALONG if abs(main.strides[-1]) == main.dtype.itemsize else Way.DENSE
    if (length < _MIN_SPANS * span) | (math.prod(outer) >= kernel.rows_to_fill(way)):
        operands = [*rows, *outputs, *unused] if finishes else [*rows, *unused, *outputs]
        return launch_rows(work, kernel, job, outer, operands, [length, tree.LANES, finishes])

    # Each lane of each span becomes a row. The lanes of a short last span have one of two lengths.
    lanes = _rows_like(work, main, tree.lanes_of_spans(length, span), totals)
    spans = length // span
    full = (length - spans * span) // tree.LANES
    extra = length - spans * span - full * tree.LANES
    results = [None] * (len(kernel.interface.outputs) - len(totals))
    parts = (
        (0, spans, 0, tree.LANES, span // tree.LANES),
        (spans, 1, 0, extra, full + 1),
        (spans, 1, extra, tree.LANES - extra, full),
    )
    for first, count, lane, width, items in parts:
        if items > 0:
            inputs = [
                _cut(row, first * span + lane, (count, width, items), (span, 1, tree.LANES)) for row in rows
            ]
            places = [_cut(row, first * tree.LANES + lane, (count, width), (tree.LANES, 1)) for row in lanes]
            operands = [*inputs, *results, *places]
            launch_rows(
                work, kernel, job, (*outer, count, width), operands, [items, 1, False], may_share=False
            )
    return reduce_rows(work, load_again(), load_again, job, lanes, outputs, totals, finishes)


def scan_rows(
    work: Work,
    kernel: LoadedKernel,
    load_again: Callable[[], LoadedKernel] | None,
    job: Job,
    rows: Sequence[View],
    outputs: Sequence[View],
    start: ScanStart | Sequence[View],
) -> None:
    """Scan rows that are not empty, from a seed for each or from what `start` says."""
    (*outer, length), size = outputs[0].shape, tree.SCAN_BLOCK

    def launch(
        kernel: LoadedKernel,
        rows: Sequence[View],
        start: ScanStart | Sequence[View],
        outputs: Sequence[View],
        runs: bool = True,
    ) -> None:
        *shape, count = outputs[0].shape
        how, seeds = (
            (start, [None] * len(outputs)) if isinstance(start, ScanStart) else (ScanStart.SEED, start)
        )
        launch_rows(work, kernel, job, shape, [*rows, *seeds, *outputs], [count, how.value, runs])

    if not load_again or (length < _MIN_BLOCKS * size) | (math.prod(outer) >= kernel.rows_to_fill(Way.APART)):
        return launch(kernel, rows, start, outputs)

    def blocks(views: Sequence[View], first: Int, count: Int, items: Int = size) -> list[View]:
        return [_cut(view, first * size, (count, items), (size, 1)) for view in views]

    # The first launch stores only each block's total. Those are scanned, and each seeds the next block.
    last, dtypes = (length - 1) // size, [view.dtype for view in outputs]
    totals, seeds = (_rows_like(work, outputs[0], last, dtypes) for _ in range(2))
    launch(
        kernel,
        blocks(rows, 0, last),
        ScanStart.NOTHING,
        [_cut(view, 0, (last, size), (1, 0)) for view in totals],
        runs=False,
    )
    launch(load_again(), totals, start, seeds)
    head = partial(_cut, first=0, extents=[size], steps=[1])
    launch(kernel, list(map(head, rows)), start, list(map(head, outputs)))
    for first, count, items in ((1, last - 1, size), (last, 1, length - last * size)):
        before = [_cut(view, first - 1, [count], [1]) for view in seeds]
        launch(kernel, blocks(rows, first, count, items), before, blocks(outputs, first, count, items))
    return None
