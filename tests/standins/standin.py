"""What the two stand-ins share: settings, injected errors, handles, memory and deferred launches."""

import ctypes
import dataclasses
import gc
import math
import os
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from . import host
from .errors import Code, Refusal, require
from .memory import SLOT_SHIFT, Region, fresh_address, poisoned
from .streams import Event, Stream, Work
from .timeline import DOWNLOAD, KERNEL, UPLOAD, Timeline

Dimensions = tuple[int, int, int]

# One lock serves both vendors, because pausing the garbage collector is process-wide.
LOCK = threading.RLock()
# A child must not inherit the lock from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOCK._at_fork_reinit)

_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS_PER_BLOCK = 0  # the function attribute


@dataclass(frozen=True)
class Settings:
    devices: Sequence[str]
    version: int
    memory: int = 2**31
    multiprocessors: int = 2
    max_threads: int = 1024
    natural_alignment: bool = False  # whether HIP refuses the misaligned accesses that AMD's hardware allows
    milliseconds: Callable[["Launch"], float] = lambda launch: 1.0  # what events see a launch take


@dataclass(frozen=True)
class Launch:
    """One accepted launch, with the bytes of each argument as they were at the time."""

    name: str
    device: int
    grid: Dimensions
    block: Dimensions
    arguments: tuple[bytes, ...]
    stream: int = 0


class Kernel(Protocol):
    """An entry point of a loaded image."""

    name: str
    argument_sizes: list[int]
    max_threads: int
    required_block: Dimensions | None

    def run(self, launch: Launch, allocations: dict[int, Region], accesses: Counter) -> None: ...


@dataclass(eq=False)
class Context:
    """A CUDA context, or a HIP device. It owns its memory, modules, streams, events and graphs."""

    device: int
    handle: int = field(default_factory=lambda: fresh_address(8))
    allocations: dict[int, Region] = field(default_factory=dict)  # by slot, in address order
    modules: dict[int, dict[str, int]] = field(default_factory=dict)  # function handles by name
    functions: dict[int, Kernel] = field(default_factory=dict)
    streams: dict[int, Stream] = field(default_factory=lambda: {0: Stream()})
    orphans: list[Stream] = field(default_factory=list)  # destroyed, with work that has yet to run
    events: dict[int, Event] = field(default_factory=dict)
    graphs: dict[int, list[Work]] = field(default_factory=dict)
    executables: dict[int, list[Work]] = field(default_factory=dict)
    clock: float = 0.0
    fault: Refusal | None = None

    def check(self) -> None:
        if self.fault:
            raise Refusal(self.fault.code, self.fault.reason)


@dataclass
class _Injection:
    code: int
    after: int
    times: float

    def fires(self) -> bool:
        self.after -= 1
        return -self.times <= self.after < 0


