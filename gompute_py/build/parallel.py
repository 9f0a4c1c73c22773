"""Shares a build's compiles between this process and its workers.

LLVM runs under one lock, so only other processes can help. This process compiles from the start and never
waits for a worker to come up, and a worker is started only once the work that is left would repay that.
"""

import operator
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple, SupportsIndex

from gompute_py.artifacts.artifact import Artifact, stored_artifact
from gompute_py.artifacts.builds import Builds
from gompute_py.artifacts.interpreter import has_interpreter
from gompute_py.build.progress import Progress
from gompute_py.build.transport import dump_program
from gompute_py.build.worker import Worker, WorkerDied
from gompute_py.core.declaration import Signature
from gompute_py.core.errors import BrokenBuildError
from gompute_py.core.targets import Backend, Target, backend_module
from gompute_py.ir.program import Program

_SECONDS_PER_WORKER = 1.5  # of work left. It is two or three times what a worker takes to start.
_POLL_SECONDS = 0.05


class Task(NamedTuple):
    """One kernel to compile, at one signature and for one target."""

    name: str
    builds: Builds
    signature: Signature
    target: Target

    def __str__(self) -> str:
        return f"{self.name} for {self.target.arch}"


def count_jobs(jobs: object) -> int:
    """Check a number of processes that a user gave. None means as many as the CPU backend has threads."""
    if jobs is None:
        return int(backend_module(Backend.CPU, "resources").thread_count())
    if isinstance(jobs, bool) or not isinstance(jobs, SupportsIndex):
        raise TypeError(f"jobs must be a whole number of processes, not {jobs!r}")
    if (count := operator.index(jobs)) < 1:
        raise ValueError(f"jobs must be at least 1, not {count}. Leave it out to use every core")
    return count


def compile_tasks(
    tasks: Sequence[Task], jobs: int, progress: Progress
) -> dict[tuple[Program, Target], Artifact]:
    """Compile every task, in at most `jobs` processes, of which this one is the first."""
    pool = _Pool(tasks)
    try:
        if (workers := min(jobs, len(tasks)) - 1) > 0 and has_interpreter():
            pool.offer_workers(workers)
        return pool.run(progress)
    finally:
        pool.stop()


class _Pool:
    """The state of one `compile_tasks`. Each worker has a thread that feeds it.

    The threads share only containers whose operations are atomic, since Ctrl-C could leave a lock held.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._programs = {task: task.builds.program(task.signature) for task in tasks}
        self._backends = list(dict.fromkeys(task.target.backend for task in tasks))
        self._dumps: dict[Program, bytes] = {}
        self._waiting = deque(tasks)
        # A worker's answer is code, or None to hand the task back, or what has stopped its thread.
        self._answers: SimpleQueue[tuple[Task, bytes | Exception | None]] = SimpleQueue()
        self._done: dict[Task, Artifact] = {}
        self._threads: list[threading.Thread] = []
        self._workers: list[Worker] = []
        self._stopped = threading.Event()
        self._began, self._begun_here = time.monotonic(), 0

    def offer_workers(self, count: int) -> None:
        # This comes first, because compiling a program fills in its cached properties.
        self._dumps = {program: dump_program(program) for program in set(self._programs.values())}
        self._began = time.monotonic()
        with suppress(RuntimeError):  # the process may start no more threads
            for number in range(1, count + 1):
                thread = threading.Thread(target=self._run_worker, args=[number], daemon=True)
                thread.start()
                self._threads.append(thread)

    def run(self, progress: Progress) -> dict[tuple[Program, Target], Artifact]:
        """Compile tasks here, and collect the workers' answers between them."""
        while len(self._done) < len(self._programs):
            count = f"[{len(self._done)}/{len(self._programs)}]"
            if self._answers.empty() and (task := self._take()):
                answer = None
            else:
                progress.show(f"{count} compiling")
                try:  # On Windows, Ctrl-C cannot end a wait that has no limit.
                    task, answer = self._answers.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
            if isinstance(answer, Exception):
                raise answer
            if answer is None:
                progress.show(f"{count} compiling {task}")
                self._begun_here += 1
                self._done[task] = task.builds.compiled(task.signature, task.target)
            else:
                self._done[task] = stored_artifact(task.target.arch, answer, self._programs[task].entries)
        return {(self._programs[task], task.target): artifact for task, artifact in self._done.items()}

    def stop(self) -> None:
        self._stopped.set()
        for worker in list(self._workers):
            worker.kill()
        for thread in self._threads:
            thread.join()

    def _take(self) -> Task | None:
        with suppress(IndexError):
            return self._waiting.popleft()
        return None

    def _seconds_left(self) -> float:
        """Estimate how long one process would take over the waiting tasks, at this one's pace so far."""
        return (time.monotonic() - self._began) / max(self._begun_here, 1) * len(self._waiting)

    def _run_worker(self, number: int) -> None:
        """Start a worker if it comes to be worth it. If it cannot start, the others do its share."""
        while self._seconds_left() < number * _SECONDS_PER_WORKER:
            if self._stopped.wait(_POLL_SECONDS):
                return
        with suppress(OSError), closing(Worker()) as worker:
            self._workers.append(worker)  # before the test below, so that `stop` cannot miss it
            if not self._stopped.is_set() and worker.prepare(self._backends):
                self._feed(worker)

    def _feed(self, worker: Worker) -> None:
        while task := self._take():
            try:
                self._answers.put((task, worker.compile(self._dumps[self._programs[task]], task.target)))
            except Exception as error:  # `run` would otherwise wait for this task forever
                self._answers.put((task, _explain_failure(task, error)))
                return


def _explain_failure(task: Task, error: Exception) -> Exception:
    if not isinstance(error, WorkerDied):
        return error
    return BrokenBuildError(
        f"a worker process died as it compiled {task} ({error}). If the machine is short of memory, "
        "build with fewer processes, as in --jobs 1"
    )
