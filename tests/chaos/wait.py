"""Waiting for a condition."""

import time
from collections.abc import Callable

# Far off: it ends a hung trial, and measures nothing.
PATIENCE = 180.0


def holds_in_time(condition: Callable[[], object], pause: float = 0.05, patience: float | None = None) -> bool:
    deadline = time.monotonic() + (patience or PATIENCE)
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def until(what: str, condition: Callable[[], object], pause: float = 0.05) -> None:
    if not holds_in_time(condition, pause):
        raise TimeoutError(f"gave up waiting until {what}")
