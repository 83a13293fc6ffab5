"""Frees an unnamed conversation in the in-process store once nobody holds a handle on it."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import trio

Forget: TypeAlias = Callable[[], bool]
"""Called just before a conversation is deleted. `False` means that it has a handle again."""


class Lease:
    """Held by each handle on the conversation, and by each of its turns until it ends."""

    def hold(self) -> None:
        """Does nothing. Whoever keeps this method keeps the lease."""


class Leases:
    def __init__(self, free: Callable[[str, Forget], None] | None) -> None:
        """`free` is `None` for a lasting store, where an id can be found again."""
        self._free = free
        self._token = trio.lowlevel.current_trio_token()
        self._latest: dict[str, weakref.ref[Lease]] = {}
        """Of each unnamed conversation that is not deleted. Its tasks may outlast the lease."""

    def begin(self, conversation_id: str) -> Lease | None:
        if self._free is None:
            return None
        lease = Lease()
        self._latest[conversation_id] = weakref.ref(lease)
        weakref.finalize(lease, self._end, self._free, conversation_id).atexit = False
        return lease

    def join(self, conversation_id: str) -> Lease | None:
        latest = self._latest.get(conversation_id)
        return None if latest is None else latest() or self.begin(conversation_id)

    def _end(self, free: Callable[[str, Forget], None], conversation_id: str) -> None:
        # The collector may call this on any thread, and in the middle of anything.
        with suppress(trio.RunFinishedError):
            forget = partial(self._forget, conversation_id)
            self._token.run_sync_soon(free, conversation_id, forget)

    def _forget(self, conversation_id: str) -> bool:
        latest = self._latest.get(conversation_id)
        if latest is None or latest() is not None:
            return False
        del self._latest[conversation_id]
        return True
