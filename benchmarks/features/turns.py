"""Turns, histories and tools"""

from attrs import define

import greenroom
from benchmarks.obedient_server import MUG, order

from .calls import answered, done, stored, streamed, ten_turns
from .case import case
from .samples import look_up, records


def tool_called(name):
    def function(query: str, limit: int = 10, tags: list[str] | None = None) -> str:
        """Find what is known about a query."""
        return query

    function.__name__ = name
    return function


@define
class Mug:
    name: str
    price: float
    tags: list[str]


# Turns


@case("{:,} turns, one after another", 400)
async def turns(ai, size):
    convo = ai.conversation()
    yield
    for _ in range(size):
        await streamed(convo.send(order()))


@case("{:,} calls of `chat`", 400)
async def chats(ai, size):
    yield
    for _ in range(size):
        await streamed(ai.chat(order()))


@case("{:,} calls of `chat` with a `schema`", 200)
async def structured_chats(ai, size):
    yield
    for _ in range(size):
        assert await done(ai.chat(order(json=1), schema=Mug).object()) == Mug(**MUG)


@case("A queue of {:,} turns", 100)
async def queued_turns(ai, size):
    convo = ai.conversation()
    yield
    for run in [convo.send(order()) for _ in range(size)]:
        await answered(run)


@case("Stopping a queue of {:,} turns", 100)
async def stopped_queue(ai, size):
    convo = ai.conversation()
    yield
    for run in [convo.send(order(fault="hang")) for _ in range(size)]:
        await done(run.accepted())
    await done(convo.stop())


@case("Listing and forgetting {:,} conversations", 1000)
async def listed_and_forgotten(ai, size):
    for number in range(size):
        await done(ai.conversation(f"c{number}", user_id="ann").add_user_message("Hello"))
    yield
    assert len(await done(ai.list_conversations(limit=size))) == size
    await done(ai.forget("ann"))


# Histories


@case("10 turns with a full `max_history` of {:,}", 2000)
async def window_10_turns(ai, size):
    convo = await stored(ai, size // 2, max_history=size)
    await answered(convo.send(order()))
    yield
    await ten_turns(convo)


@case("`messages=` of {:,} turns", 10_000)
async def transcript_seeded(ai, size):
    yield
    await stored(ai, size)


@case("10 turns and a `regenerate` after {:,} turns", 10_000)
async def transcript_10_turns(ai, size):
    convo = await stored(ai, size)
    yield
    await ten_turns(convo)
    await answered(convo.regenerate())


@case("A fork of {:,} turns", 10_000)
async def transcript_forked(ai, size):
    convo = await stored(ai, size)
    yield
    await answered((await done(convo.fork())).send(order()))


@case("`to_json` of {:,} turns", 10_000)
async def transcript_exported(ai, size):
    convo = await stored(ai, size)
    yield
    assert len((await done(convo.to_json()))["history"]) == 2 * size + 2


@case("`from_json` of {:,} turns", 10_000)
async def transcript_imported(ai, size):
    data = await done((await stored(ai, size)).to_json())
    yield
    await answered((await done(ai.from_json(data))).send(order()))


@case("Replacing the first message of {:,} turns", 10_000)
async def transcript_edited_at_start(ai, size):
    convo = await stored(ai, size)
    first = (await done(convo.transcript()))[0]
    yield
    await answered(convo.send(order(), replace=first))


# Tools


@case("10 turns with {:,} tools", 100)
async def tools_10_turns(ai, size):
    convo = ai.conversation(tools=[tool_called(f"tool{n}") for n in range(size)])
    yield
    await ten_turns(convo)


@case("10 turns with {:,} tools, a new handle for each", 100)
async def tools_10_handles(ai, size):
    tools = [tool_called(f"tool{n}") for n in range(size)]
    ai.conversation("shop", tools=tools)
    yield
    for _ in range(10):
        await answered(ai.conversation("shop", tools=tools).send(order()))


@case("{:,} steps in one turn", 400)
async def steps(ai, size):
    convo = ai.conversation(tools=[look_up], max_steps=size + 1)
    yield
    await answered(convo.send(order(tool="look_up", steps=size)))


@case("{:,} calls in one step", 400)
async def parallel_calls(ai, size):
    convo = ai.conversation(tools=[look_up], max_steps=size)
    yield
    await answered(convo.send(order(tool="look_up", calls=size)))


@case("{:,} calls in one step, each approved", 100)
async def parallel_approvals(ai, size):
    convo = ai.conversation(tools=[greenroom.tool(look_up, approval=True)], max_steps=size)
    yield
    run = convo.send(order(tool="look_up", calls=size))
    while len(waiting := (await done(convo.state())).pending_inputs) < size:
        await done(ai.chat(order(deltas=1, pace=0.01)).text())
    for call in waiting:
        await done(convo.approve(call.call_id))
    await answered(run)


@case("A tool result of {:,} records", 10_000)
async def tool_result_records(ai, size):
    async def dump(query: str) -> dict:
        return result

    result, convo = records(size), ai.conversation(tools=[dump])
    yield
    await answered(convo.send(order(tool="dump")))
