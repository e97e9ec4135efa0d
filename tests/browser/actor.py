"""A model that plays the turns which a test has given it."""

import json
import queue
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from system import DEADLINE

# Each is the name of a tool, and its arguments.
Calls = list[tuple[str, Any]]
# A queue gives the turn piece by piece, until None. A number is the status of an error.
Turn = str | Calls | queue.Queue[str | Calls | None] | int
# As a piece, it ends the reply before the answer is whole.
BREAK_OFF = "\0"


def deltas(turn: Turn, number: int) -> Iterator[dict[str, Any]]:
    if isinstance(turn, queue.Queue):
        while (piece := turn.get(timeout=DEADLINE)) is not None:
            if piece == BREAK_OFF:
                raise ConnectionError
            yield from deltas(piece, number)
    elif isinstance(turn, list):
        yield {"reasoning_content": "A tool will help. <img src=x onerror=alert(1)><b>bold</b>"}
        for index, (name, arguments) in enumerate(turn):
            function = {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
            yield {"tool_calls": [{"index": index, "id": f"c{number}-{index}", "function": function}]}
    else:
        yield {"content": turn}


class Actor(BaseHTTPRequestHandler):
    turns: queue.Queue[Turn] = queue.Queue()

    @classmethod
    def play(cls, *turns: Turn) -> None:
        for turn in turns:
            cls.turns.put(turn)

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        turn = self.turns.get(timeout=DEADLINE)
        self.send_response(turn if isinstance(turn, int) else 200)
        self.send_header("content-type", "application/json" if isinstance(turn, int) else "text/event-stream")
        self.end_headers()
        if isinstance(turn, int):
            self.wfile.write(json.dumps({"error": {"message": asked["messages"][-1]["content"]}}).encode())
            return
        for delta in deltas(turn, len(asked["messages"])):
            self.send_event({"choices": [{"index": 0, "delta": delta}]})
        self.send_event({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
        self.send_event({"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}})
        self.wfile.write(b"data: [DONE]\n\n")

    def send_event(self, event: object) -> None:
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass
