"""The step loop: build the prompt, ask a model, run the tools that it calls, and ask again."""

import json
from collections.abc import Sequence

import trio
from attrs import evolve

from greenroom.providers.contexts import context_of
from greenroom.providers.contract import Provider, ProviderInfo
from greenroom.providers.data import EMPTY
from greenroom.providers.dispatch.ask import Attempt, ask
from greenroom.providers.dispatch.routing import stands_in
from greenroom.providers.errors import (
    Blocked,
    BudgetError,
    LimitError,
    NoProviderError,
    OverloadError,
    ProviderError,
    StoreError,
    StructuredOutputError,
    ToolError,
    TurnTimeoutError,
    first_exception,
)
from greenroom.providers.log import log
from greenroom.providers.messages import Message, TextPart, ToolCallPart

from ..attachments import Attachments
from ..commands import CarryOn, Refresh
from ..config.assistant import TurnInfo
from ..config.options import SUBMIT, check_tool_names, check_unattended
from ..config.services import Services
from ..job import Job
from ..mailbox import Mailbox
from ..prompt.fit import Fitted
from ..prompt.pipeline import Memory, Pipeline
from ..prompt.prepare import Prompt
from ..prompt.render import for_model
from ..prompt.window import dialogue_count
from ..queue.arrivals import is_arrival
from ..queue.committer import Committer
from ..queue.drafts import draft
from ..runs.answer import GAP, Answer
from ..tools.tool import Tool
from .calls import Calls
from .guard_output import GuardedReply, passed
from .history import own_messages, read_window
from .paying import open_tab
from .refusals import Refusals
from .reply import Reply
from .request import Requests
from .session import OpenSession, Sessions, resolve_tools, routed, with_instructions
from .summarizer import Summarizer

_TRIES_AT_A_VALUE = 3
_STEPS_PAST_THE_BUDGET = 2
_PAUSES = 20


