"""The server's JSON as typed values. A later server may add keys and kinds, so neither is ever a reason to fail."""

import functools
import re
import types
import typing
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from .._values import Json

R = TypeVar("R", bound="Record")
FRACTION = re.compile(r"\.(\d+)")


@dataclass(frozen=True, kw_only=True)
class Record:
    raw: Json = field(repr=False, compare=False)
    """The JSON as it came, with any keys that this class lacks."""


@dataclass(frozen=True, kw_only=True)
class Step(Record):
    id: str
    kind: str
    status: str
    agent: str
    parent: str | None
    needs: list[str]
    items: int | None
    items_done: int | None
    confidence: float | None
    stalled: str | None
    question: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result(Record):
    """What one attempt at a task gave."""

    task_id: str
    step: str
    item: int | None
    agent: str
    status: str
    attempt: int
    output: Any
    confidence: float
    sources: list[str]
    error: Json | None
    metadata: Json
    timestamp: datetime


@dataclass(frozen=True, kw_only=True)
class Decision(Record):
    text: str
    step: str | None
    item: int | None
    timestamp: datetime


@dataclass(frozen=True, kw_only=True)
class RunError(Record):
    """A failure that no other attempt followed."""

    code: str
    message: str
    step: str | None
    item: int | None
    timestamp: datetime


@dataclass(frozen=True, kw_only=True)
class Mismatch(Record):
    path: str
    expected: str
    actual: str


@dataclass(frozen=True, kw_only=True)
class Wait(Record):
    """An open approval, question or escalation, which `kind` tells apart. For a question, `reason` is the question."""

    id: str
    kind: str
    cause: str
    reason: str
    payload: Any
    schema: Any
    run_id: str
    root_run_id: str
    session_id: str | None
    step: str | None
    item: int | None
    producer: str | None
    consumer: str | None
    mismatches: list[Mismatch]
    since: datetime
    until: datetime | None


@dataclass(frozen=True, kw_only=True)
class Suspended(Record):
    """An open sleep, or a wait for a signal."""

    kind: str
    name: str
    run_id: str
    step: str | None
    item: int | None
    until: datetime | None
    since: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Usage(Record):
    calls: int
    input_tokens: int
    output_tokens: int
    model_ms: int
    cost: float | None


@dataclass(frozen=True, kw_only=True)
class Report(Record):
    """Where a run stands."""

    run_id: str
    target: str
    status: str
    summary: str
    input: Any = field(repr=False)
    output: Any
    confidence: float | None
    caveats: list[str]
    errors: list[RunError]
    waiting: list[Wait]
    suspended: list[Suspended]
    steps: list[Step] = field(repr=False)
    results: list[Result] = field(repr=False)
    decisions: list[Decision] = field(repr=False)
    usage: Usage | None
    state: Any = field(repr=False)
    session_id: str | None
    labels: dict[str, str]
    priority: str
    parent_run_id: str | None
    trace_url: str | None
    created_at: datetime
    finished_at: datetime | None

    @property
    def has_ended(self) -> bool:
        return self.finished_at is not None or self.status in ("complete", "partial", "failed", "cancelled")


@dataclass(frozen=True, kw_only=True)
class ListedRun(Record):
    run_id: str
    target: str
    status: str
    session_id: str | None
    labels: dict[str, str]
    created_at: datetime
    updated_at: datetime
    duration_ms: int | None
    cost: float | None


@dataclass(frozen=True, kw_only=True)
class BulkRun(Record):
    run_id: str
    retry_id: str | None
    joined: bool
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Bulk(Record):
    """What a cancel or a retry by filter has matched. `runs` is empty unless it was confirmed."""

    matched: int
    runs: list[BulkRun]


@dataclass(frozen=True, kw_only=True)
class Forgotten(Record):
    erased: bool
    runs: list[str]
    session_id: str | None
    removed: dict[str, int]
    kept: list[Json]


@dataclass(frozen=True, kw_only=True)
class Schedule(Record):
    name: str
    target: str
    cron: str | None
    every: str | None
    timezone: str
    paused: bool
    next: datetime | None
    last: Json | None
    problem: str | None


@dataclass(frozen=True, kw_only=True)
class AgentStatus(Record):
    """`waiting` and `running` count the agent's tasks."""

    name: str
    description: str
    alive: bool
    waiting: int
    running: int
    replicas: list[Json]


def read(record: type[R], data: Json, **given: Any) -> R:
    fields = fields_of(typing.cast(type, record))
    values = {name: convert(kind, data.get(name)) for name, kind in fields.items() if name not in given}
    return record(raw=data, **values, **given)


@functools.cache
def fields_of(record: type) -> dict[str, Any]:
    return {name: kind for name, kind in typing.get_type_hints(record).items() if name != "raw"}


def convert(kind: Any, value: Any) -> Any:
    """A list or a dict that an older server does not send is read as empty."""
    origin = typing.get_origin(kind)
    if origin is list:
        return [convert(typing.get_args(kind)[0], item) for item in value or ()]
    if value is None:
        return {} if origin is dict else None
    if origin in (types.UnionType, typing.Union):
        return convert(typing.get_args(kind)[0], value)
    if kind is datetime:
        return read_time(value)
    if origin is None and isinstance(kind, type) and issubclass(kind, Record):
        return read(kind, value)
    return value


def read_time(text: str) -> datetime:
    """Python 3.10 reads no `Z`, and only fractions of three or six digits."""
    text = FRACTION.sub(lambda fraction: "." + fraction[1].ljust(6, "0")[:6], text)
    return datetime.fromisoformat(text.replace("Z", "+00:00"))
