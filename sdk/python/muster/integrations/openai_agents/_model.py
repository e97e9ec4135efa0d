"""Checkpoints the calls of a model."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import agents
from agents.items import TResponseStreamEvent
from openai.types.responses import Response, ResponseCompletedEvent, ResponseIncompleteEvent
from pydantic import TypeAdapter

from ..._values import Json
from .._journal import current_scope
from ._policies import route_hosted_requests

USAGE = TypeAdapter(agents.Usage)
ENDS: dict[str, Any] = {"response.completed": ResponseCompletedEvent, "response.incomplete": ResponseIncompleteEvent}


def checkpointed_model(model: Any) -> Any:
    """A name is left to the provider."""
    if isinstance(model, CheckpointedModel) or not isinstance(model, agents.Model):
        return model
    return CheckpointedModel(model)


class CheckpointedProvider(agents.ModelProvider):
    def __init__(self, plain: agents.ModelProvider) -> None:
        self.plain = plain

    def get_model(self, model_name: str | None) -> agents.Model:
        model: agents.Model = checkpointed_model(self.plain.get_model(model_name))
        return model


@agents.Model.register
class CheckpointedModel:
    """It does not inherit from `Model`, whose defaults would hide the other methods of the wrapped model.

    A call is stored in one form whether it has streamed or not, so a deploy may change `stream` in mid-run.
    """

    def __init__(self, plain: agents.Model) -> None:
        self.plain = plain

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "plain"), name)

    async def get_response(self, *arguments: Any, **keywords: Any) -> agents.ModelResponse:
        live = None

        async def call() -> Json:
            nonlocal live
            live = await self.plain.get_response(*arguments, **keywords)
            usage = live.usage
            current_scope().journal.task.record_usage(
                input_tokens=usage.input_tokens, output_tokens=usage.output_tokens
            )
            response = {"id": live.response_id, "output": live.to_input_items(), "usage": usage_json(usage)}
            return {"type": "response.completed", "response": response, "end_turn": getattr(live, "end_turn", None)}

        stored = await current_scope().model(call)
        await route_hosted_requests(stored["response"], keywords["tools"] if "tools" in keywords else arguments[3])
        return live or response_of(stored)

    async def stream_response(
        self, instructions: Any, input: Any, settings: Any, tools: Any, schema: Any, *arguments: Any, **keywords: Any
    ) -> AsyncIterator[TResponseStreamEvent]:
        """The text goes to the watcher at once. The run gets the events when the call has been stored."""
        scope = current_scope()
        events: list[Any] = []

        async def call() -> Json:
            write = scope.writer()
            stream: Any = self.plain.stream_response(
                instructions, input, settings, tools, schema, *arguments, **keywords
            )
            async with contextlib.aclosing(stream) if hasattr(stream, "aclose") else contextlib.nullcontext():
                async for event in stream:
                    events.append(event)
                    if event.type == "response.output_text.delta" and (schema is None or schema.is_plain_text()):
                        write(event.delta)
            stored = stored_end(events)
            usage = stored["response"].get("usage") or {}
            scope.journal.task.record_usage(
                input_tokens=usage.get("input_tokens") or 0, output_tokens=usage.get("output_tokens") or 0
            )
            return stored

        stored = await scope.model(call)
        await route_hosted_requests(stored["response"], tools)
        for event in events or [end_of(stored)]:
            yield event


def usage_json(usage: agents.Usage) -> Json:
    return dict(USAGE.dump_python(usage, mode="json", exclude={"requests", "request_usage_entries"}))


def stored_end(events: list[Any]) -> Json:
    """The last event of a stream has the whole answer."""
    end = next((event for event in reversed(events) if event.type in ENDS), None)
    if end is None:
        last = events[-1] if events else None
        reason = getattr(getattr(last, "response", None), "error", None) or getattr(last, "message", "no reason given")
        raise agents.ModelBehaviorError(f"the model's stream ended without an answer: {reason}")
    # The rest of a response repeats the request, with its instructions and its tools.
    kept = {"id", "output", "usage", "status", "incomplete_details"}
    response = end.response.model_dump(mode="json", by_alias=True, exclude_unset=True, include=kept, warnings=False)
    if not response.get("output"):
        items = [event.item for event in events if event.type == "response.output_item.done"]
        response["output"] = [item.to_dict(mode="json", warnings=False) for item in items]
    end_turn = getattr(getattr(end, "_agents_control", None), "end_turn", None)
    return {"type": end.type, "response": response, "end_turn": end_turn}


def end_of(stored: Json) -> Any:
    # The library's `construct` builds the nested types, and unlike validation it keeps what a server has added.
    event = ENDS[stored["type"]].construct(type=stored["type"], response=stored["response"], sequence_number=0)
    if stored["end_turn"] is not None and hasattr(agents.Model, "with_turn_decision"):
        return agents.Model.with_turn_decision(event, end_turn=stored["end_turn"])
    return event


def response_of(stored: Json) -> agents.ModelResponse:
    response = Response.construct(**stored["response"])
    usage = USAGE.validate_python({**(stored["response"].get("usage") or {}), "requests": 1})
    made = agents.ModelResponse(output=[], usage=usage, response_id=response.id)
    made.output, made.end_turn = response.output, stored["end_turn"]
    return made
