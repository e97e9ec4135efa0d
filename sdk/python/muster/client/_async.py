"""The client's calls. `_blocking` offers the same ones without `await`."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Generic, Literal, Protocol, TypeVar, overload

from .._arguments import Duration
from .._json import Misfit
from .._values import Json
from . import _requests as requests
from ._calls import Backoff, Deadline, Servers
from ._errors import Conflict, RunFailed, RunWaiting, Timeout, Unavailable, UnexpectedOutput, invalid
from ._events import DoneEvent, Event
from ._records import AgentStatus, Bulk, Forgotten, ListedRun, Report, Schedule, Wait, read
from ._requests import OMITTED, Request, body, segment
from ._stream import GRACE, EventStream, timed_out
from ._text import Token, TokenStream, Transcript
from ._transport import AsyncTransport

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
S = TypeVar("S", bound="AsyncStream[Any]")
Seconds = float | timedelta
Action = Literal["retry", "supply", "accept", "fail"]
TIMEOUT = 30.0
# The server sends a comment on a stream that has been idle for 15 s, and answers a call within about 10 s.
SILENCE = 20.0
PAGE_SIZE = 200


class Source(Protocol[T_co]):
    async def take(self) -> T_co | None: ...

    async def close(self) -> None: ...


class AsyncStream(Generic[T_co]):
    """An iterator that holds a connection while a loop runs over it. A second loop goes on where the first stopped."""

    def __init__(self, source: Source[T_co]) -> None:
        self._source = source
        self._loops = 0

    async def __aiter__(self) -> AsyncIterator[T_co]:
        self._loops += 1
        try:
            while (item := await self._source.take()) is not None:
                yield item
        finally:
            # The event loop runs this some time after a `break`, when a second loop may be reading.
            self._loops -= 1
            if not self._loops:
                await self.aclose()

    async def __anext__(self) -> T_co:
        if (item := await self._source.take()) is None:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        await self._source.close()

    async def __aenter__(self: S) -> S:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class AsyncTokens(AsyncStream[Token]):
    """A run's text as it is written."""

    _source: TokenStream

    @property
    def text(self) -> str:
        """All the text so far, without what was taken back."""
        return self._source.text()

    @property
    def report(self) -> Report | None:
        """The report with which the stream has ended, or None until then."""
        return self._source.report


