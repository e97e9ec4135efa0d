"""A scripted server for OpenAI's Chat Completions and Responses APIs, streaming or not.

A script belongs to a prompt. Which of its answers is due follows from the request alone, so a repeated call gets the
same answer. Like the real server, this one refuses a wrong key, and a tool call and its output that do not pair up.
"""

import contextlib
import json
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from system import eventually

KEY = "test-key"
INPUT_TOKENS, OUTPUT_TOKENS = 100, 10


@dataclass
class Answer:
    text: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)
    gate: str = ""
    """The stream stops at this gate of `ledger.py` after the text's first word."""
    failures: list[int | str] = field(default_factory=list)
    """What the first requests get instead: a status, or "cut" for a stream that breaks after its first word."""


def call(tool: str, /, **arguments: Any) -> Answer:
    return Answer(calls=[(tool, arguments)])


def calls(*answers: Answer) -> Answer:
    return Answer(calls=[each for answer in answers for each in answer.calls])


@dataclass
class Request:
    """What both APIs have in common."""

    body: Any
    system: str = ""
    said: list[tuple[str, str]] = field(default_factory=list)
    """The role and text of each message of the user and of the model."""
    called: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def read(body: Any) -> "Request":
        request = Request(body, body.get("instructions") or "")
        for item in body.get("messages") or body["input"]:
            role, kind = item.get("role"), item.get("type")
            request.called += [each["id"] for each in item.get("tool_calls") or ()]
            if kind == "function_call":
                request.called.append(item["call_id"])
            elif kind == "function_call_output":
                request.outputs[item["call_id"]] = text_of(item["output"])
            elif role == "tool":
                request.outputs[item["tool_call_id"]] = text_of(item["content"])
            elif role in ("system", "developer"):
                request.system += text_of(item["content"])
            elif text := text_of(item.get("content")):
                request.said.append((role, text))
        return request


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


@dataclass
class Script:
    prompt: str
    answers: list[Answer]
    requests: list[Request] = field(default_factory=list)
    asked: list[int] = field(default_factory=list)
    """The number of the answer that each request was for, from 1."""

    def call_id(self, step: int, index: int = 0) -> str:
        return f"call_{self.prompt}_{step}_{index}"

    def output(self, step: int, index: int = 0) -> str:
        """What the last request has as the output of a call in the answer `step`."""
        return self.requests[-1].outputs[self.call_id(step, index)]


