"""One suite of behaviour, through trio, asyncio, uvloop and threads.

Each scenario is written once, as async code. Under the sync interface a stand-in makes its blocking
calls awaitable, and the scenario never suspends.
"""

import asyncio
import contextvars
import inspect
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import attrs
import httpx
import pytest
import trio
import uvloop

import greenroom
import greenroom.aio
import greenroom.sync
from greenroom import AbortError, ArgumentError, Limits, MCPServer, ToolContext, tool
from greenroom.providers import Local, OpenAIChat
from greenroom.server import chat_app
from greenroom.stores import MemoryStore
from greenroom.testing import HANG, Call, Scripted
from tests import model_server
from tests.model_server import ModelServer, calls, says

ASYNC_CLASSES = {
    greenroom.sync.Runtime: greenroom.Runtime,
    greenroom.sync.Conversation: greenroom.Conversation,
    greenroom.sync.Run: greenroom.Run,
}


class Awaitable:
    """Gives a blocking object the shape of its async twin."""

    def __init__(self, blocking):
        self._blocking = blocking

    def __getattr__(self, name):
        member = getattr(self._blocking, name)
        if not inspect.ismethod(member):
            return member

        def call(*args, **kwargs):
            result = member(*args, **kwargs)
            if inspect.isgenerator(result):
                return each(result)
            return Awaitable(result) if type(result) in ASYNC_CLASSES else result

        async def awaited(*args, **kwargs):
            return call(*args, **kwargs)

        twin = getattr(ASYNC_CLASSES[type(self._blocking)], name)
        return awaited if inspect.iscoroutinefunction(twin) else call

    def __aiter__(self):
        return each(self._blocking)


async def each(iterable):
    for item in iterable:
        yield item


@asynccontextmanager
async def open_blocking(*args, **kwargs):
    with greenroom.sync.open_runtime(*args, **kwargs) as ai:
        yield Awaitable(ai)


def run_blocking(coroutine):
    with pytest.raises(StopIteration):
        coroutine.send(None)


def blocking(function):
    """The plain function that a threaded application would write in place of an async one."""

    def plain(*args):
        async def proceed(*changed):
            return args[1](*changed)

        try:
            function(*((args[0], proceed) if len(args) == 2 else args)).send(None)
        except StopIteration as stop:
            return stop.value

    return plain


async def sleep_blocking(seconds):
    time.sleep(seconds)


def interface(open_runtime, run, library, sleep=None, own=lambda function: function):
    sleep = sleep or library.sleep
    return SimpleNamespace(open=open_runtime, run=run, Event=library.Event, sleep=sleep, own=own)


INTERFACES = {
    "trio": interface(greenroom.open_runtime, lambda main: trio.run(lambda: main), trio),
    "asyncio": interface(greenroom.aio.open_runtime, asyncio.run, asyncio),
    "uvloop": interface(greenroom.aio.open_runtime, uvloop.run, asyncio),
    "sync": interface(open_blocking, run_blocking, threading, sleep_blocking, blocking),
}


if sys.version_info >= (3, 12):

    def run_eagerly(main):
        with asyncio.Runner() as runner:
            runner.get_loop().set_task_factory(asyncio.eager_task_factory)
            runner.run(main)

    INTERFACES["eager"] = interface(greenroom.aio.open_runtime, run_eagerly, asyncio)


def everywhere(scenario):
    @pytest.mark.parametrize("name", INTERFACES)
    def test(name):
        INTERFACES[name].run(scenario(INTERFACES[name]))

    return test


async def first_delta(run):
    async for event in run:
        if event.type == "text-delta":
            return


async def texts(convo):
    return [message.text for message in await convo.transcript()]


@everywhere
async def test_turns_stream_in_order_and_runs_outlive_the_runtime(host):
    async with host.open([Scripted(lambda request: [request.text, "!"])]) as ai:
        convo = ai.conversation("c")
        runs = [convo.send(text, key=text) for text in "abb"]
        await runs[2].accepted()
        assert [run.duplicate for run in runs] == [False, False, True]
        assert [e.type async for e in runs[0]] == ["start", "text-delta", "text-delta", "finish"]
        assert [text async for text in runs[2].updates(every=60)][-1] == "b!"
        assert await texts(convo) == ["a", "a!", "b", "b!"]
        assert await ai.chat("x").text() == "x!"
        assert [provider.ready for provider in ai.providers] == [True]
    assert (await runs[1].result()).text == "b!"
    with pytest.raises(AbortError, match="closed"):
        await convo.state()
    with pytest.raises(AbortError, match="closed"):
        convo.send("late")


