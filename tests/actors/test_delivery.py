"""An assistant's `deliver`: once for each turn, in order, whatever fails."""

import asyncio
import gc
import threading
from dataclasses import dataclass

import pytest
import trio

import greenroom.aio
import greenroom.sync
from greenroom import Assistant, GreenroomError, LimitError, ProviderError
from greenroom.stores import MemoryStore
from greenroom.testing import HANG, Call, Delay, Scripted
from tests.actors.test_assistants import DAY, calling, refund, runtime


class Chat:
    """What a bot's users would see, and how often `deliver` was called."""

    def __init__(self, seconds=0, failures=0):
        self.posts, self.calls, self.seconds, self.failures = [], [], seconds, failures
        self.assistant = Assistant("bot", deliver=self.deliver, tools=[refund])

    async def deliver(self, delivery):
        self.calls.append((trio.current_time(), delivery.saved))
        await delivery.save({"calls": len(self.calls)})
        text = await delivery.run.text()
        await trio.sleep(self.seconds)
        if len(self.calls) <= self.failures:
            raise ConnectionError
        self.posts.append((delivery.conversation_id, text))

    @property
    def texts(self):
        return [text for _, text in self.posts]


def send(ai, text, **options):
    return ai.conversation("c", assistant="bot").send(text, **options)


async def test_each_turn_is_delivered_in_order_and_a_slow_delivery_delays_no_turn(autojump_clock):
    chat = Chat(seconds=10)
    async with runtime(None, Scripted(), chat.assistant) as ai:
        runs = [send(ai, "a"), ai.conversation("c").notify("b"), ai.conversation("c").regenerate()]
        await runs[-1].result()
        assert trio.current_time() == 0
        await send(ai, "c").result()
        await trio.sleep(100)
    assert [text[-1] for text in chat.texts] == ["a", "b", "c"]  # The replaced answer is gone.


async def test_it_is_called_as_the_turn_starts_and_sees_it_stream(autojump_clock):
    seen = []

    async def deliver(delivery):
        seen.extend([(t, trio.current_time()) async for t in delivery.run.updates(every=0)])

    model = Scripted(["a", Delay(1), "b", Delay(1)])
    async with runtime(
        None, model, Assistant("bot", deliver=deliver), limits=greenroom.Limits()
    ) as ai:
        send(ai, "x")
    assert seen == [("a", 0), ("ab", 1)]


async def test_merged_and_duplicate_sends_make_one_delivery(autojump_clock):
    chat = Chat()
    async with runtime(None, Scripted([Delay(1), "ok"]), chat.assistant) as ai:
        for text in "abcb":
            send(ai, text, key=text, when_busy="merge")
        await trio.sleep(10)
        await send(ai, "a", key="a").result()
        await trio.sleep(10)
    assert (chat.posts, len(chat.calls)) == ([("c", "ok")] * 2, 2)


async def test_one_that_raises_is_called_again_with_backoff_and_what_it_saved(autojump_clock):
    chat = Chat(failures=3)
    async with runtime(None, Scripted(), chat.assistant) as ai:
        send(ai, "a"), send(ai, "b")
        await trio.sleep(100)
    times, saved = zip(*chat.calls, strict=True)
    assert times == pytest.approx((0, 1, 3, 7, 7), abs=0.3)
    assert saved == (None, {"calls": 1}, {"calls": 2}, {"calls": 3}, None)
    assert chat.texts == ["a", "b"]


async def test_one_that_never_succeeds_is_given_up_after_a_day(autojump_clock):
    chat, store = Chat(failures=10**6), MemoryStore()
    async with runtime(store, Scripted(), chat.assistant) as ai:
        send(ai, "a")
        await trio.sleep(1000)
    assert 5 < len(chat.calls) < 15
    await trio.sleep(DAY)
    chat.failures = 0
    async with runtime(store, Scripted(), chat.assistant) as ai:
        send(ai, "b")
        await trio.sleep(10)
    assert chat.texts == ["b"]


@pytest.mark.parametrize("first", [HANG, "a"], ids=["in the turn", "after the turn"])
async def test_after_a_restart_another_runtime_makes_the_delivery(autojump_clock, first):
    chat, store = Chat(seconds=10), MemoryStore()
    async with runtime(store, Scripted(first), chat.assistant) as ai:
        send(ai, "a")
        await trio.sleep(1)
    async with runtime(store, Scripted(), chat.assistant) as ai:
        await trio.sleep(100)
    assert (chat.texts, [saved for _, saved in chat.calls]) == (["a"], [None, {"calls": 1}])


