"""Checkpoints the calls of function tools, which include those of MCP servers, and of custom tools."""

import copy
import inspect
import json
from collections.abc import Awaitable, Callable
from typing import Any

import agents
from agents import tool as internals
from agents.tool_context import ToolContext

from ..._values import Json
from .._journal import current_scope, edit_note
from ._guardrails import checkpointed_guardrails
from ._outputs import freeze, thaw
from ._policies import record_custom_policy, recorded_hosted_tool


def checkpointed_tool(tool: agents.Tool, invokers: dict[str, "Invoker"]) -> agents.Tool:
    """A copy of the tool. `invokers` gets a function tool's invoker, by the tool's name."""
    if isinstance(tool, agents.CustomTool):
        return checkpointed_custom_tool(tool)
    if isinstance(tool, agents.HostedMCPTool):
        return recorded_hosted_tool(tool)
    if not isinstance(tool, agents.FunctionTool):
        return tool
    # An MCP server's tools are made anew for each turn, and what is known of their calls must outlast that.
    invoker = invokers[tool.qualified_name] = Invoker(tool, invokers.get(tool.qualified_name))
    made = copy.copy(tool)
    made.on_invoke_tool = invoker
    made.tool_input_guardrails = checkpointed_guardrails(tool.tool_input_guardrails, invoker.edited)
    made.tool_output_guardrails = checkpointed_guardrails(tool.tool_output_guardrails, invoker.edited)
    if not tool._is_agent_tool:
        # The invoker applies it, so that a timeout is stored like any other result.
        made.timeout_seconds = None
    return made


class Invoker(internals._FailureHandlingFunctionToolInvoker):
    """Only for an invoker of this class does the SDK check the arguments before it shows them to `needs_approval`."""

    def __init__(self, tool: agents.FunctionTool, earlier: "Invoker | None") -> None:
        self.tool = tool
        self.outcomes: dict[tuple[str, str], Any] = earlier.outcomes if earlier else {}
        """By the id and the arguments of a call: whether it needs approval, in the SDK's words."""
        self.edits: dict[str, Json] = earlier.edits if earlier else {}
        """By the id of a call: the arguments that a person has put in place of the model's."""
        self._invoke_tool_impl = getattr(tool.on_invoke_tool, "_invoke_tool_impl", tool.on_invoke_tool)

    def __agents_bind_function_tool__(self, function_tool: agents.FunctionTool) -> "Invoker":
        return self

    def edited(self, context: ToolContext[Any]) -> ToolContext[Any]:
        if (arguments := self.edits.get(context.tool_call_id)) is None:
            return context
        context = copy.copy(context)
        context.tool_arguments = json.dumps(arguments)
        return context

    async def __call__(self, context: ToolContext[Any], input: str) -> Any:
        tool, scope, edit = self.tool, current_scope(), self.edits.get(context.tool_call_id)
        arguments = input if edit is None else json.dumps(edit)
        if tool._is_agent_tool:
            # The inner run may pause for an approval and be called again, so only its own calls are checkpointed.
            with scope.inner(scope.next_name(("agent", context.tool_call_id))).entered():
                output = await tool.on_invoke_tool(context, arguments)
        else:

            async def invoke() -> tuple[Any, bool]:
                result = await internals._invoke_function_tool_with_metadata(
                    function_tool=tool, context=self.edited(context), arguments=arguments
                )
                return result.output, result.is_sdk_generated_error

            output, is_error = await checkpointed_call(tool.qualified_name, context.tool_call_id, invoke)
            setattr(context, internals._DEFAULT_FAILURE_HANDLED_ATTR, is_error)
        return output if edit is None else self.with_note(output, edit, context.agent)

    def with_note(self, output: Any, edit: Json, agent: Any) -> Any:
        """An output that has a schema, or that may become the run's final output, is left as it is."""
        if self.tool.output_json_schema is not None or agent.tool_use_behavior != "run_llm_again":
            return output
        if agents.ItemHelpers._convert_tool_output_as_structured(output) is not None:
            items = output if isinstance(output, list | tuple) else [output]
            return [agents.ToolOutputText(text=edit_note(edit)), *items]
        return f"{edit_note(edit)}\n\n{output}"


def checkpointed_custom_tool(tool: agents.CustomTool) -> agents.CustomTool:
    async def invoke(context: ToolContext[Any], input: str) -> Any:
        async def call() -> tuple[Any, bool]:
            output = tool.on_invoke_tool(context, input)
            return await output if inspect.isawaitable(output) else output, False

        return (await checkpointed_call(tool.name, context.tool_call_id, call))[0]

    made = copy.copy(tool)
    made.on_invoke_tool = invoke
    record_custom_policy(made)
    return made


async def checkpointed_call(
    tool: str, call_id: str, call: Callable[[], Awaitable[tuple[Any, bool]]]
) -> tuple[Any, bool]:
    """The call's output, and whether that is the SDK's message for an error."""
    live = None

    async def work() -> Json:
        nonlocal live
        live = await call()
        return {"output": freeze(live[0]), "is_error": live[1]}

    stored = await current_scope().step(("tool", call_id), work, tool=tool)
    return live or (thaw(stored["output"]), stored["is_error"])
