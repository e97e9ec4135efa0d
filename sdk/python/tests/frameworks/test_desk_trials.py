"""What needs no system: types, inputs, errors and each framework's own features. A second attempt is a replay."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import agents
import pydantic_ai
import pytest
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall
from pydantic import BaseModel
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, ModelFallback
from pydantic_ai.models.test import TestModel

import muster
from muster.integrations import current_task
from muster.testing import Trial

from . import desk_openai_agents, desk_pydantic_ai, openai_server, shop
from .ledger import note
from .openai_server import Answer, Server, call, calls


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with openai_server.running() as server:
        yield server


@pytest.fixture(params=[desk_pydantic_ai, desk_openai_agents], ids=["pydantic_ai", "openai_agents"])
def desk(request: pytest.FixtureRequest) -> Any:
    return request.param


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def ledger() -> list[str]:
    return [line for line in Path("test").read_text().splitlines() if line != "guardrail"]


def failure_of(trial: Trial, input: object, attempt: int = 1) -> muster.Failure:
    with pytest.raises(muster.Failure) as raised:
        trial.run(input, attempt=attempt)
    return raised.value


def replayed(trial: Trial, script: openai_server.Script) -> Any:
    """Fails the script's last call, and then checks that the next attempt sends the very same request, and no other."""
    script.answers[-1].failures.append(503)
    assert isinstance(failure_of(trial, script.prompt), muster.Retryable)
    before = len(script.requests)
    output = trial.run(script.prompt, attempt=2).output
    assert [request.body for request in script.requests[before:]] == [script.requests[before - 1].body]
    return output


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_both_apis_replay_with_and_without_streaming(desk: Any, server: Server, api: str, stream: bool) -> None:
    script = server.script(Answer("Let me look.", [("look_up", {"number": 1}), ("broken", {})]), "It has shipped.")
    trial = Trial(desk.serve(desk.build(desk.model(server.url, api)), stream=stream))
    assert replayed(trial, script) == "It has shipped."
    assert sorted(ledger()) == ["broken", "look_up 1"]
    assert "".join(trial.chunks) == ("Let me look.\n\nIt has shipped." if stream else "")
    assert (trial.usage.calls, trial.usage.input_tokens) == (2, 200)


@pytest.mark.parametrize(
    ("status", "kind"), [(400, muster.Permanent), (404, muster.Permanent), (429, muster.Retryable)]
)
def test_a_refusal_is_permanent_unless_it_may_pass(desk: Any, server: Server, status: int, kind: type) -> None:
    failure = failure_of(
        Trial(desk.serve(desk.build(desk.model(server.url)))), server.script(Answer(failures=[status])).prompt
    )
    assert (type(failure), failure.code) == (kind, "model_error")
    assert "The script refuses" in str(failure)


def test_a_wrong_key_is_permanent(desk: Any, server: Server) -> None:
    failure = failure_of(Trial(desk.serve(desk.build(desk.model(server.url, key="wrong")))), "Hello")
    assert isinstance(failure, muster.Permanent) and "Incorrect API key" in str(failure)


def test_a_usage_limit_is_permanent(desk: Any, server: Server) -> None:
    script = server.script(*(call("look_up", number=n) for n in range(3)))
    failure = failure_of(Trial(desk.serve(desk.build(desk.model(server.url)), calls=2)), script.prompt)
    assert (type(failure), failure.code, script.asked) == (muster.Permanent, "usage_limit", [1, 2])


class Ticket(BaseModel):
    customer: str
    text: str


