"""What a tool has done through its task, which a replay does again when it skips the tool.

The host counts on a replay to ask for the same operations and checkpoints, and to report the same text and usage. Had a
skipped tool's `sleep("pause")` been left out, the next tool's would get its recorded end.
"""

import contextlib
import json
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from .._async_branches import AsyncBranches
from .._branches import WITHIN, restore
from .._failure import UnreadableResult
from .._task import AsyncTask
from .._values import Failure, Json
from ._changes import Changes

Trail = list[Json]
OPERATIONS = ("call", "sleep", "wait_for", "ask", "approve", "first")
# A tool's trail, and those of the tools that it runs inside.
OPEN: ContextVar[tuple[Trail, ...]] = ContextVar("muster_trails", default=())


class Trails:
    """Listens to the lines that one job writes to its host."""

    def __init__(self, task: AsyncTask[Any]) -> None:
        self.task, self.job = task, task._job
        self.changes = Changes(task)
        plain_write = self.job.write

        def write(line: str) -> None:
            # What happens inside `once` is stored with that checkpoint.
            if OPEN.get() and not WITHIN.get():
                note_line(json.loads(line))
            plain_write(line)

        self.job.write = write

    @contextlib.contextmanager
    def recording(self, trail: Trail) -> Iterator[None]:
        token = OPEN.set((*OPEN.get(), trail))
        try:
            yield
            if changes := self.changes.take():
                note({"changes": changes})
        finally:
            restore(OPEN, token)

    def finished(self, trail: Trail) -> Trail:
        """Leaves out the operations that the tool began and did not wait for."""
        unanswered = self.job.unanswered()
        return [entry for entry in trail if entry.get("call") not in unanswered]

    async def replay(self, trail: Trail) -> None:
        branches = self.task._branches
        assert isinstance(branches, AsyncBranches)
        for entry in trail:
            if "checkpoint" in entry:
                await self.task.recall(entry["checkpoint"])
            elif "operation" in entry:
                # The tool has dealt with the failure.
                with contextlib.suppress(Failure, UnreadableResult):
                    await branches.perform(entry["operation"], entry["params"])
            elif "report" in entry:
                self.job.report(entry["report"], entry["body"])
            else:
                self.changes.apply(entry["changes"])
                note(entry)


def note_line(line: Json) -> None:
    kind, method = line.pop("type"), line.get("method")
    if kind in ("emit", "usage"):
        del line["id"]
        note({"report": kind, "body": line})
    elif method == "checkpoint":
        note({"checkpoint": line["params"]["name"]})
    elif method in OPERATIONS:
        note({"operation": method, "params": line["params"], "call": line["call"]})


def note(entry: Json) -> None:
    for trail in OPEN.get():
        trail.append(entry)
