"""One process of `cluster.py`: it takes orders on a pipe, and reports what becomes of them."""

import json
import os
import random
import signal
import time
import traceback
from contextlib import asynccontextmanager, suppress
from functools import partial
from types import MappingProxyType

import trio
from attrs import evolve
from trio.testing import MockClock

import greenroom
from greenroom.stores import Store, store_for
from greenroom.testing import HANG, Call, Delay, Scripted


def reply(request):
    """An answer names its question and the one before it, so that a tangle shows in the history."""
    if request.text == "hang":
        return ["So far", HANG]
    if not request.calls and request.text.endswith(("0", "5")):
        return Call("pay", {"question": request.text})
    questions = ["nothing", *(m.text for m in request.messages if m.role == "user")]
    return [f"{questions[-1]} after ", Delay(0.02), f"{questions[-2]} by {os.getpid()}"]


class Watched(Store):
    """Reports each write. `breaks` are functions that are given each connection, to spoil it."""

    def __init__(self, url, report, breaks):
        self.store, self.report, self.breaks = store_for(url), report, breaks

    @asynccontextmanager
    async def connect(self, on_signal):
        async with self.store.connect(on_signal) as connection:
            for spoil in self.breaks:
                spoil(connection)
            connection.commit = partial(self.commit, connection.commit)
            yield connection

    async def commit(self, real, change):
        if applied := await real(change):
            self.report("wrote", change.conversation_id, change.expected)
        return applied


def unfenced(connection):
    """Each writer stalls, so that others get ahead of it, and then it wins anyway."""

    async def commit(change, real=connection.commit):
        await trio.sleep(random.uniform(0, 0.05))
        if now := await connection.load(change.conversation_id, 0):
            end = now.record.next_position + len(change.append)
            record = evolve(change.record, next_position=end)
            change = evolve(change, expected=now.record.version, record=record)
        return await real(change)

    connection.commit = commit


class App:
    """What each process runs. The order `node.tell("x", *args)` calls its method `x(*args)`.

    `report(kind, about, detail)` lands in the cluster's `heard[kind][about]`, even if the process
    is killed the next moment.
    """

    BREAKS = MappingProxyType({"unfenced": unfenced})
    """What `--break` can do to the store, to show that the checker notices."""

    def __init__(self, report, options):
        self.report, self.options = report, options

    def arguments(self):
        """For `open_runtime`, apart from the store."""
        return {"providers": [Scripted(reply, record=False)]}

    async def serve(self, url, orders):
        breaks = [self.BREAKS[name] for name in self.options.breaks]
        runtime = greenroom.open_runtime(
            store=Watched(url, self.report, breaks), **self.arguments()
        )
        async with trio.open_nursery() as self.nursery, runtime as self.ai:
            self.report("ready", None)
            unread = b""
            async for data in trio.lowlevel.FdStream(orders):
                *lines, unread = (unread + data).split(b"\n")
                for order, *args in map(json.loads, lines):
                    getattr(self, order)(*args)

    async def pay(self, question: str) -> str:
        self.report("tool", question)
        await trio.sleep(0.01)
        return "Paid."

    def ended(self, text, event):
        if event.type == "finish":
            self.report("finished", text, event.text)
        elif event.type == "error":
            self.report("failed", text, type(event.error).__name__)

    async def acknowledge(self, text, run):
        try:
            await run.accepted()
        except greenroom.GreenroomError as error:
            self.report("refused", text, type(error).__name__)
        else:
            self.report("accepted", text)

    # Orders

    def send(self, name, text):
        run = self.ai.conversation(name, tools=[self.pay]).send(text, key=text)
        run.on(partial(self.ended, text))
        self.nursery.start_soon(self.acknowledge, text, run)

    def stop(self, name):
        self.report("stopping", name)
        self.nursery.start_soon(self.ai.conversation(name).stop)

    def terminate(self):
        """It comes through the pipe, so as to follow the last message."""
        os.kill(os.getpid(), signal.SIGTERM)


class Node:
    """Forked from a parent that has imported everything, so that it starts in milliseconds."""

    def __init__(self, app, options, url, reports):
        def report(kind, about, detail=None):
            record = [kind, about, detail, os.getpid(), time.monotonic()]
            os.write(reports, f"{json.dumps(record)}\n".encode())

        orders, self._orders = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self._orders)
                clock = MockClock(rate=options.speed) if options.speed != 1 else None
                trio.run(app(report, options).serve, url, orders, clock=clock)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(orders)
        self.ready = False
        self.thaws_at = None
        self.owes = set()

    def tell(self, order, *args):
        with suppress(BrokenPipeError):
            os.write(self._orders, f"{json.dumps([order, *args])}\n".encode())

    def has_exited(self):
        return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def signal(self, number):
        os.kill(self.pid, number)

    def end(self):
        self.signal(signal.SIGKILL)
        os.waitpid(self.pid, 0)
        os.close(self._orders)
