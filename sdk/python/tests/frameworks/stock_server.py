"""An MCP server on standard input and output. It writes down each call in the file `stock`."""

from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("stock", log_level="ERROR")


@server.tool()
def stock(item: str) -> str:
    """Counts an item."""
    with Path("stock").open("a") as ledger:
        ledger.write(item + "\n")
    return f"7 of {item}"


if __name__ == "__main__":
    server.run()
