"""Records whether a call needs approval, and whether the agent's own code or a person gives it.

A replay follows the record, so a rule that has changed since neither lifts an approval nor adds one.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import agents
from agents._function_tool_arguments import FunctionToolApproval
from agents.run_internal import tool_execution
from agents.util._approvals import evaluate_function_tool_approval, evaluate_needs_approval_setting

from ..._values import Json
from .._journal import Key, current_scope

if TYPE_CHECKING:
    from ._tools import Invoker


def record_function_policies(checkpointed: "type[Invoker]") -> None:
    """Wraps the SDK's evaluation, since a function in `needs_approval` would not do.

    For such a tool, the SDK demands an approval unasked whenever the arguments are empty or need converting.
    """

    async def evaluate(tool: agents.FunctionTool, context: Any, arguments: str, call_id: str, **more: Any) -> Any:
        plain = functools.partial(evaluate_function_tool_approval, tool, context, arguments, call_id, **more)
        if not isinstance(invoker := tool.on_invoke_tool, checkpointed):
            return await plain()
        live = None

        async def work() -> str:
            nonlocal live
            live = await plain()
            return live.outcome

        # The SDK asks again when a run goes on after an approval, which is in another scope.
        if (call := (call_id, arguments)) not in invoker.outcomes:
            scope, key = current_scope(), ("policy", tool.qualified_name, *call)
            is_code = callable(tool.needs_approval)
            invoker.outcomes[call] = await (scope.step(key, work) if is_code else scope.fix(key, await work()))
        if live is not None and live.outcome == invoker.outcomes[call]:
            return live
        return FunctionToolApproval(invoker.outcomes[call], tool, invoker, arguments)

    vars(tool_execution)["evaluate_function_tool_approval"] = evaluate


def record_custom_policy(tool: agents.CustomTool) -> None:
    """Changes `tool`, which is a copy."""
    policy, own_handler = tool.needs_approval, tool.on_approval

    async def needs_approval(context: Any, input: str, call_id: str) -> bool:
        work = functools.partial(evaluate_needs_approval_setting, policy, context, input, call_id)
        return bool(await current_scope().step(("policy", tool.name, call_id), work))

    async def on_approval(context: Any, item: agents.ToolApprovalItem) -> Any:
        # An empty verdict leaves the call to a person.
        return await verdict(("verdict", tool.name, item.call_id or ""), own_handler or (lambda *_: {}), context, item)

    tool.needs_approval, tool.on_approval = needs_approval, on_approval


def recorded_hosted_tool(tool: agents.HostedMCPTool) -> agents.HostedMCPTool:
    """A copy, for `route_hosted_requests` to change."""
    made = copy.copy(tool)
    vars(made)["muster_own_handler"] = tool.on_approval_request
    return made


async def route_hosted_requests(response: Json, tools: Sequence[agents.Tool]) -> None:
    """The model's server asks for these approvals. Each goes to a person unless its tool had a handler at the time."""
    hosted = {tool.tool_config["server_label"]: tool for tool in tools if isinstance(tool, agents.HostedMCPTool)}
    for item in response["output"]:
        if item.get("type") == "mcp_approval_request" and (tool := hosted.get(item["server_label"])):
            own_handler = vars(tool).get("muster_own_handler", tool.on_approval_request)
            had_handler = await current_scope().fix(("policy", item["id"]), own_handler is not None)
            tool.on_approval_request = functools.partial(hosted_verdict, own_handler) if had_handler else None


async def hosted_verdict(own_handler: Callable[..., Any] | None, request: agents.MCPToolApprovalRequest) -> Any:
    refusal = {"approve": False, "reason": "The code that approves this call has been removed."}
    return await verdict(("verdict", request.data.id), own_handler or (lambda _: refusal), request)


async def verdict(key: Key, handler: Callable[..., Any], *arguments: object) -> Any:
    async def work() -> Json:
        made = handler(*arguments)
        return dict((await made if inspect.isawaitable(made) else made) or {})

    return await current_scope().step(key, work)
