"""Serves an agent of the OpenAI Agents SDK. See docs/guides/openai-agents.md."""

from .._versions import require

require("openai-agents", extra="openai-agents", oldest=(0, 28), below=(0, 31))

from ._agent import agent  # noqa: E402

__all__ = ["agent"]
