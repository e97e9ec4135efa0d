"""A value arrives whole or is refused with its path: as an output, a state, a checkpoint and an input."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, TypeVar

import pydantic
import pytest
from pydantic import BaseModel, Field, SecretBytes, SecretStr
from typing_extensions import TypedDict

import muster
from muster import AsyncTask, Message, Task
from muster._shapes import Shape
from muster.testing import Trial


def agent(function: Any, *, takes: Any = Any, gives: Any = Any) -> muster.Agent:
    function.__annotations__ = {"task": Task[takes], "return": gives}
    return muster.agent(function)


def output(value: Any, annotation: Any = Any) -> Any:
    return Trial(agent(lambda task: value, gives=annotation)).run(None).output


def received(data: Any, annotation: Any) -> Any:
    seen: list[Any] = []
    Trial(agent(lambda task: seen.append(task.input), takes=annotation)).run(data)
    return seen[0]


def at(path: str) -> str:
    return re.escape(f"at {path}, ")


class User(BaseModel):
    name: str


class Admin(User):
    level: int


class Login(BaseModel):
    password: SecretStr = Field(default=SecretStr("default"), serialization_alias="pass")


class Holder(BaseModel):
    user: User | None = None
    model: BaseModel | None = None
    anything: Any = None
    ratio: float = 0
    blob: bytes = b""


class Wrapped(Login):
    @pydantic.model_serializer(mode="wrap")
    def tagged(self, handler: Any) -> Any:
        return handler(self) | {"tag": 1}


class Clash(BaseModel):
    a: int = Field(default=1, serialization_alias="b")
    b: int = 2


@dataclass
class Lookup:
    order: str


@dataclass
class Refund:
    order: str
    amount: int


@dataclass
class Dated:
    day: date


@dataclass
class Noted(Dated):
    note: str


class LookupDict(TypedDict):
    order: str


class RefundDict(TypedDict):
    order: str
    amount: int


class Level(enum.Enum):
    HIGH = 7


class Access(enum.Flag):
    READ = 1
    WRITE = 2


CYCLE: list[Any] = []
CYCLE.append(CYCLE)
UNKEEPABLE = [
    (Login(), ".pass"),
    (Wrapped(), ".pass"),
    (Holder(anything=[SecretBytes(b"x")]), ".anything[0]"),
    (Holder(model=Login()), ".model.pass"),
    (Holder(user=Admin(name="a", level=1)), ".user.level"),
    (Holder(ratio=float("inf")), ".ratio"),
    (Holder(anything={"a b": float("nan")}), '.anything["a b"]'),
    (Holder(blob=b"\xff"), ".blob"),
    (Holder(anything={1: "a", "1": "b"}), ".anything.1"),
    (Holder(anything=[object()]), ".anything[0]"),
    (Holder(anything=2**64), ".anything"),
    (Holder(anything=["\ud83d"]), ".anything[0]"),
    (Holder(anything=datetime(1900, 1, 1, tzinfo=timezone(timedelta(seconds=1172)))), ".anything"),
    (pydantic.RootModel[list[SecretStr]]([SecretStr("x")]), "[0]"),
    (Clash(), ".b"),
    ({True: 1, "true": 2}, ".true"),
    ({"\ud83d\ude00": 1, "😀": 2}, '["😀"]'),
    ([-(2**63) - 1], "[0]"),
    ([10**5000], "[0]"),
    (Lookup("cut \ud83d"), ".order"),
    ({"k": {1}}, ".k"),
    ({"k": b"x"}, ".k"),
    ({(1, 2): 3}, ""),
]


@pytest.mark.parametrize(("value", "path"), UNKEEPABLE, ids=range(len(UNKEEPABLE)))
def test_every_way_out_refuses_with_the_path(value: Any, path: str) -> None:
    for annotation in (Any, type(value)):
        with pytest.raises(muster.Permanent, match="the output .*" + at(f"${path}")):
            output(value, annotation)
    with pytest.raises(muster.Permanent, match="`session_state` .*" + at(f"$.key{path}")):
        Trial(agent(lambda task: task.session_state.update(key=value))).run(None)
    with pytest.raises(muster.Permanent, match="checkpoint 'c' .*" + at(f"${path}")):
        Trial(agent(lambda task: task.once("c", lambda: value))).run(None)
    starter = agent(lambda task: None)

    @starter.on_message
    def hear(task: Task[Message]) -> None:
        task.start("other", value)

    with pytest.raises(muster.Permanent, match=at(f"$.input{path}")):
        Trial(starter).tell("eve", "go")


@pytest.mark.parametrize(
    ("value", "annotation", "path"),
    [
        (Noted(date.min, "n"), Dated, "$.note"),
        (Admin(name="a", level=1), User, "$.level"),
        ({1: 1, "1": 2}, dict[int | str, int], "$.1"),
        (iter([SecretStr("s")]), Iterable[SecretStr], "$[0]"),
        (CYCLE, Any, "$" + "[0]" * 8),
        (CYCLE, Sequence[Any], "$" + "[0]" * 8),
        (muster.Reply(1, confidence=float("nan")), Any, "$.confidence"),
        (muster.Reply(1, sources=["\udc80"]), Any, "$.sources[0]"),
    ],
)
def test_an_output_is_held_against_its_annotation(value: Any, annotation: Any, path: str) -> None:
    with pytest.raises(muster.Permanent, match=at(path)):
        output(value, annotation)


def test_talk_refuses_half_a_pair_and_progress_shows_it() -> None:
    trial = Trial(agent(lambda task: (task.progress(note="\udc80"), task.talk("eve", "\udc80"))))
    with pytest.raises(muster.Permanent, match=at("$.content")):
        trial.run(None)
    assert (trial.progress, trial.said) == ([(None, "\\udc80")], [])


class Chosen(BaseModel):
    """Whatever its author has asked for is no loss."""

    token: Annotated[SecretStr, pydantic.PlainSerializer(lambda secret: secret.get_secret_value())]
    hidden: SecretStr = Field(exclude=True)
    owner: Annotated[Admin, pydantic.PlainSerializer(lambda admin: {"name": admin.name})]
    score: Annotated[float, pydantic.PlainSerializer(lambda _: None)]
    anyone: pydantic.SerializeAsAny[User]


ADMIN, SECRET = Admin(name="a", level=1), SecretStr("s")


@pytest.mark.parametrize(
    ("value", "annotation", "data"),
    [
        (ADMIN, BaseModel, {"name": "a", "level": 1}),
        ([ADMIN], list[BaseModel], [{"name": "a", "level": 1}]),
        (
            Chosen(token=SECRET, hidden=SECRET, owner=ADMIN, score=float("nan"), anyone=ADMIN),
            Chosen,
            {"token": "s", "owner": {"name": "a"}, "score": None, "anyone": {"name": "a", "level": 1}},
        ),
        ([Decimal("0.00000001"), Decimal("1E+3")], list[Decimal], ["0.00000001", "1000"]),
        ("\ud83d\ude00", str, "😀"),
        ([2**64 - 1, -(2**63), {1: (2,)}], Any, [2**64 - 1, -(2**63), {"1": [2]}]),
        ({"name": "a"}, User, {"name": "a"}),
        ({b"x"}, set[bytes], ["x"]),
    ],
)
def test_an_output_is_whole(value: Any, annotation: Any, data: Any) -> None:
    assert output(value, annotation) == data


def test_a_state_keeps_a_key_that_was_set_as_a_number() -> None:
    def renumber(task: Any) -> None:
        task.session_state[1] = task.session_state.pop("1") + 1

    trial = Trial(agent(renumber), session_state={"1": 1})
    trial.run(None)
    assert trial.session_state == {"1": 2}


def test_a_contract_has_no_default_that_would_spoil_an_input() -> None:
    class Settings(BaseModel):
        limit: float = float("inf")
        key: SecretStr = SecretStr("default")
        tries: int = 3

    properties = Shape(Settings).schema("validation")["properties"]
    assert {name: each["default"] for name, each in properties.items() if "default" in each} == {"tries": 3}


class Aliased(BaseModel, extra="forbid"):
    name: str = Field("default", serialization_alias="userName")
    city: str = Field("", validation_alias=pydantic.AliasPath("address", "city"))
    raw: pydantic.Json[list[int]] = []

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def length(self) -> int:
        return len(self.name)


class Doubled(BaseModel):
    number: Annotated[int, pydantic.AfterValidator(lambda number: number * 2)]


class Excluded(BaseModel):
    note: str = Field("", exclude=True)


@dataclass
class Loose:
    anything: Any = None
    rows: list[int] = field(default_factory=list)
    price: float = 0.0


T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    item: T


ALIASED = Aliased.model_validate({"name": "zoe", "address": {"city": "Oslo"}, "raw": "[1]"})


@pytest.mark.parametrize(
    ("value", "of", "expected"),
    [
        (ALIASED, Aliased, ALIASED),
        ({1: [ALIASED]}, dict[int, list[Aliased]], {1: [ALIASED]}),
        ((1, (date.min,)), tuple[int, tuple[date]], (1, (date.min,))),
        (Refund("x", 5), Lookup | Refund, Refund("x", 5)),
        (Access.READ | Access.WRITE, Access, Access.READ | Access.WRITE),
        (Loose(rows=(1,), price=3), Loose, Loose(rows=[1], price=3.0)),  # type: ignore[arg-type]
        ({"name": "a", "unknown": 1}, User, User(name="a")),
        (defaultdict(list, a=[date.min]), dict[str, list[date]], {"a": [date.min]}),
        (Page(item=1), Page[int], Page[int](item=1)),
        (Lookup("\ud83d\ude00"), Lookup, Lookup("😀")),
        ([(1, 2)], Any, [[1, 2]]),
        ([(1, 2)], list, [[1, 2]]),
    ],
)
def test_a_checkpoint_gives_the_same_value_each_time(value: Any, of: Any, expected: Any) -> None:
    seen: list[Any] = []
    trial = Trial(agent(lambda task: seen.append(task.once("c", lambda: value if task.attempt == 1 else 1 / 0, of=of))))
    trial.run(None)
    trial.run(None, attempt=2)
    assert repr(seen) == repr([expected, expected])


@pytest.mark.parametrize(
    ("value", "of", "path"),
    [
        (Doubled(number=1), Doubled, "$.number"),
        ([Excluded(note="lost")], list[Excluded], "$[0].note"),
        (Loose(anything=(1, 2)), Loose, "$.anything"),
        (Holder(anything={1: 2}), Holder, "$.anything.1"),
        (Holder(model=ADMIN), Holder, "$.model"),
        (Refund("x", 5), Lookup, "$"),
        (date.min, str | date, "$"),
        ([2**53 + 1], list[float], "$[0]"),
        (["1"], list[int], "$[0]"),
    ],
)
def test_a_checkpoint_that_would_change_is_refused_before_it_is_stored(value: Any, of: Any, path: str) -> None:
    def handler(task: Any) -> Any:
        with pytest.raises(muster.Permanent, match=at(path)):
            task.once("c", lambda: value, of=of)
        return task.once("c", lambda: "nothing was stored")

    assert Trial(agent(handler)).run(None).output == "nothing was stored"


def test_a_checkpoint_of_an_older_sdk_still_reads() -> None:
    class Old(BaseModel):
        guests: int = Field(alias="guestCount")
        price: Decimal

    assert Shape(Old).restore({"guestCount": True, "price": "1E-8", "computed": 1}) == Old(
        guestCount=1, price=Decimal("0.00000001")
    )


def pages(task: Task[None]) -> list[int]:
    with pytest.raises(ZeroDivisionError):
        task.once("retried", lambda: 1 / 0)
    task.once("retried", lambda: 1)
    return [task.once("page", [number].pop) for number in range(3)]


async def pages_async(task: AsyncTask[None]) -> list[int]:
    with pytest.raises(ZeroDivisionError):
        await task.once("retried", lambda: 1 / 0)
    await task.once("retried", lambda: 1)
    return [await task.once("page", [number].pop) for number in range(3)]


@pytest.mark.parametrize("handler", [pages, pages_async])
def test_a_name_that_is_used_again_warns_once(handler: Any, caplog: pytest.LogCaptureFixture) -> None:
    trial = Trial(muster.agent(handler))
    assert trial.run(None).output == [0, 0, 0]
    ((_, note),) = trial.progress
    assert "'page' is used again" in note and "a name of its own" in note
    assert caplog.messages == [note]


class LookupModel(BaseModel):
    order: str


class RefundModel(BaseModel):
    order: str
    amount: int


@pytest.mark.parametrize("lookup", [Lookup, LookupDict, LookupModel])
@pytest.mark.parametrize("refund", [Refund, RefundDict, RefundModel])
def test_a_union_takes_the_record_that_drops_nothing(lookup: Any, refund: Any) -> None:
    data: Any = {"order": "x", "amount": 5}
    assert received(data, lookup | refund) == refund(**data)
    assert received(data | {"later": 1}, lookup | refund) == refund(**data)
    assert received({"order": "x"}, refund | lookup) == lookup(order="x")
    assert received({"k": [data]}, dict[str, list[lookup]] | dict[str, list[refund]]) == {"k": [refund(**data)]}
    assert received(data | {"later": 1}, lookup | dict[str, Any]) == data | {"later": 1}


@dataclass
class Tagged:
    order: Literal["all"]


@dataclass
class Partial:
    order: str
    amount: int = 0


@dataclass
class Picky:
    order: str
    amount: int

    def __post_init__(self) -> None:
        if self.amount < 0:
            raise ValueError("negative")


@pytest.mark.parametrize(
    ("data", "annotation", "expected"),
    [
        ([1, 1.0, True, "1", 2**53 + 1], list[float | int | str | bool], [1, 1.0, True, "1", 2**53 + 1]),
        ([1.0, 1], list[int | float], [1.0, 1]),
        ([1, 2], list[float] | list[int], [1, 2]),
        ([1, True], list[float | Literal[1, True]], [1, True]),
        (1.0, Literal[1, 2], 1),
        ({"order": "all"}, Lookup | Tagged, Tagged("all")),
        ({"order": "x"}, Partial | Lookup, Lookup("x")),
        ({"order": "x"}, Partial | dict[str, str], Partial("x")),
        ({"order": "x", "amount": -1}, Picky | Refund, Refund("x", -1)),
        (7, datetime | Level, Level.HIGH),
        (0.1, Decimal, Decimal("0.1")),
        (["5", "0.1"], tuple[int, float], (5, 0.1)),
        (True, Annotated[int, pydantic.BeforeValidator(int)], 1),
    ],
)
def test_an_input_takes_its_best_fit(data: Any, annotation: Any, expected: Any) -> None:
    assert repr(received(data, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("data", "annotation", "path"),
    [
        ([2**53 + 1], list[float], "$[0]"),
        ([1e23], list[int], "$[0]"),
        ({"ratio": 2**53 + 1}, Holder, "$.ratio"),
        ({"ratio": "0.12345678901234567890"}, Holder, "$.ratio"),
        ({"ratio": True}, Holder, "$.ratio"),
        ({"name": "a", "level": True}, Admin | None, "$.level"),
        ({"order": "x", "amount": True}, RefundDict, "$.amount"),
        ([2, True], set[int], "$[1]"),
        ([1], tuple[bool], "$[0]"),
        ({"1": 1, "01": 2}, dict[int, int], "$"),
        ({"1.0": 1, "1.00": 2}, dict[Decimal, int], "$"),
        ({"true": 1, "yes": 2}, dict[bool, int], "$"),
        ({"2030-01-01T01:00:00+01:00": 1, "2030-01-01T00:00:00Z": 2}, dict[datetime, int], "$"),
        ({"9007199254740993": 1}, dict[float, int], "$.9007199254740993"),
        ([{"order": 5}], list[LookupModel | RefundModel], "$[0].order"),
        ({"id": 2**64}, Any, "$.id"),
    ],
)
def test_an_input_that_would_change_is_refused(data: Any, annotation: Any, path: str) -> None:
    with pytest.raises(muster.Permanent, match=at(path)):
        received(data, annotation)
