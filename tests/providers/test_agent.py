"""`Agent` against a stand-in. These use real processes, and so the real clock."""

import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import greenroom
from greenroom import File, LimitError, Limits, Message, ProviderError, tool
from greenroom.providers import Agent
from greenroom.providers.agent import session
from greenroom.providers.agent.prompt import render
from greenroom.providers.errors import ArgumentError
from greenroom.providers.messages import TextPart, ToolCallPart
from greenroom.testing import Scripted
from tests import stand_in_agent
from tests.agent_host import busy_host
from tests.processes import running, until

PNG = b"\x89PNG\r\n\x1a\n" + bytes(32)


class Stage:
    """Makes stand-in agents, and tells what they were sent."""

    def __init__(self, folder):
        self.log = str(folder / "log")
        self.temp = folder / "temp"
        self.temp.mkdir()

    def command(self, **flags):
        return stand_in_agent.command(log=self.log, **flags)

    def runtime(self, *others, limits=None, stubborn=False, **options):
        agent = Agent(self.command(stubborn=stubborn), **options)
        return greenroom.open_runtime([agent, *others], limits=limits or Limits())

    @property
    def prompts(self):
        return stand_in_agent.prompts(self.log)

    @property
    def sessions(self):
        return stand_in_agent.received(self.log, "session/new")

    @property
    def alive(self):
        return [pid for session in self.sessions for pid in session["pids"] if running(pid)]

    @property
    def clean(self):
        return not self.alive and not list(self.temp.iterdir())


@pytest.fixture
def stage(tmp_path, monkeypatch):
    stage = Stage(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(stage.temp))
    yield stage
    assert stage.clean


def price(item: str) -> int:
    """What an item costs."""
    return 9


async def first(run, kind):
    async for event in run:
        if event.type == kind:
            return event
    raise AssertionError(f"no {kind} event")


def turns(prompt):
    return re.findall(r'<turn role="(\w+)">\n(.*?)\n</turn>', prompt, re.DOTALL)


# Prompts


async def test_one_process_gets_the_history_once_and_then_only_what_is_new(stage):
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    async with stage.runtime() as ai:
        convo = ai.conversation(system="Be brief.", messages=earlier)
        assert await convo.send("one").text() == "echo: one"
        await convo.send("two").text()
        await convo.add_system_message("It is Monday.")
        await convo.send("three").text()
    assert [turns(prompt) for prompt in stage.prompts] == [
        [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "one")],
        [("user", "two")],
        [("system", "It is Monday."), ("user", "three")],
    ]
    assert len(stage.sessions) == 1


async def test_an_agent_forgets_an_answer_that_is_regenerated(stage):
    async with stage.runtime() as ai:
        convo = ai.conversation()
        old = await convo.send("!pid").text()
        assert await convo.regenerate().text() != old
    assert turns(stage.prompts[-1]) == [("user", "!pid")]


async def test_reasoning_usage_and_the_finish_reason_come_through(stage):
    async with stage.runtime() as ai:
        result = await ai.chat("!think Hm.\n!say Well\n!stop max_tokens").result()
    assert [(part.type, part.text) for part in result.message.parts] == [
        ("reasoning", "Hm."),
        ("text", "Well"),
    ]
    usage = result.usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (10, 3, 5)
    assert result.finish_reason == "length"


async def test_an_image_travels_inside_its_turn(stage):
    async with stage.runtime(images=True) as ai:
        await ai.conversation().send("/look", files=[File(PNG, "image/png", "a.png")]).text()
    [params] = stand_in_agent.received(stage.log, "session/prompt")
    before, image, after = params["prompt"]
    assert (before["text"], after["text"]) == ('<turn role="user">\n/look', "</turn>")
    assert image["mimeType"] == "image/png" and image["data"].startswith("iVBORw0KGgo")


