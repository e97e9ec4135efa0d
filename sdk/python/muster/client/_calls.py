"""Sends a request to one of the servers, and tries again for as long as that is safe and there is time."""

import email.utils
import json
import math
import os
import random
import ssl
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlencode

from .._values import Json
from ._errors import ClientError, Unavailable, class_of, from_problem, invalid
from ._requests import Request, header, seconds
from ._transport import Body, Transport, httpx

DEFAULT_URL = "http://127.0.0.1:7700"
CONNECT_TIMEOUT = 5.0
LONGEST_PAUSE = 2.0
LARGE_BODY = 1 << 20
CHECK_URL = "check that `muster dev` or `muster serve` runs there, or set MUSTER_URL to the address that it prints"


class Server(NamedTuple):
    url: str
    transport: Transport


class Setback(Exception):
    """One try has failed, and another may succeed."""

    def __init__(self, error: ClientError, *, may_have_acted: bool = True, retry_after: float = 0) -> None:
        self.error, self.may_have_acted, self.retry_after = error, may_have_acted, retry_after


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self.at = math.inf if seconds is None else time.monotonic() + seconds

    def left(self) -> float:
        return max(self.at - time.monotonic(), 0)


class Backoff:
    """Pauses that double. They are partly random, so that the clients of a server that died do not return at once."""

    def __init__(self) -> None:
        self.longest = 0.05

    def next(self) -> float:
        self.longest = min(self.longest * 2, LONGEST_PAUSE)
        return random.uniform(self.longest / 2, self.longest)


class Servers:
    """The servers of one system. Calls go to the same one until it fails, and then to the next."""

    def __init__(
        self,
        url: str | Sequence[str] | None,
        token: str | None,
        timeout: float | timedelta,
        silence: float | timedelta,
        connect: Callable[[httpx.URL], Transport],
    ) -> None:
        self.timeout, self.silence = seconds("timeout", timeout), seconds("silence", silence)
        if not (self.timeout and self.silence):
            raise invalid("the client's `timeout` or `silence` is zero", "give it time for a request")
        self.headers = authorization(os.environ.get("MUSTER_TOKEN") if token is None else token)
        urls = read_urls(os.environ.get("MUSTER_URL") or DEFAULT_URL if url is None else url)
        self.all = [Server(str(each).rstrip("/"), connect(each)) for each in urls]
        self.current = self.all[0]
        self.is_closed = False

    async def close(self) -> None:
        self.is_closed = True
        for server in self.all:
            await server.transport.close()

    async def sleep(self, seconds: float) -> None:
        await self.current.transport.sleep(seconds)

    def move_on_from(self, server: Server) -> None:
        if self.current is server:
            self.current = self.all[(self.all.index(server) + 1) % len(self.all)]

    async def call(self, request: Request, timeout: float = math.inf) -> Json:
        deadline, backoff = Deadline(min(timeout, self.timeout)), Backoff()
        may_have_acted, stored = False, None
        while True:
            server = self.current
            patience = math.inf if request.is_slow or not request.is_repeatable else self.silence
            try:
                return await self.try_once(server, request, min(patience, deadline.left()))
            except Setback as setback:
                self.move_on_from(server)
                may_have_acted |= setback.may_have_acted and request.body is not None
                stored = setback.error if setback.error.status == 202 else stored
                pause = max(backoff.next(), setback.retry_after)
                if pause >= deadline.left() or (may_have_acted and not request.is_repeatable):
                    raise given_up(request, stored or setback.error, may_have_acted) from setback.__cause__
            await self.sleep(pause)

    async def try_once(self, server: Server, request: Request, patience: float) -> Json:
        response, body = await self.open(server, request, patience)
        data = await read_json(server, body)
        if not isinstance(data, dict):
            raise not_muster(server, response)
        if response.status_code == 202 and request.needs_leader:
            message = "the answer is stored, but no leader has taken it"
            raise Setback(Unavailable("no_leader", message, "check that a leader runs", 202))
        return data

    async def open(self, server: Server, request: Request, patience: float) -> tuple[httpx.Response, Body]:
        """Gives a response of success, of which no read waits for longer than `patience`."""
        if self.is_closed:
            raise invalid("the client is closed", "use its runs and streams before its `with` block ends")
        try:
            response, body = await server.transport.send(self.build(server, request, patience))
        except httpx.InvalidURL as error:
            raise invalid(f"the request cannot be sent: {error}", "check its id and its filters") from None
        except httpx.RequestError as error:
            raise broken(server, error) from error
        if response.is_success:
            return response, body
        refusal = from_problem(await read_json(server, body), response.status_code) or not_muster(server, response)
        if isinstance(refusal, Unavailable):
            may_have_acted = response.status_code not in (408, 429)
            raise Setback(refusal, may_have_acted=may_have_acted, retry_after=retry_after(response))
        raise refusal

    def build(self, server: Server, request: Request, patience: float) -> httpx.Request:
        headers = self.headers | request.headers
        if request.key is not None:
            headers["Idempotency-Key"] = request.key
        if request.body is not None:
            headers["Content-Type"] = "application/json"
        # A timeout of zero would make the socket non-blocking.
        patience = max(patience, 0.01)
        return httpx.Request(
            "GET" if request.body is None else "POST",
            f"{server.url}/api/v1{request.path}" + (f"?{urlencode(request.query)}" if request.query else ""),
            headers=[(name.encode(), value.encode()) for name, value in headers.items()],
            content=request.body,
            extensions={"timeout": httpx.Timeout(patience, connect=min(patience, CONNECT_TIMEOUT)).as_dict()},
        )


