"""Gives each run inside a task copies of its agents, whose models, tools and guardrails are checkpointed."""

import contextlib
import copy
import dataclasses
import functools
import json
import weakref
from collections.abc import Iterator
from typing import Any

import agents
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from .._journal import SCOPE, current_scope
from ._guardrails import checkpointed_guardrails
from ._mcp import connect
from ._model import CheckpointedProvider, checkpointed_model
from ._policies import record_function_policies
from ._tools import Invoker, checkpointed_tool


@functools.cache
def checkpoint_runs() -> None:
    """`Runner` hands every run to the default runner, also one that a tool or a guardrail starts."""
    set_default_agent_runner(CheckpointingRunner(get_default_agent_runner()))
    record_function_policies(Invoker)


class CheckpointingRunner(AgentRunner):
    """Outside a task, it changes nothing."""

    def __init__(self, plain: AgentRunner) -> None:
        self.plain = plain

    async def run(self, starting_agent: agents.Agent[Any], input: Any, **options: Any) -> agents.RunResult:
        with prepared(starting_agent, input, options) as start:
            return await self.plain.run(start, input, **options)

    def run_streamed(self, starting_agent: agents.Agent[Any], input: Any, **options: Any) -> agents.RunResultStreaming:
        # The asyncio task that this starts keeps the scope.
        with prepared(starting_agent, input, options) as start:
            return self.plain.run_streamed(start, input, **options)

    def run_sync(self, starting_agent: agents.Agent[Any], input: Any, **options: Any) -> agents.RunResult:
        with prepared(starting_agent, input, options) as start:
            return self.plain.run_sync(start, input, **options)


@contextlib.contextmanager
def prepared(agent: agents.Agent[Any], input: Any, options: dict[str, Any]) -> Iterator[agents.Agent[Any]]:
    if (outer := SCOPE.get()) is None:
        yield agent
        return
    options["run_config"] = checkpointed_config(options.get("run_config"))
    # A list of items may hold the session's history, which can grow while the task waits.
    latest = input[-1:] if isinstance(input, list) else input
    prompt = "" if isinstance(input, agents.RunState) else json.dumps(latest, sort_keys=True, default=str)
    with outer.run(agent.name, prompt).entered():
        yield Copies().of(agent)


def checkpointed_config(given: agents.RunConfig | dict[str, Any] | None) -> agents.RunConfig:
    config = given if isinstance(given, agents.RunConfig) else agents.RunConfig(**given or {})
    if isinstance(config.model_provider, CheckpointedProvider):
        return config
    return dataclasses.replace(
        config,
        model=checkpointed_model(config.model),
        model_provider=CheckpointedProvider(config.model_provider),
        input_guardrails=checkpointed_guardrails(config.input_guardrails),
        output_guardrails=checkpointed_guardrails(config.output_guardrails),
    )


class Copies:
    """The copies of one run, with one for each agent however many handoffs lead to it."""

    def __init__(self) -> None:
        self.made: list[tuple[agents.Agent[Any], agents.Agent[Any]]] = []

    def of(self, original: agents.Agent[Any]) -> agents.Agent[Any]:
        if hasattr(original, "muster_invokers"):
            return original
        for known, made in self.made:
            if known is original:
                return made
        check_supported(original)
        made = copy.copy(original)
        self.made.append((original, made))
        invokers: dict[str, Invoker] = {}

        async def get_mcp_tools(context: agents.RunContextWrapper[Any]) -> list[agents.Tool]:
            for server in made.mcp_servers:
                await connect(server, current_scope().journal.resources)
            return [checkpointed_tool(tool, invokers) for tool in await type(made).get_mcp_tools(made, context)]

        vars(made).update(muster_invokers=invokers, get_mcp_tools=get_mcp_tools)
        made.model = checkpointed_model(original.model)
        made.tools = [checkpointed_tool(tool, invokers) for tool in original.tools]
        made.input_guardrails = checkpointed_guardrails(original.input_guardrails)
        made.output_guardrails = checkpointed_guardrails(original.output_guardrails)
        made.handoffs = [self.handoff(each) for each in original.handoffs]
        return made

    def handoff(self, given: agents.Agent[Any] | agents.Handoff[Any, Any]) -> Any:
        if isinstance(given, agents.Agent):
            return self.of(given)
        target, made = target_of(given), copy.copy(given)

        async def invoke(context: agents.RunContextWrapper[Any], arguments: str) -> agents.Agent[Any]:
            chosen = None

            async def call_back() -> bool:
                nonlocal chosen
                chosen = await given.on_invoke_handoff(context, arguments)
                return chosen is target

            # Only a handoff that has led to its declared target can be skipped, since an agent cannot be stored.
            if await current_scope().step(("handoff", given.tool_name), call_back) and target is not None:
                return self.of(target)
            return self.of(chosen or await given.on_invoke_handoff(context, arguments))

        made.on_invoke_handoff = invoke
        if target is not None:
            made._agent_ref = weakref.ref(self.of(target))
        return made


def target_of(handoff: agents.Agent[Any] | agents.Handoff[Any, Any]) -> agents.Agent[Any] | None:
    """None for a `Handoff` that `handoff()` has not made."""
    target = handoff if isinstance(handoff, agents.Agent) else handoff._agent_ref and handoff._agent_ref()
    return target if isinstance(target, agents.Agent) else None


def check_supported(agent: agents.Agent[Any]) -> None:
    """Refuses what acts on this machine outside any checkpoint, and so would act again in each replay."""
    local = (agents.ComputerTool, agents.LocalShellTool, agents.ApplyPatchTool)
    for tool in agent.tools:
        if isinstance(tool, local) or (isinstance(tool, agents.ShellTool) and tool.executor is not None):
            raise agents.UserError(
                f"the agent {agent.name!r} has a `{type(tool).__name__}`, whose calls Muster cannot checkpoint; "
                "put that work in a function tool"
            )
    if any(kind.__name__ == "SandboxAgent" for kind in type(agent).__mro__):
        raise agents.UserError(f"{agent.name!r} is a `SandboxAgent`, which Muster cannot checkpoint; use an `Agent`")
