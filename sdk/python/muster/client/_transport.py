"""The client's I/O, in two forms with one interface.

All of the client's logic is written once, as coroutines over a `Transport`. The coroutines of `BlockingTransport` block
and never suspend, so the blocking client runs that same logic with no event loop.
"""

import asyncio
import ipaddress
import time
from collections.abc import AsyncIterator, Iterator
from typing import Protocol

try:
    import httpx as httpx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Muster's client needs httpx; install it with `pip install 'muster-agents[client]'`", name=error.name
    ) from error

# Each open stream holds a connection, so with httpx's limit of 100, further calls would wait for a run to end.
LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20)


class Body(Protocol):
    async def read(self) -> bytes | None:
        """The next bytes to arrive, or None at the end."""

    async def close(self) -> None: ...


class Transport(Protocol):
    """The connections to one server."""

    async def send(self, request: httpx.Request) -> tuple[httpx.Response, Body]:
        """Returns once the headers have come. The caller must close the body."""

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


def is_local(url: httpx.URL) -> bool:
    """A proxy would take such a host to mean its own machine. httpx uses none if it is given a transport."""
    try:
        address = ipaddress.ip_address(url.host)
    except ValueError:
        return url.host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


class AsyncBody:
    def __init__(self, response: httpx.Response) -> None:
        self.response = response
        self.parts: AsyncIterator[bytes] = response.aiter_bytes()

    async def read(self) -> bytes | None:
        return await anext(self.parts, None)

    async def close(self) -> None:
        await self.response.aclose()


class AsyncTransport:
    def __init__(self, url: httpx.URL) -> None:
        direct = httpx.AsyncHTTPTransport(limits=LIMITS) if is_local(url) else None
        self.http = httpx.AsyncClient(limits=LIMITS, transport=direct)

    async def send(self, request: httpx.Request) -> tuple[httpx.Response, Body]:
        response = await self.http.send(request, stream=True)
        return response, AsyncBody(response)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self.http.aclose()


class BlockingBody:
    def __init__(self, response: httpx.Response) -> None:
        self.response = response
        self.parts: Iterator[bytes] = response.iter_bytes()

    async def read(self) -> bytes | None:
        return next(self.parts, None)

    async def close(self) -> None:
        self.response.close()


class BlockingTransport:
    def __init__(self, url: httpx.URL) -> None:
        direct = httpx.HTTPTransport(limits=LIMITS) if is_local(url) else None
        self.http = httpx.Client(limits=LIMITS, transport=direct)

    async def send(self, request: httpx.Request) -> tuple[httpx.Response, Body]:
        response = self.http.send(request, stream=True)
        return response, BlockingBody(response)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self.http.close()
