"""Graphs of every shape, in a `Trial`. A trial that is cut at a write and run again stands for a crash."""

import asyncio
import itertools
import json
import operator
import os
import re
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphInterrupt
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime, create_react_agent
from langgraph.types import Command, Interrupt, RetryPolicy, Send, interrupt
from pydantic import BaseModel

import muster
from frameworks.langgraph_model import Refused, Scripted, calling, tool_loop
from frameworks.langgraph_rig import Notes, Rig, single
from muster.integrations import current_task
from muster.integrations.langgraph import agent
from muster.integrations.langgraph._values import Values
from muster.testing import Trial, Usage

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
REJECTED = muster.Permanent("too much", code="rejected")


def echo(done):
    def script(messages):
        done.append(f"model {messages[-1].text}")
        return [messages[-1].text, "!"]

    return Scripted(script=script)


def refund_tool(done):
    @tool
    def refund(amount: int) -> str:
        """Pays money back."""
        done.append(amount)
        return f"refunded {amount}"

    return refund


def two_refunds():
    return calling(("refund", {"amount": 1}), ("refund", {"amount": 2}))


# Each of these makes a graph that takes text, and that writes each of its calls into `done`.


def loop_of_tools(done):
    return tool_loop(two_refunds(), [refund_tool(done)])


def prebuilt(done):
    return create_react_agent(two_refunds(), [refund_tool(done)], checkpointer=InMemorySaver())


def langchain_agent(done):
    return create_agent(two_refunds(), [refund_tool(done)])


def calls_in_one_node(done):
    model = echo(done)

    def node(state):
        first = model.invoke("a").text
        second = "".join((model | StrOutputParser()).stream(first))
        return {"messages": [model.invoke(second + refund_tool(done).invoke({"amount": 1}))]}

    return single(node)


def blocking_calls_on_the_loop(done):
    inner = calls_in_one_node(done).compile()

    async def node(state):
        return inner.invoke(state)

    return single(node)


def fan_out(done):
    model = echo(done)

    class State(MessagesState):
        notes: Annotated[list, operator.add]

    async def branch(word):
        return {"notes": ["".join([chunk.text async for chunk in model.astream(word)])]}

    graph = StateGraph(State).add_node("branch", branch)
    graph.add_node("join", lambda state: {"messages": [AIMessage(" ".join(state["notes"]))]})
    return graph.add_conditional_edges(START, lambda _: [Send("branch", each) for each in "abc"]).add_edge(
        "branch", "join"
    )


def subgraphs_in_tools(done):
    model = echo(done)
    inner = single(lambda state: {"messages": [model.invoke(state["messages"])]}).compile()

    @tool
    def delegate(word: str, runtime: ToolRuntime) -> str:
        """Asks another agent."""
        return inner.invoke({"messages": [word]}, runtime.config)["messages"][-1].text

    return tool_loop(calling(("delegate", {"word": "a"}), ("delegate", {"word": "b"})), [delegate])


def functional(done):
    model = echo(done)

    @task
    def shout(word):
        return model.invoke(word).text

    @entrypoint()
    def flow(text):
        return model.invoke(" ".join(each.result() for each in [shout("a"), shout("b")])).text

    return flow


@pytest.mark.parametrize(
    ("make", "output", "model_calls"),
    [
        (loop_of_tools, "refunded 1 | refunded 2", 2),
        (prebuilt, "refunded 1 | refunded 2", 2),
        (langchain_agent, "refunded 1 | refunded 2", 2),
        (calls_in_one_node, "a!!refunded 1!", 3),
        (blocking_calls_on_the_loop, "a!!refunded 1!", 3),
        (fan_out, "a! b! c!", 3),
        (subgraphs_in_tools, "a! | b!", 4),
        (functional, "a! b!!", 3),
    ],
)
def test_a_crash_at_any_write_changes_neither_the_output_nor_the_text_nor_the_usage(make, output, model_calls):
    calls = []
    whole = Rig(agent(make(calls)))
    assert whole.output("go") == output
    assert whole.usage == Usage(model_calls, 10 * model_calls, 3 * model_calls)
    assert whole.progress == []
    for crash_at in range(1, whole.writes + 1):
        done = []
        trial = Rig(agent(make(done)), crash_at=crash_at)
        assert trial.output("go") == output, crash_at
        assert trial.texts == sorted("".join(whole.chunks).split("\n\n")), crash_at
        assert trial.tokens == [10] * model_calls, crash_at
        assert set(done) == set(calls)
        if make in (calls_in_one_node, blocking_calls_on_the_loop):
            assert len(done) <= len(calls) + 1, crash_at
    done.clear()
    assert trial.run("go", attempt=3).output == output
    assert done == []


