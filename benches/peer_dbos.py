"""Three steps on DBOS, in one process for each core. Usage: DATABASE_URL COUNT IN_FLIGHT

DBOS is a library, so each process calls its own workflows. That is its fastest way: a queue would add polling.
"""

import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from threading import Barrier, Lock

from dbos import DBOS
from timing import TEXT, print_figures, require_same

Parcel = dict[str, str]


@DBOS.step()  # type: ignore[untyped-decorator]
def pass_on(parcel: Parcel) -> Parcel:
    return parcel


@DBOS.workflow()  # type: ignore[untyped-decorator]
def three_steps(parcel: Parcel) -> Parcel:
    for _ in range(3):
        parcel = pass_on(parcel)
    return parcel


def latency(_: int) -> float:
    parcel, sent = {"text": TEXT}, time.perf_counter()
    require_same(three_steps(parcel), parcel)
    return time.perf_counter() - sent


def work(url: str, count: int, threads: int, launching: Lock, ready: Barrier) -> tuple[list[float], float]:
    # The first launch makes the database.
    with launching:
        DBOS(
            config={"name": "bench", "system_database_url": url, "executor_id": str(os.getpid()), "log_level": "ERROR"}
        )
        DBOS.launch()
    with ThreadPoolExecutor(threads) as pool:
        # This opens the connections, and fills the caches of statements.
        list(pool.map(latency, range(2 * threads)))
        ready.wait(60)
        began = time.perf_counter()
        latencies = list(pool.map(latency, range(count)))
        seconds = time.perf_counter() - began
    DBOS.destroy()
    return latencies, seconds


def main(url: str, count: int, in_flight: int) -> None:
    cores = min(len(os.sched_getaffinity(0)), in_flight)
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(cores) as pool:
        share = (url, math.ceil(count / cores), in_flight // cores, manager.Lock(), manager.Barrier(cores))
        futures = [pool.submit(work, *share) for _ in range(cores)]
        results = [future.result() for future in futures]
    print_figures([each for latencies, _ in results for each in latencies], max(seconds for _, seconds in results))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
