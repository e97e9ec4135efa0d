"""Celery on Redis, with late acknowledgements and stored results. As a script, the client: STEPS COUNT IN_FLIGHT."""

import json
import os
import statistics
import sys
import time
from collections import deque
from typing import Any

from celery import Celery, chain

app = Celery("peer_celery", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_prefetch_multiplier=128)


def pass_on(parcel: dict[str, str]) -> dict[str, str]:
    return parcel


task = app.task(name="pass_on")(pass_on)


def main(steps: int, count: int, in_flight: int) -> None:
    parcel = {"text": "x" * 245}
    pending: deque[tuple[float, Any]] = deque()
    times = []

    def collect() -> None:
        sent, result = pending.popleft()
        if result.get(timeout=120) != parcel:
            raise SystemExit("a wrong result")
        times.append((time.perf_counter() - sent) * 1e3)

    began = time.perf_counter()
    for _ in range(count):
        sent = time.perf_counter()
        rest = [task.s() for _ in range(steps - 1)]
        pending.append((sent, chain(task.s(parcel), *rest).delay() if rest else task.delay(parcel)))
        if len(pending) >= in_flight:
            collect()
    while pending:
        collect()
    print(json.dumps({"per_second": count / (time.perf_counter() - began), "p50_ms": statistics.median(times)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
