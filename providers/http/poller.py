"""Reads for every streaming response, so that a delta wakes only its readers, and at their pace.

Most of what a delta costs is the waking, the system call and the layers that it passes. A reader
that can wait gets many deltas for that price, while the kernel holds them.
"""

import select
import socket
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

import trio

from ..shared import Watch

_SLOW, BRISK = 1.0, 0.1
_PACES = (_SLOW, BRISK, 0.04, 0.0)
"""Seconds that a stream's text may wait, from a bot's pace to that of whoever wants each delta."""
_LOOK = 0.05
"""Seconds between looks at which slow streams are still talking."""
_LOOKS = 10
"""A slow stream that keeps talking is read once in so many looks."""
_SLICE = 32
"""Streams read before other tasks get to run.

Their readers then find them still in the processor's cache, and a turn that is starting or being
stopped does not wait behind thousands of reads at each of its steps.
"""


class Reader(Protocol):
    def read(self) -> float | None:
        """Take what has come. Returns the seconds that more may wait, or `None` if done."""


class _Waiter:
    __slots__ = ("error", "fileno", "pace", "poller", "reader", "task")

    def __init__(self, poller: "Poller", fileno: int, reader: Reader, pace: float) -> None:
        self.poller, self.fileno, self.reader, self.pace = poller, fileno, reader, pace
        self.task = trio.lowlevel.current_task()
        self.error: Exception | None = None

    def __call__(self, raise_cancel: object) -> trio.lowlevel.Abort:
        """Its task is cancelled."""
        self.poller._remove(self)
        return trio.lowlevel.Abort.SUCCEEDED


class Poller:
    """It needs Linux's epoll. Elsewhere each task reads for itself, which costs a task switch."""

    def __init__(self) -> None:
        self._watchers = {pace: select.epoll() for pace in _PACES if hasattr(select, "epoll")}
        self._waiters: dict[int, _Waiter] = {}

    @trio.lowlevel.enable_ki_protection
    async def until(self, source: socket.socket, reader: Reader, pace: float = 0) -> None:
        """Have `reader` read whenever `source` may be readable, until it is done or raises.

        It runs with the caller's context variables, and never after the caller is cancelled.
        The first read may wait `pace` seconds.
        """
        if not self._watchers:
            await trio.lowlevel.wait_readable(source)
            while (seconds := reader.read()) is not None:
                await trio.sleep(min(seconds, BRISK))
                await trio.lowlevel.wait_readable(source)
            return
        waiter = _Waiter(self, source.fileno(), reader, _pace_within(pace))
        self._watch(waiter.fileno, waiter.pace)
        self._waiters[waiter.fileno] = waiter
        await trio.lowlevel.wait_task_rescheduled(waiter)
        if waiter.error:
            try:
                raise waiter.error
            finally:
                waiter.error = None  # Its traceback holds the waiter.

    @trio.lowlevel.enable_ki_protection
    async def run(self, watch: Watch | None = None) -> None:
        def read_some() -> None:
            self._read([fileno for fileno, _ in self._watchers[0].poll(0, _SLICE)])

        async with trio.open_nursery() as nursery:
            for pace, watcher in self._watchers.items():
                if watch and not pace:
                    nursery.start_soon(watch, watcher.fileno(), read_some)
                elif pace == _SLOW:
                    nursery.start_soon(self._keep_looking, watcher)
                else:
                    nursery.start_soon(self._keep_reading, watcher, pace)

    @trio.lowlevel.enable_ki_protection
    async def _keep_reading(self, watcher: "select.epoll", pace: float) -> None:
        """Streams of one pace are read together, so their turns also share the store's writes."""
        while True:
            await trio.lowlevel.wait_readable(watcher.fileno())
            began = trio.current_time()
            await self._read_in_slices([fileno for fileno, _ in self._poll(watcher)])
            if pace:
                await trio.sleep_until(began + pace)

    @trio.lowlevel.enable_ki_protection
    async def _keep_looking(self, watcher: "select.epoll") -> None:
        """Read a slow stream after many looks, or once it goes quiet, as each does at its end.

        So the end of a reply waits for two looks at most. A look costs far less than a read.
        """
        unread: dict[int, int] = {}  # For how many looks each has been.
        while True:
            if not unread:
                await trio.lowlevel.wait_readable(watcher.fileno())
            began = trio.current_time()
            talking = {fileno: unread.pop(fileno, 0) + 1 for fileno, _ in self._poll(watcher)}
            quiet = list(unread)
            unread = {fileno: looks for fileno, looks in talking.items() if looks < _LOOKS}
            await self._read_in_slices([*quiet, *talking.keys() - unread.keys()])
            await trio.sleep_until(began + _LOOK)

    def _poll(self, watcher: "select.epoll") -> list[tuple[int, int]]:
        return watcher.poll(0, len(self._waiters) + 1)

    async def _read_in_slices(self, ready: list[int]) -> None:
        for start in range(0, len(ready), _SLICE):
            if start:
                await trio.lowlevel.cancel_shielded_checkpoint()
            self._read(ready[start : start + _SLICE])

    def close(self, error: Callable[[], Exception]) -> None:
        """Fail those who still wait. Call it once `run` has been cancelled."""
        for waiter in list(self._waiters.values()):
            self._wake(waiter, error())
        while self._watchers:
            self._watchers.popitem()[1].close()

    def _read(self, ready: list[int]) -> None:
        for fileno in ready:
            # A read may cancel its own task or another's, through a listener.
            if waiter := self._waiters.get(fileno):
                try:
                    seconds = waiter.task.context.run(waiter.reader.read)
                    if seconds is None:
                        self._wake(waiter)
                    elif (seconds or waiter.pace) and fileno in self._waiters:
                        self._keep_to(_pace_within(seconds), waiter)
                except Exception as error:
                    self._wake(waiter, error)

    def _watch(self, fileno: int, pace: float) -> None:
        # Of a slow stream it is news that counts, and not whether something is still unread.
        news_only = select.EPOLLET if pace == _SLOW else 0
        self._watchers[pace].register(fileno, select.EPOLLIN | news_only)

    def _keep_to(self, pace: float, waiter: _Waiter) -> None:
        if pace != waiter.pace:
            self._watch(waiter.fileno, pace)  # First, since the kernel may refuse.
            self._watchers[waiter.pace].unregister(waiter.fileno)
            waiter.pace = pace
        elif pace == _SLOW:  # What the read left, such as a hang-up, must be news again.
            self._watchers[pace].modify(waiter.fileno, select.EPOLLIN | select.EPOLLET)

    def _wake(self, waiter: _Waiter, error: Exception | None = None) -> None:
        if waiter.fileno in self._waiters:
            self._remove(waiter)
            waiter.error = error
            trio.lowlevel.reschedule(waiter.task)

    def _remove(self, waiter: _Waiter) -> None:
        del self._waiters[waiter.fileno]
        self._watchers[waiter.pace].unregister(waiter.fileno)


@lru_cache(64)
def _pace_within(seconds: float) -> float:
    return next(pace for pace in _PACES if pace <= seconds)
