"""What every chat bot needs: each message answered once and in order, across restarts.

Greenroom stores a message and its answer. It cannot know whether the answer reached the chat, so an
outbox lists the turns that are not yet fully posted, with the posts made for each so far.
"""

import asyncio
import json
import logging
import signal
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import greenroom
import greenroom.aio

T = TypeVar("T")

OPTIONS: Any = {"system": "You are a helpful chat bot. Write plain text.", "when_busy": "merge"}
EDIT_EVERY = 1.5  # Seconds. Platforms allow about one write a second in a chat.

log = logging.getLogger("bot")


class Platform(Protocol):
    name: str
    longest: int
    """Of one post, in UTF-16 units."""

    @property
    def passing(self) -> tuple[type[Exception], ...]:
        """The errors after which another try may succeed."""

    def escape(self, text: str) -> str: ...
    async def post(self, chat: str, text: str) -> str: ...
    async def edit(self, chat: str, post: str, text: str) -> None: ...
    async def delete(self, chat: str, post: str) -> None: ...


@asynccontextmanager
async def open_relay(platform: Platform, providers: Any = None) -> AsyncIterator["Relay"]:
    """Take up what the last process left. On leaving, finish the answers that are being posted."""
    store = f"sqlite:///{platform.name}.db"
    with closing(Outbox(f"{platform.name}-outbox.db")) as outbox:
        async with (
            asyncio.TaskGroup() as tasks,
            greenroom.aio.open_runtime(providers, store=store, close_on_unload=False) as ai,
        ):
            relay = Relay(ai, platform, outbox, tasks)
            try:
                await relay.recover()
                yield relay
            finally:
                relay.closing = True


class Relay:
    def __init__(
        self, ai: greenroom.Runtime, platform: Platform, outbox: "Outbox", tasks: asyncio.TaskGroup
    ) -> None:
        self.ai, self.platform, self.outbox, self.tasks = ai, platform, outbox, tasks
        self.closing = False
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def conversation(self, chat: str) -> greenroom.Conversation:
        return self.ai.conversation(chat, **OPTIONS)

    async def hear(self, chat: str, text: str, *, key: str, user_id: str, name: str | None) -> None:
        """Have a message answered. Returns once it is stored: the moment to acknowledge it."""
        if text.strip():
            run = self.conversation(chat).send(text, key=key, user_id=user_id, name=name)
            # In a task of its own, since a handler is cancelled when the bot stops.
            self.tasks.create_task(self._answer(chat, run))
            with suppress(greenroom.GreenroomError):  # The chat is told of it.
                await run.accepted()

    async def stop(self, chat: str, *, key: str) -> None:
        if self.outbox.is_new(chat, key):  # Delivered again, it would stop a later answer.
            await self.conversation(chat).stop()

    async def recover(self) -> None:
        after = None
        while page := await self.ai.list_conversations(unfinished=True, after=after):
            for chat in (summary.id for summary in page):
                last = self.conversation(chat).resume()
                try:
                    await last.accepted()
                except greenroom.ArgumentError as error:
                    log.warning("Cannot resume %s: %s", chat, error)
                    continue
                for run in (*last.earlier, last):
                    self.outbox.add(chat, run.turn_id)
            after = page[-1].id
        for chat, turn_id in self.outbox.turns():
            if owed := await self.conversation(chat).attach(turn_id):
                self.tasks.create_task(self._deliver(chat, owed))
            else:
                self.outbox.remove(turn_id)

    async def _answer(self, chat: str, run: greenroom.Run) -> None:
        with suppress(greenroom.GreenroomError):
            await run.accepted()
        if not run.duplicate and self.outbox.add(chat, run.turn_id):
            await self._deliver(chat, run)

    async def _deliver(self, chat: str, run: greenroom.Run) -> None:
        async with self._locks.setdefault(chat, asyncio.Lock()):  # First come, first served.
            if self.closing:
                return
            shown: dict[str, str | None] = dict.fromkeys(self.outbox.posts(run.turn_id))
            try:
                async for text in self._texts(run):
                    if not run.merged:  # Or an earlier message's run has this same answer.
                        await self._show(chat, run.turn_id, text, shown)
            except Exception as error:
                if isinstance(error, (greenroom.AbortError, *self.platform.passing)):
                    return  # The bot is closing. The next process carries on.
                # Say, the bot was blocked, or its post was deleted.
                log.warning("Cannot post in %s: %s", chat, type(error).__name__)
            self.outbox.remove(run.turn_id)

    async def _texts(self, run: greenroom.Run) -> AsyncIterator[str]:
        """What the chat should show, as it changes."""
        text = ""
        try:
            async for text in run.updates(every=EDIT_EVERY):
                yield text.strip() or "…"
        except greenroom.AbortError:
            if self.closing:
                raise
            yield f"{text}\n\n(Stopped.)"
        except greenroom.GreenroomError as error:
            # This one tells what to set up. A provider's error may quote the prompt.
            cause = error if isinstance(error, greenroom.NoProviderError) else type(error).__name__
            log.warning("Turn %s failed: %s", run.turn_id, cause)
            yield f"{text}\n\n(That did not work. Please try again.)"
        else:
            yield text.strip() or "(No answer.)"

    async def _show(self, chat: str, turn_id: str, text: str, shown: dict[str, str | None]) -> None:
        """Make the turn's posts say `text`. `shown` has what each says now, if that is known."""
        platform, posts = self.platform, list(shown)
        pieces = split(platform.escape(text), platform.longest)
        for post, piece in zip(posts, pieces, strict=False):
            if shown[post] != piece:
                await self._insist(platform.edit, chat, post, piece)
                shown[post] = piece
        for piece in pieces[len(posts) :]:
            shown[await self._insist(platform.post, chat, piece)] = piece
            self.outbox.set_posts(turn_id, list(shown))
        for post in posts[len(pieces) :]:  # The model began again, and has less to say so far.
            del shown[post]
            self.outbox.set_posts(turn_id, list(shown))
            await self._insist(platform.delete, chat, post)

    async def _insist(self, call: Callable[..., Awaitable[T]], *args: str) -> T:
        pause = 0.5
        while True:
            try:
                return await call(*args)
            except self.platform.passing as error:
                for _ in range(round(2 * getattr(error, "retry_after", pause)) or 1):
                    if self.closing:
                        raise
                    await asyncio.sleep(0.5)
                pause = min(2 * pause, 30)


