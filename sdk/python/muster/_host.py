"""The worker's end of the protocol in docs/reference/workers.md."""

import asyncio
import contextlib
import io
import json
import os
import sys
import threading
from typing import BinaryIO, NamedTuple

from ._handler import Handler, failure
from ._job import Job
from ._json import as_text
from ._values import Cached, Json

PROTOCOL = 1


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
    """For a forked child, which must not write to the host, nor hide from it that the worker has died."""
    with open(os.devnull, "r+b") as nothing:
        for pipe in pipes:
            os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)


def contract_asked(arguments: list[str]) -> str | None:
    """The word after `--contract`, wherever that stands among the program's own arguments."""
    words = [word for each in arguments for word in (each.split("=", 1) if each.startswith("--contract=") else [each])]
    return [*words, ""][words.index("--contract") + 1] if "--contract" in words else None


# On import, since loading a model prints too. The variable goes, so that no subprocess takes itself for a worker.
IS_HOSTED = os.environ.pop("MUSTER_WORKER", None) is not None
CONTRACT = contract_asked(sys.argv[1:])
PIPES = claim_pipes() if IS_HOSTED or CONTRACT in ("accepts", "produces") else None


class Worker:
    def __init__(self, pipes: Pipes, handlers: dict[str, Handler]) -> None:
        self.pipes, self.handlers = pipes, handlers
        self.jobs: dict[int, Job] = {}
        self.cache: dict[str, Cached] = {}
        self.writing = threading.Lock()
        self.ending = threading.Event()
        """Set when the process is about to exit. A job that this cuts short has no answer; the host starts it again."""

    def write(self, line: str) -> None:
        # If the host is gone, the end of the input follows.
        with self.writing, contextlib.suppress(BrokenPipeError):
            self.pipes.writer.write(line.encode() + b"\n")
            self.pipes.writer.flush()

    async def serve(self, ready: Json) -> None:
        """Returns when the host closes the input."""
        loop, closed = asyncio.get_running_loop(), asyncio.Event()

        # On a thread, so that a coroutine that blocks keeps no answer or cancel from the other handlers.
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
            self.begin(handler, Job(line, self.write, cached), loop)
        elif line["type"] == "cache":
            # Work moves on, and earlier values no longer need a copy for each of many tasks.
            for earlier in self.cache.values():
                earlier.shrink()
            self.cache[line["digest"]] = Cached(text)
        elif line["type"] == "evict":
            del self.cache[line["digest"]]
        elif job := self.jobs.get(line.get("id", 0)):
            if line["type"] == "answer":
                job.answer(line)
            elif line["type"] == "cancel":
                job.cancel()

    def begin(self, handler: Handler, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        async def run_async() -> None:
            try:
                line = await handler.run_async(job)
            except GeneratorExit as error:
                # When an awaited task raises this, Python closes the inner coroutines and raises it in the outermost.
                line = failure(job, error)
            self.end(job, line)

        self.jobs[job.start["id"]] = job
        if handler.is_async:
            asyncio.run_coroutine_threadsafe(run_async(), loop)
            return
        try:
            threading.Thread(target=lambda: self.end(job, handler.run(job)), daemon=True).start()
        except RuntimeError as error:
            self.end(job, failure(job, error))

    def end(self, job: Job, line: str) -> None:
        del self.jobs[job.start["id"]]
        job.close()
        job.give_back()
        if not self.ending.is_set():
            self.write(line)
