"""Telegram, on aiogram, by long polling."""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, ClassVar

from aiogram import Bot, exceptions, types
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import PRODUCTION, TelegramAPIServer
from aiogram.methods import TelegramMethod
from aiogram.methods.base import Response
from aiogram.utils.token import TokenValidationError, validate_token
from aiohttp import JsonPayload
from pydantic import Field
from telegramify_markdown import MessageEntity, convert

from greenroom.providers.errors import ArgumentError
from greenroom.providers.log import log

from .contract import (
    Allow,
    Attachment,
    Channel,
    Hear,
    Incoming,
    Pace,
    Post,
    Press,
    Refused,
    Transcribe,
    checked_token,
)
from .markdown import best_cut, split, units
from .writer import root

_PAGE = 100
"""Updates that Telegram shows beyond the last acknowledged one."""
_PATIENCE = 1.0
"""Seconds for which an update that is not yet stored may keep those past the page waiting."""
_MOST_SAVED = 1000
"""How many such updates may be put by. Past that, the bot has more than it can take."""
_MOST_ENTITIES = 100
"""Telegram ignores any more in one message."""
_NO_PREVIEW = {"is_disabled": True}
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_LINK = rf"\bhttps?://(?:{_LABEL}\.){{1,8}}[a-z]{{2,24}}/[\w./@%-]*"
"""An `@` in a link pings nobody, but only if the link is so well formed that Telegram sees one."""
_MENTION = re.compile(rf"{_LINK}|(?<![^\W_])(@)(?=\w)", re.ASCII)
_WORD = re.compile(r"[^\W_]+")
_MARKUP = re.compile(r"(?m)^[ \t>]*\d+[.)] |\[[xX]\] |&\w+;")
"""Markup that looks like words: a list's numbers, a ticked box and a named character."""
_MOST_GROWTH = 4
"""A table's rows are filled and padded to its widest, so a few kB of one can make 250 posts."""
_LESS_THAN = "\ufdd0"
"""Stands in for `<`, since the library drops whatever looks like HTML, such as `List<int>`."""


class _Call(TelegramMethod[Any]):
    """Any method, with plain data in and out.

    For a typed one, aiogram builds a schema of the response that stalls the loop for tenths of a
    second, and fails a whole page of updates if one of them does not fit it.
    """

    __returning__ = object
    _response: ClassVar[Any] = Response[object]
    """Pydantic's cache of these is weak, so without this it would be built again and again."""
    method: str = Field(exclude=True)

    @property
    def __api_method__(self) -> str:  # type: ignore[override]
        return self.method


class _Session(AiohttpSession):
    def build_form_data(self, bot: Bot, method: TelegramMethod[Any]) -> Any:
        """Only a file needs a form, which takes several times as long to encode as JSON does."""
        fields = {name: value for name, value in (method.model_extra or {}).items() if value}
        if type(method) is _Call and types.BufferedInputFile not in map(type, fields.values()):
            return JsonPayload(fields)
        return super().build_form_data(bot, method)


