"""Stores a graph's values so that a part that many of them share is stored once.

LangGraph hands its saver the whole of a list of messages at every step. Here a large list is a reference to a shorter
list plus its last items, so the storage grows with what each step adds. Large dicts, strings and the arguments of a
`Send` are taken apart in the same way. Anything else is stored whole, as LangGraph's serializer writes it.
"""

import base64
from collections.abc import Iterable
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send

from ..._values import Permanent

# A kind, and then either a serialized value or the numbers of earlier parts.
Part = tuple[Any, ...]
SMALL_VALUE_BYTES = 1024
# Items that are smaller than this on average are stored in groups, since a reference to each would outweigh them.
SMALL_ITEM_BYTES = 64
GROUP_LENGTH = 64


def serialize(serde: SerializerProtocol, value: object) -> tuple[str, bytes]:
    try:
        return serde.dumps_typed(value)
    except (TypeError, ValueError) as error:
        raise Permanent(
            f"a value of the graph cannot be stored: {error}; keep only data in the state, and pass objects such as "
            "clients in `context`"
        ) from None


def pack(serde: SerializerProtocol, value: object) -> tuple[str, str]:
    """The value's type tag, and its bytes as text."""
    tag, data = serialize(serde, value)
    return tag, base64.b64encode(data).decode()


def unpack(serde: SerializerProtocol, tag: str, text: str) -> Any:
    return serde.loads_typed((tag, base64.b64decode(text)))


class Values:
    """A table of parts, in which a value is known by the number of its outermost part. It is not thread-safe."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.numbers: dict[Part, int] = {}
        self.stored = 0

    def load(self, parts: Iterable[Iterable[Any]]) -> None:
        for part in parts:
            self.number(*part)
        self.stored = len(self.parts)

    def take_new(self) -> list[list[Any]]:
        """The parts that were added since the last call, as JSON for `load`."""
        new, self.stored = self.parts[self.stored :], len(self.parts)
        return [list(part) for part in new]

    def number(self, *part: Any) -> int:
        if part not in self.numbers:
            self.numbers[part] = len(self.parts)
            self.parts.append(part)
        return self.numbers[part]

    def add(self, serde: SerializerProtocol, value: Any) -> int:
        tag, text = pack(serde, value)
        if len(text) > SMALL_VALUE_BYTES:
            if type(value) is list:
                return self.add_list(serde, value, is_grouped=len(text) < SMALL_ITEM_BYTES * len(value))
            if type(value) is dict and all(type(key) is str for key in value):
                return self.number("dict", self.add(serde, [list(item) for item in value.items()]))
            if type(value) is Send:
                return self.number("send", self.add(serde, [value.node, value.timeout, value.arg]))
            if type(value) is str:
                pieces = (value[at : at + SMALL_VALUE_BYTES] for at in range(0, len(value), SMALL_VALUE_BYTES))
                return self.number("text", self.chain("item", (self.add_whole(serde, piece) for piece in pieces)))
        return self.number("whole", tag, text)

    def add_whole(self, serde: SerializerProtocol, value: object) -> int:
        return self.number("whole", *pack(serde, value))

    def add_list(self, serde: SerializerProtocol, items: list[Any], *, is_grouped: bool) -> int:
        if not is_grouped:
            return self.chain("item", (self.add(serde, item) for item in items))
        groups = (items[at : at + GROUP_LENGTH] for at in range(0, len(items), GROUP_LENGTH))
        return self.chain("group", (self.add_whole(serde, group) for group in groups))

    def chain(self, kind: str, members: Iterable[int]) -> int:
        number = self.number("empty")
        for member in members:
            number = self.number(kind, number, member)
        return number

    def get(self, serde: SerializerProtocol, number: int) -> Any:
        """A new copy of the value."""
        kind, *rest = self.parts[number]
        match kind:
            case "whole":
                return unpack(serde, *rest)
            case "dict":
                return dict(self.get(serde, rest[0]))
            case "text":
                return "".join(self.get(serde, rest[0]))
            case "send":
                node, timeout, argument = self.get(serde, rest[0])
                return Send(node, argument, timeout=timeout)
        backwards: list[Any] = []
        while kind != "empty":
            last = self.get(serde, rest[1])
            backwards += reversed(last) if kind == "group" else [last]
            kind, *rest = self.parts[rest[0]]
        return backwards[::-1]
