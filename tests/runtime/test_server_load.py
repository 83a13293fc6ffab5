"""Paged histories, files by link, and what the server does when it is asked for too much."""

import base64
import json
from collections import Counter

import httpx
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.routing import Mount

import greenroom
from greenroom import Limits
from greenroom.providers import Provider
from greenroom.server import chat_app
from greenroom.server.body import read_body
from greenroom.testing import HANG, Delay, Scripted
from tests.runtime.test_server import ann_at, answered, messages
from tests.serving import by_name, http, says, serving, text_of

PNG = b"\x89PNG" + bytes(range(256)) * 500


def attached(data, media_type, filename=None):
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "file", "mediaType": media_type, "url": url, "filename": filename}


def with_parts(*parts, id="m1", chat="c1"):
    body = says("See", id, chat)
    body["messages"][0]["parts"] += parts
    return body


def in_process(app, user="ann"):
    transport, headers = httpx.ASGITransport(app), {"authorization": f"Bearer {user}"}
    return httpx.AsyncClient(transport=transport, base_url="http://shop", headers=headers)


@pytest.mark.parametrize(("count", "size", "pages"), [(250, 1, 3), (7, 400_000, 3), (100, 1, 1)])
async def test_a_history_comes_in_pages_of_bounded_length_and_size(count, size, pages):
    said = [f"{number}{'x' * size}" for number in range(count)]
    async with ann_at(Scripted()) as web:
        convo = web.ai.conversation("web:ann:c1")
        await convo.reset([greenroom.Message("system", "Secret."), *said])
        found = [(await web.get("/api/chat/c1")).json()]
        while found[0]["more"]:
            before = {"before": found[0]["messages"][0]["id"]}
            found.insert(0, (await web.get("/api/chat/c1", params=before)).json())
        assert (await web.get("/api/chat/c1?before=unknown")).status_code == 400
    assert len(found) == pages
    assert [text_of(message) for page in found for message in page["messages"]] == said


async def test_a_file_is_served_by_its_link_to_its_owner_alone():
    async with greenroom.open_runtime([Scripted()]) as ai:
        app = Starlette(routes=[Mount("/our shop", chat_app(ai, authenticate=by_name))])
        ann, bob, chat = in_process(app), in_process(app, "bob"), "/our shop/api/chat"
        photo = attached(PNG, "image/png", 'é"\r\n.png')
        await ann.post(chat, json=with_parts(photo, id="a/b?&#", chat="c?1"))
        await bob.post(chat, json=says("Mine", "a/b?&#", "c?1"))
        history = await ann.get(f"{chat}/c%3F1")
        link = history.json()["messages"][0]["parts"][1]["url"]
        served = await ann.get(link)
        assert len(history.content) < 2000
        assert (served.content, served.headers["content-length"]) == (PNG, str(len(PNG)))
        assert served.headers["content-type"] == "image/png"
        assert (
            served.headers["content-disposition"] == "inline; filename*=UTF-8''%C3%A9%22%0D%0A.png"
        )
        assert (await bob.get(link)).status_code == 404
        stolen = await bob.post(chat, json=with_parts(photo | {"url": link}, chat="c?1"))
        assert stolen.status_code == 400
        await ann.post(f"{chat}/c%3F1/reset")
        assert (await ann.get(link)).status_code == 404


@pytest.mark.parametrize(
    "kind", ["text/html", "image/svg+xml", "application/xml", "text/javascript"]
)
async def test_a_file_is_never_served_as_something_that_a_browser_would_run(kind):
    async with ann_at(Scripted()) as web:
        await web.post("/api/chat", json=with_parts(attached(b"<script>1</script>", kind)))
        served = await web.get((await messages(web))[0]["parts"][1]["url"])
    assert served.text == "<script>1</script>"
    assert served.headers["content-type"] == "text/plain; charset=utf-8"
    assert served.headers["content-disposition"] == "attachment"
    assert served.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in served.headers["content-security-policy"]


@pytest.mark.parametrize("trigger", ["submit-message", "regenerate-message"])
async def test_a_message_from_the_history_keeps_its_file_when_edited_or_answered_again(trigger):
    async with ann_at(model := Scripted("Seen.")) as web:
        await web.post("/api/chat", json=with_parts(photo := attached(PNG, "image/png")))
        stored, _ = await messages(web)
        body = {"id": "c1", "messages": [stored], "messageId": "m1", "trigger": trigger}
        assert answered(await web.post("/api/chat", json=body)) == "Seen."
        assert (await messages(web))[0] == stored
    assert [message.parts[1].url for message in model.requests[1].messages] == [photo["url"]]


async def test_readers_who_stall_hold_two_files_and_only_for_a_while(autojump_clock):
    async with greenroom.open_runtime([Scripted()]) as ai:
        app, started = chat_app(ai, authenticate=by_name), []
        await in_process(app).post("/api/chat", json=with_parts(attached(PNG, "image/png")))
        link = (await messages(in_process(app)))[0]["parts"][1]["url"]

        async def stall(message):
            if message["type"] == "http.response.start":
                started.append(round(trio.current_time() - began))
            else:
                await trio.sleep_forever()

        path, _, query = link.partition("?")
        headers = [(b"authorization", b"Bearer ann")]
        scope = {"type": "http", "method": "GET", "path": path, "query_string": query.encode()}
        began = trio.current_time()
        async with trio.open_nursery() as readers:
            for _ in range(5):
                readers.start_soon(app, scope | {"headers": headers}, trio.sleep_forever, stall)
    assert started == [0, 0, 30, 30, 60]


