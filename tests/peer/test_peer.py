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

import msgpack
import pytest
from nacl.signing import SigningKey
from wire import FRAME, signed_part

Run = Callable[..., Any]
MANIFEST = """
name = "test"
agents.shout.binary = "peer"
workflows.each.steps = [{ id = "each", agent = "shout", for_each = "input" }]
"""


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
        yield lambda input, target="shout": json.loads(
            muster("run", target, "--input", "-", "--json", input=json.dumps(input))
        )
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


def test_tasks_that_are_sent_at_once_and_may_share_a_signature_are_served(run: Run) -> None:
    assert run(list("abcdefghijklmnop"), "each")["output"] == list("ABCDEFGHIJKLMNOP")


def test_the_golden_signatures_verify() -> None:
    lines = (Path(__file__).parents[2] / "docs/reference/vectors.txt").read_text().splitlines()
    vectors = dict(line.split() for line in lines if not line.startswith("#"))
    for name, hashes in (("SEALED", 0), ("SHARED", 3)):
        sealed = msgpack.unpackb(bytes.fromhex(vectors[name]))
        path = sealed.get("path", b"")
        assert (sealed["bytes"].hex(), len(path)) == (vectors["TASK"], hashes * 32)
        signed = signed_part(FRAME, "muster.demo.inbox.writer.findings~2", sealed["bytes"], path)
        assert SigningKey(b"\1" * 32).sign(signed).signature == sealed["signature"]
