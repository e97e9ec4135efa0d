"""Pressure in place of faults: a flood of junk, a full inbox and a full store. Memory must stay bounded under each,
and the same processes must work afterwards."""

import contextlib
import json
import random
import subprocess
import time
from collections.abc import Iterator

from .nats import WINDOW, Nats
from .system import System
from .wait import until

INBOX = 500
MANIFEST = f'limits.inbox = {INBOX}\nleader.concurrency = 256\nagents.worker.binary = "test-agent"\n'
# How far one process may grow over all three, in MiB. A flood is several times as large.
MOST_GROWTH = 64
JUNK_BYTES = 16 << 10


def overload(system: System, seed: int, size: int) -> list[str]:
    """`size` is the number of junk messages for each subject."""
    system.start(["leader", "worker"])
    breaches = list(_works(system, "at first"))
    idle = [replica.peak_mib() for replica in system.replicas]
    with contextlib.closing(Nats(system.broker.nodes[0].ports["client"])) as nats:
        pressures = {
            "a flood of junk": _flood(nats, random.Random(seed).randbytes(JUNK_BYTES), size),
            "a full inbox": _fill_inbox(system, nats),
            "a full store": _fill_store(system, nats),
        }
        for name, pressure in pressures.items():
            breaches += [*pressure, *_works(system, f"after {name}")]
            peaks = (
                f"{one.name} {was:.0f} to {one.peak_mib():.0f}" for one, was in zip(system.replicas, idle, strict=True)
            )
            print(f"  peak MiB after {name}: {', '.join(peaks)}", flush=True)
    for replica, was in zip(system.replicas, idle, strict=True):
        if replica.peak_mib() > was + MOST_GROWTH:
            breaches.append(f"the {replica.name} has grown by more than {MOST_GROWTH} MiB")
    return breaches


def _works(system: System, when: str) -> Iterator[str]:
    ran = system.muster("run", "worker", "--input", "7", "--json")
    if ran.returncode or json.loads(ran.stdout)["output"] != 7:
        yield f"a run fails {when}: {ran.stderr}"


def _flood(nats: Nats, junk: bytes, size: int) -> Iterator[str]:
    """Inboxes are pulled from, and the other subjects push at whoever listens."""
    for subject in ["inbox.worker.any", "inbox.leader.runs-0", "presence.worker.junk", "cancel.worker"]:
        for sent in range(0, size, WINDOW):
            nats.publish(f"muster.chaos.{subject}", [junk] * min(WINDOW, size - sent))
    _drain(nats)
    if not nats.info("dead")["state"]["messages"]:
        yield "the junk has left no dead letter"


def _fill_inbox(system: System, nats: Nats) -> Iterator[str]:
    """A submit counts the runs in the lane of submits and those in the leader's queue for its target."""
    with _offered(system, "inbox", 4 * INBOX, {"wait_for": "go"}) as batch:
        until("the inbox is full", lambda: nats.depth("leader.*") >= INBOX, pause=0.5)
        if "`limits.inbox`" not in system.muster("run", "worker", "--detach").stderr:
            yield "a full inbox does not name its limit"
        time.sleep(3)
        batch.kill()
    (system.folder / "go").touch()
    _drain(nats)


def _fill_store(system: System, nats: Nats) -> Iterator[str]:
    config = nats.info("result")["config"]
    used = nats.info("result")["state"]["bytes"]
    nats.api("STREAM.UPDATE.muster_chaos_result", config | {"max_bytes": used + 1})
    with _offered(system, "store", INBOX, 0) as batch:
        until("the agent says so", lambda: "store is full" in system.replicas[1].log.read_text(), pause=0.5)
        time.sleep(10)
        nats.api("STREAM.UPDATE.muster_chaos_result", config)
        until("the batch ends", lambda: batch.poll() is not None)
        if batch.returncode:
            yield "runs have failed of a full store"


def _drain(nats: Nats) -> None:
    until("the inboxes are empty", lambda: not nats.info("inbox")["state"]["messages"], pause=0.5)


@contextlib.contextmanager
def _offered(system: System, name: str, runs: int, each: object) -> Iterator[subprocess.Popen[bytes]]:
    lines = system.folder / f"{name}.jsonl"
    lines.write_text(f"{json.dumps(each)}\n" * runs)
    command = [str(system.programs / "muster"), "batch", "worker", str(lines), "--parallel", str(runs)]
    with (system.folder / "batches.log").open("ab") as log:
        batch = subprocess.Popen(command, cwd=system.folder, env=system.link.env(), stdout=log, stderr=log)
    try:
        yield batch
    finally:
        batch.kill()
        batch.wait()
