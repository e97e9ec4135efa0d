"""Finds out what an asyncio task is blocked on.

asyncio has no public way to ask that, so this reads a few of its private attributes. If one is missing, the wait is not
recognised and counts as work.
"""

import asyncio
import functools
import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ._branches import OWNER, Branches, owner

Futures = list[asyncio.Future[Any]]


@functools.cache
def track_primitives() -> None:
    """Makes each lock, event and queue note the job whose author's code has made it.

    Only such a one stands for a wait on the job's other branches. One at the top of a module is shared with other jobs,
    and a library may set its own when a socket has data.
    """

    def track(kind: Any) -> None:
        plain_init = kind.__init__

        @functools.wraps(plain_init)
        def init(self: Any, *args: Any, **keywords: Any) -> None:
            plain_init(self, *args, **keywords)
            if (branches := owner()) is None:
                return
            maker = sys._getframe(1)
            while maker.f_back and is_in(maker, "asyncio.", __name__):
                maker = maker.f_back
            if branches.is_authors(maker) or branches.is_frameworks(maker):
                self._muster_owner = branches.job.start["id"]

        kind.__init__ = init

    for kind in (asyncio.Lock, asyncio.Event, asyncio.Condition, asyncio.Semaphore, asyncio.Queue):
        track(kind)


def is_in(frame: FrameType, *modules: str) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(modules)


def frames(task: asyncio.Task[Any]) -> list[FrameType]:
    """From the task's own coroutine to the one that waits."""
    found: list[FrameType] = []
    awaited: Any = task.get_coro()
    while awaited is not None:
        for kind, link in (("cr", "cr_await"), ("ag", "ag_await"), ("gi", "gi_yieldfrom")):
            if hasattr(awaited, link):
                if frame := getattr(awaited, f"{kind}_frame"):
                    found.append(frame)
                awaited = getattr(awaited, link)
                break
        else:
            # The wrappers that `__anext__` and `__await__` return have no attribute for what they wrap.
            wrapped = (
                each for each in gc.get_referents(awaited) if hasattr(each, "ag_await") or hasattr(each, "cr_await")
            )
            awaited = next(wrapped, None)
    return found


def is_frameworks_wait(chain: list[FrameType], branches: Branches) -> bool:
    """Whether it is a framework's code that awaits a future, a lock, an event or a queue."""
    if chain and is_in(chain[-1], "asyncio.locks", "asyncio.queues"):
        # This keeps `anyio.to_thread`, behind which a thread is at work.
        chain = [frame for frame in chain if not is_in(frame, "asyncio.", "anyio._", "anyio.streams")]
    return bool(chain) and branches.is_frameworks(chain[-1])


def own_primitive(frame: FrameType | None, branches: Branches) -> object | None:
    """The lock, event or queue that this frame waits on, if the job has made it."""
    if frame is None or not is_in(frame, "asyncio.locks", "asyncio.queues"):
        return None
    primitive = frame.f_locals.get("self")
    return primitive if getattr(primitive, "_muster_owner", None) == branches.job.start["id"] else None


def joined(frame: FrameType | None) -> Futures | None:
    """The futures that this frame waits on, if it is that of `asyncio.wait` or of the end of a task group."""
    if frame is None:
        return None
    if frame.f_code.co_name == "_wait" and is_in(frame, "asyncio.tasks"):
        members = frame.f_locals.get("fs")
    elif frame.f_code.co_name in ("__aexit__", "_aexit") and is_in(frame, "asyncio.taskgroups", "anyio."):
        members = getattr(frame.f_locals.get("self"), "_tasks", None)
    else:
        return None
    return None if members is None else list(members)


def parts(future: asyncio.Future[Any]) -> Futures | None:
    """The futures behind one that `asyncio.gather` or `asyncio.shield` has made."""
    if hasattr(future, "_children"):
        return list(future._children)
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "") == "shield.<locals>._outer_done_callback":
            cells = dict(zip(callback.__code__.co_freevars, callback.__closure__, strict=True))
            return [cells["inner"].cell_contents] if "inner" in cells else None
    return None


def has_callback(handles: Any, branches: Branches) -> bool:
    """Whether the job has scheduled any of these handles of the loop."""
    reference = branches.reference
    return any(each and each._context.get(OWNER) is reference and not each.cancelled() for each in list(handles))


def socket_handles(loop: asyncio.AbstractEventLoop) -> Iterator[asyncio.Handle | None]:
    if selector := getattr(loop, "_selector", None):
        for key in list(selector.get_map().values()):
            yield from key.data
