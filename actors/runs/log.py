"""A run's events, kept from the first, and how it ended."""

import math
from collections import deque
from collections.abc import Callable
from contextvars import Context
from time import time_ns
from typing import Any, Generic

from attrs import Factory, define, evolve, field, frozen
from msgspec.structs import replace
from typing_extensions import TypeVar

from greenroom.providers.contract import ProviderInfo
from greenroom.providers.data import JSON
from greenroom.providers.messages import NO_USAGE, Message, Usage

from ..portal import TRIO, Flag, Unwinding, Wakers, wake
from .events import Discard, Error, Event, Finish, ReasoningDelta, TextDelta, ToolInput
from .steps import StepUsage
from .subscribers import Subscribers

T = TypeVar("T", default=Any)

SEQS_PER_ATTEMPT = 10**9
"""Each resume of a turn numbers its events from the next multiple of this."""


class Suspended(Unwinding):
    """Unwinds a `deliver` that will be called again. Like a cancellation, it must not be caught."""


@frozen(kw_only=True)
class Result(Generic[T]):
    """A finished turn."""

    text: str = field(repr=False)
    """The answer. A blank line parts what was said before a tool call from what came after."""
    object: T = field(repr=False)
    """The answer as a value of the conversation's `schema`, after `validate`."""
    outcome: JSON = field(repr=False)
    """What a tool gave to `ctx.end_turn`."""
    message: Message
    """The answer as it is stored, with its tool calls."""
    provider: ProviderInfo | None
    """The provider that finished the turn."""
    usage: Usage
    """Of every request of the turn, failed ones too. A merged or duplicate run reports none, so
    that sums count each request once.
    """
    steps: tuple[StepUsage, ...] = field(default=(), repr=False)
    """The requests that `usage` is the sum of."""
    finish_reason: str
    """`stop`, `length` (a token limit cut it off), `refusal`, `content-filter`, `end-turn` (a tool
    ended it), `steered`, `max-steps` or `taken-over`.
    """
    duplicate: bool = False
    """As `Run.duplicate`."""
    merged: bool = False
    """As `Run.merged`."""


