"""A spec on one device: starting there, loading its kernels, and the checked path of a call."""

import dataclasses
import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gompute_py.artifacts import cache as kernel_cache
from gompute_py.artifacts.artifact import Artifact
from gompute_py.artifacts.lookup import BundleLookup
from gompute_py.core import settings
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import U32
from gompute_py.core.errors import (
    BackendUnavailableError,
    BrokenBuildError,
    BrokenBuildWarning,
    DeviceMemoryError,
    DriverError,
)
from gompute_py.core.params import field_names
from gompute_py.core.targets import Backend, Target, backend_info
from gompute_py.device import exchange
from gompute_py.device.arrays import wrap_view
from gompute_py.device.backend import Device, LoadedKernel, open_device
from gompute_py.device.capture import RECORDER, find_recorder, refuse_in_capture
from gompute_py.device.placing import queue_for
from gompute_py.device.views import DeviceArrayBase, View
from gompute_py.dispatch.call import Call, Scalar
from gompute_py.dispatch.operation import Operation
from gompute_py.dispatch.params import convert_param
from gompute_py.dispatch.reporting import Reporter
from gompute_py.dispatch.tasks import in_task
from gompute_py.fingerprint.origins import users_stack_level
from gompute_py.ir.layout import MAX_BLOCK_SIZE
from gompute_py.ir.notices import merge_words
from gompute_py.plan.trace import ErrorHandler, Trace
from gompute_py.plan.values import apply, peek

_PLAIN = frozenset({np.ndarray, int, float, bool, complex, list, type(None)})
_MAX_DEPTH = 8


class Mode(NamedTuple):
    """One way of calling a kernel. Each has plans of its own."""

    rule: str = "plan"  # the name of the operation's method
    allocates: bool = False
    waits: bool = True
    # Whether it acts as one of torch's own operations. Though it does not wait, it may then cast and copy,
    # and torch keeps each array's memory for as long as the stream needs it.
    is_operator: bool = False


CALL, RUN, LAUNCH = Mode(allocates=True), Mode(), Mode(waits=False)


@cache
def _build_probe(target: Target) -> Artifact:
    """Return a copy kernel, which shows that code can be built and loaded if a spec has no signature."""
    from gompute_py.device.converters import build_copy_kernel  # It imports the IR's passes.

    return build_copy_kernel("probe", U32, U32, target)


def warn_broken(message: str) -> None:
    """Warn of a broken build, at the user's own line."""
    warnings.warn(message, BrokenBuildWarning, stacklevel=users_stack_level())


def find_device_arrays(
    operation: Operation, inputs: Iterable[Any], out: Any, params: dict[str, Any]
) -> list[Any]:
    """Return the device arrays among a call's arguments and their items, with those of the inputs first."""
    return list(_device_arrays_in([*inputs, *(operation.declaration.defaults | params).values(), out], 0))


def _device_arrays_in(values: Iterable[Any], depth: int) -> Iterator[Any]:
    for value in values if depth <= _MAX_DEPTH else ():
        if (cls := type(value)) in _PLAIN:
            continue
        if hasattr(cls, "__gompute_param__"):
            yield from _device_arrays_in([convert_param(value)], depth + 1)
        elif isinstance(value, tuple):
            yield from _device_arrays_in(value, depth + 1)
        elif exchange.is_on_device(value):
            yield value
        elif dataclasses.is_dataclass(cls):
            yield from _device_arrays_in(
                [getattr(value, name, None) for name in field_names(cls) or ()], depth + 1
            )


