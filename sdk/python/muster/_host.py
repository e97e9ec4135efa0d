"""The worker's end of the protocol in docs/reference/workers.md."""

import asyncio
import contextlib
import io
import json
import os
import sys
import threading
from typing import BinaryIO, NamedTuple

from ._async_branches import track_tasks
from ._async_waits import track_primitives
from ._branches import owner, track_threads
from ._handler import Handler, failure_line
from ._job import Job
from ._json import as_text, printable
from ._values import Cached, Json

PROTOCOL = 1
EXPLAINED: set[str] = set()


class Pipes(NamedTuple):
    reader: BinaryIO
    writer: BinaryIO


def claim_pipes() -> Pipes:
    """Moves standard input and output to descriptors that no other code knows and no subprocess inherits."""
    pipes = Pipes(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    return pipes


def release_pipes(pipes: Pipes) -> None:
    """Runs in a forked child, which must not write to the host, nor keep the pipes open after the worker has died."""
    with open(os.devnull, "r+b") as nothing:
        for pipe in pipes:
            os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)


def contract_argument(arguments: list[str]) -> str | None:
    """The word after `--contract`, wherever that stands among the program's own arguments."""
    words = [word for each in arguments for word in (each.split("=", 1) if each.startswith("--contract=") else [each])]
    return [*words, ""][words.index("--contract") + 1] if "--contract" in words else None


def explain_breakpoint(*_: object, **__: object) -> None:
    """Stands in for pdb, which would find no terminal and fail the task."""
    frame = sys._getframe(1)
    place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    note = printable(f"breakpoint() at {place} is skipped; to stop there, start `muster dev --debug AGENT`")
    if note not in EXPLAINED:
        EXPLAINED.add(note)
        print(note, file=sys.stderr)
    # The log of a system that `muster run` has started is in a file, so whoever watches the run is told too.
    if branches := owner():
        branches.job.report("progress", {"fraction": None, "note": note})


def install_breakpoint_hook() -> None:
    if address := os.environ.pop("MUSTER_DEBUGGER", None):
        from ._debugger import install

        install(address)
    elif sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = explain_breakpoint


# The pipes are claimed on import, because code that runs before `serve`, such as the loading of a model, may print.
# The variable is removed, so that no subprocess takes itself for a worker.
IS_HOSTED = os.environ.pop("MUSTER_WORKER", None) is not None
CONTRACT = contract_argument(sys.argv[1:])
PIPES = claim_pipes() if IS_HOSTED or CONTRACT in ("accepts", "produces") else None
if IS_HOSTED:
    install_breakpoint_hook()


class Worker:
    """The process's connection to its host.

    `serve` writes the `ready` line, and then a thread gives each line from the host to `dispatch`. A task or a message
    becomes a `Job`, which `start_job` runs on a thread of its own, or on the event loop if its handler is async.
    `finish_job` writes the job's result or failure. When the host closes the input, every job is cancelled.
    """

    def __init__(self, pipes: Pipes, handlers: dict[str, Handler]) -> None:
        self.pipes, self.handlers = pipes, handlers
        self.jobs: dict[int, Job] = {}
        self.cache: dict[str, Cached] = {}
        self.write_lock = threading.RLock()
        """Reentrant, since a signal handler that prints may interrupt a write."""
        self.ending = threading.Event()
        """Set when the process is about to exit. A job that ends later writes no line, so it is started again."""

    def write(self, line: str) -> None:
        # A broken pipe means that the host is gone. The input then ends too, which stops the worker.
        with self.write_lock, contextlib.suppress(BrokenPipeError):
            self.pipes.writer.write(line.encode() + b"\n")
            self.pipes.writer.flush()

    async def serve(self, ready: Json) -> None:
        """Returns when the host closes the input."""
        loop, closed = asyncio.get_running_loop(), asyncio.Event()
        track_tasks(loop)
        track_primitives()
        track_threads()

        # This has its own thread, so that answers and cancels reach other handlers while a coroutine blocks the loop.
        def listen() -> None:
            try:
                for line in self.pipes.reader:
                    self.dispatch(line, loop)
            finally:
                for job in list(self.jobs.values()):
                    job.cancel()
                loop.call_soon_threadsafe(closed.set)

        os.register_at_fork(after_in_child=lambda: release_pipes(self.pipes))
        # The line feed ends whatever was printed before the pipes were claimed.
        self.write("\n" + as_text({"type": "ready", "protocol": PROTOCOL, "cache": True, **ready}))
        threading.Thread(target=listen, name="muster", daemon=True).start()
        await closed.wait()

    def dispatch(self, text: bytes, loop: asyncio.AbstractEventLoop) -> None:
        line: Json = json.loads(text)
        if handler := self.handlers.get(line["type"]):
            cached = {key: self.cache[digest] for key, digest in line.get("cached", {}).items()}
            self.start_job(handler, Job(line, self.write, cached), loop)
        elif line["type"] == "cache":
            # A new value suggests that few tasks still read the earlier ones, so their spare copies are freed.
            for earlier in self.cache.values():
                earlier.shrink()
            self.cache[line["digest"]] = Cached(text)
        elif line["type"] == "evict":
            del self.cache[line["digest"]]
        elif job := self.jobs.get(line.get("id", 0)):
            if line["type"] == "answer":
                job.answer(line)
            elif line["type"] == "cancel":
                job.cancel(is_suspension=bool(line.get("suspend")))

    def start_job(self, handler: Handler, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        async def run_async() -> None:
            try:
                line = await handler.run_async(job)
            except GeneratorExit as error:
                # When an awaited task raises this, Python closes the inner coroutines and raises it in the outermost.
                line = failure_line(job, error)
            self.finish_job(job, line)

        self.jobs[job.start["id"]] = job
        if handler.is_async:
            loop.call_soon_threadsafe(loop.create_task, run_async())
            return
        try:
            threading.Thread(target=lambda: self.finish_job(job, handler.run(job)), daemon=True).start()
        except RuntimeError as error:
            self.finish_job(job, failure_line(job, error))

    def finish_job(self, job: Job, line: str) -> None:
        del self.jobs[job.start["id"]]
        job.close()
        job.give_back()
        if not self.ending.is_set():
            self.write(line)
