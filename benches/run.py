"""Measures Muster and its peers. Usage: run.py PROGRAMS REDIS_SERVER [SECTION...]

PROGRAMS is the folder of a release build. docs/operations/performance.md has the method.
"""

import json
import random
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import finding
import in_code
from rig import MANIFEST, ROUNDS, Figures, Measures, Process, Rig, free_port, in_turns, until
from scale import compare

HERE = Path(__file__).resolve().parent
PROGRAMS = Path(sys.argv[1]).resolve()
IN_FLIGHT = 256


def muster(rig: Rig) -> Measures:
    rig.leader()
    rig.agent("pass")
    return {
        "muster p50 ms": lambda: rig.load("runs", "pass", 500, 1)["p50_ms"],
        "muster runs/s": lambda: rig.load("runs", "pass", 8000, IN_FLIGHT)["per_second"],
        "muster three-step runs/s": lambda: rig.load("runs", "three", 3000, IN_FLIGHT)["per_second"],
    }


def bare(rig: Rig) -> Measures:
    rig.start(PROGRAMS / "examples/load", "bare-worker").ready()
    return {
        "bare p50 ms": lambda: rig.load("bare", 2000, 1)["p50_ms"],
        "bare tasks/s": lambda: rig.load("bare", 100_000, IN_FLIGHT)["per_second"],
    }


def celery(rig: Rig) -> Measures:
    port = free_port()
    rig.start(sys.argv[2], "--bind", "127.0.0.1", "--port", port).ready("Ready to accept")
    rig.env |= {"REDIS_URL": f"redis://127.0.0.1:{port}", "PYTHONPATH": str(HERE), "C_FORCE_ROOT": "1"}
    rig.start(sys.executable, "-m", "celery", "-A", "peer_celery", "worker", "--without-gossip", "--without-mingle")

    def ask(steps: int, count: int, in_flight: int) -> Any:
        return json.loads(rig.output(sys.executable, HERE / "peer_celery.py", steps, count, in_flight))

    return {
        "celery p50 ms": lambda: ask(1, 500, 1)["p50_ms"],
        "celery tasks/s": lambda: ask(1, 1500, IN_FLIGHT)["per_second"],
        "celery chains/s": lambda: ask(3, 600, IN_FLIGHT)["per_second"],
    }


def autogen(rig: Rig) -> Measures:
    peer = (sys.executable, HERE / "peer_autogen.py", f"127.0.0.1:{free_port()}")
    for role in ("host", "worker"):
        rig.start(*peer, role).ready("ready")
    return {
        "autogen p50 ms": lambda: json.loads(rig.output(*peer, 500, 1))["p50_ms"],
        "autogen tasks/s": lambda: json.loads(rig.output(*peer, 5000, IN_FLIGHT))["per_second"],
    }


def peers() -> Figures:
    with Rig(PROGRAMS) as ours, Rig(PROGRAMS) as baseline, Rig() as queue, Rig() as framework:
        return in_turns(muster(ours) | bare(baseline) | celery(queue) | autogen(framework))


def start_times(process: Process) -> list[float]:
    return [float(line) for line in process.log.read_text().splitlines() if line.replace(".", "").isdigit()]


def takeover_seconds(rig: Rig, victim: str, number: int) -> float:
    """Seconds from a kill until work goes on: the same task if an agent was killed, or the next step if a leader."""
    system = {"SYSTEM": f"{victim}-{number}"}
    leader, agent, after = rig.leader(**system), rig.agent("long", **system), rig.agent("next", **system)
    rig.load("submit", "relay", 1, **system)
    until("the task starts", lambda: start_times(agent))
    spare = rig.agent("long", **system) if victim == "agent" else rig.leader(**system)
    time.sleep(max(0, start_times(agent)[0] + random.Random(number).uniform(1.5, 2.5) - time.time()))
    (agent if victim == "agent" else leader).child.kill()
    killed, witness = time.time(), spare if victim == "agent" else after
    until("the work is taken up", lambda: start_times(witness))
    for process in (leader, agent, after, spare):
        process.child.kill()
    return start_times(witness)[0] - killed


def takeover() -> Figures:
    figures = {}
    with Rig(PROGRAMS) as rig, ThreadPoolExecutor(10) as pool:
        for victim in ("agent", "leader"):
            times = sorted(pool.map(takeover_seconds, [rig] * 30, [victim] * 30, range(30)))
            for name, index in (("min", 0), ("p50", 15), ("p90", 27), ("max", 29)):
                figures[f"{victim} takeover {name} s"] = times[index]
    return figures


