"""One agent in Pydantic AI and in the OpenAI Agents SDK, on a real system, with their real OpenAI model classes."""

import uuid
from collections.abc import Iterator

import pytest

from . import openai_server
from .harness import Served, Turn, served, worker
from .openai_server import Answer, Server, call, calls

TABLES = """
payload = "1MiB"

[agents.desk]
DESK
calls = ["echo"]
history = 2
replicas = 0

[agents.stocked]
STOCKED
replicas = 0

[agents.echo]
exec = ["cat"]
"""
only_pydantic_ai = pytest.mark.parametrize("system", ["pydantic_ai"], indirect=True)
only_openai_agents = pytest.mark.parametrize("system", ["openai_agents"], indirect=True)


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with openai_server.running() as server:
        yield server


@pytest.fixture(scope="module", params=["pydantic_ai", "openai_agents"])
def system(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, server: Server
) -> Iterator[Served]:
    module = f"desk_{request.param}"
    tables = TABLES.replace("DESK", worker(module)).replace("STOCKED", worker(module, "mcp"))
    with served(tmp_path_factory.mktemp(request.param), tables, "desk", MODEL_URL=server.url) as system:
        yield system
        assert "Traceback" not in system.log() and "Warning" not in system.log(), system.log()


def tools(run: Turn) -> list[str]:
    return [line for line in run.ledger() if not line.startswith(("held", "guardrail"))]


def usage_of(count: int) -> tuple[int, int, int]:
    return count, count * openai_server.INPUT_TOKENS, count * openai_server.OUTPUT_TOKENS


def approvals(run: Turn, count: int) -> dict[int, object]:
    """The open approvals of `refund`, by amount."""
    waits = run.waits(count)
    assert {wait["cause"] for wait in waits} == {"approve_call"}
    return {wait["payload"]["amount"]: wait for wait in waits}


@pytest.mark.parametrize("victim", ["worker", "replica"])
def test_a_kill_in_the_fourth_of_six_calls_repeats_that_call_alone(system: Served, server: Server, victim: str) -> None:
    steps = [Answer(f"Step {n} of six.", [("look_up", {"number": n})]) for n in range(1, 6)]
    steps[3].gate = "fourth"
    script = server.script(*steps, "All five have shipped.")
    run = system.send("desk", script.prompt)
    seen = ""
    for event in run.events():
        seen += event.get("chunk") or ""
        if seen.endswith("Step 3 of six.\n\nStep"):
            break
    if victim == "worker":
        run.kill_worker("fourth")
    else:
        run.kill_replica("fourth", "desk")
    assert run.output() == "All five have shipped."
    assert script.asked == [1, 2, 3, 4, 4, 5, 6]
    assert script.requests[3].body == script.requests[4].body
    assert tools(run) == [f"look_up {n}" for n in range(1, 6)]
    assert run.ledger().count("guardrail") <= 1
    assert run.text() == "\n\n".join(answer.text for answer in script.answers)
    assert run.usage() == usage_of(6)


def test_parallel_tools_keep_their_own_results_through_a_kill(system: Served, server: Server) -> None:
    script = server.script(calls(*(call("slow", gate=gate) for gate in "abc"), call("broken")), "Done.")
    run = system.send("desk", script.prompt)
    run.held_at("a")
    run.open("c")
    run.open("b")
    # A tool's result is stored a moment after it returns, and nothing outside shows that. The next call does.
    again = server.script(call("look_up", number=1), "Done.")
    system.send("desk", again.prompt).output()
    run.kill_worker("a")
    assert run.output() == "Done."
    assert sorted(tools(run)) == ["broken", "slow a", "slow a", "slow b", "slow c"]
    assert [script.output(1, index) for index in range(3)] == ["passed a", "passed b", "passed c"]
    assert "An error occurred" in script.output(1, 3)


