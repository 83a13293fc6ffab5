"""The `Step` that a provider is handed: one reply, written into the turn's answer."""

from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from functools import partial
from operator import attrgetter
from typing import Literal, get_args

from attrs import evolve, fields

from greenroom.providers import answer_files, repair
from greenroom.providers.contract import FinishReason, Session, Setup
from greenroom.providers.data import EMPTY, JSON, freeze, whole
from greenroom.providers.dispatch.ask import Attempt
from greenroom.providers.errors import ArgumentError, GreenroomError, LimitError, ProviderError
from greenroom.providers.messages import (
    CallState,
    FilePart,
    Message,
    Opaque,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    Usage,
)

from ..config.options import SUBMIT
from ..inputs.files import File, file_parts
from ..runs.answer import Answer, Prose
from ..runs.events import Status
from .calls import Calls

_REASONS = get_args(FinishReason)
_counts = attrgetter(*(field.name for field in fields(Usage) if field.name != "cost"))


def _countable(usage: Usage) -> bool:
    """What fails this would lower a bill, or be refused by the store with the whole answer."""
    for count in _counts(usage):
        if count is not None and not (isinstance(count, int) and 0 <= count < 10**12):
            return False
    cost = usage.cost
    return cost is None or (isinstance(cost, Decimal) and cost.is_finite() and 0 <= cost < 10**9)


