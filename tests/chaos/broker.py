"""One nats-server, or a cluster of them whose routes pass through proxies."""

import itertools
import re
import socket
import subprocess
from pathlib import Path

from .nats import Nats
from .proxy import HOST, Proxy, Relay
from .wait import until


class Node:
    def __init__(self, program: Path, folder: Path) -> None:
        self.name = folder.name
        self.ports: dict[str, int] = {}
        self._program, self._folder = program, folder
        self._process: subprocess.Popen[bytes] | None = None
        self._starts = 0
        self._proxies: list[tuple[str, Proxy]] = []
        folder.mkdir()

    def configure(self, more: str) -> None:
        text = f'server_name: {self.name}\nlisten: "{HOST}:-1"\njetstream {{ store_dir: "{self._folder}" }}\n{more}'
        (self._folder / "nats.conf").write_text(text)

    def start(self) -> None:
        self._starts += 1
        log = self._folder / f"{self._starts}.log"
        with log.open("wb") as sink:
            self._process = subprocess.Popen([self._program, "-c", self._folder / "nats.conf"], stderr=sink)
        until(f"{self.name} is ready", lambda: "Server is ready" in log.read_text())
        listening = re.findall(r"Listening for (\w+) connections on \S+:(\d+)", log.read_text())
        self._set_ports({kind: int(port) for kind, port in listening})

    def kill(self) -> None:
        self._set_ports({})
        if self._process:
            self._process.kill()
            self._process.wait()

    def proxy(self, relay: Relay, kind: str) -> Proxy:
        proxy = Proxy(relay)
        proxy.lead_to(self.ports.get(kind))
        self._proxies.append((kind, proxy))
        return proxy

    def _set_ports(self, ports: dict[str, int]) -> None:
        self.ports = ports
        for kind, proxy in self._proxies:
            proxy.lead_to(ports.get(kind))


class Broker:
    def __init__(self, program: Path, folder: Path, size: int) -> None:
        self.nodes = [Node(program, folder / f"node-{number}") for number in range(size)]
        self.relay = Relay()
        self._routes = {(a, b): b.proxy(self.relay, "route") for a in self.nodes for b in self.nodes if a is not b}
        # Nodes tell each other where to dial. They name a port on which nobody listens, so no route avoids a proxy.
        self._nowhere = socket.socket()
        self._nowhere.bind((HOST, 0))
        for node in self.nodes:
            node.configure(self._cluster_block(node) if size > 1 else "")

    def _cluster_block(self, node: Node) -> str:
        routes = [f'"nats://{HOST}:{proxy.port}"' for (origin, _), proxy in self._routes.items() if origin is node]
        return f"""cluster {{
            name: chaos
            listen: "{HOST}:-1"
            advertise: "{HOST}:{self._nowhere.getsockname()[1]}"
            no_advertise: true
            routes: [{", ".join(routes)}]
        }}"""

    def connect(self) -> Nats:
        """A client that tries the next node whenever it gets no answer."""
        nodes = itertools.cycle(self.nodes)
        return Nats(lambda: next(nodes).ports.get("client", self._nowhere.getsockname()[1]))

    def routes_of(self, node: Node) -> list[Proxy]:
        return [proxy for ends, proxy in self._routes.items() if node in ends]

    def close(self) -> None:
        for node in self.nodes:
            node.kill()
        self.relay.close()
        self._nowhere.close()
