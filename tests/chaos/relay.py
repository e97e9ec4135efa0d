"""The process that carries the bytes of every proxy. In the trial's own process they would wait for the interpreter's
lock, behind the archive and the garbage collector, and the broker would seem slow to every replica.

It reads one command per line, as JSON, and answers each with a line. It ends when its input does."""

import asyncio
import json
import sys
from typing import cast

HOST = "127.0.0.1"


class Port:
    """One proxy: where it leads, and its connections."""

    server: asyncio.Server

    def __init__(self) -> None:
        self.target: int | None = None
        self.is_silent = False
        self.ends: set[End] = set()

    def reset(self) -> None:
        for end in list(self.ends):
            end.transport.abort()
        self.is_silent = False


class End(asyncio.Protocol):
    """One of the two sockets of a connection. What it reads, the other writes."""

    transport: asyncio.Transport

    def __init__(self, port: Port, other: "End | None" = None) -> None:
        self._port, self._other = port, other

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._port.ends.add(self)
        if self._other:
            self._other._join(self)
        elif self._port.target is None or self._port.is_silent:
            transport.close()
        else:
            self.transport.pause_reading()
            self._dialling = asyncio.create_task(self._dial(self._port.target))

    async def _dial(self, target: int) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: End(self._port, self), HOST, target)
        except OSError:
            self.transport.close()

    def _join(self, other: "End") -> None:
        self._other = other
        if self.transport.is_closing():
            other.transport.close()
        else:
            self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._other and not self._port.is_silent and not self._other.transport.is_closing():
            self._other.transport.write(data)

    def pause_writing(self) -> None:
        if self._other:
            self._other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self._other:
            self._other.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._port.ends.discard(self)
        if self._other:
            self._other.transport.close()


async def _open() -> Port:
    port = Port()
    port.server = await asyncio.get_running_loop().create_server(lambda: End(port), HOST, 0)
    return port


async def _serve() -> None:
    ports: dict[int, Port] = {}
    while line := await asyncio.to_thread(sys.stdin.readline):
        command, number, target = json.loads(line)
        if command == "open":
            port = await _open()
            number = port.server.sockets[0].getsockname()[1]
            ports[number] = port
        elif command == "lead to":
            ports[number].target = target
        elif command == "silence":
            ports[number].is_silent = True
        elif command == "reset":
            ports[number].reset()
        else:
            raise ValueError(f"`{command}` is no command")
        print(number, flush=True)


if __name__ == "__main__":
    asyncio.run(_serve())
