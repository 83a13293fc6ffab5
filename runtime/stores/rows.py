"""Changes as rows, and rows as values again."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import msgspec
from attrs import evolve

from greenroom.actors.ledger import Charge
from greenroom.actors.records import Record, Task, as_metadata
from greenroom.actors.store import Change
from greenroom.providers import serial
from greenroom.providers.attachments import by_reference, files_in
from greenroom.providers.data import JSON, freeze
from greenroom.providers.errors import ArgumentError, StoreError
from greenroom.providers.messages import Message
from greenroom.providers.prices import nanodollars

from .schema import HOUR, kind_of

T = TypeVar("T")
Rows: TypeAlias = list[tuple[Any, ...]]

# Databases take neither NUL nor surrogates in text. Each becomes two characters, the first being
# a neighbour that is escaped likewise, so that order and prefixes are kept.
_ESCAPES = {
    chr(code): lead + chr(ord("0") + n)
    for lead, codes in [
        ("\x01", range(2)),
        ("\ud7ff", range(0xD7FF, 0xE000)),
        ("\U0010fffe", range(0x10FFFE, 0x110000)),
    ]
    for n, code in enumerate(codes)
}
_UNESCAPES = {escape: character for character, escape in _ESCAPES.items()}
_ODD = re.compile("[\x00\x01\ud7ff-\udfff\U0010fffe\U0010ffff]")
_ESCAPED = re.compile("[\x01\ud7ff\U0010fffe].")
_PAID_BY, _PROVISIONAL = 5, 7
"""In a row of `charged`: how many cells say when and by whom, and where that flag is."""
LAST = "\U0010ffff"
"""Sorts after every character of a key."""


def key(name: str) -> str:
    return name if name.isprintable() else _ODD.sub(lambda odd: _ESCAPES[odd[0]], name)


def name_of(key: str) -> str:
    return _ESCAPED.sub(lambda escape: _UNESCAPES[escape[0]], key)


def digest_of(name: str | None) -> str | None:
    """For a user, an account or a task: an index neither overflows nor keeps a trace of it."""
    if name is None:
        return None
    return hashlib.sha256(key(name).encode()).hexdigest()[:32]


def document(data: JSON) -> bytes:
    try:
        return msgspec.json.encode(data)
    except UnicodeEncodeError:
        return msgspec.json.encode(freeze(data))


def encode(data: JSON) -> str:
    return document(data).decode()


def decode(text: str, shape: JSON = JSON) -> JSON:
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.ValidationError:
        raise StoreError("A stored record is damaged: restore it from a backup.") from None
    except msgspec.DecodeError:
        raise StoreError("A stored record is not JSON: restore it from a backup.") from None


def value(data: JSON, kind: type[T]) -> T:
    try:
        return serial.load(data, kind, f"A stored {kind.__name__.lower()}")
    except ArgumentError as error:
        raise StoreError(f"{error} Restore it from a backup.") from None


SetName: TypeAlias = Literal[
    "expected",
    "created",
    "updated",
    "used",
    "attached",
    "erased",
    "cleared",
    "removed",
    "dropped",
    "done",
    "revised",
    "appended",
    "queued",
    "receipted",
    "owed",
    "noted",
    "quoted",
    # Those of `sql_ledger.steps`. A write with `ceilings` changes no conversation.
    "charged",
    "named",
    "unlinked",
    "opened",
    "released",
    "ceilings",
    "reserved",
    "shared",
]
SETS: tuple[SetName, ...] = get_args(SetName)


class Write(dict[SetName, Rows]):
    """The sets of rows that `Dialect.steps` reads. A document is a row's last cell, as bytes.

    It has only the few sets that it fills, each of which the garbage collector has to walk.
    """

    __slots__ = ()

    def add(self, name: SetName, *cells: object) -> None:
        self.setdefault(name, []).append(cells)

    @property
    def size(self) -> int:
        last = [row[-1] for rows in self.values() for row in rows]
        return sum([len(cell) for cell in last if type(cell) is bytes])

    def charge(self, charges: Sequence[Charge]) -> None:
        for charge in charges:
            payer, usage = charge.payer, charge.usage
            user, account = digest_of(payer.user_id), digest_of(payer.account)
            self.add(
                "charged",
                *(charge.id, charge.at, user, account, digest_of(payer.conversation_id)),
                *(key(charge.provider), charge.model and key(charge.model)),
                *(int(charge.provisional), usage.input_tokens, usage.output_tokens),
                *(usage.cached_tokens, usage.reasoning_tokens, usage.cache_write_tokens),
                *(usage.requests, int(usage.estimated)),
                None if usage.cost is None else nanodollars(usage.cost),
                charge.turns,
            )
            if user:
                self.add("named", f"u{user}", charge.id, document(payer.user_id))
            if account:
                self.add("named", f"a{account}", charge.id, document(payer.account))

    def attach(self, message: Message) -> tuple[Message, str | None]:
        """Store a message's files apart. Returns what is left of it, and its `files` column."""
        files = files_in([message])
        if not files:
            return message, None
        digests = list(dict.fromkeys([file.reference.digest for file in files]))
        for digest in digests:
            self.add("used", digest)
        for digest, url in {file.reference.digest: file.url for file in files if file.url}.items():
            self.add("attached", digest, document(url))
        return by_reference(message), encode(digests)


