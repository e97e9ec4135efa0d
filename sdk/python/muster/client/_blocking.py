"""The blocking client. Each method runs its namesake in `_async`, over a transport that blocks."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from ._async import SILENCE, TIMEOUT, AsyncClient, AsyncRun, AsyncStream, AsyncTokens, Seconds
from ._events import Event
from ._records import Report
from ._text import Token
from ._transport import BlockingTransport

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)
S = TypeVar("S", bound="Stream[Any]")


def complete(work: Awaitable[T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        next(work.__await__())
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("the blocking client awaited something that needs an event loop")


def iterate(items: AsyncIterator[T]) -> Iterator[T]:
    while True:
        try:
            yield complete(items.__anext__())
        except StopAsyncIteration:
            return


def adapted(method: Callable[Concatenate[Any, P], T], convert: Callable[[T], U]) -> Callable[Concatenate[Any, P], U]:
    """A method with the parameters and the docstring of `method`, which calls it on `self._inner`."""

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> U:
        try:
            started = method(self._inner, *arguments, **keywords)
        except TypeError as error:
            # Python's own message for wrong arguments names the class that has the method.
            inner, outer = f"{method.__qualname__}()", f"{type(self).__name__}.{method.__name__}()"
            error.args = (str(error).replace(inner, outer),)
            raise
        return convert(started)

    return call


def blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    return adapted(method, complete)


def iterating(method: Callable[Concatenate[Any, P], AsyncIterator[T]]) -> Callable[Concatenate[Any, P], Iterator[T]]:
    return adapted(method, iterate)


def starting(method: Callable[Concatenate[Any, P], Awaitable[AsyncRun]]) -> Callable[Concatenate[Any, P], "Run"]:
    return adapted(method, lambda work: Run(complete(work)))


class Stream(Generic[T_co]):
    """An iterator that holds a connection while a loop runs over it. A second loop goes on where the first stopped."""

    def __init__(self, inner: AsyncStream[T_co]) -> None:
        self._inner = inner

    def __iter__(self) -> Iterator[T_co]:
        with self:
            yield from iterate(self._inner)

    def __next__(self) -> T_co:
        return next(iterate(self._inner))

    def close(self) -> None:
        complete(self._inner.aclose())

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Tokens(Stream[Token]):
    """A run's text as it is written."""

    _inner: AsyncTokens

    @property
    def text(self) -> str:
        """All the text so far, without what was taken back."""
        return self._inner.text

    @property
    def report(self) -> Report | None:
        """The report with which the stream has ended, or None until then."""
        return self._inner.report


class Run:
    """A handle for one run. It holds only the id, so any process can make another with `client.run(id)`."""

    def __init__(self, inner: AsyncRun) -> None:
        self._inner = inner
        self.id = inner.id

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    @overload
    def result(self, of: type[T], *, timeout: Seconds | None = None, through_waits: bool = True) -> T: ...
    @overload
    def result(self, of: Any = Any, *, timeout: Seconds | None = None, through_waits: bool = True) -> Any: ...
    def result(self, of: Any = Any, *, timeout: Seconds | None = None, through_waits: bool = True) -> Any:
        """Waits for the run to end, and returns its output as the type `of`. Raises `RunFailed` if it has none.

        It also waits while the run waits for a person. With `through_waits=False` it raises `RunWaiting` then.
        """
        return complete(self._inner.result(of, timeout=timeout, through_waits=through_waits))

    report = blocking(AsyncRun.report)
    tokens = adapted(AsyncRun.tokens, Tokens)
    events = adapted(AsyncRun.events, Stream[Event])
    waits = blocking(AsyncRun.waits)
    next_wait = blocking(AsyncRun.next_wait)
    approve = blocking(AsyncRun.approve)
    reject = blocking(AsyncRun.reject)
    answer = blocking(AsyncRun.answer)
    resolve = blocking(AsyncRun.resolve)
    signal = blocking(AsyncRun.signal)
    wake = blocking(AsyncRun.wake)
    cancel = blocking(AsyncRun.cancel)
    retry = starting(AsyncRun.retry)
    forget = blocking(AsyncRun.forget)


class OverBlockingTransport(AsyncClient):
    _connect = BlockingTransport


class Client:
    """Starts, follows and steers runs through the HTTP API of `muster dev` or `muster serve`. Threads may share one.

    `url` is one server of the system or several, and is MUSTER_URL by default, as `token` is MUSTER_TOKEN. A call is
    tried again for up to `timeout` seconds, and so is a stream that has broken. A connection on which nothing arrives
    for `silence` seconds counts as broken.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        timeout: Seconds = TIMEOUT,
        silence: Seconds = SILENCE,
    ) -> None:
        self._inner = OverBlockingTransport(url, token=token, timeout=timeout, silence=silence)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = blocking(AsyncClient.aclose)
    start = starting(AsyncClient.start)
    run = adapted(AsyncClient.run, Run)
    list = iterating(AsyncClient.list)
    waits = iterating(AsyncClient.waits)
    approve = blocking(AsyncClient.approve)
    reject = blocking(AsyncClient.reject)
    answer = blocking(AsyncClient.answer)
    resolve = blocking(AsyncClient.resolve)
    forget = blocking(AsyncClient.forget)
    cancel_all = blocking(AsyncClient.cancel_all)
    retry_all = blocking(AsyncClient.retry_all)
    agents = blocking(AsyncClient.agents)
    schedules = blocking(AsyncClient.schedules)
    run_schedule = starting(AsyncClient.run_schedule)
    pause_schedule = blocking(AsyncClient.pause_schedule)
    resume_schedule = blocking(AsyncClient.resume_schedule)
