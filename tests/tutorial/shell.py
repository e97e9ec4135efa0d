"""One bash for the whole tutorial, so that its folder, variables and jobs last from one command to the next."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

# It ends a hung test, and measures nothing.
DEADLINE = 300


class Mismatch(Exception):
    """The page says something that is not so."""


def wait_for(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE
    while not holds():
        if time.monotonic() > deadline:
            raise Mismatch(f"waited for {DEADLINE} s for {what}")
        time.sleep(0.05)


class Shell:
    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self.outputs = folder / "outputs"
        self.outputs.mkdir()
        self.folder = folder
        self.count = 0
        self.bash = subprocess.Popen(["bash"], cwd=folder, env=env, stdin=subprocess.PIPE, start_new_session=True)

    def run(self, command: str) -> tuple[int, str]:
        """Returns the command's status, and what it wrote to both of its outputs."""
        self.count += 1
        output, end = self.outputs / f"{self.count}.out", self.outputs / f"{self.count}.end"
        end.touch()
        script = f"{{ {command}\n}} </dev/null >{shlex.quote(str(output))} 2>&1\n"
        script += f'echo "$? $PWD" >{shlex.quote(str(end))}\n'
        assert self.bash.stdin is not None
        self.bash.stdin.write(script.encode())
        self.bash.stdin.flush()
        wait_for(f"`{command}` to end", lambda: end.read_bytes().endswith(b"\n") or self.bash.poll() is not None)
        if self.bash.returncode is not None:
            raise Mismatch(f"bash has exited at `{command}`")
        status, _, folder = end.read_text().removesuffix("\n").partition(" ")
        self.folder = Path(folder)
        return int(status), output.read_text(encoding="utf-8", errors="replace")

    def close(self) -> None:
        """Kills bash and its jobs. The programs of `muster dev` never outlive it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.bash.pid, signal.SIGKILL)
        self.bash.communicate()
