"""Made-up inputs of any size."""

import io
import os
import random

import greenroom
from benchmarks.obedient_server import answer, order


def trickle(deltas):
    return order(deltas=deltas, pace=0.00002)


def history(turns):
    return [{"role": role, "content": answer(40)} for role in ["user", "assistant"] * turns]


def prose(words, seed=0):
    """Made-up sentences in three scripts, in which a few words are common and most are rare."""
    chance, said = random.Random(seed), []
    for _ in range(words):
        rank = int(chance.paretovariate(0.3)) % 50_000
        stem = ("mug", "größe", "заказ", "注文")[rank % 7 % 4]
        said.append(f"{stem}{rank}{chance.choice(['', '', '', '', '', ',', '.', '?'])}")
    return " ".join(said)


def chatter(messages):
    return [
        {"role": ("user", "assistant")[n % 2], "content": prose(5 + n * 7 % 60, n)}
        for n in range(messages)
    ]


def image(size):
    return b"\x89PNG\r\n\x1a\n" + os.urandom(size - 8)


def records(count):
    return {f"item{n}": {"name": "mug", "price": n, "tags": ["a", "b"]} for n in range(count)}


def word_document(paragraphs):
    import docx  # Here, so that the collector does not walk these libraries in every case.

    document = docx.Document()
    for number in range(paragraphs):
        document.add_paragraph(prose(40, number))
    return _saved(document)


def workbook(rows):
    import openpyxl

    book = openpyxl.Workbook()
    for number in range(rows):
        book.active.append([number, prose(3, number), number / 7, f"M-{number:06}"])
    return _saved(book)


def slides(count):
    import pptx

    deck = pptx.Presentation()
    for number in range(count):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = prose(4, number), prose(40, number)
    return _saved(deck)


def _saved(document):
    document.save(file := io.BytesIO())
    return greenroom.File(file.getvalue())


async def look_up(query: str) -> str:
    """Find what is known about a query."""
    return answer(40)
