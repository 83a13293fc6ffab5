"""Requests beside a turn's steps. Each has a session of its own, and no reader hears of it."""

from collections.abc import Sequence

import trio
from attrs import evolve

from greenroom.providers.contract import ProviderInfo, Setup
from greenroom.providers.data import JSON
from greenroom.providers.dispatch.ask import Attempt, ask
from greenroom.providers.errors import ProviderError, first_exception
from greenroom.providers.messages import Message, TextPart

from ..config.options import Options
from ..prompt import blame, size
from ..prompt.pipeline import needs_of
from ..prompt.prepare import Prompt
from ..runs.answer import Answer, Prose
from ..runs.log import EventLog
from .reply import Reply
from .request import Requests
from .session import OpenSession, Sessions

_LONGEST_PAUSE = 15.0


class SideRequest:
    """Asks on behalf of the same turn and sender as `like`. `answer.spent` is the cost so far."""

    def __init__(self, like: Requests) -> None:
        services, source = like.services, like.answer.log
        log = EventLog(source.conversation_id, source.turn_id, services.subscribers, public=False)
        log.user_id, log.account = source.user_id, source.account
        tab = services.meter.loose_tab(like.answer.tab.payer)
        self.answer = Answer(log, (), tab)
        sessions = Sessions(services, like.committer, lambda: None)
        self.requests = Requests(services, like.committer, sessions, self.answer, like.user_id)

    async def text(self, options: Options, prompt: Prompt) -> str:
        """The model's whole reply. Raises as a step does.

        It takes no slot that a turn waits for: it gives that up, and asks again later.
        """
        pause = 0.5
        while True:
            with trio.CancelScope() as scope:
                self.requests.give_way = scope.cancel
                await self._ask(options, prompt, None)
                return self.answer.last_reply()
            await trio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    async def refuses(self, options: Options, prompt: Prompt) -> bool:
        """Whether the provider turns `prompt` down. The request is dropped at the first word."""
        try:
            with trio.CancelScope() as heard:
                await self._ask(options, prompt, heard)
        except ProviderError as error:
            if heard.cancel_called:
                return False
            if blame.turned_down(error, with_files=any(map(blame.has_files, prompt.messages))):
                return True
            raise
        return False

    async def _ask(self, options: Options, prompt: Prompt, heard: trio.CancelScope | None) -> None:
        requests, answer, messages = self.requests, self.answer, prompt.messages
        options = evolve(options, system=prompt.system)
        tokens = size.of_setup(prompt.system, [tool.spec for tool in prompt.tools])
        tokens += sum(map(size.of_message, messages))

        async def take_step(attempt: Attempt) -> None:
            with attempt.opening():
                answer.answered_by(ProviderInfo(attempt.provider.id, attempt.model))
                child = requests.sessions.open(
                    attempt.provider, attempt.model, options, prompt.tools, ()
                )
                requests.sessions.wanted = True
                await child.opened()

            def new_reply(child: OpenSession) -> Reply:
                if heard is None:
                    return Reply(answer, None, attempt, child.setup, messages, messages)
                return _Trial(heard, answer, attempt, child.setup, messages)

            await requests.send(attempt, child, tokens, new_reply)

        needs = needs_of(messages, tools=bool(prompt.tools), structured=False)
        try:
            async with trio.open_nursery() as requests.sessions.nursery:
                try:
                    await ask(
                        options.route,
                        requests.services.limiters,
                        requests.wanting(needs),
                        take_step,
                    )
                finally:
                    requests.sessions.close()
        except ExceptionGroup as errors:
            raise first_exception(errors) from None


class _Trial(Reply):
    """Keeps nothing of the reply, and ends the request once it has begun."""

    __slots__ = ("_heard",)

    def __init__(
        self,
        heard: trio.CancelScope,
        answer: Answer,
        attempt: Attempt,
        setup: Setup,
        messages: Sequence[Message],
    ) -> None:
        super().__init__(answer, None, attempt, setup, messages, messages)
        self._heard = heard

    @property
    def may_call(self) -> bool:
        return True

    def text(self, delta: str, kind: Prose = TextPart) -> None:
        if delta:
            self._answer.count_text(len(delta))  # So that the request is billed, by estimate.
            self._heard.cancel()

    def call(
        self, name: str, args: JSON, *, call_id: str | None = None, opaque: JSON = None
    ) -> None:
        self.text(name)