def read_urls(given: str | Sequence[str]) -> list[httpx.URL]:
    remedy = f"give the client or MUSTER_URL an address such as {DEFAULT_URL}"
    urls = []
    for text in given.split(",") if isinstance(given, str) else given:
        if "@" in text:
            raise invalid("the server's URL has a user or a password", "give `token`, or set MUSTER_TOKEN")
        try:
            url = httpx.URL(text.strip())
        except httpx.InvalidURL as error:
            raise invalid(f"{text!r:.100} is not a URL: {error}", remedy) from None
        if url.scheme not in ("http", "https") or not url.host or "?" in text or "#" in text:
            raise invalid(f"{text!r:.100} is not the URL of a server", remedy)
        urls.append(url)
    if not urls:
        raise invalid("the list of servers is empty", remedy)
    return urls


def authorization(token: str | None) -> dict[str, str]:
    if not token:
        return {}
    try:
        return {"Authorization": f"Bearer {header('a token', token.strip())}"}
    except ClientError:
        pass
    # This is outside the `except`, so that no traceback holds the token.
    raise invalid("the token is not printable text", "give the server's MUSTER_TOKEN")


async def read_json(server: Server, body: Body) -> Any:
    """Reads the whole body and closes it. Returns None if it is not JSON."""
    content = bytearray()
    try:
        while (part := await body.read()) is not None:
            content += part
    except httpx.RequestError as error:
        raise broken(server, error) from error
    finally:
        await body.close()
    try:
        return json.loads(content)
    except ValueError:
        return None


def broken(server: Server, error: httpx.RequestError) -> Exception:
    why = "it is silent" if isinstance(error, httpx.TimeoutException) else str(error) or "the connection broke"
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = "set SSL_CERT_FILE to the certificate of the authority that signed it"
            return ClientError("denied", f"the certificate of {server.url} is not trusted: {why}", remedy)
        cause = cause.__cause__ or cause.__context__
    was_sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
    return Setback(
        Unavailable("unreachable", f"no answer from {server.url}: {why}", CHECK_URL), may_have_acted=was_sent
    )


def not_muster(server: Server, response: httpx.Response) -> ClientError:
    status = response.status_code
    message = f"{server.url} answered with the status {status}, and not as a Muster server does"
    if response.has_redirect_location:
        message += f": it redirects to {response.headers['location']!r:.200}"
    # A 404 or a 409 from something else says nothing about a run.
    error_class = ClientError if status == 409 else class_of("bad_response", status)
    return error_class("bad_response", message, "check the URL, and any proxy in front of the server", status)


def retry_after(response: httpx.Response) -> float:
    value = response.headers.get("retry-after", "")
    if value.isdecimal():
        return float(value)
    date = email.utils.parsedate_tz(value)
    return email.utils.mktime_tz(date) - time.time() if date else 0


def given_up(request: Request, last: ClientError, may_have_acted: bool) -> Unavailable:
    message = last.message
    if may_have_acted and request.key is not None:
        message += f"; it may still take effect, and is safe to repeat with the id or key {request.key!r}"
    elif may_have_acted:
        message += "; the request may have taken effect"
    remedy = last.remedy
    # A server or a proxy may refuse such a body half read and hang up. asyncio then drops the refusal too.
    if last.kind == "unreachable" and may_have_acted and (size := len(request.body or b"")) > LARGE_BODY:
        remedy = f"check that the request's {size >> 20} MiB are within `limits.payload`, and that the server runs"
    error = Unavailable(last.kind, message, remedy, last.status)
    error.key = request.key
    return error
