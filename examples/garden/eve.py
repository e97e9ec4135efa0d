"""Eve keeps what she is told about places, and believes it once she has seen it."""

import re
from dataclasses import dataclass

import world

import muster

CLAIM = re.compile(r"(water|fruit|rock) (?:is )?at \((\d+), *(\d+)\)", re.IGNORECASE)


@dataclass
class Claim:
    message_id: str
    thing: str
    x: int
    y: int


@muster.agent
def look(task: muster.Task[Claim]) -> str:
    claim = task.input
    there = (claim.x, claim.y)
    seen = next((thing for place, thing, _ in world.explore("eve") if place == there), None)
    if seen is None and there in world.load():
        return f"There is no way to {there}, so the claim stays unverified."
    memory = task.mark(claim.message_id, "verified" if seen == claim.thing else "refuted")
    return f"There is {seen or 'no garden'} at {there}, so {memory.sender}'s claim is {memory.status}."


@look.on_message
def hear(task: muster.Task[muster.Message]) -> None:
    if found := CLAIM.search(task.input.content):
        memory = task.remember()
        task.start("eve", Claim(memory.message_id, found[1].lower(), int(found[2]), int(found[3])))


if __name__ == "__main__":
    look.serve()
