"""Gives each `interrupt` the answer to the very question that it asks.

LangGraph matches answers by their position in the node, so after a deploy, or in a node that is not deterministic, one
would go to a question that nobody has seen. Here a question's id is made of what it shows, and the answer comes from
the journal. A question that has changed thus has no answer, and is asked.
"""

import copy
import dataclasses
import types
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, interrupt
from pydantic import BaseModel, TypeAdapter

from ..._branches import WITHIN
from ..._values import Json, Permanent
from ._decisions import subjects_of, tool_schema
from ._execution import ENCLOSING_TOOL, EXECUTION, Execution, digest, node_attempt, stable_form
from ._questions import Review, as_json, inbox_requests, inbox_response, middleware_batch, middleware_call

plain_interrupt = types.FunctionType(interrupt.__code__, interrupt.__globals__)


def wrap_interrupt() -> None:
    """Graphs have imported the function by its name, so it has to stay the same object, and gets another body."""

    def body(value: Any, *, response_schema: Any = None) -> Any:
        # It runs with the globals of LangGraph's module, which has `interrupt` too.
        return vars(interrupt)["muster_body"](value, response_schema)

    vars(interrupt)["muster_body"] = answer_or_stop
    interrupt.__code__ = body.__code__


def answer_or_stop(value: Any, response_schema: Any) -> Any:
    if (execution := EXECUTION.get()) is None:
        return plain_interrupt(value, response_schema=response_schema)
    adapter = None if response_schema is None or isinstance(response_schema, dict) else TypeAdapter(response_schema)
    schema = adapter.json_schema() if adapter else response_schema
    shown = as_json(value)
    stop = Interrupt(value, response_schema=schema)
    if reviews := middleware_batch(shown):
        answer: Any = {"decisions": decisions_on(execution, reviews, stop)}
    elif review := middleware_call(shown, schema):
        (answer,) = decisions_on(execution, [review], stop)
    elif reviews := inbox_requests(shown):
        answer = [inbox_response(each) for each in decisions_on(execution, reviews, stop)]
    else:
        id = question_id(execution, [value, schema])
        (answer,) = answers_to(execution, {id: {"value": shown, "schema": schema}}, stop)
    return adapter.validate_python(answer) if adapter else answer


def decisions_on(execution: Execution, reviews: list[Review], stop: Interrupt) -> list[Json]:
    """Each call is a question of its own, so a decision stays with its call when others join or leave the batch."""
    # A tool that asks about itself already runs with the person's edit.
    if [[each.tool, each.arguments] for each in reviews] == [execution.edited_tools.get(ENCLOSING_TOOL.get())]:
        return [{"type": "approve"}]
    questions = {}
    for review, subject in zip(reviews, subjects_of(reviews), strict=True):
        id = question_id(execution, ["approval", review.tool, review.arguments, subject["call"]])
        fields = dataclasses.asdict(review) | {"schema": review.schema or tool_schema(execution, review.tool)}
        questions[id] = {"review": fields, **subject}
    decisions = answers_to(execution, questions, stop)
    for review, decision in zip(reviews, decisions, strict=True):
        if decision["type"] not in review.allowed:
            raise Permanent(
                f"a person has chosen to {decision['type']} a call of `{review.tool}`, and the graph no longer allows "
                "that decision, so the call was not made; start a new run"
            )
    return decisions


def question_id(execution: Execution, question: object) -> str:
    with execution.call_key(["interrupt", WITHIN.get(), comparable(question)], attempt=node_attempt()) as key:
        return key


def answers_to(execution: Execution, questions: dict[str, Json], stop: Interrupt) -> list[Any]:
    """Stops the graph unless every question has its answer."""
    journal = execution.journal
    if unanswered := {id: each for id, each in questions.items() if id not in journal.answers}:
        stop.id = digest(*unanswered)
        execution.interrupts[stop.id] = unanswered
        raise GraphInterrupt((stop,))
    for id in questions:
        journal.note_taken(id)
    return [copy.deepcopy(journal.answers[id]) for id in questions]


def comparable(value: Any) -> Any:
    """All that a person sees of a value, without what differs by itself: an order of keys, a message's id."""
    if isinstance(value, BaseMessage):
        return comparable(stable_form(value))
    if isinstance(value, BaseModel):
        return comparable(value.model_dump())
    if dataclasses.is_dataclass(value):
        return comparable({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return {"keys": comparable({digest(comparable(item)) for item in value.items()})}
    if isinstance(value, set | frozenset):
        return sorted(digest(comparable(item)) for item in value)
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return as_json(value)
