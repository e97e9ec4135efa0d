"""The person of a trial, who finds every wait in the HTTP API's list and answers it there."""

import json
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

from .api import NO_RESPONSE, Response, request
from .system import Server
from .workload import ANSWER, VETO

TRY_AGAIN = (NO_RESPONSE, 429, 503)
# The first page is small, so that even a short trial turns pages.
FIRST_PAGE, PAGE = 10, 100
AT_ONCE = 32


class Approver:
    def __init__(self, server: Server, dice: random.Random) -> None:
        # The waits to which an answer was sent, whether or not it arrived.
        self.answered: set[str] = set()
        self.breaches: list[str] = []
        self._server, self._dice = server, dice
        self._accepted: set[str] = set()
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._answer_all, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def open_waits(self) -> list[Any] | None:
        """None if the server cannot say at present."""
        waits, after = [], None
        while page := self._page(after):
            waits += page["waiting"]
            if (after := page.get("next")) is None:
                return waits
        return None

    def _page(self, after: object) -> Any:
        """None if the server cannot say at present."""
        query = f"limit={FIRST_PAGE}" if after is None else f"limit={PAGE}&after={quote(str(after), safe='')}"
        response = self._request("GET", f"/waits?{query}")
        return response.json() if response.status == 200 else None

    def _watch_waits(self) -> Iterator[Any]:
        """Goes through the list again and again. After a failure it asks for the same page, since to start afresh would
        never reach the end of a long list between two faults."""
        after = None
        while not self._stopped.is_set():
            if page := self._page(after):
                yield from page["waiting"]
                after = page.get("next")
            if not page or after is None:
                self._stopped.wait(0.5)

    def _answer_all(self) -> None:
        """Some waits are answered at once, which races the parking, and some stay parked through a fault or two."""
        due: dict[str, float] = {}
        sending: dict[str, Future[None]] = {}
        with ThreadPoolExecutor(AT_ONCE) as pool:
            for wait in self._watch_waits():
                name = wait["id"]
                if name not in due:
                    due[name] = time.monotonic() + self._dice.choices([0, 2, 8], [50, 35, 15])[0]
                is_idle = name not in sending or sending[name].done()
                if is_idle and name not in self._accepted and due[name] <= time.monotonic():
                    sending[name] = pool.submit(self._answer, wait)
            pool.shutdown(cancel_futures=True)

    def _answer(self, wait: Any) -> None:
        """An answer that was accepted is never sent again, since that would hide its loss."""
        body: Any
        if wait["kind"] == "escalation":
            route, body = "resolve", {"action": "accept"}
        elif wait["kind"] == "question":
            route, body = "answer", {"input": ANSWER}
        elif wait["step"] == VETO:
            route, body = "reject", {"reason": "vetoed"}
        else:
            route, body = "approve", {}
        is_repeat = wait["id"] in self.answered
        self.answered.add(wait["id"])
        # If an earlier try has arrived after all, the wait is not open (409), or its run has expired since (404).
        expected = (200, 202, 404, 409) if is_repeat else (200, 202)
        path = f"/waits/{quote(wait['id'], safe='')}/{route}"
        if self._request("POST", path, json.dumps(body), expected).status in (200, 202):
            self._accepted.add(wait["id"])

    def _request(self, method: str, path: str, body: str | None = None, expected: tuple[int, ...] = (200,)) -> Response:
        response = request(self._server.port(), method, f"/api/v1{path}", body)
        breach = f"{method} {path} gives {response.status}: {response.text[:300]}"
        if response.status not in (*expected, *TRY_AGAIN) and breach not in self.breaches:
            self.breaches.append(breach)
        return response
