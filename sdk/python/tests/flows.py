"""The agents of `test_workflows.py`. Each case is written once, and runs as an async and as a blocking handler.

Every agent appends what it does to a ledger: the file that the input's `key` names. A gate is a file beside that.
"""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import muster

IS_DEPLOYED = "DEPLOYED" in os.environ
Branch = Coroutine[Any, Any, Any]


def write(key: str, line: str) -> None:
    with open(key, "a") as ledger:
        ledger.write(line + "\n")


def is_open(key: str, gate: str) -> bool:
    return Path(f"{key}.{gate}").exists()


async def tool(task: muster.AsyncTask[Any]) -> Any:
    """The agents `work` and `undo`. With `hold` or `fail`, it does that until the gate of its label is open."""
    is_undo = "output" in task.input
    job = task.input["input"] if is_undo else task.input
    key, label = job["key"], job["label"]
    write(key, f"undo {label}={task.input['output']}" if is_undo else f"work {label}")
    while job.get("hold") and not is_open(key, label):
        await asyncio.sleep(0.01)
    if job.get("fail_undo" if is_undo else "fail") and not is_open(key, label):
        raise muster.Permanent(f"{label} has failed", code="declined")
    return label.upper()


def price(task: muster.Task[Any]) -> Any:
    write(task.input["key"], "work price")
    return {"cents" if IS_DEPLOYED else "amount": 5}


class Flow:
    """An async task, with shorthands."""

    def __init__(self, task: Any) -> None:
        self.task, self.key = task, task.input["key"]
        write(self.key, f"start {task.attempt}")
        self.starts = Path(self.key).read_text().count("start ")

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return getattr(self.task, method)  # type: ignore[no-any-return]

    def job(self, label: str, **options: Any) -> dict[str, Any]:
        return {"key": self.key, "label": label, **options}

    async def work(self, label: str, *, name: str = "", undo: str | None = None, **options: Any) -> Any:
        return await self.call(name or label, "work", self.job(label, **options), undo=undo)

    async def together(self, *branches: Branch) -> list[Any]:
        return await asyncio.gather(*branches)

    def spawn(self, branch: Branch) -> None:
        self.spawned: object = asyncio.create_task(branch)

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def pass_gate(self, gate: str) -> None:
        write(self.key, f"at {gate}")
        while not is_open(self.key, gate):
            await self.pause(0.01)


class BlockingFlow(Flow):
    """The same for a blocking task. Its coroutines block and never yield, and its branches are threads of a pool."""

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        async def block(*args: Any, **keywords: Any) -> Any:
            return getattr(self.task, method)(*args, **keywords)

        return block

    async def together(self, *branches: Branch) -> list[Any]:
        with ThreadPoolExecutor(len(branches)) as pool:
            return list(pool.map(finish, branches))

    def spawn(self, branch: Branch) -> None:
        ThreadPoolExecutor(1).submit(finish, branch)

    async def pause(self, seconds: float) -> None:
        time.sleep(seconds)


def finish(branch: Branch) -> Any:
    try:
        branch.send(None)
    except StopIteration as stop:
        return stop.value


@dataclass
class Choice:
    size: int


@dataclass
class Cents:
    cents: int


async def everything(flow: Flow) -> Any:
    label = await flow.work("a")
    choice = await flow.ask("size", "Which size?", of=Choice, show=[Choice(1)], timeout="1d")
    paid = await flow.wait_for("paid", of=Cents)
    await flow.sleep("nap", timedelta(days=2))
    both = await flow.all(*(flow.task.later.call(each, "work", flow.job(each)) for each in "bc"))
    return [label, choice.size, paid.cents, *both, await flow.ask("late", "Anybody?", timeout=0.05)]


async def shuffled(flow: Flow) -> Any:
    labels = "abc" if flow.starts % 2 else "cba"
    results = dict(zip(labels, await flow.together(*map(flow.work, labels)), strict=True))
    return [results, [await flow.work("again") for _ in range(2)]]


async def redeployed(flow: Flow) -> Any:
    results = [await flow.work("added" if IS_DEPLOYED else "removed"), await flow.work("kept")]
    await flow.sleep("nap", "2d" if IS_DEPLOYED else "1d")
    return results


async def unstable(flow: Flow) -> Any:
    result = await flow.work(f"id-{flow.starts}", name="charge")
    await flow.sleep("nap", 0.05)
    return result


async def catching(flow: Flow) -> Any:
    try:
        charged = await flow.work("charge", fail=True)
    except muster.CallFailed as failure:
        charged = [failure.operation, failure.code]
    late = await flow.wait_for("late", timeout="50ms")
    await flow.wait_for("go")
    return [charged, late]


async def unwinding(flow: Flow) -> Any:
    try:
        return await flow.wait_for("go")
    except Exception:
        return "swallowed"
    finally:
        try:
            await flow.work("cleanup")
        except asyncio.CancelledError:
            write(flow.key, "refused")
            raise


