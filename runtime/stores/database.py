"""What the SQL stores share: the whole contract, on top of a way to run a statement."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

import trio

from greenroom.actors.records import Entry, Receipt, Record, Task
from greenroom.actors.store import Agenda, Change, Connection, Loaded, Query, Signal, Sketch, Use
from greenroom.providers.data import JSON
from greenroom.providers.errors import ArgumentError, StoreError
from greenroom.providers.log import log
from greenroom.providers.messages import Message

from . import rows
from .batch import Batcher, Outage, Prepare, Worker, as_it_is
from .migration import migrate
from .presence import Presence
from .rows import Write, key
from .schema import FORMAT
from .sql import Dialect
from .sql_ledger import SQLLedger
from .sql_overview import SQLOverview

T = TypeVar("T")

_SKETCHES = list[tuple[int, list[tuple[int, Sketch]]]]
_LARGEST = 2**62
_A_DAY = 86_400
_first = itemgetter(0)


class Link(ABC):
    """One connection to a database. Its calls block, and raise `Outage` at their deadline.

    A deadline is a reading of `time.monotonic`. After any other `StoreError`, nothing was changed.
    """

    @abstractmethod
    def format(self, deadline: float) -> int:
        """The store's format, if it is one that is known. A new store is created."""

    @abstractmethod
    def begin_migration(self, deadline: float) -> bool:
        """Begin a transaction that keeps all other writers out. Closing the link undoes it.

        False, after a short wait, if another process is migrating or has just done so.
        """

    @abstractmethod
    def end_migration(self, deadline: float) -> None:
        """Mark the store as of today's format, and commit."""

    @abstractmethod
    def prepare(self, deadline: float) -> None:
        """Get ready to `write`."""

    @abstractmethod
    def read(self, deadline: float, sql: str, *parameters: object) -> str | None:
        """The one value that the query gives, if any."""

    @abstractmethod
    def write(self, deadline: float, writes: Sequence[Write]) -> bool:
        """Run the routine. False, with nothing done, if another writer got in the way."""

    @abstractmethod
    def scrub(self, deadline: float) -> bool:
        """One short try. False if another is needed."""

    @abstractmethod
    def close(self) -> None: ...


def checked_format(found: int, where: str) -> int:
    if not 1 <= found <= FORMAT:
        raise StoreError(
            f"{where} has format {found}, and this version reads up to {FORMAT}: upgrade Greenroom."
        )
    return found


def checked_timeout(timeout: object) -> float:
    if isinstance(timeout, int | float) and 0 < timeout <= _A_DAY:
        return timeout
    raise ArgumentError("A store's timeout must be a number of seconds above 0, a day at most.")


