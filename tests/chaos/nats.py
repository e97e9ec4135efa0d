"""As much of a NATS client as it takes to read streams and to send junk."""

import base64
import contextlib
import json
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from .proxy import HOST
from .wait import PATIENCE

UNAVAILABLE = 10008
NO_MESSAGE = 10037
WINDOW = 256
PREFIX = "muster.chaos."


class Refused(RuntimeError):
    """The broker has answered with an error."""


@dataclass
class Stored:
    subject: str
    sequence: int
    at: float
    payload: bytes


class Nats:
    def __init__(self, port: int | Callable[[], int]) -> None:
        """A function gives the port for each new connection, so that the client outlasts a broker's restart."""
        self._port = port if callable(port) else lambda: port
        self._connect()

    def _connect(self) -> None:
        self._socket = socket.create_connection((HOST, self._port()), timeout=5)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")
        # No answer to another connection may arrive on this one.
        self._inbox = f"checker-{secrets.token_hex(6)}"
        self._calls = 0
        self._socket.sendall(f'CONNECT {{"verbose":false}}\r\nSUB {self._inbox}.> 1\r\n'.encode())

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def requests(self, subject: str, bodies: list[bytes]) -> list[Any]:
        """Sends all, then waits for all. A cluster that is electing a leader answers nothing, so it asks again."""
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + PATIENCE
        while True:
            with contextlib.suppress(OSError, ValueError):
                self._exchange(subject, {n: body for n, body in enumerate(bodies) if n not in answers}, answers)
            if len(answers) == len(bodies):
                return [answers[n] for n in range(len(bodies))]
            if time.monotonic() > deadline:
                raise TimeoutError(f"the broker does not answer on {subject}")
            self.close()
            time.sleep(0.1)
            with contextlib.suppress(OSError):
                self._connect()

    def _exchange(self, subject: str, bodies: dict[int, bytes], answers: dict[int, Any]) -> None:
        self._calls += 1
        head = f"PUB {subject} {self._inbox}.{self._calls}".encode()
        self._socket.sendall(b"".join(b"%s.%d %d\r\n%s\r\n" % (head, n, len(body), body) for n, body in bodies.items()))
        unanswered = set(bodies)
        while unanswered:
            call, n, answer = self._reply()
            # Two nodes may each take themselves for a stream's leader, and both answer.
            if call == self._calls and n in unanswered:
                unanswered.remove(n)
                if answer.get("error", {}).get("err_code") != UNAVAILABLE:
                    answers[n] = answer

    def publish(self, subject: str, payloads: list[bytes]) -> None:
        """Returns once the broker has read them all."""
        for payload in payloads:
            self._socket.sendall(f"PUB {subject} {len(payload)}\r\n".encode() + payload + b"\r\n")
        self.api("INFO")

    def _reply(self) -> tuple[int, int, Any]:
        while (line := self._reader.readline()).endswith(b"\n"):
            if line.startswith(b"PING"):
                self._socket.sendall(b"PONG\r\n")
            elif line.startswith(b"MSG"):
                words = line.split()
                _, call, n = words[1].split(b".")
                return int(call), int(n), json.loads(self._reader.read(int(words[-1]) + 2))
        raise ConnectionError("the broker has closed the connection")

    def api(self, call: str, body: object = None) -> Any:
        [answer] = self.requests(f"$JS.API.{call}", [b"" if body is None else json.dumps(body).encode()])
        if "error" in answer:
            raise Refused(f"{call}: {answer['error']}")
        return answer

    def info(self, store: str) -> Any:
        return self.api(f"STREAM.INFO.muster_chaos_{store}")

    def subjects(self, store: str, pattern: str = ">") -> dict[str, int]:
        """The number of messages on each subject that matches."""
        state = self.api(f"STREAM.INFO.muster_chaos_{store}", {"subjects_filter": PREFIX + pattern})["state"]
        return {subject.removeprefix(PREFIX): count for subject, count in state.get("subjects", {}).items()}

    def depth(self, lane: str) -> int:
        """The messages in one lane, such as `leader.runs-0`, those in hand included."""
        return sum(self.subjects("inbox", f"inbox.{lane}").values())

    def read(self, store: str) -> Iterator[Stored]:
        """Every message of a stream, oldest first."""
        state = self.info(store)["state"]
        return self.read_at(store, range(max(state["first_seq"], 1), state["last_seq"] + 1))

    def read_at(self, store: str, sequences: Sequence[int]) -> Iterator[Stored]:
        """The messages with these sequences, as far as they exist."""
        return map(_stored, self._get(store, [b'{"seq":%d}' % sequence for sequence in sequences]))

    def absent(self, store: str, sequences: Sequence[int]) -> set[int]:
        found = self._get(store, [b'{"seq":%d}' % sequence for sequence in sequences])
        return set(sequences) - {message["seq"] for message in found}

    def read_last(self, store: str, subjects: list[str]) -> Iterator[Stored]:
        queries = [json.dumps({"last_by_subj": PREFIX + subject}).encode() for subject in subjects]
        return map(_stored, self._get(store, queries))

    def _get(self, store: str, queries: list[bytes]) -> Iterator[Any]:
        for start in range(0, len(queries), WINDOW):
            for answer in self.requests(
                f"$JS.API.STREAM.MSG.GET.muster_chaos_{store}", queries[start : start + WINDOW]
            ):
                if message := answer.get("message"):
                    yield message
                elif answer["error"]["err_code"] != NO_MESSAGE:
                    raise Refused(f"cannot read {store}: {answer['error']}")


def _stored(message: Any) -> Stored:
    subject = message["subject"].removeprefix(PREFIX)
    return Stored(subject, message["seq"], _seconds(message["time"]), base64.b64decode(message["data"]))


def _seconds(stamp: str) -> float:
    whole, _, fraction = stamp.removesuffix("Z").partition(".")
    return datetime.fromisoformat(whole).replace(tzinfo=timezone.utc).timestamp() + float(f"0.{fraction}0")
