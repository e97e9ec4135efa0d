"""Turns whatever a handler has raised into the body of a `failure` line."""

import asyncio
import contextlib
import sys
import traceback

from ._json import Misfit, printable
from ._values import Failure, Json, Permanent

DEFAULT_CODE = "agent_error"
# The host takes no longer code.
CODE_BYTES = 64
MESSAGE_LENGTH = 4000
# Of each part of a traceback. The host would still be copying a huge message when the task times out.
LOGGED_LENGTH = 16_000
MOST_LEAVES = 8
MOST_CAUSES = 4


class Unreadable(Misfit):
    """The input is not of the handler's type. Unlike a `Misfit` inside the handler, this is the sender's fault."""


def report(error: BaseException, *, is_cancelled: bool) -> Json:
    """Never raises, since a job that gets no last line waits for its timeout."""
    try:
        return describe(error, is_cancelled)
    except BaseException:
        kind = "permanent" if issubclass(type(error), Permanent) else "retryable"
        return {"class": kind, "code": DEFAULT_CODE, "message": type(error).__name__}


def describe(error: BaseException, is_cancelled: bool) -> Json:
    if isinstance(error, Unreadable):
        keys = ("path", "expected", "actual")
        mismatches = [dict(zip(keys, map(printable, each), strict=True)) for each in error.mismatches[:100]]
        body = {"class": "contract_violation", "code": "contract_violation", "mismatches": mismatches}
        return body | {"message": clip(words(error), MESSAGE_LENGTH)}
    if is_cancelled and isinstance(error, asyncio.CancelledError):
        return {"class": "retryable", "code": "cancelled", "message": "the task was cancelled"}
    # One `Permanent` dooms the next attempt too, whatever has failed beside it.
    found = sorted(leaves(error), key=lambda leaf: (not isinstance(leaf, Permanent), not isinstance(leaf, Failure)))
    if not all(isinstance(leaf, Failure) for leaf in found):
        with contextlib.suppress(BaseException):
            sys.stderr.write("".join(clip(part, LOGGED_LENGTH) for part in traceback.format_exception(error)))
    kind = "permanent" if isinstance(found[0], Permanent) else "retryable"
    return {"class": kind, "code": code_of(found[0]), "message": summary(found)}


def leaves(error: BaseException) -> list[BaseException]:
    """Those of a group of exceptions, however nested, or the error itself."""
    found, waiting = [], [error]
    while waiting:
        each = waiting.pop()
        # By name, since on Python 3.10 the class comes from a package.
        is_group = any(base.__name__ == "BaseExceptionGroup" for base in type(each).__mro__)
        if is_group and not isinstance(each, Failure):
            waiting += reversed(each.exceptions)  # type: ignore[attr-defined]
        else:
            found.append(each)
    return found


def code_of(error: BaseException) -> str:
    code = printable(str(getattr(error, "code", ""))) if isinstance(error, Failure) else ""
    return code if 0 < len(code.encode()) <= CODE_BYTES else DEFAULT_CODE


def summary(errors: list[BaseException]) -> str:
    distinct = list(dict.fromkeys(story(error) for error in errors))
    shown = distinct[:MOST_LEAVES]
    rest = f"; and {len(distinct) - len(shown)} more" if len(distinct) > len(shown) else ""
    return "; also ".join(clip(text, MESSAGE_LENGTH // len(shown)) for text in shown) + rest


def story(error: BaseException) -> str:
    """The error, and what led to it. Of a long chain, the first causes and the last."""
    text = words(error) if isinstance(error, Failure) else ""
    if not text.strip():
        text = headline(error, 3000) + location(error)
    chain = causes(error)
    if len(chain) > MOST_CAUSES:
        chain = [*chain[: MOST_CAUSES - 1], chain[-1]]
    for link, cause in chain:
        # A message often quotes its cause.
        untold = [leaf for leaf in leaves(cause)[:MOST_LEAVES] if not words(leaf) or words(leaf) not in text]
        if untold:
            text += f"; {link} " + " and ".join(headline(leaf, 600) for leaf in untold)
    return text


def causes(error: BaseException) -> list[tuple[str, BaseException]]:
    chain: list[tuple[str, BaseException]] = []
    seen = {id(error)}
    while True:
        # Who raises a `Failure` has chosen its words, and adds to them only with `from`.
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


def headline(error: BaseException, length: int) -> str:
    text = words(error)
    return f"{type(error).__name__}: {clip(text, length)}" if text.strip() else type(error).__name__


def location(error: BaseException) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    return printable(f" ({frames[-1][0].f_code.co_filename}, line {frames[-1][1]})") if frames else ""


def words(error: BaseException) -> str:
    """Its `__str__` may be broken."""
    for spell in (str, BaseException.__str__):
        with contextlib.suppress(BaseException):
            return printable(spell(error))
    return ""


def clip(text: str, length: int) -> str:
    """Keeps both ends, since a long message often ends with its point."""
    half = (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]} … {text[-half:]}"
