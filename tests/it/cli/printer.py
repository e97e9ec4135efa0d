"""A worker whose input names what it does."""

import asyncio
import gc
import logging
import os
import signal
import sys
import time
from typing import Any

import muster

# This is before `serve`, so the handler holds the stream as it was then.
logging.basicConfig(level=logging.INFO, format="logged %(message)s")

arrived: set[str] = set()


class Garbage:
    def __del__(self) -> None:
        print("about another task")


def look_up(order: str) -> str:
    return {"known": "order"}[order]


async def mingle(name: str, crowd: int) -> None:
    """Writes in every way while all the other tasks are under way."""
    print("printed", end=" ")
    arrived.add(name)
    while len(arrived) < crowd:
        await asyncio.sleep(0.01)
    print(name)
    await asyncio.to_thread(print, f"thread {name}", file=sys.stderr)
    logging.info(name)
    garbage: list[object] = [Garbage()]
    garbage.append(garbage)
    del garbage
    gc.collect()
    sys.stdout.write(f"unended {name}")


@muster.agent
async def printer(task: muster.AsyncTask[dict[str, Any]]) -> int:
    case = task.input.get("case")
    if text := task.input.get("print"):
        print(text * task.input.get("times", 1))
    if case == "mingle":
        await mingle(task.input["name"], task.input["crowd"])
    elif case == "raise":
        try:
            look_up("lost")
        except KeyError as error:
            raise ValueError(f"no order in attempt {task.attempt}") from error
    elif case == "leak":
        print(os.environ["SHOP_PIN"], os.environ["SHOP_API_KEY"], os.environ["SHOP_REGION"], os.environ["SHOP_DB"])
        print(os.environ["SHOP_HEADERS"])
        raise muster.Permanent(f"{os.environ['SHOP_PIN']} is refused")
    elif case == "sleep":
        await task.sleep("nap", "1d")
        print("awake")
    elif case == "hang":
        await asyncio.Event().wait()
    elif case == "die":
        os.write(2, b"out of luck\n")
        os.kill(os.getpid(), signal.SIGKILL)
    return 1


while os.path.exists("load-slowly"):
    time.sleep(0.01)
printer.serve()