class AsyncRun:
    """A handle for one run. It holds only the id, so any process can make another with `client.run(id)`."""

    def __init__(self, client: "AsyncClient", id: str) -> None:
        self._client, self._servers = client, client._servers
        self._path = f"/runs/{segment('the id of a run', id)}"
        self.id = id

    def __repr__(self) -> str:
        return f"AsyncRun({self.id!r})"

    async def report(self) -> Report:
        """Where the run stands now."""
        return await self._call(Request(self._path))

    @overload
    async def result(self, of: type[T], *, timeout: Seconds | None = None, through_waits: bool = True) -> T: ...
    @overload
    async def result(self, of: Any = Any, *, timeout: Seconds | None = None, through_waits: bool = True) -> Any: ...
    async def result(self, of: Any = Any, *, timeout: Seconds | None = None, through_waits: bool = True) -> Any:
        """Waits for the run to end, and returns its output as the type `of`. Raises `RunFailed` if it has none.

        It also waits while the run waits for a person. With `through_waits=False` it raises `RunWaiting` then.
        """
        shape = requests.shape_of(of)
        report = await self._final_report(deadline_of(timeout), through_waits)
        if not report.has_ended:
            reasons = "; ".join(wait.reason for wait in report.waiting[:3])
            message = f"run {self.id!r} waits for a person: {reasons}"
            raise RunWaiting("waiting", message, "settle its waits, and ask for the result again", report)
        if report.status not in ("complete", "partial"):
            causes = "; ".join(f"{error.message} ({error.code})" for error in report.errors[-3:]) or report.summary
            message = f"run {self.id!r} has ended as {report.status}: {causes}"
            remedy = "`retry()` reuses the finished steps, and starts each other step afresh, without its checkpoints"
            raise RunFailed(report.status, message, remedy, report)
        try:
            return shape.load(report.output)
        except Misfit as misfit:
            message = f"the output of run {self.id!r} does not fit `of`: {misfit}"
            raise UnexpectedOutput("unexpected_output", message, "correct the type, or leave it out", report) from None

    def tokens(
        self,
        *,
        step: str | None = None,
        agent: str | None = None,
        timeout: Seconds | None = None,
        through_waits: bool = True,
    ) -> AsyncTokens:
        """The text that the run's agents emit, from its start and until the run ends, whether or not it succeeds.

        With `through_waits=False` it also ends when the run waits for a person.
        """
        return AsyncTokens(TokenStream(self._follow("", through_waits, deadline_of(timeout)), Transcript(step, agent)))

    def events(
        self, *, after: str | None = None, timeout: Seconds | None = None, through_waits: bool = True
    ) -> AsyncStream[Event]:
        """The run's events, from its start or after the one with the id `after`. The last is a `DoneEvent`."""
        last_id = requests.header("the id of an event", after) if after else ""
        return AsyncStream(self._follow(last_id, through_waits, deadline_of(timeout)))

    async def waits(self) -> list[Wait]:
        """The approvals, questions and escalations that are open now, in nested runs too."""
        return (await self.report()).waiting

    async def next_wait(self, *, timeout: Seconds | None = None) -> Wait | None:
        """Waits until the run has an open wait, and returns the oldest. Returns None once the run has ended."""
        deadline, backoff = deadline_of(timeout), Backoff()
        # It polls, because no event says that a wait has opened while other steps go on.
        while not (report := await self._report_by(deadline)).waiting:
            if report.has_ended:
                return None
            if not deadline.left():
                raise timed_out(self.id, report)
            await self._servers.sleep(min(backoff.next() / 2, deadline.left()))
        return min(report.waiting, key=lambda wait: wait.since)

    async def approve(self, *, input: Any = OMITTED, reason: str | None = None, by: str | None = None) -> Report:
        """Approves the run's one open approval. For a tool call, `input` replaces the arguments."""
        return await self._client.approve(await self._only_wait("approval"), input=input, reason=reason, by=by)

    async def reject(self, reason: str, *, by: str | None = None) -> Report:
        """Rejects the run's one open approval."""
        return await self._client.reject(await self._only_wait("approval"), reason, by=by)

    async def answer(self, input: Any, *, by: str | None = None) -> Report:
        """Answers the run's one open question."""
        return await self._client.answer(await self._only_wait("question"), input, by=by)

    async def resolve(
        self, action: Action, payload: Any = OMITTED, *, reason: str | None = None, by: str | None = None
    ) -> Report:
        """Resolves the run's one open escalation. The action `supply` takes a `payload`."""
        return await self._client.resolve(await self._only_wait("escalation"), action, payload, reason=reason, by=by)

    async def signal(self, name: str, input: Any = OMITTED, *, key: str | None = None) -> Report:
        """Sends a signal. The run accepts one for each name and `key`."""
        path = f"{self._path}/signals/{segment('the name of a signal', name)}"
        key = requests.idempotency_key("the key of a signal", key)
        return await self._call(Request(path, body({}, input=input), key=key))

    async def wake(self) -> Report:
        """Ends the sleeps that the run is in now."""
        return await self._call(Request(f"{self._path}/wake", body({}), is_repeatable=False))

    async def cancel(self, reason: str | None = None) -> Report:
        """Cancels the run, unless it has ended. It may still be undoing its steps when this returns."""
        return await self._call(Request(f"{self._path}/cancel", body({"reason": reason})))

    async def retry(self, *, from_step: str | None = None, id: str | None = None) -> "AsyncRun":
        """Starts a new run from this one, which has ended. Finished steps are reused, up to `from_step`.

        Any other step is a new task without the old one's checkpoints, so it repeats its model calls and its tools.
        """
        key = requests.idempotency_key("the id of a run", id)
        report = await self._call(Request(f"{self._path}/retry", body({"from": from_step}), key=key))
        return self._client.run(report.run_id)

    async def forget(self) -> Forgotten:
        """Erases the run, which has ended, for good."""
        return await self._client.forget(run=self.id, confirm=True)

    async def _call(self, request: Request) -> Report:
        return read(Report, await self._servers.call(request))

    def _follow(self, after: str, through_waits: bool, deadline: Deadline) -> EventStream:
        return EventStream(self._servers, self.id, self._path, after, through_waits, deadline)

    async def _report_by(self, deadline: Deadline) -> Report:
        """Even a timeout of zero has time to ask once."""
        time_left = max(deadline.left(), 4 * GRACE)
        try:
            return read(Report, await self._servers.call(Request(self._path), time_left))
        except Unavailable as error:
            if time_left >= self._servers.timeout:
                raise
            raise Timeout("timeout", f"the timeout has passed: {error.message}", error.remedy) from error

    async def _final_report(self, deadline: Deadline, through_waits: bool) -> Report:
        # For a run that has ended, this spares reading all of its events.
        report = await self._report_by(deadline)
        if report.has_ended or (report.status == "waiting" and not through_waits):
            return report
        try:
            async with AsyncStream(self._follow("", through_waits, deadline)) as events:
                while not isinstance(event := await anext(events), DoneEvent):
                    pass
                return event.report
        except Timeout:
            report = await self._report_by(deadline)
        if not report.has_ended:
            raise timed_out(self.id, report)
        return report

    async def _only_wait(self, kind: str) -> Wait:
        report = await self.report()
        waits = [wait for wait in report.waiting if wait.kind == kind]
        if not waits:
            message = f"run {self.id!r} has no open {kind}: {report.summary}"
            raise Conflict("usage", message, "`next_wait()` waits for one to open")
        if len(waits) > 1:
            message = f"run {self.id!r} has {len(waits)} open {kind}s"
            raise Conflict("usage", message, "give one of its `waits()` to the client's method of the same name")
        return waits[0]


