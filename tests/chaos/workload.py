"""What the runs are, and what each must give. An agent returns its input, so the templates do the arithmetic."""

import random
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

# A Python worker, and a model agent. Only the latter keeps no record of its starts.
WORKER, MODEL_AGENT = "counter", "clerk"
REPLICAS = ["leader", "front", "back", WORKER, MODEL_AGENT] * 2
# The seconds between the runs of the schedule.
TICK = 2
# Only a deploy gives this agent work, and no random fault strikes it, so its timeout can be tight.
SLOW = "slow"

# The seconds for which a finished run is kept. The checker must have copied it by then, even after a partition.
RETENTION = 30

MANIFEST = f"""
limits.retention = "{RETENTION}s"
schedules.tick.every = "{TICK}s"
"""
MANIFEST += """
agents.front = { binary = "test-agent", concurrency = 32, calls = ["front", "back", "chain"] }
agents.back = { binary = "test-agent", concurrency = 32 }
agents.counter = { worker = ["${PYTHON}", "${COUNTER}"], concurrency = 32 }
agents.clerk = { model = "scripted", calls = ["orders"], concurrency = 32 }
agents.slow = { binary = "test-agent", concurrency = 32, timeout = "6s", config.sleep_ms = 4000 }

models.scripted = { provider = "openai", base_url = "${MODEL_URL}", model = "qwen3" }
schedules.tick.target = "front"
schedules.tick.overlap = "allow"
schedules.tick.input = { at = "{{ scheduled_at }}" }

[workflows.turn]
per_key = { key = "session_id" }
steps = [{ id = "before", agent = "back" }, { id = "count", agent = "counter" }]

[workflows.orders]
accepts = "lookup@1"
output = [{ item = "lamp" }]
steps = [{ id = "look", agent = "back" }]

[workflows.chain]
output = "{{ steps.three.output.n }}"
steps = [
    { id = "one", agent = "front" },
    { id = "two", agent = "back", input = { n = "{{ steps.one.output.n * 2 }}", sleep_ms = "{{ input.sleep_ms }}" } },
    { id = "three", agent = "front", input = { n = "{{ steps.two.output.n + 1 }}" } },
]

[workflows.fan]
output = ["{{ steps.each.output }}", "{{ steps.nested.output }}"]
steps = [
    { id = "each", agent = "back", for_each = "input.list" },
    { id = "nested", agent = "chain", needs = [], input = "{{ input.list[0] }}" },
]

[workflows.signed]
steps = [{ id = "draft", agent = "front", approve = "after" }, { id = "send", agent = "back" }]

[workflows.family]
output = ["{{ steps.each.output }}", "{{ steps.beside.output }}"]
steps = [
    { id = "each", agent = "signed", for_each = "input.list" },
    { id = "beside", agent = "back", needs = [], input = "{{ input.list[0] }}" },
]

[workflows.doubted]
steps = [{ id = "guess", agent = "front", gate = { retry_below = 0.5, retries = 0, exhausted = "escalate" } }]

[workflows.vetoed]
steps = [{ id = "veto", agent = "front", approve = "before" }]

[workflows.coded]
steps = [{ id = "handler", agent = "front" }]

[workflows.regretted]
steps = [
    { id = "book", agent = "booked", input = "{{ input.work }}" },
    { id = "handler", agent = "front", input = { script = "{{ input.script }}" } },
]

[workflows.booked]
steps = [{ id = "hold", agent = "back", undo = "back" }, { id = "rest", sleep = "3s" }]

[workflows.invoiced]
steps = [{ id = "early", wait_for = "first" }, { id = "inner", agent = "paid" }]

[workflows.paid]
steps = [{ id = "payment", wait_for = "second" }, { id = "receipt", agent = "back" }]
"""

# A model can call a target without arguments only if that has a contract.
CONTRACTS = {"lookup/1.0.0.json": '{"type": "object"}'}

# The targets take turns, a batch at a time.
TARGETS = [
    *("front", "coded", "turn", "family", "regretted", "chain", MODEL_AGENT, "invoiced", "signed", "fan"),
    *("coded", "doubted", "chain", "family", "turn", "regretted", "fan", "vetoed", MODEL_AGENT),
]
# How many runs one session has.
TURNS = 5
# The approver rejects the step of this name.
VETO = "veto"
# What the approver answers to every question, and sends as every signal.
ANSWER = {"answer": 42}


@dataclass
class Order:
    target: str
    input: Any
    output: Any
    # The tasks that agents must do for it, those of nested runs included.
    tasks: int
    # The times that it must ask a person, likewise.
    waits: int = 0
    status: str = "complete"
    # The outputs of the work that must be undone, in the order of the undo.
    undone: list[Any] = field(default_factory=list)
    # The names of the signals that it needs.
    signals: list[str] = field(default_factory=list)
    # The text that its task must stream.
    text: str | None = None
    priority: str = "normal"
    labels: dict[str, str] = field(default_factory=dict)
    # The seconds by which its start is delayed.
    delay: int = 0
    session: str | None = None


