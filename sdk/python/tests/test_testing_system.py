"""`muster.testing.system` on one shared system: its stubs, its sleeps, and the methods that wait."""

import asyncio
import json
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pytest

import muster
from muster.client import RunFailed
from muster.testing import ModelRequest, System, ToolCall, system

MANIFEST = """
name = "shop"

[models.default]
provider = "${UNSET_PROVIDER}"
model = "${UNSET_MODEL}"
api_key_env = "UNSET_KEY"
headers = { X-Team = "${UNSET_TEAM}" }
input_price = 1.0
output_price = 2.0

[models.paid]
provider = "anthropic"
base_url = "http://127.0.0.1:25999"
model = "large"

[agents.pay]
binary = "no-such-program"
replicas = 0
accepts = "amount@1"
produces = "amount@1"
config = { url = "${UNSET_URL}", fee = 0.5, note = "a \\"b\\"\\n\\u007f \U0001f600 $${X}" }

[agents.flow]
model = "default"
instructions = "Replaced by a stub."
calls = ["pay", "nap"]
talks_to = ["listener"]

[agents.listener]
exec = ["cat"]
talks_to = ["flow"]

[agents.clerk]
model = "default"
calls = ["pay"]
tools = ["ask"]

[agents.extract]
model = "default"
produces = "amount@1"

[agents.costly]
model = "paid"

[teams.desk]
mode = "coordinate"
model = "default"
members = ["flow", "pay"]

[workflows.nap]
steps = [{ id = "short", sleep = "90m" }, { id = "long", sleep = "48h" }]

[workflows.naps]
steps = [{ id = "each", agent = "nap", for_each = "input" }]

[workflows.quiz]
steps = [{ id = "colour", ask = "Which colour?", timeout = "1d" }]
"""
CONTRACT = {"type": "object", "required": ["amount"], "properties": {"amount": {"type": "integer"}}}


@dataclass
class Amount:
    amount: int


heard: queue.Queue[str] = queue.Queue()
listener = muster.agent(lambda task: None)
listener.on_message(lambda task: heard.put(task.input.content))


@pytest.fixture(scope="module")
def running(tmp_path_factory: pytest.TempPathFactory) -> Iterator[System]:
    folder = tmp_path_factory.mktemp("shop")
    (folder / "muster.toml").write_text(MANIFEST)
    (folder / "contracts/amount").mkdir(parents=True)
    (folder / "contracts/amount/1.0.0.json").write_text(json.dumps(CONTRACT))
    stubs = {"pay": {"amount": 1}, "flow": "flowed", "listener": listener}
    with system(folder, stubs, models={"default": []}) as shop:
        yield shop


@pytest.fixture
def shop(running: System) -> System:
    """As `System.fixture` does, which needs its path on import. test_testing_isolation.py runs that one."""
    assert running._prepare_for_next_test()
    return running


