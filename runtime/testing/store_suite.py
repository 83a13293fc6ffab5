"""The tests that every store must pass."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio
from attrs import evolve

from greenroom.actors.records import Ask, Head, Receipt, Stats, Terms, Ticket
from greenroom.actors.store import Change, Connection, Loaded, Query, Signal, Store
from greenroom.providers.messages import (
    DataPart,
    FilePart,
    Message,
    Opaque,
    ReasoningPart,
    Role,
    TextPart,
    ToolCallPart,
    Usage,
    new_id,
)

_ODD_NAMES = sorted(
    [
        *("a", "A", "a ", "ab", "1", "01", "a\0", "a\0b", "a\1", "a\0010", "a\2"),
        *("a%", "a_", "a\\", "'; DROP TABLE messages; --", '"]', "null"),
        *("é", "e\u0301", "\u2028", "\ud7ff", "\ud800", "\uffff", "😀"),
        *("a\U0010ffff", "a\U0010ffff\U0010ffffz"),
    ]
)


class StoreSuite:
    """Subclass it under pytest-trio, with a fixture called `store` that gives an empty store."""

    async def test_an_unknown_conversation_has_nothing(self, store: Store) -> None:
        async with _open(store) as db:
            await db.scrub()
            assert await db.load("c", 10) is None
            assert await db.version("c") is None
            assert await db.receipt("c", "t") is None
            assert not await db.history("c")
            assert not await db.search(Query())

    async def test_another_connection_reads_exactly_what_was_written(self, store: Store) -> None:
        text = "NUL \0, \u2028, \\u0000, 😀, \"quotes\" and 'more' %s $1 "
        data = {text: [1, 1.0, 1e-7, 2**70, None, True, {"b": text, "a": {}}]}
        parts = (
            ReasoningPart(text, opaque=Opaque("p", data)),
            TextPart(text, step=1),
            FilePart("image/png", "data:image/png;base64,AAAA", text),
            DataPart("table", data),
            ToolCallPart("c1", "f", data, "done", data),
        )
        message = Message(
            "assistant", parts, context=data, user_id=text, name=text, key=text, metadata=data
        )
        ask = Ask(call_id="c1", name="f", args=data, approval=True, expires_at=2**42, value=data)
        ticket = Ticket(turn_id=text, node=None, terms=Terms(providers=("p",)), asks=(ask,))
        stats = Stats(session_id=text, started_at=2**42, usage=Usage(1, 2, requests=1))
        head = _head(stats=stats, user_id=text, metadata=data, next_position=1, line=(ticket,))
        async with _open(store) as writer, _open(store) as reader:
            change = Change(conversation_id="c", expected=None, head=head, append=[message])
            assert await writer.commit(change)
            loaded = await _load(reader, "c")
            assert (loaded.head, list(loaded.messages)) == (head, [message])
            assert [part.step for part in loaded.messages[0].parts] == [0, 1, 0, 0, 0]
            assert repr(loaded.head.metadata) == repr(data)
            assert await reader.version("c") == head.version

    async def test_a_change_to_a_head_that_moved_on_does_nothing(self, store: Store) -> None:
        async with _open(store) as db:
            first = await _write(db, "c", append=_said("one"))
            second = await _write(db, "c", append=_said("two"))
            late = evolve(second, clear=True, inbox_add=[_waiting("t", "x")], head=_head())
            for change in (first, second, late, evolve(first, head=None), evolve(late, head=None)):
                assert not await db.commit(change)
            assert not await db.commit(evolve(late, conversation_id="unknown"))
            loaded = await _load(db, "c")
            assert (loaded.head, _texts(loaded.messages)) == (second.head, ["one", "two"])
            assert not loaded.inbox
            assert await db.version("unknown") is None

    async def test_racing_writers_lose_no_write_and_make_none_twice(self, store: Store) -> None:
        async def add(db: Connection, name: str, who: str) -> None:
            for n in range(5):
                while not await db.commit(await _change(db, name, append=_said(f"{who}{n}"))):
                    pass

        names = [f"c{n}" for n in range(20)]
        async with _open(store) as a, _open(store) as b, _open(store) as c:
            async with trio.open_nursery() as nursery:
                for name in names:
                    for db, who in ((a, "a"), (b, "b"), (c, "c")):
                        nursery.start_soon(add, db, name, who)
            for name in names:
                by_writer = sorted(_texts(await a.history(name)), key=lambda text: text[0])
                assert by_writer == [f"{who}{n}" for who in "abc" for n in range(5)]

    async def test_a_load_has_the_tail_and_every_system_message(self, store: Store) -> None:
        async with _open(store) as db:
            await _write(db, "c", append=[*_said("s0", role="system"), *_said("1", "2")])
            await _write(db, "c", append=[*_said("3"), *_said("s4", role="system"), *_said("5")])
            for tail, texts in {0: "s0 s4", 2: "s0 3 s4 5", 2**63: "s0 1 2 3 s4 5"}.items():
                assert _texts((await _load(db, "c", tail)).messages) == texts.split()

    async def test_removed_messages_leave_gaps_in_the_positions(self, store: Store) -> None:
        async with _open(store) as db:
            messages = [*_said("0"), *_said("1", role="system"), *_said("2", "3")]
            for name in ("c", "fork"):
                await _write(db, name, append=messages)
            await _write(db, "c", remove={messages[1].id, messages[2].id}, append=[messages[2]])
            assert _texts(await db.history("c")) == ["0", "3", "2"]
            assert _texts(await db.history("c", 1, 4)) == ["3"]
            assert _texts(await db.history("c", 4)) == ["2"]
            assert _texts(await db.history("fork", 1, 3)) == ["1", "2"]

    async def test_the_inbox_keeps_its_order_and_drops_whole_turns(self, store: Store) -> None:
        async with _open(store) as db:
            same = _waiting("z", "first")
            for name in ("c", "other"):
                await _write(db, name, inbox_add=[same, _waiting("a", "old"), same])
            await _write(db, "c", inbox_drop={"a"}, inbox_add=[_waiting("a", "new")])
            assert _texts((await _load(db, "c")).inbox) == ["first", "first", "new"]
            await _write(db, "c", inbox_drop={"z"})
            assert _texts((await _load(db, "c")).inbox) == ["new"]
            assert len((await _load(db, "other")).inbox) == 3

    async def test_receipts_outlive_clearing_but_not_erasing(self, store: Store) -> None:
        async with _open(store) as db:
            old = Receipt(turn_id="t", digest="d")
            new = evolve(old, status="complete", position=0)
            await _write(
                db, "c", append=_said("old"), inbox_add=[_waiting("t", "x")], receipts=[old]
            )
            await _write(db, "c", clear=True, append=_said("new"), receipts=[old, new])
            loaded = await _load(db, "c")
            assert (_texts(loaded.messages), list(loaded.inbox)) == (["new"], [])
            assert await db.receipt("c", "t") == new

            await _write(db, "c", inbox_add=[_waiting("t", "x")])
            assert await db.commit(evolve(await _change(db, "c"), head=None))
            await db.scrub()
            assert await db.version("c") is None
            await _write(db, "c")
            loaded = await _load(db, "c")
            assert not (loaded.messages or loaded.inbox or await db.receipt("c", "t"))

    async def test_a_shared_file_lasts_as_long_as_any_message_has_it(self, store: Store) -> None:
        file = FilePart("image/png", "data:image/png;base64," + "A" * 300_000)
        message = Message("user", [file, file], metadata={"turn_id": "t"})
        async with _open(store) as db:
            await _write(db, "c", inbox_add=[message])
            await _write(db, "c", inbox_drop={"t"}, append=[message])
            await _write(db, "fork", append=[message], inbox_add=[message])
            await _write(db, "c", clear=True)
            await _write(db, "fork", remove={message.id})
            assert list((await _load(db, "fork")).inbox) == [message]

    async def test_a_search_applies_all_its_conditions(self, store: Store) -> None:
        async with _open(store) as db:
            line = (Ticket(turn_id="t", node=None),)
            by_bo = evolve(_waiting("t", "hi"), user_id="bo")
            await _write(db, "x:1", {"user_id": "al", "used_at": 10}, append=[by_bo, by_bo])
            await _write(db, "x:2", {"user_id": "bo", "used_at": 20, "line": line})
            await _write(db, "y:1", {"used_at": 30, "line": line}, inbox_add=[by_bo])
            for query, names in {
                Query(): "x:1 x:2 y:1",
                Query(user_id="bo"): "x:2",
                Query(speaker="bo"): "x:1 y:1",
                Query(speaker="al"): "",
                Query(prefix="x:"): "x:1 x:2",
                Query(prefix=""): "x:1 x:2 y:1",
                Query(unfinished=True): "x:2 y:1",
                Query(unfinished=False): "x:1",
                Query(used_before=20): "x:1",
                Query(after="x:1", limit=1): "x:2",
                Query(prefix="x", unfinished=True, used_before=99, user_id="bo"): "x:2",
            }.items():
                assert [name for name, _ in await db.search(query)] == names.split(), query

    async def test_odd_names_stay_apart_and_sort_by_code_point(self, store: Store) -> None:
        async with _open(store) as db:
            for n, name in enumerate(_ODD_NAMES):
                await _write(db, name, append=_said(str(n)))
            for n, name in enumerate(_ODD_NAMES):
                assert _texts(await db.history(name)) == [str(n)]
                for query, expected in {
                    Query(after=name, limit=3): _ODD_NAMES[n + 1 : n + 4],
                    Query(prefix=name): [other for other in _ODD_NAMES if other.startswith(name)],
                }.items():
                    assert [found for found, _ in await db.search(query)] == expected, query

    async def test_the_longest_names_fit(self, store: Store) -> None:
        name = "".join(chr(0x10000 + n**3 % 0xFFFFD) for n in range(512))
        async with _open(store) as db:
            await _write(db, name, {"user_id": name}, append=[Message("user", "", user_id=name)])
            assert len(await db.search(Query(user_id=name, speaker=name))) == 1

    async def test_a_node_is_alive_until_it_closes(self, store: Store) -> None:
        async with _open(store) as db:
            async with _open(store) as other:
                nodes = {db.node, other.node}
                assert set(await db.alive([*nodes, new_id(), "../\0"])) == nodes
                assert len(nodes) == 2
            assert set(await db.alive(nodes)) == {db.node}

    async def test_signals_of_any_size_arrive_in_order(self, store: Store) -> None:
        send, receive = trio.open_memory_channel[Signal](1000)
        async with _open(store) as sender, store.connect(send.send_nowait) as listener:
            sender.signal(new_id(), {"to": "nobody"})
            for size in (0, 10, 100_000):
                signals = [{"n": n // 2, "text": "😀\0" * size} for n in range(6)]
                for signal in signals:
                    sender.signal(listener.node, signal)
                    await trio.lowlevel.checkpoint()
                with trio.fail_after(30):
                    assert [await receive.receive() for _ in signals] == signals

    async def test_a_cancelled_block_can_still_write(self, store: Store) -> None:
        async with _open(store) as witness:
            with trio.CancelScope() as scope:
                async with _open(store) as db:
                    scope.cancel()
                    with trio.CancelScope(shield=True):
                        await trio.sleep(0.01)
                        await _write(db, "c", append=_said("last words"))
            assert _texts(await witness.history("c")) == ["last words"]
            assert not await witness.alive([db.node])


def _open(store: Store) -> AbstractAsyncContextManager[Connection]:
    return store.connect(lambda signal: None)


def _head(**fields: Any) -> Head:
    blank = Head(version=new_id(), stats=Stats(session_id="s", started_at=0), used_at=0)
    return evolve(blank, **fields)


async def _change(
    db: Connection, name: str, head: dict[str, Any] | None = None, **fields: Any
) -> Change:
    """A change to the conversation as it stands."""
    loaded = await db.load(name, 0)
    start = loaded.head.next_position if loaded and not fields.get("clear") else 0
    new = _head(next_position=start + len(fields.get("append", ())), **head or {})
    expected = loaded.head.version if loaded else None
    return Change(conversation_id=name, expected=expected, head=new, **fields)


async def _write(
    db: Connection, name: str, head: dict[str, Any] | None = None, **fields: Any
) -> Change:
    change = await _change(db, name, head, **fields)
    assert await db.commit(change)
    return change


async def _load(db: Connection, name: str, tail: int = 100) -> Loaded:
    loaded = await db.load(name, tail)
    assert loaded is not None
    return loaded


def _said(*texts: str, role: Role = "user") -> list[Message]:
    return [Message(role, text) for text in texts]


def _waiting(turn_id: str, text: str) -> Message:
    return Message("user", text, metadata={"turn_id": turn_id})


def _texts(messages: Sequence[Message]) -> list[str]:
    return [message.text for message in messages]
