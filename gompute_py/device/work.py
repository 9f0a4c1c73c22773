"""The work of one call on one device.

It is gathered as the call is checked, and starts only once that ends.
"""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gompute_py.core.dtypes import U32, Array, DType
from gompute_py.core.numbers import copy_cast
from gompute_py.device import exchange, tensors
from gompute_py.device.backend import Grid, Launch, LoadedKernel, RowLaunch
from gompute_py.device.context import LEAST_BYTES, Context, name_of, raise_fault, read_error_word
from gompute_py.device.driver import Command, Driver
from gompute_py.device.parameters import Leaf
from gompute_py.device.placing import place_of
from gompute_py.device.reader import Reader
from gompute_py.device.views import DeviceArrayBase, View, merge_axes, view_of
from gompute_py.ir.layout import axis_words
from gompute_py.ir.notices import merge_words
from gompute_py.plan.trace import STREAM, ErrorHandler, Step, Trace
from gompute_py.plan.values import Int, attribute, examine, maximum, peek, pin, pin_equal, read_integer

_COPY_BLOCK_SIZE = 256
_MEMMOVE = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0


class Borrowed(NamedTuple):
    """Another library's array, our view of it, and its name in messages."""

    value: Any
    view: View
    path: str


@dataclass(eq=False)
class Batch:
    """Steps that have passed their checks, and all that must outlast them."""

    steps: list[Step] = field(default_factory=list)
    arrays: list[Any] = field(default_factory=list)  # buffers whose earlier work the steps may have to follow
    shared: list[Any] = field(default_factory=list)  # code, error words and scratch, which need no order
    held: list[View] = field(default_factory=list)  # memory that belongs to someone else
    borrowed: list[Borrowed] = field(default_factory=list)
    written: list[Any] = field(default_factory=list)  # torch's tensors that the steps change
    kept: list[Any] = field(default_factory=list)  # host memory that a step reads as it is submitted

    def extend(self, other: "Batch") -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)


Recorder: TypeAlias = Callable[[Context, Batch], None]  # takes the work in place of the device, for a Graph


