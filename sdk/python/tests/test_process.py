"""An agent as a real process, with the test as its host."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import pytest
from conftest import Project

AGENT = """
import asyncio, ctypes, signal, sys
# A test that a shell has put in the background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
print("early", end="", flush="--contract" not in str(sys.argv))
import muster
print("loading")
assert sys.stdin.read() == ""

def plain(task: muster.Task[int]) -> list[int]:
    if task.input == 2:
        return [task.tick(), *task.request]
    ctypes.CDLL(None).write(1, b"from C", 6)
    return [task.tick()]

async def awaiting(task: muster.AsyncTask[int]) -> list[int]:
    return [await task.tick(), *(task.request if task.input == 2 else [])]

(muster.agent(version="3")(awaiting) if "async" in sys.argv else muster.agent(plain)).serve()
"""
UNUSED = "task_id attempt run_id session_id traceparent config request steps revision team"
START: dict[str, Any] = dict.fromkeys(UNUSED.split())
START |= {"session_state": {}, "team_session_state": {}, "workflow_session_state": {}}


class Host:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.process, self.stdin, self.stdout = process, process.stdin, process.stdout

    def send(self, **line: Any) -> None:
        print(json.dumps(line), file=self.stdin, flush=True)

    def read(self) -> Any:
        return json.loads(self.stdout.readline())

    def begin(self, id: int) -> int:
        """Returns the number of the call that the task waits on."""
        self.send(type="task", id=id, input=1, **START)
        call = self.read()
        assert (call["id"], call["method"]) == (id, "tick")
        return int(call["call"])


@pytest.fixture
def command(tmp_path: Path) -> list[str]:
    (tmp_path / "agent.py").write_text(AGENT)
    return [sys.executable, str(tmp_path / "agent.py")]


@pytest.fixture(params=["sync", "async"])
def host(request: pytest.FixtureRequest, command: list[str]) -> Iterator[Host]:
    env, pipe = os.environ | {"MUSTER_WORKER": "1"}, subprocess.PIPE
    with subprocess.Popen([*command, request.param], env=env, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            host = Host(process)
            assert host.stdout.readline() == "early\n"
            ready = host.read()
            assert ready["accepts"] == {"type": "integer"}
            assert ready.get("version", "none") == {"async": "3", "sync": "none"}[request.param]
            yield host
        finally:
            process.kill()


def test_tasks_overlap_and_end_in_any_order(host: Host) -> None:
    first, second = host.begin(1), host.begin(2)
    host.send(type="from_a_later_version", id=2)
    host.send(type="answer", id=2, call=second, value=20)
    assert host.read()["output"] == [20]
    host.send(type="answer", id=1, call=first, error={"class": "permanent", "code": "limit", "message": "no"})
    assert host.read() == {"type": "failure", "id": 1, "class": "permanent", "code": "limit", "message": "no"}


def test_a_cancel_wakes_a_handler_that_waits_for_an_answer(host: Host) -> None:
    call = host.begin(1)
    host.send(type="cancel", id=1)
    assert host.read()["code"] == "cancelled"
    host.send(type="answer", id=1, call=call, value=0)
    host.begin(2)


def test_a_task_keeps_a_cached_request_that_is_evicted_under_it(host: Host) -> None:
    host.send(type="cache", digest="d", value=[7, 8])
    start = {key: value for key, value in START.items() if key != "request"}
    host.send(type="task", id=1, input=2, cached={"request": "d"}, **start)
    host.send(type="evict", digest="d")
    host.send(type="answer", id=1, call=host.read()["call"], value=0)
    assert host.read()["output"] == [0, 7, 8]


def test_the_end_of_the_input_ends_a_busy_worker(host: Host) -> None:
    host.begin(1)
    host.stdin.close()
    assert host.process.wait(60) == 0


def test_an_interrupt_ends_the_worker(host: Host) -> None:
    host.begin(1)
    host.process.send_signal(signal.SIGINT)
    assert host.process.wait(60) == -signal.SIGINT


@pytest.mark.parametrize("words", ["--contract produces", "pay --contract produces", "--contract=produces pay"])
def test_a_contract_is_printed_without_the_noise(command: list[str], words: str) -> None:
    env = os.environ | {"PYTHONUNBUFFERED": ""}
    printed = subprocess.run([*command, *words.split()], env=env, capture_output=True, check=True).stdout
    assert json.loads(printed) == {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize(("words", "advice"), [("", "muster.toml"), ("pay --contract", "`accepts` or `produces`")])
def test_started_by_hand_it_says_what_it_is(command: list[str], words: str, advice: str) -> None:
    ended = subprocess.run([*command, *words.split()], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (ended.returncode, advice in ended.stderr) == (1, True)


def test_the_package_is_marked_as_typed() -> None:
    assert resources.files("muster").joinpath("py.typed").is_file()


def test_the_copy_that_init_makes_is_the_whole_package(project: Project) -> None:
    """It hides an installed one, so whatever it lacked could not be imported in the project."""
    assert project.run(project.program, "init", "--template", "python").returncode == 0

    def names(folder: Path) -> set[Path]:
        return {file.relative_to(folder) for file in folder.rglob("*.py")}

    assert names(project.folder / "muster") == names(Path(str(resources.files("muster"))))
