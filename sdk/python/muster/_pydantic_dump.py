"""Dumps a value with Pydantic, and compares the dump with the value, since Pydantic can drop or mask data silently."""

import datetime
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

import pydantic_core
from pydantic import BaseModel

from ._json import MAX_DEPTH, Path, Unkept, repeated_key, require_finite, too_deep, valid_text
from ._pydantic_layout import Layout, Layouts

COLLECTIONS = (list, tuple, set, frozenset, deque)
MASK = "**********"
# The value of a field that is not there. Newer Pydantics have one of their own.
MISSING = getattr(pydantic_core, "MISSING", object())
MAX_ZEROS = 1000
MINUTE = datetime.timedelta(minutes=1)


def dump_model(model: Any, path: Path) -> Any:
    """Dumps a model by its own class, for when no annotation names its type."""
    is_custom = type(model).model_dump is not BaseModel.model_dump
    write = functools.partial(model.model_dump, mode="json", by_alias=True)
    return Dump(layouts_of(model.__class__)).write_checked(model, write, path, is_custom=is_custom)


@functools.lru_cache(maxsize=256)
def layouts_of(kind: Any) -> Layouts:
    return Layouts(kind.__pydantic_core_schema__)


class Dump:
    """Walks a value and its dump together, and raises an `Unkept` where the dump has lost something.

    With `to_restore`, the dump is for a checkpoint. Each field then gets the key that Pydantic reads it by, which need
    not be the key that Pydantic writes.

    `is_custom` says that a serializer of the agent's author made this part. The dump may then differ from the value in
    any way, except that it must not hold a masked secret.
    """

    def __init__(self, layouts: Layouts, *, to_restore: bool = False) -> None:
        self.layouts, self.to_restore = layouts, to_restore

    def write_checked(self, value: Any, write: Callable[[], Any], path: Path, *, is_custom: bool = False) -> Any:
        return self.check(value, self.try_write(value, write, path), path, is_custom or self.layouts.has_serializer)

    def check(self, value: Any, data: Any, path: Path, is_custom: bool) -> Any:
        """Returns `data`, the dump of `value`, corrected where that is possible."""
        if value is data:
            return data
        if hasattr(type(value), "get_secret_value"):
            if data == MASK or (not is_custom and value.get_secret_value() not in ("", b"")):
                raise masked(type(value).__name__, path)
            return data
        if layout := self.layouts.of(value):
            is_custom |= layout.has_serializer
            if layout.is_root:
                return self.check(value.root, data, path, is_custom)
            return self.record(value, layout, data, path, is_custom) if isinstance(data, dict) else data
        if isinstance(value, Mapping) and isinstance(data, dict):
            return self.mapping(value, data, path, is_custom)
        if isinstance(value, COLLECTIONS) and isinstance(data, list) and len(value) == len(data):
            pairs = enumerate(zip(value, data, strict=True))
            return [self.check(item, written, (path, index), is_custom) for index, (item, written) in pairs]
        if isinstance(value, Iterator) and isinstance(data, list) and MASK in data:
            # The dump has consumed the iterator, so only the mask shows that an item was a secret.
            raise masked("secret", (path, data.index(MASK)))
        return data if is_custom else scalar(value, data, path)

    def record(self, value: Any, layout: Layout, data: dict[str, Any], path: Path, is_custom: bool) -> Any:
        fields = layout.fields
        needs_fields = any(not field.may_be_left_out for field in fields.values())
        if not data and needs_fields and not is_custom and isinstance(value, BaseModel):
            # The annotation is `BaseModel`, or another base with no fields, and so stands for any model.
            write = functools.partial(value.model_dump, mode="json", by_alias=True, round_trip=self.to_restore)
            data = self.try_write(value, write, path)
        made = dict(data)
        taken = set()
        for name, field in fields.items():
            if field.written in data:
                if field.written in taken:
                    raise repeated_key((path, field.written))
                taken.add(field.written)
                item, place = getattr(value, name, None), (path, field.written)
                made[field.written] = self.check(item, data[field.written], place, is_custom or field.has_serializer)
            elif not (is_custom or field.may_be_left_out or getattr(value, name, MISSING) is MISSING):
                raise left_out(value, (path, field.written))
        for key, item in (getattr(value, "__pydantic_extra__", None) or {}).items():
            if key in taken:
                raise repeated_key((path, key))
            if key in data:
                made[key] = self.check(item, data[key], (path, key), is_custom)
            elif not is_custom:
                raise left_out(value, (path, key))
        return as_input(made, layout) if self.to_restore and not layout.has_serializer else made

    def mapping(self, value: Mapping[Any, Any], data: dict[str, Any], path: Path, is_custom: bool) -> Any:
        if is_custom:
            return {key: self.check(value.get(key), item, (path, key), True) for key, item in data.items()}
        if len(value) != len(data):
            raise lost_key(value, data, path)
        made = {}
        for (key, item), (name, written) in zip(value.items(), data.items(), strict=True):
            self.check(key, name, (path, name), False)
            made[name] = self.check(item, written, (path, name), False)
        return made

    def try_write(self, value: Any, write: Callable[[], Any], path: Path) -> Any:
        try:
            return write()
        except (TypeError, ValueError) as error:
            raise self.locate_error(value, path, error) from None

    def locate_error(self, value: Any, path: Path, error: Exception) -> Unkept:
        """Pydantic's error has no path, so this looks for the innermost part that cannot be written."""
        for _ in range(MAX_DEPTH):
            culprit = next((part for part in self.parts(value) if not is_writable(value, *part[1:])), None)
            if culprit is None:
                break
            path, value = (path, culprit[0]), culprit[2]
        else:
            return too_deep(path, MAX_DEPTH)
        if isinstance(value, bytes | bytearray) and value.decode(errors="ignore").encode() != value:
            return Unkept(path, "these bytes are not UTF-8 text", "encode them, as `pydantic.Base64Bytes` does")
        return Unkept(path, f"Pydantic cannot write this {type(value).__name__} ({error})", "convert it")

    def parts(self, value: Any) -> list[tuple[str | int, Any, Any]]:
        """For each field or item of the value: its key in JSON, its name in Python, and its value."""
        if layout := self.layouts.of(value):
            if layout.is_root:
                return self.parts(value.root)
            stored = {name: field for name, field in layout.fields.items() if not field.is_computed}
            return [(field.written, name, getattr(value, name, None)) for name, field in stored.items()]
        if isinstance(value, Mapping):
            return [(str(key), key, item) for key, item in value.items()]
        return [(index, index, item) for index, item in enumerate(value)] if isinstance(value, COLLECTIONS) else []


