"""Turns whatever a handler has raised into the body of a `failure` line."""

import asyncio
import contextlib
import os
import sys
import traceback

from ._json import Misfit, printable
from ._values import Failure, Json, Permanent

DEFAULT_CODE = "agent_error"
# The host refuses a code that is longer than this.
MAX_CODE_BYTES = 64
MAX_MESSAGE_LENGTH = 4000
# The limit for each part of a logged traceback. Without it, the host could still be copying a huge message when the
# task times out.
MAX_LOGGED_LENGTH = 16_000
# The limits for the traceback that the host stores, and for each of its parts, such as a frame or a message.
MAX_TRACEBACK_LENGTH, MAX_TRACEBACK_PART_LENGTH = 16_000, 4000
SDK_FOLDER = os.path.dirname(__file__) + os.sep
MAX_LEAVES = 8
MAX_CAUSES = 4
MISMATCH_KEYS = ("path", "expected", "actual")


class Unreadable(Misfit):
    """The input is not of the handler's type. Unlike a `Misfit` inside the handler, this is the sender's fault."""


class UnreadableResult(Misfit):
    """The result of an operation is not of the type that the handler reads it as."""

    def __init__(self, operation: str, *mismatches: tuple[str, str, str]) -> None:
        super().__init__(*mismatches)
        self.operation = operation

    def __str__(self) -> str:
        return f"the result of {self.operation!r} does not fit the type that the handler reads: {super().__str__()}"


def failure_body(error: BaseException, *, is_cancelled: bool) -> Json:
    """The body of the `failure` line. This never raises, since the host would then wait until the task times out."""
    try:
        return describe(error, is_cancelled)
    except BaseException:
        kind = "permanent" if issubclass(type(error), Permanent) else "retryable"
        return {"class": kind, "code": DEFAULT_CODE, "message": type(error).__name__}


def describe(error: BaseException, is_cancelled: bool) -> Json:
    if isinstance(error, Unreadable):
        return violation(error)
    if is_cancelled and all(isinstance(leaf, asyncio.CancelledError) for leaf in leaves(error)):
        return {"class": "retryable", "code": "cancelled", "message": "the task was cancelled"}
    for leaf in leaves(error):
        if isinstance(leaf, UnreadableResult):
            return violation(leaf) | {"code": "unreadable_result", "operation": leaf.operation}
    # The first error decides the class and the code. A `Permanent` sorts first, because it would fail the next attempt
    # too, whatever else is in its group.
    found = sorted(leaves(error), key=lambda leaf: (not isinstance(leaf, Permanent), not isinstance(leaf, Failure)))
    if not all(isinstance(leaf, Failure) for leaf in found):
        with contextlib.suppress(BaseException):
            sys.stderr.write("".join(clip(part, MAX_LOGGED_LENGTH) for part in traceback.format_exception(error)))
    kind = "permanent" if isinstance(found[0], Permanent) else "retryable"
    return {"class": kind, "code": code_of(found[0]), "message": summary(found)}


def traceback_of(error: BaseException) -> str:
    """The traceback as Python prints it, less the SDK's frames. It is empty if it would have no other frame."""
    try:
        whole = traceback.TracebackException.from_exception(error, lookup_lines=False, compact=True)
        waiting, has_frames = [whole], False
        while waiting:
            each = waiting.pop()
            each.stack[:] = [frame for frame in each.stack if not frame.filename.startswith(SDK_FOLDER)]
            has_frames |= bool(each.stack)
            linked = (each.__cause__, each.__context__, *(getattr(each, "exceptions", None) or ()))
            waiting += [other for other in linked if other is not None]
        if not has_frames:
            return ""
        text = "".join(clip(part, MAX_TRACEBACK_PART_LENGTH) for part in whole.format())
        return clip(printable(text), MAX_TRACEBACK_LENGTH).rstrip()
    except BaseException:
        # The error's own methods may raise anything, and the task must still end.
        return ""


def violation(error: Misfit) -> Json:
    mismatches = [dict(zip(MISMATCH_KEYS, map(printable, each), strict=True)) for each in error.mismatches[:100]]
    body = {"class": "contract_violation", "code": "contract_violation", "mismatches": mismatches}
    return body | {"message": clip(message_of(error), MAX_MESSAGE_LENGTH)}


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in an exception group, however nested. For any other error, the error itself."""
    found, waiting = [], [error]
    while waiting:
        each = waiting.pop()
        # The class is matched by name, since on Python 3.10 it comes from a package.
        is_group = any(base.__name__ == "BaseExceptionGroup" for base in type(each).__mro__)
        if is_group and not isinstance(each, Failure):
            waiting += reversed(each.exceptions)  # type: ignore[attr-defined]
        else:
            found.append(each)
    return found


def code_of(error: BaseException) -> str:
    code = printable(str(getattr(error, "code", ""))) if isinstance(error, Failure) else ""
    return code if 0 < len(code.encode()) <= MAX_CODE_BYTES else DEFAULT_CODE


def summary(errors: list[BaseException]) -> str:
    distinct = list(dict.fromkeys(with_causes(error) for error in errors))
    shown = distinct[:MAX_LEAVES]
    rest = f"; and {len(distinct) - len(shown)} more" if len(distinct) > len(shown) else ""
    return "; also ".join(clip(text, MAX_MESSAGE_LENGTH // len(shown)) for text in shown) + rest


def with_causes(error: BaseException) -> str:
    """Describes the error and its causes. A long chain is cut down to its first few causes and its last."""
    text = message_of(error) if isinstance(error, Failure) else ""
    if not text.strip():
        text = type_and_message(error, 3000) + location(error)
    chain = causes(error)
    if len(chain) > MAX_CAUSES:
        chain = [*chain[: MAX_CAUSES - 1], chain[-1]]
    for link, cause in chain:
        # A message often quotes its cause, which then need not be repeated.
        unquoted = [leaf for leaf in leaves(cause)[:MAX_LEAVES] if not message_of(leaf) or message_of(leaf) not in text]
        if unquoted:
            text += f"; {link} " + " and ".join(type_and_message(leaf, 600) for leaf in unquoted)
    return text


def causes(error: BaseException) -> list[tuple[str, BaseException]]:
    chain: list[tuple[str, BaseException]] = []
    seen = {id(error)}
    while True:
        # The author has chosen the message of a `Failure`, so only an explicit `raise ... from` adds a cause to it.
        has_context = not error.__suppress_context__ and not isinstance(error, Failure)
        if error.__cause__ is not None:
            link, error = "caused by", error.__cause__
        elif error.__context__ is not None and has_context:
            link, error = "while handling", error.__context__
        else:
            return chain
        if id(error) in seen:
            return chain
        seen.add(id(error))
        chain.append((link, error))


def type_and_message(error: BaseException, length: int) -> str:
    text = message_of(error)
    return f"{type(error).__name__}: {clip(text, length)}" if text.strip() else type(error).__name__


def location(error: BaseException) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    return printable(f" ({frames[-1][0].f_code.co_filename}, line {frames[-1][1]})") if frames else ""


def message_of(error: BaseException) -> str:
    """The error's message. Its own `__str__` may raise, so that of `BaseException` is the fallback."""
    for to_text in (str, BaseException.__str__):
        with contextlib.suppress(BaseException):
            return printable(to_text(error))
    return ""


def clip(text: str, length: int) -> str:
    """Cuts out the middle, since the most useful part of a long message is often its end."""
    half = (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]} … {text[-half:]}"
