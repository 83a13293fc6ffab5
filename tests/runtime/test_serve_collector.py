"""What `greenroom serve` does to the garbage collector, as a module that it serves sees it."""

import gc
import json

import pytest

from tests.serving import chunks, http, says, serve_command

pytestmark = pytest.mark.skipif(
    not gc.get_threshold()[2], reason="An incremental collector makes no full collections."
)

APP = """
import collections, gc, json, sys
from greenroom.testing import Call, Scripted

def full_collections(work):
    before = gc.get_stats()[2]["collections"]
    work()
    return gc.get_stats()[2]["collections"] - before

async def probe() -> str:
    walked = set(map(id, gc.get_objects()))
    unfrozen = [name for name, module in sys.modules.items() if id(module) in walked]
    live = collections.deque(([] for _ in range(300_000)), maxlen=300_000)
    gc.collect()

    def come_and_go():
        for _ in range(60):  # In waves, as Python counts only what outnumbers the freed.
            for _ in range(20_000):
                live.popleft()
            live.extend([] for _ in range(20_000))

    def grow():
        return [[] for _ in range(2 * sys.getallocatedblocks())]

    counts = {"steady": full_collections(come_and_go), "growing": full_collections(grow)}
    return json.dumps({"unfrozen": unfrozen, **counts})

app = {"providers": [Scripted(Call("probe"), "Done.")], "tools": [probe]}
"""


async def probed(folder, more=""):
    (folder / "probing.py").write_text(APP + more)
    store = f"--store=sqlite:///{folder}/chats.db"
    with serve_command("probing:app", store, PYTHONPATH=str(folder), GREENROOM_TOKEN="t") as served:
        async with http(served.url, "t") as web:
            told = chunks(await web.post("/api/chat", json=says("Hi")))
    return json.loads(next(chunk["output"] for chunk in told if "output" in chunk))


async def test_the_imports_are_frozen_and_only_a_growing_heap_is_collected_whole(tmp_path):
    found = await probed(tmp_path)
    packages = {name.partition(".")[0] for name in found["unfrozen"]}
    assert not packages & {"anyio", "greenroom", "starlette", "uvicorn"}
    assert found["steady"] == 0
    assert found["growing"] > 0


async def test_a_threshold_that_the_module_sets_stands(tmp_path):
    assert (await probed(tmp_path, "gc.set_threshold(700, 10, 11)"))["steady"] > 0
