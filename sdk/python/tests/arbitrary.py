"""Types and values made from a seed, each with what it should be in JSON. The SDK has no part in working that out."""

# Types that are made at run time are beyond a type checker.
# mypy: disable-error-code="misc, name-defined, no-any-return, valid-type"

import dataclasses
import datetime as dt
import enum
import functools
import itertools
import json
import operator
import random
import struct
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple, cast

import pydantic
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

OUTPUT, INPUT, CHECKPOINT = "output", "input", "checkpoint"
WAYS_OUT = frozenset((OUTPUT, CHECKPOINT))
NOT_SENT = "not sent"
"""Among a sample's refusals: JSON cannot say this value, so it is never an input."""
NOT_JSON = WAYS_OUT | {NOT_SENT}


class Sample(NamedTuple):
    value: Any
    written: Any
    """As an output."""
    read: Any
    """As an input."""
    refused: frozenset[str] = frozenset()
    """The ways by which it cannot be kept."""


class Type(NamedTuple):
    annotation: Any
    kind: str
    """What it is in JSON. The members of a union differ in this, unless they are records."""
    sample: Callable[[], Sample]


class Unordered(list[Any]):
    """The JSON of a set."""


def itself(value: Any, refused: frozenset[str] = frozenset()) -> Sample:
    return Sample(value, value, value, refused)


def written_as(value: Any, data: Any, refused: frozenset[str] = frozenset()) -> Sample:
    return Sample(value, data, data, refused)


def refusals(samples: Sequence[Sample]) -> frozenset[str]:
    return frozenset().union(*(sample.refused for sample in samples))


def sequence(make: Callable[[Any], Any], items: Sequence[Sample], data: type[list[Any]] = list) -> Sample:
    written, read = data(item.written for item in items), [item.read for item in items]
    return Sample(make(item.value for item in items), written, read, refusals(items))


def fingerprint(value: Any) -> Any:
    """Equal only for values of the same types with the same contents."""
    name = type(value).__name__
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes):
        return [name, ascii(value.get_secret_value())]
    if isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value):
        return [name, fingerprint(vars(value))]
    if isinstance(value, dict):
        return [name, sorted(([fingerprint(key), fingerprint(item)] for key, item in value.items()), key=json.dumps)]
    if isinstance(value, set | frozenset):
        return [name, sorted(map(fingerprint, value), key=json.dumps)]
    if isinstance(value, list | tuple):
        return [name, [fingerprint(item) for item in value]]
    if isinstance(value, dt.datetime | dt.time):
        return [name, value.isoformat()]
    return [name, f"{value:f}" if isinstance(value, Decimal) else ascii(value)]


