"""The agent `desk` in Pydantic AI. It has no name, and its toolsets have no ids, as in most existing programs."""

import os
import sys
from typing import Any

from pydantic_ai import Agent, CallDeferred, FunctionToolset, ModelRetry, RunContext, Tool, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import muster
from muster.integrations.pydantic_ai import agent

from . import shop
from .ledger import note


def model(url: str, api: str = "chat", key: str = "test-key") -> Any:
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return kind("gpt-4o", provider=OpenAIProvider(openai_client=shop.client(url, key)))


def build(model: Any, *, has_mcp: bool = False, **more: Any) -> Agent[shop.Visit, Any]:
    refund = Tool(shop.refund, requires_approval=shop.is_refund_guarded())
    toolsets: list[Any] = [FunctionToolset([shop.slow, shop.blocking, shop.confirm, shop.catalogue])]
    if has_mcp:
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        toolsets.append(MCPToolset(StdioTransport(shop.STOCK_SERVER[0], shop.STOCK_SERVER[1:]), init_timeout=60))
    desk = Agent(
        model,
        description="Answers customers.",
        system_prompt="You are the desk.",
        deps_type=shop.Visit,
        tools=[refund, Tool(shop.reorder, requires_approval=True)],
        toolsets=toolsets,
        **more,
    )
    clerk = Agent(model, tools=[shop.look_up, refund])

    @desk.toolset
    def orders(_: RunContext[shop.Visit]) -> FunctionToolset[Any]:
        return FunctionToolset([shop.look_up])

    @desk.tool
    async def delegate(ctx: RunContext[shop.Visit], input: str) -> str:
        return (await clerk.run(input, usage=ctx.usage)).output

    @desk.tool
    def add(ctx: RunContext[shop.Visit], number: int) -> str:
        return shop.add_to_basket(ctx.deps, number)

    @desk.tool
    def basket(ctx: RunContext[shop.Visit]) -> str:
        return shop.show_basket(ctx.deps)

    @desk.tool_plain
    def broken() -> str:
        note("broken")
        raise ModelRetry("An error occurred")

    @desk.tool_plain
    def weigh(parcel: str) -> int:
        raise CallDeferred(metadata={"scale": 2})

    return desk


def serve(desk: Any, *, calls: int = 100, **options: Any) -> muster.Agent:
    limits = UsageLimits(request_limit=calls)
    return agent(desk, deps=lambda task: shop.Visit(task.session_id or "guest"), usage_limits=limits, **options)


if __name__ == "__main__":
    serve(build(model(os.environ["MODEL_URL"]), has_mcp="mcp" in sys.argv)).serve()