class Telegram(Channel):
    """A Telegram bot, with the token from BotFather. See `Channel` for the other arguments.

    `api_url` names another Bot API server. Raises `ArgumentError` for what is no token.
    """

    platform, longest, exclusive = "telegram", 4096, True
    pace = Pace(chat=1, group=3.4, per_second=25, drafts_per_second=10)

    def __init__(
        self,
        token: str,
        *,
        assistant: str,
        allow: Allow,
        transcribe: Transcribe | None = None,
        api_url: str | None = None,
    ) -> None:
        super().__init__(assistant=assistant, allow=allow, transcribe=transcribe)
        self._token = checked_token(token, "The Telegram token")
        self._api = TelegramAPIServer.from_base(api_url) if api_url else PRODUCTION
        try:
            validate_token(self._token)
        except TokenValidationError:
            raise ArgumentError("A Telegram token looks like 123456:ABC: copy it again.") from None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        # With a limit on connections, slow chats could take them all.
        async with Bot(self._token, session=_Session(api=self._api, limit=0)) as self._bot:
            try:
                self._me = await self._bot.get_me()
            except exceptions.TelegramNotFound:
                raise Refused("token", "Not Found") from None
            yield

    async def _call(self, method: str, **fields: Any) -> Any:
        return await self._bot(_Call(method=method, **fields))

    def is_group(self, chat: str) -> bool:
        return chat.startswith("-")

    def refusal(self, error: Exception) -> Refused | None:
        name = type(error).__name__
        match error:
            case exceptions.TelegramRetryAfter():
                return Refused("later", name, retry_after=error.retry_after)
            case exceptions.TelegramUnauthorizedError():
                return Refused("token", "Unauthorized")
            case exceptions.TelegramConflictError():
                return Refused("later", "A webhook, or a program on another store, has this bot.")
            case exceptions.TelegramForbiddenError() | exceptions.TelegramMigrateToChat():
                return Refused("closed", name)
            case exceptions.TelegramBadRequest() | exceptions.TelegramEntityTooLarge():
                gone = re.search("message to .* not found|can't be edited", error.message)
                return Refused("gone" if gone else "content", name)
            case exceptions.TelegramAPIError():
                return Refused("later", name)
        return None

    # In

    async def listen(self, hear: Hear) -> None:
        """Asking from an offset acknowledges all before it, so that stays at the oldest update
        that is not yet stored, and what follows it is seen again and passed over.

        If a whole page gathers behind a slow one, the other chats would have to wait. Then those
        that are not yet stored are saved as they came, and the page is acknowledged.
        """
        saved = hear.saved or []
        taken = {update["update_id"]: self._take(update, hear) for update in saved}
        offset, oldest, since = None, None, 0.0

        def unstored(updates: list[Any]) -> list[Any]:
            return [update for update in updates if not taken[update["update_id"]].done()]

        while True:
            kinds = ["message", "callback_query"]
            page = await self._call(
                "getUpdates",
                offset=offset,
                limit=_PAGE,
                timeout=1 if saved else 25,
                allowed_updates=kinds,
            )
            known = {update["update_id"]: update for update in saved + page}
            taken = {id: taken[id] if id in taken else self._take(known[id], hear) for id in known}
            if slow := unstored(page):
                await asyncio.wait([taken[each["update_id"]] for each in slow], timeout=0.25)
            slow, keep = unstored(page), unstored(saved)
            if slow and slow[0] != oldest:
                offset, oldest, since = slow[0]["update_id"], slow[0], time.monotonic()
            crowded = len(page) == _PAGE and time.monotonic() > since + _PATIENCE
            if crowded and len(keep) < _MOST_SAVED:
                slow, keep = [], unstored(list(known.values()))
            if keep != saved:
                await hear.save(saved := keep)
            if page and not slow:
                offset = page[-1]["update_id"] + 1

    def _take(self, data: Any, hear: Hear) -> asyncio.Future[Any]:
        try:
            update = types.Update.model_validate(data)
        except ValueError:
            log.warning("update not understood", platform=self.platform)
            return asyncio.gather()
        if (query := update.callback_query) and query.message:
            chat, post = _chat_of(query.message), str(query.message.message_id)
            press = Press(chat=chat, post=post, user=str(query.from_user.id), data=query.data or "")
            return asyncio.create_task(self._acknowledge(query.id, hear(press)))
        message = update.message and self._incoming(update.message)
        return hear(message) if message else asyncio.gather()  # Which is done already.

    async def _acknowledge(self, query: str, told: asyncio.Future[str]) -> None:
        with suppress(exceptions.AiogramError):
            await self._call("answerCallbackQuery", callback_query_id=query, text=await told)

    def _incoming(self, message: types.Message) -> Incoming | None:
        sender = message.sender_chat or message.from_user
        if sender is None or (isinstance(sender, types.User) and sender.is_bot):
            return None
        replied = message.reply_to_message
        if replied and replied.forum_topic_created:  # Every message of a topic replies to this.
            replied = None
        mention = rf"(?i)@{re.escape(self._me.username or '')}\b"
        text, mentions = re.subn(mention, "", _text(message))
        text = "/start" if text.startswith("/start ") else text.strip()  # From a deep link.
        to_me = replied and replied.from_user and replied.from_user.id == self._me.id
        quote = message.quote or replied
        return Incoming(
            chat=_chat_of(message),
            id=f"{self._me.id}:{message.message_id}",  # Each bot's chat counts from 1.
            user=str(sender.id),
            name=sender.full_name,
            text=text,
            group=message.chat.type != "private",
            addressed=bool(mentions or to_me or text in ("/stop", "/new", "/start")),
            files=[*self._files(message), *(self._files(replied) if replied and not to_me else ())],
            quote=(quote.text or getattr(quote, "caption", None)) if quote else None,
            album=message.media_group_id,
        )

    def _files(self, message: types.Message) -> list[Attachment]:
        photo = message.photo[-1] if message.photo else None
        sound = message.voice or message.audio
        file = photo or sound or message.document or message.video or message.video_note
        if file is None:
            return []
        attachment = Attachment(
            read=partial(self._download, file.file_id),
            media_type=getattr(file, "mime_type", None),
            filename=getattr(file, "file_name", None),
            size=file.file_size or 0,
            voice=file is sound,
        )
        return [attachment]

    async def _download(self, file_id: str) -> bytes:
        stream = await self._bot.download(file_id, timeout=100)
        return stream.read() if stream else b""

    # Out

    def render(self, markdown: str) -> list[Post]:
        lines = markdown.splitlines()
        most = _MOST_GROWTH * len(markdown) + self.longest
        if max([line.count("|") for line in lines], default=0) * len(lines) > most:
            return self._as_written(markdown)
        text, entities = convert(markdown.replace("<", _LESS_THAN), latex_escape=False)
        text = text.replace(_LESS_THAN, "<")
        # Any other link could be a mention, or would be refused.
        entities = [e for e in entities if e.url is None or re.match("https?://", e.url)]
        if not text.strip() or len(text) > most:
            return self._as_written(markdown)
        if text != markdown and _loses_words(markdown, text, entities):
            return self._as_written(markdown)
        return _posts(text, entities, self.longest)

    def _as_written(self, markdown: str) -> list[Post]:
        return [Post(piece, plain=True) for piece in split(markdown, self.longest, markdown=False)]

    async def post(self, chat: str, post: Post, nonce: str) -> str:
        return str(
            (await self._call("sendMessage", **_place(chat), **_content(post)))["message_id"]
        )

    async def edit(self, chat: str, id: str, post: Post) -> None:
        try:
            await self._call("editMessageText", chat_id=root(chat), message_id=id, **_content(post))
        except exceptions.TelegramBadRequest as error:
            if "not modified" not in error.message:
                raise

    async def delete(self, chat: str, id: str) -> None:
        await self._call("deleteMessage", chat_id=root(chat), message_id=id)

    async def upload(self, chat: str, data: bytes, filename: str, nonce: str) -> None:
        file = types.BufferedInputFile(data, filename)
        if filename.lower().endswith((".jpg", ".jpeg", ".png", ".webp")):
            with suppress(exceptions.TelegramBadRequest):  # Too large or too narrow for a photo.
                await self._call("sendPhoto", photo=file, **_place(chat))
                return
        await self._call("sendDocument", document=file, **_place(chat))

    async def typing(self, chat: str) -> None:
        await self._call("sendChatAction", action="typing", **_place(chat))


