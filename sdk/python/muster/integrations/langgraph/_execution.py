"""What the wrappers around LangChain's models and tools need to know of the task that they are called in."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar
from uuid import uuid4

from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._constants import CONFIG_KEY_RUNTIME
from langgraph.checkpoint.serde.base import SerializerProtocol

from ..._branches import restore
from ..._task import AsyncTask, Task
from ..._values import Json
from ._journal import Journal
from ._text import Stream

T = TypeVar("T")

# While this is None, the wrappers do nothing.
EXECUTION: ContextVar["Execution | None"] = ContextVar("muster_langgraph_execution", default=None)
ENCLOSING_TOOL: ContextVar[str] = ContextVar("muster_langgraph_enclosing_tool", default="")


class Execution:
    """One start of a task, from the reading of its log until it ends or is superseded."""

    def __init__(self, task: AsyncTask[Any], journal: Journal, serde: SerializerProtocol, *, streams: bool) -> None:
        self.journal, self.log, self.serde = journal, journal.log, serde
        self.task, self.blocking = AsyncTask(task._branches, None), Task(task._branches, None)
        # A node that starts again after an interrupt uses its checkpoints a second time, which is no mistake.
        self.log.used.watch(self.task, warns_of_reuse=False)
        self.log.used.watch(self.blocking, warns_of_reuse=False)
        self.stream = Stream(self.blocking, self.log)
        self.streams = streams
        self.lock = threading.Lock()
        self.taken: set[tuple[str, int, int]] = set()
        self.loop = asyncio.get_running_loop()
        self.running_tools: set[asyncio.Task[Any]] = set()
        self.interrupts: dict[str, dict[str, Json]] = {}
        """The open questions of each interrupt. Of those in one node, LangGraph itself reports only the first."""
        self.edited_tools: dict[str, list[Any]] = {}
        """By a tool call's key: its name, and the arguments that a person has put in place of the model's."""
        self.nodes: dict[str, Mapping[str, Any]] = {}
        """The nodes of the graph and of each subgraph that has begun, by namespace."""
        self.model_errors: list[Exception] = []

    def begin_invocation(self) -> None:
        """Unfinished nodes now start again from their top, and must find their calls under the same keys."""
        self.taken, self.interrupts = set(), {}

    @contextlib.contextmanager
    def call_key(self, request: object, *, attempt: int = 0) -> Iterator[str]:
        """The key of a call: its node, what it asks, and how often the node has asked the very same in `attempt`.

        It does not depend on the order of calls that run side by side. A call that fails is not counted.
        """
        base = digest(current_node(), ENCLOSING_TOOL.get(), request)
        with self.lock:
            number = next(each for each in itertools.count() if (base, attempt, each) not in self.taken)
            self.taken.add((base, attempt, number))
        try:
            yield digest(base, number)
        except BaseException:
            self.taken.discard((base, attempt, number))
            raise


def current_node() -> str:
    """What tells this execution of a node from every other. It is the same after a crash."""
    config = var_child_runnable_config.get() or {}
    namespace = config.get("configurable", {}).get("checkpoint_ns")
    # Code that drops the node's config gets a key that nothing else has, so its call is never mistaken for another.
    return str(namespace or config.get("metadata", {}).get("langgraph_checkpoint_ns") or uuid4())


def node_attempt() -> int:
    """Which try of its `RetryPolicy` the current node is in."""
    config = var_child_runnable_config.get() or {}
    info = getattr(config.get("configurable", {}).get(CONFIG_KEY_RUNTIME), "execution_info", None)
    return int(info.node_attempt) if info else 0


def digest(*parts: object) -> str:
    """32 hexadecimal digits, which is the form that LangGraph requires of an interrupt's id."""
    return hashlib.sha256(json.dumps(parts, skipkeys=True, default=stable_form).encode()).hexdigest()[:32]


def stable_form(value: object) -> object:
    """Leaves out what differs between two executions of a node: a message's id, an address, the order of a set."""
    if isinstance(value, BaseMessage):
        calls = [[call["name"], call["args"], call["id"]] for call in getattr(value, "tool_calls", ())]
        return [value.type, value.name, value.content, calls, getattr(value, "tool_call_id", None)]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        restore(variable, token)
