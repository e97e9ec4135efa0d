"""Converts the arguments of an operation to JSON, and its result to the type that the handler asks for."""

import functools
from collections.abc import Hashable
from datetime import timedelta
from typing import Any

from ._failure import UnreadableResult
from ._json import Misfit, Path, to_json
from ._shapes import Shape
from ._values import Json, Permanent

Duration = str | float | timedelta
"""Text such as "48h", a number of seconds, or a `timedelta`."""


def invalid(name: object, reason: str) -> Permanent:
    return Permanent(f"the operation {name!r} is invalid: {reason}", code="invalid_operation")


def text(name: object, what: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid(name, f"its {what} must be a string, and is {value!r:.100}")
    return str.__str__(data(name, what, value))


def as_duration(name: str, what: str, value: object) -> Any:
    """The host checks the text and the range."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise invalid(name, f'its {what} must be text such as "48h", seconds or a timedelta, and is {value!r:.100}')
    return data(name, what, value)


def data(name: object, what: str, value: object) -> Any:
    try:
        return to_json(value, by_type=by_annotations)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise invalid(name, f"its {what} cannot be sent: {error}") from None


def by_annotations(record: Any, path: Path) -> Any:
    """Writes a dataclass as it would be written as an output. Returns it unchanged if that needs no Pydantic."""
    shape = shape_of_record(record.__class__)
    return record if shape is None or shape.adapter is None else shape.dump(record, path=path)


@functools.lru_cache(maxsize=256)
def shape_of_record(kind: type) -> Shape | None:
    try:
        shape = Shape(kind)
    except Exception:
        # Its annotations cannot be resolved or need a missing Pydantic, and its values may be JSON all the same.
        return None
    return shape


def shape_of(name: str, of: Any) -> Shape:
    try:
        return cached_shape(of, repr(of)) if is_hashable(of) else Shape(of)
    except Exception as error:
        # Pydantic has its own kinds of error for a type that it does not know.
        raise invalid(name, f"its `of` cannot be used: {error}") from None


@functools.lru_cache(maxsize=256)
def cached_shape(of: Hashable, spelling: str) -> Shape:
    """Unions are equal whatever their order, which decides between members that fit, so the key has the spelling."""
    return Shape(of)


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@functools.lru_cache(maxsize=256)
def schema_of(shape: Shape) -> Json:
    return shape.schema("validation")


def expectation(name: str, shape: Shape, timeout: Duration | None) -> Json:
    """The parameters that `wait_for` and `ask` share."""
    params = {"schema": schema} if (schema := schema_of(shape)) else {}
    return params if timeout is None else params | {"timeout": as_duration(name, "timeout", timeout)}


def read_result(name: str, shape: Shape, answer: Json | None) -> Any:
    if answer is None:
        return None
    try:
        return shape.load(answer["value"])
    except Misfit as misfit:
        raise UnreadableResult(name, *misfit.mismatches) from None