def _text(message: types.Message) -> str:
    """What has no text of its own is put into words, so that it does not go unanswered."""
    if message.sticker:
        return message.sticker.emoji or "[a sticker]"
    if place := message.location:
        return f"[a place: {place.latitude}, {place.longitude}]"
    if message.contact or message.poll or message.dice or message.story:
        return f"[a {types.ContentType(message.content_type).value}]"
    return message.text or message.caption or ""


def _chat_of(message: types.MaybeInaccessibleMessageUnion) -> str:
    """Each topic is a conversation of its own."""
    if isinstance(message, types.Message) and message.is_topic_message:
        return f"{message.chat.id}/{message.message_thread_id}"
    return str(message.chat.id)


def _place(chat: str) -> dict[str, Any]:
    id, _, topic = chat.partition("/")
    return {"chat_id": id, "message_thread_id": int(topic) if topic.isdecimal() else None}


def _content(post: Post) -> dict[str, Any]:
    row = [{"text": label, "callback_data": data} for label, data in post.buttons.items()]
    entities = post.formatting or []
    return {
        "text": _without_mentions(post.text, [e for e in entities if e["type"] in ("code", "pre")]),
        "entities": entities,
        "link_preview_options": _NO_PREVIEW,
        "reply_markup": {"inline_keyboard": [row]} if row else None,
    }


def _without_mentions(text: str, code: list[Any]) -> str:
    """Telegram pings any `@name` outside code. The wide sign keeps the entities' offsets."""

    def harmless(match: re.Match[str]) -> str:
        at = units(text[: match.start()])
        if not match[1] or any(0 <= at - each["offset"] < each["length"] for each in code):
            return match[0]
        return "\N{FULLWIDTH COMMERCIAL AT}"

    return _MENTION.sub(harmless, text) if "@" in text else text


def _posts(text: str, entities: list[MessageEntity], longest: int) -> list[Post]:
    """The library's own splitting cuts through words, and heeds no limit on entities."""
    ahead = deque(sorted(entities, key=attrgetter("offset")))
    posts, own, at, start = [], list[MessageEntity](), 0, 0
    while at < len(text):
        own = [each for each in own if each.offset + each.length > start]
        near = [*own, *islice(ahead, _MOST_ENTITIES + 1)]
        surplus = [each.offset - start for each in near[_MOST_ENTITIES:]]
        # A code block that one post can hold is not cut.
        blocks = [
            each.offset - start
            for each in near
            if each.type == "pre" and each.length <= longest < each.offset + each.length - start
        ]
        room = max(2, min([longest, *surplus, *blocks]))
        piece = text[at : at + room + 1]
        piece = piece if units(piece) <= room else piece[: best_cut(piece, room)]
        end = start + units(piece)
        while ahead and ahead[0].offset < end:
            own.append(ahead.popleft())
        if piece.strip():
            spans = [(e, max(e.offset, start), min(e.offset + e.length, end)) for e in own]
            clipped = [e.to_dict() | {"offset": a - start, "length": b - a} for e, a, b in spans]
            posts.append(Post(piece, formatting=[each for each in clipped if each["length"]]))
        at, start = at + len(piece), end
    return posts


def _loses_words(markdown: str, text: str, entities: list[MessageEntity]) -> bool:
    """Markdown hides some text, such as a table's surplus cells or an unused link definition."""
    kept = " ".join([text, *(entity.url or entity.language or "" for entity in entities)])
    written = {*_WORD.findall(_MARKUP.sub("", markdown))}
    return any(word not in kept for word in written - {*_WORD.findall(kept)})
