"""Workflows in code with real processes, as async and as blocking handlers. The handlers are in `flows.py`.

`suspend_after` is 0, so a handler replays at every wait. Only the agent `patient` stays alive while it waits for calls.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from system import Run, System

MANIFEST = """
name = "flows"
leader = { replicas = 0 }

[limits]
suspend_after = "${SUSPEND_AFTER:-0s}"
heartbeat = "250ms"
dead_after = "2s"
lease = "2s"
operations = 30
signals = 3
nesting = 4

[agents.flow]
worker = [FLOWS, "KIND"]
calls = ["work", "undo", "price", "flow"]
config = { self = "flow" }
concurrency = 1
replicas = 0

[agents.patient]
worker = [FLOWS, "KIND"]
calls = ["work", "patient"]
config = { self = "patient" }
concurrency = 1
replicas = 0

[agents.strict]
worker = [FLOWS, "KIND"]
timeout = "2s"
max_attempts = 1

[agents.work]
worker = [FLOWS, "tool"]

[agents.undo]
worker = [FLOWS, "tool"]

[agents.outsider]
exec = ["true"]
replicas = 0

[agents.price]
worker = [FLOWS, "price"]
produces = "price@1"

[workflows.doomed]
steps = [{ id = "flow", agent = "flow" }, { id = "fail", agent = "work", input = FAILING }]

[workflows.urgent]
deadline = "4s"
steps = [{ id = "flow", agent = "flow" }]

