"""What the HTTP providers share: their options, one request, and what its failure is called.

A protocol is a subclass. It must give `encode` and `begin`, which make a request's JSON and the
`Decoder` of its reply, with no I/O. The decoder names its own framing. Where a vendor departs from
OpenAI's habits, the protocol also gives `target` (the URL, and how the model is named),
`protocol_headers` (a key that stays the same) or `authorize` (credentials that do not).
"""

import hashlib
import os
import re
import ssl
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property, lru_cache, partial
from typing import Generic, Self, TypeVar

import httpx
from attrs import define, evolve, field

from ..attachments import files_in
from ..contract import READY, Capabilities, Provider, Readiness, Session, Setup, Step
from ..data import EMPTY, JSON, freeze
from ..errors import ArgumentError, ProviderError
from ..http.own_client import send_by
from ..http.proxy import basic_login
from ..http.tls import Verify
from ..http.transport import open_transport
from ..messages import Message
from ..photos import ImageLimits, Photos
from ..prices import Price
from ..remembered import Remembered
from ..shortage import ShortageError, shortage_behind
from ..stateful import ThroughStep, current_session
from ..vendors import at_host
from . import auth, failures
from .auth import FROM_ENVIRONMENT, Default, KeyFunction
from .decoder import Decoder, ReportedError
from .encoding import json_bytes, without_none
from .exchange import ErrorResponse, Exchange, Send

Encoded = TypeVar("Encoded")

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[\t -~]*", re.ASCII)


@lru_cache(256)
def _endpoint(base_url: str, path: str) -> httpx.URL:
    try:
        url = httpx.URL(base_url.strip())
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 65536:
            base = url.raw_path.decode().partition("?")[0]
            return url.copy_with(path=base.rstrip("/").removesuffix(path) + path)
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise ArgumentError("base_url must be a whole URL, such as http://localhost:11434/v1.")


