"""A scripted model for the support desk, on OpenAI's Chat Completions. The browser test uses it too."""

import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MODEL = "qwen3"
Message = dict[str, Any]
Call = tuple[str, dict[str, Any]]


def next_turn(messages: list[Message]) -> tuple[str, Call | None]:
    """Looks up the orders. If something is broken, asks which, and refunds that. Each answer repeats the request."""
    start = max(index for index, message in enumerate(messages) if message["role"] == "user")
    request = messages[start]["content"]
    results = [message["content"] for message in messages[start:] if message["role"] == "tool"]
    if not results:
        return "", ("orders", {})
    orders = {order["item"]: order for order in json.loads(results[0])}
    if "broken" not in request:
        return f"You wrote: {request} You have ordered: {', '.join(orders)}.", None
    if len(results) == 1:
        return "", ("ask", {"question": f"You wrote: {request} Which item is it?", "choices": list(orders)})
    if len(results) == 2:
        order = orders[results[1]]
        return "", ("refund", {"order": order["id"], "amount": order["price"], "reason": request})
    return f"I am sorry about that. {results[2]}", None


def refusal(request: dict[str, Any]) -> tuple[int, str] | None:
    if request.get("model") != MODEL:
        return 404, f"model {request.get('model')!r} not found"
    unanswered: set[str] = set()
    for message in request["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return 400, "a tool's result must follow its call"
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            break
        unanswered |= {call["id"] for call in message.get("tool_calls") or []}
    if unanswered:
        return 400, "each tool call must be followed by its result"
    if any(tool["function"]["parameters"].get("type") != "object" for tool in request.get("tools", [])):
        return 400, "a tool's parameters must be an object"
    return None


class Model(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Completions)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        # Gives the pieces in which a text is sent. A test may pause in it, or raise `ConnectionError` to break off.
        self.pieces: Callable[[str], Iterator[str]] = lambda text: iter(re.findall(r"\S+\s*", text))


class Completions(BaseHTTPRequestHandler):
    server: Model

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        refused = refusal(request) if self.path == "/v1/chat/completions" else (404, "no such route")
        if refused:
            self.begin(refused[0], "application/json")
            self.wfile.write(json.dumps({"error": {"message": refused[1]}}).encode())
            return
        text, call = next_turn(request["messages"])
        self.begin(200, "text/event-stream")
        try:
            if call:
                function = {"name": call[0], "arguments": json.dumps(call[1])}
                call_id = f"call_{len(request['messages'])}"
                self.send({"tool_calls": [{"index": 0, "id": call_id, "type": "function", "function": function}]})
            else:
                for piece in self.server.pieces(text):
                    self.send({"content": piece})
            self.send({}, finish_reason="tool_calls" if call else "stop")
            self.wfile.write(b"data: [DONE]\n\n")
        except ConnectionError:
            pass

    def begin(self, status: int, media_type: str) -> None:
        self.send_response(status)
        self.send_header("content-type", media_type)
        self.end_headers()

    def send(self, delta: Message, finish_reason: str | None = None) -> None:
        event = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def scripted_model() -> Iterator[Model]:
    with Model() as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        try:
            yield model
        finally:
            model.shutdown()
