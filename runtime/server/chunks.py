"""A turn's events as the chunks of the AI SDK's UI message stream. No I/O.

The SDK knows no turn that waits. It expects a response to end where a person is asked, and a second
request, which brings their answer, to add to the same message. One turn may thus span several
responses, each made from the turn's events from the first, less what the client holds already.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from attrs import frozen

from greenroom.actors.runs import events
from greenroom.actors.runs.events import Event, ReasoningDelta, TextDelta
from greenroom.providers.data import JSON
from greenroom.providers.errors import AbortError, TurnTimeoutError
from greenroom.providers.messages import FilePart, Message

from .failures import explain, explain_status
from .ui import ui_metadata
from .versions import APPROVAL, HINT

Chunk = dict[str, JSON]

_REASONS = {
    "stop": "stop",
    "end-turn": "stop",
    "length": "length",
    "refusal": "content-filter",
    "content-filter": "content-filter",
}
_DELTAS = (TextDelta, ReasoningDelta)
_ENDINGS: Mapping[type, str] = {AbortError: "aborted", TurnTimeoutError: "timed-out"}


@frozen
class Held:
    """What a client has of a turn that paused, by call id. The last step's results come next."""

    calls: Collection[str] = ()
    last_step: Collection[str] = ()
    denied: Collection[str] = ()


class Chunker:
    """Makes the chunks of one response, for that `version` of the SDK."""

    def __init__(self, turn_id: str, held: Held, *, operator: bool, version: int) -> None:
        self._turn_id, self._held, self._operator = turn_id, held, operator
        self._version = version
        self._behind = set(held.last_step)  # Until these calls settle, the text is old.
        self._part: tuple[str, str] | None = None
        self._calls = set(held.calls)
        self._data_ids: dict[int, str] = {}
        # What the client would lose to a `reset-step`; `None` once the step has called a tool.
        self._step: list[Event] | None = None
        self._in_step = False
        self._unsettled: set[str] = set()
        self._asking: dict[str, events.ToolInput] = {}
        self._asked: set[str] = set()
        self.paused = False

    def start(self) -> list[Chunk]:
        return [{"type": "start", "messageId": self._turn_id}]

    def feed(self, batch: Sequence[Event]) -> list[Chunk]:
        """The chunks for these events. Deltas in a row share one, so that a replay is short."""
        chunks: list[Chunk] = []
        for row in _rows(batch):
            first = row[0]
            if isinstance(first, _DELTAS):
                self._say(row, chunks)  # type: ignore[arg-type]
            else:
                chunks += self._chunks(first)
        return chunks

    @property
    def may_wait(self) -> bool:
        return bool(self._asking)

    def wait(self, pending: Collection[str]) -> list[Chunk]:
        """Put the `pending` calls to the client, and end the response if nothing else goes on.

        The events alone cannot tell: a replay holds questions that were answered long ago.
        """
        fresh = [ask for id, ask in self._asking.items() if id in pending and id not in self._asked]
        self._asked.update(ask.call_id for ask in fresh)
        chunks = [self._question(ask) for ask in fresh]
        if all(id in pending and id in self._asked for id in self._unsettled):
            self.paused = True
            chunks += [*self._end_step(), {"type": "finish", "finishReason": "tool-calls"}]
        return chunks

    def retell(self) -> Iterator[Chunk]:
        """The events are about to begin again. A step that called a tool will be the same."""
        self._behind |= self._calls
        self._data_ids.clear()
        return self._reset_step()

    def finish(self, reason: str, answer: Message) -> Iterator[Chunk]:
        for part in answer.parts:
            if type(part) is FilePart and not part.call_id:  # No event tells of the model's files.
                yield {"type": "file", "mediaType": part.media_type, "url": part.url}
        yield from self._end_step()
        yield {
            "type": "finish",
            "finishReason": _REASONS.get(reason, "other"),
            "messageMetadata": ui_metadata(answer.metadata),
        }

    def fail(self, error: Exception) -> Iterator[Chunk]:
        yield from self._end_step()
        status = _ENDINGS.get(type(error), "failed")
        yield {"type": "message-metadata", "messageMetadata": {"status": status}}
        if status == "aborted":
            yield {"type": "abort"}
            yield {"type": "finish", "finishReason": "other"}
        else:
            yield {"type": "error", "errorText": explain(error, self._operator)}

    def _say(self, deltas: Sequence[TextDelta | ReasoningDelta], chunks: list[Chunk]) -> None:
        """Add to `chunks`. A generator would cost more, and this is the path of every write."""
        if self._behind:
            return
        first = deltas[0]
        if self._step is None:
            chunks += self._start_step()
        kind = "text" if type(first) is TextDelta else "reasoning"
        if not self._part or self._part[0] != kind:
            chunks += self._end_part()
            self._part = kind, f"{kind}-{first.seq}"
            chunks.append({"type": f"{kind}-start", "id": self._part[1]})
        text = "".join([delta.text for delta in deltas])
        chunks.append({"type": first.type, "id": self._part[1], "delta": text})
        assert self._step is not None
        self._step += deltas

    def _chunks(self, event: Event) -> Iterator[Chunk]:
        match event:
            case events.Discard(0):
                yield from self.retell()
            case events.Discard(from_seq):
                step = self._step or ()
                kept = [e for e in step if e.seq < from_seq or isinstance(e, events.Data)]
                if len(kept) < len(step):
                    yield from self._reset_step()
                    if self._version >= 7:
                        yield from self.feed(kept)
            case events.ToolCall(call_id):
                if call_id not in self._calls:
                    self._calls.add(call_id)
                    if self._step is None and not self._unsettled and not self._behind:
                        yield from self._start_step()
                    yield from self._end_part()
                    yield _input(event, on_server=True)
                    self._step = None
                self._unsettled.add(call_id)
            case events.ToolInput(call_id):
                self._asking[call_id] = event
            case events.ToolResult(call_id, _, result, error):
                self._unsettled.discard(call_id)
                self._asking.pop(call_id, None)
                self._behind.discard(call_id)
                if error is None:
                    yield _output(call_id, "available", output=result)
                elif call_id in self._held.denied and self._version >= 6:
                    yield {"type": "tool-output-denied", "toolCallId": call_id}
                else:
                    yield _output(call_id, "error", errorText=error)
            case events.Data(name, value):
                # By its id, a client knows a block that it has already.
                id = self._data_ids.setdefault(event.seq, str(len(self._data_ids)))
                yield {"type": f"data-{name}", "id": id, "data": value}
                if self._step is not None:
                    self._step.append(event)
            case events.Status(message, done, total):
                message = explain_status(message, self._operator)
                data = {"message": message, "done": done, "total": total}
                yield {"type": "data-greenroom-status", "data": data, "transient": True}

    def _question(self, ask: events.ToolInput) -> Chunk:
        if not ask.approval:
            return _input(ask, on_server=False)
        if self._version < 6:
            return _input(ask, on_server=False) | {"providerMetadata": APPROVAL}
        ids = {"approvalId": ask.call_id, "toolCallId": ask.call_id}
        return {"type": "tool-approval-request", **ids, "hint": HINT}

    def _reset_step(self) -> Iterator[Chunk]:
        if self._step and self._version >= 7:
            self._part, self._step = None, []
            yield {"type": "reset-step", "hint": HINT}
        elif self._step:  # The text has to stay. The next try gets a step of its own.
            yield from self._end_step()
            self._step = None
            yield {"type": "message-metadata", "messageMetadata": {"retried": True}}

    def _start_step(self) -> Iterator[Chunk]:
        yield from self._end_step()
        self._step, self._in_step = [], True
        yield {"type": "start-step"}

    def _end_step(self) -> Iterator[Chunk]:
        yield from self._end_part()
        if self._in_step:
            self._in_step = False
            yield {"type": "finish-step"}

    def _end_part(self) -> Iterator[Chunk]:
        if self._part:
            (kind, id), self._part = self._part, None
            yield {"type": f"{kind}-end", "id": id}


