"""`breakpoint()` in a worker, with `muster dev --debug` on a real terminal and without it."""

import os
import pty
import re
import select
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from system import System, eventually

MANIFEST = """name = "debug"
limits = { lease = "2s", heartbeat = "250ms", dead_after = "2s" }
agents.py = { worker = ["python3", "agent.py"], timeout = "1s", replicas = 2 }
agents.slow.exec = ["sh", "-c", "sleep 5; echo 1"]
agents.noisy.worker = ["python3", "noisy.py"]
"""
AGENT = """import muster

@muster.agent
KIND handle(task):
    total = task.input + 1
    breakpoint()
    total *= 2
    return [total, task.attempt]

handle.serve()
"""
NOISY = "import muster\nmuster.agent(lambda task: print('some noise')).serve()"
# Makes standard input the controlling terminal of a new session, so that Ctrl-C is a signal.
ON_TERMINAL = """import fcntl, os, sys, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.argv[1], sys.argv[1:])
"""


class Terminal(System):
    """A project whose `muster dev --debug py` runs on a pseudo-terminal."""

    def start_dev(self) -> None:
        self.screen, self.seen = "", 0
        self.master, slave = pty.openpty()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        dev = [str(self.program), "dev", "--listen", self.address, "--debug", "py"]
        self.processes["dev"] = subprocess.Popen(
            [sys.executable, "-c", ON_TERMINAL, *dev],
            cwd=self.folder,
            env=self.env | {"NO_COLOR": "1"},
            stdin=slave,
            stdout=slave,
            stderr=slave,
        )
        self.slave = slave
        eventually(self.is_serving, self.log)

    def log(self) -> str:
        while select.select([self.master], [], [], 0)[0]:
            self.screen += os.read(self.master, 65536).decode(errors="replace")
        return self.screen

    def expect(self, pattern: str) -> re.Match[str]:
        """Waits for output after the last that was expected."""
        found = eventually(lambda: re.compile(pattern, re.DOTALL).search(self.log(), self.seen), self.log)
        self.seen = found.end()
        return found

    def type(self, keys: str) -> None:
        os.write(self.master, keys.encode())


@pytest.fixture(params=["def", "async def"])
def terminal(tmp_path: Path, request: pytest.FixtureRequest) -> Iterator[Terminal]:
    terminal = Terminal(tmp_path)
    terminal.processes = {}
    terminal.write("muster.toml", MANIFEST)
    terminal.write("agent.py", AGENT.replace("KIND", request.param))
    terminal.write("noisy.py", NOISY)
    yield terminal
    terminal.close()
    if hasattr(terminal, "master"):
        os.close(terminal.master)
        os.close(terminal.slave)


STOP = r"agent\.py\(\d+\)handle\(\).*?\(Pdb\) "


def test_a_person_may_sit_at_the_prompt_and_step_and_quit(terminal: Terminal) -> None:
    terminal.start_dev()
    run = terminal.submit("py", 20)
    terminal.expect(STOP)
    # This outlasts the timeout and the lease together, after which the leader would give up on the attempt.
    terminal.submit("noisy", 0).output()
    terminal.submit("slow", 0).output()
    terminal.type("p total, '\\x1b]0;é'\n")
    terminal.expect(r"\(21, '\\x1b]0;é'\)")
    assert "some noise" not in terminal.log()
    terminal.type("!total = 50\nc\n")
    assert run.output() == [100, 1]
    terminal.expect("some noise")

    for keys in ["q\n", "\x04"]:
        run = terminal.submit("py", 1)
        terminal.expect(STOP)
        terminal.type(keys)
        assert "ended in the debugger" in run.ends("failed")["errors"][0]["message"]

    # Two tasks stop at once. A step beyond the end of a handler continues, and does not lead into the SDK.
    runs = [terminal.submit("py", 1), terminal.submit("py", 2)]
    terminal.type("n\n" * 10)
    assert [run.output() for run in runs] == [[4, 1], [6, 1]]
    assert terminal.log().count("-> return [total") >= 2
    assert "_handler.py" not in terminal.log() and "StopIteration" not in terminal.log()


def test_ctrl_c_and_an_edit_at_the_prompt_keep_the_task(terminal: Terminal) -> None:
    terminal.start_dev()
    run = terminal.submit("py", 1)
    terminal.expect(STOP)
    terminal.write("agent.py", (terminal.folder / "agent.py").read_text().replace("*= 2", "*= 10"))
    terminal.expect("restarting py.*?" + STOP)
    terminal.type("\x03")
    dev = terminal.processes["dev"]
    eventually(lambda: terminal.log() and dev.poll() is not None, terminal.log)
    assert dev.returncode == 0

    terminal.write("muster.toml", MANIFEST.replace('"1s"', '"1m"'))
    assert re.search(r"\[\s*20,\s*1\s*\]", terminal.muster("runs", "watch", run.id))


def test_without_the_flag_a_breakpoint_is_skipped_and_says_how_to_use_it(terminal: Terminal) -> None:
    terminal.write("muster.toml", MANIFEST.replace('"1s"', '"1m"'))
    said = terminal.muster("run", "py", "--input", "1")
    assert "agent.py:6 is skipped" in said and "muster dev --debug" in said
    assert re.search(r"\[\s*4,\s*1\s*\]", said)


def test_the_flag_needs_a_worker_and_a_terminal(tmp_path: Path) -> None:
    system = System(tmp_path)
    system.write("muster.toml", MANIFEST)
    for agent, error in [("pyy", "`py`"), ("slow", "another kind"), ("py", "needs a terminal")]:
        assert error in system.muster("dev", "--debug", agent, codes=(2,))
