"""Graphs on a real system, through kills, suspensions and deploys."""

import json
import urllib.error

import pytest
from system import eventually

from frameworks.harness import served, worker

# The first line goes on with the table `limits` of the harness.
TABLES = f"""
payload = "1MiB"

[agents.chat]
{worker("langgraph_agents", "chat")}
replicas = 0

[agents.form]
{worker("langgraph_agents", "form")}
replicas = 0

[agents.refunds]
{worker("langgraph_agents", "refunds")}
replicas = 0

[agents.batch]
{worker("langgraph_agents", "batch")}
replicas = 0

[agents.nested]
{worker("langgraph_agents", "nested")}
replicas = 0

[agents.large]
{worker("langgraph_agents", "large")}
replicas = 0

[agents.conformance]
{worker("langgraph_agents", "conformance")}
timeout = "5m"
"""


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    with served(tmp_path_factory.mktemp("langgraph"), TABLES, "chat", "form") as system:
        yield system


def text_of(calls):
    return "\n\n".join(f"Call {number + 1} saw {3 * number + 1}." for number in range(calls))


def tools_of(calls):
    return sorted(f"{number}{side}" for number in range(1, calls) for side in "ab")


def has_streamed(run, text):
    """Returns once a watcher has the text, which a crash must then take back."""
    seen = ""
    for event in run.events():
        if (seen := seen + (event.get("chunk") or "")).endswith(text):
            return
    pytest.fail(f"the stream has ended with {seen!r}")


def test_the_saver_passes_langgraphs_conformance_suite(system):
    passed = {"put": 17, "put_writes": 10, "get_tuple": 10, "list": 16, "delete_thread": 5}
    assert system.send("conformance", None).output() == {name: [count, []] for name, count in passed.items()}


@pytest.mark.parametrize("victim", ["worker", "replica"])
def test_a_kill_in_the_fourth_of_six_model_calls_repeats_that_call_alone(system, victim):
    run = system.send("chat", "6 model-4")
    has_streamed(run, "Call 4 ")
    if victim == "worker":
        run.kill_worker("model-4")
    else:
        run.kill_replica("model-4", "chat")
    assert run.output() == "Call 6 saw 16."
    assert run.ledger("model ") == ["1", "2", "3", "4", "4", "5", "6"]
    assert sorted(run.ledger("tool ")) == tools_of(6)
    assert run.text() == text_of(6)
    assert run.usage() == (6, 60, 18)


def test_sixty_model_calls_go_through_a_suspension_and_a_kill(system):
    run = system.send("chat", "60 ask-30a model-58")
    (question,) = run.waits(1)
    run.settle(question, "answer", input="yes")
    run.kill_worker("model-58")
    assert run.output() == "Call 60 saw 178."
    assert run.ledger("model ") == [str(number) for number in sorted([*range(1, 61), 58])]
    assert sorted(each.removesuffix(" yes") for each in run.ledger("tool ")) == tools_of(60)
    assert run.text() == text_of(60)
    assert run.usage() == (60, 600, 180)


def test_tools_of_one_node_ask_side_by_side_and_each_gets_its_own_answer(system):
    run = system.send("chat", "3 ask-1a ask-1b ask-2b")
    for wait in run.waits(2):
        run.settle(wait, "answer", input=f"to {wait['reason']}")
    eventually(lambda: "2a" in run.ledger("tool "), run.describe)
    (wait,) = run.waits(1)
    system.deploy("chat")
    run.settle(wait, "answer", input="again")
    assert run.output() == "Call 3 saw 7."
    assert sorted(run.ledger("tool ")) == ["1a to May I look at 1a?", "1b to May I look at 1b?", "2a", "2b again"]
    assert run.ledger("model ") == ["1", "2", "3"]
    assert run.text() == text_of(3)
    assert not [event for event in run.events() if event["type"] == "reset"]
    assert run.usage() == (3, 30, 9)


