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
        self.undelivered: list[str] = []
        """The questions at which the graph has stopped, if it has stored nothing since."""
        for entry in entries:
            self.apply(entry)

    def add_value(self, serde: SerializerProtocol, value: object) -> int:
        """Returns the number by which an entry refers to the value."""
        with self.lock:
            number = self.values.add(serde, value)
            if parts := self.values.take_new():
                self.log.append({"kind": "values", "parts": parts})
            return number

    def record(self, kind: str, **fields: Any) -> None:
        entry = {"kind": kind, **fields}
        with self.lock:
            # A later start skips this node or tool, so it needs what that has done to `task.session_state`.
            if kind in ("writes", "tool_result") and (changes := self.changes.take()):
                self.log.append({"kind": "changes", "changes": changes})
            self.apply(entry)
            self.log.append(entry)

    def apply(self, entry: Json) -> None:
        match entry["kind"]:
            case "values":
                self.values.load(entry["parts"])
            case "changes":
                self.changes.apply(entry["changes"])
            case "checkpoint":
                self.checkpoints[entry["thread"], entry["namespace"]][entry["id"]] = entry
                self.undelivered = []
            case "writes":
                writes = self.writes[entry["thread"], entry["namespace"]][entry["checkpoint"]]
                for index, channel, value in entry["writes"]:
                    # A negative index is that of an error, an interrupt or its answers, of which the latest counts.
                    if index < 0 or (entry["task"], index) not in writes:
                        writes[entry["task"], index] = Write(entry["path"], entry["task"], index, channel, value)
                self.undelivered = []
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
                self.questions.setdefault(entry["id"], entry | {"name": f"interrupt-{len(self.questions) + 1}"})
                self.undelivered.append(entry["id"])
            case "answer":
                self.answers[entry["id"]] = entry["value"]
