"""One request to a model server, and its reply read into a decoder, in bounded time and space."""

import ssl
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import httpx
import trio

from ..errors import GreenroomError, ProviderError
from ..http.poller import BRISK
from ..http.transport import ResponseStream
from .decoder import Decoder

Send: TypeAlias = Callable[[httpx.Request], Awaitable[ResponseStream | httpx.Response]]
Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]

_LINGER = 2
"""Seconds to wait, after the final event, for the usage and for the end that frees a connection."""
_LONGEST_ERROR = 65_536
_ENVELOPE = 1_000_000
"""Bytes that one event may have beside content. Some quote the request's instructions and tools."""
_REPEATS = 8
"""Events of the largest size that may come with no new content. Some repeat the whole answer."""
_FLOOD = 32_768
"""Bytes in one read, past which the kernel's buffer might fill up and hold the server back."""


class ErrorResponse(Exception):
    """The server answered with something other than a model's reply."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        self.status, self.headers, self.body = status, httpx.Headers(headers), body


def _unreachable(error: httpx.RequestError) -> ProviderError:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ProviderError(
            f"has a certificate that is not trusted: {cause.verify_message.rstrip('.')}. "
            "Check base_url, or give its authority's file as verify"
        )
    reason = str(error).rstrip(".") or type(error).__name__
    check = "the proxy variables" if isinstance(error, httpx.ProxyError) else "base_url"
    advice = f"Check {check}, and that the server runs"
    return ProviderError(f"cannot be reached: {reason}. {advice}", passing=True)


class Exchange:
    """The reply's first byte says whether it is a stream, since servers mislabel them."""

    def __init__(
        self, send: Send, request: httpx.Request, decoder: Decoder, stall_timeout: float
    ) -> None:
        self._unsent: tuple[Send, httpx.Request] | None = send, request
        self._status = 0
        self._headers: Headers = ()
        self._decoder = decoder
        self._stall_timeout = stall_timeout
        self._limit = decoder.step.setup.limits.response_bytes
        self._largest_event = self._limit + _ENVELOPE
        self._since_event = self._since_content = 0
        self._streaming: bool | None = None
        self._failed = self._begun = False
        self._most_wait = stall_timeout / 10
        """Seconds that a read may wait, whatever the readers allow, lest that look like a stall."""
        self._kept = bytearray()
        """All of a body that is not a stream."""
        self._clock = trio.lowlevel.current_clock()
        self._renew_at = 0.0
        self._scope = trio.CancelScope()
        self._cut = False
        self._renew()

    async def run(self) -> None:
        """Raises `ErrorResponse`, what the decoder raises, or a `ProviderError` with no subject."""
        body = None
        try:
            with self._scope:
                body = await self._send()
                if isinstance(body, ResponseStream):
                    await body.stream_to(self)
                else:
                    async for chunk in body.aiter_bytes():
                        self.feed(chunk)
        except httpx.RequestError as error:
            if body is None:
                raise _unreachable(error) from None
            self._cut = True
        finally:
            if isinstance(body, ResponseStream):
                body.close()
            elif body is not None:
                with trio.move_on_after(_LINGER, shield=True):
                    await body.aclose()
        self._end()

    async def _send(self) -> ResponseStream | httpx.Response:
        """Where to read the body: past httpx, unless that must decompress it or has its own way."""
        assert self._unsent is not None
        (send, request), self._unsent = self._unsent, None
        response = await send(request)
        if isinstance(response, ResponseStream):
            self._status, self._headers = response.status, response.headers
        else:
            self._status, self._headers = response.status_code, tuple(response.headers.raw)
        if not 200 <= self._status < 300:
            self._failed, self._streaming = True, False
            self._scope.relative_deadline = _LINGER
        if isinstance(response, ResponseStream) and response.encoded:
            return response.for_httpx()
        return response

    def feed(self, chunk: bytes, last: bool = False) -> float:
        """Returns the seconds that more may wait. The first words never do, nor the very end."""
        if (arrived := len(chunk)) > _FLOOD:
            self._most_wait = BRISK if self._most_wait > BRISK else 0
        if not self._streaming and not (chunk := self._start_of_stream(chunk)):
            return 0
        decoder = self._decoder
        was_done, size = decoder.done, decoder.size
        try:
            progress = decoder.feed(chunk)
        except (ValueError, RecursionError) as error:
            raise _garbled(error) from None
        if progress and size < decoder.size <= self._limit:
            self._since_content = self._since_event = 0
        else:
            self._check_growth(arrived, progress)
        if decoder.done:
            if not (was_done or last):
                self._scope.relative_deadline = _LINGER
            return 0
        if progress:
            self._begun = True
            if self._clock.current_time() >= self._renew_at:
                self._renew()
        pace = decoder.step.pace if decoder.size else 0
        return pace if pace < self._most_wait else self._most_wait

    def _start_of_stream(self, chunk: bytes) -> bytes:
        """Keep `chunk`, and return all that was kept once that turns out to be a stream."""
        self._kept += chunk
        if self._failed and len(self._kept) > _LONGEST_ERROR:
            self._scope.cancel()
        if self._streaming is None and (start := chunk.lstrip(b" \t\r\n" + BOM_UTF8)):
            self._streaming = start[0] not in b"{[<"
        if not self._streaming:
            if not self._failed:
                self._check_growth(len(chunk), progress=False)
            return b""
        kept = bytes(self._kept)
        self._kept.clear()
        return kept

    def _check_growth(self, arrived: int, progress: bool) -> None:
        """After a read that brought no content, or too much: a reply must not go on for ever."""
        self._since_event += arrived
        if progress:
            self._since_content += self._since_event
            self._since_event = 0
            size = self._decoder.size
            if size > self._limit or self._since_content > _REPEATS * self._largest_event:
                self._check_limit(max(size, self._since_content))
        elif self._since_event > self._largest_event:
            self._check_limit(self._since_event)

    def _check_limit(self, size: int) -> None:
        self._decoder.step.setup.limits.check("response_bytes", size, "The model's reply")

    def _renew(self) -> None:
        # Moving a deadline costs more than reading a delta, so it is set a little late and seldom.
        self._renew_at = self._clock.current_time() + self._stall_timeout / 100
        self._scope.deadline = self._renew_at + self._stall_timeout

    def _end(self) -> None:
        if self._failed or self._kept.lstrip().startswith(b"<"):
            raise ErrorResponse(self._status, self._headers, bytes(self._kept[:_LONGEST_ERROR]))
        if not self._decoder.done and self._scope.cancelled_caught:
            raise ProviderError(
                f"sent nothing new for {self._stall_timeout:g} s. "
                "Try again, or raise stall_timeout for a model that thinks longer",
                passing=True,
                kind="stall",
            )
        plain = self._streaming is False and not self._cut
        if not (plain or self._decoder.done or self._begun or self._cut):
            raise ProviderError("sent no model's reply. Check base_url", passing=True)
        if not plain and not self._decoder.done:
            raise ProviderError("ended its reply before it was whole. Try again", passing=True)
        try:
            if plain:
                self._decoder.answer(bytes(self._kept))
            self._decoder.end()
        except (ValueError, RecursionError) as error:
            raise _garbled(error) from None


def _garbled(error: Exception) -> Exception:
    if isinstance(error, GreenroomError):
        return error
    return ProviderError(
        f"sent a reply that cannot be read ({error}). Check base_url, and its protocol",
        passing=True,
    )