def test_a_tool_that_sleeps_suspends_the_task_and_a_later_sleep_of_that_name_is_its_own(system):
    run = system.send("chat", "3 sleep-1a sleep-2a")
    for name, finished in [("pause", ["1b"]), ("pause.2", ["1a", "1b", "2b"])]:
        run.until(lambda report, name=name: any(step["id"].endswith(name) for step in report["steps"]))
        run.is_suspended_on("pause")
        assert sorted(run.ledger("tool ")) == finished
        system.muster("runs", "wake", run.id)
    assert run.output() == "Call 3 saw 7."
    assert sorted(run.ledger("tool ")) == tools_of(3)
    assert run.usage() == (3, 30, 9)


def test_the_state_lasts_for_the_session_and_a_cancelled_run_leaves_it_as_it_was(system):
    assert system.send("chat", "2", session="ann").output() == "Call 2 saw 4."
    assert system.send("chat", "1", session="bob").output() == "Call 1 saw 1."
    cancelled = system.send("chat", "2 ask-1a", session="ann")
    cancelled.waits(1)
    system.muster("runs", "cancel", cancelled.id)
    run = system.send("chat", "2 model-2", session="ann")
    run.kill_worker("model-2")
    assert run.output() == "Call 2 saw 9."
    assert run.usage() == (2, 20, 6)
    system.muster("forget", "--session", "ann", "--yes")
    assert system.send("chat", "1", session="ann").output() == "Call 1 saw 1."


@pytest.mark.parametrize("name", ["refunds", "batch", "nested"])
def test_the_approvals_of_the_middleware_are_open_side_by_side(system, name):
    system.start(name)
    run = system.send(name, "go")
    first, second, third = sorted(run.waits(3), key=lambda wait: json.dumps(wait["payload"]))
    for unfit in ({"amount": "a lot"}, {}):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            run.settle(second, "approve", input=unfit)
    run.settle(third, "reject", reason="too much")
    run.settle(second, "approve", input={"amount": 20})
    run.settle(first, "approve")
    assert "too much" in run.output()
    assert sorted(run.ledger("refund ")) == ["1", "20"]


def test_a_value_over_the_payload_limit_is_named(system):
    system.start("large")
    origins = {"tool": "the result of the tool `dump`", "node": "what the node `load` wrote to `messages`"}
    for input, origin in origins.items():
        error = system.send("large", input).ends("failed")["errors"][0]
        assert error["code"] == "limit"
        assert f"{origin} is too large" in error["message"] and "raise `limits.payload`" in error["message"]


def test_questions_and_approvals_outlast_deploys_that_change_the_graph(system):
    run, stranded = (system.send("form", {"answers": []}) for _ in range(2))
    waits = {wait["reason"]: wait for wait in run.waits(2)}
    stranded_waits = stranded.waits(2)
    system.deploy("form", RELEASE="2")
    with pytest.raises(urllib.error.HTTPError, match="400"):
        run.settle(waits["Your age?"], "answer", input="old")
    run.settle(waits["Your age?"], "answer", input=41)
    run.settle(waits["Your name?"], "answer", input="Miss A.")
    reworded = eventually(lambda: [each for each in run.waits(1) if "called" in each["reason"]], run.describe)
    run.settle(reworded[0], "answer", input="Ann")
    approval = run.wait("approve_call")
    assert run.ledger() == ["opened"]
    with pytest.raises(urllib.error.HTTPError, match="400"):
        run.settle(approval, "approve", input={"before": "something else"})
    run.settle(approval, "approve")
    assert run.output() == {"answers": ["opened", "age 41", "Ann", "sent", "thanked"]}
    assert run.ledger() == ["opened", "sent", "thanked"]

    system.deploy("form", RELEASE="3")
    stranded.settle(next(wait for wait in stranded_waits if wait["reason"] == "Your name?"), "answer", input="Bob")
    assert "the node 'age', which the graph no longer has" in stranded.ends("failed")["errors"][0]["message"]
