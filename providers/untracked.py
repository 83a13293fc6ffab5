"""Values that Python's cycle collector never has to walk.

A full collection stops the process for as long as it takes to visit every object that could be in
a cycle, and the histories of a thousand conversations would be most of those. An instance of any
Python class counts as one, but a msgspec struct need not, and then neither does a tuple of them.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

import attrs
import msgspec

from .data import freeze

T = TypeVar("T")

_OF_THE_LAYOUT = frozenset(
    [
        *("__slots__", "__weakref__", "__annotations__", "__match_args__", "__init__"),
        *("__setattr__", "__delattr__", "__getstate__", "__setstate__", "__replace__"),
    ]
)


def untracked(cls: type[T]) -> type[T]:
    """A frozen attrs class, laid out as a struct. attrs and cattrs go on taking it for theirs.

    Nothing that an instance holds may lead back to it, since that cycle would never be freed.
    """
    fields = attrs.fields(cast(Any, cls))
    names = [field.name for field in fields]
    namespace = {
        name: member
        for base in reversed(cls.__mro__[:-1])
        for name, member in vars(base).items()
        if name not in _OF_THE_LAYOUT and name not in names
    }
    converters: list[tuple[Any, Any, Any]] = []

    def convert(self: T) -> None:
        for read, write, converter in converters:
            write(self, converter(read(self)))

    def reduce(self: T) -> tuple[Any, ...]:
        return partial(type(self), **{name: getattr(self, name) for name in names}), ()

    def shown(self: T) -> Iterator[tuple[str, object]]:
        return ((field.name, getattr(self, field.name)) for field in fields if field.repr)

    namespace |= {"__reduce__": reduce, "__rich_repr__": shown}
    if any(field.converter for field in fields):
        namespace["__post_init__"] = convert
    define = partial(msgspec.defstruct, cls.__name__, module=cls.__module__, frozen=True, gc=False)
    by_keyword = define([_declared(field) for field in fields if field.kw_only], kw_only=True)
    by_place = [_declared(field) for field in fields if not field.kw_only]
    struct = define(by_place, bases=(by_keyword,), namespace=namespace)
    for field in fields:
        if field.converter:
            slot = getattr(struct, field.name)
            converters.append((slot.__get__, slot.__set__, field.converter))
    return cast(type[T], struct)


def with_changes(value: T, **changes: Any) -> T:
    """`attrs.evolve` at a tenth of the cost, for an `untracked` class with no converters."""
    return cast(T, msgspec.structs.replace(cast(Any, value), **changes))


def _declared(field: "attrs.Attribute[Any]") -> Any:
    default: Any = field.default
    if default is attrs.NOTHING:
        return field.name, field.type
    if isinstance(default, cast(Any, attrs.Factory)):
        default = msgspec.field(default_factory=default.factory)
    return field.name, field.type, default


def packer(cls: type[T], name: str, most: float = math.inf) -> Callable[[T], T]:
    """A function that copies an `untracked` value, and has the copy keep that field as JSON text.

    Frozen dicts and lists are always walked. The copy reads as the original does, at the cost of
    decoding, and so what is larger than `most` bytes stays as it is.
    """
    slot = getattr(cls, name)

    def read(self: T) -> object:
        held = slot.__get__(self)
        return freeze(msgspec.json.decode(held)) if type(held) is msgspec.Raw else held

    def pack(value: T) -> T:
        held = slot.__get__(value)
        if not (held and isinstance(held, dict | list)):
            return value
        if len(text := msgspec.json.encode(held)) > most:
            return value
        copy = cast(Any, value).__copy__()
        slot.__set__(copy, msgspec.Raw(text))
        return cast(T, copy)

    setattr(cls, name, property(read))
    return pack
