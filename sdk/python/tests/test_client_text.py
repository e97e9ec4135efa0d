"""What the client makes of bytes and events, without a server."""

import json
import pickle
import random
from datetime import datetime, timezone
from typing import Any

import pytest

from muster.client import DoneEvent, Event, Gap, Rewrite, RunFailed, Timeout, Token
from muster.client._events import EventParser, read_event
from muster.client._text import Transcript


def event(type: str, **fields: Any) -> Event:
    return read_event("", {"type": type, "run_id": "r", "step": "s", "task_id": "t", "agent": "a", **fields})


def chunk(text: str, offset: int | None = 0, **fields: Any) -> Event:
    return event("progress", chunk=text, offset=offset, **fields)


def tokens_of(*events: Event, **narrowed: str) -> list[Token]:
    transcript = Transcript(**narrowed)
    return [token for each in events for token in transcript.apply(each)]


def shown(tokens: list[Token]) -> str:
    text = ""
    for token in tokens:
        text = token.text if isinstance(token, Rewrite) else text + token
    return text


RESET, DONE = event("reset"), event("done")


def test_text_that_is_sent_again_is_hidden_however_it_is_divided() -> None:
    tokens = tokens_of(
        chunk("Hel"), chunk("lo 🙂", 3), RESET, chunk("H"), RESET, chunk("Hello"), chunk(" 🙂!", 5), DONE
    )
    assert tokens == ["Hel", "lo 🙂", "!"]
    assert (tokens[0].run_id, tokens[0].step, tokens[0].task_id, tokens[0].agent) == ("r", "s", "t", "a")


def test_text_that_differs_is_rewritten_from_there() -> None:
    first, rewrite, rest = tokens_of(chunk("It is red."), RESET, chunk("It is green."), DONE)
    assert isinstance(rewrite, Rewrite) and (first, rewrite.text, rest) == ("It is red.", "It is ", "green.")
    assert first + rewrite + rest == "It is red.\nIt is green."


@pytest.mark.parametrize("end", [DONE, event("result", status="complete"), event("result", status="partial")])
def test_text_that_ends_shorter_is_rewritten_at_its_end(end: Event) -> None:
    before = [chunk("abc"), RESET, chunk("a"), event("result", status="failed")]
    assert tokens_of(*before) == ["abc"]
    assert shown(tokens_of(*before, end)) == "a"
    assert shown(tokens_of(chunk("abc"), RESET, end)) == ""


def test_a_rewrite_keeps_the_text_of_other_tasks_and_a_filter_leaves_it_out() -> None:
    other = {"task_id": "u", "step": "z", "agent": "b"}
    events = [chunk("a1"), chunk("b1", **other), chunk("a2", 2), chunk("b2", 2, **other), RESET, chunk("a1x"), DONE]
    assert shown(tokens_of(*events)) == "a1b1b2x"
    assert tokens_of(*events, step="z") == tokens_of(*events, agent="b") == ["b1", "b2"]
    assert tokens_of(*events, step="z", agent="a") == []


def test_expired_text_is_a_gap_until_it_is_sent_again() -> None:
    gap, text = tokens_of(chunk("def", 3))
    assert isinstance(gap, Gap) and (gap.missing, gap + text) == (3, "[…]def")
    assert shown(tokens_of(chunk("a"), chunk("def", 3), RESET, chunk("abcdef"))) == "abcdef"
    # What the reset has dropped is not known to hold where the new text has expired.
    assert shown(tokens_of(chunk("abcdef"), RESET, chunk("a"), chunk("def", 3))) == "a[…]def"


def test_chunks_of_the_first_release_are_appended() -> None:
    old = {"task_id": None, "agent": None}
    assert tokens_of(chunk("a", None, **old), event("progress", note="n"), chunk("a", None, **old), DONE) == ["a", "a"]


@pytest.mark.parametrize("seed", range(5))
def test_any_chunks_and_resets_leave_each_task_its_last_text(seed: int) -> None:
    choices = random.Random(seed)
    for _ in range(200):
        texts, events = {"ab": "", "xy": ""}, []
        for _ in range(20):
            task = choices.choice(list(texts))
            if choices.random() < 0.3:
                texts[task] = ""
                events.append(event("reset", task_id=task))
            else:
                text = "".join(choices.choices(task, [5, 1], k=choices.randrange(4)))
                events.append(chunk(text, len(texts[task]), task_id=task))
                texts[task] += text
        whole = shown(tokens_of(*events, DONE))
        assert {task: "".join(letter for letter in whole if letter in task) for task in texts} == texts


def test_events_come_out_whole_wherever_the_bytes_are_divided() -> None:
    text = "é\u2028\x85🙂"
    data = json.dumps({"type": "progress", "chunk": text}, ensure_ascii=False)
    sent = (
        f': open\n\nid: 1\ndata: {data}\n\n:\n\ndata:{{"type":\r\ndata: "new"}}\r\n\r\nid: 2\ndata: {data}\n'.encode()
    )
    for at in range(len(sent)):
        parser = EventParser("0")
        first, second = parser.feed(sent[:at]) + parser.feed(sent[at:])
        assert (first.id, first.chunk, second.id, second.type, type(second)) == ("1", text, "1", "new", Event)


def test_a_report_of_another_release_is_read() -> None:
    waiting = [{"id": "r:0", "kind": "vote", "quorum": 3, "since": "2027-03-01T02:00:00.123456789Z"}]
    done = event("done", status="paused", waiting=waiting, created_at="2027-03-01T03:00:00.5+01:00", mood="good")
    assert isinstance(done, DoneEvent)
    report, wait = done.report, done.report.waiting[0]
    assert (report.status, report.raw["mood"], wait.kind, wait.raw["quorum"]) == ("paused", "good", "vote", 3)
    assert (report.labels, report.suspended, report.usage, report.has_ended) == ({}, [], None, False)
    assert wait.since == datetime(2027, 3, 1, 2, 0, 0, 123456, timezone.utc)
    assert report.created_at == datetime(2027, 3, 1, 2, 0, 0, 500000, timezone.utc)


def test_errors_and_tokens_can_be_pickled() -> None:
    report = event("done", errors=[{"code": "limit"}]).report
    rewrite = tokens_of(chunk("ab"), RESET, chunk("ac"))[1]
    for value in RunFailed("failed", "m", "r", report), Timeout("timeout", "m", "r"), rewrite:
        copy = pickle.loads(pickle.dumps(value))
        assert (type(copy), str(copy), vars(copy)) == (type(value), str(value), vars(value))
