"""Stores the result of each tool call, so that a node that starts again does not repeat its finished tools.

LangGraph stores only whole nodes, and one `ToolNode` may run many tools. This wraps the methods of `BaseTool`.
"""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph._internal._constants import CONFIG_KEY_CALL, CONFIG_KEY_SCRATCHPAD
from langgraph.prebuilt import ToolRuntime

from ..._values import Json, Permanent
from ._decisions import decided_input
from ._execution import ENCLOSING_TOOL, EXECUTION, Execution, current_node, digest, node_attempt, setting


class ToolCall:
    """One call, with its own numbering of subgraphs.

    LangGraph numbers those for the whole node, in the order in which they come. If a finished tool were skipped under
    that numbering, the next tool would be given the state of its subgraph.
    """

    def __init__(self, execution: Execution, tool: BaseTool, key: str, config: RunnableConfig) -> None:
        self.execution, self.journal, self.tool, self.key = execution, execution.journal, tool, key
        self.node, self.config = current_node(), config
        self.outer = config.get("configurable", {})
        self.subgraphs = 0
        self.has_started_tasks = False

    @property
    def is_finished(self) -> bool:
        return self.key in self.journal.tool_results

    def result(self) -> Any:
        return self.journal.values.get(self.execution.serde, self.journal.tool_results[self.key])

    def keep(self, result: object) -> None:
        # A `@task` is numbered for the whole node, whatever the config says. Such a tool has to run again, and its
        # tasks then give their stored results.
        if self.has_started_tasks:
            return
        # A node may well turn a result that cannot be stored into one that can.
        with contextlib.suppress(Permanent):
            value = self.journal.add_value(self.execution.serde, result, f"the result of the tool `{self.tool.name}`")
            self.journal.record("tool_result", call=self.key, value=value)

    def arguments(self, input: Any, options: Json) -> tuple[Any, Json]:
        """The tool's input and options, with this call's own numbering in each config among them."""
        if CONFIG_KEY_SCRATCHPAD not in self.outer:
            return input, options
        scratchpad = dataclasses.replace(self.outer[CONFIG_KEY_SCRATCHPAD], subgraph_counter=self.count_subgraph)
        own = {CONFIG_KEY_SCRATCHPAD: scratchpad, CONFIG_KEY_CALL: self.start_task}

        def with_own(config: Any) -> Any:
            return {**config, "configurable": {**config.get("configurable", {}), **own}}

        if isinstance(input, dict):
            input = {
                name: dataclasses.replace(each, config=with_own(each.config)) if isinstance(each, ToolRuntime) else each
                for name, each in input.items()
            }
        return input, options | {"config": with_own(self.config)}

    def count_subgraph(self) -> int:
        """The number that ends the subgraph's namespace.

        A tool's first call in each node gets the same one, so a subgraph that keeps its own state finds it again.
        """
        self.subgraphs += 1
        tool, call = digest(self.node, self.tool.name), digest(self.key, self.subgraphs)
        with self.journal.lock:
            if call not in self.journal.subgraphs[tool]:
                self.journal.record("subgraph", tool=tool, call=call)
            return int(digest(self.tool.name)[:12], 16) + self.journal.subgraphs[tool].index(call)

    def start_task(self, *arguments: Any, **options: Any) -> Any:
        self.has_started_tasks = True
        return self.outer[CONFIG_KEY_CALL](*arguments, **options)


@contextlib.contextmanager
def tool_call(execution: Execution, tool: BaseTool, input: Any, options: Json) -> Iterator[ToolCall]:
    config = ensure_config(options.get("config"))
    arguments = tool._filter_injected_args(input) if isinstance(input, dict) else input
    # A retry of the node gets the tool's stored result. Its model calls are made anew, since one may be at fault.
    request = [tool.name, options.get("tool_call_id"), arguments]
    with execution.call_key(request, attempt=node_attempt()) as key, setting(ENCLOSING_TOOL, key):
        yield ToolCall(execution, tool, key, config)


def wrap_tools() -> None:
    plain_run, plain_arun = BaseTool.run, BaseTool.arun

    @functools.wraps(plain_run)
    def run(tool: BaseTool, tool_input: Any, *more: Any, **options: Any) -> Any:
        if (execution := EXECUTION.get()) is None:
            return plain_run(tool, tool_input, *more, **options)
        with tool_call(execution, tool, tool_input, options) as call:
            if call.is_finished:
                return call.result()
            if isinstance(tool_input := decided_input(execution, tool, call.key, tool_input, options), ToolMessage):
                return tool_input
            execution.log.flush().result()
            tool_input, options = call.arguments(tool_input, options)
            call.keep(result := plain_run(tool, tool_input, *more, **options))
            execution.log.flush().result()
            return result

    @functools.wraps(plain_arun)
    async def arun(tool: BaseTool, tool_input: Any, *more: Any, **options: Any) -> Any:
        if (execution := EXECUTION.get()) is None:
            return await plain_arun(tool, tool_input, *more, **options)
        with tool_call(execution, tool, tool_input, options) as call:
            if call.is_finished:
                return call.result()
            if isinstance(tool_input := decided_input(execution, tool, call.key, tool_input, options), ToolMessage):
                return tool_input
            await asyncio.wrap_future(execution.log.flush())
            tool_input, options = call.arguments(tool_input, options)
            call.keep(result := await plain_arun(tool, tool_input, *more, **options))
            await asyncio.wrap_future(execution.log.flush())
            return result

    for name, wrapper in {"run": run, "arun": arun}.items():
        setattr(BaseTool, name, wrapper)
