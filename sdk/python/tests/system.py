"""A project whose programs a test starts, kills and deploys by itself. `muster dev` gives the broker and the API."""

import json
import signal
import socket
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from conftest import Project

T = TypeVar("T")
ENDED = ("complete", "partial", "failed", "cancelled")


def eventually(condition: Callable[[], T | None], describe: Callable[[], object] = lambda: "") -> T:
    """The deadline only ends a test that hangs."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.03)
    return value


class System(Project):
    """Call `start_dev` once the project's files are written, and `close` at the end."""

    def start_dev(self) -> None:
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.spawn("dev", "dev", "--listen", self.address)
        eventually(self.is_serving, self.log)

    def is_serving(self) -> bool:
        assert self.processes["dev"].poll() is None, self.log()
        try:
            return self.http("/runs") is not None
        except OSError:
            return False

    def spawn(self, label: str, *arguments: str, **variables: str) -> None:
        with (self.folder / "log").open("a") as log:
            env = self.env | variables
            command = [str(self.program), *arguments]
            self.processes[label] = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)

    def start(self, name: str, *, label: str = "", manifest: str = "muster.toml", **variables: str) -> None:
        url = (self.folder / ".muster/broker.url").read_text().strip()
        self.spawn(label or name, "start", name, "--manifest", manifest, NATS_URL=url, **variables)

    def stop(self, label: str, how: signal.Signals = signal.SIGTERM) -> None:
        process = self.processes.pop(label)
        process.send_signal(how)
        process.send_signal(signal.SIGCONT)
        process.wait(60)

    def deploy(self, name: str, *, manifest: str = "muster.toml", **variables: str) -> None:
        self.stop(name)
        self.start(name, label=name, manifest=manifest, **variables)

    def close(self) -> None:
        for label in reversed(list(self.processes)):
            self.stop(label, signal.SIGTERM if label == "dev" else signal.SIGKILL)

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def http(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{self.address}/api/v1{route}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    def muster(self, *arguments: str, codes: tuple[int, ...] = (0,)) -> str:
        done = self.run(self.program, *arguments)
        assert done.returncode in codes, done.stdout + done.stderr
        return done.stdout + done.stderr

    def submit(self, target: str, input: object) -> "Run":
        return Run(self, self.http("/runs", {"target": target, "input": input})["run_id"])

    def play(self, case: str, target: str = "flow", **more: object) -> "Run":
        """Starts a run of one of the cases in `flows.py`."""
        key = uuid.uuid4().hex
        run = self.submit(target, {"case": case, "key": key, **more})
        run.key = key
        return run


class Run:
    def __init__(self, system: System, id: str, key: str = "") -> None:
        self.system, self.id, self.key = system, id, key

    def report(self) -> Any:
        return self.system.http(f"/runs/{self.id}")

    def describe(self) -> str:
        report = self.report()
        shown = {key: report[key] for key in ("status", "summary", "errors", "waiting", "steps")}
        return f"{json.dumps(shown)}\n{self.ledger()}\n{self.system.log()[-3000:]}"

    def until(self, condition: Callable[[Any], object]) -> Any:
        def look() -> Any:
            if condition(report := self.report()):
                return report
            assert report["status"] not in ENDED, self.describe()

        return eventually(look, self.describe)

    def ends(self, status: str) -> Any:
        return self.until(lambda report: report["status"] == status)

    def output(self) -> Any:
        return self.ends("complete")["output"]

    def is_suspended_on(self, name: str) -> Any:
        def is_so(report: Any) -> bool:
            is_dropped = any(step["status"] == "suspended" and step["agent"] for step in report["steps"])
            return is_dropped and any(each["name"] == name for each in report["suspended"])

        return self.until(is_so)

    def wait(self, cause: str) -> Any:
        """The open question or escalation with this cause, once there is one."""
        report = self.until(lambda report: any(each["cause"] == cause for each in report["waiting"]))
        return next(each for each in report["waiting"] if each["cause"] == cause)

    def resolve(self, cause: str, action: str) -> None:
        self.system.http(f"/waits/{self.wait(cause)['id']}/resolve", {"action": action})

    def signal(self, name: str, payload: object = None) -> None:
        self.system.http(f"/runs/{self.id}/signals/{name}", {"input": payload})

    def steps(self) -> dict[str, str]:
        return {step["id"]: step["status"] for step in self.report()["steps"]}

    def ledger(self, prefix: str = "") -> list[str]:
        """What the agents have written down, of the lines that begin with `prefix`."""
        file = self.system.folder / self.key
        lines = file.read_text().splitlines() if file.is_file() else []
        return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]

    def has_written(self, line: str, times: int = 1) -> None:
        eventually(lambda: self.ledger().count(line) >= times, self.describe)

    def open(self, gate: str) -> None:
        self.system.write(f"{self.key}.{gate}", "")
