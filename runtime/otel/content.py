"""What was said, as span attributes in the shapes of the conventions' JSON schemas."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from greenroom.providers.contract import Step
from greenroom.providers.data import JSON
from greenroom.providers.messages import (
    FilePart,
    Message,
    Part,
    ReasoningPart,
    TextPart,
    ToolCallPart,
)


def of_step(step: Step, reply: Sequence[Part], reason: str) -> dict[str, str]:
    prompt = [each for message in step.messages for each in _messages(message)]
    output = {"role": "assistant", "parts": _parts(reply), "finish_reason": reason}
    told = {"gen_ai.input.messages": _json(prompt), "gen_ai.output.messages": _json([output])}
    if system := step.setup.system:
        told["gen_ai.system_instructions"] = _json(_parts([TextPart(system)]))
    return told


def of_call(call: ToolCallPart) -> dict[str, str]:
    told = {"gen_ai.tool.call.arguments": _json(call.args)}
    if call.state == "done":
        told["gen_ai.tool.call.result"] = _json(call.result)
    return told


def _json(value: JSON) -> str:
    return msgspec.json.encode(value).decode()


def _messages(message: Message) -> Iterator[JSON]:
    for parts in message.steps():
        yield {"role": message.role, "parts": _parts(parts)}
        if results := [
            {"type": "tool_call_response", "id": p.call_id, "response": p.error or p.result}
            for p in parts
            if isinstance(p, ToolCallPart)
        ]:
            yield {"role": "tool", "parts": results}


def _parts(parts: Iterable[Part]) -> list[JSON]:
    told: list[JSON] = []
    for part in parts:
        match part:
            case TextPart(text) | ReasoningPart(text):
                told.append({"type": part.type, "content": text})
            case ToolCallPart(call_id, name, args):
                call = {"type": "tool_call", "id": call_id or None, "name": name, "arguments": args}
                told.append(call)
            case FilePart(media_type):  # Megabytes of base64 would choke a collector.
                told.append({"type": "attachment", "mime_type": media_type})
    return told
