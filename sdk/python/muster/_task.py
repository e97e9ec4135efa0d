"""What a handler is given: `Task` for a plain function, and `AsyncTask` for a coroutine."""

import asyncio
import contextlib
import copy
import inspect
import logging
import math
import numbers
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, overload

from ._arguments import Duration, by_annotations
from ._branches import WITHIN, Branches
from ._job import sending
from ._json import printable, to_json
from ._operations import IS_COLLECTING, Contender, First, Operation, Operations, collect
from ._shapes import Shape
from ._thread_branches import ThreadBranches
from ._values import Json, Kind, Memory, Message, Permanent, Team, from_json

T = TypeVar("T")
U = TypeVar("U")
Input = TypeVar("Input")


class BaseTask(Generic[Input]):
    """What `Task` and `AsyncTask` share. One is made for each call of a handler, and is of no use once that returns."""

    def __init__(self, branches: Branches, input: Input) -> None:
        start = branches.job.start
        self._job, self._branches = branches.job, branches
        self._checkpoint_locks: dict[str, Any] = {}
        self._checkpoint_uses: Counter[str] = Counter()
        self._turn: Any = None
        self._held_halves: dict[tuple[str, ...], str] = {}
        """By the checkpoints that it was emitted within: the first half of a surrogate pair, which ended a chunk."""
        self.input = input
        self.id: str = start["task_id"]
        """The same on every attempt, so it can be an idempotency key."""
        self.attempt: int = start["attempt"]
        self.run_id: str = start["run_id"]
        self.session_id: str | None = start["session_id"]
        self.is_replay: bool = start.get("replay", False)
        """Whether `muster replay` has sent the task. The handler must then skip any side effect of its own."""
        self.traceparent: str = start["traceparent"]
        """The span to put your own under, as a W3C header."""
        self.config: Any = start["config"]
        self.revision: Json | None = start["revision"]
        """Set when a revise loop has sent the work back."""
        self.team: Team | None = start["team"] and from_json(Team, start["team"])
        self.session_state: Json = copy_of(start["session_state"])
        """Change it in place, like the other two states. The changed keys are stored once the reply is accepted."""
        self.team_session_state: Json = copy_of(start["team_session_state"])
        self.workflow_session_state: Json = copy_of(start["workflow_session_state"])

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

    @property
    def is_suspended(self) -> bool:
        """Whether the handler is being dropped because it can only wait, to start again later from its top."""
        return self._job.is_suspended

    @cached_property
    def later(self) -> Operations:
        """Makes operations without asking for them, to give to `first` or `all`: `task.later.sleep("pause", "1h")`."""
        return Operations(self._branches)

    def progress(self, fraction: float | None = None, note: str = "") -> None:
        """Tells whoever watches the run how far the task is, from 0 to 1. It is not stored, and not awaited."""
        known = float(fraction) if fraction is not None and math.isfinite(fraction) else None
        self._job.report("progress", {"fraction": known, "note": printable(str(note))})

    def emit(self, text: str) -> None:
        """Streams a chunk of text to whoever watches the run. It is not awaited, and a resume does not repeat it.

        After a crash or a failed attempt, watchers drop the task's text, and get that of its checkpoints again.
        """
        if not isinstance(text, str):
            raise Permanent(f"`emit` takes a string, and got {text!r:.100}")
        within = WITHIN.get()
        text = self._held_halves.pop(within, "") + text
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._held_halves[within] = text[:-1], text[-1]
            if not text:
                return
        self._report("emit", {"text": printable(text)})

    def _end_text(self) -> None:
        """Emits a half whose other half has not come, as an escape."""
        if half := self._held_halves.pop(WITHIN.get(), ""):
            self._report("emit", {"text": printable(half)})

    @contextlib.contextmanager
    def _working_on(self, checkpoint: str) -> Iterator[None]:
        """The work's text is stored or dropped with its checkpoint, so none of it may be held back any longer."""
        with self._branches.inside_once(checkpoint):
            try:
                yield
                self._end_text()
            finally:
                self._held_halves.pop(WITHIN.get(), None)

    def record_usage(self, *, input_tokens: int = 0, output_tokens: int = 0, cost: float | None = None) -> None:
        """Counts one call of a model towards the run's usage. It is not awaited, and a resume does not repeat it."""
        tokens = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        for key, count in tokens.items():
            if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 0:
                raise Permanent(f"`{key}` must be a whole number of 0 or more, and is {count!r:.100}")
        if cost is not None and not (isinstance(cost, numbers.Real | Decimal) and 0 <= float(cost) < math.inf):
            raise Permanent(f"`cost` must be a number of 0 or more, and is {cost!r:.100}")
        with sending("the usage"):
            body = to_json({key: int(count) for key, count in tokens.items()})
        self._report("usage", body if cost is None else body | {"cost": float(cost)})

    def add_turn(self, value: object) -> None:
        """Sets what this task adds to the agent's `history`, if the run succeeds. It is not awaited."""
        with sending("the turn"):
            self._turn = to_json(value, by_type=by_annotations)

    def _report(self, kind: str, body: Json) -> None:
        # A `finally` that runs because of a suspension runs again after the resume.
        if not self._job.is_suspended:
            self._job.report(kind, body | {"within": list(WITHIN.get())})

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


