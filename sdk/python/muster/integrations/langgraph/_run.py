"""Runs a graph for one task: from its input, or from wherever an earlier start of the task has left it."""

import asyncio
import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from langchain_core.exceptions import LangChainException, OutputParserException
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint
from langgraph.errors import EmptyInputError, GraphRecursionError, InvalidUpdateError
from langgraph.pregel import Pregel
from langgraph.types import Command

from ..._task import AsyncTask
from ..._values import Permanent
from .._handler import described, is_refusal
from . import _session
from ._execution import EXECUTION, Execution, setting
from ._journal import Journal
from ._log import Log, Superseded, Used
from ._models import resend_text
from ._operations import Operations
from ._questions import ask_open_questions, record_interrupt
from ._saver import Saver, config_of

Graph = Pregel[Any, Any, Any, Any]


@dataclass(frozen=True)
class Options:
    config: RunnableConfig
    context: object
    streams: bool


async def run(graph: Graph, task: AsyncTask[Any], input: object, options: Options) -> Any:
    """What the graph's `invoke` would return, once no interrupt is left."""
    used, operations = Used(), Operations(task)
    used.watch(task, warns_of_reuse=True)
    while True:
        with contextlib.closing(Log(task, used)) as log, contextlib.suppress(Superseded):
            saver = Saver(Journal(log, await log.read()))
            await operations.replay(saver.journal)
            return await Runner(graph, task, saver, options).run(input)


class Runner:
    """Invokes the graph until it ends, and asks its questions in between."""

    def __init__(self, graph: Graph, task: AsyncTask[Any], saver: Saver, options: Options) -> None:
        self.task, self.journal, self.context = task, saver.journal, options.context
        self.saver = cast(Saver, graph._apply_checkpointer_allowlist(saver))
        self.graph = copy.copy(graph)
        self.graph.checkpointer = self.saver
        # Nothing reads the graph's own stream, and a wait for it would keep the task from being suspended.
        self.graph.stream_eager = False
        self.thread = task.session_id or task.id
        configurable = {**options.config.get("configurable", {}), "thread_id": self.thread}
        self.config: RunnableConfig = {**options.config, "configurable": configurable}
        self.execution = Execution(task, self.journal, self.saver.serde, streams=options.streams)

    async def run(self, input: object) -> Any:
        resend_text(self.execution)
        latest = self.saver.get_tuple(config_of((self.thread, "")))
        if latest is None or _session.IS_CARRIED in latest.metadata:
            for turn in await self.task.history(last=1):
                _session.restore(self.saver, self.thread, turn)
        else:
            require_pending_nodes(self.graph, latest.checkpoint)
            input = await self.resumption()
        while True:
            output = await self.invoke(input)
            if not self.has_stopped():
                break
            if isinstance(input, Command) and input.resume and input.resume == self.undelivered_answers():
                raise Permanent(
                    "the graph has stopped again at the interrupts that were just answered; have its nodes call "
                    "`interrupt()`, and not raise the exception themselves"
                )
            input = await self.resumption()
        if self.task.session_id is not None:
            self.task.add_turn(_session.as_turn(self.saver, self.thread))
        return output

    def has_stopped(self) -> bool:
        return bool(self.journal.undelivered) or len(self.journal.answers) < len(self.journal.questions)

    def undelivered_answers(self) -> dict[str, Any]:
        return {id: self.journal.answers.get(id) for id in self.journal.undelivered}

    async def resumption(self) -> Command[Any] | None:
        """The input with which the graph goes on.

        An answer that the graph may have taken already is not given again, since LangGraph would take it for the
        answer to the node's next interrupt. If the graph still needs it, it stops at the same question again.
        """
        await ask_open_questions(self.task, self.journal)
        answers = self.undelivered_answers()
        self.journal.undelivered = []
        return Command(resume=answers) if answers else None

    async def invoke(self, input: object) -> Any:
        self.execution.begin_invocation()
        try:
            with setting(EXECUTION, self.execution), permanent_errors():
                output = await self.graph.ainvoke(
                    input, self.config, context=self.context, durability="sync", version="v2"
                )
        except Exception:
            await self.settle()
            raise
        await self.settle()
        interrupts = {each.id: each for each in (*output.interrupts, *self.execution.tool_interrupts)}
        # With no interrupt in the output, a node has caught those of its tools.
        for interrupt in interrupts.values() if output.interrupts else ():
            record_interrupt(self.journal, interrupt)
        await asyncio.wrap_future(self.journal.log.flush())
        return output.value

    async def settle(self) -> None:
        """Waits for the tools that are still running, and for every write. It raises if a write has failed."""
        if self.execution.running_tools:
            await asyncio.wait(self.execution.running_tools)
        await asyncio.wrap_future(self.journal.log.flush())


def require_pending_nodes(graph: Graph, checkpoint: Checkpoint) -> None:
    """LangGraph passes over a node that a deploy has removed, and would end the run as if it had succeeded."""
    values = checkpoint["channel_values"]
    pending = [name.removeprefix("branch:to:") for name in values if name.startswith("branch:to:")]
    pending += [send.node for send in values.get("__pregel_tasks", ())]
    for name in pending:
        if name not in graph.nodes:
            raise Permanent(
                f"the run had reached the node {name!r}, which the graph no longer has; keep a node until the runs "
                "that wait at it have ended, or start this one afresh with `muster runs retry`"
            )


@contextlib.contextmanager
def permanent_errors() -> Iterator[None]:
    try:
        yield
    except GraphRecursionError as error:
        raise Permanent(
            "the graph has reached its recursion limit; see that its loops end, or raise the limit with "
            '`agent(graph, config={"recursion_limit": …})`',
            code="limit",
        ) from error
    except Exception as error:
        # A retry would get the same stored answer from the model, so a parser would fail on it again.
        is_refused = isinstance(error, InvalidUpdateError | EmptyInputError | OutputParserException)
        is_final = isinstance(error, LangChainException) and getattr(error, "is_retryable", None) is False
        status = getattr(error, "status_code", None)
        if is_refused or is_final or (isinstance(status, int) and is_refusal(status)):
            raise Permanent(described(error)) from error
        raise