@everywhere
async def test_stop_abort_signal_timeout_and_close_all_end_a_turn(host):
    async with host.open([Scripted(["so far", HANG])]) as ai:
        convo, signal = ai.conversation("c"), host.Event()
        for way in ("stop", "abort", "signal", "close_all"):
            run = convo.send(way, signal=signal if way == "signal" else None)
            await first_delta(run)
            ending = {
                "stop": convo.stop,
                "abort": run.abort,
                "signal": signal.set,
                "close_all": ai.close_all,
            }
            if inspect.isawaitable(pending := ending[way]()):
                await pending
            with pytest.raises(AbortError) as stopped:
                await run.text()
            assert not stopped.value.interrupted
        assert (await texts(convo))[1::2] == ["so far"] * 4
        with pytest.raises(TimeoutError):
            await convo.send("x", timeout=0.01).text()
        with pytest.raises(ArgumentError, match=r"\.Event"):
            convo.send("x", signal=object())


@everywhere
async def test_the_history_can_be_edited_copied_and_erased(host):
    async with host.open([Scripted()]) as ai:
        convo = ai.conversation("c", user_id="u")
        assert await convo.warm()
        await convo.add_system_message("rule")
        await convo.send("a").result()
        assert await convo.regenerate().text() == "a"
        assert await (await convo.attach()).text() == "a"
        copies = [await convo.fork("d"), await ai.from_json(await convo.to_json(), "e")]
        await convo.reset(["fresh"])
        assert [await texts(each) for each in (convo, *copies)] == [
            ["fresh"],
            *[["rule", "a", "a"]] * 2,
        ]
        await convo.delete()
        assert [found.id for found in await ai.list_conversations()] == ["d", "e"]
        await ai.forget("u")
        assert await ai.list_conversations() == []


@attrs.frozen
class Price:
    euros: int


@everywhere
async def test_the_applications_code_runs_its_own_way_with_the_senders_context(host):
    sender, seen, heard, done = contextvars.ContextVar("sender"), [], [], host.Event()

    async def note(what):
        await host.sleep(0)
        seen.append((what, sender.get()))

    async def price(ctx: ToolContext) -> int:
        ctx.status("looking")
        await note("tool")
        return 2

    async def double(call, proceed):
        await note("layer")
        return 2 * await proceed()

    async def listen(event):
        await host.sleep(0)
        heard.append(event.type)
        if event.type == "finish":
            done.set()

    model = Scripted(Call("price"), lambda request: {"euros": request.calls[0].result})
    before_step = host.own(lambda step: note("step"))
    async with host.open([model], middleware=[host.own(double)], before_step=before_step) as ai:
        validate = host.own(lambda value: note("validate"))
        approved = tool(price, approval=True)
        convo = ai.conversation("c", tools=[approved], schema=Price, validate=validate)
        convo.on(host.own(listen))
        sender.set("me")
        run = convo.send("x")
        async for event in run:
            if event.type == "tool-input":
                await convo.approve(event.call_id)
        assert await run.object() == Price(4)
        if inspect.isawaitable(waiting := done.wait()):
            await waiting
        assert heard == [event.type async for event in run]
    assert seen == [(what, "me") for what in ("step", "layer", "tool", "step", "validate")]


@everywhere
async def test_an_exception_leaves_the_block_bare_and_the_turn_resumable(host):
    store = MemoryStore()
    with pytest.raises(KeyError):
        async with host.open([Scripted(["half", HANG])], store=store) as ai:
            await first_delta(run := ai.conversation("c").send("x"))
            raise KeyError
    with pytest.raises(AbortError) as cut:
        await run.text()
    assert cut.value.interrupted
    async with host.open([Scripted("whole")], store=store) as ai:
        assert await ai.conversation("c").resume().text() == "whole"
    with pytest.raises(ArgumentError, match="names no provider"):
        async with host.open(["nonsense"]):
            pass


@everywhere
async def test_a_tool_that_exits_fails_alone_beneath_middleware_too(host):
    def plain() -> None:
        sys.exit(2)

    async def awaited() -> None:
        sys.exit(2)

    async def layer(call, proceed):
        return await proceed()

    model = Scripted(lambda asked: asked.calls[0].error if asked.calls else Call(asked.text))
    async with host.open([model], middleware=[host.own(layer)]) as ai:
        for name in ("plain", "awaited"):
            answer = await ai.chat(name, tools=[plain, awaited]).text()
            assert answer == f"{name} failed with SystemExit."


@pytest.mark.parametrize("name", ["uvloop", "sync"])
def test_sqlite_http_an_mcp_server_and_the_local_model_work_off_trio(name, tmp_path, local_model):
    clock = MCPServer([sys.executable, "-m", "mcp_server_time"])
    replies = calls("get_current_time", {"timezone": "Asia/Tokyo"}), model_server.echo
    host, store = INTERFACES[name], f"sqlite:///{tmp_path}/db"

    async def main(url):
        async with host.open([OpenAIChat("m", base_url=url)], store=store) as ai:
            assert "Asia/Tokyo" in await ai.conversation("c", tools=[clock]).send("Time?").text()
        async with host.open([Local(local_model, max_tokens=4)], store=store) as ai:
            assert await ai.conversation("c").send("Thanks").text()
            assert (await texts(ai.conversation("c")))[::2] == ["Time?", "Thanks"]

    with ModelServer(*replies) as server:
        host.run(main(server.url))


