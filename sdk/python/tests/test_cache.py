"""Large values that many tasks read: parsed a bounded number of times, and never shared once changed."""

import copy
import json
import operator
import pickle
from collections.abc import Callable
from typing import Any

import pytest

from muster._values import Cached

VALUE = {"list": [3, 1, 2], "dict": {"a": 1}}
CHANGES: list[Callable[[Any], object]] = [
    lambda value: operator.setitem(value, "new", 1),
    lambda value: operator.delitem(value["dict"], "a"),
    lambda value: value["dict"].__ior__({"b": 2}),
    lambda value: value["dict"].clear(),
    lambda value: value["dict"].pop("a"),
    lambda value: value["dict"].popitem(),
    lambda value: value["dict"].setdefault("b"),
    lambda value: value["dict"].update(self=2),
    lambda value: operator.setitem(value["list"], slice(2), []),
    lambda value: operator.delitem(value["list"], 0),
    lambda value: value["list"].__iadd__([4]),
    lambda value: value["list"].__imul__(2),
    lambda value: value["list"].append(4),
    lambda value: value["list"].clear(),
    lambda value: value["list"].extend([4]),
    lambda value: value["list"].insert(0, 4),
    lambda value: value["list"].pop(),
    lambda value: value["list"].remove(1),
    lambda value: value["list"].reverse(),
    lambda value: value["list"].sort(key=abs),
    lambda value: copy.copy(value)["list"].pop(),
]


@pytest.fixture
def cached() -> Cached:
    """One that is past its plain copies."""
    cached = Cached(json.dumps({"value": VALUE}).encode())
    for _ in range(Cached.PLAIN_COPIES):
        plain = cached.borrow()
        assert (type(plain.value), plain.value) == (dict, VALUE)
        plain.value.clear()
        cached.give_back(plain)
    return cached


def test_readers_need_as_many_copies_as_run_at_once(cached: Cached) -> None:
    for _ in range(100):
        first, second = cached.borrow(), cached.borrow()
        assert first.value == second.value == VALUE and first.value is not second.value
        cached.give_back(first)
        cached.give_back(second)
    assert cached.made == Cached.PLAIN_COPIES + 2


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_change_works_and_reaches_no_later_task(
    cached: Cached, change: Callable[[Any], object], is_late: bool
) -> None:
    own, expected = cached.borrow(), copy.deepcopy(VALUE)
    if is_late:
        cached.give_back(own)
    assert change(own.value) == change(expected)
    assert own.value == expected != VALUE
    if not is_late:
        cached.give_back(own)
    assert cached.borrow().value == VALUE


def test_a_deep_copy_and_a_pickle_are_plain(cached: Cached) -> None:
    value = cached.borrow().value
    for plain in (copy.deepcopy(value), pickle.loads(pickle.dumps(value))):
        assert (plain, type(plain), type(plain["list"])) == (VALUE, dict, list)
