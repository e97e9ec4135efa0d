"""What a call of the client raises."""

from typing import Any

from ._records import Report, RunError, Wait


class ClientError(Exception):
    """Match on the class or on `kind`. `message` and `remedy` are for people, and `status` is the HTTP status."""

    def __init__(self, kind: str, message: str, remedy: str | None = None, status: int | None = None) -> None:
        super().__init__(f"{message}; {remedy}" if remedy else message)
        self.kind, self.message, self.remedy, self.status = kind, message, remedy, status

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets it cross to another process, whatever arguments a subclass takes."""
        return type(self).__new__, (type(self),), {**vars(self), "args": self.args}


class InvalidRequest(ClientError):
    """The request is wrong, and had no effect."""


class NotFound(ClientError):
    """There is no such run, wait or schedule."""


class Conflict(ClientError):
    """The request does not suit the state of the run, or its id belongs to another request."""


class Denied(ClientError):
    """The server does not accept the token or the host name."""


class Unavailable(ClientError):
    """The client has given up trying. The request may have taken effect, or may do so yet."""

    key: str | None = None
    """The request's `id` or `key`, if it has one. To repeat the call with it is safe."""


class Timeout(ClientError, TimeoutError):
    """The `timeout` of a wait for a run has passed. The run goes on."""


class NoResult(ClientError):
    """A run has no output to give, and `report` says where it stands."""

    def __init__(self, kind: str, message: str, remedy: str, report: Report) -> None:
        super().__init__(kind, message, remedy)
        self.report = report


class RunFailed(NoResult):
    """The run has ended without an output. `kind` is its status: `failed` or `cancelled`."""

    @property
    def errors(self) -> list[RunError]:
        return self.report.errors

    @property
    def code(self) -> str | None:
        """The code of the last error, which is the one that ended the run."""
        return self.errors[-1].code if self.errors else None


class RunWaiting(NoResult):
    """The run can do no more until a person settles one of `waits`."""

    @property
    def waits(self) -> list[Wait]:
        return self.report.waiting


class UnexpectedOutput(NoResult):
    """The run's output does not fit the type `of`."""


def invalid(message: str, remedy: str) -> InvalidRequest:
    return InvalidRequest("usage", message, remedy)


def from_problem(problem: Any, status: int | None) -> ClientError | None:
    """Reads the server's error, from a response or an event. Returns None for anything else, such as a proxy's page."""
    error = problem.get("error") if isinstance(problem, dict) else None
    if not (isinstance(error, dict) and "kind" in error and "message" in error):
        return None
    return class_of(error["kind"], status)(error["kind"], error["message"], error.get("remedy"), status)


def class_of(kind: str, status: int | None) -> type[ClientError]:
    if status in (408, 429, 502, 503, 504) or kind in ("broker", "inbox_full"):
        return Unavailable
    if status in (401, 403):
        return Denied
    if status == 409:
        return Conflict
    if kind != "usage":
        return ClientError
    # An event has no status, and the only mistake that it can report is that the run is gone.
    return NotFound if status in (404, None) else InvalidRequest
