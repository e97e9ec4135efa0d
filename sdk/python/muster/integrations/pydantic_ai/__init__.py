"""Serves a Pydantic AI agent. See docs/guides/pydantic-ai.md."""

from .._versions import require

require("pydantic-ai-slim", extra="pydantic-ai", oldest=(2, 82), below=(2, 86))

from ._agent import agent  # noqa: E402

__all__ = ["agent"]
