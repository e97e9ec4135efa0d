"""The project of `muster init --template support` under `muster dev` and uvicorn."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from system import System, await_url

ROOT = Path(__file__).parents[2]


@dataclass
class Desk(System):
    chat_url: str = ""

    def refunds(self) -> str:
        return subprocess.check_output([sys.executable, "shop.py"], cwd=self.folder, text=True).strip()


@contextmanager
def running(desk: Desk, log: Path, *command: str, pass_fds: tuple[int, ...] = ()) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=desk.folder, env=desk.env, stdout=output, stderr=output, pass_fds=pass_fds
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text(errors="replace")[-5000:])


@contextmanager
def support_desk(folder: Path, env_file: str) -> Iterator[Desk]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NATS_URL", "MUSTER_", "OTEL_"))}
    desk = Desk(folder, env | {"PYTHONPATH": str(ROOT / "sdk/python")})
    desk.muster("init", "--template", "support")
    (folder / ".env").write_text(env_file)
    with ExitStack() as stack:
        log = folder / "dev.log"
        dev = stack.enter_context(running(desk, log, os.environ["MUSTER"], "dev", "--listen", "127.0.0.1:0"))
        desk.url = desk.env["MUSTER_URL"] = await_url(dev, log)
        # Connections wait on this socket until uvicorn has started.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            desk.chat_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(listener.fileno()), "--no-access-log"]
            stack.enter_context(running(desk, folder / "app.log", *command, pass_fds=(listener.fileno(),)))
        yield desk
