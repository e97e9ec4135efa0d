"""Turns the arguments of a call into the parts of a request, and refuses those that HTTP or JSON would change."""

import math
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import quote

from .._arguments import Duration, by_annotations, cached_shape, is_hashable
from .._json import as_text, to_json
from .._shapes import Shape
from .._values import Json
from ._errors import invalid

UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Omitted:
    """The default of an argument for which None is a value."""

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED: Any = Omitted()


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes | None = None
    """A request with a body is a POST."""
    query: list[tuple[str, str]] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    key: str | None = None
    is_repeatable: bool = True
    """False if it would have a second effect, were it sent again after its response was lost."""
    is_slow: bool = False
    """True if the server may be silent for long while it works on it."""
    needs_leader: bool = False
    """True if the status 202, which says only that it is stored, does not answer it."""


def printable(what: str, value: object) -> str:
    if not isinstance(value, str) or not value or UNPRINTABLE.search(value):
        raise invalid(f"{value!r:.100} cannot be {what}", "give a string of printable text")
    return value


def segment(what: str, value: object) -> str:
    """One segment of a path."""
    if value in (".", ".."):
        raise invalid(f"{value!r} cannot be {what}, since a URL cannot hold it", "choose another")
    return quote(printable(what, value), safe="")


def header(what: str, value: object) -> str:
    text = printable(what, value)
    if text != text.strip(" "):
        raise invalid(f"{text!r:.100} cannot be {what}, since HTTP drops a space at either end", "remove the space")
    return text


def idempotency_key(what: str, given: str | None) -> str:
    return str(uuid.uuid4()) if given is None else header(what, given)


def body(optional: Json, **values: Any) -> bytes:
    """Leaves out what is None in `optional`, and what is omitted in `values`."""
    fields = without_none(optional) | {name: value for name, value in values.items() if value is not OMITTED}
    return as_text({name: sendable(name, value) for name, value in fields.items()}).encode()


def without_none(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def sendable(name: str, value: object) -> Any:
    try:
        return to_json(value, by_type=by_annotations)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise invalid(f"the `{name}` cannot be sent: {error}", "nothing was sent") from None


def seconds(name: str, value: object) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise invalid(f"`{name}` is {value!r:.100}", "give seconds or a timedelta, and not less than zero")
    return number


def duration(name: str, value: Duration | None) -> str | None:
    """The server checks text such as "48h"."""
    if value is None or isinstance(value, str):
        return value
    return f"{round(seconds(name, value) * 1000)}ms"


def moment(name: str, value: datetime | str | None) -> str | None:
    if not isinstance(value, datetime):
        return value
    if value.utcoffset() is None:
        raise invalid(f"`{name}` has no time zone", "give it a `tzinfo`, or call its `astimezone()` for local time")
    return value.isoformat()


def label_set(labels: Mapping[str, str] | None) -> dict[str, str] | None:
    if labels is None:
        return None
    if not isinstance(labels, Mapping) or not all(isinstance(each, str) for pair in labels.items() for each in pair):
        raise invalid(f"the labels are {labels!r:.100}", "give a dict whose names and values are strings")
    return dict(labels)


def run_filter(
    status: str | None,
    target: str | None,
    session: str | None,
    labels: Mapping[str, str] | None,
    since: datetime | Duration | None,
    until: datetime | Duration | None,
) -> Json:
    parts: Json = {"status": status, "target": target, "session_id": session, "labels": label_set(labels)}
    for name, bound in [("since", since), ("until", until)]:
        parts[name] = moment(name, bound) if isinstance(bound, datetime) else duration(name, bound)
    return without_none(parts)


def as_query(filter: Json) -> list[tuple[str, str]]:
    filter = sendable("filter", filter)
    query = [(name, value) for name, value in filter.items() if name != "labels"]
    for name, value in filter.get("labels", {}).items():
        if "=" in name:
            raise invalid(f"{name!r:.100} cannot be the name of a label", "use a name without `=`")
        query.append(("label", f"{name}={value}"))
    return query


def shape_of(of: Any) -> Shape:
    try:
        return cached_shape(of, repr(of)) if is_hashable(of) else Shape(of)
    # What Pydantic raises for a type that it does not know depends on its version.
    except Exception as error:
        raise invalid(f"`of` cannot be used: {error}", "give a type that a handler could take") from None
