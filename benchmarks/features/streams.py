"""Long answers and many readers"""

import threading

from benchmarks.obedient_server import answer, order

from .calls import answered, done, read, stored, streamed, together
from .case import case
from .samples import trickle


@case("{:,} deltas in one write", 50_000)
async def deltas_in_one_write(ai, size):
    yield
    await streamed(ai.conversation().send(order(deltas=size)), size)


@case("{:,} deltas, a write each", 10_000)
async def deltas_iterated(ai, size):
    yield
    await streamed(ai.conversation().send(trickle(size)), size)


@case("{:,} deltas through `updates`", 10_000)
async def deltas_as_updates(ai, size):
    yield
    assert (await read(ai.conversation().send(trickle(size)).updates()))[-1] == answer(size)


@case("{:,} deltas through `subscribe`", 10_000)
async def deltas_subscribed(ai, size):
    convo = await stored(ai, 25)
    convo.subscribe(lambda state: None)
    yield
    await answered(convo.send(trickle(size)), size)


@case("`attach` to a finished answer of {:,} deltas", 10_000)
async def deltas_attached(ai, size):
    convo = ai.conversation()
    await answered(run := convo.send(trickle(size)), size)
    yield
    await streamed(await done(convo.attach(run.turn_id)), size)


@case("One listener to {:,} turns at once", 200)
async def listened_turns(ai, size):
    convos, finishes = [ai.conversation() for _ in range(size)], threading.Semaphore(0)
    yield
    ai.on(lambda event: event.type != "finish" or finishes.release())
    for run in [convo.send(order(pace=0.05)) for convo in convos]:
        await answered(run)
    assert all(finishes.acquire(timeout=60) for _ in convos)


@case("{:,} listeners to 200 deltas", 1000)
async def listeners_200_deltas(ai, size):
    convo = ai.conversation()
    yield
    run = convo.send(order(deltas=200, pace=0.001))
    stops = [each.on(lambda event: None) for each in (ai, convo, run) for _ in range(size // 3)]
    await answered(run, 200)
    for stop in stops:
        stop()


@case("{:,} subscribers to 200 deltas", 100)
async def subscribers_200_deltas(ai, size):
    convo = await stored(ai, 25)
    yield
    for _ in range(size):
        convo.subscribe(lambda state: None)
    await answered(convo.send(order(deltas=200, pace=0.001)), 200)


@case("{:,} readers of 200 deltas", 1000)
async def readers_200_deltas(ai, size):
    yield
    run = ai.conversation().send(order(deltas=200, pace=0.001))
    await together([streamed(run, 200) for _ in range(size)])