class SQLConnection(Connection):
    """Reads and writes have a link and a thread each, so that neither waits for the other.

    Reads across all conversations may be long, and get a third, which opens with the first of them.
    """

    def __init__(
        self, dialect: Dialect, link: Callable[[], Link], presence: Presence, timeout: float
    ) -> None:
        self.node = presence.node
        self._dialect, self._presence, self._timeout = dialect, presence, timeout
        self._reader, self._writer, self._surveyor = link(), link(), link()
        self._reading, self._writing, self._surveying = Worker(), Worker(), Worker()
        self._surveyed = False
        self._reading_a_file = trio.Lock()
        self._batchers: list[Batcher[Any, Any]] = []
        self._commits = self._batcher(partial(self._writing.call, self._commit_all), _as_rows)
        self._scrubs = self._batcher(self._scrub_all)
        self._roll_calls = self._batcher(self._find_dead)
        self.ledger = SQLLedger(dialect, self.node, self._read, self._survey, self._write)
        self.overview = SQLOverview(dialect, self.node, self._survey, self._run)
        self._versions = self._lookup(dialect.version())
        self._receipts = self._lookup(dialect.receipt())
        self._positions = self._lookup(dialect.position())
        self._agenda = dialect.agenda()
        self._histories = self._lookup(dialect.history())
        self._sketches = self._lookup(dialect.history(), shape=_SKETCHES)
        # One for each length of tail, since SQLite cannot take a `LIMIT` from a row.
        self._loads = cache(partial(self._lookup, dialect.load()))

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Connection]:
        try:
            await self._bring_up_to_date()
            await self._writing.call(self._writer.prepare, self._deadline())
            await self._writing.call(self._presence.start, self._deadline())
            yield self
        finally:
            with trio.CancelScope(shield=True):
                for batcher in self._batchers:
                    await batcher.idle()
                await self._reading.call(self._reader.close)
                if self._surveyed:
                    await self._surveying.call(self._surveyor.close)
                self._surveying.close()
                await self._writing.call(self._presence.stop)
                await self._writing.call(self._writer.close)
                self._reading.close()
                self._writing.close()

    async def _bring_up_to_date(self) -> None:
        """Migrate an older store, or wait for the process that does, for as long as that takes."""
        call, link = self._writing.call, self._writer

        async def run(sql: str, *parameters: object) -> JSON:
            await trio.lowlevel.checkpoint_if_cancelled()
            text = await call(link.read, time.monotonic() + _A_DAY, sql, *parameters)
            return text and rows.decode(text)

        if await call(link.format, self._deadline()) == FORMAT:
            return
        log.warning("the store has an older format, and opens once it is migrated")
        while await call(link.format, self._deadline()) < FORMAT:
            await trio.lowlevel.checkpoint_if_cancelled()
            if await call(link.begin_migration, self._deadline()):
                await migrate(self._dialect, run)
                await call(link.end_migration, time.monotonic() + _A_DAY)

    async def commit(self, change: Change) -> bool:
        applied: bool = await self._commits.ask(change)
        return applied

    def _commit_all(self, writes: list[Write]) -> list[bool]:
        """A batch is applied whole or not at all. So drop the changes that lost, and go again."""
        deadline, left = self._deadline(), dict(enumerate(writes))
        while left and not self._writer.write(deadline, list(left.values())):
            expected = rows.encode([row for write in left.values() for row in write["expected"]])
            losers = self._writer.read(deadline, self._dialect.losers(), expected)
            places = list(left)
            for n in rows.decode(losers or "[]"):
                del left[places[n]]
            if left and time.monotonic() > deadline:
                raise Outage("Other writers kept getting in the way: try again.")
        return [place in left for place in range(len(writes))]

    async def load(self, conversation_id: str, tail: int) -> Loaded | None:
        found = await self._loads(min(tail, _LARGEST)).ask((key(conversation_id),))
        if found is None:
            return None
        record, tasks, inbox, system, spoken, set_aside = found
        return Loaded(
            rows.value(record, Record),
            await _values(system + spoken + set_aside, Message),
            await _values(inbox, Entry),
            await _values(tasks, Task),
        )

    async def history(
        self, conversation_id: str, start: int = 0, stop: int | None = None
    ) -> Sequence[Message]:
        span = (key(conversation_id), start, _LARGEST if stop is None else stop)
        return await _values(await self._histories.ask(span), Message)

    async def skim(self, conversation_id: str, start: int, stop: int) -> Sequence[Sketch]:
        found = await self._sketches.ask((key(conversation_id), start, stop))
        return [sketch for _, sketch in sorted(found, key=_first)]

    async def position(self, conversation_id: str, message_id: str) -> int | None:
        position: int | None = await self._positions.ask((key(conversation_id), key(message_id)))
        return position

    async def file(self, digest: str) -> str | None:
        # One at a time, so that other reads wait for no more than one, however many are wanted.
        async with self._reading_a_file:
            url: str | None = await self._read(self._dialect.file(), digest)
        return url

    async def version(self, conversation_id: str) -> str | None:
        version: str | None = await self._versions.ask((key(conversation_id),))
        return version

    async def versions(self, conversation_ids: Sequence[str]) -> Sequence[str | None]:
        keys = rows.encode([(key(each),) for each in conversation_ids])
        found = await self._read(self._dialect.version(), keys)
        return [version for _, version in sorted(found, key=_first)]

    async def receipt(self, conversation_id: str, turn_id: str) -> Receipt | None:
        found = await self._receipts.ask((key(conversation_id), key(turn_id)))
        return found and rows.value(found, Receipt)

    async def search(self, query: Query) -> Sequence[tuple[str, Record]]:
        prefix, after = query.prefix or "", query.after
        conditions = {
            "user": rows.digest_of(query.user_id),
            "account": rows.digest_of(query.account),
            "speaker": rows.digest_of(query.speaker),
            "used_before": query.used_before,
            "before": key(prefix) + rows.LAST if prefix else None,
        }
        # Only the tighter of the lower bounds, or SQLite may start every page from the other.
        if after is None or after < prefix:
            conditions["first"] = key(prefix)
        else:
            conditions["after"] = key(after)
        given = {name: value for name, value in conditions.items() if value is not None}
        flags = {} if query.unfinished is None else {"unfinished": query.unfinished}
        if query.waiting:
            flags["waiting"] = True
        sql = self._dialect.search(list(given), flags)
        found = await self._read(sql, *given.values(), min(query.limit, _LARGEST))
        return [
            (rows.name_of(id), rows.value(record, Record))
            for id, record in sorted(found, key=_first)
        ]

    async def latest(
        self, prefix: str, limit: int, *, since: int = 0, before: tuple[int, str] | None = None
    ) -> Sequence[Use]:
        at, name = before or (_LARGEST, "")
        span = key(prefix), key(prefix) + rows.LAST, since, at, key(name)
        found = await self._read(self._dialect.latest(recent=since > 0), *span, limit)
        return [
            Use(used_at, rows.name_of(id), version, bool(unfinished))
            for used_at, id, version, unfinished in sorted(found, reverse=True)
        ]

    async def agenda(
        self, assistants: Collection[str], now: int, dead: Collection[str], limit: int
    ) -> Agenda:
        names = [(key(name),) for name in set(assistants)]
        pairs = [(name, key(node)) for (name,) in names for node in set(dead)]
        holders, later, free, orphaned = await self._read(
            self._agenda, rows.encode(names), rows.encode(pairs), now, min(limit, _LARGEST)
        )
        due = [*chain(*orphaned), *sorted(chain(*free))][:limit]
        return Agenda(
            due=list(dict.fromkeys(rows.name_of(id) for _, id in due)),
            holders=set(holders),
            next_at=min(later, default=None),
        )

    async def alive(self, nodes: Collection[str]) -> Collection[str]:
        others = set(nodes) - {self.node}
        dead = await self._roll_calls.ask(others) if others else others
        return set(nodes) - dead

    async def _find_dead(self, asked: list[set[str]]) -> list[set[str]]:
        nodes = set().union(*asked)
        return [nodes - await self._presence.alive(nodes)] * len(asked)

    def signal(self, node: str, signal: Signal) -> None:
        self._presence.send(node, rows.encode(signal))

    async def scrub(self) -> None:
        await self._scrubs.ask(None)

    async def _scrub_all(self, asked: list[None]) -> list[None]:
        deadline = self._deadline()
        await self._writing.call(self._presence.scrub)
        while not await self._writing.call(self._writer.scrub, deadline):
            pass
        return asked

    def _deadline(self) -> float:
        return time.monotonic() + self._timeout

    def _batcher(
        self, answer: Callable[[list[Any]], Awaitable[list[Any]]], prepare: Prepare = as_it_is
    ) -> Batcher[Any, Any]:
        self._batchers.append(Batcher(answer, prepare))
        return self._batchers[-1]

    def _lookup(
        self, sql: str, *parameters: object, shape: JSON = JSON
    ) -> Batcher[tuple[object, ...], JSON]:
        async def answer(keys: list[tuple[object, ...]]) -> list[JSON]:
            found = await self._read(sql, rows.encode(keys), *parameters, shape=shape)
            return [answer for _, answer in sorted(found, key=_first)]

        return self._batcher(answer)

    async def _write(self, write: Write) -> bool:
        return await self._writing.call(self._writer.write, self._deadline(), [write])

    async def _run(self, sql: str, *parameters: object) -> None:
        """A statement that writes apart from the routine, and can safely be sent twice."""
        await self._writing.call(self._writer.read, self._deadline(), sql, *parameters)

    async def _survey(self, sql: str, *parameters: object) -> JSON:
        self._surveyed = True
        text = await self._surveying.call(self._surveyor.read, self._deadline(), sql, *parameters)
        return text and rows.decode(text)

    async def _read(self, sql: str, *parameters: object, shape: JSON = JSON) -> JSON:
        text = await self._reading.call(self._reader.read, self._deadline(), sql, *parameters)
        return text and rows.decode(text, shape)


def _as_rows(change: Change) -> tuple[Write, int]:
    try:
        write = rows.write_for(change)
    except Exception as error:
        raise StoreError(f"The change cannot be stored: {type(error).__name__}.") from None
    return write, write.size


async def _values(found: list[JSON], kind: type[T]) -> list[T]:
    values = []
    for _, body in sorted(found, key=_first):
        values.append(rows.value(body, kind))
        if len(values) % 1000 == 0:  # So that a long history does not hold up other tasks.
            await trio.lowlevel.checkpoint()
    return values
