"""Pydantic AI's own suite for engines, against real checkpoints on a real system.

The suite builds its agents in this process, so this process is the worker, behind `relay.py`. A run ends by waiting for
a signal, which suspends it. To recover it is to send that signal, and the host then replays it from its checkpoints.
"""

import json
import queue
import socket
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import anyio.to_thread
import pytest
from pydantic_ai import Agent
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import muster
from muster._handler import Handler
from muster._host import Pipes, Worker
from muster._process import run_loop
from muster.integrations._handler import journaled
from muster.integrations.pydantic_ai._agent import FRAMEWORK
from muster.integrations.pydantic_ai._durability import Durability, checkpoint_runs

from .harness import Served, Turn, served, worker


@dataclass
class Case:
    agent: Agent[None, str]
    prompt: str
    copied: dict[str, Any]
    """The checkpoints that the task starts with, for a recovery from a part of the record."""
    stored: dict[str, Any] = field(default_factory=dict)
    results: queue.Queue[EngineRun] = field(default_factory=queue.Queue)
    run: Turn | None = None


CASES: dict[str, Case] = {}


async def play(task: muster.AsyncTask[str]) -> None:
    case, names = CASES[task.input], {}
    for name, value in case.copied.items():
        await task.once(name, lambda value=value: value)
    plain_write = task._job.write

    def write(line: str) -> None:
        if (call := json.loads(line)).get("method") == "checkpoint":
            names[call["params"]["name"]] = None
        plain_write(line)

    task._job.write = write
    try:
        async with journaled(task, FRAMEWORK, streams=True):
            output: str | BaseException = (await case.agent.run(case.prompt)).output
    except Exception as error:
        output = error
    values = {name: await task.recall(name) for name in list(names)}
    case.stored = {name: value for name, value in values.items() if value is not None}
    case.results.put(EngineRun(task.input, output, [*case.stored], failed=[*(values.keys() - case.stored.keys())]))
    await task.wait_for("recover")


@dataclass
class Engine:
    system: Served
    streams: bool
    name: str = "Muster"

    def durability(self) -> Durability:
        return Durability(streams=self.streams)

    async def run(self, agent: Agent[None, str], prompt: str) -> EngineRun:
        return await anyio.to_thread.run_sync(self.start, Case(agent, prompt, {}))

    async def recover(self, run: EngineRun, *, after: int | None = None) -> EngineRun:
        case = CASES[run.id]
        if after is None:
            return await anyio.to_thread.run_sync(self.resume, case)
        kept = dict(list(case.stored.items())[:after])
        return await anyio.to_thread.run_sync(self.start, Case(case.agent, case.prompt, kept))

    def start(self, case: Case) -> EngineRun:
        key = uuid.uuid4().hex
        CASES[key] = case
        case.run = self.system.send("suite", key)
        case.run.is_suspended_on("recover")
        return case.results.get_nowait()

    def resume(self, case: Case) -> EngineRun:
        assert case.run is not None
        case.run.signal("recover")
        case.run.ends("complete")
        return case.results.get_nowait()


@pytest.fixture(scope="module")
def system(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    checkpoint_runs()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)

        def serve() -> None:
            with (
                listener.accept()[0] as connection,
                connection.makefile("rb") as lines,
                connection.makefile("wb") as out,
            ):
                host = Worker(Pipes(lines, out), {"task": Handler(play, is_for_messages=False)})
                run_loop(host.serve({"messages": False}))

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        tables = f"[agents.suite]\n{worker('relay', str(listener.getsockname()[1]))}\n"
        with served(tmp_path_factory.mktemp("conformance"), tables) as system:
            yield system
        thread.join(60)


class TestMuster(DurableEngineSuite):
    @pytest.fixture
    def engine(self, system: Served, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Engine:
        # Without this, a case whose package is missing would be skipped.
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        # That one test has a model that cannot stream.
        return Engine(system, streams=request.node.name != "test_concurrent_units_keep_their_results")
