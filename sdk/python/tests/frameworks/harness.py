"""A real system whose agents a test kills in mid-work. The agents stop at the gates of `ledger.py` for that."""

import contextlib
import json
import os
import signal
import sys
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from system import Run, System, eventually

MANIFEST = """
name = "frameworks"

[limits]
suspend_after = "0s"
heartbeat = "250ms"
dead_after = "3s"
lease = "3s"
"""


def worker(module: str, *arguments: str) -> str:
    """The line of an agent's table that runs a module of this package."""
    return f"worker = {json.dumps([sys.executable, '-m', f'frameworks.{module}', *arguments])}"


@contextlib.contextmanager
def served(folder: Path, tables: str, *started: str, **variables: str) -> Iterator["Served"]:
    """A system with these tables in its manifest. The agents in `started` can be killed, and need `replicas = 0`."""
    system = Served(folder)
    system.env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[1])
    system.env |= variables
    system.write("muster.toml", MANIFEST + tables)
    try:
        system.start_dev()
        for name in started:
            system.start(name)
        yield system
    finally:
        system.close()


class Served(System):
    def send(self, target: str, input: object, *, session: str | None = None) -> "Turn":
        id = self.http("/runs", {"target": target, "input": input, "session_id": session})["run_id"]
        return Turn(self, id, key=id)


class Turn(Run):
    def held_at(self, gate: str) -> int:
        """The id of the process that has stopped at the gate, once one has."""
        return int(eventually(lambda: self.ledger(f"held {gate} "), self.describe)[-1])

    def kill_worker(self, gate: str) -> None:
        """`kill -9` of the Python process alone, which its host then starts again."""
        os.kill(self.held_at(gate), signal.SIGKILL)
        self.open(gate)

    def kill_replica(self, gate: str, agent: str) -> None:
        """`kill -9` of the host and its Python process. Another replica then takes the task."""
        process = self.held_at(gate)
        self.system.stop(agent, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
        self.open(gate)
        self.system.start(agent)

    def waits(self, count: int) -> list[Any]:
        """The open approvals and questions, once there are this many and the task that asked is suspended."""

        def is_so(report: Any) -> bool:
            is_dropped = any(step["status"] == "suspended" and step["agent"] for step in report["steps"])
            return is_dropped and len(report["waiting"]) == count

        return list(self.until(is_so)["waiting"])

    def settle(self, wait: Any, action: str, **body: object) -> None:
        """`action` is `approve`, `reject` or `answer`."""
        self.system.http(f"/waits/{wait['id']}/{action}", body)

    def events(self) -> Iterator[Any]:
        """The run's events from its start, as they come."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.system.address}/api/v1/runs/{self.id}/events", timeout=60) as response:
            for line in response:
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))

    def text(self) -> str:
        """What a watcher has on its screen when the stream ends."""
        texts: dict[str, str] = defaultdict(str)
        for event in self.events():
            if event["type"] == "reset":
                texts[event["task_id"]] = ""
            elif event["type"] == "progress" and event.get("chunk"):
                assert event["offset"] == len(texts[event["task_id"]]), event
                texts[event["task_id"]] += event["chunk"]
        return "".join(texts.values())

    def usage(self) -> tuple[int, int, int]:
        """The calls, input tokens and output tokens in the report."""
        usage = self.report()["usage"]
        return usage["calls"], usage["input_tokens"], usage["output_tokens"]
