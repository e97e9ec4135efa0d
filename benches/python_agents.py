"""Muster's agents in Python, as a user would write them. The argument names the one to serve."""

import sys
from dataclasses import dataclass

import muster


@dataclass
class Parcel:
    text: str


@muster.agent
def pass_def(task: muster.Task[Parcel]) -> Parcel:
    return task.input


@muster.agent
async def pass_async(task: muster.AsyncTask[Parcel]) -> Parcel:
    return task.input


@muster.agent
async def three_calls(task: muster.AsyncTask[Parcel]) -> Parcel:
    parcel = task.input
    for step in ("a", "b", "c"):
        parcel = await task.call(step, "pass-async", parcel, of=Parcel)
    return parcel


if __name__ == "__main__":
    {"pass-def": pass_def, "pass-async": pass_async, "three-calls": three_calls}[sys.argv[1]].serve()
