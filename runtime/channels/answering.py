"""One turn, as a chat sees it: typing, a text that grows, any buttons, and any files.

This is a `deliver` function, so it may be cut off anywhere and called again, in any process. Each
new post is saved at once, and the next call makes those that it finds say what they should.

A death can still fall between making a post and saving its id, and not every platform lets a bot
find that post again. So no post is made with unfinished text. It is made with `words.WORKING`, and
gets the text by an edit once it is saved.
"""

import base64
import json
import math
import mimetypes
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

import trio
from attrs import Factory, asdict, define

from greenroom.actors import commands
from greenroom.actors.attachments import Attachments, FileGone
from greenroom.actors.config.options import Options
from greenroom.actors.queue.views import PendingInput, State
from greenroom.actors.runs.delivery import Delivery
from greenroom.actors.runs.events import ToolCall, ToolInput, ToolResult, standing
from greenroom.actors.store import Query
from greenroom.providers.data import JSON
from greenroom.providers.errors import AbortError
from greenroom.providers.log import log as logger
from greenroom.providers.messages import FilePart, Message, Role

from ..approvals import pending_inputs
from ..supervisor import Supervisor
from . import words
from .contract import Channel, Post, Refused
from .markdown import split
from .writer import Writer, digest

_TYPING = 4.0
"""Seconds after which the sign of typing is renewed."""
_LOOK = 1.25
"""The most seconds between two looks at the turn."""


@define
class _Saved:
    posts: list[str] = Factory(list)
    """The ids of the posts that hold the text from `start` on."""
    start: int = 0
    """The text before this stands above a question, and is not touched again."""
    made: int = 0
    """How many posts of text there have been, from which the next one has its nonce."""
    unsure: bool = False
    """That next one may have been made."""
    asked: dict[str, list[str]] = Factory(dict)
    """By `question_id`: the post, the call and its tool, for as long as the buttons are shown."""
    files: int = 0


def question_id(turn_id: str, call_id: str, args: Mapping[str, JSON]) -> str:
    """In a button's data, so that a press can approve only what was shown."""
    return digest(turn_id, call_id, json.dumps(args, sort_keys=True))


