"""Tells the host when every asyncio task of a handler waits for an operation."""

import asyncio
import contextlib
import functools
import weakref
from contextvars import Context
from typing import Any

from ._async_waits import (
    Futures,
    frames,
    has_callback,
    is_frameworks_wait,
    joined,
    own_primitive,
    parts,
    socket_handles,
)
from ._branches import FIRST_POLL, LAST_POLL, PAUSE_PER_OPERATION, Branches, owner
from ._job import Job
from ._values import CallFailed, Json

# A loop such as uvloop does not show its queue. There, the job must be quiet for this many turns, in which the end of a
# task reaches whoever awaits it.
QUIET_TURNS = 16


class AsyncBranches(Branches):
    """The branches of an async handler. Make it in the handler's asyncio task, and call `close` when that ends.

    While an operation is open, `look` runs after each turn of the loop in which one of the job's tasks has run. It
    examines only those tasks, and asks to be told when each wakes again, so its cost does not grow with the others.
    """

    def __init__(self, job: Job, package: str) -> None:
        super().__init__(job, package)
        self.loop = asyncio.get_running_loop()
        self.context = Context()
        """This object's own callbacks run in it, so that they are not taken for the job's."""
        self.tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self.unexamined: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self.waiters: dict[int, asyncio.Future[None]] = {}
        """By the number of its call: the future of each operation that a task awaits."""
        self.operations: set[asyncio.Future[None]] = set()
        """The values of `waiters`."""
        self.work: dict[asyncio.Future[Any], Futures] = {}
        """By task: the futures that it awaits which are neither operations nor tasks of the job."""
        self.watched: asyncio.Future[Any] | None = None
        self.listeners: set[asyncio.Task[Any]] = set()
        """The tasks that wait on an event or a queue, which a callback of a socket could wake."""
        self.is_look_due = False
        self.quiet_turns = 0
        self.timer: asyncio.TimerHandle | None = None
        self.poll = FIRST_POLL
        self.is_said = False
        self.next_line_at = 0.0
        running = asyncio.current_task()
        assert running is not None
        self.adopt(running)

    async def perform(self, method: str, params: Json) -> Any:
        """Asks for the operation, and returns the value of its answer."""
        if asyncio.get_running_loop() is not self.loop:
            return await asyncio.wrap_future(self.job.send(method, params)[1])
        if not self.has_operations:
            self.has_operations = True
            self.job.on_answer = self.on_answer
        number, answer = self.job.send(method, params)
        waiter = self.waiters[number] = self.loop.create_future()
        self.operations.add(waiter)
        self.changed()
        try:
            await waiter
        finally:
            self.operations.remove(self.waiters.pop(number))
        return answer.result()

    def on_answer(self, number: int) -> None:
        # The loop is closed if the worker is stopping.
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self.deliver, number, context=self.context)

    def deliver(self, number: int) -> None:
        if (waiter := self.waiters.get(number)) and not waiter.done():
            waiter.set_result(None)
        # The host takes any answer as the end of the wait.
        self.is_said = False
        self.changed()

    def adopt(self, task: asyncio.Task[Any]) -> None:
        self.tasks.add(task)
        self.woke(task)

    def woke(self, task: asyncio.Task[Any], _: object = None) -> None:
        self.work.pop(task, None)
        self.listeners.discard(task)
        self.unexamined.add(task)
        if self.is_said:
            self.is_said = False
            self.say_waiting([])
        self.changed()

    def add_work(self, future: asyncio.Future[Any]) -> None:
        """Counts a future as work even if no task awaits it."""
        self.work[future] = [future]
        future.add_done_callback(lambda _: self.work.pop(future, None), context=self.context)

    def changed(self, _: object = None) -> None:
        self.quiet_turns, self.poll = 0, FIRST_POLL
        self.look_soon()

    def look_soon(self) -> None:
        if self.waiters and not self.is_look_due:
            self.is_look_due = True
            self.loop.call_soon(self.look, context=self.context)

    def look_after(self, seconds: float) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.timer = self.loop.call_later(seconds, self.look_soon, context=self.context)

    def look(self) -> None:
        self.is_look_due = False
        if self.job.is_cancelled or self.is_said or not self.waiters:
            return
        tasks, self.unexamined = self.unexamined, weakref.WeakSet()
        for task in tasks:
            self.examine(task)
        if self.unexamined:
            self.look_soon()
        elif self.awaits_work():
            return
        elif self.may_run_soon():
            self.look_soon()
        elif self.may_be_woken():
            self.look_after(self.poll)
            self.poll = min(2 * self.poll, LAST_POLL)
        elif (early := self.next_line_at - self.loop.time()) > FIRST_POLL:
            self.look_after(early)
        else:
            self.is_said = True
            self.next_line_at = self.loop.time() + PAUSE_PER_OPERATION * len(self.waiters)
            self.say_waiting(list(self.waiters))

    def examine(self, task: asyncio.Task[Any]) -> None:
        if task.done():
            return
        waiter = getattr(task, "_fut_waiter", None)
        if waiter is None or waiter.done():
            self.unexamined.add(task)
            return
        if outside := self.outside_futures(task, waiter):
            self.work[task] = outside
        waiter.add_done_callback(functools.partial(self.woke, task), context=self.context)

    def outside_futures(self, task: asyncio.Task[Any], waiter: asyncio.Future[Any]) -> Futures:
        """What the task awaits, apart from operations and the job's other tasks."""
        if waiter in self.operations or waiter in self.tasks:
            return []
        chain = frames(task)
        if is_frameworks_wait(chain, self):
            return []
        frame = chain[-1] if chain else None
        if (primitive := own_primitive(frame, self)) is not None:
            if not isinstance(primitive, asyncio.Lock | asyncio.Semaphore):
                self.listeners.add(task)
            return []
        outside, awaited = [], joined(frame) or [waiter]
        while awaited:
            future = awaited.pop()
            if future.done() or future in self.tasks:
                continue
            if (inner := parts(future)) is None:
                outside.append(future)
            else:
                awaited += inner
        return outside

    def awaits_work(self) -> bool:
        """If so, this also arranges another look for when that work has ended."""
        while self.work:
            key, futures = self.work.popitem()
            while futures and futures[-1].done():
                futures.pop()
            if futures:
                self.work[key] = futures
                if self.watched is not futures[-1]:
                    self.watched = futures[-1]
                    self.watched.add_done_callback(self.changed, context=self.context)
                return True
        self.watched = None
        return False

    def may_run_soon(self) -> bool:
        """Whether a callback of the job is queued, such as the one by which `gather` learns that a task has ended."""
        if hasattr(self.loop, "_ready"):
            return has_callback(self.loop._ready, self)
        self.quiet_turns += 1
        return self.quiet_turns < QUIET_TURNS

    def may_be_woken(self) -> bool:
        """Whether the job has a thread, a checkpoint, a timer or a socket that is still at work."""
        if self.threads or self.submissions or self.checkpoints:
            return True
        if has_callback(getattr(self.loop, "_scheduled", ()), self):
            return True
        return bool(self.listeners) and has_callback(socket_handles(self.loop), self)

    def close(self) -> None:
        """Cancels the tasks that the handler has left behind, unless it has asked for no operation."""
        if self.timer is not None:
            self.timer.cancel()
        if self.has_operations:
            for task in set(self.tasks) - {asyncio.current_task(self.loop)}:
                task.cancel()


def track_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Makes the loop tell each job of the tasks that it creates. This leaves the task factory to the agent's author."""
    plain_create_task, plain_run_in_executor = loop.create_task, loop.run_in_executor

    def create_task(coroutine: Any, **keywords: Any) -> asyncio.Task[Any]:
        task = plain_create_task(coroutine, **keywords)
        if isinstance(branches := owner(keywords.get("context")), AsyncBranches):
            branches.adopt(task)
        return task

    def run_in_executor(*args: Any, **keywords: Any) -> asyncio.Future[Any]:
        future = plain_run_in_executor(*args, **keywords)
        if isinstance(branches := owner(), AsyncBranches):
            branches.add_work(future)
        return future

    def log_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # A handler that is suspended has not yet awaited all that it began, and a failed call is in the run's report.
        if "future" not in context or not isinstance(context.get("exception"), asyncio.CancelledError | CallFailed):
            loop.default_exception_handler(context)

    vars(loop).update(create_task=create_task, run_in_executor=run_in_executor)
    loop.set_exception_handler(log_error)
