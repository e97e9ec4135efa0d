"""Makes one text from the chunks and resets of a run's tasks, and says how to keep a copy of it right."""

from collections import deque
from dataclasses import dataclass
from os.path import commonprefix

from ._events import DoneEvent, Event, ProgressEvent, ResetEvent, ResultEvent
from ._records import Report
from ._stream import EventStream

GAP = "[…]"


class Token(str):
    """Text to append to what came before."""

    run_id: str
    step: str
    task_id: str | None
    agent: str | None


class Rewrite(Token):
    """Some earlier text no longer holds: show `text` in place of everything so far.

    As a string it is a line break and then `text`, which suits a terminal, where nothing can be taken back.
    """

    text: str


class Gap(Token):
    """Stands for `missing` characters that expired before they were read. As a string it is "[…]"."""

    missing: int


class TaskText:
    """Where one task's text stands. Positions count characters, as a chunk's `offset` does."""

    def __init__(self, first: ProgressEvent) -> None:
        self.first = first
        self.length = 0
        """How much the caller has."""
        self.confirmed = 0
        """How much of that holds. After a reset it is less than `length`, until the text has been sent again."""
        self.earlier = ""
        """What the caller had at the last reset, up to any gap."""

    def label(self, token: Token) -> Token:
        token.run_id, token.step = self.first.run_id, self.first.step
        token.task_id, token.agent = self.first.task_id, self.first.agent
        return token


@dataclass(slots=True)
class Piece:
    task: TaskText
    start: int
    text: str
    is_gap: bool = False


class Transcript:
    """The text of all tasks, in the order in which it came. It does no I/O."""

    def __init__(self, step: str | None = None, agent: str | None = None) -> None:
        self.step, self.agent = step, agent
        self.tasks: dict[object, TaskText] = {}
        self.pieces: list[Piece] = []

    def apply(self, event: Event) -> list[Token]:
        match event:
            case ProgressEvent(chunk=str(chunk)) if self.step in (None, event.step) and self.agent in (
                None,
                event.agent,
            ):
                # An agent of the first release names no task, and gives no offset.
                task = self.tasks.setdefault(event.task_id or (event.run_id, event.step), TaskText(event))
                return self.add(task, task.length if event.offset is None else event.offset, chunk)
            case ResetEvent() if event.task_id in self.tasks:
                self.rewind(self.tasks[event.task_id], 0)
            # After a failure, the next attempt may yet send the same text.
            case ResultEvent(result=result) if result.task_id in self.tasks and result.status != "failed":
                return self.finish(self.tasks[result.task_id])
            case DoneEvent():
                return [token for task in self.tasks.values() for token in self.finish(task)]
        return []

    def rewind(self, task: TaskText, position: int) -> None:
        texts = []
        for piece in self.pieces:
            if piece.task is task:
                if piece.is_gap:
                    break
                texts.append(piece.text)
        task.earlier, task.confirmed = "".join(texts), position

    def add(self, task: TaskText, offset: int, chunk: str) -> list[Token]:
        tokens = []
        if offset < task.confirmed:
            self.rewind(task, offset)
        elif offset > task.confirmed:
            tokens += self.finish(task)
            gap = Gap(GAP)
            gap.missing = offset - task.length
            tokens.append(self.append(task, gap, gap.missing))
        if task.confirmed < task.length:
            same = len(commonprefix([task.earlier[offset : offset + len(chunk)], chunk]))
            task.confirmed += same
            chunk = chunk[same:]
        if chunk:
            tokens += self.finish(task)
            tokens.append(self.append(task, Token(chunk), len(chunk)))
        return tokens

    def append(self, task: TaskText, token: Token, length: int) -> Token:
        self.pieces.append(Piece(task, task.length, str(token), isinstance(token, Gap)))
        task.length = task.confirmed = task.length + length
        return task.label(token)

    def finish(self, task: TaskText) -> list[Token]:
        """Takes back what the task has not sent again since its reset."""
        if task.confirmed == task.length:
            return []
        self.pieces = [piece for piece in self.pieces if piece.task is not task or piece.start < task.confirmed]
        for piece in self.pieces:
            if piece.task is task and not piece.is_gap:
                piece.text = piece.text[: task.confirmed - piece.start]
        task.length, task.earlier = task.confirmed, ""
        text = "".join(piece.text for piece in self.pieces)
        rewrite = Rewrite(f"\n{text}")
        rewrite.text = text
        return [task.label(rewrite)]


class TokenStream:
    def __init__(self, events: EventStream, transcript: Transcript) -> None:
        self.events, self.transcript = events, transcript
        self.ready: deque[Token] = deque()
        self.given: list[str] = []
        self.report: Report | None = None

    async def take(self) -> Token | None:
        while not self.ready:
            if (event := await self.events.take()) is None:
                return None
            if isinstance(event, DoneEvent):
                self.report = event.report
            self.ready += self.transcript.apply(event)
        token = self.ready.popleft()
        if isinstance(token, Rewrite):
            self.given = [token.text]
        else:
            self.given.append(token)
        return token

    async def close(self) -> None:
        await self.events.close()

    def text(self) -> str:
        self.given = ["".join(self.given)]
        return self.given[0]
