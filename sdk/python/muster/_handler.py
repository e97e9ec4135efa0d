"""Runs a user's function for one job, and turns whatever it does into the job's last line."""

import asyncio
import functools
import inspect
import operator
import traceback
from collections.abc import Callable
from typing import Any, get_args, get_origin, get_type_hints

from ._job import Job
from ._shapes import Misfit, Shape, encode, members
from ._task import AsyncTask, BaseTask, Task
from ._values import STATES, Failure, Json, Message, Permanent, Reply, read


class Unreadable(Exception):
    """The input is not of the handler's type. Unlike a `Misfit` inside the handler, this is the sender's fault."""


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
            raise Unreadable(misfit) from None

    def result(self, job: Job, task: BaseTask[Any], returned: Any) -> str:
        if inspect.iscoroutine(returned):
            returned.close()
            raise Permanent("the handler returned a coroutine; await it in an `async def`")
        if self.of_messages:
            return job.line("result", {})
        reply = returned if isinstance(returned, Reply) else Reply(returned)
        try:
            body = {
                "output": self.output.dump(reply.output),
                "confidence": float(reply.confidence),
                "sources": listed(reply.sources),
                "caveats": listed(reply.caveats),
                "partial": bool(reply.partial),
                "changes": {state: changes(job.start[state], getattr(task, state)) for state in STATES},
            }
            return job.line("result", body)
        except (TypeError, ValueError, RecursionError) as error:
            raise Permanent(f"the reply cannot be sent: {error}") from error


def inner(annotation: Any) -> Any:
    return next(iter(get_args(annotation)), Any)


def listed(notes: Any) -> list[str]:
    return [notes] if isinstance(notes, str) else [str(note) for note in notes]


def changes(before: Json, after: Json) -> Json:
    """Compares text, since Python holds True equal to 1."""
    changed = {key: value for key, value in after.items() if encode(value) != encode(before.get(key))}
    return {key: None for key in before if key not in after} | changed


def failure(job: Job, error: BaseException) -> str:
    body: Json = {"class": "permanent" if isinstance(error, Permanent) else "retryable", "code": "agent_error"}
    message = str(error)
    if isinstance(error, Failure):
        body["code"] = str(error.code)
    elif isinstance(error, Unreadable):
        keys = ("path", "expected", "actual")
        mismatches = [dict(zip(keys, each, strict=True)) for each in error.args[0].mismatches]
        body = {"class": "contract_violation", "code": "contract_violation", "mismatches": mismatches}
    elif job.is_cancelled and isinstance(error, asyncio.CancelledError):
        body["code"], message = "cancelled", "the task was cancelled"
    else:
        traceback.print_exception(error)
        where = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {message[:3000]} ({where.filename}, line {where.lineno})"
    # A file name can hold half a surrogate pair, which JSON readers refuse.
    return job.line("failure", body | {"message": message[:4000].encode(errors="replace").decode()})
