"""`arbitrary_agent.py SEED FAMILY WAY` is the agent that takes a seed's values one way."""

import dataclasses
import sys
from typing import Any

from arbitrary import CHECKPOINT, INPUT, OUTPUT, cases, fingerprint

import muster

seed, family, way = sys.argv[1:4]
box, types, samples = cases(seed, family)


def give(task: muster.Task[int]) -> box:  # type: ignore[valid-type]
    name, sample = samples[task.input]
    return box(**{name: [sample.value]})  # type: ignore[no-any-return]


def take(task: muster.Task[box]) -> Any:  # type: ignore[valid-type]
    (value,) = (value for field in dataclasses.fields(task.input) for value in getattr(task.input, field.name))
    return fingerprint(value)


def keep(task: muster.Task[int]) -> Any:
    name, sample = samples[task.input]
    value = task.once("value", lambda: sample.value if task.attempt == 1 else sys.exit("not replayed"), of=types[name])
    first = task.once("first", lambda: fingerprint(value))
    if task.attempt == 1:
        raise muster.Retryable("once more")
    return [first, fingerprint(value)]


handlers: dict[str, Any] = {OUTPUT: give, INPUT: take, CHECKPOINT: keep}
muster.agent(handlers[way]).serve()
