"""For tests: `Trial` runs one agent's handlers with no broker and no host, and `system` runs a whole project."""

import importlib
import json
import threading
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ._agent import Agent
from ._arguments import by_annotations, invalid
from ._job import Job, failure_of, sending
from ._json import encode, to_json
from ._process import run_on_lasting_loop
from ._trial_operations import METHODS, TIMEOUT, Asked, Journal, Several
from ._values import STATES, CallFailed, Json, Kind, Memory, Message, Permanent, Reply, Team

if TYPE_CHECKING:
    from ._stub_agent import AgentStub as AgentStub
    from ._stub_chat import ModelRequest as ModelRequest
    from ._stub_chat import ToolCall as ToolCall
    from ._stub_model import ModelStub as ModelStub
    from ._system import REAL as REAL
    from ._system import System as System
    from ._system import system as system
    from ._system_runs import Sleep as Sleep
else:

    def __getattr__(name):
        """Imports what only `system` needs on its first use, so that `Trial` works in a copy that lacks those files."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __package__), name)


__all__ = ["TIMEOUT", "Asked", "Several", "Trial", "Usage"]
_LAZY = {
    "AgentStub": "._stub_agent",
    "ModelStub": "._stub_model",
    **dict.fromkeys(["ModelRequest", "ToolCall"], "._stub_chat"),
    **dict.fromkeys(["REAL", "System", "system"], "._system"),
    "Sleep": "._system_runs",
}


@dataclass(frozen=True)
class Usage:
    """The sum of what a handler has given to `record_usage`."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0


