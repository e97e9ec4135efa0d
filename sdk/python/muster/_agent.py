"""The `@muster.agent` decorator, and the `Agent` that it returns."""

import functools
import inspect
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

from . import _host
from ._handler import Handler
from ._json import printable
from ._output import track_output
from ._process import run_loop
from ._task import AsyncTask, Task
from ._values import Message

OnTask = Callable[[Task[Any]], object] | Callable[[AsyncTask[Any]], Awaitable[object]]
OnMessage = TypeVar(
    "OnMessage", bound=Callable[[Task[Message]], object] | Callable[[AsyncTask[Message]], Awaitable[object]]
)
MAX_VERSION_LENGTH = 128


class Agent:
    """What `@muster.agent` makes of a function.

    The decorator reads the function's annotations, which give the agent's input and output types. `on_message` may then
    add a handler for messages. The program calls `serve` last, or a test gives the agent to `muster.testing.Trial`.

    The function's docstring is the agent's description, unless the manifest gives one.
    """

    def __init__(self, function: OnTask, *, version: str | None = None) -> None:
        if version is not None:
            if not isinstance(version, str):
                raise TypeError(f'`version` must be a string, such as "3", and not {version!r}')
            if not 1 <= len(version) <= MAX_VERSION_LENGTH or printable(version) != version:
                raise ValueError(f"`version` must be text of 1 to {MAX_VERSION_LENGTH} characters")
        self._version = version
        self._description = docstring_of(function)
        self._handlers = {"task": Handler(function, is_for_messages=False)}

    def on_message(self, function: OnMessage) -> OnMessage:
        """Decorates the function that decides what to do with each message."""
        if "message" in self._handlers:
            raise TypeError("an agent has one handler of messages")
        self._handlers["message"] = Handler(function, is_for_messages=True)
        return function

    def serve(self) -> None:
        """Says that the agent is ready, and works until its host stops. Do any slow loading before this call.

        Started with `--contract accepts` or `--contract produces`, it prints that schema instead.
        """
        handler = self._handlers["task"]
        pipes = _host.PIPES
        schemas = {"accepts": handler.input.schema("validation"), "produces": handler.output.schema("serialization")}
        if pipes is None:
            if _host.CONTRACT is not None:
                sys.exit("--contract takes one word: `accepts` or `produces`")
            sys.exit('This is a Muster agent. Name it in muster.toml, as `worker = ["python3", "agent.py"]`.')
        if _host.IS_HOSTED:
            version = {} if self._version is None else {"version": self._version}
            description = {"description": self._description} if self._description else {}
            ready = {"messages": "message" in self._handlers, **version, **description, **schemas}
            track_output()
            worker = _host.Worker(pipes, self._handlers)
            run_loop(worker.serve(ready), on_end=worker.ending.set)
        else:
            pipes.writer.write(json.dumps(schemas[str(_host.CONTRACT)], indent=2).encode() + b"\n")
            pipes.writer.flush()


def docstring_of(function: object) -> str:
    # A partial has the docstring of its class, unless it has been given one.
    while isinstance(function, functools.partial) and "__doc__" not in vars(function):
        function = function.func
    text = getattr(function, "__doc__", None)
    return printable(inspect.cleandoc(text).strip()) if isinstance(text, str) else ""


@overload
def agent(function: OnTask, *, version: str | None = None) -> Agent: ...
@overload
def agent(*, version: str | None = None) -> Callable[[OnTask], Agent]: ...
def agent(function: OnTask | None = None, *, version: str | None = None) -> Agent | Callable[[OnTask], Agent]:
    """Makes an agent of `def f(task: Task[Input]) -> Output`, or of `async def f(task: AsyncTask[Input]) -> Output`.

    With `@muster.agent(version="3")`, each result records that version, and `muster runs retry` reuses no result of
    another version.
    """
    if function is None:
        return lambda function: Agent(function, version=version)
    return Agent(function, version=version)