def test_the_types_and_the_description_come_from_the_agent(desk: Any, server: Server) -> None:
    order = {"number": 1, "status": "lost"}
    is_pydantic_ai = desk is desk_pydantic_ai
    script = server.script(call("final_result", **order) if is_pydantic_ai else json.dumps(order))
    output_type = [shop.Order, pydantic_ai.DeferredToolRequests] if is_pydantic_ai else shop.Order
    existing = desk.build(desk.model(server.url), output_type=output_type)
    if not is_pydantic_ai:
        existing.handoffs.clear()
    served = desk.serve(existing, input=Ticket, prompt=lambda task: task.input.text)
    trial, handler = Trial(served), served._handlers["task"]
    assert trial.run(Ticket(customer="c-1", text=script.prompt)).output == order
    assert (script.requests[0].said, trial.chunks) == ([("user", script.prompt)], [])
    assert handler.output.schema("serialization")["required"] == ["number", "status"]
    assert failure_of(trial, {"text": 1}).code == "contract_violation"
    assert served._description == "Answers customers."


def test_files_become_images_documents_and_text(desk: Any, server: Server) -> None:
    script = server.script("Seen.")
    photo, bill = muster.File("a.png", "image/png", b"\x89PNG"), muster.File("b.pdf", "application/pdf", b"%PDF")
    input = {"text": script.prompt, "files": [photo, bill, muster.File("c.csv", "text/csv", b"x,y")]}
    Trial(desk.serve(desk.build(desk.model(server.url, "responses")))).run(input)
    text, image, document, table = script.requests[0].body["input"][-1]["content"]
    assert json.loads(text["text"])["files"][0] == {"$file": {"name": "a.png", "media_type": "image/png", "size": 4}}
    assert (image["type"], image["image_url"]) == ("input_image", "data:image/png;base64,iVBORw==")
    assert (document["type"], document["file_data"]) == ("input_file", "data:application/pdf;base64,JVBERg==")
    assert table["text"] == "The file 'c.csv':\n\nx,y"


@pytest.mark.parametrize(("size", "is_kept"), [(1000, True), (5_000_000, False)])
def test_a_large_file_does_not_join_the_history(desk: Any, server: Server, size: int, is_kept: bool) -> None:
    first, second = server.script("Seen."), server.script("Again.")
    trial = Trial(desk.serve(desk.build(desk.model(server.url))))
    trial.run([first.prompt, muster.File("a.png", "image/png", bytes(size))])
    trial.run(second.prompt)
    sent = json.dumps(second.requests[0].body)
    assert first.prompt in sent
    assert ("data:image/png" in sent, "no longer attached" in sent) == (is_kept, not is_kept)


def test_a_turn_of_other_code_is_skipped_and_one_of_a_later_release_refused(desk: Any, server: Server) -> None:
    trial = Trial(desk.serve(desk.build(desk.model(server.url))), history=["a plain handler's turn"])
    trial.run(server.script("One.").prompt)
    trial.history[-1]["format"] = 2
    failure = failure_of(trial, server.script("Two.").prompt)
    assert isinstance(failure, muster.Permanent) and "a later release" in str(failure)


def test_bad_arguments_are_refused_with_a_remedy(desk: Any, server: Server) -> None:
    existing = desk.build(desk.model(server.url))
    with pytest.raises(TypeError, match=r"takes an? `\w+.Agent`, and got 'desk'"):
        desk.agent("desk")
    with pytest.raises(TypeError, match="no option `session`; it passes on"):
        desk.agent(existing, session=1)
    with pytest.raises(TypeError, match="`prompt` must be a function of the task"):
        desk.agent(existing, prompt="Hello")


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents"])
@pytest.mark.parametrize("installed", ["raise m.PackageNotFoundError", "return '0.1.0'", "return '99.0rc1'"])
def test_a_missing_or_unsupported_framework_names_the_extra(framework: str, installed: str) -> None:
    program = f"import importlib.metadata as m\ndef version(_): {installed}\nm.version = version\n"
    program += f"import muster.integrations.{framework}"
    root = Path(muster.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-Werror::RuntimeWarning", "-c", program], cwd=root, capture_output=True, text=True
    )
    assert f"pip install 'muster-agents[{framework.replace('_', '-')}]'" in done.stderr.splitlines()[-1]


