"""Moves a job's host arrays to a GPU for its launches, and what they wrote back after them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gompute_py.core.dtypes import DType
from gompute_py.device.backend import Launch, LoadedKernel
from gompute_py.device.parameters import Role
from gompute_py.device.views import View, merge_axes, same_elements
from gompute_py.device.work import Work
from gompute_py.dispatch import transfers
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.transfers import Move
from gompute_py.plan.trace import Trace
from gompute_py.plan.values import peek


def run_staged(
    work: Work, kernel: LoadedKernel, job: Job, launch: Callable[[LoadedKernel, Job], None]
) -> None:
    """Add the steps of an aligned job. `launch` adds those of one whose arrays are all on the device.

    An input is cast as it is sent. A fault that the kernel reports leaves the caller's arrays as they were.
    """
    tables = [leaf for leaf in job.passes[0] if leaf.table and leaf.table.on_host]
    operands, dtypes = (*job.inputs, *job.outputs, *job.results), kernel.interfaces[job.entry].inputs
    dtypes = dtypes[: len(job.inputs)]  # A kernel that takes rows may have more, which its operation adds.
    if work.context.is_host or (work.on_device and not any(view.on_host for view in operands)):
        return launch(kernel, job)
    inputs = _inputs_to_send(job, dtypes, kernel.max_rank)
    read = {
        view: dtype for view, dtype in zip(inputs, dtypes, strict=True) if view.on_host or view.dtype != dtype
    }
    read |= {leaf.table: leaf.table.dtype for leaf in tables if leaf.table}
    written = [*job.outputs, *job.results, *(leaf.table for leaf in tables if leaf.role is not Role.READ)]
    fetched = {view: view.dtype for view in written if view and view.on_host}
    # An output that is an input shares its memory, so a run in place needs no more than its data.
    twins = {
        output: sent
        for output in job.outputs
        for view, sent, dtype in zip(job.inputs, inputs, dtypes, strict=True)
        if not job.launch_rows and view.dtype == dtype == output.dtype and same_elements(view, output)
    }
    # The largest come first, so that none of the others takes its block from the pool.
    moved = sorted((read | fetched).items(), key=lambda pair: -peek(pair[0].size) * pair[1].itemsize)
    placed = {view: work.temporary(view.shape, dtype) for view, dtype in moved if view not in twins}
    placed |= {output: placed[sent] for output, sent in twins.items()}
    moves = {view: Move(view, placed[view].address, dtype) for view, dtype in moved}
    on_device = replace(
        job,
        inputs=[placed.get(x, x).broadcast_to(own.shape) for x, own in zip(inputs, job.inputs, strict=True)],
        outputs=[placed.get(view, view) for view in job.outputs],
        results=[placed.get(view, view) for view in job.results],
        passes=[
            [replace(leaf, table=leaf.table and placed.get(leaf.table, leaf.table)) for leaf in leaves]
            for leaves in job.passes
        ],
    )

    going, coming = [view for view in inputs if view in read], job.outputs
    overlaps = _can_cut(job) and transfers.is_large(sum(moves[view].nbytes for view in (*going, *coming)))
    if not overlaps:
        going, coming = [], []
    elif kernel.can_fail and not job.fresh:
        coming = []
    for view in (view for view in read if view not in going):
        work.trace.add_step(transfers.upload, work.context, moves[view])
    if overlaps:
        in_pieces = ([moves[view] for view in views] for views in (going, coming))
        work.add_launching_step(kernel, _run_overlapped, on_device, *in_pieces)
    else:
        launch(kernel, on_device)
    work.wait()
    for view in (view for view in fetched if view not in coming):
        work.trace.add_step(transfers.download, work.context, moves[view])
    return None


def _inputs_to_send(job: Job, dtypes: Sequence[DType], max_rank: int) -> list[View]:
    """A broadcast input is sent without its repeats, unless a launch then has too few axes to describe it."""
    pairs = list(zip(job.inputs, dtypes, strict=True))
    is_sent = [view.on_host or view.dtype != dtype for view, dtype in pairs]
    inputs = [
        view.without_repeats() if sent else view for view, sent in zip(job.inputs, is_sent, strict=True)
    ]
    if len(job.shape) > max_rank and not (job.launch_rows or any(view.owner is not None for view in inputs)):
        dense = [
            View.dense(0, v.shape, v.dtype) if sent else v for v, sent in zip(inputs, is_sent, strict=True)
        ]
        dense += (View.dense(0, view.shape, view.dtype) for view in job.outputs)
        rank, *_ = merge_axes(job.shape, [view.broadcast_to(job.shape).strides for view in dense])
        if rank > max_rank:
            return [View.of_array(view.array()) if view.is_index else view for view in job.inputs]
    return inputs


def _can_cut(job: Job) -> bool:
    """Return whether each run of a job's elements can have a launch of its own.

    A reduction's could, but it would then take more than two.
    """
    return not (job.results or job.grid or job.launch_rows or len(job.passes) > 1)


def _run_overlapped(
    kernel: LoadedKernel, error_word: int, job: Job, going: Sequence[Move], coming: Sequence[Move]
) -> None:
    """Run a job on the device a piece at a time, while the next piece goes there and the last comes back."""
    context, operands = kernel.device.context, [*job.inputs, *job.outputs]
    for move in going:
        if move.view.size < job.size:  # Every piece may need any part of a broadcast input.
            transfers.upload(context, move)
    going = [move for move in going if move.view.size == job.size]
    layout = merge_axes(job.shape, [view.strides for view in operands])
    whole = Launch(
        job.entry, 0, job.size, [view.address for view in operands], layout, job.passes[0], job.block_size
    )
    with transfers.open_pipeline(context) as pipeline:
        for indices in transfers.pieces(job.size, going, coming):
            if going:
                pipeline.upload(going, indices)
            piece = replace(whole, begin=indices.start, end=indices.stop)
            kernel.launch(trace := Trace(), piece, error_word, lambda *_: None)
            trace.run_steps()
            if coming:
                pipeline.download(coming, indices)
