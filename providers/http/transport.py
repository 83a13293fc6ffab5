"""HTTP/1.1 for thousands of streams at once, behind httpx's interface for transports.

httpx's own pool does work in proportion to its requests times its connections. This one has no
queue and no cap, since turns are limited elsewhere, and takes a kept connection in constant time.
"""

import math
import ssl
import urllib.request
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Protocol, TypeAlias

import httptools
import httpx
import trio

from ..shared import Watch
from ..shortage import shortage_behind
from .connection import Address, TCPConnection
from .poller import Poller
from .proxy import basic_login, port_of, proxy_for
from .tls import Verify, tls_context

KEEP_ALIVE = 30.0
"""Seconds that an idle connection is kept."""
_KNOWN_ADDRESS_WAIT = 1.0
"""Seconds that the address that last answered has to itself, before the others are tried too."""
_LONGEST_HEAD = 262_144

_Origin: TypeAlias = tuple[str, bytes]
_Release: TypeAlias = Callable[[_Origin, TCPConnection, bool], object]


class Sink(Protocol):
    def feed(self, chunk: bytes, last: bool) -> float:
        """Take more of a body. Returns the seconds that the next read may wait."""


class ResponseStream(httpx.AsyncByteStream):
    """One response as it arrives. Closing it calls `release`, saying if the connection is clean."""

    def __init__(
        self, connection: TCPConnection, poller: Poller, release: _Release, origin: _Origin
    ) -> None:
        self.status = 0
        self.headers: tuple[tuple[bytes, bytes], ...] = ()
        self.encoded = False
        """Whether the body is compressed."""
        self.received = 0
        self._connection = connection
        self._poller = poller
        self._release: _Release | None = release
        self._origin = origin
        self._all_sent = self._complete = self._reusable = False
        self._ends_at_close = True
        self._sink: Sink | None = None
        self._pace = 0.0
        self._head: list[tuple[bytes, bytes]] = []
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError  # Stops the parser: what follows a response is no part of it.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self._head.append((name, value))
            if (name := name.lower()) in (b"content-length", b"transfer-encoding"):
                self._ends_at_close = False
            self.encoded |= name == b"content-encoding"

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.headers = status, tuple(self._head)
        self._head.clear()

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)
        self._reusable = self._complete and self._parser.should_keep_alive()

    async def request(self, message: bytes) -> None:
        """Send the request that this answers, and wait for the status and headers."""
        # A server may refuse a large request before its end, and then hang up or stop reading.
        with suppress(OSError):
            self._all_sent = await self._connection.send(message, self._refused_early)
        if not self.status:
            await self._poller.until(self._connection.socket, self)

    def _refused_early(self) -> bool:
        self._read_head()
        # One that says 200 this early may still be reading, but has no answer to give yet.
        ended = self._complete or self._connection.ended
        return self.status >= 300 or ended or self.received > _LONGEST_HEAD

    def for_httpx(self) -> httpx.Response:
        return httpx.Response(self.status, headers=self.headers, stream=self)

    async def stream_to(self, sink: Sink) -> None:
        """Hand the body to `sink`, a read at a time. It costs far less than iterating."""
        self._sink = sink
        if (pace := self.read(fresh=False)) is not None:
            await self._poller.until(self._connection.socket, self, pace)
        self._check_complete()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            data = b"".join(self._pieces)
            self._pieces.clear()
            yield data
            if self._complete or self._connection.ended:
                break
            await trio.lowlevel.wait_readable(self._connection.socket)
            self._read()
        self._check_complete()

    def close(self) -> None:
        release, self._release = self._release, None
        if release:
            del self._parser  # It refers back to this object.
            clean = self._all_sent and self._reusable and not self._connection.ended
            release(self._origin, self._connection, clean)

    async def aclose(self) -> None:
        self.close()

    def _read(self) -> int:
        try:
            data = self._connection.read()
            self._parser.feed_data(data)
        except OSError as error:
            raise httpx.ReadError(error.strerror or str(error)) from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reusable = False
            if not self._complete:
                raise httpx.RemoteProtocolError("what it sent is not HTTP") from None
            return 0
        return len(data)

    def read(self, fresh: bool = True) -> float | None:
        """For the poller: read the head, or else the body into the sink."""
        if self._sink is None:
            return None if self._read_head() else 0
        if fresh:
            self._read()
        if pieces := self._pieces:
            data = b"".join(pieces)
            pieces.clear()
            self._pace = self._sink.feed(data, self._complete)
        return None if self._complete or self._connection.ended else self._pace

    def _read_head(self) -> bool:
        self.received += self._read()
        if not self.status and self._connection.ended:
            raise httpx.ReadError("it hung up without an answer")
        if not self.status and self.received > _LONGEST_HEAD:
            raise httpx.RemoteProtocolError("its headers have no end")
        return bool(self.status)

    def _check_complete(self) -> None:
        if not self._complete and not self._ends_at_close:
            raise httpx.ReadError("it hung up in mid-answer")


