"""The client's calls against a real system, blocking and async. A proxy loses, cuts and replaces responses."""

import asyncio
import inspect
import json
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import pydantic
import pytest
from proxy import Fault, Proxy, reply
from system import System, eventually

import muster
from muster import client as api

TOKEN = "a-token-for-the-tests-of-the-client"
MANIFEST = f"""
name = "clients"
limits = {{ suspend_after = "0s", payload = "1MiB" }}

[agents.teller]
worker = ["{sys.executable}", "{Path(__file__).with_name("tellers.py")}"]

[agents.echo]
exec = ["cat"]

[agents.unsure]
exec = ["cat"]
produces = "count@1"

[[workflows.checked.steps]]
id = "echo"
agent = "echo"
approve = "after"

[[workflows.pair.steps]]
id = "one"
agent = "teller"
input = {{ case = "script", steps = [["say", "first "]] }}

[[workflows.pair.steps]]
id = "two"
agent = "teller"
needs = ["one"]
input = {{ case = "script", steps = [["say", "second"]] }}

[schedules.yearly]
target = "echo"
cron = "0 0 29 2 *"
"""
LOST = Fault(after=0)
PATIENCE = 120


class Awaited:
    """Lets a test that is written for `Client` drive `AsyncClient`, on one event loop."""

    def __init__(self, inner: Any, loop: asyncio.AbstractEventLoop) -> None:
        self.inner, self.loop = inner, loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.inner, "aclose" if name == "close" else name)
        return (lambda *values, **named: self.finish(member(*values, **named))) if callable(member) else member

    def finish(self, value: Any) -> Any:
        if inspect.isawaitable(value):
            value = self.loop.run_until_complete(value)
        return Awaited(value, self.loop) if isinstance(value, api.AsyncRun) or hasattr(value, "__anext__") else value

    def __iter__(self) -> "Awaited":
        return self

    def __next__(self) -> Any:
        try:
            return self.finish(anext(self.inner))
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(scope="module")
def system(tmp_path_factory: pytest.TempPathFactory) -> Iterator[System]:
    system = System(tmp_path_factory.mktemp("clients"))
    system.write("muster.toml", MANIFEST)
    system.write("contracts/count/1.0.0.json", '{"type": "integer"}')
    try:
        system.start_dev()
        yield system
    finally:
        system.close()


@pytest.fixture(autouse=True)
def deadline() -> Iterator[None]:
    """Ends a test that hangs, since most of them wait for a run with no `timeout`."""
    earlier = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.alarm(2 * PATIENCE)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, earlier)


@pytest.fixture
def proxy(system: System) -> Iterator[Proxy]:
    with Proxy(system.address) as proxy:
        yield proxy


