"""Keeps track of a job's branches: its asyncio tasks, its threads, and the work that it gives to a thread pool.

The host suspends a job only after the worker has said that every branch of it waits for an operation. Saying so too
early would drop a branch in mid-work, so whatever is not known to be a wait counts as work.
"""

import contextlib
import functools
import os
import sys
import threading
import weakref
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ._job import Job

# The reference is weak, since a copy of the context may outlive the job, as in a pooled connection.
OWNER: ContextVar["weakref.ref[Branches] | None"] = ContextVar("muster_owner", default=None)
# The names of the checkpoints whose work is under way here, the outermost first.
WITHIN: ContextVar[tuple[str, ...]] = ContextVar("muster_within", default=())
os.register_at_fork(after_in_child=lambda: OWNER.set(None))

# Some work gives no notice when it ends, so it is polled, with pauses that grow from the first of these to the second.
FIRST_POLL, LAST_POLL = 0.001, 0.1
# A `waiting` line lists every open operation. With thousands of them, a line after each answer would be quadratic, so
# the next one is held back for this many seconds for each.
PAUSE_PER_OPERATION = 25e-6


@dataclass(eq=False)
class Submission:
    """A function that a job has given to a thread pool, and that has not ended."""

    pool: ThreadPoolExecutor
    future: Future[Any] | None = None
    thread: int | None = None
    """None while it is queued."""


class Branches:
    """What the two kinds of handler share: the threads and the checkpoints of one job.

    One is made for each job, and the handler runs inside `entered`. Until the first operation it only takes notes.
    """

    def __init__(self, job: Job, package: str) -> None:
        """`package` is the top-level package of the handler."""
        self.job, self.package = job, package
        self.reference = weakref.ref(self)
        self.lock = threading.Lock()
        self.submissions: set[Submission] = set()
        self.threads: set[threading.Thread] = set()
        self.checkpoints = 0
        self.changes = 0
        """Counts new branches and new waits, so that a look at the threads can tell that it is out of date."""
        self.has_operations = False
        self.frameworks: tuple[str, ...] = ()
        """Packages that do no I/O of their own, so that whatever they await stands for another branch of the job."""

    @contextlib.contextmanager
    def entered(self, *, within: tuple[str, ...] = ()) -> Iterator[None]:
        owner, once = OWNER.set(self.reference), WITHIN.set(within)
        try:
            yield
        finally:
            restore(OWNER, owner)
            restore(WITHIN, once)

    @contextlib.contextmanager
    def inside_once(self, name: str) -> Iterator[None]:
        """A checkpoint's work is lost if it is cut short, so it counts as work even while it awaits another branch."""
        token = WITHIN.set((*WITHIN.get(), name))
        with self.lock:
            self.checkpoints += 1
        try:
            yield
        finally:
            with self.lock:
                self.checkpoints -= 1
            restore(WITHIN, token)

    def is_authors(self, frame: FrameType) -> bool:
        """Whether this code is the agent's own, and not a library's."""
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == self.package:
            return True
        file = str(frame.f_globals.get("__file__"))
        is_installed = "site-packages" in file or "dist-packages" in file
        return not (is_installed or package == "muster" or package in sys.stdlib_module_names)

    def is_frameworks(self, frame: FrameType) -> bool:
        return str(frame.f_globals.get("__name__")).partition(".")[0] in self.frameworks

    def say_waiting(self, calls: list[int]) -> None:
        """With no calls, this withdraws an earlier line."""
        if not self.job.is_cancelled:
            self.job.write(self.job.line("waiting", {"calls": calls}))

    def add(self, branches: set[Any], branch: object) -> None:
        with self.lock:
            branches.add(branch)
            self.changes += 1

    def remove(self, branches: set[Any], branch: object) -> None:
        with self.lock:
            branches.discard(branch)
        self.on_thread_end()

    def on_thread_end(self) -> None:
        """Called on any thread, when a thread or a submission has ended."""


def restore(variable: ContextVar[Any], token: Any) -> None:
    # The garbage collector may close a coroutine in a context other than its own.
    with contextlib.suppress(ValueError):
        variable.reset(token)


def owner(context: Context | None = None) -> Branches | None:
    """The branches of the job to which this context belongs, or else the current context."""
    reference = OWNER.get() if context is None else context.get(OWNER)
    return None if reference is None else reference()


@functools.cache
def track_threads() -> None:
    """Wraps the two ways in which a handler starts work on another thread. Neither passes a context on by itself."""
    plain_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    plain_start = threading.Thread.start

    @functools.wraps(plain_submit)
    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        if (branches := owner()) is None:
            return plain_submit(pool, function, *args, **keywords)
        submission, within = Submission(pool), WITHIN.get()
        is_cleanup = branches.job.is_suspended

        def run() -> Any:
            if branches.job.is_suspended and not is_cleanup:
                raise CancelledError
            submission.thread = threading.get_ident()
            with branches.entered(within=within):
                return function(*args, **keywords)

        branches.add(branches.submissions, submission)
        try:
            future = submission.future = plain_submit(pool, run)
        except BaseException:
            branches.remove(branches.submissions, submission)
            raise
        future.add_done_callback(functools.partial(forget, branches.reference, weakref.ref(submission)))
        return future

    @functools.wraps(plain_start)
    def start(thread: threading.Thread) -> None:
        branches = owner()
        # A library's thread, such as a pool's or an exporter's, usually lives on and serves other jobs too.
        if branches is None or not branches.is_authors(sys._getframe(1)) or thread.ident is not None:
            return plain_start(thread)
        plain_run, within = thread.run, WITHIN.get()

        def run() -> None:
            try:
                with branches.entered(within=within):
                    plain_run()
            except CancelledError:
                if not branches.job.is_cancelled:
                    raise
            finally:
                vars(thread).pop("run", None)
                branches.remove(branches.threads, thread)

        vars(thread)["run"] = run
        branches.add(branches.threads, thread)
        try:
            plain_start(thread)
        except BaseException:
            branches.remove(branches.threads, thread)
            raise

    ThreadPoolExecutor.submit = submit  # type: ignore[assignment]
    threading.Thread.start = start  # type: ignore[assignment]


def forget(job: "weakref.ref[Branches]", ended: "weakref.ref[Submission]", _: Future[Any]) -> None:
    """A future keeps its callbacks, so strong references would leave its result to the cycle collector."""
    if (branches := job()) is not None:
        branches.remove(branches.submissions, ended())