def test_a_stub_is_a_value_or_a_function_of_its_input(shop: System) -> None:
    async def halve(order: Any) -> Any:
        await asyncio.sleep(0)
        return {"amount": order["amount"] // 2}

    def double(order: Amount) -> Amount:
        return Amount(order.amount * 2)

    assert shop.run("pay", {"amount": 10}) == {"amount": 1}
    for stub, expected in [(halve, 5), (double, 20), (Amount(7), 7), (lambda order: order, 10)]:
        shop.stubs["pay"].set(stub)
        assert shop.run("pay", Amount(10), of=Amount) == Amount(expected)
    assert shop.stubs["pay"].calls == [{"amount": 10}] * 5


def test_a_stub_keeps_the_agents_config(shop: System) -> None:
    seen = []

    @muster.agent
    def pay(task: muster.Task[Amount]) -> Amount:
        seen.append(task.config)
        return task.input

    shop.stubs["pay"].set(pay)
    shop.run("pay", Amount(1))
    assert seen == [{"url": "", "fee": 0.5, "note": 'a "b"\n\x7f \U0001f600 ${X}'}]


def test_a_failure_is_the_agents_and_each_attempt_is_recorded(shop: System) -> None:
    shop.stubs["pay"].set(muster.Permanent("no funds", code="declined"))
    with pytest.raises(RunFailed, match="no funds"):
        shop.run("pay", Amount(1))

    def flaky(order: Any) -> Any:
        if len(shop.stubs["pay"].calls) == 2:
            raise muster.Retryable("busy")
        return order

    shop.stubs["pay"].set(flaky)
    assert shop.run("pay", Amount(2)) == {"amount": 2}
    assert shop.stubs["pay"].calls == [{"amount": 1}, {"amount": 2}, {"amount": 2}]


def test_an_exception_in_a_stub_reaches_the_test_even_if_the_caller_copes(shop: System) -> None:
    shop.stubs["pay"].set(lambda order: order["missing"])
    shop.models["default"].set([ToolCall("pay", Amount(1)), "Never mind."])
    with pytest.raises(KeyError, match="missing"):
        shop.run("clerk", "Pay.")
    assert len(shop.stubs["pay"].calls) == 1


def test_a_stubs_output_must_keep_its_contract(shop: System) -> None:
    shop.stubs["pay"].set({"amount": "many"})
    with pytest.raises(AssertionError, match=r"(?s)waits for a person.*\$\.amount: expected"):
        shop.run("pay", Amount(1))


def test_a_wrong_stub_is_refused(shop: System) -> None:
    def undecorated(task: muster.Task[int]) -> None: ...

    with pytest.raises(TypeError, match="@muster.agent"):
        shop.stubs["pay"].set(undecorated)
    with pytest.raises(TypeError, match="one argument"):
        shop.stubs["pay"].set(lambda: 1)
    with pytest.raises(KeyError, match=r"`clerk` is not among the stubs \(pay, flow, listener\)"):
        shop.stubs["clerk"]
    with pytest.raises(TypeError, match=r"\.set\("):
        shop.stubs["pay"] = 1
    with pytest.raises(TypeError, match=r"write \['Hi'\]"):
        shop.models["default"].set("Hi")


def test_stubs_run_side_by_side_and_take_large_values(shop: System) -> None:
    together = threading.Barrier(8, timeout=60)

    def meet(text: str) -> str:
        together.wait()
        return text

    shop.stubs["flow"].set(meet)
    texts = [str(number) * (2_000_000 if number == 3 else 1) for number in range(8)]
    runs = [shop.client.start("flow", text) for text in texts]
    assert [shop.until_done(run) for run in runs] == texts


def test_a_stub_gets_messages(shop: System) -> None:
    shop.stubs["flow"].set(muster.agent(lambda task: task.talk("listener", "Psst.").content))
    shop.run("flow", None)
    assert heard.get(timeout=60) == "Psst."
    assert shop.stubs["listener"].calls == []
    with pytest.raises(TypeError, match="first stub for `pay`"):
        shop.stubs["pay"].set(listener)


def test_a_stub_that_hangs_does_not_harm_the_next_test(shop: System) -> None:
    has_begun, may_end = threading.Event(), threading.Event()

    def hang(_: Any) -> None:
        has_begun.set()
        may_end.wait()
        raise ValueError("too late")

    shop.stubs["flow"].set(hang)
    shop.client.start("flow", 1)
    assert has_begun.wait(60)
    assert shop._prepare_for_next_test()
    assert shop.run("flow", 2) == "flowed"
    may_end.set()
    assert shop.run("flow", 3) == "flowed"
    assert shop.stubs["flow"].calls == [2, 3]


@muster.agent
async def patient(task: muster.AsyncTask[int]) -> int:
    paid = await task.call("charge", "pay", Amount(task.input), of=Amount)
    await task.sleep("cool-off", "3d")
    await task.call("rest", "nap", None)
    return paid.amount


def test_a_test_sees_each_sleep_and_ends_it(shop: System) -> None:
    shop.stubs["flow"].set(patient)
    run = shop.client.start("flow", 5)
    for name, length in [("cool-off", timedelta(days=3)), ("short", timedelta(minutes=90)), ("long", timedelta(2))]:
        sleep = shop.until_sleeping(run)
        assert (sleep.name, sleep.duration) == (name, length)
        run.wake()
    assert shop.until_done(run) == 1
    # The handler was suspended and started again, which is no new call.
    assert shop.stubs["flow"].calls == [5]


def test_sleeps_are_skipped_in_code_in_nested_runs_and_beside_a_question(shop: System) -> None:
    @muster.agent
    async def impatient(task: muster.AsyncTask[Any]) -> str:
        return (await task.first("race", task.ask("sure", "Sure?"), task.sleep("late", "1d"))).name

    shop.skip_sleeps = True
    shop.stubs["flow"].set(patient)
    assert shop.run("flow", 5) == 1
    assert shop.run("naps", list(range(30))) == list(range(30))
    shop.stubs["flow"].set(impatient)
    assert shop.run("flow", None) == "late"


def test_a_question_is_not_skipped(shop: System) -> None:
    shop.skip_sleeps = True
    run = shop.client.start("quiz", None)
    with pytest.raises(AssertionError, match=r"(?s)use `until_waiting`.*Which colour\?"):
        shop.until_done(run)
    shop.client.answer(shop.until_waiting(run), "blue")
    assert shop.until_done(run) == "blue"
    with pytest.raises(AssertionError, match="has ended, and did not wait for a person"):
        shop.until_waiting(run)


def test_a_timeout_says_what_the_run_waits_for(shop: System) -> None:
    run = shop.client.start("nap", None)
    shop.until_sleeping(run)
    shop.timeout = 0.1
    with pytest.raises(TimeoutError, match="short: sleeps; `skip_sleeps=True`"):
        shop.until_done(run)


def test_a_model_calls_tools_streams_and_is_priced(shop: System) -> None:
    model = shop.models["default"]
    model.set([[ToolCall("pay", Amount(3)), ToolCall("pay", {"amount": 4})], lambda request: f"Got {request.text}"])
    run = shop.client.start("clerk", "Pay twice.")
    answer = shop.until_done(run)
    assert "".join(run.tokens()) == answer
    assert json.loads(answer.removeprefix("Got ")) == {"amount": 1}
    assert sorted(call["amount"] for call in shop.stubs["pay"].calls) == [3, 4]
    assert sorted(model.requests[0].tools) == ["ask", "pay"]
    assert model.requests[0].text == "Pay twice."
    assert [message["role"] for message in model.requests[1].messages][-3:] == ["assistant", "tool", "tool"]
    usage = run.report().raw["usage"]
    assert usage["calls"] == 2 and not usage["estimated"]
    assert usage["cost"] == pytest.approx((usage["input_tokens"] + 2 * usage["output_tokens"]) / 1e6)


def test_a_structured_answer_is_repaired_and_an_outage_is_retried(shop: System) -> None:
    shop.models["default"].set([muster.Retryable("overloaded"), {"amount": "nine"}, Amount(9)])
    assert shop.run("extract", "Nine.") == {"amount": 9}
    assert "amount" in shop.models["default"].requests[2].text


def test_a_model_leads_a_team(shop: System) -> None:
    def lead(request: ModelRequest) -> object:
        if request.messages[-1]["role"] == "tool":
            return "Done."
        return [ToolCall("flow", {"task": "Go."}), ToolCall("pay", Amount(2))]

    shop.models["default"].set(lead)
    assert shop.run("desk", "Help.") == "Done."
    assert (shop.stubs["flow"].calls, shop.stubs["pay"].calls) == (["Go."], [{"amount": 2}])


@pytest.mark.parametrize(
    ("target", "script", "message"),
    [
        ("clerk", [ToolCall("pay", Amount(1))], "`default`: it has no reply for request 2, since its script has 1"),
        ("desk", [], "no reply for request 1.*Hello"),
        ("clerk", [ToolCall("steal")], "calls `steal`, which was not offered; the request offers: .*pay"),
        ("clerk", lambda request: None, "the reply is None"),
        ("costly", [], "the model `paid`, which has no stub.*muster.testing.REAL"),
    ],
)
def test_a_mistake_in_a_script_fails_the_test(shop: System, target: str, script: Any, message: str) -> None:
    shop.models["default"].set(script)
    with pytest.raises(AssertionError, match=message):
        shop.run(target, "Hello")
