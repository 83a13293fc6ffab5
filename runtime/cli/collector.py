"""The garbage collector's settings, for a command that owns its process.

A full collection stops every stream, for longer the more there are. Python makes one when the old
objects have grown by a quarter, but counts those that came of age and not those that were freed.
A turn's objects live for seconds, so under a steady load it makes one after another, for nothing.
"""

import gc
import sys
from collections.abc import Mapping

_SMALL = 200_000
"""Blocks of memory beyond the imports. Up to here a full collection is brief."""
_SELDOM = 10_000
"""Collections of the middle generation, after which a full one is due whatever the heap's size."""


class Collector:
    """Make it before the user's module is loaded: a change to the third threshold stands."""

    def __init__(self) -> None:
        self._usual = self._threshold = gc.get_threshold()[2]
        self._imported = self._kept = 0

    def tune(self) -> None:
        """Call it after all imports, which stay, and need never be walked."""
        gc.freeze()
        self._imported = self._kept = sys.getallocatedblocks()
        gc.callbacks.append(self._pace)

    def _pace(self, phase: str, info: Mapping[str, int]) -> None:
        """Put off the full collection of a large heap until that has doubled."""
        young, middle, old = gc.get_threshold()
        if phase != "stop" or info["generation"] == 0 or old != self._threshold:
            return
        blocks = sys.getallocatedblocks()
        self._kept = blocks if info["generation"] == 2 else min(blocks, self._kept)
        waits = self._imported + _SMALL < blocks < 2 * self._kept
        self._threshold = _SELDOM if waits else self._usual
        gc.set_threshold(young, middle, self._threshold)
