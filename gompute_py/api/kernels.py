"""The handles that run a spec on a device."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self, cast

from gompute_py.api.plugins import try_adapters
from gompute_py.api.selection import CpuFallback, select
from gompute_py.api.specs import KernelSpec
from gompute_py.api.tuning import Tuning, tune
from gompute_py.artifacts.lookup import MissingSignatureError
from gompute_py.core.declaration import Signature
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.spec import definition_of
from gompute_py.core.targets import Backend, parse_backend
from gompute_py.device.arrays import DeviceArray, allocate_array
from gompute_py.device.placing import device_number
from gompute_py.dispatch.dispatcher import (
    CALL,
    LAUNCH,
    RUN,
    Dispatcher,
    Mode,
    find_device_arrays,
    open_dispatcher,
)
from gompute_py.dispatch.operation import Operation
from gompute_py.dispatch.runner import Runner
from gompute_py.plan.trace import Trace


def _operation_of(spec: object) -> Operation:
    if not isinstance(spec, KernelSpec):
        raise TypeError(f"a kernel needs a spec, not {spec!r}. Decorate the function with @g.map")
    return definition_of(spec)


class Opening(NamedTuple):
    """How a handle was opened, which is all of it that travels to another process."""

    cls: type[Any]
    spec: KernelSpec
    options: tuple[tuple[str, Any], ...]

    def open(self) -> Any:
        return self.cls(self.spec, **dict(self.options))


class HandleRunner(Runner):
    """Runs calls on the device that its handle opened, or through its fallback if it has one."""

    def __init__(self, opening: Opening, dispatcher: Dispatcher | None, fallback: CpuFallback | None) -> None:
        super().__init__()
        self.opening, self.dispatcher, self._fallback = opening, dispatcher, fallback
        self.backend = dispatcher and dispatcher.backend
        self.unprobed = dispatcher is None  # An unpickled handle has not yet been used.
        self.owner = opening.cls.__name__
        self.methods: dict[str, Any] = {}  # the handles of the spec's `reduce` and `accumulate`

    def open_dispatcher(self) -> Dispatcher:
        if (dispatcher := self.dispatcher) is None:
            raise ValueError(f"{self.opening.spec.__name__}: this {self.owner} is closed. Open a new one")
        return dispatcher

    def choose_dispatcher(
        self, trace: Trace, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]
    ) -> Dispatcher:
        return self.open_dispatcher()

    def check(
        self, mode: Mode, inputs: tuple[Any, ...], out: Any, params: dict[str, Any], stream: Any = None
    ) -> Any:
        try:
            return super().check(mode, inputs, out, params, stream)
        except MissingSignatureError as error:
            operation, fallback = self.open_dispatcher().operation, self._fallback
            if fallback is None or not mode.waits or find_device_arrays(operation, inputs, out, params):
                raise
            cpu = fallback.take_over(error)
        return self.plans[mode].record(lambda trace: cpu.call(trace, mode, inputs, out, params, stream))

    def dispatcher_for_host(self, signature: Signature) -> Dispatcher:
        try:
            (dispatcher := self.open_dispatcher()).load(signature)
        except MissingSignatureError as error:
            if self._fallback is None:
                raise
            return self._fallback.take_over(error)
        return dispatcher

    def close(self) -> None:
        self._fallback = None
        dispatcher, self.dispatcher, self.unprobed = self.dispatcher, None, False
        self.forget_plans()
        if dispatcher is not None:
            dispatcher.close()


class Handle:
    """What `Kernel` and `AutoKernel` share. A handle is safe to share between threads."""

    def __init__(
        self, opening: Opening, dispatcher: Dispatcher | None, fallback: CpuFallback | None = None
    ) -> None:
        runner = HandleRunner(opening, dispatcher, fallback)
        runner.owner = type(self).__name__
        # The commonest calls go straight to their plans, since one more call in Python is a fifth of their
        # cost.
        self._calls, self._runs, self._launches = (runner.plans[mode] for mode in (CALL, RUN, LAUNCH))
        self._runner = runner

    def __call__(self, /, *inputs: Any, out: Any = None, **params: Any) -> Any:
        """Run the kernel on the handle's device, and return the result, or fill `out` and return it.

        The arguments are those of a call of the spec. On a GPU, host arrays are copied there and back.
        """
        replay = self._calls.replay  # CPython calls a local sooner than an attribute that is no method
        result = replay(inputs, out, params, None)
        return self._check(self, CALL, inputs, out, params) if result is NotImplemented else result

    def run(self, /, *inputs: Any, out: Any = None, **params: Any) -> Any:
        """Run the kernel on the handle's device, fill `out`, and return None.

        For a map with one input and one output of the same dtype, `out` defaults to the input, so the map
        works in place. A reduction, a scan, a bincount and a histogram return their result.
        """
        replay = self._runs.replay
        result = replay(inputs, out, params, None)
        return self._check(self.run, RUN, inputs, out, params) if result is NotImplemented else result

    def _check(
        self, function: Any, mode: Mode, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]
    ) -> Any:
        self._open()
        result = try_adapters(function, self._runner.opening.spec, inputs, out, params)
        return self._runner.check(mode, inputs, out, params) if result is NotImplemented else result

    def launch(self, /, *inputs: Any, out: Any = None, stream: Any = None, **params: Any) -> None:
        """Queue a `run` on device arrays, without waiting and without copying any array.

        A reduction or a bincount needs `out`. A call that would need a copy, such as for a cast, raises
        `ValueError`. A fault in the kernel, such as an `IndexError`, is raised by the next `synchronize`.

        Args:
            stream: A `g.Stream`, a driver's stream handle, or a stream from torch, CuPy or numba. None means
                the default stream.
        """
        replay = self._launches.replay
        if replay(inputs, out, params, stream) is NotImplemented:
            self._open()
            self._runner.check(LAUNCH, inputs, out, params, stream)

    @property
    def reduce(self) -> Self:
        """This is a handle for the spec's `reduce`. It is opened as this one was, and closes with it."""
        return self._method("reduce")

    @property
    def accumulate(self) -> Self:
        """This is a handle for the spec's `accumulate`, as `reduce` is one for the spec's `reduce`."""
        return self._method("accumulate")

    def _method(self, name: str) -> Self:
        methods, opening = self._runner.methods, self._runner.opening
        if name not in methods:
            handle = unpickle_handle(opening._replace(spec=getattr(opening.spec, name)))
            if self._runner.dispatcher is None and not self._runner.unprobed:
                handle.close()
            methods.setdefault(name, handle)
        return cast(Self, methods[name])

    def outer(self, first: Any, second: Any, /, **keywords: Any) -> Any:
        """Do as the spec's `outer` does, on the handle's device."""
        return self(*definition_of(self._runner.opening.spec).outer_inputs(first, second), **keywords)

    def synchronize(self, stream: Any = None) -> None:
        """Wait for all work on the device, or only for the work on `stream`.

        Raise the error of any launch that faulted, such as an `IndexError`.
        """
        self._open().synchronize(stream)
        for handle in list(self._runner.methods.values()):
            if dispatcher := runner_of(handle).dispatcher:
                dispatcher.synchronize(stream)

    def alloc(self, shape: int | Sequence[int], dtype: Any) -> DeviceArray:
        """Return an uninitialised `DeviceArray` of this shape and dtype on the handle's device."""
        return allocate_array(self._open().device.context, shape, dtype)

    def tune(
        self, /, *inputs: Any, out: Any = None, block_size: Iterable[int] | None = None, **params: Any
    ) -> Tuning:
        """Time a call with several block sizes, and keep the fastest for this model of card.

        The call runs on copies of its arrays, so yours do not change, and each result is compared with the
        CPU's. Return an object whose `block_size` is the winner, and whose `seconds` maps each size to its
        time. A raw kernel cannot be tuned, and raises `TypeError`.

        Args:
            block_size: The sizes to try. The default is the spec's own size and the powers of two from 32 to
                1024.
        """
        tuning = tune(self._open(), (inputs, out, params), block_size)
        self._runner.forget_plans()
        return tuning

    def __getitem__(self, key: Any) -> Any:
        """Return a raw kernel's launcher for `kernel[grid, block]`. It runs on the handle's device.

        `grid` and `block` are as in `spec[grid, block]`. Raise `TypeError` if the spec is not a raw kernel.
        """
        return self._open().operation.index(self, self._runner, key)

    __iter__ = None  # Python would otherwise iterate by indexing

    def selected(self) -> Backend:
        """Return the `Backend` that this handle runs on."""
        return self._runner.backend or self._open().backend

    def close(self) -> None:
        """Wait for the handle's launches, and then free its code and the device's pooled memory.

        Raise the error of any launch whose fault has not been reported yet. It is safe to call this twice.
        """
        with ExitStack() as others:
            for handle in list(self._runner.methods.values()):
                others.callback(handle.close)
            self._runner.close()

    def _open(self) -> Dispatcher:
        """Return the dispatcher, after probing for a device if this is an unpickled handle's first use."""
        if self._runner.unprobed:
            with COMPILE_LOCK:
                if self._runner.unprobed:
                    cls, spec, options = self._runner.opening
                    cls.__init__(self, spec, **dict(options))
        return self._runner.open_dispatcher()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        runner = self._runner
        place = f" on {runner.backend}" if runner.backend else ""
        state = ", not yet probed" if runner.unprobed else ", closed" * (runner.dispatcher is None)
        return f"<{type(self).__name__} {runner.opening.spec.__name__}{place}{state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._runner.unprobed:
            self._open()
        return unpickle_handle, (self._runner.opening,)

    def __dask_tokenize__(self) -> object:
        cls, spec, options = self._runner.opening
        return cls.__name__, spec.__dask_tokenize__(), repr(options)


