"""A Slack bot, on Bolt in Socket Mode. It answers direct messages, and mentions in their thread.

export SLACK_BOT_TOKEN=... SLACK_APP_TOKEN=...
GREENROOM_MODEL=anthropic:MODEL python examples/bots/slack_bot.py

Tell it "stop" to stop.
"""

import asyncio
import html
import logging
import os
from typing import Any

import aiohttp
from relay import open_relay, until_stopped
from slack_bolt.adapter.socket_mode.async_handler import AsyncSocketModeHandler
from slack_bolt.async_app import AsyncApp, AsyncBoltContext
from slack_sdk.errors import SlackApiError
from slack_sdk.web.async_client import AsyncWebClient


class BusyError(Exception):
    def __init__(self, retry_after: float) -> None:
        self.retry_after = retry_after


class Slack:
    name, longest = "slack", 3000
    passing = (BusyError, aiohttp.ClientError, OSError)

    def __init__(self, client: AsyncWebClient) -> None:
        self.client = client

    def escape(self, text: str) -> str:
        return text

    async def post(self, chat: str, text: str) -> str:
        thread = chat.partition("/")[2] or None
        quiet = {"unfurl_links": False, "unfurl_media": False}
        answer = await self._call(
            "chat.postMessage", chat, thread_ts=thread, **literal(text), **quiet
        )
        return str(answer["ts"])

    async def edit(self, chat: str, post: str, text: str) -> None:
        await self._call("chat.update", chat, ts=post, **literal(text))

    async def delete(self, chat: str, post: str) -> None:
        await self._call("chat.delete", chat, ts=post)

    async def _call(self, method: str, chat: str, **fields: Any) -> Any:
        fields = {name: value for name, value in fields.items() if value is not None}
        try:
            return await self.client.api_call(
                method, json={"channel": chat.partition("/")[0], **fields}
            )
        except SlackApiError as error:
            response: Any = error.response
            status = getattr(response, "status_code", None) or response.status
            if status == 429 or status >= 500:
                raise BusyError(float(response.headers.get("Retry-After", 5))) from error
            raise


def literal(text: str) -> dict[str, Any]:
    """A rich text element is shown as it is. `text` is for notifications, and would be parsed."""
    section = {"type": "rich_text_section", "elements": [{"type": "text", "text": text}]}
    blocks = [{"type": "rich_text", "elements": [section]}]
    return {"blocks": blocks, "text": html.escape(text[:300], quote=False), "parse": "none"}


async def main(client: AsyncWebClient, app_token: str, providers: Any = None) -> None:
    # An event is acknowledged when its listener returns, and so only once it is stored.
    app = AsyncApp(client=client, process_before_response=True)

    async def hear(event: dict[str, Any], context: AsyncBoltContext) -> None:
        direct = event.get("channel_type") == "im"
        chat = f"{event['channel']}/{event.get('thread_ts', '' if direct else event['ts'])}"
        text = html.unescape(event["text"].replace(f"<@{context.bot_user_id}>", "")).strip()
        if text.lower() == "stop":
            await relay.stop(chat, key=event["ts"])
        elif not event.get("bot_id") and not event.get("edited"):
            user = event["user"]
            name = None if direct else event.get("user_profile", {}).get("real_name") or user
            await relay.hear(chat, text, key=event["ts"], user_id=user, name=name)

    async def hear_direct(event: dict[str, Any], context: AsyncBoltContext) -> None:
        if event.get("channel_type") == "im" and event.get("subtype") in (None, "file_share"):
            await hear(event, context)

    app.event("app_mention")(hear)
    app.event("message")(hear_direct)
    async with open_relay(Slack(client), providers) as relay:
        handler: Any = AsyncSocketModeHandler(app, app_token)
        try:
            await until_stopped(handler.start_async())
        finally:
            await handler.close_async()


if __name__ == "__main__":
    logging.basicConfig()
    asyncio.run(main(AsyncWebClient(os.environ["SLACK_BOT_TOKEN"]), os.environ["SLACK_APP_TOKEN"]))
