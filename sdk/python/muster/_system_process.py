"""Finds the `muster` program, and runs `muster serve` on a test's copy of a project."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Collection
from pathlib import Path

# The shell stops the server and removes the folder when its input has a line, or ends because the test was killed.
GUARD = """
folder=$1; shift
"$@" </dev/null &
exec >/dev/null 2>&1
read -r line
kill $!; wait $!
rm -rf -- "$folder"
"""
STOP_SECONDS = 30
FOREIGN_VARIABLE = re.compile(r"(MUSTER_|NATS_(?!SERVER_BIN$)|OTEL_).*|.*_API_KEY|ANTHROPIC_AUTH_TOKEN|TRACEPARENT")


def find_program() -> Path:
    if named := os.environ.get("MUSTER_BIN"):
        path = Path(named, "muster") if Path(named).is_dir() else Path(named)
        if not shutil.which(path.absolute()):
            raise FileNotFoundError(f"MUSTER_BIN is {named}, but there is no program {path}; correct it, or unset it")
        return path.absolute()
    user_scripts = sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), *os.get_exec_path(), user_scripts]
    if found := shutil.which("muster", path=os.pathsep.join(folders)):
        return Path(found).absolute()
    raise FileNotFoundError(
        f"there is no program `muster` beside {sys.executable} or in PATH; install the wheel of `muster-agents`, which "
        "has the programs, or set MUSTER_BIN to the folder that holds them"
    )


def environment(*, hidden: Collection[str] = (), kept: Collection[str] = ()) -> dict[str, str]:
    """The test's own variables, without those that would connect the system to another, or to a paid service."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in (*kept, "PATH", "HOME") or not (name in hidden or FOREIGN_VARIABLE.fullmatch(name))
    }
    if sys.prefix != sys.base_prefix:
        # The manifest's `python3` is then the test's own, whether or not its virtualenv is activated.
        variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return variables


class Server:
    """`muster serve`, which has a supervisor start a broker and the project's programs, but no schedules.

    The supervisor stops when the server does, however that ends. `stop` also removes the folder `temporary`.
    """

    def __init__(self, program: Path, manifest: Path, variables: dict[str, str], temporary: Path) -> None:
        self.logs = [manifest.parent / ".muster" / name for name in ("local.log.1", "local.log")]
        self.printed: list[str] = []
        self.url: str | None = None
        command = [str(program), "--manifest", str(manifest), "serve", "--listen", "127.0.0.1:0"]
        # In a session of its own, the shell outlives a signal to the test's process group.
        self.guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD, "muster-test", str(temporary), *command],
            cwd=manifest.parent,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.reader = threading.Thread(target=self.read_output, name="muster-server", daemon=True)
        self.reader.start()

    def read_output(self) -> None:
        assert self.guard.stdout is not None
        with self.guard.stdout as output:
            for data in output:
                line = data.decode(errors="replace")
                if self.url is None and (found := re.search(r"http://127\.0\.0\.1:\d+", line)):
                    self.url = found[0]
                else:
                    self.printed.append(line)

    def has_exited(self) -> bool:
        return not self.reader.is_alive()

    def log(self) -> str:
        parts = []
        for file in self.logs:
            with contextlib.suppress(FileNotFoundError):
                parts.append(file.read_text(encoding="utf-8", errors="replace").rstrip("\n") + "\n")
        return "".join(parts + self.printed)

    def exits(self) -> list[str]:
        """The name of each program that has exited unasked, as often as it has."""
        return re.findall(
            r"^muster +\| ([\w-]+)(?:\.\d+)? (?:exited|was ended|d(?:id|oes) not start)", self.log(), re.M
        )

    def stop(self) -> None:
        assert self.guard.stdin is not None
        # Closing the pipe would not be enough, since a process that the test has forked holds it too.
        with contextlib.suppress(BrokenPipeError), self.guard.stdin as pipe:
            pipe.write(b"\n")
        try:
            self.guard.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.guard.pid, 9)
            self.guard.wait()
        self.reader.join(STOP_SECONDS)
