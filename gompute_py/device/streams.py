"""`Stream` and `Event`."""

from typing import Any, NoReturn, Self

from gompute_py.core.targets import Backend
from gompute_py.device.capture import RECORDER, refuse_in_capture
from gompute_py.device.context import name_of
from gompute_py.device.driver import Command, EventHandle
from gompute_py.device.placing import StreamBase, context_for, queue_for


class ProcessLocal:
    """The base of objects that stand for something of a driver's, and so cannot be pickled."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or leave its process. Make another")


class Stream(StreamBase, ProcessLocal):
    """A queue of work on one device. Its work runs in order, and may overlap that of other streams.

    A stream is a context manager. On the CPU, all work runs as soon as it is queued. `backend` and `device`
    are as for `g.Kernel`.

    Args:
        handle: An existing stream to wrap instead of making a new one. It may be anything that
            `kernel.launch` takes as its `stream`.
    """

    def __init__(self, backend: Backend | str, device: int = 0, *, handle: Any = None) -> None:
        self._context = context = context_for(backend, device)
        self._owner = handle
        with context.driver.current():
            self._queue = context.new_queue() if handle is None else queue_for(handle, context)

    @property
    def handle(self) -> int:
        """This is the driver's handle as an integer, for other libraries. It is valid until `close`."""
        queue = queue_for(self, self._context)
        queue.lent = bool(queue.handle)
        return int(queue.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def synchronize(self) -> None:
        """Wait for the stream's work. Raise the error of any launch on it that faulted."""
        refuse_in_capture("synchronize waits")
        context, queue = self._context, queue_for(self, self._context)
        with context.driver.current():
            context.wait(queue)
            with context.pool.exclusive:
                flags = list(context.error_flags)
            for flag in flags:
                # A launch may have named this stream by its handle alone.
                if any(user.handle == queue.handle for user in list(flag.buffer.users)):
                    flag.check()

    def done(self) -> bool:
        """Return whether all of the stream's work has finished, without waiting."""
        with self._context.driver.current():
            return self._context.driver.is_done(Command.QUERY_STREAM, queue_for(self, self._context).handle)

    def record(self) -> "Event":
        """Return a new `Event` that marks the end of the work queued so far."""
        return Event(*self._context.place).record(self)

    def wait(self, other: "Event | Stream") -> None:
        """Make the stream's later work wait for an `Event`, or for the work queued so far on a `Stream`."""
        if not isinstance(other, Event | Stream):
            raise TypeError(f"a stream waits for a g.Event or a g.Stream, not {other!r}")
        if isinstance(other, Event):
            refuse_in_capture("an event marks one moment")
        if RECORDER.get():
            return  # a graph runs its work in the order that it was given
        event = other.record() if isinstance(other, Stream) else other
        if (point := _handle_of(event)).driver.backend != self._context.place[0]:
            return event.synchronize()
        with self._context.driver.current():
            point.precede(queue_for(self, self._context).handle)

    def close(self) -> None:
        """Release the stream. Work that is already queued still runs. It is safe to call this twice."""
        self._queue = self._owner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Stream on {self._context.name}{', closed' * (self._queue is None)}>"


class Event(ProcessLocal):
    """A point in a stream's work, which you can wait for or time.

    `backend` and `device` are as for `g.Kernel`. Until `record` is called, the other methods raise
    `ValueError`.
    """

    def __init__(self, backend: Backend | str, device: int = 0) -> None:
        self._context = context_for(backend, device)
        self._handle: EventHandle | None = None

    def record(self, stream: Any = None) -> Self:
        """Move the event to the end of the work queued so far on `stream`, and return the event.

        With no `stream`, the event is recorded on the default stream.
        """
        refuse_in_capture("an event marks one moment")
        queue = queue_for(stream, self._context)
        with self._context.driver.current():
            self._handle = EventHandle(self._context.driver, queue.handle, timed=True)
        return self

    def _recorded(self) -> EventHandle:
        if self._handle is None:
            raise ValueError("this Event has not been recorded. Call its record(stream) first")
        return self._handle

    def synchronize(self) -> None:
        """Wait until the work before the event has finished."""
        refuse_in_capture("synchronize waits")
        with self._context.driver.current():
            self._recorded().wait()

    def done(self) -> bool:
        """Return whether the work before the event has finished, without waiting."""
        with self._context.driver.current():
            return self._recorded().is_reached()

    def seconds_since(self, start: "Event") -> float:
        """Wait for both events, and return the seconds from `start` to this one by the device's clock.

        Raise `ValueError` if the events are on different devices.
        """
        if not isinstance(start, Event):
            raise TypeError(f"start must be a g.Event, not {start!r}")
        end, first = self._recorded(), _handle_of(start)
        if (place := (first.driver.backend, first.driver.index)) != self._context.place:
            raise ValueError(
                f"the events are on different devices: {name_of(place)} and {self._context.name}"
            )
        with self._context.driver.current():
            return end.seconds_since(first)

    def __repr__(self) -> str:
        return f"<Event on {self._context.name}{', not recorded' * (self._handle is None)}>"


def _handle_of(event: Event) -> EventHandle:
    return event._recorded()  # noqa: SLF001 (a stream and an event are two halves of one interface)
