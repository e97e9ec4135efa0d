"""The values that a handler gets, returns and raises, and the cache of large values that many tasks read."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Json = dict[str, Any]
Kind = Literal["inform", "question", "reply"]
MemoryStatus = Literal["unverified", "verified", "refuted"]
STATES = ("session_state", "team_session_state", "workflow_session_state")


class Failure(Exception):
    """Catch this; raise `Permanent` or `Retryable`. Any other exception in a handler is retryable."""

    def __init__(self, message: str, *, code: str = "agent_error") -> None:
        super().__init__(message)
        self.code = code


class Permanent(Failure):
    """Another attempt would fail too."""


class Retryable(Failure):
    """Another attempt may succeed."""


class CallFailed(Permanent):
    """An operation has failed, after the callee's own retries. `code` is the callee's, and `operation` is the name.

    The failure is recorded, so every replay of the handler gets it again.
    """

    def __init__(self, message: str, *, code: str = "agent_error", operation: str = "") -> None:
        super().__init__(message, code=code)
        self.operation = operation


class Unstated(float):
    """The confidence of a reply that states none. It counts as 1, and the web page does not show it."""


@dataclass(frozen=True)
class Reply(Generic[T_co]):
    """An output, and how good it is. A handler with nothing to add returns the bare output."""

    output: T_co
    confidence: float = field(default=Unstated(1.0), kw_only=True)
    sources: Sequence[str] = field(default=(), kw_only=True)
    caveats: Sequence[str] = field(default=(), kw_only=True)
    partial: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Message:
    """What one agent has told another. Nobody has checked that it is true."""

    id: str
    sender: str
    recipient: str
    content: str
    kind: Kind = "inform"
    reply_to: str | None = None
    sent_tick: int = 0
    deliver_tick: int = 0
    hops: int = 1


@dataclass(frozen=True, kw_only=True)
class Memory:
    """A message that its recipient has kept. `tick` and `timestamp` say when."""

    message_id: str
    sender: str
    content: str
    status: MemoryStatus = "unverified"
    kind: Kind = "inform"
    source: str = "agent_message"
    sent_tick: int = 0
    tick: int = 0
    timestamp: str = ""


@dataclass(frozen=True, kw_only=True)
class Team:
    """The team that a task is done for. Each interaction has a `name`, a `task` and an `answer`."""

    name: str
    context: str | None = None
    interactions: Sequence[Mapping[str, Any]] = ()


def from_json(record: type[T], value: Json) -> T:
    """Makes a dataclass from the host's JSON, and ignores the keys that a newer host may add."""
    known = {each.name for each in fields(record)}  # type: ignore[arg-type]
    return record(**{key: item for key, item in value.items() if key in known})


class Copy(NamedTuple):
    """A parsed value, which one task has at a time."""

    value: Any
    is_spent: threading.Event
    """Set if no later task may have this copy, because it was changed or because it cannot notice a change."""


class Cached:
    """A large value that the host has sent once for many tasks.

    A task may change what it is given, so no two tasks have the same copy at once. To parse it for each would make a
    `for_each` quadratic, so a copy notes whether it was changed, and if not, it goes on to a later task.
    """

    # The first copies are ordinary dicts and lists, each used once. Only subclasses can note a change, and a few
    # libraries refuse those, which is not worth the risk for a value that is read only a few times.
    PLAIN_COPIES = 8

    def __init__(self, line: bytes) -> None:
        self.line = line
        self.lock = threading.Lock()
        self.spare: list[Copy] = []
        self.made = 0

    def borrow(self) -> Copy:
        with self.lock:
            while self.spare:
                copy = self.spare.pop()
                # A thread that its last task left behind may have changed it since.
                if not copy.is_spent.is_set():
                    return copy
            self.made += 1
            is_plain = self.made <= self.PLAIN_COPIES
        value, is_spent = json.loads(self.line)["value"], threading.Event()
        if is_plain:
            is_spent.set()
            return Copy(value, is_spent)
        return Copy(watched(value, is_spent), is_spent)

    def give_back(self, copy: Copy) -> None:
        with self.lock:
            if not copy.is_spent.is_set():
                self.spare.append(copy)

    def shrink(self) -> None:
        with self.lock:
            del self.spare[1:]


def noting_changes(*methods: str) -> Callable[[type[T]], type[T]]:
    """A class decorator that makes these methods, and the mutators that dict and list share, set `_changed`."""

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def change(self: Any, /, *args: Any, **keywords: Any) -> Any:
            # `dataclasses.asdict` makes instances of its own, which have no `_changed`.
            if hasattr(self, "_changed"):
                self._changed.set()
            return method(self, *args, **keywords)

        return change

    def decorate(container: type[T]) -> type[T]:
        for name in ("__setitem__", "__delitem__", "clear", "pop", *methods):
            setattr(container, name, noting(getattr(container, name)))
        return container

    return decorate


@noting_changes("__ior__", "popitem", "setdefault", "update")
class WatchedDict(dict[str, Any]):
    __slots__ = ("_changed",)
    _changed: threading.Event

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes `copy` and `pickle` give a plain dict."""
        return dict, (dict(self),)


@noting_changes("__iadd__", "__imul__", "append", "extend", "insert", "remove", "reverse", "sort")
class WatchedList(list[Any]):
    __slots__ = ("_changed",)
    _changed: threading.Event

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes `copy` and `pickle` give a plain list."""
        return list, (list(self),)


def watched(value: Any, changed: threading.Event) -> Any:
    container: WatchedDict | WatchedList
    if isinstance(value, dict):
        container = WatchedDict({key: watched(item, changed) for key, item in value.items()})
    elif isinstance(value, list):
        container = WatchedList([watched(item, changed) for item in value])
    else:
        return value
    container._changed = changed
    return container
