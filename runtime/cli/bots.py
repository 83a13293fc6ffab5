"""The bots of `greenroom serve`: their tokens, who may use them, and running them with no page."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from greenroom.providers.errors import ArgumentError

_TOKENS = {
    "Telegram": ["TELEGRAM_TOKEN"],
    "Discord": ["DISCORD_TOKEN"],
    "Slack": ["SLACK_BOT_TOKEN", "SLACK_APP_TOKEN"],
}


def from_environment(names: Sequence[str], allow: Sequence[str]) -> list[Callable[..., Any]]:
    """For each platform, a function from `assistant=` to its channel."""
    ids = [id for given in allow for id in given.replace(",", " ").split()]
    if ids and not names:
        raise ArgumentError("--allow is for a bot: add --telegram, --discord or --slack.")
    for name in names:
        for variable in _TOKENS[name]:
            if not os.environ.get(variable, "").strip():
                raise ArgumentError(f"--{name.lower()} needs a token: set {variable}.")
    return [partial(_channel, name, ids) for name in names]


def _channel(name: str, ids: Sequence[str], *, assistant: str) -> Any:
    from greenroom import channels

    logging.getLogger("discord.client").addFilter(lambda record: "voice" not in record.getMessage())
    others = tuple(f"{other.lower()}:" for other in _TOKENS if other != name)
    own = [id.removeprefix(f"{name.lower()}:") for id in ids if not id.startswith(others)]
    return getattr(channels, name)(
        *(os.environ[variable] for variable in _TOKENS[name]),
        assistant=assistant,
        allow="everyone" if [id.lower() for id in own] == ["everyone"] else own,
        api_url=os.environ.get(f"{name.upper()}_API_URL", "").strip() or None,
    )


def run(runtime: Mapping[str, Any], announce: Callable[[str], None]) -> None:
    """Until SIGINT or SIGTERM, after which the answers under way get time to finish."""
    import asyncio
    import signal
    from contextlib import suppress

    from greenroom.aio import open_runtime

    async def main() -> None:
        async with open_runtime(**runtime, close_on_unload=False):
            stopped, loop = asyncio.Event(), asyncio.get_running_loop()

            def stop() -> None:
                stopped.set()
                loop.remove_signal_handler(signal.SIGINT)  # A second Ctrl-C does not wait.

            for number in (signal.SIGINT, signal.SIGTERM):
                with suppress(NotImplementedError):  # On Windows.
                    loop.add_signal_handler(number, stop)
            lines = []
            for channel in runtime["channels"]:
                hint = " Nobody is allowed yet: write to it, and give --allow the id that it tells."
                name = type(channel).__name__
                lines.append(f"Answering on {name}.{hint if channel.allow == set() else ''}")
            announce("\n".join(lines))
            await stopped.wait()

    logging.basicConfig()  # The log is the only place that tells why a turn failed.
    try:
        from uvloop import run
    except ImportError:  # It comes with the extra `server`, and not on Windows.
        asyncio.run(main())
    else:
        run(main())
