"""An assistant message as it is being written. Each change to it is also an event."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, get_args

from attrs import Factory, define, evolve

from greenroom.providers.contract import ProviderInfo
from greenroom.providers.data import EMPTY, JSON, FrozenDict, FrozenList, freeze, whole
from greenroom.providers.errors import ArgumentError
from greenroom.providers.messages import (
    NO_USAGE,
    DataPart,
    FilePart,
    Message,
    Opaque,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    TurnStatus,
    Usage,
    new_id,
    now,
)
from greenroom.providers.serial import load

from ..attachments import Attachments
from ..money.meter import Tab
from ..search.words import NOT_KEPT
from . import events
from .log import EventLog
from .steps import StepUsage, step_data, usage_data

Prose = type[TextPart] | type[ReasoningPart]

GAP = "\n\n"
"""Between text before a tool call and after. As a blank part of its own, no model is sent it."""

_DELTAS = (events.TextDelta, events.ReasoningDelta)
_PLAIN_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)


FATE_UNKNOWN = "The call was cut off before its result came. Whether it took effect is unknown."
NOT_ANSWERED = "The turn ended before anyone answered, so the tool did not run."
NOBODY_ANSWERED = "Nobody answered. The tool did not run."
WROTE_INSTEAD = "The user wrote a new message instead. The tool did not run."

P = TypeVar("P", bound=Part)


def cut_off(part: P) -> P:
    """`part`, but a call that is still open gets an error that says what became of it."""
    if not isinstance(part, ToolCallPart) or part.settled:
        return part
    reason = NOT_ANSWERED if part.state == "awaiting-input" else FATE_UNKNOWN
    return evolve(part, state="error", error=reason)


def own_metadata(answer: Message | None) -> Mapping[str, JSON]:
    """What a turn wrote on its answer. On any other message, such keys are the application's."""
    return answer.metadata if answer and answer.metadata.get("turn_id") == answer.id else EMPTY


def status_of(answer: Message) -> TurnStatus:
    status: TurnStatus = own_metadata(answer).get("status", "complete")
    return status if status in get_args(TurnStatus) else "complete"


def usage_of(answer: Message | None) -> Usage:
    try:
        return load(own_metadata(answer).get("usage", {}), Usage)
    except ArgumentError:
        return NO_USAGE


def provider_of(answer: Message) -> ProviderInfo | None:
    match own_metadata(answer).get("provider"):
        case {"id": str(name), "model": str() | None as model}:
            return ProviderInfo(name, model)
    return None


def steps_of(answer: Message) -> list[StepUsage]:
    """Its metadata lists them only if they are not just its `provider` and `usage`."""
    try:
        if listed := own_metadata(answer).get("steps"):
            return load(listed, list[StepUsage])
    except ArgumentError:
        return []
    provider, usage = provider_of(answer), usage_of(answer)
    return [StepUsage(provider, usage)] if provider and usage.requests else []


def retell(log: EventLog, answer: Message, seq: int = 0) -> None:
    """Bring a log's readers up to `answer`, from `seq` on. Anything else they saw is void."""
    calls = [part for part in answer.parts if isinstance(part, ToolCallPart)]
    said = answer.text, {c.call_id for c in calls}, {c.call_id for c in calls if c.settled}
    seen = (
        "".join([delta.text for delta in events.standing(log.events)]),
        {event.call_id for event in log.events if isinstance(event, events.ToolCall)},
        {event.call_id for event in log.events if isinstance(event, events.ToolResult)},
    )
    if log.events and seen == said:
        return
    public, log.public, log.seq = log.public, False, max(log.seq, seq)
    if log.events:
        log.emit(events.Discard, 0)
    elif seq and (provider := provider_of(answer)):
        log.emit(events.Start, provider)
    _replay(log, answer.parts)
    log.public = public


def _replay(log: EventLog, parts: Iterable[Part]) -> None:
    """Emit the events that would have made `parts`."""
    for part in parts:
        match part:
            case TextPart(text) if text:
                log.emit(events.TextDelta, text)
            case ReasoningPart(text) if text:
                log.emit(events.ReasoningDelta, text)
            case DataPart(name, value):
                log.emit(events.Data, name, value)
            case ToolCallPart(call_id, name, args):
                log.emit(events.ToolCall, call_id, name, args)
                if part.settled:
                    log.emit(events.ToolResult, call_id, name, part.result, part.error)


