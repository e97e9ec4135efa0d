"""Runs a graph for one task: from its input, or from wherever an earlier start of the task has left it."""

import asyncio
import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from langchain_core.exceptions import LangChainException, OutputParserException
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint
from langgraph.errors import EmptyInputError, GraphRecursionError, InvalidUpdateError
from langgraph.pregel import Pregel
from langgraph.types import Interrupt

from ..._task import AsyncTask
from ..._values import Failure, Permanent, Retryable
from .._handler import described, is_refusal
from . import _session
from ._execution import EXECUTION, Execution, setting
from ._journal import Journal
from ._log import Log, Superseded, Used
from ._models import resend_text
from ._operations import Operations
from ._questions import as_json, ask_open_questions
from ._saver import Saver, config_of

Graph = Pregel[Any, Any, Any, Any]
# A deploy may change a question once or twice while it waits. One that changes more often does so by itself.
MAX_ROUNDS_IN_VAIN = 3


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
            input = None
        while True:
            await ask_open_questions(self.task, self.journal)
            output = await self.invoke(input)
            if not self.journal.has_open_questions:
                break
            # Each `interrupt` finds its answer in the journal, so the graph needs no `Command` to go on.
            input = None
        if self.task.session_id is not None:
            self.task.add_turn(_session.as_turn(self.saver, self.thread))
        return output

    async def invoke(self, input: object) -> Any:
        self.execution.begin_invocation()
        try:
            with setting(EXECUTION, self.execution), classified_errors(self.execution):
                output = await self.graph.ainvoke(
                    input, self.config, context=self.context, durability="sync", version="v2"
                )
        except Exception:
            await self.settle()
            raise
        await self.settle()
        # With no interrupt in the output, a node has caught those of its tools.
        if output.interrupts:
            self.record_questions(output.interrupts)
        await asyncio.wrap_future(self.journal.log.flush())
        return output.value

    def record_questions(self, reported: Sequence[Interrupt]) -> None:
        raised = self.execution.interrupts
        interrupts = {
            each.id: raised.get(each.id) or {each.id: {"value": as_json(each.value), "schema": each.response_schema}}
            for each in reported
        }
        if any(id in self.journal.answers for id in interrupts):
            raise Permanent(
                "the graph has stopped again at the interrupts that were just answered; have its nodes call "
                "`interrupt()`, and not raise the exception themselves"
            )
        if self.journal.rounds_in_vain >= MAX_ROUNDS_IN_VAIN and not self.journal.has_open_questions:
            raise Permanent(
                f"the graph's question has changed each of the {MAX_ROUNDS_IN_VAIN} times that it was answered, so no "
                f"answer was used, and it is now {reported[0].value!r:.200}; a node starts again from its top after an "
                "interrupt, so put what varies, such as the time or a random id, in `current_task().once(…)` or in an "
                "earlier node"
            )
        for questions in (interrupts | raised).values():
            self.journal.record_questions(questions)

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
def classified_errors(execution: Execution) -> Iterator[None]:
    try:
        yield
    except GraphRecursionError as error:
        raise Permanent(
            "the graph has reached its recursion limit; see that its loops end, or raise the limit with "
            '`agent(graph, config={"recursion_limit": …})`',
            code="limit",
        ) from error
    except Failure:
        raise
    except Exception as error:
        is_of_model = any(each is error for each in execution.model_errors)
        code = "model_error" if is_of_model or isinstance(error, OutputParserException) else "agent_error"
        # Another attempt would get the same stored answer from the model, so a parser would fail on it again.
        is_refused = isinstance(error, InvalidUpdateError | EmptyInputError | OutputParserException)
        is_final = isinstance(error, LangChainException) and getattr(error, "is_retryable", None) is False
        status = getattr(error, "status_code", None)
        if is_refused or is_final or (isinstance(status, int) and is_refusal(status)):
            raise Permanent(described(error), code=code) from error
        if is_of_model:
            raise Retryable(described(error), code=code) from error
        raise
