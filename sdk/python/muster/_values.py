"""The plain values that a handler gets, returns and raises."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Json = dict[str, Any]
Kind = Literal["inform", "question", "reply"]
Standing = Literal["unverified", "verified", "refuted"]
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


@dataclass(frozen=True)
class Reply(Generic[T_co]):
    """An output, and how good it is. A handler with nothing to add returns the bare output."""

    output: T_co
    confidence: float = field(default=1.0, kw_only=True)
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
    status: Standing = "unverified"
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


def read(record: type[T], value: Json) -> T:
    """Leaves out the keys that a newer host may add."""
    known = {each.name for each in fields(record)}  # type: ignore[arg-type]
    return record(**{key: item for key, item in value.items() if key in known})
