"""Device memory, which is used again or freed only once the work on it is known to have ended."""

import bisect
import gc
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from gompute_py.core.errors import DeviceMemoryError, DriverError
from gompute_py.device.driver import PER_THREAD_STREAM, Command, Driver, EventHandle
from gompute_py.plan.trace import Trace
from gompute_py.plan.values import Int, attribute, peek, read_integer

_SMALL = 64 << 10  # a block of up to this size serves any smaller request
_MAX_UNSURE, _MAX_SPARES, _MAX_HELD = 64, 32, 64
_MAX_BORROWED = 256 << 20  # another library that runs short cannot ask for its memory back
_size = attrgetter("size")


class StreamHandle:
    """A stream. The caller may destroy a `foreign` one, so only a call that names it may touch it."""

    def __init__(self, handle: int, *, foreign: bool = False) -> None:
        self.handle, self.foreign = handle, foreign
        self.lent = foreign  # another library has its handle, and so may capture it

    def may_query(self, driver: Driver) -> bool:
        """Return whether the stream is known to be alive, and in no capture, which a query would break."""
        return not self.foreign and not (self.lent and driver.attempt(Command.IS_CAPTURING, self.handle))


class OwnedStream(StreamHandle):
    """A stream of our own, which is destroyed with the last reference to it."""

    def __init__(self, handle: int, driver: Driver) -> None:
        super().__init__(handle)
        self._driver = driver

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        # A buffer in the same reference cycle may give its block back later, and must not query the stream.
        self.foreign = True
        if not exiting():
            with suppress(DriverError), self._driver.current():
                self._driver.do(Command.DESTROY_STREAM, self.handle)


@dataclass(eq=False, slots=True)
class Block:
    """A piece of the pool's memory. One with no size holds an owner that must outlast the work on it."""

    address: int = 0
    size: int = 0
    owner: Any = None
    borrowed: int = 0  # the bytes of another library's that the owner keeps
    users: set[StreamHandle] = field(default_factory=set)  # those that may have work on it
    exported: bool = False  # another library may have work on it, on any stream


class Buffer:
    """The use of a block, which ends with the last reference to this."""

    __slots__ = ("_pool", "address", "block", "users")

    def __init__(self, pool: "Pool", block: Block) -> None:
        self._pool, self.block, self.address, self.users = pool, block, block.address, block.users

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if not exiting():
            self._pool.give_back(self.block)


@dataclass(eq=False, slots=True)
class Loan:
    """Memory that is not ours, which a stream's work may still be using.

    An event is costly to make, so a run of launches shares one. Each moves it forward, and only then adds to
    `held`, so the event always covers whatever is there.
    """

    queue: StreamHandle
    event: EventHandle
    held: list[Any]


class _Exclusive:
    """The pool's lock.

    It gives False to a finaliser that has interrupted the pool, and must leave it alone.
    """

    def __init__(self) -> None:
        self.lock, self._depth = threading.RLock(), 0

    def __enter__(self) -> bool:
        self.lock.acquire()
        self._depth += 1
        return self._depth == 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        self.lock.release()


