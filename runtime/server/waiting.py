"""The conversations that wait for a person, a page at a time."""

import math
from collections.abc import Awaitable, Callable

from attrs import evolve

from greenroom.actors.records import Record
from greenroom.actors.store import Query
from greenroom.providers.data import JSON

from ..runtime import Runtime

_PAGE = 25


async def approvals_page(
    ai: Runtime,
    account: str | None,
    after: str | None,
    calls_in: Callable[[str, Record], Awaitable[list[JSON]]],
    *,
    most_looked_at: float = math.inf,
) -> JSON:
    """A page, by conversation id. `calls_in` gives what to show of one, and is called in trio.

    Its `next` is a conversation that it shows, unless it stops at `most_looked_at`. Then it may be
    short, and `next` may be anyone's: set that only for a user who may know of others' chats.
    """

    async def read() -> JSON:
        query = Query(account=account, waiting=True, after=after, limit=_PAGE + 1)
        calls: list[JSON] = []
        last_shown, looked_at = None, 0
        while looked_at < most_looked_at:
            page = await ai._services.store.search(query)
            for name, record in page[:_PAGE]:
                if shown := await calls_in(name, record):
                    calls += shown
                    last_shown = name
            if len(page) <= _PAGE:
                return {"approvals": calls, "next": None}
            if len(calls) >= _PAGE:
                return {"approvals": calls, "next": last_shown}
            query = evolve(query, after=page[_PAGE - 1][0])
            looked_at += _PAGE
        return {"approvals": calls, "next": query.after}

    ai._supervisor.check_open()
    return await ai._services.portal.enter(read)
