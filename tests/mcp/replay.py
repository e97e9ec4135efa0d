"""An MCP server that answers a call with the bytes of a file, so a test can send what no SDK would.

The tool `reply` takes the `file`, in which `@ID@` stands for the request's id. Each call is appended to `calls.log` as
it came. It speaks stdio, or HTTP if it is given `json` or `sse`, and then writes its port to the file `port`.
"""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SCHEMA = {"type": "object", "properties": {"file": {"type": "string"}, "id": {"maximum": 2**64, "default": 2**64}}}
# It holds the server's pipes until the test's folder is gone.
DAEMON = ["sh", "-c", "while [ -e muster.toml ]; do sleep 0.1; done"]


def answer(line: bytes) -> bytes:
    request = json.loads(line)
    if "id" not in request:
        return b""
    params = request.get("params", {})
    result: dict[str, object]
    if request["method"] == "initialize":
        info = {"name": "replay", "version": "1"}
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": SCHEMA} for name in ("reply", "die", "close")]}
    elif params["name"] == "reply":
        with open("calls.log", "ab") as log:
            log.write(line.strip() + b"\n")
        return Path(params["arguments"]["file"]).read_bytes().replace(b"@ID@", str(request["id"]).encode())
    else:
        print("the disk is full", file=sys.stderr, flush=True)
        if params["name"] == "die":
            subprocess.Popen(DAEMON, start_new_session=True)
            os._exit(3)
        subprocess.Popen(DAEMON, start_new_session=True, stdout=subprocess.DEVNULL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return b""
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode() + b"\n"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = answer(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200 if body else 202)
        self.send_header("content-type", "text/event-stream" if sys.argv[1] == "sse" else "application/json")
        self.end_headers()
        if sys.argv[1] == "sse":
            body = b"id: 1\n" + b"".join(b"data: " + line + b"\n" for line in body.splitlines()) + b"\n"
        self.wfile.write(body)


if len(sys.argv) > 1:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    Path("port").write_text(str(server.server_port), encoding="utf-8")
    server.serve_forever()
for received in sys.stdin.buffer:
    sys.stdout.buffer.write(answer(received))
    sys.stdout.buffer.flush()
