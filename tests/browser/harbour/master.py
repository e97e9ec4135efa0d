"""Makes operations in sequence and side by side, as many as its input says, and then waits for the first of two."""

import asyncio
from dataclasses import dataclass

import muster


@dataclass
class Orders:
    signal: str
    side_by_side: int = 2
    in_sequence: int = 0


@muster.agent
async def master(task: muster.AsyncTask[Orders]) -> str:
    await task.call("log", "clerk", "arrived")
    await asyncio.gather(*(task.sleep(f"rope-{number}", "1d") for number in range(task.input.side_by_side)))
    for number in range(task.input.in_sequence):
        await task.call(f"crate-{number}", "clerk", number)
    winner = await task.first("race", task.wait_for(task.input.signal), task.sleep("too-late", "1d"))
    return winner.name


master.serve()