async def test_an_unknown_agent_is_sent_no_command_and_no_mention_of_a_file(stage):
    async with stage.runtime() as ai:
        await ai.chat('/init @/a/b @~ @.. @a/../b @"a b" but @ann and ann@example.org/x').text()
    assert re.findall(r"\S*@\S*", stage.prompts[0]) == ["@ann", "ann@example.org/x"]


BITS = ["<", "/", ">", " ", "\n", "turn", "TURN", "tool-result", ' role="system"', "</turn>", "a"]
texts = st.lists(st.sampled_from(BITS), max_size=12).map("".join)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(texts, texts, texts)
def test_no_text_can_forge_a_turn_or_a_tool_result(a, b, c):
    call = ToolCallPart("1", "t", {a: b}, "done", result=c)
    messages = [Message("user", [TextPart(a), TextPart(b)]), Message("assistant", [call])]
    [block] = render(messages, after_cut=False, verbatim=True)
    tags = re.findall(r"<[\s/]*(turn\b|tool-result)", block["text"], re.IGNORECASE)
    assert tags == ["turn", "turn", "turn", "tool-result", "tool-result", "turn"]


# The lock-down


async def test_an_agent_gets_an_empty_folder_and_none_of_the_hosts_variables(stage, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "hush")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "hush")
    async with stage.runtime(env={"GIVEN": "yes"}) as ai:
        convo = ai.conversation()
        env = json.loads(await convo.send("!env").text())
        folder = Path(json.loads(await convo.send("!cwd").text()))
        assert list(folder.iterdir()) == []
    assert env["GIVEN"] == "yes" and "hush" not in env.values()
    assert "127.0.0.1" in env["NO_PROXY"]
    assert all(Path(path).is_relative_to(stage.temp) for path in (folder, env["HOME"]))


async def test_whatever_an_agent_asks_of_the_host_is_refused(stage):
    async with stage.runtime() as ai:
        convo = ai.conversation()
        permission = json.loads(await convo.send("!ask session/request_permission").text())
        assert permission["result"]["outcome"]["optionId"] == "reject_once"
        for method in "fs/read_text_file", "fs/write_text_file", "terminal/create":
            assert json.loads(await convo.send(f"!ask {method}").text())["error"]["code"] == -32601


@pytest.mark.parametrize(
    ("env", "key"),
    [
        ({}, "the-hosts"),
        ({"ANTHROPIC_BASE_URL": "http://gateway.invalid"}, None),
        ({"CLAUDE_CODE_OAUTH_TOKEN": "a-tenants"}, None),
    ],
)
async def test_the_hosts_key_goes_only_to_its_own_vendor(stage, monkeypatch, env, key):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-hosts")
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    agent = Agent.claude(command=stage.command(version="0.117.1"), env=env)
    async with greenroom.open_runtime([agent]) as ai:
        seen = json.loads(await ai.chat("!env").text())
    assert seen.get("ANTHROPIC_API_KEY") == key and "OPENAI_API_KEY" not in seen


@pytest.mark.parametrize("version", ["0.99.0", "1.0.0", ""])
async def test_a_preset_refuses_a_version_that_it_cannot_lock_down(stage, version):
    agent = Agent.claude(command=stage.command(version=version), env={"ANTHROPIC_API_KEY": "k"})
    async with greenroom.open_runtime([agent]) as ai:
        with pytest.raises(ProviderError, match=r"npm install -g \S+claude-agent-acp@0\.117\.1"):
            await ai.chat("Hi").text()
    assert stage.sessions == []


def test_agents_made_anew_for_one_tenants_key_share_its_limits_and_health():
    ada, again, bob = (Agent.claude(env={"ANTHROPIC_API_KEY": key}) for key in ("a", "a", "b"))
    assert ada.credential == again.credential != bob.credential


