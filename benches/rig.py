"""A broker and Muster's processes in a temporary folder. All of it is gone afterwards."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

PARCEL = {
    "type": "object",
    "required": ["text"],
    "properties": {"text": {"type": "string", "maxLength": 1000}},
    "additionalProperties": False,
}
PARCEL_AGENT = 'binary = "load", accepts = "parcel@1", produces = "parcel@1"'
MANIFEST = f"""
name = "${{SYSTEM:-bench}}"
leader.concurrency = 16384
limits.retention = "${{RETENTION:-30d}}"
agents.pass = {{ {PARCEL_AGENT}, concurrency = 256 }}
agents.either = {{ binary = "load", accepts = ["parcel@1", "packet@1"], concurrency = 256 }}
agents.stuck = {{ {PARCEL_AGENT}, config.sleep_ms = 200000 }}
agents.nap8 = {{ {PARCEL_AGENT}, config.sleep_ms = 50 }}
agents.nap4 = {{ {PARCEL_AGENT}, config.sleep_ms = 50, concurrency = 4 }}
agents.long = {{ {PARCEL_AGENT}, config = {{ sleep_ms = 3000, announce = true }} }}
agents.next = {{ {PARCEL_AGENT}, config.announce = true }}
workflows.three.steps = [{{ id = "a", agent = "pass" }}, {{ id = "b", agent = "pass" }}, {{ id = "c", agent = "pass" }}]
workflows.parked.steps = [{{ id = "sign", agent = "pass", approve = "before" }}]
workflows.relay.steps = [{{ id = "a", agent = "long" }}, {{ id = "b", agent = "next" }}]
"""
IN_FLIGHT = 256


class Failed(Exception):
    """Something could not be measured."""


def exit_on_signals() -> None:
    """An exit stops the processes that were started, which a signal's default action would leave running."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("stopped"))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def until(what: str, holds: Callable[[], object], pause: float = 0.02, timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not holds():
        if time.monotonic() > deadline:
            raise Failed(f"gave up waiting until {what}")
        time.sleep(pause)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def children(parent: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rsplit(")", 1)[1].split()[1]) == parent:
                found.append(int(stat.parent.name))
    return found


def output(words: list[str], folder: Path | None = None, env: dict[str, str] | None = None) -> str:
    ended = subprocess.run(words, cwd=folder, env=env, text=True, capture_output=True, timeout=1800)
    if ended.returncode != 0:
        raise Failed(f"`{' '.join(words)}` exits with {ended.returncode}: {ended.stderr.strip()[-2000:]}")
    return ended.stdout


class Process:
    def __init__(self, words: list[str], folder: Path, env: dict[str, str]) -> None:
        handle, name = tempfile.mkstemp(dir=folder, suffix=".log")
        self.log = Path(name)
        self.child = subprocess.Popen(words, cwd=folder, env=env, stdout=handle, stderr=handle, start_new_session=True)
        os.close(handle)

    def ready(self, words: str = "the replica is ready") -> "Process":
        until(f"{self.child.args!r} is ready", lambda: words in self.log.read_text() or self.child.poll() is not None)
        if self.child.poll() is not None:
            raise Failed(f"{self.child.args!r} has ended: {self.log.read_text()[-2000:]}")
        return self

    def resident_mib(self) -> float:
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.child.pid)])) / 1024

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.child.pid)

    def stop(self) -> None:
        self.child.terminate()
        try:
            self.child.wait(3)
        except subprocess.TimeoutExpired:
            os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()


class Rig:
    """A temporary folder, and the processes that are started in it. Leaving the `with` block removes them all.

    With `programs`, the folder of Muster's programs, it also writes a project and starts its brokers, which run the
    nats-server at the path `server`.
    """

    def __init__(
        self,
        programs: Path | None = None,
        server: str = "",
        nodes: int = 1,
        jetstream: str = "",
        manifest: str = MANIFEST,
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="muster-bench-")
        self.folder = Path(self._scratch.name)
        self.programs = programs or Path()
        self.processes: list[Process] = []
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "NATS_", "MUSTER_"))
        }
        if programs:
            try:
                self._write_project(manifest)
                self._start_brokers(server, nodes, jetstream)
            except BaseException:
                self.close()
                raise

    def _write_project(self, manifest: str) -> None:
        (self.folder / "muster.toml").write_text(manifest)
        for contract in ("parcel", "packet"):
            (self.folder / "contracts" / contract).mkdir(parents=True)
            (self.folder / "contracts" / contract / "1.0.0.json").write_text(json.dumps(PARCEL))
        self.muster("keys", "init")

    def _start_brokers(self, server: str, nodes: int, jetstream: str) -> None:
        ports, routes = [free_port() for _ in range(nodes)], [f"127.0.0.1:{free_port()}" for _ in range(nodes)]
        peers = json.dumps([f"nats://{route}" for route in routes])
        for port, route in zip(ports, routes, strict=True):
            config = (
                f'server_name: n{port}, listen: "127.0.0.1:{port}", jetstream {{ store_dir: data{port}\n{jetstream} }}'
            )
            cluster = f'\ncluster {{ name: bench, listen: "{route}", routes: {peers} }}' if nodes > 1 else ""
            self.monitor_port = free_port()
            (self.folder / f"{port}.conf").write_text(f'{config}{cluster}\nhttp: "127.0.0.1:{self.monitor_port}"')
            self.broker = self.start(server, "-c", f"{port}.conf").ready("Server is ready")
        self.env["NATS_URL"] = ",".join(f"nats://127.0.0.1:{port}" for port in ports)
        self.env["MUSTER_BROKER_REPLICAS"] = str(nodes)

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        for process in reversed(self.processes):
            process.stop()
        self._scratch.cleanup()

    def start(self, *words: object, **env: str) -> Process:
        process = Process([str(word) for word in words], self.folder, self.env | env)
        self.processes.append(process)
        return process

    def output(self, *words: object, **env: str) -> str:
        return output([str(word) for word in words], self.folder, self.env | env)

    def muster(self, *words: object, **env: str) -> str:
        return self.output(self.programs / "muster", *words, **env)

    def leader(self, **env: str) -> Process:
        return self.start(self.programs / "muster-leader", **env).ready()

    def agent(self, name: str, **env: str) -> Process:
        return self.start(self.programs / "examples/load", "agent", name, **env).ready()

    def worker(self, name: str) -> Process:
        """Starts the host of an agent that is written in Python."""
        return self.start(self.programs / "muster", "start", name).ready()

    def monitor(self, path: str) -> Any:
        """A page of the broker's monitoring port, which adds nothing to the broker's traffic."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.monitor_port}{path}", timeout=120) as response:
            return json.load(response)

    def stored_messages(self) -> dict[str, int]:
        """By the name of each stream."""
        accounts = self.monitor("/jsz?streams=true")["account_details"]
        streams = [stream for account in accounts for stream in account.get("stream_detail", [])]
        return {stream["name"]: stream["state"]["messages"] for stream in streams}

    def disk_mib(self) -> float:
        """The size of the brokers' files, with what has been removed and is not yet compacted."""
        size = 0
        for store in self.folder.glob("data*"):
            for folder, _, names in os.walk(store):
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        size += os.path.getsize(os.path.join(folder, name))
        return size / 2**20

    def load(self, *words: object, **env: str) -> Any:
        return json.loads(self.output(self.programs / "examples/load", *words, **env))
