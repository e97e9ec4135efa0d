"""What a worker keeps in its session, and the approvals that it asks for."""

import json

import pytest
from system import System

import muster
from muster.testing import Trial

AGENT = """
import muster

@muster.agent
def talker(task: muster.Task[dict]) -> object:
    asked = task.input
    if "pay" in asked:
        schema = {"type": "object", "properties": {"amount": {"type": "number"}}}
        try:
            return task.approve("pay", "bank.pay", {"amount": asked["pay"]}, schema=schema)
        except muster.CallFailed as failed:
            return [failed.code, str(failed)]
    before = task.recall("seen", "nothing")
    task.once("seen", lambda: "something")
    task.add_turn("replaced")
    task.add_turn(asked["say"] * asked.get("times", 1))
    if asked.get("fail"):
        raise muster.Permanent("asked to fail")
    lengths = [[turn[0], len(turn)] for turn in task.history()]
    return {"all": lengths, "last": [turn[0] for turn in task.history(last=1)], "seen": [before, task.recall("seen")]}

talker.serve()
"""


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    system = System(tmp_path_factory.mktemp("history"))
    system.write("agent.py", AGENT)
    worker = "worker = ['python3', 'agent.py']"
    system.write("muster.toml", f"name = 'history'\n[agents.long]\n{worker}\n[agents.short]\n{worker}\nhistory = 2")
    system.start_dev()
    yield system
    system.close()


def say(system, agent, session, **input):
    options = ["--session", session] if session else []
    return json.loads(system.run(system.program, "run", agent, "--input", json.dumps(input), "--json", *options).stdout)


def test_each_agent_has_the_turns_of_its_own_successful_runs_in_the_session(system):
    first = say(system, "long", "s", say="a")["output"]
    assert first == {"all": [], "last": [], "seen": ["nothing", "something"]}
    say(system, "long", "s", say="b", times=100_000)
    assert say(system, "long", "s", say="x", fail=True)["status"] == "failed"
    say(system, "long", "other", say="y")
    assert say(system, "long", None, say="z")["output"]["all"] == []
    for letter in "defghijklm":
        short = say(system, "short", "s", say=letter)["output"]
    assert short["all"] == [["k", 1], ["l", 1]]
    last = say(system, "long", "s", say="c")["output"]
    assert (last["all"], last["last"]) == ([["a", 1], ["b", 100_000]], ["b"])

    system.muster("forget", "--session", "s", "--yes")
    assert say(system, "long", "s", say="n")["output"]["all"] == []


def test_a_turn_that_the_history_cannot_hold_fails_its_task_and_harms_no_other(system):
    say(system, "long", "large", say="a")
    report = say(system, "long", "large", say="b", times=5 << 20)
    assert (report["status"], report["errors"][0]["code"]) == ("failed", "limit")
    assert say(system, "long", "large", say="c")["output"]["all"] == [["a", 1]]


def test_a_person_edits_or_rejects_what_a_handler_wants_approved(system):
    edited, rejected = (system.submit("long", {"pay": 500}) for _ in range(2))
    wait = edited.wait("approve_call")
    assert (wait["kind"], wait["consumer"], wait["payload"]) == ("approval", "bank.pay", {"amount": 500})
    assert "$.amount" in system.muster("runs", "approve", edited.id, "--input", '{"amount": "x"}', codes=(2,))
    system.http(f"/waits/{wait['id']}/approve", {"input": {"amount": 80}})
    system.http(f"/waits/{rejected.wait('approve_call')['id']}/reject", {"reason": "too much"})
    assert edited.output() == {"amount": 80}
    code, message = rejected.output()
    assert code == "rejected" and "too much" in message


def test_a_trial_keeps_turns_and_answers_approvals():
    @muster.agent
    async def talker(task: muster.AsyncTask[str]) -> object:
        task.add_turn(task.input)
        return [await task.history(last=2), await task.approve("pay", "bank.pay", 5), await task.recall("none", 7)]

    trial = Trial(talker, history=["a", "b"], answers={"pay": lambda amount: amount - 1})
    trial.run("c")
    assert trial.run("d").output == [["b", "c"], 4, 7]
    assert (trial.history, trial.operations[0].target) == (["a", "b", "c", "d"], "bank.pay")