def memory() -> Figures:
    """`limits.memory` is raised, because the default budget would not admit 10,000 runs."""
    with Rig(PROGRAMS, manifest=f'{MANIFEST}limits.memory = "2GiB"\n') as rig:
        leader, agent = rig.leader(), rig.agent("pass")
        # With no replica at all, the runs would park.
        rig.agent("stuck")
        rig.load("submit", "stuck", 10_000)

        def held() -> bool:
            time.sleep(1)
            agents = {agent["name"]: agent for agent in json.loads(rig.muster("agents", "--json"))["agents"]}
            return bool(agents["leader"]["running"] == sum(agents["stuck"]["lanes"].values()) == 10_000)

        until("10,000 runs are open", held)
        time.sleep(5)
        return {"idle agent MiB": agent.resident_mib(), "leader MiB with 10,000 open runs": leader.resident_mib()}


def scaled(slots: int) -> Figures:
    def served(rig: Rig, count: int) -> Callable[[], float]:
        rig.leader()
        for _ in range(count):
            rig.agent(f"nap{slots}")
        return lambda: rig.load("runs", f"nap{slots}", 60 * slots * count, IN_FLIGHT)["per_second"]

    with Rig(PROGRAMS) as one, Rig(PROGRAMS) as eight:
        return in_turns(
            {f"50 ms tasks/s, 1 x {slots} slots": served(one, 1), f"50 ms tasks/s, 8 x {slots} slots": served(eight, 8)}
        )


def replicas() -> Figures:
    return scaled(8) | scaled(4)


def filled(rig: Rig, count: int) -> Measures:
    rig.leader()
    rig.agent("pass")
    rig.muster("run", "pass", "--input", '{"text": ""}', "--id", "oldest", "--quiet")
    rig.load("runs", "pass", count - 1, IN_FLIGHT)

    def timed(*words: str) -> float:
        began = time.perf_counter()
        rig.muster(*words)
        return (time.perf_counter() - began) * 1e3

    return {
        f"runs list ms at {count}": lambda: timed("runs", "list", "--json"),
        f"runs show ms at {count}": lambda: timed("runs", "show", "oldest", "--json"),
        f"runs/s at {count}": lambda: rig.load("runs", "pass", 2000, IN_FLIGHT)["per_second"],
    }


def stored() -> Figures:
    with Rig(PROGRAMS) as few, Rig(PROGRAMS) as many:
        measures = filled(few, 10_000) | filled(many, 100_000)
        disk = sum(file.stat().st_size for file in many.folder.rglob("*.blk")) / 2**20
        return in_turns(measures) | {"broker MiB at 100000": many.broker.resident_mib(), "disk MiB at 100000": disk}


def labels() -> Figures:
    return finding.compare(PROGRAMS, 10_000)


def cpu() -> Figures:
    with Rig(PROGRAMS) as rig:
        processes = {"broker": rig.broker, "leader": rig.leader(), "agent": rig.agent("pass")}

        def spent() -> Figures:
            ended = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            return {name: process.cpu_seconds() for name, process in processes.items()} | {"client": ended}

        before = spent()
        rig.load("runs", "pass", 20_000, IN_FLIGHT)
        return {f"{name} CPU µs a run": (seconds - before[name]) / 20_000 * 1e6 for name, seconds in spent().items()}


def lanes() -> Figures:
    """An agent that accepts two contracts, as in an upgrade, pulls in another way than one with a single lane."""
    with Rig(PROGRAMS) as rig:
        rig.leader()
        rig.agent("pass")
        rig.agent("either")

        def measure(agent: str) -> Callable[[], float]:
            return lambda: rig.load("runs", agent, 3000, 32)["per_second"]

        return in_turns({"runs/s, one lane": measure("pass"), "runs/s, two lanes": measure("either")})


def nats_2_10() -> str:
    return subprocess.check_output([HERE.parent / "tools/nats-server", "2.10"], text=True).strip()


def brokers() -> Figures:
    server = nats_2_10()
    with (
        Rig(PROGRAMS, server) as plain,
        Rig(PROGRAMS, server, jetstream="sync_interval: always") as synced,
        Rig(PROGRAMS, server, nodes=3) as cluster,
    ):

        def served(rig: Rig) -> Callable[[], float]:
            rig.leader()
            rig.agent("pass")
            return lambda: rig.load("runs", "pass", 2000, IN_FLIGHT)["per_second"]

        rigs = {"one node": plain, "fsync": synced, "three nodes": cluster}
        return in_turns({f"runs/s on 2.10, {name}": served(rig) for name, rig in rigs.items()})