def test_a_tool_that_finishes_after_its_neighbour_has_failed_does_not_run_again():
    done, has_failed = [], threading.Event()

    @tool
    async def slow() -> str:
        """Ends after the other."""
        await asyncio.to_thread(has_failed.wait, 60)
        await asyncio.sleep(0.05)
        done.append("slow")
        return "slow"

    @tool
    def flaky() -> str:
        """Fails once."""
        if not has_failed.is_set():
            has_failed.set()
            raise ConnectionError("no route")
        return "flaky"

    trial = Trial(agent(tool_loop(calling(("slow", {}), ("flaky", {})), [slow, flaky])))
    with pytest.raises(muster.Retryable, match="no route"):
        trial.run("go")
    assert done == ["slow"]
    assert trial.run("go", attempt=2).output == "slow | flaky"
    assert done == ["slow"]


def test_a_retry_policy_asks_the_model_again_and_keeps_the_result_of_a_tool():
    answers, done = iter(["no JSON", '{"ok": 1}']), []
    chain = Scripted(script=lambda _: [next(answers)]) | JsonOutputParser()

    def node(state):
        return {"notes": [refund_tool(done).invoke({"amount": 1}), chain.invoke("go")]}

    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)
    assert Trial(agent(single(node, Notes, retry_policy=policy))).run({}).output == {"notes": ["refunded 1", {"ok": 1}]}
    assert done == [1]


def test_calls_side_by_side_stream_one_after_another():
    first_has_begun, second_has_ended = threading.Event(), threading.Event()

    def script(messages):
        yield f"{messages[0].text} begins"
        if messages[0].text == "first":
            first_has_begun.set()
            assert second_has_ended.wait(60)
        yield " and ends"

    model = Scripted(script=script)

    def second(state):
        assert first_has_begun.wait(60)
        model.invoke("second")
        model.invoke("hidden", {"tags": ["nostream"]})
        second_has_ended.set()

    graph = single(lambda state: {"messages": [model.invoke("first")]}).add_node(second).add_edge(START, "second")
    trial = Trial(agent(graph))
    trial.run("go")
    assert "".join(trial.chunks) == "first begins and ends\n\nsecond begins and ends"
    assert trial.usage.calls == 3


def test_a_model_that_does_not_stream_sends_its_text_whole_and_stream_false_sends_none():
    model = echo([]).model_copy(update={"disable_streaming": True})
    for stream, chunks in [(True, ["go!"]), (False, [])]:
        trial = Trial(agent(tool_loop(model, []), stream=stream))
        assert trial.run("go").output == "go!"
        assert (trial.chunks, trial.usage.calls) == (chunks, 1)


def test_a_nodes_own_checkpoint_keeps_its_text_and_usage_when_the_node_is_skipped():
    async def node(state):
        async def work():
            current_task().record_usage(input_tokens=5)
            return (await echo([]).ainvoke("own")).text

        return {"notes": [await current_task().once("own", work)]}

    trial = Rig(agent(single(node, Notes)))
    for attempt in (1, 2):
        assert trial.run({}, attempt=attempt).output == {"notes": ["own!"]}
        assert (trial.texts, trial.tokens) == (["own!"], [5, 10])


def test_a_skipped_nodes_change_to_the_session_state_is_kept():
    graph = single(lambda state: current_task().session_state.update(plan="gold"))
    for crash_at in range(1, 8):
        trial = Rig(agent(graph), crash_at=crash_at)
        trial.output("go")
        assert trial.session_state == {"plan": "gold"}
    assert trial.writes < crash_at


def test_two_live_copies_of_a_task_agree_on_one_history():
    together, draws = threading.Barrier(2), itertools.count()

    def draw(state):
        if (number := next(draws)) == 0:
            together.wait(60)
            assert second.result(60)
        return {"notes": [number]}

    graph = single(draw, Notes).add_conditional_edges("node", lambda state: "node" if len(state["notes"]) < 3 else [])
    stalled, other = Trial(agent(graph)), Trial(agent(graph))
    stalled._tasks = other._tasks = 1
    other._checkpoints = stalled._checkpoints

    def take_over():
        together.wait(60)
        return other.run({}, attempt=2).output

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(take_over)
        assert stalled.run({}, attempt=2).output == second.result() == {"notes": [1, 2, 3]}
    assert other.run({}, attempt=3).output == {"notes": [1, 2, 3]}


