"""One trial: load and faults together, then calm, then the check."""

import contextlib
import gc
import itertools
import json
import pickle
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path

from tests.tutorial.model import scripted_model

from .approver import Approver
from .archive import Archive, await_expiry
from .check import check, drop_stray_entries, late_starts, repeats, takeovers, was_handed_back
from .evidence import Evidence, Fault, content, listings
from .faults import Planned, inflict, schedule
from .load import Load, Replay, submit
from .nats import Nats
from .operations import DRAIN, OPERATIONS, Operator, with_operations
from .signaller import Signaller
from .system import System
from .wait import holds_in_time
from .workload import CONTRACTS, MODEL_AGENT, REPLICAS, RETENTION, SLOW, TICK, WORKER, tick

HERE = Path(__file__).resolve().parent


def trial(system: System, seed: int, runs: int, faults: int, kinds: Collection[str] = ()) -> list[str]:
    """Prints what happened, and returns the breaches of a promise. With `kinds`, other faults are left out."""
    # The evidence grows to millions of objects, and a collection among them would stop the archive for seconds.
    gc.set_threshold(700, 10, 1_000_000)
    dice = random.Random(seed)
    plan = with_operations(dice, schedule(dice, faults, clustered=len(system.broker.nodes) > 1))
    plan = [planned for planned in plan if not kinds or planned.kind in kinds]
    if not plan:
        return [f"the schedule has no fault of these kinds: {', '.join(kinds)}"]
    load = Load(system, random.Random(seed), runs, sum(planned.gap for planned in plan))
    evidence = Evidence()
    for name, schema in CONTRACTS.items():
        file = system.folder / "contracts" / name
        file.parent.mkdir(parents=True)
        file.write_text(schema)
    with scripted_model() as model:
        system.hosted = [WORKER, MODEL_AGENT]
        system.env |= {"MUSTER_DRAIN": f"{DRAIN * 1000:.0f}ms", "MODEL_URL": model.url, "PYTHON": sys.executable}
        system.env |= {"COUNTER": str(HERE / "counter.py"), "PYTHONPATH": str(HERE.parents[1] / "sdk/python")}
        system.start([*REPLICAS, SLOW, SLOW])
        breaches = _play(system, seed, plan, load, evidence)
    evidence.read_record(system.folder / "ran.log")
    drop_stray_entries(evidence)
    evidence.number_starts_by_slot()
    for batch in load.batches:
        evidence.orders |= batch.orders
        evidence.rows += batch.rows()
        evidence.cases += batch.cases() if isinstance(batch, Replay) else []
    breaches += [f"{one.log.stem} has exited" for one in system.processes() if one.process.poll() is not None]
    handed_back = [first for first, second in repeats(evidence) if was_handed_back(evidence, first, second)]
    if any(planned.kind == "deploy" for planned in plan) and not any(start.agent == SLOW for start in handed_back):
        breaches.append("no long task was handed back, so the deploy has proved nothing")
    if any(isinstance(batch, Replay) for batch in load.batches) and not evidence.cases:
        breaches.append("no replay has compared a task")
    _print_figures(evidence, plan, len(handed_back))
    breaches += check(evidence)
    if breaches:
        # Retention has emptied the broker, so this is the only copy of the runs' logs.
        with (system.folder / "evidence.pickle").open("wb") as copy:
            pickle.dump(evidence, copy)
    return breaches


def _play(system: System, seed: int, plan: list[Planned], load: Load, evidence: Evidence) -> list[str]:
    """Fills in the evidence of the broker and of the faults, and returns the breaches that are seen on the way."""
    server = system.serve()
    approver, signaller = Approver(server, random.Random(seed)), Signaller(server, load, random.Random(seed))
    operator, archive = Operator(system, load), Archive(system.broker, evidence, RETENTION)
    began, feeder = time.time(), threading.Thread(target=load.feed, daemon=True)
    try:
        for helper in (archive, feeder, approver, signaller):
            helper.start()
        evidence.faults = _follow(plan, system, operator)
        (system.folder / "faults.json").write_text(json.dumps([asdict(fault) for fault in evidence.faults], indent=1))
        calm_at = time.time()
        breaches = [*_await_feeder(feeder, load), *_end_schedule(system, evidence, began)]
        with contextlib.closing(system.broker.connect()) as nats:
            breaches += _settle(system, load, nats, archive, evidence)
            if not breaches and not holds_in_time(lambda: approver.open_waits() == [], pause=1):
                breaches.append(f"every run has ended, and these waits are listed: {approver.open_waits()}")
            load.stop()
            ended_at = time.time()
            breaches = breaches or list(await_expiry(nats))
            archive.finish()
            letters = [(one.at, content(one)["record"]) for one in nats.read("dead")]
            evidence.dead_letters = [(at, letter["detail"], letter.get("sequence")) for at, letter in letters]
    finally:
        for part in (load, approver, signaller, archive):
            part.stop()
    evidence.answered = approver.answered
    stages = {
        "of faults": calm_at - began,
        "until the last run": ended_at - calm_at,
        "to expire": time.time() - ended_at,
    }
    print("  " + ", ".join(f"{seconds:.0f} s {stage}" for stage, seconds in stages.items()))
    print(f"  {archive.whole} runs were whole just before they could expire, and {archive.unseen} were seen too late")
    return operator.breaches + approver.breaches + signaller.breaches + breaches + list(archive.breaches())


