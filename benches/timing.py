"""What the peers' clients share: their payload, and the line of figures that each prints."""

import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable

# A parcel with this text is 256 bytes as JSON.
TEXT = "x" * 245


def require_same(result: object, expected: object) -> None:
    if result != expected:
        raise ValueError(f"a wrong result: {result!r}")


def print_figures(latencies: list[float], seconds: float) -> None:
    print(json.dumps({"per_second": len(latencies) / seconds, "p50_ms": statistics.median(latencies) * 1e3}))


async def time_in_flight(ask: Callable[[], Awaitable[object]], expected: object, count: int, in_flight: int) -> None:
    numbers, latencies = iter(range(count)), []

    async def keep_asking() -> None:
        for _ in numbers:
            sent = time.perf_counter()
            require_same(await ask(), expected)
            latencies.append(time.perf_counter() - sent)

    began = time.perf_counter()
    await asyncio.gather(*(keep_asking() for _ in range(in_flight)))
    print_figures(latencies, time.perf_counter() - began)
