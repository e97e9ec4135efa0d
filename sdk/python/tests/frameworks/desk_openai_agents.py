"""The agent `desk` in the OpenAI Agents SDK."""

import os
import sys
from typing import Any

import agents
from agents import Agent, GuardrailFunctionOutput, RunContextWrapper, function_tool
from agents.mcp import MCPServerStdio

import muster
from muster.integrations.openai_agents import agent

from . import shop
from .ledger import note


def model(url: str, api: str = "responses", key: str = "test-key") -> Any:
    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    return kind("gpt-4o", shop.client(url, key))


@function_tool
def add(ctx: RunContextWrapper[shop.Visit], number: int) -> str:
    return shop.add_to_basket(ctx.context, number)


@function_tool
def basket(ctx: RunContextWrapper[shop.Visit]) -> str:
    return shop.show_basket(ctx.context)


@function_tool
def broken() -> str:
    note("broken")
    raise OSError("the disk is full")


@agents.input_guardrail(run_in_parallel=False)
def polite(_: Any, __: Any, input: Any) -> GuardrailFunctionOutput:
    note("guardrail")
    return GuardrailFunctionOutput(None, tripwire_triggered="idiot" in str(input[-1]))


def build(model: Any, *, has_mcp: bool = False, **more: Any) -> Agent[shop.Visit]:
    look_up, refund = function_tool(shop.look_up), function_tool(shop.refund, needs_approval=shop.is_refund_guarded())
    clerk = Agent(name="clerk", model=model, tools=[look_up, refund])
    billing = Agent(name="billing", instructions="You are billing.", model=model, tools=[refund])
    stock = MCPServerStdio(
        {"command": shop.STOCK_SERVER[0], "args": shop.STOCK_SERVER[1:]}, client_session_timeout_seconds=60
    )
    plain = map(function_tool, (shop.slow, shop.blocking, shop.confirm, shop.catalogue))
    tools = [look_up, refund, *plain, add, basket, broken]
    desk = Agent(
        name="desk",
        handoff_description="Answers customers.",
        instructions="You are the desk.",
        model=model,
        tools=[*tools, function_tool(shop.reorder, needs_approval=True), clerk.as_tool("delegate", "Asks the clerk.")],
        handoffs=[agents.handoff(billing, on_handoff=lambda _: note("handoff"))],
        input_guardrails=[polite],
        mcp_servers=[stock] if has_mcp else [],
        **more,
    )
    billing.handoffs.append(desk)
    return desk


def serve(desk: Any, *, calls: int = 100, **options: Any) -> muster.Agent:
    return agent(desk, context=lambda task: shop.Visit(task.session_id or "guest"), max_turns=calls, **options)


if __name__ == "__main__":
    serve(build(model(os.environ["MODEL_URL"]), has_mcp="mcp" in sys.argv)).serve()
