"""Server-sent events, without I/O: bytes in, events out, in time linear in the bytes.

Events stay bytes, since JSON parsers read those directly and only CR and LF may end a line.
"""

from codecs import BOM_UTF8
from itertools import repeat
from typing import Protocol, TypeAlias

Event: TypeAlias = tuple[bytes, bytes]
"""An event's name, empty if it has none, and its data."""

_LF = ord("\n")
_UNNAMED = repeat(b"")


class Framing(Protocol):
    """Cuts one stream into events. `EventReader` is the usual one."""

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes. Raises `ValueError` if the stream is broken."""


class EventReader:
    """Reads one stream. An event that the stream leaves unfinished is never returned."""

    __slots__ = ("_after_cr", "_data", "_first", "_name", "_tidy", "_unfinished")

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_cr = False
        self._first = True
        self._tidy = False
        """Whether none of those three has a bearing on the next chunk."""
        self._name = b""
        self._data: bytes | bytearray | None = None

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes."""
        if not chunk:
            return []
        events, data = [], self._data
        between_events = data is None and not (self._name or self._unfinished or self._after_cr)
        if between_events and chunk.startswith(b"data: ") and chunk.endswith(b"\n\n"):
            # Most reads are whole events of one line each, which need no loop over their lines.
            datas = chunk[6:-2].split(b"\n\ndata: ")
            if chunk.count(b"\n") == 2 * len(datas) and b"\r" not in chunk:
                self._first, self._tidy = False, True
                return list(zip(_UNNAMED, datas, strict=False))
        for line in chunk.splitlines() if self._tidy and chunk[-1] == _LF else self._lines(chunk):
            if not line:
                if data is not None:
                    events.append((self._name, data if type(data) is bytes else bytes(data)))
                self._name, data = b"", None
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                value = value.removeprefix(b" ")
                data = value if data is None else _continued(data, value)
            elif field == b"event":
                self._name = value.removeprefix(b" ")
        self._data = data
        return events

    def _lines(self, chunk: bytes) -> list[bytes]:
        """The lines that `chunk` completes, wherever it begins and ends."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if chunk and chunk[-1] not in b"\r\n" else b""
        if lines:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
            if self._first:
                self._first = False
                lines[0] = lines[0].removeprefix(BOM_UTF8)
        self._unfinished += rest
        self._tidy = not (self._after_cr or self._first or self._unfinished)
        return lines


def _continued(data: bytes | bytearray, line: bytes) -> bytearray:
    grown = data if isinstance(data, bytearray) else bytearray(data)
    grown += b"\n" + line
    return grown
