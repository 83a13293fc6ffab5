"""What can be done to a conversation besides sending to it.

Each of these runs in its caller's task and gives the actor only short pieces of work, so that
nothing here keeps the mailbox waiting.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

import trio
from attrs import evolve, frozen

from greenroom.providers.data import EMPTY, JSON
from greenroom.providers.dispatch.routing import choose
from greenroom.providers.errors import ArgumentError, NoProviderError, ProviderError
from greenroom.providers.messages import Message, new_id

from .actor import Actor
from .history import counted, settled
from .job import Job
from .line import Edit
from .options import Options
from .records import Stats
from .session import Child, resolve_tools
from .state import State, snapshot, unsettled
from .view import needs_of

T = TypeVar("T")

STOP_WRITE = 5.0
"""Seconds that a stop waits for the store."""
_STOP_ELSEWHERE = 2.0
"""Seconds that another runtime gets to end its turn, before the turn is taken from it."""


@frozen(kw_only=True)
class Contents:
    """A whole conversation, as it is forked, exported and imported."""

    history: Sequence[Message]
    stats: Stats
    user_id: str | None
    metadata: Mapping[str, JSON]


async def _halt(actor: Actor, apply: Callable[[Edit], Awaitable[T]], *, close: bool) -> T:
    """Cancel this runtime's jobs now; then, in mailbox order, edit what is left."""

    async def handle() -> T:
        for job in list(actor.keeper.jobs.values()):  # Those that a resume in the mail brought.
            if not job.is_note:
                job.abort()
        if close:
            actor.sessions.close()
        return await actor.keeper.change(apply)

    actor.abort_turns()
    return await actor.mailbox.call(handle)


async def stop(actor: Actor, *, close: bool = False) -> None:
    async def order(edit: Edit) -> list[str]:
        for ticket in list(edit.line):
            edit.stop(ticket)
        return [ticket.turn_id for ticket in edit.line if ticket.order == "stop"]

    async def still_running(turns: list[str]) -> bool:
        view = await actor.keeper.refresh()
        return any(ticket.turn_id in turns for ticket in view.active())

    async def take_over(edit: Edit) -> None:
        for ticket in [ticket for ticket in edit.line if ticket.turn_id in elsewhere]:
            edit.retire(ticket, "aborted")

    with trio.move_on_after(STOP_WRITE):
        if elsewhere := await _halt(actor, order, close=close):
            with trio.move_on_after(_STOP_ELSEWHERE):
                pause = 0.005
                while await actor.mailbox.call(still_running, elsewhere):
                    await trio.sleep(pause := min(pause * 1.5, 0.2))
            await actor.mailbox.call(actor.keeper.change, take_over)
    if close:
        await actor.sessions.closed()


def halt_here(actor: Actor) -> list[Job]:
    """Stop the turns and end the session that this runtime has, and leave others' alone."""
    jobs = actor.abort_turns()
    actor.sessions.close()
    return jobs


async def _erase(actor: Actor, apply: Callable[[Edit], Awaitable[None]]) -> None:
    async def apply_and_forget(edit: Edit) -> None:
        await apply(edit)
        edit.afterwards.append(actor.forget_cached)

    await _halt(actor, apply_and_forget, close=True)
    await actor.sessions.closed()


async def reset(
    actor: Actor, options: Options, messages: Sequence[Message], *, keep_session_id: bool
) -> None:
    async def clear(edit: Edit) -> None:
        edit.bind(options)
        edit.clear(edit.stats.session_id if keep_session_id else new_id())
        edit.append(messages)

    await _erase(actor, clear)


async def erase(edit: Edit) -> None:
    edit.erase()


async def delete(actor: Actor) -> None:
    await _erase(actor, erase)


async def delete_if_unused(actor: Actor, since: int) -> bool:
    async def check(edit: Edit) -> bool:
        unused = edit.ledger.exists and edit.ledger.head.used_at < since and not edit.active()
        if unused:
            edit.erase()
            edit.afterwards.append(actor.forget_cached)
        return unused

    return await actor.mailbox.call(actor.keeper.change, check)


