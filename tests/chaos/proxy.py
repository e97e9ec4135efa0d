"""Loopback TCP proxies whose connections can be cut."""

import json
import subprocess
import sys
import threading

from . import relay

HOST = relay.HOST


class Relay:
    """The process that serves the proxies."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", relay.__file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._lock = threading.Lock()

    def command(self, name: str, port: int | None = None, target: int | None = None) -> int:
        """Returns the proxy's port, once the command has been carried out."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            print(json.dumps([name, port, target]), file=self._process.stdin, flush=True)
            return int(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


class Proxy:
    """Keeps one port for its whole life, so a broker behind it may come back on any free one."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self.port = relay.command("open")

    def lead_to(self, target: int | None) -> None:
        """Sets the port for new connections. With None they are refused."""
        self._relay.command("lead to", self.port, target)

    def silence(self) -> None:
        """Loses every byte and tells neither side, as a pulled cable does. New connections are refused."""
        self._relay.command("silence", self.port)

    def reset(self) -> None:
        """Ends the connections that it has, and serves new ones."""
        self._relay.command("reset", self.port)
