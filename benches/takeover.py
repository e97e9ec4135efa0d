"""The time from `kill -9` of an agent or a leader until its work goes on, with default settings."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from bench import Bench
from rig import Failed, Process, Rig, until

KILLS = 30
SYSTEMS_AT_ONCE = 10
# How long a task of the agent `long` takes.
TASK_SECONDS = 3
# The next step cannot start before this task has ended. So a leader is killed only this long before that end.
LEADER_MARGIN = 0.03


def start_times(process: Process) -> list[float]:
    return [float(line) for line in process.log.read_text().splitlines() if line.replace(".", "").isdigit()]


class Trial:
    """One system with one run. All processes that a `Trial` needs at first are running once it is made."""

    def __init__(self, rig: Rig, number: int) -> None:
        self.rig, self.env = rig, {"SYSTEM": f"trial-{number}"}
        self.leader = rig.leader(**self.env)
        self.agent = rig.agent("long", **self.env)
        self.next = rig.agent("next", **self.env)

    def seconds(self, victim: str) -> float | None:
        """Until the same task starts again if an agent was killed, or the next step if a leader.

        It is None if the machine was too busy to kill in time.
        """
        # The two pauses put the kill at a random point of each process's periodic work.
        time.sleep(random.uniform(0, 1))
        self.rig.load("submit", "relay", 1, **self.env)
        until("the task starts", lambda: start_times(self.agent))
        task_ends = start_times(self.agent)[0] + TASK_SECONDS
        time.sleep(random.uniform(0, 0.5))
        if victim == "agent":
            killed, witness = self.agent, self.rig.agent("long", **self.env)
            margin = random.uniform(0.1, 1.1)
        else:
            self.rig.leader(**self.env)
            killed, witness, margin = self.leader, self.next, LEADER_MARGIN
        time.sleep(max(0, task_ends - margin - time.time()))
        killed_at = time.time()
        killed.child.kill()
        if time.time() >= task_ends:
            return None
        until("the work is taken up", lambda: start_times(witness), pause=0.2, timeout=30)
        return start_times(witness)[0] - killed_at


def one_batch(bench: Bench, victim: str, count: int) -> list[float]:
    """The systems are all started first, so that this work does not slow a takeover."""
    with bench.rig() as rig, ThreadPoolExecutor(count) as pool:
        trials = [Trial(rig, number) for number in range(count)]
        times = [each for each in pool.map(lambda trial: trial.seconds(victim), trials) if each is not None]
        # A replica that is asked to stop would first finish its task.
        for process in rig.processes:
            process.child.kill()
    if not times:
        raise Failed("no process was killed before its task had ended; the machine is too busy")
    return times


def takeover(bench: Bench) -> None:
    kills = bench.sized(KILLS)
    for victim in ("agent", "leader"):
        with bench.attempt(f"{victim} takeover"):
            times: list[float] = []
            while len(times) < kills:
                times += one_batch(bench, victim, min(kills - len(times), SYSTEMS_AT_ONCE))
            times.sort()
            indexes = {"min": 0, "p50": kills // 2, "p90": kills * 9 // 10, "max": -1}
            bench.record({f"{victim} takeover {name} s": times[index] for name, index in indexes.items()})
