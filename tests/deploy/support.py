"""Commands, waits, and a project to deploy."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILT = SOURCE / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
STARTED = time.monotonic()

# `gate` keeps a task for as long as its container has /tmp/closed, so that a test can choose when one is in hand.
GATE = """
[agents.gate]
exec = ["sh", "-c", 'while [ -e /tmp/closed ]; do touch /tmp/holding; sleep 0.1; done; sleep 0.2; cat']
concurrency = 2

[agents.teller]
exec = ["printenv", "TELLER_SECRET"]
stdout = "text"
secrets = ["TELLER_SECRET"]

[workflows.load]
steps = [{ id = "gate", agent = "gate" }, { id = "brief", agent = "brief", input = "{{ input }}" }]
"""
SECRET = "a$b$$c"
QUESTION = "How long does a lease last?"
DOCUMENT = "# Leases\n\nA lease lasts five seconds, however long the task takes.\n\n# Tea\n\nTea is served at noon.\n"


def say(text):
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def run(*command, env=None, check=True, timeout=300, **options):
    """Runs a command with none of the caller's own settings for Muster. A failure shows its output."""
    ours = ("NATS_", "MUSTER_", "OTEL_", "COMPOSE_", "KUBECONFIG")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | (env or {})
    words = [str(word) for word in command]
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, f"{words} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def docker(*words, **options):
    return run("docker", *words, **options).stdout.strip()


def logs(container):
    done = run("docker", "logs", container, check=False)
    return done.stdout + done.stderr


def eventually(what, look, seconds=120):
    """The deadline ends a hung test, and measures nothing."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.25)
    return found


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


class Project:
    """The brief pipeline and two more agents, with keys, in a temporary folder. `cleanup` undoes what a test makes."""

    def __init__(self, cleanup):
        self.cleanup = cleanup
        self.id = f"muster-test-{uuid.uuid4().hex[:10]}"
        self.scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.root = self.scratch / "brief"
        self.image = f"{self.id}:project"
        self.env = {}
        run(BUILT / "muster", "init", self.root, "--template", "brief")
        with open(self.root / "muster.toml", "a") as manifest:
            manifest.write(GATE)
        shutil.rmtree(self.root / "docs")
        (self.root / "docs").mkdir()
        (self.root / "docs/notes.md").write_text(DOCUMENT)
        (self.root / ".env").write_text("KEPT=out of the image\n")
        self.muster("keys", "init")

    def muster(self, *words, **options):
        return run(BUILT / "muster", *words, cwd=self.root, env=self.env, **options).stdout

    def json(self, *words):
        return json.loads(self.muster(*words, "--json"))


def main(test):
    # So that a test that is stopped still removes what it made.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with contextlib.ExitStack() as cleanup:
        test(Project(cleanup))
    say("passed")
