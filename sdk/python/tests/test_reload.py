"""What `muster dev` restarts after an edit, and how it shows a worker that does not start."""

import re
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from system import System, eventually

MANIFEST = """name = "reload"
limits.drain = "1s"
agents.a.worker = ["python3", "a.py", "data.db"]
agents.b.worker = ["python3", "b.py"]
"""
AGENT = """
import os, pathlib, time
import muster

@muster.agent
def handle(task):
    with open("data.db", "a") as file:
        file.write("started\\n")
    while task.input == "wait" and not pathlib.Path("go").exists():
        time.sleep(0.02)
    return {"value": VALUE, "pid": os.getpid(), "config": task.config}

handle.serve()
"""


@pytest.fixture
def system(tmp_path: Path) -> Iterator[System]:
    system = System(tmp_path)
    system.processes = {}
    system.write("muster.toml", MANIFEST)
    system.write("a.py", "open('imports.log', 'a').write('.')\nfrom shop.prices import VALUE" + AGENT)
    system.write("b.py", "VALUE = 'b'" + AGENT)
    system.write("shop/__init__.py", "")
    system.write("shop/prices.py", "from .rates import VALUE")
    system.write("shop/rates.py", "VALUE = 1")
    system.write("data.db", "")
    yield system
    system.close()


@pytest.fixture
def model_url() -> Iterator[str]:
    """For a model that is never called."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def ask(system: System, agent: str) -> Any:
    """This goes over HTTP, since a command would itself make the supervisor look for edits."""
    return system.submit(agent, "now").output()


def restarts(system: System) -> list[str]:
    return re.findall(r"the project changed; restarting (.*)", system.log())


def await_restarts(system: System, *expected: str) -> None:
    eventually(lambda: len(restarts(system)) >= len(expected), system.log)
    assert restarts(system) == list(expected)


def test_an_edit_restarts_only_what_it_concerns_and_loses_no_run(system: System) -> None:
    system.start_dev()
    other = ask(system, "b")
    held = system.submit("a", "wait")
    eventually(lambda: (system.folder / "data.db").read_text().count("started") == 2, system.log)

    # As an editor saves it: the file is gone for a moment, and then another one takes its place.
    rates = system.folder / "shop/rates.py"
    system.write("shop/.rates.py.swp", "VALUE = 22")
    rates.rename(rates.with_suffix(".py~"))
    rates.with_name(".rates.py.swp").rename(rates)
    await_restarts(system, "a")
    queued = [system.submit("a", "now") for _ in range(10)]
    eventually(lambda: len(re.findall(r"(?m)^a .*the replica is ready", system.log())) == 2, system.log)
    system.write("go", "")
    assert [run.output()["value"] for run in [held, *queued]] == [22] * 11
    assert ask(system, "b") == other

    first = ask(system, "a")
    for unrelated in ["app.py", "shop/unused.py", "out.log", ".venv/lib/x.py", "node_modules/x/index.js"]:
        system.write(unrelated, "x = 1")
    system.write("muster.toml", MANIFEST + "agents.b.config.n = 2\n")
    await_restarts(system, "a", "b")
    assert ask(system, "b")["config"] == {"n": 2}
    assert ask(system, "a") == first
    assert len(re.findall(r"(?m)^leader .*the replica is ready", system.log())) == 1


def test_a_module_of_an_mcp_server_restarts_its_agents_at_the_next_command(system: System, model_url: str) -> None:
    tables = """models.m = { provider = "openai", model = "m", base_url = "URL" }
    mcp.kit.command = ["python3", "kit.py"]
    agents.bot = { model = "m", tools = ["kit.*"] }
    """
    system.write("muster.toml", MANIFEST + tables.replace("URL", model_url))
    system.write("kit.py", "import stock\n" + (Path(__file__).parents[3] / "tests/mcp/plain.py").read_text())
    system.write("stock.py", "")
    # This command keeps a background supervisor running.
    system.spawn("held", "run", "a", "wait")
    eventually(lambda: (system.folder / "data.db").read_text(), system.log)
    system.write("stock.py", "COUNT = 1")
    system.muster("run", "b")
    log = system.folder / ".muster/local.log"
    assert eventually(lambda: re.findall(r"restarting (.*)", log.read_text())) == ["bot"]
    system.write("go", "")
    assert system.processes.pop("held").wait(60) == 0


def assert_shown_once(done: subprocess.CompletedProcess[str]) -> None:
    assert done.returncode == 1, done.stderr
    assert done.stderr.count("SyntaxError") == 1 and 'rates.py", line 1' in done.stderr, done.stderr


def test_a_syntax_error_is_shown_once_by_run_alone(system: System) -> None:
    system.write("shop/rates.py", "VALUE = (")
    assert_shown_once(system.run(system.program, "run", "a"))
    assert (system.folder / "imports.log").read_text() == "."
    assert '"b"' in system.muster("run", "b")


def test_a_worker_that_does_not_start_waits_for_an_edit(system: System) -> None:
    system.write("shop/rates.py", "VALUE = (")
    system.start_dev()
    eventually(lambda: "a does not start" in system.log(), system.log)
    waiting = system.submit("a", "now")
    system.write("b.py", "VALUE = 'edited'" + AGENT)
    await_restarts(system, "b")
    assert ask(system, "b")["value"] == "edited"
    assert (system.folder / "imports.log").read_text() == "."

    assert_shown_once(system.run(system.program, "run", "a"))
    system.write("shop/rates.py", "from later import VALUE")
    eventually(lambda: system.log().count("a does not start") == 2, system.log)
    assert system.log().count("SyntaxError") == system.log().count("No module named 'later'") == 1
    system.write("later.py", "VALUE = 3")
    assert waiting.output()["value"] == 3


def test_a_new_run_tries_again_what_no_edit_has_mended(system: System) -> None:
    system.write("shop/rates.py", "VALUE = open('value.txt').read()")
    system.start_dev()
    eventually(lambda: "a does not start" in system.log(), system.log)
    system.write("value.txt", "there now")
    assert "there now" in system.muster("run", "a")
