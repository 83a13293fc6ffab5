"""What the HTTP providers share, seen through `OpenAIChat`: options, failures and timeouts."""

import gzip
import itertools
import socket
import traceback
from collections import Counter

import httpx
import pytest
import trio
from attrs import evolve

import greenroom
from greenroom.providers import Anthropic, OpenAIChat, OpenAIResponses, Usage, WireProvider
from greenroom.providers.errors import ArgumentError, LimitError
from greenroom.providers.limits import Limits
from greenroom.providers.messages import FilePart, Message
from tests import strict
from tests.model_server import CUT, HANG, ModelServer, Reply, chunk, event, fails, plain, says
from tests.providers.by_hand import Notebook, ask, eventually, failure, open_shared

KEY = "sk-very-secret"


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def on(server, *replies, **options):
    server.replies += replies
    return OpenAIChat("m", base_url=server.url, **options)


@pytest.mark.parametrize(
    ("base_url", "gets_key"),
    [
        (None, True),
        ("https://API.openai.com:443/v1/", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example.test/v1", False),
        ("https://api.openai.com@example.test/v1", False),
    ],
)
async def test_a_key_from_the_environment_goes_only_to_its_vendor(monkeypatch, base_url, gets_key):
    def respond(request):
        seen.append(request.headers.get("authorization", ""))
        return httpx.Response(200, content=chunk("stop"))

    seen = []
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r\n")
    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        await ask(OpenAIChat("m", base_url=base_url, http_client=client))
    assert (seen == [f"Bearer {KEY}"]) == gets_key


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, Anthropic])
@pytest.mark.parametrize("key", [None, "", " "])
def test_a_tenant_without_a_key_does_not_spend_the_hosts(monkeypatch, kind, key):
    monkeypatch.setenv(kind.key_variable, KEY)
    tenant = kind("m", api_key=key)
    assert kind("m").status.ready
    assert tenant.status.reason == "has no key (its api_key is empty)"
    assert not evolve(tenant, temperature=0).status.ready


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_key_function_is_asked_before_each_request(server, asynchronous):
    keys = iter(["first-token", "second-token"])

    async def fetch():
        await trio.sleep(0)
        return next(keys)

    key = fetch if asynchronous else lambda: next(keys)
    provider = on(server, says("a"), fails(401, "second-token has expired"), api_key=key)
    await ask(provider)
    assert "[key] has expired" in str(await failure(provider))
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer first-token", "Bearer second-token"]
    assert provider.credential == on(server, api_key=key).credential
    assert provider.credential != on(server, api_key=lambda: "other").credential


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: {}[KEY], "raised KeyError"),
        (lambda: None, "gave no key"),
        (lambda: f"{KEY}\nx-other: 1", "gave no key"),
        (trio.sleep_forever, "connect_timeout"),
    ],
)
async def test_nothing_is_sent_when_a_key_function_fails(server, function, words):
    timeout = 0.05 if function is trio.sleep_forever else 10
    error = await failure(on(server, api_key=function, connect_timeout=timeout))
    assert words in str(error)
    assert KEY not in str(error)
    assert server.requests == []


async def test_an_override_of_step_is_called_and_can_carry_on(server):
    class Guarded(OpenAIChat):
        async def step(self, step):
            if "card" in step.messages[-1].text:
                step.text("[blocked]")
            else:
                await super().step(step)

    async with greenroom.open_runtime([Guarded("m", base_url=server.url)]) as ai:
        convo = ai.conversation()
        assert await convo.send("My card?").text() == "[blocked]"
        assert await convo.send("Hello").text() == "Hello"
    assert len(server.requests) == 1


async def test_a_wrapper_on_the_base_class_sees_every_step(server, monkeypatch):
    seen, unwrapped = [], WireProvider.step

    async def wrapper(self, step):
        seen.append(step.messages[-1].text)
        await unwrapped(self, step)

    monkeypatch.setattr(WireProvider, "step", wrapper)
    async with greenroom.open_runtime([OpenAIChat("m", base_url=server.url)]) as ai:
        await ai.chat("Hello").text()
    assert seen == ["Hello"]


def test_health_is_shared_by_url_and_key_and_holds_no_key():
    first = OpenAIChat("m", api_key=KEY)
    assert first.credential == OpenAIChat("other", api_key=KEY).credential
    assert first.credential != OpenAIChat("m", api_key="sk-other").credential
    assert first.credential != OpenAIChat("m", api_key=KEY, base_url="http://a.test").credential
    assert OpenAIChat("m", api_key="a").credential != OpenAIChat("m", api_key="b").credential
    assert KEY not in f"{first!r} {first.credential}"


