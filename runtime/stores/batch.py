"""Blocking database calls, made off the event loop and many at a time.

Nothing here reads trio's clock: a database keeps real time, also under a test's mock clock.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

import outcome
import trio

from greenroom.providers.errors import StoreError
from greenroom.providers.log import log

Q = TypeVar("Q")
A = TypeVar("A")
Prepare: TypeAlias = Callable[[Any], tuple[object, int]]
"""Gives a question in the form that is answered, and its size in bytes. May raise `StoreError`."""

_MOST_JOBS = 500
_MOST_BYTES = 4_000_000


class Outage(StoreError):
    """The database did not answer. Any other call would have failed too."""


class Worker:
    """A thread that makes one call after another.

    Unlike trio's own, it ends when told to. Unlike an executor's, it outlasts the main thread.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._token = trio.lowlevel.current_trio_token()
        self._thread = threading.Thread(target=self._work, name="greenroom-store", daemon=True)
        self._closed = False

    async def call(self, function: Callable[..., A], *args: object) -> A:
        """Not cancellable: the function bounds its own time."""
        if self._closed:
            raise StoreError("The store is closed: use the runtime inside its `with` block.")
        if not self._thread.is_alive():
            self._thread.start()
        wake = partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())
        self._calls.put(lambda: self._token.run_sync_soon(wake, outcome.capture(function, *args)))
        result: A = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        return result

    def close(self) -> None:
        self._closed = True
        if self._thread.is_alive():
            self._calls.put(None)
            self._thread.join()

    def _work(self) -> None:
        while call := self._calls.get():
            call()
            del call  # It may hold a long message.


class _Job:
    """A question, and the task that sleeps until it is answered."""

    __slots__ = ("_task", "question")

    def __init__(self, question: object) -> None:
        self.question = question
        self._task: trio.lowlevel.Task | None = trio.lowlevel.current_task()

    def end(self, result: outcome.Outcome[Any]) -> None:
        if self._task:
            trio.lowlevel.reschedule(self._task, result)
            self._task = None

    def abandon(self, _: object) -> trio.lowlevel.Abort:
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED


def as_it_is(question: object) -> tuple[object, int]:
    return question, 0


class Batcher(Generic[Q, A]):
    """Answers together all that was asked while the last batch was under way.

    So a lone caller waits for nobody, and the busier the process, the less each call costs.
    """

    def __init__(
        self, answer: Callable[[list[Any]], Awaitable[Sequence[A]]], prepare: Prepare
    ) -> None:
        self._answer, self._prepare = answer, prepare
        self._waiting: deque[_Job] = deque()
        self._idle: trio.Event | None = None

    @trio.lowlevel.enable_ki_protection
    async def ask(self, question: Q) -> A:
        job = _Job(question)
        self._waiting.append(job)
        if self._idle is None:
            self._idle = trio.Event()
            # Outside every nursery, since a runtime that is being cancelled still has to write.
            trio.lowlevel.spawn_system_task(self._drain, self._idle)
        answer: A = await trio.lowlevel.wait_task_rescheduled(job.abandon)
        return answer

    async def idle(self) -> None:
        if self._idle is not None:
            await self._idle.wait()

    async def _drain(self, idle: trio.Event) -> None:
        while jobs := self._take():
            try:
                await self._run(jobs)
            except Outage as outage:
                # Otherwise each batch in the queue would add a timeout to the wait of the next.
                _fail([*jobs, *self._waiting], str(outage))
                self._waiting.clear()
        self._idle = None
        idle.set()

    def _take(self) -> list[_Job]:
        """The next batch. Prepared in a row, its questions find the processor's caches warm."""
        jobs: list[_Job] = []
        total = 0
        while self._waiting and len(jobs) < _MOST_JOBS and total < _MOST_BYTES:
            job = self._waiting.popleft()
            try:
                job.question, size = self._prepare(job.question)
            except StoreError as error:
                _fail([job], str(error))
            else:
                jobs.append(job)
                total += size
        return jobs

    async def _run(self, jobs: list[_Job]) -> None:
        try:
            answers = await self._answer([job.question for job in jobs])
        except Outage:
            raise
        except StoreError as error:
            if len(jobs) == 1:
                _fail(jobs, str(error))
            else:  # Halving finds the job at fault, and spares the others.
                await self._run(jobs[: len(jobs) // 2])
                await self._run(jobs[len(jobs) // 2 :])
        except Exception as error:
            log.error("store call crashed", error)
            _fail(jobs, f"The store failed with a {type(error).__name__}: see the log.")
        else:
            for job, answer in zip(jobs, answers, strict=True):
                job.end(outcome.Value(answer))


def _fail(jobs: Sequence[_Job], failure: str) -> None:
    for job in jobs:
        job.end(outcome.Error(StoreError(failure)))
