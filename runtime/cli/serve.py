"""`greenroom serve`: the chat app for one operator, behind a token."""

import importlib
import os
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from greenroom.providers.errors import ArgumentError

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

_OF_THE_RUNTIME = ("providers", "limits", "before_step")


def serve(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODULE:OPTIONS]",
            help="A dict of conversation options in your code, such as `system` and `tools`.",
        ),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="NUMBER", help="0 for any free one.")
    ] = 8000,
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
    system: System = None,
    timeout: Timeout = None,
    store: Store = None,
    models: Models = None,
    base_url: BaseUrl = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
) -> None:
    try:
        from greenroom.server.standalone import run
    except ImportError as error:
        raise ArgumentError(
            f"Serving needs {error.name}: install Greenroom with its `server` extra."
        ) from None

    given = {"system": system, "timeout": timeout}
    options = _load(target) if target else {}
    options |= {name: value for name, value in given.items() if value is not None}
    runtime = {name: options.pop(name) for name in _OF_THE_RUNTIME if name in options}
    if models or base_url or "providers" not in runtime:
        settings = {"temperature": temperature, "max_tokens": max_tokens}
        runtime["providers"] = providers_for(models, base_url, **settings)
    elif temperature is not None or max_tokens is not None:
        raise ArgumentError(
            f"--temperature and --max-tokens do not reach the providers in {target}: "
            "set them there, or add --model."
        )
    run(host, port, origin or [], runtime | {"store": store_url(store)}, options)


def _load(target: str) -> dict[str, Any]:
    module, _, name = target.partition(":")
    if not module[:1].isidentifier() or not name:
        raise ArgumentError(f"{target!r} is not MODULE:OPTIONS, as in myapp:options.")
    sys.path.insert(0, os.getcwd())
    try:
        options = getattr(importlib.import_module(module.removesuffix(".py")), name, None)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"{target!r} cannot be loaded from this folder: {error}.") from None
    if not isinstance(options, Mapping):
        raise ArgumentError(f'{module} needs a dict called {name}, as in {name} = {{"tools": []}}.')
    return dict(options)
