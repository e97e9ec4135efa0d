"""The worker's state for one task or message: its calls to the host, and whether it is cancelled."""

import contextlib
import itertools
import os
import threading
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ._failure import MISMATCH_KEYS, UnreadableResult
from ._json import as_text, to_json
from ._values import Cached, CallFailed, Copy, Failure, Json, Permanent, Retryable


def failure_of(error: Json) -> Failure:
    return (Retryable if error["class"] == "retryable" else Permanent)(error["message"], code=error["code"])


def error_of_answer(error: Json) -> Exception:
    if error.get("operation") is None:
        return failure_of(error)
    if error["class"] != "contract_violation":
        message = f"the operation `{error['operation']}` failed: {error['message']}"
        return CallFailed(message, code=error["code"], operation=error["operation"])
    mismatches = [tuple(each[key] for key in MISMATCH_KEYS) for each in error.get("mismatches") or ()]
    return UnreadableResult(error["operation"], *(mismatches or [("$", "a value that can be read", error["message"])]))


@contextlib.contextmanager
def sending(what: str) -> Iterator[None]:
    """Another attempt would make the same value, so one that cannot be sent is a permanent failure."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise Permanent(f"{what} cannot be sent: {error}") from None


class Job:
    """One task or message that the host has given to the worker. Any thread may use it.

    It is made from the host's `task` or `message` line, which it keeps as `start`. While the handler runs, `call` sends
    a request to the host, and `answer` completes that request's future. `cancel` may come at any time. When the handler
    has returned, the worker calls `close` and `give_back`.
    """

    def __init__(self, start: Json, write: Callable[[str], None], cached: dict[str, Cached] | None = None) -> None:
        """`cached` has, by their keys, the values that the host has left out of `start`."""
        self.start, self.write = start, write
        self.pid = os.getpid()
        self.cached = cached or {}
        self.borrowed: list[tuple[Cached, Copy]] = []
        self.is_cancelled = False
        self.is_suspended = False
        self.interrupt: Callable[[], object] = lambda: None
        self.on_answer: Callable[[int], object] = lambda _: None
        """Gets the number of each call whose future has been completed."""
        self.lock = threading.Lock()
        self.call_numbers = itertools.count(1)
        self.pending_calls: dict[int, Future[Any]] = {}

    def value(self, key: str) -> Any:
        """A field of `start`, or a borrowed copy of it if the host has sent it as a cached value."""
        if key not in self.cached:
            return self.start[key]
        copy = self.cached[key].borrow()
        self.borrowed.append((self.cached[key], copy))
        return copy.value

    def give_back(self) -> None:
        """Returns the borrowed copies. Call it once the handler has returned, since it may still run after a cancel."""
        while self.borrowed:
            cached, copy = self.borrowed.pop()
            cached.give_back(copy)

    def line(self, kind: str, body: Json) -> str:
        """A line of the protocol for this job. `body` must hold only JSON's types."""
        # With these two keys first, the host knows whose line it is even if the rest is too long to read.
        return as_text({"type": kind, "id": self.start["id"], **body})

    def report(self, kind: str, body: Json) -> None:
        """Writes a line that gets no answer."""
        if os.getpid() == self.pid:
            self.write(self.line(kind, body))

    def call(self, method: str, **params: Any) -> Future[Any]:
        with sending(f"the arguments of `{method}`"):
            params = to_json(params)
        return self.send(method, params)[1]

    def send(self, method: str, params: Json) -> tuple[int, Future[Any]]:
        """Makes a call whose parameters hold only JSON's types, and returns its number with its future."""
        self.require_own_process()
        future: Future[Any] = Future()
        # A running future cannot be cancelled, so `answer` can set its result even if the caller has stopped waiting.
        future.set_running_or_notify_cancel()
        with self.lock:
            if self.is_cancelled:
                raise CancelledError
            number = next(self.call_numbers)
            self.pending_calls[number] = future
        self.write(self.line("call", {"call": number, "method": method, "params": params}))
        return number, future

    def require_own_process(self) -> None:
        if os.getpid() != self.pid:
            raise Permanent("a forked process cannot use its parent's task; hand the value to the parent")

    def unanswered(self) -> set[int]:
        with self.lock:
            return set(self.pending_calls)

    def answer(self, line: Json) -> None:
        with self.lock:
            future = self.pending_calls.pop(line["call"], None)
        if future is None:
            return
        if "error" in line:
            future.set_exception(error_of_answer(line["error"]))
        else:
            future.set_result(line["value"])
        self.on_answer(line["call"])

    def cancel(self, *, is_suspension: bool = False) -> None:
        self.is_suspended |= is_suspension
        self.is_cancelled = True
        self.interrupt()
        self.close()

    def close(self) -> None:
        """Fails the pending calls with `CancelledError`, since the host will not answer them."""
        with self.lock:
            self.is_cancelled = True
            pending_calls, self.pending_calls = self.pending_calls, {}
        for number, future in pending_calls.items():
            future.set_exception(CancelledError())
            self.on_answer(number)
        # Both refer back to the job, whose memory would otherwise wait for the cycle collector.
        self.on_answer, self.interrupt = (lambda _: None), (lambda: None)
