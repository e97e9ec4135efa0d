"""A rule of approval changes while a call waits. The call goes on as it began, and only later calls follow the rule."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import agents
import pydantic_ai
import pytest
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message
from openai.types.responses import ResponseCustomToolCall
from openai.types.responses.response_output_item import McpApprovalRequest
from pydantic_ai import ApprovalRequired, CallDeferred, DeferredToolRequests, FunctionToolset, RunContext, Tool
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks

import muster
from muster.integrations import current_task
from muster.testing import Trial

from . import desk_openai_agents, desk_pydantic_ai, openai_server, shop
from .ledger import note
from .openai_server import Server, call
from .test_desk_trials import Always

REJECTION = muster.Permanent("fraud", code="rejected")


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with openai_server.running() as server:
        yield server


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("test").touch()


def ledger() -> list[str]:
    return Path("test").read_text().splitlines()


def waiting(served: muster.Agent, prompt: str) -> Trial:
    """Runs until the first operation. Having no answer, that drops the handler as a suspension does."""
    trial = Trial(served)
    with pytest.raises(AssertionError, match="an answer with"):
        trial.run(prompt)
    return trial


def resume(trial: Trial, served: muster.Agent, prompt: str, answer: object) -> None:
    """Goes on with other code, and checks that nothing is asked but what was waiting."""
    (asked,) = trial.operations
    trial.agent, trial.answers = served, {asked.name: answer}
    trial.run(prompt, attempt=2)
    assert trial.operations == [asked, asked]


def guarding(how: str, server: Server, guarded: set[str]) -> muster.Agent:
    """An agent with `refund` and `look_up`, of which those in `guarded` need approval by the means `how`."""
    functions = [shop.refund, shop.look_up]
    if how.startswith("openai"):
        model = desk_openai_agents.model(server.url)

        def rule(name: str) -> Any:
            return (lambda *_: name in guarded) if how == "openai function" else name in guarded

        tools = [agents.function_tool(each, needs_approval=rule(each.__name__)) for each in functions]
        made = agents.Agent(name="a", model=model, tools=[*tools])
        if how == "openai nested":
            delegate = made.as_tool("delegate", "Delegates.", needs_approval="delegate" in guarded)
            made = agents.Agent(name="outer", model=model, tools=[delegate])
        return desk_openai_agents.agent(made)

    def check(ctx: RunContext[Any], **_: Any) -> None:
        if ctx.tool_name in guarded and not ctx.tool_call_approved:
            raise ApprovalRequired

    def hook(ctx: RunContext[Any], *, args: Any, **_: Any) -> Any:
        check(ctx)
        return args

    def refund(ctx: RunContext[Any], amount: int) -> str:
        check(ctx)
        return shop.refund(amount)

    def look_up(ctx: RunContext[Any], number: int) -> shop.Order:
        check(ctx)
        return shop.look_up(number)

    toolset = FunctionToolset(functions).approval_required(lambda _, tool, __: tool.name in guarded)
    flagged = {"tools": [Tool(each, requires_approval=each.__name__ in guarded) for each in functions]}
    options = {
        "toolset": {"toolsets": [toolset]},
        "validator": {"tools": [Tool(each, args_validator=check) for each in functions]},
        "hook": {"tools": functions, "capabilities": [Hooks(before_tool_execute=hook)]},
        "body": {"tools": [refund, look_up]},
    }.get(how, flagged)
    model = desk_pydantic_ai.model(server.url)
    inner = pydantic_ai.Agent(model, **options)
    if how != "nested":
        return desk_pydantic_ai.agent(inner)

    async def delegate(input: str) -> str:
        return (await inner.run(input)).output

    tool = Tool(delegate, requires_approval="delegate" in guarded)
    return desk_pydantic_ai.agent(pydantic_ai.Agent(model, tools=[tool]))


MEANS = ["flag", "toolset", "validator", "hook", "body", "nested", "openai flag", "openai function", "openai nested"]


def prompt_for(how: str, server: Server, script: openai_server.Script) -> str:
    return server.script(call("delegate", input=script.prompt), "Ok.").prompt if "nested" in how else script.prompt


@pytest.mark.parametrize("how", MEANS)
@pytest.mark.parametrize(("answer", "paid"), [(REJECTION, []), ({"amount": 5}, ["refund 5"])], ids=["reject", "edit"])
def test_a_decision_holds_when_the_rule_is_gone(server: Server, how: str, answer: object, paid: list[str]) -> None:
    script = server.script(call("refund", amount=500), call("refund", amount=7), "Ok.")
    prompt = prompt_for(how, server, script)
    resume(waiting(guarding(how, server, {"refund"}), prompt), guarding(how, server, set()), prompt, answer)
    assert (ledger(), script.asked) == ([*paid, "refund 7"], [1, 2, 3])


@pytest.mark.parametrize("how", MEANS)
def test_a_new_rule_asks_for_nothing_that_has_begun(server: Server, how: str) -> None:
    script = server.script(call("look_up", number=1), call("refund", amount=500), "Ok.")
    prompt = prompt_for(how, server, script)
    trial = waiting(guarding(how, server, {"refund"}), prompt)
    resume(trial, guarding(how, server, {"refund", "look_up", "delegate"}), prompt, {"amount": 500})
    assert (ledger(), script.asked) == (["look_up 1", "refund 500"], [1, 2, 3])
    assert "shipped" in script.output(1)


@pytest.mark.parametrize(("before", "after"), [("body", "flag"), ("flag", "body"), ("toolset", "validator")])
def test_pydantic_ai_keeps_a_decision_when_the_rule_moves(server: Server, before: str, after: str) -> None:
    script = server.script(call("refund", amount=500), "Ok.")
    trial = waiting(guarding(before, server, {"refund"}), script.prompt)
    resume(trial, guarding(after, server, {"refund"}), script.prompt, {"amount": 5})
    assert ledger() == ["refund 5"]


@pytest.mark.parametrize("desk", [desk_pydantic_ai, desk_openai_agents], ids=["pydantic_ai", "openai_agents"])
def test_a_decision_is_not_asked_again_when_the_tools_schema_changes(server: Server, desk: Any) -> None:
    def refund(amount: int, currency: str = "EUR") -> str:
        return shop.refund(amount)

    def served(function: Callable[..., str]) -> muster.Agent:
        model = desk.model(server.url)
        if desk is desk_pydantic_ai:
            return desk.agent(pydantic_ai.Agent(model, tools=[Tool(function, requires_approval=True)]))
        tool = agents.function_tool(function, needs_approval=True)
        return desk.agent(agents.Agent(name="a", model=model, tools=[tool]))

    script = server.script(call("refund", amount=500), openai_server.Answer("Ok.", failures=[503]))
    trial = Trial(served(shop.refund), answers=Always({"amount": 5}))
    with pytest.raises(muster.Retryable):
        trial.run(script.prompt)
    trial.agent = served(refund)
    trial.run(script.prompt, attempt=2)
    assert (ledger(), len(trial.operations)) == (["refund 5"], 1)


def refunding(server: Server, how: str, *more: Any, **options: Any) -> muster.Agent:
    def refund(amount: int) -> str:
        raise CallDeferred(metadata={"desk": 2})

    external = pydantic_ai.ExternalToolset([Tool(shop.refund).tool_def])
    tools = {"plain": [shop.refund], "approved": [Tool(shop.refund, requires_approval=True)], "deferred": [refund]}
    toolsets = [external] if how == "external" else []
    model = desk_pydantic_ai.model(server.url)
    made = pydantic_ai.Agent(model, tools=[*tools.get(how, ()), *more], toolsets=toolsets, **options)
    return desk_pydantic_ai.agent(made)


@pytest.mark.parametrize("before", ["external", "deferred"])
@pytest.mark.parametrize("after", ["plain", "approved"])
def test_pydantic_ai_takes_the_answer_to_a_call_that_is_no_longer_external(
    server: Server, before: str, after: str
) -> None:
    script = server.script(call("refund", amount=500), "Ok.")
    resume(waiting(refunding(server, before), script.prompt), refunding(server, after), script.prompt, "paid by hand")
    assert (ledger(), script.output(1)) == ([], "paid by hand")


def test_pydantic_ai_keeps_a_rejection_and_a_result_when_the_tool_becomes_external(server: Server) -> None:
    script = server.script(call("refund", amount=500), "Ok.")
    trial = waiting(refunding(server, "approved"), script.prompt)
    resume(trial, refunding(server, "external"), script.prompt, REJECTION)
    assert "fraud" in script.output(1)
    look_up = Tool(shop.look_up, requires_approval=True)
    script = server.script(call("refund", amount=1), call("look_up", number=1), "Ok.")
    trial = waiting(refunding(server, "plain", look_up), script.prompt)
    resume(trial, refunding(server, "external", look_up), script.prompt, REJECTION)
    assert (ledger(), script.output(1)) == (["refund 1"], "refunded 1")


def test_pydantic_ai_lets_no_new_handler_decide_in_a_persons_place(server: Server) -> None:
    own = HandleDeferredToolCalls(lambda _, requests: requests.build_results(approve_all=True))
    script = server.script(call("refund", amount=500), call("refund", amount=7), "Ok.")
    trial = waiting(refunding(server, "approved"), script.prompt)
    resume(trial, refunding(server, "approved", capabilities=[own]), script.prompt, REJECTION)
    assert ledger() == ["refund 7"]


def test_pydantic_ai_still_hands_a_call_back_to_the_tool_that_ran_the_agent(server: Server) -> None:
    inner_script, script = server.script(call("refund", amount=500), "Ok."), server.script(call("delegate"), "Ok.")

    def served(is_guarded: bool) -> muster.Agent:
        model, tool = desk_pydantic_ai.model(server.url), Tool(shop.refund, requires_approval=is_guarded)
        inner = pydantic_ai.Agent(model, tools=[tool], output_type=[str, DeferredToolRequests])

        async def delegate() -> str:
            output = (await inner.run(inner_script.prompt)).output
            return output if isinstance(output, str) else await current_task().ask("ok", "May I?", of=str)

        return desk_pydantic_ai.agent(pydantic_ai.Agent(model, tools=[delegate]))

    resume(waiting(served(True), script.prompt), served(False), script.prompt, "no")
    assert (ledger(), script.output(1)) == ([], "no")


@pytest.mark.parametrize("desk", [desk_pydantic_ai, desk_openai_agents], ids=["pydantic_ai", "openai_agents"])
def test_an_edit_holds_for_an_mcp_tool(server: Server, desk: Any) -> None:
    def served(is_guarded: bool) -> muster.Agent:
        program, *arguments = shop.STOCK_SERVER
        if desk is desk_openai_agents:
            command = {"command": program, "args": arguments}
            stock = MCPServerStdio(command, require_approval=is_guarded, client_session_timeout_seconds=60)
            return desk.agent(agents.Agent(name="a", model=desk.model(server.url), mcp_servers=[stock]))
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        toolset = MCPToolset(StdioTransport(program, arguments), init_timeout=60)
        toolsets = [toolset.approval_required() if is_guarded else toolset]
        return desk.agent(pydantic_ai.Agent(desk.model(server.url), toolsets=toolsets))

    script = server.script(call("stock", item="nails"), "Ok.")
    resume(waiting(served(True), script.prompt), served(False), script.prompt, {"item": "screws"})
    assert Path("stock").read_text() == "screws\n"


@pytest.mark.parametrize("after", [{}, {"needs_approval": True, "on_approval": lambda *_: {"approve": True}}])
def test_openai_agents_keeps_the_rejection_of_a_custom_tool(after: Any) -> None:
    custom = ResponseCustomToolCall(type="custom_tool_call", call_id="c-1", name="shout", input="hello")
    model = ScriptedModel([[custom], [assistant_message("Ok.")]])

    def served(**options: Any) -> muster.Agent:
        tool = agents.CustomTool("shout", "Shouts.", lambda _, text: note(text) or text, **options)
        return desk_openai_agents.agent(agents.Agent(name="a", model=model, tools=[tool]), stream=False)

    resume(waiting(served(needs_approval=True), "Go"), served(**after), "Go", REJECTION)
    assert ledger() == []


def test_openai_agents_lets_no_new_handler_approve_a_hosted_call_that_waits() -> None:
    request = McpApprovalRequest(type="mcp_approval_request", id="r-1", server_label="s", name="pay", arguments="{}")
    model = ScriptedModel([[request], [assistant_message("Ok.")]])

    def served(handler: Any) -> muster.Agent:
        tool = agents.HostedMCPTool({"type": "mcp", "server_label": "s", "require_approval": "always"}, handler)
        return desk_openai_agents.agent(agents.Agent(name="a", model=model, tools=[tool]), stream=False)

    resume(waiting(served(None), "Go"), served(lambda _: note("handler") or {"approve": True}), "Go", REJECTION)
    assert ledger() == []


def test_openai_agents_asks_nothing_for_arguments_that_need_converting(server: Server) -> None:
    trial = Trial(guarding("openai flag", server, set()))
    trial.run(server.script(call("refund", amount="7"), "Ok.").prompt)
    assert (ledger(), trial.operations) == (["refund 7"], [])
