"""Copies between host arrays and a GPU. Large ones go a piece at a time, through pinned buffers.

A GPU copies by itself only from pinned memory, and only then while it computes. So the host fills one buffer
while another is on its way, and each direction has a stream of its own. Kernels stay on the default stream.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from gompute_py.core.dtypes import U8, Array, DType
from gompute_py.core.errors import DriverError
from gompute_py.core.numbers import cast_array
from gompute_py.device.arrays import pinned_empty
from gompute_py.device.context import Context
from gompute_py.device.driver import Command, EventHandle
from gompute_py.device.views import View
from gompute_py.dispatch.runs import flat_run, read_run, write_run
from gompute_py.plan.values import Composite, Int

BUFFER_BYTES = 8 << 20  # The host takes far longer to fill one than to make the calls that send it.
_BUFFERS = 3  # in each direction: one for the host, one for the GPU, and one to spare
_PIECE_MULTIPLE = 256  # elements, so that every piece is aligned as the first is


@dataclass(slots=True)
class Move(Composite):
    """A view on the host, and the contiguous copy on the device that it goes to or comes from."""

    view: View
    address: Int
    dtype: DType  # the copy's, to which the view is cast

    @property
    def nbytes(self) -> Int:
        return self.view.size * self.dtype.itemsize


def is_large(size: Int) -> Int:
    """Return whether this many bytes are worth cutting into pieces."""
    return size >= 2 * BUFFER_BYTES


def pieces(count: int, *directions: Sequence[Move]) -> Iterator[range]:
    """Cut `count` elements into runs, such that one buffer holds a run of all the moves in a direction."""
    size = max(1, *(sum(move.dtype.itemsize for move in moves) for moves in directions))
    length = BUFFER_BYTES // size // _PIECE_MULTIPLE * _PIECE_MULTIPLE
    return (range(start, min(start + length, count)) for start in range(0, count, length))


def upload(context: Context, move: Move) -> None:
    """Copy a view to the device, ahead of the default stream's later work."""
    if is_large(move.nbytes):
        with open_pipeline(context) as pipeline:
            for indices in pieces(move.view.size, [move]):
                pipeline.upload([move], indices)
    elif (array := move.view.array()).size:
        source = (
            np.asarray(array, order="C") if array.dtype == move.dtype else cast_array(array, move.dtype, "C")
        )
        context.driver.do(Command.UPLOAD, move.address, source.ctypes.data, source.nbytes)


def download(context: Context, move: Move) -> None:
    """Fill a view from the device, after the default stream's earlier work."""
    if is_large(move.nbytes):
        with open_pipeline(context) as pipeline:
            for indices in pieces(move.view.size, [move]):
                pipeline.download([move], indices)
    elif (array := move.view.array()).size:
        target = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        context.driver.do(Command.DOWNLOAD, target.ctypes.data, move.address, target.nbytes)
        if target is not array:
            array[...] = target


@dataclass(eq=False, slots=True)
class _Buffer:
    memory: Array
    copied: EventHandle  # It follows the last copy to or from the memory.
    arriving: list[tuple[View, range, Array]] = field(default_factory=list)

    def empty(self) -> None:
        """Wait until the buffer is free, and pass on what was downloaded to it."""
        self.copied.wait()
        while self.arriving:
            write_run(*self.arriving.pop())


class Pipeline:
    """The buffers and the streams of one call at a time. With a driver that lacks either, it waits more."""

    def __init__(self, context: Context) -> None:
        self._driver, self._up, self._down = context.driver, context.new_queue(), context.new_queue()
        try:
            memory = pinned_empty((2, _BUFFERS, BUFFER_BYTES), U8, *context.place)
        except DriverError:  # A system may limit how much memory can be pinned.
            memory = np.empty((2, _BUFFERS, BUFFER_BYTES), U8)
        self._is_pinned = not memory.flags.owndata
        self._outgoing, self._incoming = (
            itertools.cycle([_Buffer(row, EventHandle(self._driver, queue.handle)) for row in rows])
            for rows, queue in zip(memory, (self._up, self._down), strict=True)
        )
        self._computed = EventHandle(self._driver, context.default.handle)

    def upload(self, moves: Sequence[Move], indices: range) -> None:
        """Start to copy a run of each view, and make the default stream's later work wait for that."""
        (buffer := next(self._outgoing)).empty()
        for move, address, values, is_own in self._places(buffer, moves, indices):
            if not is_own:
                read_run(move.view, indices, values)
            self._driver.upload(address, values.ctypes.data, values.nbytes, self._up.handle)
        buffer.copied.record(self._up.handle)
        buffer.copied.precede(0)

    def download(self, moves: Sequence[Move], indices: range) -> None:
        """Start to fill a run of each view, once the default stream's present work has ended."""
        (buffer := next(self._incoming)).empty()
        self._computed.record(0)
        self._computed.precede(self._down.handle)
        for move, address, values, is_own in self._places(buffer, moves, indices):
            self._driver.download(values.ctypes.data, address, values.nbytes, self._down.handle)
            if not is_own:
                buffer.arriving.append((move.view, indices, values))
        buffer.copied.record(self._down.handle)

    def _places(
        self, buffer: _Buffer, moves: Sequence[Move], indices: range
    ) -> Iterator[tuple[Move, int, Array, bool]]:
        """Yield each move, its run's place on the device and on the host, and whether that is the view's."""
        free = buffer.memory
        for move in moves:
            address, own = move.address + indices.start * move.dtype.itemsize, flat_run(move.view, indices)
            if own is not None and own.dtype == move.dtype and not self._gains_by_buffer(own):
                yield move, address, own, True
                continue
            yield move, address, free[: len(indices) * move.dtype.itemsize].view(move.dtype), False
            free = free[-(-len(indices) // _PIECE_MULTIPLE) * _PIECE_MULTIPLE * move.dtype.itemsize :]

    def _gains_by_buffer(self, array: Array) -> bool:
        """A driver knows an address on the host only if it is pinned. A wrong answer costs only speed."""
        return self._is_pinned and self._driver.device_of(array.ctypes.data) is None

    def finish(self) -> None:
        for buffer in itertools.islice(self._incoming, _BUFFERS):
            buffer.empty()
        self._driver.synchronize(self._up.handle)

    def abandon(self) -> None:
        """Wait for the copies in flight, so that none reaches memory that has been given back."""
        for queue in (self._up, self._down):
            with suppress(DriverError):  # The call that met a fault has reported it.
                self._driver.synchronize(queue.handle)


@contextmanager
def open_pipeline(context: Context) -> Iterator[Pipeline]:
    """Lend a pipeline to a block, by whose end every copy has ended. The pool keeps it for the next."""
    pipeline: Pipeline = context.pool.take_pipeline() or Pipeline(context)
    try:
        yield pipeline
        pipeline.finish()
    except BaseException:
        pipeline.abandon()
        raise
    context.pool.keep_pipeline(pipeline)
