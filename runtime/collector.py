"""Keeps the garbage collector's pauses short and rare while a runtime is open.

A turn leaves no cycles, but its objects live for seconds. Python takes their coming of age for
growth of the heap, and walks the whole heap again and again: a second each time, with thousands of
streams. So here a young object is walked once, in a small batch, and the whole heap only when it
has really grown, or every few minutes.
"""

import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .heap import heap_bytes

_DEFAULTS = ((700, 10, 10), (2000, 10, 10))
_YOUNG = (2000, -1)
"""With -1, each collection takes both young generations."""
_AHEAD = 1000
"""How many of those may pass before `pace` is called again, or else a full one comes."""
_SOON = 100
_SECONDS = 180
_SPARE_BYTES = 150_000_000
"""What the heap may grow by, beyond doubling."""


class _Collector:
    """Thresholds that the application has set, before or meanwhile, are left alone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runtimes = 0
        self._before: tuple[int, ...] | None = None
        self._seen = (0, 0)
        self._until = self._most_bytes = 0.0

    @contextmanager
    def paced(self) -> Iterator[None]:
        with self._lock:
            self._runtimes += 1
            if gc.get_threshold() in _DEFAULTS:
                self._before = gc.get_threshold()
                self._seen = _collections()
                self._start_over()
                gc.set_threshold(*_YOUNG, gc.get_count()[2] + _AHEAD)
        try:
            yield
        finally:
            with self._lock:
                self._runtimes -= 1
                if not self._runtimes:
                    self._give_back()

    def pace(self) -> None:
        """Put off the next full collection, or let it come. Call this every few seconds."""
        with self._lock:
            if gc.get_threshold()[:2] != _YOUNG:
                self._give_back()
                return
            seen, self._seen = self._seen, _collections()
            if seen == self._seen:
                return
            full, young = self._seen
            if full != seen[0]:
                self._start_over()
            due = time.monotonic() > self._until or heap_bytes() >= self._most_bytes
            gc.set_threshold(*_YOUNG, max(young, _SOON) if due else young + _AHEAD)

    def forked(self) -> None:
        """No runtime survives a fork, so nobody would call `pace` in the child."""
        self._lock, self._runtimes = threading.Lock(), 0
        self._give_back()

    def _start_over(self) -> None:
        self._until = time.monotonic() + _SECONDS
        self._most_bytes = 2 * heap_bytes() + _SPARE_BYTES

    def _give_back(self) -> None:
        """An application may have set only the first, as `gc.set_threshold(50_000)` does."""
        first, second, _ = gc.get_threshold()
        if self._before and second < 0:
            gc.set_threshold(self._before[0] if first == _YOUNG[0] else first, *self._before[1:])


def _collections() -> tuple[int, int]:
    """How many full collections there have been, and how many young ones since the last."""
    return gc.get_stats()[2]["collections"], gc.get_count()[2]


collector = _Collector()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=collector.forked)
