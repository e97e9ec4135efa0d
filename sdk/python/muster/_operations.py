"""Operations: the calls, sleeps, signals and questions that a handler asks its run's leader for."""

import inspect
import warnings
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, overload

from ._arguments import Duration, as_duration, data, expectation, invalid, read_result, shape_of, text
from ._async_branches import AsyncBranches
from ._branches import WITHIN, Branches
from ._values import Json, Permanent

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)

# While `first` or `all` calls a function that was given to it, a blocking method returns its operation unstarted.
IS_COLLECTING: ContextVar[bool] = ContextVar("muster_is_collecting", default=False)


@dataclass(frozen=True)
class First(Generic[T_co]):
    """The winner of a `first`: its name, its position among the arguments, and its result."""

    name: str
    index: int
    value: T_co


class Operation(Coroutine[Any, Any, T_co]):
    """An operation that has not been asked for yet. Await it, or give it to `first` or `all`; it can be used once.

    It is a coroutine, so that `asyncio.create_task` takes it. A native one could not tell `first` what it would do.
    """

    def __init__(self, branches: Branches, method: str, params: Json, read: Callable[[Any], T_co]) -> None:
        self._branches, self._method, self._params, self._read = branches, method, params, read
        self._is_used = False
        self._coroutine: Coroutine[Any, Any, T_co] | None = None

    @property
    def name(self) -> str:
        return str(self._params["name"])

    def _take(self) -> tuple[str, Json]:
        if self._is_used:
            raise invalid(self.name, "it has been used already; make a new one each time")
        self._is_used = True
        # A replay skips the work, so it would take a later operation of this name for this one.
        if WITHIN.get():
            raise invalid(self.name, "it is inside `once`; move it out, since an operation is recorded anyway")
        return self._method, self._params

    async def _perform(self) -> T_co:
        if not isinstance(self._branches, AsyncBranches):
            raise invalid(self.name, "a `def` handler cannot await it; give it to `task.all` or `task.first`")
        return self._read(await self._branches.perform(*self._take()))

    def _started(self) -> Coroutine[Any, Any, T_co]:
        if self._coroutine is None:
            self._coroutine = self._perform()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._perform().__await__()

    def send(self, value: Any, /) -> Any:
        return self._started().send(value)

    def throw(self, *error: Any) -> Any:
        self._is_used = True
        return self._started().throw(*error)

    def close(self) -> None:
        self._is_used = True
        if self._coroutine is not None:
            self._coroutine.close()

    def __repr__(self) -> str:
        return f"<operation {self._method} {self.name!r}>"

    def __del__(self) -> None:
        if not self._is_used and not self._branches.job.is_cancelled:
            message = f"the operation {self.name!r} did nothing: it was never awaited, or given to `first` or `all`"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


Contender = Operation[T] | Callable[[], Operation[T]] | Callable[[], T]


class Operations:
    """Makes operations without asking for them. An `AsyncTask` is one, and a `Task` has one as `later`."""

    def __init__(self, branches: Branches) -> None:
        self._branches = branches

    def _operation(self, method: str, name: str, params: Json, of: Any = Any) -> Operation[Any]:
        params = {"name": text(name, "name", name), **params}
        return Operation(self._branches, method, params, partial(read_result, name, shape_of(name, of)))

    @overload
    def call(self, name: str, target: str, input: object, *, of: type[T], undo: str | None = None) -> Operation[T]: ...
    @overload
    def call(
        self, name: str, target: str, input: object, *, of: object = Any, undo: str | None = None
    ) -> Operation[Any]: ...
    def call(self, name: str, target: str, input: object, *, of: Any = Any, undo: str | None = None) -> Operation[Any]:
        """See `Task.call`."""
        params = {"target": text(name, "target", target), "input": data(name, "input", input)}
        if undo is not None:
            params["undo"] = text(name, "`undo`", undo)
        return self._operation("call", name, params, of)

    def sleep(self, name: str, duration: Duration) -> Operation[None]:
        """See `Task.sleep`."""
        return self._operation("sleep", name, {"duration": as_duration(name, "duration", duration)})

    @overload
    def wait_for(self, name: str, *, of: type[T], timeout: None = None) -> Operation[T]: ...
    @overload
    def wait_for(self, name: str, *, of: type[T], timeout: Duration | None) -> Operation[T | None]: ...
    @overload
    def wait_for(self, name: str, *, of: object = Any, timeout: Duration | None = None) -> Operation[Any]: ...
    def wait_for(self, name: str, *, of: Any = Any, timeout: Duration | None = None) -> Operation[Any]:
        """See `Task.wait_for`."""
        return self._operation("wait_for", name, expectation(name, shape_of(name, of), timeout), of)

    @overload
    def ask(
        self, name: str, question: str, *, of: type[T], show: object = None, timeout: None = None
    ) -> Operation[T]: ...
    @overload
    def ask(
        self, name: str, question: str, *, of: type[T], show: object = None, timeout: Duration | None
    ) -> Operation[T | None]: ...
    @overload
    def ask(
        self, name: str, question: str, *, of: object = Any, show: object = None, timeout: Duration | None = None
    ) -> Operation[Any]: ...
    def ask(
        self, name: str, question: str, *, of: Any = Any, show: object = None, timeout: Duration | None = None
    ) -> Operation[Any]:
        """See `Task.ask`."""
        params = {"question": text(name, "question", question), **expectation(name, shape_of(name, of), timeout)}
        if show is not None:
            params["show"] = data(name, "`show`", show)
        return self._operation("ask", name, params, of)

    def approve(self, name: str, tool: str, arguments: object, *, schema: Json | None = None) -> Operation[Any]:
        """See `Task.approve`."""
        params = {"tool": text(name, "tool", tool), "arguments": data(name, "arguments", arguments)}
        if schema is not None:
            params["schema"] = data(name, "schema", schema)
        return self._operation("approve", name, params)

    @overload
    def first(self, name: str, one: Operation[T], other: Operation[U], /) -> Operation[First[T | U]]: ...
    @overload
    def first(self, name: str, /, *operations: Contender[Any]) -> Operation[First[Any]]: ...
    def first(self, name: str, /, *operations: Contender[Any]) -> Operation[First[Any]]:
        """See `Task.first`."""
        if not isinstance(name, str):
            raise invalid("first", f"its first argument must be its name, and is {name!r:.100}")
        contenders = collect("first", operations)
        requests = [contender._take() for contender in contenders]

        def read(answer: Json) -> First[Any]:
            winner = contenders[answer["index"]]
            return First(winner.name, answer["index"], winner._read(answer["result"]))

        of = [{"method": method, "params": params} for method, params in requests]
        return Operation(self._branches, "first", {"name": text(name, "name", name), "of": of}, read)


def collect(method: str, given: Sequence[object]) -> list[Operation[Any]]:
    """The arguments of `first` or `all` as operations. Each may also be a function that makes one."""
    operations = []
    for position, each in enumerate(given):
        if callable(each):
            token = IS_COLLECTING.set(True)
            try:
                each = each()
            finally:
                IS_COLLECTING.reset(token)
        if not isinstance(each, Operation):
            if inspect.iscoroutine(each):
                each.close()
            raise Permanent(
                f"`{method}` takes operations that have not begun, and the one at index {position} is {each!r:.100}; "
                "write `task.call(…)` with no `await` in an `async def`, or `task.later.call(…)` in a `def`",
                code="invalid_operation",
            )
        operations.append(each)
    return operations