def batch_of(name: str, target: str, size: int, dice: random.Random) -> list[Order]:
    """The runs of one batch have the same target and options."""
    orders = [_turn(name, line, dice) if target == "turn" else order(target, dice) for line in range(size)]
    priority = dice.choices(["normal", "high", "low"], [60, 20, 20])[0]
    # A delayed run joins the queue of its key only when it is due, so its place there is not fixed.
    delay = 0 if target == "turn" else dice.choices([0, 1, 4], [70, 15, 15])[0]
    return [replace(one, priority=priority, labels={"batch": name}, delay=delay) for one in orders]


def _turn(batch: str, line: int, dice: random.Random) -> Order:
    """A turn counts in its session's state. It gives its own number only if the turns before it have each counted
    once, and ended before it began."""
    session, earlier = divmod(line, TURNS)
    work = _work(dice) | {"sleep_ms": dice.choice([0, 300])}
    return Order("turn", work, earlier + 1, 2, text=f"turn {earlier + 1} is counted", session=f"{batch}-{session}")


def tick(second: int) -> tuple[str, Order]:
    """The schedule's run for a time, with its id."""
    time = datetime.fromtimestamp(second, timezone.utc)
    work = {"at": f"{time:%Y-%m-%dT%H:%M:%SZ}"}
    return f"schedule.tick.{time:%Y%m%dT%H%M%SZ}", Order("front", work, work, 1, labels={"schedule": "tick"})


def order(target: str, dice: random.Random) -> Order:
    first = _work(dice)
    if target == "front":
        return Order(target, first, first, 1)
    if target == "chain":
        return Order(target, first, first["n"] * 2 + 1, 3)
    if target == "signed":
        return Order(target, first, first, 2, waits=1)
    if target == "doubted":
        doubtful = first | {"confidence": 0.25}
        return Order(target, doubtful, doubtful, 1, waits=1)
    if target == "vetoed":
        return Order(target, first, None, 0, waits=1, status="failed")
    if target == MODEL_AGENT:
        question = f"Where is order {first['n']}?"
        answer = f"You wrote: {question} You have ordered: lamp."
        return Order(target, question, answer, 2, text=answer)
    if target == "invoiced":
        return Order(target, first, ANSWER, 1, signals=["first", "second"])
    items = [first, _work(dice), _work(dice)]
    if target == "coded":
        return _coded(items, dice)
    if target == "regretted":
        charges = [{"call": "charge", "target": "back", "input": item, "undo": "back"} for item in items[1:]]
        script = [*charges, _nap(dice), {"fail": True}]
        return Order(target, {"work": first, "script": script}, None, 7, status="failed", undone=items[::-1])
    if target == "family":
        return Order(target, {"list": items}, [items, first], 7, waits=3)
    return Order(target, {"list": items}, [items, first["n"] * 2 + 1], 6)


def _coded(items: list[dict[str, Any]], dice: random.Random) -> Order:
    """A handler with every kind of operation. tests/agent/scripted.rs describes its script."""
    one, two, three = items
    inner = [{"call": "read", "target": "back", "input": two}, _nap(dice)]
    branches = [
        [{"call": "read", "target": "front", "input": {"script": inner}}],
        [{"call": "read", "target": "chain", "input": three}],
    ]
    script = [
        {"call": "charge", "target": "back", "input": one, "undo": "back"},
        {"all": branches},
        {"first": "race", "of": [{"wait_for": "first"}, {"sleep": "give-up", "for": "1h"}]},
        {"ask": "confirm", "question": "Go on?"},
    ]
    output = [one, [[[two, None]], [three["n"] * 2 + 1]], ["first", ANSWER], ANSWER]
    return Order("coded", {"script": script}, output, 7, waits=1, signals=["first"])


def _nap(dice: random.Random) -> dict[str, Any]:
    """A handler stays alive through the first, its run stays active through the second, and parks for the third."""
    return {"sleep": "nap", "for": dice.choice(["100ms", "1500ms", "4s"])}


def _work(dice: random.Random) -> dict[str, Any]:
    """Most tasks are short. Some outlast a lease, some need a second attempt, and some are stored in chunks."""
    work: dict[str, Any] = {"n": dice.randrange(10**9), "sleep_ms": dice.choices([0, 300, 7000], [60, 35, 5])[0]}
    if dice.random() < 0.05:
        work["fail_until"] = 2
    if dice.random() < 0.02:
        work["ballast"] = dice.randbytes(10_000).hex()
    return work