def copy_of(state: Json) -> Json:
    """Most tasks have no state, and `deepcopy` is slow even for that."""
    return {} if state == {} else copy.deepcopy(state)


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

    def _perform(self, operation: Operation[Any]) -> Any:
        return operation if IS_COLLECTING.get() else self.all(operation)[0]

    @overload
    def call(self, name: str, target: str, input: object, *, of: type[T], undo: str | None = None) -> T: ...
    @overload
    def call(self, name: str, target: str, input: object, *, of: object = Any, undo: str | None = None) -> Any: ...
    def call(self, name: str, target: str, input: object, *, of: Any = Any, undo: str | None = None) -> Any:
        """Runs one of the agent's `calls` as the step `name`, and returns its output: as JSON, or as the type `of`.

        It raises `CallFailed` if the target fails. If the run does not succeed, `undo` is called to reverse it.

        Like every operation, it may suspend the handler, which then starts again from its top.
        """
        return self._perform(self.later.call(name, target, input, of=of, undo=undo))

    def sleep(self, name: str, duration: Duration) -> None:
        """Waits for a time: text such as "48h", a number of seconds, or a `timedelta`."""
        return self._perform(self.later.sleep(name, duration))  # type: ignore[no-any-return]

    @overload
    def wait_for(self, name: str, *, of: type[T], timeout: None = None) -> T: ...
    @overload
    def wait_for(self, name: str, *, of: type[T], timeout: Duration | None) -> T | None: ...
    @overload
    def wait_for(self, name: str, *, of: object = Any, timeout: Duration | None = None) -> Any: ...
    def wait_for(self, name: str, *, of: Any = Any, timeout: Duration | None = None) -> Any:
        """Takes the run's next signal that is called `name`, and returns its payload, or None at the timeout."""
        return self._perform(self.later.wait_for(name, of=of, timeout=timeout))

    @overload
    def ask(self, name: str, question: str, *, of: type[T], show: object = None, timeout: None = None) -> T: ...
    @overload
    def ask(
        self, name: str, question: str, *, of: type[T], show: object = None, timeout: Duration | None
    ) -> T | None: ...
    @overload
    def ask(
        self, name: str, question: str, *, of: object = Any, show: object = None, timeout: Duration | None = None
    ) -> Any: ...
    def ask(
        self, name: str, question: str, *, of: Any = Any, show: object = None, timeout: Duration | None = None
    ) -> Any:
        """Puts a question to a person, who sees `show` beside it. Returns the answer, or None at the timeout."""
        return self._perform(self.later.ask(name, question, of=of, show=show, timeout=timeout))

    def approve(self, name: str, tool: str, arguments: object, *, schema: Json | None = None) -> Any:
        """Has a person approve a call of `tool`. Returns the arguments as JSON, which they may edit to fit `schema`.

        A rejection raises `CallFailed` with the code `rejected`.
        """
        return self._perform(self.later.approve(name, tool, arguments, schema=schema))

    @overload
    def first(self, name: str, one: Operation[T], other: Operation[U], /) -> First[T | U]: ...
    @overload
    def first(self, name: str, /, *operations: Contender[Any]) -> First[Any]: ...
    def first(self, name: str, /, *operations: Contender[Any]) -> Any:
        """Starts all the operations, returns the first to end, and cancels the others. The winner is recorded.

        Make each with `task.later`, or give a function that only makes one, as in `lambda: task.sleep("late", "2d")`.
        """
        return self._perform(self.later.first(name, *operations))

    @overload
    def all(self, *operations: Operation[T]) -> list[T]: ...
    @overload
    def all(self, *operations: Contender[Any]) -> list[Any]: ...
    def all(self, *operations: Contender[Any]) -> list[Any]:
        """Runs the operations side by side, and returns their results in order. Make them as for `first`.

        It waits for all of them, and then raises the first failure in that order, so every replay sees the same one.
        """
        assert isinstance(self._branches, ThreadBranches)
        self._job.require_own_process()
        collected = collect("all", operations)
        answers = self._branches.perform([each._take() for each in collected])
        if self._job.is_suspended:
            raise asyncio.CancelledError
        return [each._read(answer.result()) for each, answer in zip(collected, answers, strict=True)]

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
            checkpoint = self._call("checkpoint", name=name, begin=True, within=WITHIN.get())
            if checkpoint is None:
                with self._working_on(name):
                    value = work()
                stored = checkpoint_json(name, shape, value)
                checkpoint = self._call("keep", name=name, value=stored, within=WITHIN.get())
            self._count_use(name)
        return shape.restore(checkpoint["value"])

    def recall(self, name: str, default: Any = None) -> Any:
        """The value of a checkpoint as JSON, or `default` if the task has none of this name."""
        checkpoint = self._call("checkpoint", name=name, within=WITHIN.get())
        return default if checkpoint is None else checkpoint["value"]

    def history(self, last: int | None = None) -> list[Any]:
        """What this agent's tasks in the session's earlier runs have given to `add_turn`, as JSON, oldest first."""
        return list(self._call("history", last=last))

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


