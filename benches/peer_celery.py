"""Celery on Redis, with late acknowledgements and stored results. As a script, the client: STEPS COUNT IN_FLIGHT."""

import os
import sys
import time
from collections import deque
from typing import Any

from celery import Celery, chain, uuid
from timing import TEXT, print_figures, require_same

app = Celery("peer_celery", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_prefetch_multiplier=128)


def pass_on(parcel: dict[str, str]) -> dict[str, str]:
    return parcel


task = app.task(name="pass_on")(pass_on)


def send(parcel: dict[str, str], steps: int) -> Any:
    if steps == 1:
        return task.delay(parcel)
    # Celery subscribes to a task's result before it sends the task, but to a chain's last result only in `get`. That
    # sends SUBSCRIBE, and then reads the result once on another connection. If Redis serves that read first, then the
    # worker's PUBLISH, and then the SUBSCRIBE, `get` waits forever for a result that is stored. So subscribe first.
    result = app.AsyncResult(uuid())
    app.backend.add_pending_result(result)
    between = [task.s() for _ in range(steps - 2)]
    # The result that `delay` returns is dropped. That ends no subscription, since `result` is still pending.
    chain(task.s(parcel), *between, task.s().set(task_id=result.id)).delay()
    return result


def main(steps: int, count: int, in_flight: int) -> None:
    parcel = {"text": TEXT}
    pending: deque[tuple[float, Any]] = deque()
    latencies = []

    def collect() -> None:
        sent, result = pending.popleft()
        require_same(result.get(timeout=60), parcel)
        latencies.append(time.perf_counter() - sent)

    began = time.perf_counter()
    for _ in range(count):
        pending.append((time.perf_counter(), send(parcel, steps)))
        if len(pending) >= in_flight:
            collect()
    while pending:
        collect()
    print_figures(latencies, time.perf_counter() - began)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
