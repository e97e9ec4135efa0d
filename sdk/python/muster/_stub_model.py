"""A model server that gives scripted replies, and runs in the test's process."""

import contextlib
import json
import socket
import socketserver
import threading
from collections.abc import Callable, Sequence
from http.server import BaseHTTPRequestHandler
from types import TracebackType

from ._failure import clip, type_and_message
from ._stub_chat import ModelRequest, Refused, Turn, read_request
from ._values import Failure, Json, Retryable

Script = Sequence[object] | Callable[[ModelRequest], object]


class ModelStub:
    """A server of OpenAI's Chat Completions on loopback, which runs inside a `with` block.

    The script is a list with one reply for each request, or a function that makes a reply of a `ModelRequest`. A reply
    is text, a `ToolCall`, a list of those two, a `Failure`, any other value as a structured answer, or such a function.
    The end of the block raises the first thing that went wrong, such as a script that ran out.
    """

    def __init__(self, script: Script = ()) -> None:
        self.requests: list[ModelRequest] = []
        """The requests so far, in the order of arrival."""
        self._label, self._first = "the model stub", script
        self._remedy = "give it more replies"
        self._lock = threading.Lock()
        self._mistakes: list[BaseException] = []
        self._server: Server | None = None
        self.set(script)

    def set(self, script: Script) -> None:
        """Replaces the script, of which the next request gets the first reply."""
        if isinstance(script, str | bytes) or not (callable(script) or isinstance(script, Sequence)):
            raise TypeError(f"a model's script is a list of replies or a function; write [{clip(repr(script), 80)}]")
        with self._lock:
            self._script = script if callable(script) else list(script)
            self._used = 0

    @property
    def url(self) -> str:
        """The base URL for a client, which ends in `/v1`."""
        if self._server is None:
            raise RuntimeError("the model stub is not running; use it in a `with` block")
        return f"http://127.0.0.1:{self._server.port}/v1"

    def __enter__(self) -> "ModelStub":
        if self._server is not None:
            raise RuntimeError("the model stub is running already")
        self._server = Server(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stop()
        raise_first([self._mistakes], error)

    def _stop(self) -> None:
        if self._server is not None:
            self._server.stop()
            self._server = None

    def _reset(self) -> None:
        self.requests, self._mistakes = [], []
        self.set(self._first)

    def _reply_to(self, request: ModelRequest) -> object:
        with self._lock:
            self.requests.append(request)
            script, index = self._script, self._used
            self._used += 1
        if not callable(script) and index >= len(script):
            raise Refused(
                f"it has no reply for request {index + 1}, since its script has {len(script)}; {self._remedy}. "
                f"The request ends with: {clip(request.text, 400)!r}"
            )
        reply = script if callable(script) else script[index]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        return reply


def raise_first(lists: list[list[BaseException]], raised: BaseException | None = None) -> None:
    """Raises the first of the stubs' mistakes and forgets the others, unless the test is being interrupted."""
    mistakes = [mistake for each in lists for mistake in each]
    for each in lists:
        each.clear()
    if mistakes and not isinstance(raised, KeyboardInterrupt) and raised not in mistakes:
        raise mistakes[0]


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, stub: ModelStub) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.stub, self.port = stub, self.socket.getsockname()[1]
        threading.Thread(target=self.serve_forever, args=[0.02], name="muster-model", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()


class Exchange(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # The client hangs up when its task is cancelled.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        stub = self.server.stub
        mistakes, data = stub._mistakes, self.read_body()
        try:
            if self.path.partition("?")[0] != "/v1/chat/completions":
                raise Refused(f"it speaks only Chat Completions, and the client has asked for {self.path!r}")
            request = read_request(data)
            turn = Turn(stub._reply_to(request), request)
        except Failure as error:
            self.send_failure(503 if isinstance(error, Retryable) else 400, str(error))
        except Refused as error:
            mistakes.append(AssertionError(f"{stub._label}: {error}"))
            self.send_failure(400, f"{stub._label}: {error}")
        except BaseException as error:
            mistakes.append(error)
            self.send_failure(400, f"{stub._label} raised {type_and_message(error, 3000)}")
        else:
            if request.body.get("stream"):
                options = request.body.get("stream_options") or {}
                self.send_stream(turn, has_usage=bool(options.get("include_usage")))
            else:
                self.send_json(200, turn.whole())

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") == "chunked":
            parts = []
            while size := int(self.rfile.readline().partition(b";")[0].strip() or b"0", 16):
                parts.append(self.rfile.read(size))
                self.rfile.readline()
            self.rfile.readline()
            return b"".join(parts)
        size = int(self.headers.get("Content-Length", 0))
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionResetError
        return data

    def send_failure(self, status: int, message: str) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.send_json(status, {"error": {"message": message, "type": kind, "param": None, "code": None}})

    def send_json(self, status: int, body: Json) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def send_stream(self, turn: Turn, *, has_usage: bool) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for chunk in turn.chunks(has_usage=has_usage):
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, format: str, *args: object) -> None:
        """The requests are in `ModelStub.requests`."""
