import gc

import pytest
import trio.testing

import greenroom
from greenroom.testing import Call, Scripted


async def look_up(order: int) -> dict:
    """Find an order."""
    return {"order": order, "items": ["mug"]}


async def passing_on(call, proceed):
    return await proceed()


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ([], {}),
        ([Call("look_up", {"order": 1}), "Found."] * 2, {"tools": [look_up]}),
        (
            [Call("look_up", {"order": 1}), "Found."] * 2,
            {"tools": [look_up], "middleware": [passing_on]},
        ),
    ],
    ids=["text", "tool", "middleware"],
)
async def test_a_turn_and_an_unloaded_actor_are_freed_without_the_cycle_collector(script, options):
    async def talk(name):
        await ai.conversation(name, **options).send("hi").text()
        await trio.testing.wait_all_tasks_blocked()

    limits = greenroom.Limits(resident=0)
    async with greenroom.open_runtime([Scripted(*script, record=False)], limits=limits) as ai:
        await talk("first")
        while gc.collect():  # Finalizers of earlier tests leave more.
            pass
        gc.disable()
        try:
            await talk("second")
            assert gc.collect() == 0
        finally:
            gc.enable()
