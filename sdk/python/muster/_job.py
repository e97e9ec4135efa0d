"""One task's line to its host. Any thread may use it."""

import contextlib
import itertools
import os
import threading
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ._json import as_text, to_json
from ._values import Cached, Copy, Failure, Json, Permanent, Retryable


def failure_of(fault: Json) -> Failure:
    return (Retryable if fault["class"] == "retryable" else Permanent)(fault["message"], code=fault["code"])


@contextlib.contextmanager
def sending(what: str) -> Iterator[None]:
    """Another attempt would make the same value, so one that cannot be sent is a permanent failure."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise Permanent(f"{what} cannot be sent: {error}") from None


class Job:
    def __init__(self, start: Json, write: Callable[[str], None], cached: dict[str, Cached] | None = None) -> None:
        """`cached` has, by their keys, the values that the host has left out of `start`."""
        self.start, self.write = start, write
        self.pid = os.getpid()
        self.cached = cached or {}
        self.borrowed: list[tuple[Cached, Copy]] = []
        self.is_cancelled = False
        self.interrupt: Callable[[], object] = lambda: None
        self.lock = threading.Lock()
        self.numbers = itertools.count(1)
        self.waiting: dict[int, Future[Any]] = {}

    def value(self, key: str) -> Any:
        if key not in self.cached:
            return self.start[key]
        copy = self.cached[key].borrow()
        self.borrowed.append((self.cached[key], copy))
        return copy.value

    def give_back(self) -> None:
        """For when the handler has returned. A cancel is too early, since the handler may go on after it."""
        while self.borrowed:
            cached, copy = self.borrowed.pop()
            cached.give_back(copy)

    def line(self, kind: str, body: Json) -> str:
        """`body` is JSON already."""
        # With these two keys first, the host knows whose line it is even if the rest is too long to read.
        return as_text({"type": kind, "id": self.start["id"], **body})

    def progress(self, fraction: float | None, note: str) -> None:
        if os.getpid() == self.pid:
            self.write(self.line("progress", {"fraction": fraction, "note": note}))

    def call(self, method: str, **params: Any) -> Future[Any]:
        if os.getpid() != self.pid:
            raise Permanent("a forked process cannot use its parent's task; hand the value to the parent")
        with sending(f"the arguments of `{method}`"):
            params = to_json(params)
        future: Future[Any] = Future()
        # From here on, a caller that stops waiting cannot cancel it under the answer.
        future.set_running_or_notify_cancel()
        with self.lock:
            if self.is_cancelled:
                raise CancelledError
            number = next(self.numbers)
            self.waiting[number] = future
        self.write(self.line("call", {"call": number, "method": method, "params": params}))
        return future

    def answer(self, line: Json) -> None:
        with self.lock:
            future = self.waiting.pop(line["call"], None)
        if future is None:
            return
        if "error" in line:
            future.set_exception(failure_of(line["error"]))
        else:
            future.set_result(line["value"])

    def cancel(self) -> None:
        self.is_cancelled = True
        self.interrupt()
        self.close()

    def close(self) -> None:
        """The host answers no more calls, so whoever still waits is woken."""
        with self.lock:
            self.is_cancelled = True
            waiting, self.waiting = self.waiting, {}
        for future in waiting.values():
            future.set_exception(CancelledError())