def test_a_loopback_url_alone_does_not_make_a_provider_local():
    assert not OpenAIChat("m", base_url="http://localhost:4000/v1").local
    assert OpenAIChat("m", base_url="http://localhost:4000/v1", local=True).local


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:8080/v1"},
        {"base_url": ""},
        {"base_url": "http://localhost:port"},
        {"base_url": "http://localhost:99999"},
        {"api_key": f"{KEY}\nx-other: 1"},
        {"api_key": f"“{KEY}”"},
        {"extra_headers": {"x-user": "a\r\nb: c"}},
        {"extra_headers": {"x user": "a"}},
        {"extra_body": {"when": object()}},
        {"stall_timeout": 0},
        {"verify": None},
    ],
)
def test_a_bad_option_is_refused_at_once_by_name(options):
    with pytest.raises(ArgumentError, match=next(iter(options))) as caught:
        OpenAIChat("m", **options)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("tail", ["", "/", "/chat/completions", "/chat/completions/"])
async def test_a_base_url_is_taken_as_people_paste_it(server, tail):
    await ask(OpenAIChat("m", base_url=f" {server.url}/a%2Fb{tail}?api-version=1\n"))
    assert server.requests[0].path == "/v1/a%2Fb/chat/completions?api-version=1"


async def test_settings_and_extras_reach_the_request(server):
    provider = on(
        server,
        api_key=KEY,
        temperature=0,
        max_tokens=5,
        stop="END",
        extra_headers={"User-Agent": "shop"},
        extra_body={"seed": 1, "stream_options": {"x": 1}, "stream": None},
    )
    await ask(provider, user_id="u", metadata={"plan": "pro"})
    [request] = server.requests
    assert request.headers["user-agent"] == "shop"
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert request.json == {
        "model": "m",
        "messages": [{"role": "user", "content": "hi"}],
        "stream_options": {"include_usage": True, "x": 1},
        "temperature": 0,
        "max_tokens": 5,
        "stop": ["END"],
        "seed": 1,
    }


async def test_the_user_and_metadata_are_sent_when_asked_for(server):
    await ask(on(server, send_metadata=True), user_id="u", metadata={"plan": "pro", "n": [1]})
    assert server.requests[0].json["user"] == "u"
    assert server.requests[0].json["metadata"] == {"plan": "pro", "n": "[1]"}


async def test_a_session_encodes_each_message_once_but_keeps_no_file(server):
    class Counting(OpenAIChat):
        def encode(self, message):
            encoded.append(message)
            return super().encode(message)

    encoded = []
    old, new = Message("user", "a"), Message("user", "b")
    picture = Message("user", [FilePart("image/png", "data:image/png;base64,AA==")])
    async with open_shared() as shared:
        setup = Notebook(shared).setup
        async with Counting("m", base_url=server.url).open_session(setup) as session:
            await session.step(Notebook(shared, [old, picture]))
            await session.step(Notebook(shared, [old, picture, new]))
    assert Counter(m.id for m in encoded) == {old.id: 1, picture.id: 2, new.id: 1}


PAGE = b"<html><head><title>Bad gateway</title></head><body>\n<h1>502</h1></body></html>"


