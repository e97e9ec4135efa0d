"""The types that need no Pydantic: a schema for each, and how it is read from JSON."""

import dataclasses
import enum
import json
import types
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from ._json import Misfit, Path, as_text, encode, misfit, spell
from ._values import Json

SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class NotPlain(TypeError):
    """Only Pydantic can read this type."""


class Cost(NamedTuple):
    """How badly a type fits a value. A union takes its cheapest member, and an earlier field outweighs all later."""

    dropped: int = 0
    """Values under keys that the type does not have."""
    untyped: int = 0
    """Values read as `Any` or as a dict, which would fit anything."""
    literals: int = 0
    """Minus one for each `Literal` that matches, since that is how a type says which one it is."""
    converted: int = 0
    """Integers read as floats, and the reverse."""
    defaulted: int = 0


EXACT = Cost()


class Fit(NamedTuple):
    cost: Cost
    build: Callable[[], Any]
    """Put off, so that a member of a union that loses runs no `__post_init__`."""


class Plain(NamedTuple):
    schema: Json
    fit: Callable[[Any, Path], Fit]
    is_json: bool = True
    """Whether it reads into JSON's own types only."""


def members(annotation: Any) -> tuple[Any, ...]:
    """Those of a union, or the type itself."""
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def total(fits: Iterable[Fit], own: Cost = EXACT) -> Cost:
    costs = [fit.cost for fit in fits if fit.cost is not EXACT]
    return Cost(*map(sum, zip(own, *costs, strict=True))) if costs else own


def size(value: Any) -> int:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(size, inside))


def is_same_number(given: int | float, made: int | float | Decimal) -> bool:
    """A float stands for the digits that it is written with: 1e23 is not `int(1e23)`."""
    if isinstance(given, float) and not isinstance(made, float):
        return Decimal(repr(given)) == made
    return given == made


def require(fits: bool, path: Path, expected: str, value: Any) -> None:
    if not fits:
        raise misfit(path, expected, value)


def plain(annotation: Any, enclosing: tuple[Any, ...]) -> Plain:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if annotation in (Any, object):
        return Plain({}, lambda value, _: Fit(Cost(untyped=1), lambda: value))
    if annotation is None or origin in SCALARS:
        return scalar(type(None) if annotation is None else origin)
    if origin is Literal:
        return choice(list(arguments), Cost(literals=-1))
    if isinstance(origin, enum.EnumMeta):
        return flags(annotation) if issubclass(annotation, enum.Flag) else choice(list(annotation), EXACT)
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
    def fit(value: Any, path: Path) -> Fit:
        # JSON has one kind of number.
        if (kind, type(value)) == (float, int) or ((kind, type(value)) == (int, float) and value.is_integer()):
            number = kind(value)
            require(is_same_number(value, number), path, f"a number that `{kind.__name__}` reads exactly", value)
            return Fit(Cost(converted=1), lambda: number)
        require(type(value) is kind, path, SCALARS[kind], value)
        return Fit(EXACT, lambda: value)

    return Plain({"type": SCALARS[kind]}, fit)


def choice(options: list[Any], cost: Cost) -> Plain:
    by_text = {encode(option): option for option in options}

    def fit(value: Any, path: Path) -> Fit:
        text = as_text(value)
        if text in by_text:
            return Fit(cost, lambda: by_text[text])
        if type(value) in (int, float):
            for written, option in by_text.items():
                if type(number := json.loads(written)) in (int, float) and number == value:
                    return Fit(cost._replace(converted=1), lambda: option)  # noqa: B023
        raise misfit(path, f"one of {', '.join(by_text)}", value)

    is_json = not any(isinstance(option, enum.Enum) for option in options)
    return Plain({"enum": [json.loads(text) for text in by_text]}, fit, is_json)


def flags(kind: type[enum.Flag]) -> Plain:
    """Any combination is a value too, so the members cannot be listed."""

    def fit(value: Any, path: Path) -> Fit:
        try:
            flag = kind(value) if type(value) is int else None
        except ValueError:
            flag = None
        require(flag is not None and flag.value == value, path, f"a combination of {kind.__name__}", value)
        return Fit(EXACT, lambda: flag)

    return Plain({"type": "integer"}, fit, is_json=False)


def union(options: list[Plain]) -> Plain:
    def fit(value: Any, path: Path) -> Fit:
        fits: list[Fit] = []
        mismatches: list[tuple[str, str, str]] = []
        for option in options:
            try:
                fits.append(option.fit(value, path))
            except Misfit as error:
                mismatches += error.mismatches
        if not fits:
            raise Misfit(*mismatches)
        fits.sort(key=lambda each: each.cost)

        def build() -> Any:
            for each in fits:
                try:
                    return each.build()
                except Misfit as error:
                    mismatches.extend(error.mismatches)
            raise Misfit(*mismatches)

        return Fit(fits[0].cost, build)

    return Plain({"anyOf": [option.schema for option in options]}, fit, all(option.is_json for option in options))


def array(item: Plain) -> Plain:
    def fit(value: Any, path: Path) -> Fit:
        require(isinstance(value, list), path, "array", value)
        fits = [item.fit(each, (path, index)) for index, each in enumerate(value)]
        return Fit(total(fits), lambda: [each.build() for each in fits])

    return Plain({"type": "array", "items": item.schema}, fit, item.is_json)


def mapping(item: Plain) -> Plain:
    def fit(value: Any, path: Path) -> Fit:
        require(isinstance(value, dict), path, "object", value)
        fits = {key: item.fit(each, (path, key)) for key, each in value.items()}
        return Fit(total(fits.values(), Cost(untyped=1)), lambda: {key: each.build() for key, each in fits.items()})

    return Plain({"type": "object", "additionalProperties": item.schema}, fit, item.is_json)


def record(kind: Any, enclosing: tuple[Any, ...]) -> Plain:
    hints, fields = get_type_hints(kind, include_extras=True), dataclasses.fields(kind)
    parts = {field.name: plain(hints[field.name], enclosing) for field in fields}
    taken = [field for field in fields if field.init]
    required = [field.name for field in taken if field.default is field.default_factory is dataclasses.MISSING]

    def fit(value: Any, path: Path) -> Fit:
        require(isinstance(value, dict), path, "object", value)
        if missing := [(spell((path, name)), "a value", "nothing") for name in required if name not in value]:
            raise Misfit(*missing)
        names = [field.name for field in taken if field.name in value]
        fits = {name: parts[name].fit(value[name], (path, name)) for name in names}
        dropped = sum(size(each) for key, each in value.items() if key not in parts)

        def build() -> Any:
            given = {name: each.build() for name, each in fits.items()}
            try:
                return kind(**given)
            except ValueError as error:
                raise misfit(path, f"a valid {kind.__name__} ({error})", value) from None

        return Fit(total(fits.values(), Cost(dropped=dropped, defaulted=len(taken) - len(names))), build)

    properties = {name: part.schema for name, part in parts.items()}
    return Plain({"type": "object", "required": required, "properties": properties}, fit, is_json=False)
