"""One request to a model. Every one comes this way: a step, a summary or a trial."""

from collections.abc import Callable

import trio
from attrs import Factory, define

from greenroom.providers.contract import Provider, Session
from greenroom.providers.dispatch.admission import Progress
from greenroom.providers.dispatch.ask import Attempt, Request
from greenroom.providers.dispatch.routing import Needs
from greenroom.providers.errors import ProviderError

from ..config.services import Services, StepInfo
from ..portal import call_hook
from ..queue.committer import Committer
from ..runs.answer import Answer
from ..runs.callers import waiting_tabs
from .reply import Reply
from .session import OpenSession, Sessions, provider_error


@define(eq=False, repr=False)
class Requests:
    """Makes the requests whose replies go into one answer."""

    services: Services
    committer: Committer
    sessions: Sessions
    answer: Answer
    user_id: str | None
    """For whom they are made."""
    progress: Progress = Factory(Progress)
    lane: str | None = None
    """Their place in a provider's queue, if not that of the user or else the conversation."""
    give_way: Callable[[], None] | None = None
    """See `Request.give_way`."""
    refused: bool = False
    """Set while a hook of the application's runs, so it stays set if the hook raises."""

    @property
    def ids(self) -> dict[str, str]:
        log = self.answer.log
        return {"conversation_id": log.conversation_id, "turn_id": log.turn_id}

    def wanting(self, needs: Needs, prefer: Provider | None = None) -> Request:
        """What to ask a route for."""
        answer = self.answer
        own_lane = self.user_id or answer.log.conversation_id
        return Request(
            needs=needs,
            user=own_lane if self.lane is None else self.lane,
            ids=self.ids,
            prefer=prefer,
            status=answer.status,
            discard=answer.discard,
            progress=self.progress,
            give_way=self.give_way,
        )

    async def send(
        self,
        attempt: Attempt,
        child: OpenSession,
        tokens: int,
        new_reply: Callable[[OpenSession], Reply],
    ) -> Reply:
        """Send a prompt of about so many `tokens` in that session, once the provider has room."""
        answer = self.answer
        await self._before_step()
        try:
            await answer.tab.reserve(attempt.provider, attempt.model, tokens, waiting_tabs)
            with await attempt.admitted(tokens):
                session = await child.opened()
                await trio.lowlevel.checkpoint_if_cancelled()
                reply = new_reply(child)
                answer.begin_step(tokens)
                try:
                    with self.services.tracing.tracer.step(answer, child.provider, reply):
                        await self._receive(child, session, reply)
                finally:
                    attempt.usage = answer.step_usage
        finally:
            answer.tab.release()
        return reply

    async def _before_step(self) -> None:
        answer, hook = self.answer, self.services.before_step
        if hook is None or answer.provider is None:
            return
        record = self.committer.stored.record
        step = StepInfo(
            **self.ids,
            user_id=self.user_id,
            account=record.account,
            provider=answer.provider,
            usage=answer.spent,
            conversation_usage=record.stats.usage + answer.spent,
        )
        self.refused = True
        await call_hook(hook, step)
        self.refused = False

    async def _receive(self, child: OpenSession, session: Session, reply: Reply) -> None:
        """A provider's fault, of whatever type, closes its session and is a `ProviderError`."""
        answer, sessions = self.answer, self.sessions
        whole = sessions.wanted = False
        try:
            with trio.CancelScope() as child.stepping:
                if not child.held.over:
                    await reply.receive(session)
                    whole = True
            if not whole and not child.held.error and reply.called:
                # It made room while a tool waited for a person, which is nobody's failure.
                answer.discard()
                answer.finish_reason = "pause"
            elif not whole:
                ended = ProviderError(f'"{child.provider.id}" ended its session.', passing=True)
                raise child.held.error or ended
        except Exception as error:
            answer.end_step(whole, failed=True)
            if sessions.current is child:
                sessions.close()
            raise provider_error(child.provider, error) from None
        finally:
            reply.open, child.stepping = False, None
            answer.end_step(whole)
