"""Compares the one-step throughput of two builds. Each folder has `muster`, `muster-leader` and `examples/load`."""

import argparse
import statistics
from pathlib import Path

from installs import nats_server
from rig import IN_FLIGHT, Rig, exit_on_signals


def runs_per_second(programs: Path, server: str, runs: int) -> float:
    """Each measure has a fresh system, because one set of processes can stay a few percent faster than another."""
    with Rig(programs.resolve(), server) as rig:
        rig.leader()
        rig.agent("pass")
        rig.load("runs", "pass", max(runs // 8, 1), IN_FLIGHT)
        return float(rig.load("runs", "pass", runs, IN_FLIGHT)["per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--runs", type=int, default=8000, help="in each measure")
    parser.add_argument("--broker", default="newest", help="2.9, 2.10, newest, or the path of a nats-server")
    args = parser.parse_args()
    exit_on_signals()
    server = nats_server(args.broker, args.new.resolve())

    quotients = []
    for number in range(args.rounds):
        # The builds take turns at going first.
        order = ["old", "new"] if number % 2 == 0 else ["new", "old"]
        speeds = {build: runs_per_second(getattr(args, build), server, args.runs) for build in order}
        quotients.append(speeds["new"] / speeds["old"])
        print(f"old {speeds['old']:8.0f} runs/s   new {speeds['new']:8.0f} runs/s   {quotients[-1]:.3f}", flush=True)
    print(f"new / old: median {statistics.median(quotients):.3f}, from {min(quotients):.3f} to {max(quotients):.3f}")


if __name__ == "__main__":
    main()
