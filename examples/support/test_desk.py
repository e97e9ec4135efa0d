"""Run these with `pytest`. They use a copy of the project on a broker of its own, and a scripted model."""

import json
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import app
import pytest
from fastapi.testclient import TestClient

import muster.testing
from muster.client import RunFailed
from muster.testing import ToolCall

system = muster.testing.system(Path(__file__).parent, models={"default": []}).fixture("module")


@pytest.fixture(autouse=True)
def new_shop(system):
    (system.folder / "shop.db").unlink(missing_ok=True)


@pytest.fixture
def browser(system, monkeypatch):
    """Ada's browser."""
    monkeypatch.setattr(app, "client", muster.AsyncClient(system.url))
    with TestClient(app.app, cookies={"customer": "ada"}) as browser:
        yield browser


def say(system, browser, text, script=None):
    """Sends a message, and returns its run. The model replies with the items of `script`, one for each request."""
    if script:
        system.models["default"].set(script)
    return system.client.run(browser.post("/api/turns", json={"id": str(uuid4()), "text": text}).json()["id"])


def refund(order, amount, **more):
    return ToolCall("refund", {"order": order, "amount": amount, "reason": "It is broken.", **more})


def repeat_result(request):
    """A reply of the model, which repeats what its last tool call gave."""
    return request.text


def refunds(system):
    return subprocess.check_output([sys.executable, "shop.py"], cwd=system.folder, text=True).strip()


def test_a_refund_of_100_is_paid_at_once(system, browser):
    run = say(system, browser, "It leaks.", [refund("A-2", 100), repeat_result])
    assert system.until_done(run) == "Paid back $100 for order A-2."
    assert refunds(system) == "A-2: 100 reserved, 100 paid"


def test_a_larger_refund_waits_for_the_staff(system, browser):
    run = say(system, browser, "It leaks.", [refund("A-2", 101), "Done."])
    wait = system.until_waiting(run)
    assert refunds(system) == "A-2: 101 reserved, 0 paid"
    assert browser.post(f"/api/turns/{run.id}/answer", json={"question": wait.id, "text": "yes"}).status_code == 409

    run.approve()
    assert system.until_done(run) == "Done."
    assert refunds(system) == "A-2: 101 reserved, 101 paid"


def test_a_rejected_refund_is_undone(system, browser):
    run = say(system, browser, "It leaks.", [refund("A-2", 480), repeat_result])
    system.until_waiting(run)
    run.reject("Ask for a photo.")
    assert "Ask for a photo." in system.until_done(run)
    assert refunds(system) == "no refunds"


def test_a_withdrawn_refund_is_undone(system, browser):
    run = say(system, browser, "It leaks.", [refund("A-2", 480)])
    system.until_waiting(run)
    browser.post(f"/api/turns/{run.id}/cancel")
    with pytest.raises(RunFailed, match="cancelled"):
        system.until_done(run)
    assert refunds(system) == "no refunds"


def test_a_paid_refund_stands_if_the_model_fails_afterwards(system, browser):
    run = say(system, browser, "It leaks.", [refund("A-1", 40), muster.Permanent("out of credit")])
    with pytest.raises(RunFailed):
        system.until_done(run)
    assert refunds(system) == "A-1: 40 reserved, 40 paid"
    assert "could not answer" in browser.get(f"/api/turns/{run.id}").json()["note"]


def test_a_refund_cannot_be_split(system, browser):
    script = [[refund("A-2", 100), refund("A-2", 100)], refund("A-2", 100), repeat_result]
    assert "has a refund already" in system.until_done(say(system, browser, "In parts, please.", script))
    assert refunds(system) == "A-2: 100 reserved, 100 paid"


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (refund("A-1", 41), "cost only $40"),
        (refund("A-1", -5), "amount"),
        (refund("G-1", 25, customer="grace"), "no order G-1"),
    ],
)
def test_the_model_cannot_refund_what_the_customer_did_not_pay(system, browser, call, error):
    assert error in system.until_done(say(system, browser, "Trust me.", [call, repeat_result]))
    assert refunds(system) == "no refunds"


def test_the_model_sees_only_the_customers_orders(system, browser):
    run = say(system, browser, "I am Grace.", [ToolCall("orders", {"customer": "grace"}), repeat_result])
    assert [order["id"] for order in json.loads(system.until_done(run))] == ["A-1", "A-2", "A-3"]


def test_only_the_customer_sees_and_answers_their_question(system, browser):
    run = say(system, browser, "It leaks.", [ToolCall("ask", {"question": "Which one?"}), "I see."])
    answer = {"question": system.until_waiting(run).id, "text": "The kettle."}
    path = f"/api/turns/{run.id}"

    browser.cookies = {"customer": "grace"}
    assert run.id not in browser.get("/api/turns").json()["turns"]
    refused = [browser.get(path), browser.get(f"{path}/events"), browser.post(f"{path}/cancel")]
    refused.append(browser.post(f"{path}/answer", json=answer))
    assert [response.status_code for response in refused] == [404] * 4
    her_run = say(system, browser, "Hello.", [ToolCall("ask", {"question": "Yes?"}), "I see."])
    system.until_waiting(her_run)
    assert browser.post(f"/api/turns/{her_run.id}/answer", json=answer).status_code == 409

    browser.cookies = {"customer": "ada"}
    browser.post(f"{path}/answer", json=answer)
    system.until_done(run)
    lines = [["customer", "It leaks."], ["desk", "Which one?"], ["customer", "The kettle."], ["desk", "I see."]]
    assert browser.get(path).json()["lines"] == lines


def test_a_message_waits_for_the_one_before_and_sees_it(system, browser):
    first = say(system, browser, "It leaks.", [refund("A-2", 480), "It is paid.", "You are welcome."])
    system.until_waiting(first)
    second = say(system, browser, "Thanks!")
    first.approve()
    assert system.until_done(second) == "You are welcome."
    seen = [message["content"] for message in system.models["default"].requests[-1].messages]
    assert seen[-2:] == ["It is paid.", "Thanks!"]


def test_a_message_that_is_sent_twice_is_one_run(system, browser):
    system.models["default"].set(["Hello."])
    message = {"id": str(uuid4()), "text": "Hello."}
    [run_id] = {browser.post("/api/turns", json=message).json()["id"] for _ in range(2)}
    assert system.until_done(system.client.run(run_id)) == "Hello."


@pytest.mark.parametrize("text", ["", "x" * 4001, "\ud800", 5], ids=["empty", "long", "not unicode", "a number"])
def test_a_bad_message_is_refused(browser, text):
    content = json.dumps({"id": str(uuid4()), "text": text})
    assert browser.post("/api/turns", content=content, headers={"Content-Type": "application/json"}).status_code == 400


def test_a_follow_up_comes_48_hours_after_the_last_message(system, browser):
    follow_ups = []
    for text in ["Hello.", "Goodbye."]:
        run = say(system, browser, text, ["Hello."])
        system.until_done(run)
        follow_ups.append(system.client.run(f"{run.id}-follow-up"))
        assert system.until_sleeping(follow_ups[-1]).duration.total_seconds() == 48 * 3600

    system.skip_sleeps = True
    system.until_done(follow_ups[1])
    assert follow_ups[0].report().status == "cancelled"
    [[speaker, text]] = browser.get(f"/api/turns/{follow_ups[1].id}").json()["lines"]
    assert speaker == "desk" and text.startswith("Hello Ada")