class Reply:
    __slots__ = (
        "_answer",
        "_attempt",
        "_calls",
        "_provider",
        "_room",
        "_write",
        "called",
        "messages",
        "open",
        "setup",
        "submit",
        "submitted",
        "unseen",
    )

    def __init__(
        self,
        answer: Answer,
        calls: Calls | None,
        attempt: Attempt,
        setup: Setup,
        messages: Sequence[Message],
        unseen: Sequence[Message],
    ) -> None:
        self.setup = setup
        self.messages = answer_files.shown_to(attempt.provider, messages)
        self.unseen = answer_files.shown_to(attempt.provider, unseen)
        self.open, self.called = True, False
        self.submit: Callable[[ToolCallPart], Awaitable[str | None]] | None = None
        """Set if the turn has a schema. It takes a `submit_result` call, or says what is wrong."""
        self.submitted: ToolCallPart | None = None
        """Such a call is the answer, and no reader or history sees it as a call."""
        self._answer = answer
        self._write: Callable[[Prose, str], None] = answer.write
        self._attempt = attempt
        self._calls = calls
        self._provider = attempt.provider.id
        self._room = setup.limits.response_bytes

    @property
    def may_call(self) -> bool:
        return bool(self._calls and self._calls.may_call)

    @property
    def retried(self) -> bool:
        return self._attempt.retried

    @property
    def awaits_person(self) -> bool:
        return bool(self._calls and self._calls.asking)

    @property
    def pace(self) -> float:
        return self._answer.log.pace

    def receive(self, session: Session) -> Awaitable[None]:
        """Have `session` write this reply."""
        return session.step(self)

    def _in_order(self, write: Callable[[], None]) -> None:
        """Add something other than text to the answer, after the text that came before it."""
        write()

    def text(self, delta: str, kind: Prose = TextPart) -> None:
        if not isinstance(delta, str):
            raise self._misused(f"a {type(delta).__name__} as a delta", "a str")
        if self.open:
            self._spend(len(delta))
            self._write(kind, delta)

    def reasoning(self, delta: str) -> None:
        self.text(delta, ReasoningPart)

    def _misused(self, given: str, wanted: str) -> ProviderError:
        """Unchecked, such a value would fail far from its cause, or be stored."""
        return ProviderError(f'"{self._provider}" wrote {given}: its code must give {wanted}.')

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            limits = self.setup.limits
            limits.check("response_bytes", limits.response_bytes - self._room, "The model's reply")

    def seal(self, kind: Literal["text", "reasoning"], opaque: JSON = None) -> None:
        if self.open:
            self._answer.seal(TextPart if kind == "text" else ReasoningPart, self._own(opaque))

    def file(self, url: str, *, filename: str | None = None, opaque: JSON = None) -> None:
        if not isinstance(url, str):
            raise self._misused(f"a {type(url).__name__} as a file", "a data: URL")
        if not self.open:
            return
        self._spend(len(url))
        try:
            [part] = file_parts([File(url, filename=filename)], self.setup.limits)
        except ArgumentError:
            self.status("The model made a file of a kind that cannot be kept")
        else:
            part = evolve(part, opaque=Opaque(self._provider, opaque))
            self._in_order(partial(self._answer.file, part))

    def discard(self) -> None:
        if self.open:
            self.submitted = None
            self._answer.discard()

    def call(
        self, name: str, args: JSON, *, call_id: str | None = None, opaque: JSON = None
    ) -> None:
        if not self.open:
            return
        call = self._part(name, args, call_id, opaque)
        if self.submit and call.name == SUBMIT:
            self.submitted = self.submitted or call
        else:
            self._in_order(partial(self._answer.request, call))

    async def run_tool(self, name: str, args: JSON) -> ToolCallPart:
        call = self._part(name, args)
        if not self.open or self._answer.closed or not self._calls:
            return ToolCallPart("", call.name, call.args, "error", error="The turn is over.")
        self.called = True
        async with self._attempt.slot_released():
            if self.submit and call.name == SUBMIT:
                error = await self.submit(call)
                state: CallState = "error" if error else "done"
                return evolve(call, state=state, result=None if error else "Accepted.", error=error)
            self._answer.request(call)
            call = await self._calls.run_now()
        files, shown = answer_files.files_of(call, self._answer.parts()), self.files_of(call)
        return answer_files.lacking(call, [file for file in files if file not in shown])

    def files_of(self, call: ToolCallPart) -> Sequence[FilePart]:
        files = answer_files.files_of(call, self._answer.parts())
        return [f for f in files if answer_files.takes(self._attempt.provider.capabilities, f)]

    def _part(
        self, name: str, args: JSON, call_id: str | None = None, opaque: JSON = None
    ) -> ToolCallPart:
        """A call as it will be recorded: repaired, or with its error if it is past repair."""
        self._spend(len(args) if isinstance(args, str) else 1)
        schemas = {tool.name: tool.schema for tool in self.setup.tools}
        name, error = repair.tool_name(whole(name)[:128], schemas), None
        try:
            if isinstance(args, str):
                args = repair.read_json(args) if args.strip() else None
            args = repair.arguments(args, schemas.get(name, EMPTY))
            args = freeze({} if args is None else args, "It", self.setup.limits.nesting)
            if not isinstance(args, dict):
                error = "The arguments must be a JSON object, so the tool did not run."
        except (LimitError, RecursionError):
            error = "The arguments are nested too deeply, so the tool did not run."
        except (ValueError, GreenroomError):
            error = "The arguments are not JSON, or were cut off, so the tool did not run."
        return ToolCallPart(
            str(call_id or ""),
            name or "unnamed",
            EMPTY if error else args,
            error=error,
            opaque=self._own(opaque),
        )

    def _own(self, data: JSON) -> Opaque | None:
        return None if data is None else Opaque(self._provider, data)

    def usage(self, usage: Usage) -> None:
        if not (isinstance(usage, Usage) and _countable(usage)):
            raise self._misused("usage that cannot be counted", "a Usage of whole numbers")
        if self.open:
            self._answer.report(usage)

    def finish(self, reason: FinishReason) -> None:
        if reason not in _REASONS:
            raise self._misused("an unknown finish reason", f"one of {', '.join(_REASONS)}")
        if self.open and not self._answer.closed:
            self._answer.finish_reason = reason

    def status(self, message: str, done: int | None = None, total: int | None = None) -> None:
        if self.open:
            self._answer.emit(Status, whole(message), done, total)