@everywhere
async def test_listeners_of_an_http_stream_may_wait_send_and_abort(host):
    heard, sent = [], []

    async def note(event):
        await host.sleep(0)
        heard.append(event.type)

    def interrupt(event):
        if event.type == "text-delta" and event.text.endswith("stop"):
            sent.append(convo.send("Again"))
            run.abort()

    with ModelServer(says("Go", 0.05, "stop", model_server.HANG), says("Hello")) as server:
        async with host.open([OpenAIChat("m", base_url=server.url)]) as ai:
            convo = ai.conversation()
            convo.on(host.own(note))
            run = convo.send("Hi")
            run.on(interrupt)
            with pytest.raises(AbortError):
                await run.text()
            assert await sent[0].text() == "Hello"
            assert await texts(convo) == ["Hi", "Gostop", "Again", "Hello"]
            while "finish" not in heard:
                await host.sleep(0.01)
    assert [kind for kind in heard if kind != "text-delta"] == ["start", "error", "start", "finish"]


def test_an_asyncio_application_may_share_its_http_client_with_a_provider():
    async def hook(request):
        await asyncio.sleep(0.001)

    async def main(server):
        one = httpx.Limits(max_connections=1)
        async with httpx.AsyncClient(
            limits=one, event_hooks={"request": [hook]}, trust_env=False
        ) as client:
            await client.post(f"{server.url}/chat/completions", json={})
            provider = OpenAIChat("m", base_url=server.url, http_client=client)
            async with greenroom.aio.open_runtime([provider]) as ai:
                assert await ai.chat("x").text() == "Hello"
                await first_delta(run := ai.chat("x"))
                run.abort()
                assert await ai.chat("x").text() == "Hello"

    whole = says("Hel", 0.01, "lo")
    with ModelServer(whole, whole, says("So", model_server.HANG), whole) as server:
        asyncio.run(main(server))
        assert [request.connection for request in server.requests] == [1, 1, 1, 2]


def test_an_asyncio_tool_that_swallows_a_stop_does_not_hold_up_the_next_turn():
    async def main():
        started = asyncio.Event()

        async def retry() -> None:
            started.set()
            for _ in range(2):
                with suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()

        async with greenroom.aio.open_runtime([Scripted(Call("retry"), "next")]) as ai:
            convo = ai.conversation("c", tools=[retry])
            convo.send("a")
            await started.wait()
            await convo.stop()
            assert await convo.send("b").text() == "next"

    asyncio.run(main())


def test_an_asyncio_task_may_be_cancelled_at_any_point_of_opening_and_closing():
    async def use():
        async with greenroom.aio.open_runtime([Scripted()]) as ai:
            await ai.conversation("c").send("x").text()

    async def main():
        for ticks in itertools.count():
            task = asyncio.create_task(use())
            for _ in range(ticks):
                await asyncio.sleep(0)
            if task.done():
                task.result()
                break
            while task.cancel():
                await asyncio.sleep(0)
            assert task.cancelled()
            assert (len(asyncio.all_tasks()), trio.lowlevel.in_trio_run()) == (1, False)

    asyncio.run(main())


def test_the_blocking_classes_have_every_public_name():
    for blocking_class, twin in ASYNC_CLASSES.items():
        assert {name for name in dir(twin) if name[0] != "_"} <= set(dir(blocking_class))


def test_asyncio_cancellation_crosses_both_ways_and_no_task_is_left():
    async def main():
        started, cleaned = asyncio.Event(), []

        async def wait() -> None:
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                cleaned.append(True)

        async def layer(call, proceed):
            return await proceed()

        async def read(run):
            async for _ in run:
                await asyncio.Event().wait()

        async with greenroom.aio.open_runtime([Scripted(Call("wait"))], middleware=[layer]) as ai:
            for reader in (greenroom.Run.text, read):
                started.clear()
                run = ai.chat("x", tools=[wait])
                task = asyncio.create_task(reader(run))
                await started.wait()
                task.cancel()
                with pytest.raises(AbortError):
                    await run.text()
        assert cleaned == [True, True]
        assert len(asyncio.all_tasks()) == 1
        assert not trio.lowlevel.in_trio_run()

    asyncio.run(main())


