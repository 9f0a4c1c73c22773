"""`scan` and `cumsum`: running totals."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Parameter
from typing import Any, overload

import numpy as np

from gompute_py.api.specs import KernelSpec, Options, callers_scope, over_elements
from gompute_py.core import recipes, tree
from gompute_py.core.declaration import Signature
from gompute_py.core.recipes import AGAIN, Fold, ScanStart, UfuncFold, as_tuple
from gompute_py.device.host_arrays import as_ndarray
from gompute_py.device.views import View, any_meet
from gompute_py.dispatch.binding import broadcast_shape
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.dispatcher import CALL, Mode
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.operation import Axes, CarryingOperation, Core, Key
from gompute_py.dispatch.row_rounds import scan_rows
from gompute_py.dispatch.runner import Runner
from gompute_py.ops import accumulation, axes
from gompute_py.ops.accumulation import Accumulator, Part, of_nothing, shaped
from gompute_py.ops.reductions import check_identity, check_skipna, make_fold
from gompute_py.ops.reference import Reference, deliver
from gompute_py.plan.values import examine, peek

_ALONE, _RESUMED = Mode("plan_alone", allocates=True), Mode("plan_resumed")


class Scan(CarryingOperation):
    constructor = "scan"
    recipe: recipes.Scan
    options, forms = ("axis",), (AGAIN,)

    def describe(self) -> tuple[str, list[Parameter]]:
        return "Gives the running totals of its input.", super().describe()[1]

    def _read_axis(self, ndim: int, params: Mapping[str, Any]) -> int | None:
        """Return the axis to scan along, or None to scan all the elements in C order."""
        if not axes.is_given(options := self.options_among(params), "axis"):
            return None
        if isinstance(examine(axis := options["axis"]), tuple):
            raise TypeError(f"{self.name}: a scan runs along one axis, and axis is {peek(axis)!r}")
        (found,) = axes.read_axes(self.name, axis, max(ndim, 1))
        return found if ndim else None

    def find_axes(self, ranks: Mapping[Key, int], params: Mapping[str, Any]) -> Axes:
        found, ndim = Axes.broadcasting(ranks), max(ranks.values(), default=0)
        axis = self._read_axis(ndim, params)
        if not ndim:
            return found._replace(results=[(Core(1),)])
        return found._replace(along=(axis or 0,), flattens=axis is None and ndim > 1)

    def result_dtypes(self, signature: Signature, empty: bool) -> Any:
        result = self.entries(signature)[-1].interface
        return shaped(self.recipe.fold, result.outputs, result.returns_tuple)

    @property
    def _start(self) -> ScanStart:
        return ScanStart.IDENTITY if isinstance(self.recipe.fold, Fold) else ScanStart.NOTHING

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        return self._plan_from(self._start, call, inputs, out, params)

    def _plan_from(
        self, start: ScanStart, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]
    ) -> Any:
        """Plan a scan. If it starts from seeds, those follow the results in `out`."""
        arguments = self.bind(call, inputs, None, params)
        shape, kernel = broadcast_shape(arguments.arrays, [], self.name), call.load(arguments.signature)
        axis, dtypes = self._read_axis(len(shape), params), kernel.interface.outputs
        result_shape = (math.prod(shape),) if axis is None else shape
        seeds: list[View] = []
        if start is ScanStart.SEED:
            views = call.outputs(out, [*dtypes, *dtypes], self.name)
            given, seeds = views[: len(dtypes)], views[len(dtypes) :]
        else:
            given = axes.given_results(call, self.name, out, [result_shape] * len(dtypes), dtypes)
        arrays = [axes.in_memory(call, view) for view in arguments.operands(kernel.interface)]
        outputs = given or axes.new_results(call, result_shape, dtypes, arrays)
        again = partial(call.load, replace(arguments.signature, form=AGAIN))

        def launch(job: Job) -> None:
            along: Sequence[int] = range(len(shape)) if axis is None else [axis]
            rows = [axes.as_rows(call, view.broadcast_to(shape), along) for view in job.inputs[: len(arrays)]]
            before = [axes.without_axes(view, [view.ndim - 1]) for view in job.inputs[len(arrays) :]]
            written = [axes.moved_last(view, [axis or 0]) for view in job.outputs]
            scan_rows(call, kernel, again, job, rows, written, before or start)

        # The element that raises is found afterwards, from inputs that must still be there.
        is_staged = bool(kernel.notices) and call.waits and any_meet(arrays, given)
        make = partial(
            call.make_job, result_shape, arrays + seeds, arguments.leaves, self.block_size, launch_rows=launch
        )
        call.run_map(kernel, outputs, is_staged, partial(make, fresh=not given))
        if out is None:
            return shaped(self.recipe.fold, outputs, kernel.interface.returns_tuple)
        return out if call.allocates else None

    # A chunk at a time. A part has one total for each row, with no identity in it, or none if it is empty.

    def plan_alone(self, call: Call, inputs: tuple[Any, ...], out: None, params: dict[str, Any]) -> Any:
        return self._plan_from(ScanStart.NOTHING, call, inputs, None, params)

    def plan_resumed(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        return self._plan_from(ScanStart.SEED, call, inputs, out, params)

    def plan_totals(self, call: Call, totals: Part, out: None, settings: dict[str, Any]) -> Any:
        """Plan the scan of each row of totals, which has the identity in front only to `finish`."""
        kernel, rows = call.load(settings["signature"]), accumulation.read_totals(call, totals)
        outputs = [call.empty(row.shape, row.dtype) for row in rows]
        start = self._start if settings["finish"] else ScanStart.NOTHING

        def launch(job: Job) -> None:
            scan_rows(call, kernel, None, job, job.inputs, job.outputs, start)

        call.run(kernel, call.make_job(rows[0].shape, rows, [], self.block_size, outputs, True, launch))
        return tuple(outputs)

    def reduce_chunk(self, runner: Runner, inputs: tuple[Any, ...], params: dict[str, Any]) -> Part:
        results = [as_ndarray(result) for result in as_tuple(runner.run(_ALONE, inputs, None, params))]
        axis = self._read_axis(results[0].ndim, params) or 0
        return [np.moveaxis(result, axis, -1)[..., -1:].copy() for result in results]

    def merge(self, runner: Runner, signature: Signature, parts: Sequence[Part], finish: bool) -> Part:
        totals = accumulation.join_parts(parts)
        scanned = accumulation.run_on_totals(self, runner, replace(signature, form=AGAIN), totals, finish)
        return [array[..., -1:].copy() for array in scanned]

    def resume(
        self,
        runner: Runner,
        signature: Signature,
        before: Any,
        inputs: tuple[Any, ...],
        params: dict[str, Any],
    ) -> Any:
        if before is None or not before[0].size:
            return runner.run(CALL, inputs, None, params)
        seeds, shape = (
            self.merge(runner, signature, [before], True),
            np.broadcast_shapes(*map(np.shape, inputs)),
        )
        results = tuple(np.empty(shape, seed.dtype) for seed in seeds)
        runner.run(_RESUMED, inputs, (*results, *seeds), params)
        return results if isinstance(self.result_dtypes(signature, False), tuple) else results[0]

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        """Scan in the same order as the kernel does, so that a sum has the same bits."""
        reference, fold = Reference(self, inputs, params), self.recipe.fold
        axis = self._read_axis(len(reference.shape), params)
        interface = self.program(reference.arguments.signature).interface
        dtypes = interface.outputs
        accumulator = Accumulator(self.name, fold, dtypes, dtypes, interface.returns_tuple)
        start = of_nothing(self.name, fold, dtypes) if isinstance(fold, Fold) else None
        places = np.arange(math.prod(reference.shape)).reshape(-1 if axis is None else reference.shape)
        results, elements = [np.empty(places.size, dtype) for dtype in dtypes], reference.results()
        rows = np.moveaxis(places, axis or 0, -1)
        with np.errstate(all="ignore"):
            for row in (rows[outer] for outer in np.ndindex(rows.shape[:-1])):
                totals = tree.scan(
                    [accumulator.enter(elements[k], 0) for k in row], accumulator.combine, start
                )
                for result, column in zip(results, zip(*totals, strict=True), strict=False):
                    result[row] = column
        items = [result.reshape(places.shape) for result in results]
        return deliver(shaped(fold, items, interface.returns_tuple), out, self.name)


class CumulativeSum(Scan):
    constructor = "cumsum"


@overload
def scan(
    combine: Callable[[Any, Any], Any],
    identity: Any,
    *,
    of: Callable[..., Any] | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec: ...
@overload
def scan(
    *,
    identity: Any,
    of: Callable[..., Any] | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> Callable[[Callable[[Any, Any], Any]], KernelSpec]: ...
def scan(
    combine: Callable[[Any, Any], Any] | None = None,
    identity: Any = None,
    *,
    of: Callable[..., Any] | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> Any:
    """Make a spec that computes running totals, with a function of your own.

    The arguments are those of `g.reduce`, and `identity` is required. `combine` must be associative, but need
    not be commutative, because its first argument always holds the earlier elements. A call of the spec takes
    `axis`, as `np.cumsum` does.
    """
    check_identity(identity)
    options = Options(name, block_size, dtypes, callers_scope())

    def make(combine: Callable[[Any, Any], Any]) -> KernelSpec:
        return over_elements(Scan, of, options, recipes.Scan(make_fold(combine, identity)))

    return make if combine is None else make(combine)


def cumsum(
    function: Callable[..., Any] | None = None,
    /,
    *,
    skipna: bool = False,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec:
    """Make a spec that computes `np.cumsum` of a function's results, or of its input if there is no function.

    This works as a decorator, with or without options. With `skipna=True`, the spec computes `np.nancumsum`.
    A call of the spec takes `axis`, and gives a flat result without it. `name`, `block_size` and `dtypes` are
    as for `g.map`.
    """
    recipe = recipes.Scan(UfuncFold(np.add, check_skipna(skipna)))
    return over_elements(CumulativeSum, function, Options(name, block_size, dtypes, callers_scope()), recipe)
