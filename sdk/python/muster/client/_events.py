"""The events of a run, and how they are read from the bytes of a stream of server-sent events."""

import json
from dataclasses import dataclass

from .._values import Json
from ._records import Decision, Record, Report, Result, Step, read


@dataclass(frozen=True, kw_only=True)
class Event(Record):
    """An event of a `type` that this release does not know is an instance of this class itself."""

    type: str
    id: str
    """Give it to `events(after=…)` to go on from here."""


@dataclass(frozen=True, kw_only=True)
class StepEvent(Event):
    step: Step


@dataclass(frozen=True, kw_only=True)
class ResultEvent(Event):
    result: Result


@dataclass(frozen=True, kw_only=True)
class DecisionEvent(Event):
    decision: Decision


@dataclass(frozen=True, kw_only=True)
class ProgressEvent(Event):
    """A note, or a `chunk` of a task's text, which has `offset` characters before it."""

    run_id: str
    step: str
    task_id: str | None
    agent: str | None
    fraction: float | None
    note: str | None
    chunk: str | None
    offset: int | None


@dataclass(frozen=True, kw_only=True)
class ResetEvent(Event):
    """Drop the task's text. Whatever still holds is sent again."""

    run_id: str
    step: str
    task_id: str
    agent: str


@dataclass(frozen=True, kw_only=True)
class DoneEvent(Event):
    report: Report


def read_event(id: str, data: Json) -> Event:
    match data.get("type"):
        case "step":
            return read(StepEvent, data, id=id, step=read(Step, data))
        case "result":
            return read(ResultEvent, data, id=id, result=read(Result, data))
        case "decision":
            return read(DecisionEvent, data, id=id, decision=read(Decision, data))
        case "progress":
            return read(ProgressEvent, data, id=id)
        case "reset":
            return read(ResetEvent, data, id=id)
        case "done":
            return read(DoneEvent, data, id=id, report=read(Report, data))
        case _:
            return read(Event, data, id=id)


class EventParser:
    """Reads one connection. An event that is cut off never comes out, and its id does not count.

    It splits bytes and not text, since Python also ends a line at characters such as U+2028, which a chunk may hold.
    """

    def __init__(self, last_id: str) -> None:
        self.id = last_id
        self.partial_line = bytearray()
        self.data: list[bytes] = []

    def feed(self, received: bytes) -> list[Event]:
        *lines, rest = received.split(b"\n")
        if lines:
            lines[0] = bytes(self.partial_line) + lines[0]
            self.partial_line.clear()
        self.partial_line += rest
        events = []
        for line in lines:
            name, colon, value = line.removesuffix(b"\r").partition(b":")
            if name == b"id":
                self.id = value.removeprefix(b" ").decode()
            elif name == b"data":
                self.data.append(value)
            elif not name and not colon and self.data:
                events.append(read_event(self.id, json.loads(b"\n".join(self.data))))
                self.data.clear()
        return events
