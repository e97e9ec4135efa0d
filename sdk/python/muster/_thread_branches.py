"""Tells the host when every thread of a blocking handler waits for an operation."""

import concurrent.futures
import gc
import sys
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextvars import Context
from types import FrameType
from typing import Any

from ._branches import FIRST_POLL, LAST_POLL, PAUSE_PER_OPERATION, Branches
from ._job import Job
from ._values import Json

GC_LOCK = threading.Lock()


class ThreadBranches(Branches):
    """The branches of a blocking handler. Make it on the handler's thread.

    A handler with one thread and one open operation says `waiting` by itself. Any other gets a watcher: a thread that
    looks at the branches whenever something has changed, until the job ends.
    """

    def __init__(self, job: Job, package: str) -> None:
        super().__init__(job, package)
        self.handler_thread = threading.get_ident()
        self.waits: dict[int, list[int]] = {}
        """By thread: the numbers of the calls that it is blocked on."""
        self.has_changed: threading.Event | None = None
        """Wakes the watcher. It is None until there is one."""

    def perform(self, requests: list[tuple[str, Json]]) -> list[Future[Any]]:
        """Asks for the operations, and blocks until all have ended."""
        self.has_operations = True
        sent = dict(self.job.send(method, params) for method, params in requests)
        thread = threading.get_ident()
        with self.lock:
            self.waits[thread] = list(sent)
            self.changes += 1
            is_alone = thread == self.handler_thread and not (self.submissions or self.threads or self.checkpoints)
            is_simple = is_alone and len(sent) == len(self.waits) == 1 and self.has_changed is None
        try:
            if is_simple:
                self.say_waiting(list(sent))
            else:
                self.wake_watcher()
            for future in sent.values():
                future.exception()
        finally:
            with self.lock:
                del self.waits[thread]
        return list(sent.values())

    def wake_watcher(self) -> None:
        with self.lock:
            if self.has_changed is None:
                has_changed = self.has_changed = threading.Event()
                self.job.on_answer = lambda _: has_changed.set()
                watcher = threading.Thread(target=self.watch, args=[has_changed], name="muster-watcher", daemon=True)
                Context().run(watcher.start)
        self.has_changed.set()

    def on_thread_end(self) -> None:
        if self.has_changed is not None:
            self.has_changed.set()

    def watch(self, has_changed: threading.Event) -> None:
        said: set[int] = set()
        pause = FIRST_POLL
        while not self.job.is_cancelled:
            pause = FIRST_POLL if has_changed.wait(pause) else min(2 * pause, LAST_POLL)
            has_changed.clear()
            calls = self.awaited_calls()
            # An answer to one of the calls has withdrawn the line already.
            if calls != said and (calls or said <= self.job.unanswered()):
                self.say_waiting(sorted(calls))
            said = calls
            time.sleep(PAUSE_PER_OPERATION * (len(self.job.pending_calls) + len(self.submissions)))

    def awaited_calls(self) -> set[int]:
        """The operations that the job waits for, or none if any of its branches works."""
        with self.lock:
            if self.checkpoints or not self.waits:
                return set()
            changes, waits = self.changes, dict(self.waits)
            submissions = [(each.pool, each.future, each.thread) for each in self.submissions]
            others = {self.handler_thread, *(thread.ident for thread in self.threads)}
        unanswered = self.job.unanswered()
        if any(unanswered.isdisjoint(calls) for calls in waits.values()):
            return set()
        # A queued submission can only wait if this job's own branches fill its pool.
        running = Counter(pool for pool, _, thread in submissions if thread is not None)
        if any(thread is None and running[pool] < pool._max_workers for pool, _, thread in submissions):
            return set()
        futures = {future for _, future, _ in submissions}
        pool_threads = {thread for _, _, thread in submissions if thread is not None}
        frames = current_frames()
        for thread in (others | pool_threads) - waits.keys():
            if thread is None or not awaits_submissions(frames.get(thread), futures, pool_threads):
                return set()
        calls = unanswered.intersection(call for calls in waits.values() for call in calls)
        return calls if changes == self.changes else set()


def current_frames() -> dict[int, FrameType]:
    """Before Python 3.12, the process can deadlock if a garbage collection starts inside `sys._current_frames`."""
    with GC_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if was_enabled:
                gc.enable()


def awaits_submissions(frame: FrameType | None, futures: set[Any], pool_threads: set[int]) -> bool:
    """Whether the thread whose innermost frame this is can go on only when one of the job's submissions ends.

    A wait on a queue, an event or a plain thread does not count, since a suspension could not interrupt it.
    """
    if frame is None or frame.f_globals is not vars(threading):
        return False
    while frame is not None and frame.f_globals is vars(threading):
        frame = frame.f_back
    if frame is None:
        return False
    code, names = frame.f_code, frame.f_locals
    if names.get("timeout") is not None:
        return False
    if code in (Future.result.__code__, Future.exception.__code__):
        return names.get("self") in futures and not names["self"].done()
    if code in (concurrent.futures.wait.__code__, concurrent.futures.as_completed.__code__):
        # The other thread may go on meanwhile, so its set is copied in one step.
        are_own = all(each in futures or each.done() for each in list(names.get("fs", ())))
        return are_own and "waiter" in names and not names["waiter"].event.is_set()
    if code is concurrent.futures.ThreadPoolExecutor.shutdown.__code__:
        return any(isinstance(each, threading.Thread) and each.ident in pool_threads for each in list(names.values()))
    return False
