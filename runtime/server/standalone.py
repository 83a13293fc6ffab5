"""The app as a server of its own, for one operator with a token."""

import asyncio
import logging
import os
import re
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import anyio
import uvicorn
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from greenroom.providers.errors import ArgumentError

from ..aio import open_runtime
from .access import Authenticate, User
from .app import chat_app
from .rights import EVERY_RIGHT

_GRACE = 5  # Seconds for open streams to end by themselves, before the runtime's own drain.
_ADDRESS = re.compile(r"localhost|\d+(\.\d+){3}|\[[\da-f:.]+\]")


def new_token() -> str:
    """The one in `GREENROOM_TOKEN`, or else a random one."""
    if (given := _given_token()) and not re.fullmatch("[!-~]+", given):
        raise ArgumentError("GREENROOM_TOKEN travels in a header: use ASCII, with no spaces.")
    return given or secrets.token_urlsafe(24)


def _given_token() -> str:
    return os.environ.get("GREENROOM_TOKEN", "").strip()


def run(
    listener: socket.socket,
    token: str,
    *,
    host: str,
    origins: Sequence[str],
    runtime: Mapping[str, Any],
    options: Mapping[str, Any],
    announce: Callable[[str], None],
) -> None:
    """Serve until SIGINT or SIGTERM. The two mappings go to `open_runtime` and `chat_app`."""
    if taken := options.keys() & {"authenticate", "origins"}:
        raise ArgumentError(f"`serve` sets {min(taken)} itself: to set it, mount chat_app instead.")
    hosts = [host, *(urlsplit(origin).hostname or "" for origin in origins)]
    config = uvicorn.Config(
        "", log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=_GRACE
    )
    server = uvicorn.Server(config)
    logging.basicConfig()  # The log is the only place that tells why a tool failed.
    logging.getLogger("uvicorn.error").addFilter(_is_news)

    async def main() -> None:
        async with open_runtime(**runtime, close_on_unload=False) as ai:
            app = chat_app(ai, authenticate=_bearer_of(token), origins=origins, **options)
            config.app = _for_hosts(app, hosts)
            # These two import more, which must come before `announce` freezes the imports.
            config.load()
            await anyio.sleep(0)
            address = f"[{host}]" if ":" in host else host
            link = f"http://{address}:{listener.getsockname()[1]}/"
            announce(f"Serving at {link}" + ("" if _given_token() else f"#token={token}"))
            await server.serve([listener])

    # uvicorn raises a signal again once it has stopped. Here that waits until the runtime has too.
    with (
        listener,
        server.capture_signals(),
        asyncio.Runner(loop_factory=config.get_loop_factory()) as runner,
    ):
        runner.run(main())


def _is_news(record: logging.LogRecord) -> bool:
    """A stream that is cut at shutdown needs no traceback: its client can resume it."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


def listen(host: str, port: int) -> socket.socket:
    """Raises `ArgumentError` if the port is taken, or the address is not this machine's."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise ArgumentError(
            f"Cannot listen on {host}, port {port} ({reason}): choose another --port or --host."
        ) from None


def _bearer_of(token: str) -> Authenticate:
    async def authenticate(request: Request) -> User | None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        shown = bearer if scheme.lower() == "bearer" else request.cookies.get("greenroom_token", "")
        right = secrets.compare_digest(shown.strip().encode(), token.encode())
        return User("operator", operator=True, rights=EVERY_RIGHT) if right else None

    return authenticate


def _for_hosts(app: ASGIApp, names: Sequence[str]) -> ASGIApp:
    """Refuse other host names: a foreign site may point its own at this machine."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        name = re.sub(r":\d+$", "", Headers(scope=scope).get("host", "").lower())
        if name in names or _ADDRESS.fullmatch(name):
            await app(scope, receive, send)
        else:
            reason = "This server does not go by that host name: allow it with --origin."
            await PlainTextResponse(reason, 403)(scope, receive, send)

    return guarded
