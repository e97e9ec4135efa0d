"""A backlog of large inputs, with every process of Muster under a cap on its memory. None may die."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .api import request
from .evidence import content, listings
from .nats import Nats
from .system import Server, System
from .wait import PATIENCE

MANIFEST = 'agents.worker.binary = "test-agent"\n'
CAP = 512 << 20
INPUT_BYTES = 1 << 20
SUBMITS_AT_ONCE = 8
BATCH = "large"


class Breach(Exception):
    """One after which the part cannot go on."""


class Watch:
    """Samples the memory of processes while it waits, since that of a dead one cannot be read."""

    def __init__(self, system: System) -> None:
        # In MiB, by process: the most that was resident, and the most that was seen to count against the cap.
        self.peaks: dict[str, tuple[float, float]] = {}
        self._system = system

    def sample(self, name: str, process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            resident, data = (int(status.split(key)[1].split()[0]) / 1024 for key in ("VmHWM:", "VmData:"))
            self.peaks[name] = (resident, max(data, self.peaks.get(name, (0, 0))[1]))

    def until(self, what: str, progress: Callable[[], int], goal: int, pause: float = 0.1) -> None:
        """Waits for as long as there is progress, and no death."""
        done, deadline = 0, time.monotonic() + PATIENCE
        while True:
            now = progress()
            for replica in self._system.processes():
                self.sample(replica.log.stem, replica.process)
                if (status := replica.process.poll()) is not None:
                    raise Breach(_death(replica.log, status) + f", when {now} of {goal} {what}")
            if now >= goal:
                return
            if now > done:
                done, deadline = now, time.monotonic() + PATIENCE
            if time.monotonic() > deadline:
                raise Breach(f"only {now} of {goal} {what}")
            time.sleep(pause)


def memory(system: System, count: int) -> list[str]:
    """Queues `count` runs through the server while no leader runs, and lets them end. Then one batch reads all their
    outputs, and makes a quarter as many runs of its own."""
    system.launcher = ["prlimit", f"--data={CAP}", "--core=0"]
    system.start(["leader", "leader", "worker", "worker"])
    server, watch, began = system.serve(), Watch(system), time.monotonic()
    lines, breaches = count + max(count // 4, 1), list[str]()
    try:
        with contextlib.closing(Nats(system.broker.nodes[0].ports["client"])) as nats:
            with _without_leaders(system):
                _submit(server, watch, count)
                if (queued := nats.depth("leader.runs-0")) != count:
                    raise Breach(f"{queued} runs are queued, not {count}")
            watch.until("runs had ended", lambda: _ended(nats), count, pause=0.5)
            print(f"  {count} queued inputs of 1 MiB have ended after {time.monotonic() - began:.0f} s", flush=True)
            breaches += _wrong_rows(_run_batch(system, watch, lines), lines)
            print(f"  a batch of {lines} has ended after {time.monotonic() - began:.0f} s")
            breaches += [f"a dead letter: {content(letter)['record']['detail']}" for letter in nats.read("dead")]
    except Breach as breach:
        breaches.append(str(breach))
    for name, (resident, data) in sorted(watch.peaks.items()):
        print(f"  peak MiB of {name}: {resident:.0f} resident, {data:.0f} of the cap of {CAP >> 20}")
    return breaches


def records(line: int) -> str:
    """At least 1 MiB of JSON, which differs from line to line."""
    parts, size = list[str](), 0
    while size < INPUT_BYTES:
        parts.append(f'{{"id":{line + len(parts)},"name":"a","ok":true}}')
        size += len(parts[-1]) + 1
    return f"[{','.join(parts)}]"


@contextlib.contextmanager
def _without_leaders(system: System) -> Iterator[None]:
    """They have run once, which made the streams."""
    leaders = system.named("leader")
    for leader in leaders:
        leader.stop()
        system.replicas.remove(leader)
    try:
        yield
        for leader in leaders:
            leader.start()
    finally:
        system.replicas += leaders


def _submit(server: Server, watch: Watch, count: int) -> None:
    def submit(line: int) -> None:
        body, deadline = f'{{"target":"worker","input":{records(line)}}}', time.monotonic() + PATIENCE
        while (response := request(server.port(), "POST", "/api/v1/runs", body, f"{BATCH}-{line}")).status != 202:
            if response.status not in (429, 503) or time.monotonic() > deadline:
                raise Breach(f"the submit of input {line} gives {response.status}: {response.text[:300]}")
            time.sleep(0.5)

    pool = ThreadPoolExecutor(SUBMITS_AT_ONCE)
    try:
        submits = [pool.submit(submit, line) for line in range(1, count + 1)]
        watch.until("inputs were submitted", lambda: sum(one.done() for one in submits), count)
        for one in submits:
            one.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _ended(nats: Nats) -> int:
    return sum(listing["status"] not in ("pending", "running") for listing in listings(nats))


def _run_batch(system: System, watch: Watch, lines: int) -> Path:
    """A line whose run exists joins it. Returns the file of the rows."""
    inputs, rows, log = (system.folder / f"batch.{suffix}" for suffix in ("jsonl", "rows", "log"))
    with inputs.open("w") as file:
        file.writelines(f"{records(line)}\n" for line in range(1, lines + 1))
    command = [*system.launcher, str(system.programs / "muster"), "batch", "worker", str(inputs), "--id", BATCH]
    with rows.open("wb") as out, log.open("wb") as errors:
        batch = subprocess.Popen(command, cwd=system.folder, env=system.link.env(), stdout=out, stderr=errors)
    printed = 0

    def progress() -> int:
        """Its exit counts as one more row."""
        nonlocal printed
        watch.sample("batch", batch)
        status = batch.poll()
        printed += unread.read().count(b"\n")
        if status is not None and status < 0:
            raise Breach(_death(log, status) + f", when {printed} of {lines} rows were printed")
        return min(printed, lines) if status is None else lines + 1

    try:
        with rows.open("rb") as unread:
            watch.until("rows were printed, the batch's exit included", progress, lines + 1)
    finally:
        batch.kill()
        batch.wait()
    return rows


def _wrong_rows(rows: Path, lines: int) -> Iterator[str]:
    line = 0
    with rows.open() as file:
        for line, row in enumerate(map(json.loads, file), 1):
            if row["status"] != "complete":
                yield f"{BATCH}-{line} is {row['status']}: {row['error']}"
            elif row["output"] != json.loads(records(line)):
                yield f"{BATCH}-{line} has the wrong output"
    if line != lines:
        yield f"the batch has printed {line} rows, not {lines}"


def _death(log: Path, status: int) -> str:
    return f"{log.stem} has died with status {status} and the last lines {log.read_text().splitlines()[-2:]}"
