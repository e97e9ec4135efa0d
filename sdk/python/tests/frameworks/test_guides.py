"""Runs the first example of the guides to Pydantic AI and the OpenAI Agents SDK, against a scripted server."""

import os
import re
import sys
from pathlib import Path

import pytest
from conftest import Project

from . import openai_server

GUIDES = Path(__file__).parents[4] / "docs/guides"


@pytest.mark.parametrize("guide", ["pydantic-ai.md", "openai-agents.md"])
def test_the_first_example_answers_and_remembers(project: Project, guide: str) -> None:
    text = (GUIDES / guide).read_text()
    existing, served = re.findall(r"```python\n(.*?)```", text, re.DOTALL)[:2]
    project.write("support.py", existing)
    project.write("serve.py", served)
    project.write("muster.toml", re.findall(r"```toml\n(.*?)```", text, re.DOTALL)[0])
    assert len([line for line in served.splitlines() if line]) == 3
    with openai_server.running() as server:
        project.env |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": openai_server.KEY, "no_proxy": "127.0.0.1"}
        project.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{project.env['PATH']}"
        first = server.script(openai_server.call("order_status", number=7), "It has shipped.")
        second = server.script("Order 7.")
        for script in (first, second):
            input = f'"{script.prompt}"'
            done = project.run(project.program, "run", "support", "--input", input, "--session", "c-17", "--stream")
            assert done.returncode == 0 and script.answers[-1].text in done.stdout, done.stdout + done.stderr
    assert first.output(1) == "Order 7 has shipped."
    assert ("assistant", "It has shipped.") in second.requests[0].said