def unpickle_handle(opening: Opening) -> Handle:
    """Return a handle that probes at its first use, since it may only be passing through a scheduler."""
    handle: Handle = object.__new__(opening.cls)
    Handle.__init__(handle, opening, None)
    return handle


def runner_of(handle: Handle) -> HandleRunner:
    return handle._runner  # noqa: SLF001 (the one door to a handle's internals)


class Kernel(Handle):
    """A handle that runs a spec on one backend, and never falls back to another.

    Opening it raises `BackendUnavailableError` if there is no such GPU, and `BrokenBuildError` if there is
    one but the kernel cannot start on it. A handle is a context manager. Threads may share it, and it can be
    pickled.

    Args:
        spec: The spec to run.
        backend: `"cpu"`, `"cuda"`, `"hip"` or a `Backend`.
        device: The number of the GPU.
    """

    def __init__(self, spec: KernelSpec, backend: Backend | str, device: int = 0) -> None:
        operation, chosen = _operation_of(spec), parse_backend(backend)
        dispatcher = open_dispatcher(operation, chosen, device_number(device))
        super().__init__(Opening(Kernel, spec, (("backend", chosen), ("device", int(device)))), dispatcher)


class AutoKernel(Handle):
    """A handle that runs a spec on the first backend that works: CUDA, then HIP, then the CPU.

    It has all the methods of a `Kernel`. It skips a backend silently if the machine has no such GPU, and with
    a `BrokenBuildWarning` if the GPU is there but the kernel cannot start on it. If the bundle has no GPU
    code for the types of a call on host arrays, that call warns and runs on the CPU.

    Args:
        spec: The spec to run.
        strict: Whether to raise `BrokenBuildError` instead of warning and falling back.
        require: `"gpu"` or a backend, to accept no other. If it is not available, opening the handle raises
            `BackendUnavailableError`.
    """

    def __init__(
        self, spec: KernelSpec, *, strict: bool = False, require: Backend | str | None = None
    ) -> None:
        dispatcher, fallback, self._explanation = select(_operation_of(spec), strict, require)
        options = ("strict", bool(strict)), ("require", require and str(require))
        super().__init__(Opening(AutoKernel, spec, options), dispatcher, fallback)

    def explain(self) -> str:
        """Return a line for each backend that says why it was or was not chosen.

        Only an `AutoKernel` has this method.
        """
        self.selected()
        return self._explanation