class Answer:
    def __init__(
        self,
        delivery: Delivery,
        channel: Channel,
        writer: Writer,
        supervisor: Supervisor,
        options: Options,
    ) -> None:
        self._delivery, self._channel, self._writer = delivery, channel, writer
        self._supervisor, self._options = supervisor, options
        self._log = delivery.run._log
        self._chat = delivery.conversation_id.partition(":")[2]
        self._ids = {"conversation_id": delivery.conversation_id, "turn_id": self._log.turn_id}
        self._saved = _Saved(**json.loads(json.dumps(delivery.saved or {})))
        self._shown: dict[str, Post] = {}
        """What each post says, where that is known."""
        self._drafts = True
        """Until somebody deletes one."""
        self._events_read, self._acted = 0, False
        self._waiting: dict[str, ToolInput] = {}
        self._results: dict[str, ToolResult] = {}

    async def deliver(self) -> None:
        try:
            if self._saved.unsure:
                await self._add(self._writer.placeholder)
                await self._save()
            await self._follow()
            await self._finish()
        except Refused as refused:
            if refused.kind in ("later", "token"):
                raise
            logger.warning("answer refused", **self._ids, why=str(refused))
            if refused.kind == "content":
                with suppress(Refused):
                    await self._say(words.UNSENT)

    async def _follow(self) -> None:
        """Keep up with the turn until it ends, by a look now and then, and never for each delta."""
        # A little over the gap, so that the chat's budget has come back by the next look.
        look = min(1.1 * self._channel.pace.chat, _LOOK)
        self._log.hurry(look)
        chat, writer, saved = self._chat, self._writer, self._saved
        shown, typed, first = "", -math.inf, True
        while not self._log.done:
            waits = await self._keep_questions()
            text = self._text()[saved.start :]
            # With no draft at the first look, a quick answer is posted whole.
            behind = self._drafts and not first and text != shown and text.strip()
            if waits or (behind and writer.take_draft(chat)):
                await self._show(shown := text, draft=not waits)
            elif not saved.posts and trio.current_time() > typed + _TYPING:
                typed = trio.current_time()
                await writer.typing(chat)
            first = False
            if self._read_calls():
                continue  # A reader of a turn that waits for a person gets unwound, so ask first.
            with trio.move_on_after(look), suppress(Exception):  # `_finish` tells how it ended.
                await self._delivery.run.result()

    async def _finish(self) -> None:
        answer, note = None, ""
        try:
            result = await self._delivery.run.result()
            answer = result.message
        except Exception as error:
            note = words.about(error)
            if not isinstance(error, AbortError):
                logger.warning("turn failed", **self._ids, error=words.for_the_log(error))
        await self._keep_questions()
        text = self._text()[self._saved.start :]
        state = await self._state_after(answer)
        files = _files(self._own(state, "event") + ([answer] if answer else []))
        if not (note or text.strip() or files or self._acted) and self._own(state, "user"):
            note = words.NO_ANSWER
        await self._show(text, note, last=not (files or state.pending_inputs))
        await self._upload(files)
        for call in await self._for_approvers(state):
            await self._ask(call, keep=False)

    async def _state_after(self, answer: Message | None) -> State:
        """The store need not be asked if the actor has seen the turn end."""
        actor = self._supervisor.actor(self._delivery.conversation_id)
        state = actor.state(self._options)
        if answer and state and state.messages[-1:] == (answer,):
            return state
        return cast(State, await actor.call(commands.GetState(self._options)))

    def _own(self, state: State, role: Role) -> list[Message]:
        turn_id = self._log.turn_id
        return [
            m for m in state.messages if m.role == role and m.metadata.get("turn_id") == turn_id
        ]

    # Text

    def _text(self) -> str:
        return "".join([delta.text for delta in standing(self._log.events)])

    async def _show(
        self, text: str, note: str = "", *, draft: bool = False, last: bool = False
    ) -> None:
        """Make the posts say `text`, and then `note`. With `last`, the delivery ends after this."""
        saved, chat = self._saved, self._chat
        wanted = self._channel.render(text) + ([Post(note, plain=True)] if note else [])
        place = 0
        while place < len(wanted):
            post = wanted[place]
            if place == len(saved.posts):
                if draft and saved.posts and self._channel.has_nonces:
                    saved.unsure = True  # If the model begins again, it may not get this far.
                    await self._save()
                await self._add(self._writer.placeholder if draft else post)
                if not (last and len(saved.posts) == len(wanted)):
                    await self._save()
            id = saved.posts[place]
            if self._shown.get(id) == post or await self._writer.edit(chat, id, post):
                self._shown[id], place = post, place + 1
                continue
            await self._writer.delete(chat, id)  # It may be there still, but closed to edits.
            saved.posts.remove(id)
            self._drafts = False
            if draft:
                return
        while len(saved.posts) > len(wanted):
            await self._writer.delete(chat, saved.posts[-1])
            saved.posts.pop()
            await self._save()

    async def _add(self, post: Post) -> None:
        saved = self._saved
        id = await self._post(post, digest(self._log.turn_id, saved.made))
        self._shown[id] = post
        saved.posts.append(id)
        saved.made, saved.unsure = saved.made + 1, False

    async def _say(self, sentence: str) -> None:
        nonce = digest(self._log.turn_id, sentence)
        await self._post(Post(sentence, plain=True), nonce)

    async def _post(self, post: Post, nonce: str) -> str:
        return await self._writer.post(self._chat, post, nonce, again=self._delivery._again)

    async def _save(self) -> None:
        await self._delivery.save(asdict(self._saved))

    # Approvals

    def _read_calls(self) -> bool:
        """Note what has become of the turn's tool calls. True if one began or ceased to wait."""
        before, events = dict(self._waiting), self._log.events[self._events_read :]
        self._events_read += len(events)
        for event in events:
            if type(event) is ToolCall:
                self._acted = True
            elif type(event) is ToolInput:
                self._waiting[event.call_id] = event
            elif type(event) is ToolResult:
                self._waiting.pop(event.call_id, None)
                self._results[event.call_id] = event
        return self._waiting != before

    async def _keep_questions(self) -> bool:
        """Put buttons up for the calls that wait, and take the others down. True if any waits."""
        self._read_calls()
        saved, waiting, results = self._saved, self._waiting, self._results
        over = self._log.complete and isinstance(self._log.error, Exception | None)
        for question, (id, call_id, name) in [(q, a) for q, a in saved.asked.items() if a]:
            if over or (call_id in results and call_id not in waiting):
                ran = call_id in results and results[call_id].error is None
                verdict = f"{words.APPROVED if ran else words.NOT_DONE}: {name}"
                await self._writer.edit(self._chat, id, Post(verdict, plain=True))
                saved.asked[question] = []
                await self._save()
        for call in waiting.values():
            if call.approval and not self._log.done:
                await self._ask(call, keep=True)
        return bool(waiting)

    async def _ask(self, call: ToolInput | PendingInput, *, keep: bool) -> None:
        """With `keep`, this delivery takes the buttons down again. Otherwise a press does."""
        saved, question = self._saved, question_id(self._log.turn_id, call.call_id, call.args)
        if question in saved.asked:
            return
        if keep:  # What the model says afterwards belongs below the question.
            await self._show(text := self._text()[saved.start :])
            saved.start, saved.posts = saved.start + len(text), []
        args = json.dumps(call.args, ensure_ascii=False, indent=1)
        asking = words.QUESTION.format(name=call.name, args=args)
        # Half a post leaves room for the platform's escaping.
        pieces = split(asking, self._channel.longest // 2, markdown=False)
        for number, piece in enumerate(pieces, 1):
            buttons = {words.APPROVE: f"y:{question}", words.REJECT: f"n:{question}"}
            post = Post(piece, plain=True, buttons=buttons if number == len(pieces) else {})
            id = await self._post(post, digest(question, number))
        saved.asked[question] = [id, call.call_id, call.name] if keep else []
        await self._save()

    async def _for_approvers(self, state: State) -> list[PendingInput]:
        """This turn's calls that wait for a third party, unless the chat can hold no such party."""
        calls = [c for c in state.pending_inputs if c.background and c.turn_id == self._log.turn_id]
        services, name = self._supervisor.services, self._delivery.conversation_id
        loaded = await services.store.load(name, 0) if calls else None
        if loaded and (owner := loaded.record.user_id):
            theirs = await pending_inputs(services, Query(prefix=name, user_id=owner), owner)
            return [call for call in calls if call in theirs]
        return calls

    # Files

    async def _upload(self, files: list[FilePart]) -> None:
        saved = self._saved
        for file in files[saved.files :]:
            name = file.filename or f"file{mimetypes.guess_extension(file.media_type) or ''}"
            nonce = digest(self._log.turn_id, "file", saved.files)
            try:
                holder = Message("user", [file])
                [whole] = await Attachments(self._supervisor.services.store).whole([holder])
                await self._writer.upload(self._chat, _content(_files([whole])[0]), name, nonce)
            except FileGone:
                pass
            except Refused as refused:
                if refused.kind in ("later", "token"):
                    raise
                logger.warning("file refused", **self._ids, why=str(refused))
                await self._say(words.FILE_UNSENT)
            saved.files += 1
            await self._save()


def _files(messages: list[Message]) -> list[FilePart]:
    return [part for message in messages for part in message.parts if type(part) is FilePart]


def _content(file: FilePart) -> bytes:
    return base64.b64decode(file.url.partition(",")[2])