class AsyncClient:
    """Starts, follows and steers runs through the HTTP API of `muster dev` or `muster serve`.

    `url` is one server of the system or several, and is MUSTER_URL by default, as `token` is MUSTER_TOKEN. A call is
    tried again for up to `timeout` seconds, and so is a stream that has broken. A connection on which nothing arrives
    for `silence` seconds counts as broken.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        timeout: Seconds = TIMEOUT,
        silence: Seconds = SILENCE,
    ) -> None:
        self._servers = Servers(url, token, timeout, silence, self._connect)

    _connect: Any = AsyncTransport

    async def aclose(self) -> None:
        """Closes the connections. The runs go on."""
        await self._servers.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def start(
        self,
        target: str,
        input: Any = OMITTED,
        *,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        id: str | None = None,
        priority: Literal["high", "normal", "low"] | None = None,
        after: Duration | None = None,
        at: datetime | str | None = None,
        traceparent: str | None = None,
    ) -> AsyncRun:
        """Starts a run of an agent, a workflow or a team. A second start with the same `id` gives the same run."""
        if priority not in (None, "high", "normal", "low"):
            raise invalid(f"`priority` is {priority!r:.100}", 'give "high", "normal" or "low"')
        options = {
            "session_id": session,
            "labels": requests.label_set(labels),
            "priority": priority,
            "after": requests.duration("after", after),
            "at": requests.moment("at", at),
        }
        run = self.run(requests.idempotency_key("the id of a run", id))
        headers = {"traceparent": requests.header("a traceparent", traceparent)} if traceparent else {}
        await self._servers.call(Request("/runs", body(options, target=target, input=input), [], headers, run.id))
        return run

    def run(self, id: str) -> AsyncRun:
        """A handle for a run that was started earlier. This makes no request."""
        return AsyncRun(self, id)

    async def approve(
        self,
        wait: Wait | str,
        *,
        input: Any = OMITTED,
        reason: str | None = None,
        by: str | None = None,
        key: str | None = None,
    ) -> Report:
        """Approves an approval. For a tool call, `input` replaces the arguments."""
        return await self._settle(wait, "approve", body({"reason": reason, "by": by}, input=input), key)

    async def reject(self, wait: Wait | str, reason: str, *, by: str | None = None, key: str | None = None) -> Report:
        """Rejects an approval."""
        return await self._settle(wait, "reject", body({"reason": reason, "by": by}), key)

    async def answer(self, wait: Wait | str, input: Any, *, by: str | None = None, key: str | None = None) -> Report:
        """Answers a question."""
        return await self._settle(wait, "answer", body({"by": by}, input=input), key)

    async def resolve(
        self,
        wait: Wait | str,
        action: Action,
        payload: Any = OMITTED,
        *,
        reason: str | None = None,
        by: str | None = None,
        key: str | None = None,
    ) -> Report:
        """Resolves an escalation. The action `supply` takes a `payload`."""
        return await self._settle(
            wait, "resolve", body({"reason": reason, "by": by}, action=action, payload=payload), key
        )

    async def waits(self) -> AsyncIterator[Wait]:
        """The open waits of the whole system, oldest first."""
        async for wait in self._pages("/waits", [], "waiting", "after", None):
            yield read(Wait, wait)

    async def forget(
        self,
        *,
        run: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        confirm: bool,
    ) -> Forgotten:
        """Erases one run, a session, or the runs with these labels. With `confirm=False` it only lists them."""
        what = {"run_id": run, "session_id": session, "labels": requests.label_set(labels)}
        return read(Forgotten, await self._servers.call(Request("/forget", body(what, confirm=confirm), is_slow=True)))

    async def cancel_all(
        self,
        *,
        status: str | None = None,
        target: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        reason: str | None = None,
        confirm: bool,
    ) -> Bulk:
        """Cancels the runs that match every filter. With `confirm=False` it only counts them."""
        filter = requests.run_filter(status, target, session, labels, since, until)
        content = body({"reason": reason}, filter=filter, confirm=confirm)
        # A repeat would also cancel the runs that have started since.
        return read(Bulk, await self._servers.call(Request("/bulk/cancel", content, is_repeatable=not confirm)))

    async def retry_all(
        self,
        *,
        status: str | None = None,
        target: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        from_step: str | None = None,
        again: bool = False,
        confirm: bool,
    ) -> Bulk:
        """Retries the runs that match every filter. With `confirm=False` it only counts them."""
        filter = requests.run_filter(status, target, session, labels, since, until)
        content = body({"from": from_step}, filter=filter, again=again, confirm=confirm)
        return read(Bulk, await self._servers.call(Request("/bulk/retry", content, is_repeatable=not confirm)))

    async def agents(self) -> list[AgentStatus]:
        """The system's agents and its leader, and whether each has a live replica."""
        return [read(AgentStatus, each) for each in (await self._servers.call(Request("/agents")))["agents"]]

    async def schedules(self) -> list[Schedule]:
        """The system's schedules."""
        return [read(Schedule, each) for each in (await self._servers.call(Request("/schedules")))["schedules"]]

    async def run_schedule(self, name: str) -> AsyncRun:
        """Starts a run of a schedule now."""
        return self.run((await self._act_on_schedule(name, "run", is_repeatable=False))["run_id"])

    async def pause_schedule(self, name: str) -> Schedule:
        """Stops a schedule from starting runs."""
        return read(Schedule, await self._act_on_schedule(name, "pause", is_repeatable=True))

    async def resume_schedule(self, name: str) -> Schedule:
        """Lets a paused schedule start runs again."""
        return read(Schedule, await self._act_on_schedule(name, "resume", is_repeatable=True))

    async def _act_on_schedule(self, name: str, verb: str, *, is_repeatable: bool) -> Json:
        path = f"/schedules/{segment('the name of a schedule', name)}/{verb}"
        return await self._servers.call(Request(path, body({}), is_repeatable=is_repeatable))

    async def _settle(self, wait: Wait | str, verb: str, content: bytes, key: str | None) -> Report:
        """By the key, the server tells a repeat of this answer from another answer to the same wait."""
        path = f"/waits/{segment('the id of a wait', wait.id if isinstance(wait, Wait) else wait)}/{verb}"
        key = requests.idempotency_key("the key of an answer", key)
        return read(Report, await self._servers.call(Request(path, content, key=key, needs_leader=True)))

    async def _pages(
        self, path: str, query: list[tuple[str, str]], rows: str, cursor: str, limit: int | None
    ) -> AsyncIterator[Json]:
        left = math.inf if limit is None else limit
        position: list[tuple[str, str]] = []
        while left > 0:
            size = ("limit", str(min(left, PAGE_SIZE)))
            page = await self._servers.call(Request(path, query=[*query, size, *position]))
            for row in page[rows]:
                yield row
            if page["next"] is None:
                return
            left -= len(page[rows])
            position = [(cursor, str(page["next"]))]

    # This comes last, since its name hides the built-in `list` from the annotations below it.
    async def list(
        self,
        *,
        status: str | None = None,
        target: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[ListedRun]:
        """The runs that match every filter, newest first. It fetches pages as they are needed."""
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise invalid(f"`limit` is {limit!r:.100}", "give a number of runs, or None for all")
        query = requests.as_query(requests.run_filter(status, target, session, labels, since, until))
        async for run in self._pages("/runs", query, "runs", "before", limit):
            yield read(ListedRun, run)


def deadline_of(timeout: Seconds | None) -> Deadline:
    return Deadline(None if timeout is None else requests.seconds("timeout", timeout))