@pytest.mark.parametrize("make", [tool_loop, create_react_agent, create_agent])
def test_storage_grows_with_the_steps_and_not_with_their_square(make):
    def stored_bytes(calls):
        def script(messages):
            return [os.urandom(500).hex(), *([("refund", {"amount": 1})] if len(messages) < 2 * calls - 1 else [])]

        trial = Rig(agent(make(Scripted(script=script), [refund_tool([])])))
        trial.run("go")
        assert trial.usage.calls == calls
        return trial.stored_bytes()

    assert stored_bytes(60) < 11.5 * stored_bytes(6)


def test_values_come_back_as_they_were_and_share_their_parts():
    serde, values = JsonPlusSerializer(), Values()
    text = "é" * 100_000
    shapes = [text, list(range(20_000)), {str(n): [text, {n: n}] for n in range(3)}, Send("node", {"text": text}), []]
    numbers = [values.add(serde, each) for each in shapes]
    loaded = Values()
    loaded.load(json.loads(json.dumps(values.take_new())))
    assert [loaded.get(serde, number) for number in numbers] == shapes
    for longer in (text + "!", [*range(20_000), 1]):
        loaded.add(serde, longer)
    assert len(json.dumps(loaded.take_new())) < 4000
    with pytest.raises(NotImplementedError, match="pickle"):
        loaded.get(serde, loaded.number("whole", "pickle", "gARLAS4="))


def test_a_node_asks_twice_and_repeats_neither_its_model_call_nor_its_operation():
    done = []

    async def node(state):
        draft = (await echo(done).ainvoke("draft")).text
        receipt = await current_task().call("charge", "pay", 5)
        return {"notes": [draft, receipt, interrupt("First?"), interrupt({"draft": draft})]}

    for crash_at in range(1, 14):
        trial = Rig(
            agent(single(node, Notes)),
            answers={"interrupt-1": None, "interrupt-2": 2},
            targets={"pay": "r"},
            crash_at=crash_at,
        )
        done.clear()
        assert trial.output({}) == {"notes": ["draft!", "r", None, 2]}
        assert [(each.name, each.question, each.input) for each in trial.operations] == [
            ("charge", None, 5),
            ("interrupt-1", "First?", None),
            ("interrupt-2", "The graph needs an answer to go on.", {"draft": "draft!"}),
        ]
    assert trial.writes < crash_at
    assert done == ["model draft"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_each_tool_of_a_node_gets_the_answers_to_its_own_questions(is_nested):
    done = []

    def confirm(word):
        return f"{interrupt({'word': word})} {interrupt({'word': word.upper()})}"

    inner = entrypoint()(confirm)

    @tool
    def ask(word: str) -> str:
        """Asks twice."""
        done.append(answer := inner.invoke(word) if is_nested else confirm(word))
        return answer

    graph = tool_loop(calling(*(("ask", {"word": word}) for word in "abc")), [ask])
    trial = Trial(agent(graph), answers={f"interrupt-{n}": lambda shown: shown["word"] for n in range(1, 7)})
    assert trial.run("go").output == "a A | b B | c C"
    assert sorted(done) == ["a A", "b B", "c C"]


def test_a_node_that_never_takes_its_answer_fails_the_run():
    def node(state):
        raise GraphInterrupt([Interrupt("Go on?")])

    with pytest.raises(muster.Permanent, match="stopped again"):
        Trial(agent(single(node)), answers={"interrupt-1": True}).run("go")


def test_an_interrupt_in_the_functional_api():
    @task
    def ask(question):
        return interrupt(question)

    @entrypoint()
    async def flow(text):
        """Asks a person."""
        return [await ask(text), interrupt("Sure?")]

    assert Trial(agent(flow), answers={"interrupt-1": "a", "interrupt-2": "b"}).run("Who?").output == ["a", "b"]


def approving(kind, done):
    model = calling(*(("refund", {"amount": amount}) for amount in (1, 2, 3)))
    if kind == "interrupt_before":
        return tool_loop(model, [refund_tool(done)]).compile(interrupt_before=["tools"])
    if kind == "prebuilt":
        return create_react_agent(model, [refund_tool(done)], interrupt_before=["tools"])
    middleware = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=kind)
    return create_agent(model, [refund_tool(done)], middleware=[middleware])


