"""A loopback TCP proxy whose connections can be cut."""

import contextlib
import socket
import threading
from collections.abc import Callable

HOST = "127.0.0.1"


class Proxy:
    """Keeps one port for its whole life, so a broker behind it may come back on any free one."""

    def __init__(self, target: Callable[[], int | None]) -> None:
        self._target = target
        self._listener = socket.create_server((HOST, 0))
        self._sockets: set[socket.socket] = set()
        self._silent = False
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self) -> None:
        """Loses every byte and tells neither side, as a pulled cable does. New connections are refused."""
        self._silent = True

    def reset(self) -> None:
        """Ends the connections that it has, and serves new ones."""
        for open_socket in list(self._sockets):
            _end(open_socket)
        self._silent = False

    def close(self) -> None:
        _end(self._listener)
        self._listener.close()
        self.reset()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        port = self._target()
        with near, contextlib.suppress(OSError):
            if port is None or self._silent:
                return
            with socket.create_connection((HOST, port)) as far:
                self._sockets |= {near, far}
                back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
                back.start()
                self._pump(near, far)
                back.join()
                self._sockets -= {near, far}

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if not self._silent:
                    sink.sendall(data)
        _end(source)
        _end(sink)


def _end(open_socket: socket.socket) -> None:
    with contextlib.suppress(OSError):
        open_socket.shutdown(socket.SHUT_RDWR)
