"""One turn of an agent of the OpenAI Agents SDK: its prompt, its history, its approvals, its output and its errors."""

import base64
import copy
from collections.abc import Iterable
from typing import Any

import agents
import openai
from agents.result import RunResultBase

from ..._agent import Agent
from ..._file import File
from ..._values import Failure, Json, Permanent, Retryable
from .._handler import Framework, FromTask, Parts, Turn, check_arguments, described, is_refusal, make_agent, text_of
from .._journal import Journal, read, record
from ._approvals import settle
from ._runner import check_supported, checkpoint_runs, target_of

OPTIONS = ("max_turns", "run_config", "hooks", "error_handlers")
TRIPWIRES = (
    agents.InputGuardrailTripwireTriggered,
    agents.OutputGuardrailTripwireTriggered,
    agents.ToolInputGuardrailTripwireTriggered,
    agents.ToolOutputGuardrailTripwireTriggered,
)


def agent(
    existing: agents.Agent[Any],
    *,
    input: Any = Any,
    prompt: FromTask | None = None,
    context: FromTask | None = None,
    stream: bool = True,
    version: str | None = None,
    **options: Any,
) -> Agent:
    """Makes a Muster agent of an agent of the OpenAI Agents SDK, which stays as it is.

    `input` is the type of `task.input`. `prompt` and `context` are functions of the task, and may be async. Without
    `prompt`, the model gets the whole input. `options`, such as `max_turns`, go to `Runner.run`.
    """
    if not isinstance(existing, agents.Agent):
        raise TypeError(f"`agent` takes an `agents.Agent`, and got {existing!r:.100}")
    check_arguments(options, OPTIONS, prompt=prompt, context=context)
    team = reachable(existing)
    for member in team:
        check_supported(member)
    checkpoint_runs()

    async def run_until_paused(start: agents.Agent[Any], input: Any, **more: Any) -> Any:
        if not stream:
            return await agents.Runner.run(start, input, **more, **options)
        result = agents.Runner.run_streamed(start, input, **more, **options)
        async for _ in result.stream_events():
            pass
        return result

    async def run(turn: Turn) -> object:
        earlier = await turn.earlier()
        start = await starting_agent(existing, earlier, turn.journal)
        history = [item for old in earlier for item in old["items"]]
        result = await run_until_paused(start, [*history, message_of(turn.prompt)], context=turn.context)
        while result.interruptions:
            result = await run_until_paused(start, await settle(result))
        items = [message_of(turn.remembered_prompt()), *new_items(result)]
        turn.remember({"agent": result.last_agent.name, "items": items})
        return result.final_output

    has_unknown_member = any(target_of(each) is None for member in team for each in member.handoffs)
    return make_agent(
        FRAMEWORK,
        run,
        description=existing.handoff_description,
        input=input,
        outputs=[Any] if has_unknown_member else [output_type(member) for member in team],
        prompt=prompt,
        context=context,
        stream=stream,
        version=version,
    )


def reachable(first: agents.Agent[Any]) -> list[agents.Agent[Any]]:
    """The agent, and those that handoffs lead to from it."""
    found = [first]
    for member in found:
        for target in map(target_of, member.handoffs):
            if target is not None and not any(target is each for each in found):
                found.append(target)
    return found


def output_type(member: agents.Agent[Any]) -> Any:
    if isinstance(member.output_type, agents.AgentOutputSchemaBase):
        return getattr(member.output_type, "output_type", Any)
    return member.output_type or str


async def starting_agent(first: agents.Agent[Any], earlier: list[Json], journal: Journal) -> agents.Agent[Any]:
    """The agent that ended the last turn, if the code still has it."""
    if not first.handoffs:
        return first
    # Another run of the session may end while this one waits, and a replay must start with the same agent.
    name = read(await journal.task.once("starting-agent", lambda: record(earlier[-1]["agent"] if earlier else None)))
    last = next((member for member in reachable(first) if member.name == name), first)
    if last is first:
        return first
    # Only the starting agent's input guardrails run, and a handoff in one turn must not lift them for the next.
    last = copy.copy(last)
    last.input_guardrails = [
        *first.input_guardrails,
        *(g for g in last.input_guardrails if g not in first.input_guardrails),
    ]
    return last


def message_of(parts: Parts) -> Json:
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": "user", "content": parts[0]}
    return {"role": "user", "content": [content_of(part) for part in parts]}


def content_of(part: str | File) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if text := text_of(part):
        return content_of(text)
    url = f"data:{part.media_type};base64,{base64.b64encode(part.content).decode()}"
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "filename": part.name, "file_data": url}


def new_items(result: RunResultBase) -> Iterable[Any]:
    given = 1 if isinstance(result.input, str) else len(result.input)
    return result.to_input_list()[given:]


def failure_of(error: BaseException, journal: Journal) -> Failure | None:
    if isinstance(error, TRIPWIRES):
        guardrail = getattr(error, "guardrail_result", error).guardrail  # type: ignore[union-attr]
        return Permanent(f"the guardrail `{guardrail.get_name()}` has tripped", code="guardrail")
    if isinstance(error, agents.MaxTurnsExceeded):
        return Permanent(f"{described(error)}; raise `max_turns` in the call of `agent`", code="usage_limit")
    if isinstance(error, openai.APIStatusError):
        is_final = is_refusal(error.status_code) or error.code == "insufficient_quota"
        return (Permanent if is_final else Retryable)(described(error), code="model_error")
    if isinstance(error, openai.APIError):
        return Retryable(described(error), code="model_error")
    if isinstance(error, agents.ModelBehaviorError | agents.ModelRefusalError):
        # An answer that is checkpointed would be the same in the next attempt.
        return (Retryable if journal.has_model_failed else Permanent)(described(error), code="model_error")
    if isinstance(error, agents.UserError) and isinstance(cause := error.__cause__, Exception):
        # This is how the SDK passes on what a tool has raised.
        return Permanent(str(cause), code=cause.code) if isinstance(cause, Permanent) else failure_of(cause, journal)
    return Permanent(described(error)) if isinstance(error, agents.UserError | openai.OpenAIError) else None


FRAMEWORK = Framework("openai-agents", ("agents",), failure_of)
