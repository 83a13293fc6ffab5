"""Large inputs and documents"""

import io

import greenroom
from benchmarks.obedient_server import answer, order

from .calls import answered, done, ten_turns
from .case import case
from .samples import image, records, slides, word_document, workbook


@case("An image of {:,} bytes", 20_000_000)
async def image_bytes(ai, size):
    file = io.BytesIO(image(size))
    yield
    await answered(ai.conversation().send(order(), files=[file]))


@case("10 turns after an image of {:,} bytes", 20_000_000)
async def image_10_turns_after(ai, size):
    convo = ai.conversation()
    await answered(convo.send(order(), files=[io.BytesIO(image(size))]))
    yield
    await ten_turns(convo)


@case("A text file of {:,} bytes", 10_000_000)
async def text_file_bytes(ai, size):
    file = greenroom.File(answer(size // 5).encode(), "text/plain")
    yield
    await answered(ai.conversation().send(order(), files=[file]))


@case("A context of {:,} records", 10_000)
async def context_records(ai, size):
    context = records(size)
    yield
    await answered(ai.conversation().send(order(), context=context))


@case("10 turns with `metadata` of {:,} records", 10_000)
async def metadata_10_turns(ai, size):
    convo = ai.conversation(metadata=records(size))
    await answered(convo.send(order()))
    yield
    await ten_turns(convo)


async def read_out(ai, document):
    convo = ai.conversation()
    await answered(convo.send(order(), files=[document]))
    assert (await done(convo.first_user_message())).parts[-1].media_type == "text/markdown"


@case("A Word document of {:,} paragraphs", 2000)
async def document_paragraphs(ai, size):
    document = word_document(size)
    yield
    await read_out(ai, document)


@case("A workbook of {:,} rows", 5000)
async def document_rows(ai, size):
    document = workbook(size)
    yield
    await read_out(ai, document)


@case("A presentation of {:,} slides", 100)
async def document_slides(ai, size):
    document = slides(size)
    yield
    await read_out(ai, document)