@pytest.mark.parametrize(
    ("reply", "status", "passing", "words"),
    [
        (fails(400, "Bad temperature"), 400, False, "answered 400: Bad temperature. Check"),
        (fails(401, f"Wrong key {KEY}"), 401, False, "Wrong key [key]. Check the key"),
        (fails(401, "Wrong key sk-v*****cret."), 401, False, "Wrong key [key]. Check the key"),
        (fails(404, "The model `m` does not exist"), 404, False, "Check the model's name"),
        (plain({"error": "model 'm' not found"}, 404), 404, False, "Check the model's name"),
        (plain({"detail": "Not Found"}, 404), 404, False, "Not Found. Check base_url"),
        (plain([{"error": {"message": "a\n\x1b[2Jb"}}], 422), 422, False, "a [2Jb"),
        (fails(408), 408, True, "Try again"),
        (fails(409), 409, True, "Try again"),
        (fails(429, "Slow down"), 429, True, "Slow down"),
        (Reply(PAGE, 502), 502, True, "answered 502: Bad gateway."),
        (Reply(b"", 503), 503, True, "no reason given"),
        (Reply(itertools.repeat(b"x" * 10_000), 500), 500, True, "xxx…"),
        (Reply([b"Half a rea", CUT], 500), 500, True, "Half a rea"),
        (Reply(PAGE), 200, False, "Check base_url"),
        (Reply(b"Ollama is running"), None, True, "Check base_url"),
        (plain({"status": "ok"}), None, True, "Check base_url"),
        (Reply(b"", 308, {"location": "/elsewhere"}), 308, False, "Check base_url"),
        (plain({"error": {"message": "Busy", "code": 503}}), 503, True, "Busy"),
        (says("a", event({"error": {"type": "overloaded_error"}})), 529, True, "overloaded"),
        (says("a", event({"error": {"message": f"Oops {KEY}"}})), None, True, "Oops [key]"),
        (says(event({"error": {"type": "invalid_request_error"}})), 400, False, "invalid_request"),
        (says("a", CUT), None, True, "before it was whole"),
        (Reply([chunk(content="a")]), None, True, "before it was whole"),
        (Reply([chunk(content="a"), event("[DONE]")]), None, True, "before it was whole"),
        (Reply([b'{"choices": [', CUT]), None, True, "before it was whole"),
        (says(event('{"choices": [')), None, True, "cannot be read"),
        (says(event({"choices": "none"})), None, True, "cannot be read"),
        (says(event('{"error": ' + "[" * 100_000)), None, True, "cannot be read"),
        (Reply(b"SSH-2.0-OpenSSH\r\n", None), None, True, "not HTTP"),
        (CUT, None, True, "hung up"),
    ],
)
async def test_a_failure_says_what_happened_and_if_it_may_pass(
    server, reply, status, passing, words
):
    error = await failure(on(server, reply, api_key=KEY))
    assert (error.status, error.passing, error.overflow) == (status, passing, False)
    assert words in str(error)
    assert len(str(error)) < 600
    assert KEY not in "".join(traceback.format_exception(error))
    assert len(server.requests) == 1


async def test_secrets_in_a_url_or_a_header_stay_out_of_errors(server):
    server.then = lambda request: fails(401, f"{request.path} {request.headers}")
    url = f"http://me:hunter2@127.0.0.1:{server.port}/v1?key=in-query"
    error = await failure(OpenAIChat("m", base_url=url, extra_headers={"api-key": "in-header"}))
    assert server.requests[0].headers["authorization"] == "Basic bWU6aHVudGVyMg=="
    for secret in ("hunter2", "bWU6aHVudGVyMg", "in-query", "in-header"):
        assert secret not in str(error)


async def test_a_port_where_nothing_listens_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        error = await failure(OpenAIChat("m", base_url=url))
    assert error.passing
    assert f"{url}/chat/completions cannot be reached: Connection refused" in str(error)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry_after": 7}, 7),
        ({"retry_after": 1, "retry_after_ms": 250}, 0.25),
        (
            {
                "retry_after": "Sun, 06 Nov 1994 08:49:37 GMT",
                "date": "Sun, 06 Nov 1994 08:49:07 GMT",
            },
            30,
        ),
        ({"retry_after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"retry_after": "soon"}, None),
        ({"retry_after": "nan"}, None),
    ],
)
async def test_a_wait_is_read_as_seconds_or_as_a_date(server, headers, seconds):
    assert (await failure(on(server, fails(429, **headers)))).retry_after == seconds


