"""As much of a NATS client as it takes to read streams and to send junk."""

import base64
import json
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from .proxy import HOST
from .wait import PATIENCE

NO_MESSAGE = 10037
WINDOW = 256


@dataclass
class Stored:
    subject: str
    sequence: int
    at: float
    payload: bytes


class Nats:
    def __init__(self, port: int) -> None:
        self._port = port
        self._connect()

    def _connect(self) -> None:
        self._socket = socket.create_connection((HOST, self._port), timeout=5)
        self._reader = self._socket.makefile("rb")
        self._socket.sendall(b'CONNECT {"verbose":false}\r\nSUB checker.* 1\r\n')

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def requests(self, subject: str, bodies: list[bytes]) -> list[Any]:
        """Sends all, then waits for all. A cluster that is electing a leader answers nothing, so it asks again."""
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + PATIENCE
        while open_ones := [(n, body) for n, body in enumerate(bodies) if n not in answers]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the broker does not answer on {subject}")
            try:
                for n, body in open_ones:
                    self._socket.sendall(f"PUB {subject} checker.{n} {len(body)}\r\n".encode() + body + b"\r\n")
                for _ in open_ones:
                    n, answer = self._reply()
                    if answer.get("error", {}).get("err_code") != 10008:
                        answers[n] = answer
            except OSError:
                self.close()
                self._connect()
        return [answers[n] for n in range(len(bodies))]

    def publish(self, subject: str, payloads: list[bytes]) -> None:
        """Returns once the broker has read them all."""
        for payload in payloads:
            self._socket.sendall(f"PUB {subject} {len(payload)}\r\n".encode() + payload + b"\r\n")
        self.api("INFO")

    def _reply(self) -> tuple[int, Any]:
        while words := self._reader.readline().split():
            if words[0] == b"PING":
                self._socket.sendall(b"PONG\r\n")
            elif words[0] == b"MSG":
                return int(words[1].split(b".")[1]), json.loads(self._reader.read(int(words[-1]) + 2))
        raise ConnectionError("the broker has closed the connection")

    def api(self, call: str, body: object = None) -> Any:
        [answer] = self.requests(f"$JS.API.{call}", [b"" if body is None else json.dumps(body).encode()])
        if "error" in answer:
            raise RuntimeError(f"{call}: {answer['error']}")
        return answer

    def info(self, store: str) -> Any:
        return self.api(f"STREAM.INFO.muster_chaos_{store}")

    def depth(self, lane: str) -> int:
        """The messages in one lane, such as `leader.runs-0`, those in hand included."""
        state = self.api("STREAM.INFO.muster_chaos_inbox", {"subjects_filter": f"muster.chaos.inbox.{lane}"})["state"]
        return sum(state.get("subjects", {}).values())

    def read(self, store: str) -> Iterator[Stored]:
        """Every message of a stream, oldest first."""
        state = self.info(store)["state"]
        sequences = range(max(state["first_seq"], 1), state["last_seq"] + 1)
        for start in range(0, len(sequences), WINDOW):
            asked = [b'{"seq":%d}' % sequence for sequence in sequences[start : start + WINDOW]]
            for answer in self.requests(f"$JS.API.STREAM.MSG.GET.muster_chaos_{store}", asked):
                if message := answer.get("message"):
                    subject = message["subject"].removeprefix("muster.chaos.")
                    yield Stored(subject, message["seq"], _seconds(message["time"]), base64.b64decode(message["data"]))
                elif answer["error"]["err_code"] != NO_MESSAGE:
                    raise RuntimeError(f"cannot read {store}: {answer['error']}")


def _seconds(stamp: str) -> float:
    whole, _, fraction = stamp.removesuffix("Z").partition(".")
    return datetime.fromisoformat(whole).replace(tzinfo=timezone.utc).timestamp() + float(f"0.{fraction}0")
