"""Putting the application's threads to sleep, and waking them at little cost."""

import math
import threading
import time
from collections import deque

import trio

from greenroom.actors.portal import Wakers

_SLOW = 0.002
"""A thread that took this many seconds to wake has had to wait for the GIL, as the next would."""


class Alarms(trio.abc.Instrument):
    """Wakes sleeping threads one after another, once the runtime's tasks have had their turn.

    A thread that is woken while another has work to do runs only to find the GIL taken, and each
    such exchange costs more than a delta does. So the runtime wakes one, and that one the next.
    """

    def __init__(self) -> None:
        self.due: deque[Sleeper] = deque()

    def ring(self, *, for_all: bool = False) -> None:
        """Wake threads until one is found that will ring in its turn. Any thread may call it."""
        while self.due:
            try:
                sleeper = self.due.popleft()
            except IndexError:  # Another thread was ringing too.
                return
            if sleeper.wake() and not for_all:
                return

    def before_io_wait(self, timeout: float) -> None:
        self.ring()

    def after_run(self) -> None:
        self.ring(for_all=True)


class Sleeper:
    """A thread, as one of `wakers`. It may be woken before it has gone to sleep."""

    __slots__ = ("_alarms", "_lock", "_will_ring", "_woken_at", "wakers")

    def __init__(self, wakers: Wakers, alarms: Alarms) -> None:
        self.wakers, self._alarms = wakers, alarms
        self._will_ring, self._woken_at = False, math.inf
        self._lock = threading.Lock()  # A `threading.Event` would cost more.
        self._lock.acquire()
        wakers.append(self)

    def __call__(self) -> None:
        self._alarms.due.append(self)

    def wake(self) -> bool:
        """True if the thread can be counted on to ring."""
        self._woken_at = time.monotonic()
        self._lock.release()
        return self._will_ring

    def sleep(self, seconds: float) -> bool:
        """False if the time ran out first."""
        try:
            # Signal handlers run in the main thread's sleep, and may wait for the other threads.
            self._will_ring = threading.get_ident() != threading.main_thread().ident
            return self._lock.acquire(True, -1 if seconds == math.inf else seconds)
        finally:
            self._will_ring = False
            self._alarms.ring(for_all=time.monotonic() - self._woken_at > _SLOW)
