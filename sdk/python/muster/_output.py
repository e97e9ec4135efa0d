"""Tells the host which task has written each line of standard output and standard error."""

import contextlib
import functools
import gc
import sys
import threading
import weakref
from collections import deque
from typing import Any, TextIO

from ._branches import owner
from ._job import Job
from ._json import printable

# Writes with no line end are held back, up to this many, unless one is longer than this.
MAX_HELD_WRITES, MAX_HELD_LENGTH = 256, 1024
# The host keeps less than this of a task's output.
MAX_SENT_LENGTH = 64 * 1024

# What each job has written since its last line end. A job's threads share its queue, which needs no lock.
HELD: "weakref.WeakKeyDictionary[Job, deque[str]]" = weakref.WeakKeyDictionary()


class ThreadState(threading.local):
    is_collecting = False
    """The cycle collector runs in whichever task is at work, and what it makes print may be about any other."""


THIS_THREAD = ThreadState()


@functools.cache
def track_output() -> None:
    """The streams are changed in place, since a handler of `logging` keeps the stream that it was made with."""
    gc.callbacks.append(note_collection)
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None:
            track_stream(stream)


def note_collection(phase: str, _: Any) -> None:
    THIS_THREAD.is_collecting = phase == "start"


def track_stream(stream: TextIO) -> None:
    plain_write, plain_flush = stream.write, stream.flush

    def write(text: str, /) -> int:
        written = plain_write(text)
        if (job := writing_job()) is not None:
            held = HELD.setdefault(job, deque())
            held.append(text[-MAX_SENT_LENGTH:])
            if "\n" in text or len(held) > MAX_HELD_WRITES or len(text) > MAX_HELD_LENGTH:
                send_held(job)
        return written

    def flush() -> None:
        plain_flush()
        if (job := writing_job()) is not None:
            send_held(job)

    vars(stream).update(write=write, flush=flush)


def writing_job() -> Job | None:
    branches = owner()
    if branches is None or THIS_THREAD.is_collecting or not branches.job.start.get("log"):
        return None
    return branches.job


def send_held(job: Job) -> None:
    held, pieces = HELD.get(job), []
    # Another thread may take the last piece first.
    with contextlib.suppress(IndexError):
        while held:
            pieces.append(held.popleft())
    if text := "".join(pieces):
        # The pipe refuses a write from a signal handler that has interrupted another write.
        with contextlib.suppress(RuntimeError):
            job.report("log", {"text": printable(text)})
