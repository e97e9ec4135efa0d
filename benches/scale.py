"""Compares the cost of one item at one size and at ten times that. docs/operations/performance.md has the method."""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bench import Bench
from meter import TIMEOUT, Api, Cost, Meter, inboxes_are_empty
from rig import Failed, Rig, until

HERE = Path(__file__).resolve().parent
BOUND = 1.5
ITEM_BYTES = 500
PAGE = 50
# One request for a page takes less than a tick of the processor's clock, so it is repeated.
PAGE_REQUESTS = 500
PAGE_SECONDS = 20

MANIFEST = f"""
name = "scale"
agents.rust = {{ binary = "load", concurrency = 16 }}
agents.python.worker = {json.dumps([sys.executable, str(HERE / "scale_worker.py")])}
agents.python.concurrency = 16
agents.python.env.PYTHONPATH = {json.dumps(str(HERE.parent / "sdk/python"))}
workflows.each-rust.steps = [{{ id = "each", agent = "rust", for_each = "input.items" }}]
workflows.each-python.steps = [{{ id = "each", agent = "python", for_each = "input.items" }}]
workflows.signed.steps = [{{ id = "sign", agent = "rust", approve = "before" }}]
workflows.family.steps = [{{ id = "each", agent = "signed", for_each = "input.items", max_parallel = 10000 }}]
"""

# The key says what was done to each item, such as "parking a run".
Costs = dict[str, Cost]


def items(count: int) -> list[dict[str, str]]:
    """No two are the same, and each is `ITEM_BYTES` as JSON."""
    return [{"text": str(number).ljust(ITEM_BYTES - len('{"text":""}'), "x")} for number in range(count)]


def start(rig: Rig, agent: str) -> Api:
    """One run warms the system up. It also shows that a worker has started and has read its own source."""
    rig.leader()
    if agent == "rust":
        rig.agent(agent)
    else:
        rig.worker(agent)
    api, [item] = Api(rig), items(1)
    api.expect(api.submit(agent, item), item)
    return api


def for_each(agent: str, rig: Rig, count: int) -> Costs:
    api, listed = start(rig, agent), items(count)
    meter = Meter(rig, agent)
    api.expect(api.submit(f"each-{agent}", {"items": listed}), listed)
    return {"an item": meter.cost(count)}


def await_parked(rig: Rig, api: Api, count: int) -> None:
    """Asks the API for the count only once the inboxes are empty, so that the polling adds little to the cost."""

    def are_parked() -> bool:
        if not inboxes_are_empty(rig):
            return False
        page = api.call("/waits?limit=1")
        return bool(page.get("total", len(page["waiting"])) == count)

    until(f"{count} runs are parked", are_parked, pause=0.1, timeout=TIMEOUT)


def every_wait(api: Api) -> list[Any]:
    page = api.call("/waits?limit=1000")
    waits: list[Any] = page["waiting"]
    while page.get("next") is not None:
        page = api.call(f"/waits?limit=1000&after={quote(str(page['next']), safe='')}")
        waits += page["waiting"]
    return waits


def children(rig: Rig, count: int) -> Costs:
    api, listed = start(rig, "rust"), items(count)
    meter = Meter(rig)
    run = api.submit("family", {"items": listed})
    await_parked(rig, api, count)
    parking = meter.cost(count)

    waits = every_wait(api)
    if len(waits) != count:
        raise Failed(f"the pages have {len(waits)} waits, not {count}")
    meter = Meter(rig)
    for wait in waits:
        api.call(f"/waits/{quote(wait['id'], safe='')}/approve", {})
    api.expect(run, listed)
    return {"starting a child": parking, "approving a child": meter.cost(count)}


def waits(rig: Rig, count: int) -> Costs:
    api = start(rig, "rust")
    meter = Meter(rig)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(partial(api.submit, "signed"), items(count)))
    await_parked(rig, api, count)
    parking = meter.cost(count)

    meter, requests, deadline = Meter(rig), 0, time.monotonic() + PAGE_SECONDS
    while requests < PAGE_REQUESTS and time.monotonic() < deadline:
        if len(api.call(f"/waits?limit={PAGE}")["waiting"]) < min(PAGE, count):
            raise Failed("a page of waits is not full")
        requests += 1
    return {"parking a run": parking, f"a page of {PAGE}": meter.cost(requests)}


def turns(rig: Rig, count: int) -> Costs:
    api = start(rig, "python")
    meter = Meter(rig, "python")
    for turn in range(1, count + 1):
        api.expect(api.submit("python", {}, session="talk"), turn)
    return {"a turn": meter.cost(count)}


# Each case has its function, and the smaller of its two sizes.
CASES: dict[str, tuple[Callable[[Rig, int], Costs], int]] = {
    "items-rust": (partial(for_each, "rust"), 1000),
    "items-python": (partial(for_each, "python"), 1000),
    "children": (children, 200),
    "waits": (waits, 500),
    "turns": (turns, 100),
}


def scale(bench: Bench) -> None:
    print(f"{'case':14}{'sizes':>12}  {'for':19}{'measure':14}{'at 1x':>12}{'at 10x':>12}{'ratio':>8}  within {BOUND}")
    for name in bench.cases or CASES:
        with bench.attempt(f"the case {name}"):
            compare(bench, name)


def compare(bench: Bench, name: str) -> None:
    case, full = CASES[name]
    count, costs = bench.sized(full), []
    for at_size in (count, 10 * count):
        with bench.rig(manifest=MANIFEST) as rig:
            costs.append(case(rig, at_size))
    small, large = costs
    for what, cost in small.items():
        for measure in cost.spent:
            low, high = cost.each(measure), large[what].each(measure)
            ratio = high / low if low else float("nan")
            row = f"{name:14}{f'{count}, {10 * count}':>12}  {what:19}{measure:14}{low:12.0f}{high:12.0f}"
            print(f"{row}{ratio:8.2f}  {'yes' if ratio <= BOUND else 'NO'}", flush=True)
