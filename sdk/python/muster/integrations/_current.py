"""How a framework's tools and nodes reach the task that they run in."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from .._branches import restore
from .._task import AsyncTask

TASK: ContextVar[AsyncTask[Any] | None] = ContextVar("muster_task", default=None)


def current_task() -> AsyncTask[Any]:
    """The task that the calling tool or node runs in. It raises a `LookupError` anywhere else."""
    if (task := TASK.get()) is None:
        raise LookupError(
            "there is no current task; call `current_task()` in a tool or a node of an agent that Muster is serving, "
            "and in a test run the agent with `muster.testing.Trial`"
        )
    return task


@contextlib.contextmanager
def serving(task: AsyncTask[Any]) -> Iterator[None]:
    token = TASK.set(task)
    try:
        yield
    finally:
        restore(TASK, token)
