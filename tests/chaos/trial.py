"""One trial: load and faults together, then calm, then the check."""

import contextlib
import itertools
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict

from .approver import Approver
from .check import check, late_starts, repeats, takeovers, was_handed_back
from .evidence import Evidence, Fault, content, listings
from .faults import Planned, inflict, schedule
from .load import Load
from .nats import Nats
from .operations import DRAIN, OPERATIONS, Operator, with_operations
from .signaller import Signaller
from .system import System
from .wait import holds_in_time
from .workload import REPLICAS, SLOW, TARGETS_WITH_WAITS


def trial(system: System, seed: int, runs: int, faults: int, kinds: Collection[str] = ()) -> list[str]:
    """Prints what happened, and returns the breaches of a promise. With `kinds`, other faults are left out."""
    dice = random.Random(seed)
    plan = with_operations(dice, schedule(dice, faults, clustered=len(system.broker.nodes) > 1))
    plan = [planned for planned in plan if not kinds or planned.kind in kinds]
    if not plan:
        return [f"the schedule has no fault of these kinds: {', '.join(kinds)}"]
    load = Load(system, random.Random(seed), runs, sum(planned.gap for planned in plan), TARGETS_WITH_WAITS)
    system.env["MUSTER_DRAIN"] = f"{DRAIN * 1000:.0f}ms"
    system.start([*REPLICAS, SLOW, SLOW])
    server = system.serve()
    approver, signaller = Approver(server, random.Random(seed)), Signaller(server, load, random.Random(seed))
    operator = Operator(system, load)
    began, feeder = time.monotonic(), threading.Thread(target=load.feed, daemon=True)
    try:
        feeder.start()
        approver.start()
        signaller.start()
        evidence = Evidence(faults=_follow(plan, system, operator))
        (system.folder / "faults.json").write_text(json.dumps([asdict(fault) for fault in evidence.faults], indent=1))
        holds_in_time(lambda: not feeder.is_alive())
        with contextlib.closing(Nats(system.broker.nodes[0].ports["client"])) as nats:
            cut_short, breaches = _settle(load, nats)
            if not breaches and not holds_in_time(lambda: approver.open_waits() == [], pause=1):
                breaches.append(f"every run has ended, and these waits are listed: {approver.open_waits()}")
            load.stop()
            evidence.read_store(nats)
            breaches += [f"a dead letter: {content(letter)['record']['detail']}" for letter in nats.read("dead")]
    finally:
        load.stop()
        approver.stop()
        signaller.stop()
    evidence.answered = approver.answered
    evidence.read_record(system.folder / "ran.log")
    evidence.number_starts_by_slot()
    for batch in load.batches:
        evidence.orders |= batch.orders
        evidence.rows += batch.rows()
    breaches += [f"{one.log.stem} has exited" for one in system.processes() if one.process.poll() is not None]
    handed_back = [first for first, second in repeats(evidence) if was_handed_back(evidence, first, second)]
    if any(planned.kind == "deploy" for planned in plan) and not any(start.agent == SLOW for start in handed_back):
        breaches.append("no long task was handed back, so the deploy has proved nothing")

    tally = ", ".join(f"{count} {kind}" for kind, count in sorted(Counter(planned.kind for planned in plan).items()))
    stops = sum(fault.kind == "stop" for fault in evidence.faults)
    print(f"  {len(evidence.orders)} runs through {len(plan)} faults ({tally}) in {time.monotonic() - began:.0f} s")
    print(f"  {len(evidence.starts)} starts, {len(repeats(evidence))} repeated, {late_starts(evidence)} after a result")
    print(f"  {stops} orderly stops, with {len(handed_back)} of the repeats; {len(evidence.answered)} waits answered")
    logged = Counter(name for log in evidence.logs.values() for entry in log for _, name, _ in entry.events)
    in_code = {"operations": "requested", "suspensions": "suspended", "signals": "signalled", "undos": "undoing"}
    print("  " + ", ".join(f"{logged[event]} {what}" for what, event in in_code.items()))
    print(f"  {takeovers(evidence)} takeovers of a run; {cut_short} of {len(load.batches)} batches resumed")
    return operator.breaches + approver.breaches + signaller.breaches + breaches + check(evidence)


def _follow(plan: list[Planned], system: System, operator: Operator) -> list[Fault]:
    """An operation overlaps with no other fault, which would excuse what it breaks."""
    faults = []
    for is_operation, stretch in itertools.groupby(plan, lambda planned: planned.kind in OPERATIONS):
        if is_operation:
            faults += [fault for planned in stretch for fault in operator.perform(planned)]
        else:
            faults += inflict(system, list(stretch))
    return faults


def _settle(load: Load, nats: Nats) -> tuple[int, list[str]]:
    """Lets every accepted run end by itself. Only then are the batches that gave up resumed, since to submit a lost
    run again would hide the loss."""
    if not _all_end(load, nats):
        return 0, [f"{load.open()} batches still wait, and these runs are listed as unfinished: {_unfinished(nats)}"]
    cut_short = [batch for batch in load.batches if batch.was_cut_short()]
    for batch in cut_short:
        batch.feed(itertools.repeat(0))
    ended = _all_end(load, nats) and not any(batch.was_cut_short() for batch in cut_short)
    return len(cut_short), [] if ended else ["a batch did not end when it was resumed"]


def _all_end(load: Load, nats: Nats) -> bool:
    """Waits for as long as runs keep ending: on a busy machine the approver may be minutes behind."""
    before = set(_unfinished(nats))
    while not holds_in_time(lambda: not load.open() and not _unfinished(nats), pause=1):
        now = set(_unfinished(nats))
        if before <= now:
            return False
        before = now
    return True


def _unfinished(nats: Nats) -> list[str]:
    return [one["run_id"] for one in listings(nats) if one["status"] in ("pending", "running", "waiting")]