def test_approvals_wait_side_by_side_and_survive_a_deploy(system: Served, server: Server) -> None:
    refunds = calls(*(call("refund", amount=amount) for amount in (10, 20, 30)), call("look_up", number=1))
    refunds.text = "One moment."
    script = server.script(refunds, "Settled.")
    run = system.send("desk", script.prompt)
    waits = approvals(run, 3)
    assert tools(run) == ["look_up 1"]
    with pytest.raises(OSError, match="400"):
        run.settle(waits[20], "approve", input={"amount": "all of it"})
    run.settle(waits[10], "approve")
    system.deploy("desk")
    run.settle(waits[20], "approve", input={"amount": 15})
    run.settle(waits[30], "reject", reason="too much")
    assert run.output() == "Settled."
    assert sorted(tools(run)) == ["look_up 1", "refund 10", "refund 15"]
    assert script.asked == [1, 2]
    assert script.output(1, 0) == "refunded 10"
    assert "changed the arguments" in script.output(1, 1) and "refunded 15" in script.output(1, 1)
    assert "too much" in script.output(1, 2)
    assert (run.text(), run.usage()) == ("One moment.\n\nSettled.", usage_of(2))


def test_a_decision_holds_after_a_deploy_has_switched_the_approval_off(system: Served, server: Server) -> None:
    script = server.script(
        calls(call("refund", amount=500), call("refund", amount=600)), call("refund", amount=7), "Ok."
    )
    run = system.send("desk", script.prompt)
    waits = approvals(run, 2)
    switch = system.folder / "unguarded"
    switch.touch()
    try:
        system.deploy("desk")
        run.settle(waits[500], "approve", input={"amount": 5})
        run.settle(waits[600], "reject", reason="fraud")
        assert run.output() == "Ok."
    finally:
        switch.unlink()
        system.deploy("desk")
    assert (tools(run), script.asked) == (["refund 5", "refund 7"], [1, 2, 3])
    assert "fraud" in script.output(1, 1)


@pytest.mark.parametrize(
    ("answer", "what"),
    [
        (call("catalogue", size=1_500_000), "the result of the tool `catalogue`"),
        (call("look_up", number=1_500_000 * "1"), "the model's answer"),
    ],
    ids=["tool", "model"],
)
def test_a_result_over_the_payload_limit_is_named(system: Served, server: Server, answer: Answer, what: str) -> None:
    run = system.send("desk", server.script(answer, "Ok.").prompt)
    error = run.until(lambda report: report["status"] == "failed")["errors"][-1]
    assert error["code"] == "limit", error
    assert what in error["message"] and "`limits.payload` is 1" in error["message"] and "raise that" in error["message"]


def test_an_approval_takes_nested_types_and_arguments_that_need_converting(system: Served, server: Server) -> None:
    order = {"number": 1, "status": "lost"}
    script = server.script(calls(call("reorder", orders=[order], day=None), call("refund", amount="7")), "Sent.")
    run = system.send("desk", script.prompt)
    waits = {wait["consumer"]: wait for wait in run.waits(2)}
    run.settle(waits["reorder"], "approve", input={"orders": [order, order | {"number": 2}], "day": "2027-03-01"})
    run.settle(waits["refund"], "approve")
    assert run.output() == "Sent."
    assert "sent [1, 2] on 2027-03-01" in script.output(1, 0) and script.output(1, 1) == "refunded 7"


def test_an_agent_inside_a_tool_is_checkpointed_counted_and_approved(system: Served, server: Server) -> None:
    inner = server.script(call("look_up", number=1), call("refund", amount=5), "The clerk has refunded it.")
    outer = server.script(call("delegate", input=inner.prompt), call("refund", amount=6), "Both are refunded.")
    run = system.send("desk", outer.prompt)
    run.settle(approvals(run, 1)[5], "approve", input={"amount": 4})
    run.has_written("refund 4")
    run.settle(approvals(run, 1)[6], "approve")
    assert run.output() == "Both are refunded."
    assert (inner.asked, outer.asked) == ([1, 2, 3], [1, 2, 3])
    assert tools(run) == ["look_up 1", "refund 4", "refund 6"]
    assert outer.output(1) == "The clerk has refunded it."
    assert (run.text(), run.usage()) == ("Both are refunded.", usage_of(6))


