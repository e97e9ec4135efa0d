"""Runs one workload for some seconds, and prints its rate, its latency and each process's time for a run.

It is small enough to put under a profiler: perf record -g -- python3 benches/workload.py target/release rust
"""

import argparse
import json
import resource
import sys
from pathlib import Path

from bench import Figures
from installs import nats_server, version_of
from rig import IN_FLIGHT, MANIFEST, Failed, Rig, children, cpu_seconds, exit_on_signals

HERE = Path(__file__).resolve().parent


def python_agent(name: str) -> str:
    return f"""
agents.{name}.worker = {json.dumps([sys.executable, str(HERE / "python_agents.py"), name])}
agents.{name}.env.PYTHONPATH = {json.dumps(str(HERE.parent / "sdk/python"))}
agents.{name}.accepts = "parcel@1"
agents.{name}.produces = "parcel@1"
agents.{name}.concurrency = {IN_FLIGHT}
"""


PYTHON_AGENTS = ("pass-def", "pass-async", "three-calls")
WITH_PYTHON = MANIFEST + "".join(map(python_agent, PYTHON_AGENTS)) + 'agents.three-calls.calls = ["pass-async"]\n'
SYNC_ALWAYS = "sync_interval: always"
# Each workload has the target of its runs, and the agents that those need.
WORKLOADS = {
    "rust": ("pass", ["pass"]),
    "rust-three": ("three", ["pass"]),
    "python": ("pass-def", ["pass-def"]),
    "python-async": ("pass-async", ["pass-async"]),
    "python-three": ("three-calls", ["three-calls", "pass-async"]),
}


def profile(rig: Rig, workload: str, seconds: float, in_flight: int) -> Figures:
    target, agents = WORKLOADS[workload]
    pids = {"broker": [rig.broker.child.pid], "leader": [rig.leader().child.pid]}
    for name in agents:
        if name in PYTHON_AGENTS:
            host = rig.worker(name).child.pid
            pids |= {f"host of {name}": [host], f"worker of {name}": children(host)}
        else:
            pids["agent"] = [rig.agent(name).child.pid]

    def spent() -> Figures:
        ended = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        return {name: sum(map(cpu_seconds, each)) for name, each in pids.items()} | {"client": ended}

    # The warm-up also tells how many runs fill the time.
    rate = rig.load("runs", target, max(4 * in_flight, 100), in_flight)["per_second"]
    count, before = max(round(rate * seconds), 1), spent()
    timed = rig.load("runs", target, count, in_flight)
    costs = {name: (total - before[name]) / count * 1e6 for name, total in spent().items()}
    costs["all"] = sum(costs.values())
    figures = {"runs/s": timed["per_second"], "p50 ms": timed["p50_ms"], "p99 ms": timed["p99_ms"]}
    return figures | {f"CPU µs a run, {name}": cost for name, cost in costs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of muster, muster-leader, muster-agent, examples/load")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=10, help="roughly")
    parser.add_argument("--in-flight", type=int, default=IN_FLIGHT)
    parser.add_argument("--broker", default="newest", help="2.9, 2.10, newest, or the path of a nats-server")
    parser.add_argument("--sync", action="store_true", help="the broker syncs every write to disk")
    args = parser.parse_args()
    if args.seconds <= 0 or args.in_flight < 1:
        parser.error("--seconds and --in-flight must be more than 0")
    exit_on_signals()
    programs = args.programs.resolve()
    server = nats_server(args.broker, programs)
    print(version_of(server), flush=True)
    with Rig(programs, server, jetstream=SYNC_ALWAYS if args.sync else "", manifest=WITH_PYTHON) as rig:
        for name, value in profile(rig, args.workload, args.seconds, args.in_flight).items():
            print(f"{name:40}{value:12.2f}")


if __name__ == "__main__":
    try:
        main()
    except (Failed, FileNotFoundError) as error:
        sys.exit(str(error))
