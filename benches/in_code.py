"""Measures workflows in code: what a sleeping run costs, how exact timers are, and what a call costs."""

import json
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from rig import MANIFEST, PARCEL_AGENT, Process, Rig, until

RUNS = 10_000
WARM_UP_RUNS = 2_000
HANDLERS = f"""{MANIFEST}
agents.calls3 = {{ {PARCEL_AGENT}, calls = ["pass"], config.calls = 3, concurrency = 256 }}
agents.calls200 = {{ {PARCEL_AGENT}, calls = ["pass"], config.calls = 200 }}
agents.calls2000 = {{ {PARCEL_AGENT}, calls = ["pass"], config.calls = 2000 }}
agents.sleeper = {{ {PARCEL_AGENT}, config.sleep_secs = [86400, 86400] }}
agents.timer = {{ {PARCEL_AGENT}, config.sleep_secs = [30, 90] }}
"""


def broker_messages_per_second(rig: Rig) -> float:
    def count() -> int:
        with urllib.request.urlopen(f"http://127.0.0.1:{rig.monitor_port}/varz") as response:
            return int(json.load(response)["in_msgs"])

    before = count()
    time.sleep(10)
    return (count() - before) / 10


def leases(rig: Rig) -> int:
    agents = json.loads(rig.muster("agents", "--json"))["agents"]
    return sum(agent["running"] + sum(agent["lanes"].values()) for agent in agents)


def settled_mib(rig: Rig, processes: list[Process]) -> float:
    until("no run has a message in an inbox", lambda: leases(rig) == 0, pause=1)
    time.sleep(25)  # for idle threads to end, and the allocators to give back what they will
    return sum(process.resident_mib() for process in processes)


def sleeping(programs: Path) -> dict[str, float]:
    """The runs come at a steady rate, so that the figure is that of their sleep. `burst` has that of a peak."""
    with Rig(programs, manifest=HANDLERS) as rig:
        processes = [rig.leader(), rig.agent("sleeper")]

        def put_to_sleep(count: int) -> tuple[float, float]:
            for _ in range(count // 50):
                rig.load("submit", "sleeper", 50)
                time.sleep(0.2)
            return settled_mib(rig, processes), broker_messages_per_second(rig)

        mib_before, messages_before = put_to_sleep(WARM_UP_RUNS)
        mib, messages = put_to_sleep(RUNS)
        listed = json.loads(rig.muster("runs", "list", "--status", "running", "--limit", 2 * RUNS, "--json"))["runs"]
        if len(listed) != WARM_UP_RUNS + RUNS:
            raise SystemExit(f"{len(listed)} runs sleep, and {WARM_UP_RUNS + RUNS} should")
        return {
            "MiB for 10,000 sleeping runs": mib - mib_before,
            "leases for 10,000 sleeping runs": leases(rig),
            "messages/s before 10,000 sleeping runs": messages_before,
            "messages/s with 10,000 sleeping runs": messages,
        }


def burst(programs: Path, agent: str) -> float:
    """The memory that fresh processes keep after all runs have come at once."""
    with Rig(programs, manifest=HANDLERS) as rig:
        processes = [rig.leader(), rig.agent(agent)]
        rig.load("submit", agent, 1)
        before = settled_mib(rig, processes)
        rig.load("submit", agent, RUNS)
        return settled_mib(rig, processes) - before


def bursts(programs: Path) -> dict[str, float]:
    return {
        "MiB after a burst of runs that sleep": burst(programs, "sleeper"),
        "MiB after a burst of runs that end": burst(programs, "pass"),
    }


def timers(programs: Path) -> dict[str, float]:
    """A timer is late by the time from the end of its sleep until its handler is past it, in another process."""
    with Rig(programs, manifest=HANDLERS) as rig:
        rig.leader()
        agent = rig.agent("timer")
        rig.load("submit", "timer", RUNS)

        def lateness() -> list[float]:
            lines = agent.log.read_text().splitlines(keepends=True)
            return sorted(float(line.split()[1]) for line in lines if line.startswith("late ") and line.endswith("\n"))

        until("every timer has fired", lambda: len(lateness()) >= RUNS, pause=2, timeout=300)
        late = lateness()
        return {
            "timer earliest s": late[0],
            "timer p50 s": late[RUNS // 2],
            "timer p99 s": late[RUNS * 99 // 100],
            "timer latest s": late[-1],
        }


def calls(rig: Rig) -> dict[str, Callable[[], float]]:
    rig.leader()
    for name in ("pass", "calls3", "calls200", "calls2000"):
        rig.agent(name)
    return {
        "ms a call, 200 in a row": lambda: rig.load("runs", "calls200", 5, 1)["p50_ms"] / 200,
        "ms a call, 2,000 in a row": lambda: rig.load("runs", "calls2000", 1, 1)["p50_ms"] / 2000,
        "runs/s, three steps": lambda: rig.load("runs", "three", 3000, 256)["per_second"],
        "runs/s, three calls": lambda: rig.load("runs", "calls3", 3000, 256)["per_second"],
    }
