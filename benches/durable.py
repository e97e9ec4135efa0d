"""Three steps in Python code, beside Temporal's dev server and DBOS. Each is measured with and without syncing."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from bench import Bench, Measures
from installs import program, python_for
from rig import Rig, free_port
from workload import SYNC_ALWAYS, WITH_PYTHON

HERE = Path(__file__).resolve().parent
NOBODY = 65534
# Enough to keep two cores busy. To fill 256 several times over, as for Muster, would make a round far longer.
TEMPORAL_IN_FLIGHT, DBOS_IN_FLIGHT = 32, 16
TEMPORAL_SETTINGS = (
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    "system.enableActivityEagerExecution=true",
)


def durable(bench: Bench) -> None:
    bench.side_by_side(muster, temporal, dbos)


def peer_rate(rig: Rig, *words: object) -> Callable[[], float]:
    return lambda: json.loads(rig.output(*words))["per_second"]


def muster(bench: Bench, stack: ExitStack) -> Measures:
    measures = {}
    for name, jetstream, count in (("no sync", "", 1024), ("synced", SYNC_ALWAYS, 512)):
        rig = stack.enter_context(bench.rig(jetstream=jetstream, manifest=WITH_PYTHON))
        rig.leader()
        rig.worker("pass-async")
        rig.worker("three-calls")
        measures[f"muster workflows/s, {name}"] = bench.rate(rig, "three-calls", count)
    return measures


def temporal(bench: Bench, stack: ExitStack) -> Measures:
    python, cli = python_for("temporal"), program("temporal", "temporalio-cli")
    measures = {}
    for name, synchronous in (("no sync", "OFF"), ("synced", "FULL")):
        rig, port = stack.enter_context(Rig()), free_port()
        options = ["--headless", "--ip=127.0.0.1", f"--port={port}", "--db-filename=temporal.db"]
        options += ["--sqlite-pragma=journal_mode=WAL", f"--sqlite-pragma=synchronous={synchronous}"]
        options += [f"--dynamic-config-value={setting}" for setting in TEMPORAL_SETTINGS]
        rig.start(cli, "server", "start-dev", *options).ready("Server:")
        peer = (python, HERE / "peer_temporal.py", f"127.0.0.1:{port}")
        rig.start(*peer, "worker").ready("ready")
        measures[f"temporal workflows/s, {name}"] = peer_rate(
            rig, *peer, "ThreeActivities", bench.sized(96), TEMPORAL_IN_FLIGHT
        )
        measures[f"temporal workflows/s, local activities, {name}"] = peer_rate(
            rig, *peer, "ThreeLocalActivities", bench.sized(128), TEMPORAL_IN_FLIGHT
        )
    return measures


def dbos(bench: Bench, stack: ExitStack) -> Measures:
    python, postgres = python_for("dbos"), Path(program("postgres", "postgresql")).resolve()
    measures = {}
    for name, fsync in (("no sync", "off"), ("synced", "on")):
        rig = stack.enter_context(Rig())
        url = start_postgres(rig, postgres, fsync)
        measures[f"dbos workflows/s, {name}"] = peer_rate(
            rig, python, HERE / "peer_dbos.py", url, bench.sized(400), DBOS_IN_FLIGHT
        )
    return measures


def start_postgres(rig: Rig, postgres: Path, fsync: str) -> str:
    """Returns the URL of a database for DBOS."""
    as_user = []
    # PostgreSQL refuses to run as root.
    if os.getuid() == 0:
        os.chown(rig.folder, NOBODY, NOBODY)
        as_user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    port = free_port()
    rig.output(*as_user, postgres.with_name("initdb"), "--no-sync", "--username=bench", "--encoding=UTF8", "data")
    settings = ["--listen_addresses=127.0.0.1", f"--port={port}", "--unix_socket_directories=", f"--fsync={fsync}"]
    rig.start(*as_user, postgres, "-D", "data", *settings, "--lc_messages=C").ready("ready to accept connections")
    return f"postgresql://bench@127.0.0.1:{port}/dbos"
