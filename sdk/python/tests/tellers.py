"""The agent for the tests of the client. Its input names a case, and its output is the text that a watcher must have.

A case writes the file `KEY.NAME` to say where it is, and waits for a file to go on.
"""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import muster

Task = muster.AsyncTask[dict[str, Any]]
# Offsets count code points, and a careless reader of lines would split at some of these.
ODD = ["é", "🙂", "e\u0301", "語", "\n", "\r\n", "\u2028", "\x85", "\n\ndata: x\n\n", '"', " "]
CASES: dict[str, Callable[[Task], Awaitable[Any]]] = {}


def case(function: Callable[[Task], Awaitable[Any]]) -> Callable[[Task], Awaitable[Any]]:
    CASES[function.__name__] = function
    return function


def say(task: Task, text: str) -> str:
    task.emit(text)
    return text


def word() -> str:
    """No two starts of a handler say the same, so a watcher that misses a reset ends with the wrong text."""
    return f"{random.getrandbits(24):x}{random.choice(ODD)}"


async def words(task: Task, count: int) -> str:
    text = ""
    for _ in range(count):
        text += say(task, word())
        await asyncio.sleep(0.02)
    return text


async def talk_on(task: Task) -> str:
    """Goes on until the test says that it is enough."""
    text = await words(task, 5)
    with Path(f"{task.input['key']}.talking").open("a") as starts:
        starts.write("x")
    while not Path("enough").exists():
        text += say(task, word())
        await asyncio.sleep(random.uniform(0.5, 1.5))
    return text + await words(task, 5)


async def once(task: Task, name: str, work: Callable[[], Awaitable[str]]) -> str:
    return await task.once(name, work, of=str)


@case
async def plain(task: Task) -> str:
    return await talk_on(task)


@case
async def checkpointed(task: Task) -> str:
    text = await once(task, "first", lambda: words(task, 10)) + say(task, word())
    return text + await once(task, "second", lambda: talk_on(task))


@case
async def sleeping(task: Task) -> str:
    text = say(task, "Let me think. ") + await once(task, "before", lambda: words(task, 10))
    await task.sleep("pause", "300ms")
    return text + await talk_on(task)


@case
async def asking(task: Task) -> str:
    text = await once(task, "before", lambda: words(task, 10))
    text += say(task, await task.ask("name", "Who is it?", of=str))
    text += await once(task, "after", lambda: talk_on(task))
    await task.sleep("pause", "300ms")
    return text + await words(task, 3)


@case
async def failing_once(task: Task) -> str:
    """Its second attempt says only the start of what its first has said."""
    text = say(task, "So far, so good. ")
    if task.attempt == 1:
        await talk_on(task)
        raise muster.Retryable("not this time")
    return text


@case
async def fast(task: Task) -> dict[str, Any]:
    """Emits 500 tokens a second for three seconds, and catches up if it is held back."""
    began, text = time.monotonic(), ""
    for count in itertools.count(1):
        text += say(task, word())
        elapsed = time.monotonic() - began
        if count / 500 > elapsed > 3:
            break
        await asyncio.sleep(max(count / 500 - elapsed, 0))
    return {"text": text, "tokens_a_second": count / elapsed}


@case
async def script(task: Task) -> Any:
    """Does the `steps` of its input, and returns the answers and signals that it got."""
    got = []
    for number, (verb, argument) in enumerate(task.input["steps"]):
        if verb == "say":
            task.emit(argument)
        elif verb == "ask":
            got.append(await task.ask(f"ask-{number}", argument, of=int))
        elif verb == "ask_all":
            got += await task.all(*(task.later.ask(each, each, of=int) for each in argument))
        elif verb == "wait_for":
            got.append(await task.wait_for(argument))
        elif verb == "sleep":
            await task.sleep(f"sleep-{number}", argument)
        elif verb == "need" and not Path(argument).exists():
            raise muster.Permanent("the file is missing", code="no_file")
    return got


@muster.agent
async def teller(task: Task) -> Any:
    return await CASES[task.input["case"]](task)


if __name__ == "__main__":
    teller.serve()