def test_the_agents_still_run_outside_a_task() -> None:
    first = pydantic_ai.Agent(TestModel(custom_output_text="Hello"))
    second = agents.Agent(name="second", model=ScriptedModel([[assistant_message("Hello")]]))
    desk_pydantic_ai.agent(first), desk_openai_agents.agent(second)
    assert asyncio.run(first.run("Hi")).output == asyncio.run(agents.Runner.run(second, "Hi")).final_output == "Hello"
    with pytest.raises(LookupError, match="no current task"):
        current_task()


@pytest.mark.parametrize(
    ("error", "kind"), [(OSError("down"), muster.Retryable), (muster.Permanent("down"), muster.Permanent)]
)
def test_an_error_that_a_tool_lets_out_fails_the_attempt(
    desk: Any, server: Server, error: Exception, kind: type
) -> None:
    def fails() -> str:
        raise error

    if desk is desk_pydantic_ai:
        existing: Any = pydantic_ai.Agent(desk.model(server.url), tools=[fails])
    else:
        tool = agents.function_tool(fails, failure_error_function=None)
        existing = agents.Agent(name="a", model=desk.model(server.url), tools=[tool])
    failure = failure_of(Trial(desk.agent(existing)), server.script(call("fails")).prompt)
    assert type(failure) is kind and "down" in str(failure)


def test_runs_that_one_tool_starts_in_another_order_keep_their_answers(desk: Any, server: Server) -> None:
    one, two = server.script("One."), server.script("Two.")
    model = desk.model(server.url)

    async def run(prompt: str) -> str:
        if desk is desk_pydantic_ai:
            return (await pydantic_ai.Agent(model).run(prompt)).output
        return (await agents.Runner.run(agents.Agent(name="inner", model=model), prompt)).final_output

    async def both() -> str:
        if current_task().attempt == 1:
            await run(one.prompt), await run(two.prompt)
            raise OSError("down")
        return await run(two.prompt) + await run(one.prompt)

    if desk is desk_pydantic_ai:
        existing: Any = pydantic_ai.Agent(model, tools=[both])
    else:
        existing = agents.Agent(name="a", model=model, tools=[agents.function_tool(both, failure_error_function=None)])
    script, trial = server.script(call("both"), "Done."), Trial(desk.agent(existing))
    failure_of(trial, script.prompt)
    trial.run(script.prompt, attempt=2)
    assert (script.output(1), one.asked, two.asked) == ("Two.One.", [1], [1])


@pytest.mark.parametrize(
    "outcome", ["a result", pydantic_ai.ModelRetry("a retry"), pydantic_ai.ToolFailed("a failure")]
)
def test_pydantic_ai_keeps_what_a_hook_makes_of_a_tools_error(server: Server, outcome: Any) -> None:
    def fails() -> str:
        note("fails")
        raise OSError("down")

    async def recover(ctx: Any, **_: Any) -> str:
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    model = desk_pydantic_ai.model(server.url)
    existing = pydantic_ai.Agent(model, tools=[fails], capabilities=[Hooks(tool_execute_error=recover)])
    script = server.script(call("fails"), "Sorry.")
    assert replayed(Trial(desk_pydantic_ai.agent(existing)), script) == "Sorry."
    assert ledger() == ["fails"] and str(outcome) in script.output(1)


def test_pydantic_ai_replays_the_answer_of_a_fallback_model(server: Server) -> None:
    first, second = desk_pydantic_ai.model(server.url), desk_pydantic_ai.model(server.url)
    existing = pydantic_ai.Agent(first, tools=[shop.look_up], capabilities=[ModelFallback(second)])
    script = server.script(Answer("", [("look_up", {"number": 1})], failures=[503]), Answer("Ok.", failures=[503, 503]))
    trial = Trial(desk_pydantic_ai.agent(existing))
    assert isinstance(failure_of(trial, script.prompt), muster.Retryable)
    assert trial.run(script.prompt, attempt=2).output == "Ok."
    assert (script.asked, ledger()) == ([1, 1, 2, 2, 2], ["look_up 1"])


