"""An append-only log on a task's checkpoints.

Its records are the checkpoints `langgraph 0`, `langgraph 1` and so on. A checkpoint is create-only, so of two live
copies of a task only one can write each record. The other finds out at that write, and must read the log again.
"""

import asyncio
import contextlib
import contextvars
import json
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..._branches import WITHIN
from ..._task import AsyncTask, BaseTask, Task
from ..._values import Failure, Json, Permanent

VERSION = 1
MAX_READS_AT_ONCE = 32


class Superseded(Exception):
    """Another copy of the task has written to the log, so what this copy has in memory is out of date."""


class Used:
    """The names of the checkpoints that a job has used, in order. One inside another is restored with the outer one."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}

    def watch(self, task: BaseTask[Any], *, warns_of_reuse: bool) -> None:
        plain_count_use = task._count_use

        def count_use(name: str) -> None:
            if not WITHIN.get():
                self.names[name] = None
            if warns_of_reuse:
                plain_count_use(name)

        vars(task)["_count_use"] = count_use


class Log:
    """Call `read` first and `close` last. In between, any thread may `append` and `flush`.

    It writes on a thread of its own, because a node may block the event loop while it waits for a write.

    A resumed graph skips its finished nodes, and with them each `once` that holds their text and usage. So a record
    also lists the checkpoints that the task has used since the last record, and `read` recalls those.
    """

    def __init__(self, task: AsyncTask[Any], used: Used) -> None:
        self.task, self.used = task, used
        self.recalled: dict[str, Any] = {}
        """The values of the checkpoints that `read` found listed."""
        self.blocking = Task(task._branches, None)
        self.writer = uuid.uuid4().hex
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="muster-langgraph")
        self.length = 0
        self.listed: set[str] = set()
        self.unwritten: deque[Json] = deque()
        self.error: BaseException | None = None

    async def read(self) -> list[Json]:
        """Every entry so far, oldest first."""
        entries: list[Json] = []
        while True:
            numbers = range(self.length, self.length + min(self.length + 1, MAX_READS_AT_ONCE))
            for record in await asyncio.gather(*(self.task.recall(record_name(number)) for number in numbers)):
                if record is None:
                    return entries
                require_version(record, VERSION, "the task's checkpoints were")
                entries += record["entries"]
                self.length += 1
                self.listed.update(record["checkpoints"])
                for name in record["checkpoints"]:
                    self.recalled[name] = await self.task.recall(name)

    def append(self, entry: Json) -> None:
        """The entry is stored by the next `flush`."""
        self.unwritten.append(entry)

    def flush(self) -> Future[None]:
        """Ends when all that was appended is stored. After one failure it always fails, since a gap would follow."""
        return self.submit(self.write)

    def submit(self, work: Callable[[], None]) -> Future[None]:
        # In the caller's context, the work would count as part of any `once` that the caller is in.
        return contextvars.Context().run(self.thread.submit, work)

    def write(self) -> None:
        if self.error is not None:
            raise self.error
        if not self.unwritten:
            return
        entries = [self.unwritten.popleft() for _ in range(len(self.unwritten))]
        used = [name for name in list(self.used.names) if name not in self.listed]
        record = {"version": VERSION, "writer": self.writer, "checkpoints": used, "entries": entries}
        try:
            with within_limit(lambda: largest_origin(entries)):
                stored = self.blocking.once(record_name(self.length), lambda: record)
            if stored["writer"] != self.writer:
                raise Superseded
        except BaseException as error:
            self.error = error
            raise
        self.length += 1
        self.listed.update(used)

    def close(self) -> None:
        self.thread.shutdown(wait=False, cancel_futures=True)


def largest_origin(entries: list[Json]) -> str:
    return str(max(entries, key=lambda entry: len(json.dumps(entry))).get("origin", "a step of the graph"))


@contextlib.contextmanager
def within_limit(origin: Callable[[], str]) -> Iterator[None]:
    """The host's refusal names a checkpoint, which means nothing to the author of a graph."""
    try:
        yield
    except Failure as failure:
        if not (sizes := re.search(r"checkpoint `own/langgraph .*` (has .* `limits\.payload` is .*)", str(failure))):
            raise
        raise Permanent(
            f"{origin()} is too large to store: its checkpoint {sizes[1]}; make it smaller, as by keeping the data "
            "elsewhere and passing on a reference, or raise `limits.payload` in muster.toml",
            code="limit",
        ) from None


def record_name(number: int) -> str:
    return f"langgraph {number}"


def require_version(stored: Json, known: int, subject: str) -> None:
    if stored["version"] > known:
        raise Permanent(
            f"{subject} stored in format {stored['version']}, and this release of Muster reads only up to {known}; "
            "upgrade the agent's SDK"
        )
