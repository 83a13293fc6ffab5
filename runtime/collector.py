"""Keeps the garbage collector's pauses short and rare while a runtime is open.

A turn leaves no cycles, but its objects live for seconds. Python takes their coming of age for
growth of the heap, and walks the whole heap again and again: a second each time, with thousands of
streams. So here a young object is walked once, in a small batch, and the whole heap only when it
has really grown, or every few minutes.
"""

import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULTS = ((700, 10, 10), (2000, 10, 10))
_YOUNG = (2000, -1)
"""With -1, each collection takes both young generations."""
_AHEAD = 1000
"""How many of those may pass before `pace` is called again, or else a full one comes."""
_SOON = 100
_SECONDS = 180
_SPARE_BLOCKS = 2_000_000
"""What the heap may grow by, beyond doubling: about 150 MB."""


class _Collector:
    """Thresholds that the application has set, before or meanwhile, are left alone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runtimes = 0
        self._before: tuple[int, ...] | None = None
        self._seen = (0, 0)
        self._until = self._most_blocks = 0.0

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
                if not self._runtimes and self._before and gc.get_threshold()[:2] == _YOUNG:
                    gc.set_threshold(*self._before)

    def pace(self) -> None:
        """Put off the next full collection, or let it come. Call this every few seconds."""
        with self._lock:
            seen, self._seen = self._seen, _collections()
            if seen == self._seen or gc.get_threshold()[:2] != _YOUNG:
                return
            full, young = self._seen
            if full != seen[0]:
                self._start_over()
            due = time.monotonic() > self._until or sys.getallocatedblocks() > self._most_blocks
            gc.set_threshold(*_YOUNG, max(young, _SOON) if due else young + _AHEAD)

    def _start_over(self) -> None:
        self._until = time.monotonic() + _SECONDS
        self._most_blocks = 2 * sys.getallocatedblocks() + _SPARE_BLOCKS


def _collections() -> tuple[int, int]:
    """How many full collections there have been, and how many young ones since the last."""
    return gc.get_stats()[2]["collections"], gc.get_count()[2]


collector = _Collector()