def _print_figures(evidence: Evidence, plan: list[Planned], handed_back: int) -> None:
    tally = ", ".join(f"{count} {kind}" for kind, count in sorted(Counter(planned.kind for planned in plan).items()))
    stops = sum(fault.kind == "stop" for fault in evidence.faults)
    print(f"  {len(evidence.orders)} runs through {len(plan)} faults ({tally})")
    print(f"  {len(evidence.starts)} starts, {len(repeats(evidence))} repeated, {late_starts(evidence)} after a result")
    print(f"  {stops} orderly stops, with {handed_back} of the repeats; {len(evidence.answered)} waits answered")
    logged = Counter(name for log in evidence.logs.values() for entry in log for _, name, _ in entry.events)
    in_code = {"operations": "requested", "suspensions": "suspended", "signals": "signalled", "undos": "undoing"}
    print("  " + ", ".join(f"{logged[event]} {what}" for what, event in in_code.items()))
    orders = evidence.orders.values()
    kinds = {
        "in a session": sum(order.session is not None for order in orders),
        "of a model": sum(order.target == MODEL_AGENT for order in orders),
        "scheduled": sum("schedule" in order.labels for order in orders),
        "delayed": sum(order.delay > 0 for order in orders),
        "with a priority": sum(order.priority != "normal" for order in orders),
    }
    print("  runs: " + ", ".join(f"{count} {kind}" for kind, count in kinds.items()))
    print(f"  {takeovers(evidence)} takeovers of a run; {len(evidence.cases)} tasks replayed")
    print(f"  {len(evidence.dead_letters)} dead letters, {len(evidence.stray_entries)} stray log entries")


def _follow(plan: list[Planned], system: System, operator: Operator) -> list[Fault]:
    """An operation overlaps with no other fault, which would excuse what it breaks."""
    faults = []
    for is_operation, stretch in itertools.groupby(plan, lambda planned: planned.kind in OPERATIONS):
        if is_operation:
            faults += [fault for planned in stretch for fault in operator.perform(planned)]
        else:
            faults += inflict(system, list(stretch))
    return faults


def _await_feeder(feeder: threading.Thread, load: Load) -> Iterator[str]:
    """Waits for as long as batches keep starting: on a slow machine the load outlasts the faults."""
    before = -1
    while feeder.is_alive() and len(load.launched()) > before:
        before = len(load.launched())
        holds_in_time(lambda: not feeder.is_alive(), pause=0.5)
    if unsent := len(load.batches) - len(load.launched()):
        yield f"{unsent} batches were never submitted"


def _end_schedule(system: System, evidence: Evidence, began: float) -> Iterator[str]:
    """Pauses the schedule once it has reached the present. Each of its times since the trial began must have a run."""
    times = range(int(began) // TICK * TICK + TICK, int(time.time()), TICK)
    evidence.orders |= dict(map(tick, times))
    last, _ = tick(times[-1])
    if not holds_in_time(lambda: (last, last) in evidence.logs, pause=0.5):
        yield "the schedule has stopped"
    if not holds_in_time(lambda: system.muster("schedules", "pause", "tick").returncode == 0, pause=1):
        yield "the schedule cannot be paused"


def _settle(system: System, load: Load, nats: Nats, archive: Archive, evidence: Evidence) -> Iterator[str]:
    """Lets every accepted run end by itself. Only then is the rest of the batches that gave up submitted, since to
    submit a lost run again would hide the loss. Runs with a log are left out, because they may have expired."""
    if not _all_end(load, nats):
        waiting = [batch.name for batch in load.launched() if batch.is_open()]
        yield f"the batches {waiting} still wait, and these runs are listed as unfinished: {_unfinished(nats)}"
        return
    archive.catch_up()
    cut_short = [batch for batch in load.launched() if batch.was_cut_short()]
    rest = {run: order for batch in cut_short for run, order in batch.orders.items() if (run, run) not in evidence.logs}
    print(f"  {len(cut_short)} of {len(load.batches)} batches gave up, before {len(rest)} of their runs")
    for run, order in rest.items():
        submit(system, run, order)
    if not _all_end(load, nats):
        yield "the rest of a batch did not end when it was submitted"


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
