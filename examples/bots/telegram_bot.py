"""A Telegram bot, on aiogram.

TELEGRAM_TOKEN=... GREENROOM_MODEL=anthropic:MODEL python examples/bots/telegram_bot.py
"""

import asyncio
import logging
import os
from typing import Any

from aiogram import Bot, Dispatcher, F, exceptions
from aiogram.filters import Command, CommandStart
from aiogram.types import LinkPreviewOptions, Message
from relay import Relay, open_relay

AS_TEXT: Any = {"parse_mode": None, "link_preview_options": LinkPreviewOptions(is_disabled=True)}

dispatcher = Dispatcher()


def chat_of(message: Message) -> str:
    """Each topic of a forum is a conversation of its own."""
    return f"{message.chat.id}/{message.message_thread_id if message.is_topic_message else ''}"


@dispatcher.message(CommandStart())
async def start(message: Message, relay: Relay) -> None:
    if relay.outbox.is_new(chat_of(message), str(message.message_id)):
        await message.answer("Hello! Ask me anything. /stop ends an answer.", **AS_TEXT)


@dispatcher.message(Command("stop"))
async def stop(message: Message, relay: Relay) -> None:
    await relay.stop(chat_of(message), key=str(message.message_id))


@dispatcher.message(F.text, ~F.text.startswith("/"), F.from_user)
async def hear(message: Message, relay: Relay) -> None:
    assert message.text and message.from_user
    await relay.hear(
        chat_of(message),
        message.text,
        key=str(message.message_id),
        user_id=str(message.from_user.id),
        name=None if message.chat.type == "private" else message.from_user.full_name,
    )


class Telegram:
    name, longest = "telegram", 4096
    passing = (
        exceptions.TelegramRetryAfter,
        exceptions.TelegramNetworkError,
        exceptions.TelegramServerError,
    )

    def __init__(self, bot: Bot) -> None:
        self.bot = bot

    def escape(self, text: str) -> str:
        return text

    async def post(self, chat: str, text: str) -> str:
        chat, _, topic = chat.partition("/")
        thread = int(topic) if topic else None
        message = await self.bot.send_message(chat, text, message_thread_id=thread, **AS_TEXT)
        return str(message.message_id)

    async def edit(self, chat: str, post: str, text: str) -> None:
        chat = chat.partition("/")[0]
        try:
            await self.bot.edit_message_text(text, chat_id=chat, message_id=int(post), **AS_TEXT)
        except exceptions.TelegramBadRequest as error:
            if "not modified" not in error.message:  # After a restart it may say that already.
                raise

    async def delete(self, chat: str, post: str) -> None:
        await self.bot.delete_message(chat.partition("/")[0], int(post))


async def main(bot: Bot, providers: Any = None) -> None:
    async with bot, open_relay(Telegram(bot), providers) as relay:
        # Asking for more updates acknowledges the earlier ones. Handled as tasks, they would be
        # acknowledged before they were stored.
        await dispatcher.start_polling(
            bot, relay=relay, handle_as_tasks=False, close_bot_session=False
        )


if __name__ == "__main__":
    logging.basicConfig()
    asyncio.run(main(Bot(os.environ["TELEGRAM_TOKEN"])))
