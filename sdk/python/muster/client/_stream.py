"""Follows a run's events, over as many connections and servers as it takes."""

import time
from collections import deque
from dataclasses import dataclass

from ._calls import CHECK_URL, Backoff, Deadline, Server, Servers, Setback, broken, not_muster
from ._errors import ClientError, Timeout, Unavailable, from_problem
from ._events import DoneEvent, Event, EventParser
from ._records import Report
from ._requests import Request
from ._transport import Body, httpx

# By how many seconds a stream may overrun its deadline.
GRACE = 0.5
# A connection that has lasted this many seconds was no part of an outage, even if it brought nothing new.
STEADY = 1.0


@dataclass
class Connection:
    server: Server
    body: Body
    parser: EventParser
    patience: float
    opened_at: float


def timed_out(run_id: str, report: Report | None = None) -> Timeout:
    message = f"the timeout has passed for run {run_id!r}" + (f": {report.summary}" if report else "")
    return Timeout("timeout", message, "the run goes on; wait for it again, or cancel it")


class EventStream:
    """It connects at the first `take`. After `close`, an error or a cancellation, the next `take` loses nothing."""

    def __init__(
        self, servers: Servers, run_id: str, path: str, after: str, through_waits: bool, deadline: Deadline
    ) -> None:
        self.servers, self.run_id, self.path, self.deadline = servers, run_id, path, deadline
        self.query = [] if through_waits else [("through_waits", "false")]
        self.last_id = after
        self.received: deque[Event] = deque()
        self.has_ended = False
        self.connection: Connection | None = None
        self.outage: Deadline | None = None
        self.backoff = Backoff()

    async def take(self) -> Event | None:
        """The next event, or None after the last."""
        try:
            while not self.received and not self.has_ended:
                await self.receive_or_pause()
        except BaseException:
            self.end_outage()
            await self.close()
            raise
        if self.has_ended:
            await self.close()
        return self.received.popleft() if self.received else None

    async def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            await connection.body.close()

    async def receive_or_pause(self) -> None:
        if not self.deadline.left():
            raise timed_out(self.run_id)
        # The timeout of a connection's reads is fixed when it opens, so near the deadline it takes a new one.
        if self.connection is not None and self.connection.patience > self.deadline.left() + GRACE:
            await self.close()
        server = self.connection.server if self.connection else self.servers.current
        try:
            if self.connection is None:
                await self.connect(server)
            else:
                await self.receive(self.connection)
        except Setback as setback:
            await self.close()
            self.servers.move_on_from(server)
            self.outage = self.outage or Deadline(self.servers.timeout)
            pause = max(self.backoff.next(), setback.retry_after)
            if pause >= self.outage.left():
                raise setback.error from setback.__cause__
            if not self.received:
                await self.servers.sleep(min(pause, self.deadline.left()))

    async def connect(self, server: Server) -> None:
        headers = {"Accept": "text/event-stream"} | ({"Last-Event-ID": self.last_id} if self.last_id else {})
        request = Request(f"{self.path}/events", query=self.query, headers=headers)
        left = self.deadline.left()
        patience = min(self.servers.silence, left, max(left / 2, GRACE))
        response, body = await self.servers.open(server, request, patience)
        self.connection = Connection(server, body, EventParser(self.last_id), patience, time.monotonic())
        if response.status_code == 204:
            self.has_ended = True
        elif not response.headers.get("content-type", "").startswith("text/event-stream"):
            raise not_muster(server, response)

    async def receive(self, connection: Connection) -> None:
        for event in connection.parser.feed(await self.read(connection)):
            if event.type == "error":
                error = from_problem(event.raw, None) or ClientError("bad_response", f"the stream failed: {event.raw}")
                if isinstance(error, Unavailable):
                    raise Setback(error)
                if not self.received:
                    raise error
                # The caller first gets what came before. A new connection then meets the error again.
                return await self.close()
            if event.id != self.last_id:
                self.end_outage()
            self.last_id = event.id
            self.received.append(event)
            self.has_ended |= isinstance(event, DoneEvent)

    async def read(self, connection: Connection) -> bytes:
        try:
            if (received := await connection.body.read()) is not None:
                return received
            failure: Exception = Setback(
                Unavailable("unreachable", f"{connection.server.url} ended the stream early", CHECK_URL)
            )
        except httpx.RequestError as error:
            failure = broken(connection.server, error)
            failure.__cause__ = error
        if time.monotonic() - connection.opened_at >= min(STEADY, connection.patience):
            self.end_outage()
        raise failure

    def end_outage(self) -> None:
        self.outage, self.backoff = None, Backoff()
