"""Whatever a handler raises or forks, the run gets one answer at once, and it names the cause."""

import json
import sys
from datetime import datetime

import pytest
from conftest import Project

from muster._shapes import Shape

AGENT = """
import asyncio, multiprocessing, os, sys
import muster

class Odd(BaseException): ...

class Broken(Exception):
    def __str__(self):
        raise SystemExit

class Unmade(muster.Permanent):
    def __init__(self): ...

class Unwritable:
    def model_dump(self, **_):
        raise Odd("in the dump")

def throw(error, cause=None):
    raise error from cause

def recurse():
    recurse()

def handling():
    try:
        {}["first"]
    except KeyError:
        raise ValueError("second")

def group(*errors):
    return ExceptionGroup("several", errors)

def fork(task, child):
    if (pid := os.fork()) == 0:
        return child()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def process(task):
    child = multiprocessing.get_context("fork").Process(target=lambda: (task.progress(1), sys.exit(4)))
    child.start()
    child.join()
    return child.exitcode > 0

async def within(code, task):
    return eval(code)

async def in_group(code, task):
    async with asyncio.TaskGroup() as tasks:
        made = tasks.create_task(within(code, task))
    return made.result()

def plain(task):
    return eval(task.input)

async def direct(task):
    return eval(task.input)

async def gathered(task):
    return (await asyncio.gather(within(task.input, task)))[0]

async def grouped(task):
    return await in_group(task.input, task)

async def threaded(task):
    return await asyncio.to_thread(plain, task)

async def leaving(task):
    if task.input == "exit":
        while not os.path.exists("started"):
            await asyncio.sleep(0.01)
        asyncio.get_running_loop().call_soon(sys.exit, 4)
    elif os.path.exists("started"):
        return "stayed"
    open("started", "w").close()
    await asyncio.Event().wait()

muster.agent(globals()[sys.argv[1]]).serve()
"""
HAS_GROUPS = sys.version_info >= (3, 11)
HANDLERS = ["plain", "direct", "gathered", "threaded", *["grouped"] * HAS_GROUPS]
RAISED = {
    "throw(Odd('odd'))": "Odd: odd",
    "sys.exit(3)": "SystemExit: 3",
    "throw(KeyboardInterrupt())": "KeyboardInterrupt (",
    "throw(asyncio.CancelledError())": "CancelledError",
    "throw(GeneratorExit())": "GeneratorExit",
    "next(iter([]))": "StopIteration",
    "recurse()": "RecursionError",
    "bytes(2**62)": "MemoryError",
    "throw(ValueError())": "ValueError (",
    "throw(ValueError('x' * 10**7 + 'the point'))": "the point",
    "throw(Broken('its argument'))": "Broken: its argument",
    "throw(OSError('cut \\ud83d'))": "OSError: cut \\ud83d",
    "throw(ValueError('outer'), KeyError('inner'))": "caused by KeyError: 'inner'",
    "handling()": "while handling KeyError: 'first'",
    "Unwritable()": "Odd: in the dump",
    "throw(muster.Permanent(''))": "Permanent (",
    "throw(Unmade())": "Unmade",
    "throw(muster.Permanent('no', code='\\ud83d'), OSError('disk'))": "no; caused by OSError: disk",
}
if HAS_GROUPS:
    RAISED["throw(group(KeyError('a'), group(OSError('b'))))"] = "also OSError: b"
    RAISED["throw(group(*map(OSError, range(1000))))"] = "OSError: 7; and 992 more"


def declare(project: Project, handler: str, attempts: int) -> None:
    project.write("agent.py", AGENT)
    command = json.dumps([sys.executable, "agent.py", handler])
    table = f'worker = {command}\nmax_attempts = {attempts}\ntimeout = "30s"\n'
    project.write("muster.toml", f'name = "test"\n[agents.py]\n{table}')


@pytest.mark.parametrize("handler", HANDLERS)
def test_the_error_names_whatever_was_raised(project: Project, handler: str) -> None:
    declare(project, handler, attempts=1)
    before, *results, after = project.batch("py", ["os.getpid()", *RAISED, "os.getpid()"])
    errors = {code: result["error"] for code, result in zip(RAISED, results, strict=True)}
    assert {code: error for code, error in errors.items() if RAISED[code] not in error or len(error) > 5000} == {}
    assert before["output"] == after["output"]
    assert (project.folder / ".muster/local.log").stat().st_size < 10**6


def test_an_exit_outside_any_task_is_named_and_fails_no_neighbour(project: Project) -> None:
    declare(project, "leaving", attempts=1)
    project.write("muster.toml", (project.folder / "muster.toml").read_text() + "concurrency = 2\n")
    neighbour, culprit = project.batch("py", ["stay", "exit"])
    assert "exited with 4" in culprit["error"]
    assert neighbour["output"] == "stayed"


@pytest.mark.parametrize("handler", HANDLERS)
def test_only_the_parent_of_a_fork_answers(project: Project, handler: str) -> None:
    declare(project, handler, attempts=1)
    statuses = {"sys.exit(0)": 0, "sys.exit(5)": 5, "1 / 0": 1, "task.once('n', int).send(None)": 1}
    codes = [f"fork(task, lambda task=task: {code})" for code in statuses]
    results = project.batch("py", [*codes, "process(task)", "fork(task, lambda: 'from the child')"])
    assert [result["output"] for result in results] == [*statuses.values(), True, 0]


def test_a_permanent_failure_in_a_group_is_one_attempt_with_its_words_and_code(project: Project) -> None:
    declare(project, HANDLERS[-1], attempts=3)
    error = "muster.Permanent(f'no such order on attempt {task.attempt}', code='no_order')"
    code = f"throw(group(group({error})))" if HAS_GROUPS else f"throw({error})"
    done = project.run(project.program, "run", "py", code, "--json")
    (fault,) = json.loads(done.stdout)["errors"]
    assert (fault["code"], fault["message"]) == ("no_order", "no such order on attempt 1")


def test_a_reused_checkpoint_is_in_the_agents_log(project: Project) -> None:
    declare(project, "plain", attempts=1)
    results = project.batch("py", ["[task.once('page', lambda: 1), task.once('page', lambda: 2)]"])
    assert results[0]["output"] == [1, 1]
    assert "the checkpoint 'page' is used again" in (project.folder / ".muster/local.log").read_text()


def test_a_naive_datetime_is_told_that_it_lacks_a_zone(project: Project) -> None:
    declare(project, "plain", attempts=1)
    project.write("contracts/moment/1.0.0.json", json.dumps(Shape(datetime).schema("serialization")))
    project.write("muster.toml", (project.folder / "muster.toml").read_text() + 'produces = "moment@1"\n')
    (result,) = project.batch("py", ["'2030-01-02T03:04:05'"])
    assert "lacks a time zone" in result["error"]