async def forget(actor: Actor, user_id: str) -> None:
    """Erase a person's conversation. If others have spoken in it, their turns stay."""

    async def remove(edit: Edit) -> bool:
        history, owns = await edit.whole(), edit.user_id == user_id
        speakers = {user_id, None} if owns else {user_id}
        if owns and all(message.user_id in speakers for message in history + edit.inbox):
            return False
        if owns:
            edit.user_id, edit.metadata, edit.touched = None, EMPTY, True
        for ticket in list(edit.line):
            if ticket.user_id in speakers:
                edit.drop(ticket)
        theirs, answering = [], owns
        for message in history:
            if message.role == "user":
                answering = message.user_id in speakers
            if answering if message.role == "assistant" else message.user_id in speakers:
                theirs.append(message)
        await edit.remove_exactly(theirs)
        edit.afterwards.append(actor.forget_cached)
        return True

    if not await actor.mailbox.call(actor.keeper.change, remove):
        await delete(actor)


async def warm(actor: Actor, options: Options) -> bool:
    tools = await resolve_tools(options, actor.host)

    async def open_session() -> Child | None:
        await actor.keeper.refresh(options.max_history)
        history = actor.view.messages(options, options.messages)
        provider, model = choose(options.route, needs_of(options, history), actor.host.gates)
        if actor.keeper.jobs or actor.keeper.running:  # A turn opens the session that it needs.
            return actor.sessions.current
        return actor.sessions.open(provider, model, options, tools, history)

    try:
        child = await actor.mailbox.call(open_session)
    except NoProviderError:
        return False
    try:
        if child:
            await child.opened()
    except ProviderError:
        if child and child.held.error:
            raise
        return False
    return True


async def state(actor: Actor, options: Options) -> State:
    async def read() -> State:
        await actor.keeper.refresh(options.max_history)
        return snapshot(actor.keeper, actor.sessions, options)

    return await actor.mailbox.call(read)


async def contents(actor: Actor, options: Options, *, settled_only: bool = False) -> Contents:
    """All that is stored. With `settled_only`, less the turns that have not ended."""

    async def read() -> Contents:
        view = await actor.keeper.refresh()
        if not view.ledger.exists:
            view.bind(options)
        history, stats = await view.whole(), view.stats
        if not settled_only:
            extra = unsettled(view)
            history, stats = history + extra, counted(stats, extra)
        elif view.line and (start := view.line[0].position) is not None:
            begun = len(await actor.host.store.history(actor.id, start))
            history = history[: len(history) - begun]
        return Contents(
            history=history,
            stats=stats,
            user_id=options.user_id or view.user_id,
            metadata=view.metadata if options.metadata is None else options.metadata,
        )

    return await actor.mailbox.call(read)


async def first_question(actor: Actor) -> Message | None:
    async def read() -> Message | None:
        view = await actor.keeper.refresh()
        total = view.stats.total_messages
        gaps, count = view.ledger.head.next_position - total, 1
        while count < 2 * total:
            for message in await actor.host.store.history(actor.id, 0, gaps + count):
                if message.role == "user":
                    return message
            count *= 2
        return next((message for message in unsettled(view) if message.role == "user"), None)

    return await actor.mailbox.call(read)


async def create(actor: Actor, given: Contents) -> None:
    """Fill a conversation that does not exist yet."""

    async def fill(edit: Edit) -> None:
        if edit.ledger.exists:
            raise ArgumentError("That conversation id is in use: choose another, or delete it.")
        edit.user_id, edit.metadata = given.user_id, given.metadata
        edit.append([settled(message) for message in given.history])
        zero = evolve(given.stats, user_turns=0, assistant_turns=0, total_messages=0)
        edit.stats, edit.touched = counted(zero, given.history), True

    await actor.mailbox.call(actor.keeper.change, fill)
