"""Sending through the application's `httpx.AsyncClient`.

Its connections, hooks and `auth` belong to the application's event loop, which may not be trio.
"""

from collections.abc import AsyncIterator
from typing import cast

import httpx
import trio

from ..shared import Outside


async def send_by(
    client: httpx.AsyncClient, outside: Outside, request: httpx.Request
) -> httpx.Response:
    for name, value in client.headers.items():
        request.headers.setdefault(name, value)
    arrived: list[httpx.Response] = []

    async def send() -> None:
        # A redirect would take the key and the history to a host that nobody chose.
        response = await client.send(request, stream=True, follow_redirects=False)
        response.stream = _OutsideStream(cast(httpx.AsyncByteStream, response.stream), outside)
        arrived.append(response)

    try:
        await outside(send())
    except trio.Cancelled:
        if not arrived:  # One that came all the same is the caller's to close.
            raise
    return arrived[0]


class _OutsideStream(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, outside: Outside) -> None:
        self._stream, self._outside = stream, outside

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        while (chunk := await self._outside(anext(chunks, None))) is not None:
            yield chunk

    async def aclose(self) -> None:
        await self._outside(self._stream.aclose())
