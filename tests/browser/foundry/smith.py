"""Does what its input says."""

import os
import time
from pathlib import Path
from typing import Any

import muster


def is_first_time(name: str) -> bool:
    """The file outlives this process, and the run too."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@muster.agent
def smith(task: muster.Task[dict[str, Any]]) -> muster.Reply[Any]:
    orders = task.input
    if "crash_once" in orders and is_first_time(orders["crash_once"]):
        os._exit(1)
    if "stumble" in orders and task.attempt == 1:
        raise ValueError(orders["stumble"])
    if "fail" in orders and not Path(orders.get("unless", "never")).exists():
        print("about to fail:", orders["fail"])
        raise muster.Permanent(orders["fail"])
    if "doubt_once" in orders and is_first_time(orders["doubt_once"]):
        return muster.Reply(orders, confidence=0.25)
    for name in orders.get("calls", []):
        task.call(name, "clerk", name)
    while "until" in orders and not Path(orders["until"]).exists():
        task.progress(note="hammering")
        time.sleep(0.05)
    return muster.Reply(orders, confidence=orders["sure"]) if "sure" in orders else muster.Reply(orders)


smith.serve()
