"""Makes `breakpoint()` open pdb on the terminal of `muster dev --debug`. src/local/debugger.rs is the other end."""

import bdb
import contextlib
import io
import json
import math
import pdb
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import IO, Any, cast

from ._values import Permanent

# How many seconds a thread that takes a step keeps the terminal, before another one that has stopped may have it.
STEP_TIME = 1.0
# The packages that call a handler, or a function that it has started.
CALLERS = ("muster", "asyncio", "threading", "concurrent")


class Turns:
    """Gives the terminal to one thread at a time, so that the stops of concurrent tasks do not mix."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.thread: int | None = None
        self.until = -math.inf

    def take(self) -> None:
        with self.changed:
            while self.thread != threading.get_ident() and time.monotonic() < self.until:
                self.changed.wait(STEP_TIME)
            self.thread, self.until = threading.get_ident(), math.inf

    def give_up(self, *, after: float) -> None:
        with self.changed:
            self.until = time.monotonic() + after
            self.changed.notify_all()


TURNS = Turns()


class Terminal(io.TextIOBase):
    """pdb's input and output."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.connection: socket.socket | None = None

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Until this ends, `muster dev` holds back the output of the other programs."""
        if self.connection is not None:
            yield
            return
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.address)
            self.connection = connection
            try:
                yield
            finally:
                self.connection = None

    def request(self, **fields: str) -> socket.socket:
        assert self.connection is not None
        self.connection.sendall(json.dumps(fields).encode() + b"\n")
        return self.connection

    def write(self, text: str, /) -> int:
        with self.connected():
            self.request(type="write", text=text.encode(errors="backslashreplace").decode())
        return len(text)

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        with self.connected(), self.request(type="read").makefile("rb") as answer:
            return answer.readline().decode(errors="replace")


class Debugger(pdb.Pdb):
    """One is made at each `breakpoint()`, and serves its thread until the person continues."""

    def __init__(self, address: str, header: str | None) -> None:
        self.terminal = Terminal(address)
        self.header = header
        self.is_stepping = False
        file = cast(IO[str], self.terminal)
        super().__init__(stdin=file, stdout=file, nosigint=True)

    def interaction(self, frame: FrameType | None, trace: Any) -> None:
        if frame is not None and not is_inside_handler(frame):
            self.set_continue()
            return
        TURNS.take()
        self.is_stepping = True
        try:
            with self.terminal.connected():
                if self.header is not None:
                    self.message(self.header)
                    self.header = None
                super().interaction(frame, trace)
        finally:
            TURNS.give_up(after=STEP_TIME if self.is_stepping else 0)

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        # The end of a coroutine reaches its caller as an exception, which pdb would print.
        if is_inside_handler(frame):
            super().user_exception(frame, exc_info)
        else:
            self.set_continue()

    def set_continue(self) -> None:
        self.is_stepping = False
        super().set_continue()

    def set_quit(self) -> None:
        self.is_stepping = False
        super().set_quit()

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            return super().trace_dispatch(frame, event, arg)
        except bdb.BdbQuit:
            # A retry would only stop at the same breakpoint again.
            raise Permanent("the task was ended in the debugger") from None


def is_inside_handler(frame: FrameType) -> bool:
    """False once a step has left the user's code, for the SDK or the event loop that called it."""
    for each, _ in traceback.walk_stack(frame):
        module = str(each.f_globals.get("__name__"))
        if module in ("asyncio.events", "asyncio.base_events"):
            return False
        if module.partition(".")[0] not in CALLERS:
            return True
    return False


def install(address: str) -> None:
    def set_trace(*, header: str | None = None, **_: object) -> None:
        Debugger(address, header).set_trace(sys._getframe(1))

    sys.breakpointhook = pdb.set_trace = set_trace