def test_runtimes_on_one_asyncio_loop_come_and_go_independently():
    async def use(text):
        async with greenroom.aio.open_runtime([Scripted()]) as ai:
            return await ai.chat(text).text()

    async def stay(entered):
        async with greenroom.aio.open_runtime([Scripted(HANG)], limits=Limits(drain=60)) as ai:
            entered.set_result(ai.conversation("c").send("x"))

    async def main():
        entered = asyncio.Future()
        draining = asyncio.create_task(stay(entered))
        run = await entered
        assert await asyncio.gather(use("a"), use("b")) == ["a", "b"]
        draining.cancel()
        assert await use("c") == "c"
        with pytest.raises(AbortError):
            await run.text()

    asyncio.run(main())


def test_many_threads_share_one_conversation_and_a_tool_may_call_back():
    with greenroom.sync.open_runtime([Scripted(lambda request: list(request.text))]) as ai:

        def talk(number):
            events = ai.conversation("c").send(f"n{number}")
            return "".join(event.text for event in events if event.type == "text-delta")

        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(talk, range(200))) == [f"n{number}" for number in range(200)]
        history = [message.text for message in ai.conversation("c").transcript()]
        assert history[::2] == history[1::2]

    def recurse() -> str:
        return ai.conversation("c").send("again").text()

    model = Scripted(Call("recurse"), lambda request: request.calls[0].error, "ok")
    with greenroom.sync.open_runtime([model]) as ai:
        assert "own conversation" in ai.conversation("c", tools=[recurse]).send("x").text()
    assert "greenroom" not in [thread.name for thread in threading.enumerate()]


def test_a_thread_that_is_busy_with_an_event_keeps_no_other_reader_waiting():
    readers = 24
    in_step, turns = threading.Barrier(readers + 1, timeout=30), threading.Semaphore(0)

    def pause() -> str:
        assert turns.acquire(timeout=30)
        return "done"

    def read(run):
        for event in run:
            if event.type == "tool-result":
                in_step.wait()
        return run.text()

    model = Scripted(*[Call("pause")] * 5, "The end.")
    with greenroom.sync.open_runtime([model]) as ai, ThreadPoolExecutor(2 * readers) as pool:
        run = ai.conversation(tools=[pause]).send("Go")
        texts = [pool.submit(read, run) for _ in range(readers)]
        texts += [pool.submit(lambda: list(run.updates(0.001))[-1]) for _ in range(readers)]
        for _ in range(5):
            time.sleep(0.02)
            turns.release()
            in_step.wait()
        assert {text.result(30) for text in texts} == {"The end."}


@pytest.mark.skipif(sys.platform == "win32", reason="It has no signal for one thread.")
def test_a_signal_handler_that_takes_long_keeps_no_other_reader_waiting():
    handling, woken = threading.Event(), []

    class Model(Scripted):
        async def step(self, step):
            await trio.to_thread.run_sync(handling.wait, 30)
            step.text("Hello")
            await trio.sleep_forever()

    def first_words():
        return next(event.text for event in run if event.type == "text-delta")

    def handler(*_):
        handling.set()
        woken.append(not wait([other], timeout=2).not_done)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with (
            ThreadPoolExecutor() as pool,
            greenroom.sync.open_runtime([Model()], limits=greenroom.Limits(drain=0)) as ai,
        ):
            run = ai.conversation().send("Hi")
            other = pool.submit(first_words)
            time.sleep(0.2)  # The last to go to sleep is the first to be woken.
            main = threading.get_ident()
            threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGUSR1)).start()
            assert first_words() == "Hello"
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert woken == [True]


def test_a_runtime_for_the_wrong_kind_of_program_is_refused_with_the_way_out():
    async def enter(interface):
        async with interface.open_runtime():
            pass

    with pytest.raises(ArgumentError, match=r"use greenroom\.aio\.open_runtime"):
        asyncio.run(enter(greenroom))
    with pytest.raises(ArgumentError, match=r"use greenroom\.open_runtime"):
        trio.run(enter, greenroom.aio)
    with greenroom.sync.open_runtime() as ai, pytest.raises(ArgumentError, match=r"greenroom\.aio"):
        chat_app(ai, authenticate=lambda request: None)


async def test_a_call_from_a_foreign_thread_is_refused_with_the_way_out():
    async with greenroom.open_runtime([Scripted()]) as ai:
        with pytest.raises(ArgumentError, match=r"greenroom\.sync"):
            await trio.to_thread.run_sync(ai.conversation("c").send, "x")


def test_a_blocking_listener_that_fell_behind_hears_all_in_order_past_its_own_errors():
    heard, released, finished = [], threading.Event(), threading.Event()

    def listener(event):
        released.wait(30)
        heard.append(event)
        if event.type == "finish":
            finished.set()
        return 1 / (len(heard) % 3)

    with greenroom.sync.open_runtime([Scripted()]) as ai:
        ai.on(listener)
        events = list(ai.chat("one two three four five six seven"))
        released.set()
        assert finished.wait(30)
    assert len(events) >= 3
    assert heard == events