def test_pydantic_ai_leaves_an_approval_to_the_agents_own_handler(server: Server) -> None:
    own = HandleDeferredToolCalls(lambda _, requests: requests.build_results(approve_all=True))
    trial = Trial(
        desk_pydantic_ai.serve(desk_pydantic_ai.build(desk_pydantic_ai.model(server.url), capabilities=[own]))
    )
    trial.run(server.script(call("refund", amount=1), "Ok.").prompt)
    assert (ledger(), trial.operations) == (["refund 1"], [])


def test_pydantic_ai_does_not_stream_the_json_of_a_native_output(server: Server) -> None:
    existing = pydantic_ai.Agent(desk_pydantic_ai.model(server.url), output_type=pydantic_ai.NativeOutput(shop.Order))
    trial = Trial(desk_pydantic_ai.agent(existing))
    assert trial.run(server.script('{"number": 1, "status": "lost"}').prompt).output["status"] == "lost"
    assert trial.chunks == []


def openai_trial(server: Server, *tools: Any, answers: Any = None, **more: Any) -> Trial:
    existing = agents.Agent(name="a", model=desk_openai_agents.model(server.url), tools=[*tools], **more)
    return Trial(desk_openai_agents.agent(existing), answers=answers or {})


@pytest.mark.parametrize(
    "output",
    [
        {"b": (1, 2), "a": None, 3: float("inf")},
        [shop.Order(number=1, status="lost")],
        {1.5},
        agents.ToolOutputImage(image_url="data:image/png;base64,AAAA"),
    ],
)
def test_openai_agents_replays_any_output_of_a_tool(server: Server, output: Any) -> None:
    @agents.function_tool
    def make() -> Any:
        note("make")
        return output

    assert replayed(openai_trial(server, make), server.script(call("make"), "Ok.")) == "Ok."
    assert ledger() == ["make"]


def test_openai_agents_keeps_a_tools_timeout(server: Server) -> None:
    @agents.function_tool(timeout=0.01)
    async def hangs() -> str:
        note("hangs")
        return await asyncio.Future()

    script = server.script(call("hangs"), "Ok.")
    replayed(openai_trial(server, hangs), script)
    assert ledger() == ["hangs"] and "timed out" in script.output(1)


def test_openai_agents_shows_edited_arguments_to_a_tools_guardrail(server: Server) -> None:
    @agents.tool_input_guardrail
    def modest(data: Any) -> Any:
        note(f"checked {data.context.tool_arguments}")
        if json.loads(data.context.tool_arguments)["amount"] > 100:
            return agents.ToolGuardrailFunctionOutput.reject_content("over the limit")
        return agents.ToolGuardrailFunctionOutput.allow()

    refund = agents.function_tool(shop.refund, needs_approval=True, tool_input_guardrails=[modest])
    script = server.script(call("refund", amount=1), "Ok.")
    replayed(openai_trial(server, refund, answers=Always({"amount": 500})), script)
    assert (ledger(), script.output(1)) == (['checked {"amount": 500}'], "over the limit")


def test_openai_agents_asks_only_for_the_calls_that_the_policy_names(server: Server) -> None:
    async def is_large(_: Any, arguments: Any, __: str) -> bool:
        return arguments["amount"] > 100

    rejection = Always(muster.Permanent("no", code="rejected"))
    trial = openai_trial(server, agents.function_tool(shop.refund, needs_approval=is_large), answers=rejection)
    trial.run(server.script(calls(*(call("refund", amount=amount) for amount in (5, 500, "600"))), "Ok.").prompt)
    assert (ledger(), len(trial.operations)) == (["refund 5"], 2)


class Always(dict):
    """One answer for every operation."""

    def __init__(self, answer: object) -> None:
        super().__init__(any=answer)

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> object:
        return self["any"]


