"""A handle on a conversation: its address, and the options that its turns are sent with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from typing import Any, Generic

import trio
from attrs import evolve
from typing_extensions import TypeVar

from greenroom.actors import commands
from greenroom.actors.actor import Actor
from greenroom.actors.attachments import Attachments, FileGone
from greenroom.actors.config.assistant import known
from greenroom.actors.config.options import Options, WhenBusy, checked_policy
from greenroom.actors.config.requirements import requirements_of
from greenroom.actors.config.times import checked_delay, checked_moment, checked_when
from greenroom.actors.inputs.checks import (
    Input,
    checked_count,
    checked_data,
    checked_history,
    checked_message,
    checked_name,
    checked_seconds,
    checked_text,
    optional_name,
)
from greenroom.actors.inputs.files import readable_history
from greenroom.actors.job import Job
from greenroom.actors.mailbox import Mail
from greenroom.actors.portal import Flag
from greenroom.actors.queue.approvals import Unvetted
from greenroom.actors.queue.edit import keyed_turn_id
from greenroom.actors.queue.effects import Done
from greenroom.actors.queue.revisions import Stale
from greenroom.actors.queue.timers import Schedule
from greenroom.actors.queue.views import State
from greenroom.actors.records import QueuedTurn, Requirements, Stats, Verdict
from greenroom.actors.runs.events import Event
from greenroom.actors.runs.log import EventLog
from greenroom.actors.runs.run import Run
from greenroom.actors.runs.subscribers import Unsubscribe
from greenroom.actors.search.find import Hit, search
from greenroom.actors.tools.results import as_json
from greenroom.actors.turn.session import resolve_tools, with_instructions
from greenroom.providers.attachments import files_in
from greenroom.providers.data import JSON, FrozenDict
from greenroom.providers.errors import ArgumentError, NoProviderError, ProviderError
from greenroom.providers.messages import FilePart, Message, Role, new_id, now

from . import approvals, exports
from .entering import entered
from .leases import Leases
from .snapshots import Snapshots
from .supervisor import Supervisor

T = TypeVar("T", default=Any)

_TRIES = 3
_FOREVER = 1e9
"""Seconds. JSON has no infinity."""


class Conversation(Generic[T]):
    """A handle on one conversation, from `Runtime.conversation`.

    It holds only the conversation's id, and the options that its turns are sent with. Any number of
    handles, in any process on the store, can have the same id.

    Once an async call has begun, it takes effect even if its caller is cancelled. Any of them
    raises `StoreError` if the store fails, and `AbortError` once the runtime has closed.
    """

    __slots__ = ("_lease", "_leases", "_options", "_requirements", "_supervisor", "id")

    def __init__(
        self, supervisor: Supervisor, leases: Leases, id: str | None, options: Options
    ) -> None:
        self.id = new_id() if id is None else checked_name(id, "id")
        """The conversation's address, which never changes."""
        self._supervisor = supervisor
        self._options = options
        self._requirements: Requirements | None = None
        self._leases = leases
        self._lease = leases.begin(self.id) if id is None else leases.join(self.id)

    def __repr__(self) -> str:
        return f"Conversation(id={self.id!r})"

    def _having_seen(self, revision: str | None) -> "Conversation[T]":
        """A handle whose sends, answers and erasures raise `Stale` at any other revision."""
        options = evolve(self._options, handle=evolve(self._options.handle, seen=revision))
        return Conversation(self._supervisor, self._leases, self.id, options)

    # Turns

    def send(
        self,
        input: Input,
        *,
        context: Mapping[str, JSON] | None = None,
        files: Iterable[Any] = (),
        user_id: str | None = None,
        name: str | None = None,
        timeout: float | None = None,
        signal: Flag | None = None,
        key: str | None = None,
        when_busy: WhenBusy | None = None,
        replace: str | Message | None = None,
    ) -> Run[T]:
        """Put a message in the queue, at once, and return its turn's `Run`.

        - `input`: text, or a user's message as a `Message` or a dict. It must have text or a file.
        - `context`: JSON data that the model sees ahead of the text, and that tools can read. It is
          stored, so put secrets in `deps`.
        - `files`: attachments. Each is a `pathlib.Path`, a file opened in binary mode, or a `File`.
        - `user_id`, `name`: who speaks, in a group. Both are stored, and the model sees
          `From: NAME` above the text.
        - `timeout`, `when_busy`: in place of the conversation's options, for this turn.
        - `signal`: an event that aborts this turn when it is set. It is a `trio.Event`, or
          asyncio's or threading's under those interfaces.
        - `key`: makes it safe to send again. A second `send` with the same key gets the first one's
          turn.
        - `replace`: a user message to edit, or its id. It and all that followed it are erased.

        A message whose id the conversation already has gets a new one. Wrong arguments raise
        `ArgumentError` or `LimitError` here. Every other error comes through the run.
        """
        message = self._message(input, "user", key, files, context, user_id, name)
        flag = self._supervisor.services.portal.flag
        if signal is not None and not isinstance(signal, flag):
            raise ArgumentError(f"`signal` must be a {flag.__module__.split('.')[0]}.Event.")
        return self._send(
            message,
            checked_policy(when_busy) or self._options.when_busy,
            timeout=checked_seconds(timeout, "timeout"),
            replace=optional_name(
                replace.id if isinstance(replace, Message) else replace, "replace"
            ),
            own_id=isinstance(input, Message),
            signal=signal,
        )

    def notify(
        self,
        text: str,
        *,
        key: str | None = None,
        context: Mapping[str, JSON] | None = None,
        user_id: str | None = None,
    ) -> Run[T]:
        """Start a turn from something that happened, such as a payment or a finished job.

        Its message has the role `event`, and the model is told that no person wrote it. It always
        waits its turn, whatever `when_busy` says. `user_id` is whom it acts for. See `send`.
        """
        checked_text(text, "An event")
        return self._send(self._message(text, "event", key, (), context, user_id, None), "queue")

    def regenerate(self) -> Run[T]:
        """Answer the last user message again. The old answer stays if no new one comes.

        If the old one ran tools, it is set aside and not erased, and the model may call them again.
        """
        return self._send(None, self._options.when_busy)

    def retry(self) -> Run[T]:
        """Carry on a last turn that failed or timed out, without running its tools again.

        It goes on from its last whole step. The run has that turn's id, and the usage of this try.
        It fails with `ArgumentError` if there is no such turn, if another has been sent since, or
        if this handle could not `resume` it.
        """
        return self._carry_on(commands.Retry(self._offer()))

    def resume(self) -> Run[T]:
        """Carry on the interrupted turns, oldest first, and return the last one's run.

        The others are its `earlier`. It fails with `ArgumentError` if there are none, or if this
        handle lacks the routing, tools or middleware that they were sent with. It stops short of a
        turn whose sender had other `deps` or another system prompt. An assistant needs no `resume`.
        """
        return self._carry_on(commands.Resume(self._offer()))

    @entered
    async def attach(self, turn_id: str | None = None, after: int | None = None) -> Run[T] | None:
        """That turn's run, or else the running or latest one's. `None` if there is no such turn.

        With `after`, it has only the events whose `seq` is higher. If the turn has to be told again
        from its start, they begin with a `discard`.
        """
        if not isinstance(after, int | None):
            raise ArgumentError("`after` must be an event's `seq`.")
        log = await self._call(commands.Attach(optional_name(turn_id, "turn_id"), self._options))
        return Run(self._holding(log), after=-1 if after is None else after) if log else None

    def _message(
        self,
        given: Input,
        role: Role,
        key: str | None,
        files: Iterable[Any],
        context: Mapping[str, JSON] | None,
        user_id: str | None,
        name: str | None,
    ) -> Message:
        key = optional_name(given.key if isinstance(given, Message) and key is None else key, "key")
        return checked_message(
            given,
            self._supervisor.services.limits,
            role=role,
            turn_id=new_id() if key is None else keyed_turn_id(self.id, key),
            files=files,
            context=context,
            user_id=user_id,
            name=name,
            key=key,
        )

    def _send(
        self,
        message: Message | None,
        when_busy: WhenBusy | None,
        *,
        timeout: float | None = None,
        replace: str | None = None,
        own_id: bool = False,
        signal: Flag | None = None,
    ) -> Run[T]:
        options = self._options
        timeout = timeout or options.timeout
        turn = QueuedTurn(
            turn_id=message.metadata["turn_id"] if message else new_id(),
            kind="message" if message else "regenerate",
            requirements=self._required(),
            timeout=timeout and min(timeout, _FOREVER),
            model=options.route.model,
            keyed=bool(message and message.key),
            replace=replace,
        )
        actor = self._supervisor.actor(self.id)
        job = actor.new_job(turn.turn_id, options)
        job.log.signal, job.log.account = signal, options.handle.account
        job.log.user_id = (message and message.user_id) or options.handle.user_id
        command = commands.Send(
            turn=turn, message=message, handle=options.handle, when_busy=when_busy, own_id=own_id
        )
        return self._post(actor, command, job)

    def _carry_on(self, command: commands.Resume | commands.Retry) -> Run[T]:
        actor = self._supervisor.actor(self.id)
        job = actor.new_job(new_id(), self._options)
        job.log.public = False  # It has no turn yet, for listeners to hear of.
        return self._post(actor, command, job)

    def _post(self, actor: Actor, command: commands.Command, job: Job) -> Run[T]:
        run: Run[T] = Run(self._holding(job.log))
        actor.post(Mail(command, job))
        return run

    def _holding(self, log: EventLog) -> EventLog:
        """An unnamed conversation stays until its runs have ended, whoever has a handle."""
        if self._lease and not log.done:
            log.on_end += (self._lease.hold,)
        return log

    def _required(self) -> Requirements:
        if self._requirements is None:
            node = self._supervisor.services.store.node
            self._requirements = requirements_of(self._options, self.id, node)
        return self._requirements

    def _offer(self, by: str | None = None) -> commands.Offer:
        handle = self._options.handle
        return commands.Offer(
            handle=handle, requirements=self._required(), speaker=by or handle.user_id
        )

    async def _call(self, command: commands.Command) -> Any:
        return await self._supervisor.call(self.id, command)

    # People in the loop

    @entered
    async def approve(
        self, call_id: str, *, by: str | None = None, args: Mapping[str, JSON] | None = None
    ) -> Run[T]:
        """Let a waiting call run, and return the turn in which the model hears its result.

        If the tool's `Approval` has a `by`, that must accept this `by`. Otherwise, given `by`, that
        must be the turn's sender. `args` must fit the tool, and take the place of all the model's.
        Cancelling it while those are checked leaves the call waiting.

        A second or late answer raises `ArgumentError` and changes nothing. So does one from a
        handle that could not `resume` the turn, if that has lost its runtime and has no assistant.
        """
        edited = checked_data(args, "`args`", self._supervisor.services.limits)
        return await self._answer(call_id, "approved", edited, by)

    @entered
    async def submit_tool_result(
        self, call_id: str, result: object, *, by: str | None = None
    ) -> Run[T]:
        """Give a call of a `Tool` that has no `execute` its result. See `approve` for the rest."""
        value = as_json(result, "The result", self._supervisor.services.limits)
        return await self._answer(call_id, "result", value, by)

    @entered
    async def reject_tool_call(
        self, call_id: str, reason: str | None = None, *, by: str | None = None
    ) -> Run[T]:
        """Refuse a waiting call. The model is told `reason`. See `approve` for the rest."""
        told = approvals.rejection(reason, self._supervisor.services.limits)
        return await self._answer(call_id, "rejected", told, by)

    async def _answer(
        self,
        call_id: str,
        verdict: Verdict,
        value: JSON,
        by: str | None,
        *,
        stands_in: bool = False,
        judge: Options | None = None,
    ) -> Run[T]:
        """If `by` `stands_in`, they need not be the sender. `judge` has the tool that is to check
        the answer, if this handle and the assistant lack it."""
        by = optional_name(by, "by")
        command = commands.Answer(
            call_id=call_id,
            verdict=verdict,
            value=value,
            by=by,
            offer=self._offer(by),
            stands_in=stands_in,
        )
        while True:
            actor = self._supervisor.actor(self.id)
            job = actor.new_job("", self._options)  # Its options, should the turn need them.
            job.log.public = False
            try:
                return Run(self._holding(await actor.call(command, job)))
            except Unvetted as unvetted:
                asked = unvetted.asked
            edited = value if verdict == "approved" else None
            options = judge or self._options
            await approvals.vet(self._supervisor.services, options, asked, by, edited)
            command = evolve(command, vetted=asked.turn.turn_id)

    # Acting later

    @entered
    async def schedule(
        self,
        text: str,
        *,
        key: str,
        after: float | timedelta | None = None,
        at: datetime | None = None,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        unless_reply: bool = False,
        user_id: str | None = None,
        context: Mapping[str, JSON] | None = None,
    ) -> None:
        """Set a timer. At its time, `text` arrives as a `notify`: once, whichever processes die.

        Give one of `after`, `at` and `cron`.

        - `key`: its name in this conversation. Setting the same key again replaces it.
        - `after`: seconds from now, or a `timedelta`.
        - `at`: a `datetime` that has a time zone, or else is read in `tz`. One in the past fires
          now.
        - `cron`: minute, hour, day, month and weekday, as the library cronsim reads them.
        - `tz`: an IANA name such as `"Europe/Paris"`. Without it, `cron` is in UTC.
        - `unless_reply`: drop the timer if a user sends or adds a message first.
        - `user_id`, `context`: whom its turn acts for, by default the conversation's owner, and
          that turn's context.

        A timer that was missed fires once. Raises `ArgumentError` for a wrong time, or if the
        conversation has no assistant, and `LimitError` past `Limits.timers`.
        """
        checked_text(text, "An event")
        message = self._message(text, "event", None, (), context, user_id, None)
        command = commands.SetTimer(
            handle=self._options.handle,
            key=checked_name(key, "key"),
            text=message.text,
            when=checked_when(self._supervisor.services.now(), after, at, cron, tz),
            user_id=message.user_id,
            context=message.context,
            unless_reply=bool(unless_reply),
        )
        await self._call(command)
        self._supervisor.on_timer()

    @entered
    async def unschedule(self, key: str) -> bool:
        """Drop a timer. `False` if there is none with that key."""
        return Done() in await self._call(commands.DropTimer(checked_name(key, "key")))

    @entered
    async def schedules(self) -> list[Schedule]:
        """The timers that have yet to fire, the next one first."""
        return list((await self._call(commands.GetState(self._options))).schedules)

    @entered
    async def cancel(self, call_id: str) -> bool:
        """End one of `state.background`, on any runtime. `False` if it had ended already.

        A turn tells the model of it, as of any other outcome.
        """
        return Done() in await self._call(commands.CancelCall(checked_name(call_id, "call_id")))

    # Passing it on

    @entered
    async def hand_to(self, assistant: str) -> None:
        """Put another assistant in charge. A turn under way goes on with it from its next step.

        The old one need not exist any more. Raises `ArgumentError` if the new one does not.
        """
        known(self._supervisor.services.assistants, assistant)
        await self._call(commands.HandTo(self._options.handle, assistant))

    @entered
    async def take_over(
        self, *, by: str, until: datetime | timedelta | float | None = None
    ) -> None:
        """Stop the assistant, on any runtime, so that the person `by` can `reply` in its place.

        It lasts until `hand_back`, or until `until`: a `datetime`, a `timedelta` or seconds.
        Calling it again replaces both arguments.

        Messages that are queued or sent meanwhile are stored, and their runs finish at once with
        the `finish_reason` `taken-over`. Timers and results from the background wait.
        """
        now, ends = self._supervisor.services.now(), None
        if isinstance(until, datetime):
            ends = checked_moment(now, until, "until")
        elif until is not None:
            ends = checked_delay(now, until, "until")
        if ends is not None and ends <= now:
            raise ArgumentError("`until` has passed already: give a later time, or None.")
        command = commands.TakeOver(
            handle=self._options.handle, by=checked_name(by, "by"), until=ends
        )
        await self._supervisor.take_over(self.id, command)

    @entered
    async def reply(self, text: str, *, by: str, key: str | None = None) -> None:
        """Store a person's answer, with `by` in its metadata. It is delivered like any turn's.

        Raises `ArgumentError` unless the conversation is taken over. See `add_user_message` for
        `key`.
        """
        message = self._message(text, "assistant", key, (), None, None, None)
        said = FrozenDict(message.metadata, by=checked_name(by, "by"), status="complete")
        message = evolve(message, id=said["turn_id"], metadata=said)
        await self._call(commands.Reply(message, self._options.handle.seen))

    @entered
    async def hand_back(self) -> bool:
        """Let the assistant answer the next message, knowing all that was said meanwhile.

        `False` if the conversation was not taken over.
        """
        return Done() in await self._call(commands.HandBack(self._options.handle.seen))

    # Stopping and starting

    @entered
    async def stop(self) -> None:
        """Abort the running turn and the queued ones, on any runtime. It never waits behind them.

        The messages of the queued ones stay in the transcript, set aside. It waits up to 5 s for
        the store.
        """
        await self._supervisor.stop(self.id, commands.Stop())

    @entered
    async def close(self) -> None:
        """Stop, and end the provider session. The history stays, and a later `send` works."""
        await self._supervisor.stop(self.id, commands.Close())

    @entered
    async def warm(self) -> bool:
        """Open the provider session ahead of need. `False` if no provider is ready.

        Raises `ProviderError` if the session fails to open.
        """
        services, options = self._supervisor.services, self._options
        with self._supervisor.pinned(self.id) as actor:
            if services.assistants:
                name = (await actor.call(commands.GetState(options))).assistant
                options = services.options_of(name or options.handle.assistant, options)
            tools = await resolve_tools(options, services)
            options = await with_instructions(options, services)
            try:
                session = await actor.call(commands.Warm(options, tools))
            except NoProviderError:
                return False
            try:
                if session:
                    await session.opened()
            except ProviderError:
                if session.held.error:
                    raise
                return False
        return True

    # The history

    @entered
    async def reset(self, messages: Iterable[Input] = ()) -> None:
        """Stop, erase the history, and begin again from `messages` with a new `session_id`.

        The counts in `Stats` start from zero. The owner, account and metadata stay. So does the
        assistant, unless this handle names one.
        """
        limits = self._supervisor.services.limits
        with trio.CancelScope(shield=True):
            history = await readable_history(checked_history(messages, limits), limits)
        await self._reset(history, False)

    @entered
    async def clear_history(self) -> None:
        """As `reset()`, keeping the `session_id`."""
        await self._reset((), True)

    async def _reset(self, messages: tuple[Message, ...], keep_session_id: bool) -> None:
        command = commands.Reset(
            handle=self._options.handle, messages=messages, keep_session_id=keep_session_id
        )
        await self._erase(command)

    async def _erase(self, command: commands.Reset | commands.Delete) -> None:
        # Erasing cancels the turns before it writes, which is too early for the machine to refuse.
        if (seen := self._options.handle.seen) is not None:
            state: State = await self._call(commands.GetState(self._options))
            if state.revision != seen:
                raise Stale
        await self._supervisor.erase(self.id, command)

    @entered
    async def delete(self) -> None:
        """Stop, and erase the conversation for good."""
        await self._erase(commands.Delete(self._options.handle.seen))

    @entered
    async def add_user_message(
        self,
        text: Input,
        *,
        user_id: str | None = None,
        name: str | None = None,
        key: str | None = None,
        files: Iterable[Any] = (),
    ) -> None:
        """Store a message that asks for no answer. It returns once that is durable.

        It never waits for a turn, nor disturbs one: the message shows at once, and takes its place
        in the history after the turns that were sent before it. A second one with the same `key`
        does nothing, or raises `ArgumentError` if its text or files differ.
        """
        await self._add(text, self._message(text, "user", key, files, None, user_id, name))

    @entered
    async def add_assistant_message(self, text: str, *, key: str | None = None) -> None:
        """As `add_user_message`, for words that the model is to take for its own."""
        await self._add(text, self._message(text, "assistant", key, (), None, None, None))

    @entered
    async def add_system_message(self, text: str, *, key: str | None = None) -> None:
        """As `add_user_message`, for an instruction that stays in every later prompt."""
        await self._add(text, self._message(text, "system", key, (), None, None, None))

    async def _add(self, given: Input, message: Message) -> None:
        command = commands.Add(
            turn_id=message.metadata["turn_id"],
            message=message,
            handle=self._options.handle,
            own_id=isinstance(given, Message),
        )
        await self._call(command)

    @entered
    async def transcript(
        self, *, before: str | None = None, limit: int | None = None, files: bool = True
    ) -> list[Message]:
        """Every stored message, past the window too, and those that are set aside.

        For a page, give `limit`: it is the last so many, of those `before` the message with that
        id. Raises `ArgumentError` if there is no such message. With `files=False` no file is read,
        and a `FilePart` has a `digest` in place of its `url`.
        """
        if limit is not None:
            checked_count(limit, "limit")
        if before is None and limit is None:
            export = commands.Export(self._options.handle)
            return (await self._read(export, lambda contents: contents.history, files))[1]
        command = commands.ReadPage(self._options.handle, optional_name(before, "before"), limit)
        return (await self._read(command, list, files))[1]

    @entered
    async def find_message(self, id: str, *, files: bool = True) -> Message | None:
        """The message with that id, without reading the others. For `files`, see `transcript`."""
        command = commands.FindMessage(checked_name(id, "id"))
        _, found = await self._read(command, lambda m: [m] if m else [], files)
        return found[0] if found else None

    @entered
    async def read_file(self, message_id: str, digest: str) -> FilePart | None:
        """One file of that message, whole. `None` if the message has none with that `digest`."""
        found = await self._call(commands.FindMessage(checked_name(message_id, "message_id")))
        store = self._supervisor.services.store
        for file in files_in([found] if found else []):
            if file.digest == digest and (url := await store.file(digest)):
                return evolve(file, url=url, digest="")
        return None

    @entered
    async def search(self, query: str, limit: int = 10, *, files: bool = True) -> list[Hit]:
        """The stored messages that best match `query`, best first, past the window too.

        Any query is taken as plain words. System messages and those set aside are never found.
        Cancelling it stops the search. For `files`, see `transcript`.
        """
        self._supervisor.check_open()
        return await search(self._supervisor.services.store, self.id, query, limit, files=files)

    @entered
    async def first_user_message(self, *, files: bool = True) -> Message | None:
        """The first user message, or `None`: a title for a list of conversations.

        It reads only the start of the history. For `files`, see `transcript`.
        """
        _, found = await self._read(commands.FindTitle(), lambda m: [m] if m else [], files)
        return found[0] if found else None

    @entered
    async def to_json(self) -> dict[str, JSON]:
        """The whole conversation as JSON data, for `Runtime.from_json`."""
        command = commands.Export(self._options.handle)
        contents, history = await self._read(command, lambda contents: contents.history, True)
        return exports.to_json(evolve(contents, history=history))

    async def _read(
        self,
        command: commands.Command,
        messages_of: Callable[[Any], Sequence[Message]],
        files: bool,
    ) -> tuple[Any, list[Message]]:
        """The command's result, and its messages. Files are read here, to keep the mailbox free."""
        attachments = Attachments(self._supervisor.services.store)
        for _ in range(_TRIES):
            messages = messages_of(result := await self._call(command))
            with suppress(FileGone):  # It was erased meanwhile, so look again.
                return result, await attachments.whole(messages) if files else list(messages)
        raise FileGone

    @entered
    async def fork(self, id: str | None = None) -> "Conversation[T]":
        """A new conversation with the turns that have ended, and these options.

        Raises `ArgumentError` if `id` is in use.
        """
        handle = self._options.handle
        options = evolve(self._options, handle=evolve(handle, session_id=None))
        fork: Conversation[T] = Conversation(self._supervisor, self._leases, id, options)
        with trio.CancelScope(shield=True):
            while not await self._copy_to(fork):
                await fork._call(commands.Delete())
        return fork

    async def _copy_to(self, fork: "Conversation[T]") -> bool:
        """False if a file was erased here before the copy's reference could keep it."""
        export = commands.Export(self._options.handle, settled_only=True)
        saved = await self._call(export)
        last = saved.stats.last_message_at
        stats = Stats(session_id=new_id(), started_at=now(), last_message_at=last)
        await fork._call(commands.Create(evolve(saved, stats=stats)))
        copied = {file.digest for file in files_in(saved.history)}
        return not copied or copied <= {
            file.digest for file in files_in((await self._call(export)).history)
        }

    # Watching

    @entered
    async def state(self, *, files: bool = True) -> State:
        """A snapshot of the conversation, as it is stored now. For `files`, see `transcript`."""
        command = commands.GetState(self._options)
        found, messages = await self._read(command, lambda state: state.messages, files)
        state: State = evolve(found, messages=tuple(messages))
        return state

    def on(self, listener: Callable[[Event], object]) -> Unsubscribe:
        """Call `listener` with every event of this conversation's turns in this runtime.

        Returns a function to stop that.
        """
        return self._supervisor.services.subscribers.on(self.id, listener)

    def subscribe(self, listener: Callable[[State], object], *, files: bool = True) -> Unsubscribe:
        """Call `listener` with each new snapshot. Returns a function to stop that.

        A listener that is still busy skips to the latest. For `files`, see `transcript`.
        """
        services = self._supervisor.services
        snapshots = Snapshots(listener, self._options, services, files)
        return services.subscribers.states.add(self.id, snapshots.offer, snapshots.listener)
