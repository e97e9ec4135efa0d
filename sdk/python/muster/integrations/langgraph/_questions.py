"""Puts a graph's interrupts to a person: as approvals if they have the shape of one, and otherwise as questions."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from ..._task import AsyncTask
from ..._values import CallFailed, Json
from ._journal import Journal

MAX_QUESTION_BYTES = 4000
QUESTION_KEYS = ("question", "message", "prompt", "description")
DEFAULT_QUESTION = "The graph needs an answer to go on."


@dataclass(frozen=True)
class Review:
    """A call that needs an approval. `allowed` has those of "approve", "edit" and "reject" that the graph accepts."""

    tool: str
    arguments: Json
    allowed: Collection[str]
    schema: Json | None = None
    call: str | None = None
    """The id of the call, if the interrupt gives it."""


def as_json(value: object) -> Any:
    return to_jsonable_python(value, fallback=repr, bytes_mode="base64", inf_nan_mode="strings")


async def ask_open_questions(task: AsyncTask[Any], journal: Journal) -> None:
    """The questions must be durable by now, so that a replay asks the same, whatever code is deployed by then."""
    questions = [each for each in journal.questions.values() if each["id"] not in journal.answers]
    answers = await asyncio.gather(*(answer(task, each) for each in questions))
    for question, value in zip(questions, answers, strict=True):
        journal.record("answer", id=question["id"], value=value)


async def answer(task: AsyncTask[Any], question: Json) -> Any:
    """The person's answer, or their decision on a call."""
    name = question["name"]
    if "review" in question:
        return await decide(task, name, Review(**question["review"]))
    value = question["value"]
    texts = [value.get(key) for key in QUESTION_KEYS] if isinstance(value, dict) else [value]
    text = next(filter(is_question, texts), DEFAULT_QUESTION)
    params = {"question": text, "show": None if value == text else value, "schema": question["schema"]}
    # `task.ask` takes a type, and an interrupt has a JSON Schema.
    return await task._operation("ask", name, {key: each for key, each in params.items() if each is not None})


def is_question(text: object) -> bool:
    return isinstance(text, str) and bool(text.strip()) and len(text.encode()) <= MAX_QUESTION_BYTES


async def decide(task: AsyncTask[Any], name: str, review: Review) -> Json:
    """The person's decision, in the form that LangChain's `HumanInTheLoopMiddleware` reads."""
    schema = (review.schema or {"type": "object"}) if "edit" in review.allowed else {"const": review.arguments}
    try:
        arguments = await task.approve(name, review.tool, review.arguments, schema=schema)
    except CallFailed as failure:
        if failure.code != "rejected" or "reject" not in review.allowed:
            raise
        return {"type": "reject", "message": str(failure).removeprefix(f"the operation `{name}` failed: ")}
    if arguments == review.arguments:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": review.tool, "args": arguments}}


def middleware_batch(value: Any) -> list[Review]:
    """`HumanInTheLoopMiddleware` asks about all the calls of a model's turn at once, unless it is told otherwise."""
    try:
        configs = {config["action_name"]: config for config in value["review_configs"]}
        reviews = []
        for request in value["action_requests"]:
            config = configs[request["name"]]
            reviews.append(
                Review(request["name"], request["args"], config["allowed_decisions"], config.get("args_schema"))
            )
    except (KeyError, TypeError):
        return []
    return reviews if all("approve" in review.allowed for review in reviews) else []


def middleware_call(value: Any, schema: Json | None) -> Review | None:
    """With `interrupt_mode="per_call"`, the decisions that are allowed show only in the schema of the answer."""
    match value, schema:
        case {"type": "tool_approval", "name": str(tool), "args": dict(arguments)}, dict(schema):
            definitions = schema.get("$defs", {})
            members = [each.get("properties", {}) for each in (schema, *definitions.values())]
            allowed = [each.get("type", {}).get("const") for each in members]
            edited = definitions.get("EditedAction", {}).get("properties", {}).get("args", {})
            if reference := edited.get("$ref"):
                edited = definitions[reference.rpartition("/")[2]] | {"$defs": definitions}
            return Review(tool, arguments, allowed, edited, value.get("tool_call_id")) if "approve" in allowed else None
    return None


def inbox_requests(value: Any) -> list[Review]:
    """A list of LangGraph's `HumanInterrupt`."""
    flags = {"approve": "allow_accept", "edit": "allow_edit", "reject": "allow_ignore"}
    try:
        reviews = []
        for each in value:
            allowed = [decision for decision, flag in flags.items() if each["config"][flag]]
            reviews.append(Review(each["action_request"]["action"], each["action_request"]["args"], allowed))
    except (KeyError, TypeError):
        return []
    return reviews if all("approve" in review.allowed for review in reviews) else []


def inbox_response(decision: Json) -> Json:
    if edited := decision.get("edited_action"):
        return {"type": "edit", "args": {"action": edited["name"], "args": edited["args"]}}
    return {"type": "accept" if decision["type"] == "approve" else "ignore", "args": None}
