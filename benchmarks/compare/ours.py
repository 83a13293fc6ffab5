"""Greenroom under the benchmark."""

import gc
import importlib
import math
from contextlib import asynccontextmanager

import trio

import greenroom
from greenroom import providers

from . import shop


def provider(setting, protocol="OpenAIChat"):
    return getattr(providers, protocol)(
        setting.model, base_url=setting.url, api_key=setting.key, verify=setting.authority or True
    )


def assistant(setting):
    return greenroom.Assistant("shop", system=setting.system, tools=setting.tools)


def open_runtime(setting, interface="greenroom", protocol="OpenAIChat", sqlite=False, **more):
    store = f"sqlite:///{setting.database}" if sqlite else None
    module = importlib.import_module(interface)
    return module.open_runtime([provider(setting, protocol)], store=store, **more)


def open_service(setting, **more):
    assistants = [assistant(setting)]
    return open_runtime(setting, "greenroom.aio", sqlite=True, assistants=assistants, **more)


async def _every_delta(run, read):
    async for event in run:
        if event.type == "text-delta":
            read(event.text)


async def _updates(run, read, every):
    shown = 0
    async for so_far in run.updates(every=every):
        read(so_far[shown:])
        shown = len(so_far)


@asynccontextmanager
async def service(setting, every=None, tuned=False):
    async def seed(id, messages):
        await ai.conversation(id, assistant="shop").reset(messages)

    def turn(id, text, read):
        run = ai.conversation(id, assistant="shop").send(text)
        return _updates(run, read, every) if every else _every_delta(run, read)

    async with open_service(setting) as ai:
        if tuned:  # As the manual advises an application that owns its process.
            gc.freeze()
            gc.set_threshold(10_000)
        await shop.give_pasts(setting, seed)
        yield turn


@asynccontextmanager
async def in_loop(setting, assisted=False, **options):
    handle = {"assistant": "shop"} if assisted else {"tools": setting.tools}
    if assisted:
        options["assistants"] = [assistant(setting)]

    def turn(id, text, read):
        return _every_delta(ai.conversation(id, **handle).send(text), read)

    async with open_runtime(setting, **options) as ai:
        yield turn


@asynccontextmanager
async def by_updates(setting):
    def turn(id, text, read):
        return _updates(ai.conversation(id, tools=setting.tools).send(text), read, 0.5)

    async with open_runtime(setting) as ai:
        yield turn


@asynccontextmanager
async def in_threads(setting):
    def blocking(id, text, read):
        for event in ai.conversation(id, tools=setting.tools).send(text):
            if event.type == "text-delta":
                read(event.text)

    async def turn(*arguments):
        await trio.to_thread.run_sync(blocking, *arguments, limiter=threads)

    # Like most blocking programs, the one measured opens its runtime with no loop in that thread.
    threads, runtime = trio.CapacityLimiter(math.inf), open_runtime(setting, "greenroom.sync")
    ai = await trio.to_thread.run_sync(runtime.__enter__)
    try:
        yield turn
    finally:
        await trio.to_thread.run_sync(runtime.__exit__, None, None, None)
