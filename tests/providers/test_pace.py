"""A model's stream is read as often as its readers want it. The clock here moves only by jumps."""

import errno
import select
import threading
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

import greenroom
from greenroom import Run
from greenroom.providers import OpenAIChat
from tests.model_server import CUT, ModelServer, says

WORDS = ["a", "b", "c", "d", "e"]


class Gate(threading.Event):
    def __init__(self):
        super().__init__()
        self.reached = threading.Event()

    def wait(self, timeout=None):
        self.reached.set()
        return super().wait(timeout)


async def so_far(convo):
    return "".join(m.text for m in (await convo.state()).messages if m.role == "assistant")


async def jump(clock, seconds):
    clock.jump(seconds)
    await trio.testing.wait_all_tasks_blocked()


@asynccontextmanager
async def word_by_word(words=WORDS, **options):
    """Gives a conversation, and a function that has the model send its next word."""
    gates = [Gate() for _ in range(len(words) + 1)]
    reply = says(*[piece for pair in zip(gates, words, strict=False) for piece in pair], gates[-1])

    async def say(*, arrives):
        before = await so_far(convo)
        gates.pop(0).set()
        await trio.to_thread.run_sync(gates[0].reached.wait)
        for _ in range(10_000 if arrives else 30):
            await trio.to_thread.run_sync(threading.Event().wait, 0.001)
            if await so_far(convo) != before:
                break
        assert (await so_far(convo) != before) == arrives

    with ModelServer(reply) as server:
        provider = OpenAIChat("m", base_url=server.url)
        async with greenroom.open_runtime([provider], **options) as ai:
            convo = ai.conversation("c", assistant="a" if options else None)
            try:
                yield ai, convo, say
            finally:
                await convo.stop()
                for gate in gates:
                    gate.set()


async def drain(iterator):
    async for _ in iterator:
        pass


@pytest.mark.parametrize(
    ("read", "pace"),
    [
        (lambda run: drain(run.updates(every=0.5)), 0.1),
        (lambda run: drain(run.batches(every=0.05)), 0.04),
    ],
)
async def test_words_wait_for_a_patient_reader_but_not_the_first_ones(mock_clock, read, pace):
    async with word_by_word() as (_, convo, say), trio.open_nursery() as nursery:
        nursery.start_soon(read, convo.send("Hi"))
        await say(arrives=True)
        await say(arrives=True)
        await say(arrives=False)
        mock_clock.jump(pace + 0.001)
        await say(arrives=True)
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("read", [Run.text, lambda run: drain(run.updates(every=1))])
async def test_a_model_that_goes_quiet_is_read_within_100_ms(mock_clock, read):
    async with word_by_word() as (_, convo, say), trio.open_nursery() as nursery:
        nursery.start_soon(read, convo.send("Hi"))
        await say(arrives=True)
        await say(arrives=False)
        await say(arrives=False)
        await jump(mock_clock, 0.051)
        assert await so_far(convo) == "a"
        await jump(mock_clock, 0.051)
        assert await so_far(convo) == "abc"
        nursery.cancel_scope.cancel()


async def test_a_model_that_keeps_talking_is_read_twice_a_second(mock_clock):
    async with word_by_word(["a"] * 22) as (_, convo, say):
        convo.send("Hi")
        await say(arrives=True)
        await say(arrives=False)
        read = []
        for _ in range(20):
            await say(arrives=False)
            await jump(mock_clock, 0.051)
            read.append(len(await so_far(convo)))
        assert read == [1] * 8 + [11] * 10 + [21] * 2


async def test_a_hang_up_right_after_words_ends_a_slow_readers_step(mock_clock):
    gate = Gate()
    with ModelServer(says("a", gate, "b", CUT), says("whole")) as server:
        async with greenroom.open_runtime([OpenAIChat("m", base_url=server.url)]) as ai:
            run = ai.conversation("c").send("Hi")
            assert await anext(run.updates(every=1)) == "a"
            gate.set()
            mock_clock.rate = 1
            with trio.fail_after(30):  # Long before `stall_timeout`.
                assert await run.text() == "whole"


async def test_a_change_of_pace_that_the_kernel_refuses_fails_only_that_turn(monkeypatch):
    refusals = []

    class Crowded:
        """An epoll that is at `max_user_watches` once for each of `refusals`."""

        def __init__(self, real=select.epoll):
            self.real = real()

        def __getattr__(self, name):
            return getattr(self.real, name)

        def register(self, fileno, events):
            if refusals:
                raise refusals.pop()
            self.real.register(fileno, events)

    monkeypatch.setattr(select, "epoll", Crowded)
    middle, end = Gate(), Gate()
    with ModelServer(says("a", middle, "b", end, "c"), says("whole")) as server:
        async with greenroom.open_runtime([OpenAIChat("m", base_url=server.url)]) as ai:
            run = ai.conversation("c").send("Hi")
            assert await anext(run.updates(every=1)) == "a"
            await trio.testing.wait_all_tasks_blocked()
            run.on(lambda event: None)  # So the next read changes the pace.
            refusals.append(OSError(errno.ENOSPC, "No space left on device"))
            middle.set()
            try:
                with pytest.raises(greenroom.ProviderError, match="OSError"):
                    await run.text()
            finally:
                end.set()
            assert await ai.conversation("c").send("Again").text() == "whole"


@pytest.mark.parametrize("reader", ["for", "batches", "on", "conversation", "runtime", "states"])
async def test_each_word_comes_at_once_for_whoever_wants_each(mock_clock, reader):
    async with word_by_word() as (ai, convo, say), trio.open_nursery() as nursery:
        run = convo.send("Hi")
        nursery.start_soon(drain, run.updates(every=1))
        if reader in ("for", "batches"):
            nursery.start_soon(drain, run if reader == "for" else run.batches())
        elif reader == "states":
            convo.subscribe(lambda state: None)
        else:
            {"on": run, "conversation": convo, "runtime": ai}[reader].on(lambda event: None)
        for _ in WORDS:
            await say(arrives=True)
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("wants_each", [False, True])
async def test_a_delivery_sets_the_pace_of_the_turn_that_it_repeats(mock_clock, wants_each):
    async def deliver(delivery):
        await drain(delivery.run if wants_each else delivery.run.updates(every=1))

    bot = greenroom.Assistant("a", deliver=deliver)
    async with word_by_word(assistants=[bot]) as (_, convo, say):
        convo.send("Hi")
        for arrives in (True, wants_each):
            await say(arrives=arrives)
        mock_clock.rate = 1


async def test_a_flood_is_not_held_to_the_pace(mock_clock):
    async with word_by_word(["a", "b" * 40_000, "c" * 40_000, "d", "e"]) as (_, convo, say):
        convo.send("Hi")
        await say(arrives=True)
        await say(arrives=False)
        await jump(mock_clock, 0.051)
        for _ in "cde":
            await say(arrives=True)
