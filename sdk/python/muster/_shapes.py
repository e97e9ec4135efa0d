"""Between Python types and JSON: a schema for each type, and its values in both directions."""

import dataclasses
import enum
import json
import types
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from ._values import Json

SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class Misfit(ValueError):
    """A value is not of its type. Each mismatch is a path, what was expected there, and what was found."""

    def __init__(self, *mismatches: tuple[str, str, str]) -> None:
        super().__init__("; ".join(f"at {path}, expected {want}, got {got}" for path, want, got in mismatches))
        self.mismatches = mismatches


class NotPlain(TypeError):
    """Only Pydantic can read this type."""


def encode(value: Any) -> str:
    return json.dumps(value, default=simplify, allow_nan=False, separators=(",", ":"))


def simplify(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    raise TypeError(f"a value of type {type(value).__name__} is not JSON")


def members(annotation: Any) -> tuple[Any, ...]:
    """Those of a union, or the type itself."""
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


class Shape:
    """Plain types never go through Pydantic, so that installing it changes nothing about them."""

    def __init__(self, annotation: Any) -> None:
        self.adapter: Any = None
        try:
            self.plain = plain(annotation, ())
        except NotPlain as error:
            try:
                from pydantic import TypeAdapter
            except ImportError:
                raise TypeError(f"{error}; use JSON's types and dataclasses, or install Pydantic 2") from None
            self.adapter = TypeAdapter(annotation)

    def schema(self, mode: Literal["validation", "serialization"]) -> Json:
        return self.plain.schema if self.adapter is None else dict(self.adapter.json_schema(mode=mode))

    def load(self, value: Any) -> Any:
        if self.adapter is None:
            return self.plain.load(value, "$")
        from pydantic import ValidationError

        try:
            # From text, since a strict model takes a date or a tuple only from JSON.
            return self.adapter.validate_json(encode(value))
        except ValidationError as error:
            found = [(path_of(each["loc"]), f"a valid value ({each['msg']})", each["input"]) for each in error.errors()]
            raise Misfit(*((path, want, repr(got)[:200]) for path, want, got in found)) from None

    def dump(self, value: Any) -> Any:
        if self.adapter is None:
            return value
        return self.adapter.dump_python(value, mode="json", by_alias=True, warnings=False)


def path_of(location: tuple[int | str, ...]) -> str:
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)


class Plain(NamedTuple):
    schema: Json
    load: Callable[[Any, str], Any]


def require(fits: bool, path: str, expected: str, value: Any) -> None:
    if not fits:
        raise Misfit((path, expected, encode(value)[:200]))


def plain(annotation: Any, enclosing: tuple[Any, ...]) -> Plain:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if annotation in (Any, object):
        return Plain({}, lambda value, _: value)
    if annotation is None or origin in SCALARS:
        return scalar(type(None) if annotation is None else origin)
    if origin is Literal:
        return choice(list(arguments))
    if isinstance(origin, enum.EnumMeta):
        return choice(list(origin))
    if len(members(annotation)) > 1:
        return union([plain(member, enclosing) for member in arguments])
    if origin is list:
        return array(plain(arguments[0] if arguments else Any, enclosing))
    if origin is dict and arguments[:1] in ((), (str,)):
        return mapping(plain(arguments[1] if arguments else Any, enclosing))
    is_dataclass = isinstance(annotation, type) and dataclasses.is_dataclass(annotation)
    if is_dataclass and annotation not in enclosing and not hasattr(annotation, "__pydantic_fields__"):
        return record(annotation, (*enclosing, annotation))
    raise NotPlain(f"cannot make a contract of {annotation!r}")


def scalar(kind: type) -> Plain:
    def load(value: Any, path: str) -> Any:
        # JSON has one kind of number.
        if (kind, type(value)) == (float, int) or ((kind, type(value)) == (int, float) and value.is_integer()):
            return kind(value)
        require(type(value) is kind, path, SCALARS[kind], value)
        return value

    return Plain({"type": SCALARS[kind]}, load)


def choice(options: list[Any]) -> Plain:
    by_text = {encode(option): option for option in options}

    def load(value: Any, path: str) -> Any:
        require(encode(value) in by_text, path, f"one of {', '.join(by_text)}", value)
        return by_text[encode(value)]

    return Plain({"enum": [json.loads(text) for text in by_text]}, load)


def union(options: list[Plain]) -> Plain:
    def load(value: Any, path: str) -> Any:
        mismatches: list[tuple[str, str, str]] = []
        for option in options:
            try:
                return option.load(value, path)
            except Misfit as misfit:
                mismatches += misfit.mismatches
        raise Misfit(*mismatches)

    return Plain({"anyOf": [option.schema for option in options]}, load)


def array(item: Plain) -> Plain:
    def load(value: Any, path: str) -> Any:
        require(isinstance(value, list), path, "array", value)
        return [item.load(each, f"{path}[{index}]") for index, each in enumerate(value)]

    return Plain({"type": "array", "items": item.schema}, load)


def mapping(item: Plain) -> Plain:
    def load(value: Any, path: str) -> Any:
        require(isinstance(value, dict), path, "object", value)
        return {key: item.load(each, f"{path}.{key}") for key, each in value.items()}

    return Plain({"type": "object", "additionalProperties": item.schema}, load)


def record(kind: Any, enclosing: tuple[Any, ...]) -> Plain:
    hints, fields = get_type_hints(kind, include_extras=True), dataclasses.fields(kind)
    parts = {field.name: plain(hints[field.name], enclosing) for field in fields}
    taken = [field for field in fields if field.init]
    required = [field.name for field in taken if field.default is field.default_factory is dataclasses.MISSING]

    def load(value: Any, path: str) -> Any:
        require(isinstance(value, dict), path, "object", value)
        if missing := [(f"{path}.{name}", "a value", "nothing") for name in required if name not in value]:
            raise Misfit(*missing)
        names = [field.name for field in taken if field.name in value]
        given = {name: parts[name].load(value[name], f"{path}.{name}") for name in names}
        try:
            return kind(**given)
        except ValueError as error:
            raise Misfit((path, f"a valid {kind.__name__} ({error})", encode(value)[:200])) from None

    properties = {name: part.schema for name, part in parts.items()}
    return Plain({"type": "object", "required": required, "properties": properties}, load)
