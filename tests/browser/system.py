"""A copy of a project of this folder under `muster dev`, with a stand-in for its model."""

import json
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# It ends a hung test, and measures nothing.
DEADLINE = 90


class Parrot(BaseHTTPRequestHandler):
    """A model that answers with what it was last told. A team's first message lists the calls to make, if any."""

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        last = asked["messages"][-1]
        delta = {"content": last["content"]}
        if "tools" in asked and last["role"] == "user":
            listed = json.loads(last["content"]) if isinstance(last["content"], str) else None
            wanted = listed if isinstance(listed, list) else [(asked["tools"][0]["function"]["name"], {})]
            calls = [{"name": name, "arguments": json.dumps(value)} for name, value in wanted]
            delta = {"tool_calls": [{"index": n, "id": f"c{n}", "function": call} for n, call in enumerate(calls)]}
        self.reply(delta)

    def reply(self, delta: dict[str, object]) -> None:
        events = [
            {"choices": [{"index": 0, "delta": delta}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
            {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}},
        ]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), "[DONE]"]).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@dataclass
class System:
    folder: Path
    env: dict[str, str]
    url: str = ""

    def muster(self, *args: str) -> str:
        command = [os.environ["MUSTER"], *args]
        return subprocess.check_output(command, cwd=self.folder, env=self.env, text=True, timeout=DEADLINE)

    def submit(self, target: str, value: object, run: str, *options: str) -> None:
        self.muster("run", target, "--input", json.dumps(value), "--id", run, "--detach", *options)


def await_url(dev: subprocess.Popen[bytes], log: Path) -> str:
    deadline = time.monotonic() + DEADLINE
    while not (found := re.search(r"HTTP API are at (\S+)\n", log.read_text(errors="replace"))):
        assert dev.poll() is None and time.monotonic() < deadline, "muster dev did not start"
        time.sleep(0.05)
    return found[1]


@contextmanager
def project(
    name: str, folder: Path, handler: type[BaseHTTPRequestHandler] = Parrot, **settings: str
) -> Iterator[System]:
    """Runs a copy of the project `name` in `folder`. `handler` is its model, and `settings` join its environment."""
    shutil.copytree(Path(__file__).parent / name, folder, dirs_exist_ok=True)
    model = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NATS_URL", "MUSTER_", "OTEL_"))}
    env["PYTHONPATH"] = str(Path(__file__).parents[2] / "sdk/python")
    system = System(folder, env | settings | {"MODEL_URL": f"http://127.0.0.1:{model.server_port}/v1"})
    log = folder / "dev.log"
    with log.open("wb") as output:
        command = [os.environ["MUSTER"], "dev", "--listen", "127.0.0.1:0"]
        dev = subprocess.Popen(command, cwd=folder, env=system.env, stdout=output, stderr=output)
    try:
        system.url = await_url(dev, log)
        yield system
    finally:
        # Its programs never outlive it.
        dev.kill()
        dev.wait()
        model.shutdown()
        model.server_close()
        print(log.read_text(errors="replace")[-5000:])


def newsroom(folder: Path, **settings: str) -> AbstractContextManager[System]:
    return project("newsroom", folder, Parrot, **settings)
