import os

import pytest

# The frameworks read these when they are imported or first used. The systems under test inherit them.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
for name in [name for name in os.environ if name.startswith(("OPENAI_API", "OPENAI_BASE", "LOGFIRE_", "OTEL_"))]:
    del os.environ[name]

pytest.register_assert_rewrite("frameworks.harness")


@pytest.fixture
def anyio_backend() -> str:
    return "asyncio"
