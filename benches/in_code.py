"""Measures workflows in code: what a call costs, what a sleeping run costs, and how exact timers are."""

import json
import time

from bench import Bench
from rig import MANIFEST, PARCEL_AGENT, Failed, Rig, until

RUNS = 10_000
WARM_UP_RUNS = 2_000
# Idle threads end within this time, and the allocators give back what they will.
SETTLE_SECONDS = 25


def handlers(bench: Bench) -> str:
    return f"""{MANIFEST}
agents.calls3 = {{ {PARCEL_AGENT}, calls = ["pass"], config.calls = 3, concurrency = 256 }}
agents.calls200 = {{ {PARCEL_AGENT}, calls = ["pass"], config.calls = {bench.sized(200)} }}
agents.calls2000 = {{ {PARCEL_AGENT}, calls = ["pass"], config.calls = {bench.sized(2000)} }}
agents.sleeper = {{ {PARCEL_AGENT}, config.sleep_secs = [86400, 86400] }}
agents.timer = {{ {PARCEL_AGENT}, config.sleep_secs = [{bench.sized(30)}, {bench.sized(90)}] }}
"""


def code(bench: Bench) -> None:
    with bench.rig(manifest=handlers(bench)) as rig:
        rig.leader()
        for name in ("pass", "calls3", "calls200", "calls2000"):
            rig.agent(name)
        bench.in_turns(
            {
                "ms a call, 200 in a row": lambda: rig.load("runs", "calls200", 5, 1)["p50_ms"] / bench.sized(200),
                "ms a call, 2,000 in a row": lambda: rig.load("runs", "calls2000", 1, 1)["p50_ms"] / bench.sized(2000),
                "runs/s, three steps": bench.rate(rig, "three", 2000),
                "runs/s, three calls": bench.rate(rig, "calls3", 2000),
            }
        )


def leases(rig: Rig) -> int:
    agents = json.loads(rig.muster("agents", "--json"))["agents"]
    return sum(agent["running"] + sum(agent["lanes"].values()) for agent in agents)


def submit(rig: Rig, agent: str, count: int, *, is_steady: bool) -> None:
    """Returns when every run sleeps or has ended."""
    if is_steady:
        for first in range(0, count, 50):
            rig.load("submit", agent, min(count - first, 50))
            time.sleep(0.2)
    else:
        rig.load("submit", agent, count)
    until("no run has a message in an inbox", lambda: leases(rig) == 0, pause=1)


def settle(bench: Bench, rig: Rig) -> float:
    """Waits, and returns how many messages a second this rig's broker got towards the end."""
    seconds = SETTLE_SECONDS * bench.size / 2
    time.sleep(seconds)
    before = rig.monitor("/varz")["in_msgs"]
    time.sleep(seconds)
    return float(rig.monitor("/varz")["in_msgs"] - before) / seconds


def resident_mib(rig: Rig) -> float:
    return sum(process.resident_mib() for process in rig.processes if process is not rig.broker)


def sleeping(bench: Bench) -> None:
    """Runs that come at a steady rate show the cost of their sleep, and runs that come at once that of a peak.

    The three systems get their runs one after another, and share the waits.
    """
    manifest, warm_up, count = handlers(bench), bench.sized(WARM_UP_RUNS), bench.sized(RUNS)
    with (
        bench.rig(manifest=manifest) as steady,
        bench.rig(manifest=manifest) as burst_sleeps,
        bench.rig(manifest=manifest) as burst_ends,
    ):
        agents = {steady: "sleeper", burst_sleeps: "sleeper", burst_ends: "pass"}
        for rig, agent in agents.items():
            rig.leader()
            rig.agent(agent)
            submit(rig, agent, warm_up if rig is steady else 1, is_steady=True)
        messages_before = settle(bench, steady)
        before = {rig: resident_mib(rig) for rig in agents}
        for rig, agent in agents.items():
            submit(rig, agent, count, is_steady=rig is steady)
        messages = settle(bench, steady)
        grown = {rig: resident_mib(rig) - before[rig] for rig in agents}

        listed = json.loads(steady.muster("runs", "list", "--status", "running", "--limit", 2 * RUNS, "--json"))["runs"]
        if len(listed) != warm_up + count:
            raise Failed(f"{len(listed)} runs sleep, and {warm_up + count} should")
        bench.record(
            {
                "MiB for 10,000 sleeping runs": grown[steady],
                "leases for 10,000 sleeping runs": leases(steady),
                "messages/s before 10,000 sleeping runs": messages_before,
                "messages/s with 10,000 sleeping runs": messages,
                "MiB after a burst of runs that sleep": grown[burst_sleeps],
                "MiB after a burst of runs that end": grown[burst_ends],
            }
        )


def timers(bench: Bench) -> None:
    """A timer is late by the time from the end of its sleep until its handler is past it, in another process."""
    count = bench.sized(RUNS)
    with bench.rig(manifest=handlers(bench)) as rig:
        rig.leader()
        agent = rig.agent("timer")
        rig.load("submit", "timer", count)

        def lateness() -> list[float]:
            lines = agent.log.read_text().splitlines(keepends=True)
            return sorted(float(line.split()[1]) for line in lines if line.startswith("late ") and line.endswith("\n"))

        until("every timer has fired", lambda: len(lateness()) >= count, pause=2, timeout=300)
        late = lateness()
    indexes = {"earliest": 0, "p50": count // 2, "p99": count * 99 // 100, "latest": -1}
    bench.record({f"timer {name} s": late[index] for name, index in indexes.items()})