@pytest.mark.parametrize(
    "reply",
    [
        fails(400, "Too much", code="context_length_exceeded"),
        fails(400, "This model's maximum context length is 8192 tokens."),
        plain({"error": {"code": 400, "message": "x", "type": "exceed_context_size_error"}}, 400),
        fails(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        Reply(b"<title>413 Request Entity Too Large</title>", 413),
        says(event({"error": {"code": "context_length_exceeded"}})),
    ],
)
async def test_a_prompt_that_is_too_long_is_known_as_such(server, reply):
    error = await failure(on(server, reply))
    assert (error.overflow, error.passing) == (True, False)


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
async def test_a_plain_json_answer_is_the_answer(server, content_type):
    calls = [{"function": {"name": "f", "arguments": "{}"}}] * 2
    message = {"role": "assistant", "content": "Hi", "tool_calls": calls}
    usage = {"prompt_tokens": 2, "completion_tokens": 1}
    body = plain({"choices": [{"message": message}], "usage": usage}).body
    reply = Reply([b"\n", 0.01, body[:9], 0.01, body[9:]], 200, {"content-type": content_type})
    step = await ask(on(server, reply))
    assert (step.said, step.calls, step.spent) == ("Hi", [(None, "f", "{}")] * 2, Usage(2, 1))


async def test_a_reply_compressed_unasked_is_read(server):
    body = gzip.compress(b"".join(says("a", "b").body))
    reply = Reply([body[:20], 0.01, body[20:]], 200, {"content-encoding": "gzip"})
    assert (await ask(on(server, reply))).said == "ab"


@pytest.mark.parametrize("filler", [b": keep-alive\n\n", event({}, "ping")])
async def test_keep_alives_do_not_put_off_the_stall_timeout(server, filler):
    reply = Reply(itertools.chain([chunk(content="a")], itertools.cycle([filler, 0.02])))
    error = await failure(on(server, reply, stall_timeout=0.3))
    assert error.passing
    assert "stall_timeout" in str(error)
    await eventually(server.requests[0].hung_up.is_set)


async def test_a_server_that_never_answers_stalls(server):
    error = await failure(on(server, Reply([HANG], None), stall_timeout=0.2))
    assert "stall_timeout" in str(error)


async def test_an_answer_may_take_longer_than_the_stall_timeout_while_it_moves(autojump_clock):
    async def slowly():
        for piece in says(*"abcdef").body:
            await trio.sleep(1 if b'usage": {' in piece else 299)
            yield piece

    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=slowly()))
    async with httpx.AsyncClient(transport=transport) as client:
        step = await ask(OpenAIChat("m", api_key=KEY, http_client=client))
    assert (step.said, step.spent) == ("abcdef", Usage(7, 3))


@pytest.mark.parametrize("end", [CUT, HANG])
async def test_what_goes_wrong_after_the_final_event_does_not_fail_the_step(server, end):
    assert (await ask(on(server, Reply([chunk("stop", content="a"), end])))).said == "a"


@pytest.mark.parametrize("start", [b"data: ", b'{"text": "', b" "])
async def test_a_reply_without_end_stops_at_the_limit(server, start):
    reply = Reply(itertools.chain([start], itertools.repeat(b" " * 10_000)))
    with pytest.raises(LimitError, match="response_bytes"):
        await ask(on(server, reply), limits=Limits(response_bytes=100_000))
    await eventually(server.requests[0].hung_up.is_set)


@pytest.mark.parametrize("kind", strict.STAND_INS)
@pytest.mark.parametrize(
    "item", [str, strict.Think, lambda words: strict.Call("note", {"text": words})]
)
async def test_the_limit_on_a_reply_counts_its_content_and_not_its_framing(kind, item):
    api = kind(strict.Reply(item("word " * 150)), strict.Reply(item("word " * 250)))
    limits = Limits(response_bytes=1000 + 750 * (item is strict.Think and kind is strict.Responses))
    await ask(api.provider(), limits=limits)
    assert len(api.streams[0]) > 5 * limits.response_bytes
    with pytest.raises(LimitError, match="response_bytes"):
        await ask(api.provider(), limits=limits)


async def test_a_long_answer_that_arrives_in_one_read_is_not_taken_for_one_event():
    body = b"".join(says(*"a" * 10_000).body)
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=body))
    async with httpx.AsyncClient(transport=transport) as client:
        provider = OpenAIChat("m", api_key=KEY, http_client=client)
        assert len((await ask(provider, limits=Limits(response_bytes=10_000))).said) == 10_000


async def test_events_without_end_or_content_stop_at_the_limit(server):
    reply = Reply(itertools.repeat(event({"choices": [], "padding": "x" * 50_000})))
    with pytest.raises(LimitError, match="response_bytes"):
        await ask(on(server, reply), limits=Limits(response_bytes=1000))


async def test_a_callers_own_client_is_used_and_left_open(server):
    options = {"headers": {"x-team": "a"}, "timeout": 0.01, "follow_redirects": True}
    async with httpx.AsyncClient(**options) as client:
        moved = Reply(b"", 307, {"location": "/elsewhere"})
        provider = on(server, says("a", 0.1, "b"), moved, http_client=client)
        assert (await ask(provider)).said == "ab"
        assert (await failure(provider)).status == 307
        assert not client.is_closed
    assert [request.headers["x-team"] for request in server.requests] == ["a", "a"]
