"""The garden of world.txt. A place is (column, row), from (0, 0) at the top left."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

Place = tuple[int, int]
THINGS = {"~": "water", "*": "fruit", "#": "rock", "A": "adam", "E": "eve"}


def load() -> dict[Place, str]:
    rows = Path(__file__).with_name("world.txt").read_text().splitlines()
    return {(x, y): THINGS.get(sign, "grass") for y, row in enumerate(rows) for x, sign in enumerate(row)}


def explore(who: str) -> Iterator[tuple[Place, str, int]]:
    """Each place that somebody can get to, nearest first, with what is there and how many steps away it is."""
    garden = load()
    steps = {place: 0 for place, thing in garden.items() if thing == who}
    ahead = deque(steps)
    while ahead:
        x, y = here = ahead.popleft()
        yield here, garden[here], steps[here]
        if garden[here] == "rock":
            continue
        for near in ((x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)):
            if near in garden and near not in steps:
                steps[near] = steps[here] + 1
                ahead.append(near)