def is_written_as(data: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        has_keys = isinstance(data, dict) and data.keys() == expected.keys()
        return has_keys and all(is_written_as(data[key], item) for key, item in expected.items())
    if isinstance(expected, list):
        if not isinstance(data, list) or len(data) != len(expected):
            return False
        if isinstance(expected, Unordered):
            return sorted(map(json.dumps, data)) == sorted(map(json.dumps, expected))
        return all(map(is_written_as, data, expected))
    return json.dumps(data) == json.dumps(expected)


class Maker:
    """With `is_plain`, it makes only the types that need no Pydantic."""

    def __init__(self, seed: str, *, is_plain: bool) -> None:
        self.random, self.is_plain = random.Random(seed), is_plain
        self.numbers = itertools.count()

    def pick(self, *options: Any) -> Any:
        return self.random.choice(options)

    def is_rare(self) -> bool:
        return self.random.random() < 0.06

    def name(self, start: str) -> str:
        return f"{start}{next(self.numbers)}"

    def some(self, item: Type) -> list[Sample]:
        return [item.sample() for _ in range(self.random.randint(0, 3))]

    def text(self) -> str:
        pieces = ("a", "Zoë", "😀", "\0", "\n", '"', "\\", " ", "\u2028", "007", "true", "$ref", ".", "\uffff")
        return "".join(self.random.choices(pieces, k=self.random.randint(0, 3)))

    def string(self) -> Sample:
        return itself("cut \ud83d", NOT_JSON) if self.is_rare() else itself(self.text())

    def integer(self) -> Sample:
        if self.is_rare():
            return itself(self.pick(2**64, -(2**63) - 1, 10**40), NOT_JSON)
        return itself(self.pick(0, 1, -1, 2**53 + 1, 2**64 - 1, -(2**63), self.random.getrandbits(60)))

    def number(self) -> Sample:
        if self.is_rare():
            return itself(float(self.pick("nan", "inf", "-inf")), NOT_JSON)
        # The cleared bit is one of the exponent's, so the float is finite.
        (any_float,) = struct.unpack("d", struct.pack("Q", self.random.getrandbits(64) & ~(1 << 52)))
        return itself(self.pick(0.1, 1.0, 1e23, 5e-324, 0.1 + 0.2, any_float, any_float))

    def decimal(self) -> Sample:
        value = Decimal(f"{self.pick(1, -25, 10**30 + 1, 0)}E{self.random.randint(-12, 3)}")
        return written_as(value, f"{value:f}")

    def moment(self, zone: dt.tzinfo | None) -> dt.datetime:
        since = dt.timedelta(seconds=self.random.randrange(10**10), microseconds=self.pick(0, 1, 500_000))
        return dt.datetime(1900, 1, 1, tzinfo=zone) + since

    def zone(self) -> dt.tzinfo:
        return dt.timezone(dt.timedelta(minutes=self.pick(0, 330, -480)))

    def datetime(self) -> Sample:
        # Only a contract asks for a zone, and a checkpoint has none.
        refused = frozenset((OUTPUT, INPUT) if self.is_rare() else ())
        value = self.moment(None if refused else self.zone())
        return written_as(value, to_jsonable_python(value), refused)

    def duration(self) -> dt.timedelta:
        days, seconds = self.pick(0, 1, 400, -3), self.pick(0, 1, 1.5, 3600, 3601, 0.000001)
        return dt.timedelta(days=days, seconds=seconds)

    def binary(self) -> Sample:
        text = self.text()
        return itself(b"\xff\x00", NOT_JSON) if self.is_rare() else written_as(text.encode(), text)

    def listed(self, *, is_key: bool = False) -> Type:
        kind, values = self.pick(("string", ("red", "", "Zoë")), ("integer", (0, 1, 7)))
        # Pydantic reads a key into listed integers only if they are an `IntEnum`.
        is_int_enum = kind == "integer" and (is_key or self.pick(True, False))
        if not is_int_enum and self.pick(True, False):
            return Type(Literal[values], kind, lambda: itself(self.pick(*values)))
        base: Any = enum.IntEnum if is_int_enum else enum.Enum
        made = base(self.name("Choice"), {f"M{index}": value for index, value in enumerate(values)})
        return Type(made, kind, lambda: written_as(member := self.pick(*made), member.value))

    def leaf(self) -> Type:
        def stringly(annotation: Any, make: Callable[[], Any]) -> Type:
            return Type(annotation, "string", lambda: written_as(value := make(), to_jsonable_python(value)))

        leaves = [
            Type(str, "string", self.string),
            Type(int, "integer", self.integer),
            Type(float, "number", self.number),
            Type(bool, "boolean", lambda: itself(self.pick(True, False))),
            self.listed(),
        ]
        if not self.is_plain:
            leaves += [
                Type(Decimal, "string", self.decimal),
                Type(dt.datetime, "string", self.datetime),
                Type(bytes, "string", self.binary),
                stringly(pydantic.NaiveDatetime, lambda: self.moment(None)),
                stringly(dt.date, lambda: self.moment(None).date()),
                stringly(dt.time, lambda: self.moment(self.pick(None, self.zone())).timetz()),
                stringly(dt.timedelta, self.duration),
                stringly(uuid.UUID, lambda: uuid.UUID(int=self.random.getrandbits(128))),
            ]
        return self.pick(*leaves)

    def secret(self, depth: int) -> Type:
        kind, raw = self.pick((pydantic.SecretStr, "hunter2"), (pydantic.SecretBytes, b"hunter2"))
        return Type(kind, "string", lambda: written_as(kind(raw), "hunter2", WAYS_OUT))

    def type(self, depth: int) -> Type:
        if depth == 0 or self.random.random() < 0.15:
            return self.leaf()
        makers = [self.array, self.mapping, self.union, self.record, self.record, self.family]
        if not self.is_plain:
            makers += [self.row, self.bag, self.record, self.secret if self.is_rare() else self.record]
        return self.random.choice(makers)(depth - 1)

    def array(self, depth: int) -> Type:
        item = self.type(depth)
        return Type(list[item.annotation], "array", lambda: sequence(list, self.some(item)))

    def row(self, depth: int) -> Type:
        items = [self.type(depth) for _ in range(2)]
        annotation = tuple[items[0].annotation, items[1].annotation]
        return Type(annotation, "array", lambda: sequence(tuple, [item.sample() for item in items]))

    def distinct(self, item: Type) -> list[Sample]:
        return list({sample.value: sample for sample in self.some(item)}.values())

    def bag(self, depth: int) -> Type:
        item, kind = self.leaf(), self.pick(set, frozenset)
        return Type(kind[item.annotation], "array", lambda: sequence(kind, self.distinct(item), Unordered))

    def mapping(self, depth: int) -> Type:
        item, key = self.type(depth), Type(str, "string", self.string)
        if not self.is_plain:
            numbers = Type(int, "integer", lambda: itself(self.random.randint(-2, 2)))
            ids = Type(uuid.UUID, "string", lambda: written_as(made := uuid.UUID(int=self.pick(1, 2)), str(made)))
            key = self.pick(key, numbers, ids, self.listed(is_key=True))

        def sample() -> Sample:
            keys = self.distinct(key)
            pairs = [(each, item.sample()) for each in keys]
            return Sample(
                {name.value: each.value for name, each in pairs},
                {str(name.written): each.written for name, each in pairs},
                {str(name.read): each.read for name, each in pairs},
                refusals([*keys, *(each for _, each in pairs)]),
            )

        return Type(dict[key.annotation, item.annotation], "object", sample)

    def either(self, members: list[Type], kind: str) -> Type:
        self.random.shuffle(members)
        annotation = functools.reduce(operator.or_, [member.annotation for member in members])
        return Type(annotation, kind, lambda: self.random.choice(members).sample())

    def union(self, depth: int) -> Type:
        made = [self.type(depth) for _ in range(3)]
        by_kind = {member.kind: member for member in made if member.kind != "union"}
        return self.either([*by_kind.values(), Type(type(None), "null", lambda: itself(None))], "union")

    def fields(self, depth: int, count: int) -> dict[str, Type]:
        return {self.name("field"): self.type(depth) for _ in range(count)}

    def family(self, depth: int) -> Type:
        """A union of records, each of which has the fields of the one before it and one more."""
        fields, members = self.fields(depth, 1), []
        for _ in range(self.random.randint(2, 3)):
            members.append(self.record_of(fields, has_aliases=False))
            fields = fields | self.fields(depth, 1)
        return self.either(members, "object")

    def record(self, depth: int) -> Type:
        return self.record_of(self.fields(depth, self.random.randint(1, 3)), has_aliases=True)

    def record_of(self, fields: dict[str, Type], *, has_aliases: bool) -> Type:
        style = "dataclass" if self.is_plain else self.pick("dataclass", "typed dict", "model", "model")
        annotations = {name: field.annotation for name, field in fields.items()}
        written, read = {name: name for name in fields}, {name: name for name in fields}
        computed: dict[str, int] = {}
        kind: Any
        if style == "dataclass":
            kind = dataclasses.make_dataclass(self.name("Data"), annotations.items())
        elif style == "typed dict":
            kind = cast(Any, TypedDict)(self.name("Typed"), annotations)
        else:
            body: dict[str, Any] = {"model_config": {"extra": self.pick("ignore", "forbid")}, "__module__": __name__}
            for name in fields if has_aliases else ():
                written[name], read[name] = self.pick(name, f"{name} out", f"{name}.x"), self.pick(name, f"{name}.x")
                body[name] = pydantic.Field(serialization_alias=written[name], validation_alias=read[name])
            if has_aliases and self.pick(True, False):
                computed = {"total": 7}
                body["total"] = pydantic.computed_field(return_type=int)(property(lambda _: 7))
            kind = type(self.name("Model"), (pydantic.BaseModel,), body | {"__annotations__": annotations})
        child = pydantic.create_model(self.name("Child"), __base__=kind, more=(int, 0)) if style == "model" else None

        def sample() -> Sample:
            parts = {name: field.sample() for name, field in fields.items()}
            is_child = child is not None and has_aliases and self.is_rare()
            make = kind if child is None else (child if is_child else kind).model_construct
            return Sample(
                make(**{name: part.value for name, part in parts.items()}),
                {written[name]: part.written for name, part in parts.items()} | computed,
                {read[name]: part.read for name, part in parts.items()},
                refusals(list(parts.values())) | (NOT_JSON if is_child else frozenset()),
            )

        return Type(kind, "object", sample)


class Cases(NamedTuple):
    box: Any
    """A dataclass with a list for each type, so that one agent and one contract serve them all."""
    types: dict[str, Any]
    samples: list[tuple[str, Sample]]
    """Each with the name of its type, which is that of its list in the box."""


def cases(seed: str, family: str) -> Cases:
    maker = Maker(f"{seed} {family}", is_plain=family == "plain")
    types = {f"case{index}": maker.type(index % 4) for index in range(16 if maker.is_plain else 40)}
    lists: list[Any] = [
        (name, list[made.annotation], dataclasses.field(default_factory=list)) for name, made in types.items()
    ]
    samples = [(name, made.sample()) for name, made in types.items() for _ in range(3)]
    annotations = {name: made.annotation for name, made in types.items()}
    return Cases(dataclasses.make_dataclass("Box", lists), annotations, samples)
