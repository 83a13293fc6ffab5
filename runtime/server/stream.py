"""A turn as a response of server-sent events."""

import math
from collections.abc import Iterable
from contextlib import suppress

import anyio
import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from greenroom.actors.runs.events import Finish
from greenroom.actors.runs.run import Run
from greenroom.providers.errors import AbortError, ArgumentError, GreenroomError

from ..conversation import Conversation
from .chunks import Chunk, Chunker, Held
from .versions import version_of

_PING = 15  # Seconds. Proxies commonly drop a connection that is silent for 60.
_FRAMES = ((200, 0.04), (500, 0.1), (math.inf, 1.0))
"""Up to so many open streams, the seconds that text may wait.

Each frame costs a read and a write, whatever it holds, so more would take a third of a core.
"""
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
    (b"x-vercel-ai-ui-message-stream", b"v1"),
]
_open: set["_Writer"] = set()
"""The streams of every app in this process, since they share a core."""


def next_frame() -> float:
    """Seconds that the text of a stream that opens now may wait."""
    return next(seconds for most, seconds in _FRAMES if len(_open) < most)


class TurnStream(Response):
    """Reads the run at the client's pace, so a slow client costs no buffer and holds nobody up."""

    def __init__(self, convo: Conversation, run: Run, held: Held, *, operator: bool) -> None:
        super().__init__()
        self._convo, self._run = convo, run
        self._held, self._operator, self._frame = held, operator, next_frame()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        version = version_of(Headers(scope=scope))
        chunker = Chunker(self._run.turn_id, self._held, operator=self._operator, version=version)
        await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
        async with anyio.create_task_group() as tasks:
            _open.add(writer := _Writer(send, tasks.cancel_scope))
            try:
                # In this task, each frame would resume all the middleware.
                tasks.start_soon(self._answer, chunker, writer)
                while not await _hangs_up(receive, within=_PING):
                    await writer.ping()
            finally:
                _open.remove(writer)
            tasks.cancel_scope.cancel()

    async def _answer(self, chunker: Chunker, writer: "_Writer") -> None:
        await writer.write(_encode(chunker.start()))
        ending = await self._tell(chunker, writer)
        await writer.write(_encode(ending) + b"data: [DONE]\n\n", more=False)

    async def _tell(self, chunker: Chunker, writer: "_Writer") -> Iterable[Chunk]:
        """Write the turn until it ends or waits for a person. Returns the chunks that say so."""
        while True:
            last: list[Chunk] = []
            try:
                async for batch in self._run.batches(every=self._frame):
                    if type(batch[-1]) is Finish:  # One write will do for this and the ending.
                        last = chunker.feed(batch)
                        break
                    await writer.write(_encode(chunker.feed(batch)))
                    if chunker.may_wait:
                        state = await self._convo.state(files=False)
                        questions = chunker.wait([ask.call_id for ask in state.pending_inputs])
                        if chunker.paused:
                            return questions
                        await writer.write(_encode(questions))
                result = await self._run.result()
                return [*last, *chunker.finish(result.finish_reason, result.message)]
            except Exception as error:  # `before_step` may end a turn with any.
                interrupted = isinstance(error, AbortError) and error.interrupted
                if ending := await self._carry_on(error) if interrupted else error:
                    return chunker.fail(ending)
                await writer.write(_encode(chunker.retell()))

    async def _carry_on(self, abort: Exception) -> Exception | None:
        """Resume the turn, which ended because its runtime did; or say why that cannot be."""
        try:
            last = self._convo.resume()
            await last.accepted()
        except ArgumentError:
            return abort
        except GreenroomError:
            return GreenroomError("The server broke the answer off: resume it in a moment.")
        for run in (*last.earlier, last):
            if run.turn_id == self._run.turn_id:
                self._run = run
                return None
        return abort


class _Writer:
    """The body of a response, for the task that answers and the one that pings.

    It cancels their `scope` once the body has ended or the client has gone. A lock would do for
    keeping them apart, at a cost for every frame.
    """

    __slots__ = ("_busy", "_pinged", "_scope", "_send")

    def __init__(self, send: Send, scope: anyio.CancelScope) -> None:
        self._send, self._scope = send, scope
        self._busy = False
        self._pinged: anyio.Event | None = None

    async def write(self, body: bytes, more: bool = True) -> None:
        while self._busy and self._pinged:
            await self._pinged.wait()
        if not body:
            return
        self._busy = True
        try:
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
        except OSError:  # How some servers say that the client has gone.
            more = False
        self._busy = False
        if not more:
            self._scope.cancel()

    async def ping(self) -> None:
        if not self._busy and not self._scope.cancel_called:
            self._pinged = anyio.Event()
            await self.write(b": waiting\n\n")
            self._pinged.set()
            self._pinged = None


async def _hangs_up(receive: Receive, within: float) -> bool:
    with anyio.move_on_after(within) as wait, suppress(OSError):
        while (await receive())["type"] != "http.disconnect":
            pass
    return not wait.cancelled_caught


def _encode(chunks: Iterable[Chunk]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks])