@pytest.fixture(params=["blocking", "async"])
def connect(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Any]:
    monkeypatch.delenv("MUSTER_TOKEN", raising=False)
    loop, clients = asyncio.new_event_loop(), []

    def connect(url: Any = None, **options: Any) -> Any:
        options = {"timeout": PATIENCE} | options
        is_async = request.param == "async"
        clients.append(Awaited(muster.AsyncClient(url, **options), loop) if is_async else muster.Client(url, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


@pytest.fixture
def client(connect: Any, proxy: Proxy) -> Any:
    return connect(proxy.url)


@pytest.fixture
def other(system: System) -> Iterator[muster.Client]:
    """Somebody else, who does not go through the proxy."""
    with muster.Client(f"http://{system.address}", timeout=PATIENCE) as other:
        yield other


@pytest.fixture
def nobody() -> Iterator[str]:
    """A URL that refuses connections. The port stays bound, so that no other test gets it."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def unique() -> str:
    return uuid.uuid4().hex


def play(client: Any, *steps: tuple[str, Any], **options: Any) -> Any:
    return client.start("teller", {"case": "script", "steps": steps}, **options)


def problem(status: int, kind: str, *headers: str) -> Fault:
    return Fault(reply=reply(status, json.dumps({"error": {"kind": kind, "message": "m", "remedy": "r"}}), *headers))


def stream(*events: dict[str, Any]) -> Fault:
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return Fault(reply=reply(200, body, "Content-Type: text/event-stream"))


@dataclass
class Letter:
    to: str
    scan: muster.File


class Dated(pydantic.BaseModel):
    day: datetime


def test_both_clients_have_the_same_calls() -> None:
    def public(kind: type) -> set[str]:
        return {name.replace("aclose", "close") for name in dir(kind) if not name.startswith("_")}

    for name in ("Client", "Run", "Tokens", "Stream"):
        assert public(getattr(api, name)) == public(getattr(api, f"Async{name}"))
    assert inspect.signature(muster.Client) == inspect.signature(muster.AsyncClient)


def test_an_agent_needs_no_httpx_and_a_client_names_the_extra() -> None:
    code = "import sys; sys.modules['httpx'] = None; from muster import *; print('ok'); from muster import Client"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "ok\n" and "pip install 'muster-agents[client]'" in done.stderr


def test_typed_values_and_files_go_there_and_back(client: Any) -> None:
    letter, dated = Letter("Ada", muster.File("a.bin", "x/y", bytes(range(256)) * 1000)), Dated(day="2027-01-01T00:00Z")
    assert client.start("echo", letter).result(of=Letter) == letter
    assert client.start("echo", [dated]).result(list[Dated]) == [dated]
    assert client.start("echo").result() == {}
    run = client.start("echo", {"to": 1})
    with pytest.raises(api.UnexpectedOutput, match=r"\$\.scan") as raised:
        run.result(of=Letter)
    assert raised.value.report.output == {"to": 1}


def test_the_options_of_a_start_reach_the_run(client: Any) -> None:
    session, labels, trace = unique(), {"who": "a&b=c +é"}, unique()
    run = client.start(
        "echo", 1, session=session, labels=labels, priority="high", traceparent=f"00-{trace}-{'1' * 16}-01"
    )
    run.result()
    report = client.run(run.id).report()
    assert (report.session_id, report.labels, report.priority, report.raw["trace_id"]) == (
        session,
        labels,
        "high",
        trace,
    )
    assert report.has_ended and report.finished_at >= report.created_at and report.results[0].output == 1
    assert [each.run_id for each in client.list(labels=labels, session=session)] == [run.id]
    tomorrow = datetime.now(timezone.utc) + timedelta(days=1)
    for delay in ({"after": timedelta(hours=1)}, {"after": "1h"}, {"after": 3600.5}, {"at": tomorrow}):
        run = client.start("echo", 1, **delay)
        with pytest.raises(TimeoutError):
            run.result(timeout=0)
        assert run.report().status == "pending"
        run.cancel()


@pytest.mark.parametrize("id", ["a/b/../c", "a b?x=1#y", "%2F.é語🙂:1", "..."])
def test_an_odd_id_names_one_run_and_its_waits(client: Any, id: str) -> None:
    id = f"{id}{unique()}{id}"
    run = play(client, ("say", "hi"), ("ask", "How many?"), id=id)
    assert client.answer(run.next_wait().id, 2).run_id == id
    assert (list(run.tokens()), run.result()) == (["hi"], [2])


def test_what_cannot_be_sent_is_refused_by_name(client: Any, proxy: Proxy) -> None:
    run = client.run("r")
    for call, named in [
        *(
            (lambda id=id: client.start("echo", id=id), "id of a run")
            for id in ("", ".", "..", " a", "a\r\nb", "\ud800")
        ),
        (lambda: client.run("x" * 100_000).report(), "too long"),
        (lambda: client.start("echo", priority=1), "`priority`"),
        (lambda: client.run(7), "id of a run"),
        (lambda: run.signal(".."), "name of a signal"),
        (lambda: run.signal("s", key="k "), "key of a signal"),
        (lambda: client.approve(None), "id of a wait"),
        (lambda: client.start("echo", {"n": [float("nan")]}), r"`input`.*\$\.n\[0\]"),
        (lambda: client.start("echo", {1, 2}), "type set"),
        (lambda: client.start("echo", at=datetime(2030, 1, 1)), "`at` has no time zone"),
        (lambda: client.start("echo", after=-1), "`after`"),
        (lambda: client.start("echo", labels={"n": 1}), "labels"),
        (lambda: list(client.list(labels={"a=b": "c"})), "name of a label"),
        (lambda: list(client.list(limit=-1)), "`limit`"),
        (lambda: run.result(timeout="5s"), "`timeout`"),
        (lambda: run.result(of=socket.socket), "`of`"),
        (lambda: run.events(after="1\n"), "id of an event"),
    ]:
        with pytest.raises(api.InvalidRequest, match=named):
            call()
    assert not proxy.requests


@pytest.mark.parametrize("url", ["localhost:7700", "", [], "http://", "http://h:x", "http://h?a", "http://u:secret@h"])
def test_a_bad_url_is_refused(url: Any) -> None:
    with pytest.raises(api.InvalidRequest, match="URL") as raised:
        muster.Client(url)
    assert "secret" not in str(raised.value)


def test_the_servers_refusals_can_be_matched_and_are_not_repeated(client: Any, proxy: Proxy) -> None:
    run = client.start("echo", 1)
    run.result()
    proxy.requests.clear()
    for call, error, status in [
        (lambda: client.start("ecko"), api.InvalidRequest, 400),
        (lambda: client.start("echo", 2, id=run.id), api.Conflict, 409),
        (lambda: client.run("none").result(), api.NotFound, 404),
        (lambda: list(client.run("none").tokens()), api.NotFound, 404),
        (lambda: run.signal("late"), api.Conflict, 409),
    ]:
        with pytest.raises(error) as raised:
            call()
        found = raised.value
        assert (found.kind, found.status, str(found)) == ("usage", status, f"{found.message}; {found.remedy}")
    assert len(proxy.requests) == 5


def test_an_input_that_is_far_too_large_names_the_limit(connect: Any, system: System) -> None:
    with pytest.raises(api.InvalidRequest, match=r"limits\.payload"):
        connect(f"http://{system.address}", timeout=60).start("echo", "x" * 30_000_000)


def test_a_failed_run_raises_with_its_errors_and_can_be_retried(client: Any, proxy: Proxy, system: System) -> None:
    file, session = unique(), unique()
    run = play(client, ("say", "Trying."), ("need", file), session=session)
    tokens = run.tokens()
    assert (list(tokens), tokens.report.status) == (["Trying."], "failed")
    with pytest.raises(api.RunFailed, match="the file is missing") as raised:
        run.result()
    assert (raised.value.kind, raised.value.code, raised.value.errors[0].step) == ("failed", "no_file", "teller")
    system.write(file, "")
    proxy.faults = [LOST]
    assert run.retry().result() == []
    assert len(list(client.list(session=session))) == 2
    with pytest.raises(api.InvalidRequest, match="no step"):
        run.retry(from_step="none")


def test_a_cancelled_run_raises(client: Any, proxy: Proxy) -> None:
    run = play(client, ("sleep", "1h"))
    proxy.faults = [LOST]
    run.cancel("not needed")
    with pytest.raises(api.RunFailed, match="not needed") as raised:
        run.result()
    assert (raised.value.kind, raised.value.code, run.next_wait()) == ("cancelled", "cancelled", None)


def test_a_run_that_waits_for_a_person(client: Any) -> None:
    run = play(client, ("say", "Before. "), ("ask", "How many?"), ("say", "After."))
    tokens = run.tokens(through_waits=False, timeout=PATIENCE)
    assert (list(tokens), tokens.report.status) == (["Before. "], "waiting")
    with pytest.raises(api.RunWaiting, match="How many") as raised:
        run.result(through_waits=False)
    assert raised.value.waits == run.waits() == [wait for wait in client.waits() if wait.run_id == run.id]
    with pytest.raises(api.Timeout, match="waiting"):
        run.result(timeout=0.2)
    with pytest.raises(api.Conflict, match="no open approval"):
        run.approve()
    with pytest.raises(api.InvalidRequest, match="still open"):
        run.answer("three")
    *_, paused = run.events(through_waits=False)
    tokens = run.tokens()
    assert next(tokens) == "Before. "
    run.answer(3, by="Ada")
    assert (list(tokens), tokens.text, run.result()) == (["After."], "Before. After.", [3])
    assert [each.chunk for each in run.events(after=paused.id) if isinstance(each, api.ProgressEvent)] == ["After."]


def test_a_run_does_not_guess_between_two_questions(client: Any) -> None:
    run = play(client, ("ask_all", ["a", "b"]))
    waits = eventually(lambda: len(waits := run.waits()) == 2 and waits)
    with pytest.raises(api.Conflict, match="2 open questions"):
        run.answer(1)
    for wait in waits:
        client.answer(wait, ord(wait.reason))
    assert run.result() == [97, 98]


def test_approvals_and_escalations(client: Any) -> None:
    good, bad, wrong = client.start("checked", 1), client.start("checked", 2), client.start("unsure", "many")
    assert [run.next_wait().kind for run in (good, bad, wrong)] == ["approval", "approval", "escalation"]
    assert wrong.waits()[0].mismatches[0].path == "$"
    assert any("Ada approved it: fine" in each.text for each in good.approve(reason="fine", by="Ada").decisions)
    bad.reject("too much")
    wrong.resolve("supply", 7)
    assert (good.result(), wrong.result()) == (1, 7)
    with pytest.raises(api.RunFailed, match="too much"):
        bad.result()


def test_a_start_and_a_signal_happen_once_though_their_responses_are_lost(client: Any, proxy: Proxy) -> None:
    session = unique()
    proxy.faults = [LOST, Fault(after=200)]
    run = play(client, ("wait_for", "go"), ("wait_for", "go"), session=session)
    proxy.faults = [LOST, LOST]
    run.signal("go", 1)
    run.signal("go", None)
    assert (run.result(), len(proxy.cuts)) == ([1, None], 4)
    assert [each.run_id for each in client.list(session=session)] == [run.id]


def test_an_answer_whose_response_was_lost_is_no_conflict(client: Any, proxy: Proxy, other: muster.Client) -> None:
    asking, checked = play(client, ("ask", "First?"), ("ask", "Second?")), client.start("checked", 1)
    question, approval = asking.next_wait(), checked.next_wait()
    proxy.faults = [Fault(after=0, meanwhile=other.run(asking.id).next_wait)]
    client.answer(question, 1)
    assert [wait.reason for wait in asking.waits()] == ["Second?"]
    proxy.faults = [Fault(after=0, meanwhile=other.run(checked.id).result)]
    assert client.approve(approval).status == "complete"
    with pytest.raises(api.Conflict):
        client.approve(approval)
    asking.cancel()


@pytest.mark.parametrize("theirs", [1, 2])
def test_the_answer_of_somebody_else_is_a_conflict(
    client: Any, proxy: Proxy, other: muster.Client, theirs: int
) -> None:
    run = play(client, ("ask", "How many?"))
    wait = run.next_wait()
    proxy.faults = [Fault(reply=b"", meanwhile=lambda: other.answer(wait, theirs))]
    with pytest.raises(api.Conflict):
        client.answer(wait, 1)
    assert run.result() == [theirs]


def test_an_answer_that_is_only_stored_is_not_yet_a_success(connect: Any, proxy: Proxy) -> None:
    proxy.choose = lambda _: Fault(reply=reply(202, "{}"))
    with pytest.raises(api.Unavailable, match="stored") as raised:
        connect(proxy.url, timeout=2).approve("r:0")
    assert raised.value.kind == "no_leader" and all(raised.value.key in head for head in proxy.requests)


def test_a_wake_is_repeated_only_if_it_was_not_sent(connect: Any, proxy: Proxy, nobody: str, other: Any) -> None:
    run = play(other, ("sleep", "1h"), ("sleep", "1h"))

    def sleeps_in(name: str) -> None:
        eventually(lambda: [each.name for each in run.report().suspended] == [name])

    sleeps_in("sleep-0")
    proxy.faults = [Fault(after=0, meanwhile=lambda: sleeps_in("sleep-1"))]
    with pytest.raises(api.Unavailable, match="may have taken effect"):
        connect(proxy.url).run(run.id).wake()
    connect([nobody, proxy.url]).run(run.id).wake()
    assert run.result() == []


def test_a_busy_server_is_asked_again_and_no_sooner_than_it_says(client: Any, proxy: Proxy) -> None:
    proxy.faults = [
        problem(429, "inbox_full", "Retry-After: 1"),
        problem(503, "broker"),
        Fault(reply=reply(502, "<p>")),
    ]
    began = time.monotonic()
    run = client.start("echo", 1)
    assert time.monotonic() - began >= 1 and len(proxy.requests) == 4
    assert all(f"Idempotency-Key: {run.id}\r" in head for head in proxy.requests)
    for later in ("86400", "Fri, 01 Jan 2100 00:00:00 GMT"):
        proxy.faults = [problem(429, "inbox_full", f"Retry-After: {later}")]
        with pytest.raises(api.Unavailable) as raised:
            client.start("echo", 1)
        assert (raised.value.kind, raised.value.message, raised.value.status) == ("inbox_full", "m", 429)


def test_a_client_gives_up_and_says_how_to_go_on(connect: Any, proxy: Proxy, nobody: str, other: Any) -> None:
    absent = connect(nobody, timeout=0.3)
    for call in (lambda: absent.start("echo"), lambda: list(absent.run("r").tokens()), absent.run("r").result):
        with pytest.raises(api.Unavailable, match=f"{nobody}.*muster dev") as raised:
            call()
        assert raised.value.kind == "unreachable" and "take effect" not in raised.value.message
    proxy.choose = lambda _: Fault(after=0, is_silent=True)
    with pytest.raises(api.Unavailable, match="safe to repeat") as raised:
        connect(proxy.url, timeout=0.5).start("echo", 5)
    assert other.run(other.start("echo", 5, id=raised.value.key).id).result() == 5


def test_something_else_at_the_url_is_named(client: Any, proxy: Proxy) -> None:
    run = client.run("r")
    for response in (reply(200, "<html>"), reply(404, "{}"), reply(302, "", "Location: /login")):
        for call in (run.report, lambda: list(run.events())):
            proxy.faults = [Fault(reply=response)]
            with pytest.raises(api.ClientError, match="not as a Muster server") as raised:
                call()
            assert (type(raised.value), raised.value.kind) == (api.ClientError, "bad_response")


def test_a_stream_goes_on_after_a_cut_a_silence_and_an_error(
    connect: Any, proxy: Proxy, nobody: str, other: Any
) -> None:
    run = other.start("pair")
    run.result()
    whole = list(run.events())
    outage = stream({"type": "error", "error": {"kind": "broker", "message": "m"}})
    half = sum(len(json.dumps(each.raw)) for each in whole[:-1]) // 2
    proxy.faults = [problem(503, "broker"), Fault(after=half), Fault(after=half, is_silent=True), outage, stream()]
    events = list(connect([nobody, proxy.url, proxy.url, proxy.url], silence=1).run(run.id).events())
    for kind in (api.ProgressEvent, api.ResultEvent, api.DecisionEvent, api.DoneEvent):
        assert [each.raw for each in events if isinstance(each, kind)] == [
            each.raw for each in whole if isinstance(each, kind)
        ]
    assert not proxy.faults and "Last-Event-ID" in proxy.requests[-1]
    assert list(run.events(after=events[-1].id)) == []


def test_a_stream_gives_what_came_before_a_lasting_error(client: Any, proxy: Proxy) -> None:
    gone = {"type": "error", "error": {"kind": "usage", "message": "the run is gone"}}
    proxy.faults = [stream({"type": "novelty", "n": 1}, gone), stream(gone)]
    events = client.run("r").events()
    assert next(events).raw == {"type": "novelty", "n": 1}
    with pytest.raises(api.NotFound, match="the run is gone"):
        next(events)


def test_a_quiet_run_is_no_outage_and_a_timeout_ends_its_stream(connect: Any, proxy: Proxy, other: Any) -> None:
    run = play(other, ("say", "Zzz"), ("sleep", "1h"))
    eventually(lambda: run.report().suspended)
    tokens = connect(proxy.url, timeout=2, silence=1).run(run.id).tokens(timeout=4)
    with pytest.raises(api.Timeout):
        list(tokens)
    assert tokens.text == "Zzz"
    run.cancel()


def test_tokens_can_be_narrowed(client: Any) -> None:
    run = client.start("pair")
    assert [(token, token.step) for token in run.tokens()] == [("first ", "one"), ("second", "two")]
    assert (list(run.tokens(step="two")), list(run.tokens(agent="echo"))) == (["second"], [])


def test_a_loop_that_is_left_or_cancelled_loses_nothing(other: muster.Client, system: System) -> None:
    run = play(other, ("say", "a"), ("wait_for", "go"), ("say", "b"))

    async def read() -> list[str]:
        async with muster.AsyncClient(f"http://{system.address}") as client:
            tokens = client.run(run.id).tokens()
            async for _ in tokens:
                break
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(tokens), 0.2)
            # The blocking client works inside an event loop too, as in a notebook.
            run.signal("go")
            return [token async for token in tokens]

    tokens = run.tokens()
    for _ in tokens:
        break
    assert asyncio.run(read()) == list(tokens) == ["b"]


def test_lists_are_paged_and_filters_act_on_many_runs(client: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("muster.client._async.PAGE_SIZE", 2)
    labels = {"batch": unique()}
    runs = [client.start("checked", number, labels=labels) for number in range(5)]
    waits = {run.next_wait().id for run in runs}
    newest_first = [run.id for run in reversed(runs)]
    assert [each.run_id for each in client.list(labels=labels, since=timedelta(hours=1))] == newest_first
    assert [each.run_id for each in client.list(labels=labels, target="checked", limit=3)] == newest_first[:3]
    assert list(client.list(labels=labels, until="1h")) == []
    assert list(client.list(labels=labels, status="failed")) == list(client.list(limit=0)) == []
    eventually(lambda: waits <= {wait.id for wait in client.waits()})

    counted = client.cancel_all(labels=labels, confirm=False)
    assert (counted.matched, counted.runs, runs[0].report().status) == (5, [], "waiting")
    assert len(client.cancel_all(labels=labels, reason="enough", confirm=True).runs) == 5
    eventually(lambda: len(list(client.list(labels=labels, status="cancelled"))) == 5)
    for each in client.retry_all(labels=labels, status="cancelled", confirm=True).runs:
        retry = client.run(each.retry_id)
        client.approve(retry.next_wait())
        retry.result()

    assert runs[0].forget().runs == [runs[0].id]
    assert (client.forget(labels=labels, confirm=False).erased, runs[1].report().input) == (False, 1)
    assert client.forget(labels=labels, confirm=True).erased
    assert list(client.list(labels=labels)) == []


def test_schedules_and_agents(client: Any) -> None:
    assert client.pause_schedule("yearly").paused and client.schedules()[0].paused
    assert client.resume_schedule("yearly").next.day == 29
    assert client.run_schedule("yearly").result() == {}
    with pytest.raises(api.NotFound):
        client.run_schedule("daily")
    eventually(lambda: {agent.name for agent in client.agents() if agent.alive} >= {"teller", "echo", "unsure"})


def test_the_url_and_the_token_come_from_the_environment(
    connect: Any, system: System, nobody: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    broker = (system.folder / ".muster/broker.url").read_text().strip()
    system.spawn(address, "serve", "--listen", address, NATS_URL=broker, MUSTER_TOKEN=TOKEN)
    monkeypatch.setenv("MUSTER_URL", f"{nobody}, http://{address}/")
    with pytest.raises(api.Denied):
        connect().agents()
    monkeypatch.setenv("MUSTER_TOKEN", TOKEN)
    assert connect().start("echo", 1).result() == 1
    with pytest.raises(api.InvalidRequest) as raised:
        connect(token="secret\nsecret")
    assert "secret" not in str(raised.value) and raised.value.__context__ is None
    system.stop(address)


def test_a_proxy_of_the_environment_is_used_except_for_loopback(
    connect: Any, system: System, proxy: Proxy, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    proxy.choose = lambda _: Fault(reply=reply(200, '{"agents": []}'))
    for address in (system.address, system.address.replace("127.0.0.1", "localhost")):
        assert connect(f"http://{address}").agents()
    assert not proxy.requests
    # Only the test's proxy sees this name, and it answers by itself.
    assert connect("http://muster.invalid/prefix").agents() == []
    assert proxy.requests[0].startswith("GET http://muster.invalid/prefix/api/v1/agents ")


def test_a_closed_client_says_so(client: Any) -> None:
    client.close()
    with pytest.raises(api.InvalidRequest, match="closed"):
        client.agents()


def test_a_missing_argument_is_reported_for_the_class_that_was_called():
    with muster.Client("http://127.0.0.1:26999") as client, pytest.raises(TypeError) as raised:
        client.forget(session="s")
    assert str(raised.value).startswith("Client.forget() missing") and "'confirm'" in str(raised.value)