@pytest.mark.parametrize("kind", ["interrupt_before", "prebuilt", "batched", "per_call"])
def test_tool_calls_are_approved_edited_and_rejected_one_by_one(kind):
    def decide(arguments):
        return {1: arguments, 2: {"amount": 20}, 3: REJECTED}[arguments["amount"]]

    done = []
    names = [f"interrupt-1-{n}" if kind == "batched" else f"interrupt-{n}" for n in (1, 2, 3)]
    trial = Trial(agent(approving(kind, done)), answers=dict.fromkeys(names, decide))
    output = trial.run("go").output
    assert sorted(done) == [1, 20]
    assert "refunded 20" in output and "too much" in output
    assert [(each.kind, each.target) for each in trial.operations] == [("approve", "refund")] * 3


def test_the_requests_of_an_agent_inbox_are_approvals():
    allowed = {"allow_accept": True, "allow_edit": True, "allow_ignore": True, "allow_respond": False}
    requests = [{"action_request": {"action": "send", "args": {"to": to}}, "config": allowed} for to in "abc"]
    answers = {"interrupt-1-1": {"to": "a"}, "interrupt-1-2": {"to": "z"}, "interrupt-1-3": REJECTED}
    trial = Trial(agent(single(lambda state: {"notes": interrupt(requests)}, Notes)), answers=answers)
    assert trial.run({}).output["notes"] == [
        {"type": "accept", "args": None},
        {"type": "edit", "args": {"action": "send", "args": {"to": "z"}}},
        {"type": "ignore", "args": None},
    ]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("breakpoint", [{"interrupt_before": ["send"]}, {"interrupt_after": ["node"]}])
def test_no_crash_gets_a_graph_past_a_breakpoint_without_its_approval(breakpoint, is_nested):
    done = []
    graph = single(lambda state: {"notes": [1]}, Notes).add_node("send", lambda state: done.append("sent"))
    graph = graph.add_edge("node", "send").compile(**breakpoint)
    served = agent(single(graph, Notes) if is_nested else graph)
    whole = Rig(served, answers={"interrupt-1": lambda arguments: arguments})
    assert whole.output({"notes": []}) == {"notes": [1]}
    assert [each.input for each in whole.operations] in ([{"before": "send"}], [{"after": "node"}])
    assert done.pop() == "sent"
    for crash_at in range(1, whole.writes + 1):
        trial = Rig(served, answers={"interrupt-1": REJECTED}, crash_at=crash_at)
        with pytest.raises(muster.Permanent, match="too much"):
            trial.output({"notes": []})
        assert done == []


@dataclass
class Ticket:
    text: str
    customer: str


class Verdict(BaseModel):
    reply: str


def test_the_input_the_output_and_the_context_can_be_changed():
    def node(state, config, runtime):
        return {
            "messages": [AIMessage(f"{state['messages'][0].text} {runtime.context} {config['configurable']['tone']}")]
        }

    def verdict(state) -> Verdict:
        return Verdict(reply=state["messages"][-1].text)

    served = agent(
        single(node),
        input=Ticket,
        graph_input=lambda task: {"messages": [task.input.text]},
        context=lambda task: task.input.customer,
        config={"configurable": {"tone": "kindly"}},
        output=verdict,
    )
    assert Trial(served).run(Ticket("help", "ann")).output == {"reply": "help ann kindly"}
    with pytest.raises(muster.Permanent, match="customer"):
        Trial(served).run({"text": "help"})


def test_an_object_gives_the_whole_state_and_text_gives_the_structured_response():
    state = Trial(agent(tool_loop(echo([]), []))).run({"messages": [{"role": "user", "content": "hi"}]}).output
    assert [(each["type"], each["content"]) for each in state["messages"]] == [("human", "hi"), ("ai", "hi!")]
    structured = create_agent(calling(("Verdict", {"reply": "yes"})), response_format=Verdict)
    assert Trial(agent(structured)).run("hi").output == {"reply": "yes"}


def failing(error):
    def script(messages):
        raise error

    return tool_loop(Scripted(script=script), [])


def with_status(status):
    return type("StatusError", (Exception,), {"status_code": status})("no")


