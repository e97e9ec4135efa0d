"""One rolling deploy under load, from two replicas of everything at the old release to two at the new one."""

import base64
import contextlib
import dataclasses
import itertools
import json
from pathlib import Path

from tests.chaos.nats import NO_MESSAGE, Nats
from tests.chaos.wait import until

from .load import Approval, Load, expect_output
from .project import CheckFailed, Project, Release, Replica, expect

COMMANDS = {"leader": ["muster-leader"], "rust": ["examples/test-agent"], "python": ["muster-agent", "python"]}
MOST_TRIES = 40


class Rollout:
    def __init__(self, project: Project, old: Release, new: Release) -> None:
        self._project, self._old, self._new = project, old, new
        self._numbers = itertools.count()
        project.open(old)
        self._old_replicas = {name: [self._start(old, name) for _ in range(2)] for name in COMMANDS}
        self._load = Load(project, old, new)

    def run(self, order: list[str]) -> int:
        """Replaces the replicas of each name in turn, and returns how many runs it has checked."""
        project, load = self._project, self._load
        try:
            load.await_progress()
            asked_of_old = [self._ask(self._old, children) for children in (0, 2)]
            expect("whether an old leader has driven a run", self._was_driven_by_old(asked_of_old[0].run), True)
            for name in order:
                if name == "leader":
                    self._replace_leaders()
                else:
                    self._replace_agent(name)
            for approval, cli in zip(asked_of_old, (self._old, self._new), strict=True):
                approval.answer(cli)
            load.finish()
        finally:
            load.stop()

        total = load.done.total() + next(self._numbers)
        for cli in (self._old, self._new):
            left = project.muster(cli, "escalations", "list")
            expect(f"the {cli.label} `escalations list`", (left["waiting"], left["dead_letters"]), ([], []))
            self._await_all_listed_complete(cli, total)
        return total

    def _await_all_listed_complete(self, cli: Release, total: int) -> None:
        def statuses() -> list[str]:
            return [run["status"] for run in self._project.muster(cli, "runs", "list", "--limit", "10000")["runs"]]

        until(f"the {cli.label} `runs list` has {total} complete runs", lambda: statuses() == ["complete"] * total, 0.5)

    def _start(self, release: Release, name: str) -> Replica:
        return self._project.start(release, name, *COMMANDS[name])

    def _replace_leaders(self) -> None:
        first, second = self._old_replicas["leader"]
        new = self._replace(first, self._new)

        # A deploy that is taken back halfway: what the new leader asked is answered with only the old one alive.
        asked = self._ask_until_new_leader_asks()
        new.stop()
        for approval, cli in zip(asked, itertools.cycle((self._old, self._new))):
            approval.answer(cli)
        self._start(self._new, "leader")

        self._replace(second, self._new)

    def _replace_agent(self, name: str) -> None:
        first, second = self._old_replicas[name]
        # A project has its own copy of the SDK, which an upgrade of the programs does not change.
        with_old_sdk = dataclasses.replace(self._new, sdk=self._old.sdk)
        for old, release in ((first, with_old_sdk), (second, self._new)):
            self._await_task(self._replace(old, release), release)

    def _await_task(self, replica: Replica, release: Release) -> None:
        """Waits until the load has reached a replica."""

        def starts() -> list[dict[str, str]]:
            return [line for line in self._project.ran() if line["pid"] == replica.process.pid]

        self._load.until(f"{replica.log.stem} has had a task", starts)
        if replica.name == "python":
            expect(f"the SDK of {replica.log.stem}", Path(starts()[0]["sdk"]).parents[1], release.sdk)

    def _replace(self, old: Replica, release: Release) -> Replica:
        """SIGTERM comes while tasks are in hand that cannot end until the new replica is ready."""
        project = self._project
        orders = {"wait_for": f"{old.log.stem}.replaced"}
        held = self._hold_tasks(old, orders)
        old.stop()
        new = self._start(release, old.name)
        (project.folder / orders["wait_for"]).touch()
        for run, cli in zip(held, itertools.cycle((self._new, self._old))):
            expect_output(project.muster(cli, "runs", "watch", run), orders)
        self._load.await_progress()
        return new

    def _hold_tasks(self, replica: Replica, orders: dict[str, str]) -> list[str]:
        """Starts runs that do not end, until this replica has the task of one, or is its leader."""
        is_leader, held = replica.name == "leader", []
        for _ in range(MOST_TRIES):
            held.append(run := f"held-{next(self._numbers)}")
            self._project.run(self._old, "both" if is_leader else replica.name, run, orders, "--detach")
            pid = self._await_start(run)
            if self._has_claimed(replica, run) if is_leader else pid == replica.process.pid:
                return held
        raise CheckFailed(f"{replica.log.stem} took none of {MOST_TRIES} runs")

    def _await_start(self, run: str) -> int:
        def pids() -> list[int]:
            return [line["pid"] for line in self._project.ran() if line["run"] == run]

        self._load.until(f"{run} has started", pids)
        return pids()[0]

    def _ask(self, cli: Release, children: int) -> Approval:
        return Approval(self._project, cli, f"asked-{next(self._numbers)}", children)

    def _ask_until_new_leader_asks(self) -> list[Approval]:
        asked = [self._ask(self._new, children=2)]
        for _ in range(MOST_TRIES):
            asked.append(self._ask(self._new, children=0))
            if not self._was_driven_by_old(asked[-1].run):
                return asked
        raise CheckFailed(f"the new leader took none of {MOST_TRIES} runs")

    def _was_driven_by_old(self, run: str) -> bool:
        return any(self._has_claimed(leader, run) for leader in self._old_replicas["leader"])

    def _has_claimed(self, old_leader: Replica, run: str) -> bool:
        """No command says who drives a run. A leader of the old release writes its id into the run's log."""
        query = {"seq": 1, "next_by_subj": f"muster.upgrade.log.{run}.{run}"}
        with contextlib.closing(Nats(self._project.broker.ports["client"])) as nats:
            while True:
                [answer] = nats.requests("$JS.API.STREAM.MSG.GET.muster_upgrade_log", [json.dumps(query).encode()])
                if "message" not in answer:
                    expect("the broker's error", answer["error"]["err_code"], NO_MESSAGE)
                    return False
                if old_leader.id().encode() in base64.b64decode(answer["message"]["data"]):
                    return True
                query["seq"] = answer["message"]["seq"] + 1