@dataclass
class Trial:
    """A stand-in for an agent's host. Set the fields that matter, call `run` or `tell`, and look at them again.

    The manifest is not read, so contract files, `calls`, `talks_to` and `may_start` are not checked.
    """

    agent: Agent
    _: KW_ONLY
    config: Any = field(default_factory=dict)
    steps: Json = field(default_factory=dict)
    revision: Json | None = None
    team: Team | None = None
    session_id: str | None = None
    is_replay: bool = False
    session_state: Json = field(default_factory=dict)
    team_session_state: Json = field(default_factory=dict)
    workflow_session_state: Json = field(default_factory=dict)
    memories: list[Memory] = field(default_factory=list)
    history: list[Any] = field(default_factory=list)
    """The agent's earlier turns. Each `run` that succeeds adds its own."""
    tick: int = 0
    replies: dict[str, str] = field(default_factory=dict)
    """By agent: what it replies to any question. One that is not here never replies."""
    answers: dict[str, Any] = field(default_factory=dict)
    """By the name of an operation: its result, a `Failure`, `TIMEOUT`, a function of its input, or `Several` of those.

    No real time passes: a sleep ends at once, and an operation with a timeout and no answer times out. The winner of a
    `first` is its first operation that has an answer, or else the one with the shortest sleep or timeout.
    """
    targets: dict[str, Any] = field(default_factory=dict)
    """By target: the same, for a call whose name is not in `answers`."""
    operations: list[Asked] = field(default_factory=list, init=False)
    """What the last task has asked for, in order. Like `chunks` and `usage`, it starts afresh with each task."""
    chunks: list[str] = field(default_factory=list, init=False)
    usage: Usage = field(default=Usage(), init=False)
    progress: list[tuple[float | None, str]] = field(default_factory=list, init=False)
    said: list[Message] = field(default_factory=list, init=False)
    started: list[tuple[str, Any]] = field(default_factory=list, init=False)
    _checkpoints: Json = field(default_factory=dict, init=False, repr=False)
    _journal: Journal = field(default_factory=Journal, init=False, repr=False)
    _tasks: int = field(default=0, init=False, repr=False)

    def run(self, input: object, *, attempt: int = 1) -> Reply[Any]:
        """Returns the reply with its output as JSON, or raises the `Failure` that the host would see.

        An `attempt` above 1 goes on with the last task, and so has its checkpoints and its recorded operations.
        """
        line = self._handle("task", input, attempt)
        for state, changes in line["changes"].items():
            merged = getattr(self, state) | changes
            setattr(self, state, {k: v for k, v in merged.items() if v is not None or k not in changes})
        if "turn" in line:
            self.history.append(line["turn"])
        return Reply(line["output"], **{key: line[key] for key in ("confidence", "sources", "caveats", "partial")})

    def tell(self, sender: str, content: str, *, kind: Kind = "inform") -> Message:
        """Gives a message to the agent's handler of messages, and returns it once that is done."""
        if "message" not in self.agent._handlers:
            raise TypeError("the agent has no `on_message` handler")
        message = self._message(f"{sender}-{self._tasks + 1}", sender, "test", content, kind)
        self._handle("message", message, 1)
        return message

    def _message(self, id: str, sender: str, recipient: str, content: str, kind: Kind) -> Message:
        message = Message(id=id, sender=sender, recipient=recipient, content=content, kind=kind)
        return replace(message, sent_tick=self.tick, deliver_tick=self.tick)

    def _handle(self, kind: str, input: object, attempt: int) -> Json:
        lock = threading.RLock()
        mistakes: list[Exception] = []

        def handle_line(text: str) -> None:
            line = json.loads(text)
            if line["type"] != "call":
                with lock:
                    self._note(line)
                return
            try:
                with lock:
                    answer = {"value": self._perform(job.start, line["method"], line["params"])}
            except Permanent as error:
                failed = {"operation": error.operation} if isinstance(error, CallFailed) else {}
                answer = {"error": {"class": "permanent", "code": error.code, "message": str(error), **failed}}
            except Exception as error:
                # This is the test's mistake, so the handler must not be able to catch it and go on.
                mistakes.append(error)
                job.cancel()
                return
            job.answer(json.loads(encode({"call": line["call"], **answer})))

        with sending("the input"):
            input = to_json(input, by_type=by_annotations)
        if attempt == 1:
            self._tasks, self._checkpoints = self._tasks + 1, {}
            self._journal, self.chunks, self.usage = Journal(), [], Usage()
        self._journal.begin_attempt(self.answers, self.targets)
        self.operations = self._journal.asked
        start = {key: getattr(self, key) for key in ("config", "steps", "revision", "team", "session_id", *STATES)}
        start |= {"type": kind, "id": 1, "input": input, "request": input, "attempt": attempt, "replay": self.is_replay}
        start |= {"task_id": f"task-{self._tasks}", "run_id": "test", "traceparent": f"00-{'1' * 32}-{'1' * 16}-00"}
        job, handler = Job(json.loads(encode(start)), handle_line), self.agent._handlers[kind]
        text = run_on_lasting_loop(handler.run_async(job)) if handler.is_async else handler.run(job)
        job.close()
        if mistakes:
            raise mistakes[0]
        line: Json = json.loads(text)
        if line["type"] == "failure":
            raise failure_of(line)
        return line

    def _note(self, line: Json) -> None:
        match line["type"]:
            case "progress":
                self.progress.append((line["fraction"], line["note"]))
            case "emit":
                self.chunks.append(line["text"])
            case "usage":
                self.usage = Usage(
                    calls=self.usage.calls + 1,
                    input_tokens=self.usage.input_tokens + line["input_tokens"],
                    output_tokens=self.usage.output_tokens + line["output_tokens"],
                    cost=self.usage.cost + line.get("cost", 0),
                )

    def _perform(self, start: Json, method: str, params: Json) -> object:
        if method in METHODS:
            if start["type"] == "message":
                raise invalid(params["name"], "the handler of a message has no run; start one with `task.start`")
            return self._journal.perform(method, params)
        if method in ("remember", "start") and start["type"] != "message":
            raise Permanent(f"`{method}` is for the handler of a message")
        match method:
            case "checkpoint":
                return self._checkpoints.get(params["name"])
            case "keep":
                return self._checkpoints.setdefault(params["name"], {"value": params["value"]})
            case "history":
                return self.history if params["last"] is None else self.history[::-1][: params["last"]][::-1]
            case "talk":
                said = self._message(
                    f"test-{len(self.said) + 1}", "test", params["to"], params["content"], params["kind"]
                )
                due = params["at_tick"] or self.tick + (params["after_ticks"] or 0)
                self.said.append(replace(said, reply_to=params["reply_to"], deliver_tick=due))
                return self.said[-1]
            case "await_reply":
                return self._reply(params["question"])
            case "memories":
                return self.memories
            case "mark":
                return self._mark(params)
            case "remember":
                return self._remember(start["input"])
            case "start":
                self.started.append((params["target"], params["input"]))
                return f"run-{len(self.started)}"
            case "tick":
                return self.tick
        raise Permanent(f"cannot call `{method}`")

    def _reply(self, question: str) -> Message | None:
        asked = next((message.recipient for message in self.said if message.id == question), None)
        if asked is None or asked not in self.replies:
            return None
        return replace(
            self._message(f"{asked}-{question}", asked, "test", self.replies[asked], "reply"), reply_to=question
        )

    def _mark(self, params: Json) -> Memory:
        for index, memory in enumerate(self.memories):
            if memory.message_id == params["message_id"]:
                self.memories[index] = replace(memory, status=params["status"])
                return self.memories[index]
        raise Permanent(f"there is no memory `{params['message_id']}`")

    def _remember(self, message: Json) -> Memory:
        told = {key: message[key] for key in ("sender", "content", "kind", "sent_tick")}
        memory = Memory(message_id=message["id"], tick=self.tick, **told)
        if memory not in self.memories:
            self.memories.append(memory)
        return memory
