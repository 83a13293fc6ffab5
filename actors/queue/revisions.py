"""What a person had seen of a conversation when they chose to change it. No I/O.

A record's `version` is new with every write, most of which nobody can see. Its `revision` is new
only with what could change their mind: a message, a turn, a question for them, or an erasure. It
stays the same while an answer is written, and when it ends.
"""

from collections.abc import Iterable, Sequence

from greenroom.providers.errors import BusyError

from ..records import Entry, QueuedTurn, Record


class Stale(BusyError):
    """The conversation has another revision than the one that a command was meant for."""

    def __init__(self) -> None:
        super().__init__("This chat has changed since you saw it: look again, then decide.")


def check(record: Record, seen: str | None) -> None:
    if seen is not None and seen != record.revision:
        raise Stale


def is_news(before: Record, queue: Sequence[QueuedTurn], entries: Iterable[Entry]) -> bool:
    """Whether a write brings a turn, a question for a person or an added message."""
    asked = {turn.turn_id: turn.pending for turn in before.queue}
    for turn in queue:
        if (old := asked.get(turn.turn_id)) is None:
            return True
        if turn.pending is old:
            continue
        known = {call.call_id: call for call in old}
        if any(not call.verdict and call != known.get(call.call_id) for call in turn.pending):
            return True
    return any(entry.kind == "added" for entry in entries)
