"""One turn's way through the stages, and what a conversation remembers of its earlier prompts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from attrs import Factory, define

from greenroom.providers import answer_files
from greenroom.providers.attachments import files_in
from greenroom.providers.contract import ProviderInfo
from greenroom.providers.dispatch.routing import Needs
from greenroom.providers.messages import BRIEFING, Message

from . import blame, size
from .fit import Fitted, fit
from .prepare import Prompt, prepared
from .render import FormatContext, Renderer, with_briefing
from .summary import as_message, is_time, last_to_leave

MOST_TOKENS = 100_000
"""Of a prompt, unless `max_prompt_tokens` says otherwise."""
_GROWTH = 1.05
"""A limit that was found by overflowing is too low, so each turn tries a little more."""


@define
class _Model:
    """What requests have shown of one model."""

    scale: float = 1.0
    """The tokens that it reports, for each that `size` guesses."""
    most: float = math.inf
    """The size of a prompt that it took after it had refused a larger one."""


class Memory:
    """It lasts while the conversation is in memory. Losing it costs only time."""

    __slots__ = ("models", "refused", "renderer", "summary", "told")

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.renderer = Renderer()
        self.models: tuple[tuple[ProviderInfo, _Model], ...] = ()
        self.refused: tuple[str, ...] = ()
        """Ids of messages to send without their files. One that is here twice is not sent."""
        self.told: object = None
        """What the last `status` event said was missing."""
        self.summary: tuple[str, Message] | None = None

    def summary_as_message(self, text: str) -> Message:
        """The same object from turn to turn, so that the prompt is seen to begin alike."""
        if self.summary is None or self.summary[0] != text:
            self.summary = text, as_message(text)
        return self.summary[1]


@define(eq=False, repr=False, kw_only=True)
class Pipeline:
    """Call `build` before each step, and then `fit` for each provider that is asked."""

    _memory: Memory
    _base: Prompt
    """The options' system prompt and tools. Its messages are the window, not yet rendered."""
    _questions: Sequence[str]
    """Their ids, in order."""
    _number: int
    """How many dialogue messages the conversation has."""
    _format_context: FormatContext
    _briefing: str | None
    _hook: Callable[[Prompt], Any] | None
    _max_tokens: float | None

    prompt: Prompt = Factory(lambda self: self._base, takes_self=True)
    """As last built."""
    _own_from: int = 0
    _fixed: int = 0
    """The tokens of the system prompt and the tools."""
    _whole: int | None = None
    """Those of the messages, if they are as rendered, and so need no measuring."""
    _room: float = MOST_TOKENS
    """The tokens that the last provider had for messages."""
    _pressed: dict[ProviderInfo, float] = Factory(dict)
    """For each provider that overflowed in this turn, the size to try next."""
    _unread: frozenset[str] = frozenset()
    _suspected: tuple[str, ...] = ()
    """Answers that go without their files, to see whether the prompt is then taken."""
    _withheld: frozenset[int] = frozenset()

    async def build(self, so_far: Sequence[Message]) -> Prompt:
        """Render the window and the answer so far, and call `prepare`."""
        messages = self._memory.renderer.render(self._base.messages, self._format_context)
        if self._briefing:
            messages = with_briefing(messages, self._briefing)
        if self._withheld:
            so_far = [blame.without_results(message, {*self._withheld}) for message in so_far]
        messages += so_far
        if changed := self._unread or self._suspected or self._memory.refused:
            messages = self._without_the_refused(messages)
        prompt = Prompt(system=self._base.system, messages=messages, tools=self._base.tools)
        if self._hook:
            prompt = await prepared(prompt, self._hook, self._format_context)
        self.prompt, self._own_from = prompt, self._first_own(prompt.messages)
        self._fixed = size.of_setup(prompt.system, [tool.spec for tool in prompt.tools])
        plain = not (self._hook or self._briefing or changed)
        self._whole = (
            self._memory.renderer.total + sum(map(size.of_message, so_far)) if plain else None
        )
        return prompt

    def _without_the_refused(self, messages: list[Message]) -> list[Message]:
        refused = self._memory.refused
        unread = {*self._unread, *self._suspected, *refused}
        return [
            blame.without_files(m) if m.id in unread else m
            for m in messages
            if refused.count(m.id) < 2
        ]

    def _first_own(self, messages: Sequence[Message]) -> int:
        if len(self._questions) == 1 and messages and messages[-1].id == self._questions[0]:
            return len(messages) - 1
        ids = [message.id for message in messages]
        for question in self._questions:
            if question in ids:
                return ids.index(question)
        return max((at for at, m in enumerate(messages) if m.role == "user"), default=0)

    def needs(self, *, structured: bool) -> Needs:
        return needs_of(self.prompt.messages, tools=bool(self.prompt.tools), structured=structured)

    # Size

    def fit(self, to: ProviderInfo, context: int | None) -> Fitted:
        """The prompt, for a model that takes `context` tokens with its reply, if that is known."""
        model = self._known(to) or _Model()
        most = self._max_tokens or MOST_TOKENS
        if context:
            most = min(most, context - min(context / 4, 32_000))
        most = min(most / model.scale, self._pressed.get(to, model.most))
        room = self._room = most - self._fixed
        # A limit that is only a guess must not cost a long question its history.
        spare = 0 if self._max_tokens or to in self._pressed else room / 4
        messages, own_from = self.prompt.messages, self._own_from
        if self._whole is not None and self._whole <= room:
            return Fitted(messages[:own_from], messages[own_from:], self._whole)
        asked = sum([message.id in self._questions for message in messages[own_from:]])
        return fit(
            messages[:own_from],
            messages[own_from:],
            room,
            number=self._number - asked,
            spare=spare,
            measure=self._memory.renderer.measure(),
        )

    def tokens(self, fitted: Fitted, to: ProviderInfo) -> int:
        """The estimate for a whole request."""
        model = self._known(to)
        return round((self._fixed + fitted.tokens) * (model.scale if model else 1))

    def own_is_largest(self, fitted: Fitted) -> bool:
        """Whether the questions take more room than the settings and system messages do."""
        own = [p for m in fitted.own if m.id in self._questions for p in m.parts]
        asked = sum([size.of_part(part) for part in own if part.opaque is not BRIEFING])
        return 2 * asked > self._fixed + fitted.tokens

    def shrink(self, fitted: Fitted, to: ProviderInfo) -> bool:
        """Aim lower for a provider that found `fitted` too long. False if nothing can go."""
        least = fit(fitted.earlier, fitted.own, 0).tokens
        if (rest := fitted.tokens - least) <= 0 or self._pressed.get(to) == self._fixed + least:
            return False
        # The more of it is the question, the less likely that a small cut will do.
        keep = rest * 2 // 3 if rest > least else rest // 3 if rest > least / 4 else 0
        self._pressed[to] = self._fixed + least + keep
        return True

    def accepted(self, fitted: Fitted, by: ProviderInfo, reported: int | None) -> None:
        """Learn from a step that went well, and from the input tokens that were `reported`."""
        self._memory.refused += self._suspected
        self._suspected = ()
        model, guess = self._known(by), self._fixed + fitted.tokens
        # In a small prompt the vendor's own framing would count for too much.
        telling = reported and guess > 500 and not files_in(fitted.messages)
        if not model:
            if not telling and by not in self._pressed:
                return
            self._memory.models = (*self._memory.models[-3:], (by, model := _Model()))
        if telling and reported:
            model.scale = min(max(reported / guess, 0.5), 3)
        model.most = self._pressed.pop(by, model.most * _GROWTH)

    def _known(self, info: ProviderInfo) -> _Model | None:
        for known, model in self._memory.models:
            if known == info:
                return model
        return None

    def news(self, fitted: Fitted) -> str | None:
        """What the model does not get to see, unless that has been said already."""
        told, self._memory.told = self._memory.told, None
        if not (fitted.dropped or fitted.shortened):
            return None
        kept = (m.id for m in fitted.earlier if m.role == "assistant")
        self._memory.told = bool(fitted.dropped) and next(kept, ""), fitted.shortened
        if self._memory.told == told:
            return None
        counts = {"only part of": len(fitted.shortened), "nothing of the oldest": fitted.dropped}
        lost = [f"{how} {n} message{'s' * (n > 1)}" for how, n in counts.items() if n]
        return f"The prompt is too long: the model sees {' and '.join(lost)}"

    def last_to_leave(self, answer: Message, most: int) -> tuple[Message, float] | None:
        """After the turn: where a new summary should end, and the tokens that a prompt has."""
        renderer, count = self._memory.renderer, len(self._base.messages) + 1
        if not is_time(count, most, renderer.total + size.of_message(answer), self._room):
            return None
        window = renderer.render(self._base.messages, self._format_context)
        own_from = self._first_own(window)
        own = [*window[own_from:], answer]
        last = last_to_leave(window[:own_from], own, most, self._room, renderer.measure())
        return (last, self._room) if last else None

    # Refusals

    def leave_out_files(self) -> bool:
        """Do without the files of earlier messages that got no answer. False if there are none."""
        unanswered = blame.unanswered_files(self.prompt.messages[: self._own_from])
        before, self._unread = self._unread, self._unread | unanswered
        return self._unread != before

    def suspect_answers_files(self) -> bool:
        """Do without the files of tools and models. False if there are none."""
        known = {*self._suspected, *self._memory.refused}
        answers = answer_files.with_files(self.prompt.messages)
        self._suspected += (new := tuple(m.id for m in answers if m.id not in known))
        return bool(new)

    def withhold_results(self, step: int) -> bool:
        """Do without the tool results of that step. False if that has been tried."""
        before, self._withheld = self._withheld, self._withheld | {step}
        return self._withheld != before

    def has(self, message_id: str) -> bool:
        """Whether it is in the window, and so none that `prepare` made up."""
        return any(message.id == message_id for message in self._base.messages)

    def leave_out(self, message: Message, *, for_now: bool) -> None:
        """Do without it. If `for_now`, in later turns too, and first without its files alone."""
        if for_now:
            self._memory.refused += (message.id,) * (1 if blame.has_files(message) else 2)
        if not for_now or self._memory.refused.count(message.id) > 1:
            rest = [other for other in self._base.messages if other.id != message.id]
            self._base = self._base.replace(messages=rest)


def needs_of(messages: Sequence[Message], *, tools: bool, structured: bool) -> Needs:
    if not files_in(messages):
        return Needs(tools=tools, structured=structured)
    kinds = [file.media_type for file in files_in([m for m in messages if m.role != "assistant"])]
    return Needs(
        tools=tools,
        structured=structured,
        images=any(kind.startswith("image/") for kind in kinds),
        pdf="application/pdf" in kinds,
    )