def is_writable(parent: Any, name: Any, item: Any) -> bool:
    try:
        if isinstance(parent, BaseModel) and name in type(parent).model_fields:
            parent.model_dump(mode="json", include={name}, warnings=False)
        else:
            pydantic_core.to_jsonable_python({name: item})
    except (TypeError, ValueError):
        return False
    return True


def scalar(value: Any, data: Any, path: Path) -> Any:
    if isinstance(value, str):
        valid_text(value, path)
    elif isinstance(value, float) and not isinstance(data, str):
        require_finite(value, path)
    elif isinstance(value, int) and isinstance(data, float) and value != data:
        raise Unkept(path, "a float cannot hold this integer", "annotate it as `int`")
    elif isinstance(value, Decimal) and isinstance(data, str) and data == str(value):
        # Some Pydantics export a pattern for decimals that refuses an exponent, though they write "1E-8" themselves.
        return f"{value:f}" if value.is_finite() and abs(value.adjusted()) <= MAX_ZEROS else data
    elif isinstance(value, datetime.datetime | datetime.time) and (value.utcoffset() or MINUTE) % MINUTE:
        raise Unkept(path, "the offset of this time's zone is not in whole minutes", "convert it to UTC")
    return data


def as_input(data: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """Moves each field of a dump to the place from which Pydantic reads it."""
    places = {field.written: field.read for field in layout.fields.values()}
    made: dict[str, Any] = {}
    for key, item in data.items():
        # A computed field has no such place, so it is dropped. An alias path through a list cannot be built, so the
        # next alias or the field's name is used.
        usable = [place for place in places.get(key, [[key]]) if all(isinstance(part, str) for part in place)]
        if usable:
            *parents, last = map(str, usable[0])
            target = made
            for parent in parents:
                target = target.setdefault(parent, {})
            target[last] = item
    return made


def masked(kind: str, path: Path) -> Unkept:
    remedy = "put `get_secret_value()` in a plain field, or leave it out with `Field(exclude=True)`"
    return Unkept(path, f"a {kind} would be written as asterisks", remedy)


def left_out(value: Any, path: Path) -> Unkept:
    name = type(value).__name__
    remedy = f"annotate it as {name} or with `pydantic.SerializeAsAny`, or convert it to the annotated class"
    return Unkept(path, f"this field of {name} would be left out, since the annotated class lacks it", remedy)


def lost_key(value: Mapping[Any, Any], data: dict[str, Any], path: Path) -> Unkept:
    seen = set()
    for key in value:
        (name,) = pydantic_core.to_jsonable_python({key: None}, serialize_unknown=True)
        if name in seen:
            return repeated_key((path, name))
        seen.add(name)
    place = next(((path, key) for key in value if isinstance(key, str) and key not in data), path)
    return Unkept(place, "a key would be left out", "add it to the annotated type, or remove it")
