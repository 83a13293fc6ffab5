"""The host's side of the child process: start it, pass its progress on, and notice its end."""

import json
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import trio
from attrs import asdict, field, frozen

from ..contract import Capabilities, Notify
from ..data import JSON
from ..errors import ProviderError
from ..log import log
from ..process import Child, open_child, whole_lines

# -P: a `json.py` or `numpy.py` in the working folder must not be imported.
COMMAND = (sys.executable, "-P", "-m", "greenroom.providers.local.child")


@frozen(kw_only=True)
class Settings:
    """Providers with equal settings share a process."""

    model: str
    chat_template: str | None = field(repr=False)
    context_tokens: int
    slots: int
    threads: int


@frozen
class Endpoint:
    base_url: str
    api_key: str = field(repr=False)
    capabilities: Capabilities


class Server:
    def __init__(self, model: str) -> None:
        self._endpoint: Endpoint | None = None
        self._failure: str | None = None
        self._settled = trio.Event()
        self._waiting: list[Notify] = []
        self._users: set[Callable[[], None]] = set()
        self._progress: list[JSON] = [f"Starting {model}"]

    async def endpoint(self, status: Notify) -> Endpoint:
        """Where it listens. Until it does, `status` hears what takes so long."""
        if not self._settled.is_set():
            status(*self._progress)
            self._waiting.append(status)
            try:
                await self._settled.wait()
            finally:
                self._waiting.remove(status)
        if self._endpoint:
            return self._endpoint
        if self._failure:
            raise ProviderError(self._failure)
        raise ProviderError("The local model was closed while it started.", passing=True)

    @contextmanager
    def telling_of_exit(self, end: Callable[[], None]) -> Iterator[None]:
        """Call `end` if the process goes while this block runs."""
        self._users.add(end)
        try:
            yield
        finally:
            self._users.discard(end)

    def _gone(self) -> None:
        self._endpoint = None
        self._settled.set()
        for end in list(self._users):
            end()

    async def _follow(self, child: Child, settings: Settings, on_end: Callable[[], None]) -> None:
        key = secrets.token_urlsafe(32)
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await child.stdin.send_all(json.dumps(asdict(settings) | {"key": key}).encode() + b"\n")
        unfinished = bytearray()
        async for chunk in child.stdout:
            for line in whole_lines(chunk, unfinished):
                match json.loads(line):
                    case {"status": progress}:
                        self._progress = progress
                        for status in self._waiting:
                            status(*self._progress)
                    case {"ready": url, "tools": tools, "images": images}:
                        can = Capabilities(tools=tools, images=images, structured=True)
                        self._endpoint = Endpoint(f"{url}/v1", key, can)
                        self._settled.set()
                    case {"error": failure}:
                        self._failure = failure
                        return on_end()
        code = await child.wait()
        log.warning("local model exited", model=settings.model, code=code)
        if not self._endpoint:  # So far, its stderr holds nobody's text.
            cause = child.stderr.strip().rpartition("\n")[2][:300] or "it may be out of memory"
            self._failure = f'"{settings.model}" exited with code {code} as it started: {cause}'
        return on_end()


@asynccontextmanager
async def open_server(settings: Settings, on_end: Callable[[], None]) -> AsyncIterator[Server]:
    """A server that is starting. `on_end` must leave this block: it has failed or died."""
    server = Server(settings.model)
    try:
        async with open_child(COMMAND) as child, trio.open_nursery() as nursery:
            nursery.start_soon(server._follow, child, settings, on_end)
            yield server
            nursery.cancel_scope.cancel()
    except OSError as error:
        raise ProviderError(f"The local model could not be started: {error}.") from None
    finally:
        server._gone()
