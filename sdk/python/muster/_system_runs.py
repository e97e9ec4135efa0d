"""What a test's system does with its runs: it explains where one stands, ends their sleeps, and cancels them."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from .client import Client, ClientError, Report, Run, Suspended

POLL_SECONDS, CANCEL_SECONDS = 0.02, 10


@dataclass(frozen=True)
class Sleep:
    """A sleep that a run is in. `duration` is its whole length, and not what is left of it."""

    name: str
    duration: timedelta


def first_sleep(report: Report) -> Suspended | None:
    return next((each for each in report.suspended if each.kind == "sleep"), None)


def measure(client: Client, sleep: Suspended) -> Sleep:
    """The report has only the end of a sleep. It began with the decision that names this end."""
    decisions = client.run(sleep.run_id).report().decisions
    start = next(each.timestamp for each in decisions if sleep.raw["until"] in each.text)
    return Sleep(sleep.name, (sleep.until or start) - start)


def needs_a_person(report: Report, seconds: float) -> bool:
    """Whether nothing but an answer can move the run within this time."""
    if report.status != "waiting" or not report.waiting or first_sleep(report):
        return False
    ends = [each.until for each in report.waiting] + [each.until for each in report.suspended]
    return all(end is None or end.timestamp() > time.time() + seconds for end in ends)


def describe(report: Report) -> str:
    lines = [report.summary]
    for wait in report.waiting:
        lines.append(f"{wait.step}: {wait.cause}: {wait.reason}")
        lines += [f"  {each.path}: expected {each.expected}, got {each.actual}" for each in wait.mismatches]
    for each in report.suspended:
        hint = "sleeps; `skip_sleeps=True` ends that" if each.kind == "sleep" else "waits for a signal"
        lines.append(f"{each.name}: {hint}")
    lines += [f"{step.id}: {step.stalled}" for step in report.steps if step.stalled]
    lines += [f"{each.step}: {each.code}: {each.message}" for each in report.errors]
    return "\n".join(lines)


def unfinished(client: Client) -> list[Run]:
    """The runs that have not ended, without nested ones."""
    ids = [run.run_id for status in ("pending", "running", "waiting") for run in client.list(status=status)]
    return [client.run(id) for id in dict.fromkeys(ids)]


def cancel_runs(client: Client) -> bool:
    """Returns False if some run does not end, as when its undo waits for a person."""
    deadline = time.monotonic() + CANCEL_SECONDS
    with contextlib.suppress(ClientError):
        while runs := unfinished(client):
            for run in runs:
                if time.monotonic() > deadline:
                    return False
                run.cancel("the test has ended")
            time.sleep(POLL_SECONDS)
        return True
    return False


@contextlib.contextmanager
def waking(client: Client, is_on: threading.Event) -> Iterator[None]:
    """Ends every sleep while `is_on` is set. A wake covers a run's nested runs too."""
    is_stopping = threading.Event()

    def work() -> None:
        pause = POLL_SECONDS
        while not is_stopping.wait(pause):
            start = time.monotonic()
            # The broker may be restarting, and the server refuses to wake a run in which nothing sleeps.
            with contextlib.suppress(ClientError):
                for run in unfinished(client) if is_on.is_set() else ():
                    with contextlib.suppress(ClientError):
                        if is_on.is_set() and not is_stopping.is_set():
                            run.wake()
            # With many runs, this leaves the system most of the processor.
            pause = max(POLL_SECONDS, min(time.monotonic() - start, 0.5))

    thread = threading.Thread(target=work, name="muster-waker", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_stopping.set()
        thread.join()
