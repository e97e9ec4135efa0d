"""Turns `interrupt_before` and `interrupt_after` into approvals, in subgraphs too.

LangGraph lets any resume pass such a breakpoint, so a crash just before one would skip it. Here the graph passes only
once the journal has the approval. Before a `ToolNode`, each of its calls is approved, edited or rejected by itself.

A `ToolNode` also ends at the first interrupt or error of one of its tools, and leaves the others running. They are
noted here, so that they can finish before the task is suspended or fails.
"""

import asyncio
import functools
from collections.abc import Iterable
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph._internal._constants import CONFIG_KEY_TASK_ID
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.pregel import _loop
from langgraph.types import PregelExecutableTask

from ..._values import Json
from ._decisions import last_turn, rejection, schema_of
from ._execution import EXECUTION, Execution, digest
from ._questions import as_json


def reviews(checkpoint_id: str, node: PregelExecutableTask) -> dict[str, Json]:
    """The questions at the node's breakpoint, by their ids."""
    # A node has no writes before it has run. One that had finished before a crash has them at its breakpoint too, and
    # is still the task that this checkpoint has started.
    is_before = node.config["configurable"]["checkpoint_map"][namespace_above(node)] == checkpoint_id
    tools = getattr(node.proc, "steps", [node.proc])[0]
    if not (is_before and isinstance(tools, ToolNode)):
        arguments = {"before" if is_before else "after": node.name}
        review = {"tool": node.name, "arguments": arguments, "allowed": ["approve"]}
        return {digest(checkpoint_id, node.id): {"review": review}}
    found, turn = {}, last_turn(node.config)
    for call in tools._parse_input(node.input)[0]:
        review = {
            "tool": call["name"],
            "arguments": as_json(call["args"]),
            "allowed": ["approve", "edit", "reject"],
            "schema": schema_of(tools.tools_by_name.get(call["name"])),
        }
        found[call_id(node.id, call)] = {"review": review, "call": call["id"], "turn": turn and turn.id, "within": ""}
    return found


def namespace_above(node: PregelExecutableTask) -> str:
    return str(node.config["configurable"]["checkpoint_ns"].rpartition("|")[0])


def call_id(node_id: str, call: Any) -> str:
    return digest(node_id, call["id"], call["name"], call["args"])


def is_held(execution: Execution, checkpoint_id: str, node: PregelExecutableTask) -> bool:
    journal, questions = execution.journal, reviews(checkpoint_id, node)
    for id, question in questions.items():
        if id not in journal.answers:
            journal.record_questions({id: question})
        elif journal.answers[id]["type"] == "approve":
            journal.note_taken(id)
    return not questions.keys() <= journal.answers.keys()


def as_decided(execution: Execution, call: Any, runtime: ToolRuntime[Any, Any]) -> Any:
    """The call to make, or the message that stands for a rejected one."""
    node_id = runtime.config.get("configurable", {}).get(CONFIG_KEY_TASK_ID, "")
    if (decision := execution.journal.answers.get(id := call_id(node_id, call))) is None:
        return call
    execution.journal.note_taken(id)
    if decision["type"] == "reject":
        return rejection(decision, call["name"], call["id"])
    return {**call, "args": decision["edited_action"]["args"]} if decision["type"] == "edit" else call


def wrap_breakpoints() -> None:
    plain_should_interrupt = vars(_loop)["should_interrupt"]
    plain_run_one, plain_arun_one = ToolNode._run_one, ToolNode._arun_one

    def should_interrupt(checkpoint: Any, names: Any, nodes: Iterable[PregelExecutableTask]) -> Any:
        if (execution := EXECUTION.get()) is None:
            return plain_should_interrupt(checkpoint, names, nodes)
        at_breakpoint = plain_should_interrupt({**checkpoint, "versions_seen": {}}, names, nodes)
        return [node for node in at_breakpoint if is_held(execution, checkpoint["id"], node)]

    @functools.wraps(plain_run_one)
    def run_one(node: ToolNode, call: Any, input_type: Any, tool_runtime: Any) -> Any:
        if (execution := EXECUTION.get()) is not None:
            call = as_decided(execution, call, tool_runtime)
        return call if isinstance(call, ToolMessage) else plain_run_one(node, call, input_type, tool_runtime)

    @functools.wraps(plain_arun_one)
    async def arun_one(node: ToolNode, call: Any, input_type: Any, tool_runtime: Any) -> Any:
        if (execution := EXECUTION.get()) is not None:
            call = as_decided(execution, call, tool_runtime)
            if (running := asyncio.current_task()) and running.get_loop() is execution.loop:
                execution.running_tools.add(running)
                running.add_done_callback(execution.running_tools.discard)
        return call if isinstance(call, ToolMessage) else await plain_arun_one(node, call, input_type, tool_runtime)

    vars(_loop)["should_interrupt"] = should_interrupt
    for name, wrapper in {"_run_one": run_one, "_arun_one": arun_one}.items():
        setattr(ToolNode, name, wrapper)