class Server(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.scripts: dict[str, Script] = {}

    def script(self, *answers: Answer | str) -> Script:
        prompt = uuid.uuid4().hex[:12]
        self.scripts[prompt] = Script(prompt, [Answer(each) if isinstance(each, str) else each for each in answers])
        return self.scripts[prompt]


@contextlib.contextmanager
def running() -> Iterator[Server]:
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"

    def log_message(self, *_: Any) -> None:
        pass

    def handle(self) -> None:
        # Tests kill the client.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def end_headers(self) -> None:
        if self.close_connection:
            self.send_header("Connection", "close")
        super().end_headers()

    def do_POST(self) -> None:
        request = Request.read(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.refuse(401, "Incorrect API key provided")
        if sorted(request.called) != sorted(request.outputs):
            return self.refuse(400, f"The calls {request.called} do not pair with the outputs {[*request.outputs]}")
        prompt = [text for role, text in request.said if role == "user"][-1]
        script = next(script for key, script in self.server.scripts.copy().items() if key in prompt)
        step = next(step for step in range(1, 1000) if script.call_id(step) not in request.outputs)
        script.requests.append(request)
        script.asked.append(step)
        answer = script.answers[step - 1]
        failure = answer.failures.pop(0) if answer.failures else None
        if isinstance(failure, int):
            return self.refuse(failure, "The script refuses this request")
        made = [(script.call_id(step, n), name, json.dumps(args)) for n, (name, args) in enumerate(answer.calls)]
        api = chat if self.path.endswith("/chat/completions") else responses
        whole, events = api(request.body["model"], answer.text, made)
        if not request.body.get("stream"):
            return self.reply(200, whole)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event, is_first_word in events:
            self.chunk(f"data: {json.dumps(event)}\n\n")
            if is_first_word and failure == "cut":
                self.close_connection = True
                return
            if is_first_word and answer.gate:
                self.hold(answer.gate)
        self.chunk("data: [DONE]\n\n" if api is chat else ": end\n\n")
        self.chunk("")

    def hold(self, gate: str) -> None:
        ledger = Path(self.headers["X-Ledger"])
        opened = Path(f"{ledger}.{gate}")
        if not opened.exists():
            with ledger.open("a") as file:
                file.write(f"held {gate} {self.headers['X-Process']}\n")
        eventually(opened.exists)

    def chunk(self, text: str) -> None:
        self.wfile.write(f"{len(text.encode()):x}\r\n{text}\r\n".encode())

    def refuse(self, status: int, message: str) -> None:
        self.reply(
            status, {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}
        )

    def reply(self, status: int, body: Any) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


Events = list[tuple[Any, bool]]


def words(text: str) -> list[str]:
    return [word if index == 0 else f" {word}" for index, word in enumerate(text.split(" ")) if text]


def chat(model: str, text: str, made: list[tuple[str, str, str]]) -> tuple[Any, Events]:
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": 1_790_000_000, "model": model}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": 110}
    tools = [{"id": id, "type": "function", "function": {"name": name, "arguments": args}} for id, name, args in made]
    reason = "tool_calls" if made else "stop"

    def chunk(delta: Any, finish_reason: str | None = None) -> Any:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return head | {"object": "chat.completion.chunk", "choices": choices}

    events = [(chunk({"role": "assistant"}), False)]
    events += [(chunk({"content": word}), index == 0) for index, word in enumerate(words(text))]
    events += [(chunk({"tool_calls": [tool | {"index": index}]}), False) for index, tool in enumerate(tools)]
    events += [(chunk({}, reason), False), (chunk({}) | {"choices": [], "usage": usage}, False)]
    message = {"role": "assistant", "content": text or None, **({"tool_calls": tools} if tools else {})}
    choices = [{"index": 0, "message": message, "finish_reason": reason}]
    return head | {"object": "chat.completion", "choices": choices, "usage": usage}, events


def responses(model: str, text: str, made: list[tuple[str, str, str]]) -> tuple[Any, Events]:
    head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": 1_790_000_000, "model": model}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    events: Events = [({"type": "response.created", "response": head | {"status": "in_progress", "output": []}}, False)]
    output: list[Any] = []

    def add(kind: str, is_first_word: bool = False, **fields: Any) -> None:
        events.append(({"type": f"response.{kind}", "output_index": len(output), **fields}, is_first_word))

    if text:
        item = {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "role": "assistant", "status": "completed"}
        place, part = {"item_id": item["id"], "content_index": 0}, {"type": "output_text", "annotations": []}
        add("output_item.added", item=item | {"status": "in_progress", "content": []})
        add("content_part.added", part=part | {"text": ""}, **place)
        for index, word in enumerate(words(text)):
            add("output_text.delta", index == 0, delta=word, logprobs=[], **place)
        add("output_text.done", text=text, logprobs=[], **place)
        add("output_item.done", item=item | {"content": [part | {"text": text}]})
        output.append(events[-1][0]["item"])
    for id, name, arguments in made:
        item = {"type": "function_call", "id": f"fc_{uuid.uuid4().hex}", "call_id": id, "name": name}
        add("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        add("function_call_arguments.delta", item_id=item["id"], delta=arguments)
        add("output_item.done", item=item | {"arguments": arguments, "status": "completed"})
        output.append(events[-1][0]["item"])
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": 110}
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    whole = head | {"status": "completed", "output": output, "usage": usage | details}
    events.append(({"type": "response.completed", "response": whole}, False))
    return whole, [(event | {"sequence_number": n}, is_first) for n, (event, is_first) in enumerate(events)]