class StandIn:
    """One vendor's stand-in, as tests control and observe it.

    Attributes:
        calls: How often each exported function was called, whatever it returned.
        launches: The launches that were accepted, whether or not they have run yet.
        accesses: Kernels' loads, stores and atomics on allocations, counted per thread by width in bytes.
        timeline: Which copies and kernels could have overlapped.
        last_fault: Why the stand-in last refused a call.
    """

    DEFAULTS: ClassVar[Settings]
    MAX_GRID: ClassVar[Dimensions]
    NULL_STREAMS: ClassVar[tuple[int, ...]] = (0,)
    # The exported functions that work before initialisation.
    ALWAYS_AVAILABLE: ClassVar[set[str]]

    def __init__(self) -> None:
        self._functions = self._exports()
        self._initialised_in: int | None = None
        self._contexts: dict[int, Context] = {}
        self._primary: dict[int, Context] = {}
        self._pinned: dict[int, ctypes.Array] = {}
        self.calls: Counter[str] = Counter()
        self.launches: list[Launch] = []
        self.accesses: Counter[int] = Counter()
        self.timeline = Timeline()
        self.reset()

    def configure(self, **settings) -> None:
        """Changes the named fields of `Settings`. `memory` is the bytes that each device has."""
        with LOCK:
            self.settings = dataclasses.replace(self.settings, **settings)

    def reset(self) -> None:
        """Restores the defaults, and forgets errors, logs, pending work and what each thread made current.

        Initialisation, contexts, allocations and modules last, since the code under test may hold them.
        """
        with LOCK:
            self.settings = self.DEFAULTS
            self.last_fault = ""
            self._injections: dict[str, _Injection] = {}
            self._thread = threading.local()
            for log in (self.calls, self.launches, self.accesses, self.timeline):
                log.clear()
            for context in self._contexts.values():
                for stream in (*context.streams.values(), *context.orphans):
                    stream.pending.clear()
                    stream.captured = None
                context.fault = None

    def fail(self, function_name: str, code: int, after: int = 0, times: int | None = None) -> None:
        """After `after` more calls, makes the next `times` (or all) do nothing but return `code`."""
        if function_name not in self._functions:
            raise ValueError(f"{function_name} is not one of {', '.join(self._functions)}")
        with LOCK:
            self._injections[function_name] = _Injection(code, after, math.inf if times is None else times)

    @property
    def live_allocations(self) -> int:
        with LOCK:
            return sum(len(context.allocations) for context in self._contexts.values())

    @property
    def live_modules(self) -> int:
        with LOCK:
            return sum(len(context.modules) for context in self._contexts.values())

    @property
    def live(self) -> dict[str, int]:
        """How many there are of everything that a caller must give back."""
        with LOCK:
            contexts = list(self._contexts.values())
            kinds = ("allocations", "modules", "streams", "events", "graphs", "executables")
            counts = {kind: sum(len(getattr(each, kind)) for each in contexts) for kind in kinds}
            return counts | {"streams": counts["streams"] - len(contexts), "pinned": len(self._pinned)}

    def call(self, name: str, arguments: list[int]) -> int:
        """Answers one call from the C library with a status code."""
        with LOCK:
            # A collection could run a finaliser that calls the driver in the middle of this call.
            collecting = gc.isenabled()
            gc.disable()
            try:
                self._admit(name)
                self._functions[name](*arguments)
            except Exception as error:
                code, reason = _explained(error)
                self.last_fault = f"{name}: {reason}"
                return code
            finally:
                if collecting:
                    gc.enable()
            return 0

    def _admit(self, name: str) -> None:
        self.calls[name] += 1
        injection = self._injections.get(name)
        if injection and injection.fires():
            raise Refusal(injection.code, "injected failure")
        if name not in self.ALWAYS_AVAILABLE:
            require(self._initialised_in, Code.NOT_INITIALIZED, "called before initialisation")
            self._refuse_forked_child()

    def _refuse_forked_child(self) -> None:
        forked = self._initialised_in not in (None, os.getpid())
        require(not forked, Code.NOT_INITIALIZED, "called in a child forked after initialisation")

    # What a vendor supplies.

    def _exports(self) -> dict[str, Callable[..., None]]:
        """The method behind each exported function. It takes the C arguments as unsigned integers."""
        raise NotImplementedError

    def _current(self) -> Context:
        """The calling thread's context."""
        raise NotImplementedError

    # Devices.

    def _init(self, flags: int) -> None:
        self._refuse_forked_child()
        require(flags == 0, Code.INVALID_VALUE, "the flags must be 0")
        require(self.settings.devices, Code.NO_DEVICE, "there is no device")
        self._initialised_in = os.getpid()

    def _get_version(self, out: int) -> None:
        host.write_int(out, self.settings.version)

    def _get_device_count(self, out: int) -> None:
        host.write_int(out, len(self.settings.devices))

    def _arch(self, device: int) -> str:
        require(device < len(self.settings.devices), Code.INVALID_DEVICE, f"there is no device {device}")
        return self.settings.devices[device]

    def _device_name(self, device: int) -> str:
        return f"Stand-in {self._arch(device)}"

    def _new_context(self, device: int) -> Context:
        self._arch(device)
        context = Context(device)
        self._contexts[context.handle] = context
        return context

    def _primary_context(self, device: int) -> Context:
        self._arch(device)
        if device not in self._primary:
            self._primary[device] = self._new_context(device)
        return self._primary[device]

    def _healthy(self) -> Context:
        context = self._current()
        context.check()
        return context

    # Modules.

    def _add_module(self, out: int, kernels: Sequence[Kernel]) -> None:
        context, handle = self._current(), fresh_address(8)
        host.write_pointer(out, handle)
        functions = {fresh_address(8): kernel for kernel in kernels}
        context.functions |= functions
        context.modules[handle] = {kernel.name: function for function, kernel in functions.items()}

    def _get_function(self, out: int, module: int, name_address: int) -> None:
        functions = by_handle(self._healthy().modules, module, "module")
        name = host.read_text(name_address)
        require(name in functions, Code.NOT_FOUND, f"the module has no kernel {name!r}")
        host.write_pointer(out, functions[name])

    def _get_function_attribute(self, out: int, attribute: int, function: int) -> None:
        kernel = by_handle(self._healthy().functions, function, "function")
        require(attribute == _MAX_THREADS_PER_BLOCK, Code.INVALID_VALUE, f"unmodelled attribute {attribute}")
        host.write_int(out, self._max_threads(kernel))

    def _max_threads(self, kernel: Kernel) -> int:
        return min(self.settings.max_threads, kernel.max_threads)

    def _unload(self, module: int) -> None:
        context = self._current()
        functions = by_handle(context.modules, module, "module")
        try:
            self._wait(context)
        finally:
            for function in functions.values():
                del context.functions[function]
            del context.modules[module]

    # Memory.

    def _allocate(self, out: int, size: int) -> None:
        context = self._healthy()
        require(size, Code.INVALID_VALUE, "the size is 0")
        neighbours = [other for other in self._contexts.values() if other.device == context.device]
        used = sum(region.size for other in neighbours for region in other.allocations.values())
        free = self.settings.memory - used
        require(size <= free, Code.OUT_OF_MEMORY, f"{size} bytes wanted, and {free} free")
        region = Region(fresh_address(256), size, poisoned(size))
        host.write_pointer(out, region.address)
        context.allocations[region.slot] = region

    def _free(self, address: int) -> None:
        context = self._current()
        region = context.allocations.get(address >> SLOT_SHIFT)
        reason = f"{address:#x} is not a live allocation of the current context or device"
        require(region and region.address == address, Code.INVALID_VALUE, reason)
        try:
            self._wait(context)  # for the null stream alone, so that work on any other faults
        finally:
            # Released even after a fault, so that the count shows only what the caller forgot.
            del context.allocations[region.slot]

    def _copy_to_device(self, address: int, source: int, size: int) -> None:
        ctypes.memmove(self._backing(address, size), host.checked(source), size)
        self._schedule(self._stream(0), UPLOAD, blocks_host=True)

    def _copy_to_host(self, destination: int, address: int, size: int) -> None:
        ctypes.memmove(host.checked(destination), self._backing(address, size), size)
        self._schedule(self._stream(0), DOWNLOAD, blocks_host=True)

    def _backing(self, address: int, size: int) -> int:
        """The host address of device bytes, once the null stream's work has run."""
        context = self._current()
        self._wait(context)
        return self._locate(context, address, size)

    def _locate(self, context: Context, address: int, size: int) -> int:
        region = context.allocations.get(address >> SLOT_SHIFT)
        reason = f"{size} bytes at {address:#x} are not in an allocation of the current context or device"
        require(region and region.holds(address, size), Code.INVALID_VALUE, reason)
        return region.data.ctypes.data + address - region.address

    # Launches.

    def _launch(self, function: int, *rest: int) -> None:
        grid, block, (shared_bytes, stream, params, extra) = rest[:3], rest[3:6], rest[6:]
        context = self._healthy()
        kernel = by_handle(context.functions, function, "function")
        queue = self._stream(stream)
        require(not shared_bytes, Code.NOT_SUPPORTED, "shared memory is not modelled")
        require(not extra, Code.NOT_SUPPORTED, "arguments must come through kernelParams")
        self._check_shape(kernel, grid, block)
        pointers = host.array(params, ctypes.c_uint64, len(kernel.argument_sizes))
        arguments = tuple(map(host.read, pointers, kernel.argument_sizes))
        launch = Launch(kernel.name, context.device, grid, block, arguments, stream)

        def run() -> None:
            require(function in context.functions, Code.LAUNCH_FAILED, "its module was unloaded")
            kernel.run(launch, context.allocations, self.accesses)
            context.clock += self.settings.milliseconds(launch)

        self._submit(queue, Work(f"kernel {kernel.name}", run, launch, KERNEL))

    def _submit(self, stream: Stream, work: Work) -> None:
        if work.launch and stream.captured is None:
            self.launches.append(work.launch)
        if work.engine and stream.captured is None:
            self._schedule(stream, work.engine, work.blocks_host)
        stream.add(work)

    def _schedule(self, stream: Stream, engine: str, blocks_host: bool) -> None:
        stream.ends_at = self.timeline.add(engine, stream.ends_at, blocks_host)

    def _stream(self, handle: int) -> Stream:
        return by_handle(self._current().streams, 0 if handle in self.NULL_STREAMS else handle, "stream")

    def _check_shape(self, kernel: Kernel, grid: Dimensions, block: Dimensions) -> None:
        for what, shape, limits in [("grid", grid, self.MAX_GRID), ("block", block, _MAX_BLOCK)]:
            fits = all(1 <= extent <= limit for extent, limit in zip(shape, limits, strict=True))
            require(fits, Code.INVALID_VALUE, f"the {what} {shape} is empty or exceeds {limits}")
        required, limit = kernel.required_block, self._max_threads(kernel)
        require(required in (None, block), Code.INVALID_VALUE, f"the block must be {required}, not {block}")
        reason = f"the block {block} has more than {limit} threads"
        require(math.prod(block) <= limit, Code.LAUNCH_OUT_OF_RESOURCES, reason)

    def _synchronize(self, handle: int) -> None:
        stream = self._stream(handle)
        stream.refuse_in_capture("a wait")
        self.timeline.wait_until(stream.ends_at)
        self._wait(self._current(), stream.run)

    def _wait(self, context: Context, run: Callable[[], None] | None = None) -> None:
        """Runs the null stream's work, unless it is given other work to run."""
        context.check()
        try:
            (run or context.streams[0].run)()
        except BaseException as error:
            # Even an interrupt leaves a kernel half run, so no later wait may succeed.
            context.fault = Refusal(*_explained(error))
        context.check()


def by_handle(table: dict, handle: int, what: str):
    reason = f"{handle:#x} is not a live {what} of the current context or device"
    require(handle in table, Code.INVALID_HANDLE, reason)
    return table[handle]


def _explained(error: BaseException) -> tuple[int, str]:
    """Not the error itself, whose traceback would keep the caller's locals alive, and so look like a leak."""
    if isinstance(error, Refusal):
        return error.code, error.reason
    traceback.print_exception(error)
    return Code.UNKNOWN, f"the stand-in itself failed: {error!r}"