def _rows(batch: Sequence[Event]) -> Sequence[Sequence[Event]]:
    """Deltas of one kind together, and every other event alone.

    Deltas that the batch itself voids are left out: a replay has nothing to take back.
    """
    if {*map(type, batch)} == {TextDelta}:
        return [batch]
    rows: list[list[Event]] = []
    for event in batch:
        if isinstance(event, events.Discard):
            rows = _without(rows, event)
        if rows and isinstance(event, _DELTAS) and type(rows[-1][0]) is type(event):
            rows[-1].append(event)
        else:
            rows.append([event])
    return rows


def _without(rows: list[list[Event]], discard: events.Discard) -> list[list[Event]]:
    """A step that called a tool is whole, so only what follows the last call can be void."""
    calls = [place for place, row in enumerate(rows) if isinstance(row[0], events.ToolCall)]
    whole = calls[-1] if calls else 0
    rest = (
        [event for event in row if not isinstance(event, _DELTAS) or event.seq < discard.from_seq]
        for row in rows[whole:]
    )
    return [*rows[:whole], *filter(None, rest)]


def _input(call: events.ToolCall | events.ToolInput, on_server: bool) -> Chunk:
    return {
        "type": "tool-input-available",
        "toolCallId": call.call_id,
        "toolName": call.name,
        "input": call.args,
        "providerExecuted": on_server,
    }


def _output(call_id: str, kind: str, **fields: JSON) -> Chunk:
    # Marked as the server's, or a client would post the result back, for ever.
    chunk = {"type": f"tool-output-{kind}", "toolCallId": call_id, "providerExecuted": True}
    return chunk | fields
