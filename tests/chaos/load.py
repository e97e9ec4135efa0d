"""Steady load, as one `muster batch` after another."""

import contextlib
import itertools
import json
import random
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from .system import System
from .wait import until
from .workload import TARGETS, Order, order

# With this many batches unfinished the load waits, so that a slow machine is not buried.
MOST_OPEN = 24
STARTED = "If this is interrupted"


class Batch:
    def __init__(self, system: System, name: str, orders: list[Order]) -> None:
        self.orders = {f"{name}-{line}": one for line, one in enumerate(orders, 1)}
        self.process: subprocess.Popen[bytes] | None = None
        self.launched_at = 0.0
        self._system, self._name, self._target = system, name, orders[0].target
        self._rows = system.folder / f"{name}.rows"

    def feed(self, turns: Iterator[float]) -> None:
        """Gives each line at its turn, a time of the monotonic clock."""
        first, *rest = (json.dumps(one.input).encode() + b"\n" for one in self.orders.values())
        next(turns)
        until(f"{self._name} has reached the broker", lambda: self._launch(first), pause=0.5)
        assert self.process and self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as lines:
            for line, turn in zip(rest, turns, strict=False):
                time.sleep(max(turn - time.monotonic(), 0))
                lines.write(line)

    def _launch(self, first: bytes) -> bool:
        """A command gives up if the broker is not there at first. It has submitted nothing then."""
        system, log = self._system, self._rows.with_suffix(".log")
        command = [str(system.programs / "muster"), "batch", self._target, "-", "--id", self._name, "--parallel", "100"]
        self.launched_at = time.time()
        with self._rows.open("ab") as rows, log.open("wb") as errors:
            self.process = subprocess.Popen(
                command, 0, cwd=system.folder, env=system.link.env(), stdin=subprocess.PIPE, stdout=rows, stderr=errors
            )
        assert self.process.stdin
        self.process.stdin.write(first)
        until(f"{self._name} has started or given up", lambda: not self.is_open() or STARTED in log.read_text())
        return STARTED in log.read_text()

    def is_open(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def rows(self) -> list[Any]:
        """What the client has said of each run, on any try."""
        return [json.loads(line) for line in self._rows.read_text().splitlines()] if self.process else []

    def was_cut_short(self) -> bool:
        return not self.is_open() and len({row["line"] for row in self.rows()}) < len(self.orders)


class Load:
    def __init__(
        self, system: System, dice: random.Random, runs: int, seconds: float, targets: list[str] = TARGETS
    ) -> None:
        self._pause = seconds / runs
        size = min(max(round(3 / self._pause), 1), 100)
        self.batches: list[Batch] = []
        for number, first in enumerate(range(0, runs, size)):
            orders = [order(targets[number % len(targets)], dice) for _ in range(min(size, runs - first))]
            self.batches.append(Batch(system, f"b{number}", orders))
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
        batch = Batch(self._system, f"b{len(self.batches)}", orders)
        self.batches.append(batch)
        batch.feed(itertools.repeat(0))
        return batch

    def open(self) -> int:
        return sum(batch.is_open() for batch in self.batches)

    def stop(self) -> None:
        self._stopped = True
        for batch in self.batches:
            if batch.process:
                batch.process.kill()
                batch.process.wait()
