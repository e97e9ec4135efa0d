"""Holds a tool call to a person's rejection or edit, even if the graph that is deployed by then no longer asks.

A question about a call notes which call that is. Every tool looks for a decision on its call just before it runs.
"""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph._internal._constants import CONFIG_KEY_READ
from langgraph.prebuilt import ToolNode

from ..._values import Json, Permanent
from ._execution import ENCLOSING_TOOL, Execution, current_node
from ._questions import Review, as_json


def last_turn(config: RunnableConfig) -> AIMessage | None:
    """The model's latest message in the state. Its id tells calls apart where a model uses their ids again."""
    try:
        messages = config["configurable"][CONFIG_KEY_READ]("messages")
    except KeyError:
        return None
    turns = [each for each in messages if isinstance(each, AIMessage)] if isinstance(messages, Sequence) else []
    return turns[-1] if turns else None


def subjects_of(reviews: list[Review]) -> list[Json]:
    """For each review of the current node: the ids of its call and of the model's turn, as far as they are known."""
    turn = last_turn(ensure_config())
    calls = list(turn.tool_calls) if turn else []
    subjects = []
    for review in reviews:
        same = [each for each in calls if (each["name"], as_json(each["args"])) == (review.tool, review.arguments)]
        call = next((each for each in same if review.call in (None, each["id"])), None)
        subject = {"call": review.call, "turn": None, "within": ENCLOSING_TOOL.get()}
        if turn and call:
            calls.remove(call)
            subject |= {"call": call["id"], "turn": turn.id}
        subjects.append(subject)
    return subjects


def schema_of(tool: BaseTool | None) -> Any:
    return None if tool is None else as_json(convert_to_openai_tool(tool)["function"].get("parameters"))


def tool_schema(execution: Execution, name: str) -> Any:
    """The schema of a tool in a `ToolNode` of the current node's graph."""
    nodes = execution.nodes.get(current_node().rpartition("|")[0], {})
    tools = (node.bound.tools_by_name.get(name) for node in nodes.values() if isinstance(node.bound, ToolNode))
    return schema_of(next(filter(None, tools), None))


def rejection(decision: Json, tool: str, call_id: str) -> ToolMessage:
    content = f"The call was not made: {decision['message']}"
    return ToolMessage(content, name=tool, tool_call_id=call_id, status="error")


def question_on(execution: Execution, tool: str, arguments: Any, options: Json) -> Json | None:
    """The latest answered question about this call."""
    journal, call_id = execution.journal, options.get("tool_call_id")
    with journal.lock:
        asked = [journal.questions[id] for id in reversed(journal.answers)]
    asked = [each for each in asked if "call" in each and each["review"]["tool"] == tool]
    turn = last_turn(ensure_config(options.get("config"))) if asked else None
    exact, altered = [], []
    for each in asked:
        is_known = None not in (call_id, each["call"])
        is_same_turn = turn is not None and each["turn"] is not None and each["turn"] == turn.id
        if (is_known and each["call"] != call_id) or (turn and each["turn"] and not is_same_turn):
            continue
        # With no id to go by, an equal call after the graph has had the decision is another call.
        if not is_known and each["id"] in journal.taken:
            continue
        if each["review"]["arguments"] == arguments:
            exact.append(each)
        elif is_known and is_same_turn:
            altered.append(each)
    return next(iter(exact + altered), None)


def decided_input(execution: Execution, tool: BaseTool, key: str, input: Any, options: Json) -> Any:
    """The input to run the tool with, or the message that stands for a rejected call."""
    if not isinstance(input, dict):
        return input
    own = tool._filter_injected_args(input)
    arguments = as_json(own)
    if (question := question_on(execution, tool.name, arguments, options)) is None:
        return input
    journal, call_id = execution.journal, options.get("tool_call_id")
    decision = journal.answers[question["id"]]
    if decision["type"] == "approve":
        return input
    has_ids = None not in (call_id, question["call"])
    if question["within"] == key and not has_ids:
        # The tool has asked about itself, and gets the decision when it asks again.
        return input
    if decision["type"] == "reject" and call_id is not None:
        if has_ids:
            journal.note_taken(question["id"])
        return rejection(decision, tool.name, call_id)
    if decision["type"] == "edit":
        edited = decision["edited_action"]["args"]
        if arguments == question["review"]["arguments"]:
            if has_ids:
                journal.note_taken(question["id"])
            execution.edited_tools[key] = [tool.name, edited]
            return {name: value for name, value in input.items() if name not in own} | edited
        if arguments == edited or question["id"] in journal.taken:
            return input
    raise Permanent(
        f"a person has chosen to {decision['type']} a call of `{tool.name}`, and the graph has changed so that it "
        "would make the call without that decision; the call was not made, so start a new run"
    )
