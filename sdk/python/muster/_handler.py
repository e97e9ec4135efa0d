"""Runs a user's function for one job, and turns whatever it does into the job's last line."""

import asyncio
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, get_args, get_origin, get_type_hints

from ._failure import Unreadable, report
from ._job import Job, sending
from ._json import Misfit, as_text, to_json
from ._plain import members
from ._process import exit_if_forked
from ._shapes import Shape
from ._task import AsyncTask, BaseTask, Task
from ._values import STATES, Json, Message, Permanent, Reply, read


class Handler:
    def __init__(self, function: Callable[[Any], Any], *, of_messages: bool) -> None:
        self.function, self.of_messages = function, of_messages
        self.is_async = inspect.iscoroutinefunction(function)
        name, wanted = getattr(function, "__name__", repr(function)), AsyncTask if self.is_async else Task
        signature, hints = inspect.signature(function), get_type_hints(function, include_extras=True)
        try:
            (parameter,) = signature.bind(None).arguments
        except TypeError:
            raise TypeError(f"`{name}` must take one argument, a `muster.{wanted.__name__}`") from None
        given = hints.get(parameter, Any)
        if given is not Any and (get_origin(given) or given) is not wanted:
            raise TypeError(f"the argument of `{name}` must be a `muster.{wanted.__name__}[...]`")
        outputs = [
            inner(each) if Reply in (each, get_origin(each)) else each for each in members(hints.get("return", Any))
        ]
        self.input = Shape(Any if of_messages else inner(given))
        self.output = Shape(Any if of_messages or Any in outputs else functools.reduce(operator.or_, outputs))

    def run(self, job: Job) -> str:
        try:
            task = Task(job, self.read_input(job))
            return self.result(job, task, self.function(task))
        except BaseException as error:
            return failure(job, error)

    async def run_async(self, job: Job) -> str:
        loop, running = asyncio.get_running_loop(), asyncio.current_task()
        assert running is not None
        job.interrupt = lambda: loop.call_soon_threadsafe(running.cancel)
        try:
            if job.is_cancelled:
                raise asyncio.CancelledError
            task = AsyncTask(job, self.read_input(job))
            return self.result(job, task, await self.function(task))
        except BaseException as error:
            return failure(job, error)

    def read_input(self, job: Job) -> Any:
        try:
            return read(Message, job.start["input"]) if self.of_messages else self.input.load(job.start["input"])
        except Misfit as misfit:
            raise Unreadable(*misfit.mismatches) from None

    def result(self, job: Job, task: BaseTask[Any], returned: Any) -> str:
        exit_if_forked(job.pid, None)
        if inspect.iscoroutine(returned):
            returned.close()
            raise Permanent("the handler returned a coroutine; await it in an `async def`")
        if self.of_messages:
            return job.line("result", {})
        reply = returned if isinstance(returned, Reply) else Reply(returned)
        with sending("the output"):
            body = {"output": self.output.dump(reply.output), "changes": {}}
        for state in STATES:
            with sending(f"`{state}`"):
                body["changes"][state] = changes(job.start[state], getattr(task, state))
        with sending("the reply"):
            notes = {"sources": listed(reply.sources), "caveats": listed(reply.caveats)}
            body |= to_json({"confidence": float(reply.confidence), **notes, "partial": bool(reply.partial)})
            return job.line("result", body)


def inner(annotation: Any) -> Any:
    return next(iter(get_args(annotation)), Any)


def listed(notes: Any) -> list[str]:
    return [notes] if isinstance(notes, str) else [str(note) for note in notes]


def changes(before: Json, state: Json) -> Json:
    """Compares text, since Python holds True equal to 1."""
    after = to_json(dict(state))
    changed = {key: value for key, value in after.items() if as_text(value) != as_text(before.get(key))}
    return {key: None for key in before if key not in after} | changed


def failure(job: Job, error: BaseException) -> str:
    exit_if_forked(job.pid, error)
    return job.line("failure", report(error, is_cancelled=job.is_cancelled))
