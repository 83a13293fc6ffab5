"""Assistants, and what they do by themselves"""

import threading

import greenroom
from benchmarks.obedient_server import order
from greenroom import Approval, Assistant

from .calls import answered, count_down, done, each_answered, first, ten_turns
from .case import case
from .samples import chatter, look_up, prose

DELIVERED = threading.Semaphore(0)


async def deliver(delivery):
    await answered(delivery.run)
    await delivery.save({"post": 1})
    DELIVERED.release()


async def pass_on(query: str, ctx: greenroom.ToolContext) -> str:
    """Hand the conversation to billing."""
    ctx.hand_to("billing")
    return "done"


async def ask_billing(query: str, ctx: greenroom.ToolContext) -> str:
    """Have billing answer."""
    return (await ctx.delegate("billing", order())).text


BY_SUE = Approval(by=lambda user_id, call: user_id == "sue")
ASSISTANTS = [
    Assistant("plain", tools=[pass_on, ask_billing], summarize=False, max_steps=100),
    Assistant("billing", tools=[pass_on], summarize=False),
    Assistant("configured", configure=lambda turn: {"briefing": "Mugs are blue."}, summarize=False),
    Assistant("summarising", max_history=10),
    Assistant(
        "bot", tools=[greenroom.tool(look_up, background=True)], deliver=deliver, summarize=False
    ),
    Assistant("careful", tools=[greenroom.tool(look_up, approval=True)], summarize=False),
    Assistant("supervised", tools=[greenroom.tool(look_up, approval=BY_SUE)], summarize=False),
]


@case("{:,} turns of an assistant", 200, assistants=ASSISTANTS)
async def assistant_turns(ai, size):
    yield
    await each_answered(ai.conversation(assistant="plain"), size)


@case("{:,} turns with `configure`", 200, assistants=ASSISTANTS)
async def assistant_configured(ai, size):
    yield
    await each_answered(ai.conversation(assistant="configured"), size)


@case("{:,} turns with `deliver`", 200, assistants=ASSISTANTS)
async def assistant_delivered(ai, size):
    yield
    await each_answered(ai.conversation(assistant="bot"), size)
    await count_down(DELIVERED, size)


@case("{:,} turns, with summaries past 10 messages", 200, assistants=ASSISTANTS)
async def summarised_turns(ai, size):
    convo = ai.conversation(assistant="summarising")
    yield
    await each_answered(convo, size, f"{prose(100)}\n{order()}")
    assert size < 20 or (await done(convo.state())).summary


@case("10 turns while {:,} old messages await a summary", 10_000, assistants=ASSISTANTS)
async def summarised_past(ai, size):
    convo = ai.conversation(assistant="summarising")
    await done(convo.reset(chatter(size)))
    yield
    await ten_turns(convo)


@case("Setting and removing {:,} cron timers in one conversation", 100, assistants=ASSISTANTS)
async def timers_in_one(ai, size):
    convo = ai.conversation(assistant="bot")
    yield
    for number in range(size):
        await done(convo.schedule(prose(30), key=f"{number}", cron="0 9 1 1 *", tz="Europe/Oslo"))
    assert len(await done(convo.schedules())) == size
    for number in range(size):
        await done(convo.unschedule(f"{number}"))


@case("{:,} timers set, fired and delivered", 200, assistants=ASSISTANTS)
async def timers_fired(ai, size):
    yield
    for _ in range(size):
        await done(ai.conversation(assistant="bot").schedule(order(), key="k", after=0.01))
    await count_down(DELIVERED, size)


@case("{:,} calls in the background, with their reports", 100, assistants=ASSISTANTS)
async def background_calls(ai, size):
    convo = ai.conversation(assistant="bot")
    yield
    for _ in range(size):
        convo.send(order(tool="look_up"))
        await count_down(DELIVERED, 2)


@case("{:,} hand-offs, and back", 100, assistants=ASSISTANTS)
async def handed_off(ai, size):
    convo = ai.conversation(assistant="plain")
    yield
    for _ in range(size):
        await answered(convo.send(order(tool="pass_on")))
        assert (await done(convo.state())).assistant == "billing"
        await done(convo.hand_to("plain"))


@case("{:,} turns that delegate", 100, assistants=ASSISTANTS)
async def delegated_turns(ai, size):
    yield
    await each_answered(ai.conversation(assistant="plain"), size, order(tool="ask_billing"))


@case("{:,} delegations in one step, then `delete`", 50, assistants=ASSISTANTS)
async def delegated_at_once(ai, size):
    convo = ai.conversation(assistant="plain")
    yield
    await answered(convo.send(order(tool="ask_billing", calls=size)))
    await done(convo.delete())


@case("{:,} messages that a person answers", 400, assistants=ASSISTANTS)
async def taken_over(ai, size):
    convo, text = ai.conversation(assistant="plain"), prose(30)
    yield
    await done(convo.take_over(by="ann"))
    for _ in range(size):
        assert (await done(convo.send(text).result())).finish_reason == "taken-over"
        await done(convo.reply(text, by="ann"))
    await done(convo.hand_back())
    await answered(convo.send(order()))


@case("{:,} turns that wait for their sender's approval", 100, assistants=ASSISTANTS)
async def approved_turns(ai, size):
    convo = ai.conversation(assistant="careful")
    yield
    for _ in range(size):
        run = convo.send(order(tool="look_up"))
        asked = await first(run, "tool-input")
        await done(convo.approve(asked.call_id))
        await answered(run)


@case("{:,} calls that a supervisor lists and approves", 100, assistants=ASSISTANTS)
async def approved_by_another(ai, size):
    yield
    for number in range(size):
        convo = ai.conversation(f"c{number}", assistant="supervised")
        await answered(convo.send(order(tool="look_up")))
    waiting = await done(ai.pending_inputs(approver="sue"))
    assert len(waiting) == size
    for call in waiting:
        theirs = ai.conversation(call.conversation_id)
        await answered(await done(theirs.approve(call.call_id, by="sue")))
