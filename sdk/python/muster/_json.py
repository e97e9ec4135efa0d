"""Converts a Python value to JSON, or says which part of it JSON would change. The limits are those of the host."""

import dataclasses
import enum
import json
import math
import re
from collections.abc import Callable
from typing import Any

from ._file import File, outlined

Path = tuple[Any, ...]
"""`()` for the whole value, else the path of the parent and a key or an index. It is formatted only for an error."""
ByType = Callable[[Any, Path], Any]
"""Converts a dataclass by its annotations, or returns it as it is to have it converted by its values."""

INTEGERS = range(-(2**63), 2**64)
# This is deeper than any host accepts, and shallow enough for Python's recursion limit.
MAX_DEPTH = 200
EXCERPT_LENGTH = 90
SURROGATE = re.compile("[\ud800-\udfff]")
PLAIN_KEY = re.compile(rf"[\w$@-]{{1,{EXCERPT_LENGTH}}}")
# `json.dumps` would make one for each call.
ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


class Unkept(ValueError):
    """An outgoing value cannot be written as JSON, or would be read back as a different value."""

    def __init__(self, path: Path, cause: str, remedy: str) -> None:
        super().__init__(f"at {format_path(path)}, {cause}; {remedy}")


class Misfit(ValueError):
    """Incoming JSON does not fit its type. Each mismatch is a path, what was expected there, and what was found."""

    def __init__(self, *mismatches: tuple[str, str, str]) -> None:
        super().__init__("; ".join(f"at {path}, expected {want}, got {got}" for path, want, got in mismatches))
        self.mismatches = mismatches


def misfit(path: Path, expected: str, value: Any) -> Misfit:
    return Misfit((format_path(path), expected, as_text(outlined(value))[:200]))


def format_path(path: Path) -> str:
    """Such as `$.orders[2]["unit price"]`."""
    parts = []
    while path:
        path, key = path
        if isinstance(key, int):
            parts.append(f"[{key}]")
        elif PLAIN_KEY.fullmatch(key):
            parts.append(f".{key}")
        else:
            parts.append(f"[{json.dumps(printable(key[:EXCERPT_LENGTH]), ensure_ascii=False)}]")
    return "$" + "".join(reversed(parts))


def printable(text: str) -> str:
    """Escapes any lone surrogate, which a file name can hold. Use it only for text that people read, never for data."""
    return str.encode(text, errors="backslashreplace").decode()


def as_text(data: Any) -> str:
    """Serializes data that holds only JSON's types. For any other value, use `encode`."""
    return ENCODER.encode(data)


def encode(value: Any) -> str:
    return as_text(to_json(value))


def to_json(value: Any, path: Path = (), depth: int = 0, by_type: ByType | None = None) -> Any:
    """Returns the value as dicts, lists and scalars, or raises an `Unkept`."""
    if value is None or value is True or value is False:
        return value
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, enum.Enum):
        return to_json(value.value, path, depth)
    if isinstance(value, str):
        return valid_text(value, path)
    if isinstance(value, int):
        if not INTEGERS.start <= value < INTEGERS.stop:
            shown = f" {value}" if abs(value) < 10**EXCERPT_LENGTH else ""
            raise Unkept(path, f"the integer{shown} does not fit 64 bits", "send it as a string")
        return value
    if isinstance(value, float):
        require_finite(value, path)
        return value
    if depth >= MAX_DEPTH:
        raise too_deep(path, depth)
    if isinstance(value, File):
        return object_of(value.to_json(), path, depth, None)
    if isinstance(value, list | tuple):
        return [to_json(item, (path, index), depth + 1, by_type) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return object_of(value, path, depth, by_type)
    if not isinstance(value, type):
        if hasattr(value, "__pydantic_serializer__") and hasattr(value, "model_dump"):
            from ._pydantic_dump import dump_model

            return to_json(dump_model(value, path), path, depth)
        if hasattr(value, "model_dump"):
            return to_json(value.model_dump(mode="json", by_alias=True), path, depth + 1)
        if dataclasses.is_dataclass(value):
            if by_type is not None and (converted := by_type(value, path)) is not value:
                return converted
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return object_of(fields, path, depth, by_type)
    remedy = "convert it, or name its type in an annotation that Pydantic reads"
    raise Unkept(path, f"a value of type {type(value).__name__} is not JSON", remedy)


def object_of(value: dict[Any, Any], path: Path, depth: int, by_type: ByType | None) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for key, item in value.items():
        name = key if type(key) is str and key.isascii() else key_of(key, path)
        if name in made:
            raise repeated_key((path, name))
        made[name] = to_json(item, (path, name), depth + 1, by_type)
    return made


def key_of(key: Any, path: Path) -> str:
    if isinstance(key, enum.Enum):
        key = key.value
    if isinstance(key, str):
        return valid_text(key, (path, key))
    if isinstance(key, float):
        require_finite(key, path)
    if key is None or isinstance(key, int | float):
        return as_text(key)
    raise Unkept(path, f"a key of type {type(key).__name__} is not JSON", "make it a string")


def valid_text(text: str, path: Path) -> str:
    """Joins the two halves of a surrogate pair, and refuses a half that is alone."""
    if text.isascii() or not SURROGATE.search(text):
        return text
    joined = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    if half := SURROGATE.search(joined):
        remedy = "cut text between characters, and decode bytes in the encoding that they have"
        raise Unkept(path, f"{printable(half[0])} is half of a surrogate pair", remedy)
    return joined


def require_finite(number: float, path: Path) -> None:
    if not math.isfinite(number):
        raise Unkept(path, f"{json.dumps(number)} is not a number that JSON has", "send None or a string")


def repeated_key(path: Path) -> Unkept:
    return Unkept(path, "two keys are the same in JSON, whose keys are strings", "keep one of them")


def too_deep(path: Path, depth: int) -> Unkept:
    """The error names only the start of the path, since the whole of it is too long to read."""
    while path and depth > 8:
        path, depth = path[0], depth - 1
    return Unkept(path, f"the value contains itself, or nests more than {MAX_DEPTH} deep", "flatten it")
