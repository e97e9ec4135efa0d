"""Keeps an MCP server connected while any task uses it. The SDK leaves that to the program around the agent."""

import asyncio
import contextlib
import contextvars

from agents.mcp import MCPServer


class Connection:
    """A server must be cleaned up by the asyncio task that has connected it, so each has a task of its own."""

    def __init__(self, server: MCPServer, previous: "Connection | None") -> None:
        self.server = server
        self.users: set[contextlib.AsyncExitStack] = set()
        self.is_unused = asyncio.Event()
        self.connected: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # In an empty context it belongs to no job, so it neither keeps one alive nor ends with one.
        self.keeper = contextvars.Context().run(asyncio.create_task, self.keep(previous))

    async def keep(self, previous: "Connection | None") -> None:
        if previous is not None:
            await asyncio.wait([previous.keeper])
        try:
            await self.server.connect()  # type: ignore[no-untyped-call]
            self.connected.set_result(None)
            await self.is_unused.wait()
        except Exception as error:
            self.is_unused.set()
            self.connected.set_exception(
                ConnectionError(f"cannot connect to the MCP server {self.server.name!r}: {error}")
            )
        finally:
            self.connected.cancel()
            try:
                await self.server.cleanup()  # type: ignore[no-untyped-call]
            finally:
                if CONNECTIONS.get(id(self.server)) is self:
                    del CONNECTIONS[id(self.server)]

    async def release(self, user: contextlib.AsyncExitStack) -> None:
        self.users.remove(user)
        if not self.users:
            self.is_unused.set()
            await asyncio.wait([self.keeper])


CONNECTIONS: dict[int, Connection] = {}


async def connect(server: MCPServer, resources: contextlib.AsyncExitStack) -> None:
    """The server stays connected at least until `resources` is closed."""
    connection = CONNECTIONS.get(id(server))
    if connection is None and getattr(server, "session", None) is not None:
        # The agent's own code has connected it.
        return
    if connection is None or connection.is_unused.is_set():
        connection = CONNECTIONS[id(server)] = Connection(server, connection)
    if resources not in connection.users:
        connection.users.add(resources)
        resources.push_async_callback(connection.release, resources)
    await asyncio.shield(connection.connected)