class Pool:
    """Every method but `give_back` and `unless_busy` needs the device to be current."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.exclusive = _Exclusive()
        self._dropped: deque[Block] = deque()
        self._waiting: dict[StreamHandle, deque[tuple[EventHandle, Block]]] = {}
        self.loans: set[Loan] = set()
        self._unsure: list[Block] = []  # only a wait for the whole device shows that these are idle
        self._idle: list[Block] = []  # smallest first
        self._spares: dict[StreamHandle, Buffer] = {}
        self._pipelines: list[Any] = []
        # This keeps the owners out of any garbage cycle, all of whose members are finalised at once.
        self._guarded: set[Block] = set()

    def unlock(self) -> None:
        """Reset the lock in a forked child, which lacks the thread that may have held it."""
        self.exclusive = _Exclusive()

    def take(self, size: int, *, may_wait: bool = True, may_ask: bool = True) -> Buffer:
        """Return memory of at least this size.

        Without `may_ask` it queries no stream, as during a capture.
        """
        if may_ask:
            self.collect(may_wait=may_wait)
        block = self._reuse(size)
        if not block and may_wait and any(_serves(each, size) for each in list(self._unsure)):
            self.synchronize()
            block = self._reuse(size)
        if not block and may_wait:
            self.free_idle(below=size)  # or sizes that keep growing would each leave a block behind
        return Buffer(self, block or Block(self.with_room(self._driver.do, Command.ALLOCATE, size), size))

    def _reuse(self, size: int) -> Block | None:
        with self.exclusive as alone:
            at = bisect.bisect_left(self._idle, size, key=_size)
            found = alone and at < len(self._idle) and _serves(self._idle[at], size)
            return self._idle.pop(at) if found else None

    def with_room(self, call: Callable[..., Any], *args: Any) -> Any:
        """Make a call that takes device memory. If there is none, free all that can be and try again."""
        with suppress(DeviceMemoryError):
            return call(*args)
        gc.collect()  # arrays in reference cycles
        self.release()
        return call(*args)

    def take_scratch(self, size: int, queue: StreamHandle) -> Buffer:
        """Return scratch memory for a launch.

        It may still be in use, but a stream keeps its work in order.
        """
        spare = self._spares.pop(queue, None)
        return spare if spare and size <= spare.block.size else self.take(size, may_wait=False)

    def keep_scratch(self, buffer: Buffer, queue: StreamHandle) -> None:
        """Offer a launch's scratch memory to the next launch on its stream."""
        if len(self._spares) >= _MAX_SPARES:
            self._spares.clear()
        if queue.handle != PER_THREAD_STREAM:  # which is another stream in each thread
            self._spares[queue] = buffer

    def take_pipeline(self) -> Any:
        """Return idle pinned buffers with their streams, as `dispatch.transfers` left them, or None."""
        with self.exclusive:
            return self._pipelines.pop() if self._pipelines else None

    def keep_pipeline(self, pipeline: Any) -> None:
        self._pipelines.append(pipeline)

    def guard(self, owner: Any, address: int = 0, borrowed: int = 0) -> Buffer:
        """Return a buffer that keeps an owner for as long as the work that uses it."""
        buffer = Buffer(self, Block(address, owner=owner, borrowed=borrowed))
        self._guarded.add(buffer.block)
        return buffer

    def order_loans(self, queue: StreamHandle, default: StreamHandle | None) -> Loan | None:
        """Do as `Context.order` does for other libraries' arrays, all of which count as one array.

        Work that uses none of those gives no `default` stream. Return the queue's own loan, if it has one.
        """
        own = None
        for loan in tuple(self.loans):
            if loan.queue is queue:
                own = loan
            elif default is queue or default is loan.queue:
                loan.event.precede(queue.handle)
        return own

    def open_loan(self, queue: StreamHandle, default: StreamHandle | None) -> Loan:
        """Order the loans, and return the queue's, which is new if it had none."""
        return self.order_loans(queue, default) or Loan(queue, EventHandle(self._driver, queue.handle), [])

    def extend_loan(self, trace: Trace, loan: Any, owners: Any, size: Int) -> None:
        """Keep objects of this many bytes until the work that the trace's stream has now is done."""
        event, held = attribute(loan, "event"), attribute(loan, "held")
        handle, record = (
            read_integer(attribute(event, "handle")),
            self._driver.address_of(Command.RECORD_EVENT),
        )
        # Python makes the same call again to deal with a failure, or with a driver that has no events.
        failed = trace.query(record, handle, trace.stream) if record and peek(handle) else True
        trace.when(failed, lambda: trace.call(self._record_quietly, event, trace.stream))
        trace.call(list.append, held, owners)
        trace.call(self.loans.add, loan)
        count = read_integer(trace.call(len, held))
        trace.when(
            (count >= _MAX_HELD) | (count * size >= _MAX_BORROWED), lambda: trace.call(self._trim, loan)
        )

    @staticmethod
    def _record_quietly(event: EventHandle, stream: int) -> None:
        with suppress(DriverError):  # The device has faulted, which this call or the next one reports.
            event.record(stream)

    def _trim(self, loan: Loan) -> None:
        """Let go of a long loan's objects.

        A busy stream never catches up with its event, so they get another.
        """
        with self.exclusive:
            owners = loan.held[:]
            if not loan.event.is_reached():
                self._wait_for(loan.queue, Block(owner=owners))
            del loan.held[: len(owners)]
        if self._waiting:
            self.collect()

    def give_back(self, block: Block) -> None:
        """A finaliser calls this. Our own memory is looked at only when more is wanted."""
        self._guarded.discard(block)
        if block.size or block.users:
            self._dropped.append(block)
        if block.users and not block.size:
            self.unless_busy(self.collect)

    def unless_busy(self, tidy: Callable[[], object]) -> None:
        """Tidy up for a finaliser, which may run under any lock, and so must wait for none."""
        if self.exclusive.lock.acquire(blocking=False):
            try:
                # After a fault or a fork the driver refuses every call, and has nothing left to free.
                with suppress(DriverError), self._driver.current():
                    tidy()
            finally:
                self.exclusive.lock.release()

    def collect(self, *, may_wait: bool = False) -> None:
        """Move each block whose work has ended to the idle ones, and let go of what it kept."""
        unsure = list(self._unsure) if may_wait else []
        if len(unsure) > _MAX_UNSURE or (unsure and sum(block.borrowed for block in unsure) > _MAX_BORROWED):
            self.synchronize()
        with self.exclusive as alone:
            if not alone:
                return
            for loan in tuple(self.loans):
                count = len(loan.held)
                if loan.event.is_reached():
                    self._end_loan(loan, count)
            for queue, waiting in list(self._waiting.items()):
                while waiting and waiting[0][0].is_reached():
                    self._dropped.append(waiting.popleft()[1])
                if not waiting:
                    del self._waiting[queue]
            while self._dropped:
                self._settle(self._dropped.popleft())

    def _end_loan(self, loan: Loan, count: int) -> list[Any]:
        """Take away the first objects of a loan. Another thread may be adding to it."""
        owners, loan.held[:count] = loan.held[:count], []
        self.loans.discard(loan)
        if loan.held:
            self.loans.add(loan)
        return owners

    def _settle(self, block: Block) -> None:
        try:
            if block.exported or not all(queue.may_query(self._driver) for queue in block.users):
                return self._unsure.append(block)
            while block.users:
                queue = block.users.pop()
                if not self._driver.is_done(Command.QUERY_STREAM, queue.handle):
                    return self._wait_for(queue, block)
        except BaseException:
            self._unsure.append(block)
            raise
        self._make_idle(block)

    def _wait_for(self, queue: StreamHandle, block: Block) -> None:
        marker = EventHandle(self._driver, queue.handle)
        self._waiting.setdefault(queue, deque()).append((marker, block))

    def _make_idle(self, block: Block) -> None:
        if block.size:
            bisect.insort(self._idle, Block(block.address, block.size), key=_size)

    def synchronize(self) -> None:
        """Wait for the whole device."""
        with self.exclusive:
            blocks = [self._dropped.popleft() for _ in range(len(self._dropped))] + self._unsure
            blocks += (block for waiting in self._waiting.values() for _, block in waiting)
            blocks += (Block(owner=self._end_loan(loan, len(loan.held))) for loan in tuple(self.loans))
            self._unsure, self._waiting = [], {}
        ended = False
        try:
            self._driver.do(Command.SYNCHRONIZE_DEVICE)
            ended = True
        finally:
            with self.exclusive:
                for block in blocks:
                    self._make_idle(block) if ended else self._unsure.append(block)

    def release(self, *, may_wait: bool = True) -> int:
        """Free all that no array holds, after waiting for any work on it. Return the bytes."""
        with self.exclusive as alone:
            if not alone:
                return 0
            self._spares.clear()
            self._pipelines.clear()
        for _ in range(2):  # what was kept may itself have held memory
            self.collect()
            if may_wait and (self._waiting or self._unsure or self.loans):
                self.synchronize()
        return self.free_idle()

    def free_idle(self, below: float = float("inf")) -> int:
        with self.exclusive as alone:
            count = bisect.bisect_left(self._idle, below, key=_size) if alone else 0
            blocks, self._idle[:count] = self._idle[:count], []
        for block in blocks:
            with suppress(DriverError):  # the call that met a fault has reported it
                self._driver.do(Command.FREE, block.address)
        return sum(map(_size, blocks))


def _serves(block: Block, size: int) -> bool:
    return size <= block.size <= max(2 * size, _SMALL)
