"""What an author's own code makes of a value is meant, and is not refused."""

import enum
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, ConfigDict, field_serializer

from muster._json import Misfit, Unkept
from muster._shapes import Shape


def test_a_post_init_may_drop_keys_and_two_spellings_of_one_are_refused():
    @dataclass
    class Cart:
        counts: dict[int, int]

        def __post_init__(self):
            self.counts = {key: count for key, count in self.counts.items() if count}

    assert Shape(Cart).load({"counts": {"1": 0, "2": 3}}).counts == {2: 3}
    with pytest.raises(Misfit):
        Shape(Cart).load({"counts": {"1": 1, "01": 3}})


def test_a_checkpoint_takes_what_a_model_converts_on_purpose():
    class Size(enum.Enum):
        SMALL = "small"

    class Item(BaseModel):
        model_config = ConfigDict(use_enum_values=True)
        price: float
        size: Size = Size.SMALL

        @field_serializer("price")
        def to_cents(self, price):
            return round(price, 2)

    assert Shape(Item).store(Item(price=1 / 3)) == {"price": 0.33, "size": "small"}


def test_a_checkpoint_takes_a_subclass_of_str():
    class Name(str):
        pass

    @dataclass
    class Names:
        names: list[str]

    assert Shape(Names).store(Names([Name("a")])) == {"names": ["a"]}


def test_a_serializer_that_raises_keeps_its_words():
    class Blob(BaseModel):
        data: bytes

        @field_serializer("data")
        def encode(self, data):
            raise KeyError("codec missing")

    with pytest.raises(Unkept, match="codec missing"):
        Shape(Blob).dump(Blob(data=b"a"))
