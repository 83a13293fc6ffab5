"""What a tool gives back, objects and all, as JSON data of a bounded size."""

import dataclasses
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import attrs
import msgspec
from attrs import define

from greenroom.providers.data import (
    COLLECTIONS,
    JSON,
    SEQUENCES,
    FrozenDict,
    FrozenList,
    freeze,
    is_plain,
)
from greenroom.providers.errors import ArgumentError, LimitError
from greenroom.providers.limits import Limits

from ..inputs.files import File

_SIZED = (str, set, *COLLECTIONS)
_SCALARS = (str, int, float, bytes, bytearray, memoryview)


def as_json(value: object, what: str, limits: Limits, files: list[File] | None = None) -> JSON:
    """`value`, objects and all, as frozen JSON data within `tool_result_bytes` and `nesting`.

    Raises `ArgumentError` or `LimitError`, speaking of `what`. The size is counted on the way, so
    the refusal of a huge value costs no more than the limit. Given a list of `files`, each `File`
    stays in its place and is added to that list.
    """
    try:
        data = _Walk(what, limits, files).over(value, limits.nesting)
        if files:  # Its size is checked once they are taken out.
            return data
        encoded = data.encode() if isinstance(data, str) else msgspec.json.encode(data)
    except ArgumentError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        reason = error if type(error) is _NotJSON else type(error).__name__
        raise ArgumentError(f"{what} cannot be made JSON data ({reason}).") from error
    limits.check("tool_result_bytes", len(encoded), what)
    return data


@define
class _Walk:
    what: str
    limits: Limits
    files: list[File] | None
    least: int = 0
    """The fewest bytes that what it has seen so far can take."""

    def over(self, value: Any, nesting: int) -> JSON:
        self.least += len(value) + 1 if isinstance(value, _SIZED) else 1
        if self.least > self.limits.tool_result_bytes + 1:
            self.limits.check("tool_result_bytes", self.least, self.what)
        if is_plain(value):
            return value
        if isinstance(value, _SCALARS):
            return freeze(value, self.what)
        if not isinstance(value, COLLECTIONS):
            if self.files is not None and isinstance(value, File):
                self.files.append(value)
                return value
            return self.over(_to_builtins(value), nesting)
        if nesting < 1:
            advice = "flatten it, or raise Limits.nesting"
            raise LimitError(f"{self.what} is nested too deeply: {advice}.")
        if isinstance(value, SEQUENCES):
            return FrozenList([self.over(item, nesting - 1) for item in value])
        if not all(type(key) is str for key in value):
            keys = _to_builtins(dict.fromkeys(value))
            value = dict(zip(keys, value.values(), strict=True))
        return FrozenDict({self.over(k, 0): self.over(v, nesting - 1) for k, v in value.items()})


class _NotJSON(TypeError):
    pass


def _to_builtins(value: Any) -> JSON:
    """One step towards JSON. An object is opened one level only, in case it is huge."""
    kind = type(value)
    if hasattr(kind, "__pydantic_serializer__"):
        return _dump_custom(value)
    if (fields := fields_of(kind)) is not None:
        return {f.name: getattr(value, f.name) for f in fields if not f.name.startswith("_")}
    # Left to itself, msgspec would hand the model bytes as base64.
    return msgspec.to_builtins(
        value, str_keys=True, builtin_types=(bytes, bytearray), enc_hook=_dump_custom
    )


def _dump_custom(value: Any) -> JSON:
    if hasattr(value, "__pydantic_serializer__"):
        return value.__pydantic_serializer__.to_python(value, mode="json")
    if isinstance(value, PurePath):
        return str(value)
    raise _NotJSON(f"it holds a {type(value).__name__}")


def fields_of(kind: type) -> Sequence[Any] | None:
    if dataclasses.is_dataclass(kind):
        return dataclasses.fields(kind)
    return attrs.fields(kind) if attrs.has(kind) else None
