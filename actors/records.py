"""What is stored about a conversation beside its history. Field names are part of the format.

A field with its default is not written, so a new one with a default needs no migration.
Times are milliseconds since the epoch.
"""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import msgspec
from attrs import field, frozen

from greenroom.providers.data import EMPTY, JSON, FrozenDict, frozen_data
from greenroom.providers.dispatch.marks import SpanKind
from greenroom.providers.messages import NO_USAGE, Message, TurnStatus, Usage
from greenroom.providers.untracked import untracked

Phase: TypeAlias = Literal["queued", "running", "waiting", "interrupted"]
"""See `queue/machine.py`."""
StopRequest: TypeAlias = Literal["stop", "interrupt", "steer"]
Verdict: TypeAlias = Literal["approved", "result", "rejected"]


@untracked
@frozen(kw_only=True)
class Stats:
    """Counts over the whole transcript. Times are milliseconds since the epoch."""

    session_id: str
    started_at: int
    last_message_at: int | None = None
    user_turns: int = 0
    """Messages with the role `user`, whether or not they were answered."""
    assistant_turns: int = 0
    """Messages with the role `assistant`."""
    total_messages: int = 0
    usage: Usage = NO_USAGE
    """What was spent since the last reset. Erasing a message does not lower it."""
    events: int = 0
    """Messages from `notify`."""
    set_aside: int = 0
    """How many of all these enter no prompt."""


@frozen(kw_only=True)
class PendingCall:
    """A tool call that waits for a person, and their verdict once it is given."""

    call_id: str
    name: str
    args: Mapping[str, JSON] = field(repr=False, converter=frozen_data)
    approval: bool
    expires_at: int | None
    verdict: Verdict | None = None
    value: JSON = field(default=None, repr=False, converter=frozen_data)
    """The result, the reason for a rejection, or the arguments that an approver put in place."""
    by: str | None = None
    """Who gave the verdict, if they said."""
    asked_at: int | None = None


@frozen
class Span:
    """A stretch of a turn's time, from `start` to `end` in milliseconds since the epoch.

    | `kind` | The turn |
    |---|---|
    | `queue` | Waited behind other turns, or for room to run |
    | `limit` | Waited for the provider's limits |
    | `model` | Made a request, or opened a session for one |
    | `backoff` | Waited to ask the same provider again |
    | `tool` | Ran a call, with its middleware |
    | `person` | Had a call wait for a person |
    | `interrupted` | Was cut off, or waited for a runtime to carry it on |
    | `other` | Ran hooks, listed tools, or read and wrote the store |
    """

    kind: SpanKind
    start: int
    end: int
    name: str | None = None
    """The provider's id, or the tool's name unless the model made that up."""
    model: str | None = None
    call_id: str | None = None
    failure: str | None = None
    """What went wrong, in words that quote nobody."""


@untracked
@frozen(kw_only=True)
class Requirements:
    """What a turn with no assistant was sent with. A handle that carries it on must match it.

    The last three are short digests: empty if there was no such thing, and `None` if not known.
    """

    providers: tuple[str, ...] | None = None
    local_only: bool = False
    tools: tuple[str, ...] = ()
    middleware: tuple[str, ...] = ()
    """Their names, and those of the options `prepare` and `guard_output` if they were given."""
    schema: bool = False
    system: str | None = ""
    deps: str | None = ""
    """Of the names and numbers in `deps`, which are the same after a restart."""
    deps_object: str | None = ""
    """Equal for turns that were sent with the very same object."""


NO_REQUIREMENTS = Requirements()


@untracked
@frozen(kw_only=True)
class QueuedTurn:
    """A turn, from when its message is accepted until it ends."""

    turn_id: str
    phase: Phase = "queued"
    node: str | None = None
    """The runtime that owns it, if any does."""
    number: int = 0
    """Rises in order of arrival, among the turns and added messages that wait."""
    kind: Literal["message", "regenerate", "retry"] = "message"
    questions: tuple[str, ...] = ()
    """The ids of the messages that it answers, its own first. Several, if others merged with it."""
    user_id: str | None = None
    """Its sender."""

    assistant: str | None = None
    requirements: Requirements = NO_REQUIREMENTS
    timeout: float | None = None
    model: str | None = None
    keyed: bool = False
    replace: str | None = None
    merge: str | None = None
    """Neighbours with the same value are answered together."""
    urgent: bool = False

    position: int | None = None
    """Once it has started: where in the history its messages begin."""
    attempt: int = 0
    """Rises whenever it gets a new owner, which fences out the one before."""
    tries: int = 0
    """How often it has been carried on since it last got anywhere."""
    deaths: int = 0
    """How many of its owners have died while it had one try left."""
    deadline: int | None = None
    """When its `timeout` ends. It is kept only across a wait for a person."""
    stop_request: StopRequest | None = None
    pending: tuple[PendingCall, ...] = ()
    counted: Usage = NO_USAGE
    """What it spent before a `retry`. The conversation's `stats` have that already."""
    next_charge: str | None = None
    """While its owner may be making a request: the id of that request's charge."""
    charged: bool = False
    """Whether the ledger has counted it as a turn."""
    transfers: int = 0
    """How often its tools have handed the conversation to another assistant."""
    sent_at: int | None = None
    spans: tuple[Span, ...] = ()
    """Of its earlier attempts, and its waits for a person. See `queue/timeline.py`."""


