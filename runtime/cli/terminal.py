"""Writing for people and for pipes. Answers go to stdout, and all else to stderr."""

import re
import sys

import msgspec
from rich.console import Console
from rich.text import Text

from greenroom.providers.data import JSON

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)

# Without its first character no escape sequence is one, wherever a stream happens to cut it.
_CONTROLS: dict[int, str | None] = dict.fromkeys([*range(0x20), *range(0x7F, 0xA0)])
_CONTROLS |= {0x09: "\t", 0x0A: "\n", 0x1B: "\N{SYMBOL FOR ESCAPE}"}
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


def harmless(text: str) -> str:
    """`text` with nothing in it that a terminal would obey."""
    return text.translate(_CONTROLS)


def one_line(text: object) -> str:
    return " ".join(harmless(str(text)).split())


def note(message: str) -> None:
    err.print(Text(one_line(message), "dim"), soft_wrap=True)


def complain(error: object) -> None:
    if isinstance(error, OSError) and error.filename:
        error = f"{error.filename}: {error.strerror}."
    err.print(Text.assemble(("error: ", "bold red"), one_line(error)), soft_wrap=True)


def json_text(value: JSON, indent: int = 0) -> str:
    """`value` exactly, with all control characters escaped."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    return _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def write_json(value: JSON, indent: int = 0) -> None:
    sys.stdout.buffer.write(json_text(value, indent).encode() + b"\n")  # UTF-8 in any locale.
    sys.stdout.buffer.flush()
