"""What a client may do with one of its chats. The server's history is the truth.

A client posts its whole copy of the history. Only the last message is read, and of that only a
user's text and files, or their answers to calls that the server has put to them.
"""

from contextlib import suppress

import anyio
from attrs import evolve, frozen
from starlette.exceptions import HTTPException
from starlette.responses import Response

from greenroom.actors.queue.revisions import Stale
from greenroom.actors.queue.views import PendingInput, State
from greenroom.actors.runs.run import Run
from greenroom.providers.data import JSON
from greenroom.providers.errors import ArgumentError, BudgetError, LimitError, OverloadError
from greenroom.providers.messages import Message, ToolCallPart, new_id

from ..conversation import Conversation
from .access import User
from .body import count_values
from .chunks import Held
from .files import Links
from .pages import Backwards, for_the_user, is_interrupted, read_latest, read_page
from .posted import files_of, said, trimmed
from .stream import TurnStream, next_frame
from .ui import from_ui, to_ui
from .versions import with_approval

_PAGE = 100
_MOST_ANSWER_VALUES = 50_000
_VERDICT = 0.1
"""Seconds to wait for a turn to be turned away, while that can still be the response's status."""
_REPEAT = "again-"
"""Begins the id of a message that the server has sent a second time for its user."""


@frozen
class Chat:
    convo: Conversation
    user: User
    seen: str | None = None
    """The version that the client saw, if it named one."""

    async def history(self, before: str | None, links: Links) -> JSON:
        """The latest page, or the one before that message."""
        if before:
            state = await self.convo.state(files=False)
            messages, more = await read_page(self.convo, before, _PAGE)
        else:
            state, messages, more = await read_latest(self.convo, _PAGE)
        approvals = [ask.call_id for ask in for_the_user(state) if ask.approval]
        return {
            "messages": [to_ui(links.in_place_of_files(each), approvals) for each in messages],
            "unfinished": (state.status == "running" or is_interrupted(state)) + state.queued,
            "more": more,
            "version": state.revision,
        }

    def having_seen(self, version: str | None) -> "Chat":
        """This chat, refusing every change if it has moved on from that version."""
        if version is None:
            return self
        return evolve(self, convo=self.convo._having_seen(version), seen=version)

    async def stop(self) -> None:
        # A stop cancels the turn before it writes, which is too early for the store to refuse.
        if self.seen is not None and self.seen != (await self.convo.state(files=False)).revision:
            raise Stale
        await self.convo.stop()

    async def reset(self) -> None:
        # Or a client could rid itself of the system messages that a conversation starts with.
        await self.convo.reset(self.convo._options.handle.messages)

    async def resume(self) -> Response:
        """The latest answer from its start, even if it has ended: the client may lack the end."""
        run = await self.convo.attach()
        return self._stream(run) if run else Response(status_code=204)

    async def post(self, body: dict[str, JSON], *, streams: bool) -> Response:
        """Unless it `streams`, the response says only that the change is stored."""
        match body:
            case {"message": last} | {"messages": [*_, last]} if last is not None:
                pass
            case _:
                last = None
        if body.get("trigger") == "regenerate-message":
            run = await self._regenerate(last and said(last), body.get("messageId"))
        elif isinstance(last, dict) and last.get("role") == "assistant":
            run, held = await self._answer(last)
            return self._stream(run, held) if streams else Response(status_code=202)
        else:
            message, old = said(last), await self._find(body.get("messageId"))
            replace = old.id if old and old.role == "user" else None
            if not (streams or old) and await self._find(message.id):  # An edit has no key.
                return Response(status_code=202)
            run = await self._send(message, replace)
        await run.accepted()
        if not streams:
            return Response(status_code=202)
        if run.duplicate:
            run = await self._once_more(run)
        await _let_in(run)
        return self._stream(run)

    async def _find(self, message_id: JSON) -> Message | None:
        named = isinstance(message_id, str) and message_id.isprintable() and message_id
        return await self.convo.find_message(named, files=False) if named else None

    async def _once_more(self, run: Run) -> Run:
        """A request that was told to try again gets its turn, and not the old refusal."""
        for last in await self.convo.transcript(limit=1, files=False):
            turned_away = last.set_aside in ("overloaded", "budget")
            if turned_away and last.metadata.get("turn_id") == run.turn_id:
                with suppress(ArgumentError):
                    await (again := self.convo.retry()).accepted()
                    return again
        return run

    async def _send(
        self, message: Message, replace: str | None = None, *, interrupt: bool = False
    ) -> Run:
        files = await files_of(message, self.convo, self.convo._supervisor.services.limits)
        # Whoever writes instead of answering a question should not wait for it to expire.
        asked = for_the_user(await self.convo.state(files=False))
        return self.convo.send(
            evolve(message, parts=message.text),
            files=files,
            user_id=self.user.id,
            context=self.user.context,
            when_busy="interrupt" if asked or replace or interrupt else None,
            key=None if replace else message.id,
            replace=replace,
        )

    async def _regenerate(self, posted: Message | None, message_id: JSON) -> Run:
        """Answer again the stored message that was posted, or the last one up to `message_id`."""
        wanted = posted.id if posted else message_id
        found = await self._find(wanted)
        if posted and not found:  # The request that should have brought it never arrived.
            return await self._send(posted)
        if (found and found.role != "user") or not wanted:
            earlier, found = Backwards(self.convo, found.id if found else None), None
            async for message in earlier:
                if message.role == "user":
                    found = message
                    break
        if found and (run := await self._again(found)):
            return run
        raise HTTPException(404, "This chat has no such message to answer again.")

    async def _again(self, question: Message) -> Run | None:
        """An edit would erase the record of what the last answers' tools did, so avoid one."""
        state, since = await self.convo.state(files=False), await self._since(question)
        running = state.status == "running"
        keep = bool(since) and _ran_tools(since, state)
        if keep and not running:
            if state.ending and state.ending.status in ("failed", "timed-out"):
                run = self.convo.retry()
                with suppress(ArgumentError):
                    await run.accepted()
                    return run
            # `regenerate` answers the last message, with the context that it was sent with.
            last = next(m for m in since if m.role in ("user", "event"))
            if last.role == "user" and (last.context or {}) == (self.user.context or {}):
                return self.convo.regenerate()
        if not (whole := await self.convo.find_message(question.id)):
            return None
        if keep:
            repeat = Message("user", whole.parts, id=_REPEAT + new_id())
            return await self._send(repeat, interrupt=running)
        return await self._send(Message("user", whole.parts, id=whole.id), whole.id)

    async def _since(self, question: Message) -> list[Message]:
        """The history from its end back to `question`. Empty if the user has said more since."""
        found = []
        async for message in Backwards(self.convo, None):
            found.append(message)
            if message.id == question.id:
                return found
            repeats = message.id.startswith(_REPEAT) and message.text == question.text
            if message.role == "user" and not repeats:
                break
        return []

    async def _answer(self, message: dict[str, JSON]) -> tuple[Run, Held]:
        """Hand over the answers in the client's copy of a paused turn."""
        steps = from_ui(trimmed(message, "toolCallId")).steps() or [()]
        last_step = [part.call_id for part in steps[-1] if isinstance(part, ToolCallPart)]
        calls = {
            str(p["toolCallId"]): with_approval(p) for p in message["parts"] if "toolCallId" in p
        }
        run = None
        for ask in for_the_user(await self.convo.state(files=False)):
            if ask.turn_id == message["id"] and ask.call_id in last_step:
                run = await self._hand_over(ask, calls[ask.call_id]) or run
        if not run and self.seen is not None:  # Another tab's answer may have been the opposite.
            raise Stale
        # With nothing to hand over, the answer came twice or too late: tell what became of it.
        if last_step and not run:
            run = await self.convo.attach(message["id"])
        if not run:
            raise HTTPException(409, "No turn waits for this message: send a user's message.")
        denied = [id for id, part in calls.items() if _denied(part)]
        return run, Held(calls.keys(), last_step, denied)

    async def _hand_over(self, ask: PendingInput, part: dict[str, JSON]) -> Run | None:
        convo, call_id, by = self.convo, ask.call_id, self.user.id
        match part:
            case {"approval": {"approved": True}} if ask.approval:
                return await convo.approve(call_id, by=by)
            case {"approval": {"approved": False} as approval} if ask.approval:
                reason = str(approval.get("reason") or "The user did not allow it.")
                return await convo.reject_tool_call(call_id, reason, by=by)
            case {"state": "output-available"} if not ask.approval:
                if count_values(part.get("output")) > _MOST_ANSWER_VALUES:
                    raise LimitError(f"A call's output can have {_MOST_ANSWER_VALUES:,} values.")
                return await convo.submit_tool_result(call_id, part.get("output"), by=by)
            case {"state": "output-error", "errorText": str(reason)}:
                return await convo.reject_tool_call(call_id, reason, by=by)
        return None

    def _stream(self, run: Run, held: Held | None = None) -> Response:
        return TurnStream(self.convo, run, held or Held(), operator=self.user.operator)


async def _let_in(run: Run) -> None:
    """Raise the error of a turn that is turned away as it starts, for want of room or money."""
    with anyio.move_on_after(_VERDICT):
        # Not `async for event in run`, after which the whole answer is read delta by delta.
        async for batch in run.batches(every=next_frame()):
            for event in batch:
                if event.type == "error" and isinstance(event.error, OverloadError | BudgetError):
                    raise event.error
                if event.type != "start":
                    return


def _ran_tools(messages: list[Message], state: State) -> bool:
    """In these, or in the answer so far. A call that waits for a person has done nothing yet."""
    so_far = [message for message in state.messages if message.id == state.turn_id]
    waiting = {(ask.turn_id, ask.call_id) for ask in for_the_user(state)}
    return any(
        isinstance(part, ToolCallPart) and (message.id, part.call_id) not in waiting
        for message in (*messages, *so_far)
        for part in message.parts
    )


def _denied(part: dict[str, JSON]) -> bool:
    return isinstance(part.get("approval"), dict) and part["approval"].get("approved") is False
