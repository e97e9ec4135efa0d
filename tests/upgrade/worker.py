"""A worker for any release of the SDK. Like `test-agent`, it returns its input and keeps a record in `ran.log`."""

import json
import os
import time
from pathlib import Path
from typing import Any

import muster


@muster.agent
def work(task: muster.Task[dict[str, Any]]) -> dict[str, Any]:
    orders = task.input
    # The replica is the host, which is this process's parent.
    line = {"event": "start", "run": task.run_id, "pid": os.getppid(), "sdk": muster.__file__}
    with open("ran.log", "a") as log:
        log.write(json.dumps(line) + "\n")
    task.progress(0.5, "working")
    time.sleep(orders.get("sleep_ms", 0) / 1000)
    while "wait_for" in orders and not Path(orders["wait_for"]).exists() and not task.is_cancelled:
        time.sleep(0.05)
    if "count" in orders:
        task.session_state["turns"] = task.session_state.get("turns", 0) + 1
        return {"turns": task.session_state["turns"]}
    if "request" in orders:
        return {"request": task.once("request", lambda: task.request)}
    return orders


if __name__ == "__main__":
    work.serve()
