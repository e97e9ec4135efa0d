"""Answers a handler's operations in a `Trial`, at once and from what the test has given."""

import enum
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._arguments import data, invalid
from ._json import as_text
from ._values import CallFailed, Failure, Json, Reply

METHODS = ("call", "sleep", "wait_for", "ask", "approve", "first")
# These limits and units are the host's.
MAX_NAME_BYTES, MAX_QUESTION_BYTES, MAX_CONTENDERS = 128, 4000, 16
MAX_SECONDS = 100 * 365 * 86_400
UNITS = {
    "ns nsec nanos": 1e-9,
    "us µs usec": 1e-6,
    "ms msec millis": 1e-3,
    "s sec secs second seconds": 1,
    "m min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86_400,
    "w wk wks week weeks": 604_800,
    "M month months": 2_630_016,
    "y yr yrs year years": 31_557_600,
}
SECONDS = {unit: seconds for units, seconds in UNITS.items() for unit in units.split()}
PART = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-zA-Zµ]+)\s*")


class Special(enum.Enum):
    TIMEOUT = enum.auto()
    MISSING = enum.auto()


TIMEOUT = Special.TIMEOUT
"""As the answer to an `ask` or a `wait_for`: nothing comes in time."""


class Several:
    """The answers to a name that is used several times, or from a target that is called several times, in order."""

    def __init__(self, *answers: object) -> None:
        self.answers = answers


@dataclass(frozen=True)
class Asked:
    """An operation that a handler has asked for. Its values are JSON."""

    kind: str
    """`call`, `sleep`, `wait_for`, `ask`, `approve` or `first`."""
    name: str
    target: str | None = None
    input: Any = None
    """The input of a call, what a question shows, or the arguments to approve."""
    undo: str | None = None
    question: str | None = None
    seconds: float | None = None
    """The duration of a sleep, or the timeout."""
    parent: str | None = None
    """The name of the `first` that it is in."""


class Unanswered(AssertionError):
    """The test has left something out. The handler never sees this, so it cannot catch it."""


@dataclass
class Journal:
    """The operations of one task. A later attempt that asks for the same gets the recorded results."""

    asked: list[Asked] = field(default_factory=list)
    results: dict[tuple[str, int], Json | Failure | None] = field(default_factory=dict)
    repeats: Counter[str] = field(default_factory=Counter)
    """By request: how often this attempt has made it."""
    taken: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many answers of each `Several` have been given."""
    answers: Mapping[str, object] = field(default_factory=dict)
    targets: Mapping[str, object] = field(default_factory=dict)

    def begin_attempt(self, answers: Mapping[str, object], targets: Mapping[str, object]) -> None:
        self.answers, self.targets = answers, targets
        self.repeats.clear()

    def perform(self, method: str, params: Json) -> Json | None:
        operation = checked(method, params)
        contenders = [checked(each["method"], each["params"], operation.name) for each in params.get("of", ())]
        request = as_text([method, params])
        self.repeats[request] += 1
        key = request, self.repeats[request]
        if key not in self.results:
            self.asked += [operation, *contenders]
            try:
                self.results[key] = self.race(operation, contenders) if contenders else self.alone(operation)
            except CallFailed as failure:
                self.results[key] = failure
        if isinstance(result := self.results[key], Failure):
            raise result
        return result

    def alone(self, operation: Asked) -> Json | None:
        given = self.given(operation)
        if not isinstance(given, Special):
            return result_of(operation, given)
        if operation.seconds is None:
            raise Unanswered(f"{advice(operation)}, since it {'cannot time out' if given is TIMEOUT else 'has none'}")
        return result_of(operation, TIMEOUT)

    def race(self, first: Asked, contenders: list[Asked]) -> Json:
        for index, contender in enumerate(contenders):
            if not isinstance(given := self.given(contender), Special):
                return {"index": index, "name": contender.name, "result": result_of(contender, given)}
        timers = [(each.seconds, index) for index, each in enumerate(contenders) if each.seconds is not None]
        if not timers:
            raise Unanswered(f"nothing in the `first` {first.name!r} ends: {'; or '.join(map(advice, contenders))}")
        _, index = min(timers)
        return {"index": index, "name": contenders[index].name, "result": result_of(contenders[index], TIMEOUT)}

    def given(self, operation: Asked) -> object:
        if operation.name in self.answers:
            key, given = ("name", operation.name), self.answers[operation.name]
        elif operation.kind == "call" and operation.target is not None and operation.target in self.targets:
            key, given = ("target", operation.target), self.targets[operation.target]
        else:
            return Special.MISSING
        if isinstance(given, Several):
            self.taken[key] += 1
            given = given.answers[self.taken[key] - 1] if self.taken[key] <= len(given.answers) else Special.MISSING
        try:
            return given(operation.input) if callable(given) else given
        except Failure as failure:
            return failure


def result_of(operation: Asked, given: object) -> Json | None:
    if isinstance(given, Failure):
        raise CallFailed(str(given), code=given.code, operation=operation.name)
    if isinstance(given, BaseException):
        raise Unanswered(f"the answer to {operation.name!r} is {given!r}; give a failure as a `muster.Permanent`")
    if operation.kind == "sleep":
        return {"value": None}
    if given is TIMEOUT:
        return None
    try:
        return {"value": data(operation.name, "answer", given.output if isinstance(given, Reply) else given)}
    except Failure as failure:
        raise Unanswered(str(failure)) from None


def advice(operation: Asked) -> str:
    by_target = f" or `targets={{{operation.target!r}: …}}`" if operation.kind == "call" else ""
    return f"give the {operation.kind} {operation.name!r} an answer with `answers={{{operation.name!r}: …}}`{by_target}"


def checked(method: str, params: Json, parent: str | None = None) -> Asked:
    """Refuses what the host would refuse."""
    name, question = params["name"], params.get("question")
    if not 1 <= len(name.encode()) <= MAX_NAME_BYTES or any(unicodedata.category(each) == "Cc" for each in name):
        raise invalid(name, f"a name has 1 to {MAX_NAME_BYTES} bytes of printable text")
    if question is not None and (not question.strip() or len(question.encode()) > MAX_QUESTION_BYTES):
        raise invalid(name, f"a question has 1 to {MAX_QUESTION_BYTES} bytes; put the rest in `show`")
    if method == "first" and parent is not None:
        raise invalid(parent, "one `first` cannot be inside another; list all in one")
    if method == "first" and not 1 <= len(params["of"]) <= MAX_CONTENDERS:
        raise invalid(name, f"`first` takes 1 to {MAX_CONTENDERS} operations, and has {len(params['of'])}")
    duration = params.get("duration", params.get("timeout"))
    seconds = None if duration is None else seconds_of(name, duration)
    input = params.get("input", params.get("show", params.get("arguments")))
    target = params.get("target", params.get("tool"))
    return Asked(method, name, target, input, params.get("undo"), question, seconds, parent)


def seconds_of(name: str, duration: str | float) -> float:
    seconds = parse_duration(duration) if isinstance(duration, str) else duration
    if seconds is None or not 0 <= seconds <= MAX_SECONDS:
        raise invalid(name, f'{duration!r} is not a duration of up to 100 years, such as "90s" or "48h"')
    return seconds


def parse_duration(text: str) -> float | None:
    parts = PART.findall(text)
    if not parts or PART.sub("", text) or any(unit not in SECONDS for _, unit in parts):
        return 0 if text == "0" else None
    return sum(float(number) * SECONDS[unit] for number, unit in parts)
