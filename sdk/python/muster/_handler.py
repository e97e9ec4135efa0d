"""Runs a user's function for one job, and turns what it returns or raises into a `result` or `failure` line."""

import asyncio
import functools
import inspect
import operator
import traceback
from collections.abc import Callable
from typing import Any, get_args, get_origin, get_type_hints

from ._async_branches import AsyncBranches
from ._failure import Unreadable, failure_body, traceback_of
from ._job import Job, sending
from ._json import Misfit, as_text, to_json
from ._operations import Operation
from ._output import send_held
from ._plain import members
from ._process import exit_if_forked
from ._shapes import Shape
from ._task import AsyncTask, BaseTask, Task
from ._thread_branches import ThreadBranches
from ._values import STATES, Json, Message, Permanent, Reply, Unstated, from_json


class Handler:
    """A user's function for tasks or for messages, with the input and output types that its annotations name.

    One is made when the function is decorated, and it serves every job. `run` and `run_async` catch whatever the
    function raises, and return the line that ends the job.
    """

    def __init__(self, function: Callable[[Any], Any], *, is_for_messages: bool) -> None:
        self.function, self.is_for_messages = function, is_for_messages
        self.is_async = inspect.iscoroutinefunction(function)
        name = getattr(function, "__name__", repr(function))
        self.package = str(getattr(function, "__module__", "")).partition(".")[0]
        wanted = AsyncTask if self.is_async else Task
        signature = inspect.signature(function)
        hints = get_type_hints(function, include_extras=True)
        try:
            (parameter,) = signature.bind(None).arguments
        except TypeError:
            raise TypeError(f"`{name}` must take one argument, a `muster.{wanted.__name__}`") from None
        given = hints.get(parameter, Any)
        if given is not Any and (get_origin(given) or given) is not wanted:
            raise TypeError(f"the argument of `{name}` must be a `muster.{wanted.__name__}[...]`")
        # The function may return a union, and each member may be a bare output or a `Reply[Output]`.
        outputs = [
            type_argument(each) if Reply in (each, get_origin(each)) else each
            for each in members(hints.get("return", Any))
        ]
        self.input = Shape(Any if is_for_messages else type_argument(given))
        self.output = Shape(Any if is_for_messages or Any in outputs else functools.reduce(operator.or_, outputs))

    def run(self, job: Job) -> str:
        branches = ThreadBranches(job, self.package)
        try:
            task = Task(branches, self.read_input(job))
            with branches.entered():
                returned = self.function(task)
            return self.result_line(job, task, returned)
        except BaseException as error:
            return failure_line(job, error)
        finally:
            send_held(job)

    async def run_async(self, job: Job) -> str:
        loop, running = asyncio.get_running_loop(), asyncio.current_task()
        assert running is not None
        job.interrupt = lambda: loop.call_soon_threadsafe(running.cancel)
        branches = AsyncBranches(job, self.package)
        try:
            if job.is_cancelled:
                raise asyncio.CancelledError
            task = AsyncTask(branches, self.read_input(job))
            with branches.entered():
                returned = await self.function(task)
            return self.result_line(job, task, returned)
        except BaseException as error:
            return failure_line(job, error)
        finally:
            branches.close()
            send_held(job)

    def read_input(self, job: Job) -> Any:
        try:
            if self.is_for_messages:
                return from_json(Message, job.start["input"])
            return self.input.load(job.start["input"])
        except Misfit as misfit:
            raise Unreadable(*misfit.mismatches) from None

    def result_line(self, job: Job, task: BaseTask[Any], returned: Any) -> str:
        exit_if_forked(job.pid, None)
        if isinstance(returned, Operation):
            returned.close()
            raise Permanent(f"the handler returned the operation {returned.name!r}, and not its result; await it")
        if inspect.iscoroutine(returned):
            returned.close()
            raise Permanent("the handler returned a coroutine; await it in an `async def`")
        task._end_text()
        if self.is_for_messages:
            return job.line("result", {})
        reply = returned if isinstance(returned, Reply) else Reply(returned)
        with sending("the output"):
            body = {"output": self.output.dump(reply.output), "changes": {}}
        if task._turn is not None:
            body["turn"] = task._turn
        for state in STATES:
            before, after = job.start[state], getattr(task, state)
            if before == {} and type(after) is dict and not after:
                body["changes"][state] = {}
                continue
            with sending(f"`{state}`"):
                body["changes"][state] = state_changes(before, after)
        with sending("the reply"):
            notes = {"sources": as_strings(reply.sources), "caveats": as_strings(reply.caveats)}
            body |= to_json({"confidence": float(reply.confidence), **notes, "partial": bool(reply.partial)})
            if body["confidence"] == 1 and not isinstance(reply.confidence, Unstated):
                body["certain"] = True
            return job.line("result", body)


def type_argument(annotation: Any) -> Any:
    return next(iter(get_args(annotation)), Any)


def as_strings(notes: Any) -> list[str]:
    return [notes] if isinstance(notes, str) else [str(note) for note in notes]


def state_changes(before: Json, state: Json) -> Json:
    """The keys that have changed, with None for a deleted one. It compares JSON text, since in Python `True == 1`."""
    after = to_json(dict(state))
    changed = {key: value for key, value in after.items() if as_text(value) != as_text(before.get(key))}
    return {key: None for key in before if key not in after} | changed


def failure_line(job: Job, error: BaseException) -> str:
    exit_if_forked(job.pid, error)
    body = failure_body(error, is_cancelled=job.is_cancelled)
    if job.start.get("log") and not job.is_suspended and (text := traceback_of(error)):
        body["traceback"] = text
    line = job.line("failure", body)
    if job.is_suspended:
        # A future in one of these frames often holds the error, and that cycle would keep the handler's memory.
        traceback.clear_frames(error.__traceback__)
    return line
