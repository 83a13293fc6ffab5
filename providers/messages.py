"""Messages and their parts. What people and models wrote is kept out of every `repr`."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import cached_property
from itertools import groupby
from typing import ClassVar, Literal, TypeAlias

import msgspec
from attrs import evolve, field, frozen

from .data import EMPTY, JSON, frozen_data, whole
from .untracked import packer, untracked

Role: TypeAlias = Literal["system", "user", "assistant", "event"]
CallState: TypeAlias = Literal["running", "awaiting-input", "done", "error"]
TurnStatus: TypeAlias = Literal["complete", "aborted", "timed-out", "failed", "interrupted"]


def new_id() -> str:
    return os.urandom(12).hex()


def now() -> int:
    """Milliseconds since the epoch."""
    return time.time_ns() // 1_000_000


def _plus(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else a + b


@untracked
@frozen
class Usage:
    """Tokens and money spent. A count is `None` if no provider reported it. Two can be added."""

    input_tokens: int | None = None
    """The whole prompt, including `cached_tokens` and `cache_write_tokens`."""
    output_tokens: int | None = None
    """The whole reply, including `reasoning_tokens`."""
    cached_tokens: int | None = None
    """Input that was read from the vendor's cache."""
    reasoning_tokens: int | None = None
    """Output that the model spent on thinking."""
    requests: int = 0
    """Requests to a model. An agent's one step may report several."""
    estimated: bool = False
    """Some tokens were counted from the text, at four characters each. In a sum, it also says that
    `cost` leaves out requests that had no price.
    """
    cache_write_tokens: int | None = field(default=None, kw_only=True)
    """Input that was written to the vendor's cache."""
    cost: Decimal | None = field(default=None, kw_only=True)
    """Dollars, to a billionth, or `None` if no price is known. In JSON it is a string."""

    @property
    def total_tokens(self) -> int:
        """Input and output together. A count that is not known is taken as 0."""
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    def __add__(self, other: "Usage") -> "Usage":
        if self is NO_USAGE:
            return other
        if self.cost is None:
            cost, unpriced = other.cost, other.cost is not None and self.total_tokens > 0
        elif other.cost is None:
            cost, unpriced = self.cost, other.total_tokens > 0
        else:
            cost, unpriced = self.cost + other.cost, False
        return Usage(
            _plus(self.input_tokens, other.input_tokens),
            _plus(self.output_tokens, other.output_tokens),
            _plus(self.cached_tokens, other.cached_tokens),
            _plus(self.reasoning_tokens, other.reasoning_tokens),
            self.requests + other.requests,
            self.estimated or other.estimated or unpriced,
            cache_write_tokens=_plus(self.cache_write_tokens, other.cache_write_tokens),
            cost=cost,
        )


NO_USAGE = Usage()


@untracked
@frozen
class Opaque:
    """Data that one provider wants back with a part, such as a signature."""

    provider: str
    data: JSON = field(repr=False, converter=frozen_data)


BRIEFING = Opaque("(briefing)", None)
"""Marks the part of a prompt that the next turn's will lack, so that no cache should end on it."""


@frozen(kw_only=True)
class _Part:
    """The fields that every part has."""

    step: int = field(default=0, eq=False, repr=False)
    """Which of its turn's model replies this part belongs to."""
    opaque: Opaque | None = field(default=None, repr=False)
    """Data that a provider left on it, such as a signature."""

    def opaque_for(self, provider_id: str) -> JSON:
        """What that provider left on this part, or `None`."""
        opaque = self.opaque
        return opaque.data if opaque and opaque.provider == provider_id else None


@untracked
@frozen
class TextPart(_Part):
    """Text that someone wrote."""

    type: ClassVar[Literal["text"]] = "text"
    text: str = field(repr=False)