async def test_an_interruption_is_never_reported_to_it_as_the_turns_end(autojump_clock):
    said, store = [], MemoryStore()

    async def deliver(delivery):
        try:
            said.append(await delivery.run.text())
        except GreenroomError:
            said.append("Sorry")

    for model in (Scripted(HANG), Scripted("a", ProviderError("Down."))):
        async with runtime(store, model, Assistant("bot", deliver=deliver)) as ai:
            send(ai, "x")
            await trio.sleep(1)
    assert said == ["a", "Sorry"]


async def test_one_that_passes_on_a_failed_turns_error_is_not_called_again(autojump_clock):
    chat = Chat()
    async with runtime(None, Scripted(ProviderError("Down."), "b"), chat.assistant) as ai:
        send(ai, "a"), send(ai, "b")
        await trio.sleep(100)
    assert (chat.texts, len(chat.calls)) == (["b"], 2)


async def test_it_shows_a_question_then_holds_no_task_until_a_person_answers(autojump_clock):
    seen = []

    async def deliver(delivery):
        seen.append([])
        async for event in delivery.run:
            seen[-1].append(event.type)

    bot = Assistant("bot", deliver=deliver, tools=[refund])
    async with runtime(None, Scripted(calling("refund")), bot) as ai:
        await trio.sleep(1)
        tasks = trio.lowlevel.current_statistics().tasks_living
        send(ai, "go")
        await trio.sleep(1000)
        assert (trio.lowlevel.current_statistics().tasks_living, ai.inspect()) == (tasks, [])
        [pending] = (await ai.conversation("c").state()).pending_inputs
        await ai.conversation("c").approve(pending.call_id)
        await trio.sleep(1)
    assert [kinds[-1] for kinds in seen] == ["tool-input", "finish"]


async def test_a_stream_of_questions_for_people_does_not_pile_up_in_memory(autojump_clock):
    asked, resident = [], []

    async def deliver(delivery):
        async for event in delivery.run:
            if event.type == "tool-input":
                await trio.sleep(0.5)
                asked.append(delivery.conversation_id)

    bot = Assistant("bot", deliver=deliver, tools=[refund])
    async with runtime(None, Scripted(calling("refund")), bot) as ai:
        for number in range(400):
            ai.conversation(f"c{number}", assistant="bot").send("go")
            await trio.sleep(1 / 50)
            resident.append(len(ai.inspect()))
        await trio.sleep(20)
    assert len(asked) == len(set(asked)) == 400 and max(resident) < 160


async def test_a_reset_cancels_what_is_owed(autojump_clock):
    chat = Chat(seconds=10)
    async with runtime(None, Scripted(), chat.assistant) as ai:
        send(ai, "a")
        await send(ai, "b").result()
        await ai.conversation("c").reset()
        send(ai, "c")
        await trio.sleep(100)
    assert chat.texts == ["c"]


async def test_only_a_little_json_can_be_saved(autojump_clock):
    errors = []

    async def deliver(delivery):
        for data in (object(), "x" * 70_000):
            with pytest.raises(GreenroomError) as caught:
                await delivery.save(data)
            errors.append(caught.type)

    async with runtime(None, Scripted(), Assistant("bot", deliver=deliver)) as ai:
        send(ai, "a")
        await trio.sleep(1)
    assert errors == [greenroom.ArgumentError, LimitError]


def test_under_asyncio_the_hooks_run_as_asyncio_tasks():
    posts = []

    async def configure(turn):
        await asyncio.sleep(0)
        return {"deps": turn.user_id}

    async def deliver(delivery):
        await asyncio.sleep(0)
        await delivery.save([1])
        posts.append((await delivery.run.text(), delivery.saved))

    async def main():
        bot = Assistant("bot", configure=configure, deliver=deliver, tools=[refund])
        async with greenroom.aio.open_runtime(
            [Scripted(calling("refund"))], assistants=[bot]
        ) as ai:
            async for event in send(ai, "go", user_id="ann"):
                if event.type == "tool-input":
                    await asyncio.sleep(0.01)
                    await ai.conversation("c").approve(event.call_id)

    asyncio.run(main())
    assert posts == [("Wait. refunded with ann", [1])]


@pytest.mark.parametrize("plain", [True, False])
def test_with_threads_a_plain_deliver_blocks_and_an_async_one_awaits(plain):
    posts = []

    def deliver(delivery):
        delivery.save([1])
        posts.append((delivery.run.text(), delivery.saved, threading.current_thread().name))

    async def deliver_async(delivery):
        await delivery.save([1])
        posts.append((await delivery.run.text(), delivery.saved, threading.current_thread().name))

    bot = Assistant(
        "bot",
        configure=lambda turn: {"deps": turn.user_id},
        deliver=deliver if plain else deliver_async,
        tools=[refund],
    )
    with greenroom.sync.open_runtime([Scripted(Call("refund"), "done")], assistants=[bot]) as ai:
        for event in send(ai, "go", user_id="ann"):
            if event.type == "tool-input":
                ai.conversation("c").approve(event.call_id)
        assert ai.conversation("c").notify("Paid.").text() == "done"
    assert [post[:2] for post in posts] == [("done", [1])] * 2
    assert (posts[0][2] == "greenroom") != plain