async def recursive(flow: Flow) -> Any:
    depth = flow.task.input.get("depth", 2)
    child = flow.task.input | {"depth": depth - 1}

    async def half(name: str) -> Any:
        return await flow.call(name, flow.task.config["self"], child)

    return sum(await flow.together(half("left"), half("right"))) if depth else 1


async def half_asleep(flow: Flow) -> Any:
    async def busy() -> None:
        await flow.pass_gate("busy")
        write(flow.key, "passed")

    async def asleep() -> None:
        try:
            await flow.sleep("nap", "1d")
        finally:
            write(flow.key, f"suspended {flow.task.is_suspended}")

    await flow.together(asleep(), busy())


async def racing(flow: Flow) -> Any:
    later = flow.task.later
    slow = later.call("slow", "work", flow.job("slow", hold=True))
    winner = await flow.first("race", later.wait_for("a"), later.wait_for("b", of=int), slow)
    return [winner.name, winner.index, winner.value, await flow.wait_for("a")]


async def dozing(flow: Flow) -> Any:
    for _ in range(6):
        await flow.sleep("doze", "20ms")
    await flow.sleep("longer than the timeout", "2500ms")
    return flow.task.attempt


async def flaky(flow: Flow) -> Any:
    result = await flow.work("a")
    if flow.task.attempt == 1:
        raise muster.Retryable("not yet")
    return [result, flow.task.attempt]


async def careless(flow: Flow) -> Any:
    return await flow.work("a", fail=True)


async def gated(flow: Flow) -> Any:
    before = await flow.work("a")
    await flow.pass_gate("middle")
    return [before, await flow.work("b")]


async def namesakes(flow: Flow) -> Any:
    async def branch(label: str, is_late: bool) -> Any:
        await flow.pause(0.05 if is_late else 0)
        return await flow.work(label, name="same")

    results = await flow.together(branch("a", flow.starts % 2 == 0), branch("b", flow.starts % 2 == 1))
    await flow.sleep("nap", 0.05)
    return results


async def talkative(flow: Flow) -> Any:
    def think() -> None:
        write(flow.key, "thought")
        flow.task.emit("thought")
        flow.task.record_usage(input_tokens=100)

    await flow.wait_for("go")
    await flow.once("think", think)
    for text in ("one", "two", "two"):
        flow.task.emit(text)
        flow.task.record_usage(input_tokens=10, output_tokens=1, cost=0.25)
        await flow.sleep("nap", 0.05)
    await flow.wait_for("end")


async def hasty(flow: Flow) -> Any:
    async def nap() -> None:
        await flow.sleep("left open", "1d")

    await flow.work("done", undo="undo")
    if not IS_DEPLOYED:
        flow.spawn(nap())
    await flow.wait_for("go")


async def pricing(flow: Flow) -> Any:
    result = await flow.call("price", "price", {"key": flow.key}, of=Cents if IS_DEPLOYED else Any)
    await flow.wait_for("go")
    return result


async def misreading(flow: Flow) -> Any:
    return await flow.call("a", "work", flow.job("a"), of=str if IS_DEPLOYED else int)


async def long_call(flow: Flow) -> Any:
    return [await flow.work("a"), await flow.work("b", hold=True), await flow.work("c")]


async def booking(flow: Flow) -> Any:
    for label in "abc":
        await flow.work(label, undo="undo", fail_undo=label == flow.task.input.get("stubborn"))
    await flow.wait_for("go")
    raise muster.Permanent("the trip is off", code="off")


async def retried(flow: Flow) -> Any:
    return [await flow.work("kept"), await flow.work("undone", undo="undo"), await flow.work("fixed", fail=True)]


async def invalid(flow: Flow) -> Any:
    attempts: list[Callable[[], Awaitable[Any]]] = [
        lambda: flow.call("stranger", "outsider", flow.job("a")),
        lambda: flow.work("b", undo="outsider"),
        lambda: flow.sleep("vague", "soon"),
        lambda: flow.wait_for("negative", timeout=-1),
        lambda: flow.sleep("x" * 129, 1),
        lambda: flow.ask("mute", ""),
        lambda: flow.first("crowd", *(flow.task.later.sleep("nap", 1) for _ in range(17))),
    ]
    refusals = []
    for attempt in attempts:
        try:
            await attempt()
        except muster.Permanent as failure:
            refusals.append([failure.code, str(failure)])
    return refusals


async def endless(flow: Flow) -> Any:
    await flow.all(*(flow.task.later.call(f"n-{n}", "work", flow.job(f"n-{n}")) for n in range(30)))
    return await flow.work("one more")


async def bottomless(flow: Flow) -> Any:
    return await flow.call("down", flow.task.config["self"], flow.task.input)


async def spendthrift(flow: Flow) -> Any:
    flow.task.record_usage(input_tokens=1000)
    await flow.sleep("nap", 0.2)
    return await flow.work("a")


async def awaiting(task: muster.AsyncTask[Any]) -> Any:
    return await globals()[task.input["case"]](Flow(task))


def blocking(task: muster.Task[Any]) -> Any:
    return finish(globals()[task.input["case"]](BlockingFlow(task)))


if __name__ == "__main__":
    muster.agent(globals()[sys.argv[1]]).serve()
