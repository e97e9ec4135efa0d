"""The agents of test_langgraph_system.py. The first argument names one."""

import asyncio
import contextlib
import operator
import os
import sys
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

import muster
from frameworks.langgraph_model import Scripted, calling, tool_loop
from frameworks.ledger import hold, note
from muster.integrations import current_task
from muster.integrations.langgraph import agent
from muster.integrations.langgraph._journal import Journal
from muster.integrations.langgraph._log import Log, Used
from muster.integrations.langgraph._saver import Saver


def script(messages):
    """The prompt "6 model-4" asks for six calls, and stops the fourth in mid-stream. Tools have gates too."""
    start = max(at for at, each in enumerate(messages) if isinstance(each, HumanMessage))
    number = 1 + sum(isinstance(each, AIMessage) for each in messages[start:])
    calls, *gates = messages[start].text.split()
    note(f"model {number}")
    yield f"Call {number} "
    if f"model-{number}" in gates:
        asyncio.run(hold(f"model-{number}"))
    yield f"saw {len(messages)}."
    if number < int(calls):
        for name in (f"{number}a", f"{number}b"):
            yield "look", {"name": name, "gates": gates}


@tool
async def look(name: str, gates: list[str]) -> str:
    """Looks something up."""
    if f"tool-{name}" in gates:
        await hold(f"tool-{name}")
    if f"ask-{name}" in gates:
        name += " " + interrupt(f"May I look at {name}?")
    if f"sleep-{name}" in gates:
        await current_task().sleep("pause", "48h")
    note(f"tool {name}")
    return name


@tool
def refund(amount: int) -> str:
    """Pays money back."""
    note(f"refund {amount}")
    return "done"


def refunds(mode):
    model = calling(*(("refund", {"amount": amount}) for amount in (1, 2, 3)))
    middleware = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)
    return create_agent(model, [refund], middleware=[middleware])


@tool
def dump() -> str:
    """Gives more than a checkpoint holds."""
    return os.urandom(600_000).hex()


def large():
    def load(state):
        return {"messages": [dump.invoke({}) if state["messages"][0].text == "tool" else dump.func()]}

    return StateGraph(MessagesState).add_node(load).add_edge(START, "load")


class Form(TypedDict):
    answers: Annotated[list[str], operator.add]


def form():
    """`RELEASE` stands for a deploy. The second rewords a question and adds a node, and the third removes one."""
    release = os.environ.get("RELEASE", "1")

    def name(state):
        return {"answers": [interrupt("Your name?" if release == "1" else "What are you called?")]}

    def age(state):
        return {"answers": [f"age {interrupt({'question': 'Your age?', 'unit': 'years'}, response_schema=int)}"]}

    def step(label):
        return lambda state: note(label) or {"answers": [label]}

    graph = StateGraph(Form).add_node("open", step("opened")).add_node(name).add_node("send", step("sent"))
    graph.add_edge(START, "open").add_edge("open", "name")
    if release == "3":
        return graph.add_edge("name", "send")
    graph.add_node(age).add_edge("open", "age").add_edge(["name", "age"], "send")
    if release == "2":
        graph.add_node("thank", step("thanked")).add_edge("send", "thank")
    return graph.compile(interrupt_before=["send"])


@muster.agent
async def conformance(task):
    """Runs the suite of LangGraph. After each part of it, a new saver must find the very same in the log."""

    async def opened(stack):
        log = stack.enter_context(contextlib.closing(Log(task, Used())))
        return Journal(log, await log.read())

    @checkpointer_test(name="Muster")
    async def saver():
        with contextlib.ExitStack() as stack:
            written = Saver(await opened(stack))
            yield written
            assert list(Saver(await opened(stack)).list(None)) == list(written.list(None))

    report = await validate(saver)
    return {name: [each.tests_passed, each.failures] for name, each in report.results.items() if each.detected}


if __name__ == "__main__":
    graphs = {"chat": tool_loop(Scripted(script=script), [look]), "form": form(), "large": large()}
    nested = StateGraph(MessagesState).add_node("inner", refunds("batched")).add_edge(START, "inner")
    graphs |= {"refunds": refunds("per_call"), "batch": refunds("batched"), "nested": nested}
    (conformance if sys.argv[1] == "conformance" else agent(graphs[sys.argv[1]])).serve()
