"""The state of a graph from one run of a session to the next, in a `Trial`."""

import os
from typing import Annotated, TypedDict

import pytest
from langchain_core.tools import tool
from langgraph import channels
from langgraph.func import entrypoint
from langgraph.graph import add_messages

import muster
from frameworks.langgraph_model import Scripted
from frameworks.langgraph_rig import Notes, Rig, single
from muster.integrations.langgraph import agent
from muster.testing import Trial


def in_session(graph, **options):
    return Trial(agent(graph, **options), session_id="s")


@pytest.mark.parametrize(
    "channel",
    [
        add_messages,
        channels.DeltaChannel(lambda state, writes: add_messages(state, sum(writes, [])), snapshot_frequency=5),
        # The oldest LangGraph that is supported lacks this one.
        *([channels.TranscriptChannel(list)] if hasattr(channels, "TranscriptChannel") else []),
    ],
)
def test_the_state_lasts_for_the_session_in_every_kind_of_channel(channel):
    State = TypedDict("State", {"messages": Annotated[list, channel]})  # noqa: UP013
    model = Scripted(script=lambda messages: ["".join(each.text for each in messages[::2])])
    trial = in_session(single(lambda state: {"messages": [model.invoke(state["messages"])]}, State))
    assert [trial.run(letter).output for letter in "abcdef"] == ["a", "ab", "abc", "abcd", "abcde", "abcdef"]


def test_an_entrypoint_and_a_subgraph_with_a_state_of_its_own_remember_too():
    inner = single(lambda state: None, Notes).compile(checkpointer=True)

    @tool
    def remember(word: str) -> str:
        """Has its own memory."""
        return "".join(inner.invoke({"notes": [word]})["notes"])

    @entrypoint()
    def flow(word, *, previous=None):
        return entrypoint.final(value=[previous, remember.invoke(word)], save=word)

    trial = in_session(flow)
    assert [trial.run(word).output for word in "abc"] == [[None, "a"], ["a", "ab"], ["b", "abc"]]


def test_a_subgraph_with_a_state_of_its_own_takes_each_input_once_whenever_the_task_crashes():
    inner = single(lambda state: None, Notes).compile(checkpointer=True)
    outer = single(
        lambda state: {"messages": ["".join(inner.invoke({"notes": [state["messages"][-1].text]})["notes"])]}
    )
    for crash_at in range(1, 12):
        trial = Rig(agent(outer), session_id="s")
        assert trial.output("a") == "a"
        trial.crash_at, trial.writes = crash_at, 0
        assert trial.output("b") == "ab", crash_at
    assert trial.writes < crash_at


def test_a_state_that_a_session_cannot_keep_or_read_is_a_clear_error():
    graph = single(lambda state: {"notes": [os.urandom(2_000_000)]}, Notes)
    trial = in_session(graph, output=lambda state: len(state["notes"]))
    assert trial.run({}).output == 1
    with pytest.raises(muster.Permanent, match="a session keeps at most 4 MiB; have the graph trim"):
        trial.run({})
    (turn,) = trial.history
    for stored, message in [(turn | {"version": 2}, "stored in format 2"), ("hello", "start a new session")]:
        trial.history = [stored]
        with pytest.raises(muster.Permanent, match=message):
            trial.run({})
