"""A stub for an agent, which runs in the test's process and takes its tasks from a real host."""

import asyncio
import contextlib
import copy
import inspect
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, get_origin, get_type_hints

from ._agent import Agent
from ._async_branches import track_tasks
from ._async_waits import track_primitives
from ._branches import track_threads
from ._failure import leaves, type_and_message
from ._handler import Handler
from ._host import PROTOCOL, Pipes, Worker
from ._job import Job
from ._json import as_text
from ._process import run_loop
from ._shapes import Shape
from ._task import AsyncTask, Task
from ._values import Failure, Permanent

# The worker that the host starts. It only copies bytes between its standard streams and the test's port.
RELAY = """
import os, socket, sys, threading
test = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
test.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
def to_test():
    try:
        while data := os.read(0, 65536):
            test.sendall(data)
    finally:
        os._exit(0)
threading.Thread(target=to_test, daemon=True).start()
while data := test.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""


class AgentStub:
    """What a system runs in place of one agent. Get it from `System.stubs`."""

    def __init__(self, name: str, behaviour: object) -> None:
        self.calls: list[Any] = []
        """The input of each attempt, as JSON, in the order of arrival."""
        self._name, self._first = name, behaviour
        self._takes_messages = isinstance(behaviour, Agent) and "message" in behaviour._handlers
        self._handlers: dict[str, Handler] = {}
        self._attempts: set[tuple[str, int]] = set()
        self._mistakes: list[BaseException] = []
        self.set(behaviour)

    def set(self, behaviour: object) -> None:
        """Changes the stub for later tasks: to an output, a `Failure`, a function of the input, or an agent."""
        handlers = behaviour._handlers if isinstance(behaviour, Agent) else {"task": as_handler(behaviour)}
        if "message" in handlers and not self._takes_messages:
            raise TypeError(f"only if the first stub for `{self._name}` has an `on_message` can a later one have it")
        self._handlers.update({kind: self._watched(handler) for kind, handler in handlers.items()})

    def _reset(self) -> None:
        self.calls, self._attempts, self._mistakes = [], set(), []
        self.set(self._first)

    def _watched(self, handler: Handler) -> Handler:
        """A copy of the handler that notes its exceptions for the test."""
        function = handler.function

        def run(task: Any) -> Any:
            with self._noting_mistakes():
                return function(task)

        async def run_async(task: Any) -> Any:
            with self._noting_mistakes():
                return await function(task)

        watched = copy.copy(handler)
        watched.function = run_async if handler.is_async else run
        return watched

    @contextlib.contextmanager
    def _noting_mistakes(self) -> Iterator[None]:
        # A handler that outlives its test must not fail the next one.
        mistakes = self._mistakes
        try:
            yield
        except BaseException as error:
            if all(isinstance(leaf, Failure | asyncio.CancelledError | GeneratorExit) for leaf in leaves(error)):
                raise
            mistakes.append(error)
            raise Permanent(f"the stub for `{self._name}` raised {type_and_message(error, 3000)}") from None

    def _record(self, job: Job) -> None:
        # A handler that was suspended starts again with the same task and attempt.
        attempt = (job.start["task_id"], job.start["attempt"])
        if job.start["type"] == "task" and attempt not in self._attempts:
            self._attempts.add(attempt)
            self.calls.append(copy.deepcopy(job.start["input"]))

    @contextlib.contextmanager
    def _serving(self) -> Iterator[list[str]]:
        """Gives the command of a worker that passes its jobs to this stub."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address, is_stopping = listener.getsockname(), threading.Event()

            def accept() -> None:
                # The host starts another worker if a handler has ignored its cancellation.
                while True:
                    connection, _ = listener.accept()
                    if is_stopping.is_set():
                        return connection.close()
                    threading.Thread(target=StubWorker(self, connection).run, name="muster-stub", daemon=True).start()

            acceptor = threading.Thread(target=accept, name="muster-stub", daemon=True)
            acceptor.start()
            try:
                yield [sys.executable, "-I", "-S", "-c", RELAY, str(address[1])]
            finally:
                is_stopping.set()
                socket.create_connection(address).close()
                acceptor.join()


class StubWorker(Worker):
    """A worker on a socket. Unlike a worker that has a process to itself, it must leave nothing behind when it ends."""

    def __init__(self, stub: AgentStub, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(Pipes(connection.makefile("rb"), connection.makefile("wb")), stub._handlers)
        self.stub, self.connection = stub, connection

    def run(self) -> None:
        try:
            run_loop(self.serve({"messages": self.stub._takes_messages}), on_end=self.ending.set)
        finally:
            with self.write_lock, contextlib.suppress(OSError), self.connection, self.pipes.reader:
                self.pipes.writer.close()

    async def serve(self, ready: dict[str, Any]) -> None:
        loop = asyncio.get_running_loop()
        track_tasks(loop)
        track_primitives()
        track_threads()
        self.write(as_text({"type": "ready", "protocol": PROTOCOL, **ready}))
        closed = asyncio.Event()

        def listen() -> None:
            try:
                with contextlib.suppress(ConnectionError):
                    for line in self.pipes.reader:
                        if line.endswith(b"\n"):
                            self.dispatch(line, loop)
            finally:
                for job in list(self.jobs.values()):
                    job.cancel()
                loop.call_soon_threadsafe(closed.set)

        threading.Thread(target=listen, name="muster-stub", daemon=True).start()
        await closed.wait()

    def write(self, line: str) -> None:
        # A handler may go on after the system has stopped, and the socket is then closed.
        with contextlib.suppress(ConnectionError, ValueError):
            super().write(line)

    def start_job(self, handler: Handler, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        self.stub._record(job)
        super().start_job(handler, job, loop)


def as_handler(behaviour: Any) -> Handler:
    """The handler for a stub that is not an agent."""

    def run(task: Any) -> Any:
        if isinstance(behaviour, BaseException):
            raise behaviour
        return behaviour(task.input) if callable(behaviour) else behaviour

    async def run_async(task: Any) -> Any:
        return await behaviour(task.input)

    handler = Handler(run_async if inspect.iscoroutinefunction(behaviour) else run, is_for_messages=False)
    if inspect.isfunction(behaviour) or inspect.ismethod(behaviour):
        handler.input = Shape(input_type(behaviour))
    return handler


def input_type(function: Callable[..., Any]) -> Any:
    try:
        (parameter,) = inspect.signature(function).bind(None).arguments
    except TypeError:
        raise TypeError(f"the stub `{function.__name__}` must take one argument, the agent's input") from None
    annotation = get_type_hints(function, include_extras=True).get(parameter, Any)
    if (get_origin(annotation) or annotation) in (Task, AsyncTask):
        raise TypeError(f"the stub `{function.__name__}` takes a task, so decorate it with `@muster.agent`")
    return annotation
