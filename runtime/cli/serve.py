"""`greenroom serve`: the chat app for one operator, behind a token, or bots."""

import copy
import importlib
import os
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Annotated, Any

import typer

from greenroom.providers.errors import ArgumentError

from . import bots
from .collector import Collector
from .options import (
    BaseUrl,
    MaxTokens,
    Models,
    Store,
    System,
    Temperature,
    Timeout,
    providers_for,
    store_url,
)
from .shares import share_out
from .terminal import note
from .workers import Worker, supervise

_OF_THE_RUNTIME = ("providers", "limits", "before_step")
_OF_THE_APP = ("body_bytes", "page", "authenticate", "origins", "user_id")
_MOST_FILES = 65_536
_SLACK_CONNECTIONS = 10


def serve(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODULE:NAME]",
            help="In your code: an Assistant, a list of them, or a dict of conversation options.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            metavar="NUMBER",
            help="8000 unless given; 0 for any free one. A bot has the page only with this.",
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. There is no TLS.")
    ] = "127.0.0.1",
    origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="A site whose pages may call the server, or that it is reached as. Repeatable.",
        ),
    ] = None,
    workers: Annotated[
        int,
        typer.Option(
            min=1,
            max=256,
            metavar="COUNT",
            help="Processes to serve with, on one port and one store. Each uses one core.",
        ),
    ] = 1,
    telegram: Annotated[
        bool, typer.Option("--telegram", help="Run a Telegram bot, with `TELEGRAM_TOKEN`.")
    ] = False,
    discord: Annotated[
        bool, typer.Option("--discord", help="Run a Discord bot, with `DISCORD_TOKEN`.")
    ] = False,
    slack: Annotated[
        bool,
        typer.Option(
            "--slack", help="Run a Slack app, with `SLACK_BOT_TOKEN` and `SLACK_APP_TOKEN`."
        ),
    ] = False,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="A user or chat that may use the bot, or `everyone`. Repeatable."
        ),
    ] = None,
    system: System = None,
    timeout: Timeout = None,
    store: Store = None,
    models: Models = None,
    base_url: BaseUrl = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
) -> None:
    wanted = {"Telegram": telegram, "Discord": discord, "Slack": slack}
    makers = bots.from_environment([name for name in wanted if wanted[name]], allow or [])
    if port is None and not makers:
        port = 8000
    if slack and workers > _SLACK_CONNECTIONS:
        raise ArgumentError(
            f"Slack gives an app {_SLACK_CONNECTIONS} connections, and each worker takes one: "
            "lower --workers."
        )
    worker = Worker.current() if workers > 1 else None
    if workers > 1 and not worker:
        if port is None:
            supervise(workers)
        else:
            supervise(workers, token=_server().new_token(), listener=_server().listen(host, port))
        return
    say = note if not worker or worker.is_first else lambda text: None
    given = {"system": system, "timeout": timeout}
    collector = Collector()
    options = _load(target) if target else {}
    runtime = {name: options.pop(name) for name in _OF_THE_RUNTIME if name in options}
    if models or base_url or "providers" not in runtime:
        settings = {"temperature": temperature, "max_tokens": max_tokens}
        runtime["providers"] = providers_for(models, base_url, say, **settings)
    elif temperature is not None or max_tokens is not None:
        raise ArgumentError(
            f"--temperature and --max-tokens do not reach the providers in {target}: "
            "set them there, or add --model."
        )
    app = {name: options.pop(name) for name in _OF_THE_APP if name in options}
    assistants = _assistants(options, {k: v for k, v in given.items() if v is not None})
    runtime |= {"store": store_url(store), "assistants": assistants}
    if makers:
        runtime["channels"] = [make(assistant=assistants[0].name) for make in makers]
    if worker:
        share_out(runtime, workers, say)
    _allow_more_files()
    server = None if port is None else _server()

    def announce(text: str) -> None:
        collector.tune()  # No sooner, since opening the store and logging in import more.
        (worker.announce if worker else partial(print, flush=True))(text)

    if not server:
        bots.run(runtime, announce)
        return
    if worker:
        listener, token = socket.socket(fileno=worker.orders.listener), worker.orders.token
    else:
        token, listener = server.new_token(), server.listen(host, port)
    server.run(
        listener,
        token,
        host=host,
        origins=origin or [],
        runtime=runtime,
        options=app | {"assistant": assistants[0].name},
        announce=announce,
    )


def _server() -> ModuleType:
    try:
        return importlib.import_module("greenroom.server.standalone")
    except ImportError as error:
        raise ArgumentError(
            f"Serving needs {error.name}: install Greenroom with its `server` extra."
        ) from None


def _allow_more_files() -> None:
    """A stream takes two descriptors, and a shell commonly starts a program with 1,024."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
        if 0 <= soft < most:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _assistants(options: dict[str, Any], flags: dict[str, Any]) -> list[Any]:
    """The module's own, or else one made of its options. Chats begin with the first."""
    from greenroom import Assistant

    own, first = options.pop("assistants", ()), options.pop("assistant", None)
    if not isinstance(own, list | tuple) or not all(isinstance(each, Assistant) for each in own):
        raise ArgumentError("`assistants` must be a list of greenroom.Assistant.")
    if first is None and (options or not own):
        return [Assistant("serve", **options | flags), *own]
    if options:
        raise ArgumentError(
            f"With `assistant`, `{min(options)}` is that Assistant's: move it there."
        )
    ordered = sorted(own, key=lambda each: each.name != first)
    if first is not None and (not ordered or ordered[0].name != first):
        raise ArgumentError(f"There is no assistant {first!r}: list it in `assistants`.")
    chosen = copy.copy(ordered[0])
    chosen.options = {**chosen.options, **flags}
    return [chosen, *ordered[1:]]


def _load(target: str) -> dict[str, Any]:
    module, _, name = target.partition(":")
    if not module[:1].isidentifier() or not name:
        raise ArgumentError(f"{target!r} is not MODULE:NAME, as in myapp:assistant.")
    sys.path.insert(0, os.getcwd())
    try:
        options = getattr(importlib.import_module(module.removesuffix(".py")), name, None)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"{target!r} cannot be loaded from this folder: {error}.") from None
    from greenroom import Assistant

    if isinstance(options, Assistant | list | tuple):
        return {"assistants": [options] if isinstance(options, Assistant) else options}
    if not isinstance(options, Mapping):
        raise ArgumentError(
            f'{module} needs a dict called {name}, as in {name} = {{"tools": []}}, '
            "or an Assistant or a list of them by that name."
        )
    return dict(options)
