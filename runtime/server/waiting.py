"""The conversations that wait for a person, a page at a time."""

from collections.abc import Awaitable, Callable

from attrs import evolve

from greenroom.actors.records import Record
from greenroom.actors.store import Query
from greenroom.providers.data import JSON

from ..runtime import Runtime

_PAGE, _MOST_LOOKED_AT = 25, 500


async def approvals_page(
    ai: Runtime,
    account: str | None,
    after: str | None,
    calls_in: Callable[[str, Record], Awaitable[list[JSON]]],
) -> JSON:
    """A page, by conversation id. It may be short and still have a `next`.

    `calls_in` gives what to show of one conversation, and is called in trio.
    """

    async def read() -> JSON:
        query = Query(account=account, waiting=True, after=after, limit=_PAGE + 1)
        calls: list[JSON] = []
        for _ in range(_MOST_LOOKED_AT // _PAGE):
            page = await ai._services.store.search(query)
            for name, record in page[:_PAGE]:
                calls += await calls_in(name, record)
            query = evolve(query, after=page[_PAGE - 1][0] if len(page) > _PAGE else None)
            if not query.after or len(calls) >= _PAGE:
                break
        return {"approvals": calls, "next": query.after}

    ai._supervisor.check_open()
    return await ai._services.portal.enter(read)
