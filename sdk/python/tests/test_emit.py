"""A model's stream may cut an emoji between the two halves of its surrogate pair."""

import contextlib
import json

import pytest

import muster
from muster._job import Job
from muster.testing import Trial

HIGH, LOW = "\ud83d", "\ude00"


def chunks_of(handler) -> list[str]:
    trial = Trial(muster.agent(handler))
    trial.run(None)
    return trial.chunks


@pytest.mark.parametrize(
    ("emitted", "sent"),
    [
        ([f"a{HIGH}", f"{LOW}b"], ["a", "😀b"]),
        ([HIGH, "", LOW + HIGH, LOW], ["😀", "😀"]),
        ([HIGH + LOW], ["😀"]),
        ([HIGH, "a", LOW], ["\\ud83da", "\\ude00"]),
        ([f"a{HIGH}"], ["a", "\\ud83d"]),
    ],
    ids=["cut", "cut twice", "whole", "alone", "alone at the end"],
)
def test_halves_are_joined_and_one_that_stays_alone_is_escaped(emitted, sent):
    def plain(task):
        for text in emitted:
            task.emit(text)

    async def checkpointed(task):
        await task.once("write", lambda: plain(task))

    assert chunks_of(plain) == chunks_of(checkpointed) == sent


def test_a_half_stays_with_the_checkpoint_that_emitted_it(monkeypatch):
    lines, write_line = [], Job.line
    monkeypatch.setattr(Job, "line", lambda *arguments: lines.append(write_line(*arguments)) or lines[-1])

    def handler(task):
        def fails():
            task.emit(HIGH)
            raise OSError

        with contextlib.suppress(OSError):
            task.once("one", fails)
        task.once("one", lambda: task.emit(LOW + HIGH))
        task.emit(LOW)

    chunks_of(handler)
    emitted = [(line["text"], line["within"]) for line in map(json.loads, lines) if line["type"] == "emit"]
    assert emitted == [("\\ude00", ["one"]), ("\\ud83d", ["one"]), ("\\ude00", [])]
