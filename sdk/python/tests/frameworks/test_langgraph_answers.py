"""An answer goes only to the question that the person saw, whatever has changed while they thought about it."""

import itertools

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

import muster
from frameworks.langgraph_model import Scripted, calling, tool_loop
from frameworks.langgraph_rig import Crash, Notes, Rig, single
from muster.integrations import current_task
from muster.integrations.langgraph import agent

REJECTED = muster.Permanent("fraud", code="rejected")
LOOK, REFUND = ("look", {"page": 1}), ("refund", {"amount": 500})
DECISIONS = pytest.mark.parametrize(("decision", "made"), [(REJECTED, []), ({"amount": 5}, ["refund 5"])])


class Waiting(Rig):
    """A trial that stops at its first question or approval."""

    def _perform(self, start, method, params):
        if method in ("ask", "approve"):
            raise Crash
        return super()._perform(start, method, params)


def across_deploy(old, new, answers, input="go"):
    """The old graph asks, and the new one gets the answers."""
    waiting, trial = Waiting(agent(old)), Rig(agent(new), answers=answers)
    with pytest.raises(Crash):
        waiting.run(input)
    trial._tasks, trial._checkpoints = waiting._tasks, waiting._checkpoints
    trial.result = trial.run(input, attempt=2).output
    return trial


def tools(done):
    @tool
    def look(page: int) -> str:
        """Reads a page."""
        done.append("look")
        return "seen"

    @tool
    def refund(amount: int) -> str:
        """Pays money back."""
        done.append(f"refund {amount}")
        return "paid"

    return [look, refund]


def shop(done, asks, *calls, mode="batched", model=None):
    middleware = HumanInTheLoopMiddleware(asks, interrupt_mode=mode)
    return create_agent(model or calling(*calls), tools(done), middleware=[middleware])


def shown(trial):
    return [each.target or each.question for each in trial.operations]


@DECISIONS
@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_a_decision_holds_when_the_approval_is_switched_off(mode, decision, made):
    done = []
    old, new = (shop(done, {"refund": asks}, REFUND, mode=mode) for asks in (True, False))
    trial = across_deploy(old, new, {"interrupt-1": decision})
    assert done == made
    assert ("paid" if made else "fraud") in trial.result


def test_two_equal_calls_keep_their_own_decisions():
    done = []
    old, new = (shop(done, {"refund": asks}, REFUND, REFUND) for asks in (True, False))
    trial = across_deploy(old, new, {"interrupt-1-1": REJECTED, "interrupt-1-2": REFUND[1]})
    assert (done, trial.result) == (["refund 500"], "The call was not made: fraud | paid")


def test_a_rejection_does_not_reach_an_equal_call_of_a_later_turn():
    done, model = [], Scripted(script=lambda messages: [REFUND] if len(messages) < 5 else ["end"])
    old, new = (shop(done, {"refund": asks}, model=model) for asks in (True, False))
    across_deploy(old, new, {"interrupt-1": REJECTED})
    assert done == ["refund 500"]


@pytest.mark.parametrize(
    ("before", "after", "answers"),
    [
        (["refund"], ["look"], [REJECTED, LOOK[1]]),
        (["look"], ["refund"], [LOOK[1], REJECTED]),
        (["refund"], ["look", "refund"], [REJECTED, LOOK[1]]),
    ],
)
def test_an_approval_that_moves_or_is_added_is_asked_for(before, after, answers):
    done = []
    old, new = (shop(done, dict.fromkeys(names, True), LOOK, REFUND) for names in (before, after))
    trial = across_deploy(old, new, {"interrupt-1": answers[0], "interrupt-2": answers[1]})
    assert (done, shown(trial)) == (["look"], [before[0], after[0]])


def test_a_decision_that_the_graph_no_longer_allows_fails_the_task():
    done = []
    old, new = (shop(done, {"refund": asks}, REFUND) for asks in (True, {"allowed_decisions": ["approve"]}))
    with pytest.raises(muster.Permanent, match="reject a call of `refund`, and the graph no longer allows"):
        across_deploy(old, new, {"interrupt-1": REJECTED})
    assert done == []


