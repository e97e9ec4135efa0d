"""For the agents under test: writes down what they do, where the test's `Run.ledger` reads it."""

import asyncio
import os
from pathlib import Path

from muster.integrations import current_task


def note(line: str) -> None:
    with Path(current_task().run_id).open("a") as ledger:
        ledger.write(line + "\n")


async def hold(gate: str) -> None:
    """Stops here until the test calls `run.open(gate)`, or kills this process at the gate."""
    opened = Path(f"{current_task().run_id}.{gate}")
    if not opened.exists():
        note(f"held {gate} {os.getpid()}")
    while not opened.exists():
        await asyncio.sleep(0.02)
