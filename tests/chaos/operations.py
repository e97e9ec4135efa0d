"""What an operator does to a live system. None of it may cost a run."""

import contextlib
import random
import time
from pathlib import Path

from .evidence import Fault
from .faults import Planned
from .load import Load
from .nats import Nats
from .system import Replica, System
from .wait import PATIENCE, holds_in_time, until
from .workload import SLOW, Order

# About how many seconds each takes. The load is spread over that time.
OPERATIONS = {"deploy": 16.0, "limits": 12.0, "rotation": 36.0, "deleted consumer": 5.0}
ROUND = [
    ("deploy", "all"),
    ("limits", "leader"),
    ("rotation", "all"),
    ("deleted consumer", "agent"),
    ("deleted consumer", "leader"),
]
FAULTS_PER_ROUND = 80

# The seconds of MUSTER_DRAIN.
DRAIN = 0.5
LONG_TASKS = 8
# More than any lowered `limits.inbox`.
BACKLOG = 16
LOWER = {"limits.inbox": ["3", "10"], "leader.concurrency": ["2", "8"], "limits.memory": ['"64MiB"', '"128MiB"']}
HIGHER = {"limits.inbox": ["200000"], "leader.concurrency": ["2048", "4096"], "limits.memory": ['"512MiB"', '"1GiB"']}
CONSUMERS = {"agent": ["front~any", "back~any"], "leader": ["leader~runs-0", "leader~runs-1", "leader~control"]}
# The seconds after which a deleted consumer counts as not coming back.
CONSUMER_PATIENCE = 60.0


def with_operations(dice: random.Random, faults: list[Planned]) -> list[Planned]:
    """Puts every operation among the faults, once in a short schedule and more often in a long one."""
    plan = list(faults)
    for kind, whom in ROUND * max(len(faults) // FAULTS_PER_ROUND, 1):
        planned = Planned(kind, whom, dice.randrange(1 << 16), dice.uniform(3, 6), OPERATIONS[kind])
        plan.insert(dice.randint(0, len(plan)), planned)
    return plan


class Operator:
    def __init__(self, system: System, load: Load) -> None:
        self.breaches: list[str] = []
        self._system, self._load = system, load
        self._stops: list[Fault] = []

    def perform(self, planned: Planned) -> list[Fault]:
        """Returns the operation as a whole, and a "stop" for each process that it has replaced."""
        for replica in self._system.processes():
            replica.await_ready()
        dice, began, victim = random.Random(planned.pick), time.time(), planned.whom
        self._stops = []
        if planned.kind == "deploy":
            self._deploy()
        elif planned.kind == "limits":
            self._change_limits(dice, planned.lasts)
        elif planned.kind == "rotation":
            self._rotate_keys()
        else:
            victim = dice.choice(CONSUMERS[planned.whom])
            self._delete_consumer(victim)
        return [Fault(planned.kind, victim, None, began, time.time()), *self._stops]

    def _deploy(self) -> None:
        """The slow agent is deployed three times over, so its tasks come back more often than `limits.deliveries`."""
        system = self._system
        record = system.folder / "ran.log"
        offset = record.stat().st_size if record.exists() else 0
        batch = self._load.add([Order(SLOW, {"n": n}, {"n": n}, 1) for n in range(LONG_TASKS)])
        until("the long tasks have started", lambda: _slow_starts(record, offset) >= LONG_TASKS)
        others = [replica for replica in system.processes() if replica.name != SLOW]
        self._roll(system.named(SLOW) * 3 + others)
        until("the long tasks have ended", lambda: not batch.is_open())

    def _change_limits(self, dice: random.Random, seconds: float) -> None:
        """Lowers the limits under a backlog that is over them, and later raises them above the defaults."""
        leaders = self._system.named("leader")
        for leader in leaders:
            self._stop(leader)
        with self._connect() as nats:
            self._load.add([Order("front", {"n": n}, {"n": n}, 1) for n in range(BACKLOG)])
            until("the backlog is queued", lambda: nats.depth("leader.runs-0") >= BACKLOG)
        self._configure(dice, LOWER)
        for leader in leaders:
            leader.start()
        for leader in leaders:
            leader.await_ready()
        time.sleep(seconds)
        self._configure(dice, HIGHER)
        self._roll(leaders)

    def _configure(self, dice: random.Random, choices: dict[str, list[str]]) -> None:
        self._system.configure("\n".join(f"{key} = {dice.choice(values)}" for key, values in choices.items()))

    def _rotate_keys(self) -> None:
        """Every process is replaced after each phase. A batch is one too, so the next phase waits for its end."""
        changed_at = 0.0
        for phase in (["rotate"], ["rotate", "--switch"], ["retire"]):
            self._await_batches(launched_before=changed_at)
            self._system.muster("keys", *phase).check_returncode()
            changed_at = time.time()
            self._roll(self._system.processes())

    def _await_batches(self, launched_before: float) -> None:
        older = [batch for batch in self._load.batches if 0 < batch.launched_at < launched_before]
        # The batches queue behind all the runs that have come since, which takes minutes on a busy machine.
        if not holds_in_time(lambda: not any(batch.is_open() for batch in older), patience=4 * PATIENCE):
            self.breaches.append("a batch from before a phase of the key rotation did not end")

    def _delete_consumer(self, name: str) -> None:
        """It must come back with no restart. A leader that starts makes every consumer, which would hide the fault."""
        with self._connect() as nats:

            def exists() -> bool:
                return name in nats.api("CONSUMER.NAMES.muster_chaos_inbox")["consumers"]

            [answer] = nats.requests(f"$JS.API.CONSUMER.DELETE.muster_chaos_inbox.{name}", [b""])
            if "error" in answer:
                self.breaches.append(f"the consumer {name} could not be deleted: {answer['error']}")
            if not holds_in_time(exists, pause=0.25, patience=CONSUMER_PATIENCE):
                self.breaches.append(f"the deleted consumer {name} did not come back until a leader was restarted")
                self._roll(self._system.named("leader")[:1])
        # The lane's messages are delivered again meanwhile, with no other fault to excuse a repeat.
        time.sleep(2)

    def _roll(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            self._stop(replica)
            replica.start()
            replica.await_ready()

    def _stop(self, replica: Replica) -> None:
        began = time.time()
        if status := replica.stop():
            self.breaches.append(f"{replica.log.stem} has exited with {status} at a SIGTERM")
        self._stops.append(Fault("stop", replica.log.stem, replica.process.pid, began, time.time(), DRAIN))

    def _connect(self) -> contextlib.closing[Nats]:
        return contextlib.closing(self._system.broker.connect())


def _slow_starts(record: Path, offset: int) -> int:
    if not record.exists():
        return 0
    with record.open("rb") as lines:
        lines.seek(offset)
        return sum(f'"{SLOW}"'.encode() in line and b'"start"' in line for line in lines)
