"""Keeps the garbage collector's pauses short and rare while a runtime is open.

A turn leaves no cycles, but its objects live for seconds. Python takes their coming of age for
growth of the heap, and walks the whole heap again and again: a second each time, with thousands of
streams. So here a young object is walked once, in a small batch, and the whole heap only when it
has grown by more than the conversations account for, or every few minutes.
"""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from . import heap

_DEFAULTS = ((700, 10, 10), (2000, 10, 10))
_YOUNG = (2000, -1)
"""With -1, each collection takes both young generations."""
_AHEAD = 500 if heap.MEASURABLE else 35
"""How many of those may pass with no look at the heap. 35 is Python's own pace."""
_SPARE_BYTES = 20_000_000


class _Collector:
    """Thresholds that the application has set, before or meanwhile, are left alone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer may close a runtime.
        self._footprints: list[Callable[[], int]] = []
        self._before: tuple[int, ...] | None = None
        self._seen = self._size = self._footprint = 0
        self._room = self._until = 0.0

    @contextmanager
    def paced(self, footprint: Callable[[], int]) -> Iterator[None]:
        """`footprint` gives the bytes that a runtime's conversations take, roughly."""
        with self._lock:
            self._footprints.append(footprint)
            if gc.get_threshold() in _DEFAULTS:
                self._before = gc.get_threshold()
                gc.set_threshold(*_YOUNG, gc.get_count()[2] + _AHEAD)
                self._start_over(heap.size(), in_vain=False)
        try:
            yield
        finally:
            with self._lock:
                self._footprints = [each for each in self._footprints if each is not footprint]
                if not self._footprints:
                    self._give_back()

    async def watch(self) -> None:
        while True:
            await trio.sleep(1)
            with self._lock:
                if gc.get_threshold()[:2] != _YOUNG:
                    self._give_back()
                elif heap.MEASURABLE and gc.isenabled() and gc.get_count()[2] != self._seen:
                    self._look()

    def forked(self) -> None:
        """No runtime survives a fork, so nobody would watch in the child."""
        self._lock, self._footprints = threading.RLock(), []
        self._give_back()

    def _look(self) -> None:
        """Make a full collection, or put it off."""
        size, accounted = heap.size(), max(0, self._footprints_now() - self._footprint)
        if size - self._size - accounted > self._room or time.monotonic() > self._until:
            found, left = gc.collect(), heap.size()
            self._start_over(left, in_vain=found < 1000 and size - left < _SPARE_BYTES / 4)
        self._seen = gc.get_count()[2]
        gc.set_threshold(*_YOUNG, self._seen + _AHEAD)

    def _start_over(self, size: int, *, in_vain: bool) -> None:
        """Say when the next full collection is due: much later, if the last one was in vain."""
        self._size, self._footprint = size, self._footprints_now()
        self._room = _SPARE_BYTES + (size if in_vain else size / 4)
        self._until = time.monotonic() + (900 if in_vain else 180)

    def _footprints_now(self) -> int:
        return sum(footprint() for footprint in self._footprints)

    def _give_back(self) -> None:
        """An application may have set only the first, as `gc.set_threshold(50_000)` does."""
        first, second, _ = gc.get_threshold()
        if self._before and second < 0:
            gc.set_threshold(self._before[0] if first == _YOUNG[0] else first, *self._before[1:])


collector = _Collector()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=collector.forked)
