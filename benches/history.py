"""What 100,000 stored runs cost, and how fast they are retired on each broker."""

import time

from bench import Bench, Measures
from installs import BROKERS, nats_server, version_of
from rig import IN_FLIGHT, Failed, Rig

MANY = 100_000
# Retiring is timed until this share of the runs is gone, or for this long, so that most are still stored at the end.
RETIRED_SHARE, RETIRING_SECONDS = 0.25, 10


def fill(rig: Rig, count: int) -> None:
    rig.leader()
    rig.agent("pass")
    rig.muster("run", "pass", "--input", '{"text": ""}', "--id", "oldest", "--quiet")
    rig.load("runs", "pass", max(count - 1, 1), IN_FLIGHT)


def with_many_runs(bench: Bench, broker: str) -> Rig:
    """It stays in `bench.filled`, since filling it takes longer than most measures."""
    if broker not in bench.filled:
        rig = bench.rig(broker)
        try:
            fill(rig, bench.sized(MANY))
        except BaseException:
            rig.close()
            raise
        bench.filled[broker] = rig
    return bench.filled[broker]


def uses(bench: Bench, rig: Rig, count: int) -> Measures:
    def timed(*words: str) -> float:
        began = time.perf_counter()
        rig.muster(*words)
        return (time.perf_counter() - began) * 1e3

    return {
        f"runs list ms at {count}": lambda: timed("runs", "list", "--json"),
        f"runs show ms at {count}": lambda: timed("runs", "show", "oldest", "--json"),
        f"runs/s at {count}": bench.rate(rig, "pass", 2000),
    }


def stored(bench: Bench) -> None:
    many = with_many_runs(bench, bench.broker)
    bench.record({f"broker MiB at {MANY}": many.broker.resident_mib(), f"disk MiB at {MANY}": many.disk_mib()})
    with bench.rig() as few:
        fill(few, bench.sized(MANY // 10))
        bench.in_turns(uses(bench, few, MANY // 10) | uses(bench, many, MANY))


def retired_per_second(rig: Rig, messages_a_run: dict[str, int]) -> float:
    """Restarts the leader with a retention that every run has outlived. A run is gone when it has left all streams."""
    for process in rig.processes:
        if process is not rig.broker:
            process.stop()
    before = rig.stored_messages()
    runs = min(before[stream] / each for stream, each in messages_a_run.items())
    rig.leader(RETENTION="200ms")
    began = time.monotonic()
    while True:
        time.sleep(0.2)
        now, seconds = rig.stored_messages(), time.monotonic() - began
        retired = min((before[stream] - now[stream]) / each for stream, each in messages_a_run.items())
        if retired >= RETIRED_SHARE * runs or seconds >= RETIRING_SECONDS:
            return retired / seconds


def admit_and_retire(bench: Bench, rig: Rig, broker: str) -> None:
    count, before = bench.sized(MANY // 10), rig.stored_messages()
    admitted = rig.load("runs", "pass", count, IN_FLIGHT)["per_second"]
    added = {stream: round((total - before[stream]) / count) for stream, total in rig.stored_messages().items()}
    messages_a_run = {stream: each for stream, each in added.items() if each > 0}
    if not messages_a_run:
        raise Failed(f"the runs have left nothing in the streams: {before}")
    retired = retired_per_second(rig, messages_a_run)
    bench.record({f"runs admitted/s on {broker}": admitted, f"runs retired/s on {broker}": retired})


def expiry(bench: Bench) -> None:
    # The newest comes first, since `stored` may have left it running.
    for broker in reversed(BROKERS):
        with bench.attempt(f"expiry on {broker}"):
            print(f"using {version_of(nats_server(broker, bench.programs))}", flush=True)
            with with_many_runs(bench, broker) as rig:
                del bench.filled[broker]
                admit_and_retire(bench, rig, broker)
