"""Finds one customer's three runs by label, among so many runs and among ten times that.

Usage: finding.py PROGRAMS RUNS
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path

from rig import Figures, Measures, Rig, in_turns

SEARCHES = 40


def filled(rig: Rig, count: int) -> Measures:
    """Every run has a label, and a customer's runs are spread over the whole history."""
    customers = count // 3
    rig.leader()
    rig.agent("pass")
    rig.load("labelled", "pass", 3 * customers, customers)

    def command() -> float:
        began = time.perf_counter()
        page = rig.muster("runs", "list", "--label", f"customer={random.randrange(customers)}", "--json")
        took = time.perf_counter() - began
        if len(json.loads(page)["runs"]) != 3:
            raise SystemExit(f"these are not three runs: {page}")
        return took * 1e3

    return {
        f"runs list --label ms at {count}": lambda: statistics.median(command() for _ in range(SEARCHES)),
        f"Client::runs by label ms at {count}": lambda: rig.load("find", SEARCHES, customers)["p50_ms"],
    }


def compare(programs: Path, count: int) -> Figures:
    with Rig(programs) as few, Rig(programs) as many:
        return in_turns(filled(few, count) | filled(many, 10 * count))


if __name__ == "__main__":
    for name, value in compare(Path(sys.argv[1]).resolve(), int(sys.argv[2])).items():
        print(f"{name:40}{value:12.2f}")
