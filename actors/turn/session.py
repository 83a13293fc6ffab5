"""A conversation's provider session, as a child task of its actor."""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

import trio
from attrs import evolve

from greenroom.providers.contract import Notify, Provider, ProviderInfo, Session, Setup, ToolSpec
from greenroom.providers.errors import GreenroomError, ProviderError, first_exception
from greenroom.providers.log import log
from greenroom.providers.messages import Message
from greenroom.providers.shared import Held

from ..config.options import SUBMIT, Options
from ..config.services import Services
from ..queue.committer import Committer
from ..queue.views import SessionState
from ..tools.tool import Tool


def routed(options: Options, local_only: bool) -> Options:
    """`options`, held to local providers if the conversation is."""
    if not local_only or options.route.local_only:
        return options
    return evolve(options, route=evolve(options.route, local_only=True))


async def resolve_tools(options: Options, services: Services) -> list[Tool]:
    tools: list[Tool] = []
    for entry in options.tools:
        tools += [entry] if isinstance(entry, Tool) else await entry.tools(services.shared)
    return tools


async def with_instructions(options: Options, services: Services) -> Options:
    """`options`, with what its tool sources tell the model at the end of the system prompt."""
    sources = [entry for entry in options.tools if not isinstance(entry, Tool)]
    if not sources:
        return options
    texts = [options.system, *[await source.instructions(services.shared) for source in sources]]
    return evolve(options, system="\n\n".join(dict.fromkeys(filter(None, texts))) or None)


def provider_error(provider: Provider, error: Exception) -> Exception:
    """A provider's fault as one of Greenroom's errors, without its text: that may hold a key."""
    error = first_exception(error)
    if isinstance(error, GreenroomError):
        return error
    log.error("provider failed", error, provider=provider.id)
    return ProviderError(f'"{provider.id}" failed with {type(error).__name__}: see the log.')


class _Unheld:
    """Stands for the `Held` of a session with nothing to enter or leave, as HTTP providers' are.

    A task that only slept would be a third of an idle conversation's memory.
    """

    __slots__ = ("_on_end", "_session")

    ready = True
    error = None

    def __init__(self, session: Session, on_end: Callable[[], None]) -> None:
        self._session = session
        self._on_end: Callable[[], None] | None = on_end

    @property
    def over(self) -> bool:
        return self._on_end is None

    async def get(self) -> Session:
        return self._session

    def close(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end()

    async def closed(self) -> None:
        pass


class OpenSession:
    """One session, from its opening to its end."""

    __slots__ = ("generation", "held", "last_seen", "provider", "setup", "stepping")

    held: Held[Session] | _Unheld

    def __init__(self, provider: Provider, setup: Setup, generation: int) -> None:
        self.provider = provider
        self.setup = setup
        self.generation = generation
        self.last_seen = setup.history[-1].id if setup.history else None
        """The id of the last message that the session knows of."""
        self.stepping: trio.CancelScope | None = None

    def unseen(self, messages: Sequence[Message]) -> Sequence[Message] | None:
        """What follows the last message that it knows of, or `None` if that is not among them."""
        if self.last_seen is None:
            return messages
        for place in reversed(range(len(messages))):
            if messages[place].id == self.last_seen:
                return messages[place + 1 :]
        return None

    async def opened(self) -> Session:
        try:
            return await self.held.get()
        except Exception as error:
            raise provider_error(self.provider, error) from None


class Sessions:
    """Holds at most one session, and replaces it when it no longer fits."""

    __slots__ = (
        "_closing",
        "_committer",
        "_opened",
        "_services",
        "current",
        "nursery",
        "on_change",
        "status",
        "wanted",
    )

    nursery: trio.Nursery

    def __init__(
        self, services: Services, committer: Committer, on_change: Callable[[], None]
    ) -> None:
        self._services = services
        self._committer = committer
        self.on_change = on_change
        self._closing: tuple[Held[Session] | _Unheld, ...] = ()
        self._opened = 0
        self.current: OpenSession | None = None
        self.status: Notify | None = None
        """Where progress goes: to the running turn."""
        self.wanted = False
        """See `Setup.wanted`."""

    @property
    def state(self) -> SessionState:
        if not (child := self.current) or child.held.over:
            return "none"
        return "ready" if child.held.ready else "starting"

    @property
    def provider(self) -> ProviderInfo | None:
        child = self.current
        return ProviderInfo(child.provider.id, child.setup.model) if child else None

    def open(
        self,
        provider: Provider,
        model: str | None,
        options: Options,
        tools: Sequence[Tool],
        history: Sequence[Message],
    ) -> OpenSession:
        """A session that fits, which may still be opening. `history` is what came before."""
        stored, handle = self._committer.stored, options.handle
        specs = tuple([tool.spec for tool in tools])
        schema = options.output.json_schema if options.output else None
        # Many servers hold the whole reply to a schema, which rules out tool calls.
        if schema and (tools or not provider.capabilities.structured):
            description = "Give the final answer by calling this. It ends the turn."
            specs, schema = (*specs, ToolSpec(SUBMIT, description, schema)), None
        setup = Setup(
            conversation_id=stored.conversation_id,
            model=model,
            system=options.system,
            tools=specs,
            schema=schema,
            user_id=handle.user_id or stored.record.user_id,
            metadata=stored.record.metadata if handle.metadata is None else handle.metadata,
            history=tuple(history),
            limits=self._services.limits,
            shared=self._services.shared,
            status=self._report,
            end=partial(self._end, self._opened + 1),
            wanted=self._is_wanted,
        )
        present = self.current
        if (
            present
            and not present.held.over
            and present.provider is provider
            and present.generation == self._committer.generation
            and present.setup == setup
            and present.unseen(history) is not None
        ):
            return present
        self.close()
        self._opened += 1
        child = OpenSession(provider, setup, self._committer.generation)
        # The session outlives this turn, so it must not keep the sender's context variables.
        contextvars.Context().run(self._begin, child)
        self.current = child
        self.on_change()
        return child

    def _begin(self, child: OpenSession) -> None:
        try:
            block = child.provider.open_session(child.setup)
        except Exception as error:
            raise provider_error(child.provider, error) from None
        if isinstance(block, nullcontext):
            child.held = _Unheld(block.enter_result, partial(self._ended, child))
        else:
            held: Held[Session] = Held()
            child.held = held
            self.nursery.start_soon(self._hold, child, held, block, self._closing)

    @trio.lowlevel.enable_ki_protection
    async def _hold(
        self,
        child: OpenSession,
        held: Held[Session],
        block: AbstractAsyncContextManager[Session],
        earlier: Sequence[Held[Session] | _Unheld],
    ) -> None:
        with trio.CancelScope(shield=True):  # Only `hold` tells those who wait for this one.
            for other in earlier:
                await other.closed()
        await held.hold(lambda: block, partial(self._ended, child), self.on_change)

    def _ended(self, child: OpenSession) -> None:
        self._closing = tuple(held for held in self._closing if held is not child.held)
        if child.stepping:
            child.stepping.cancel()
        if self.current is child:
            self.current = None
            self.on_change()

    def _end(self, number: int) -> None:
        if number == self._opened:
            self.close()

    def _is_wanted(self) -> bool:
        return self.wanted

    def _report(self, message: str, done: int | None = None, total: int | None = None) -> None:
        if self.status:
            self.status(message, done, total)

    def close(self) -> None:
        if child := self.current:
            self.current = None
            self._closing += (child.held,)
            child.held.close()
            self.on_change()

    async def closed(self) -> None:
        """Wait for the sessions that were told to close."""
        for held in self._closing:
            await held.closed()
