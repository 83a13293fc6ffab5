"""Starts actors on demand, unloads idle ones, and takes them all down at the end."""

import contextvars
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import trio

from greenroom.actors import commands
from greenroom.actors.actor import Actor
from greenroom.actors.config.requirements import requirements_of
from greenroom.actors.config.services import Services
from greenroom.actors.mailbox import Mail
from greenroom.actors.portal import TRIO, Wakers, wake
from greenroom.actors.queue.edit import AssistantInfo
from greenroom.actors.queue.effects import AwaitStop
from greenroom.actors.store import Signal
from greenroom.providers.errors import AbortError, ArgumentError

from .idle import Idle
from .leases import Forget

not_open = partial(
    AbortError, "The runtime is closed: use it inside its `with` block.", interrupted=True
)

STOP_WRITE = 5.0
"""Seconds that a stop waits for the store."""
_STOP_ELSEWHERE = 2.0
"""Seconds that another runtime gets to end its turn, before the turn is taken from it."""
_ROUND = 5.0
"""Most seconds between two rounds of housekeeping."""
_SWEEP = 60.0
"""The same, while there are only limiters to forget."""
_CROWD, _SHORT_ROUND = 100, 1.0
"""With so many busy actors, those that wait for a person get a round after so many seconds."""


class Supervisor:
    def __init__(self, services: Services, nursery: trio.Nursery) -> None:
        self.services = services
        self.closed = False
        self.draining = False
        """It finishes what it has, and looks for no more."""
        self.actors: dict[str, Actor] = {}
        """Those that take mail. One that is leaving is not here, so its successor gets the rest."""
        self.roles: Mapping[str, AssistantInfo] = {
            name: AssistantInfo(
                delivers=each.assistant.deliver is not None,
                configured=each.assistant.configure is not None,
                when_busy=each.when_busy,
                requirements=requirements_of(each.options),
            )
            for name, each in services.assistants.items()
        }
        self.on_timer: Callable[[], None] = lambda: None
        """Tells the scheduler of a timer that may be due before its next look."""
        self._nursery = nursery
        self._thread = threading.get_ident()
        self._context = contextvars.copy_context()
        self._alive: set[Actor] = set()
        self._busy: set[Actor] = set()
        self._idle = Idle(services.limits)
        self._transient: set[Actor] = set()
        """These leave as soon as they are idle."""
        self._unheld: dict[str, Forget] = {}
        """Unnamed conversations that have lost their last handle, but may still have tasks."""
        self._pinned: Counter[Actor] = Counter()
        self._next_short_round = -math.inf
        self._progressed = trio.lowlevel.ParkingLot()
        self._housekeeper: Wakers = []
        """Woken when an actor gets work, if none had any."""

    # Reaching an actor

    def check_open(self) -> None:
        if self.closed:
            raise not_open()
        if threading.get_ident() != self._thread:
            raise ArgumentError(
                "This runtime belongs to another thread: call it from async code there, "
                "or open it with greenroom.sync.open_runtime."
            )

    @trio.lowlevel.enable_ki_protection
    def actor(self, conversation_id: str, scratch: Services | None = None) -> Actor:
        """Find or start a conversation's actor, to give it mail before the next `await`.

        One with `scratch` services of its own leaves as soon as it is idle.
        """
        self.check_open()
        actor = self.actors.get(conversation_id)
        if actor is None:
            actor = Actor(conversation_id, scratch or self.services, self)
            self.actors[conversation_id] = actor
            self._alive.add(actor)
            if scratch:
                self._transient.add(actor)
            self._context.run(self._nursery.start_soon, self._supervise, actor)
        self._idle.discard(actor)
        self._busy.add(actor)
        if self._housekeeper:
            wake(self._housekeeper)
        return actor

    def transient_actor(self, conversation_id: str) -> Actor:
        """As `actor`, but one that is not in memory yet leaves again as soon as it is idle."""
        resident, actor = conversation_id in self.actors, self.actor(conversation_id)
        if not resident:
            self._transient.add(actor)
        return actor

    async def call(self, conversation_id: str, command: commands.Command) -> Any:
        return await self.actor(conversation_id).call(command)

    def post(self, conversation_id: str, mail: Mail) -> None:
        if self.closed:
            mail.fail(not_open())
        else:
            self.actor(conversation_id).post(mail)

    @contextmanager
    def pinned(self, conversation_id: str) -> Iterator[Actor]:
        """The conversation's actor, which stays in memory meanwhile."""
        actor = self.actor(conversation_id)
        self._pinned[actor] += 1
        try:
            yield actor
        finally:
            self._pinned[actor] -= 1
            if not self._pinned[actor]:
                del self._pinned[actor]
            self.rested(actor)

    def on_signal(self, signal: Signal) -> None:
        name = signal["conversation"]
        if not self.closed and (signal["kind"] == "refresh" or name in self.actors):
            actor = self.actor(name)
            actor.on_signal(signal)
            self.rested(actor)

    def free(self, conversation_id: str, forget: Forget) -> None:
        """Delete a conversation that nobody can find again, once no work is owed to it."""
        if self.closed:
            return
        if self.roles:
            self._unheld[conversation_id] = forget
            self.post(conversation_id, Mail(commands.Refresh()))
        elif forget():
            self._delete(self.actor(conversation_id))

    def _delete(self, actor: Actor) -> None:
        self._transient.add(actor)
        actor.post(Mail(commands.Delete()))

    async def catch_up(self) -> None:
        """Wait until the messages that were sent before now are in the store."""
        for actor in [actor for actor in self._busy if actor.has_unstored_turns]:
            with suppress(AbortError):
                await actor.call(commands.CatchUp())

    # Stopping. This runs in the caller's task, so that a stop never keeps a mailbox waiting.

    async def stop(self, conversation_id: str, command: commands.Stop) -> None:
        """Stop a conversation's turns, here and on other runtimes."""
        with self.pinned(conversation_id) as actor:
            actor.stop_jobs()
            with trio.move_on_after(STOP_WRITE):
                await _wait_until_stopped(actor, await actor.call(command))
            if isinstance(command, commands.Close):
                await actor.session_closed()

    async def take_over(self, conversation_id: str, command: commands.TakeOver) -> None:
        with self.pinned(conversation_id) as actor:
            done = await actor.call(command)
            await _wait_until_stopped(actor, [e.turn_id for e in done if isinstance(e, AwaitStop)])

    async def erase(self, conversation_id: str, command: commands.Reset | commands.Delete) -> None:
        with self.pinned(conversation_id) as actor:
            actor.stop_jobs()
            self.services.shared.erased(conversation_id)
            await actor.call(command)
            await actor.session_closed()
        await self.services.store.scrub()

    async def close_all(self) -> None:
        """Stop the turns and end the sessions that this runtime has, and leave others' alone."""
        leaving = self._alive - set(self.actors.values())
        halted = [(actor, actor.stop_jobs()) for actor in list(self.actors.values())]
        for actor, _ in halted:
            actor.close_session()
        deadline = trio.current_time() + STOP_WRITE
        for actor, logs in halted:
            with trio.move_on_at(deadline):
                for log in logs:
                    await log.ended()
            await actor.session_closed()
        while leaving := leaving & self._alive:
            await self._progressed.park()
        await self.services.shared.close_all()

    # Unloading

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, actor: Actor) -> None:
        try:
            await actor.run()
        finally:
            self._alive.remove(actor)
            self._progressed.unpark_all()

    def rested(self, actor: Actor) -> None:
        self._progressed.unpark_all()
        if len(self._busy) > _CROWD and actor.parked:
            self._check_on_parked()
        if not actor.idle or actor in self._pinned or self.actors.get(actor.id) is not actor:
            return
        if actor.id in self._unheld and not actor.has_tasks and self._unheld.pop(actor.id)():
            self._delete(self.actor(actor.id))
            return
        limits = self.services.limits
        self._busy.discard(actor)
        if actor in self._transient or (actor.parked and not actor.has_backlog) or not limits.idle:
            self._unload(actor)
            return
        self._idle.add(actor)
        while surplus := self._idle.surplus():
            self._unload_idle(surplus)

    def _unload_idle(self, actor: Actor) -> None:
        self._idle.discard(actor)
        if actor.idle:
            self._unload(actor)
        else:  # It woke by itself, to try a failed store again.
            self._busy.add(actor)

    def _unload(self, actor: Actor) -> None:
        del self.actors[actor.id]
        self._idle.discard(actor)
        self._busy.discard(actor)
        if actor in self._transient:
            self._transient.remove(actor)
            self.services.shared.erased(actor.id)
        actor.leave()

    @trio.lowlevel.enable_ki_protection
    async def housekeeping(self) -> None:
        idle = self.services.limits.idle
        next_round = trio.current_time() + _ROUND
        while True:
            if not self._busy:  # Rounds would find nothing to do, and slow a mock clock down.
                left = self._idle.since() + idle - trio.current_time() if self.actors else math.inf
                if self.services.limiters:  # A tenant's key must not be kept for good.
                    left = min(left, _SWEEP)
                await TRIO.wait(self._housekeeper, max(0, left))
                if next_round <= trio.current_time():
                    self.services.limiters.sweep()
                    next_round = trio.current_time() + _ROUND
            await trio.sleep_until(min(next_round, self._idle.since() + (idle or _ROUND)))
            now = trio.current_time()
            while expired := self._idle.expired():
                self._unload_idle(expired)
            if now >= next_round:
                next_round = now + _ROUND
                self.services.limiters.sweep()
                for actor in list(self._busy):
                    if not actor.parked:
                        actor.check_in()
                self._check_on_parked()

    def _check_on_parked(self) -> None:
        """Their deliveries keep them in memory for two rounds, which adds up if many arrive."""
        if (now := trio.current_time()) >= self._next_short_round:
            self._next_short_round = now + _SHORT_ROUND
            for actor in [actor for actor in self._busy if actor.parked]:
                actor.check_in()

    async def drain(self) -> None:
        """Wait, up to the limit, for the work that can finish without a person."""
        self.draining = True
        with trio.move_on_after(self.services.limits.drain):
            while working := [actor for actor in self._busy if actor.working]:
                for actor in working:
                    while actor in self._alive and actor.working:
                        await self._progressed.park()

    async def shut_down(self) -> None:
        self.closed = self.draining = True
        for actor in list(self.actors.values()):
            self._unload(actor)
        while self._alive:
            await self._progressed.park()
        await self.services.shared.close_all()


async def _wait_until_stopped(actor: Actor, turn_ids: list[str]) -> None:
    """Wait for the owners of these turns to stop them, and do it for those that do not."""
    if turn_ids:
        with trio.move_on_after(_STOP_ELSEWHERE):
            pause = 0.005
            while await _any_owned(actor, turn_ids):
                await trio.sleep(pause := min(pause * 1.5, 0.2))
        await actor.call(commands.Evict(turn_ids))


async def _any_owned(actor: Actor, turn_ids: list[str]) -> bool:
    return any([(await actor.call(commands.FindTurn(id))).standing == "owned" for id in turn_ids])
