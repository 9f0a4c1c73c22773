"""One call on the checked path: what an operation's rules use to turn its arguments into launches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gompute_py.core import tree
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import DType
from gompute_py.core.errors import DeviceMemoryError
from gompute_py.device.backend import LoadedKernel
from gompute_py.device.context import Context
from gompute_py.device.parameters import Leaf, Role, pack
from gompute_py.device.views import View, bounds_meet, merge_axes, overlap, same_elements
from gompute_py.device.work import Work
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.rounds import Rounds
from gompute_py.dispatch.staging import run_staged
from gompute_py.dispatch.windows import Run, run_in_segments, run_in_windows
from gompute_py.plan.values import Int, all_of, any_of, peek, unpack

_WINDOW_DEPTHS = range(2, 8)  # those that are tried when a job does not fit a GPU's memory
_MAX_ELEMENTS = 1 << 63
_NEW_PAGES_FROM = 32 << 20  # bytes. The allocator maps such an array afresh, and the system then clears it.


class Scalar(NamedTuple):
    """A result that reaches the caller as a NumPy scalar, read from a 0-d host array after the run."""

    view: View


class Call(Work):
    """A dispatcher makes one for each call that no plan takes, and gives it `load` and `find_report`."""

    load: Callable[[Signature], LoadedKernel]
    find_report: Callable[[LoadedKernel], Any]
    allocates = True  # It is False in `run` and `launch`, where a map needs `out` or works in place.
    fits = True  # It is False once the call's host arrays have been found too large for the GPU.

    def new_outputs(
        self, shape: tuple[Int, ...], dtypes: Sequence[DType], inputs: Sequence[View]
    ) -> list[View]:
        """Allocate a map's results, in Fortran order if the inputs are, so that all walk memory together."""
        arrays = [view for view in inputs if view.ndim == len(shape) > 1 and not view.is_index]
        full = [all_of(a == b for a, b in zip(view.shape, shape, strict=True)) for view in arrays]
        others = (
            is_full & (view.is_dense() | (view.is_dense(True) == 0))
            for view, is_full in zip(arrays, full, strict=True)
        )
        fortran = bool(any_of(full) & (any_of(others) == 0))
        return [self.empty(shape, dtype, fortran) for dtype in dtypes]

    def scratch(self, like: View) -> View:
        """Return memory for a copy of an output, on the same side as that."""
        return (self.temporary if self.on_device else self.empty)(like.shape, like.dtype)

    def run_map(
        self,
        kernel: LoadedKernel,
        outputs: Sequence[View],
        is_staged: bool,
        make: Callable[[Sequence[View]], Job],
    ) -> None:
        """Run the job that writes some outputs. If it `is_staged`, a fault leaves them as they were."""
        written = [self.scratch(output) for output in outputs] if is_staged else outputs
        self.run(kernel, make(written))
        if is_staged:
            self.wait()
            for output, result in zip(outputs, written, strict=True):
                self.copy(output, result)

    def result_of(self, outputs: Sequence[View], out: Any, is_tuple: bool) -> Any:
        """Return what a rule gives for a call that has an array for each result."""
        if not self.allocates:
            return None
        results = outputs if out is None else unpack(out) if isinstance(peek(out), tuple) else [out]
        return tuple(results) if is_tuple else results[0]

    def zero(self, dtype: DType) -> View:
        """Return a 0-d host array of its own, which holds zero until a step writes a result there."""
        return View.dense(self.trace.pack([(dtype.itemsize, 0)]), (), dtype)

    def make_job(
        self,
        shape: tuple[Int, ...],
        inputs: Sequence[View],
        leaves: Sequence[Leaf],
        block_size: int,
        outputs: Sequence[View] = (),
        fresh: bool = False,
        launch_rows: Callable[[Job], None] | None = None,
    ) -> Job:
        """Return a job, with copies of whatever its kernel would overwrite before it has read it."""
        tables = [leaf.table for leaf in leaves if leaf.table and leaf.role is not Role.READ]
        written, in_place = [*tables, *(() if fresh else outputs)], []

        def readable(view: View, name: str, is_element: bool) -> View:
            if view.is_index:
                return view
            for target in (target for target in written if bounds_meet(view, target)):
                if is_element and outputs and same_elements(view.broadcast_to(shape), target):
                    in_place.append(view)
                elif overlap(view, target):
                    return self.copied(view, view.dtype, f"{name} overlaps the array that is written")
            return view

        inputs = [readable(view, "an input", not launch_rows) for view in inputs]
        leaves = [
            replace(leaf, table=readable(leaf.table, leaf.path.rpartition(": ")[2], False))
            if leaf.table and leaf.role is Role.READ
            else leaf
            for leaf in leaves
        ]
        cached = True if in_place or not outputs else fresh and outputs[0].nbytes >= _NEW_PAGES_FROM
        return Job(shape, inputs, outputs, [leaves], block_size, cached, fresh=fresh, launch_rows=launch_rows)

    def run(self, kernel: LoadedKernel, job: Job) -> None:
        """Add the steps that carry out a job."""
        interface = kernel.interfaces[job.entry]
        if kernel.notices:
            self.report = self.find_report(kernel) if job.report is None else job.report
        job = replace(
            job,
            block_size=kernel.block_size or job.block_size,
            report=self.report if kernel.notices else None,
        )
        self.trace.keep(kernel)
        # The CPU's walker casts an array as it reads it, and a GPU's host arrays are cast as they are sent.
        is_sent = not (self.on_device or self.context.is_host)
        converts = is_sent or (self.context.is_host and self.waits and not job.launch_rows)
        pairs = [
            (view, view.dtype if converts and view.ndim else dtype)
            for view, dtype in zip(job.inputs, interface.inputs, strict=not job.launch_rows)
        ]
        if not job.size:
            pack(interface.slots, job.passes[0])  # a bad value is still bad
        elif not (self.fits or job.launch_rows):
            self.trace.add_step(self._runner(False), kernel, job.aligned())
        else:
            job = replace(job, inputs=[self._operand(*pair) for pair in pairs]).aligned()
            run_staged(self, kernel, job, self._reduce if job.results else self._map)

    def _operand(self, view: View, dtype: DType) -> View:
        if view.dtype != dtype:
            view = self.copied(view, dtype, f"an input is {view.dtype}, and the kernel takes {dtype}")
        return self.constant(view) if self.on_device and view.on_host and not view.ndim else view

    def _map(self, kernel: LoadedKernel, job: Job) -> None:
        if job.launch_rows:
            return job.launch_rows(job)
        for leaves in job.passes:
            self.launch_map(
                kernel, job.shape, [*job.inputs, *job.outputs], leaves, job.block_size, job.grid, job.cached
            )
        return None

    def _reduce(self, kernel: LoadedKernel, job: Job) -> None:
        rank = kernel.max_rank
        if len(job.shape) > rank and merge_axes(job.shape, [view.strides for view in job.inputs])[0] > rank:
            reason = f"the inputs' strides take more than {rank} axes to describe"
            job = replace(job, inputs=[self.copied(view, view.dtype, reason) for view in job.inputs])
        # Segments need a wait between them, which a launch on a GPU cannot have.
        most = tree.span(kernel.segment_depth) if self.waits or self.context.is_host else _MAX_ELEMENTS
        if most < _MAX_ELEMENTS and job.size > most:
            self.trace.add_step(run_in_segments, self._runner(True), kernel, job, kernel.segment_depth)
        else:
            Rounds(self, kernel, job).add(most)

    def _runner(self, on_device: bool) -> Run:
        return partial(run_now, self.name, self.context, self.waits, on_device)


def run_now(
    name: str, context: Context, waits: bool, on_device: bool, kernel: LoadedKernel, job: Job
) -> None:
    """Run one piece of a call, with no plan. If it does not fit a GPU's memory, cut it into windows."""
    queue: Any = None if waits else context.default
    call = Call(name, context, queue=queue, on_device=on_device)
    try:
        call.run(kernel, job)
    except DeviceMemoryError:
        depths = [depth for depth in _WINDOW_DEPTHS if tree.span(depth) < job.size]
        if on_device or job.grid or not depths:
            raise
    else:
        return call.submit()
    del call  # which holds the memory that it did get
    return run_in_windows(partial(run_now, name, context, waits, False), kernel, job.aligned(), depths[-1])