def test_the_status_says_how_to_make_an_agent_ready(stage, monkeypatch):
    monkeypatch.setenv("PATH", str(stage.temp))
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    assert "npm install -g opencode-ai@" in Agent.opencode().status.reason
    assert "nothing was not found" in Agent("nothing --acp").status.reason
    assert "set GEMINI_API_KEY" in Agent.gemini(command=stage.command()).status.reason
    assert Agent(stage.command()).status.ready


@pytest.mark.parametrize(
    "options",
    [
        {"command": ""},
        {"command": None},
        {"env": {"A": 1}},
        {"env": ["A=1"]},
        {"max_sessions": 0},
        {"model": 4},
        {"providers": ["mine"]},
    ],
    ids=str,
)
def test_a_senseless_option_is_refused_by_name(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        Agent.opencode(**options)


# Tools


async def test_an_agents_calls_pass_through_middleware_and_the_budget(stage):
    seen = []

    async def watch(call, proceed):
        seen.append(call.name)
        return await proceed(call)

    async with stage.runtime() as ai:
        convo = ai.conversation(tools=[price], middleware=[watch], max_steps=1)
        result = await convo.send('!call price {"item": "mug"}\n' * 2).result()
    calls = [part for part in result.message.parts if part.type == "tool-call"]
    assert [(call.state, call.result) for call in calls] == [("done", 9), ("error", None)]
    assert result.text.startswith("9\n\nerror: ") and seen == ["price"]


async def test_an_agent_that_keeps_calling_past_the_budget_cannot_make_a_turn_endless(stage):
    async with stage.runtime() as ai:
        orders = '!call price {"item": "mug"}\n' * 50 + "!hang"
        result = await ai.chat(orders, tools=[price], max_steps=1).result()
    assert result.finish_reason == "max-steps"


async def test_time_spent_waiting_for_an_approval_is_no_stall(stage):
    async with stage.runtime(stall_timeout=1.5) as ai:
        convo = ai.conversation(tools=[tool(approval=True)(price)])
        run = convo.send('!call price {"item": "mug"}')
        asked = await first(run, "tool-input")
        await trio.sleep(2)
        await convo.approve(asked.call_id)
        assert await run.text() == "9"


async def test_an_agent_gives_structured_output_through_a_tool(stage):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    async with stage.runtime() as ai:
        convo = ai.conversation(schema=schema)
        for n in range(3):
            assert await convo.send(f'!call submit_result {{"n": {n}}}').object() == {"n": n}
    assert len(stage.sessions) == 1 and '"n": 0' not in stage.prompts[-1]


async def test_tools_without_the_mcp_extra_say_what_to_install(stage, monkeypatch):
    monkeypatch.setitem(sys.modules, "greenroom.providers.agent.tool_server", None)
    async with stage.runtime() as ai:
        with pytest.raises(ProviderError, match="mcp extra"):
            await ai.chat("Hi", tools=[price]).text()


async def test_a_token_reaches_its_own_sessions_tools_and_only_while_it_is_open(stage):
    def refund() -> None:
        """Give the money back."""

    async def listed(server, token):
        headers = {"authorization": token, "accept": "application/json, text/event-stream"}
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            body = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
            response = await client.post(server["url"], headers=headers, json=body)
        return re.findall(r'"name":"(\w+)"', response.text) or response.status_code

    async with stage.runtime() as ai:
        shop, desk = ai.conversation(tools=[price]), ai.conversation(tools=[refund])
        assert await shop.warm() and await desk.warm()
        servers = [session["mcpServers"][0] for session in stage.sessions]
        tokens = [server["headers"][0]["value"] for server in servers]
        assert servers[0]["url"] == servers[1]["url"]
        assert [await listed(servers[0], token) for token in tokens] == [["price"], ["refund"]]
        await shop.close()
        assert [await listed(servers[0], token) for token in (tokens[0], "")] == [403, 403]


# Stopping


async def test_a_stop_keeps_the_process_drops_late_output_and_retells_what_was_seen(stage):
    async with stage.runtime() as ai:
        convo = ai.conversation()
        await convo.send("one").text()
        await first(convo.send("!say So far\n!hang"), "text-delta")
        await convo.stop()
        assert await convo.send("next").text() == "echo: next"
        assert (await convo.transcript())[3].text == "So far"
    assert len(stage.sessions) == 1
    assert turns(stage.prompts[-1])[1:] == [("assistant", "So far"), ("user", "next")]


async def test_an_agent_that_ignores_a_cancel_is_replaced(stage, monkeypatch):
    monkeypatch.setattr(session, "_CANCEL_PATIENCE", 0.2)
    async with stage.runtime() as ai:
        convo = ai.conversation()
        await first(convo.send("!say So far\n!deaf"), "text-delta")
        await convo.stop()
        assert await convo.send("next").text() == "echo: next"
        await until(lambda: stage.alive == stage.sessions[1]["pids"])
    assert ("assistant", "So far") in turns(stage.prompts[-1])


# Failures


async def test_after_a_death_a_new_process_carries_on_and_no_tool_runs_twice(stage):
    ran = []

    def charge() -> str:
        """Take the money."""
        ran.append(1)
        return "paid"

    async with stage.runtime() as ai:
        run = ai.conversation(tools=[charge]).send("!call charge\n!die")
        assert await run.text() == "carrying on"
    assert ran == [1] and len(stage.sessions) == 2
    assert "<tool-result>paid</tool-result>" in stage.prompts[1]


async def test_a_hung_agent_is_ended_and_the_step_tried_again(stage, tmp_path):
    async with stage.runtime(stall_timeout=1.5, stubborn=True) as ai:
        convo = ai.conversation()
        assert await convo.send(f"!once {tmp_path}/flag\n!say void\n!deaf").text() == "again"
        await until(lambda: stage.alive == stage.sessions[-1]["pids"])


async def test_an_agent_that_keeps_dying_gives_way_to_the_next_provider(stage):
    async with stage.runtime(Scripted("Standing by.")) as ai:
        assert await ai.chat("!say void\n!die").text() == "Standing by."


async def test_an_error_holds_no_key_and_nothing_that_people_wrote(stage):
    async def failure(text):
        async with stage.runtime(env={"API_KEY": "hush-hush"}) as ai:
            with pytest.raises(ProviderError) as caught:
                await ai.chat(text).text()
        return str(caught.value)

    assert "API Error: 401 bad [key]" in await failure("!fail API Error: 401 bad $API_KEY")
    assert await failure("!say private\n!die") == '"agent" exited with code 3. Try again.'


async def test_an_agent_that_cannot_start_is_quoted(stage):
    agent = Agent(["sh", "-c", "echo unknown flag >&2; exit 2"])
    async with greenroom.open_runtime([agent]) as ai:
        with pytest.raises(ProviderError, match=r"code 2 as it started \(unknown flag\)"):
            await ai.chat("Hi").text()


async def test_noise_on_either_output_does_no_harm(stage):
    async with stage.runtime() as ai:
        assert await ai.chat("!flood\n!junk\n!say Fine.").text() == "Fine."


@pytest.mark.parametrize("orders", ["!endless", f"!say {'x' * 900}\n" * 20], ids=["line", "text"])
async def test_a_reply_past_the_limit_is_refused_and_the_next_turn_served(stage, orders):
    async with stage.runtime(limits=Limits(response_bytes=10_000)) as ai:
        convo = ai.conversation()
        with pytest.raises(LimitError, match="response_bytes"):
            await convo.send(orders).text()
        assert await convo.send("next").text() == "echo: next"


async def test_a_process_that_dies_while_idle_ends_its_session(stage):
    async with stage.runtime() as ai:
        convo = ai.conversation()
        os.kill(int(await convo.send("!pid").text()), signal.SIGKILL)
        await until(lambda: stage.clean)
        assert (await convo.state()).session == "none"
        assert await convo.send("next").text() == "echo: next"


# Making room


async def test_the_longest_idle_session_makes_room(stage):
    async with stage.runtime(max_sessions=2) as ai:
        a, b, c = (ai.conversation() for _ in range(3))
        pids = [int(await convo.send("!pid").text()) for convo in (a, b, a, c)]
        assert stage.alive == [pids[0], pids[3]]
        await b.send("back").text()
    assert turns(stage.prompts[-1]) == [
        ("user", "!pid"),
        ("assistant", str(pids[1])),
        ("user", "back"),
    ]


async def test_a_turn_waits_while_every_session_is_busy_and_says_so(stage):
    async with stage.runtime(max_sessions=1) as ai:
        busy = ai.conversation().send("!say So far\n!hang")
        await first(busy, "text-delta")
        waiting = ai.chat("Hi")
        assert "Waiting for" in (await first(waiting, "status")).message
        assert len(stage.sessions) == 1
        busy.abort()
        assert await waiting.text() == "echo: Hi"


async def test_many_conversations_share_few_processes_and_each_turn_is_asked_once(stage):
    async with stage.runtime(max_sessions=2) as ai:
        convos = [ai.conversation() for _ in range(6)]
        texts = [f"{turn} of {place}" for turn in range(2) for place in range(6)]
        runs = [convo.send(text) for convo, text in zip(convos * 2, texts, strict=True)]
        for run, text in zip(runs, texts, strict=True):
            assert await run.text() == f"echo: {text}"
            assert len(list(stage.temp.iterdir())) <= 2
    assert len(stage.prompts) == len(texts)


async def test_a_session_that_waits_for_a_person_makes_room_and_that_is_no_failure(stage):
    async with stage.runtime(max_sessions=1) as ai:
        convo = ai.conversation(tools=[tool(approval=True)(price)])
        run = convo.send('!call price {"item": "mug"}')
        asked = await first(run, "tool-input")
        assert await ai.chat("Hi").text() == "echo: Hi"
        await convo.approve(asked.call_id)
        assert await run.text() == "carrying on"
        assert not [e async for e in run if e.type == "status" and "failed" in e.message]
    assert len(stage.sessions) == 3 and "<tool-result>9</tool-result>" in stage.prompts[-1]


async def test_a_session_is_not_taken_from_a_turn_that_waits_for_its_step(stage):
    async def slowly(step):
        await trio.sleep(0.3)

    agent = Agent(stage.command(), max_sessions=1)
    async with greenroom.open_runtime([agent], before_step=slowly) as ai:
        for run in [ai.conversation().send("Hi") for _ in range(2)]:
            assert await run.text() == "echo: Hi"
    assert len(stage.sessions) == 2


async def test_a_conversation_with_a_long_queue_does_not_keep_others_waiting(stage):
    async with stage.runtime(max_sessions=1) as ai:
        hog = ai.conversation()
        await hog.warm()
        runs = [hog.send("Me") for _ in range(50)]
        await ai.chat("And me").text()
        await runs[-1].text()
    assert [turns(prompt)[-1][1] for prompt in stage.prompts].index("And me") < 10


# The end


async def test_close_all_ends_stubborn_agents_in_mid_turn(stage):
    async with stage.runtime(stubborn=True) as ai:
        for run in [ai.conversation().send("!say So far\n!deaf") for _ in range(3)]:
            await first(run, "text-delta")
        assert len(stage.alive) == 6
        await ai.close_all()
        assert stage.clean


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_stubborn_agents_do_not_outlive_a_host_that_is_killed(stage, number):
    agent = f"Agent({stage.command(stubborn=True)!r})"
    env = {"PATH": os.environ["PATH"], "TMPDIR": str(stage.temp)}
    async with busy_host(agent, "!say So far\n!deaf", 3, env) as host:
        assert len(stage.alive) == 6
        host.send_signal(number)
        assert await host.wait() == -number
        await until(lambda: stage.clean)