def write_for(change: Change) -> Write:
    name, record = key(change.conversation_id), change.record
    write = Write()
    write.add("expected", name, change.expected or "")
    write.charge(change.charges)
    if record is None:
        if change.expected is not None:
            write.add("erased", name)
            write.add("cleared", name)
        return write
    write.add("created" if change.expected is None else "updated", name, *_record(record))
    if change.clear:
        write.add("cleared", name)
    for message_id in change.remove:
        write.add("removed", name, key(message_id))
    for turn_id in change.inbox_drop:
        write.add("dropped", name, key(turn_id))
    for task_key in change.task_drop:
        write.add("done", name, digest_of(task_key))
    for message in {message.id: message for message in change.update}.values():
        data = serial.dump(by_reference(message))
        write.add("revised", name, key(message.id), kind_of(message), document(data))
    for position, message in enumerate(change.append, record.next_position - len(change.append)):
        kept, files = write.attach(message)
        data = serial.dump(kept)
        place = name, kind_of(message), position, key(message.id)
        write.add("appended", *place, digest_of(message.user_id), files, document(data))
    for entry in change.inbox_add:
        kept, files = write.attach(entry.message)
        data = serial.dump(evolve(entry, message=kept) if files else entry)
        speaker = digest_of(entry.message.user_id)
        write.add("queued", name, key(entry.turn_id), speaker, files, document(data))
    for turn_id, receipt in {receipt.turn_id: receipt for receipt in change.receipts}.items():
        write.add("receipted", name, key(turn_id), document(serial.dump(receipt)))
    for task in {task.key: task for task in change.task_put}.values():
        write.add("owed", name, *_task(task))
    for turn in change.notable:
        data = serial.dump(turn)
        if errors := data.pop("errors", None):
            write.add("quoted", name, turn.id, document(errors))
        whose = digest_of(turn.user_id), digest_of(turn.account)
        write.add("noted", name, turn.id, *whose, turn.concern, turn.milliseconds, document(data))
    return write


def _record(record: Record) -> tuple[object, ...]:
    data = serial.dump(record)
    data.pop("metadata", None)
    text = document(data)
    if record.metadata:  # Last, where it does not shift when the rest changes in length.
        text = b'%b,"metadata":%b}' % (text[:-1], as_metadata(record.metadata).encoded())
    return (
        record.version,
        digest_of(record.user_id),
        digest_of(record.account),
        record.used_at // HOUR,
        record.used_at,
        int(bool(record.queue)),
        int(record.waiting),
        text,
    )


def _task(task: Task) -> tuple[object, ...]:
    return (
        digest_of(task.key),
        key(task.kind),
        key(task.assistant),
        task.due_at,
        task.node,
        digest_of(task.user_id),
        document(serial.dump(task)),
    )


def _once_each(charged: Rows) -> Rows:
    """One row for each id, as the ledger would make of them: a statement may not meet one twice."""
    found: dict[str, tuple[Any, ...]] = {}
    for row in charged:
        first = found.setdefault(row[0], row)
        if first[_PROVISIONAL] > row[_PROVISIONAL]:
            found[row[0]] = first[:_PAID_BY] + row[_PAID_BY:]
    return sorted(found.values())


def arguments(
    writes: Sequence[Write], cell_for: Callable[[bytes], JSON], names: Sequence[SetName] = SETS
) -> list[str]:
    """The routine's arguments for a batch, with `cell_for` each document in its place."""
    sets: defaultdict[SetName, Rows] = defaultdict(list)
    for write in writes:
        for name, rows in write.items():
            sets[name] += rows
    # Keys are sorted, so that writers lock in one order.
    sets["created"].sort()
    if used := sets["used"]:
        sets["used"] = sorted(Counter(digest for (digest,) in used).items())
        sets["attached"] = list(dict(sets["attached"]).items())
    if len(sets["charged"]) > 1:
        sets["charged"] = _once_each(sets["charged"])
    for rows in sets.values():
        if rows and type(rows[0][-1]) is bytes:
            rows[:] = [(*row[:-1], cell_for(row[-1])) for row in rows]
    return [encode(sets[name]) if name in sets else "[]" for name in names]