class Outbox:
    """It holds ids only, never text. A write blocks, which a chat platform's pace allows."""

    def __init__(self, path: str) -> None:
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.executescript(
            "PRAGMA journal_mode = WAL;"
            "CREATE TABLE IF NOT EXISTS outbox (turn TEXT PRIMARY KEY, chat TEXT, posts TEXT);"
            "CREATE TABLE IF NOT EXISTS commands (chat TEXT, key TEXT, PRIMARY KEY (chat, key))"
        )
        self.close = self._db.close

    def add(self, chat: str, turn: str) -> bool:
        insert = "INSERT OR IGNORE INTO outbox VALUES (?, ?, '[]')"
        return self._db.execute(insert, [turn, chat]).rowcount > 0

    def is_new(self, chat: str, command_key: str) -> bool:
        insert = "INSERT OR IGNORE INTO commands VALUES (?, ?)"
        return self._db.execute(insert, [chat, command_key]).rowcount > 0

    def turns(self) -> list[tuple[str, str]]:
        return self._db.execute("SELECT chat, turn FROM outbox ORDER BY rowid").fetchall()

    def posts(self, turn: str) -> list[str]:
        [posts] = self._db.execute("SELECT posts FROM outbox WHERE turn = ?", [turn]).fetchone()
        return list(json.loads(posts))

    def set_posts(self, turn: str, posts: list[str]) -> None:
        self._db.execute("UPDATE outbox SET posts = ? WHERE turn = ?", [json.dumps(posts), turn])

    def remove(self, turn: str) -> None:
        self._db.execute("DELETE FROM outbox WHERE turn = ?", [turn])


def split(text: str, longest: int) -> list[str]:
    """`text` in pieces of at most `longest` UTF-16 units, cut between lines or words."""
    pieces = []
    while text := text.strip():
        piece = text[:longest].encode("utf-16-le")[: 2 * longest].decode("utf-16-le", "ignore")
        if piece != text:
            cuts = (piece.rfind(gap, len(piece) // 2) for gap in "\n ")
            piece = piece[: next((cut for cut in cuts if cut > 0), None)]
        pieces.append(piece.rstrip())
        text = text[len(piece) :]
    return pieces


async def until_stopped(work: Awaitable[object]) -> None:
    """Await `work` until SIGTERM or Ctrl-C."""
    task = asyncio.ensure_future(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        with suppress(NotImplementedError):  # On Windows.
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
