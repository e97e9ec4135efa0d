"""One trial: load and faults together, then calm, then the check."""

import contextlib
import itertools
import json
import random
import threading
import time
from collections import Counter
from dataclasses import asdict

from .check import check, late_starts, repeats
from .evidence import Evidence, content
from .faults import inflict, schedule
from .load import Load
from .nats import Nats
from .system import System
from .wait import holds_in_time
from .workload import REPLICAS


def trial(system: System, seed: int, runs: int, faults: int) -> list[str]:
    """Prints what happened, and returns the breaches of a promise."""
    plan = schedule(random.Random(seed), faults, clustered=len(system.broker.nodes) > 1)
    load = Load(system, random.Random(seed), runs, sum(planned.gap for planned in plan))
    system.start(REPLICAS)
    began, feeder = time.monotonic(), threading.Thread(target=load.feed, daemon=True)
    try:
        feeder.start()
        evidence = Evidence(faults=inflict(system, plan))
        (system.folder / "faults.json").write_text(json.dumps([asdict(fault) for fault in evidence.faults], indent=1))
        holds_in_time(lambda: not feeder.is_alive())
        with contextlib.closing(Nats(system.broker.nodes[0].ports["client"])) as nats:
            cut_short, breaches = _settle(load, nats)
            load.stop()
            evidence.read_store(nats)
            breaches += [f"a dead letter: {content(letter)['record']['detail']}" for letter in nats.read("dead")]
    finally:
        load.stop()
    evidence.read_record(system.folder / "ran.log")
    for batch in load.batches:
        evidence.orders |= batch.orders
        evidence.rows += batch.rows()
    breaches += [f"{replica.log.stem} has exited" for replica in system.replicas if replica.process.poll() is not None]

    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(Counter(f.kind for f in evidence.faults).items()))
    claims = sum(name == "claimed" for log in evidence.logs.values() for entry in log for _, name, _ in entry.events)
    print(f"  {runs} runs through {len(evidence.faults)} faults ({kinds}) in {time.monotonic() - began:.0f} s")
    print(f"  {len(evidence.starts)} starts, {len(repeats(evidence))} repeated, {late_starts(evidence)} after a result")
    print(f"  {claims - len(evidence.logs)} takeovers of a run; {cut_short} of {len(load.batches)} batches resumed")
    return breaches + check(evidence)


def _settle(load: Load, nats: Nats) -> tuple[int, list[str]]:
    """Lets every accepted run end by itself. Only then are the batches that gave up resumed, since to submit a lost
    run again would hide the loss."""
    if not holds_in_time(lambda: not load.open() and not _unfinished(nats), pause=1):
        return 0, [f"{load.open()} batches still wait, and these runs are listed as unfinished: {_unfinished(nats)}"]
    cut_short = [batch for batch in load.batches if batch.was_cut_short()]
    for batch in cut_short:
        batch.feed(itertools.repeat(0))
    ended = holds_in_time(lambda: not load.open()) and not any(batch.was_cut_short() for batch in cut_short)
    return len(cut_short), [] if ended else ["a batch did not end when it was resumed"]


def _unfinished(nats: Nats) -> list[str]:
    listings = (content(stored)["record"] for stored in nats.read("index"))
    return [listing["run_id"] for listing in listings if listing["status"] in ("pending", "running", "waiting")]
