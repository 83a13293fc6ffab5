"""An actor's mailbox: work for its own task to do, one piece at a time, in order."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio
from attrs import frozen

from .portal import TRIO, Wakers, wake

T = TypeVar("T")


@frozen
class Mail:
    handle: Callable[[], Awaitable[object]]
    fail: Callable[[Exception], object] = lambda error: None
    """Called if `handle` raises, or will never be called."""


class Mailbox:
    __slots__ = ("_closed", "_mail", "_owner", "_resting", "nudged")

    def __init__(self) -> None:
        self._mail: list[Mail] = []
        self._owner: Wakers = []
        self._closed: Callable[[], Exception] | None = None
        self._resting = False
        self.nudged = False
        """Something happened outside the actor's task that may let the line move."""

    @property
    def busy(self) -> bool:
        """Whether the actor has anything to handle, or is handling something."""
        return not self._resting

    @trio.lowlevel.enable_ki_protection
    def post(self, mail: Mail) -> None:
        if self._closed:
            mail.fail(self._closed())
        else:
            self._mail.append(mail)
            self._wake()

    async def call(self, handler: Callable[..., Awaitable[T]], *args: object) -> T:
        """Have the actor run `handler(*args)`. It does so even if the caller is cancelled."""
        done = trio.Event()
        result: Any = None
        failure: Exception | None = None

        async def handle() -> None:
            nonlocal result
            result = await handler(*args)
            done.set()

        def fail(error: Exception) -> None:
            nonlocal failure
            failure = error
            done.set()

        self.post(Mail(handle, fail))
        await done.wait()
        if failure:
            raise failure
        return result  # type: ignore[no-any-return]

    def nudge(self) -> None:
        self.nudged = True
        self._wake()

    def _wake(self) -> None:
        self._resting = False
        wake(self._owner)

    def rest(self) -> None:
        self._resting = True

    def take(self) -> Mail | None:
        return self._mail.pop(0) if self._mail else None

    async def wait(self, seconds: float, on_timeout: Callable[[], None]) -> None:
        """Sleep until there is mail or a nudge."""
        if self.busy:
            return
        await TRIO.wait(self._owner, seconds)
        if not self.busy:
            on_timeout()

    def close(self, error: Callable[[], Exception]) -> None:
        self._closed = error
        while mail := self.take():
            mail.fail(error())