async def test_listeners_hear_a_delivered_turn_once(autojump_clock):
    heard = []
    async with runtime(None, Scripted(["a", Delay(1), "b"]), Chat().assistant) as ai:
        ai.on(lambda event: heard.append(event.type))
        send(ai, "x")
        await trio.sleep(10)
    assert heard == ["start", "text-delta", "text-delta", "finish"]


@pytest.mark.parametrize("waits", [False, True], ids=["plain", "waits for its listener"])
async def test_one_that_listens_hears_the_whole_turn_and_is_paused_like_a_reader(
    autojump_clock, waits
):
    seen = []

    def deliver(delivery):
        seen.append(kinds := [])
        ended = trio.Event()
        delivery.run.on(lambda event: kinds.append(event.type))
        delivery.run.on(lambda event: event.type == "finish" and ended.set())
        return ended.wait() if waits else None

    bot = Assistant("bot", deliver=deliver, tools=[refund])
    async with runtime(None, Scripted(calling("refund")), bot) as ai:
        send(ai, "go")
        await trio.sleep(100)
        assert ai.inspect() == []
        [pending] = (await ai.conversation("c").state()).pending_inputs
        await ai.conversation("c").approve(pending.call_id)
        await trio.sleep(100)
    assert [kinds[-1] for kinds in seen] == ["tool-input", "finish"]


async def test_one_that_hangs_is_called_again_and_holds_up_the_rest_no_longer(autojump_clock):
    chat = Chat(seconds=DAY)
    async with runtime(None, Scripted(), chat.assistant) as ai:
        send(ai, "a"), send(ai, "b")
        await trio.sleep(1)
        chat.seconds = 0
        await trio.sleep(3700)
    assert chat.texts == ["a", "b"]


@dataclass
class Order:
    mugs: int


@pytest.mark.parametrize("schema", [None, list[str]])
async def test_a_stored_value_has_the_schema_that_configure_gave_its_turn(autojump_clock, schema):
    values, asked = [], set()

    def configure(turn):
        asked.add((turn.turn_id, turn.user_id, turn.text))
        return {"schema": Order}

    async def deliver(delivery):
        await trio.sleep(5)
        values.append(await delivery.run.object())

    bot = Assistant("bot", schema=schema, max_history=2, configure=configure, deliver=deliver)
    async with runtime(None, Scripted([Delay(1), {"mugs": 2}]), bot) as ai:
        for text, user in zip("abcd", ("ann", "bob", "bob", "cy"), strict=True):
            send(ai, text, key=text, user_id=user, when_busy="merge")
        await trio.sleep(60)
        values.append(await send(ai, "a", key="a").object())
    assert values == [Order(2)] * 4
    assert sorted(turn[1:] for turn in asked) == [("ann", "a"), ("bob", "b\nc"), ("cy", "d")]


async def test_an_unnamed_conversation_is_freed_only_after_its_delivery(autojump_clock):
    chat = Chat(seconds=10, failures=1)
    async with runtime(None, Scripted(), chat.assistant) as ai:
        await ai.conversation(assistant="bot").send("a").result()
        await trio.sleep(1)
        gc.collect()
        await trio.sleep(100)
        assert (chat.texts, await ai.list_conversations(), ai.inspect()) == (["a"], [], [])


async def test_a_new_handle_keeps_an_unnamed_conversation_that_had_lost_its_last(autojump_clock):
    model = Scripted(Call("refund", {}), "Done.", "Again.")
    async with runtime(None, model, Assistant("bot", tools=[refund])) as ai:
        ai.conversation(assistant="bot").send("a")
        await trio.sleep(1)
        gc.collect()
        await trio.sleep(1)
        [call] = await ai.pending_inputs()

        chat = ai.conversation(call.conversation_id)
        assert await (await chat.approve(call.call_id)).text() == "Done."
        await trio.sleep(100)
        assert await chat.send("b").text() == "Again."
        assert [m.text for m in await chat.transcript()] == ["a", "Done.", "b", "Again."]

        del chat
        gc.collect()
        await trio.sleep(100)
        assert (await ai.list_conversations(), ai.inspect()) == ([], [])


async def test_one_that_fails_for_a_day_does_not_take_the_next_with_it(autojump_clock):
    posts = []

    async def deliver(delivery):
        if (text := await delivery.run.text()) == "poison":
            raise ValueError
        posts.append(text)

    async with runtime(None, Scripted(), Assistant("bot", deliver=deliver)) as ai:
        send(ai, "poison"), send(ai, "b"), send(ai, "c")
        await trio.sleep(DAY + 1000)
    assert posts == ["b", "c"]