TINY = {"type": "file", "mediaType": "text/plain", "url": "data:,a"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (with_parts(*[TINY] * 100), None),
        (with_parts(*[TINY] * 101), "100 files"),
        (with_parts(*[{"type": "source"}] * 1000), "1,000 parts"),
        (says("Hi") | {"extra": [0] * 199_000}, None),
        (says("Hi") | {"extra": [0] * 201_000}, "JSON values"),
        (says('\\",[{' * 150_000), None),
        (with_parts(TINY | {"url": "data:," + "%41" * 100_001}), "base64"),
    ],
    ids=range(7),
)
async def test_a_request_is_bounded_in_what_it_holds_as_well_as_in_bytes(body, words):
    async with ann_at(Scripted("Fine.")) as web:
        response = await web.post("/api/chat", json=body)
    assert (response.status_code, (words or "Fine.") in response.text) == (
        413 if words else 200,
        True,
    )


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.text('\\",[a', max_size=12), st.integers(1, 5), st.booleans())
def test_values_are_counted_wherever_a_body_is_cut_and_whatever_its_strings_hold(
    text, size, inside
):
    class Upload:
        headers = {}  # noqa: RUF012

        async def stream(self):
            start = json.dumps({"a": text})[:-1].encode()
            for at in range(0, len(start), size):
                yield start[at : at + size]
            many = b"0," * 210_000
            yield b', "b": "%b"}' % many if inside else b', "b": [%b0]}' % many

    try:
        taken = trio.run(read_body, Upload(), 10**6)["a"] == text
    except Exception as refusal:
        taken = refusal.status_code != 413
    assert taken == inside


async def test_with_no_room_to_wait_the_sender_or_everyone_is_told_when_to_try_again():
    limits = Limits(running_turns=1, waiting_turns=0, drain=0)
    async with greenroom.open_runtime([Scripted(HANG)], limits=limits) as ai, serving(ai) as url:
        await ai.conversation("other").send("Hi").accepted()
        async with http(url) as web:
            full = await web.post("/api/chat", json=says("Hi"))
            assert await messages(web) == []
    assert (full.status_code, full.headers["retry-after"]) == (503, "1")
    assert full.text == "The server is busy: try again in 1 s."

    limits = Limits(queued_turns=0, drain=0)
    async with greenroom.open_runtime([Scripted(HANG)], limits=limits) as ai, serving(ai) as url:
        await ai.conversation("web:ann:c1", user_id="ann").send("Hi").accepted()
        async with http(url) as web:
            own = await web.post("/api/chat", json=says("Hi"))
    assert (own.status_code, own.headers["retry-after"]) == (429, "5")


async def test_a_request_that_was_turned_away_is_answered_when_it_comes_again(autojump_clock):
    model = Scripted([Delay(5), "Here."], max_concurrency=1)
    async with greenroom.open_runtime([model]) as ai:
        web = in_process(chat_app(ai, authenticate=by_name, timeout=10))
        await ai.chat("First").text()
        for _ in range(3):
            ai.chat("Crowd")
        await trio.sleep(0.1)
        refused = await web.post("/api/chat", json=says("Hi"))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "10")
        await trio.sleep(15)
        assert answered(await web.post("/api/chat", json=says("Hi"))) == "Here."
        assert [text_of(message) for message in await messages(web)] == ["Hi", "Here."]


@pytest.mark.parametrize("every", ["day", None])
async def test_a_spent_budget_is_a_429_that_says_when_it_starts_anew(autojump_clock, every):
    budgets = [greenroom.Budget(turns=1, per="user", every=every)]
    async with greenroom.open_runtime([Scripted("Here.")], budgets=budgets) as ai:
        web = in_process(chat_app(ai, authenticate=by_name))
        assert answered(await web.post("/api/chat", json=says("Hi"))) == "Here."
        spent = await web.post("/api/chat", json=says("More", "m2"))
        assert (spent.status_code, "budget is spent" in spent.text) == (429, True)
        assert ("retry-after" in spent.headers) == bool(every)
        await trio.sleep(int(spent.headers.get("retry-after", 0)) + 1)
        again = await web.post("/api/chat", json=says("More", "m2"))
        assert again.status_code == (200 if every else 429)


async def test_a_model_is_read_at_a_screens_pace_and_less_often_in_a_crowd(autojump_clock):
    class Paced(Provider):
        id = model = "paced"

        async def step(self, step):
            step.text("Every ")
            await trio.sleep(10)
            step.text(f"{step.pace} s")

    async def ask(number):
        told[answered(await web.post("/api/chat", json=says("Hi", chat=f"c{number}")))] += 1

    told = Counter()
    async with greenroom.open_runtime([Paced()]) as ai:
        web = in_process(chat_app(ai, authenticate=by_name))
        async with trio.open_nursery() as crowd:
            for number in range(503):
                crowd.start_soon(ask, number)
                await trio.sleep(0.01)
        assert told == {"Every 0.04 s": 200, "Every 0.1 s": 300, "Every 1.0 s": 3}
        await ask("late")
    assert told["Every 0.04 s"] == 201