class Turn:
    """One attempt at a turn, in a task of its own and inside its job's cancel scope."""

    _question: Message
    _tools: Sequence[Tool]
    _calls: Calls
    _pipeline: Pipeline
    _asked: tuple[Attempt, Fitted]
    """Who was asked last, and what."""

    def __init__(
        self,
        job: Job,
        services: Services,
        committer: Committer,
        mailbox: Mailbox,
        sessions: Sessions,
        memory: Memory,
        summarizer: Summarizer,
    ) -> None:
        self._job, self._services, self._committer = job, services, committer
        self._mailbox, self._sessions = mailbox, sessions
        self._memory, self._summarizer = memory, summarizer
        stored = committer.stored
        self._queued = stored.record.queue[0]
        self._user_id = self._queued.user_id or stored.record.user_id
        self._ids = {"conversation_id": stored.conversation_id, "turn_id": job.turn_id}
        job.tab = open_tab(services, stored, self._queued, mailbox)
        self._answer = job.answer = Answer(job.log, stored.messages, job.tab)
        self._requests = Requests(
            services, committer, sessions, self._answer, self._user_id, job.progress
        )
        self._stepped: OpenSession | None = None
        """The session of this turn's last step."""
        self._corrections: tuple[Message, ...] = ()
        """Rejected answers and the reasons, which the model sees and the history does not."""
        self._rejected = self._overdrawn = self._pauses = self._calls_shown = 0
        self._submitted: ToolCallPart | None = None
        """The last step's `submit_result` call."""
        self._set_aside: str | None = None
        """A reason to keep the question from later prompts, if the turn fails."""
        if job.attempt:
            self._answer.carry_on(draft(stored.inbox.get(job.turn_id, ())))

    async def run(self) -> None:
        """Run until the job has ended, whichever way."""
        job, services = self._job, self._services
        self._sessions.status = self._answer.status
        try:
            with services.tracing.tracer.turn(self._answer), job.scope:
                await self._prepare()
                await self._calls.carry_on()
                if any(provider.capabilities.agent for provider in job.options.route.providers):
                    async with trio.open_nursery() as self._calls.nursery:
                        await self._take_steps()
                else:
                    await self._take_steps()
                job.end("complete")
            if not job.status:
                took = f"more than {self._timeout:g} s" if self._timeout else "too long"
                message = f"The turn took {took}: give it a longer `timeout`."
                job.end("timed-out", TurnTimeoutError(message))
        except Exception as error:
            cause = first_exception(error)
            job.end("failed", cause, set_aside=self._reason_to_set_aside(cause))
        else:
            if job.status == "complete" and job.options.summarize and self._stepped:
                self._summarize()
        finally:
            job.leave_slot()
            if job.attempt:
                services.probation.leave(job)
            self._sessions.status, self._sessions.wanted = None, False
            if self._stepped and job.message and for_model(job.message):
                self._stepped.last_seen = job.message.id
            vars(self).pop("_calls", None)  # A cycle would keep the turn until a full collection.

    def _reason_to_set_aside(self, failure: Exception) -> str | None:
        if self._requests.refused:
            return "refused"
        if isinstance(failure, BudgetError):
            return "budget"
        return "overloaded" if isinstance(failure, OverloadError) else self._set_aside

    async def _take_steps(self) -> None:
        provider = None
        while True:
            provider = await self._ask(provider)
            called = await self._run_tools()
            if (self._submitted or not called) and await self._conclude():
                return

    def _summarize(self) -> None:
        job = self._job
        answer = job.message and for_model(job.message)
        if answer and (due := self._pipeline.last_to_leave(answer, job.options.max_history)):
            self._summarizer.start(self._requests, job.options, *due)

    # Before the first step

    async def _prepare(self) -> None:
        job, queued, services = self._job, self._queued, self._services
        if job.attempt:
            await services.probation.enter(job, queued)
        began = trio.current_time()
        if not job.interrupted:  # A backlog of those must not time out for its own size.
            self._set_deadline(began)
        await job.take_slot(services.places)
        if job.attempt:
            await self._answer.read_files(Attachments(services.store))
        if job.interrupted:
            await self._mailbox.call(CarryOn(job.turn_id, job.attempt, self._answer.tab.next_id))
            began = job.progress.began = trio.current_time()
        self._set_deadline(began)
        if queued.replace:
            await self._scrub()
        own = await own_messages(self._committer.stored, services.store, queued)
        self._question = own[-1]
        if is_arrival(self._question):  # All timers share a lane, so that people go before them.
            self._requests.lane, job.progress.unhurried = "", job.scope
        if queued.assistant:
            await self._configure(queued.assistant, own)
            self._set_deadline(began)
        options = job.options = routed(job.options, self._committer.stored.record.local_only)
        self._tools = await resolve_tools(options, services)
        if options.tools:
            job.options = await with_instructions(options, services)
            check_tool_names([tool.name for tool in self._tools])
            check_unattended(self._tools if options.unattended else ())
        self._pipeline = await self._new_pipeline(own)
        self._calls = Calls(
            job,
            self._answer,
            self._question,
            self._tools,
            services=services,
            committer=self._committer,
            mailbox=self._mailbox,
        )

    @property
    def _timeout(self) -> float | None:
        return self._queued.timeout or self._job.options.timeout

    def _set_deadline(self, began: float) -> None:
        """Time spent waiting for a person counts. After an interruption, the time starts anew."""
        if (until := self._queued.deadline) is not None:
            deadline = trio.current_time() + (until - self._services.now()) / 1000
        else:
            deadline = began + (self._timeout or float("inf"))
        if deadline != self._job.scope.deadline:
            self._job.scope.deadline = deadline

    async def _scrub(self) -> None:
        """What an edit has replaced must leave the store's files too."""
        try:
            await self._services.store.scrub()
        except StoreError as error:
            log.warning("store failed", error=str(error), **self._ids)

    def _info(self, own: Sequence[Message]) -> TurnInfo:
        record, metadata = self._committer.stored.record, self._job.options.handle.metadata
        return TurnInfo(
            **self._ids,
            user_id=self._user_id,
            account=record.account,
            metadata=record.metadata if metadata is None or self._queued.assistant else metadata,
            context=self._question.context or EMPTY,
            text="\n".join([m.text for m in own if m.id in self._queued.questions]),
        )

    async def _configure(self, assistant: str, own: Sequence[Message]) -> None:
        job = self._job
        self._requests.refused = True
        registered = self._services.assistants[assistant]
        job.options = await registered.options_for(self._info(own), self._queued.model)
        self._requests.refused, job.keeps_local = False, job.options.route.local_only
        # Other mail may have widened the window meanwhile, and not yet have read it.
        if job.options.max_history > self._committer.tail or self._committer.stale:
            await self._mailbox.call(Refresh(job.options.max_history))

    async def _new_pipeline(self, own: Sequence[Message]) -> Pipeline:
        options, services, stored = self._job.options, self._services, self._committer.stored
        retry, status = self._queued.kind == "retry", self._answer.status
        shown = await read_window(
            stored, services.store, options, own, self._memory, retry=retry, status=status
        )
        shown = await self._committer.files.for_prompt(shown, services.limits)
        hook = options.prepare and services.portal.callback(options.prepare)
        turn = hook and self._info(own)
        return Pipeline(
            memory=self._memory,
            base=Prompt(system=options.system, messages=shown, tools=self._tools),
            questions=self._queued.questions,
            number=dialogue_count(stored.record.stats),
            format_context=options.format_context,
            briefing=options.briefing,
            hook=(lambda prompt: hook(prompt, turn)) if hook else None,
            max_tokens=options.max_prompt_tokens,
        )

    # One step

    async def _ask(self, prefer: Provider | None) -> Provider:
        """Get one whole reply into the answer. Returns who gave it."""
        options, pipeline, requests = self._job.options, self._pipeline, self._requests
        while True:
            await self._build()
            request = requests.wanting(
                pipeline.needs(structured=options.schema is not None), prefer
            )
            try:
                provider = await ask(options.route, self._services.limiters, request, self._attempt)
                if provider is not options.route.providers[0]:
                    self._answer.standby |= stands_in(provider, options.route, request.needs)
                return provider
            except NoProviderError:
                if not pipeline.leave_out_files():
                    raise
            except ProviderError as error:
                if requests.refused:
                    raise
                refusals = Refusals(requests, pipeline, self._mailbox, options, *self._asked)
                if not await refusals.repair(error, self._queued.questions):
                    self._set_aside = refusals.question_is
                    raise

    async def _build(self) -> None:
        so_far = for_model(self._answer.so_far()) if self._answer.parts() else None
        self._calls_shown = len(self._answer.calls())
        hooked = self._requests.refused = self._job.options.prepare is not None
        prompt = await self._pipeline.build([*([so_far] if so_far else ()), *self._corrections])
        self._requests.refused = False
        if hooked:
            self._calls.offer(prompt.tools)

    async def _attempt(self, attempt: Attempt) -> None:
        """Ask one provider, with a shorter prompt for as long as it finds that too long."""
        pipeline, answer, provider = self._pipeline, self._answer, attempt.provider
        to = ProviderInfo(provider.id, attempt.model)
        while True:
            if len(answer.calls()) != self._calls_shown:  # An agent's try failed after a call.
                await self._calls.settled()
                await self._build()
            fitted = pipeline.fit(to, context_of(provider, attempt.model))
            self._asked = attempt, fitted
            self._check_size(fitted, tokens := pipeline.tokens(fitted, to))
            try:
                with attempt.opening():
                    child = await self._open_session(to, provider, fitted)
                if news := pipeline.news(fitted):
                    answer.status(news)
                await self._job.take_slot(self._services.places)
                reply = await self._requests.send(attempt, child, tokens, self._new_reply)
            except ProviderError as error:
                too_long = error is attempt.failure and error.overflow
                if not (too_long and pipeline.shrink(fitted, to)):
                    raise
                log.info("prompt shortened", provider=provider.id, **self._ids)
                answer.discard()
            else:
                self._submitted = reply.submitted
                # An agent counts its own prompt too, for each of its requests.
                reported = None if provider.capabilities.agent else answer.step_usage.input_tokens
                pipeline.accepted(fitted, to, reported)
                return

    def _check_size(self, fitted: Fitted, tokens: int) -> None:
        """A limit that the application has set is firm. Of any other, the provider is the judge."""
        if tokens <= (most := self._job.options.max_prompt_tokens or tokens):
            return
        what = "What every prompt has, such as the system prompt and the tools, takes too much of"
        if self._pipeline.own_is_largest(fitted):
            what, self._set_aside = "The message is too long for", "too-long"
        raise LimitError(f"{what} the {most:,} tokens: shorten it, or raise `max_prompt_tokens`.")

    async def _open_session(
        self, to: ProviderInfo, provider: Provider, fitted: Fitted
    ) -> OpenSession:
        """A session on `provider`: the conversation's present one, if it still fits."""
        prompt, child, options = self._pipeline.prompt, self._stepped, self._job.options
        self._answer.answered_by(to)
        if self._job.status:
            await trio.lowlevel.checkpoint()
        fits = child and not child.held.over and child.provider is provider
        if fits and child and options.prepare:
            offered = [spec for spec in child.setup.tools if spec.name != SUBMIT]
            same_tools = offered == [tool.spec for tool in prompt.tools]
            fits = same_tools and child.setup.system == prompt.system
        if not (fits and child and child.setup.model == to.model):
            if prompt.system is not options.system:
                options = evolve(options, system=prompt.system)
            child = self._sessions.open(provider, to.model, options, prompt.tools, fitted.earlier)
        self._sessions.wanted = True
        await child.opened()
        return child

    def _new_reply(self, child: OpenSession) -> Reply:
        attempt, fitted = self._asked
        options, messages = self._job.options, fitted.messages
        if child is self._stepped:
            unseen = messages[-1:] if self._answer.parts() or self._corrections else ()
        else:
            unseen = tuple(child.unseen(messages) or fitted.own)
            asked = (m.id for m in reversed(messages) if m.id in self._queued.questions)
            child.last_seen, self._stepped = next(asked, None), child
        kind = GuardedReply if options.guard_output else Reply
        reply = kind(self._answer, self._calls, attempt, child.setup, messages, unseen)
        if options.guard_output and isinstance(reply, GuardedReply):
            reply.guard_with(self._services.portal.callback(options.guard_output), self._job)
        if options.schema is not None:
            reply.submit = self._submit_now
        return reply

    # After a step

    async def _run_tools(self) -> bool:
        """Run the calls that the last step asked for. False if it asked for none."""
        job, answer = self._job, self._answer
        await self._calls.settled()
        calls = answer.announce()
        if not calls:
            return False
        self._corrections = ()
        await self._calls.run(calls)
        self._overdrawn += self._calls.over_budget
        if not self._calls.end_if_steered() and self._overdrawn > _STEPS_PAST_THE_BUDGET:
            self._calls.end_overdrawn()
        if job.status:
            await trio.lowlevel.checkpoint()
        return True

    async def _conclude(self) -> bool:
        """Take the last reply as the answer. False if the model must be asked again."""
        answer, output = self._answer, self._job.options.output
        if answer.finish_reason == "pause":
            self._pauses += 1
            if self._pauses <= _PAUSES:
                return False
            answer.finish_reason = "max-steps"
        if output is None:
            return True
        call = self._submitted
        text = await self._text_of(call) if call else answer.last_reply()
        try:
            await self._accept(text, call)
        except ToolError as error:
            if answer.finish_reason != "stop" and not call:
                message = f"The model gave no value: its answer ended with {answer.finish_reason}."
                raise StructuredOutputError(message, text) from error
            self._count_rejection(error, text)
            answer.discard()
            said = [Message("assistant", text)] if text.strip() else []
            self._corrections += (*said, Message("user", f"{error}\nAnswer again."))
            return False
        return True

    async def _submit_now(self, call: ToolCallPart) -> str | None:
        """End the turn with the value that an agent submits, or say what is wrong with it."""
        job, text = self._job, ""
        try:
            try:
                await self._accept(text := await self._text_of(call), call)
            except ToolError as error:
                self._count_rejection(error, text)
                return str(error)
        except (Blocked, StructuredOutputError) as error:
            job.end("failed", error)
            return "The turn is over."
        job.end("complete")
        return None

    async def _text_of(self, call: ToolCallPart) -> str:
        """A submitted value as the JSON that a model with a native mode would have written."""
        text = "" if call.error else json.dumps(call.args, ensure_ascii=False)
        if text and (guard := self._job.options.guard_output):
            return await passed(self._services.portal.callback(guard), text)
        return text

    async def _accept(self, text: str, call: ToolCallPart | None) -> None:
        """Make the answer's object of `text`. Raises `ToolError`, with what the model is told."""
        answer, output = self._answer, self._job.options.output
        assert output is not None
        if call and call.error:
            raise ToolError(call.error)
        value = await output.accept_text(text)
        answer.set_object(value, output.to_store(value, text, self._services.limits))
        if call:
            answer.finish_reason = "stop"
            answer.write(TextPart, GAP + text if answer.last_reply().strip() else text)

    def _count_rejection(self, error: ToolError, text: str) -> None:
        self._rejected += 1
        if self._rejected >= _TRIES_AT_A_VALUE:
            raise StructuredOutputError(
                f"The model gave no value that fits in {_TRIES_AT_A_VALUE} tries: "
                "see this error's `text` and `reason`, or use a stronger model.",
                text,
                str(error),
            ) from None
