"""Takes the tutorial's steps.

It departs from the page in two ways. The servers get free ports, and the model's address is that of a scripted one. And
where a reader would take a moment, it waits: for a server to start or stop, and for an edit to be loaded.
"""

import json
import os
import socket
import urllib.request
from pathlib import Path
from textwrap import indent

from .page import Command, Edit, Excerpt, Link, NewFile, Step, pattern
from .shell import Mismatch, Shell, wait_for

MUSTER, CHAT, OLLAMA = "127.0.0.1:7700", "127.0.0.1:8000", "127.0.0.1:11434"
FOREIGN = ("NATS_", "MUSTER_", "OTEL_", "UVICORN_", "PYTHONPATH", "VIRTUAL_ENV")


def get(url: str | urllib.request.Request) -> bytes | None:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
            return bytes(response.read())
    except OSError:
        return None


class Reader:
    def __init__(self, folder: Path, wheel: Path, model_port: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = {MUSTER: one.getsockname()[1], CHAT: other.getsockname()[1], OLLAMA: model_port}
        self.addresses = {address: f"127.0.0.1:{port}" for address, port in ports.items()}
        env = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
        env |= {"WHEEL": str(wheel), "MUSTER_URL": self.moved(f"http://{MUSTER}"), "UVICORN_PORT": str(ports[CHAT])}
        self.shell = Shell(folder, env)

    def moved(self, text: str) -> str:
        for on_the_page, here in self.addresses.items():
            text = text.replace(on_the_page, here)
        return text

    def take(self, step: Step) -> None:
        match step:
            case Command(repeats=True):
                wait_for(f"`{step.text}` to print:\n{step.output}", lambda: self.try_command(step) is None)
            case Command():
                if problem := self.try_command(step):
                    raise Mismatch(problem)
                self.wait_for_servers(step.text)
            case Excerpt(file, text):
                source = (self.shell.folder / file).read_text(encoding="utf-8")
                if not any(pattern(indent(text, " " * depth)).search(source) for depth in (0, 4, 8)):
                    raise Mismatch(f"{file} does not have this excerpt:\n{text}")
            case NewFile(file, text):
                (self.shell.folder / file).write_text(self.moved(text), encoding="utf-8")
            case Edit():
                self.edit(step)
            case Link(url):
                if b"<title>" not in (get(self.moved(url)) or b""):
                    raise Mismatch(f"there is no page at {url}")

    def try_command(self, command: Command) -> str | None:
        """Returns what differs from the page, if anything does."""
        text = command.text.replace("muster dev", f"muster dev --listen {self.addresses[MUSTER]}")
        status, output = self.shell.run(text)
        if status != command.status:
            return f"`{command.text}` exited with {status}, and the page says {command.status}:\n{output}"
        if not pattern(command.output).fullmatch(output.lstrip("\n")):
            return f"`{command.text}` printed:\n{output}\nThe page says:\n{command.output}"
        return None

    def wait_for_servers(self, command: str) -> None:
        if command.startswith("muster dev"):
            wait_for("`muster dev` to start", lambda: get(self.moved(f"http://{MUSTER}/readyz")) is not None)
        elif command.startswith("uvicorn"):
            wait_for("the chat page to reach Muster", self.chat_is_ready)
        elif command.startswith("kill"):
            jobs = " ".join(word for word in command.split() if word.startswith("%"))
            self.shell.run(f"wait {jobs}")

    def chat_is_ready(self) -> bool:
        request = urllib.request.Request(self.moved(f"http://{CHAT}/api/turns"), headers={"Cookie": "customer=ada"})
        reply = get(request)
        return reply is not None and not json.loads(reply)["problem"]

    def edit(self, edit: Edit) -> None:
        path = self.shell.folder / edit.file
        text = path.read_text(encoding="utf-8")
        if text.count(edit.old) != 1:
            raise Mismatch(f"{edit.file} must have these lines once:\n{edit.old}")
        before = self.replicas_of_pay()
        path.write_text(text.replace(edit.old, edit.new), encoding="utf-8")
        if before:
            wait_for("`pay` to restart", lambda: (now := self.replicas_of_pay()) and now.isdisjoint(before))

    def replicas_of_pay(self) -> set[str]:
        """Those that take tasks. It is empty while `muster dev` does not run."""
        agents = json.loads(get(self.moved(f"http://{MUSTER}/api/v1/agents")) or '{"agents": []}')["agents"]
        replicas = [replica for agent in agents if agent["name"] == "pay" for replica in agent["replicas"]]
        return {replica["id"] for replica in replicas if replica["alive"] and replica["state"] == "serving"}
