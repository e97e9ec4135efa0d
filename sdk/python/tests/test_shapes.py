"""Types as contracts, with and without Pydantic."""

import enum
import json
import sys
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

import pydantic
import pytest

import muster
from muster._json import Misfit, encode
from muster._shapes import Shape
from muster.testing import Trial


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    count: int
    colour: Colour | None = None


@dataclass
class Order:
    kind: Literal["new", "old"]
    lines: list[Line]
    prices: dict[str, float] = field(default_factory=dict)


class Booking(pydantic.BaseModel, strict=True):
    day: date
    guests: int = pydantic.Field(gt=0, alias="guestCount")


def test_dataclasses_need_no_pydantic(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "pydantic", None)
    shape = Shape(Order)
    order = shape.load({"kind": "new", "lines": [{"count": 2.0, "colour": "red"}], "later": 1})
    assert order == Order("new", [Line(2, Colour.RED)])
    assert json.loads(encode(order)) == {"kind": "new", "lines": [{"count": 2, "colour": "red"}], "prices": {}}
    schema = shape.schema("validation")
    assert (schema["required"], schema["properties"]["kind"]) == (["kind", "lines"], {"enum": ["new", "old"]})
    with pytest.raises(TypeError, match="install Pydantic"):
        Shape(date)


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ([], "$"),
        ({"kind": "new"}, "$.lines"),
        ({"kind": "odd", "lines": []}, "$.kind"),
        ({"kind": "new", "lines": [{"count": True}]}, "$.lines[0].count"),
        ({"kind": "new", "lines": [], "prices": {"tea": "1"}}, "$.prices.tea"),
    ],
)
def test_a_misfit_says_where(value: Any, path: str) -> None:
    with pytest.raises(Misfit) as caught:
        Shape(Order).load(value)
    assert caught.value.mismatches[0][0] == path


def test_a_pydantic_model_is_read_checked_and_written() -> None:
    @muster.agent
    def book(task: muster.Task[Booking]) -> Booking | muster.Reply[Booking]:
        assert task.input.day == date(2030, 1, 2)
        return task.input

    booking = {"day": "2030-01-02", "guestCount": 2}
    assert Trial(book).run(booking).output == booking
    with pytest.raises(muster.Permanent, match=r"\$\.guestCount") as caught:
        Trial(book).run(booking | {"guestCount": 0})
    assert caught.value.code == "contract_violation"
    assert Shape(Booking).schema("validation") == Booking.model_json_schema()
