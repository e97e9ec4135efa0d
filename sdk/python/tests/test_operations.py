"""Operations in both kinds of handler, through `Trial`."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import pydantic
import pytest

import muster
from muster import AsyncTask, CallFailed, Permanent, Task
from muster.testing import TIMEOUT, Asked, Several, Trial, Usage

Make = Callable[..., Trial]


@dataclass
class Receipt:
    amount: int


@dataclass
class Dated:
    day: date


class Aliased(pydantic.BaseModel):
    order_id: str = pydantic.Field(alias="orderId")


@pytest.fixture(params=["async", "blocking"])
def trial(request: pytest.FixtureRequest) -> Make:
    """Makes a trial of a handler that does each of `steps` in turn, and returns the `repr` of each result."""

    def make(*steps: Callable[[Any], Any], **given: Any) -> Trial:
        def blocking(task: Task[Any]) -> list[str]:
            return [repr(step(task)) for step in steps]

        async def awaiting(task: AsyncTask[Any]) -> list[str]:
            return [repr(await made if inspect.isawaitable(made := step(task)) else made) for step in steps]

        return Trial(muster.agent(awaiting if request.param == "async" else blocking), **given)

    return make


def test_each_operation_gives_its_answer_as_the_type_and_is_listed(trial: Make) -> None:
    tried = trial(
        lambda task: task.call("charge", "pay", Receipt(5), of=Receipt, undo="refund"),
        lambda task: task.sleep("pause", "1d 12h"),
        lambda task: task.wait_for("paid", of=list[Receipt], timeout=timedelta(minutes=1)),
        lambda task: task.ask("go", "Go on?", of=bool, show=[Receipt(1)], timeout=1.5),
        answers={"charge": {"amount": 6}, "paid": [Receipt(7)], "go": False},
    )
    assert tried.run(None).output == ["Receipt(amount=6)", "None", "[Receipt(amount=7)]", "False"]
    assert tried.operations == [
        Asked("call", "charge", target="pay", input={"amount": 5}, undo="refund"),
        Asked("sleep", "pause", seconds=36 * 3600),
        Asked("wait_for", "paid", seconds=60),
        Asked("ask", "go", input=[{"amount": 1}], question="Go on?", seconds=1.5),
    ]


def test_answers_come_by_name_before_target_and_may_be_several_or_functions(trial: Make) -> None:
    names = ["a", "a", "b", "c"]
    tried = trial(
        *(lambda task, name=name: task.call(name, "double", 4) for name in names),
        answers={"a": Several([1], lambda input: input + 1)},
        targets={"double": lambda input: muster.Reply(2 * input)},
    )
    assert tried.run(None).output == tried.run(None).output == ["[1]", "5", "8", "8"]


def test_a_later_attempt_gets_the_recorded_results(trial: Make) -> None:
    tried = trial(lambda task: task.call("a", "pay", 1), answers={"a": Several(1, 2)})
    assert tried.run(None).output == tried.run(None, attempt=2).output == ["1"]
    assert len(tried.operations) == 1


def test_a_wait_times_out_if_told_to_or_if_it_has_no_answer(trial: Make) -> None:
    steps = (lambda task: task.ask("a", "Well?", of=bool, timeout="3d"), lambda task: task.wait_for("b", timeout=0))
    assert trial(*steps, answers={"a": TIMEOUT}).run(None).output == ["None", "None"]


def test_a_failed_call_has_the_callees_code_and_is_permanent_if_uncaught(trial: Make) -> None:
    answers = {"charge": muster.Retryable("the bank is down", code="bank")}
    with pytest.raises(Permanent, match="the bank is down") as raised:
        trial(lambda task: task.call("charge", "pay", 1), answers=answers).run(None)
    assert raised.value.code == "bank"

    def catch(task: Task[None]) -> list[str]:
        try:
            return task.call("charge", "pay", 1)
        except CallFailed as failure:
            return [failure.code, failure.operation]

    assert Trial(muster.agent(catch), answers=answers).run(None).output == ["bank", "charge"]


@pytest.mark.parametrize(
    ("answers", "winner"),
    [
        ({}, "name='soon', index=2, value=None"),
        ({"paid": {"amount": 1}, "late": None}, "name='late', index=0, value=None"),
        ({"paid": {"amount": 1}}, "name='paid', index=1, value=Receipt(amount=1)"),
        ({"paid": TIMEOUT, "quote": 3}, "name='quote', index=3, value=3"),
    ],
)
def test_first_takes_the_first_answer_or_else_the_shortest_time(trial: Make, answers: Any, winner: str) -> None:
    def race(task: Any) -> Any:
        late, paid = task.later.sleep("late", "2d"), task.later.wait_for("paid", of=Receipt)
        return task.first(
            "race", late, paid, lambda: task.ask("soon", "?", timeout="1h"), task.later.call("quote", "q", 1)
        )

    tried = trial(race, answers=answers)
    assert tried.run(None).output == [f"First({winner})"]
    assert [each.parent for each in tried.operations] == [None, "race", "race", "race", "race"]


def test_all_runs_everything_and_raises_the_first_failure_in_order(trial: Make) -> None:
    tried = trial(
        lambda task: task.all(*(task.later.call(name, "t", name) for name in "abc")), targets={"t": str.upper}
    )
    assert tried.run(None).output == ["['A', 'B', 'C']"]
    tried.answers = {"b": Permanent("b broke"), "c": Permanent("c broke")}
    with pytest.raises(Permanent, match="b broke"):
        tried.run(None)
    assert len(tried.operations) == 3


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (lambda task: task.call("plan", "planner", 1), "`answers={'plan': …}` or `targets={'planner': …}`"),
        (lambda task: task.wait_for("paid"), "give the wait_for 'paid' an answer"),
        (lambda task: task.first("race", task.later.ask("go", "Go?")), "`answers={'go': …}`"),
    ],
)
def test_a_missing_answer_says_what_to_add(trial: Make, step: Any, advice: str) -> None:
    with pytest.raises(AssertionError) as raised:
        trial(step).run(None)
    assert advice in str(raised.value)


def test_a_handler_cannot_catch_a_missing_answer() -> None:
    def careless(task: Task[None]) -> Any:
        try:
            return task.wait_for("paid")
        except BaseException:
            return "fine"

    with pytest.raises(AssertionError, match="paid"):
        Trial(muster.agent(careless)).run(None)


def test_inputs_are_converted_as_outputs_are(trial: Make) -> None:
    input = {"days": [Dated(date(2030, 1, 2))], "order": Aliased(orderId="7")}
    tried = trial(lambda task: task.call("a", "echo", input), targets={"echo": None})
    tried.run(None)
    assert tried.operations[0].input == {"days": [{"day": "2030-01-02"}], "order": {"orderId": "7"}}


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (
            lambda task: task.call("a", "t", {"n": [Receipt(2**64)]}),
            "'a' is invalid: its input cannot be sent: at $.n[0].amount",
        ),
        (lambda task: task.ask("a", "?", show={1}), "`show` cannot be sent"),
        (lambda task: task.call("a", len, 1), "its target must be a string"),
        (lambda task: task.call(1, "t", 1), "its name must be a string"),
        (lambda task: task.sleep("", 1), "1 to 128 bytes"),
        (lambda task: task.sleep("a", "soon"), "'soon' is not a duration"),
        (lambda task: task.sleep("a", timedelta(seconds=-1)), "-1.0 is not a duration"),
        (lambda task: task.sleep("a", float("nan")), "NaN"),
        (lambda task: task.wait_for("a", timeout=True), "its timeout must be"),
        (lambda task: task.ask("a", " "), "a question has"),
        (lambda task: task.once("a", lambda: task.sleep("b", 1)), "'b' is invalid: it is inside `once`"),
        (lambda task: task.first("a"), "1 to 16"),
        (lambda task: task.first("a", None), "task.later.call"),
        (lambda task: task.first("a", lambda: task.first("b", task.later.sleep("c", 1))), "inside another"),
        (lambda task: task.first("a", *2 * [task.later.sleep("b", 1)]), "used already"),
    ],
)
def test_a_bad_operation_is_refused_by_name(trial: Make, step: Any, words: str) -> None:
    with pytest.raises(Permanent) as raised:
        trial(step).run(None)
    assert (raised.value.code, words in str(raised.value)) == ("invalid_operation", True), raised.value


def test_a_result_that_does_not_fit_is_a_contract_violation(trial: Make) -> None:
    with pytest.raises(Permanent, match=r"the result of 'a' does not fit .* at \$\.amount") as raised:
        trial(lambda task: task.call("a", "t", 1, of=Receipt), answers={"a": {"amount": "x"}}).run(None)
    assert raised.value.code == "unreadable_result"


def test_chunks_and_usage_are_listed(trial: Make) -> None:
    steps = (lambda task: task.emit("a"), lambda task: task.record_usage(input_tokens=2, output_tokens=3, cost=0.25))
    tried = trial(*steps, *steps)
    tried.run(None)
    assert (tried.chunks, tried.usage) == (["a", "a"], Usage(2, 4, 6, 0.5))
    for bad in ({"input_tokens": -1}, {"output_tokens": 1.5}, {"cost": float("inf")}):
        with pytest.raises(Permanent, match=next(iter(bad))):
            trial(lambda task, bad=bad: task.record_usage(**bad)).run(None)


def test_an_operation_does_nothing_until_it_is_awaited() -> None:
    async def forgetful(task: AsyncTask[None]) -> None:
        task.sleep("forgotten", 1)
        asyncio.create_task(task.sleep("cancelled", 1)).cancel()
        await asyncio.sleep(0)

    tried = Trial(muster.agent(forgetful))
    with pytest.warns(RuntimeWarning, match="'forgotten' did nothing") as warned:
        tried.run(None)
    assert (tried.operations, len(warned)) == ([], 1)


def test_the_handler_of_a_message_has_no_operations() -> None:
    agent = muster.agent(lambda task: None)
    agent.on_message(lambda task: task.sleep("nap", 1))
    with pytest.raises(Permanent, match="handler of a message"):
        Trial(agent).tell("adam", "hello")
