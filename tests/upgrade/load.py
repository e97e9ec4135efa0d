"""Steady load: runs of each kind, one after another, from the old and the new command in turn. Each is checked."""

import itertools
import json
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.chaos.wait import until

from .project import Project, Release, expect

WORKER = [sys.executable, str(Path(__file__).with_name("worker.py"))]
MANIFEST = (
    f"""name = "upgrade"
limits.drain = "1s"
agents.rust = {{ binary = "test-agent", concurrency = 32 }}
agents.python = {{ worker = {json.dumps(WORKER)}, concurrency = 32 }}
"""
    + """
[workflows]
both.steps = [{ id = "one", agent = "rust" }, { id = "two", agent = "python" }]
signed.steps = [{ id = "draft", agent = "python", approve = "after" }, { id = "send", agent = "rust" }]
many.steps = [{ id = "all", agent = "signed", for_each = "input" }]
fan.steps = [{ id = "all", agent = "sum", for_each = "input" }]
sum.output = "{{ steps.two.output.n + steps.three.output.request.n }}"
sum.steps = [
    { id = "one", agent = "rust" },
    { id = "two", agent = "rust", input = { n = "{{ steps.one.output.n * 2 }}" } },
    { id = "three", agent = "python", input = { request = true } },
]
"""
)
PAUSE = 0.75
WAITS_FOR_A_PERSON = 3


def expect_output(report: Any, output: object) -> None:
    run = report["run_id"]
    expect(f"how {run} ended", (report["status"], report["errors"]), ("complete", []))
    expect(f"the output of {run}", report["output"], output)


class Approval:
    """A run that is parked: by itself, or with a parked child for each item of a list."""

    def __init__(self, project: Project, cli: Release, run: str, children: int = 0) -> None:
        self.run, self._project = run, project
        self._input: object = [{"of": run, "item": item} for item in range(children)] or {"of": run}
        self._waits: list[object] = [("all/draft", item) for item in range(children)] if children else [("draft", None)]
        project.run(cli, "many" if children else "signed", run, self._input, code=WAITS_FOR_A_PERSON)
        until(f"all of {run} is parked", lambda: len(self._show(cli)["waiting"]) == len(self._waits), pause=0.2)

    def _show(self, cli: Release) -> Any:
        return self._project.muster(cli, "runs", "show", self.run)

    def answer(self, cli: Release) -> None:
        """Finds its waits as a person would, approves them, and checks how it ends."""
        waits = self._show(cli)["waiting"]
        expect(f"where {self.run} waits", sorted((wait["step"], wait["item"]) for wait in waits), self._waits)
        listed = {wait["id"] for wait in self._project.muster(cli, "escalations", "list")["waiting"]}
        expect(f"what the {cli.label} `escalations list` lacks", {wait["id"] for wait in waits} - listed, set())
        for wait in waits:
            self._project.muster(cli, "runs", "approve", wait["id"])
        until(f"{self.run} has ended", lambda: self._show(cli)["finished_at"], pause=0.2)
        expect_output(self._show(cli), self._input)


class Load:
    def __init__(self, project: Project, old: Release, new: Release) -> None:
        self._project = project
        self._other = {old: new, new: old}
        self._stopping = threading.Event()
        kinds = {
            "nested": self._nested,
            "long": self._long,
            "large": self._large,
            "approval": self._approval,
            "turn": self._turn,
        }
        # The runs of each kind that have been checked.
        self.done = Counter(dict.fromkeys(kinds, 0))
        self._pool = ThreadPoolExecutor(len(kinds))
        self._feeds = {name: self._pool.submit(self._feed, name, kind) for name, kind in kinds.items()}

    def _feed(self, name: str, kind: Callable[[Release, str, int], None]) -> None:
        for number, cli in enumerate(itertools.cycle(self._other), 1):
            kind(cli, f"{name}-{number}", number)
            self.done[name] = number
            if self._stopping.wait(PAUSE):
                return

    def _nested(self, cli: Release, run: str, number: int) -> None:
        items = [{"n": number * 10 + item} for item in range(3)]
        expect_output(self._project.run(cli, "fan", run, items), [item["n"] * 3 for item in items])

    def _long(self, cli: Release, run: str, number: int) -> None:
        """Each task is longer than `limits.drain`."""
        orders = {"n": number, "sleep_ms": 1200}
        expect_output(self._project.run(cli, "both", run, orders), orders)

    def _large(self, cli: Release, run: str, number: int) -> None:
        """More than one chunk."""
        payload = {"n": number, "text": random.Random(run).randbytes(300_000).hex()}
        expect_output(self._project.run(cli, "both", run, payload), payload)

    def _approval(self, cli: Release, run: str, number: int) -> None:
        Approval(self._project, cli, run, children=2 if number % 3 == 0 else 0).answer(self._other[cli])

    def _turn(self, cli: Release, run: str, number: int) -> None:
        expect_output(self._project.run(cli, "python", run, {"count": True}, "--session", "chat"), {"turns": number})

    def until(self, what: str, condition: Callable[[], object]) -> None:
        """Waits for a condition, but raises at once what a feed has raised."""

        def holds() -> object:
            for feed in self._feeds.values():
                if feed.done():
                    feed.result()
            return condition()

        until(what, holds)

    def await_progress(self) -> None:
        before = self.done.copy()
        self.until(
            "every kind of run has ended once more", lambda: all(self.done[kind] > before[kind] for kind in before)
        )

    def stop(self) -> None:
        """Starts no more runs."""
        self._stopping.set()
        self._pool.shutdown(wait=False)

    def finish(self) -> None:
        self.stop()
        for feed in self._feeds.values():
            feed.result()
