"""The outside world of a trial, which sends each run the signals that it needs through the HTTP API."""

import json
import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from .api import request
from .load import Batch, Load
from .system import Server
from .workload import ANSWER

AT_ONCE = 16
# In the last case, the batch has not submitted the run yet.
TRY_AGAIN = (0, 429, 503, 404)


class Signaller:
    def __init__(self, server: Server, load: Load, dice: random.Random) -> None:
        self.breaches: list[str] = []
        self.accepted: set[tuple[str, str]] = set()
        self._server, self._load, self._dice = server, load, dice
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._send_all, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _send_all(self) -> None:
        """Some signals come before anything waits for them, and some long after their run has parked."""
        seen: set[Batch] = set()
        due: dict[tuple[str, str], float] = {}
        sending: dict[tuple[str, str], Future[None]] = {}
        with ThreadPoolExecutor(AT_ONCE) as pool:
            while not self._stopped.wait(0.5):
                for batch in (batch for batch in self._load.launched() if batch not in seen):
                    seen.add(batch)
                    for signal in ((run, name) for run, order in batch.orders.items() for name in order.signals):
                        due[signal] = time.monotonic() + self._dice.choices([0, 4, 12], [50, 35, 15])[0]
                for signal, time_due in list(due.items()):
                    if signal in sending and not sending[signal].done():
                        continue
                    sending.pop(signal, None)
                    if signal in self.accepted:
                        del due[signal]
                    elif time_due <= time.monotonic():
                        sending[signal] = pool.submit(self._send, *signal)
            pool.shutdown(cancel_futures=True)

    def _send(self, run: str, name: str) -> None:
        """Every try has the same key. A signal that was accepted is never sent again, which would hide its loss."""
        path = f"/api/v1/runs/{run}/signals/{name}"
        response = request(self._server.port(), "POST", path, json.dumps({"input": ANSWER}), key="only")
        if response.status in (200, 202):
            self.accepted.add((run, name))
        elif response.status not in TRY_AGAIN:
            self.accepted.add((run, name))
            self.breaches.append(f"POST {path} gives {response.status}: {response.text[:300]}")
