"""Chat Completions replies as bytes, with no I/O."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.providers import Usage
from greenroom.providers.data import whole
from greenroom.providers.protocols.openai_chat_decoder import ChatDecoder
from greenroom.providers.wire.decoder import ReportedError
from greenroom.providers.wire.sse import EventReader
from tests.model_server import chunk, ending, event
from tests.providers.by_hand import Notebook

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def decode(*reads):
    step = Notebook()
    decoder = ChatDecoder(step)
    for read in reads:
        decoder.feed(read)
    assert decoder.done
    decoder.end()
    return step


def cut(data, places):
    edges = sorted({0, len(data), *(min(place, len(data)) for place in places)})
    return [data[start:end] for start, end in pairwise(edges)]


def events(*reads):
    reader = EventReader()
    return [found for read in reads for found in reader.feed(read)]


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (b"data: a\n\n", [(b"", b"a")]),
        (b"data:a\r\n\r\ndata:  b\r\r", [(b"", b"a"), (b"", b" b")]),
        (b"data: a\ndata\ndata: b\n\n", [(b"", b"a\n\nb")]),
        (b": hello\n\nid: 1\nretry: 5\nodd: x\ndata: a\n\n", [(b"", b"a")]),
        (b"event: x\ndata: a\n\ndata: b\n\n", [(b"x", b"a"), (b"", b"b")]),
        (b"event: x\n\ndata: a\n\n", [(b"", b"a")]),
        (b"\xef\xbb\xbfdata: a\n\n", [(b"", b"a")]),
        (b"data: a\x0b\x0c\x1c\x85\0b\n\n", [(b"", b"a\x0b\x0c\x1c\x85\0b")]),
        (b"data: a\n\ndata: unfinished\n", [(b"", b"a")]),
    ],
)
def test_events_are_framed_as_the_standard_says(stream, expected):
    assert events(stream) == expected
    assert events(*cut(stream, range(len(stream)))) == expected


@seeded
@given(
    st.lists(st.sampled_from([b"data", b"event", b":", b" ", b"x", b"\r", b"\n", b"\ndata:"])),
    st.lists(st.integers(0, 200)),
)
def test_any_bytes_cut_anywhere_give_the_same_events(pieces, places):
    stream = b"".join(pieces)
    assert events(*cut(stream, places)) == events(stream)


@seeded
@given(
    text=st.text(st.sampled_from('a "\\\n\0\x85\u2028é語😀🜁')),
    splits=st.lists(st.integers(0, 50)),
    places=st.lists(st.integers(0, 5000)),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    every_byte=st.booleans(),
)
def test_a_reply_cut_at_any_byte_reads_as_it_does_whole(text, splits, places, newline, every_byte):
    def deltas(text):
        """Cut between UTF-16 units, as servers in JavaScript do."""
        pieces = cut(text.encode("utf-16-le"), [2 * split for split in splits])
        return [piece.decode("utf-16-le", "surrogatepass") for piece in pieces]

    def unescaped(**delta):
        data = json.dumps({"choices": [{"delta": delta}]}, ensure_ascii=False)
        return b"data: %b\n\n" % data.encode(errors="backslashreplace")

    arguments = json.dumps({"q": text}, ensure_ascii=False)
    stream = b"".join(
        [unescaped(reasoning=delta) for delta in deltas(text)]
        + [b": still here\n\n"]
        + [unescaped(content=delta) for delta in deltas(text)]
        + [fragment("f", index=0, id="a")]
        + [fragment(None, delta, index=0) for delta in deltas(arguments)]
        + ending("tool_calls")
    ).replace(b"\n", newline)
    step = decode(*cut(stream, range(len(stream)) if every_byte else places))
    assert (whole(step.thought), whole(step.said)) == (text, text)
    assert step.calls == [("a", "f", arguments)]
    assert step.spent == Usage(7, 3)


def test_deltas_of_one_read_are_joined_and_none_is_held_back():
    step = Notebook()
    decoder = ChatDecoder(step)
    decoder.feed(chunk(content="a") + chunk(content="b") + chunk(content="c")[:9])
    assert step.deltas == ["ab"]


def test_unknown_events_other_choices_and_null_content_add_nothing():
    other = event({"choices": [{"index": 1, "delta": {"content": "other"}}]})
    odd = [event("not json", "telemetry"), event({"choices": None}), chunk(content=None), other]
    assert decode(*odd, chunk(content="a"), *ending()).deltas == ["a"]


A, B = '{"n": 1}', '{"n": 2}'
TWO = [("a", "f", A), ("b", "g", B)]
CALLS = {
    "interleaved": (
        [
            fragment("f", A[:3], index=0, id="a"),
            fragment("g", B[:3], index=1, id="b"),
            fragment(None, A[3:], index=0),
            fragment(None, B[3:], index=1),
        ],
        TWO,
    ),
    "no index": (
        [fragment("f", A[:3], id="a"), fragment(None, A[3:]), fragment("g", B, id="b")],
        TWO,
    ),
    "no index, interleaved": (
        [
            fragment("f", A[:3], id="a"),
            fragment("g", B, id="b"),
            fragment(None, A[3:], id="a"),
        ],
        TWO,
    ),
    "both at index 0": (
        [fragment("f", A, index=0, id="a"), fragment("g", B, index=0, id="b")],
        TWO,
    ),
    "id and name on each delta": (
        [fragment("f", part, index=0, id="a") for part in (A[:3], A[3:], "")],
        TWO[:1],
    ),
    "a new id on each delta": (
        [fragment("f", A[:3], index=0, id="a"), fragment(None, A[3:], index=0, id="z")],
        TWO[:1],
    ),
    "a blank id on later deltas": (
        [fragment("f", A[:3], index=0, id="a"), fragment("", A[3:], index=0, id="")],
        TWO[:1],
    ),
    "one id for two": (
        [fragment("f", A, index=0, id="a"), fragment("f", B, index=1, id="a")],
        [("a", "f", A), ("a", "f", B)],
    ),
    "one id and one index for two": (
        [fragment("f", A, index=0, id="a"), fragment("f", B, index=0, id="a")],
        [("a", "f", A), ("a", "f", B)],
    ),
    "no id and no index": (
        [fragment("f", A), fragment("f"), fragment(None, B), fragment("g", A, id=" ")],
        [(None, "f", A), (None, "f", B), (None, "g", A)],
    ),
    "a name in pieces": (
        [fragment("fi", index=0, id="a"), fragment("nd", A, index=0)],
        [("a", "find", A)],
    ),
    "a placeholder before the arguments": (
        [fragment("f", "{}", index=0, id="a"), fragment(None, A, index=0)],
        TWO[:1],
    ),
    "nested objects": (
        [fragment("f", part, index=0) for part in ('{"a": [{}', ",", "{}]}")],
        [(None, "f", '{"a": [{},{}]}')],
    ),
    "empty arguments": ([fragment("f", "", index=0, id="a")], [("a", "f", "{}")]),
    "null arguments": ([fragment("f", None, index=0, id="a")], [("a", "f", "{}")]),
    "null as text": ([fragment("f", "null", index=0, id="a")], [("a", "f", "{}")]),
    "an object": ([fragment("f", {"n": 1}, index=0, id="a")], [("a", "f", '{"n":1}')]),
    "an empty fragment": ([chunk(tool_calls=[{"index": 0, "id": None, "function": {}}])], []),
}


@pytest.mark.parametrize("finish", ["tool_calls", "stop"])
@pytest.mark.parametrize("case", CALLS)
def test_calls_are_told_apart_however_a_server_labels_them(case, finish):
    stream, expected = CALLS[case]
    assert decode(*stream, *ending(finish)).calls == expected


def test_usage_in_every_chunk_counts_once_and_in_none_is_unknown():
    def usage(tokens):
        return {
            "prompt_tokens": 9,
            "completion_tokens": tokens,
            "prompt_tokens_details": {"cached_tokens": 4},
            "completion_tokens_details": {"reasoning_tokens": 1},
        }

    step = decode(chunk(content="a", usage=usage(1)), chunk("stop", usage=usage(2)))
    assert step.spent == Usage(9, 2, 4, 1)
    assert decode(chunk("stop")).spent is None


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning": "hm"},
        {"reasoning_content": "hm"},
        {"reasoning": "hm", "reasoning_content": "hm"},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]},
    ],
)
def test_reasoning_is_read_under_each_of_its_names(delta):
    step = decode(chunk(**delta), chunk(content="a"), *ending())
    assert (step.thought, step.said) == ("hm", "a")


@pytest.mark.parametrize(
    ("delta", "finish", "reason"),
    [
        ({"refusal": "No."}, "stop", "refusal"),
        ({"content": "No."}, "length", "length"),
        ({"content": "No."}, "content_filter", "content-filter"),
        ({"content": "No."}, "eos", "stop"),
    ],
)
def test_the_reason_for_the_end_is_passed_on(delta, finish, reason):
    step = decode(chunk(**delta), *ending(finish))
    assert (step.said, step.reason) == ("No.", reason)


@pytest.mark.parametrize(
    "data",
    [
        event({"error": {"message": "x"}}),
        event({"object": "error", "message": "x"}),
        event({"message": "x"}, "error"),
        event("x", "error"),
        chunk("error"),
        chunk("abort"),
    ],
)
def test_an_error_in_a_stream_is_never_taken_for_its_end(data):
    with pytest.raises(ReportedError):
        decode(chunk(content="a"), data, *ending())