@untracked
@frozen
class ReasoningPart(_Part):
    """A model's reasoning, or the summary of it that its provider gave."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str = field(repr=False)


@frozen
class FilePart(_Part):
    """A file, whose content is a `data:` URL.

    Read with `files=False`, it is a reference: `url` is empty, and `digest` names the content.
    """

    type: ClassVar[Literal["file"]] = "file"
    media_type: str
    url: str = field(default="", repr=False)
    filename: str | None = field(default=None, repr=False)
    call_id: str | None = field(default=None, kw_only=True)
    """In an answer: the tool call that returned it, or `None` if the model made it."""
    digest: str = field(default="", kw_only=True, repr=False)

    @cached_property
    def reference(self) -> "FilePart":
        """This file without its content."""
        digest = self.digest or hashlib.sha256(msgspec.json.encode(whole(self.url))).hexdigest()
        return evolve(self, url="", digest=digest)


@untracked
@frozen
class DataPart(_Part):
    """A structured block for the application. Models do not see it."""

    type: ClassVar[Literal["data"]] = "data"
    name: str
    value: JSON = field(repr=False, converter=frozen_data)


@untracked
@frozen
class ToolCallPart(_Part):
    """A call together with its result, so that no cut can separate the two."""

    type: ClassVar[Literal["tool-call"]] = "tool-call"
    call_id: str
    name: str
    args: Mapping[str, JSON] = field(repr=False, converter=frozen_data)
    state: CallState = "running"
    """`running`, `awaiting-input`, `done` (with `result`) or `error` (with `error`)."""
    result: JSON = field(default=None, repr=False, converter=frozen_data)
    error: str | None = field(default=None, repr=False)
    approved_by: str | None = field(default=None, kw_only=True)
    """The `by` that was given to `approve`."""
    approved_args: Mapping[str, JSON] | None = field(
        default=None, kw_only=True, repr=False, converter=frozen_data
    )
    """What the approver had the tool run with, if not the model's `args`."""
    asked_args: Mapping[str, JSON] | None = field(
        default=None, kw_only=True, repr=False, converter=frozen_data
    )
    """What a person was asked about, if middleware had changed the model's `args`."""
    denied: bool = field(default=False, kw_only=True)
    """A person refused it."""

    @property
    def settled(self) -> bool:
        """Whether it has its result or its error."""
        return self.state in ("done", "error")


Part: TypeAlias = TextPart | ReasoningPart | FilePart | DataPart | ToolCallPart
"""Any of the parts of a `Message`."""


def _parts(parts: str | Iterable[Part]) -> tuple[Part, ...]:
    return (TextPart(parts),) if isinstance(parts, str) else tuple(parts)


@untracked
@frozen
class Message:
    """What one speaker said. It cannot be changed, nor can the data in it.

    `parts` may be given as plain text. An assistant message is one whole turn, tool calls included,
    and has that turn's id. A turn that failed or was stopped before any output adds none.
    """

    role: Role
    """`user`, `assistant`, `system` or `event`. An event is something that happened, and reaches a
    provider as a user's message that says so.
    """
    parts: tuple[Part, ...] = field(converter=_parts)
    id: str = field(factory=new_id, kw_only=True)
    """Unique in its conversation. By default it is generated."""
    context: Mapping[str, JSON] | None = field(
        default=None, kw_only=True, repr=False, converter=frozen_data
    )
    """The JSON data that it was sent with."""
    user_id: str | None = field(default=None, kw_only=True)
    """Who sent it."""
    name: str | None = field(default=None, kw_only=True, repr=False)
    """The sender's name, which the model sees."""
    key: str | None = field(default=None, kw_only=True, repr=False)
    """The key that it was sent with."""
    metadata: Mapping[str, JSON] = field(
        default=EMPTY, kw_only=True, repr=False, converter=frozen_data
    )
    """JSON data. The runtime puts `turn_id` here, and reads no key of yours. An answer also has
    `provider`, `started_at` and `finished_at` (milliseconds since the epoch), `outcome`, `usage`,
    `finish_reason` and `status`: `complete`, `aborted`, `timed-out`, `failed` or `interrupted`.
    It has `standby` if a provider answered in place of one that failed or was too busy.
    """
    set_aside: str | None = field(default=None, kw_only=True)
    """Why it enters no prompt, if it does not. `metadata["set_aside"]` repeats this."""

    @property
    def text(self) -> str:
        """Its text parts, joined."""
        return "".join([part.text for part in self.parts if type(part) is TextPart])

    def steps(self) -> list[tuple[Part, ...]]:
        """The parts, grouped by model reply. A reply's tool results belong right after it."""
        return [tuple(parts) for _, parts in groupby(self.parts, lambda part: part.step)]


_SMALL = 4096
_pack_metadata = packer(Message, "metadata")
_pack_args = packer(ToolCallPart, "args", _SMALL)
_pack_result = packer(ToolCallPart, "result", _SMALL)
_pack_data = packer(Opaque, "data", _SMALL)


def packed(message: Message) -> Message:
    """An equal message that is cheaper to keep for long."""
    if ToolCallPart in map(type, message.parts):
        message = evolve(message, parts=map(_packed_part, message.parts))
    return _pack_metadata(message)


def _packed_part(part: Part) -> Part:
    if type(part) is not ToolCallPart:
        return part
    return _pack_args(_pack_result(evolve(part, opaque=part.opaque and _pack_data(part.opaque))))
