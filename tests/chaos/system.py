"""A project in a folder, with its broker and its replicas. Each replica has its own proxies to the broker."""

import os
import subprocess
from pathlib import Path

from .broker import Broker
from .proxy import HOST
from .wait import until


class System:
    def __init__(self, programs: Path, nats_server: Path, folder: Path, manifest: str, nodes: int = 1) -> None:
        folder.mkdir()
        (folder / "muster.toml").write_text(f'name = "chaos"\nbroker.replicas = {nodes}\n{manifest}')
        self.programs, self.folder = programs, folder
        self.broker = Broker(nats_server, folder, nodes)
        self.link = Link(self.broker)
        self.replicas: list[Replica] = []

    def start(self, names: list[str]) -> None:
        self.muster("keys", "init").check_returncode()
        for node in self.broker.nodes:
            node.start()
        for number, name in enumerate(names):
            self.replicas.append(Replica(self, name, number))
            self.replicas[-1].start()
        for replica in self.replicas:
            until(f"{replica.log} says that it is ready", replica.has_been_ready)

    def muster(self, *args: str) -> subprocess.CompletedProcess[str]:
        command = [str(self.programs / "muster"), *args]
        return subprocess.run(command, cwd=self.folder, env=self.link.env(), capture_output=True, text=True)

    def close(self) -> None:
        for replica in self.replicas:
            replica.kill()
            replica.link.close()
        self.link.close()
        self.broker.close()


class Link:
    """One client's way to every node."""

    def __init__(self, broker: Broker) -> None:
        self.proxies = [node.proxy("client") for node in broker.nodes]

    def env(self) -> dict[str, str]:
        ours = ("NATS_", "MUSTER_", "OTEL_", "RUST_LOG", "TRACEPARENT")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        return inherited | {"NATS_URL": ",".join(f"nats://{HOST}:{proxy.port}" for proxy in self.proxies)}

    def close(self) -> None:
        for proxy in self.proxies:
            proxy.close()


class Replica:
    """A leader or a `test-agent`, through all the processes that play it."""

    process: subprocess.Popen[bytes]

    def __init__(self, system: System, name: str, number: int) -> None:
        self.name = name
        self.link = Link(system.broker)
        self.log = system.folder / f"{name}-{number}.log"
        self._system = system

    def start(self) -> None:
        program = self._system.programs / ("muster-leader" if self.name == "leader" else "examples/test-agent")
        with self.log.open("ab") as log:
            env = self.link.env() | {"AGENT": self.name}
            self.process = subprocess.Popen([program], cwd=self._system.folder, env=env, stderr=log)

    def has_been_ready(self) -> bool:
        return "the replica is ready" in self.log.read_text()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def peak_mib(self) -> float:
        """The most resident memory that the process has had."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024