[workflows.frugal]
token_budget = 500
steps = [{ id = "flow", agent = "flow" }]
"""
FLOWS = f"{json.dumps(sys.executable)}, {json.dumps(str(Path(__file__).with_name('flows.py')))}"
FAILING = '{ key = "{{ input.key }}", label = "last", fail = true }'


@pytest.fixture(scope="module", params=["awaiting", "blocking"])
def system(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[System]:
    system = System(tmp_path_factory.mktemp(request.param))
    manifest = MANIFEST.replace("KIND", request.param).replace("FAILING", FAILING).replace("FLOWS", FLOWS)
    system.write("muster.toml", manifest)
    system.write("later.toml", manifest.replace("price@1", "price@2").replace("operations = 30", "operations = 31"))
    for version, field in (("1.0.0", "amount"), ("2.0.0", "cents")):
        schema = {"type": "object", "required": [field], "properties": {field: {"type": "integer"}}}
        system.write(f"contracts/price/{version}.json", json.dumps(schema))
    system.write("contracts/price/1-to-2.json", json.dumps({"steps": [{"rename": "amount", "to": "cents"}]}))
    try:
        system.start_dev()
        system.start("leader")
        system.start("flow")
        system.start("patient", SUSPEND_AFTER="1h")
        yield system
        assert "Traceback" not in system.log() and "Warning" not in system.log(), system.log()
    finally:
        system.close()


@pytest.fixture
def deploying(system: System) -> Iterator[System]:
    """For a test that deploys `flow`. It is put back afterwards."""
    yield system
    system.deploy("flow")


def test_every_operation_works_and_is_a_step(system: System) -> None:
    run = system.play("everything")
    system.muster("runs", "signal", run.id, "paid", "--input", '{"cents": 7}')
    question = run.wait("question")
    assert (question["reason"], question["payload"]) == ("Which size?", [{"size": 1}])
    assert "$.size" in system.muster("runs", "answer", run.id, "--input", '{"size": "large"}', codes=(2,))
    system.muster("runs", "answer", run.id, "--input", '{"size": 3}')
    run.is_suspended_on("nap")
    system.muster("runs", "wake", run.id)
    assert run.output() == ["A", 3, 7, "B", "C", None]
    assert list(run.steps())[1:] == ["a", "size", "paid", "nap", "b", "c", "late"]


def test_operations_are_matched_by_name_and_a_name_used_again_gets_a_number(system: System) -> None:
    run = system.play("shuffled")
    assert run.output() == [{"a": "A", "b": "B", "c": "C"}, ["AGAIN", "AGAIN"]]
    assert sorted(run.ledger("work ")) == ["a", "again", "again", "b", "c"]
    assert {"again", "again.2"} <= run.steps().keys()


def test_a_deploy_adds_one_call_and_removes_another_while_runs_sleep(deploying: System) -> None:
    runs = [deploying.play("redeployed") for _ in range(2)]
    for run in runs:
        run.is_suspended_on("nap")
    deploying.deploy("flow", DEPLOYED="1")
    for run in runs:
        deploying.muster("runs", "wake", run.id)
        assert (run.output(), run.ledger("work ")) == (["ADDED", "KEPT"], ["removed", "kept", "added"])


def test_another_input_under_a_recorded_name_is_an_escalation_that_shows_both(system: System) -> None:
    run = system.play("unstable")
    shown = json.dumps(run.wait("changed_operation")["payload"])
    assert "id-1" in shown and "id-2" in shown
    run.resolve("changed_operation", "accept")
    assert (run.output(), run.ledger("work ")) == ("ID-1", ["id-1"])


def test_a_caught_failure_and_a_timeout_are_recorded_like_results(system: System) -> None:
    run = system.play("catching")
    run.is_suspended_on("go")
    run.open("charge")
    run.signal("late", "too late")
    run.signal("go")
    assert (run.output(), run.ledger("work ")) == ([["charge", "declined"], None], ["charge"])


def test_a_suspension_is_no_exception_and_a_call_in_finally_is_refused_while_it_unwinds(system: System) -> None:
    run = system.play("unwinding")
    run.is_suspended_on("go")
    assert (run.ledger("work "), "refused" in run.ledger()) == ([], True)
    run.signal("go", "gone")
    assert (run.output(), run.ledger("work ")) == ("gone", ["cleanup"])


@pytest.mark.parametrize("agent", ["flow", "patient"])
def test_a_parent_gives_way_to_its_children_with_a_concurrency_of_one(system: System, agent: str) -> None:
    assert system.play("recursive", agent).output() == 4


def test_a_branch_that_sleeps_suspends_nothing_while_another_works(system: System) -> None:
    run = system.play("half_asleep")
    run.until(lambda report: report["suspended"])
    # A whole run of another agent is time enough for a wrong suspension.
    system.play("shuffled", "patient").output()
    run.open("busy")
    run.is_suspended_on("nap")
    assert run.ledger() == ["start 1", "at busy", "passed", "suspended True"]
    system.muster("runs", "wake", run.id)
    run.ends("complete")


def test_first_records_its_winner_and_cancels_the_rest(system: System) -> None:
    run = system.play("racing")
    run.has_written("work slow")
    run.signal("b", 2)
    run.until(lambda report: [each["step"] for each in report["suspended"]] == ["a.2"])
    run.open("slow")
    run.signal("a", 1)
    assert run.output() == ["b", 1, 2, 1]
    assert [run.steps()[name] for name in ("a", "slow")] == ["cancelled", "cancelled"]


def test_a_suspension_is_no_attempt_no_crash_and_no_time_spent(system: System) -> None:
    run = system.play("dozing", "strict")
    assert (run.output(), set(run.ledger())) == (1, {"start 1"})
    assert len(run.ledger()) > 1


def test_a_retry_of_the_handler_does_not_ask_again(system: System) -> None:
    run = system.play("flaky")
    assert (run.output(), run.ledger("work ")) == (["A", 2], ["a"])


def test_a_second_live_copy_of_the_handler_joins_its_operations(system: System) -> None:
    run = system.play("gated", "patient")
    run.has_written("at middle")
    system.processes["patient"].send_signal(signal.SIGSTOP)
    try:
        system.start("patient", label="second", SUSPEND_AFTER="1h")
        run.has_written("at middle", times=2)
        run.open("middle")
    finally:
        system.processes["patient"].send_signal(signal.SIGCONT)
    assert (run.output(), run.ledger("work ")) == (["A", "B"], ["a", "b"])
    system.stop("second")


def test_an_uncaught_failed_call_is_permanent(system: System) -> None:
    run = system.play("careless")
    assert run.ends("failed")["errors"][-1]["code"] == "declined"
    assert (run.ledger("work "), set(run.ledger("start "))) == (["a"], {"1"})


def test_two_branches_with_one_name_are_told_apart_by_input(system: System) -> None:
    run = system.play("namesakes")
    assert (run.output(), sorted(run.ledger("work "))) == (["A", "B"], ["a", "b"])


def test_a_resume_counts_usage_once_and_emits_nothing_again_but_repeats_other_effects(system: System) -> None:
    run = system.play("talkative")
    command = [system.program, "runs", "watch", run.id, "--stream"]
    with subprocess.Popen(command, cwd=system.folder, env=system.env, stdout=subprocess.PIPE, text=True) as watch:
        assert watch.stdout and watch.stdout.readline()
        run.signal("go")
        run.is_suspended_on("end")
        run.signal("end")
        events = [json.loads(line) for line in watch.stdout]
    assert "".join(event.get("chunk") or "" for event in events) == "thoughtonetwotwo"
    usage = run.ends("complete")["usage"]
    assert [usage[key] for key in ("calls", "input_tokens", "output_tokens", "cost")] == [4, 130, 3, 0.75]
    assert (run.ledger().count("thought"), len(run.ledger("start ")) > 1) == (1, True)


@pytest.mark.parametrize("is_removed", [False, True])
def test_operations_left_open_or_removed_are_cancelled_and_undo_stays_owed(deploying: System, is_removed: bool) -> None:
    run = deploying.play("hasty", "doomed")
    run.is_suspended_on("left open")
    if is_removed:
        deploying.deploy("flow", DEPLOYED="1")
    run.signal("go")
    assert run.ends("failed")["suspended"] == []
    assert (run.steps()["flow"], run.steps()["left open"]) == ("complete", "cancelled")
    assert run.ledger("undo ") == ["done=DONE"]


def test_a_stored_result_is_read_through_its_contract_and_migrations(deploying: System) -> None:
    run = deploying.play("pricing")
    run.is_suspended_on("go")
    deploying.deploy("flow", manifest="later.toml", DEPLOYED="1")
    run.signal("go")
    assert (run.output(), run.ledger("work ")) == ({"cents": 5}, ["price"])


def test_a_result_that_does_not_fit_escalates_and_is_kept_for_the_fixed_handler(deploying: System) -> None:
    run = deploying.play("misreading")
    assert run.wait("unreadable_result")["mismatches"][0]["expected"] == "integer"
    deploying.deploy("flow", DEPLOYED="1")
    run.resolve("unreadable_result", "retry")
    assert (run.output(), run.ledger("work ")) == ("A", ["a"])


def test_no_call_is_made_twice_after_kill_9_of_the_agent_and_the_leader(system: System) -> None:
    alive, suspended = system.play("long_call", "patient"), system.play("long_call")
    for run in (alive, suspended):
        run.has_written("work b")
    for name in ("leader", "flow", "patient"):
        system.stop(name, signal.SIGKILL)
    alive.open("b")
    system.start("leader")
    system.start("flow")
    system.start("patient", SUSPEND_AFTER="1h")
    suspended.open("b")
    for run in (alive, suspended):
        assert (run.output(), run.ledger("work ")) == (["A", "B", "C"], ["a", "b", "c"])


def test_undo_runs_last_first_on_a_failure_a_cancel_and_a_deadline(system: System) -> None:
    late, failed, cancelled = system.play("booking", "urgent"), system.play("booking"), system.play("booking")
    failed.signal("go")
    cancelled.is_suspended_on("go")
    system.http(f"/runs/{cancelled.id}/cancel", {})
    cancelled.ends("cancelled")
    assert [run.ends("failed")["errors"][-1]["code"] for run in (failed, late)] == ["off", "deadline"]
    assert failed.ledger("undo ") == cancelled.ledger("undo ") == ["c=C", "b=B", "a=A"]
    # On a slow machine, the deadline may come before the last call has ended.
    done = [label for label in "cba" if late.steps().get(label) == "complete"]
    assert late.ledger("undo ") == [f"{label}={label.upper()}" for label in done]


@pytest.mark.parametrize(("action", "undone"), [("retry", "cbba"), ("accept", "cba"), ("fail", "cba")])
def test_an_undo_that_fails_is_an_escalation(system: System, action: str, undone: str) -> None:
    run = system.play("booking", stubborn="b")
    run.signal("go")
    run.wait("undo_failed")
    assert run.ledger("undo ") == ["c=C", "b=B"]
    system.muster("runs", "retry", run.id, codes=(1, 2))
    run.open("b")
    run.resolve("undo_failed", action)
    run.ends("failed")
    assert "".join(line[0] for line in run.ledger("undo ")) == undone


def retry(run: Run) -> Run:
    done = run.system.run(run.system.program, "runs", "retry", run.id, "--json")
    return Run(run.system, json.loads(done.stdout)["run_id"], run.key)


def test_runs_retry_reuses_calls_but_not_those_that_were_undone(system: System) -> None:
    run = system.play("retried")
    run.ends("failed")
    run.open("fixed")
    assert retry(run).output() == ["KEPT", "UNDONE", "FIXED"]
    assert run.ledger("work ") == ["kept", "undone", "fixed", "undone", "fixed"]


def test_a_bad_operation_is_refused_by_name_and_the_handler_goes_on(system: System) -> None:
    run = system.play("invalid")
    codes, messages = zip(*run.output(), strict=True)
    assert codes == 2 * ("refused",) + 5 * ("invalid_operation",)
    for message, word in zip(messages, ["outsider", "outsider", "soon", "negative", "128", "mute", "16"], strict=True):
        assert word in message
    assert run.ledger("work ") == []


def test_one_operation_over_the_limit_fails_the_run_and_loses_nothing(system: System) -> None:
    run = system.play("endless", "patient")
    error = run.ends("failed")["errors"][-1]
    assert (error["code"], "limits.operations" in error["message"]) == ("limit", True)
    system.deploy("leader", manifest="later.toml")
    try:
        assert (retry(run).output(), len(run.ledger("work "))) == ("ONE MORE", 31)
    finally:
        system.deploy("leader")


def test_calls_end_at_the_limit_of_nesting_and_at_the_token_budget(system: System) -> None:
    assert system.play("bottomless").ends("failed")["errors"][-1]["code"] == "limit"
    assert system.play("spendthrift", "frugal").ends("failed")["errors"][-1]["code"] == "token_budget"


def test_a_signal_over_the_limit_or_to_an_ended_run_is_refused(system: System) -> None:
    run = system.play("gated", "patient")
    for number in range(3):
        run.signal("unread", number)
    assert "limits.signals" in system.muster("runs", "signal", run.id, "unread", codes=(1, 2))
    run.open("middle")
    run.ends("complete")
    assert "complete" in system.muster("runs", "signal", run.id, "unread", codes=(1, 2))
