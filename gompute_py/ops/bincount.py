"""`bincount`: how often each number occurs."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from gompute_py.api.specs import KernelSpec, Options, callers_scope, over_elements
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import I64
from gompute_py.core.numbers import whole_number
from gompute_py.core.recipes import Count, unchanged
from gompute_py.device.arrays import to_host
from gompute_py.device.parameters import Leaf, Role
from gompute_py.device.reader import Reader
from gompute_py.dispatch.binding import Arguments, broadcast_shape
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.dispatcher import CALL
from gompute_py.dispatch.operation import Axes, CombiningOperation, Core, Key
from gompute_py.dispatch.runner import Runner
from gompute_py.ir.program import Fault
from gompute_py.ops.index import as_indices, skips
from gompute_py.ops.reference import Reference, deliver

# Python's complaint when `int`, `round` or `math.floor` gets a number that is in no bin.
_NOT_FINITE = re.compile("cannot convert float (NaN|infinity) to integer")


class Bincount(CombiningOperation):
    constructor = "bincount"
    recipe: Count

    def describe(self) -> tuple[str, list[Parameter]]:
        return f"Counts how often its input holds each of 0 to {self.recipe.bins - 1}.", super().describe()[1]

    def bind(self, reader: Reader, inputs: tuple[Any, ...], out: Any, params: Mapping[str, Any]) -> Arguments:
        return super().bind(
            reader, tuple(map(as_indices, inputs)) if self.function is unchanged else inputs, out, params
        )

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        arguments, size = self.bind(call, inputs, out, params), (self.recipe.bins,)
        kernel = call.load(arguments.signature)
        outputs = [] if out is None else call.outputs(out, [I64], self.name)
        if outputs and outputs[0].shape != size:
            raise ValueError(
                f"{self.name}: out has shape {outputs[0].shape}, and the result has shape {size}"
            )
        if not (outputs or call.waits):
            raise TypeError(f"{self.name}: launch needs out=, a device array of {size[0]} i64")
        # A host `out` is written only once the count has ended with no fault.
        counts = outputs[0] if outputs and call.on_device else call.empty(size, I64)
        leaves = [*arguments.leaves, Leaf(self.name, None, table=counts, role=Role.COUNT)]
        shape = broadcast_shape(arguments.arrays, [], self.name)
        job = call.make_job(shape, arguments.operands(kernel.interface), leaves, self.block_size)
        call.fill(counts, np.zeros((), I64))
        call.run(kernel, job)
        if outputs and not call.on_device:
            call.copy(outputs[0], counts)
        return counts if out is None else out if call.waits else None

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        counts = np.zeros(self.recipe.bins, I64)
        run = Reference(self, inputs, params)
        for index in np.ndindex(run.shape):
            try:
                number = run.result_at(index)
            except (ValueError, OverflowError) as error:
                if not _NOT_FINITE.fullmatch(str(error)):
                    raise
                number = -1
            if 0 <= number < len(counts):
                counts[int(number) if isinstance(number, bool | np.bool_) else number] += 1
            elif not self.recipe.skip:
                raise Fault.BIN.exception(self.name)
        return deliver(counts, out, self.name)

    def find_axes(self, ranks: Mapping[Key, int], params: Mapping[str, Any]) -> Axes:
        every = tuple(range(max(ranks.values(), default=0)))
        return Axes.broadcasting(ranks)._replace(results=[(Core(self.recipe.bins),)], along=every)

    def result_dtypes(self, signature: Signature, empty: bool) -> Any:
        return I64

    def reduce_chunk(self, runner: Runner, inputs: tuple[Any, ...], params: dict[str, Any]) -> Any:
        return np.asarray(to_host(runner.run(CALL, inputs, None, params)))

    def merge(self, runner: Runner, signature: Signature, parts: Sequence[Any], finish: bool) -> Any:
        return sum(parts)


def check_bins(bins: Any) -> int:
    if whole_number(bins, "bins") < 1:
        raise ValueError(f"bins must be 1 or more, not {bins}")
    return int(bins)


def bincount(
    function: Callable[..., Any] | None = None,
    /,
    *,
    bins: int,
    out_of_range: str = "raise",
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec:
    """Make a spec that counts how often each integer from 0 to `bins - 1` occurs, as an i64 array.

    This works as a decorator. `name`, `block_size` and `dtypes` are as for `g.map`.

    Args:
        function: A function whose results are counted. Without it, the spec counts its one input.
        bins: The number of bins.
        out_of_range: With `"raise"`, any other integer makes the call raise `IndexError`. With `"skip"`, it
            is not counted.
    """
    options = Options(name, block_size, dtypes, callers_scope())
    return over_elements(Bincount, function, options, Count(check_bins(bins), skips(out_of_range)))
