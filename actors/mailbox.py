"""An actor's mailbox: commands for its own task to handle, one at a time, in order."""

from collections import deque
from collections.abc import Callable
from typing import Any

import trio
from attrs import define

from .commands import Advance, Command
from .job import Job
from .portal import TRIO, Wakers, wake


@define(eq=False)
class Mail:
    """A command, and the way back to whoever sent it."""

    command: Command
    job: Job | None = None
    """What is to run the turn, if the command brings one. It fails if the command does."""
    done: trio.Event | None = None
    on_error: Callable[[Exception], object] | None = None
    result: Any = None
    error: Exception | None = None
    checked: bool = False
    """It has been past `guard_input`, which set `error` if it is not to be handled."""

    def reply(self, result: object) -> None:
        self.result = result
        if self.done is not None:
            self.done.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        if self.job:
            self.job.log.fail(error)
        if self.on_error:
            self.on_error(error)
        if self.done is not None:
            self.done.set()


class Mailbox:
    __slots__ = ("_closed", "_go_by", "_held", "_mail", "_owner", "_resting", "woken")

    def __init__(self) -> None:
        self._mail: deque[Mail] | None = None  # An empty one would cost an idle actor 600 bytes.
        self._held: list[Mail] | None = None
        self._go_by: tuple[type, ...] = ()
        self._owner: Wakers = []
        self._closed: Callable[[], Exception] | None = None
        self._resting = False
        self.woken = False
        """Something happened outside the actor's task that may let the queue move."""

    @property
    def busy(self) -> bool:
        """Whether the actor has anything to handle, or is handling something."""
        return not self._resting

    @property
    def holding(self) -> bool:
        return self._held is not None

    @property
    def occupied(self) -> bool:
        return not self._resting or self._held is not None

    def hold(self, mail: Mail, overtaking: tuple[type, ...]) -> None:
        """Keep `mail` back until `release`, with all that follows it but for these commands."""
        self._held, self._go_by = [mail], overtaking

    def release(self) -> None:
        if self._held is not None:
            self._mail, self._held = deque([*self._held, *(self._mail or ())]), None
            self._rouse()

    @trio.lowlevel.enable_ki_protection
    def post(self, mail: Mail) -> None:
        if self._closed:
            mail.fail(self._closed())
            return
        if self._mail is None:
            self._mail = deque()
        self._mail.append(mail)
        self._rouse()

    async def call(self, command: Command, job: Job | None = None) -> Any:
        """What the command's handler returns. It is handled even if the caller is cancelled."""
        done = trio.Event()
        self.post(mail := Mail(command, job, done))
        await done.wait()
        if mail.error:
            raise mail.error
        return mail.result

    async def advance(self) -> None:
        """Have the actor write whatever is due."""
        await self.call(Advance())

    def wake(self) -> None:
        self.woken = True
        if not self._closed:
            self._rouse()

    def _rouse(self) -> None:
        self._resting = False
        wake(self._owner)

    def take(self) -> Mail | None:
        while self._mail:
            mail = self._mail.popleft()
            if self._held is None or isinstance(mail.command, self._go_by):
                return mail
            self._held.append(mail)
        return None

    def rest(self) -> None:
        self._resting, self._mail = True, None

    async def wait(self, seconds: float) -> bool:
        """Sleep until there is something to do. False if `seconds` passed first."""
        if not self.busy:
            await TRIO.wait(self._owner, seconds)
        return self.busy

    def close(self, error: Callable[[], Exception]) -> None:
        self.release()
        self._closed, self._resting = error, True
        while mail := self.take():
            mail.fail(error())