def test_openai_agents_counts_and_keeps_an_agent_inside_a_guardrail(server: Server) -> None:
    verdict, script = server.script("unsafe"), server.script("A secret.")
    judge = agents.Agent(name="judge", model=desk_openai_agents.model(server.url))

    @agents.output_guardrail
    async def safe(*_: Any) -> Any:
        result = await agents.Runner.run(judge, verdict.prompt)
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=result.final_output == "unsafe")

    trial = openai_trial(server, output_guardrails=[safe])
    failures = [failure_of(trial, script.prompt, attempt) for attempt in (1, 2)]
    assert [(type(each), each.code) for each in failures] == 2 * [(muster.Permanent, "guardrail")]
    assert (script.asked, verdict.asked, trial.usage.calls) == ([1], [1], 2)


def test_openai_agents_approves_an_mcp_tool_with_other_arguments(server: Server) -> None:
    command = {"command": shop.STOCK_SERVER[0], "args": shop.STOCK_SERVER[1:]}
    stock = MCPServerStdio(command, require_approval="always", client_session_timeout_seconds=60)
    script = server.script(call("stock", item="nails"), "Ok.")
    replayed(openai_trial(server, mcp_servers=[stock], answers=Always({"item": "screws"})), script)
    assert Path("stock").read_text() == "screws\n"
    assert "changed the arguments" in script.output(1) and "7 of screws" in script.output(1)


def test_openai_agents_retries_when_an_mcp_server_does_not_start(server: Server) -> None:
    trial = openai_trial(server, mcp_servers=[MCPServerStdio({"command": "no-such-program"}, name="stock")])
    for attempt in (1, 2):
        failure = failure_of(trial, "Hello", attempt)
        assert isinstance(failure, muster.Retryable) and "cannot connect to the MCP server 'stock'" in str(failure)


def test_openai_agents_keeps_a_custom_tool_and_a_typed_final_output_of_a_tool() -> None:
    custom = ResponseCustomToolCall(type="custom_tool_call", call_id="c-1", name="shout", input="hello")
    model = ScriptedModel([[custom], [function_call("look_up", {"number": 1}, call_id="c-2")]])
    tools = [
        agents.CustomTool("shout", "Shouts.", lambda _, text: note(text) or text),
        agents.function_tool(shop.look_up),
    ]
    stop = {"stop_at_tool_names": ["look_up"]}
    existing = agents.Agent(name="a", model=model, tools=tools, tool_use_behavior=stop, output_type=shop.Order)
    trial = Trial(desk_openai_agents.agent(existing, stream=False))
    assert [trial.run("Go", attempt=n).output for n in (1, 2)] == 2 * [{"number": 1, "status": "shipped"}]
    assert ledger() == ["hello", "look_up 1"]


def test_openai_agents_finds_a_model_by_its_name(server: Server) -> None:
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=shop.client(server.url)))
    existing = agents.Agent(name="a", model="gpt-4o", tools=[agents.function_tool(shop.look_up)])
    trial = Trial(desk_openai_agents.agent(existing, run_config=config))
    assert replayed(trial, server.script(call("look_up", number=1), "Ok.")) == "Ok."


def test_openai_agents_keeps_the_turn_when_a_handoff_filters_the_input(server: Server) -> None:
    model = desk_openai_agents.model(server.url)

    def latest_only(data: Any) -> Any:
        return data.clone(input_history=data.input_history[-1:])

    handoff = agents.handoff(agents.Agent(name="b", model=model), input_filter=latest_only)
    trial = Trial(desk_openai_agents.agent(agents.Agent(name="a", model=model, handoffs=[handoff])))
    scripts = [server.script("One."), server.script(call("transfer_to_b"), "Two."), server.script("Three.")]
    for script in scripts:
        trial.run(script.prompt)
    one, two, three = (script.prompt for script in scripts)
    assert [text for _, text in scripts[2].requests[0].said] == [one, "One.", two, "Two.", three]


def test_openai_agents_refuses_a_tool_that_it_cannot_checkpoint() -> None:
    shell = agents.Agent(name="b", tools=[agents.ShellTool(executor=lambda _: "")])
    with pytest.raises(agents.UserError, match="'b' has a `ShellTool`.*function tool"):
        desk_openai_agents.agent(agents.Agent(name="a", handoffs=[shell]))
