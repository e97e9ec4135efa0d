"""What a handler is given: `Task` for a plain function, and `AsyncTask` for a coroutine."""

import asyncio
import copy
import inspect
import logging
import math
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, overload

from ._job import Job
from ._json import printable
from ._shapes import Shape
from ._values import Json, Kind, Memory, Message, Permanent, Team, from_json

T = TypeVar("T")
Input = TypeVar("Input")


class BaseTask(Generic[Input]):
    """What `Task` and `AsyncTask` share. One is made for each call of a handler, and is of no use once that returns."""

    def __init__(self, job: Job, input: Input) -> None:
        start = job.start
        self._job = job
        self._checkpoint_locks: dict[str, Any] = {}
        self._checkpoint_uses: Counter[str] = Counter()
        self.input = input
        self.id: str = start["task_id"]
        """The same on every attempt, so it can be an idempotency key."""
        self.attempt: int = start["attempt"]
        self.run_id: str = start["run_id"]
        self.session_id: str | None = start["session_id"]
        self.traceparent: str = start["traceparent"]
        """The span to put your own under, as a W3C header."""
        self.config: Any = start["config"]
        self.revision: Json | None = start["revision"]
        """Set when a revise loop has sent the work back."""
        self.team: Team | None = start["team"] and from_json(Team, start["team"])
        self.session_state: Json = copy.deepcopy(start["session_state"])
        """Change it in place, like the other two states. The changed keys are stored once the reply is accepted."""
        self.team_session_state: Json = copy.deepcopy(start["team_session_state"])
        self.workflow_session_state: Json = copy.deepcopy(start["workflow_session_state"])

    @cached_property
    def request(self) -> Any:
        """The input of the run, or None if the agent's table has `request = false`."""
        return self._job.value("request")

    @cached_property
    def steps(self) -> Json:
        """By step id: the steps that this one needs, directly or not."""
        return self._job.value("steps") or {}

    @property
    def is_cancelled(self) -> bool:
        """Whether the task was cancelled, has timed out or is over. Its calls then raise `asyncio.CancelledError`."""
        return self._job.is_cancelled

    def progress(self, fraction: float | None = None, note: str = "") -> None:
        """Tells whoever watches the run how far the task is, from 0 to 1. It is not stored, and not awaited."""
        known = float(fraction) if fraction is not None and math.isfinite(fraction) else None
        self._job.progress(known, printable(str(note)))

    def _count_use(self, name: str) -> None:
        """Warns when a checkpoint's name is used twice.

        Call it only once the checkpoint has a value, so that a second try after its work has raised does not count.
        """
        self._checkpoint_uses[name] += 1
        if self._checkpoint_uses[name] == 2:
            warning = (
                f"the checkpoint {name!r} is used again, so it gives its first value and does no work; "
                "give each piece of work a name of its own, as by adding its index"
            )
            logging.getLogger("muster").warning("warning: %s", warning)
            self.progress(note=f"warning: {warning}")


