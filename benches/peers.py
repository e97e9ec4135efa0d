"""One step, and three steps in a manifest, beside bare JetStream, Celery and AutoGen."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench import Bench, Measures
from installs import program, python_for
from rig import IN_FLIGHT, Rig, free_port
from workload import WITH_PYTHON

HERE = Path(__file__).resolve().parent


def peers(bench: Bench) -> None:
    bench.side_by_side(muster, bare, celery, autogen)


def muster(bench: Bench, stack: ExitStack) -> Measures:
    rig = stack.enter_context(bench.rig(manifest=WITH_PYTHON))
    rig.leader()
    rig.agent("pass")
    rig.worker("pass-def")
    rig.worker("pass-async")
    return {
        "muster p50 ms": lambda: rig.load("runs", "pass", bench.sized(500), 1)["p50_ms"],
        "muster runs/s": bench.rate(rig, "pass", 8000),
        "muster three-step runs/s": bench.rate(rig, "three", 2000),
        "muster Python def runs/s": bench.rate(rig, "pass-def", 3000),
        "muster Python async runs/s": bench.rate(rig, "pass-async", 3000),
    }


def bare(bench: Bench, stack: ExitStack) -> Measures:
    rig = stack.enter_context(bench.rig())
    rig.start(bench.programs / "examples/load", "bare-worker").ready()
    return {
        "bare p50 ms": lambda: rig.load("bare", bench.sized(2000), 1)["p50_ms"],
        "bare tasks/s": lambda: rig.load("bare", bench.sized(60_000), IN_FLIGHT)["per_second"],
    }


def celery(bench: Bench, stack: ExitStack) -> Measures:
    python, redis = python_for("celery"), program("redis-server", "redis-server")
    rig, port = stack.enter_context(Rig()), free_port()
    rig.start(redis, "--bind", "127.0.0.1", "--port", port).ready("Ready to accept")
    rig.env |= {"REDIS_URL": f"redis://127.0.0.1:{port}", "PYTHONPATH": str(HERE), "C_FORCE_ROOT": "1"}
    rig.start(python, "-m", "celery", "-A", "peer_celery", "worker", "--without-gossip", "--without-mingle")

    def ask(steps: int, count: int, in_flight: int) -> Any:
        return json.loads(rig.output(python, HERE / "peer_celery.py", steps, bench.sized(count), in_flight))

    return {
        "celery p50 ms": lambda: ask(1, 300, 1)["p50_ms"],
        "celery tasks/s": lambda: ask(1, 1500, IN_FLIGHT)["per_second"],
        "celery chains/s": lambda: ask(3, 600, IN_FLIGHT)["per_second"],
    }


def autogen(bench: Bench, stack: ExitStack) -> Measures:
    peer = (python_for("autogen"), HERE / "peer_autogen.py", f"127.0.0.1:{free_port()}")
    rig = stack.enter_context(Rig())
    for role in ("host", "worker"):
        rig.start(*peer, role).ready("ready")
    return {
        "autogen p50 ms": lambda: json.loads(rig.output(*peer, bench.sized(500), 1))["p50_ms"],
        "autogen tasks/s": lambda: json.loads(rig.output(*peer, bench.sized(3000), IN_FLIGHT))["per_second"],
    }
