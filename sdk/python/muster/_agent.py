"""The decorator, and the program that it makes of a function."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from . import _host
from ._handler import Handler
from ._task import AsyncTask, Task
from ._values import Message

OnTask = Callable[[Task[Any]], object] | Callable[[AsyncTask[Any]], Awaitable[object]]
OnMessage = TypeVar(
    "OnMessage", bound=Callable[[Task[Message]], object] | Callable[[AsyncTask[Message]], Awaitable[object]]
)


class Agent:
    """What `@muster.agent` makes of a function."""

    def __init__(self, function: OnTask) -> None:
        self._handlers = {"task": Handler(function, of_messages=False)}

    def on_message(self, function: OnMessage) -> OnMessage:
        """Decorates the function that decides what to do with each message."""
        if "message" in self._handlers:
            raise TypeError("an agent has one handler of messages")
        self._handlers["message"] = Handler(function, of_messages=True)
        return function

    def serve(self) -> None:
        """Says that the agent is ready, and works until its host stops. Load whatever is slow before this.

        Started with `--contract accepts` or `--contract produces`, it prints that schema instead.
        """
        handler, pipes = self._handlers["task"], _host.PIPES
        schemas = {"accepts": handler.input.schema("validation"), "produces": handler.output.schema("serialization")}
        if pipes is None:
            sys.exit('This is a Muster agent. Name it in muster.toml, as `worker = ["python3", "agent.py"]`.')
        if _host.IS_HOSTED:
            ready = {"messages": "message" in self._handlers, **schemas}
            asyncio.run(_host.Worker(pipes, self._handlers).serve(ready))
        elif len(sys.argv) == 3 and sys.argv[2] in schemas:
            pipes.writer.write(json.dumps(schemas[sys.argv[2]], indent=2).encode() + b"\n")
            pipes.writer.flush()
        else:
            sys.exit("--contract takes one word: `accepts` or `produces`")


def agent(function: OnTask) -> Agent:
    """Makes an agent of `def f(task: Task[Input]) -> Output`, or of `async def f(task: AsyncTask[Input]) -> Output`."""
    return Agent(function)
