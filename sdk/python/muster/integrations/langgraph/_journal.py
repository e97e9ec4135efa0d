"""What a task has stored about its graph: the entries of its log, and the tables that they add up to."""

import threading
from collections import defaultdict
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from ..._values import Json
from .._changes import Changes
from ._log import Log
from ._values import Values

# A thread's id, and the namespace of a graph or subgraph in it.
Place = tuple[str, str]


class Write(NamedTuple):
    """One of a node's updates. The fields are in the order by which LangGraph applies them."""

    path: str
    task: str
    position: int
    channel: str
    value: int


class Journal:
    """Every change goes through `record`, and a later start of the task makes the same changes from the log.

    Any thread may use it. Hold `lock` to look through a table. A change is durable after the next `log.flush`.
    """

    def __init__(self, log: Log, entries: list[Json]) -> None:
        self.log = log
        self.lock = threading.RLock()
        self.values = Values()
        self.changes = Changes(log.task)
        self.checkpoints: dict[Place, dict[str, Json]] = defaultdict(dict)
        """LangGraph's checkpoints, by their ids."""
        self.writes: dict[Place, dict[str, dict[tuple[str, int], Write]]] = defaultdict(lambda: defaultdict(dict))
        """What nodes have written, by the id of the checkpoint that they started from, and then by task and index."""
        self.tool_results: dict[str, int] = {}
        self.subgraphs: dict[str, list[str]] = defaultdict(list)
        """For each tool in a node: its calls of subgraphs, in the order in which they first began."""
        self.operations: dict[str, Json] = {}
        self.questions: dict[str, Json] = {}
        self.answers: dict[str, Any] = {}
        self.taken: set[str] = set()
        """The questions whose answers the graph has used."""
        self.rounds_in_vain = 0
        """How often the graph has stopped with questions since it last used an answer."""
        for entry in entries:
            self.apply(entry)

    def add_value(self, serde: SerializerProtocol, value: object, origin: str) -> int:
        """Returns the number by which an entry refers to the value. `origin` names it if it is too large."""
        with self.lock:
            number = self.values.add(serde, value)
            if parts := self.values.take_new():
                self.log.append({"kind": "values", "parts": parts, "origin": origin})
            return number

    def record(self, kind: str, **fields: Any) -> None:
        entry = {"kind": kind, **fields}
        with self.lock:
            # A later start skips this node or tool, so it needs what that has done to `task.session_state`.
            if kind in ("writes", "tool_result") and (changes := self.changes.take()):
                self.log.append({"kind": "changes", "changes": changes})
            self.apply(entry)
            self.log.append(entry)

    def record_questions(self, questions: dict[str, Json]) -> None:
        """Takes the questions of one interrupt by their ids, and names the operations that will ask them."""
        with self.lock:
            new = [id for id in questions if id not in self.questions]
            number = 1 + max((each["number"] for each in self.questions.values()), default=0)
            for part, id in enumerate(new, 1):
                name = f"interrupt-{number}" if len(new) == 1 else f"interrupt-{number}-{part}"
                self.record("question", id=id, number=number, name=name, **questions[id])

    def note_taken(self, id: str) -> None:
        if id not in self.taken:
            self.record("taken", id=id)

    @property
    def has_open_questions(self) -> bool:
        return len(self.answers) < len(self.questions)

    def apply(self, entry: Json) -> None:
        match entry["kind"]:
            case "values":
                self.values.load(entry["parts"])
            case "changes":
                self.changes.apply(entry["changes"])
            case "checkpoint":
                self.checkpoints[entry["thread"], entry["namespace"]][entry["id"]] = entry
            case "writes":
                writes = self.writes[entry["thread"], entry["namespace"]][entry["checkpoint"]]
                for index, channel, value in entry["writes"]:
                    # A negative index is that of an error, an interrupt or its answers, of which the latest counts.
                    if index < 0 or (entry["task"], index) not in writes:
                        writes[entry["task"], index] = Write(entry["path"], entry["task"], index, channel, value)
            case "delete":
                for table in (self.checkpoints, self.writes):
                    for place in [place for place in table if place[0] == entry["thread"]]:
                        del table[place]
            case "tool_result":
                self.tool_results[entry["call"]] = entry["value"]
            case "subgraph":
                self.subgraphs[entry["tool"]].append(entry["call"])
            case "operation":
                self.operations[entry["key"]] = entry
            case "question":
                self.rounds_in_vain += not self.has_open_questions
                self.questions[entry["id"]] = entry
            case "taken":
                self.taken.add(entry["id"])
                self.rounds_in_vain = 0
            case "answer":
                self.answers[entry["id"]] = entry["value"]