def test_the_usage_of_a_finished_inner_agent_outlasts_a_kill(system: Served, server: Server) -> None:
    inner = server.script(call("look_up", number=1), "It has shipped.")
    outer = server.script(call("delegate", input=inner.prompt), Answer("So it has.", gate="last"))
    run = system.send("desk", outer.prompt)
    run.kill_replica("last", "desk")
    assert run.output() == "So it has."
    assert (inner.asked, outer.asked, run.usage()) == ([1, 2], [1, 2, 2], usage_of(4))


def test_a_tool_can_ask_and_call_under_the_same_names_twice(system: Served, server: Server) -> None:
    script = server.script(call("confirm", what="size"), call("confirm", what="colour"), "Noted.")
    run = system.send("desk", script.prompt)
    run.settle(run.waits(1)[0], "answer", input="large")
    run.has_written("announce colour")
    run.settle(run.waits(1)[0], "answer", input="red")
    assert run.output() == "Noted."
    assert (script.output(1), script.output(2)) == ("size: large", "colour: red")
    assert tools(run) == ["announce size", "confirm size", "announce colour", "confirm colour"]
    assert (script.asked, run.usage()) == ([1, 2, 3], (5, 302, 32))


@pytest.mark.parametrize("tool", ["slow", "blocking"])
def test_a_waiting_tool_does_not_cut_off_one_that_works(system: Served, server: Server, tool: str) -> None:
    script = server.script(calls(call("confirm", what="size"), call(tool, gate="a")), "Noted.")
    run = system.send("desk", script.prompt)
    run.held_at("a")
    run.wait("question")
    run.open("a")
    run.settle(run.waits(1)[0], "answer", input="large")
    assert run.output() == "Noted."
    assert tools(run).count("slow a") == 1


def test_what_a_tool_changes_in_the_context_and_the_state_outlasts_a_wait(system: Served, server: Server) -> None:
    script = server.script(
        call("add", number=1), call("add", number=2), call("refund", amount=1), call("basket"), "Ok."
    )
    session = uuid.uuid4().hex
    run = system.send("desk", script.prompt, session=session)
    run.settle(run.waits(1)[0], "approve")
    assert run.output() == "Ok."
    assert script.output(4) == f"{session} has [1, 2], last 2"
    assert tools(run) == ["add 1", "add 2", "refund 1"]


def test_a_conversation_lasts_for_its_session(system: Served, server: Server) -> None:
    session = uuid.uuid4().hex
    first = server.script(call("look_up", number=1), call("refund", amount=1), "One.")
    run = system.send("desk", first.prompt, session=session)
    run.settle(run.waits(1)[0], "approve")
    run.output()
    failed = server.script(Answer(failures=[400]))
    system.send("desk", failed.prompt, session=session).ends("failed")
    system.deploy("desk")
    second, third, fourth, stranger = (server.script(text) for text in ("Two.", "Three.", "Four.", "Who?"))
    for script in (second, third, fourth):
        system.send("desk", script.prompt, session=session).output()
    system.send("desk", stranger.prompt, session=uuid.uuid4().hex).output()
    assert second.requests[0].said == [("user", first.prompt), ("assistant", "One."), ("user", second.prompt)]
    assert second.requests[0].outputs == first.requests[-1].outputs
    # The agent's table keeps two turns.
    assert [text for _, text in fourth.requests[0].said] == [
        second.prompt,
        "Two.",
        third.prompt,
        "Three.",
        fourth.prompt,
    ]
    assert [script.requests[0].system for script in (second, fourth)] == 2 * ["You are the desk."]
    assert stranger.requests[0].said == [("user", stranger.prompt)]


