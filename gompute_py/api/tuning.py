"""`kernel.tune`: the quickest block size for one kernel on one card."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from gompute_py.core.dtypes import Array
from gompute_py.core.errors import GomputeError
from gompute_py.core.numbers import same_bits, whole_number
from gompute_py.core.recipes import as_tuple
from gompute_py.core.records import aligned_record
from gompute_py.core.targets import Backend
from gompute_py.device.arrays import DeviceArray, allocate_array, to_host, wrap_view
from gompute_py.device.backend import Launch, LoadedKernel
from gompute_py.device.capture import refuse_in_capture
from gompute_py.device.driver import EventHandle
from gompute_py.device.host_arrays import host_view
from gompute_py.device.views import View
from gompute_py.dispatch.call import Call, Scalar
from gompute_py.dispatch.dispatcher import Dispatcher
from gompute_py.dispatch.job import Job
from gompute_py.ir.layout import MAX_BLOCK_SIZE

Arguments: TypeAlias = tuple[tuple[Any, ...], Any, dict[str, Any]]

_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
_SAMPLES = 5


@dataclass(frozen=True)
class Tuning:
    """The winner, and the time of one call for each block size that gave the right result."""

    block_size: int
    seconds: dict[int, float]


class _Trial(Call):
    """A call on copies of its arrays, wherever they are, whose steps can be run again."""

    def __init__(self, dispatcher: Dispatcher, arguments: Arguments, block_size: int) -> None:
        super().__init__(dispatcher.operation.name, dispatcher.device.context)
        self.load, self._block_size = dispatcher.load, block_size
        self.kernel: LoadedKernel | None = None
        self._copies: dict[int, tuple[Any, DeviceArray, Array, View]] = {}
        self._written: list[View] = []
        with self.context.driver.current():
            results = [*as_tuple(dispatcher.operation.plan(self, *arguments)), *self._written]
            self.submit()
        views = (item.view if isinstance(item, Scalar) else item for item in results)
        self.results = [
            view.array().copy() if view.on_host else wrap_view(self.context, view).to_host()
            for view in views
            if isinstance(view, View)
        ]

    def note_write(self, tensor: Any) -> None:
        """A trial writes only to its own copies."""

    def view(self, value: Any, path: str, written: bool = False) -> View | None:
        if isinstance(value, View):
            return value
        if id(value) not in self._copies:
            array = host_view(to_host(value), path)
            if array is None or not (array.ndim or written) or (dtype := aligned_record(array.dtype)) is None:
                return None if array is None else View.of_array(array)
            order = View.of_array(array).outermost_first()  # the time depends on it
            dense = np.asarray(array.transpose(order), dtype, order="C")
            (copy := allocate_array(self.context, dense.shape, dtype)).copy_from(dense)
            view = self._device_view(copy.transpose(np.argsort(order).tolist()), path)
            self._copies[id(value)] = value, copy, dense, view
        self._written += [view := self._copies[id(value)][-1]] * written
        return view

    def run(self, kernel: LoadedKernel, job: Job) -> None:
        self.kernel = kernel if job.size else self.kernel
        super().run(kernel, job)

    def launch(self, kernel: LoadedKernel, launch: Launch) -> None:
        super().launch(
            kernel, replace(launch, block_size=self._block_size) if kernel is self.kernel else launch
        )

    def seconds(self) -> float:
        """Return the best time of a few runs, each on the data as it first was."""
        times, driver = [], self.context.driver
        for _ in range(_SAMPLES):
            for _, copy, dense, _ in self._copies.values():
                copy.copy_from(dense)
            with driver.current():
                start = EventHandle(driver, 0, timed=True)
                self.trace.run_steps()
                times.append(EventHandle(driver, 0, timed=True).seconds_since(start))
        return min(times)


def _candidates(given: Iterable[int] | None, own: int) -> list[int]:
    """Return the block sizes to try. The spec's own comes first, and so wins a tie."""
    if given is None:
        return list(dict.fromkeys([own, *_BLOCK_SIZES]))
    if not isinstance(given, Iterable):
        raise TypeError(f"block_size lists the sizes to try, such as [128, 256], and is {given!r}")
    sizes = [whole_number(size, "each block size") for size in given]
    if not sizes or not all(1 <= size <= MAX_BLOCK_SIZE for size in sizes):
        raise ValueError(f"block_size must list sizes from 1 to {MAX_BLOCK_SIZE}, and is {sizes}")
    return list(dict.fromkeys(sizes))


def tune(dispatcher: Dispatcher, arguments: Arguments, sizes: Iterable[int] | None) -> Tuning:
    operation = dispatcher.operation
    name, candidates = operation.name, _candidates(sizes, operation.block_size)
    if not operation.tunable:
        raise TypeError(f"{name} is a raw kernel, whose block is part of its meaning. Time it with g.Event")
    refuse_in_capture("tune waits")
    expected = _Trial(
        dispatcher
        if dispatcher.device.context.is_host
        else Dispatcher(operation, Backend.CPU, 0, operation.find_bundle()),
        arguments,
        0,
    )
    if expected.kernel is None:
        raise ValueError(f"{name}: there is nothing to time in empty arrays. Pass some of the usual size")
    if dispatcher.device.context is expected.context:  # the CPU has no blocks
        return Tuning(candidates[0], {candidates[0]: expected.seconds()})

    seconds, wrong, kernel = {}, [], None
    for size in candidates:
        if kernel and size > kernel.max_block_size:
            continue
        trial = _Trial(dispatcher, arguments, size)
        kernel = trial.kernel
        assert kernel
        if all(same_bits(a, b).all() for a, b in zip(trial.results, expected.results, strict=True)):
            seconds[min(size, kernel.max_block_size)] = trial.seconds()
        else:
            wrong.append(size)
        del trial  # or two sets of copies would have to fit
    if wrong:
        fault = (
            f"{name} differs from the CPU's result on {dispatcher.device.description}, with blocks of {wrong}"
        )
        if not seconds:
            raise GomputeError(f"{fault}. Please report this, with the output of g.check")
        warnings.warn(f"{fault}. Those were passed over. Please report this", RuntimeWarning, stacklevel=3)
    assert kernel
    dispatcher.remember_block_size(kernel, best := min(seconds, key=seconds.__getitem__))
    return Tuning(best, dict(sorted(seconds.items())))
