"""A loopback proxy in front of one test server. A test decides, for each request, what goes wrong with it."""

import contextlib
import math
import select
import socket
import socketserver
import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    after: float = math.inf
    """How many bytes of the response get through before the connection is cut. With 0, the server still acts."""
    is_silent: bool = False
    """Leaves the connection open instead of cutting it."""
    reply: bytes | None = None
    """Sent in place of the server's response. The server gets no request."""
    meanwhile: Callable[[], object] = lambda: None
    """Called before the cut or the reply."""


def reply(status: int, body: str = "", *headers: str) -> bytes:
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body.encode())}", "Connection: close", *headers, "", body]
    return "\r\n".join(lines).encode()


class Proxy(socketserver.ThreadingTCPServer):
    """`choose` is given the head of each request, and by default takes the next of `faults`."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, address: str) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.port = int(address.rpartition(":")[2])
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults: list[Fault] = []
        self.choose: Callable[[str], Fault] = lambda _: self.faults.pop(0) if self.faults else Fault()
        self.requests: list[str] = []
        self.cuts: list[Fault] = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Relay(socketserver.StreamRequestHandler):
    """Serves one request, so that a connection and a request are the same thing."""

    server: Proxy

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            head = b""
            while (line := self.rfile.readline()).strip():
                head += line
            if not line:
                return
            length = head.lower().partition(b"\ncontent-length:")[2].partition(b"\r")[0]
            body = self.rfile.read(int(length or 0))
            self.server.requests.append(head.decode())
            fault = self.server.choose(head.decode())
            if fault.reply is not None:
                fault.meanwhile()
                self.wfile.write(fault.reply)
            elif self.forward(head + b"Connection: close\r\n\r\n" + body, fault.after):
                self.server.cuts.append(fault)
                fault.meanwhile()
                if fault.is_silent:
                    self.rfile.read()

    def forward(self, request: bytes, allowance: float) -> bool:
        """Returns whether it has held back a part of the response."""
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            upstream.sendall(request)
            either = select.poll()
            either.register(upstream, select.POLLIN)
            either.register(self.connection, select.POLLIN)
            # The client sends nothing more, so its socket is ready only once it has left.
            while self.connection.fileno() not in dict(either.poll()) and (received := upstream.recv(65536)):
                if len(received) > allowance:
                    self.wfile.write(received[: int(allowance)])
                    return True
                self.wfile.write(received)
                allowance -= len(received)
        return False
