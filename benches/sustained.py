"""Five minutes at full load with a retention of 30 s, beside a run that stays parked."""

import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from bench import Bench
from rig import IN_FLIGHT, Failed, Rig, until

SECONDS, RETENTION_SECONDS = 300, 30
# The rate with no retention is measured for this long before, and again after.
BASELINE_SECONDS = 20
SAMPLE_SECONDS = 10
PARKED_INPUT = {"text": "parked"}


@dataclass
class Sample:
    """The state at the end of one batch of runs."""

    at: float
    runs: int
    seconds: float
    disk_mib: float
    broker_mib: float


def rate(samples: list[Sample]) -> float:
    return sum(sample.runs for sample in samples) / sum(sample.seconds for sample in samples)


def under_load(bench: Bench, rig: Rig, seconds: int) -> Iterator[Sample]:
    per_second = rig.load("runs", "pass", bench.sized(2000), IN_FLIGHT)["per_second"]
    began = time.monotonic()
    while time.monotonic() - began < seconds * bench.size:
        runs = max(round(per_second * SAMPLE_SECONDS * bench.size), 1)
        per_second = rig.load("runs", "pass", runs, IN_FLIGHT)["per_second"]
        yield Sample(time.monotonic() - began, runs, runs / per_second, rig.disk_mib(), rig.broker.resident_mib())


def without_retention(bench: Bench) -> list[Sample]:
    with bench.rig() as rig:
        rig.leader()
        rig.agent("pass")
        return list(under_load(bench, rig, BASELINE_SECONDS))


def with_retention(bench: Bench) -> list[Sample]:
    with bench.rig() as rig:
        rig.env["RETENTION"] = f"{bench.sized(RETENTION_SECONDS)}s"
        rig.leader()
        rig.agent("pass")
        park(rig)
        print(f"{'seconds':>8}{'runs/s':>10}{'disk MiB':>10}{'broker MiB':>12}{'messages':>12}")
        samples = []
        for sample in under_load(bench, rig, SECONDS):
            samples.append(sample)
            row = f"{sample.at:8.0f}{rate([sample]):10.0f}{sample.disk_mib:10.0f}{sample.broker_mib:12.0f}"
            print(f"{row}{sum(rig.stored_messages().values()):12}", flush=True)
        with bench.attempt("the parked run"):
            finish_parked(rig)
        return samples


def park(rig: Rig) -> None:
    rig.muster("run", "parked", "--input", json.dumps(PARKED_INPUT), "--id", "parked", "--detach")
    until("the run parks", lambda: json.loads(rig.muster("runs", "show", "parked", "--json"))["status"] == "waiting")


def finish_parked(rig: Rig) -> None:
    """Shows that retention has left the whole run, though it is older than all that were removed."""
    rig.muster("runs", "approve", "parked")
    report = json.loads(rig.muster("runs", "watch", "parked", "--json"))
    if (report["status"], report["output"]) != ("complete", PARKED_INPUT):
        raise Failed(f"it went wrong: {report}")


def sustained(bench: Bench) -> None:
    baseline = without_retention(bench)
    samples = with_retention(bench)
    baseline += without_retention(bench)
    third = samples[-1].at / 3
    middle = [sample for sample in samples if third < sample.at <= 2 * third]
    last = [sample for sample in samples if 2 * third < sample.at]
    if not middle:
        raise Failed("there are too few samples to compare; raise the size")
    figures = {"runs/s with no retention": rate(baseline), "runs/s with retention": rate(middle + last)}
    for name, part in (("middle third", middle), ("last third", last)):
        figures[f"disk MiB, {name}"] = statistics.mean(sample.disk_mib for sample in part)
        figures[f"broker MiB, {name}"] = statistics.mean(sample.broker_mib for sample in part)
    bench.record(figures)
