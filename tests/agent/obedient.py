"""A worker that does whatever its input says, and keeps its own record of what it ran in `ran.log`."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import muster

Orders = dict[str, Any]


def record(task: muster.Task[Orders] | muster.AsyncTask[Orders], event: str) -> None:
    line = {"agent": "py", "event": event, "pid": os.getpid(), "run": task.run_id, "attempt": task.attempt}
    with open("ran.log", "a") as log:
        log.write(json.dumps(line) + "\n")


def make_noise() -> None:
    print('{"type": "result", "id": 1, "output": "noise"}')
    os.write(1, b"\xff no line feed")
    subprocess.run(["sh", "-c", "cat; echo from a subprocess"], check=True)
    assert sys.stdin.read() == ""


def look_up(task: muster.Task[Orders] | muster.AsyncTask[Orders]) -> Orders:
    """Reads one record of the request, and may spoil another that every task reads."""
    records = task.request["records"]
    found = {"n": records[task.input["look_up"]]["n"], "first": records[0]["n"], "steps": list(task.steps)}
    if task.input["look_up"] % 5 == 0:
        records[0]["n"] = "spoilt"
    return found


def obey(task: muster.Task[Orders]) -> object:
    orders = task.input
    record(task, "start")
    if "look_up" in orders:
        return look_up(task)
    if "noise" in orders:
        make_noise()
    if "once" in orders:
        first_pid = task.once("pid", os.getpid)
        if first_pid == os.getpid():
            os._exit(3)
        return first_pid
    if "die" in orders:
        print("last words")
        os._exit(3)
    if task.attempt < orders.get("fail_until", 0):
        raise KeyError("not yet")
    if "fail" in orders:
        raise muster.Permanent("asked to fail", code="asked")
    while "wait_for" in orders and not Path(orders["wait_for"]).exists():
        task.progress(0.5, "halfway")
        if task.is_cancelled and "deaf" not in orders:
            record(task, "cancelled")
            return None
        time.sleep(0.02)
    if "count" in orders:
        task.session_state["count"] = task.session_state.get("count", 0) + 1
        return task.session_state["count"]
    if "ask" in orders:
        reply = task.await_reply(task.talk("echo", orders["ask"], kind="question"), 60)
        return reply and reply.content
    return muster.Reply({**orders, "traceparent": task.traceparent}, confidence=0.75)


async def obey_async(task: muster.AsyncTask[Orders]) -> Orders:
    record(task, "start")
    if "look_up" in task.input:
        return look_up(task)
    try:
        while not Path(task.input["wait_for"]).exists():
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        record(task, "cancelled")
        raise
    return task.input


async def shout_back(task: muster.AsyncTask[muster.Message]) -> None:
    if task.input.kind == "question":
        await task.talk(task.input.sender, task.input.content.upper(), reply_to=task.input.id)


if __name__ == "__main__":
    print("loading", flush=True)
    while "slow" in sys.argv and not Path("loaded").exists():
        time.sleep(0.02)
    agent = muster.agent(obey_async if "async" in sys.argv else obey)
    agent.on_message(shout_back)
    agent.serve()
