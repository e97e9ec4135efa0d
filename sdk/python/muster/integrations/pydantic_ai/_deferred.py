"""Turns Pydantic AI's approvals and deferred calls into Muster's approvals and questions."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolApproved,
    ToolDenied,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ToolCallPart
from pydantic_core import to_jsonable_python

from ..._values import Json
from .._journal import current_scope, edit_note
from ._plans import Plans, call_of

Resolution = ToolApproved | ToolDenied | ToolReturn[Any] | None


@dataclass
class Deferred(AbstractCapability[Any]):
    """Waits for whatever the agent's own handlers have left unresolved. Make one for each run."""

    plans: Plans
    edits: dict[str, Json] = field(default_factory=dict)
    """By the id of a tool call: the arguments that a person has put in place of the model's."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        async def resolve(call: ToolCallPart, wanted: Json) -> Resolution:
            has_run = await current_scope().peek(self.plans.key("tool", call_of(ctx, call.tool_call_id)))
            if has_run and wanted["kind"] == "approval":
                # A handler of the agent's own approved it then.
                return ToolApproved()
            return await self.ask_person(ctx, call, wanted, wanted)

        return await resolved(requests, resolve)

    async def ask_person(self, ctx: RunContext[Any], call: ToolCallPart, recorded: Json, wanted: Json) -> Resolution:
        """Asks what was `recorded`, and gives the answer in the form that fits what the code has `wanted` now."""
        scope, planned, arguments = current_scope(), call_of(ctx, call.tool_call_id), call.args_as_dict()
        tool = ctx.tool_manager.get_tool_def(call.tool_name) if ctx.tool_manager else None
        # The host knows an operation by all that it asks, so a replay must not show a newer schema.
        asked = await scope.fix(self.plans.key("asked", planned), {"schema": tool and tool.parameters_json_schema})
        if recorded["kind"] != "approval":
            answer = await ask(call, arguments, recorded["metadata"])
            if wanted["kind"] != "approval":
                return answer
            self.plans.answers[planned] = answer
            return ToolApproved()
        approved = await scope.approve(call.tool_name, call.tool_call_id, arguments, asked["schema"])
        if wanted["kind"] != "approval":
            return ToolReturn(approved) if isinstance(approved, str) else await ask(call, approved, wanted["metadata"])
        if isinstance(approved, str):
            return ToolDenied(approved)
        if approved == arguments:
            return ToolApproved()
        self.edits[call.tool_call_id] = approved
        return ToolApproved(override_args=approved)

    async def after_tool_execute(self, ctx: RunContext[Any], *, call: ToolCallPart, result: Any, **_: Any) -> Any:
        if (arguments := self.edits.pop(call.tool_call_id, None)) is None:
            return result
        if isinstance(result, ToolReturn):
            result.return_value = [edit_note(arguments), result.return_value]
            return result
        return [edit_note(arguments), result]


@dataclass
class AsPlanned(AbstractCapability[Any]):
    """Goes before the agent's own hooks and handlers, and holds each call to what is recorded of it."""

    plans: Plans
    people: Deferred | None
    """None if the tool that runs the agent resolves its deferred calls."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: Any, handler: Any, **_: Any
    ) -> Any:
        planned = call_of(ctx, call.tool_call_id)
        if planned in self.plans.answers:
            return self.plans.answers.pop(planned)
        if (recorded := await self.plans.deferral(planned)) is None:
            return await handler(args)
        if recorded["kind"] == "approval":
            raise ApprovalRequired(recorded["metadata"])
        raise CallDeferred(recorded["metadata"], kind=recorded["kind"])

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        async def resolve(call: ToolCallPart, wanted: Json) -> Resolution:
            plans, planned = self.plans, call_of(ctx, call.tool_call_id)
            if (recorded := await plans.defer(planned, wanted)) is None:
                if wanted["kind"] == "approval":
                    plans.waved_through.add(planned)
                    return ToolApproved()
                # The tool is external now. If it did not finish, only an answer can end the call.
                stored = await plans.result(planned)
                return ToolReturn(stored.get("result", stored.get("message"))) if stored else None
            was_asked = await current_scope().peek(plans.key("asked", planned))
            if self.people and (was_asked or recorded["kind"] != wanted["kind"]):
                return await self.people.ask_person(ctx, call, recorded, wanted)
            return None

        return await resolved(requests, resolve)


async def resolved(
    requests: DeferredToolRequests, resolve: Callable[[ToolCallPart, Json], Awaitable[Resolution]]
) -> DeferredToolResults | None:
    """Resolves the calls side by side. `resolve` gets each with how it is deferred, and gives None to pass it on."""
    calls = [*requests.approvals, *requests.calls]
    found = await asyncio.gather(*(resolve(call, deferral_of(call, requests)) for call in calls))
    by_id = {call.tool_call_id: each for call, each in zip(calls, found, strict=True) if each is not None}
    if not by_id:
        return None
    return requests.build_results(
        approvals={id: each for id, each in by_id.items() if not isinstance(each, ToolReturn)},
        calls={id: each for id, each in by_id.items() if isinstance(each, ToolReturn)},
    )


def deferral_of(call: ToolCallPart, requests: DeferredToolRequests) -> Json:
    metadata = to_jsonable_python(requests.metadata.get(call.tool_call_id), bytes_mode="base64", serialize_unknown=True)
    return {"kind": requests.kind(call.tool_call_id), "metadata": metadata}


async def ask(call: ToolCallPart, arguments: Json, metadata: Json | None) -> ToolReturn[Any]:
    scope = current_scope()
    show = {"tool": call.tool_name, "arguments": arguments} | ({"metadata": metadata} if metadata else {})
    name = scope.wait_name("answer", call.tool_name, call.tool_call_id)
    return ToolReturn(await scope.journal.task.ask(name, f"What is the result of `{call.tool_name}`?", show=show))
