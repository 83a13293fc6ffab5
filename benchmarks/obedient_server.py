"""A model server on loopback, in a process of its own, that does what the user's message orders.

An order is the message's last line, made by `order`. The server speaks the wire protocols with
the events of the tests' stand-ins, but checks nothing of a request, so large ones are cheap. It
speaks Gemini's and Bedrock's only in isolation, since their stand-ins import the clouds' libraries.
"""

import asyncio
import json
import random
import re
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

from tests.isolation import is_isolated

_ORDER = re.compile(rb"ORDER ([\w=.,-]*);")
_RESULT = re.compile(
    rb'"(?:role":"tool|type":"(?:tool_result|function_call_output)|functionResponse|toolResult)"'
)
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
_AWS_STREAM = b"application/vnd.amazon.eventstream"
_ERROR = b"HTTP/1.1 %d No\r\ncontent-length: 2\r\n\r\n{}"
_WORD = "word "
MUG = {"name": "mug", "price": 4.5, "tags": ["blue"]}


def order(**wishes):
    """A message that orders an answer.

    `deltas` is its length, and `pace` the seconds between them. Before it come `steps` steps, each
    with `calls` calls to `tool`. With a chance of `odds`, the model "main" has the `fault`: "cut",
    "hang" or an HTTP status. With `json`, the answer is `MUG`. `sentence` is the words in each.
    """
    return "ORDER " + ",".join(f"{name}={value}" for name, value in wishes.items()) + ";"


def answer(deltas=20, sentence=0):
    if not sentence:
        return _WORD * deltas
    return f"Word {_WORD * (sentence - 2)}word. " * (deltas // sentence) + _WORD


@contextmanager
def running(certificate=None):
    """Give the server's base URLs: a plain one and, given a key and certificate, a TLS one."""
    command = [sys.executable, "-m", __name__, *([certificate] if certificate else [])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parent.parent, **pipes) as process:
        yield process.stdout.readline().decode().split()


def _events(kind, reply):
    body = {"model": "m", "messages": [], "stream_options": {"include_usage": True}}
    frames = getattr(kind, "frames", strict.sse)
    events = frames(kind().events(reply, body, strict.KEY))
    return [b"%x\r\n%b\r\n" % (len(event), event) for event in [*events, b""]]


@lru_cache(32)
def _saying(kind, deltas, sentence):
    return _events(kind, strict.Reply(answer(deltas, sentence)))


async def _reply(writer, kind, body):
    """False if the connection must be dropped."""
    given = _ORDER.match(body, body.rfind(b"ORDER "))
    wishes = dict(wish.split("=") for wish in given[1].decode().split(",") if wish) if given else {}
    fault = wishes.get("fault")
    if b'"model":"main"' not in body[:40] or random.random() >= float(wishes.get("odds", 1)):
        fault = None
    if fault and fault.isdigit():
        writer.write(_ERROR % int(fault))
        return True

    calls, pace = int(wishes.get("calls", 1)), float(wishes.get("pace", 0))
    steps = int(wishes.get("steps", "tool" in wishes))
    if steps and len(_RESULT.findall(body, given.end())) < steps * calls:
        asked = [strict.Call(wishes["tool"], {"query": "mugs"}) for _ in range(calls)]
        events = _events(kind, strict.Reply(*asked))
    elif "json" in wishes:
        events = _events(kind, strict.Reply(json.dumps(MUG)))
    else:
        events = _saying(kind, int(wishes.get("deltas", 20)), int(wishes.get("sentence", 0)))
    events = events[: len(events) // 2] if fault else events
    writer.write(_HEAD % (_AWS_STREAM if hasattr(kind, "frames") else b"text/event-stream"))
    for event in events if "pace" in wishes else [b"".join(events)]:
        writer.write(event)
        await writer.drain()
        if pace < 0.001:  # Too short for the event loop's timers.
            time.sleep(pace)
        else:
            await asyncio.sleep(pace)
    return fault != "cut"


def _kinds():
    kinds = {kind.path.encode(): kind for kind in strict.STAND_INS}
    if is_isolated():
        from tests.clouds import stand_ins

        kinds[b"/v1/models/main:streamGenerateContent?alt=sse"] = stand_ins.GenerateContent
        kinds[b"/v1/model/main/converse-stream"] = stand_ins.Converse
    return kinds


async def _talk(kinds, reader, writer):
    with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            if not await _reply(writer, kinds[head.split()[1]], body):
                break
    writer.close()
    with suppress(OSError, asyncio.CancelledError):
        await writer.wait_closed()


async def _serve(certificate=None):
    talk, schemes, urls = partial(_talk, _kinds()), {"http": None}, []
    if certificate:
        schemes["https"] = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        schemes["https"].load_cert_chain(certificate)
    for scheme, tls in schemes.items():
        server = await asyncio.start_server(talk, "127.0.0.1", ssl=tls, limit=2**24, backlog=4096)
        urls.append(f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
    print(*urls, flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    # Only here, because the vendors' SDKs would triple the heap of the process that is measured.
    from tests import strict

    asyncio.run(_serve(*sys.argv[1:]))
