"""Makes an agent of a graph: its input, its output and its description."""

import asyncio
import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, get_type_hints

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph, add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel

from ..._agent import Agent
from ..._process import GuardedExecutor
from ..._task import AsyncTask
from ..._values import Permanent
from .._current import serving
from .._handler import FromTask, check_arguments, made_by
from ._breakpoints import wrap_breakpoints
from ._interrupts import wrap_interrupt
from ._models import wrap_models
from ._run import Graph, Options, run
from ._subgraphs import wrap_subgraphs
from ._tools import wrap_tools

# A node or tool that is a plain function takes a thread of the loop's executor, which by default has only a few.
MAX_THREADS = 512
WIDENED_LOOPS: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def agent(
    existing: Graph | StateGraph[Any, Any, Any, Any],
    *,
    input: Any = Any,
    graph_input: FromTask | None = None,
    output: Callable[[Any], object] | None = None,
    context: FromTask | None = None,
    config: RunnableConfig | None = None,
    stream: bool = True,
    version: str | None = None,
) -> Agent:
    """Makes a Muster agent of a graph, compiled or not, or of an `@entrypoint`. The graph stays as it is.

    `input` is the type of `task.input`. `graph_input` and `context` are functions of the task, and may be async.
    `output` turns what the graph returns into the task's output, whose type is its return annotation. Without these,
    a graph of messages takes text and returns its answer, and any other input and output pass as they are.
    """
    graph = existing.compile() if isinstance(existing, StateGraph) else existing
    if not isinstance(graph, Pregel):
        raise TypeError(
            f"`agent` takes a `StateGraph`, a compiled graph or an `@entrypoint`, and got {existing!r:.100}"
        )
    check_arguments({}, (), graph_input=graph_input, context=context)
    if output is not None and not callable(output):
        raise TypeError('`output` must be a function of the final state, as in `output=lambda state: state["answer"]`')
    wrap_framework()

    async def handle(task: AsyncTask[Any]) -> Any:
        widen_executor()
        with serving(task):
            given = default_input(graph, task) if graph_input is None else await made_by(graph_input, task)
            made = None if context is None else await made_by(context, task)
            state = await run(graph, task, given, Options(config or {}, made, streams=stream))
            if output is not None:
                return output(state)
            return answer_in(state) if graph_input or isinstance(task.input, str) else state

    hints = get_type_hints(output, include_extras=True) if inspect.isroutine(output) else {}
    handle.__annotations__ = {"task": AsyncTask[input], "return": hints.get("return", Any)}
    handle.__doc__ = description(graph)
    return Agent(handle, version=version)


@functools.cache
def wrap_framework() -> None:
    wrap_models()
    wrap_tools()
    wrap_interrupt()
    wrap_breakpoints()
    wrap_subgraphs()


def widen_executor() -> None:
    if (loop := asyncio.get_running_loop()) not in WIDENED_LOOPS:
        WIDENED_LOOPS.add(loop)
        loop.set_default_executor(GuardedExecutor(MAX_THREADS, thread_name_prefix="asyncio"))


def default_input(graph: Graph, task: AsyncTask[Any]) -> object:
    if not isinstance(graph, CompiledStateGraph):
        return task.input
    value = task._job.start["input"]
    keys = list(graph.builder.schemas[graph.builder.input_schema])
    if isinstance(value, dict) and getattr(graph.channels.get("messages"), "operator", None) is add_messages:
        try:
            add_messages([], copy.deepcopy(value.get("messages", [])))
        except (ValueError, TypeError, NotImplementedError) as error:
            raise Permanent(f"the input's `messages` cannot be read: {error}") from None
    if keys == ["__root__"] or value == {} or (isinstance(value, dict) and any(key in value for key in keys)):
        return value
    if isinstance(value, str) and "messages" in keys:
        return {"messages": [HumanMessage(value)]}
    text = "text, or " if "messages" in keys else ""
    raise Permanent(
        f"the graph takes {text}an object with some of the keys {', '.join(keys)}, and got {value!r:.100}; "
        "send that, or convert the input with `agent(graph, graph_input=…)`"
    )


def answer_in(state: Any) -> Any:
    """The structured response or the last message's text. For a state that has neither, the state itself."""

    def field(name: str) -> Any:
        return state.get(name) if isinstance(state, dict) else getattr(state, name, None)

    if (structured := field("structured_response")) is not None:
        return structured
    messages = state if isinstance(state, list) else field("messages")
    last = messages[-1] if isinstance(messages, list) and messages else state
    return str(last.text) if isinstance(last, BaseMessage) else state


def description(graph: Graph) -> str | None:
    """The `description` in the graph's metadata, or else the docstring of an entrypoint."""
    if described := (graph.config or {}).get("metadata", {}).get("description"):
        return str(described)
    if isinstance(graph, CompiledStateGraph) or len(graph.nodes) != 1:
        return None
    (node,) = graph.nodes.values()
    function = getattr(node.bound, "func", None) or getattr(node.bound, "afunc", None)
    return function.__doc__ if inspect.isroutine(function) else None
