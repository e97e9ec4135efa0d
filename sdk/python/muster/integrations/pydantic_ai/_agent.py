"""One turn of a Pydantic AI agent: its prompt, its history, its output and its errors."""

import dataclasses
from typing import Any

from pydantic_ai import BinaryContent, DeferredToolRequests, exceptions
from pydantic_ai._output import types_from_output_spec
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.durable_exec import BaseDurabilityCapability, is_non_retryable
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelRequest, UserContent, UserPromptPart

from ..._agent import Agent
from ..._file import File
from ..._values import Failure, Permanent, Retryable
from .._handler import Framework, FromTask, Parts, Turn, check_arguments, described, is_refusal, make_agent, text_of
from .._journal import Journal
from ._durability import checkpoint_runs

OPTIONS = ("model", "model_settings", "instructions", "usage_limits", "retries", "metadata", "event_stream_handler")


def agent(
    existing: AbstractAgent[Any, Any],
    *,
    input: Any = Any,
    prompt: FromTask | None = None,
    deps: FromTask | None = None,
    stream: bool = True,
    version: str | None = None,
    **options: Any,
) -> Agent:
    """Makes a Muster agent of a Pydantic AI agent, which stays as it is.

    `input` is the type of `task.input`. `prompt` and `deps` are functions of the task, and may be async. Without
    `prompt`, the model gets the whole input. `options`, such as `usage_limits`, go to the agent's `run`.
    """
    if not isinstance(existing, AbstractAgent):
        raise TypeError(f"`agent` takes a `pydantic_ai.Agent`, and got {existing!r:.100}")
    if engine := BaseDurabilityCapability.from_agent(existing):
        raise TypeError(f"the agent already runs on {engine.engine_name}; remove its `{type(engine).__name__}`")
    check_arguments(options, OPTIONS, prompt=prompt, deps=deps)
    checkpoint_runs()

    async def run(turn: Turn) -> object:
        history = ModelMessagesTypeAdapter.validate_python([each for old in await turn.earlier() for each in old])
        asked = content_of(turn.prompt)
        # The system prompt is in the session's first turn, which the history drops in time.
        capabilities = [ReinjectSystemPrompt()] if history else None
        result = await existing.run(
            asked, message_history=history, deps=turn.context, capabilities=capabilities, infer_name=False, **options
        )
        messages = with_prompt(result.new_messages(), asked, content_of(turn.remembered_prompt()))
        turn.remember(ModelMessagesTypeAdapter.dump_python(messages, mode="json"))
        if isinstance(output := result.output, BinaryContent):
            return File(output.identifier, output.media_type, output.data)
        return output

    kinds = [kind for kind in types_from_output_spec(existing.output_type) if kind is not DeferredToolRequests]
    return make_agent(
        FRAMEWORK,
        run,
        description=existing.description,
        input=input,
        outputs=[File if isinstance(kind, type) and issubclass(kind, BinaryContent) else kind for kind in kinds],
        prompt=prompt,
        context=deps,
        stream=stream,
        version=version,
    )


def content_of(parts: Parts) -> str | list[UserContent]:
    content: list[UserContent] = [
        part if isinstance(part, str) else text_of(part) or BinaryContent(part.content, media_type=part.media_type)
        for part in parts
    ]
    return content[0] if len(content) == 1 and isinstance(content[0], str) else content


def with_prompt(messages: list[ModelMessage], old: object, new: str | list[UserContent]) -> list[ModelMessage]:
    if old == new or not messages or not isinstance(first := messages[0], ModelRequest):
        return messages
    parts = [
        dataclasses.replace(part, content=new) if isinstance(part, UserPromptPart) and part.content == old else part
        for part in first.parts
    ]
    return [dataclasses.replace(first, parts=parts), *messages[1:]]


def failure_of(error: BaseException, journal: Journal) -> Failure | None:
    if isinstance(error, exceptions.UsageLimitExceeded):
        return Permanent(described(error), code="usage_limit")
    if isinstance(error, exceptions.ModelAPIError):
        is_final = isinstance(error, exceptions.ModelRequestRejectedError | exceptions.ModelQuotaExceededError)
        is_final |= isinstance(error, exceptions.ModelHTTPError) and is_refusal(error.status_code)
        return (Permanent if is_final else Retryable)(described(error), code="model_error")
    if isinstance(error, exceptions.UnexpectedModelBehavior):
        # An answer that is checkpointed would be the same in the next attempt.
        return (Retryable if journal.has_model_failed else Permanent)(described(error), code="model_error")
    return Permanent(described(error)) if is_non_retryable(error) else None


FRAMEWORK = Framework("pydantic-ai", ("pydantic_ai", "pydantic_graph"), failure_of)
