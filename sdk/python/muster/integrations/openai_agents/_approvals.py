"""Turns a run's interruptions into Muster's approvals."""

import asyncio
import contextlib
import json
from typing import Any

import agents

from .._journal import current_scope
from ._tools import Invoker


async def settle(result: agents.RunResult | agents.RunResultStreaming) -> agents.RunState[Any]:
    """Waits for a decision on each interruption, side by side, and gives the state to go on from."""
    state = result.to_state()
    rejections = await asyncio.gather(*(decide(item) for item in result.interruptions))
    for item, rejection in zip(result.interruptions, rejections, strict=True):
        if rejection is None:
            state.approve(item)
        else:
            state.reject(item, rejection_message=rejection)
    return state


async def decide(item: agents.ToolApprovalItem) -> str | None:
    """None if the call may go ahead, or else what to tell the model."""
    scope, name, call_id = current_scope(), item.qualified_name or "tool", item.call_id or ""
    invoker: Invoker | None = getattr(item.agent, "muster_invokers", {}).get(name)
    arguments = {"input": item.arguments}
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(item.arguments or "{}"), dict):
            arguments = parsed
    # The host knows an operation by all that it asks, so a replay must not show a newer schema.
    schema = await scope.fix(("asked", name, call_id), invoker.tool.params_json_schema if invoker else None)
    answer = await scope.approve(name, call_id, arguments, schema)
    if isinstance(answer, str):
        return answer
    if answer == arguments:
        return None
    if invoker is None:
        # Only a function tool can be called with other arguments than the model's.
        return f"The tool was not called. A person asks that you call it with {json.dumps(answer, ensure_ascii=False)}."
    invoker.edits[call_id] = answer
    return None