def test_sixty_calls_replay_after_a_wait(system: Served, server: Server) -> None:
    script = server.script(*(call("look_up", number=n) for n in range(58)), call("refund", amount=1), "Phew.")
    run = system.send("desk", script.prompt)
    run.settle(run.waits(1)[0], "approve")
    assert run.output() == "Phew."
    assert script.asked == list(range(1, 61))
    assert tools(run) == [*(f"look_up {n}" for n in range(58)), "refund 1"]
    assert run.usage() == usage_of(60)


def test_an_outage_is_retried_from_the_call_that_failed(system: Served, server: Server) -> None:
    script = server.script(
        Answer("Looking.", [("look_up", {"number": 1})]), Answer("It is here.", failures=["cut", 503])
    )
    run = system.send("desk", script.prompt)
    assert run.output() == "It is here."
    assert (script.asked, tools(run)) == ([1, 2, 2, 2], ["look_up 1"])
    assert (run.text(), run.usage()) == ("Looking.\n\nIt is here.", usage_of(2))


def test_an_mcp_tool_is_checkpointed_and_its_server_does_not_keep_the_task_alive(
    system: Served, server: Server
) -> None:
    system.start("stocked")
    steps = [[call("stock", item=item), call("refund", amount=1), call("stock", item=item * 2), "Ok."] for item in "ab"]
    scripts = [server.script(*each) for each in steps]
    runs = [system.send("stocked", script.prompt) for script in scripts]
    for run in runs:
        run.settle(run.waits(1)[0], "approve")
    assert [run.output() for run in runs] == ["Ok.", "Ok."]
    assert "7 of a" in scripts[0].output(1) and "7 of bb" in scripts[1].output(3)
    assert sorted((system.folder / "stock").read_text().split()) == ["a", "aa", "b", "bb"]
    system.stop("stocked")


@only_pydantic_ai
def test_a_deferred_call_is_a_question_beside_an_approval(system: Served, server: Server) -> None:
    script = server.script(calls(call("weigh", parcel="p-1"), call("refund", amount=1)), "Weighed.")
    run = system.send("desk", script.prompt)
    waits = {wait["cause"]: wait for wait in run.waits(2)}
    shown = {"tool": "weigh", "arguments": {"parcel": "p-1"}, "metadata": {"scale": 2}}
    assert waits["question"]["payload"] == shown
    run.settle(waits["question"], "answer", input={"kind": "box", "grams": 450})
    run.settle(waits["approve_call"], "approve")
    assert run.output() == "Weighed."
    assert "450" in script.output(1, 0)
    # The price of gpt-4o: $2.50 and $10 for a million tokens.
    assert run.report()["usage"]["cost"] == pytest.approx(2 * (100 * 2.5e-6 + 10 * 1e-5))


@only_openai_agents
def test_the_agent_that_was_handed_to_goes_on_behind_the_first_ones_guardrails(system: Served, server: Server) -> None:
    session = uuid.uuid4().hex
    first = server.script(call("transfer_to_billing"), call("refund", amount=1), "Billing here.")
    run = system.send("desk", first.prompt, session=session)
    run.settle(run.waits(1)[0], "approve")
    assert (run.output(), run.ledger()) == ("Billing here.", ["guardrail", "handoff", "refund 1"])
    second, third = server.script(call("transfer_to_desk"), "Desk again."), server.script("Still the desk.")
    rude = system.send("desk", f"{second.prompt}, you idiot", session=session).ends("failed")
    assert [(error["code"], "polite" in error["message"]) for error in rude["errors"]] == [("guardrail", True)]
    for script in (second, third):
        system.send("desk", script.prompt, session=session).output()
    systems = [request.system for request in second.requests + third.requests]
    assert systems == ["You are billing.", "You are the desk.", "You are the desk."]
