"""Stores a tool's output, which may be any object. The model reads its `str`, so a replay keeps at least that."""

import contextlib
import dataclasses
import functools
import json
import sys
from typing import Any

from pydantic import BaseModel, TypeAdapter

from ..._values import Json


def freeze(output: object) -> Json:
    text = str(output)
    with contextlib.suppress(Exception):
        frozen = json.loads(json.dumps(take_apart(output)))
        if str(rebuild(frozen)) == text:
            return {"value": frozen} if is_json(output) else {"value": frozen, "text": text}
    return {"text": text}


def thaw(stored: Json) -> Any:
    if "value" in stored:
        # A deploy may have changed or removed a class.
        with contextlib.suppress(Exception):
            return rebuild(stored["value"])
    return stored["text"]


def is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(is_json, value))
    return value is None or type(value) in (str, int, float, bool)


def take_apart(value: Any) -> Json:
    if is_json(value):
        return {"json": value}
    if type(value) in (list, tuple):
        return {type(value).__name__: [take_apart(item) for item in value]}
    if type(value) is dict:
        return {"dict": [[take_apart(key), take_apart(item)] for key, item in value.items()]}
    kind: Any = type(value)
    data = adapter(kind).dump_python(value, mode="json", by_alias=True, round_trip=True)
    return {"class": [kind.__module__, kind.__qualname__], "data": data}


def rebuild(frozen: Json) -> Any:
    if "json" in frozen:
        return frozen["json"]
    if "list" in frozen:
        return [rebuild(item) for item in frozen["list"]]
    if "tuple" in frozen:
        return tuple(rebuild(item) for item in frozen["tuple"])
    if "dict" in frozen:
        return {rebuild(key): rebuild(item) for key, item in frozen["dict"]}
    # Nothing is imported for a stored name.
    module, name = frozen["class"]
    return adapter(functools.reduce(getattr, name.split("."), sys.modules[module])).validate_json(
        json.dumps(frozen["data"])
    )


@functools.lru_cache(maxsize=256)
def adapter(kind: Any) -> TypeAdapter[Any]:
    if not (isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))):
        raise TypeError(f"{kind!r} is neither a Pydantic model nor a dataclass")
    return TypeAdapter(kind)
