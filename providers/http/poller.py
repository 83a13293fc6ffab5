"""One task that reads for every streaming response, so that a delta wakes only its readers."""

import contextvars
import select
import socket
from collections.abc import Callable

import trio

from ..shared import Watch

_SLICE = 32
"""Streams read before other tasks get to run.

Their readers then find them still in the processor's cache, and a turn that is starting or being
stopped does not wait behind thousands of reads at each of its steps.
"""


class _Waiter:
    __slots__ = ("context", "error", "read", "task")

    def __init__(self, read: Callable[[], bool]) -> None:
        self.read = read
        self.task = trio.lowlevel.current_task()
        self.context = contextvars.copy_context()
        self.error: Exception | None = None


class Poller:
    """It needs Linux's epoll. Elsewhere each task reads for itself, which costs a task switch."""

    def __init__(self) -> None:
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._waiters: dict[int, _Waiter] = {}

    @trio.lowlevel.enable_ki_protection
    async def until(self, source: socket.socket, read: Callable[[], bool]) -> None:
        """Call `read` whenever `source` may be readable, until it returns true or raises.

        It runs with the caller's context variables, and never after the caller is cancelled.
        """
        if self._epoll is None:
            await trio.lowlevel.wait_readable(source)
            while not read():
                await trio.lowlevel.wait_readable(source)
            return

        def abort(_: object) -> trio.lowlevel.Abort:
            self._remove(fileno)
            return trio.lowlevel.Abort.SUCCEEDED

        fileno = source.fileno()
        self._epoll.register(fileno, select.EPOLLIN)
        waiter = self._waiters[fileno] = _Waiter(read)
        await trio.lowlevel.wait_task_rescheduled(abort)
        if waiter.error:
            try:
                raise waiter.error
            finally:
                waiter.error = None  # Its traceback holds the waiter.

    @trio.lowlevel.enable_ki_protection
    async def run(self, watch: Watch | None = None) -> None:
        if watch and (epoll := self._epoll):
            await watch(epoll.fileno(), lambda: self._read(epoll.poll(0, _SLICE)))
        while self._epoll:
            await trio.lowlevel.wait_readable(self._epoll.fileno())
            ready = self._epoll.poll(0, len(self._waiters) + 1)
            for start in range(0, len(ready), _SLICE):
                if start:
                    await trio.lowlevel.cancel_shielded_checkpoint()
                self._read(ready[start : start + _SLICE])

    def close(self, error: Callable[[], Exception]) -> None:
        """Fail those who still wait. Call it once `run` has been cancelled."""
        for fileno in list(self._waiters):
            self._wake(fileno, error())
        if self._epoll:
            self._epoll.close()
            self._epoll = None

    def _read(self, ready: list[tuple[int, int]]) -> None:
        for fileno, _ in ready:
            # A read may cancel its own task or another's, through a listener.
            if waiter := self._waiters.get(fileno):
                try:
                    if waiter.context.run(waiter.read):
                        self._wake(fileno)
                except Exception as error:
                    self._wake(fileno, error)

    def _wake(self, fileno: int, error: Exception | None = None) -> None:
        if fileno in self._waiters:
            waiter = self._remove(fileno)
            waiter.error = error
            trio.lowlevel.reschedule(waiter.task)

    def _remove(self, fileno: int) -> _Waiter:
        assert self._epoll is not None
        self._epoll.unregister(fileno)
        return self._waiters.pop(fileno)
