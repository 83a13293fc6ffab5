"""A model's Markdown, as Rich draws it."""

import re

from markdown_it import MarkdownIt
from rich.markdown import Markdown

from .terminal import harmless

# Rich would drop what looks like HTML, such as the end of `List<String>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_FENCE = re.compile(r"^ *```.*\n", re.MULTILINE)


def markdown(text: str) -> Markdown:
    rendered = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    rendered.parsed = _PARSER.parse(harmless(text))
    for token in rendered.parsed:
        for child in token.children or ():
            if child.type == "softbreak":  # A model's line ends are meant, as in a poem.
                child.type = "hardbreak"
    return rendered


def end_of(text: str, width: int, height: int) -> str:
    """About as much of the end of `text` as fills that space, with the code fence that it is in."""
    size = width * height
    start = 0
    if len(text) > size:
        start = text.rfind("\n", max(0, len(text) - 2 * size), -size) + 1 or len(text) - size
    above, *lines = text[start:].rsplit("\n", height)
    if len(lines) == height:
        start += len(above) + 1
    fences = _FENCE.findall(text, 0, start)
    return "".join(fences[-1:] * (len(fences) % 2)) + text[start:]
