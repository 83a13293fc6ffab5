"""What the `greenroom` command costs in CPU: its start, its work and its server. Linux only.

    uv run python -m benchmarks.commands [CASE ...] [--scale 1]

Each case is a process of its own, with bytecode cached and SQLite as its store. It prints a
Markdown table of milliseconds, and of those divided by the cost at half the size. The figures
include the command's start, but not the server's.
"""

import argparse
import base64
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pexpect

from benchmarks import model_server
from benchmarks.features.samples import history, image, trickle
from benchmarks.features.tables import begin, milliseconds, row
from benchmarks.obedient_server import answer, order, running

GREENROOM = [sys.executable, "-m", "greenroom.cli"]
_THEN_LEAVE = "; import os; os._exit(0)"  # The interpreter's clean-up is no part of an import.
STARTS = {
    "Python, importing Greenroom's dependencies": [
        "-c",
        "import attrs, cattrs, httptools, httpx, msgspec, structlog, trio" + _THEN_LEAVE,
    ],
    "The same with every name in `greenroom`": ["-c", "from greenroom import *" + _THEN_LEAVE],
    "`greenroom --help`": [*GREENROOM[1:], "--help"],
}
CASES = {}
_names = (f"c{number}" for number in itertools.count())


def case(title, size):
    def register(function):
        CASES[function.__name__] = function, title, size
        return function

    return register


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cost(*command, says=""):
    before = children_cpu()
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert says.strip() in printed
    return children_cpu() - before


def saved(data):
    path = Path(next(_names))
    path.write_bytes(data)
    return str(path)


def export_of(turns):
    messages = [{"type": "message", **message} for message in history(turns)]
    return saved(json.dumps({"sessionId": "s", "history": messages}).encode())


def imported(turns, prefix=""):
    name = next(_names)
    cost(*GREENROOM, "import", export_of(turns), "-c", prefix + name)
    return name


@case("`chat`, {:,} deltas to a pipe", 20_000)
def chat_deltas_piped(model, size):
    return cost(*GREENROOM, "chat", *model, trickle(size), says=answer(size))


@case("`chat`, {:,} deltas to a terminal", 20_000)
def chat_deltas_on_a_terminal(model, size):
    before = children_cpu()
    command = [*GREENROOM[1:], "chat", *model, trickle(size)]
    with pexpect.spawn(sys.executable, command, timeout=None) as terminal:
        assert terminal.read().count(b"word") >= size
    return children_cpu() - before


@case("`run`, {:,} turns", 2000)
def run_turns(model, size):
    lines = [json.dumps({"conversation": f"c{n // 10}", "text": order()}) for n in range(size)]
    return cost(*GREENROOM, "run", *model, saved("\n".join(lines).encode()), says=answer())


@case("`import` of {:,} turns", 10_000)
def import_transcript(model, size):
    return cost(*GREENROOM, "import", export_of(size), "-c", next(_names))


@case("`export` of {:,} turns", 10_000)
def export_transcript(model, size):
    return cost(*GREENROOM, "export", imported(size), says=answer(40))


@case("`show` of {:,} turns", 10_000)
def show_transcript(model, size):
    return cost(*GREENROOM, "show", imported(size), says="word")


