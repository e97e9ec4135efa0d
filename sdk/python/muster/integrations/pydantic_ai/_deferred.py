"""Turns Pydantic AI's approvals and deferred calls into Muster's approvals and questions."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolApproved, ToolDenied, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ToolCallPart
from pydantic_core import to_jsonable_python

from ..._values import Json
from .._journal import current_scope, edit_note


@dataclass
class Deferred(AbstractCapability[Any]):
    """Waits for whatever the agent's own handlers have left unresolved. Make one for each run."""

    edits: dict[str, Json] = field(default_factory=dict)
    """By the id of a tool call: the arguments that a person has put in place of the model's."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        approvals = asyncio.gather(*(self.approve(ctx, call) for call in requests.approvals))
        answers = asyncio.gather(*(ask(call, requests) for call in requests.calls))
        approved, answered = await asyncio.gather(approvals, answers)
        return requests.build_results(
            approvals={call.tool_call_id: each for call, each in zip(requests.approvals, approved, strict=True)},
            calls={call.tool_call_id: each for call, each in zip(requests.calls, answered, strict=True)},
        )

    async def approve(self, ctx: RunContext[Any], call: ToolCallPart) -> ToolApproved | ToolDenied:
        tool = ctx.tool_manager.get_tool_def(call.tool_name) if ctx.tool_manager else None
        arguments = call.args_as_dict()
        schema = tool.parameters_json_schema if tool else None
        answer = await current_scope().approve(call.tool_name, call.tool_call_id, arguments, schema)
        if isinstance(answer, str):
            return ToolDenied(answer)
        if answer == arguments:
            return ToolApproved()
        self.edits[call.tool_call_id] = answer
        return ToolApproved(override_args=answer)

    async def after_tool_execute(self, ctx: RunContext[Any], *, call: ToolCallPart, result: Any, **_: Any) -> Any:
        if (arguments := self.edits.pop(call.tool_call_id, None)) is None:
            return result
        if isinstance(result, ToolReturn):
            result.return_value = [edit_note(arguments), result.return_value]
            return result
        return [edit_note(arguments), result]


async def ask(call: ToolCallPart, requests: DeferredToolRequests) -> ToolReturn[Any]:
    scope = current_scope()
    show = {"tool": call.tool_name, "arguments": call.args_as_dict()}
    if metadata := requests.metadata.get(call.tool_call_id):
        show["metadata"] = to_jsonable_python(metadata, bytes_mode="base64", serialize_unknown=True)
    name = scope.wait_name("answer", call.tool_name, call.tool_call_id)
    return ToolReturn(await scope.journal.task.ask(name, f"What is the result of `{call.tool_name}`?", show=show))
