"""Runs with keys, through faults: those of one key must keep their order, never overlap, and leave the key free. Then
a long backlog of one key must not hold up another."""

import contextlib
import json
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .api import request
from .faults import inflict, schedule
from .nats import Nats
from .system import Server, System
from .wait import holds_in_time, until

KEYS = 20
MANIFEST = """
agents.worker = { binary = "test-agent", concurrency = 32 }
[workflows.turn]
per_key = { key = "input.key" }
steps = [{ id = "first", agent = "worker" }, { id = "second", agent = "worker", needs = ["first"] }]
"""


def keys(system: System, seed: int, runs: int, faults: int) -> list[str]:
    system.start(["leader", "leader", "worker", "worker"])
    server = system.serve()
    plan = schedule(random.Random(seed), faults, clustered=False)
    turns = runs // KEYS
    pause = sum(fault.gap for fault in plan) / turns
    with ThreadPoolExecutor(KEYS) as pool:
        feeders = [pool.submit(_feed, server, key, turns, pause) for key in range(KEYS)]
        inflict(system, plan)
        for feeder in feeders:
            feeder.result()
    with contextlib.closing(Nats(system.broker.nodes[0].ports["client"])) as nats:
        breaches = list(_await_free_keys(nats))
        breaches += _check_turns(system, server, turns)
        print(f"  {turns * KEYS} runs over {KEYS} keys, {len(plan)} faults", flush=True)
        return breaches + list(_pass_a_backlog(system, server, nats, runs * 5 // 2))


def _submit(server: Server, run: str, orders: dict[str, Any]) -> None:
    body = json.dumps({"target": "turn", "input": orders})
    until(f"{run} is accepted", lambda: request(server.port(), "POST", "/api/v1/runs", body, run).status == 202, 0.2)


def _feed(server: Server, key: int, turns: int, pause: float) -> None:
    """Submits in bursts of five, so that runs wait for the key all through the trial."""
    for turn in range(turns):
        _submit(server, f"k{key}-{turn}", {"key": key, "sleep_ms": 10})
        if turn % 5 == 4:
            time.sleep(pause * 5)


def _await_free_keys(nats: Nats) -> Iterator[str]:
    def tickets() -> int:
        return int(nats.info("key")["state"]["messages"])

    # It is stuck only if nothing has moved for a whole wait.
    while left := tickets():
        if not holds_in_time(lambda: tickets() < left, pause=0.5):
            yield f"{left} tickets stay in the queues of keys"
            return


def _check_turns(system: System, server: Server, turns: int) -> Iterator[str]:
    """By the agents' own record, a run lasts from the first start of a task to the first end of its last. A later end
    is that of a replica which was paused or cut off for longer than its lease, and has lost the task to another."""
    by_run = defaultdict[str, list[dict[str, Any]]](list)
    for line in map(json.loads, (system.folder / "ran.log").read_text().splitlines()):
        by_run[line["run"]].append(line)
    for key in range(KEYS):
        busy_until = 0.0
        for run in (f"k{key}-{turn}" for turn in range(turns)):
            report = request(server.port(), "GET", f"/api/v1/runs/{run}").json()
            if report.get("status") != "complete":
                yield f"{run} is not complete: {report.get('summary', report)}"
                continue
            lines = by_run[run]
            began_at = min(line["at"] for line in lines)
            if began_at < busy_until:
                yield f"{run} began {busy_until - began_at:.3f} s before the run ahead of it had ended"
            last = report["results"][-1]["task_id"]
            busy_until = min(line["at"] for line in lines if line["task"] == last and line["event"] == "end")


def _pass_a_backlog(system: System, server: Server, nats: Nats, size: int) -> Iterator[str]:
    _submit(server, "holder", {"key": "busy", "wait_for": "go"})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: _submit(server, f"busy-{number}", {"key": "busy"}), range(size)))
    began_at = time.monotonic()
    ran = system.muster("run", "turn", "--input", '{"key": "other"}', "--wait", "2m")
    print(f"  behind {size} runs of one key, a run of another took {time.monotonic() - began_at:.2f} s", flush=True)
    if ran.returncode:
        yield f"a run of another key does not pass the backlog: {ran.stderr}"
    began_at = time.monotonic()
    (system.folder / "go").touch()
    yield from _await_free_keys(nats)
    print(f"  the backlog ran at {size / (time.monotonic() - began_at):.0f} runs a second", flush=True)
