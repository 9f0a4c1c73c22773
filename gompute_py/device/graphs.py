"""`Graph`: work that is checked once, and replayed with one call of the driver."""

from contextlib import suppress
from functools import partial
from typing import Any, Self

from gompute_py.core.errors import DriverError
from gompute_py.device.capture import RECORDER, find_recorder
from gompute_py.device.context import Context
from gompute_py.device.driver import CAPTURE_GATE, NOT_FOUND, NOT_SUPPORTED, RELAXED_CAPTURE, Command
from gompute_py.device.placing import queue_for
from gompute_py.device.streams import ProcessLocal
from gompute_py.device.work import Batch, Work
from gompute_py.plan.cache import PlanCache
from gompute_py.plan.trace import STATUS_BITS, Trace

_CAPTURE_ERRORS = range(900, 911)


class _Executable:
    def __init__(self, context: Context, handle: int) -> None:
        self._driver, self._handle = context.driver, handle
        self._launch = context.driver.direct(Command.LAUNCH_GRAPH, 2)
        context.driver.when_dropped(self, context.driver.do, Command.DESTROY_EXECUTABLE, handle)

    def __call__(self, stream: int) -> None:
        if status := self._launch(self._handle, stream) & STATUS_BITS:
            raise self._driver.error(Command.LAUNCH_GRAPH, status)


def _capture(context: Context, batch: Batch) -> _Executable | None:
    """Return the batch as the driver's own graph, if it can make one.

    No code of the caller's runs meanwhile.
    """
    driver, queue = context.driver, context.new_queue()
    if not queue.handle:
        return None
    with context.pool.exclusive, CAPTURE_GATE.capture() as allowed:
        if not allowed:
            return None
        try:
            driver.do(Command.BEGIN_CAPTURE, queue.handle, RELAXED_CAPTURE)
            try:
                for step in batch.steps:
                    step(queue.handle)
            except BaseException:
                with suppress(DriverError):
                    driver.do(Command.DESTROY_GRAPH, driver.do(Command.END_CAPTURE, queue.handle))
                raise
            graph = driver.do(Command.END_CAPTURE, queue.handle)
            try:
                return _Executable(context, driver.do(Command.INSTANTIATE, graph, 0))
            finally:
                driver.attempt(Command.DESTROY_GRAPH, graph)
        except DriverError as error:
            if error.code not in (NOT_FOUND, NOT_SUPPORTED, *_CAPTURE_ERRORS):
                raise
            return None


class Graph(ProcessLocal):
    """A sequence of launches and copies on one device, captured once and replayed with one driver call.

    Inside `with g.Graph() as graph:`, the calling thread's launches and copies are checked and recorded, but
    do not run. A call that would wait raises `ValueError` there. The graph keeps the recorded arrays alive,
    and fixes the parameters' values. If the driver has no graphs, a replay issues the launches one by one.
    """

    def __init__(self) -> None:
        self._context: Context | None = None
        self._work = Batch()
        self._replay: Batch | None = None
        self._state, self._plans = "new", PlanCache()

    def __enter__(self) -> Self:
        if self._state != "new":
            raise ValueError("a Graph captures once. Make a new one")
        if RECORDER.get():
            raise ValueError("another Graph is capturing. Finish this one first, and replay it in that one")
        self._state, self._token = "capturing", RECORDER.set(self._add)
        return self

    def _add(self, context: Context, batch: Batch) -> None:
        if self._state != "capturing":
            raise ValueError("the Graph that this task began under has ended its capture")
        if self._context not in (None, context):
            assert self._context
            raise ValueError(
                f"this Graph's work is on {self._context.name}, not {context.name}. Use one for each"
            )
        self._context = context
        self._work.extend(batch)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        RECORDER.reset(self._token)
        work, context = self._work, self._context
        self.close()
        if kind is not None:
            return
        if context and work.steps:
            with context.driver.current():
                executable = _capture(context, work)
            # Replays in flight hold this buffer, and through it the executable and the memory that is not
            # ours.
            work.shared.append(context.pool.guard((executable, work.held, work.kept)))
            self._replay = Batch(
                [executable] if executable else work.steps,
                [*dict.fromkeys(work.arrays)],
                [*dict.fromkeys(work.shared)],
                work.held if work.borrowed else [],
                [*{(id(each.value), each.view.address): each for each in work.borrowed}.values()],
                work.written,
            )
        self._work, self._state = work, "ready"

    def replay(self, stream: Any = None) -> None:
        """Queue the captured work on `stream`, or on the default stream, without waiting.

        Replays on different streams must not overlap. Raise `ValueError` if the graph's `with` block has not
        ended, or if the graph is closed.
        """
        if self._plans.replay((), None, {}, stream) is NotImplemented:
            self._plans.record(partial(self._check_replay, stream))

    def _check_replay(self, stream: Any, trace: Trace) -> None:
        steps, replay, context = self._work, self._replay, self._context
        if self._state != "ready":
            raise ValueError(f"this Graph is {self._state}. Replay it after its with block, while it is open")
        if context is None or replay is None:
            return
        trace, recorder = find_recorder(trace)
        queue = queue_for(trace.arguments((), None, {}, stream)[-1], context)
        with context.driver.current():
            work = Work("Graph", context, trace, queue, recorder=recorder)
            work.add_batch(steps if work.is_captured else replay)
            work.submit()

    def close(self) -> None:
        """Release the graph's arrays once any replay has finished. It is safe to call this twice."""
        self._work, self._replay, self._state = Batch(), None, "closed"
        self._plans.clear()

    def __repr__(self) -> str:
        return f"<Graph{f' on {self._context.name}' if self._context else ''}, {self._state}>"