class AsyncTask(BaseTask[Input], Operations):
    """One attempt, for a handler on the worker's event loop. It has the calls of `Task`, to be awaited."""

    async def _call(self, method: str, **params: Any) -> Any:
        return await asyncio.wrap_future(self._job.call(method, **params))

    async def all(self, *operations: Operation[T]) -> list[T]:
        """See `Task.all`. Unlike `asyncio.gather`, it raises the same failure in every replay."""
        results: list[Any] = await asyncio.gather(*collect("all", operations), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    @overload
    async def once(self, name: str, work: Callable[[], Awaitable[T] | T], *, of: type[T]) -> T: ...
    @overload
    async def once(self, name: str, work: Callable[[], object]) -> Any: ...
    async def once(self, name: str, work: Callable[[], object], *, of: Any = Any) -> Any:
        """See `Task.once`. What `work` returns is awaited if it can be."""
        shape = Shape(of)
        async with self._checkpoint_locks.setdefault(name, asyncio.Lock()):
            checkpoint = await self._call("checkpoint", name=name, begin=True, within=WITHIN.get())
            if checkpoint is None:
                with self._working_on(name):
                    made = work()
                    value = await made if inspect.isawaitable(made) else made
                stored = checkpoint_json(name, shape, value)
                checkpoint = await self._call("keep", name=name, value=stored, within=WITHIN.get())
            self._count_use(name)
        return shape.restore(checkpoint["value"])

    async def recall(self, name: str, default: Any = None) -> Any:
        """See `Task.recall`."""
        checkpoint = await self._call("checkpoint", name=name, within=WITHIN.get())
        return default if checkpoint is None else checkpoint["value"]

    async def history(self, last: int | None = None) -> list[Any]:
        """See `Task.history`."""
        return list(await self._call("history", last=last))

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
