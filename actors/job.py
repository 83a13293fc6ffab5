"""One attempt at a turn, as the runtime that owns it holds it."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import trio

from greenroom.providers.data import whole
from greenroom.providers.dispatch.admission import Progress
from greenroom.providers.errors import AbortError, Blocked, NoProviderError, StoreError
from greenroom.providers.log import log
from greenroom.providers.messages import NO_USAGE, Message, TurnStatus, Usage

from .commands import End, Pay, Release
from .config.options import Options
from .money.meter import Tab
from .places import Places
from .portal import Wakers, wake
from .records import QueuedTurn
from .runs.answer import Answer
from .runs.callers import callers
from .runs.log import EventLog, Result
from .runs.refusals import refusal_of
from .runs.steps import latest

STOPPED = "The turn was stopped."
TAKEN = "The turn was stopped, reset or taken over from elsewhere."
closed = partial(
    AbortError,
    "The runtime closed before the turn ended. From a lasting store an assistant carries it on by "
    "itself, and any other turn is carried on by `resume()`.",
    interrupted=True,
)


class Job:
    """What only a turn's owner knows of it. What all runtimes must agree on is its `QueuedTurn`.

    It is made at the `send`, because an abort can come before the turn starts.
    """

    __slots__ = (
        "_places",
        "_wake",
        "aborted",
        "answer",
        "assistant",
        "attempt",
        "before_end",
        "error",
        "interrupted",
        "keeps_local",
        "log",
        "merge_mark",
        "message",
        "news",
        "options",
        "progress",
        "scope",
        "set_aside",
        "status",
        "steered",
        "tab",
    )

    def __init__(self, log: EventLog, options: Options, wake: Callable[[], None]) -> None:
        self.log = log
        self.options = options
        self.scope = trio.CancelScope()
        self.attempt = 0
        self.assistant: str | None = None
        self.interrupted = False
        """Whether an earlier attempt had started the turn."""
        self.merge_mark: str | None = None
        self.keeps_local = False
        """Whether its assistant made it `local_only`, which the conversation must remember."""
        self.steered = False
        self.aborted = False
        """Someone asked for a stop, even if that came too late for this attempt."""
        self.news: Wakers = []
        """Woken whenever the conversation's record may have changed."""
        self.before_end: Wakers = []
        """Woken as it ends, while its answer is still open."""
        self.answer: Answer | None = None
        """Set once it runs."""
        self.tab: Tab | None = None
        """Its requests' charges. Set once it runs."""
        self.status: TurnStatus | Literal["parked"] | None = None
        self.error: Exception | None = None
        self.message: Message | None = None
        self.set_aside: str | None = None
        self._wake = wake
        self.progress = Progress()
        self._places: Places | None = None
        log.abort = self.abort

    def own(self, turn: QueuedTurn, options: Options) -> None:
        """Be the job for this attempt at `turn`."""
        self.attempt, self.assistant, self.options = turn.attempt, turn.assistant, options
        self.interrupted = turn.phase != "queued"
        log = self.log
        log.turn_id, log.public, log.revive = turn.turn_id, True, None

    def has_ended(self) -> bool:
        return self.status is not None

    def notify(self) -> None:
        wake(self.news)

    @property
    def turn_id(self) -> str:
        return self.log.turn_id

    @property
    def usage(self) -> Usage:
        return self.answer.spent if self.answer else NO_USAGE

    def announce(self, places: Places) -> None:
        """Count as a turn that waits. Raises `OverloadError` if too many do."""
        places.expect(self.log)
        self._places = places
        self.log.on_end += (self._withdraw,)

    def _withdraw(self) -> None:
        if self._places:
            self._places.forget(self.log)

    async def take_slot(self, places: Places) -> None:
        """Count as a running turn, waiting until there is room for one."""
        self._places, progress = places, self.progress
        if progress.began is None:
            progress.began = trio.current_time()
        begun = progress.first_request is not None
        tools = (caller.log for caller in callers.get() if caller.active)
        progress.waited |= await places.take(self.log, begun=begun, instead_of=tools)
        if not progress.marks:
            progress.mark("interrupted" if self.interrupted else "queue")

    def leave_slot(self) -> None:
        self.progress.timings = None  # A wait for a person says nothing of what turns need.
        if self._places:
            self._places.leave(self.log)

    def abort(self, reason: str = STOPPED) -> None:
        self.aborted = True
        self.end("aborted", AbortError(reason))

    def stop(self) -> None:
        """As `abort`, but a message that was still queued is kept, and set aside."""
        self.end("aborted", AbortError(STOPPED), set_aside=None if self.answer else "stopped")
        self.aborted = True

    def end(
        self,
        status: TurnStatus | Literal["parked"],
        error: Exception | None = None,
        *,
        set_aside: str | None = None,
    ) -> None:
        """Decide how this attempt ends, and cancel what is left of it. The first call wins.

        It is one synchronous step that skips the mailbox, so a stop never waits behind a turn and
        nothing lands after it. `interrupted` and `parked` leave the turn to a later attempt.
        """
        if self.status:
            return
        if self.assistant and status == "failed" and isinstance(error, StoreError):
            log.warning("store failed", turn_id=self.turn_id, error=str(error))
            status, set_aside = "parked", None  # It is carried on when the store is back.
        self.status, self.error, self.set_aside = status, error, set_aside
        self.scope.cancel()
        self._withdraw()
        if status == "complete" or status == "timed-out":
            self.progress.note_end(timed_out=status == "timed-out")
        wake(self.before_end)
        if answer := self.answer:
            stored = "interrupted" if status == "parked" else status
            answer.close(stored)
            if isinstance(error, Blocked):  # Stored, for whoever reads the ending from there.
                answer.blocked = whole(error.reason)
            if answer.parts() or status == "complete" or answer.blocked is not None:
                self.message = answer.message(stored)
        if self.tab:
            self.tab.release()
        self._wake()

    def bill(self) -> Pay | None:
        """What it has yet to be charged, which goes with whatever is written next."""
        if not (self.tab and self.tab.unpaid):
            return None
        next_charge = None if self.status == "complete" else self.tab.next_id
        return Pay(self.turn_id, self.attempt, self.tab.unpaid, next_charge)

    def abandon_tab(self) -> None:
        """It has ended, and the store will take nothing more from it."""
        if self.tab:
            self.tab.abandon()

    def ending(self) -> End | Release | None:
        """What the store must be told, once this attempt has ended."""
        if (signal := self.log.signal) is not None and signal.is_set():
            self.abort()
        if not self.status:
            return None
        local_only, marks = self.keeps_local, self.progress.marks
        if self.status == "interrupted" or self.status == "parked":
            parked = self.status == "parked"
            return Release(self.turn_id, self.attempt, self.message, parked, local_only, marks)
        return End(
            self.turn_id,
            self.attempt,
            self.status,
            self.message,
            self.usage,
            ran=self.answer is not None,
            set_aside=self.set_aside,
            local_only=local_only,
            refusal=refusal_of(self.error),
            marks=marks,
            error=self.error,
        )

    def settle(self) -> None:
        """End the run as `end` decided, which is now in the store."""
        answer, message = self.answer, self.message
        self._log_end()
        if self.error or not answer or not message:
            self.log.fail(self.error or AbortError(STOPPED), self.usage)
            return
        self.log.finish(
            Result(
                text=message.text,
                object=answer.object,
                outcome=answer.outcome,
                message=message,
                provider=answer.provider,
                usage=answer.spent,
                steps=latest(answer.steps, answer.spent),
                finish_reason=answer.finish_reason,
            )
        )

    def give_up(self, error: Exception) -> None:
        """End the run though the turn is still in the store. Whoever ends it reports its usage."""
        self.end("interrupted", error)
        self._log_end()
        self.log.give_up(error)

    def _log_end(self) -> None:
        log.info(
            "turn ended",
            conversation_id=self.log.conversation_id,
            turn_id=self.turn_id,
            status=self.status,
            error=self.error and type(self.error).__name__,
            tokens=self.usage.total_tokens,
        )
        if isinstance(self.error, NoProviderError):  # A server tells its users nothing of this.
            log.warning("no provider", turn_id=self.turn_id, reason=str(self.error))