class Dispatcher:
    """Loads one spec's kernels on one device, and checks the calls that no plan takes."""

    def __init__(
        self,
        operation: Operation,
        backend: Backend,
        index: int,
        bundle: BundleLookup | None = None,
        strict: bool = False,
    ) -> None:
        """Raise BackendUnavailableError if there is no such GPU, and BrokenBuildError if it cannot start.

        On the CPU this warns of a bad bundle, unless the caller brings the `bundle` and so knows of it.
        If it is `strict`, it also warns of each call that the bundle's GPUs would have no code for.
        """
        self.operation, self.backend, self._is_gpu = operation, backend, backend_info(backend).is_gpu
        self._strict = strict or (bundle is None and not self._is_gpu and settings.strict_forced())
        self._loaded: dict[Signature, LoadedKernel] = {}
        self._bundle = bundle or operation.check_and_find_bundle()
        if self._is_gpu:
            self._bundle.admit(backend)
        elif bundle is None and (fault := self._bundle.fault):
            if settings.strict_forced():
                raise BrokenBuildError(fault)
            warn_broken(f"{operation.name}: {fault}. Running on cpu instead, compiled afresh.")
        try:
            self.device = self._open_device(index)
            if in_task():
                self.device.share_cores()
            self._target = Target(backend, self.device.arch)
            try:
                self._start()
            except BaseException:
                self.device.close()
                raise
        except DriverError as error:
            raise BrokenBuildError(str(error)) from error

    def _open_device(self, index: int) -> Device:
        try:
            return open_device(self.backend, index)
        except BackendUnavailableError as error:
            if self._bundle.archs(self.backend) and (gpu := backend_info(self.backend).unreachable_gpu()):
                raise BrokenBuildError(f"the bundle has code for this {gpu}, but {error}") from None
            raise

    def _start(self) -> None:
        signatures = self.operation.declared_signatures()
        if self._is_gpu and (omission := self._bundle.omission()):
            raise BrokenBuildError(omission)
        for signature in signatures:
            self.load(signature)
        if self._is_gpu and not signatures:
            self.device.load(_build_probe(self._target))

    # Kernels.

    def load(self, signature: Signature) -> LoadedKernel:
        if signature not in self._loaded:
            kernel = self._load(signature)
            if kernel.max_block_size and (found := kernel_cache.load(self._tuning_key(kernel), int)):
                kernel.block_size = found[0] if 1 <= found[0] <= MAX_BLOCK_SIZE else 0
            self._loaded.setdefault(signature, kernel)
        return self._loaded[signature]

    def _load(self, signature: Signature) -> LoadedKernel:
        try:
            images = self._bundle.images(signature, self.backend, self.device.archs)
        except BrokenBuildError:
            self.operation.builds.summary(signature)  # no bundle could hold what does not compile
            raise
        if self._strict and (missing := self._bundle.missing_signature(signature)):
            self.operation.builds.summary(signature)  # a CompileError is the more useful report
            warn_broken(f"{self.operation.name} would have no code for this call on a GPU: {missing}.")
        for image in images:
            try:
                return self.device.load(image)
            except DriverError:  # a driver that is too old for the best image may take the next
                if image is images[-1] and self._bundle.decides and self._is_gpu:
                    raise
        return self.device.load(self.operation.artifact(signature, self._target))

    def open_on_cpu(self) -> "Dispatcher":
        """Return a dispatcher for the same spec and the same bundle on the CPU."""
        return Dispatcher(self.operation, Backend.CPU, 0, self._bundle)

    def _tuning_key(self, kernel: LoadedKernel) -> tuple[str, ...]:
        return "block size", self.device.description, hashlib.sha256(kernel.artifact.code).hexdigest()

    def remember_block_size(self, kernel: LoadedKernel, block_size: int) -> None:
        kernel.block_size = block_size
        label = f"{self.operation.name}: the block size for {self.device.description}"
        kernel_cache.store(self._tuning_key(kernel), label, block_size)

    # Calls.

    def call(
        self,
        trace: Trace,
        mode: Mode,
        inputs: tuple[Any, ...],
        out: Any,
        params: dict[str, Any],
        stream: Any,
        report: ErrorHandler | None = None,
    ) -> Any:
        """Check a call and run it. Return its result, which is traced if the trace is recording.

        With `report`, that gets the kernel's error words, and nothing is raised for them.
        """
        operation, context = self.operation, self.device.context
        arrays = find_device_arrays(operation, inputs, out, params)
        on_device, recorder = bool(arrays) or not mode.waits, None
        if on_device:
            if mode.waits:
                refuse_in_capture(f"{operation.name}: only launch does not wait")
            trace, recorder = find_recorder(trace)
        rule: Callable[..., Any] = getattr(operation, mode.rule)
        *arguments, traced_stream = trace.arguments(inputs, out, params, stream)
        queue = None if mode.waits else queue_for(traced_stream, context)

        def check(trace: Trace, arguments: Sequence[Any], fits: bool) -> tuple[Call, Any]:
            call = Call(
                operation.name,
                context,
                trace,
                queue,
                recorder=recorder,
                on_device=on_device,
                may_copy=mode.is_operator,
            )
            call.load, call.allocates, call.fits = self.load, mode.allocates, fits
            call.keeps_memory = not mode.is_operator
            call.find_report = partial(self._find_report, report, trace, mode, arguments)
            return call, rule(call, *arguments)

        with context.driver.current():
            call = None
            try:
                call, result = check(trace, arguments, True)
            except DeviceMemoryError:
                if on_device:
                    raise
            if call is None:
                trace.release()
                call, result = check(Trace(), (inputs, out, params), False)
            call.submit()
            # A number in a host tensor says nothing of which library can hold a device's array.
            return result if out is not None else _deliver(call, result, _library_among(arrays or inputs))

    def _find_report(
        self, given: Any, trace: Trace, mode: Mode, arguments: Sequence[Any], kernel: LoadedKernel
    ) -> Any:
        """Return what takes the error words of a kernel that has exceptions or warnings of its own."""
        if given is not None:
            return given
        if not (mode.waits and self.operation.has_elements):
            return lambda word, *_: Reporter(self.operation, kernel.notices)(word)
        inputs, _, params = arguments
        make = partial(Reporter, self.operation, kernel.notices, self._probe)
        return trace.call(make, inputs, tuple(params.items()))

    def _probe(self, inputs: tuple[Any, ...], params: dict[str, Any]) -> int:
        """Return the error word of a call, whose result is dropped."""
        words = [0]
        self.call(Trace(), CALL, inputs, None, params, None, lambda word, *_: words.append(word))
        return reduce(merge_words, words)

    def synchronize(self, stream: Any) -> None:
        refuse_in_capture("synchronize waits")
        context = self.device.context
        with context.driver.current():
            context.pool.synchronize() if stream is None else context.wait(queue_for(stream, context))
            for flag in self.device.flags_in_use():
                flag.check()

    def close(self) -> None:
        """Raise the fault of a launch that nobody has waited for, which would otherwise pass unseen."""
        try:
            if self.device.flags_in_use() and not RECORDER.get():
                with suppress(DriverError):
                    self.synchronize(None)
        finally:
            self.device.close()


