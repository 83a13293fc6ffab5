"""A Discord bot, on discord.py. It answers direct messages and mentions. Tell it "stop" to stop.

DISCORD_TOKEN=... GREENROOM_MODEL=anthropic:MODEL python examples/bots/discord_bot.py
"""

import asyncio
import logging
import os
import re
from typing import Any

import aiohttp
import discord
from relay import open_relay, until_stopped


class Discord:
    name, longest = "discord", 2000
    passing = (discord.DiscordServerError, aiohttp.ClientError, OSError)

    def __init__(self, client: discord.Client) -> None:
        self.client = client

    def channel(self, chat: str) -> discord.PartialMessageable:
        return self.client.get_partial_messageable(int(chat))

    def escape(self, text: str) -> str:
        return discord.utils.escape_markdown(text)

    async def post(self, chat: str, text: str) -> str:
        return str((await self.channel(chat).send(text, suppress_embeds=True)).id)

    async def edit(self, chat: str, post: str, text: str) -> None:
        await self.channel(chat).get_partial_message(int(post)).edit(content=text)

    async def delete(self, chat: str, post: str) -> None:
        await self.channel(chat).get_partial_message(int(post)).delete()


async def main(token: str, providers: Any = None) -> None:
    # Direct messages and mentions come with their text even without the privileged content intent.
    client = discord.Client(
        intents=discord.Intents.default(), allowed_mentions=discord.AllowedMentions.none()
    )

    @client.event
    async def on_message(message: discord.Message) -> None:
        assert client.user
        if message.author.bot or (message.guild and client.user not in message.mentions):
            return
        chat = str(message.channel.id)
        text = re.sub(f"<@!?{client.user.id}>", "", message.content).strip()
        if text.lower() == "stop":
            await relay.stop(chat, key=str(message.id))
        else:
            name = message.author.display_name if message.guild else None
            await relay.hear(
                chat, text, key=str(message.id), user_id=str(message.author.id), name=name
            )

    async with client:
        await client.login(token)
        async with open_relay(Discord(client), providers) as relay:
            await until_stopped(client.connect())


if __name__ == "__main__":
    logging.basicConfig()
    asyncio.run(main(os.environ["DISCORD_TOKEN"]))
