"""Steady load: one batch of runs after another, and now and then a replay."""

import contextlib
import itertools
import json
import random
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from .api import request
from .system import System
from .wait import until
from .workload import TARGETS, Order, batch_of

# With this many batches unfinished the load waits, so that a slow machine is not buried.
MOST_OPEN = 24
STARTED = "If this is interrupted"
BATCHES_PER_REPLAY = 6


def submit(system: System, run: str, order: Order) -> None:
    """Submits one run through the HTTP API, and tries until that is confirmed."""
    body = {"target": order.target, "input": order.input, "priority": order.priority, "labels": order.labels}
    body |= {"session_id": order.session} if order.session else {}
    body |= {"after": f"{order.delay}s"} if order.delay else {}

    def is_accepted() -> bool:
        assert system.server
        return request(system.server.port(), "POST", "/api/v1/runs", json.dumps(body), run).status == 202

    until(f"{run} is accepted", is_accepted, pause=0.2)


class Batch:
    """A part of the load. This kind submits its runs through the HTTP API, since `muster batch` has no sessions."""

    def __init__(self, system: System, name: str, orders: list[Order]) -> None:
        self.orders = {f"{name}-{line}": one for line, one in enumerate(orders, 1)}
        self.process: subprocess.Popen[bytes] | None = None
        self.launched_at = 0.0
        self._system, self.name = system, name
        self._output, self._log = system.folder / f"{name}.out", system.folder / f"{name}.log"

    def feed(self, turns: Iterator[float]) -> None:
        """Gives each run at its turn, a time of the monotonic clock."""
        self.launched_at = time.time()
        for (run, order), turn in zip(self.orders.items(), turns, strict=False):
            time.sleep(max(turn - time.monotonic(), 0))
            submit(self._system, run, order)

    def is_open(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def rows(self) -> list[Any]:
        """What the client has said of each run."""
        return []

    def was_cut_short(self) -> bool:
        return False

    def _start(self, *args: str) -> subprocess.Popen[bytes]:
        system = self._system
        command = [str(system.programs / "muster"), *args]
        self.launched_at = time.time()
        with self._output.open("ab") as rows, self._log.open("wb") as errors:
            self.process = subprocess.Popen(
                command, 0, cwd=system.folder, env=system.link.env(), stdin=subprocess.PIPE, stdout=rows, stderr=errors
            )
        return self.process


class CommandBatch(Batch):
    """One `muster batch`."""

    def feed(self, turns: Iterator[float]) -> None:
        first, *rest = (json.dumps(one.input).encode() + b"\n" for one in self.orders.values())
        next(turns)
        until(f"{self.name} has reached the broker", lambda: self._launch(first), pause=0.5)
        assert self.process and self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as lines:
            for line, turn in zip(rest, turns, strict=False):
                time.sleep(max(turn - time.monotonic(), 0))
                lines.write(line)

    def _launch(self, first: bytes) -> bool:
        """A command gives up if the broker is not there at first. It has submitted nothing then."""
        order = next(iter(self.orders.values()))
        options = ["--format=jsonl", f"--id={self.name}", "--parallel=100", f"--priority={order.priority}"]
        options += [f"--label={key}={value}" for key, value in order.labels.items()]
        options += [f"--after={order.delay}s"] if order.delay else []
        process = self._start("batch", order.target, "-", *options)
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(first)
        until(f"{self.name} has started or given up", lambda: not self.is_open() or STARTED in self._log.read_text())
        return STARTED in self._log.read_text()

    def rows(self) -> list[Any]:
        return [json.loads(line) for line in self._output.read_text().splitlines()] if self.process else []

    def was_cut_short(self) -> bool:
        return not self.is_open() and len({row["line"] for row in self.rows()}) < len(self.orders)


class Replay(Batch):
    """One `muster replay` of an agent's latest tasks."""

    def __init__(self, system: System, name: str, agent: str) -> None:
        super().__init__(system, name, [])
        self._agent = agent

    def feed(self, turns: Iterator[float]) -> None:
        process = self._start("replay", self._agent, "--since=20s", "--limit=8", "--yes", "--json")
        assert process.stdin
        process.stdin.close()

    def cases(self) -> list[Any]:
        """There are none if the command has found no input, or no broker."""
        printed = self._output.read_text() if self.process else ""
        return list(json.loads(printed).get("cases", [])) if printed else []


class Load:
    def __init__(self, system: System, dice: random.Random, runs: int, seconds: float) -> None:
        self._pause = seconds / runs
        size = min(max(round(3 / self._pause), 1), 100)
        self.batches: list[Batch] = []
        replayed = itertools.cycle(["back", "front"])
        for number, first in enumerate(range(0, runs, size)):
            name = f"b{number}"
            orders = batch_of(name, TARGETS[number % len(TARGETS)], min(size, runs - first), dice)
            self.batches.append((Batch if orders[0].session else CommandBatch)(system, name, orders))
            if number % BATCHES_PER_REPLAY == BATCHES_PER_REPLAY - 1:
                self.batches.append(Replay(system, f"replay{number}", next(replayed)))
        self._system = system
        self._stopped = False

    def feed(self) -> None:
        turns = itertools.count(time.monotonic(), self._pause)
        for batch in list(self.batches):
            while self.open() >= MOST_OPEN and not self._stopped:
                time.sleep(0.1)
            if self._stopped:
                return
            batch.feed(turns)

    def add(self, orders: list[Order]) -> Batch:
        """Submits more runs of one target at once, beside the steady ones."""
        batch = CommandBatch(self._system, f"b{len(self.batches)}", orders)
        self.batches.append(batch)
        batch.feed(itertools.repeat(0))
        return batch

    def open(self) -> int:
        return sum(batch.is_open() for batch in self.batches)

    def launched(self) -> list[Batch]:
        return [batch for batch in list(self.batches) if batch.launched_at]

    def stop(self) -> None:
        self._stopped = True
        for batch in self.batches:
            if batch.process:
                batch.process.kill()
                batch.process.wait()
