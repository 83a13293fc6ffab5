"""Calls that let a case be written once, for the awaitable interfaces and the blocking one."""

import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import trio

from benchmarks.obedient_server import answer, order

from .samples import history


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def read(stream):
    return [item async for item in stream] if hasattr(stream, "__aiter__") else list(stream)


async def first(run, kind):
    if not hasattr(run, "__aiter__"):
        return next(event for event in run if event.type == kind)
    async for event in run:
        if event.type == kind:
            return event
    raise AssertionError(f"The run had no {kind}.")


def blocking(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("A blocking call awaited something.")


async def together(coroutines):
    if trio.lowlevel.in_trio_task():
        async with trio.open_nursery() as nursery:
            for coroutine in coroutines:
                nursery.start_soon(done, coroutine)
    elif trio.lowlevel.in_trio_run():  # As a guest of asyncio.
        await asyncio.gather(*coroutines)
    else:
        with ThreadPoolExecutor(len(coroutines)) as threads:
            list(threads.map(blocking, coroutines))


async def count_down(semaphore, count):
    """Wait for so many releases, without holding an event loop up."""
    deadline = time.monotonic() + 600
    for _ in range(count):
        while not semaphore.acquire(blocking=False):
            assert time.monotonic() < deadline
            if trio.lowlevel.in_trio_task():
                await trio.sleep(0.005)
            elif trio.lowlevel.in_trio_run():
                await asyncio.sleep(0.005)
            else:
                time.sleep(0.005)


async def answered(run, deltas=20):
    assert await done(run.text()) == answer(deltas)


async def streamed(run, deltas=20):
    assert "".join(e.text for e in await read(run) if e.type == "text-delta") == answer(deltas)


async def stored(ai, turns, **options):
    convo = ai.conversation(messages=history(turns))
    await answered(convo.send(order()))
    return ai.conversation(convo.id, **options)


async def ten_turns(convo, **options):
    for _ in range(10):
        await answered(convo.send(order(), **options))


async def each_answered(convo, count, text=None):
    for _ in range(count):
        await answered(convo.send(text or order()))
