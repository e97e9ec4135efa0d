"""Protects the other tasks of a worker from a handler that forks, or that raises `SystemExit`."""

import asyncio
import atexit
import contextlib
import inspect
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def exit_if_forked(parent: int, error: BaseException | None) -> None:
    """In a forked child whose handler has returned or raised, exits as Python would at the end of a program."""
    if os.getpid() == parent:
        return
    status = 0 if error is None else 1
    try:
        if isinstance(error, SystemExit):
            if error.code is None or isinstance(error.code, int):
                status = (error.code or 0) & 0xFF
            else:
                print(error.code, file=sys.stderr)
        elif error is not None:
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


class ForkGuard(threading.local):
    """Ends a child that an asyncio task has forked, before its copy of the event loop can run the other tasks again."""

    loop: asyncio.AbstractEventLoop | None = None
    """Set only on the thread that runs the loop."""

    def before(self) -> None:
        self.parent = os.getpid()
        self.task = None if self.loop is None else asyncio.current_task(self.loop)

    def in_child(self) -> None:
        loop, task, parent = self.loop, self.task, self.parent
        self.loop = None
        if loop is None or task is None:
            return

        def end() -> None:
            if task.done() and not task.cancelled():
                exit_if_forked(parent, task.exception())
            exit_if_forked(parent, RuntimeError("a forked process cannot await on its parent's event loop"))

        loop.call_soon(end)
        # This moves `end` to the front of the loop's queue, which asyncio has no public way to do.
        getattr(loop, "_ready", deque()).rotate()


FORK_GUARD = ForkGuard()
os.register_at_fork(before=FORK_GUARD.before, after_in_child=FORK_GUARD.in_child)


class GuardedExecutor(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`. It ends a child that is forked on one of its threads.

    It also replaces a `StopIteration`, which before Python 3.13 would hang whoever awaits the thread.
    """

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        parent = os.getpid()

        def call() -> T:
            try:
                value = function(*args, **keywords)
            except BaseException as error:
                exit_if_forked(parent, error)
                if isinstance(error, StopIteration):
                    raise RuntimeError("a thread raised StopIteration") from error
                raise
            exit_if_forked(parent, None)
            return value

        return super().submit(call)


def new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(GuardedExecutor(thread_name_prefix="asyncio"))
    return loop


def run_loop(
    work: Coroutine[Any, Any, T],
    on_end: Callable[[], None] = lambda: None,
    *,
    lasting: asyncio.AbstractEventLoop | None = None,
) -> T:
    """Like `asyncio.run`, but the loop goes on when one of its tasks raises `SystemExit` or `KeyboardInterrupt`.

    `on_end` is called before the tasks that are left are cancelled. A `lasting` loop is used and left open.
    """
    loop, parent = lasting or new_loop(), os.getpid()
    asyncio.set_event_loop(loop)
    FORK_GUARD.loop = loop
    main = loop.create_task(work)
    try:
        with cancelled_by_interrupt(main):
            while not main.done():
                try:
                    loop.run_until_complete(main)
                except (SystemExit, KeyboardInterrupt) as error:
                    exit_if_forked(parent, error)
                    # If a task raised the error, the loop goes on and gives it to whoever awaits that task. An error
                    # with no coroutine in its traceback comes from a signal, and ends the loop.
                    frames = traceback.walk_tb(error.__traceback__)
                    if not any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame, _ in frames):
                        raise
        return main.result()
    finally:
        on_end()
        with contextlib.nullcontext() if lasting else contextlib.closing(loop):
            loop.run_until_complete(cancel_other_tasks() if lasting else shut_down())
            asyncio.set_event_loop(None)
            FORK_GUARD.loop = None


IDLE_LOOPS: list[asyncio.AbstractEventLoop] = []
os.register_at_fork(after_in_child=IDLE_LOOPS.clear)


@atexit.register
def close_idle_loops() -> None:
    while IDLE_LOOPS:
        IDLE_LOOPS.pop().close()


def run_on_lasting_loop(work: Coroutine[Any, Any, T]) -> T:
    """For trials. As in a worker, they share a loop, to which a client's pooled connections are bound."""
    try:
        loop = IDLE_LOOPS.pop()
    except IndexError:
        loop = new_loop()
    try:
        # The test's own thread may be running a loop.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run_loop, work, lasting=loop).result()
    finally:
        if not loop.is_running():
            IDLE_LOOPS.append(loop)


@contextlib.contextmanager
def cancelled_by_interrupt(main: asyncio.Task[Any]) -> Iterator[None]:
    """Makes Ctrl-C end the worker. Python would raise it in whichever handler is running, and fail only that task."""
    is_main_thread, parent = threading.current_thread() is threading.main_thread(), os.getpid()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if os.getpid() != parent:
            raise KeyboardInterrupt
        main.get_loop().call_soon_threadsafe(main.cancel)

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


async def cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def shut_down() -> None:
    await cancel_other_tasks()
    await asyncio.get_running_loop().shutdown_asyncgens()
    await asyncio.get_running_loop().shutdown_default_executor()
