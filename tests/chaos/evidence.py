"""What a trial leaves behind, as plain data for the checker. The formats are those of docs/reference/protocol.md."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack

from .nats import Nats, Stored
from .workload import Order

# A task's id, and the number of one try at it.
Attempt = tuple[str, int]


@dataclass
class Fault:
    kind: str
    victim: str
    # None for a fault of the broker, and for an operation as a whole.
    pid: int | None
    began: float
    ended: float
    # For a "stop": the seconds that the process may go on after its SIGTERM.
    drain: float = 0


@dataclass
class Start:
    """An agent's own word that it has begun an attempt."""

    attempt: Attempt
    pid: int
    at: float
    agent: str = ""
    # When its handler returned an output, if it did.
    ended: float | None = None


@dataclass
class Entry:
    sequence: int
    previous: int
    # Each is a time, a name and a body.
    events: list[tuple[float, str, Any]]


@dataclass
class Result:
    """A frame in a slot."""

    message_id: str
    at: float


@dataclass
class Evidence:
    orders: dict[str, Order] = field(default_factory=dict)
    # What the client has said of each run.
    rows: list[Any] = field(default_factory=list)
    # The ids of the waits that the approver has sent an answer to.
    answered: set[str] = field(default_factory=set)
    faults: list[Fault] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    # By root run and run.
    logs: dict[tuple[str, str], list[Entry]] = field(default_factory=dict)
    slots: dict[Attempt, list[Result]] = field(default_factory=dict)
    # By digest.
    blobs: dict[str, Any] = field(default_factory=dict)

    def read_record(self, ran_log: Path) -> None:
        self.starts = []
        latest: dict[tuple[Attempt, int], Start] = {}
        for line in map(json.loads, ran_log.read_text().splitlines()):
            attempt, pid = (line["task"], line["attempt"]), line["pid"]
            if line["event"] == "start":
                latest[attempt, pid] = Start(attempt, pid, line["at"], line["agent"])
                self.starts.append(latest[attempt, pid])
            elif line["event"] == "end":
                latest[attempt, pid].ended = line["at"]

    def number_starts_by_slot(self) -> None:
        """A handler keeps its attempt's number when it is resumed, but gets a new result slot. None of the workload
        has a second attempt, so a start belongs to the slot of the last resumption before it."""
        resumptions: dict[str, list[float]] = defaultdict(list)
        for log in self.logs.values():
            events = [event for entry in log for event in entry.events]
            tasks = [body["task_id"] for _, name, body in events if name == "assigned"]
            for at, name, body in events:
                if name == "resumed":
                    resumptions[tasks[body["task"]]].append(at)
        for start in self.starts:
            task, number = start.attempt
            start.attempt = (task, number + sum(at <= start.at for at in resumptions.get(task, [])))

    def read_store(self, nats: Nats) -> None:
        for stored in nats.read("log"):
            _, root, run = stored.subject.split(".")
            entry = content(stored)
            events = [(micros / 1e6, *next(iter(event.items()))) for micros, event in entry["events"]]
            self.logs.setdefault((root, run), []).append(Entry(stored.sequence, entry["previous"], events))
        for stored in nats.read("result"):
            if stored.subject.startswith("result."):
                frame = content(stored)
                attempt = (frame["task_id"], frame["attempt"])
                self.slots.setdefault(attempt, []).append(Result(frame["message_id"], stored.at))
        chunks: dict[str, dict[int, bytes]] = defaultdict(dict)
        for stored in nats.read("blob"):
            *_, digest, number = stored.subject.split(".")
            chunks[digest][int(number)] = content(stored)["record"]
        for parts in chunks.values():
            text = b"".join(parts[number] for number in sorted(parts))
            self.blobs[hashlib.sha256(text).hexdigest()] = json.loads(text)


def listings(nats: Nats) -> list[Any]:
    """What the index says of each run. It holds other records too."""
    kept = (stored for stored in nats.read("index") if stored.subject.startswith(("index.run.", "index.nested.")))
    return [content(stored)["record"] for stored in kept]


def content(stored: Stored) -> Any:
    """The frame or record inside a signed message. The signature is not checked."""
    return msgpack.unpackb(msgpack.unpackb(stored.payload)["bytes"])