class Transport(httpx.AsyncBaseTransport):
    """Of a request's timeouts it keeps `connect`. The rest is for the caller's cancel scope."""

    def __init__(self, verify: Verify, proxies: dict[str, str]) -> None:
        self._verify = verify
        self._proxies = proxies
        self._context: ssl.SSLContext | None = None
        self._building = trio.Lock()
        self._poller = Poller()
        self._kept: dict[_Origin, deque[tuple[float, TCPConnection]]] = {}
        self._proxy_of: dict[_Origin, httpx.URL | None] = {}
        self._addresses: dict[tuple[str, int], tuple[int, Address]] = {}
        self._busy = 0
        """Requests that wait for their response."""
        self._in_use = 0
        """Connections that a response holds."""
        self._short = trio.lowlevel.ParkingLot()
        """Requests that wait for one of those to give its descriptor back."""
        self._closed = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return (await self.send(request)).for_httpx()

    async def send(self, request: httpx.Request) -> ResponseStream:
        """Returns once the status and the headers are in. The caller must close the response."""
        url = request.url
        origin = (url.scheme, url.netloc)
        if origin not in self._proxy_of:
            self._proxy_of[origin] = proxy_for(url, self._proxies)
        proxy = self._proxy_of[origin]
        target, headers = url.raw_path, request.headers.raw
        if proxy and url.scheme == "http":
            target, headers = b"http://" + url.netloc + target, headers + _proxy_headers(proxy)
        message = _head(request.method.encode(), target, headers) + await request.aread()

        await trio.lowlevel.checkpoint_if_cancelled()
        self._busy += 1
        try:
            kept = self._take(origin)
            while True:
                connection = kept or await self._connect_when_possible(request, proxy)
                response = ResponseStream(connection, self._poller, self._release, origin)
                self._in_use += 1
                try:
                    await response.request(message)
                    return response
                except BaseException as error:
                    response.close()
                    # The server may have closed a kept connection while the request was on its way.
                    if not kept or response.received or not isinstance(error, httpx.ReadError):
                        raise
                kept = None
        finally:
            self._busy -= 1

    def _take(self, origin: _Origin) -> TCPConnection | None:
        kept = self._kept.get(origin)
        while kept:
            _, connection = kept.pop()  # The newest, so that those not needed grow old and go.
            if connection.is_quiet():
                return connection
            connection.close()
        return None

    def _release(self, origin: _Origin, connection: TCPConnection, reusable: bool) -> None:
        self._in_use -= 1
        if self._short:
            connection.close()
            self._short.unpark()
        elif reusable and not self._closed:
            self._kept.setdefault(origin, deque()).append((trio.current_time(), connection))
        else:
            connection.close()

    async def _connect_when_possible(
        self, request: httpx.Request, proxy: httpx.URL | None
    ) -> TCPConnection:
        """Connect. Short of descriptors, take one from an idle connection or wait for one."""
        give_up_at = trio.current_time() + _connect_timeout(request)
        while True:
            try:
                return await self._connect(request, proxy)
            except httpx.TransportError as error:
                if not shortage_behind(error):
                    raise
                if self._kept:
                    self._close_idle(before=math.inf)
                    continue
                if self._in_use or self._busy > len(self._short) + 1:
                    with trio.move_on_at(give_up_at):
                        await self._short.park()
                        continue
                self._short.unpark()  # It may have waited for this one's connection.
                raise

    async def _connect(self, request: httpx.Request, proxy: httpx.URL | None) -> TCPConnection:
        url, first = request.url, proxy or request.url
        context = await self._tls() if "https" in (url.scheme, first.scheme) else None
        seconds = _connect_timeout(request)
        connection = None
        try:
            with trio.fail_after(seconds):
                connection = await self._dial(first.raw_host.decode(), port_of(first))
                if context and proxy and proxy.scheme == "https":
                    await connection.start_tls(context, proxy.raw_host.decode())
                if context and url.scheme == "https":
                    if proxy:
                        await self._tunnel(connection, url, proxy)
                        proxy = None  # From here on a failure is the server's.
                    await connection.start_tls(context, url.raw_host.decode())
            return connection
        except BaseException as error:
            if connection:
                connection.close()
            if isinstance(error, trio.TooSlowError):
                reason = f"no connection in {seconds:g} s (connect_timeout)"
            elif isinstance(error, OSError | httpx.TransportError):
                reason = getattr(error, "strerror", None) or str(error)
            else:
                raise
            if proxy:
                raise httpx.ProxyError(f"its proxy failed: {reason}") from error
            raise httpx.ConnectError(reason) from error

    async def _dial(self, host: str, port: int) -> TCPConnection:
        """Connect to the address that last answered for that name, or else look the name up."""
        if known := self._addresses.get((host, port)):
            with suppress(OSError), trio.move_on_after(_KNOWN_ADDRESS_WAIT):
                return await TCPConnection.open_at(*known)
        connection = await TCPConnection.open(host, port)
        with suppress(OSError):  # It may have been reset already.
            self._addresses[host, port] = connection.socket.family, connection.socket.getpeername()
        return connection

    async def _tunnel(self, connection: TCPConnection, url: httpx.URL, proxy: httpx.URL) -> None:
        target = url.netloc if url.port else url.netloc + b":443"
        message = _head(b"CONNECT", target, [(b"host", target), *_proxy_headers(proxy)])
        response = ResponseStream(connection, self._poller, lambda *_: None, ("https", target))
        await response.request(message)
        if not 200 <= response.status < 300:
            phrase = httpx.codes.get_reason_phrase(response.status)
            raise ConnectionError(f"it answered {response.status} {phrase}")

    async def _tls(self) -> ssl.SSLContext:
        if self._context is None:
            async with self._building:
                self._context = self._context or await trio.to_thread.run_sync(
                    tls_context, self._verify
                )
        return self._context

    def _expire(self, before: float) -> None:
        self._proxy_of.clear()
        self._addresses.clear()
        self._close_idle(before)

    def _close_idle(self, before: float) -> None:
        for origin, kept in list(self._kept.items()):
            while kept and kept[0][0] <= before:
                kept.popleft()[1].close()
            if not kept:
                del self._kept[origin]

    async def _sweep(self, on_unused: Callable[[], object]) -> None:
        while True:
            await trio.sleep(KEEP_ALIVE / 6)
            self._expire(trio.current_time() - KEEP_ALIVE)
            if not (self._busy or self._in_use or self._kept):
                on_unused()


@asynccontextmanager
async def open_transport(
    verify: Verify = True,
    *,
    direct: bool = False,
    watch: Watch | None = None,
    on_unused: Callable[[], object] = lambda: None,
) -> AsyncIterator[Transport]:
    """`direct` ignores the proxy variables. `on_unused` is called once it has no connections."""
    transport = Transport(verify, {} if direct else urllib.request.getproxies())
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(transport._poller.run, watch)
            nursery.start_soon(transport._sweep, on_unused)
            yield transport
            nursery.cancel_scope.cancel()
    finally:
        transport._closed = True
        transport._poller.close(partial(httpx.CloseError, "the runtime is closing"))
        transport._expire(math.inf)


def _connect_timeout(request: httpx.Request) -> float:
    return request.extensions.get("timeout", {}).get("connect") or math.inf


def _head(method: bytes, target: bytes, headers: list[tuple[bytes, bytes]]) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (method, target), *map(b": ".join, headers), b"", b""]
    return b"\r\n".join(lines)


def _proxy_headers(proxy: httpx.URL) -> list[tuple[bytes, bytes]]:
    return [(b"proxy-authorization", basic_login(proxy).encode())] if proxy.userinfo else []
