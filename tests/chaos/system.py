"""A project in a folder, with its broker and its replicas. Each replica has its own proxies to the broker."""

import os
import re
import subprocess
from pathlib import Path

from .api import request
from .broker import Broker
from .proxy import HOST
from .wait import PATIENCE, until


class System:
    def __init__(self, programs: Path, nats_server: Path, folder: Path, manifest: str, nodes: int = 1) -> None:
        folder.mkdir()
        self.programs, self.folder = programs, folder
        self._manifest = f"broker.replicas = {nodes}\n{manifest}"
        self.configure("")
        self.broker = Broker(nats_server, folder, nodes)
        self.link = Link(self.broker)
        self.replicas: list[Replica] = []
        self.server: Server | None = None
        # More variables for each replica, and a command that runs it, such as `prlimit`.
        self.env: dict[str, str] = {}
        self.launcher: list[str] = []
        # The agents that `muster-agent` serves. Any other is a `test-agent`.
        self.hosted: list[str] = []

    def configure(self, settings: str) -> None:
        """Writes the manifest with these top-level keys added. No process ever reads half of it."""
        draft = self.folder / "muster.toml.new"
        draft.write_text(f'name = "chaos"\n{settings}\n{self._manifest}')
        draft.replace(self.folder / "muster.toml")

    def start(self, names: list[str]) -> None:
        self.muster("keys", "init").check_returncode()
        for node in self.broker.nodes:
            node.start()
        for number, name in enumerate(names):
            self.replicas.append(Replica(self, name, number))
            self.replicas[-1].start()
        for replica in self.replicas:
            until(f"{replica.log} says that it is ready", replica.has_been_ready)

    def serve(self) -> "Server":
        self.server = Server(self, "server", 0)
        self.server.start()
        self.server.await_ready()
        return self.server

    def named(self, name: str) -> list["Replica"]:
        return [replica for replica in self.replicas if replica.name == name]

    def processes(self) -> list["Replica"]:
        return self.replicas + ([self.server] if self.server else [])

    def muster(self, *args: str) -> subprocess.CompletedProcess[str]:
        command = [str(self.programs / "muster"), *args]
        return subprocess.run(command, cwd=self.folder, env=self.link.env(), capture_output=True, text=True)

    def close(self) -> None:
        for replica in self.processes():
            replica.kill()
        self.broker.close()


class Link:
    """One client's way to every node."""

    def __init__(self, broker: Broker) -> None:
        self.proxies = [node.proxy(broker.relay, "client") for node in broker.nodes]

    def env(self) -> dict[str, str]:
        ours = ("NATS_", "MUSTER_", "OTEL_", "RUST_LOG", "TRACEPARENT")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        return inherited | {"NATS_URL": ",".join(f"nats://{HOST}:{proxy.port}" for proxy in self.proxies)}


class Replica:
    """A leader or an agent, through all the processes that play it."""

    process: subprocess.Popen[bytes]

    def __init__(self, system: System, name: str, number: int) -> None:
        self.name = name
        self.link = Link(system.broker)
        self.log = system.folder / f"{name}-{number}.log"
        self._system = system
        self._log_offset = 0

    def _command(self) -> list[str]:
        programs = self._system.programs
        if self.name in self._system.hosted:
            return [str(programs / "muster-agent"), self.name]
        return [str(programs / ("muster-leader" if self.name == "leader" else "examples/test-agent"))]

    def start(self) -> None:
        system = self._system
        with self.log.open("ab") as log:
            self._log_offset = log.tell()
            env = self.link.env() | system.env | {"AGENT": self.name}
            self.process = subprocess.Popen(system.launcher + self._command(), cwd=system.folder, env=env, stderr=log)

    def _latest_log(self) -> str:
        """What the present process has logged."""
        with self.log.open("rb") as log:
            log.seek(self._log_offset)
            return log.read().decode(errors="replace")

    def _is_ready(self) -> bool:
        return "the replica is ready" in self._latest_log()

    def await_ready(self) -> None:
        until(f"{self.log} says that it is ready", lambda: self.process.poll() is not None or self._is_ready())
        if self.process.poll() is not None:
            raise RuntimeError(f"a replica has exited by itself, with status {self.process.returncode}; see {self.log}")

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def has_been_ready(self) -> bool:
        return "the replica is ready" in self.log.read_text()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def peak_mib(self) -> float:
        """The most resident memory that the process has had."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


class Server(Replica):
    """`muster serve`. Each of its processes takes a free port."""

    def _command(self) -> list[str]:
        return [str(self._system.programs / "muster"), "serve", "--listen", f"{HOST}:0"]

    def port(self) -> int | None:
        """None until the present process listens."""
        announced = re.search(r"HTTP API are at http://[\d.]+:(\d+)\D", self._latest_log())
        return int(announced[1]) if announced else None

    def _is_ready(self) -> bool:
        return request(self.port(), "GET", "/readyz").status == 200