@define(eq=False, repr=False)
class Answer:
    """Once it is closed, nothing more lands in it."""

    log: EventLog
    _earlier: Sequence[Message]
    """The messages before it, whose call ids are taken."""
    tab: Tab
    provider: ProviderInfo | None = None
    started_at: int = Factory(now)
    spent: Usage = NO_USAGE
    """By the steps that are over."""
    step_usage: Usage = NO_USAGE
    """By the last of them."""
    steps: tuple[StepUsage, ...] = ()
    _steps_data: tuple[JSON, ...] = ()
    finish_reason: str = "stop"
    outcome: JSON = None
    object: Any = None
    _stored_object: Mapping[str, JSON] = EMPTY
    blocked: str | None = None
    """The reason, if a guard ended the turn."""
    standby: bool = False
    """Whether a provider has answered in place of one before it."""
    closed: bool = False
    unstored: tuple[str, ...] = ()
    """The calls whose results only this attempt's model and readers get."""

    _started: bool = False
    _parts: list[Part] = Factory(list)
    _kind: Prose | None = None
    """Of the open part. Its text is `_text`, then the log's deltas from `_read` on."""
    _text: str = ""
    _read: int = 0
    _half: str = ""
    """The first half of a surrogate pair, while it waits for the second."""

    _step: int = 0
    _size: int = 0
    """Characters in the present step."""
    _requested: list[tuple[int, ToolCallPart]] = Factory(list)
    _kept: int = 0
    """How many parts a discard leaves."""
    _kept_seq: int = 0
    _reported: Usage | None = None
    _prompt_tokens: int | None = None

    def carry_on(self, draft: Message | None) -> None:
        """Start from what an earlier attempt saved, less the step that was not whole."""
        if draft is None:
            if events.standing(self.log.events):
                self.log.emit(events.Discard, 0)
            return
        calls = [part for part in draft.parts if isinstance(part, ToolCallPart)]
        self._step = calls[-1].step if calls else -1
        self._parts = [p for p in draft.parts if p.step <= self._step or isinstance(p, DataPart)]
        self._kept, self._step = len(self._parts), max(self._step, 0)
        self.spent, self.steps = usage_of(draft), tuple(steps_of(draft))
        self.started_at = draft.metadata.get("started_at", self.started_at)
        self.provider, self.standby = provider_of(draft), "standby" in draft.metadata
        retell(self.log, evolve(draft, parts=self._parts))

    async def read_files(self, attachments: Attachments) -> None:
        """Make the files whole that `carry_on` took up as references."""
        [saved] = await attachments.whole([self.message()])
        if not self.closed:
            self._parts = list(saved.parts)

    def answered_by(self, provider: ProviderInfo) -> None:
        self.provider = provider
        if not self._started:
            self._started = True
            if not any(type(event) is events.Start for event in self.log.events):
                self.emit(events.Start, provider)

    def set_object(self, value: Any, stored: Mapping[str, JSON]) -> None:
        """`stored` goes in the answer's metadata, for a duplicate to make the value from."""
        self.object, self._stored_object = value, freeze(stored)

    def emit(self, kind: type[events.Event], *fields: Any) -> None:
        if not self.closed:
            self.log.emit(kind, *fields)

    def status(self, message: str, done: int | None = None, total: int | None = None) -> None:
        self.emit(events.Status, message, done, total)

    # Steps

    def begin_step(self, prompt_tokens: int) -> None:
        self._advance()
        self._size, self.finish_reason = 0, "stop"
        self._reported, self._prompt_tokens = None, prompt_tokens

    def count_text(self, characters: int) -> None:
        """Have text that is not written here count for this step's estimate."""
        self._size += characters

    def report(self, usage: Usage) -> None:
        self._reported = usage

    def end_step(self, whole: bool, *, failed: bool = False) -> None:
        """Count what the step spent, once. If it was cut off, tokens are guessed from its text."""
        if self._prompt_tokens is None:
            return
        usage = self._reported or NO_USAGE
        guess = (self._size + 3) // 4
        # A provider bills for a request that was stopped before it spoke, but not for its failures.
        untold = not (usage.total_tokens or failed) and usage.cost is None
        cut = not whole and guess > (usage.output_tokens or 0)
        if cut or (untold and self.tab.needs_figures):
            tokens = usage.input_tokens or self._prompt_tokens
            usage = evolve(usage, input_tokens=tokens, output_tokens=guess, estimated=True)
        self.step_usage = self.tab.charge(usage)
        self.spent += self.step_usage
        assert self.provider is not None
        self.steps += (StepUsage(self.provider, self.step_usage),)
        self._prompt_tokens = None

    def count(self, steps: Sequence[StepUsage]) -> None:
        """Add the requests that were made for this turn elsewhere, and charged there."""
        self.steps += tuple(steps)
        self.spent = sum((step.usage for step in steps), self.spent)

    def _advance(self) -> None:
        """What is written from here on is a new reply, and what came before is there to stay."""
        self._end_part()
        if self._parts and self._parts[-1].step == self._step:
            self._step += 1
        self._kept, self._kept_seq = len(self._parts), self.log.seq

    def discard(self) -> None:
        self._end_part()
        self._requested.clear()
        voided = self._parts[self._kept :]
        self._parts[self._kept :] = [part for part in voided if isinstance(part, DataPart)]
        if any(isinstance(part, TextPart | ReasoningPart) and part.text for part in voided):
            self.emit(events.Discard, self._kept_seq)

    def last_reply(self) -> str:
        texts = (p.text for p in self.parts()[self._kept :] if isinstance(p, TextPart))
        return "".join(texts).removeprefix(GAP)

    # Text

    def write(self, kind: Prose, delta: str) -> None:
        if not delta or self.closed:
            return
        if kind is not self._kind:
            self._end_part()
            if kind is TextPart and not delta[0].isspace() and self._runs_on():
                self._parts.append(TextPart(GAP, step=self._step))
                self.emit(events.TextDelta, GAP)
            if self.closed:  # A listener has stopped the turn.
                return
            self._open_part(kind)
        if (self._half or not delta.isascii()) and not (delta := self._mend(delta)):
            return
        self._size += len(delta)
        self.log.say(events.TextDelta if kind is TextPart else events.ReasoningDelta, delta)

    def _runs_on(self) -> bool:
        """Whether new text would touch what was said before a tool call."""
        called = False
        for part in reversed(self._parts):
            called |= isinstance(part, ToolCallPart)
            if isinstance(part, TextPart) and part.text:
                return called and not part.text[-1].isspace()
        return False

    def _mend(self, delta: str) -> str:
        delta, self._half = self._half + delta, ""
        if "\ud800" <= delta[-1] <= "\udbff":  # Its other half is in the next delta.
            delta, self._half = delta[:-1], delta[-1]
        return whole(delta)

    def seal(self, kind: Prose, opaque: Opaque | None) -> None:
        if kind is not self._kind:
            self._end_part()
            if opaque:
                self._open_part(kind)
        self._end_part(opaque)

    def _open_part(self, kind: Prose) -> None:
        self._kind, self._text, self._read = kind, "", len(self.log.events)

    def _open_text(self) -> str:
        news = self.log.events[self._read :]
        self._read += len(news)
        self._text += "".join([event.text for event in news if isinstance(event, _DELTAS)])
        return self._text

    def _end_part(self, opaque: Opaque | None = None) -> None:
        if self._kind and self._half:
            self._half = ""
            self.write(self._kind, "\N{REPLACEMENT CHARACTER}")
        if self._kind:  # Unless a listener, on hearing that, has stopped the turn.
            self._parts.append(self._kind(self._open_text(), step=self._step, opaque=opaque))
            self._kind = None

    # Tool calls

    def request(self, call: ToolCallPart) -> None:
        """Hold a place for a call. Nobody hears of it until its step is whole."""
        self._end_part()
        self._requested.append((len(self._parts) + len(self._requested), call))

    def requested(self) -> list[ToolCallPart]:
        return [call for _, call in self._requested]

    def announce(self) -> list[ToolCallPart]:
        """Put the requested calls in their places, each with an id that is the conversation's."""
        requested, self._requested = self._requested, []
        if not requested or self.closed:
            return []
        self._end_part()
        seen = (part for message in self._earlier for part in message.parts)
        taken = {p.call_id for p in (*seen, *self._parts) if isinstance(p, ToolCallPart)}
        calls = []
        for place, call in requested:
            call_id = call.call_id
            if call_id in taken or not _PLAIN_ID.fullmatch(call_id):
                call_id = f"call_{new_id()}"
            taken.add(call_id)
            calls.append(evolve(call, call_id=call_id, step=self._step))
            self._parts.insert(place, calls[-1])
        self._advance()
        for call in calls:
            self.emit(events.ToolCall, call.call_id, call.name, call.args)
        self._kept_seq = self.log.seq
        return calls

    def calls(self) -> list[ToolCallPart]:
        return [part for part in self._parts if isinstance(part, ToolCallPart)]

    def call(self, call_id: str) -> ToolCallPart:
        return next(call for call in reversed(self.calls()) if call.call_id == call_id)

    def message_with(self, call: ToolCallPart) -> Message:
        """The answer as it will be after `update(call)`."""
        old, message = self.call(call.call_id), self.message()
        new = self._as_stored(call)
        return evolve(message, parts=[new if part is old else part for part in message.parts])

    def update(self, call: ToolCallPart) -> None:
        if self.closed:
            return
        for place, part in enumerate(self._parts):
            if isinstance(part, ToolCallPart) and part.call_id == call.call_id:
                self._parts[place] = call
        if call.settled:
            self.emit(events.ToolResult, call.call_id, call.name, call.result, call.error)

    def attach(self, call: ToolCallPart, files: Sequence[FilePart]) -> None:
        """Put the files that `call` returned at the end of its step. An agent may be past that."""
        if not files or self.closed:
            return
        end = 1 + max(at for at, part in enumerate(self._parts) if part.step == call.step)
        self._parts[end:end] = [evolve(file, step=call.step) for file in files]
        self._kept = max(self._kept, end) + len(files)
        self._requested = [(place + len(files), each) for place, each in self._requested]

    def file(self, file: FilePart) -> None:
        """Add a file that the model made."""
        self._end_part()
        if not self.closed:
            self._parts.append(evolve(file, step=self._step))

    def data(self, name: str, value: JSON) -> None:
        if not self.closed:
            self._end_part()
            step = self._parts[-1].step if self._parts else 0
            self._parts.append(DataPart(name, value, step=step))
            self.emit(events.Data, name, value)

    # The message

    def parts(self) -> list[Part]:
        if self._kind is None:
            return self._parts
        return [*self._parts, self._kind(self._open_text(), step=self._step)]

    def close(self, status: TurnStatus) -> None:
        """An interrupted answer keeps its calls open, since it may be carried on."""
        self.end_step(whole=False)
        self._end_part()
        if status != "interrupted":
            for call in self.calls():
                if not call.settled:
                    self.update(cut_off(call))
        self.closed = True
        self._earlier = ()

    def message(self, status: TurnStatus | None = None) -> Message:
        """The answer so far. It has a `status` once its turn has ended."""
        turn_id, provider = self.log.turn_id, self.provider
        metadata = FrozenDict(
            turn_id=turn_id,
            provider=provider and FrozenDict(id=provider.id, model=provider.model),
            started_at=self.started_at,
            finished_at=now() if status else None,
            outcome=self.outcome,
            usage=usage_data(self.spent),
            status=status,
            finish_reason=self.finish_reason if status == "complete" else None,
            **self._stored_object,
            **EMPTY if self.blocked is None else {"blocked": self.blocked},
            **{"standby": True} if self.standby else EMPTY,
            **self._listed_steps(),
        )
        parts = [*map(self._as_stored, self.parts())] if self.unstored else self.parts()
        return Message("assistant", parts, id=turn_id, metadata=metadata)

    def _as_stored(self, part: Part) -> Part:
        if isinstance(part, ToolCallPart) and part.call_id in self.unstored and part.result:
            return evolve(part, result=NOT_KEPT)
        return part

    def so_far(self) -> Message:
        """As `message`, for the turn's own next step."""
        return evolve(self.message(), parts=self.parts())

    def _listed_steps(self) -> Mapping[str, JSON]:
        steps = self.steps
        if not steps or (steps[0].usage is self.spent and steps[0].provider is self.provider):
            return EMPTY
        self._steps_data += tuple(map(step_data, steps[len(self._steps_data) :]))
        return {"steps": FrozenList(self._steps_data)}
