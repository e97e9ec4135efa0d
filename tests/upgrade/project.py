"""A project in a folder with one broker, whose commands and replicas may each be of another release."""

import itertools
import json
import os
import signal
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any

from tests.chaos.broker import Node
from tests.chaos.proxy import HOST
from tests.chaos.wait import PATIENCE, until

READY = "the replica is ready, as "


class CheckFailed(Exception):
    """Muster did not do what it should."""


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise CheckFailed(f"{what} is {actual!r:.1000}, and should be {expected!r:.1000}")


@dataclass(frozen=True)
class Release:
    label: str
    programs: Path
    sdk: Path


@dataclass
class Replica:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def id(self) -> str:
        return self.log.read_text().split(READY)[1].split()[0]

    def check_alive(self) -> None:
        expect(f"the exit code of {self.log.stem}", self.process.poll(), None)

    def is_ready(self) -> bool:
        self.check_alive()
        return READY in self.log.read_text()

    def stop(self) -> None:
        self.check_alive()
        self.process.terminate()
        expect(f"the exit code of {self.log.stem} after SIGTERM", self.process.wait(PATIENCE), 0)


class Project:
    def __init__(self, folder: Path, manifest: str, nats_server: Path) -> None:
        folder.mkdir()
        (folder / "muster.toml").write_text(manifest)
        self.folder = folder
        self.broker = Node(nats_server, folder / "broker")
        self.broker.configure(f'pid_file: "{folder / "broker.pid"}"')
        self._replica_numbers = itertools.count()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def open(self, release: Release) -> None:
        self.broker.start()
        self.muster(release, "keys", "init")

    def close(self) -> None:
        """Ends the commands too, so that no thread goes on waiting for one."""
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            process.kill()
            process.wait()
        self.broker.kill()

    def stop_broker(self) -> None:
        """In good order, so that all its state is on disk."""
        os.kill(int((self.folder / "broker.pid").read_text()), signal.SIGINT)
        until("the broker has stopped", lambda: "Server Exiting" in (self.folder / "broker/1.log").read_text())

    def start(self, release: Release, name: str, *command: str) -> Replica:
        """Starts a replica with one of the release's programs, and waits until it is ready."""
        log = self.folder / f"{name}-{next(self._replica_numbers)}-{release.label}.log"
        env = self._env() | {"AGENT": name, "PYTHONPATH": str(release.sdk)}
        with log.open("wb") as sink:
            arguments = [str(release.programs / command[0]), *command[1:]]
            replica = Replica(name, self._spawn(arguments, env, stderr=sink), log)
        until(f"{log.stem} is ready", replica.is_ready)
        return replica

    def muster(self, release: Release, *args: str, stdin: str = "", code: int = 0) -> Any:
        """Runs a command, which must exit with this code, and returns the JSON that it prints."""
        command = [str(release.programs / "muster"), *args, "--json"]
        process = self._spawn(command, self._env(), stdin=PIPE, stdout=PIPE, stderr=PIPE)
        output, errors = (text.decode() for text in process.communicate(stdin.encode(), PATIENCE))
        if process.returncode != code:
            what = f"the {release.label} `muster {' '.join(args)}`"
            raise CheckFailed(f"{what} exits with {process.returncode}: {errors[-1500:]} {output:.1500}")
        return json.loads(output)

    def run(self, release: Release, target: str, run: str, given: object, *options: str, code: int = 0) -> Any:
        arguments = ["run", target, "--id", run, "--input", "-", *options]
        return self.muster(release, *arguments, stdin=json.dumps(given), code=code)

    def ran(self) -> list[Any]:
        """What the agents have written to `ran.log`."""
        log = self.folder / "ran.log"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def _spawn(self, command: list[str], env: dict[str, str], **streams: Any) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the project is closed")
            self._processes.append(subprocess.Popen(command, cwd=self.folder, env=env, **streams))
            return self._processes[-1]

    def _env(self) -> dict[str, str]:
        ours = ("NATS_", "MUSTER_", "OTEL_", "RUST_LOG", "TRACEPARENT")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        return inherited | {"NATS_URL": f"nats://{HOST}:{self.broker.ports['client']}"}


def find_nats_server(release: Release) -> Path:
    return Path(subprocess.check_output([release.programs / "muster", "nats-server"], text=True).strip())