@define(eq=False, repr=False, slots=False, kw_only=True)
class WireProvider(Provider, Generic[Encoded]):
    """A model behind an HTTP API: the base of the HTTP providers, with the options they share.

    Making one does no I/O, so one for each tenant's key is cheap.
    """

    # A protocol sets these on its class or, before `__attrs_post_init__` runs here, on itself.
    vendor = ""
    """The default `id`, to which a `base_url` of the caller's own adds its host."""
    vendor_url = ""
    """For a subclass: the default `base_url`."""
    key_variable = ""
    """For a subclass: the environment variable that has the vendor's key."""
    path = ""
    """For a subclass: the path of a request, under `base_url`."""
    abilities = Capabilities()
    """For a subclass: its capabilities, except those that the caller overrides."""

    model: str = field(kw_only=False)
    """The model's name at that API."""
    base_url: str | None = None
    """Where the API is, by default the vendor's. A query, such as `?api-version=...`, is kept.
    `OPENAI_BASE_URL` and its like are not read.
    """
    api_key: str | KeyFunction | Default | None = FROM_ENVIRONMENT
    """The key, a function that gives it, or `None` for no key. By default it is read from the
    vendor's variable, but only if `base_url` is the vendor's.
    """
    id: str = ""
    """By default the vendor's name, such as `"openai"`. With a `base_url` of your own, `@HOST` or
    `@HOST:PORT` follows.
    """
    local: bool = False
    """Whether `local_only` conversations may use it. It is not guessed from the URL, since a
    loopback port may well be a gateway to a cloud.
    """

    temperature: float | None = None
    """This and the next three are left to the server unless you give them."""
    top_p: float | None = None
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    extra_headers: Mapping[str, str] = EMPTY
    """Added to each request, in place of any header of the same name."""
    extra_body: Mapping[str, JSON] = EMPTY
    """Added to each request's JSON. An object is merged with Greenroom's, one level deep. `None`
    removes a field.
    """
    send_metadata: bool = False
    """Send the conversation's `user_id` and `metadata`, as far as the protocol has fields for them.
    OpenAI takes 16 entries of 512 characters, and over Chat Completions only with
    `extra_body={"store": True}`.
    """

    tools: bool | None = None
    """This and the next three say what the model can do, where that is not the
    provider's default.
    """
    structured: bool | None = None
    images: bool | None = None
    pdf: bool | None = None

    max_concurrency: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    price: Price | None = None
    context_tokens: int | None = None
    """What the model takes, prompt and reply together. By default it comes from the extra `prices`,
    if that lists the model.
    """

    verify: Verify = True
    """Which certificates to trust: `True`, a PEM file or folder, an `ssl.SSLContext`,
    or `False`.
    """
    http_client: httpx.AsyncClient | None = None
    """A client of your own, in place of Greenroom's connections. You open and close it."""
    connect_timeout: float = 10
    """Seconds for the name look-up, the connection, any proxy and the TLS handshake."""
    stall_timeout: float = 300
    """Seconds until a reply's first event, and between two. Keep-alives and pings do not count."""

    def encode(self, message: Message) -> Encoded:
        """Turn `message` into whatever form `begin` needs.

        A session keeps the result from step to step, so never change it afterwards.
        """
        raise NotImplementedError

    def begin(self, step: Step, messages: list[Encoded]) -> tuple[dict[str, JSON], Decoder]:
        """The request's JSON, but for the fields that `target` gives, and a decoder for its reply.

        Fields that are `None` are left out.
        """
        raise NotImplementedError

    def target(self, model: str) -> tuple[httpx.URL, dict[str, JSON]]:
        """How to ask `model` for a stream: the URL, and the fields to add to the request's JSON.

        By default these are its own URL, and `model` and `stream`.
        """
        return self.url, {"model": model, "stream": True}

    def protocol_headers(self, key: str) -> dict[str, str]:
        """The headers that stay the same, with the one that carries `key` unless that is empty.

        By default that is a bearer token.
        """
        return {"authorization": f"Bearer {key}"} if key else {}

    async def authorize(self, request: httpx.Request, setup: Setup) -> None:
        """Set the headers that differ from request to request, such as a token or a signature.

        It is called before each try, with the request otherwise complete. Give any wait a time
        limit. The message of a `ProviderError` is read after the provider's id.
        """
        if callable(self.api_key):
            with auth.time_limit(self.connect_timeout, "its api_key function"):
                key = await auth.call_key_function(self.api_key, setup.shared.outside)
            request.headers.update(self.protocol_headers(key))
            request.headers.update(self.extra_headers)

    def is_vendors(self, url: httpx.URL) -> bool:
        """Whether `url` is another address of the vendor's, which may be sent its key."""
        return False

    def adapted(self, step: Step, said: str) -> Self | None:
        """A copy that asks in another way, if a refusal in these words calls for one.

        The session asks again through the copy, and keeps to it.
        """
        return None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model.strip():
            raise ArgumentError(
                f"{type(self).__name__} needs a model's name as its first argument."
            )
        for name in ("connect_timeout", "stall_timeout"):
            if not isinstance(seconds := getattr(self, name), int | float) or not seconds > 0:
                raise ArgumentError(f"{name} must be a positive number of seconds, or math.inf.")
        if not isinstance(self.verify, bool | str | os.PathLike | ssl.SSLContext):
            raise ArgumentError("verify must be a bool, a PEM file's path or an ssl.SSLContext.")
        if self.http_client and self.verify is not True:
            raise ArgumentError("verify has no effect on an http_client: give it to that client.")

        home = _endpoint(self.vendor_url, self.path)
        self.url = home if self.base_url is None else _endpoint(str(self.base_url), self.path)
        at_home = (self.url.scheme, self.url.netloc) == (home.scheme, home.netloc)
        self.at_vendor = at_home or self.is_vendors(self.url)
        self.key_given = self.api_key is not FROM_ENVIRONMENT
        if not self.key_given:
            self.api_key = os.environ.get(self.key_variable) if self.at_vendor else None
        if not callable(self.api_key):
            self.api_key = auth.checked_key(self.api_key)
        for name in ("extra_headers", "extra_body"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise ArgumentError(f"{name} must be a dict.")
        for name, value in (self.extra_headers or EMPTY).items():
            if not isinstance(value, str) or not _HEADER.fullmatch(f"{name}\n{value}"):
                raise ArgumentError(f"extra_headers[{name!r}] must be one line of plain ASCII.")
        self.extra_headers = dict(self.extra_headers) if self.extra_headers else EMPTY

        host = "" if at_home else f"@{self.url.netloc.decode()}"
        self.id = self.id or self.vendor + host
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop and list(self.stop)
        self.extra_body = freeze(self.extra_body, "extra_body") if self.extra_body else EMPTY
        given = {name: getattr(self, name) for name in ("tools", "structured", "images", "pdf")}
        given = {name: value for name, value in given.items() if value is not None}
        self.capabilities = evolve(self.abilities, **given) if given else self.abilities

    @property
    def status(self) -> Readiness:
        if self.api_key or not self.at_vendor:
            return READY
        way_out = "its api_key is empty" if self.key_given else f"set {self.key_variable}"
        return Readiness(False, f"has no key ({way_out})")

    @cached_property
    def listed_at(self) -> str | None:
        url = self.url
        public = url.scheme == "https" and re.search(r"\.[a-z]+$", url.host) and not self.local
        return f"https://{url.host}{url.path}" if public else None

    @property
    def key_hint(self) -> str:
        """Where to look when the server refuses the credentials."""
        from_environment = self.at_vendor and not self.key_given
        return f"api_key or {self.key_variable}" if from_environment else "api_key"

    @cached_property
    def credential(self) -> Hashable:
        keys = [header for header in self._headers if auth.is_secret(header[0].decode())]
        digest = hashlib.sha256(json_bytes([self.url.query, keys])).hexdigest()
        if not callable(self.api_key):
            return self._address, digest
        # Its keys change, so the function itself stands for the account.
        function = self.api_key if isinstance(self.api_key, Hashable) else id(self.api_key)
        return self._address, digest, function

    def open_session(self, setup: Setup) -> AbstractAsyncContextManager[Session]:
        overridden = getattr(self.step, "__func__", None) is not _OWN_STEP
        return nullcontext(ThroughStep(self, _Session(self)) if overridden else _Session(self))

    async def step(self, step: Step) -> None:
        """Send one request, and write its reply into `step`. Every step comes through here.

        Raises `ProviderError`. When cancelled it closes the connection, which stops the model.
        """
        await (current_session(self) or _Session(self)).step(step)

    async def _ask(self, step: Step, session: "_Session[Encoded]") -> Self | None:
        """Returns `None` once the reply is written, or else a copy to ask in place of this one."""
        request, decoder = self._request(step, await session.encoded(step.messages))
        headers: Sequence[tuple[bytes, bytes]] = self._headers
        try:
            send = await self._sender(step.setup)
            await self.authorize(request, step.setup)
            headers = tuple(request.headers.raw)
            exchange = Exchange(send, request, decoder, self.stall_timeout)
            del send, request  # It holds the whole prompt, and the reply may take minutes.
            await exchange.run()
            return None
        except ErrorResponse as refused:
            read = failures.read(failures.from_body(refused.body), refused.status, refused.headers)
            if not (read.overflow or read.kind) and (adapted := self.adapted(step, read.said)):
                return adapted
            subject = f'"{self.id}" at {self._address} answered {refused.status}'
            failure = read.error(subject, self._secrets(headers), self.key_hint)
        except ReportedError as reported:
            read = failures.read(reported.error)
            subject = f'"{self.id}" at {self._address} failed in mid-answer'
            failure = read.error(subject, self._secrets(headers), self.key_hint)
        except (ProviderError, OSError) as error:
            if code := shortage_behind(error):
                failure = ShortageError(code)
            elif isinstance(error, ProviderError):
                failure = error
            else:
                raise
            reason = failures.one_line(str(failure), self._secrets(headers))
            failure.args = (f'"{self.id}" at {self._address} {reason}.',)
        # Raised out here, so that it holds on to no exception that has the request in it.
        raise failure from None

    async def _sender(self, setup: Setup) -> Send:
        if client := self.http_client:
            return partial(send_by, client, setup.shared.outside)
        trust = os.fspath(self.verify) if isinstance(self.verify, os.PathLike) else self.verify
        key = (open_transport, trust, self.local)
        close = partial(setup.shared.close, key)
        opener = partial(
            open_transport,
            self.verify,
            direct=self.local,
            watch=setup.shared.watch,
            on_unused=close,
        )
        return (await setup.shared.get(key, opener)).send

    def _request(self, step: Step, messages: list[Encoded]) -> tuple[httpx.Request, Decoder]:
        body, decoder = self.begin(step, messages)
        url, fields = self.target(step.setup.model or self.model)
        url = url.copy_with(userinfo=b"") if url.userinfo else url
        body = fields | body
        for name, extra in self.extra_body.items():
            ours = body.get(name)
            both = isinstance(ours, dict) and isinstance(extra, dict)
            body[name] = {**ours, **extra} if both else extra  # type: ignore[dict-item]
        content = json_bytes(without_none(body))
        headers = [*self._headers, (b"content-length", b"%d" % len(content))]
        timeout = {"connect": self.connect_timeout, "read": None, "write": None, "pool": None}
        stream = httpx.ByteStream(content)
        request = httpx.Request(
            "POST", url, headers=headers, stream=stream, extensions={"timeout": timeout}
        )
        return request, decoder

    @cached_property
    def _image_limits(self) -> ImageLimits:
        limits = at_host(self.url.host).image_limits
        return (
            evolve(limits, webp=False) if self.local else limits
        )  # llama.cpp needs ffmpeg for it.

    @cached_property
    def _address(self) -> str:
        """The URL without the parts that may hold a secret."""
        return f"{self.url.scheme}://{self.url.netloc.decode()}{self.url.path}"

    @cached_property
    def _headers(self) -> list[tuple[bytes, bytes]]:
        headers = {
            "host": self.url.netloc.decode(),
            "user-agent": "greenroom",
            "content-type": "application/json",
            "accept": "text/event-stream, application/json",
            "accept-encoding": "identity",
        }
        if self.url.userinfo:
            headers["authorization"] = basic_login(self.url)
        headers |= self.protocol_headers(self.api_key if isinstance(self.api_key, str) else "")
        headers |= {name.lower(): value.strip() for name, value in self.extra_headers.items()}
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    def _secrets(self, headers: Sequence[tuple[bytes, bytes]]) -> list[str]:
        key = self.api_key if isinstance(self.api_key, str) else ""
        return auth.secrets_in(self.url, [*headers, (b"key", key.encode())])


_OWN_STEP = WireProvider.step
"""As it is defined here, since instrumentation may replace it on the class itself."""


class _Session(Generic[Encoded]):
    """Keeps the last prompt's encoded messages: at most one more copy of its text, and no files."""

    __slots__ = ("_kept", "_photos", "_provider")

    def __init__(self, provider: WireProvider[Encoded]) -> None:
        self._provider = provider
        self._kept: Remembered[Encoded] = Remembered()
        self._photos: Photos | None = None

    async def encoded(self, messages: Sequence[Message]) -> list[Encoded]:
        encode = self._provider.encode
        if not (self._photos or files_in(messages[self._kept.shared_with(messages) :])):
            return list(self._kept.of(messages, encode))
        self._photos = self._photos or Photos(self._provider._image_limits)
        messages = await self._photos.fit(messages)
        kept = iter(self._kept.of([each for each in messages if not files_in([each])], encode))
        return [encode(each) if files_in([each]) else next(kept) for each in messages]

    async def step(self, step: Step) -> None:
        if adapted := await self._provider._ask(step, self):
            self._provider, self._kept = adapted, Remembered()
            step.status(f'"{adapted.id}" refused the form of the request: trying another')
            # Unlike a failure, a pause keeps this session. The next request is a step like any.
            step.finish("pause")