def with_own_tool_node(done, argument_of):
    def run_tools(state):
        (call,) = state["messages"][-1].tool_calls
        result = tools(done)[1].invoke(argument_of(call))
        return {"messages": [result if isinstance(result, ToolMessage) else HumanMessage(result)]}

    graph = StateGraph(MessagesState).add_node("think", lambda state: None).add_node("tools", run_tools)
    return graph.add_edge(START, "think").add_edge("think", "tools")


@DECISIONS
@pytest.mark.parametrize("has_tool_node", [True, False])
def test_a_decision_holds_when_the_breakpoint_is_removed(has_tool_node, decision, made):
    done = []
    graph = tool_loop(calling(REFUND), tools(done))
    new = graph if has_tool_node else with_own_tool_node(done, lambda call: call)
    across_deploy(graph.compile(interrupt_before=["tools"]), new, {"interrupt-1": decision})
    assert done == made


def test_a_rejection_that_cannot_be_passed_on_fails_the_task():
    done = []
    old = tool_loop(calling(REFUND), tools(done)).compile(interrupt_before=["tools"])
    with pytest.raises(muster.Permanent, match="reject a call of `refund`, and the graph has changed"):
        across_deploy(old, with_own_tool_node(done, lambda call: call["args"]), {"interrupt-1": REJECTED})
    assert done == []


@DECISIONS
@pytest.mark.parametrize("still_asks", [True, False])
def test_a_decision_holds_for_a_tool_that_asks_about_itself(still_asks, decision, made):
    done = []

    @tool
    def refund(amount: int) -> str:
        """Asks first."""
        allowed = {"allow_accept": True, "allow_edit": True, "allow_ignore": True}
        request = {"action": "refund", "args": {"amount": amount}}
        (response,) = interrupt([{"action_request": request, "config": allowed}])
        return "no" if response["type"] == "ignore" else tools(done)[1].invoke((response["args"] or request)["args"])

    old = tool_loop(calling(REFUND), [refund])
    trial = across_deploy(
        old, old if still_asks else tool_loop(calling(REFUND), tools(done)), {"interrupt-1": decision}
    )
    assert (done, shown(trial)) == (made, ["refund"])


def test_the_answer_to_a_removed_question_does_not_go_to_the_next():
    old = single(lambda state: {"notes": [interrupt("Send a mail?"), interrupt("Delete the account?")]}, Notes)
    new = single(lambda state: {"notes": [interrupt("Delete the account?")]}, Notes)
    trial = across_deploy(old, new, {"interrupt-1": "yes", "interrupt-2": "no"}, {})
    assert (trial.result, shown(trial)) == ({"notes": ["no"]}, ["Send a mail?", "Delete the account?"])


def test_a_question_that_changes_at_every_replay_fails_the_task_and_once_cures_it():
    clock, answers = itertools.count(), {f"interrupt-{n}": "yes" for n in (1, 2, 3)}
    trial = Rig(agent(single(lambda state: {"notes": [interrupt(f"Send {next(clock)}?")]}, Notes)), answers=answers)
    with pytest.raises(muster.Permanent, match=r"has changed each of the 3 times.*Send 3\?.*once"):
        trial.run({})
    assert shown(trial) == ["Send 0?", "Send 1?", "Send 2?"]

    async def cured(state):
        return {"notes": [interrupt(f"Send {await current_task().once('time', lambda: next(clock))}?")]}

    trial = Rig(agent(single(cured, Notes)), answers=answers)
    assert (trial.output({}), shown(trial)) == ({"notes": ["yes"]}, ["Send 4?"])


def test_a_question_that_is_asked_many_times_gets_each_of_its_answers():
    def node(state):
        value = {"question": "More?", "after": HumanMessage("hi", id=str(next(ids)))}
        return {"notes": [interrupt(value) for _ in range(10)]}

    ids = itertools.count()
    trial = Rig(agent(single(node, Notes)), answers={f"interrupt-{n + 1}": n for n in range(10)})
    assert trial.output({}) == {"notes": list(range(10))}
