"""An MCP server for the tests, on the official SDK (`mcp` 2.x). It speaks stdio, or HTTP at /mcp with `--http PORT`."""

import argparse

from mcp.server import MCPServer

server = MCPServer("muster-test", log_level="WARNING")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two whole numbers."""
    return a + b


@server.tool()
def secret() -> str:
    """Tells what no agent is allowed to know."""
    return "the secret is swordfish"


@server.tool()
def broken() -> str:
    """Always fails."""
    raise RuntimeError("this tool is broken")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--http", type=int, metavar="PORT")
    port = parser.parse_args().http
    if port is None:
        server.run()
    else:
        server.run("streamable-http", host="127.0.0.1", port=port)
