"""One-step throughput under different conditions, and what one run costs."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from bench import Bench, Measures
from installs import BROKERS, nats_server, version_of
from rig import IN_FLIGHT, Rig
from workload import SYNC_ALWAYS, profile


def replicas(bench: Bench) -> None:
    def served(rig: Rig, count: int, slots: int) -> Measures:
        rig.leader()
        for _ in range(count):
            rig.agent(f"nap{slots}")
        return {f"50 ms tasks/s, {count} x {slots} slots": bench.rate(rig, f"nap{slots}", 60 * slots * count)}

    for slots in (8, 4):
        with bench.rig() as one, bench.rig() as eight:
            bench.in_turns(served(one, 1, slots) | served(eight, 8, slots))


def cpu(bench: Bench) -> None:
    with bench.rig() as rig:
        figures = profile(rig, "rust", 10 * bench.size, IN_FLIGHT)
    bench.record({name: value for name, value in figures.items() if name.startswith("CPU")})


def lanes(bench: Bench) -> None:
    """An agent that accepts two contracts, as in an upgrade, pulls in another way than one with a single lane."""
    with bench.rig() as rig:
        rig.leader()
        rig.agent("pass")
        rig.agent("either")
        agents = {"runs/s, one lane": "pass", "runs/s, two lanes": "either"}
        bench.in_turns({name: bench.rate(rig, agent, 3000, 32) for name, agent in agents.items()})


def brokers(bench: Bench) -> None:
    measures: Measures = {}
    with ExitStack() as stack:

        def served(rig: Rig, count: int) -> Callable[[], float]:
            stack.enter_context(rig)
            rig.leader()
            rig.agent("pass")
            return bench.rate(rig, "pass", count)

        for broker in BROKERS:
            with bench.attempt(f"starting nats-server {broker}"):
                print(f"using {version_of(nats_server(broker, bench.programs))}", flush=True)
                measures[f"runs/s on {broker}"] = served(bench.rig(broker), 4000)
        with bench.attempt("starting a broker that syncs"):
            measures["runs/s, synced"] = served(bench.rig(jetstream=SYNC_ALWAYS), 1000)
        with bench.attempt("starting three nodes"):
            measures["runs/s, three nodes"] = served(bench.rig(nodes=3), 2000)
        bench.in_turns(measures)


class Collector(BaseHTTPRequestHandler):
    """Reads each export and drops it, so that only Muster's share of the cost is measured."""

    protocol_version = "HTTP/1.1"
    received = 0

    def do_POST(self) -> None:
        Collector.received += len(self.rfile.read(int(self.headers["content-length"])))
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")


def tracing(bench: Bench) -> None:
    count = bench.sized(6000)
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector, bench.rig() as rig:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        traced = {"SYSTEM": "traced", "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        for env in ({}, traced):
            rig.leader(**env)
            rig.agent("pass", **env)
        bench.in_turns(
            {
                "runs/s untraced": lambda: rig.load("runs", "pass", count, IN_FLIGHT)["per_second"],
                "runs/s traced": lambda: rig.load("runs", "pass", count, IN_FLIGHT, **traced)["per_second"],
            }
        )
        # The processes export their last spans as they stop.
        rig.close()
        collector.shutdown()
    bench.record({"exported bytes a run": Collector.received / (count * (1 + bench.rounds))})