def expired_per_second(server: str) -> float:
    """Runs expire oldest first, so this waits for the 500th of 10,000."""
    with Rig(PROGRAMS, server) as rig:
        leader = rig.leader()
        rig.agent("pass")
        rig.load("runs", "pass", 499, IN_FLIGHT)
        rig.muster("run", "pass", "--input", '{"text": ""}', "--id", "marker", "--quiet")
        rig.load("runs", "pass", 9500, IN_FLIGHT)
        leader.stop()
        rig.leader(RETENTION="200ms")
        began, show = time.monotonic(), [str(PROGRAMS / "muster"), "runs", "show", "marker"]
        look = partial(subprocess.run, show, cwd=rig.folder, env=rig.env, capture_output=True, text=True)
        until("the runs expire", lambda: "there is no run" in look().stderr, pause=0.1)
        return 500 / (time.monotonic() - began)


def expiry() -> Figures:
    return {"runs expired/s": expired_per_second(""), "runs expired/s on 2.10": expired_per_second(nats_2_10())}


class Collector(BaseHTTPRequestHandler):
    """Reads each export and drops it, so that only Muster's share of the cost is measured."""

    protocol_version = "HTTP/1.1"
    received = 0

    def do_POST(self) -> None:
        Collector.received += len(self.rfile.read(int(self.headers["content-length"])))
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")


def tracing() -> Figures:
    with Rig(PROGRAMS) as rig, ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        traced = {"SYSTEM": "traced", "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        for env in ({}, traced):
            rig.leader(**env)
            rig.agent("pass", **env)
        figures = in_turns(
            {
                "runs/s untraced": lambda: rig.load("runs", "pass", 6000, IN_FLIGHT)["per_second"],
                "runs/s traced": lambda: rig.load("runs", "pass", 6000, IN_FLIGHT, **traced)["per_second"],
            }
        )
        return figures | {"exported bytes a run": Collector.received / (6000 * (1 + ROUNDS))}


def code() -> Figures:
    with Rig(PROGRAMS, manifest=in_code.HANDLERS) as rig:
        figures = in_turns(in_code.calls(rig))
    return figures | in_code.sleeping(PROGRAMS) | in_code.bursts(PROGRAMS) | in_code.timers(PROGRAMS)


def scale() -> Figures:
    """Returns no figures, since `compare` prints a table of its own."""
    compare(PROGRAMS)
    return {}


# Each is a figure, what it is divided by, and the bound that the quotient should keep.
TARGETS = [
    ("muster runs/s", "bare tasks/s", ">=", 0.08),
    ("muster runs/s", "autogen tasks/s", ">=", 1.25),
    ("muster runs/s", "celery tasks/s", ">=", 5),
    ("muster three-step runs/s", "celery chains/s", ">=", 7),
    ("muster p50 ms", "celery p50 ms", "<=", 0.6),
    ("agent takeover max s", "", "<=", 6),
    ("leader takeover max s", "", "<=", 6),
    ("idle agent MiB", "", "<=", 20),
    ("leader MiB with 10,000 open runs", "", "<=", 250),
    ("50 ms tasks/s, 8 x 8 slots", "50 ms tasks/s, 1 x 8 slots", ">=", 7.2),
    ("50 ms tasks/s, 8 x 4 slots", "50 ms tasks/s, 1 x 4 slots", ">=", 7.2),
    ("runs/s at 10000", "runs/s at 100000", "<=", 1.5),
    ("runs list ms at 100000", "runs list ms at 10000", "<=", 1.5),
    ("runs show ms at 100000", "runs show ms at 10000", "<=", 1.5),
    ("runs list --label ms at 100000", "runs list --label ms at 10000", "<=", 1.5),
    ("Client::runs by label ms at 100000", "Client::runs by label ms at 10000", "<=", 1.5),
    ("runs/s traced", "runs/s untraced", ">=", 0.8),
    ("MiB for 10,000 sleeping runs", "", "<=", 20),
    ("leases for 10,000 sleeping runs", "", "<=", 0),
    ("timer p99 s", "", "<=", 1),
    ("timer earliest s", "", ">=", 0),
    ("ms a call, 2,000 in a row", "ms a call, 200 in a row", "<=", 1.5),
    ("runs/s, three calls", "runs/s, three steps", ">=", 0.5),
]


def main() -> None:
    known = (peers, takeover, memory, replicas, stored, labels, tracing, lanes, cpu, brokers, expiry, code, scale)
    sections = {section.__name__: section for section in known}
    figures: Figures = {"": 1}
    for name in sys.argv[3:] or sections:
        if name not in sections:
            raise SystemExit(f"there is no section {name}; choose from {', '.join(sections)}")
        for key, value in sections[name]().items():
            figures[key] = value
            print(f"{key:40}{value:12.2f}", flush=True)
    print()
    for figure, base, relation, bound in TARGETS:
        if figure in figures and base in figures:
            quotient = figures[figure] / figures[base]
            verdict = "met" if (quotient >= bound if relation == ">=" else quotient <= bound) else "MISSED"
            print(f"{' / '.join(filter(None, (figure, base))):60}{quotient:9.3f} {relation} {bound:<6}{verdict}")


if __name__ == "__main__":
    main()
