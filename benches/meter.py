"""For scale.py: a client of a system's HTTP API, and a meter of what all the system's processes spend."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig import Failed, Rig, children, cpu_seconds, free_port, until

# In seconds. It ends a case that hangs, and is long enough for a case whose cost is quadratic.
TIMEOUT = 1800


@contextlib.contextmanager
def respond(port: int, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
    """A request with a body is a POST."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        text = None if body is None else json.dumps(body, separators=(",", ":"))
        connection.request("GET" if body is None else "POST", path, text, {"Content-Type": "application/json"})
        yield connection.getresponse()


def fetch(port: int, path: str, body: object = None) -> Any:
    with respond(port, path, body) as response:
        if response.status not in (200, 202):
            raise Failed(f"{path} gives {response.status}: {response.read().decode()}")
        return json.load(response)


class Api:
    def __init__(self, rig: Rig) -> None:
        self._port = free_port()
        rig.start(rig.programs / "muster", "serve", "--listen", f"127.0.0.1:{self._port}").ready("HTTP API are at")
        until("the server is ready", self._is_ready)

    def _is_ready(self) -> bool:
        with respond(self._port, "/readyz") as response:
            return response.status == 200

    def call(self, path: str, body: object = None) -> Any:
        return fetch(self._port, f"/api/v1{path}", body)

    def submit(self, target: str, payload: object, session: str | None = None) -> str:
        return str(self.call("/runs", {"target": target, "input": payload, "session_id": session})["run_id"])

    def expect(self, run: str, output: object) -> None:
        """Follows a run's events to its end, which must be this output."""
        with respond(self._port, f"/api/v1/runs/{run}/events") as stream:
            events = (json.loads(line.removeprefix(b"data:")) for line in stream if line.startswith(b"data:"))
            last: Any = next((event for event in events if event["type"] in ("done", "error")), {})
        report = last.get("report", last)
        if (report.get("status"), report.get("output")) != ("complete", output):
            raise Failed(f"run {run} went wrong: {report.get('summary', report)}")


@dataclass
class Cost:
    """What was spent on a number of items."""

    items: int
    spent: dict[str, float]

    def each(self, measure: str) -> float:
        return self.spent[measure] / self.items


class Meter:
    """Measures from when it is made until `cost` is called. No process may start or end in between."""

    def __init__(self, rig: Rig, agent: str | None = None) -> None:
        """With `agent`, it also counts the bytes that the agent's code reads."""
        self._rig, self._agent = rig, agent
        self._hosts = [process.child.pid for process in rig.processes]
        self._workers = [child for pid in self._hosts for child in children(pid)]
        self._before = self._totals()

    def cost(self, items: int) -> Cost:
        until("the inboxes are empty", lambda: inboxes_are_empty(self._rig), pause=0.1, timeout=TIMEOUT)
        return Cost(items, {name: total - self._before[name] for name, total in self._totals().items()})

    def _totals(self) -> dict[str, float]:
        broker = self._rig.monitor("/varz")
        totals = {
            "processor µs": sum(map(cpu_seconds, self._hosts + self._workers)) * 1e6,
            "broker bytes": broker["in_bytes"] + broker["out_bytes"],
        }
        return totals | {"worker bytes": self._read_by_worker()} if self._agent else totals

    def _read_by_worker(self) -> int:
        """A Python worker reads a pipe from its host. A Rust agent reads its own connection to the broker."""
        if self._workers:
            return sum(int(Path(f"/proc/{pid}/io").read_text().split("rchar:")[1].split()[0]) for pid in self._workers)
        connections = self._rig.monitor("/connz")["connections"]
        own = [one["out_bytes"] for one in connections if one.get("name", "").startswith(f"muster.scale.{self._agent}")]
        if not own:
            raise Failed(f"the broker has no connection that is named after the agent {self._agent}")
        return sum(own)


def inboxes_are_empty(rig: Rig) -> bool:
    """True once every run has ended or is parked. It asks the monitoring port, which adds no traffic to measure."""
    return not rig.stored_messages()["muster_scale_inbox"]
