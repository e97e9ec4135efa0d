"""What tools change in the task's states and in the framework's deps or context, for a replay that skips them."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any, get_type_hints

from .._shapes import Shape
from .._task import AsyncTask
from .._values import STATES, Json

Place = tuple[str, str]
"""The label of an object, and one of its keys or attributes."""


class Changes:
    """Compares the watched objects, field by field, with what the checkpoints so far have of them."""

    def __init__(self, task: AsyncTask[Any]) -> None:
        self.objects: dict[str, object] = {}
        self.known: dict[Place, str] = {}
        self.clock = 0
        self.changed_at: dict[Place, int] = {}
        """Parallel tools may be replayed in any order, so the later change of a field must win."""
        for state in STATES:
            self.watch(state, getattr(task, state))

    def watch(self, label: str, watched: object) -> None:
        self.objects[label] = watched
        self.known |= snapshot(label, watched)

    def take(self) -> Json | None:
        """The changes since the last call, if any."""
        now: dict[Place, str] = {}
        for label, watched in self.objects.items():
            now |= snapshot(label, watched)
        fields: list[list[str | None]] = [
            [*place, text] for place, text in now.items() if self.known.get(place) != text
        ]
        fields += [[*place, None] for place in self.known if place[1] not in fields_of(self.objects[place[0]])]
        self.known = now
        if not fields:
            return None
        self.clock += 1
        self.changed_at |= {(str(label), str(name)): self.clock for label, name, _ in fields}
        return {"clock": self.clock, "fields": fields}

    def apply(self, changes: Json) -> None:
        self.clock = max(self.clock, changes["clock"])
        for label, name, text in changes["fields"]:
            place, watched = (label, name), self.objects.get(label)
            if watched is None or self.changed_at.get(place, 0) > changes["clock"]:
                continue
            self.changed_at[place] = changes["clock"]
            if text is None:
                self.known.pop(place, None)
                remove(watched, name)
            elif shape := shape_of(watched, name):
                self.known[place] = text
                put(watched, name, shape.restore(json.loads(text)))


def fields_of(watched: Any) -> Json:
    if isinstance(watched, dict):
        return {key: value for key, value in watched.items() if isinstance(key, str)}
    if dataclasses.is_dataclass(watched):
        names = [field.name for field in dataclasses.fields(watched) if hasattr(watched, field.name)]
    else:
        names = list(getattr(watched, "__dict__", ()))
    return {name: getattr(watched, name) for name in names if not name.startswith("_")}


def snapshot(label: str, watched: object) -> dict[Place, str]:
    """The fields that would come back from JSON as they are. That leaves out connections and secrets."""
    texts = {}
    for name, value in fields_of(watched).items():
        if not isinstance(value, Iterator) and (shape := shape_of(watched, name)):
            with contextlib.suppress(Exception):
                text = json.dumps(shape.store(value))
                if shape.restore(json.loads(text)) == value:
                    texts[label, name] = text
    return texts


def shape_of(watched: object, name: str) -> Shape | None:
    kind: Any = type(watched)
    return declared_shape(kind, name)


@functools.lru_cache(maxsize=1024)
def declared_shape(kind: Any, name: str) -> Shape | None:
    try:
        annotation = get_type_hints(kind, include_extras=True).get(name, Any)
    except (NameError, TypeError):
        annotation = Any
    try:
        return Shape(annotation)
    except Exception:
        return None


def put(watched: object, name: str, value: object) -> None:
    # A list or a dict is changed in place, since something else may refer to it.
    old = fields_of(watched).get(name)
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, dict) and isinstance(value, dict):
        old.clear()
        old.update(value)
    elif isinstance(watched, dict):
        watched[name] = value
    else:
        object.__setattr__(watched, name, value)


def remove(watched: object, name: str) -> None:
    if isinstance(watched, dict):
        watched.pop(name, None)
    elif name in fields_of(watched):
        object.__delattr__(watched, name)
