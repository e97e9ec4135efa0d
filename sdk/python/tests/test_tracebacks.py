"""The traceback that a `failure` line carries."""

import sys

import pytest

import muster
from muster._failure import MAX_TRACEBACK_LENGTH, traceback_of


def raised(error: BaseException) -> BaseException:
    try:
        raise error
    except BaseException as caught:
        return caught


def raised_inside_the_sdk() -> BaseException:
    with pytest.raises(ValueError) as caught:
        muster.agent(lambda task: None, version="")
    return caught.value


def test_the_frames_of_the_sdk_are_left_out_of_a_cause_too() -> None:
    error = raised(KeyError("outer"))
    error.__cause__ = raised_inside_the_sdk()
    text = traceback_of(error)
    assert "in raised_inside_the_sdk" in text and "ValueError: `version`" in text and "_agent.py" not in text
    assert text.endswith("KeyError: 'outer'")


if sys.version_info >= (3, 11):

    def test_a_group_shows_each_of_its_errors() -> None:
        errors = [raised(KeyError("first")), raised_inside_the_sdk()]
        text = traceback_of(raised(BaseExceptionGroup("both", errors)))  # noqa: F821
        assert "KeyError: 'first'" in text and "in raised_inside_the_sdk" in text and "_agent.py" not in text


def test_a_long_chain_keeps_both_of_its_ends() -> None:
    error = raised(KeyError("root"))
    for number in range(200):
        error, cause = raised(ValueError(f"{'x' * 100_000} link {number}")), error
        error.__cause__ = cause
    text = traceback_of(error)
    assert "KeyError: 'root'" in text and text.endswith("link 199") and len(text) <= MAX_TRACEBACK_LENGTH


def test_an_error_that_cannot_be_printed_still_has_its_place() -> None:
    class Unprintable(Exception):
        def __str__(self) -> str:
            raise RuntimeError

    assert "in raised" in traceback_of(raised(Unprintable()))
    assert "\\ud800" in traceback_of(raised(ValueError("\ud800")))
