"""Makes a subgraph with `checkpointer=True` take its input after a crash.

When a graph is resumed, LangGraph resumes every subgraph that has a checkpoint. One that keeps its state has
checkpoints from its earlier calls too. If the crash came before this call had begun, it would drop the input and return
its old state.

The same step notes the nodes of each graph that begins, among which an approval finds its tool.
"""

import functools
from typing import Any

from langgraph._internal._config import patch_configurable
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINT_MAP, CONFIG_KEY_RESUMING
from langgraph.pregel._loop import PregelLoop

from ._execution import EXECUTION


def wrap_subgraphs() -> None:
    plain_first = PregelLoop._first

    @functools.wraps(plain_first)
    def first(loop: PregelLoop, **options: Any) -> Any:
        if (execution := EXECUTION.get()) is not None:
            execution.nodes[loop.config["configurable"].get("checkpoint_ns", "")] = loop.nodes
        if execution is not None and loop.is_nested and loop.input is not None:
            given = loop.config["configurable"]
            has_begun = loop.checkpoint_metadata.get("parents") == given.get(CONFIG_KEY_CHECKPOINT_MAP)
            if given.get(CONFIG_KEY_RESUMING) and not has_begun:
                loop.config = patch_configurable(loop.config, {CONFIG_KEY_RESUMING: False})
        return plain_first(loop, **options)

    PregelLoop._first = first  # type: ignore[method-assign, assignment]
