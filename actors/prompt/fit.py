"""Making a prompt fit. What is large gives way first, and old messages only after that."""

from collections.abc import Callable, Sequence

from attrs import evolve, frozen

from greenroom.providers import answer_files
from greenroom.providers.messages import BRIEFING, FilePart, Message, Part, TextPart, ToolCallPart
from greenroom.providers.untracked import untracked
from greenroom.providers.wire.encoding import result_text

from . import size
from .summary import SUMMARY
from .window import from_place, is_dialogue

_LEAST = 64
"""Tokens, below which no text is cut."""
_MARK = "\n[... {:,} characters are left out here, for lack of room ...]\n"
_NO_ROOM = TextPart("(A file is left out here, for lack of room.)\n")


@untracked
@frozen
class Fitted:
    """The messages that one provider is sent."""

    earlier: Sequence[Message]
    own: Sequence[Message]
    """The turn's questions, and its answer so far."""
    tokens: int
    shortened: tuple[str, ...] = ()
    """The ids of the messages that are not whole."""
    dropped: int = 0

    @property
    def messages(self) -> tuple[Message, ...]:
        """A reply holds them while it lasts, and the collector would walk a list."""
        return (*self.earlier, *self.own)


def fit(
    earlier: Sequence[Message],
    own: Sequence[Message],
    room: float,
    *,
    number: int = 0,
    spare: float = 0,
    measure: Callable[[Message], int] = size.of_message,
) -> Fitted:
    """These messages within `room` tokens, as far as can be: system ones and questions stay whole.

    `number` counts the conversation's dialogue messages before `own`. Should `own` be too large by
    itself, the others may still have `spare` tokens.
    """

    def total(messages: Sequence[Message]) -> int:
        return sum(map(measure, messages))

    if (tokens := total(earlier) + total(own)) <= room:
        return Fitted(earlier, own, tokens)

    def held_to(share: int, messages: Sequence[Message], *, words: bool) -> list[Message]:
        def held(message: Message) -> Message:
            if (takes := measure(message)) > room / 2 and message.role != "system":
                return shortened(message, room / share, words=words)
            if takes > room / 4 and share > 2:
                return shortened(message, room / 4, words=False)
            return message

        return list(map(held, messages))

    for share in (2, 4, 8, 16):
        before, after = held_to(share, earlier, words=True), held_to(share, own, words=False)
        if total(before) + total(after) <= room:
            break
    else:  # Old messages must go anyway, so more is kept of what is large.
        before, after = held_to(4, earlier, words=True), held_to(4, own, words=False)
        if total(after) + total([m for m in before if m.role == "system"]) > room:
            after = [shortened(message, 0, words=False) for message in own]
        left = room - total(after)
        before = _latest(before, left if left > 0 else spare, number, measure)

    whole = set(map(id, (*earlier, *own)))
    cut = tuple(message.id for message in (*before, *after) if id(message) not in whole)
    return Fitted(before, after, total(before) + total(after), cut, len(earlier) - len(before))


def _latest(
    messages: list[Message], room: float, number: int, measure: Callable[[Message], int]
) -> list[Message]:
    """The system messages, then the summary, then as many of the last ones as is wise."""
    room -= sum([measure(message) for message in messages if message.role == "system"])
    summary = [m for m in messages if m.id == SUMMARY and measure(m) <= room]
    room -= sum(map(measure, summary))
    dialogue = [at for at, m in enumerate(messages) if is_dialogue(m) and m.id != SUMMARY]
    count = 0
    while count < len(dialogue) and (room := room - measure(messages[dialogue[-1 - count]])) >= 0:
        count += 1
    if count < len(dialogue):
        # The start goes to a round number, and so stays put for many turns: caches keep hitting.
        starts = range(number - count, number - count + count // 2 + 1)
        count = number - max(starts, key=lambda start: start & -start)
    kept = dialogue[len(dialogue) - count :]
    start = next((at for at in kept if messages[at].role == "user"), len(messages))
    head = from_place(messages[:start], start)
    return [*head, *summary, *messages[start:]]


def shortened(message: Message, most: float, *, words: bool) -> Message:
    """`message` within `most` tokens, with marks where its largest parts were cut.

    Tool results and the briefing are cut, and with `words` also what was said.
    """
    if message.role == "assistant" and size.of_files(message) > most:
        message = answer_files.only(message, lambda file: False)
    sizes = [size.of_part(part) for part in message.parts]
    cuttable = {
        at
        for at, part in enumerate(message.parts)
        if type(part) is ToolCallPart
        or part.opaque is BRIEFING
        or (type(part) is TextPart and words)
        or (type(part) is FilePart and words and message.role == "user")
    }
    left = most - size.FRAME - sum([each for at, each in enumerate(sizes) if at not in cuttable])
    parts = list(message.parts)
    for done, at in enumerate(sorted(cuttable, key=sizes.__getitem__)):
        share = max(_LEAST, left / (len(cuttable) - done))
        if sizes[at] > share:
            parts[at] = _cut_part(parts[at], share)
        left -= min(sizes[at], share)
    same = all(new is old for new, old in zip(parts, message.parts, strict=True))
    return message if same else evolve(message, parts=parts)


def _cut_part(part: Part, tokens: float) -> Part:
    if isinstance(part, TextPart):
        return evolve(part, text=cut(part.text, tokens))
    if not isinstance(part, ToolCallPart):
        return _NO_ROOM
    said = part.error or result_text(part)
    short = cut(said, max(_LEAST, tokens - size.of_part(part) + size.of_text(said)))
    if short is said:
        return part
    return evolve(part, error=short) if part.error else evolve(part, result=short)


def cut(text: str, tokens: float) -> str:
    """`text` within `tokens`: its start and its end, with a mark between them."""
    if (takes := size.of_text(text)) <= tokens:
        return text
    kept = max(0, int(len(text) * (tokens - len(_MARK) / 4 - 2) / takes))
    head, tail = text[: kept - kept // 4], text[len(text) - kept // 4 :]
    return head + _MARK.format(len(text) - kept) + tail
