"""Finds one customer's three runs by label, among 10,000 runs and among 100,000."""

import json
import random
import statistics
import time

from bench import Bench, Measures
from rig import Failed, Rig

SEARCHES = 40


def filled(bench: Bench, rig: Rig, count: int) -> Measures:
    """Every run has a label, and a customer's runs are spread over the whole history."""
    customers = bench.sized(count // 3)
    rig.leader()
    rig.agent("pass")
    rig.load("labelled", "pass", 3 * customers, customers)

    def command() -> float:
        began = time.perf_counter()
        page = rig.muster("runs", "list", "--label", f"customer={random.randrange(customers)}", "--json")
        took = time.perf_counter() - began
        if len(json.loads(page)["runs"]) != 3:
            raise Failed(f"these are not three runs: {page}")
        return took * 1e3

    return {
        f"runs list --label ms at {count}": lambda: statistics.median(command() for _ in range(SEARCHES)),
        f"Client::runs by label ms at {count}": lambda: rig.load("find", SEARCHES, customers)["p50_ms"],
    }


def labels(bench: Bench) -> None:
    with bench.rig() as few, bench.rig() as many:
        bench.in_turns(filled(bench, few, 10_000) | filled(bench, many, 100_000))