class Work(Reader):
    """Work with no `queue` waits for its end. With one it does not, and copies no array unless it `may_copy`.

    Its methods need `driver.current()`.
    """

    keeps_memory = True  # whether other libraries' arrays must be kept alive until the steps have ended

    def __init__(
        self,
        name: str,
        context: Context,
        trace: Trace | None = None,
        queue: Any = None,
        *,
        recorder: Recorder | None = None,
        on_device: bool = True,
        may_copy: bool = False,
    ) -> None:
        super().__init__(trace)
        self.name, self.context, self.on_device, self._recorder = name, context, on_device, recorder
        self.waits, self._may_copy = queue is None, may_copy or queue is None
        self.queue = context.default if queue is None else queue
        self.batch = Batch(self.trace.steps, kept=self.trace.held)
        self._views: dict[int, tuple[Any, View]] = {}
        self._scratch: list[Any] = []
        self._error_word: Int = None
        self.report: Any = partial(raise_fault, name)  # takes each error word that is not zero
        self._is_current = self._is_busy = False
        self.trace.stream = read_integer(attribute(self.queue, "handle"))
        # Another library may be making a graph of the stream's work.
        self._captured = bool(not recorder and pin(attribute(self.queue, "lent")) and self._is_capturing())
        self.trace.repeatable &= not self._captured

    @property
    def is_captured(self) -> bool:
        """Whether the steps go into a graph, ours or another library's, instead of running."""
        return self._captured or self._recorder is not None

    def _make_current(self) -> None:
        """A plan does this as late as it can, so one whose first guards fail has not called the driver."""
        if not self._is_current:
            self._is_current = True
            self.context.driver.record_current(self.trace)

    def _is_capturing(self) -> bool:
        self._make_current()
        return self.context.driver.is_capturing(self.trace)

    # The caller's arrays.

    def view(self, value: Any, path: str, written: bool = False) -> View | None:
        if isinstance(value, View):
            return value
        if id(value) not in self._views:
            if self.on_device and exchange.is_on_device(examine(value)):
                self._views[id(value)] = value, self._device_view(value, path)
            elif (view := self._host_view(value, path, written)) is None or not view.ndim:
                return view
            else:
                self._views[id(value)] = value, view
        return self._views[id(value)][1]

    def _host_view(self, value: Any, path: str, written: bool) -> View | None:
        view = super().view(value, path)
        if self.on_device and view is not None and (view.ndim or written):
            where = "the other arrays are" if self.waits else "launch takes only device arrays"
            backend, index = self.context.place
            raise TypeError(
                f"{path} is a host array, and {where} on {self.context.name}. "
                f"Copy it there with g.to_device(array, '{backend}'{f', device={index}' * bool(index)})"
            )
        return view

    def _device_view(self, value: Any, path: str) -> View:
        if (place := place_of(peek(value), path, self.context)) != self.context.place:
            backend, index = self.context.place
            raise ValueError(
                f"{path} is on {name_of(place)}, and the call runs on {self.context.name}. "
                f"A call cannot span different devices: use g.to_device(array, '{backend}', device={index})"
            )
        if isinstance(peek(value), DeviceArrayBase):
            self.batch.arrays.append((view := view_of(value, path)).owner)
            return view
        if self.trace.recording and hasattr(peek(value), "__dlpack_device__"):
            pin_equal(self.trace.call(attribute(value, "__dlpack_device__")))
        self._make_current()
        self.batch.held.append(
            view := exchange.import_array(self.trace, value, self.context, path, self._captured)
        )
        self.batch.borrowed.append(Borrowed(value, view, path))
        return view

    def note_write(self, tensor: Any) -> None:
        self.batch.written.append(tensor)

    def add_batch(self, batch: Batch) -> None:
        """Take on a Graph's work.

        That has other libraries' addresses, and must follow what they have done since.
        """
        self.batch.extend(replace(batch, steps=[]))
        self.trace.repeatable &= not batch.borrowed
        for step in batch.steps:
            self._add_step(step, STREAM)
        if self._captured:
            self._scratch += batch.shared
        for value, then, path in () if self.is_captured else batch.borrowed:
            now = exchange.import_array(self.trace, value, self.context, path)
            if any(
                getattr(now, name) != getattr(then, name) for name in ("address", "shape", "strides", "dtype")
            ):
                raise ValueError(
                    f"{path} has moved or changed shape since the Graph captured it. Make a new Graph"
                )

    # Memory.

    def empty(self, shape: tuple[Int, ...], dtype: DType, fortran: bool = False) -> View:
        """Return a new array for a result, of the same kind as the caller's arrays."""
        if not self.on_device:
            return View.of_array(self.trace.new_array(shape, dtype, fortran))
        self._make_current()
        self.batch.arrays.append(
            buffer := self.trace.call(self.context.allocate, math.prod(shape) * dtype.itemsize)
        )
        return View.dense(read_integer(attribute(buffer, "address")), shape, dtype, buffer, fortran)

    def temporary(self, shape: tuple[Int, ...], dtype: DType) -> View:
        """Return scratch memory on the device, which lasts as long as the work."""
        context, size = self.context, maximum(math.prod(shape) * dtype.itemsize, LEAST_BYTES)
        if context.is_host:
            return View.dense(self.trace.allocate(size), shape, dtype)
        self._make_current()
        if self.waits or self.is_captured:
            buffer = self.trace.call(
                partial(context.allocate, may_wait=self.waits, may_ask=not self._captured), size
            )
        else:
            buffer = self.trace.call(context.pool.take_scratch, size, self.queue)
        self._scratch.append(buffer)
        self.batch.shared.append(buffer)
        return View.dense(read_integer(attribute(buffer, "address")), shape, dtype, buffer)

    def check_may_copy(self, reason: str) -> None:
        if not self._may_copy:
            raise ValueError(
                f"{self.name}: {reason}, which needs a copy, and launch makes none. "
                "Make the copy yourself, or use run"
            )

    def copied(self, view: View, dtype: DType, reason: str) -> View:
        is_number = view.on_host and not view.ndim
        if not is_number:
            self.check_may_copy(reason)
        if is_number or not self.on_device or (self.context.is_host and self.waits):
            return super().copied(view, dtype, reason)
        self.copy(copy := self.temporary(view.shape, dtype), view)
        return copy

    def constant(self, number: View) -> View:
        """Return a 0-d host array's present value on the device. A fill carries it there with no wait."""
        trace, size = self.trace, number.dtype.itemsize
        if self.context.is_host:
            return self.copied(number, number.dtype, "") if self._recorder else number
        words = [trace.load(number.address + at, min(size, 4)) for at in range(0, size, 4)]
        if self.waits or self.queue is not self.context.default or not trace.repeatable:
            view = self.temporary((), number.dtype)
            for k, word in enumerate(words):
                self._fill(view.address + 4 * k, word, 1)
            return view
        # A plan keeps a launch's number in memory of its own, and fills that only when the number changes.
        # That needs the same stream each time, and only the default stream's handle always means one stream.
        self.batch.shared.append(trace.variable(buffer := self.context.allocate(size, may_wait=False)))
        self._make_current()
        for k, word in enumerate(words):
            last, now = trace.pack([(4, ~peek(word))]), trace.pack([(4, word)])
            trace.when(
                trace.load(last, 4) != word, partial(self._refill, buffer.address + 4 * k, word, last, now)
            )
        return View.dense(buffer.address, (), number.dtype, buffer)

    def _refill(self, address: int, word: Int, last: int, now: int) -> None:
        self._fill(address, word, 1)
        self.trace.add_c_step(_MEMMOVE, last, now, 4, on_error=None, keep_gil=True)

    # Steps.

    def copy(self, target: View, source: View, mask: View | None = None) -> None:
        """Cast a source that broadcasts to the target and does not overlap it, wherever any mask is true."""
        masks = [] if mask is None else [mask]
        if self.context.is_host or target.on_host:
            return self.trace.add_step(copy_cast, *(view.array() for view in (target, source, *masks)))
        if not target.size:
            return None
        order, masks = target.outermost_first(), [self.constant(x) if x.on_host else x for x in masks]
        source, *masks = (view.broadcast_to(target.shape).transpose(order) for view in (source, *masks))
        target = target.transpose(order)
        is_same = source.dtype == target.dtype and not (source.is_index or masks)
        if is_same and source.is_dense() & target.is_dense():
            return self._add_step(
                self.context.driver.copy, target.address, source.address, target.nbytes, STREAM
            )
        from gompute_py.device.converters import load_converter  # It imports the IR's passes.

        for read, written in zip(source.columns(), target.columns(), strict=True):
            converter = load_converter(self.context, read.dtype, written.dtype, bool(masks))
            operands = [read, *masks, *[written] * len(masks), written]
            self.launch_map(converter, target.shape, operands, (), _COPY_BLOCK_SIZE)
        return None

    def fill(self, target: View, value: Array) -> None:
        """Set every element to a 0-d array of the target's dtype, which must be the same in every call."""
        words = np.frombuffer(value.tobytes() * max(1, 4 // value.itemsize), np.int32).tolist()
        if self.context.is_host or target.on_host:
            self.trace.add_step(np.ndarray.fill, target.array(), value[()])
        elif len(set(words)) == 1 and (target.is_dense() | target.is_dense(True)) & (
            ((target.address | target.nbytes) & 3) == 0
        ):
            self.trace.when(target.size > 0, lambda: self._fill(target.address, words[0], target.nbytes // 4))
        else:
            self.copy(target, self.constant(View.of_array(self.trace.variable(value))))

    def _fill(self, address: Int, word: Int, count: Int) -> None:
        driver, self._is_busy = self.context.driver, True
        if function := driver.address_of(Command.FILL_LATER):
            self.trace.add_c_step(
                function, address, word, count, STREAM, on_error=partial(_fill_through_host, driver)
            )
        else:
            self._add_step(driver.fill, address, word, count, STREAM)

    def upload(self, target: View, array: Array) -> None:
        """Copy a C-contiguous host array of the target's shape and dtype to it."""
        dense = target if target.is_dense() else self.temporary(target.shape, target.dtype)
        self.batch.held.append(source := View.of_array(array))
        if array.size:
            self._add_step(self.context.driver.upload, dense.address, source.address, array.nbytes, STREAM)
        if dense is not target:
            self.copy(target, dense)

    def download(self, source: View, array: Array) -> None:
        """Copy the source to a C-contiguous host array of its shape and dtype."""
        if not source.is_dense():
            self.copy(dense := self.temporary(source.shape, source.dtype), source)
            source = dense
        self.batch.held.append(target := View.of_array(array))
        if array.size:
            self._add_step(self.context.driver.download, target.address, source.address, array.nbytes, STREAM)

    def _add_step(self, function: Callable[..., Any], *args: Any) -> None:
        self._is_busy = True
        self.trace.add_step(function, *args)

    def launch_map(
        self,
        kernel: LoadedKernel,
        shape: tuple[Int, ...],
        operands: Sequence[View],
        leaves: Sequence[Leaf],
        block_size: int,
        grid: Grid | None = None,
        cached: Int = True,
        rows: RowLaunch | None = None,
    ) -> None:
        """Launch a kernel over operands of one shape that is not empty, in pieces if it has too many axes."""
        layout = merge_axes(shape, [view.strides for view in operands])
        addresses = [view.address for view in operands]
        pieces = [(math.prod(shape), layout, addresses)]
        if len(shape) > kernel.max_rank and layout[0] > kernel.max_rank:
            pieces = list(_cut_axes(layout, addresses, kernel.max_rank))
        inputs = operands[: len(kernel.interface.inputs)]
        for size, words, starts in pieces:
            launch = Launch(
                0, 0, size, starts, words, leaves, block_size, grid, cached, inputs=inputs, rows=rows
            )
            self.launch(kernel, launch)

    def prepare(self, kernel: LoadedKernel) -> None:
        """Set up what all of a kernel's launches share. `launch` does so too, but cannot inside a `when`."""
        if (code := kernel.device.code()) and not any(peek(buffer) is code for buffer in self.batch.shared):
            self.batch.shared.append(self.trace.variable(code))
        if kernel.can_fail and self._error_word is None:
            if not self.waits:
                (flag := kernel.device.error_flag(kernel.notices)).report = self.report
                self.batch.shared.append(self.trace.variable(flag.buffer))
                self._error_word = flag.buffer.address
            elif not self.context.is_host:
                self._error_word = self.temporary((), U32).address
                self._fill(self._error_word, 0, 1)

    def launch(self, kernel: LoadedKernel, launch: Launch) -> None:
        self.prepare(kernel)
        self._is_busy = True
        word = self._error_word if kernel.can_fail and self._error_word is not None else 0
        on_fault = self.report if self.waits else partial(_store_fault, word)
        kernel.launch(self.trace, launch, word, on_fault)

    def add_launching_step(self, kernel: LoadedKernel, step: Callable[..., None], *args: Any) -> None:
        """Add a step that launches a GPU's kernel by itself. It gets the kernel and the error word first."""
        self.prepare(kernel)
        self._add_step(step, kernel, 0 if self._error_word is None else self._error_word, *args)

    def wait(self) -> None:
        """In work that waits, wait for the steps so far, and raise a fault of theirs before any later one."""
        if self._is_busy and self.waits and not self.context.is_host:
            self.trace.add_step(_wait, self.context, self._error_word, self.report)
        self._is_busy = False

    def submit(self) -> None:
        """End the checks, and run the steps or put them on their stream."""
        trace, batch, context, queue = self.trace, self.batch, self.context, self.queue
        if self._recorder:
            return self._recorder(context, batch)
        self.wait()
        if self._captured:
            context.in_foreign_graphs += map(peek, self._scratch)
            context.admit_captured(map(peek, batch.arrays + batch.shared))
            tensors.count_writes(trace, batch.written)
            return trace.run_steps()
        # The CPU does all its work as it is given, so there only an error flag needs to know its streams.
        buffers = batch.shared if context.is_host else batch.arrays + batch.shared
        users = [attribute(buffer, "users") for buffer in buffers]
        self._make_current()
        trace.commit()
        tensors.count_writes(trace, batch.written)
        if users and not context.is_host:
            known = math.prod(trace.contains(each, queue) for each in users)
            trace.when(known == 0, lambda: trace.call(context.admit, batch.arrays, batch.shared, queue))
        self._run_steps()
        for each in users:  # again, since another thread may have put this stream in order meanwhile
            trace.call(set.add, each, queue)
        for buffer in () if self.waits else self._scratch[-1:]:
            trace.call(context.pool.keep_scratch, buffer, queue)
        return None

    def _run_steps(self) -> None:
        """Whatever becomes of the steps, memory that is not ours is kept until they have ended."""
        trace, held = self.trace, self.batch.held
        if not (held and self.keeps_memory) or self.context.is_host:
            return trace.run_steps()
        context, queue = self.context, self.queue
        default = context.default if self.batch.borrowed else None
        loan = trace.call(context.pool.order_loans if self.waits else context.pool.open_loan, queue, default)
        keep: tuple[Any, ...] = _wait_at_exit, context
        if not self.waits:
            size = sum(view.nbytes for view in held)
            keep = context.pool.extend_loan, loan, [v.source if v.on_host else v.owner for v in held], size
        with trace.finishing_with(*keep):
            return trace.run_steps()


def _wait_at_exit(trace: Trace, context: Context) -> None:
    """Work that waits has done so by its end, unless an exception has cut it short."""
    trace.call(context.driver.synchronize)


def _wait(context: Context, error_word: int | None, report: ErrorHandler) -> None:
    context.wait(context.default)
    if error_word and (word := read_error_word(context.driver, error_word)):
        report(word)


def _store_fault(address: int, word: int, *arguments: int) -> None:
    flag = ctypes.c_uint32.from_address(address)
    flag.value = merge_words(flag.value, word)


def _fill_through_host(driver: Driver, status: int, *arguments: int) -> None:
    driver.check_lacks(Command.FILL_LATER, status)
    driver.fill(*arguments)


def _cut_axes(
    layout: list[Int], addresses: list[Int], rank: int
) -> Iterator[tuple[Int, list[Int], list[Int]]]:
    """Cut a layout into as few as have `rank` axes. Each comes with its size and its operands' addresses."""
    width = axis_words(len(addresses))
    axes = [layout[1 + k * width :][:width] for k in range(layout[0])]
    kept = sorted(sorted(range(len(axes)), key=lambda axis: -peek(axes[axis][0]))[:rank])  # any would do
    inner, outer = [axes[k] for k in kept], [axis for k, axis in enumerate(axes) if k not in kept]
    for index in itertools.product(*(range(axis[0]) for axis in outer)):
        starts = [
            address + sum(i * axis[1 + k] for i, axis in zip(index, outer, strict=True))
            for k, address in enumerate(addresses)
        ]
        yield math.prod(axis[0] for axis in inner), [len(inner), *itertools.chain(*inner)], starts
