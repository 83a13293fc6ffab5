"""The people who use the programs of `hosted.py`. They share the stand-in model's core.

These adapters yield the `Meter` of that program beside their `turn`.
"""

import asyncio
import itertools
import json
import sys
import time
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import httptools
import msgspec

from greenroom.channels.words import WORKING

from . import ours, shop
from .load import WrongAnswerError, pin
from .meter import Meter


class _Program:
    """It stands for the program's `Meter`, and adds how this process kept up."""

    def __init__(self, process):
        self._process, self._own = process, Meter()

    async def line(self):
        if not (line := await self._process.stdout.readline()):
            raise RuntimeError("The program that was to be measured has ended.")
        return line.decode()

    async def _ask(self, method):
        self._process.stdin.write(f"{method}\n".encode())
        return json.loads(await self.line())

    async def start(self):
        await self._ask("start")
        await self._own.start()

    async def read(self):
        own = await self._own.read()
        clients = {"clients_busy": own["busy"], "clients_stall_ms": own["stall_ms"]}
        return await self._ask("read") | clients

    async def stop(self):
        await self._own.stop()
        await self._ask("stop")


@asynccontextmanager
async def _hosting(setting, address, *arguments):
    """Store the pasts, and start the program. `address(id)` gives a conversation's id and owner."""

    async def seed(id, messages):
        name, owner = address(id)
        await ai.conversation(name, assistant="shop", user_id=owner).reset(messages)

    async with ours.open_service(setting) as ai:
        await shop.give_pasts(setting, seed)
    data = json.dumps({name: value for name, value in vars(setting).items() if name != "tools"})
    command, pipe = [sys.executable, "-m", "benchmarks.compare.hosted"], asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, data, *arguments, stdin=pipe, stdout=pipe
    )
    pin(0)
    try:
        yield _Program(process)
    finally:
        process.stdin.close()
        await process.wait()


class _Browser(asyncio.Protocol):
    def __init__(self):
        self.body = []
        self.on_body = self.body.append
        self.data_received = httptools.HttpResponseParser(self).feed_data

    def connection_made(self, transport):
        self.transport = transport

    async def post(self, request, unread_s):
        """The start of an answer waits in the kernel, since only the time of its end counts."""
        self.body.clear()
        self.done = asyncio.Future()
        self.transport.write(request)
        self.transport.pause_reading()
        await asyncio.sleep(unread_s)
        self.transport.resume_reading()
        await self.done
        return b"".join(self.body)

    def on_message_complete(self):
        self.done.set_result(None)

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(ConnectionError("The server hung up."))


class _Chunk(msgspec.Struct, gc=False):
    type: str
    delta: str = ""


@asynccontextmanager
async def serve(setting):
    async def turn(id, text, read):
        if id not in browsers:
            _, browsers[id] = await connect(_Browser, url.hostname, url.port)
        message = {"role": "user", "parts": [{"type": "text", "text": text}]}
        body = msgspec.json.encode({"id": id, "message": message})
        request = b"%bcontent-length: %d\r\n\r\n%b" % (head.encode(), len(body), body)
        reply = await browsers[id].post(request, 0 if id == shop.WARM_UP else 0.95 * setting.ideal)
        if not reply.endswith(b"\n\ndata: [DONE]\n\n"):
            raise WrongAnswerError(f"{text!r} was answered with {reply[-200:]!r}")
        for line in reply.splitlines():
            if line.startswith(b"data: {") and (chunk := decode(line[6:])).type == "text-delta":
                read(chunk.delta)

    browsers, connect = {}, asyncio.get_running_loop().create_connection
    decode = msgspec.json.Decoder(_Chunk).decode
    async with _hosting(setting, lambda id: (f"web:operator:{id}", "operator")) as program:
        url = urlsplit((await program.line()).split()[-1])
        head = (
            f"POST /api/chat HTTP/1.1\r\nhost: {url.netloc}\r\n"
            f"authorization: Bearer {setting.key}\r\ncontent-type: application/json\r\n"
        )
        yield turn, program
    for browser in browsers.values():
        browser.transport.close()


class _Telegram:
    """The Bot API, as far as a bot needs it for text in direct chats. It refuses nothing."""

    def __init__(self, last_word):
        self._last_word, self._ids = last_word, itertools.count(1)
        self._updates, self._news = [], asyncio.Event()
        self._readers = {}

    async def say(self, chat, text):
        """Every text that the chat is shown, until one is a whole answer or is no answer."""
        id, user = next(self._ids), {"id": chat, "is_bot": False, "first_name": "Ann"}
        self._updates.append(
            {"update_id": id, "message": _message(id, chat, text) | {"from": user}}
        )
        self._news.set()
        _, shown, done = self._readers[chat] = id, [], asyncio.Future()
        await done
        return shown

    async def answer(self, method, fields):
        if method == "getMe":
            return {"id": 1, "is_bot": True, "first_name": "Shop", "username": "shop_bot"}
        if method == "getUpdates":
            offset = int(fields.get("offset", 0))
            self._updates = [each for each in self._updates if each["update_id"] >= offset]
            if not self._updates:
                self._news.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), int(fields["timeout"]))
            return self._updates[: int(fields["limit"])]
        if method not in ("sendMessage", "editMessageText"):
            return True
        chat, text = int(fields["chat_id"]), fields["text"]
        id = int(fields.get("message_id") or next(self._ids))
        question, shown, done = self._readers[chat]
        # A draft may show the whole answer, whose last edit then comes after the next question.
        if id > question and text != WORKING and not done.done():
            shown.append(text)
            if text.endswith(self._last_word) or "|" not in text:
                done.set_result(None)
        return _message(id, chat, text)


def _message(id, chat, text):
    place = {"id": chat, "type": "private"}
    return {"message_id": id, "date": int(time.time()), "chat": place, "text": text}


class _BotCall(asyncio.Protocol):
    def __init__(self, telegram):
        self.telegram, self.path, self.body = telegram, b"", b""
        self.data_received = httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport):
        self.transport = transport

    def on_url(self, url):
        self.path += url

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        method, fields = self.path.decode().rpartition("/")[2], json.loads(self.body or "{}")
        self.path = self.body = b""
        self.task = asyncio.create_task(self.reply(method, fields))

    async def reply(self, method, fields):
        result = await self.telegram.answer(method, fields)
        body = msgspec.json.encode({"ok": True, "result": result})
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        if not self.transport.is_closing():
            self.transport.write(head % len(body) + body)


@asynccontextmanager
async def channel(setting):
    def chat_of(id):
        return 2 if id == shop.WARM_UP else 1000 + int(id[1:])

    async def turn(id, text, read):
        seen = ""
        for shown in await telegram.say(chat_of(id), text):
            read(shown.removeprefix(seen))
            seen = shown

    telegram, loop = _Telegram(f" w{setting.deltas - 1}"), asyncio.get_running_loop()
    server = await loop.create_server(lambda: _BotCall(telegram), "127.0.0.1", backlog=4096)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    async with _hosting(setting, lambda id: (f"telegram:{chat_of(id)}",) * 2, url) as program:
        await program.line()
        yield turn, program
    server.close()
