"""Names and stores the checkpoints of a framework's model calls and tool calls.

A framework's run starts again from its top after a crash or a suspension. Each call then finds its checkpoint by a name
that does not depend on timing: the digest of its scope's name, its key, and how often the scope has used that key.
"""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .._branches import restore
from .._json import printable
from .._task import AsyncTask
from .._values import CallFailed, Json, Permanent
from ._trail import Trail, Trails

FORMAT = 1
Key = tuple[str, ...]
SCOPE: ContextVar["Scope | None"] = ContextVar("muster_scope", default=None)


class Journal:
    """What the scopes of one job share."""

    def __init__(self, task: AsyncTask[Any], *, streams: bool) -> None:
        self.task, self.streams = task, streams
        self.trails = Trails(task)
        self.resources = contextlib.AsyncExitStack()
        """It is closed when the handler ends."""
        self.has_text = False
        self.has_model_failed = False
        """Whether the last model call raised. It left no checkpoint then, so another attempt may go better."""


class Scope:
    """The task, a run of an agent, or a tool call. The work inside one is named apart from that in any other."""

    def __init__(self, journal: Journal, name: str = "", *, depth: int = 0) -> None:
        self.journal, self.name, self.depth = journal, name, depth
        self.uses: Counter[Key] = Counter()
        self.unfinished: dict[str, Trail] = {}
        """By name: what a step had done when it raised."""

    @property
    def streams(self) -> bool:
        """Only the served agent's own run streams, and not one that a tool or a guardrail starts."""
        return self.journal.streams and self.depth == 1

    def next_name(self, key: Key) -> str:
        self.uses[key] += 1
        return self.name_of(key, self.uses[key])

    def name_of(self, key: Key, use: int = 1) -> str:
        digest = hashlib.sha256(json.dumps([self.name, key, use]).encode()).hexdigest()
        return f"{key[0]}-{digest[:24]}"

    @contextlib.contextmanager
    def claim(self, key: Key) -> Iterator[str]:
        """Work that raises gives its name back. A replay thus gets the result of whatever took the work's place."""
        name = self.next_name(key)
        uses = self.uses[key]
        try:
            yield name
        except BaseException:
            if self.uses[key] == uses:
                self.uses[key] -= 1
            raise

    @contextlib.contextmanager
    def entered(self) -> Iterator["Scope"]:
        token = SCOPE.set(self)
        try:
            yield self
        finally:
            restore(SCOPE, token)

    def inner(self, name: str) -> "Scope":
        return Scope(self.journal, name, depth=self.depth + 1)

    def run(self, agent: str, prompt: str) -> "Scope":
        """The scope of an agent's run. Runs that one tool starts side by side are told apart by agent and prompt."""
        return self.inner(self.next_name(("run", agent, prompt) if self.depth else ("run",)))

    async def model(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Checkpoints a model call, which gives JSON. The call reports its own text and usage."""
        journal = self.journal

        async def work() -> Json:
            had_text = journal.has_text
            try:
                return record(await call(), has_text=journal.has_text)
            except BaseException:
                journal.has_model_failed = True
                if self.streams:
                    journal.has_text = had_text
                raise

        with self.claim(("model",)) as name, size_explained(name, "the model's answer", "have the model write less"):
            stored = await journal.task.once(name, work)
        value = read(stored)
        journal.has_model_failed = False
        journal.has_text |= stored["has_text"]
        return value

    def writer(self) -> Callable[[str], None]:
        """Emits the text of one model call, with a blank line between it and that of an earlier call."""
        gap = "\n\n" if self.journal.has_text else ""

        def write(text: str) -> None:
            nonlocal gap
            if text and self.streams:
                self.journal.task.emit(gap + text)
                gap, self.journal.has_text = "", True

        return write

    async def step(self, key: Key, work: Callable[[], Awaitable[Any]], *, tool: str | None = None) -> Any:
        """Checkpoints the user's code, which gives JSON. Unlike the work of `once`, it may ask for operations."""
        task, trails = self.journal.task, self.journal.trails
        with self.claim(key) as name:
            if (stored := await task.recall(name)) is not None:
                value = read(stored)
                await trails.replay(json.loads(stored["trail"]))
                return value
            trail = self.unfinished.setdefault(name, [])
            with self.inner(name).entered(), trails.recording(trail):
                value = await work()
            made = record(value, trail=json.dumps(trails.finished(self.unfinished.pop(name))))
            what = f"the result of the tool `{printable(tool)}`" if tool else f"the result of the {key[0]} step"
            with size_explained(name, what, "have it return less, such as an excerpt or the address of a file"):
                return read(await task.once(name, lambda: made))

    async def fix(self, key: Key, value: Any) -> Any:
        """The value that was first given for this key, by whichever attempt. `step` may have stored it too."""
        task, name = self.journal.task, self.name_of(key)
        stored = await task.recall(name) or await task.once(name, lambda: record(value, trail="[]"))
        await self.journal.trails.replay(json.loads(stored["trail"]))
        return read(stored)

    async def peek(self, key: Key) -> Any:
        """What `fix` or the first `step` has stored for this key, or else None."""
        stored = await self.journal.task.recall(self.name_of(key))
        return stored and read(stored)

    def wait_name(self, verb: str, tool: str, call_id: str) -> str:
        """The name of an operation, which people see as a step of the run."""
        digest = self.next_name((verb, tool, call_id))[-8:]
        short = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in tool[:64])
        return f"{verb}-{short}-{digest}"

    async def approve(self, tool: str, call_id: str, arguments: Json, schema: Json | None) -> Json | str:
        """The arguments that a person has approved, or else what to tell the model."""
        name = self.wait_name("approve", tool, call_id)
        try:
            approved: Json = await self.journal.task.approve(name, printable(tool), arguments, schema=schema)
        except CallFailed as failure:
            if failure.code != "rejected":
                raise
            reason = str(failure).removeprefix(f"the operation `{failure.operation}` failed: ")
            return f"The tool was not called: {reason}"
        return approved


@contextlib.contextmanager
def size_explained(checkpoint: str, what: str, remedy: str) -> Iterator[None]:
    """The host's refusal names only the checkpoint, whose name means nothing to the agent's author."""
    try:
        yield
    except Permanent as refusal:
        why = str(refusal).partition(f"{checkpoint}` ")[2]
        if "`limits.payload`" not in why:
            raise
        message = f"{what} cannot be kept: it {why}; {remedy}, or raise that limit in muster.toml"
        raise Permanent(message, code="limit") from None


def edit_note(arguments: Json) -> str:
    """Goes beside a tool's result, since the model's own turn must go back to it unchanged."""
    return f"A person changed the arguments of this call to {json.dumps(arguments, ensure_ascii=False)}."


def record(value: Any, **more: object) -> Json:
    # As text, the value keeps the order of its keys, and whatever a payload may not hold, such as a NaN.
    return {"format": FORMAT, "value": json.dumps(value), **more}


def read(stored: Json) -> Any:
    if stored["format"] != FORMAT:
        raise Permanent(
            f"a later release of Muster has stored this agent's work, in format {stored['format']}; "
            "install that release of `muster-agents` again"
        )
    return json.loads(stored["value"])


def current_scope() -> Scope:
    scope = SCOPE.get()
    assert scope is not None
    return scope
