"""The peer serves tasks for the real leader. MUSTER_BIN is the folder of the built programs."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

Run = Callable[[object], Any]
MANIFEST = 'name = "test"\n[agents.shout]\nbinary = "peer"\n'


@pytest.fixture(scope="module")
def run(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Run]:
    programs, folder = Path(os.environ["MUSTER_BIN"]), tmp_path_factory.mktemp("peer")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NATS_", "MUSTER_", "OTEL_"))}
    env |= {name: value for name, value in os.environ.items() if name == "NATS_SERVER_BIN"}

    def muster(*words: str, input: str = "") -> str:
        command = [str(programs / "muster"), *words]
        done = subprocess.run(command, cwd=folder, env=env, input=input, stdout=subprocess.PIPE, text=True, timeout=120)
        return done.stdout

    with contextlib.ExitStack() as running:

        def start(*command: str | Path, **more: str) -> None:
            running.callback(running.enter_context(subprocess.Popen(command, cwd=folder, env=env | more)).kill)

        (folder / "muster.toml").write_text(MANIFEST)
        muster("keys", "init")
        start(muster("nats-server").strip(), "-js", "-a", "127.0.0.1", "-p", "-1", "-sd", ".", "--ports_file_dir", ".")
        deadline = time.monotonic() + 90
        while not (ports := "".join(file.read_text() for file in folder.glob("*.ports"))):
            assert time.monotonic() < deadline, "the broker did not start"
            time.sleep(0.025)
        env["NATS_URL"] = json.loads(ports)["nats"][0]
        start(programs / "muster-leader")
        peer = Path(__file__).with_name("peer.py")
        start(sys.executable, peer, "test", "shout", MUSTER_KEY_FILE=".muster/keys/shout.key")
        yield lambda input: json.loads(muster("run", "shout", "--input", "-", "--json", input=json.dumps(input)))
        assert json.loads(muster("escalations", "list", "--json"))["dead_letters"] == []


def test_the_peer_serves_a_task(run: Run) -> None:
    report = run("grüß dich")
    assert (report["status"], report["output"], report["confidence"]) == ("complete", "GRÜSS DICH", 0.75)


def test_a_payload_of_several_chunks_goes_both_ways(run: Run) -> None:
    output = run("ab" * 400_000)["output"]
    assert (len(output), set(output)) == (800_000, {"A", "B"})


def test_the_leader_reads_the_peers_failure(run: Run) -> None:
    report = run(7)
    assert report["status"] == "failed"
    assert "the peer takes a string" in report["errors"][0]["message"]