@frozen
class Ending:
    """How a turn ended that was not complete. It may have left no answer to say so."""

    turn_id: str
    status: TurnStatus
    error: str | None = None
    """The name of the error's class."""
    reason: str | None = field(default=None, repr=False)
    """Its message, if it is one of Greenroom's. Any other may hold a secret."""


class Metadata(FrozenDict):
    """A conversation's metadata. It passes from record to record, and keeps its encoded form."""

    __slots__ = ("_encoded",)
    _encoded: bytes

    def encoded(self) -> bytes:
        if not hasattr(self, "_encoded"):
            self._encoded = msgspec.json.encode(self)
        return self._encoded


def as_metadata(data: Mapping[str, JSON]) -> Metadata:
    if type(data) is Metadata:
        return data
    return Metadata(frozen_data(data)) if data else NO_METADATA


NO_METADATA = Metadata()


@untracked
@frozen(kw_only=True)
class Record:
    """The one record of a conversation that every write replaces."""

    version: str
    """Random, and new with every change."""
    stats: Stats
    used_at: int
    user_id: str | None = None
    account: str | None = None
    assistant: str | None = None
    local_only: bool = False
    metadata: Mapping[str, JSON] = field(default=NO_METADATA, repr=False, converter=as_metadata)
    next_position: int = 0
    """Where the next message goes. Erased messages leave gaps."""
    queue: tuple[QueuedTurn, ...] = ()
    failed: QueuedTurn | None = None
    """The last turn, if it failed or timed out: what `retry` carries on."""
    approvals: int = 0
    """How many of its tasks are calls that wait for approval in the background."""
    channel: str | None = None
    """The platform of the channel that delivers its turns."""
    revision: str = ""
    """See `queue/revisions.py`."""
    ending: Ending | None = None
    """The last turn's, until the next one starts."""

    @property
    def waiting(self) -> bool:
        """Whether anything in the conversation waits for a person."""
        return self.approvals > 0 or any(turn.phase == "waiting" for turn in self.queue)


@untracked
@frozen
class Entry:
    """A message in the inbox, where it waits until it can enter the history.

    - `question`: the message of a turn that has not started.
    - `added`: one that asks for no answer. It follows the turns up to the number `after`.
    - `progress`: the parts of an unfinished answer that changed, at `places` of its `length`.
    - `displaced`: an answer that a regenerate is to replace.
    - `summary`: what stands for the history before the position `after`. It never enters that.
    """

    kind: Literal["question", "added", "progress", "displaced", "summary"]
    turn_id: str
    message: Message
    after: int = field(default=0, kw_only=True)
    places: tuple[int, ...] = field(default=(), kw_only=True)
    length: int = field(default=0, kw_only=True)


@frozen
class Refusal:
    """Why a turn was not allowed to go on. See `runs/refusals.py`."""

    kind: str
    message: str = field(repr=False)
    until: int | None = None


@untracked
@frozen(kw_only=True)
class Receipt:
    """What became of a turn or a key. It outlives a reset, so it holds nothing of the text."""

    turn_id: str
    question: str | None = None
    """The id of its message, to compare a second delivery with for as long as that is stored."""
    status: TurnStatus | None = None
    merged_into: str | None = None
    added: bool = False
    """The message asked for no answer."""
    refusal: Refusal | None = None
    taken_over: bool = False
    """A person had the conversation, so no model answered."""


@untracked
@frozen(kw_only=True)
class Task:
    """Work that a conversation is owed, which any runtime that has its assistant may claim.

    It is due at `due_at` if nobody holds it, and at once if its holder is gone.
    """

    key: str
    """Its name within the conversation."""
    kind: str
    assistant: str
    due_at: int | None
    """`None` while it waits for something other than the time."""
    node: str | None = None
    """The runtime that holds it."""
    user_id: str | None = None
    """For whom it is done, so that `forget` finds it."""
    payload: Mapping[str, JSON] = field(default=EMPTY, repr=False, converter=frozen_data)
