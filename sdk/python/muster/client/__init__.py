"""Start, follow and steer runs over Muster's HTTP API. It needs the extra `client`."""

# How the files fit together:
#
#   _async, _blocking           the public calls, written once as coroutines, and the same without `await`
#   _records, _events, _errors  what the calls return, yield and raise
#   _requests                   makes the parts of a request from a call's arguments
#   _calls                      chooses a server, and tries a request again
#   _stream, _text              resume a stream of events, and make one text from its chunks
#   _transport                  the only I/O, with httpx

from ._async import AsyncClient, AsyncRun, AsyncStream, AsyncTokens
from ._blocking import Client, Run, Stream, Tokens
from ._errors import (
    ClientError,
    Conflict,
    Denied,
    InvalidRequest,
    NoResult,
    NotFound,
    RunFailed,
    RunWaiting,
    Timeout,
    Unavailable,
    UnexpectedOutput,
)
from ._events import DecisionEvent, DoneEvent, Event, ProgressEvent, ResetEvent, ResultEvent, StepEvent
from ._records import (
    AgentStatus,
    Bulk,
    BulkRun,
    Decision,
    Forgotten,
    ListedRun,
    Mismatch,
    Report,
    Result,
    RunError,
    Schedule,
    Step,
    Suspended,
    Usage,
    Wait,
)
from ._text import Gap, Rewrite, Token

__all__ = [
    "AgentStatus",
    "AsyncClient",
    "AsyncRun",
    "AsyncStream",
    "AsyncTokens",
    "Bulk",
    "BulkRun",
    "Client",
    "ClientError",
    "Conflict",
    "Decision",
    "DecisionEvent",
    "Denied",
    "DoneEvent",
    "Event",
    "Forgotten",
    "Gap",
    "InvalidRequest",
    "ListedRun",
    "Mismatch",
    "NoResult",
    "NotFound",
    "ProgressEvent",
    "Report",
    "ResetEvent",
    "Result",
    "ResultEvent",
    "Rewrite",
    "Run",
    "RunError",
    "RunFailed",
    "RunWaiting",
    "Schedule",
    "Step",
    "StepEvent",
    "Stream",
    "Suspended",
    "Timeout",
    "Token",
    "Tokens",
    "Unavailable",
    "UnexpectedOutput",
    "Usage",
    "Wait",
]
