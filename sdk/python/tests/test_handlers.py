"""Handlers of both kinds, through `muster.testing`."""

import asyncio
from dataclasses import dataclass
from typing import Any

import pytest

import muster
from muster import AsyncTask, Message, Task
from muster.testing import Trial


@dataclass
class Page:
    number: int


@muster.agent
def plain(task: Task[str]) -> muster.Reply[list[Any]]:
    task.progress(0.5, "asking")
    page = task.once("page", lambda: Page(task.attempt), of=Page)
    reply = task.await_reply(task.talk("eve", task.input, kind="question", after_ticks=2), 1)
    for memory in task.memories():
        task.mark(memory.message_id, "verified")
    return muster.Reply([page.number, reply and reply.content, task.tick()], confidence=0.5, sources=["eve"])


@plain.on_message
def hear(task: Task[Message]) -> None:
    task.start("check", Page(task.remember().tick))


@muster.agent
async def awaiting(task: AsyncTask[str]) -> muster.Reply[list[Any]]:
    async def fetch() -> Page:
        return Page(task.attempt)

    task.progress(0.5, "asking")
    page = await task.once("page", fetch, of=Page)
    reply = await task.await_reply(await task.talk("eve", task.input, kind="question", after_ticks=2), 1)
    for memory in await task.memories():
        await task.mark(memory.message_id, "verified")
    return muster.Reply([page.number, reply and reply.content, await task.tick()], confidence=0.5, sources=["eve"])


@awaiting.on_message
async def hear_async(task: AsyncTask[Message]) -> None:
    await task.start("check", Page((await task.remember()).tick))


@pytest.mark.parametrize("agent", [plain, awaiting])
def test_every_call_works(agent: muster.Agent) -> None:
    trial = Trial(agent, tick=4, replies={"eve": "yes"})
    trial.tell("adam", "water")
    assert (trial.memories[0].status, trial.started) == ("unverified", [("check", {"number": 4})])
    assert trial.run("fresh?") == muster.Reply([1, "yes", 4], confidence=0.5, sources=["eve"], caveats=[])
    assert [(said.recipient, said.kind, said.deliver_tick) for said in trial.said] == [("eve", "question", 6)]
    assert (trial.memories[0].status, trial.progress) == ("verified", [(0.5, "asking")])
    trial.replies.clear()
    assert trial.run("fresh?", attempt=2).output == [1, None, 4]


def test_both_kinds_of_task_have_the_same_calls() -> None:
    assert {name for name in dir(Task) if name[0] != "_"} == {name for name in dir(AsyncTask) if name[0] != "_"}


def test_two_callers_of_one_checkpoint_do_the_work_once() -> None:
    done: list[None] = []

    async def work() -> None:
        await asyncio.sleep(0)
        done.append(None)

    @muster.agent
    async def twice(task: AsyncTask[None]) -> None:
        await asyncio.gather(task.once("n", work), task.once("n", work))

    async def in_an_async_test() -> None:
        Trial(twice).run(None)

    asyncio.run(in_an_async_test())
    assert len(done) == 1


def test_states_are_changed_in_place_and_only_by_a_success() -> None:
    @muster.agent
    def change(task: Task[bool]) -> str | None:
        task.session_state["seen"].append(2)
        task.team_session_state["flag"] = True
        del task.workflow_session_state["old"]
        if not task.input:
            raise muster.Retryable("not now")
        return task.team.context if task.team else None

    team = muster.Team(name="panel", context="notes")
    trial = Trial(change, team=team, session_state={"seen": [1]}, team_session_state={"flag": 1})
    trial.workflow_session_state = {"old": 1, "kept": 2}
    with pytest.raises(muster.Retryable):
        trial.run(False)
    assert trial.run(True).output == "notes"
    assert (trial.session_state, trial.workflow_session_state) == ({"seen": [1, 2]}, {"kept": 2})
    assert trial.team_session_state["flag"] is True


@pytest.mark.parametrize(
    ("raised", "seen", "code"),
    [
        (muster.Permanent("no", code="mine"), muster.Permanent, "mine"),
        (muster.Retryable("no"), muster.Retryable, "agent_error"),
        (KeyError("no"), muster.Retryable, "agent_error"),
        (SystemExit("no"), muster.Retryable, "agent_error"),
    ],
)
def test_an_exception_has_a_class(raised: BaseException, seen: type[muster.Failure], code: str) -> None:
    @muster.agent
    async def fail(task: AsyncTask[None]) -> None:
        raise raised

    with pytest.raises(seen, match="no") as caught:
        Trial(fail).run(None)
    assert caught.value.code == code


@pytest.mark.parametrize("output", [float("nan"), {1}, object()])
def test_an_output_that_is_not_json_fails_for_good(output: object) -> None:
    def give(task: Task[None]) -> object:
        return output

    with pytest.raises(muster.Permanent, match="cannot be sent"):
        Trial(muster.agent(give)).run(None)


def test_the_wrong_kind_of_task_is_refused_at_once() -> None:
    async def mixed(task: Task[str]) -> None: ...

    with pytest.raises(TypeError, match="AsyncTask"):
        muster.agent(mixed)


@pytest.mark.parametrize("version", ["", "v" * 129, 3])
def test_a_version_that_the_host_would_not_take_is_refused_at_once(version: Any) -> None:
    with pytest.raises((TypeError, ValueError), match="`version` must be"):
        muster.agent(version=version)(lambda task: None)


def test_trials_share_an_event_loop_as_the_tasks_of_a_worker_do() -> None:
    loops = []

    @muster.agent
    async def look(task: muster.AsyncTask[int]) -> int:
        loops.append(asyncio.get_running_loop())
        return await asyncio.to_thread(lambda: task.input)

    assert [Trial(look).run(number).output for number in (1, 2)] == [1, 2]
    assert loops[0] is loops[1] and not loops[0].is_closed()
