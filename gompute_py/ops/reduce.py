"""The rules of a reduction, of a whole array or along axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from inspect import Parameter
from typing import Any

import numpy as np

from gompute_py.core import tree
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import I64, DType
from gompute_py.core.recipes import AGAIN, AXIS, WHERE, Accumulation, Fold, Statistic, UfuncFold
from gompute_py.device.backend import LATER_ROUND, LoadedKernel
from gompute_py.device.views import View
from gompute_py.dispatch.binding import Arguments
from gompute_py.dispatch.call import Call, Scalar, run_now
from gompute_py.dispatch.dispatcher import Mode
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.operation import Axes, CombiningOperation, Key, Operation
from gompute_py.dispatch.reporting import Reporter
from gompute_py.dispatch.row_rounds import reduce_rows
from gompute_py.dispatch.runner import Runner
from gompute_py.dispatch.windows import lanes_job, reduce_to_lanes
from gompute_py.ops import accumulation, axes
from gompute_py.ops.accumulation import Accumulator, Part, of_nothing, shaped
from gompute_py.ops.derived import Derivable
from gompute_py.ops.map import Map
from gompute_py.ops.reducing import Reducing, find_reduced_axes, read_reducing
from gompute_py.ops.reference import Reference, deliver
from gompute_py.plan.values import minimum

_PART = Mode("plan_part", allocates=True)


def _in_form(signature: Signature, *words: str) -> Signature:
    return replace(signature, form=" ".join([*words, *signature.form.split()]))


class Reduce(CombiningOperation, Derivable):
    constructor = "reduce"
    recipe: Accumulation
    options = "axis", "keepdims", "where"
    forms = WHERE, AXIS, f"{AXIS} {WHERE}", f"{AXIS} {AGAIN}", f"{AXIS} {AGAIN} {WHERE}"

    @property
    def skips_missing(self) -> bool:  # type: ignore[override]
        return not isinstance(self.recipe, Fold) and self.recipe.skipna

    @property
    def map_kind(self) -> type[Operation]:
        return Map

    @property
    def is_traceable(self) -> bool:
        return True

    @cached_property
    def averages(self) -> bool:  # type: ignore[override]
        return self.recipe == Statistic("mean")

    @cached_property
    def is_differentiable(self) -> bool:
        return self.averages or self.recipe == UfuncFold(np.add)

    @property
    def needs_position(self) -> bool:
        return isinstance(self.recipe, Statistic) and self.recipe.is_position

    def fewest_elements(self, params: Mapping[str, Any]) -> int:
        if isinstance(recipe := self.recipe, Statistic):
            return max(math.floor(recipe.ddof), 0) + 1
        return int(not isinstance(recipe, Fold) and recipe.ufunc.identity is None)

    def describe(self) -> tuple[str, list[Parameter]]:
        recipe = self.recipe
        function = recipe.combine if isinstance(recipe, Fold) else getattr(recipe, "ufunc", self.constructor)
        name = getattr(function, "__name__", function)
        return f"Reduces all the elements of its input with `{name}`.", super().describe()[1]

    def _read(self, arguments: Arguments, params: Mapping[str, Any]) -> Reducing:
        return read_reducing(self.name, arguments, self.options_among(params))

    def find_axes(self, ranks: Mapping[Key, int], params: Mapping[str, Any]) -> Axes:
        return find_reduced_axes(self.name, ranks, self.options_among(params))

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        request = self._read(self.bind(call, inputs, None, params), params)
        return self._plan_rows(call, request, out) if request.outer else self._plan_whole(call, request, out)

    # A whole array.

    def _make_job(self, call: Call, request: Reducing) -> tuple[LoadedKernel, Job]:
        arguments, shape = request.arguments, request.shape
        kernel, positions = call.load(arguments.signature), [View.index(shape, I64)] * self.needs_position
        inputs = [*arguments.operands(kernel.interface), *positions, *request.mask]
        return kernel, call.make_job(shape, inputs, arguments.leaves, self.block_size)

    def _plan_whole(self, call: Call, request: Reducing, out: Any) -> Any:
        kernel, job = self._make_job(call, request)
        dtypes, shape = kernel.result.outputs, request.result_shape
        outputs = axes.given_results(call, self.name, out, [shape] * len(dtypes), dtypes)
        outputs = outputs or [call.empty(shape, dtype) for dtype in dtypes if shape]
        targets = list(map(request.squeezed, outputs))
        # A host `out` is written only once the reduction has ended with no fault.
        job.results = targets if targets and call.on_device else list(map(call.zero, dtypes))
        call.run(kernel, job)
        if not job.size:
            self._fill_with_nothing(call, job.results)
        for target, result in () if call.on_device else zip(targets, job.results, strict=False):
            call.copy(target, result)
        if out is None:
            return shaped(self.recipe, outputs or list(map(Scalar, job.results)), kernel.result.returns_tuple)
        return out if call.waits else None

    def _fill_with_nothing(self, call: Call, results: Sequence[View]) -> None:
        items = of_nothing(self.name, self.recipe, [result.dtype for result in results])
        for result, item in zip(results, items, strict=True):
            call.fill(result, np.asarray(item))

    # Along axes.

    def _plan_rows(self, call: Call, request: Reducing, out: Any) -> Any:
        arguments, shape = request.arguments, request.result_shape
        kernel = call.load(_in_form(arguments.signature, AXIS))
        dtypes, _ = self._split_outputs(kernel)
        given = axes.given_results(call, self.name, out, [shape] * len(dtypes), dtypes)
        arrays = list(arguments.arrays.values())
        outputs = given or axes.new_results(call, shape, dtypes, arrays)
        if not request.length:
            self._fill_with_nothing(call, outputs)
        else:
            is_staged = kernel.can_fail and call.waits and bool(given)
            self._run_rows(
                call, kernel, request, list(map(request.squeezed, outputs)), is_staged, finishes=True
            )
        if out is None:
            return shaped(self.recipe, outputs, kernel.interface.returns_tuple)
        return out if call.waits else None

    def _split_outputs(self, kernel: LoadedKernel) -> tuple[Sequence[DType], Sequence[DType]]:
        """Return the dtypes of the results and of the total, which are the outputs of a kernel for rows."""
        interface = kernel.interface
        assert interface.rows
        return interface.outputs[: interface.rows.results], interface.outputs[interface.rows.results :]

    def _run_rows(
        self,
        call: Call,
        kernel: LoadedKernel,
        request: Reducing,
        outputs: Sequence[View],
        is_staged: bool,
        finishes: bool,
    ) -> None:
        arguments = request.arguments
        arrays = [axes.in_memory(call, view) for view in arguments.operands(kernel.interface)]
        again = partial(call.load, _in_form(arguments.signature, AXIS, AGAIN))
        # The position needs no memory, so it joins the others only as they are launched.
        positions = [View.index((1,), I64)] * self.needs_position

        def launch(job: Job) -> None:
            rows = [
                view
                if view.is_index
                else axes.as_rows(call, view.broadcast_to(request.shape), request.reduced)
                for view in job.inputs
            ]
            position = View.index((request.length,), I64).broadcast_to((*request.outer, request.length))
            rows = [position if row.is_index else row for row in rows]
            reduce_rows(call, kernel, again, job, rows, job.outputs, self._split_outputs(kernel)[1], finishes)

        inputs = [*arrays, *positions, *request.mask]
        make = partial(
            call.make_job, request.outer, inputs, arguments.leaves, self.block_size, launch_rows=launch
        )
        call.run_map(kernel, outputs, is_staged, make)

    # A chunk at a time.

    def plan_part(self, call: Call, inputs: tuple[Any, ...], out: None, params: dict[str, Any]) -> Any:
        """Plan a chunk's totals, with neither the identity nor the last cast.

        Give how many there are for each result, and the arrays. A whole array has one for each lane.
        """
        request = self._read(self.bind(call, inputs, None, params), params)
        if request.outer:
            kernel = call.load(_in_form(request.arguments.signature, AXIS))
            totals = [call.empty((*request.outer, 1), dtype) for dtype in self._split_outputs(kernel)[1]]
            if request.length:
                places = [axes.without_axes(view, [len(request.outer)]) for view in totals]
                self._run_rows(call, kernel, request, places, is_staged=False, finishes=False)
            return minimum(request.length, 1), *(view.source for view in totals)
        kernel, job = self._make_job(call, request)
        dtypes = kernel.interfaces[LATER_ROUND].outputs
        arrays = [call.trace.new_array((tree.LANES,), dtype) for dtype in dtypes]
        job.results = list(map(View.of_array, arrays))
        call.run(kernel, job)
        return minimum(job.size, tree.LANES), *arrays

    def plan_totals(self, call: Call, totals: Part, out: None, settings: dict[str, Any]) -> Any:
        """Plan the fold of each row of totals, to its results or to one total."""
        kernel, finish = call.load(settings["signature"]), settings["finish"]
        rows, (results, dtypes) = accumulation.read_totals(call, totals), self._split_outputs(kernel)
        *outer, length = rows[0].shape
        outputs = [call.empty(tuple(outer), dtype) for dtype in (results if finish else dtypes)]

        def launch(job: Job) -> None:
            reduce_rows(call, kernel, lambda: kernel, job, job.inputs, job.outputs, dtypes, finish)

        if length:
            call.run(kernel, call.make_job(tuple(outer), rows, [], self.block_size, outputs, True, launch))
        else:
            self._fill_with_nothing(call, outputs)
        return tuple(outputs) if kernel.interface.returns_tuple or not finish else outputs[0]

    def result_dtypes(self, signature: Signature, empty: bool) -> Any:
        result = self.entries(signature)[-1].interface
        if empty:
            of_nothing(self.name, self.recipe, result.outputs)
        return shaped(self.recipe, result.outputs, result.returns_tuple)

    def reduce_chunk(self, runner: Runner, inputs: tuple[Any, ...], params: dict[str, Any]) -> Part:
        count, *arrays = runner.run(_PART, inputs, None, params)
        return [array[..., :count] for array in arrays]

    def place(self, part: Part, box: Sequence[range], extents: Sequence[int]) -> Part:
        """Turn positions in a chunk into positions in the whole array.

        A part's arrays alternate between values and their positions. With a mask, a flag follows them.
        """
        placed = list(part)
        for k in range(1, len(part), 2) if box and part[0].size else ():
            own = np.unravel_index(part[k].ravel(), [len(side) for side in box])
            index = [each + side.start for each, side in zip(own, box, strict=True)]
            placed[k] = np.ravel_multi_index(index, extents).astype(I64).reshape(part[k].shape)
        return placed

    def merge(self, runner: Runner, signature: Signature, parts: Sequence[Part], finish: bool) -> Any:
        if not (parts[0] and parts[0][0].ndim > 1):
            return self._merge_lanes(runner, signature, [p for p in parts if p and p[0].size], finish)
        totals = accumulation.join_parts(parts)
        if not finish and totals[0].shape[-1] <= 1:
            return totals
        merged = accumulation.run_on_totals(self, runner, _in_form(signature, AXIS, AGAIN), totals, finish)
        return merged if finish else [array[..., None] for array in merged]

    def _merge_lanes(self, runner: Runner, signature: Signature, parts: Sequence[Any], finish: bool) -> Any:
        dispatcher = runner.dispatcher_for_host(signature)
        kernel, context = dispatcher.load(signature), dispatcher.device.context
        run, dtypes = partial(run_now, self.name, context, True, False), kernel.result.outputs
        report = Reporter(self, kernel.notices)
        with context.driver.current():
            if not finish:
                return parts and reduce_to_lanes(run, kernel, lanes_job(parts, self.block_size, report))
            results = (
                [np.empty((), d) for d in dtypes] if parts else of_nothing(self.name, self.recipe, dtypes)
            )
            if parts:
                run(kernel, lanes_job(parts, self.block_size, report, list(map(View.of_array, results))))
        return tuple(array[()] for array in results) if kernel.result.returns_tuple else results[0][()]

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        """Fold in the same tree as the kernel does, so that a sum has the same bits."""
        reference = Reference(self, inputs, params)
        request = self._read(reference.arguments, params)
        first, *_, last = (
            e.interface for e in self.program(replace(reference.arguments.signature, form="")).entries
        )
        accumulator = Accumulator(self.name, self.recipe, first.outputs, last.outputs, last.returns_tuple)
        mask = np.broadcast_to(request.mask[0].array() if request.mask else True, request.shape)
        extents = [request.shape[k] for k in request.reduced]

        def combine(a: Any, b: Any) -> Any:
            return b if a is None else a if b is None else accumulator.combine(a, b)

        results = [np.empty(request.outer, dtype) for dtype in last.outputs]
        if not request.length:
            accumulator.finish(None)  # It raises even if there are no results, as NumPy does.
        with np.errstate(all="ignore"):
            for outer in np.ndindex(request.outer):
                indices = (axes.with_axes(outer, request.reduced, inner) for inner in np.ndindex(*extents))
                totals = [
                    accumulator.enter(reference.result_at(i), k) if mask[i] else None
                    for k, i in enumerate(indices)
                ]
                total = tree.fold(totals, combine) if totals else None
                for result, item in zip(results, accumulator.finish(total), strict=True):
                    result[outer] = item
        items = [result.reshape(request.result_shape)[()] for result in results]
        return deliver(shaped(self.recipe, items, last.returns_tuple), out, self.name)
