"""What a trial leaves behind, as plain data for the checker. The formats are those of docs/reference/protocol.md."""

import hashlib
import json
import sys
from bisect import insort
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgpack

from .nats import Nats, Stored
from .workload import Order

# A task's id, and the number of one try at it.
Attempt = tuple[str, int]

# A replica looks at the slot and then starts. A rival's result may land in between, for at most this many seconds.
LOOK_TO_START = 1.0

# The keys that the checker reads in the body of each event. Only these are kept, or a long trial would need gigabytes.
KEPT = {
    "started": ("labels", "priority", "start_at", "created_at", "session"),
    "claimed": ("replica",),
    "assigned": ("task_id", "at", "agent"),
    "attempted": ("task",),
    "resumed": ("task",),
    "returned": ("task", "message_id", "outcome"),
    "overdue": ("task",),
    "answered": ("wait",),
    "requested": ("task", "request"),
    "paused": ("kind", "until"),
    "unpaused": ("pause", "signal"),
    "signalled": ("name",),
    "signal_forwarded": ("signal",),
    "undoing": ("input",),
    "finished": ("status", "outcome"),
}
# The same for the maps inside those.
KEPT_WITHIN = {
    ("returned", "outcome"): ("status", "error"),
    ("requested", "request"): ("name", "subject"),
    ("finished", "outcome"): ("output", "error"),
}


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


@dataclass(slots=True)
class Start:
    """An agent's own word that it has begun an attempt."""

    attempt: Attempt
    pid: int
    at: float
    agent: str = ""
    # When its handler returned an output, if it did.
    ended: float | None = None


@dataclass(slots=True)
class Entry:
    sequence: int
    previous: int
    # Each is a time, a name and a body.
    events: list[tuple[float, str, Any]]


@dataclass(slots=True)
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
    # The sequences of the entries that have been taken out of `logs`, because they are on no chain.
    stray_entries: set[int] = field(default_factory=set)
    slots: dict[Attempt, list[Result]] = field(default_factory=dict)
    # By digest.
    blobs: dict[str, Any] = field(default_factory=dict)
    # The batches of text that each root run's tasks have streamed, each with its sequence.
    texts: dict[str, list[tuple[int, Any]]] = field(default_factory=dict)
    # What the replays have said of each task.
    cases: list[Any] = field(default_factory=list)
    # The time and the detail of each, and the sequence of the message that was refused.
    dead_letters: list[tuple[float, str, int | None]] = field(default_factory=list)
    # The chunks of each blob that is not whole yet, by its root run and its digest.
    _chunks: dict[tuple[str, str], dict[int, bytes]] = field(default_factory=dict)

    def read_record(self, ran_log: Path) -> None:
        self.starts = []
        latest: dict[tuple[Attempt, int], Start] = {}
        for line in map(json.loads, ran_log.read_bytes().splitlines()):
            attempt, pid = (line["task"], line["attempt"]), line["pid"]
            if line["event"] == "start":
                latest[attempt, pid] = Start(attempt, pid, line["at"], line["agent"])
                self.starts.append(latest[attempt, pid])
            elif line["event"] == "end":
                latest[attempt, pid].ended = line["at"]

    def number_starts_by_slot(self) -> None:
        """A handler keeps its attempt's number when it is resumed, but gets a new result slot. None of the workload
        has a second attempt, so a start belongs to the slot of the last resumption before it.

        The exception is a process that starts a task twice, just after another has stored its suspension. It had the
        earlier slot in hand, so one of the starts is judged as a repeat of that."""
        resumptions: dict[str, list[float]] = defaultdict(list)
        for log in self.logs.values():
            events = [event for entry in log for event in entry.events]
            tasks = [body["task_id"] for _, name, body in events if name == "assigned"]
            for at, name, body in events:
                if name == "resumed":
                    resumptions[tasks[body["task"]]].append(at)
        first_starts: dict[tuple[Attempt, int], Start] = {}
        for start in self.starts:
            task, number = start.attempt
            number += sum(at <= start.at for at in resumptions.get(task, []))
            start.attempt = (task, number)
            first = first_starts.setdefault((start.attempt, start.pid), start)
            suspensions = self.slots.get((task, number - 1), []) if task in resumptions else []
            if first is not start and any(start.at <= result.at + LOOK_TO_START for result in suspensions):
                first.attempt = (task, number - 1)

    def add(self, stored: Stored) -> None:
        """Takes a message of the streams `log`, `result`, `blob` or `text`. They may come in any order."""
        kind, root, *rest = stored.subject.split(".")
        root = unquote(root)
        if kind == "log":
            entry = content(stored)
            events = [(micros / 1e6, *_trimmed(event)) for micros, event in entry["events"]]
            log = self.logs.setdefault((root, unquote(rest[0])), [])
            insort(log, Entry(stored.sequence, entry["previous"], events), key=lambda entry: entry.sequence)
        elif kind == "result":
            frame = content(stored)
            results = self.slots.setdefault((frame["task_id"], frame["attempt"]), [])
            insort(results, Result(frame["message_id"], stored.at), key=lambda result: result.at)
        elif kind == "text":
            insort(self.texts.setdefault(root, []), (stored.sequence, content(stored)["record"]))
        elif kind == "blob":
            digest, number = rest
            parts = self._chunks.setdefault((root, digest), {})
            parts[int(number)] = content(stored)["record"]
            text = b"".join(parts[number] for number in sorted(parts))
            if hashlib.sha256(text).hexdigest() == digest:
                self.blobs[digest] = json.loads(text)
                del self._chunks[root, digest]

    def has_ended(self, root: str) -> bool:
        return any(name == "finished" for entry in self.logs.get((root, root), [])[-1:] for _, name, _ in entry.events)


def _trimmed(event: Any) -> tuple[str, Any]:
    [(name, body)] = event.items()
    if name not in KEPT:
        return sys.intern(name), None
    kept = {key: body[key] for key in KEPT[name] if key in body}
    for key, value in kept.items():
        if inner := KEPT_WITHIN.get((name, key)):
            kept[key] = {key: value[key] for key in inner if key in value}
    return sys.intern(name), kept


def listings(nats: Nats) -> list[Any]:
    """What the index says of each run. It holds other records too."""
    subjects = [subject for subject in nats.subjects("index") if subject.startswith(("index.run.", "index.nested."))]
    return [content(stored)["record"] for stored in nats.read_last("index", subjects)]


def content(stored: Stored) -> Any:
    """The frame or record inside a signed message. The signature is not checked."""
    return msgpack.unpackb(msgpack.unpackb(stored.payload)["bytes"])