@define(eq=False, repr=False)
class EventLog:
    """The writer appends and wakes the readers, so no task stands between a socket and them."""

    conversation_id: str
    turn_id: str
    subscribers: Subscribers
    user_id: str | None = None
    account: str | None = None
    events: list[Event] = Factory(list)
    seq: int = 0
    """That of the next event."""
    readers: Wakers = Factory(list)
    waiters: Wakers = Factory(list)
    """Woken by acceptance, a discard and the end, and not by every delta."""
    listeners: tuple[Callable[[Event], None], ...] = ()
    pace: float = math.inf
    """Seconds that text may wait to be added: the least that any reader has allowed."""
    public: bool = True
    """Whether the conversation's listeners hear of these events: not if they are copies."""
    public_end: bool = False
    """Whether they hear of the last one all the same."""
    accepted: bool = False
    duplicate: bool = False
    merged: bool = False
    done: bool = False
    complete: bool = False
    """Whether the last event is in. Readers on other threads see `done` a moment earlier."""
    earlier: tuple["EventLog", ...] = ()
    result: Result | None = None
    error: Exception | Suspended | None = None
    unfinished: bool = False
    """Whether it ended though its turn is still in the store."""
    suspends: bool = False
    """Whether its readers are unwound in that case, and not told of an error."""
    signal: Flag | None = None
    variables: Context | None = None
    """The sender's context variables, which the turn runs with for as long as it stays here."""
    revive: Callable[["EventLog"], None] | None = None
    """Set while nobody fills the log: see `awaken`."""
    abort: Callable[[], None] | None = None
    on_event: Callable[[], None] | None = None
    on_end: tuple[Callable[[], object], ...] = ()
    on_rest: tuple[Callable[[], object], ...] = ()
    """Called at the end too, but before that if the attempt that is under way is parked."""
    _untold: deque[Event] | None = None
    _source: "EventLog | None" = None
    """The log that it mirrors."""

    def emit(self, kind: Callable[..., Event], *fields: object) -> None:
        self.add(
            kind(
                *fields,
                turn_id=self.turn_id,
                conversation_id=self.conversation_id,
                user_id=self.user_id,
                account=self.account,
                seq=self.seq,
                at=time_ns() // 1_000_000,
            )
        )

    def say(self, kind: type[TextDelta | ReasoningDelta], text: str) -> None:
        """`emit` for a delta. Python passes on `*fields` by way of a dict, which costs more."""
        self.add(
            kind(
                text,
                turn_id=self.turn_id,
                conversation_id=self.conversation_id,
                user_id=self.user_id,
                account=self.account,
                seq=self.seq,
                at=time_ns() // 1_000_000,
            )
        )

    def add(self, event: Event) -> None:
        self.events.append(event)
        self.seq = event.seq + 1
        if self.readers:
            wake(self.readers)
        if type(event) is Discard:
            wake(self.waiters)
        if self.listeners or self.subscribers.events.of or self.subscribers.states.of:
            self._tell(event)

    def _tell(self, event: Event) -> None:
        # A listener may cause events, by aborting: the other listeners must hear them in order.
        if self._untold is not None:
            self._untold.append(event)
            return
        self._untold = untold = deque([event])
        try:
            while untold:
                event = untold.popleft()
                for listener in self.listeners:
                    listener(event)
                if self.public and self.subscribers.publish(event):
                    self.hurry(0)
            if self.on_event and self.conversation_id in self.subscribers.states.of:
                self.hurry(0)
                self.on_event()
        finally:
            self._untold = None
        for event in untold:
            self._tell(event)

    def hurry(self, seconds: float) -> None:
        """From now on, have text wait no longer than that."""
        if seconds < self.pace:
            self.pace = seconds
            if source := self._source:
                source.hurry(seconds)

    def listen(self, listener: Callable[[Event], None], pace: float = 0) -> Callable[[], None]:
        """Give `listener` every event so far, and the rest as they come."""
        self.hurry(pace)
        last = -1

        def if_new(event: Event) -> None:
            nonlocal last
            if event.seq > last:
                last = event.seq
                listener(event)

        def stop() -> None:
            self.listeners = tuple(other for other in self.listeners if other is not if_new)

        for event in self.events:
            if_new(event)
        if not self.done:
            self.listeners += (if_new,)
        return stop

    @property
    def watched(self) -> bool:
        """Whether anyone is waiting for its next event, or for its `signal` until it ends."""
        return bool(self.readers or self.waiters or self.listeners) or self.signal is not None

    def awaken(self) -> None:
        """Someone is about to wait. If the turn was left parked, find out what became of it."""
        revive, self.revive = self.revive, None
        if revive:
            revive(self)

    def has_asked(self, call_id: str, args: JSON) -> bool:
        asked = (event for event in self.events if type(event) is ToolInput)
        return any((event.call_id, event.args) == (call_id, args) for event in asked)

    def accept(self) -> None:
        self.accepted = True
        wake(self.waiters)

    def finish(self, result: Result) -> None:
        if self.done:
            return
        if self.duplicate or self.merged:
            result = evolve(
                result, duplicate=self.duplicate, merged=self.merged, usage=NO_USAGE, steps=()
            )
        self.result = result
        self._end(Finish, result.text, result.object, result.outcome, result.usage)

    def fail(self, error: Exception, usage: Usage = NO_USAGE) -> None:
        if not self.done:
            self.error = error
            self._end(Error, error, NO_USAGE if self.duplicate or self.merged else usage)

    def give_up(self, error: Exception) -> None:
        """End the log though its turn is still stored. Whoever ends that reports its usage."""
        if self.suspends:
            self.suspend()
        elif not self.done:
            self.unfinished = True
            self.fail(error, Usage(0, 0))

    def suspend(self) -> None:
        if not self.done:
            self.error = Suspended()
            self._close()

    def _end(self, kind: Callable[..., Event], *fields: object) -> None:
        self.done = True
        self.public = self.public or self.public_end
        self.emit(kind, *fields)
        self._close()

    def rest(self) -> None:
        callbacks, self.on_rest, self.on_event = self.on_rest, (), None
        for callback in callbacks:
            callback()

    def _close(self) -> None:
        self.done = self.complete = True
        wake(self.readers)
        wake(self.waiters)
        self.rest()
        for callback in self.on_end:
            callback()
        self.abort = self.revive = self.variables = self.signal = self._source = None
        self.on_end = ()

    async def ended(self) -> None:
        while not self.done:
            await TRIO.wait(self.waiters)

    def mirror(self, source: "EventLog") -> None:
        """Repeat `source`, to its end."""

        def repeat(event: Event) -> None:
            if not isinstance(event, Error | Finish):
                self.copy(event, first=event is source.events[0])
                return
            self.seq = max(self.seq, event.seq)
            if isinstance(event, Finish) and source.result:
                self.finish(source.result)
            elif isinstance(event, Error) and source.unfinished:
                self.give_up(event.error)
            elif isinstance(event, Error):
                self.fail(event.error, event.usage)

        def abort() -> None:
            if source.abort:
                source.abort()

        self.user_id, self.account, self.abort = source.user_id, source.account, abort
        self._source = source
        stop = source.listen(repeat, self.pace)
        self.on_end += (stop,) if not self.done else ()

    def copy(self, event: Event, *, first: bool) -> None:
        """Add another log's event, if it is news. If it is that log's `first`, ours are void."""
        if self.done or event.seq < self.seq:
            return
        if first and self.events and event.seq > self.seq:
            self.emit(Discard, 0)
        self.add(event if event.turn_id == self.turn_id else replace(event, turn_id=self.turn_id))