def checkpoint_json(name: str, shape: Shape, value: object) -> Any:
    try:
        return shape.store(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise Permanent(f"the checkpoint {name!r} cannot be kept: {error}") from None


def talk_params(to: str, content: str, kind: Kind | None, reply_to: str | None) -> Json:
    return {"to": to, "content": content, "kind": kind or ("reply" if reply_to else "inform"), "reply_to": reply_to}


class Task(BaseTask[Input]):
    """One attempt, for a handler that has a thread of its own. Its calls block."""

    def _call(self, method: str, **params: Any) -> Any:
        return self._job.call(method, **params).result()

    @overload
    def once(self, name: str, work: Callable[[], T], *, of: type[T]) -> T: ...
    @overload
    def once(self, name: str, work: Callable[[], object]) -> Any: ...
    def once(self, name: str, work: Callable[[], object], *, of: Any = Any) -> Any:
        """Stores what `work` returns, and gives it back in later attempts: as JSON, or as the type `of`.

        A value that would not come back the same is a `Permanent` failure. Each piece of work needs its own `name`.
        """
        shape = Shape(of)
        with self._checkpoint_locks.setdefault(name, threading.RLock()):
            checkpoint = self._call("checkpoint", name=name)
            if checkpoint is None:
                checkpoint = self._call("keep", name=name, value=checkpoint_json(name, shape, work()))
            self._count_use(name)
        return shape.restore(checkpoint["value"])

    def talk(
        self,
        to: str,
        content: str,
        *,
        kind: Kind | None = None,
        reply_to: str | None = None,
        after_seconds: float | None = None,
        after_ticks: int | None = None,
        at_tick: int | None = None,
    ) -> Message:
        """Queues a message, or raises a `Failure` whose `code` says why not. A retry does not send it again."""
        when = {"after_seconds": after_seconds, "after_ticks": after_ticks, "at_tick": at_tick}
        return from_json(Message, self._call("talk", **talk_params(to, content, kind, reply_to), **when))

    def await_reply(self, question: Message, timeout: float) -> Message | None:
        """The first reply, or None after `timeout` seconds. The task's own timeout is paused meanwhile."""
        reply = self._call("await_reply", question=question.id, timeout_seconds=timeout)
        return None if reply is None else from_json(Message, reply)

    def memories(self) -> list[Memory]:
        """Everything that this agent has kept, oldest first."""
        return [from_json(Memory, memory) for memory in self._call("memories")]

    def mark(self, message_id: str, status: Literal["verified", "refuted"]) -> Memory:
        """Records that this agent has verified or refuted one of its memories."""
        return from_json(Memory, self._call("mark", message_id=message_id, status=status))

    def tick(self) -> int:
        """The current tick of the system's logical clock."""
        return int(self._call("tick"))

    def remember(self: "Task[Message]") -> Memory:
        """In the handler of a message: keeps it as a memory, which is unverified."""
        return from_json(Memory, self._call("remember"))

    def start(self: "Task[Message]", target: str, input: object) -> str:
        """In the handler of a message: starts a run of one of the agent's `may_start`, and returns its id."""
        return str(self._call("start", target=target, input=input))


class AsyncTask(BaseTask[Input]):
    """One attempt, for a handler on the worker's event loop. It has the calls of `Task`, to be awaited."""

    async def _call(self, method: str, **params: Any) -> Any:
        return await asyncio.wrap_future(self._job.call(method, **params))

    @overload
    async def once(self, name: str, work: Callable[[], Awaitable[T] | T], *, of: type[T]) -> T: ...
    @overload
    async def once(self, name: str, work: Callable[[], object]) -> Any: ...
    async def once(self, name: str, work: Callable[[], object], *, of: Any = Any) -> Any:
        """See `Task.once`. What `work` returns is awaited if it can be."""
        shape = Shape(of)
        async with self._checkpoint_locks.setdefault(name, asyncio.Lock()):
            checkpoint = await self._call("checkpoint", name=name)
            if checkpoint is None:
                made = work()
                value = await made if inspect.isawaitable(made) else made
                checkpoint = await self._call("keep", name=name, value=checkpoint_json(name, shape, value))
            self._count_use(name)
        return shape.restore(checkpoint["value"])

    async def talk(
        self,
        to: str,
        content: str,
        *,
        kind: Kind | None = None,
        reply_to: str | None = None,
        after_seconds: float | None = None,
        after_ticks: int | None = None,
        at_tick: int | None = None,
    ) -> Message:
        """See `Task.talk`."""
        when = {"after_seconds": after_seconds, "after_ticks": after_ticks, "at_tick": at_tick}
        return from_json(Message, await self._call("talk", **talk_params(to, content, kind, reply_to), **when))

    async def await_reply(self, question: Message, timeout: float) -> Message | None:
        """See `Task.await_reply`."""
        reply = await self._call("await_reply", question=question.id, timeout_seconds=timeout)
        return None if reply is None else from_json(Message, reply)

    async def memories(self) -> list[Memory]:
        """See `Task.memories`."""
        return [from_json(Memory, memory) for memory in await self._call("memories")]

    async def mark(self, message_id: str, status: Literal["verified", "refuted"]) -> Memory:
        """See `Task.mark`."""
        return from_json(Memory, await self._call("mark", message_id=message_id, status=status))

    async def tick(self) -> int:
        """See `Task.tick`."""
        return int(await self._call("tick"))

    async def remember(self: "AsyncTask[Message]") -> Memory:
        """See `Task.remember`."""
        return from_json(Memory, await self._call("remember"))

    async def start(self: "AsyncTask[Message]", target: str, input: object) -> str:
        """See `Task.start`."""
        return str(await self._call("start", target=target, input=input))