def _library_among(values: Iterable[Any]) -> str | None:
    """Return the library of the first value whose kind of array can be made, or None for our own kinds."""
    kinds = (value for value in values if isinstance(value, DeviceArrayBase) or exchange.library_of(value))
    return exchange.library_of(next(kinds, None))


def _deliver(call: Call, result: Any, library: str | None) -> Any:
    """Return an operation's result as the objects that its caller gets."""
    if isinstance(result, Scalar):
        return call.trace.new_scalar(peek(result.view.address), result.view.dtype)
    if isinstance(result, View):
        array = result.source if result.on_host else call.trace.call(wrap_view, call.context, result)
        return exchange.to_library(library, array) if library else array
    if isinstance(result, tuple):
        items = tuple(_deliver(call, item, library) for item in result)
        return items if type(result) is tuple else apply(tuple.__new__, type(result), items)
    return result


def open_dispatcher(operation: Operation, backend: Backend, index: int) -> Dispatcher:
    """Start on a device that the caller chose, and so with no falling back."""
    try:
        return Dispatcher(operation, backend, index)
    except BackendUnavailableError as error:
        raise type(error)(f"{backend} is unavailable: {error}") from None
    except BrokenBuildError as error:
        raise BrokenBuildError(f"{operation.name} cannot start on {backend}: {error}") from error.__cause__