@contextmanager
def serving(model):
    """Gives a client, and a function that tells the CPU that the server has used since then."""
    Path("shop.py").write_text(
        "from greenroom.providers import OpenAIChat\n"
        "async def look_up(query: str): return query\n"
        f"model = OpenAIChat('main', base_url={model[-1]!r}, images=True)\n"
        "OPTIONS = {'providers': [model], 'tools': [look_up], 'max_steps': 1000}"
    )
    command = [*GREENROOM, "serve", "shop:OPTIONS", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:

        def cpu():
            ticks = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

        try:
            url, token = server.stdout.readline().split()[-1].split("#token=")
            headers = {"authorization": f"Bearer {token}"}
            with httpx.Client(base_url=url, headers=headers, timeout=None) as client:
                post(client, next(_names), order())
                before = cpu()
                yield client, lambda: cpu() - before
        finally:
            server.terminate()


def asking(chat, text, *files):
    parts = [{"type": "text", "text": text}, *files]
    return {"id": chat, "message": {"id": next(_names), "role": "user", "parts": parts}}


def post(client, chat, text, *files):
    return said(client.post("/api/chat", json=asking(chat, text, *files)))


def said(response):
    lines = response.read().splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


@case("`serve`, {:,} turns", 400)
def serve_turns(model, size):
    chat = next(_names)
    with serving(model) as (client, spent):
        for _ in range(size):
            assert post(client, chat, order()) == answer()
        return spent()


@case("`serve`, {:,} deltas and a reconnection", 20_000)
def serve_deltas(model, size):
    chat = next(_names)
    with serving(model) as (client, spent):
        assert post(client, chat, trickle(size)) == answer(size)
        assert said(client.get(f"/api/chat/{chat}/stream")) == answer(size)
        return spent()


@case("`serve`, {:,} streams at once, each a tool call and 100 paced deltas", 200)
def serve_paced_streams(model, size):
    """All at once, each a tool call and then 100 deltas at 50 a second."""
    model_server.raise_file_limit()
    with model_server.running() as url, serving([url]) as (client, spent), ExitStack() as stack:
        address = client.base_url.netloc.decode()
        # Not httpx, which would wait for each response to begin before it sent the next request.
        users = [stack.enter_context(closing(HTTPConnection(address))) for _ in range(size)]
        for number, user in enumerate(users):
            body = json.dumps(asking(next(_names), str(number))).encode()
            user.request("POST", "/api/chat", body, client.headers)
        for number, user in enumerate(users):
            assert said(user.getresponse()) == model_server.answer("", number)
        return spent()


@case("`serve`, {:,} steps in one turn", 400)
def serve_steps(model, size):
    with serving(model) as (client, spent):
        assert post(client, next(_names), order(tool="look_up", steps=size)) == answer()
        return spent()


@case("`serve`, an image of {:,} bytes", 20_000_000)
def serve_image_bytes(model, size):
    url = f"data:image/png;base64,{base64.b64encode(image(size)).decode()}"
    file = {"type": "file", "mediaType": "image/png", "url": url}
    with serving(model) as (client, spent):
        assert post(client, next(_names), order(), file) == answer()
        return spent()


@case("`serve`, every page of a history of {:,} turns", 10_000)
def serve_transcript(model, size):
    chat = imported(size, "web:operator:")
    with serving(model) as (client, spent):
        pages = [client.get(f"/api/chat/{chat}").json()]
        while pages[-1]["more"]:
            before = {"before": pages[-1]["messages"][0]["id"]}
            pages.append(client.get(f"/api/chat/{chat}", params=before).json())
        assert sum(len(page["messages"]) for page in pages) == 2 * size
        assert post(client, chat, order()) == answer()
        return spent()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"beginnings of these: start, {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=7, help="of a start, whose best counts")
    options = parser.parse_args()
    wanted = tuple(options.cases or [""])

    with running() as (url,), tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.pop("GREENROOM_TOKEN", None)
        os.environ.setdefault("PYTHONPYCACHEPREFIX", f"{folder}/bytecode")
        os.environ["GREENROOM_STORE"] = f"sqlite:///{folder}/chats.db"
        model = ["--model", "main", "--base-url", url]
        begin("The command line and the server", ["CPU", "Growth"])
        if "start".startswith(wanted):
            starts = [[sys.executable, *arguments] for arguments in STARTS.values()]
            rounds = [[cost(*start) for start in starts] for _ in range(1 + options.repeats)]
            for name, *costs in zip(STARTS, *rounds, strict=True):
                row(name, milliseconds(min(costs)), "")
        for name, (function, title, size) in CASES.items():
            if name.startswith(wanted):
                size = max(2, round(size * options.scale))
                function(model, 20)  # Caches the bytecode.
                half, full = (max(function(model, n), 0.01) for n in (size // 2, size))
                row(title.format(size), milliseconds(full), f"{full / half:.1f}")


if __name__ == "__main__":
    main()
