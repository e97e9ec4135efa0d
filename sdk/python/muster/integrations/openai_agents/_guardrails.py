"""Checkpoints the verdicts of guardrails."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import agents
from agents.tool_context import ToolContext

from ..._values import Json
from .._journal import current_scope

Edit = Callable[[ToolContext[Any]], ToolContext[Any]]


def checkpointed_guardrails(guardrails: list[Any] | None, edited: Edit | None = None) -> Any:
    """`edited` is for the guardrails of a tool, which must see the arguments that a person has edited."""
    return guardrails and [checkpointed(each, edited) for each in guardrails]


def checkpointed(guardrail: Any, edited: Edit | None) -> Any:
    name, live_function = guardrail.get_name(), guardrail.guardrail_function

    async def check(*arguments: Any) -> Any:
        live, call_id = None, ""
        if edited is not None:
            data = copy.copy(arguments[0])
            data.context = edited(data.context)
            arguments, call_id = (data,), data.context.tool_call_id

        async def work() -> Json:
            nonlocal live
            verdict = live_function(*arguments)
            live = await verdict if inspect.isawaitable(verdict) else verdict
            return {"behavior": live.behavior} if edited else {"is_tripped": bool(live.tripwire_triggered)}

        stored = await current_scope().step(("guardrail", type(guardrail).__name__, name, call_id), work)
        if live is not None:
            return live
        if edited is not None:
            return agents.ToolGuardrailFunctionOutput(output_info=None, behavior=stored["behavior"])
        return agents.GuardrailFunctionOutput(output_info=None, tripwire_triggered=stored["is_tripped"])

    made = copy.copy(guardrail)
    made.guardrail_function, made.name = check, name
    return made