@pytest.mark.parametrize(
    ("graph", "input", "failure", "message"),
    [
        (failing(Refused("bad request")), "hi", muster.Permanent, "Refused: bad request"),
        (failing(with_status(401)), "hi", muster.Permanent, "StatusError"),
        (failing(with_status(429)), "hi", muster.Retryable, "StatusError"),
        (failing(with_status(503)), "hi", muster.Retryable, "StatusError"),
        (single(lambda state: None).add_edge("node", "node"), "hi", muster.Permanent, "recursion limit"),
        (single(lambda state: 5), "hi", muster.Permanent, "InvalidUpdateError"),
        (single(lambda state: {"notes": [threading.Lock()]}, Notes), {}, muster.Permanent, "cannot be stored"),
        (single(lambda state: None, Notes), "hi", muster.Permanent, "takes an object with some of the keys notes"),
        (single(lambda state: None), {"mesages": []}, muster.Permanent, "takes text, or an object"),
        (single(lambda state: None), {"messages": [{"text": "hi"}]}, muster.Permanent, "role"),
    ],
)
def test_only_an_error_that_a_retry_may_cure_is_retried(graph, input, failure, message):
    with pytest.raises(failure, match=message):
        Trial(agent(graph, config={"recursion_limit": 5})).run(input)


@pytest.mark.parametrize("error", [with_status(401), with_status(503), ConnectionError("no route")])
def test_only_the_error_of_a_model_is_a_model_error(error):
    def node(state):
        raise error

    for graph, code in [(failing(error), "model_error"), (single(node), "agent_error")]:
        with pytest.raises(muster.Failure) as raised:
            Trial(agent(graph)).run("hi")
        assert raised.value.code == code


def test_an_emoji_whose_halves_come_in_two_chunks_is_whole_in_the_output():
    model = Scripted(script=lambda _: ["a\ud83d", "\ude00b"])
    assert Trial(agent(tool_loop(model, []))).run("hi").output == "a\U0001f600b"


def test_the_graph_stays_as_it_was_and_works_outside_a_task():
    own, done = InMemorySaver(), []
    graph = loop_of_tools(done).compile(checkpointer=own, interrupt_before=["tools"])
    Trial(agent(graph), answers={f"interrupt-{n}": lambda arguments: arguments for n in (1, 2)}).run("go")
    assert graph.checkpointer is own and not own.storage
    config = {"configurable": {"thread_id": "1"}}
    asyncio.run(graph.ainvoke({"messages": ["go"]}, config))
    assert Counter(done) == {1: 1, 2: 1}
    asyncio.run(graph.ainvoke(None, config))
    assert Counter(done) == {1: 2, 2: 2}
    assert [chunk.text for chunk in echo([]).stream("a")][:2] == ["a", "!"]


def test_an_interrupt_outside_a_task_takes_langgraphs_own_answer():
    graph = single(lambda state: {"notes": [interrupt("Age?", response_schema=int)]}, Notes).compile(InMemorySaver())
    agent(graph)
    config = {"configurable": {"thread_id": "1"}}
    assert graph.invoke({}, config)["__interrupt__"][0].value == "Age?"
    assert graph.invoke(Command(resume="41"), config) == {"notes": [41]}


def test_the_description_and_a_wrong_argument():
    @entrypoint()
    def flow(text):
        """Sorts the mail."""

    described = single(lambda state: None).compile().with_config(metadata={"description": "Helps."})
    handlers = [agent(each)._handlers["task"] for each in (flow, described, single(lambda state: None))]
    assert [each.function.__doc__ for each in handlers] == ["Sorts the mail.", "Helps.", None]
    with pytest.raises(TypeError, match="takes a `StateGraph`"):
        agent(echo([]))
    with pytest.raises(TypeError, match="`context` must be a function of the task"):
        agent(flow, context={"user": 1})


def test_the_first_example_of_the_guide(project):
    guide = (Path(__file__).parents[4] / "docs/guides/langgraph.md").read_text()
    program, manifest, session = (
        re.search(rf"```{kind}\n(.*?)```", guide, re.S)[1] for kind in ("python", "toml", "console")
    )
    project.write("agent.py", program)
    project.write("muster.toml", manifest)
    project.env["PATH"] = os.pathsep.join([str(project.program.parent), str(Path(sys.executable).parent), os.defpath])
    commands = [line.removeprefix("$ ") for line in session.splitlines() if line.startswith("$ ")]
    done = project.run("sh", "-ec", "\n".join(commands))
    assert done.stdout.splitlines() == [line for line in session.splitlines() if not line.startswith("$ ")], done.stderr
