"""Streams the text of model calls one call after another, even if the calls run side by side."""

import functools
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import ChatGenerationChunk

from ..._task import Task
from ..._values import Json
from ._log import Log

T = TypeVar("T")


def mended(value: Any) -> Any:
    """Joins the halves of each surrogate pair, which a model may send in two chunks."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {mended(key): mended(each) for key, each in value.items()}
    return [mended(each) for each in value] if isinstance(value, list) else value


class Stream:
    """The task's text. The first call to produce some has the stream until it ends.

    A call that ends before it gets the stream is stored at once all the same, with its text as `unsent`. That text is
    emitted later, in a checkpoint of its own, so that the host can restore it like any other.
    """

    def __init__(self, task: Task[Any], log: Log) -> None:
        self.task, self.log = task, log
        self.lock = threading.Lock()
        self.holder: object = None
        self.has_text = False
        self.queue: deque[tuple[str, str]] = deque()

    def take(self, holder: object) -> bool:
        with self.lock:
            if self.holder is None:
                self.holder = holder
            return self.holder is holder

    def emit(self, text: str, *, is_first: bool) -> None:
        """For the holder. A blank line goes between the texts of two calls."""
        self.task.emit(f"\n\n{text}" if is_first and self.has_text else text)

    def release(self, holder: object) -> None:
        with self.lock:
            if self.holder is holder:
                self.holder = None
        self.send_soon()

    def note_finished(self, call: str, stored: Json) -> None:
        """`stored` is the call's checkpoint, which has what `Listener.finish` returned."""
        name = f"text of {call}"
        is_sent = name in self.log.recalled
        self.has_text |= stored["has_sent"] or is_sent
        if stored["unsent"] and not is_sent:
            self.queue.append((name, stored["unsent"]))
            self.send_soon()

    def send_soon(self) -> None:
        if self.queue and not self.task.is_cancelled and self.take(self):
            self.log.submit(self.send)

    def send(self) -> None:
        try:
            while self.queue:
                name, text = self.queue.popleft()
                self.task.once(name, functools.partial(self.emit, text, is_first=True))
                self.has_text = True
        finally:
            self.release(self)


class Listener(BaseCallbackHandler):
    """Passes the tokens of one model call to the stream."""

    run_inline = True
    raise_error = True

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.heard: list[str] = []
        self.sent = 0

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        self.hear(str(chunk.message.text) if isinstance(chunk, ChatGenerationChunk) else str(token))

    def hear(self, text: str) -> None:
        if text:
            self.heard.append(text)
        if self.sent < len(self.heard) and self.stream.take(self):
            self.stream.emit("".join(self.heard[self.sent :]), is_first=self.sent == 0)
            self.sent = len(self.heard)

    def finish(self, whole: str) -> Json:
        """Takes the call's whole text, for a model that does not stream. Returns what to store with the call."""
        self.hear("" if self.heard else whole)
        return {"has_sent": self.sent > 0, "unsent": mended("".join(self.heard[self.sent :]))}

    # LangChain has a model stream if one of its handlers has these two methods.
    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output
