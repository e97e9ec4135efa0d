"""A Python worker that counts the turns of a session, streams text, and keeps a record as `test-agent` does."""

import json
import os
import time
from typing import Any

import muster

# Faults strike the replica's process, which is this one's parent.
REPLICA = os.getppid()


def record(task: muster.Task[Any], event: str) -> None:
    line = {"agent": "counter", "event": event, "pid": REPLICA, "task": task.id, "attempt": task.attempt}
    with open("ran.log", "a") as log:
        log.write(json.dumps(line | {"at": time.time()}) + "\n")


@muster.agent
def count(task: muster.Task[Any]) -> int:
    record(task, "start")
    number: int = task.session_state.get("count", 0) + 1
    task.session_state["count"] = number
    task.emit(f"turn {number}")
    time.sleep(task.input["sleep_ms"] / 1000)
    task.emit(" is counted")
    record(task, "end")
    return number


if __name__ == "__main__":
    count.serve()
