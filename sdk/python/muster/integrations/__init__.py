"""Serves an agent that was written with another framework.

The modules `pydantic_ai`, `openai_agents` and `langgraph` each have a function `agent(existing)`. Each needs its
framework, which the extra of that name installs, as in `pip install 'muster-agents[pydantic-ai]'`.
"""

from ._current import current_task

__all__ = ["current_task"]
